"""GRPO on SmolVLM with 8 completions a picture, under abreast and TRL: `python -m benchmarks.images`.

Both run this one script, with all weights trained, a new picture for each prompt, and the same settings.
"""

import argparse
import importlib
import json
import random
import sys
import tempfile

import datasets
import transformers
from PIL import Image, ImageDraw

from benchmarks.speed import run_module
from benchmarks.workloads import StepTimer, config, peak_mib, user

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
COMPLETIONS = 8
TILE = 512  # pixels


def draw(seed, size):
    rng, picture = random.Random(seed), Image.new("RGB", size, "white")
    for _ in range(6):
        x, y = (rng.randrange(side - 100) for side in size)
        ImageDraw.Draw(picture).ellipse((x, y, x + 100, y + 100), fill=tuple(rng.randrange(256) for _ in "rgb"))
    return picture


def checksum_reward(completion_ids, **_):
    """It differs within every group, so that no group can be skipped."""
    return [sum(ids) % 101 / 101 for ids in completion_ids]


def measure(library, flags):
    size = (TILE * flags.width, TILE)
    processor = transformers.AutoProcessor.from_pretrained(
        MODEL, size={"longest_edge": size[0]}, do_image_splitting=flags.width > 1
    )
    prompt = user("Describe this picture in one sentence.")
    rows = [{"prompt": prompt, "image": draw(seed, size)} for seed in range(flags.steps * flags.pictures)]
    with tempfile.TemporaryDirectory() as folder:
        settings = config(folder, flags.steps, flags.micro_batch)
        settings["gradient_accumulation_steps"] = flags.pictures * COMPLETIONS // flags.micro_batch
        args = library.GRPOConfig(num_generations=COMPLETIONS, max_completion_length=flags.tokens, **settings)
        dataset, timer = datasets.Dataset.from_list(rows), StepTimer()
        trainer = library.GRPOTrainer(MODEL, checksum_reward, args, dataset, processing_class=processor)
        trainer.add_callback(timer)
        trainer.train()
    _, *timed = [entry for entry in trainer.state.log_history if "loss" in entry]
    return {
        "seconds_per_step": (timer.times[-1] - timer.times[0]) / len(timed),
        "completion_tokens": sum(entry["completions/mean_length"] for entry in timed) / len(timed),
        "peak_mib": peak_mib(),
        "phases": {name: round(value, 2) for name, value in timed[-1].items() if name.startswith("time/")},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["abreast", "trl"], help="measure one library, and print its JSON")
    parser.add_argument("--steps", type=int, default=3, help="the first is not timed")
    parser.add_argument("--pictures", type=int, default=1, help="in a step")
    parser.add_argument("--width", type=int, default=1, help="of a picture in tiles. Above 1, an overview is added")
    parser.add_argument("--tokens", type=int, default=32, help="the longest completion")
    parser.add_argument("--micro_batch", type=int, default=2)
    flags = parser.parse_args()
    if flags.only:
        print(json.dumps(measure(importlib.import_module(flags.only), flags)))
        return
    ours, theirs = (run_module("benchmarks.images", *sys.argv[1:], f"--only={name}") for name in ("abreast", "trl"))
    print("| | Seconds a step | Tokens a completion | Peak MiB |\n|---|---|---|---|")
    for name, result in (("abreast", ours), ("TRL", theirs)):
        seconds, tokens, peak = (result[key] for key in ("seconds_per_step", "completion_tokens", "peak_mib"))
        print(f"| {name} | {seconds:.1f} | {tokens:.0f} | {peak:,} |")
    speed, memory = theirs["seconds_per_step"] / ours["seconds_per_step"], ours["peak_mib"] / theirs["peak_mib"]
    print(f"\n{speed:.1f} times as fast, in {memory:.2f} of the memory. abreast's last step: {ours['phases']}")


if __name__ == "__main__":
    main()
