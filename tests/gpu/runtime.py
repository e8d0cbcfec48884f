"""What both simulated GPUs share: `torch.cuda`'s queries, the accounting of memory, streams, and who waits for whom."""

import copy
import os
import sys
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import abreast

aten = torch.ops.aten
CONTEXT = 500_000_000  # bytes that the CUDA context takes
HOST = torch.device("cpu")
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
EMPTY = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_PACKAGE = f"{Path(abreast.__file__).parent}/"
# The host needs their result, or its size.
_READS = {aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select, aten._unique2}
# They change or make a view, though torch does not call them views.
_ALIASING = {aten.set_, aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes, aten.is_same_size}


class Memory:
    """Bytes in use, without fragmentation. `at_peak` has them by the place that asked for them."""

    def __init__(self, size=float("inf"), overhead=0):
        self.size, self.overhead, self.allocated, self._holders = size, overhead, 0, Counter()
        self.reset_peak()

    @property
    def free(self):
        return self.size - self.overhead - self.allocated

    def reset_peak(self):
        self.peak, self.at_peak = self.allocated, dict(self._holders)

    def take(self, size, place):
        """The bytes are in use for as long as the result lives."""
        if size > self.free:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size:,} bytes of {self.free:,} free.")
        self.add(size, place)
        if self.allocated > self.peak:
            self.reset_peak()
        return _Block(self, size, place)

    def add(self, size, place):
        self.allocated += size
        self._holders[place] += size


class _Block:
    def __init__(self, memory, size, place):
        self.memory, self.size, self.place = memory, size, place

    def __del__(self):
        self.memory.add(-self.size, self.place)


class Pool:
    """The memory of the graphs that share it, which keeps room for the temporaries of the largest."""

    size, block = 0, None


