"""A simulated CUDA device: tensors that say `cuda`, and keep real numbers in the host's memory.

As on a GPU: `is_cuda` branches, autocast's rules, errors for tensors on different devices, which operators make the
host wait, and graphs that replay their operators at fixed addresses. Collectives take tensors on the device only.
Not as on a GPU: the kernels with their rounding and speed, streams, memory, and NCCL, whose bytes gloo carries.
"""

import os
import traceback
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import abreast
from tests.gpu.kernels import KERNELS, aten

_PACKAGE = str(Path(abreast.__file__).parent)
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host needs their result, or its size.
_READS = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten._unique2, aten.bincount}
_installed = None


class DeviceTensor(torch.Tensor):
    """Its storage is the host's, and its dispatch keys are CUDA's."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def from_host(cls, host):
        return torch.Tensor._make_subclass(cls, host, dispatch_device=True, device_for_backend_keys=_installed.name)

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _installed.__torch_dispatch__(operator, types, args, kwargs)

    def host(self):
        """A plain tensor on the same memory."""
        with torch._C._DisableTorchDispatch():
            layout = self.untyped_storage(), self.storage_offset(), self.shape, self.stride()
            return torch.empty(0, dtype=self.dtype).set_(*layout)

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"{self.host()} on {self.device}"

    def __deepcopy__(self, memo):
        clone = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(clone).update(vars(self))
        return clone


class Launch(NamedTuple):
    """An operator's name, with the types and shapes of its tensors."""

    name: str
    dtypes: tuple
    shapes: tuple


class Graph:
    """Replays what was captured, on the tensors and numbers that it was captured with."""

    def __init__(self):
        self.calls = []

    def replay(self):
        _installed.replays += 1
        _installed.busy = True
        with torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
            for kernel, args, kwargs, outputs in self.calls:
                for output, result in zip(outputs, _tensors(kernel(*args, **kwargs)), strict=True):
                    output.copy_(result)


