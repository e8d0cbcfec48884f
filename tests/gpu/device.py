"""A simulated CUDA device: tensors that say `cuda`, and keep real numbers in the host's memory.

As on a GPU: `is_cuda` branches, autocast's rules, errors for tensors on different devices, which operators make the
host wait, and graphs that replay their operators at fixed addresses. Collectives take tensors on the device only.
Not as on a GPU: the kernels with their rounding and speed, streams, and NCCL, whose bytes gloo carries. A compiled or
Triton kernel runs as its twin.
"""

import ctypes
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

from abreast.model.kernels import compiled, twins
from tests.gpu.kernels import KERNELS
from tests.gpu.runtime import EMPTY, HOST, Pool, Runtime, find_tensors, map_tensors, place, view_like


class Launch(NamedTuple):
    """An operator's name, with the types and shapes of its tensors."""

    name: str
    dtypes: tuple
    shapes: tuple


class Device(Runtime):
    """`launches` counts what has run on it, and `recordings` and `replays` the graphs.

    `stalls` counts, by function of the library, the times that the host waited while the device was `busy`.
    """

    def __init__(self, capability):
        super().__init__(capability, 2**36)
        self.launches, self.stalls, self.recordings, self.replays, self.busy = Counter(), Counter(), 0, 0, False

    def install(self):
        device = self

        class Graph:
            """Replays what was captured, on the tensors and numbers that it was captured with."""

            def __init__(self):
                self.calls, self.pool = [], Pool

            def replay(self):
                device.replays += 1
                device.busy = True
                with torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
                    for kernel, args, kwargs, outputs in self.calls:
                        for output, result in zip(outputs, find_tensors(kernel(*args, **kwargs)), strict=True):
                            output.copy_(result)

        torch.cuda.CUDAGraph, torch.cuda.graph = Graph, self._capturing
        compiled.compile_kernel = lambda function, **_: function
        twins.TritonKernel.launch = lambda kernel, *args, **kwargs: kernel.plain(*args, **kwargs)
        dist.get_backend = lambda *_: "nccl"
        return super().install()

    def launched(self, name):
        return [launch for launch in self.launches.elements() if launch.name == name]

    def wait(self):
        super().wait()
        if self.busy:
            self.stalls[place()] += 1
        self.busy = False

    def run(self, operator, args, kwargs, tensors, target):
        if target.type != "cuda" and not any(tensor.is_cuda for tensor in tensors):
            if operator.namespace == "c10d" and tensors and operator is not torch.ops.c10d.barrier.default:
                raise RuntimeError(f"NCCL cannot take a tensor on the host, in {operator}")
            return operator(*args, **kwargs)
        if target.type == "meta":
            return torch.empty_strided(args[0].shape, args[0].stride(), dtype=args[0].dtype, device=target)
        self.busy = self.busy or not self.has_waited
        dtypes, shapes = (tuple(tensor.dtype for tensor in tensors), tuple(tuple(tensor.shape) for tensor in tensors))
        self.launches[Launch(operator.overloadpacket.__name__, dtypes, shapes)] += 1
        originals, outputs = {}, []

        def unwrap(tensor):
            host = _on_host(tensor)
            originals[id(host)] = tensor
            return host

        def wrap(result):
            """An operator that works in place gives back the tensor that it got."""
            tensor = originals.get(id(result))
            if tensor is None and target.type == "cuda":
                tensor = self.allocate(result.shape, result.stride(), result.dtype)
                if operator.overloadpacket not in EMPTY:
                    _on_host(tensor).copy_(result)
            outputs.append(result if tensor is None else _on_host(tensor))
            return result if tensor is None else tensor

        kernel = KERNELS.get(operator, operator)
        args, kwargs = map_tensors(unwrap, (args, {**kwargs, "device": HOST} if "device" in kwargs else kwargs))
        results = map_tensors(wrap, kernel(*args, **kwargs))
        if self.capture:
            self.capture.calls.append((kernel, args, kwargs, outputs))
        return results

    @contextmanager
    def _capturing(self, graph, *_, **__):
        self.capture, self.recordings = graph, self.recordings + 1
        try:
            yield
        finally:
            self.capture = None
        # A capture computes nothing, so its result holds no numbers before the first replay.
        results = ([output for output in call[-1] if output.is_floating_point()] for call in reversed(graph.calls))
        for output in next(filter(None, results)):
            output.fill_(torch.nan)


def _on_host(tensor):
    """A plain tensor on the same memory, which it keeps alive."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    memory = (ctypes.c_char * max(1, storage.nbytes())).from_address(storage.data_ptr())
    memory.owner = storage
    with torch._C._DisableTorchDispatch():
        return view_like(tensor, torch.frombuffer(memory, dtype=torch.uint8).untyped_storage())
