"""What `full_determinism` costs, and the hash of the weights that it gives, on SmolLM2-135M-Instruct.

    torchrun --standalone --nproc-per-node 2 benchmarks/determinism.py grpo --steps 10 [--off]

Hashes are comparable at the same number of threads, so set OMP_NUM_THREADS=1 for one process.
"""

import argparse
import hashlib
import json
import random
import resource
import statistics
import tempfile
from pathlib import Path

import abreast

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = Path(__file__).parents[1] / "examples/data/questions.jsonl"


def length_reward(completions, **kwargs):
    return [len(completion[0]["content"]) for completion in completions]


def grpo(config):
    questions = [json.loads(line)["question"] for line in QUESTIONS.read_text().splitlines()]
    rows = [{"prompt": [{"role": "user", "content": question}]} for question in questions]
    return abreast.GRPOTrainer(MODEL, length_reward, abreast.GRPOConfig(max_completion_length=24, **config), rows)


def sft(config):
    rng = random.Random(0)
    rows = [{"input_ids": rng.choices(range(40_000), k=rng.randint(100, 200))} for _ in range(256)]
    return abreast.SFTTrainer(MODEL, abreast.SFTConfig(**config), train_dataset=rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("method", choices=["sft", "grpo"])
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--micro-batch", type=int, default=8)
    parser.add_argument("--off", action="store_true", help="without full_determinism")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        config = {
            "output_dir": folder,
            "global_batch_size": 16,
            "per_device_train_batch_size": options.micro_batch,
            "max_steps": options.steps,
            "full_determinism": not options.off,
            "activation_checkpointing": False,
            "logging_steps": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        trainer = {"sft": sft, "grpo": grpo}[options.method](config)
        trainer.train()
    digest = hashlib.sha256()
    for weight in trainer.model.parameters():
        digest.update(weight.detach().cpu().numpy().tobytes())
    times = [entry["step_time"] for entry in trainer.state.log_history if "step_time" in entry]
    result = {
        "seconds_per_step": round(statistics.median(times[1:]), 2),
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        "weights": digest.hexdigest()[:16],
    }
    trainer.accelerator.print(json.dumps({**vars(options), "processes": abreast.ranks.size(), **result}))


if __name__ == "__main__":
    main()
