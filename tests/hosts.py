"""Two hosts on this machine: network namespaces joined by one link, each running torchrun.

Each has its own name, /dev/shm, temporary folder and working folder. Only `shared` is meant for both.
"""

import ctypes
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import cloudpickle
import pytest

from tests import processes

ADDRESSES = ("192.0.2.1", "192.0.2.2")
_CLONE_NEWNS, _CLONE_NEWUTS = 0x20000, 0x4000000
_SCRIPT = "import pickle, pathlib\npickle.loads(pathlib.Path('work').read_bytes())()\n"


def _ip(command):
    return subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True).stdout


def _enter(name, space, folder):
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/var/run/netns", space).open() as handle:
        if libc.setns(handle.fileno(), 0) or libc.unshare(_CLONE_NEWNS | _CLONE_NEWUTS):
            raise OSError(ctypes.get_errno(), "cannot enter the namespaces")
    socket.sethostname(name)
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    for private in ("/dev/shm", folder):
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", private], check=True)
    os.chdir(folder)
    os.environ.update(TMPDIR=str(folder), GLOO_SOCKET_IFNAME="eth0")
    sys.modules["tempfile"].tempdir = None


def _torchrun(name, space, folder, work, flags, forked, environment):
    log = os.open(folder.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    _enter(name, space, folder)
    os.environ.update(environment)
    Path("work").write_bytes(work)
    Path("train.py").write_text(_SCRIPT)
    if not forked:
        os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", *flags, "train.py"])
    from torch.distributed import run

    run.main([*flags, "--start-method=fork", "--run-path", "train.py"])


class Host:
    def __init__(self, name, folder):
        self.name, self.space, self._folder = name, f"abreast-{uuid.uuid4().hex[:8]}", folder / name
        self._folder.mkdir()
        self._launcher = None

    def launch(self, work, *flags, forked=True, **environment):
        """With `forked`, torchrun and its workers come from the fork server, which spares them the slow imports."""
        processes._start_server()
        arguments = (self.name, self.space, self._folder, cloudpickle.dumps(work), flags, forked, environment)
        self._launcher = multiprocessing.get_context("forkserver").Process(target=_torchrun, args=arguments)
        self._launcher.start()

    def wait(self, deadline):
        """torchrun's exit code. Fails the test if anything still runs here at the deadline."""
        self._launcher.join(max(0, deadline - time.monotonic()))
        assert self._launcher.exitcode is not None, f"torchrun on {self.name} hangs\n{self.output}"
        while self._processes() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not self._processes(), f"a process on {self.name} outlives torchrun\n{self.output}"
        return self._launcher.exitcode

    def terminate(self):
        """Send SIGTERM to torchrun, as a scheduler does at the time limit."""
        self._launcher.terminate()

    def unplug(self):
        _ip(f"-n {self.space} link set dev eth0 down")

    def kill(self):
        """Kill the host's processes. They are all stopped first, so that none sees another exit."""
        for signal_number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in self._processes():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal_number)

    @property
    def output(self):
        return self._folder.with_suffix(".log").read_text()

    def _processes(self):
        return [int(pid) for pid in _ip(f"netns pids {self.space}").split()]


class Cluster:
    def __init__(self, folder):
        self.shared = folder / "shared"
        self.shared.mkdir(parents=True)
        self.hosts = self.first, self.second = Host("first", folder), Host("second", folder)

    def __enter__(self):
        if os.geteuid() or not shutil.which("ip"):
            pytest.skip("network namespaces need root and iproute2")
        try:
            _ip(f"netns add {self.first.space}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces are not allowed here: {error.stderr}")
        _ip(f"netns add {self.second.space}")
        _ip(f"-n {self.first.space} link add eth0 type veth peer name eth0 netns {self.second.space}")
        for host, address in zip(self.hosts, ADDRESSES, strict=True):
            for command in (f"address add {address}/24 dev eth0", "link set dev eth0 up", "link set dev lo up"):
                _ip(f"-n {host.space} {command}")
        return self

    def __exit__(self, *_):
        for host in self.hosts:
            host.kill()
            _ip(f"netns delete {host.space}")

    def launch(self, work, counts, **options):
        """`counts` are each host's processes. The first host has rank 0, and its torchrun the store."""
        for node_rank, (host, count) in enumerate(zip(self.hosts, counts, strict=True)):
            flags = f"--nnodes=2 --node-rank={node_rank} --nproc-per-node={count} --master-addr={ADDRESSES[0]}"
            host.launch(work, *flags.split(), **options)
