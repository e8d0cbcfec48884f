"""The command, run in this process on tiny models."""

import json
import os
import shlex
from pathlib import Path

import pytest

from abreast.cli import job, main
from abreast.cli.methods import METHODS
from abreast.log import logger
from tests import tiny

FAST = "--use_cpu --optim sgd --learning_rate 0.1 --logging_steps 1 --save_strategy no --output_dir out"


@pytest.fixture(autouse=True)
def workplace():
    """A model in the working folder. The command sets variables and the log's level, which are put back."""
    tiny.saved(tiny.model(), "model")
    environment, level = dict(os.environ), logger.level
    yield
    os.environ.clear()
    os.environ.update(environment)
    logger.setLevel(level)


def jsonl(name, rows):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def words(line):
    command, _, rest = line.partition(" --")
    return shlex.split(f"{command} --model_name_or_path model {FAST} --{rest}")


def run(line):
    main(words(line))


def read(line):
    method, *rest = words(line)
    return job.read(METHODS[method], rest)


def refusal(capsys, arguments):
    """The one line with which the command ends."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as ended:
        main(words(arguments) if isinstance(arguments, str) else arguments)
    last = capsys.readouterr().err.splitlines()[-1]
    assert ended.value.code == 2
    assert last.startswith("abreast: error: ")
    return last


def logged(name, folder="out"):
    entries = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [entry[name] for entry in entries if name in entry]
