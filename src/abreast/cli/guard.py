"""`abreast guard COMMAND...`: run any launcher with the guard in each of its Python processes."""

import argparse
import os
import sys
from pathlib import Path

from abreast.guard import config

BOOT_DIR = Path(config.__file__).with_name("boot")


def add_to(subcommands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subcommands.add_parser(
        "guard",
        help="run a torch.distributed job so that a hang ends in a report",
        description="Run a command with the guard in every Python process of it that imports torch.",
        epilog="example: abreast guard --timeout 120 torchrun --nproc-per-node 8 train.py",
    )
    config.add_flags(parser)
    parser.add_argument("command", nargs=argparse.PARSER, metavar="COMMAND", help="the command and its arguments")
    parser.set_defaults(run=run)


def run(flags: argparse.Namespace) -> None:
    command = flags.command[1:] if flags.command[0] == "--" else flags.command
    config.export_flags(flags)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(BOOT_DIR), os.environ.get("PYTHONPATH")]))
    try:
        os.execvp(command[0], command)  # so that signals and the exit status are the command's own
    except OSError as error:
        print(f"abreast guard: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)
