"""argparse, with a mistake said in one line and a suggestion for a typo."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from abreast.errors import InputError, suggest


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        flags, unknown = super().parse_known_args(args, namespace)
        if unknown:
            hint = suggest(unknown[0].partition("=")[0], self._option_string_actions, f"See {self.prog} --help.")
            raise InputError(f"{self.prog} does not take {unknown[0]}.{hint}")
        return flags, unknown

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            known = list(map(str, action.choices))
            hint = suggest(str(value).lower(), known, f"Use one of {', '.join(known)}.")
            raise InputError(f"{self.prog} does not know {value!r}.{hint}")


def add_verbatim(subcommands: Any, name: str, help: str, run: Callable[[list[str]], None]) -> None:
    """A subcommand that reads its own words, since its flags are known only after slow imports."""
    parser = subcommands.add_parser(name, help=help, add_help=False, prefix_chars="\0")
    parser.add_argument("words", nargs=argparse.REMAINDER)
    parser.set_defaults(run=lambda flags: run(flags.words))
