"""Asynchronous against synchronous GRPO on the tutorial's task: `python -m benchmarks.asynchronous [--reward]`.

By default it times both with a reward that waits as long as the rest of a synchronous step takes, as a remote judge
would. With `--reward`, it trains as the tutorial does, without the wait, and gives the held-out rewards.
"""

import argparse
import contextlib
import csv
import json
import runpy
import tempfile
import time
from pathlib import Path

import abreast
from abreast.rewards import exact_match_reward

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUIET = {"save_strategy": "no", "disable_tqdm": True, "log_level": "warning", "logging_steps": 100}


def turn(role, content):
    return [{"role": role, "content": content}]


def questions(name):
    rows = map(json.loads, Path(name).read_text().splitlines())
    return [{"prompt": turn("user", row["question"]), "solution": row["answer"]} for row in rows]


def prepare():
    """The tutorial's files and its SFT model, in the working folder."""
    runpy.run_path(str(Path(__file__).parents[1] / "examples/dates.py"))
    with Path("examples.csv").open() as file:
        rows = [
            {"prompt": turn("user", row["Question"]), "completion": turn("assistant", row["Answer"])}
            for row in csv.DictReader(file)
        ]
    args = abreast.SFTConfig("sft", global_batch_size=8, num_train_epochs=1, learning_rate=1e-4, **QUIET)
    trainer = abreast.SFTTrainer(MODEL, args=args, train_dataset=rows)
    trainer.train()
    trainer.save_model()


def create_trainer(method, steps, wait=0.0, **settings):
    def reward(completions, solution, **_):
        time.sleep(wait)
        return exact_match_reward(completions, solution)

    task = {"max_completion_length": 12, "num_generations_eval": 2, "global_batch_size": 32, "learning_rate": 1e-5}
    args = getattr(abreast, f"{method}Config")(
        method, max_steps=steps, lr_scheduler_type="linear", **task, **{**QUIET, **settings}
    )
    data = {"train_dataset": questions("practice.jsonl"), "eval_dataset": questions("test.jsonl")}
    return getattr(abreast, f"{method}Trainer")("sft", reward, args, **data)


def seconds(trainer):
    """Of the whole run, so with the time in which the pipeline fills."""
    return trainer.train().metrics["train_runtime"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reward", action="store_true")
    parser.add_argument("--steps", type=int, help="by default 14, or with --reward 30")
    parser.add_argument("--max_staleness", type=int, default=1)
    options = parser.parse_args()
    methods, steps = {"GRPO": {}, "AsyncGRPO": {"max_staleness": options.max_staleness}}, options.steps or 14
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        prepare()
        if options.reward:
            for method, settings in methods.items():
                trainer = create_trainer(method, options.steps or 30, **settings)
                trainer.train()
                print(f"{method}: held-out reward {trainer.evaluate()['eval_reward']:.3f}")
            return
        rest = seconds(create_trainer("GRPO", steps)) / steps
        slow, fast = (seconds(create_trainer(method, steps, rest, **settings)) for method, settings in methods.items())
        print(f"With a reward of {rest:.2f} s: GRPO {slow:.1f} s, AsyncGRPO {fast:.1f} s, {slow / fast:.2f}x")


if __name__ == "__main__":
    main()
