"""Distilling SmolLM2-360M into SmolLM2-135M: `python -m benchmarks.distillation LIBRARY QUESTIONS.jsonl`.

LIBRARY is abreast or trl, and the same script runs either. The file has a `question` on each line, as GSM8K has.
With `--held_out N`, it also gives the reverse KL on the student's own answers to the last N, before and after.
"""

import argparse
import importlib
import json
import resource
import tempfile
import time
from pathlib import Path

from datasets import Dataset
from transformers import TrainerCallback

STUDENT, TEACHER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))


class Clock(TrainerCallback):
    def __init__(self):
        self.marks = []

    def on_step_end(self, args, state, control, **_):
        self.marks.append((time.perf_counter(), state.num_input_tokens_seen))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["abreast", "trl"])
    parser.add_argument("questions", type=Path)
    for name, default in (("steps", 4), ("batch", 16), ("micro_batch", 4), ("length", 64), ("held_out", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--learning_rate", type=float, default=2e-5)
    options = parser.parse_args()
    library, clock = importlib.import_module(options.library), Clock()
    lines = options.questions.read_text().splitlines()
    rows = [{"prompt": [{"role": "user", "content": json.loads(line)["question"]}]} for line in lines]
    train_rows, held_out = rows[: options.steps * options.batch], rows[len(rows) - options.held_out :]

    with tempfile.TemporaryDirectory() as folder:
        args = library.DistillationConfig(
            output_dir=folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.micro_batch,
            gradient_accumulation_steps=options.batch // options.micro_batch,
            max_completion_length=options.length,
            learning_rate=options.learning_rate,
            shuffle_dataset=False,
            bf16=False,
            model_init_kwargs={"dtype": "float32"},
            teacher_model_init_kwargs={"dtype": "float32"},
            activation_checkpointing=False,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = library.DistillationTrainer(STUDENT, TEACHER, args, Dataset.from_list(train_rows), callbacks=[clock])
        kl = [trainer.evaluate(Dataset.from_list(held_out))["eval_loss"]] if held_out else []
        trainer.train()
        kl += [trainer.evaluate(Dataset.from_list(held_out))["eval_loss"]] if held_out else []

    (started, first), (ended, last) = clock.marks[0], clock.marks[-1]  # the first step warms up
    figures = {
        "seconds_per_step": round((ended - started) / (options.steps - 1), 2),
        "tokens_per_second": round((last - first) / (ended - started), 1),
        "peak_rss_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        "loss": [round(entry["loss"], 4) for entry in trainer.state.log_history if "loss" in entry],
        "held_out_kl": kl,
    }
    print(json.dumps({"library": options.library, **figures}))


if __name__ == "__main__":
    main()
