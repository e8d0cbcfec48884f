"""Generating on a stock `vllm serve`: the HTTP client, the server's settings, and a `Generator` on top of them."""

import functools
import json
import math
import os
import queue
import socket
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NotRequired, Self, TypedDict

import httpx2
import torch

from abreast import threads
from abreast.data.images import has_images, token_ids
from abreast.data.keys import key
from abreast.errors import InputError
from abreast.model.network import Policy
from abreast.rollout.generator import OnTurnEnd, RunTurn, suppress_media
from abreast.rollout.sampling import SamplingParams, Sequence
from abreast.rollout.vllm_images import ImagePrompts

_TEXT_PATH, _IMAGES_PATH = "/v1/completions", "/inference/v1/generate"  # only the second takes images beside ids
_TOKENS_PER_CHUNK = 16
_MIN_LOGIT_BIAS = -100  # the lowest that the API takes
_ssl_context = functools.cache(ssl.create_default_context)  # loading certificates takes longer than a request


class ServerError(InputError):
    """The vLLM server is gone, slow, or not set up as the run needs it."""


class _Entry(TypedDict):
    logprob: float


class _LogProbs(TypedDict, total=False):
    content: list[_Entry]  # in place of the others, for a prompt with images
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float]]  # by "token_id:7". The sampled token is always among them.


class _Choice(TypedDict):
    token_ids: list[int] | None
    logprobs: _LogProbs
    finish_reason: str | None


class _Chunk(TypedDict):
    """An event of a streamed completion. One that reports an error has no `choices`."""

    choices: list[_Choice]
    prompt_token_ids: NotRequired[list[int]]  # in the first, for a prompt with images


class VLLMClient:
    """HTTP to the server, from any number of threads and through no proxy. Every failure is a `ServerError`."""

    def __init__(self, url: str, timeout: float) -> None:
        self.url = url.rstrip("/")
        self.timeout = timeout
        self._sockets: dict[object, socket.socket] = {}  # of the open requests

    def error(self, predicate: str) -> ServerError:
        return ServerError(f"The vLLM server at {self.url} {predicate}")

    def timeout_error(self, when: str) -> ServerError:
        return self.error(f"was silent for {self.timeout:g} s {when}. If it is just slow, raise vllm_server_timeout.")

    def is_up(self) -> bool:
        try:
            self.call("/health")
        except ServerError:
            return False
        return True

    def wait_until_up(self, on_progress: Callable[[], None]) -> None:
        deadline = time.monotonic() + self.timeout
        while not self.is_up():
            if time.monotonic() > deadline:
                raise self.error(f"did not come up in {self.timeout:g} s. Start it, or raise vllm_server_timeout.")
            on_progress()
            time.sleep(min(0.5, self.timeout))

    def call(self, path: str, body: Mapping[str, object] | None = None) -> Any:
        """GET, or POST if there is a `body`. Returns the response's JSON."""
        with self._request(path, body, httpx2.Timeout(self.timeout)) as response:
            return json.loads(response.read() or b"null")

    def stream(self, path: str, body: Mapping[str, object]) -> Iterator[_Chunk]:
        """POST, and yield the events. A request may queue behind others, so the caller keeps the deadline."""
        with self._request(path, body, httpx2.Timeout(None, connect=self.timeout)) as response:
            pending = b""
            # `iter_lines` would also split at the Unicode line separators that a completion's text may hold.
            for data in response.iter_bytes():
                *lines, pending = (pending + data).split(b"\n")
                for event in (line.removeprefix(b"data:").strip() for line in lines if line.startswith(b"data:")):
                    if event == b"[DONE]":
                        return
                    yield json.loads(event)
            raise ConnectionError("the reply broke off")

    def hang_up(self) -> None:
        """End all open requests, which makes the server drop them."""
        # Closing a connection would neither wake the thread that reads it, nor tell the server until that thread wakes.
        for open_socket in self._sockets.copy().values():
            with suppress(OSError):
                open_socket.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def _request(
        self, path: str, body: Mapping[str, object] | None, timeout: httpx2.Timeout
    ) -> Iterator[httpx2.Response]:
        # A bare transport uses no proxy, and unlike `httpx2.Client` does not log a line for every completion.
        transport = httpx2.HTTPTransport(verify=_ssl_context())

        def note_socket(event: str, info: dict[str, Any]) -> None:
            if event in ("connection.connect_tcp.complete", "connection.start_tls.complete"):
                self._sockets[transport] = info["return_value"].get_extra_info("socket")

        api_key = os.environ.get("VLLM_API_KEY")
        try:
            request = httpx2.Request(
                "GET" if body is None else "POST",
                self.url + path,
                json=body,
                headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
                extensions={"timeout": timeout.as_dict(), "trace": note_socket},
            )
            with transport, closing(transport.handle_request(request)) as response:
                if response.status_code != httpx2.codes.OK:
                    raise self._status_error(path, response)
                yield response
        except httpx2.TimeoutException:
            raise self.timeout_error(f"after a request for {path}") from None
        except (OSError, httpx2.RequestError, httpx2.InvalidURL) as error:
            raise self.error(f"is gone: {path} ended in {error!r}. Start it again, and resume the run.") from None
        except json.JSONDecodeError:
            raise self.error(f"did not answer {path} with JSON. Check the address.") from None
        finally:
            self._sockets.pop(transport, None)

    def _status_error(self, path: str, response: httpx2.Response) -> ServerError:
        if response.status_code == httpx2.codes.NOT_FOUND and path == _IMAGES_PATH:
            return self.error(f"has no {path}, which images need. Start it with --enable-scale-out.")
        if response.status_code == httpx2.codes.NOT_FOUND and not path.startswith("/v1/"):
            return self.error(f"has no {path}. Start vLLM 0.32 or later with VLLM_SERVER_DEV_MODE=1.")
        message = response.read().decode(errors="replace")
        with suppress(ValueError, KeyError, TypeError):
            message = json.loads(message)["error"]["message"]
        return self.error(f"answered {path} with status {response.status_code}: {message!r:.400}.")


