"""The guard's three settings. The environment overrules `install`, so that a command-line flag overrules a script."""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path

OUTPUT_DIR, TIMEOUT, STRICT = "ABREAST_GUARD_OUTPUT_DIR", "ABREAST_GUARD_TIMEOUT", "ABREAST_GUARD_STRICT"


@dataclass
class Settings:
    output_dir: Path = Path()
    timeout: float | None = None
    strict: bool = False

    def update(self, output_dir: str | os.PathLike[str] | None, timeout: float | None, strict: bool | None) -> None:
        if (limit := os.environ.get(TIMEOUT) or timeout) is not None:
            self.timeout = seconds(limit)
        self.strict = _switch(STRICT, self.strict if strict is None else strict)
        self.output_dir = Path(os.environ.get(OUTPUT_DIR) or output_dir or self.output_dir).absolute()


def enabled() -> bool:
    return _switch("ABREAST_GUARD", True)


def seconds(value: str | float) -> float:
    try:
        if float(value) > 0:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise ValueError(f"The guard's timeout must be a positive number of seconds, not {value!r}.")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output-dir", type=Path, metavar="DIR", help="where a report is saved (default: here)")
    parser.add_argument(
        "--timeout", type=seconds, help="seconds without progress that end the run (default: the process group's)"
    )
    parser.add_argument("--strict", action="store_true", help="fail when ranks reduce from different lines")


def export_flags(flags: argparse.Namespace) -> None:
    """Put the flags in the environment, where every process of the job finds them."""
    if flags.output_dir:
        os.environ[OUTPUT_DIR] = str(flags.output_dir.absolute())
    if flags.timeout:
        os.environ[TIMEOUT] = str(flags.timeout)
    if flags.strict:
        os.environ[STRICT] = "1"


def _switch(name: str, default: bool) -> bool:
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{name} must be 0 or 1, not {value!r}.")
    return value == "1" if value else default