class Device(TorchDispatchMode):
    """`launches` counts what has run on it, and `replays` the graphs.

    `stalls` counts, by line of the library, the times that the host waited while the device was `busy`.
    """

    def __init__(self, capability):
        super().__init__()
        self.name, self.capability = torch.device("cuda", int(os.environ["RANK"])), capability
        self.launches, self.stalls, self.replays, self.busy = Counter(), Counter(), 0, False
        self._capture = None

    @classmethod
    def _should_skip_dynamo(cls):
        """Nothing is compiled here, and hiding each call from the compiler takes time."""
        return False

    def install(self):
        """For the rest of the process."""
        global _installed
        _installed = self
        self._patch_cuda_queries()
        torch.cuda.CUDAGraph, torch.cuda.graph = Graph, self._capturing
        torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor(..., device=...)` then copies where we see it
        torch.__future__.set_swap_module_params_on_conversion(True)  # `model.to` then keeps tied weights tied
        torch.autograd.set_multithreading_enabled(False)  # a mode holds for one thread
        return self.__enter__()

    def launched(self, name):
        return [launch for launch in self.launches.elements() if launch.name == name]

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is torch.ops.prim.device.default:
            return self.name if isinstance(args[0], DeviceTensor) else torch.device("cpu")
        tensors = _tensors((args, *kwargs.values()))
        reads_device = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
        target = kwargs.get("device") or (self.name if reads_device else torch.device("cpu"))
        if not reads_device and target.type != "cuda":
            if operator.namespace == "c10d" and tensors and operator is not torch.ops.c10d.barrier.default:
                raise RuntimeError(f"NCCL cannot take a tensor on the host, in {operator}")
            return operator(*args, **kwargs)
        if target.type == "cuda":
            assert target.index in (None, self.name.index), f"{operator} asks for {target}, another rank's device"
            kwargs = {**kwargs, "device": torch.device("cpu")} if "device" in kwargs else kwargs
        _require_one_device(operator, tensors)
        if self._makes_host_wait(operator, args, kwargs, target):
            self._wait()
        elif not operator.is_view:
            self.busy = True
        if not operator.is_view:
            dtypes = tuple(tensor.dtype for tensor in tensors)
            shapes = tuple(tuple(tensor.shape) for tensor in tensors)
            self.launches[Launch(operator.overloadpacket.__name__, dtypes, shapes)] += 1
        return self._compute(operator, args, kwargs, on_device=target.type == "cuda")

    def _compute(self, operator, args, kwargs, *, on_device):
        originals = {}

        def unwrap(tensor):
            host = tensor.host() if isinstance(tensor, DeviceTensor) else tensor
            originals[id(host)] = tensor
            return host

        def wrap(result):
            """An operator that works in place gives back the tensor that it got."""
            if id(result) in originals:
                return originals[id(result)]
            return DeviceTensor.from_host(result) if on_device else result

        kernel, args = KERNELS.get(operator, operator), _map_tensors(unwrap, args)
        kwargs = {name: _map_tensors(unwrap, value) for name, value in kwargs.items()}
        with torch._C._DisableAutocast():
            results = kernel(*args, **kwargs)
        if self._capture and not operator.is_view:
            self._capture.calls.append((kernel, args, kwargs, _tensors(results)))
        return _map_tensors(wrap, results)

    def _makes_host_wait(self, operator, args, kwargs, target):
        family = operator.overloadpacket
        if family is aten._to_copy:
            return isinstance(args[0], DeviceTensor) != (target.type == "cuda") and not kwargs.get("non_blocking")
        if family is aten.copy_:
            return isinstance(args[0], DeviceTensor) != isinstance(args[1], DeviceTensor) and not any(args[2:])
        if family in _INDEXING:  # a mask is first turned into positions, and positions on the host are copied over
            return any(index.dtype == torch.bool or not isinstance(index, DeviceTensor) for index in _tensors(args[1]))
        if operator is aten.repeat_interleave.Tensor:
            return kwargs.get("output_size") is None
        return family in _READS

    def _wait(self):
        if self._capture:
            raise torch.AcceleratorError("CUDA error: operation not permitted when stream is capturing")
        if self.busy:
            frames = [frame for frame in traceback.extract_stack() if frame.filename.startswith(_PACKAGE)]
            line = f"{frames[-1].filename.removeprefix(_PACKAGE)}:{frames[-1].lineno}" if frames else "a test"
            self.stalls[line] += 1
        self.busy = False

    @contextmanager
    def _capturing(self, graph, **_):
        self._capture = graph
        try:
            yield
        finally:
            self._capture = None
        # A capture computes nothing, so its result holds no numbers before the first replay.
        for output in graph.calls[-1][-1]:
            output.fill_(torch.nan)

    def _patch_cuda_queries(self):
        major, minor = self.capability
        answers = {
            "is_available": True,
            "device_count": int(os.environ["LOCAL_WORLD_SIZE"]),
            "current_device": self.name.index,
            "get_device_capability": self.capability,
            "get_device_properties": SimpleNamespace(
                major=major, minor=minor, memory_clock_rate=2 * 10**6, memory_bus_width=4096
            ),
            "mem_get_info": (2**35, 2**36),
            "memory_allocated": 0,
            "memory_reserved": 0,
            # The host's generator draws the device's numbers too.
            "get_rng_state": torch.zeros(0, dtype=torch.uint8),
        }
        no_ops = "_lazy_init set_device current_stream set_stream synchronize empty_cache set_rng_state manual_seed_all"
        for name, answer in (answers | dict.fromkeys(no_ops.split())).items():
            setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        torch.cuda.is_bf16_supported = lambda including_emulation=True: including_emulation or major >= 8
        torch.cuda.is_current_stream_capturing = lambda: self._capture is not None
        torch.accelerator.current_device_index = torch.cuda.current_device
        dist.get_backend = lambda *_: "nccl"


# torch's pytrees would take half of these tests' time.
def _tensors(nested):
    if isinstance(nested, list | tuple):
        return [tensor for part in nested for tensor in _tensors(part)]
    return [nested] if isinstance(nested, torch.Tensor) else []


def _map_tensors(function, nested):
    if isinstance(nested, list | tuple):
        return type(nested)([_map_tensors(function, part) for part in nested])
    return function(nested) if isinstance(nested, torch.Tensor) else nested


def _require_one_device(operator, tensors):
    """Single numbers may stay on the host, and so may the positions that index a tensor on the device."""
    on_host = [tensor for tensor in tensors if not isinstance(tensor, DeviceTensor)]
    indexes = operator.overloadpacket in _INDEXING and isinstance(tensors[0], DeviceTensor)
    mixed = len(on_host) < len(tensors) and any(t.ndim and (t.is_floating_point() or not indexes) for t in on_host)
    if mixed and operator.overloadpacket is not aten.copy_:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
