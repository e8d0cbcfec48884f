"""Time to the first step, and memory, on a generated data set of any size.

python benchmarks/many_rows.py 300000000 [--packing]
"""

import argparse
import json
import random
import resource
import tempfile
import time

import transformers

import abreast

WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog"]


class Generated:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return self.rows

    def __getitem__(self, number):
        rng = random.Random(number)
        return {"text": " ".join(rng.choices(WORDS, k=rng.randint(5, 40)))}


class OneStep(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        self.began = time.perf_counter()

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = control.should_save = True


def seconds_to_a_step(folder, options, *, resume):
    """From before the model is loaded."""
    started, clock = time.perf_counter(), OneStep()
    args = abreast.SFTConfig(folder, global_batch_size=4, packing=options.packing, max_length=64, disable_tqdm=True)
    trainer = abreast.SFTTrainer(
        "distilbert/distilgpt2", args, train_dataset=Generated(options.rows), callbacks=[clock]
    )
    trainer.train(resume_from_checkpoint=resume)
    return round(clock.began - started, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=int)
    parser.add_argument("--packing", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        result = {"first_step_s": seconds_to_a_step(folder, options, resume=False)}
        result["peak_mib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        result["resumed_step_s"] = seconds_to_a_step(folder, options, resume=True)
    print(json.dumps({**vars(options), **result}))


if __name__ == "__main__":
    main()
