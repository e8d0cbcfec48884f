"""`abreast replay`: making a run's trainer again from the flags that its folder records, and replaying one step."""

import contextlib
import dataclasses
import sys
from pathlib import Path

from abreast.checkpoint.checkpointer import read_run_record
from abreast.cli.flags import Flag
from abreast.cli.job import create_job
from abreast.cli.methods import METHODS
from abreast.cli.train import configure_logging, prepare_inputs
from abreast.errors import InputError

# A replay is made on one process, and writes and sends nothing.
_LEFT_OUT = ("fsdp", "deepspeed", "report_to", "push_to_hub", "hub_", "resume_from_checkpoint", "rollout_processes")


def replay_run(run: Path, step: int) -> str:
    record, run = read_run_record(run), run.absolute()
    if not (command := record["command"]):
        raise InputError(
            f"{run} was trained by a script. There, call print(trainer.replay({step})) in place of train()."
        )
    # Its files are named as from there. If that folder is gone, they may be found from here.
    folder = record["folder"] if Path(record["folder"]).is_dir() else "."
    with contextlib.chdir(folder), contextlib.redirect_stdout(sys.stderr):  # libraries and reward functions may print
        flags = [Flag(name, values, f"the run's --{name}") for name, values in command["flags"]]
        job = create_job(METHODS[command["method"]], flags, ())
        config = {name: value for name, value in job.config.items() if not name.startswith(_LEFT_OUT)}
        precision = {name: record["identity"]["run"][name] for name in ("bf16", "fp16")}  # a launcher may have set it
        job = dataclasses.replace(job, config={**config, **precision, "output_dir": str(run), "log_level": "warning"})
        configure_logging(verbose=False)
        trainer = prepare_inputs(job).create_trainer(job.method.config_class, job.method.trainer_class)
        return str(trainer.replay(step))
