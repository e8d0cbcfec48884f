"""Each process's peak memory under each engine, on two processes: `python -m benchmarks.engine_memory`."""

import json
import sys
import tempfile

import abreast
from abreast.ranks import gather_objects, rank
from benchmarks import speed, workloads

ENGINES = {
    "none": {},
    "ZeRO 1": {"deepspeed": {"zero_optimization": {"stage": 1}}},
    "ZeRO 2": {"deepspeed": {"zero_optimization": {"stage": 2}}},
    "FSDP2": {"fsdp": True},
}


def measure(engine):
    """SFT with AdamW: three steps of four rows of 64 tokens, so that the weights' state outweighs the activations."""
    rows, timer = [{"input_ids": list(range(100 + row, 164 + row))} for row in range(12)], workloads.StepTimer()
    with tempfile.TemporaryDirectory() as folder:
        config = workloads.config(folder, 3, 1) | {"gradient_accumulation_steps": 2} | ENGINES[engine]
        trainer = abreast.SFTTrainer(workloads.MODEL, abreast.SFTConfig(**config), None, rows, callbacks=[timer])
        loss = trainer.train().training_loss
    return {
        "peaks": gather_objects(workloads.peak_mib()),
        "seconds": (timer.times[2] - timer.times[0]) / 2,
        "loss": loss,
    }


def main():
    speed.ALLOCATOR.clear()  # the allocator as users have it
    print("| Engine | Peak MiB: rank 0 | rank 1 | Seconds a step | Mean loss |\n|---|---|---|---|---|")
    for engine in ENGINES:
        peaks, seconds, loss = speed.run_module("benchmarks.engine_memory", engine, processes=2).values()
        print(f"| {engine} | {peaks[0]:,} | {peaks[1]:,} | {seconds:.1f} | {loss:.5f} |", flush=True)


if __name__ == "__main__":
    if not sys.argv[1:]:
        main()
    elif (result := measure(sys.argv[1])) and not rank():
        print(json.dumps(result))
