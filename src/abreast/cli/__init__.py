"""The `abreast` command. A subcommand is a module with `add_to(subcommands)`, which imports nothing slow."""

from collections.abc import Sequence

from abreast.errors import InputError

from . import check, guard, mistakes, report, train
from .parser import Parser

SUBCOMMANDS = (train, check, report, guard)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = Parser(
        prog="abreast", description="Post-train language models.", epilog="Each command has its own --help."
    )
    subcommands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in SUBCOMMANDS:
        module.add_to(subcommands)
    try:
        flags = parser.parse_args(arguments)
        flags.run(flags)
    except InputError as error:
        mistakes.end(error)
    except KeyboardInterrupt:
        raise SystemExit(130) from None
