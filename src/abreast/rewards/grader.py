"""Comparing answers in a subprocess, because nothing can interrupt Python while it works out `9^{9^{9^9}}`."""

import atexit
import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from abreast.errors import InputError
from abreast.log import logger

# Of CPU time, so that a busy machine changes no reward.
SECONDS_PER_ANSWER = 10.0


class Grade(NamedTuple):
    """The reward, and how the solution and the answer were parsed."""

    reward: float | None
    solution: str
    answer: str


def grade(text: str, solutions: list[str]) -> Grade:
    if importlib.util.find_spec("math_verify") is None:
        raise InputError("This reward compares answers with math-verify, which is missing. Install abreast[math].")
    return _grader.grade(text, solutions)


class _Grader:
    """Owns the process that runs verifier.py. It starts on first use, and again after it has ended."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def grade(self, text: str, solutions: list[str]) -> Grade:
        with self._lock:
            try:
                reply = self._request(json.dumps([text, solutions, SECONDS_PER_ANSWER]))
            except BaseException:
                self.close()  # or its reply would be taken for the next answer's
                raise
            if reply:
                return Grade(*json.loads(reply))
            if (status := self.close()) != -signal.SIGPROF:
                raise RuntimeError(f"The process that runs math-verify ended with status {status}.")
        logger.warning(f"An answer took over {SECONDS_PER_ANSWER:g} s to check, and gets 0. It ends {text[-60:]!r}.")
        return Grade(0.0, "[timeout]", "[timeout]")

    def close(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=1)
        process.kill()
        return process.wait()

    def _request(self, request: str) -> str:
        if self._process is None or self._process.poll() is not None:
            # In a session of its own, so that Ctrl-C is left to the trainer.
            command = [sys.executable, "-P", str(Path(__file__).with_name("verifier.py"))]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
            )
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):  # it has ended, and its status says why
            print(request, file=self._process.stdin, flush=True)
        return self._process.stdout.readline()


_grader = _Grader()
atexit.register(_grader.close)
os.register_at_fork(after_in_child=_grader.reset)
