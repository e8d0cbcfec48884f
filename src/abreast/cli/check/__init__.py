"""`abreast check METHOD FLAGS`: what a run would do, without training."""

import contextlib
import json
import sys
from typing import Any

from abreast.cli.flags import groups, help
from abreast.cli.methods import METHODS, Method
from abreast.cli.parser import add_verbatim
from abreast.errors import InputError, suggest

_HELP = f"""usage: abreast check {"|".join(METHODS)} FLAGS

Show what a run would do, and train nothing: rows as the model will see them,
their lengths, what truncation would lose, the plan, an estimate of memory,
and what the rewards give. It takes the method's flags, and these:

  --rows N     how many rows to show (3)
  --samples N  how many prompts to complete and score (2)
  --json       print JSON, for scripts

example: abreast check sft --model_name_or_path gpt2 --dataset_name train.csv"""


def add_to(subcommands: Any) -> None:
    add_verbatim(subcommands, "check", "show what a run would do, and train nothing", run)


def run(words: list[str]) -> None:
    method = METHODS.get(words[0]) if words else None
    if not words or {"--help", "-h"}.intersection(words) or words == ["--help-all"]:
        print(_HELP)
    elif method is None:
        hint = suggest(words[0].lower(), METHODS, f"Use one of {', '.join(METHODS)}.")
        raise InputError(f"check needs a method first, not {words[0]!r}.{hint}")
    elif words[1:] and (whole := help.asked(words, method, groups.Check)):
        print(whole)
    else:
        _check(method, words[1:])


def _check(method: Method, words: list[str]) -> None:
    from abreast.cli import job

    with contextlib.redirect_stdout(sys.stderr):  # libraries and reward functions may print
        asked = job.read(method, words, groups.Check)  # it sets the environment, so the slow imports follow it
        from abreast.cli.check import findings, page

        found = findings.gather(asked)
    if asked.check.json:
        print(json.dumps(found, indent=2, allow_nan=False))
    else:
        page.show(found)
