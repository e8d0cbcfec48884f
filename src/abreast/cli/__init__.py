"""The `abreast` command. A subcommand is a module with `add_to(subcommands)`, which imports nothing slow."""

import argparse
from collections.abc import Sequence

from . import guard

SUBCOMMANDS = (guard,)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="abreast", description="Post-train language models.")
    subcommands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in SUBCOMMANDS:
        module.add_to(subcommands)
    flags = parser.parse_args(arguments)
    flags.run(flags)
