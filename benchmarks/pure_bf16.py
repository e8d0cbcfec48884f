"""Whether `pure_bf16` learns as float32 weights do, beside bfloat16 weights that are rounded to the nearest.

    python benchmarks/pure_bf16.py FOLDER

FOLDER holds GSM8K's `train.jsonl` and `test.jsonl`. Every run reads the same rows in the same order.
"""

import argparse
import gc
import json
import tempfile
from pathlib import Path
from unittest import mock

import torch

import abreast
from abreast.parallel import bf16_adamw


def read_rows(path, count):
    records = map(json.loads, path.read_text().splitlines()[:count])
    return [
        {
            "prompt": [{"role": "user", "content": record["question"]}],
            "completion": [{"role": "assistant", "content": record["answer"]}],
        }
        for record in records
    ]


def held_out_losses(options, **precision):
    """Before training, halfway and at the end."""
    gc.collect()  # the last run's model
    with tempfile.TemporaryDirectory() as folder:
        config = abreast.SFTConfig(
            folder,
            learning_rate=options.learning_rate,
            lr_scheduler_type="constant",
            global_batch_size=4,
            max_steps=options.steps,
            eval_on_start=True,
            eval_strategy="steps",
            eval_steps=0.5,
            save_strategy="no",
            disable_tqdm=True,
            **precision,
        )
        train, test = read_rows(options.folder / "train.jsonl", 2000), read_rows(options.folder / "test.jsonl", 48)
        trainer = abreast.SFTTrainer(options.model, config, train_dataset=train, eval_dataset=test)
        trainer.train()
    return [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    options = parser.parse_args()

    results = {
        "float32 throughout": held_out_losses(options, bf16=False, fp16=False),
        "float32, bf16 products": held_out_losses(options, bf16=True),
        "bf16, stochastic": held_out_losses(options, pure_bf16=True),
    }
    with mock.patch.object(bf16_adamw, "_round", lambda values, _: values.bfloat16()):
        torch.compiler.reset()  # a compiled update would keep its rounding
        results["bf16, to the nearest"] = held_out_losses(options, pure_bf16=True)
    print(f"\n{'Weights and moments':24}Held-out loss at the start, halfway and at the end")
    for name, losses in results.items():
        print(f"{name:24}{'  '.join(f'{loss:.4f}' for loss in losses)}")


if __name__ == "__main__":
    main()
