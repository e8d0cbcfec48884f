"""Imports torch once, then forks a rank for each request. A rank runs its script to the interpreter's real exit."""

import gc
import json
import os
import runpy
import select
import sys

import torch

import abreast.guard.runtime  # noqa: F401


def serve():
    """Returns only in a child, with its request. The parent answers `pid None` at a start, `pid status` at an end."""
    pending, children = b"", set()
    while True:
        if select.select([0], [], [], 0.01)[0]:
            if not (data := os.read(0, 65536)):
                for pid in children:
                    os.kill(pid, 9)
                os._exit(0)
            *lines, pending = (pending + data).split(b"\n")
            for line in lines:
                if (pid := os.fork()) == 0:
                    return json.loads(line)
                children.add(pid)
                print(json.dumps([pid, None]), flush=True)
        while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            children.remove(ended[0])
            print(json.dumps([ended[0], os.waitstatus_to_exitcode(ended[1])]), flush=True)


if __name__ == "__main__":
    torch.optim.SGD(torch.nn.Linear(1, 1).parameters())  # imports torch._dynamo, which takes seconds
    gc.freeze()
    request = serve()
    os.chdir(request["folder"])
    os.environ.update(request["env"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open("log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.argv = ["script.py"]
    runpy.run_path(os.path.abspath("script.py"), run_name="__main__")  # noqa: PTH100
