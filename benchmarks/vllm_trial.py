"""GRPO against a real `vllm serve` on loopback: does the reward rise, and does each update arrive?

    python -m benchmarks.vllm_trial --vllm path/to/bin/vllm

Each step's completions are also scored with the weights of the step before, which is what a server that had missed
the update would report. With `--images` it is SmolVLM that describes pictures, and that is left out.
"""

import argparse
import copy
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
from peft import LoraConfig
from transformers import AutoProcessor

from abreast import GRPOConfig, GRPOTrainer
from abreast.rollout.vllm_client import VLLMClient
from benchmarks.images import draw

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False, "size": {"longest_edge": 512}}
TOPICS = ["the sea", "a cat", "winter", "bread", "trains", "the moon", "rain", "chess"]


@contextmanager
def run_server(program, dtype, images, log):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --dtype {dtype} --max-model-len 256 --enforce-eager"
    settings = {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "PATH": f"{Path(shutil.which(program)).parent}{os.pathsep}{os.environ['PATH']}",
    }
    served = [VISION_MODEL, "--enable-scale-out", "--mm-processor-kwargs", json.dumps(ONE_TILE)] if images else [MODEL]
    command, environment = [program, "serve", *served, *flags.split()], os.environ | settings
    server = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        try:
            server.wait(20)
        except subprocess.TimeoutExpired:
            os.killpg(server.pid, signal.SIGKILL)


@contextmanager
def record_exchanges(file):
    """Keep the first exchange of each kind, which the tests compare their fake server with."""
    call, stream, exchanges = VLLMClient.call, VLLMClient.stream, {}

    def keep(path, request, reply, streamed):
        if path.startswith("/server_info"):  # the rest describes this machine
            config = reply["vllm_config"]
            model = {name: config["model_config"][name] for name in ("dtype", "max_model_len", "logprobs_mode")}
            others = {name: config[name] for name in ("device_config", "weight_transfer_config")}
            reply = {"vllm_config": {"model_config": model, **others}}
        if path == "/collective_rpc":
            request = {**request, "kwargs": {"weights_path": "FOLDER"}}
        exchanges.setdefault((path, streamed), {"path": path, "stream": streamed, "request": request, "reply": reply})

    def recorded_call(client, path, body=None):
        keep(path, body, reply := call(client, path, body), False)
        return reply

    def recorded_stream(client, path, body):
        keep(path, body, events := list(stream(client, path, body)), True)
        return events

    with mock.patch.multiple(VLLMClient, call=recorded_call, stream=recorded_stream):
        yield
    file.write_text("[\n" + ",\n".join(map(json.dumps, exchanges.values())) + "\n]\n")


def capitals(completions):
    texts = [completion[0]["content"] for completion in completions]
    return [sum(word[0].isupper() for word in text.split()) / max(len(text.split()), 1) for text in texts]


class Staleness:
    """A reward function that returns None, and logs how far the last step's weights are from this step's."""

    def __init__(self):
        self.trainer = self.previous = None

    @torch.no_grad()
    def __call__(self, prompts, completion_ids, log_metric, **_):
        model, tokenizer, gaps = self.trainer.model, self.trainer.processing_class, []
        for prompt, ids in list(zip(prompts, completion_ids, strict=True))[::4] if self.previous else ():
            start = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
            now, before = (
                scorer(torch.tensor([start + ids])).logits[0, len(start) - 1 : -1].log_softmax(-1)[range(len(ids)), ids]
                for scorer in (model, self.previous)
            )
            gaps.append((now - before).abs())
        if gaps:
            log_metric("stale_gap", torch.cat(gaps).mean())
        self.previous = copy.deepcopy(model)
        return [None] * len(prompts)


def train(url, folder, steps, lora, images):
    config = GRPOConfig(
        folder,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=url,
        max_steps=steps,
        global_batch_size=16,
        per_device_train_batch_size=8,
        max_completion_length=12,
        learning_rate=1e-3 if lora else 5e-5,
        lr_scheduler_type="constant",
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if lora else None
    if images:
        processor = AutoProcessor.from_pretrained(VISION_MODEL, **ONE_TILE)
        prompt = [{"role": "user", "content": "Describe this picture."}]
        rows = [{"prompt": prompt, "image": draw(seed, (512, 512))} for seed in range(8)]
        trainer = GRPOTrainer(VISION_MODEL, capitals, config, rows, processing_class=processor, peft_config=adapter)
    else:
        rows = [{"prompt": [{"role": "user", "content": f"Say something about {topic}."}]} for topic in TOPICS]
        staleness = Staleness()
        trainer = staleness.trainer = GRPOTrainer(MODEL, [capitals, staleness], config, rows, peft_config=adapter)
    trainer.train()
    return [entry for entry in trainer.state.log_history if "reward" in entry]


def print_table(name, entries):
    print(f"\n| {name}: step |", *(f"{entry['step']} |" for entry in entries))
    print("|---" * (len(entries) + 1) + "|")
    for label, metric, form in (
        ("Reward", "reward", ".2f"),
        ("Gap to the server", "sampling/sampling_logp_difference/mean", ".0e"),
        ("Gap to the last step's weights", "stale_gap", ".2f"),
    ):
        print(f"| {label} |", *(f"{entry[metric]:{form}} |" if metric in entry else "|" for entry in entries))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vllm", default="vllm", help="the vllm program, which may be in an environment of its own")
    parser.add_argument("--dtype", default="float32", help="the server's")
    parser.add_argument("--images", action="store_true")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--record", type=Path, help="write the server's replies to this file")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        log = stack.enter_context(Path("vllm-server.log").open("w"))
        url = stack.enter_context(run_server(options.vllm, options.dtype, options.images, log))
        if options.record:
            stack.enter_context(record_exchanges(options.record))
        kinds = {"All weights": False, "LoRA": True}
        runs = {name: train(url, folder, options.steps, lora, options.images) for name, lora in kinds.items()}
    for name, entries in runs.items():
        print_table(name, entries)


if __name__ == "__main__":
    main()
