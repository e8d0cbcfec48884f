"""The flags of torchrun and of `accelerate launch`, which are passed on to them."""

import argparse
import functools
from typing import Any, Literal, NoReturn

from abreast.cli.flags import values
from abreast.cli.flags.words import Given
from abreast.errors import InputError

Kind = Literal["torchrun", "accelerate"]
# The command settles these itself.
_WITHHELD = ("help", "module", "no_python", "run_path", "quiet")


def names() -> list[str]:
    return [*actions("torchrun"), *actions("accelerate")]


@functools.cache
def parser(kind: Kind) -> argparse.ArgumentParser:
    from accelerate.commands.launch import launch_command_parser
    from torch.distributed.run import get_args_parser  # noqa: TID251

    def refuse(message: str) -> NoReturn:
        raise InputError(f"{kind}: {message}.")

    made: Any = get_args_parser() if kind == "torchrun" else launch_command_parser()
    made.error = refuse
    return made


@functools.cache
def actions(kind: Kind) -> dict[str, argparse.Action]:
    flags = [action for action in parser(kind)._actions if action.option_strings]
    return {action.dest: action for action in flags if action.dest not in _WITHHELD}


def arguments(kind: Kind, given: list[Given]) -> list[str]:
    passed = []
    for flag in given:
        if (action := actions(kind).get(flag.name)) is None:
            raise InputError(f"{flag.origin} is for torchrun, and other flags ask for accelerate. Use one launcher.")
        spelled = max(action.option_strings, key=len)
        passed += [spelled] * values.read(flag, bool) if action.nargs == 0 else [f"{spelled}={values.read(flag, str)}"]
    return passed


def parsed(kind: Kind, passed: list[str]) -> argparse.Namespace:
    return parser(kind).parse_args([*passed, "script"])
