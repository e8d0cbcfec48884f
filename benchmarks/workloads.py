"""One training run under one library, as a user's script. It prints its metrics as JSON. See `benchmarks.speed`."""

import argparse
import importlib
import json
import os
import resource
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

import datasets
import peft
import transformers

from benchmarks.limit import Work

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 16


def load_problems(path):
    """GSM8K's training split (Cobbe et al., 2021): from a JSONL file, or from the hub."""
    if path:
        return [json.loads(line) for line in Path(path).read_text().splitlines()]
    return datasets.load_dataset("openai/gsm8k", "main", split="train").to_list()


def user(text):
    return [{"role": "user", "content": text}]


def assistant(text):
    return [{"role": "assistant", "content": text}]


@dataclass
class TrainerFactory:
    """Builds a workload's trainer from `library`, which is the module `abreast` or `trl`.

    `step_tokens` collects each step's (prompt ids, answer ids), from which the arithmetic limit is counted.
    """

    library: ModuleType
    config: dict
    problems: list[dict[str, str]]
    step_tokens: list[list[tuple[list[int], list[int]]]] = field(default_factory=list)

    def __post_init__(self):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    def grpo(self, shots, max_completion_length, model=MODEL, **arguments):
        """Each prompt is `shots` worked examples and then a question."""

        def few_shot_row(index):
            *examples, problem = self.problems[index * (shots + 1) :][: shots + 1]
            turns = [turn for example in examples for turn in user(example["question"]) + assistant(example["answer"])]
            return {"prompt": turns + user(problem["question"])}

        def checksum_reward(prompts, completion_ids, **_):
            """It differs within every group, so that no group can be skipped."""
            prompt_ids = [self._tokenize(prompt, add_generation_prompt=True) for prompt in prompts]
            self.step_tokens.append(list(zip(prompt_ids, completion_ids, strict=True)))
            return [sum(ids) % 101 / 101 for ids in completion_ids]

        args = self.library.GRPOConfig(
            num_generations=8, max_completion_length=max_completion_length, shuffle_dataset=False, **self.config
        )
        dataset = datasets.Dataset.from_list([few_shot_row(index) for index in range(64)])
        return self.library.GRPOTrainer(model, checksum_reward, args, dataset, **arguments)

    def sft(self, **arguments):
        args = self.library.SFTConfig(train_sampling_strategy="sequential", **self.config)
        return self.library.SFTTrainer(MODEL, args=args, train_dataset=self._dataset(completion=0), **arguments)

    def dpo(self):
        args = self.library.DPOConfig(train_sampling_strategy="sequential", **self.config)
        return self.library.DPOTrainer(MODEL, args=args, train_dataset=self._dataset(chosen=0, rejected=1))

    def lora(self, workload, **arguments):
        """As people run it: an adapter on every linear layer, and activation checkpointing left at its default."""
        del self.config["activation_checkpointing"]
        return workload(self, peft_config=peft.LoraConfig(r=16, target_modules="all-linear"), **arguments)

    def hybrid_model(self):
        """The folder of a model with random weights in Qwen3.5's layout: three DeltaNet layers to one of attention."""
        sizes = {"hidden_size": 768, "intermediate_size": 2304, "num_hidden_layers": 12, "tie_word_embeddings": True}
        heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
        heads |= {"linear_num_key_heads": 6, "linear_num_value_heads": 6}
        tokens = {name: getattr(self.tokenizer, name) for name in ("vocab_size", "eos_token_id", "pad_token_id")}
        folder = f"{self.config['output_dir']}/hybrid"
        transformers.set_seed(0)
        transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**sizes, **heads, **tokens)).save_pretrained(
            folder
        )
        self.tokenizer.save_pretrained(folder)
        return folder

    def _dataset(self, **offsets):
        """Rows with a prompt, and for each keyword a column with the answer to the problem that many rows later."""
        rows = []
        for index in range(BATCH_SIZE * self.config["max_steps"]):
            if index % BATCH_SIZE == 0:
                self.step_tokens.append([])
            row = {"prompt": user(self.problems[index]["question"])}
            prompt_ids = self._tokenize(row["prompt"], add_generation_prompt=True)
            for column, offset in offsets.items():
                row[column] = assistant(self.problems[index + offset]["answer"])
                answer_ids = self._tokenize(row["prompt"] + row[column])[len(prompt_ids) :]
                self.step_tokens[-1].append((prompt_ids, answer_ids))
            rows.append(row)
        return datasets.Dataset.from_list(rows)

    def _tokenize(self, messages, **options):
        return self.tokenizer.apply_chat_template(messages, return_dict=False, **options)


WORKLOADS = {
    "grpo-long-prompt": lambda factory: factory.grpo(shots=2, max_completion_length=64),
    "grpo-long-completion": lambda factory: factory.grpo(shots=0, max_completion_length=256),
    "dpo": TrainerFactory.dpo,
    "sft": TrainerFactory.sft,
    "sft-lora": lambda factory: factory.lora(TrainerFactory.sft),
    "grpo-lora": lambda factory: factory.lora(TrainerFactory.grpo, shots=1, max_completion_length=128),
    "grpo-hybrid": lambda factory: factory.grpo(shots=2, max_completion_length=64, model=factory.hybrid_model()),
}


class StepTimer(transformers.TrainerCallback):
    """Records the time at which each step ends."""

    def __init__(self):
        self.times = []

    def on_step_end(self, *_, **__):
        self.times.append(time.perf_counter())


def config(folder, steps, micro_batch):
    return {
        "output_dir": folder,
        "max_steps": steps,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": BATCH_SIZE // micro_batch // int(os.environ.get("WORLD_SIZE", 1)),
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
        factory = TrainerFactory(importlib.import_module(flags.library), settings, load_problems(flags.data))
        trainer, timer = WORKLOADS[flags.workload](factory), StepTimer()
        trainer.add_callback(timer)
        started = time.perf_counter()
        trainer.train()
    first, *timed = [entry for entry in trainer.state.log_history if "loss" in entry]
    seconds, method = timer.times[-1] - timer.times[0], flags.workload.partition("-")[0]
    phases = [name for name in timed[-1] if name.startswith("time/")]
    metrics = {
        "tokens_per_second": (timed[-1]["num_tokens"] - first["num_tokens"]) / seconds,
        "seconds_per_step": seconds / len(timed),
        "whole_tokens_per_second": timed[-1]["num_tokens"] / (timer.times[-1] - started),
        "peak_mib": peak_mib(),
        "work": Work.of(trainer.model, method, factory.step_tokens[1:]),
        "phases": {name: sum(entry.get(name, 0) for entry in timed) / len(timed) for name in phases},
    }
    if trainer.is_world_process_zero():
        print(json.dumps(metrics))


if __name__ == "__main__":
    main()
