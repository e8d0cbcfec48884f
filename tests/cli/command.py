"""The command, run in this process on tiny models."""

import json
import os
import shlex
from pathlib import Path

import pytest

from abreast.cli import main
from abreast.cli.job import parse_job
from abreast.cli.methods import METHODS
from abreast.log import logger
from tests import tiny

FAST_FLAGS = "--use_cpu --optim sgd --learning_rate 0.1 --logging_steps 1 --save_strategy no --output_dir out"


@pytest.fixture(autouse=True)
def workplace():
    """A model in the working folder. The command sets variables and the log's level, which are put back."""
    tiny.saved(tiny.model(), "model")
    environment, level = dict(os.environ), logger.level
    yield
    os.environ.clear()
    os.environ.update(environment)
    logger.setLevel(level)


def write_jsonl(name, rows):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def to_argv(line):
    """Add a tiny model and fast settings to a command line. Flags in `line` override them."""
    command, _, rest = line.partition(" --")
    return shlex.split(f"{command} --model_name_or_path model {FAST_FLAGS} --{rest}")


def run(line):
    main(to_argv(line))


def parse(line):
    method, *rest = to_argv(line)
    return parse_job(METHODS[method], rest)


def refusal(capsys, arguments):
    """Run a command that must fail, and return its one line of error."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit_info:
        main(to_argv(arguments) if isinstance(arguments, str) else arguments)
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert exit_info.value.code == 2
    assert last_line.startswith("abreast: error: ")
    return last_line


def logged(name, folder="out"):
    """Return each value of a metric in the run's log."""
    entries = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [entry[name] for entry in entries if name in entry]