@dataclass(frozen=True)
class ServerInfo:
    """How the server was started."""

    device: str
    dtype: torch.dtype
    max_model_len: int
    logprobs_mode: str
    transfer_backend: str | None

    @classmethod
    def fetch(cls, client: VLLMClient, on_progress: Callable[[], None]) -> Self:
        """Waits for a server that is still starting."""
        client.wait_until_up(on_progress)
        try:
            config = client.call("/server_info?config_format=json")["vllm_config"]
            model = config["model_config"]
            return cls(
                dtype=getattr(torch, model["dtype"].removeprefix("torch.")),
                device=config["device_config"]["device"],
                max_model_len=model["max_model_len"],
                logprobs_mode=model["logprobs_mode"],
                transfer_backend=(config.get("weight_transfer_config") or {}).get("backend"),
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise client.error(f"describes itself in an unknown way ({error!r}). Use vLLM 0.32 to 0.36.") from None

    def why_incomparable(self, params: SamplingParams, temperature: float, regex: str | None) -> str | None:
        """Why the server's log-probs cannot be compared with a policy's at `temperature`, or None if they can."""
        if regex:
            return "they are taken among the tokens that vllm_structured_outputs_regex allows"
        if self.logprobs_mode == "raw_logprobs" and temperature == 1:
            return None
        if self.logprobs_mode == "processed_logprobs" and params.temperature == temperature and not params.has_filters:
            return None
        return (
            f"it runs with --logprobs-mode {self.logprobs_mode}. raw_logprobs serves a temperature of 1, and "
            "processed_logprobs serves any temperature, but no top_k, top_p, min_p or other filter"
        )


@dataclass(frozen=True)
class VLLMGenerator:
    """Each turn of each sequence is one request, with its own seed.

    `weight_version` returns the name of the weights that the server should hold.
    """

    client: VLLMClient
    params: SamplingParams
    max_num_seqs: int
    on_progress: Callable[[], None]
    weight_version: Callable[[], str]
    regex: str | None = None
    with_log_probs: bool = True

    @contextmanager
    def session(self, policy: Policy, sequences: list[Sequence]) -> Iterator[RunTurn]:
        for sequence in sequences:
            if sequence.max_tokens(self.params) < 1:
                raise self.client.error(
                    f"holds {self.params.max_model_len:,} tokens, and a prompt has {len(sequence.prompt):,}. "
                    "Raise its --max-model-len."
                )
        generator = replace(self, params=suppress_media(self.params, policy))
        images = ImagePrompts(policy.vision.reader, self.weight_version()) if policy.vision else None
        try:
            with closing(threads.Pool(self.max_num_seqs)) as pool:
                yield functools.partial(generator._run_turn, pool, images)
        finally:
            self.client.hang_up()
        served = self.client.call("/weight_info")["weight_version"]
        if served != self.weight_version():
            raise self.client.error(
                f"serves the weights {served!r}, not this run's {self.weight_version()!r}. It has been restarted, or "
                "another run is using it. Give the run a server of its own, and resume."
            )

    def _run_turn(
        self, pool: threads.Pool, images: ImagePrompts | None, groups: list[list[Sequence]], on_turn_end: OnTurnEnd
    ) -> None:
        """The pool's threads only read the responses. Sequences change on this thread."""
        chunks: queue.SimpleQueue[tuple[Sequence, _Chunk | Exception]] = queue.SimpleQueue()

        def read_response(sequence: Sequence, path: str, request: dict[str, object]) -> None:
            try:
                for chunk in self.client.stream(path, request):
                    chunks.put((sequence, chunk))
            except Exception as error:
                chunks.put((sequence, error))

        sequences = [sequence for group in groups for sequence in group]
        for sequence in sequences:
            pool.submit(functools.partial(read_response, sequence, *self._build_request(sequence, images)))
            self.on_progress()
        running = set(sequences)
        while running:
            try:
                sequence, chunk = chunks.get(timeout=self.client.timeout)
            except queue.Empty:
                raise self.client.timeout_error("while it generated") from None
            if isinstance(chunk, Exception):
                raise chunk
            self.on_progress()
            if self._append_chunk(sequence, chunk):
                running.remove(sequence)
                on_turn_end(sequence)

    def _build_request(self, sequence: Sequence, images: ImagePrompts | None) -> tuple[str, dict[str, object]]:
        """Its path and its body."""
        settings = self._settings(sequence)
        common = {
            "cache_salt": self.weight_version(),  # so that no prefix is reused that older weights computed
            "return_token_ids": True,
            "stream": True,
        }
        if images and has_images(sequence.all_tokens):
            return _IMAGES_PATH, {**images.request(sequence), "sampling_params": settings, **common}
        as_ids = {"return_tokens_as_token_ids": True} if self.params.top_log_probs else {}
        return _TEXT_PATH, {"prompt": sequence.all_tokens.tolist(), **settings, **as_ids, **common}

    def _settings(self, sequence: Sequence) -> dict[str, object]:
        """Every setting is given, since the server would take a missing one from the model's generation config."""
        params = self.params
        remaining = sequence.max_tokens(params) - len(sequence.tokens)
        return {
            "seed": key(sequence.key, len(sequence.tokens)),
            "max_tokens": remaining,
            "min_tokens": min(params.min_new_tokens, remaining),
            "temperature": params.temperature if params.do_sample else 0.0,
            "top_k": params.top_k,
            "top_p": params.top_p,
            "min_p": params.min_p,
            "repetition_penalty": params.repetition_penalty,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "logit_bias": dict.fromkeys(map(str, params.suppress_tokens), _MIN_LOGIT_BIAS) or None,
            "structured_outputs": self.regex and {"regex": self.regex},
            "stop_token_ids": sorted(params.stop_tokens),
            **({"stop": params.stop_strings.strings, "skip_special_tokens": False} if params.stop_strings else {}),
            "ignore_eos": True,
            "logprobs": params.top_log_probs if self.with_log_probs else None,
            "stream_interval": _TOKENS_PER_CHUNK,
        }

    def _append_chunk(self, sequence: Sequence, chunk: _Chunk) -> bool:
        """Returns whether the sequence's turn has ended."""
        if not chunk.get("choices"):
            raise self.client.error(f"failed while it generated: {chunk!r:.400}.")
        if (read := chunk.get("prompt_token_ids")) and read != (own := token_ids(sequence.all_tokens).tolist()):
            raise self.client.error(
                f"made other tokens of a prompt with images than the trainer did: {len(read):,} against {len(own):,}. "
                "Give it the same processor's settings, with --mm-processor-kwargs."
            )
        choice = chunk["choices"][0]
        sequence.tokens += choice["token_ids"] or []
        if self.with_log_probs and choice["token_ids"]:
            scores = choice["logprobs"]
            log_probs = scores.get("token_logprobs") or [entry["logprob"] for entry in scores["content"]]
            sequence.log_probs += [math.nan if log_prob is None else log_prob for log_prob in log_probs]
            for entries in scores["top_logprobs"] if self.params.top_log_probs else ():
                likeliest = sorted(entries.items(), key=lambda entry: -entry[1])[: self.params.top_log_probs]
                sequence.top.append([(int(name.removeprefix("token_id:")), value) for name, value in likeliest])
        reason = choice["finish_reason"]
        if reason and not (reason in ("stop", "length") and sequence.turn_length):
            raise self.client.error(f"gave up a completion ({reason}). Another run may be using it.")
        return bool(reason)
