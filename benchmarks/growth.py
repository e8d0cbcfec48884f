"""A GRPO step's time and memory at ten times the prompt, the group and the rows: `python -m benchmarks.growth`."""

import json
import random
import sys
import tempfile

import abreast
from benchmarks import speed, workloads
from benchmarks.limit import Work

BASE = {"prompt": 100, "group": 4, "prompts": 2}
COMPLETION = 16


def measure(prompt, group, prompts):
    """Prompts of random digits, which are a token each and share no start. No completion ends early."""
    rng, texts, timer = random.Random(0), [], workloads.StepTimer()
    rows = [{"prompt": "".join(rng.choices("0123456789", k=prompt))} for _ in range(2 * prompts)]

    def random_reward(prompts, completion_ids, **_):
        texts.append(list(zip(prompts, completion_ids, strict=True)))
        return [rng.random() for _ in prompts]

    with tempfile.TemporaryDirectory() as folder:
        config = workloads.config(folder, 2, 2) | {"gradient_accumulation_steps": prompts * group // 2}
        lengths = {"max_completion_length": COMPLETION, "generation_kwargs": {"min_new_tokens": COMPLETION}}
        args = abreast.GRPOConfig(num_generations=group, **lengths, **config)
        trainer = abreast.GRPOTrainer(workloads.MODEL, random_reward, args, rows, callbacks=[timer])
        trainer.train()
    work = sum(Work.of(trainer.model, "grpo", texts[1:]))
    return {"work": work, "seconds": timer.times[1] - timer.times[0], "peak_mib": workloads.peak_mib()}


def main():
    cases = {"base": BASE} | {f"10 times the {name}": BASE | {name: 10 * size} for name, size in BASE.items()}
    results = {name: speed.run_module("benchmarks.growth", json.dumps(sizes)) for name, sizes in cases.items()}
    print("| | Work | Seconds | Peak MiB |\n|---|---|---|---|")
    for name, result in results.items():
        work, seconds, memory = (result[key] / results["base"][key] for key in result)
        cells = f"{result['seconds']:.1f} ({seconds:.1f}) | {result['peak_mib']:,} ({memory:.1f})"
        print(f"| {name} | {work:.1f} | {cells} |")


if __name__ == "__main__":
    if sys.argv[1:]:  # one case, in a process of its own
        print(json.dumps(measure(**json.loads(sys.argv[1]))))
    else:
        main()
