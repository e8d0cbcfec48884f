"""Real processes over gloo, forked from a server that has done the slow imports once."""

import multiprocessing.forkserver
import os
import socket
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import cloudpickle

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preload"])


def _start_server():
    """The server is a new interpreter, which has to be told where the tests are."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])]))
    with mock.patch.dict(os.environ, PYTHONPATH=path):
        multiprocessing.forkserver.ensure_running()


def _run_rank(folder, rank, environment, cwd):
    os.chdir(cwd)
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    from abreast.ranks import world

    world.join("gloo", timeout=120)
    try:
        result = cloudpickle.loads((folder / "work").read_bytes())()
    except Exception:
        # As an uncaught error in a script would, which is what the guard reports.
        sys.excepthook(*sys.exc_info())
        sys.exit(1)
    (folder / f"{rank}.result").write_bytes(cloudpickle.dumps(result))


class Job:
    """Starts `work()` on `count` ranks, with `environment` added to their environment variables."""

    def __init__(self, count, work, **environment):
        _start_server()
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = Path(self._scratch.name)
        (self._folder / "work").write_bytes(cloudpickle.dumps(work))
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            port = listener.getsockname()[1]
        shared = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        environment = {name: str(value) for name, value in {**shared, **environment}.items()}
        self.ranks = [
            _context.Process(target=_run_rank, args=(self._folder, rank, environment, Path.cwd()))
            for rank in range(count)
        ]
        for process in self.ranks:
            process.start()

    def wait(self, seconds=150):
        """Return the ranks' exit codes. Fails the test if a rank hangs."""
        deadline = time.monotonic() + seconds
        for process in self.ranks:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in self.ranks]
        self.kill()
        assert None not in codes, f"a rank hangs: {codes}\n{self.output}"
        return codes

    def kill(self):
        for process in self.ranks:
            process.kill()
        for process in self.ranks:
            process.join()

    @property
    def output(self):
        return "".join(path.read_text() for path in sorted(self._folder.glob("*.log")))

    def results(self):
        """Return what `work()` returned on each rank. Fails the test if a rank fails."""
        assert not any(self.wait()), self.output
        return [cloudpickle.loads((self._folder / f"{rank}.result").read_bytes()) for rank in range(len(self.ranks))]


def on_ranks(count, work, **environment):
    """What `work()` returns on each of `count` ranks."""
    return Job(count, work, **environment).results()


def refusal_on_ranks(count, work):
    """Check that `work()` raises the same `InputError` on every rank, and return its message."""
    from abreast import InputError

    def catch():
        try:
            work()
        except InputError as error:
            return str(error)

    first, *others = on_ranks(count, catch)
    assert first is not None
    assert others == [first] * (count - 1)
    return first
