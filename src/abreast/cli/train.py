"""`abreast sft`, `abreast grpo` and the other methods: train, evaluate and save, here or in launched processes."""

import functools
import os
from typing import TYPE_CHECKING, Any

from abreast.cli.flags import help
from abreast.cli.methods import METHODS, Method
from abreast.cli.parser import add_verbatim
from abreast.log import logger

if TYPE_CHECKING:
    from abreast.cli.inputs import Inputs


def add_to(subcommands: Any) -> None:
    for method in METHODS.values():
        add_verbatim(subcommands, method.name, method.summary, functools.partial(run, method))


def run(method: Method, words: list[str]) -> None:
    if page := help.asked(words, method):
        print(page)
        return
    from abreast.cli import job

    asked = job.read(method, words)  # it sets the environment, so the slow imports follow it
    from abreast.cli import inputs, launch

    launcher = launch.choose(asked)
    job.speak(launcher is None and os.environ.get("RANK", "0") == "0")
    if launcher:
        inputs.find(asked, users_code=False)
        launch.start(launcher, [method.name, *words])
    else:
        _work(inputs.find(asked))


def _work(inputs: "Inputs") -> None:
    job = inputs.job
    trainer = inputs.trainer(job.method.trainer, inputs.config(job.method.config))
    with inputs.naming_rows():
        if job.trains:
            inputs.train(trainer)
            trainer.save_model()
            logger.info(f"The model is saved in {trainer.args.output_dir}.")
        evaluated = {entry["step"] for entry in trainer.state.log_history if "eval_runtime" in entry}
        if job.evaluates and trainer.state.global_step not in evaluated:
            trainer.evaluate()