class Runtime(TorchDispatchMode):
    """A subclass runs the operators, in `run`, and sets `capture` to the graph that is being recorded."""

    def __init__(self, capability, size):
        super().__init__()
        self.name, self.capability = torch.device("cuda", int(os.environ.get("RANK", 0))), capability
        self.memory, self.host_memory = Memory(size, CONTEXT), Memory()
        self.capture = None
        self.stream = None
        self.has_waited = False  # for the operator that is running

    @classmethod
    def _should_skip_dynamo(cls):
        """Hiding each call from the compiler takes time."""
        return False

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def install(self):
        """For the rest of the process."""
        import bitsandbytes  # noqa: F401  (it must not find a GPU, and look for its kernels)

        self._patch_queries()
        self._patch_streams()
        self._patch_deepcopy()
        torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor(..., device=...)` then copies where we see it
        torch.autograd.set_multithreading_enabled(False)  # a mode holds for one thread
        return self.__enter__()

    def run(self, operator, args, kwargs, tensors, target):
        """An operator that is no view. `tensors` are among its arguments, and its new results are on `target`."""
        raise NotImplementedError

    def wait(self):
        """The host waits for the device."""
        if self.capture:
            raise torch.AcceleratorError("CUDA error: operation not permitted when stream is capturing")

    def allocate(self, shape, stride, dtype):
        tensor = torch.empty_strided(shape, stride, dtype=dtype, device=self.name)
        storage = tensor.untyped_storage()
        storage.block = self.memory.take(-(-storage.nbytes() // 512) * 512, place())
        return tensor

    def pin(self, tensor):
        """torch rounds pinned memory up to a power of two."""
        storage = tensor.untyped_storage()
        if hasattr(storage, "block"):  # or it would count twice
            storage.block = None
        storage.pinned = self.host_memory.take(1 << max(0, storage.nbytes() - 1).bit_length(), place())
        return tensor

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, family = kwargs or {}, operator.overloadpacket
        if any(kind is not torch.Tensor and kind.__torch_dispatch__ is not _NO_DISPATCH for kind in types):
            return NotImplemented  # a DTensor, say, which comes back with its plain tensors
        if torch.is_inference_mode_enabled() and operator._can_decompose():  # as autograd would have
            with self:
                return operator.decompose(*args, **kwargs)
        if operator.is_view or family in _ALIASING or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        if family is aten.record_stream:
            return None
        if family is aten.is_pinned:
            return hasattr(args[0].untyped_storage(), "pinned")
        if family is aten._pin_memory:
            operator, args, kwargs = aten._to_copy.default, args[:1], {"pin_memory": True}

        tensors = find_tensors((args, *kwargs.values()))
        on_device = any(tensor.is_cuda for tensor in tensors)
        target = kwargs.get("device") or (self.name if on_device else tensors[0].device if tensors else HOST)
        if target.type == "cuda":
            assert target.index in (None, self.name.index), f"{operator} asks for {target}, another rank's device"
        if on_device:
            _require_one_device(operator, tensors)
        self.has_waited = (on_device or target.type == "cuda") and _makes_host_wait(operator, args, kwargs, target)
        if self.has_waited:
            self.wait()
        pinned = kwargs.pop("pin_memory", False) or (on_device and target == HOST and kwargs.get("non_blocking"))
        with torch._C._DisableAutocast():
            results = self.run(operator, args, kwargs, tensors, target)
        return self.pin(results) if pinned else results

    def _patch_queries(self):
        (major, minor), memory = self.capability, self.memory

        def properties(*_):
            sizes = {"multi_processor_count": 132, "max_threads_per_multi_processor": 2048, "warp_size": 32}
            sizes |= {"regs_per_multiprocessor": 2**16, "L2_cache_size": 50 * 2**20, "total_memory": memory.size}
            speeds = {"memory_clock_rate": 2_619_000, "memory_bus_width": 5120}
            return SimpleNamespace(name="Simulated", gcnArchName="", major=major, minor=minor, **sizes, **speeds)

        answers = {
            "is_available": True,
            "device_count": int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
            "current_device": self.name.index,
            "_exchange_device": self.name.index,
            "_maybe_exchange_device": self.name.index,
            "get_device_name": "Simulated",
            "get_per_process_memory_fraction": 1.0,
            "get_device_capability": self.capability,
            # The host's generator draws the device's numbers too.
            "get_rng_state": torch.zeros(0, dtype=torch.uint8),
        }
        answers |= dict.fromkeys(["_lazy_init", "set_device", "empty_cache", "set_rng_state", "manual_seed_all"])
        functions = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}
        functions |= dict.fromkeys(["memory_allocated", "memory_reserved"], lambda *_: memory.allocated)
        functions |= dict.fromkeys(["max_memory_allocated", "max_memory_reserved"], lambda *_: memory.peak)
        functions |= {
            "get_device_properties": properties,
            "mem_get_info": lambda *_: (memory.free, memory.size),
            "reset_peak_memory_stats": lambda *_: memory.reset_peak(),
            "is_bf16_supported": lambda including_emulation=True: including_emulation or major >= 8,
            "is_current_stream_capturing": lambda: self.capture is not None,
            "synchronize": lambda *_: self.wait(),
            "graph_pool_handle": Pool,
        }
        for name, function in functions.items():
            setattr(torch.cuda, name, function)
            if hasattr(torch.accelerator, name) and name != "is_available":
                setattr(torch.accelerator, name, _alias(function))
        torch.accelerator.current_device_index = _alias(torch.cuda.current_device)
        torch.accelerator.get_memory_info = _alias(torch.cuda.mem_get_info)

    def _patch_streams(self):
        """Every operator has ended before the next starts, on whichever stream."""
        runtime = self

        class Event:
            def __init__(self, *_, **__):
                self.record = self.wait = lambda stream=None: None
                self.synchronize, self.query = runtime.wait, lambda: True

        class Stream:
            def __init__(self, *_, **__):
                self.device, self.cuda_stream, self.synchronize = runtime.name, 0, runtime.wait
                self.wait_stream = self.wait_event = lambda _: None
                self.record_event = lambda event=None: event or Event()

            def __enter__(self):
                self._previous, runtime.stream = runtime.stream, self
                return self

            def __exit__(self, *_):
                runtime.stream = self._previous

        self.stream = default = Stream()
        torch.cuda.Event, torch.cuda.Stream, torch.cuda.stream = Event, Stream, lambda stream: stream or nullcontext()
        torch.cuda.current_stream, torch.cuda.default_stream = lambda *_: self.stream, lambda *_: default
        torch.cuda.set_stream = lambda stream: setattr(self, "stream", stream)
        torch.Tensor.record_stream = lambda tensor, stream: None

    def _patch_deepcopy(self):
        """This build's Python cannot make a storage on the device."""
        deepcopy = torch.Tensor.__deepcopy__

        def clone(tensor, memo):
            if not tensor.is_cuda or type(tensor) is not torch.Tensor:
                return deepcopy(tensor, memo)
            result = memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
            vars(result).update(copy.deepcopy(vars(tensor), memo))
            return result

        torch.Tensor.__deepcopy__ = clone


_NO_DISPATCH = torch.Tensor.__torch_dispatch__


def _alias(function):
    """The compiler tells torch's functions apart by their identity."""
    return lambda *args, **kwargs: function(*args, **kwargs)


def place():
    """The innermost function of the library that is running, or else of transformers."""
    frame, other = sys._getframe(1), None
    while frame:
        code = frame.f_code
        if code.co_filename.startswith(_PACKAGE) and not code.co_filename.endswith(_WRAPPERS):
            return f"{code.co_filename.removeprefix(_PACKAGE)}:{code.co_name}"
        if not other and "/transformers/" in code.co_filename:
            other = code.co_qualname
        frame = frame.f_back
    return other or "elsewhere"


_WRAPPERS = ("compiled.py", "twins.py")


# torch's pytrees would take half of the time.
def find_tensors(nested):
    if isinstance(nested, list | tuple):
        return [tensor for part in nested for tensor in find_tensors(part)]
    return [nested] if isinstance(nested, torch.Tensor) else []


def map_tensors(function, nested):
    if isinstance(nested, list | tuple):
        return type(nested)([map_tensors(function, part) for part in nested])
    if isinstance(nested, dict):
        return {name: map_tensors(function, part) for name, part in nested.items()}
    return function(nested) if isinstance(nested, torch.Tensor) else nested


def view_like(tensor, storage):
    """The tensor's layout on another storage."""
    view = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _makes_host_wait(operator, args, kwargs, target):
    family = operator.overloadpacket
    if family is aten._to_copy:
        return args[0].is_cuda != (target.type == "cuda") and not kwargs.get("non_blocking")
    if family is aten.copy_:
        return args[0].is_cuda != args[1].is_cuda and not any(args[2:])
    if family in INDEXING:  # a mask is first turned into positions, and positions on the host are copied over
        return any(index.dtype == torch.bool or not index.is_cuda for index in find_tensors(args[1]))
    if operator is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return family in _READS or family is aten.bincount


def _require_one_device(operator, tensors):
    """Single numbers may stay on the host, and so may the positions that index a tensor on the device."""
    indexes = operator.overloadpacket in INDEXING and tensors[0].is_cuda
    mixed = any(
        not tensor.is_cuda and tensor.ndim and (tensor.is_floating_point() or not indexes) for tensor in tensors
    )
    if mixed and operator.overloadpacket not in (aten.copy_, aten._foreach_copy_):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
