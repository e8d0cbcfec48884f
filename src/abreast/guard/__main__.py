"""`python -m abreast.guard script.py ARGS`: run a script under the guard."""

import argparse
import runpy
import sys
from pathlib import Path

from abreast.guard import config, install


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m abreast.guard", description="Run a script under the guard.")
    config.add_flags(parser)
    parser.add_argument("script", nargs=argparse.PARSER, help="the script and its arguments")
    flags = parser.parse_args()
    script, *arguments = flags.script[1:] if flags.script[0] == "--" else flags.script
    if not Path(script).exists():
        parser.error(f"there is no script {script}")
    config.export_flags(flags)
    install()
    sys.argv = [script, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = str(Path(script).resolve().parent)
    runpy.run_path(str(Path(script).absolute()), run_name="__main__")


if __name__ == "__main__":
    main()
