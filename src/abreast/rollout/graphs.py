"""CUDA graphs of the decode step, whose kernels take longer to launch one by one than to run."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from abreast.model.kernels.check import UNSUPPORTED_ERRORS, KernelCheck, raise_if_fault
from abreast.rollout.cache import DecodeShape

Forward = Callable[[DecodeShape, Tensor], Tensor]
_MIN_ROWS = 16  # fewer take a GPU as long
_trials: WeakKeyDictionary[nn.Module, KernelCheck] = WeakKeyDictionary()


def pad_shape(shape: DecodeShape) -> DecodeShape:
    """Round the sizes up, so that one graph serves many steps."""
    groups, group_size = map(_pad_count, shape[1:3])
    lengths = (_round_up(size, max(128, 2 ** (size.bit_length() - 3))) for size in shape[3:])
    return DecodeShape(_pad_count(max(_MIN_ROWS, shape.rows)), groups, group_size, *lengths)


@functools.lru_cache(16)  # it is asked for every token
def with_fewer_rows(shape: DecodeShape) -> list[DecodeShape]:
    """The padded shapes that a batch may come to as its rows finish."""
    counts = {_pad_count(rows) for rows in range(_MIN_ROWS, shape.rows)} - {shape.rows}
    return [shape._replace(rows=rows) for rows in sorted(counts, reverse=True)]


def _pad_count(size: int) -> int:
    return _round_up(size, max(1, 2 ** (size.bit_length() - 2)))


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class _Graph(NamedTuple):
    """A captured step, and the buffers that it reads and writes."""

    inputs: Tensor
    graph: torch.cuda.CUDAGraph
    output: Tensor

    def run(self, inputs: Tensor) -> Tensor:
        self.inputs.copy_(inputs)
        self.graph.replay()
        return self.output


class GraphRunner:
    """Runs a new shape eagerly, captures it, and replays it from then on. Its graphs share their temporaries.

    A model's first graph is checked against the eager step. If it differs or cannot be captured, graphs are turned off.
    A graph holds addresses, so all are dropped when `reallocations()` changes.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype, reallocations: Callable[[], int]) -> None:
        self._trial = _trials.setdefault(model, KernelCheck("Decoding with CUDA graphs"))
        self._dtype, self._reallocations = dtype, reallocations
        self._graphs: dict[DecodeShape, _Graph] = {}
        self._recorded_at = reallocations()
        self._may_be_stale = False

    @property
    def enabled(self) -> bool:
        return self._trial.passed is not False

    def distrust(self) -> None:
        """Check the next replay. A script may have changed something that a graph has frozen, such as a scale."""
        self._may_be_stale = bool(self._graphs)

    def run(self, forward: Forward, shape: DecodeShape, inputs: Tensor, ahead: Sequence[DecodeShape] = ()) -> Tensor:
        """Take one step. `inputs` are [column, row], and the last column says which rows' states advance.

        Where it is 0, `forward` must be idempotent, also on only the first rows. So trials come first, with zeros.
        A new shape is captured together with those `ahead`, which have fewer rows.
        """
        self._drop_if_reallocated()
        if not (self.enabled and (graph := self._graphs.get(shape))):
            trial = _without_commits(inputs)
            forward(shape, trial)
            self._drop_if_reallocated()
            for new in (shape, *ahead):
                if self.enabled and new not in self._graphs:
                    self._try_capture(forward, new, trial[:, : new.rows].clone())
            return forward(shape, inputs)

        if self._trial.passed is None:
            trial = _without_commits(inputs)
            # One step after the capture, so that the check finds any input that was frozen into the graph.
            self._trial.run(lambda: [graph.run(trial)], lambda: [forward(shape, trial)], self._dtype)
        elif self._may_be_stale:
            trial = _without_commits(inputs)
            if not torch.equal(graph.run(trial), forward(shape, trial)):
                self._graphs.clear()
        self._may_be_stale = False
        return graph.run(inputs) if self.enabled and self._graphs else forward(shape, inputs)

    def _drop_if_reallocated(self) -> None:
        if self._recorded_at != self._reallocations():
            self._graphs.clear()
            self._recorded_at = self._reallocations()

    def _try_capture(self, forward: Forward, shape: DecodeShape, inputs: Tensor) -> None:
        sharing = next((each.graph for each in self._graphs.values()), None)
        try:
            self._graphs[shape] = _Graph(inputs, *record(lambda: forward(shape, inputs), sharing))
        except UNSUPPORTED_ERRORS as error:
            raise_if_fault(error, unless="captur")  # the driver's word for work that a graph cannot hold
            self._trial.fail(f"recording raises {error!r}")


def _without_commits(inputs: Tensor) -> Tensor:
    return torch.cat([inputs[:-1], torch.zeros_like(inputs[-1:])])


def record(work: Callable[[], Tensor], sharing: torch.cuda.CUDAGraph | None) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """Capture `work`, in the memory of the graph `sharing`. Returns the graph, and the tensor that gets its result."""
    work()  # a kernel's check at first use waits for the device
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
        with torch.cuda.graph(graph, sharing.pool() if sharing else None, capture_error_mode="thread_local"):
            output = work()
    finally:
        torch.set_autocast_cache_enabled(cache_enabled)
        torch.cuda.set_stream(stream)  # a failed capture leaves its own stream current
    return graph, output


class _ForbidSync(TorchDispatchMode):
    """Raises at an operator that synchronises with the device, on this thread only.

    Such an operator makes a capture fail, which may leave the device's random generator unusable.
    """

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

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
