"""Runs a small script on several ranks, and collects their exit codes, output and report."""

import json
import os
import queue
import re
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torch.distributed import TCPStore

MAX_SECONDS = 10  # seconds from a fault to the end of every rank
TRANSPORT_ERRORS = r"Connection (closed|reset)|Read error|SIGABRT|EnforceNotMet"
IMPORTS = """\
import ctypes, datetime, os, pathlib, signal, sys, threading, time
import torch, torch.distributed as dist
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
def mark_fault(): pathlib.Path("fault").exists() or pathlib.Path("fault").touch()
def hold_gil(seconds): ctypes.PyDLL(None).sleep(seconds)
"""
GUARD = "from abreast import guard\nfrom abreast.guard import config\n"
INSTALL, INIT = "guard.install()\n", 'dist.init_process_group("gloo")\n'
# The guard then treats gloo as it does NCCL: it neither checks a call first nor waits for it.
LIKE_NCCL = "from abreast.guard import intercept\nintercept.HOST_BACKENDS.clear()\n"
# Each rank then takes the others for processes on other machines.
ONE_HOST_PER_RANK = """\
from abreast.guard import compare, heartbeat
heartbeat.machine_id, compare.SHM_DIR = lambda: f"host {rank}", pathlib.Path(f"host {rank}")
compare.SHM_DIR.mkdir()
"""


@dataclass
class JobResult:
    folder: Path
    statuses: list[int]
    ended: float

    @property
    def output(self):
        return (self.folder / "log").read_text()

    @property
    def text(self):
        return (self.folder / "fault-report.txt").read_text()

    @property
    def report(self):
        return json.loads((self.folder / "fault-report.json").read_text())

    @property
    def seconds(self):
        """From the script's first `mark_fault()` to the end of the last rank."""
        return self.ended - (self.folder / "fault").stat().st_mtime

    def line(self, comment):
        """`script.py:N` for the line that ends with this comment."""
        lines = (self.folder / "script.py").read_text().splitlines()
        (number,) = (number for number, line in enumerate(lines, 1) if line.endswith(f"# {comment}"))
        return f"script.py:{number}"

    def row(self, rank):
        (row,) = (row for row in self.report["rows"] if rank in row["ranks"])
        return row

    def assert_healthy(self):
        assert (set(self.statuses), self.output) == ({0}, "")
        assert not list(self.folder.glob("fault-report.*"))

    def assert_reported(self, kind, culprits=None, *, after=0, left=()):
        """One report of this kind, in time, and a failing status from every rank but those that had `left`."""
        assert (self.folder / "fault-report.json").exists(), self.output
        assert self.report["kind"] == kind, self.output
        assert culprits is None or self.report["culprits"] == culprits, self.output
        assert self.output.count("Likely cause") == 1, self.output
        assert self.text in self.output
        assert all(status != 0 for rank, status in enumerate(self.statuses) if rank not in left), self.statuses
        assert self.seconds < after + MAX_SECONDS

    def assert_mismatch(self, *expected):
        """A mismatch that the guard caught before the backend failed on it, with these strings in the report."""
        self.assert_reported("mismatch")
        assert set(self.statuses) == {1}
        assert not re.search(TRANSPORT_ERRORS, self.output)
        assert [string for string in expected if string not in self.text] == [], self.text


class ForkServer:
    def __init__(self):
        command = [sys.executable, "-P", str(Path(__file__).with_name("fork_server.py"))]
        env = {name: value for name, value in os.environ.items() if not name.startswith(("ABREAST_GUARD", "PYTHONUNB"))}
        self._server = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env | {"OMP_NUM_THREADS": "1"}
        )
        self._started, self._statuses = queue.Queue(), {}
        threading.Thread(target=self._listen, daemon=True).start()

    def close(self):
        self._server.stdin.close()
        self._server.wait()

    def run(self, folder, body, ranks=2, *, before="", start=INSTALL + INIT, launcher=False, env=None, store=None):
        """With `launcher`, do as torchrun does: keep the store, and send SIGTERM to all once a rank has failed."""
        folder.mkdir(exist_ok=True)
        parts = [IMPORTS, GUARD, before, start, body]
        (folder / "script.py").write_text("".join(textwrap.dedent(part).rstrip() + "\n" for part in parts))
        (folder / "log").write_text("")
        store = store or (TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) if launcher else None)
        shared = {
            "WORLD_SIZE": str(ranks),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(store.port if store else free_port()),
            "TORCHELASTIC_USE_AGENT_STORE": str(store is not None),
            "GLOO_SOCKET_IFNAME": "lo",
            "TMPDIR": str(folder),
        }
        pids = [self._start(folder, shared | {"RANK": str(rank)} | (env or {})) for rank in range(ranks)]
        return JobResult(folder, self._wait(pids, folder, launcher), time.time())

    def _start(self, folder, env):
        print(json.dumps({"folder": str(folder), "env": env}), file=self._server.stdin, flush=True)
        return self._started.get(timeout=300)

    def _wait(self, pids, folder, launcher):
        limit = time.monotonic() + 120
        while running := [pid for pid in pids if pid not in self._statuses]:
            if time.monotonic() > limit:
                _signal_all(running, signal.SIGKILL)
                raise AssertionError(f"The job hangs:\n{(folder / 'log').read_text()}")
            if launcher and any(self._statuses.get(pid) for pid in pids):
                launcher = False
                _signal_all(running, signal.SIGTERM)
            time.sleep(0.01)
        return [self._statuses.pop(pid) for pid in pids]

    def _listen(self):
        for pid, status in map(json.loads, self._server.stdout):
            if status is None:
                self._started.put(pid)
            else:
                self._statuses[pid] = status


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _signal_all(pids, signum):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signum)
