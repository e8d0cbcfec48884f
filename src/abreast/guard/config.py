"""The guard's fixed timeouts, in seconds, and the three settings that a user can change."""

import argparse
import os
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

HEARTBEAT_INTERVAL = 0.5
FULL_SCAN_INTERVAL = 1.0  # between reads of every rank's status, while ranks are stalled
STALL_THRESHOLD = 4.0  # of waiting, before every rank's status is read and a cycle counts as a deadlock
SLOW_NOTICE_AFTER = 60.0  # of waiting, before the guard prints which ranks are awaited
DEFAULT_DEADLINE = 1800.0  # when neither the user nor a process group gives one
PING_AFTER = 2.5  # without a heartbeat from a rank on another host
PING_TIMEOUT = 3.0
LOST_RANK_TIMEOUT = PING_AFTER + PING_TIMEOUT + 2 * HEARTBEAT_INTERVAL  # then a broken connection is itself the fault
STORE_TIMEOUT = 15.0  # for a store on another host to answer
EXIT_LINGER = 2.0  # how long an exiting rank stays, in case another needs it
GATHER_TIMEOUT = 2.0  # for all ranks to post their status after a fault
REPORT_TIMEOUT = GATHER_TIMEOUT + 3.0  # for the rank that announced a fault to write the report
ATEXIT_TIMEOUT = 2.0  # for the `atexit` handlers of a rank that raised
SETTLE_TIMEOUT = 10.0  # for an optimizer step to end before a rescue, and for sharded ranks to meet in one
RESCUE_TIMEOUT = 600.0  # for a rescue in all
NO_TIMEOUT = timedelta(days=20)  # the store's client counts milliseconds in 31 bits

_OUTPUT_DIR_ENV = "ABREAST_GUARD_OUTPUT_DIR"
_TIMEOUT_ENV = "ABREAST_GUARD_TIMEOUT"
_STRICT_ENV = "ABREAST_GUARD_STRICT"


def exit_poll_interval(world_size: int) -> float:
    """The time between reads of the store while ranks exit. Longer for many ranks, since all share one store."""
    return min(HEARTBEAT_INTERVAL, max(0.02, world_size / 2000))


@dataclass
class Settings:
    output_dir: Path = Path()
    timeout: float | None = None
    strict: bool = False

    def update(self, output_dir: str | os.PathLike[str] | None, timeout: float | None, strict: bool | None) -> None:
        """None keeps a setting. The environment overrides the arguments, so that a flag overrides a script."""
        if (limit := os.environ.get(_TIMEOUT_ENV) or timeout) is not None:
            self.timeout = seconds(limit)
        self.strict = _env_bool(_STRICT_ENV, self.strict if strict is None else strict)
        self.output_dir = Path(os.environ.get(_OUTPUT_DIR_ENV) or output_dir or self.output_dir).absolute()


def is_enabled() -> bool:
    return _env_bool("ABREAST_GUARD", True)


def seconds(value: str | float) -> float:
    """Parse a timeout. argparse prints this function's name when it refuses a value."""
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
        os.environ[_OUTPUT_DIR_ENV] = str(flags.output_dir.absolute())
    if flags.timeout:
        os.environ[_TIMEOUT_ENV] = str(flags.timeout)
    if flags.strict:
        os.environ[_STRICT_ENV] = "1"


def _env_bool(name: str, default: bool) -> bool:
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{name} must be 0 or 1, not {value!r}.")
    return value == "1" if value else default
