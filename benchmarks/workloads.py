"""One training run under one library, as a user's script. It prints its figures as JSON. See `benchmarks.speed`."""

import argparse
import importlib
import json
import os
import resource
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import datasets
import transformers

from benchmarks.limit import Work

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 16


def problems(path):
    """GSM8K's training split (Cobbe et al., 2021): from a JSONL file, or from the hub."""
    if path:
        return [json.loads(line) for line in Path(path).read_text().splitlines()]
    return datasets.load_dataset("openai/gsm8k", "main", split="train").to_list()


def user(text):
    return [{"role": "user", "content": text}]


def assistant(text):
    return [{"role": "assistant", "content": text}]


@dataclass
class Run:
    """`texts` gets each step's (prompt, answer) tokens, from which the arithmetic limit is counted."""

    library: object
    config: dict
    rows: list
    texts: list = field(default_factory=list)

    def __post_init__(self):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    def grpo(self, examples, most_tokens):
        def prompt(number):
            *solved, asked = self.rows[number * (examples + 1) :][: examples + 1]
            shots = [turn for row in solved for turn in user(row["question"]) + assistant(row["answer"])]
            return {"prompt": shots + user(asked["question"])}

        def varied(prompts, completion_ids, **_):
            """It differs within every group, so that no group can be skipped."""
            self.texts.append([(self._ids(p, True), ids) for p, ids in zip(prompts, completion_ids, strict=True)])
            return [sum(ids) % 101 / 101 for ids in completion_ids]

        args = self.library.GRPOConfig(
            num_generations=8, max_completion_length=most_tokens, shuffle_dataset=False, **self.config
        )
        return self.library.GRPOTrainer(MODEL, varied, args, datasets.Dataset.from_list([*map(prompt, range(64))]))

    def sft(self):
        data = self._answered(completion=0)
        return self.library.SFTTrainer(MODEL, args=self.library.SFTConfig(**self.config), train_dataset=data)

    def dpo(self):
        data = self._answered(chosen=0, rejected=1)
        return self.library.DPOTrainer(MODEL, args=self.library.DPOConfig(**self.config), train_dataset=data)

    def _answered(self, **columns):
        """Each column has the answer of the problem that many rows on."""
        self.config["train_sampling_strategy"], count = "sequential", BATCH * self.config["max_steps"]
        data = [
            {
                "prompt": user(row["question"]),
                **{c: assistant(self.rows[n + on]["answer"]) for c, on in columns.items()},
            }
            for n, row in enumerate(self.rows[:count])
        ]
        for start in range(0, count, BATCH):
            pairs = [(row["prompt"], row[column]) for row in data[start : start + BATCH] for column in columns]
            self.texts.append([(ids := self._ids(p, True), self._ids(p + a, False)[len(ids) :]) for p, a in pairs])
        return datasets.Dataset.from_list(data)

    def _ids(self, messages, reply):
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=reply, return_dict=False)


WORKLOADS = {
    "grpo-long-prompt": lambda run: run.grpo(examples=2, most_tokens=64),
    "grpo-long-completion": lambda run: run.grpo(examples=0, most_tokens=256),
    "dpo": Run.dpo,
    "sft": Run.sft,
}


class Laps(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *_, **__):
        self.times.append(time.perf_counter())


def config(folder, steps, micro_batch):
    return {
        "output_dir": folder,
        "max_steps": steps,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": BATCH // micro_batch // int(os.environ.get("WORLD_SIZE", 1)),
        "use_cpu": True,
        "bf16": False,
        "model_init_kwargs": {"dtype": "float32"},
        "activation_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["abreast", "trl"])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--data")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--settings", type=json.loads, default={"micro_batch": 2}, help="and any config fields")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        settings = config(folder, flags.steps, flags.settings.pop("micro_batch")) | flags.settings
        run, laps = Run(importlib.import_module(flags.library), settings, problems(flags.data)), Laps()
        trainer = WORKLOADS[flags.workload](run)
        trainer.add_callback(laps)
        started = time.perf_counter()
        trainer.train()
    first, *timed = [entry for entry in trainer.state.log_history if "loss" in entry]
    seconds, method = laps.times[-1] - laps.times[0], flags.workload.partition("-")[0]
    figures = {
        "tokens_per_second": (timed[-1]["num_tokens"] - first["num_tokens"]) / seconds,
        "seconds_per_step": seconds / len(timed),
        "whole_tokens_per_second": timed[-1]["num_tokens"] / (laps.times[-1] - started),
        "peak_mib": peak_mib(),
        "work": Work.of(trainer.model, method, run.texts[1:]),
        "phases": {key: sum(e.get(key, 0) for e in timed) / len(timed) for key in timed[-1] if key.startswith("time/")},
    }
    if trainer.is_world_process_zero():
        print(json.dumps(figures))


if __name__ == "__main__":
    main()
