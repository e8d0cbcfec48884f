"""A fake `vllm serve`, on loopback. `test_vllm.py` holds it to replies that were recorded from a real one."""

import base64
import io
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import load_file

from tests import tiny

CONTEXT = 128


class HTTPError(Exception):
    def __init__(self, status, message):
        self.status = status
        self.body = {"error": {"message": message, "type": "Error", "param": None, "code": status}}


class Server(ThreadingHTTPServer):
    """`before(path, body)` runs ahead of each request. `skew` scales the logits, as another engine's rounding might.

    With a `processor`, it takes images.
    """

    daemon_threads, request_queue_size = False, 128  # so that closing waits for the requests under way

    def __init__(self, model=None, mode="raw_logprobs", skew=1.0, before=lambda path, body: None, processor=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.model = tiny.model(seed=9) if model is None else model
        self.mode, self.skew, self.before, self.loads = mode, skew, before, True
        self.processor, self.context = processor, CONTEXT * (8 if processor else 1)
        self.version, self.paused, self.requests = "default", False, []
        self.url, self._lock = f"http://127.0.0.1:{self.server_port}", threading.Lock()
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client may hang up at any time."""

    def answer(self, path, body):
        self.requests.append((path, body))
        self.before(path, body)
        match path:
            case "/health":
                return None
            case "/server_info?config_format=json":
                model = {"dtype": "torch.float32", "max_model_len": self.context, "logprobs_mode": self.mode}
                others = {"device_config": {"device": "cpu"}, "weight_transfer_config": None}
                return {"vllm_config": {"model_config": model, **others}}
            case "/pause?mode=abort" | "/resume":
                self.paused = path != "/resume"
                return {"status": "paused" if self.paused else "resumed"}
            case "/collective_rpc":
                return self._reload(Path(body["kwargs"]["weights_path"]))
            case "/update_weight_version":
                self.version = body["new_version"]
                return {"success": True, "new_version": self.version}
            case "/weight_info":
                return {"weight_version": self.version}
            case "/v1/completions":
                assert not self.paused
                with self._lock, torch.no_grad():
                    streams = body.get("stream")
                    return list(self._complete(body, self._log_probs)) if streams else self._score(body["prompt"])
            case "/inference/v1/generate" if self.processor:
                with self._lock, torch.no_grad():
                    return self._generate(body)
        raise HTTPError(404, "Not Found")

    def _reload(self, folder):
        if not (files := sorted(folder.glob("*.safetensors"))):
            raise HTTPError(500, "Call to collective_rpc method failed")
        for file in files if self.loads else ():
            weights = load_file(file)
            if self.processor:  # a checkpoint has other names than such a model
                weights = (
                    type(self.model).from_pretrained(None, config=self.model.config, state_dict=weights).state_dict()
                )
            assert not self.model.load_state_dict(weights, strict=False).unexpected_keys
        return {"results": [None]}

    def _log_probs(self, tokens):
        return (tiny.log_probs(self.model, tokens) * self.skew).log_softmax(-1)

    def _score(self, prompt):
        rows = self._log_probs(prompt)
        entries = [{str(token): {"logprob": row[token].item()}} for row, token in zip(rows, prompt[1:], strict=False)]
        return {"choices": [{"prompt_logprobs": [None, *entries]}]}

    def _generate(self, body):
        files = [base64.b64decode(part["url"].partition(",")[2]) for part in body["content_parts"]]
        images, text = [Image.open(io.BytesIO(file)) for file in files], self.processor.decode(body["token_ids"])
        inputs = dict(self.processor(text=[text], images=[images], return_tensors="pt", add_special_tokens=False))
        prompt = inputs.pop("input_ids")[0].tolist()

        def log_probs(tokens):
            added = (0, len(tokens) - len(prompt))
            types = {
                name: torch.nn.functional.pad(value, added) for name, value in inputs.items() if "type_ids" in name
            }
            given = {**inputs, **types, "attention_mask": None}
            return self.model(torch.tensor([tokens]), **given).logits[0].log_softmax(-1)

        chunks = list(self._complete({**body["sampling_params"], "prompt": prompt}, log_probs))
        for (choice,) in (chunk["choices"] for chunk in chunks):
            choice["logprobs"] = {"content": [{"logprob": value} for value in choice["logprobs"]["token_logprobs"]]}
        return [{**chunks[0], "prompt_token_ids": prompt}, *chunks[1:]]

    def _complete(self, body, log_probs_of):
        if len(body["prompt"]) + body["max_tokens"] > self.context:
            raise HTTPError(400, "max_tokens cannot be greater than max_model_len")
        noise, tokens, log_probs, reason = torch.Generator().manual_seed(body["seed"]), [], [], None
        tops = []
        while not reason:
            raw = log_probs_of(body["prompt"] + tokens)[-1]
            biased = raw.index_fill(0, torch.tensor([*map(int, body["logit_bias"] or ())]).long(), -100)
            processed = (biased / body["temperature"]).log_softmax(-1)
            tokens.append(int((processed.exp() / torch.empty_like(raw).exponential_(generator=noise)).argmax()))
            reported = raw if self.mode == "raw_logprobs" else processed
            log_probs.append(reported[tokens[-1]].item())
            listed = [tokens[-1], *reported.topk(body["logprobs"] or 0).indices.tolist()]
            tops.append({f"token_id:{token}": reported[token].item() for token in listed})
            reason = "stop" if tokens[-1] in body["stop_token_ids"] else "length" * (len(tokens) == body["max_tokens"])
        for start, stop in [(0, 1), (1, len(tokens))][: len(tokens)]:
            scores = None if body["logprobs"] is None else {"token_logprobs": log_probs[start:stop]}
            if body.get("return_tokens_as_token_ids"):
                scores["top_logprobs"] = tops[start:stop]
            ending = reason if stop == len(tokens) else None
            yield {"choices": [{"token_ids": tokens[start:stop], "logprobs": scores, "finish_reason": ending}]}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self, body=None):
        try:
            status, answer = 200, self.server.answer(self.path, body)
        except HTTPError as error:
            status, answer = error.status, error.body
        except ConnectionError:
            return self.connection.shutdown(socket.SHUT_RDWR)
        if isinstance(answer, list):
            text = "".join(f"data: {event}\n\n" for event in [*map(json.dumps, answer), "[DONE]"])
        else:
            text = "" if answer is None else json.dumps(answer)
        self.send_response(status)
        self.end_headers()
        return self.wfile.write(text.encode())

    def do_POST(self):
        self.do_GET(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def log_message(self, *_):
        pass
