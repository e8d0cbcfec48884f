"""CUDA graphs of the decode step, whose kernels take longer to launch one by one than to run."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from abreast.model.kernels.check import UNSUPPORTED_ERRORS, KernelCheck, raise_if_fault
from abreast.rollout.cache import DecodeShape

Forward = Callable[[DecodeShape, Tensor], Tensor]
_trials: WeakKeyDictionary[nn.Module, KernelCheck] = WeakKeyDictionary()


def pad_shape(shape: DecodeShape) -> DecodeShape:
    """Round the sizes up, so that one graph serves many steps."""
    counts = (_round_up(size, max(1, 2 ** (size.bit_length() - 2))) for size in shape[:3])
    lengths = (_round_up(size, max(128, 2 ** (size.bit_length() - 3))) for size in shape[3:])
    return DecodeShape(*counts, *lengths)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class _Graph(NamedTuple):
    """A captured step, and the buffers that it reads and writes."""

    inputs: Tensor
    replay: Callable[[], None]
    output: Tensor

    def run(self, inputs: Tensor) -> Tensor:
        self.inputs.copy_(inputs)
        self.replay()
        return self.output


class GraphRunner:
    """Runs a new shape eagerly, captures it when it comes again, and replays it from then on.

    A model's first graph is checked against the eager step. If it differs or cannot be captured, graphs are turned off.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self._trial = _trials.setdefault(model, KernelCheck("Decoding with CUDA graphs"))
        self._dtype = dtype
        self._key: tuple[DecodeShape, int] | None = None
        self._graph: _Graph | None = None

    @property
    def enabled(self) -> bool:
        return self._trial.passed is not False

    def run(self, forward: Forward, shape: DecodeShape, inputs: Tensor, reallocations: Callable[[], int]) -> Tensor:
        """`forward` must be idempotent. A graph holds addresses, so it is dropped when `reallocations()` changes."""
        if not self.enabled or self._key != (shape, reallocations()):
            output = forward(shape, inputs)
            self._key, self._graph = (shape, reallocations()), None
            return output

        graph = self._graph
        if graph is None:
            graph = self._graph = self._try_capture(forward, shape, inputs.clone())
        elif self._trial.passed is None:
            # One step after the capture, so that the check finds any input that was frozen into the graph.
            run = graph.run
            self._trial.run(lambda: [run(inputs)], lambda: [forward(shape, inputs)], self._dtype)
        return graph.run(inputs) if graph and self._trial.passed else forward(shape, inputs)

    def _try_capture(self, forward: Forward, shape: DecodeShape, inputs: Tensor) -> _Graph | None:
        try:
            return _Graph(inputs, *record(lambda: forward(shape, inputs)))
        except UNSUPPORTED_ERRORS as error:
            raise_if_fault(error, unless="captur")  # the driver's word for work that a graph cannot hold
            self._trial.fail(f"recording raises {error!r}")
            return None


def record(work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
    """Capture `work`. Returns the function that replays it, and the tensor that then holds its result."""
    with _ForbidSync():
        work()
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.current_stream()
    cache_enabled = torch.is_autocast_cache_enabled()
    # Any remaining cast must belong to the graph: another thread may empty autocast's cache.
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        # Other threads, such as a reward function's, may go on using the device.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            output = work()
    finally:
        torch.set_autocast_cache_enabled(cache_enabled)
        torch.cuda.set_stream(stream)  # a failed capture leaves its own stream current
    return graph.replay, output


class _ForbidSync(TorchDispatchMode):
    """Raises at an operator that synchronises with the device, on this thread only.

    Such an operator makes a capture fail, which may leave the device's random generator unusable.
    """

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: tuple[object, ...] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        if _synchronizes(func, args, kwargs or {}):
            raise RuntimeError(f"this model waits for the device inside a step, in {func}")
        return func(*args, **(kwargs or {}))


def _synchronizes(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not (args and isinstance(first := args[0], Tensor)):
        return False
    name = operator.overloadpacket.__name__
    if name == "_to_copy":
        return first.is_cpu != (kwargs.get("device", first.device).type == "cpu") and not kwargs.get("non_blocking")
    if name == "copy_":
        return isinstance(args[1], Tensor) and first.is_cpu != args[1].is_cpu and not any(args[2:])
    if first.is_cpu:
        return False
    if name == "index":
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name == "_grouped_mm":  # without a kernel of its own, torch loops over the groups on the host
        return first.dtype != torch.bfloat16 or torch.cuda.get_device_capability(first.device)[0] not in (9, 10)
    # `lift_fresh` is `torch.tensor(..., device=...)`, which has just copied from the host.
    if torch.Tag.data_dependent_output in operator.tags or name in ("lift_fresh", "grouped_mm_fallback"):
        return True
    return torch.Tag.dynamic_output_shape in operator.tags and kwargs.get("output_size") is None
