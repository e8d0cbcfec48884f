"""CUDA graphs of the decoding step. Launching its kernels one by one takes longer than running them."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from abreast.model.trial import REFUSALS, Trial, raise_if_fault
from abreast.rollout.cache import Shape

Step = Callable[[Shape, torch.Tensor], torch.Tensor]
_trials: WeakKeyDictionary[nn.Module, Trial] = WeakKeyDictionary()


def available(device: torch.device) -> bool:
    return device.type == "cuda"


def record(work: Callable[[], torch.Tensor]) -> tuple[Callable[[], None], torch.Tensor]:
    """What replays the work, and where its result then lies."""
    with _NoWaits():
        work()
    graph, stream, cached = torch.cuda.CUDAGraph(), torch.cuda.current_stream(), torch.is_autocast_cache_enabled()
    # Any cast that is left must belong to the graph: another thread may empty autocast's cache.
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        # Other threads, such as a reward function's, may go on using the device.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            result = work()
    finally:
        torch.set_autocast_cache_enabled(cached)
        torch.cuda.set_stream(stream)  # a capture that fails leaves its own stream current
    return graph.replay, result


class _NoWaits(TorchDispatchMode):
    """Refuses an operator that makes the host wait for the device. It holds for this thread alone.

    A capture that waits fails, and may leave the device's random generator unusable.
    """

    def __torch_dispatch__(
        self, operator: Any, _: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if _waits(operator, args, kwargs or {}):
            raise RuntimeError(f"this model waits for the device inside a step, in {operator}")
        return operator(*args, **(kwargs or {}))


def _waits(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not (args and isinstance(first := args[0], torch.Tensor)):
        return False
    name = operator.overloadpacket.__name__
    if name == "_to_copy":
        return first.is_cpu != (kwargs.get("device", first.device).type == "cpu") and not kwargs.get("non_blocking")
    if name == "copy_":
        return isinstance(args[1], torch.Tensor) and first.is_cpu != args[1].is_cpu and not any(args[2:])
    if first.is_cpu:
        return False
    if name == "index":
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name == "_grouped_mm":  # without a kernel of its own, torch loops over the groups on the host
        return first.dtype != torch.bfloat16 or torch.cuda.get_device_capability(first.device)[0] not in (9, 10)
    # `lift_fresh` is `torch.tensor(..., device=...)`, which has just copied from the host.
    reads = torch.Tag.data_dependent_output in operator.tags or name in ("lift_fresh", "grouped_mm_fallback")
    return reads or (torch.Tag.dynamic_output_shape in operator.tags and kwargs.get("output_size") is None)


class Graphs:
    """Runs a `step`. A shape runs plainly when it is new, is recorded when it comes again, and is then replayed."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self._trial, self._dtype = _trials.setdefault(model, Trial("Decoding with CUDA graphs")), dtype
        self._seen: tuple[Shape, int] | None = None
        self._recorded: tuple[torch.Tensor, Callable[[], None], torch.Tensor] | None = None

    @property
    def working(self) -> bool:
        return self._trial.passed is not False

    def run(self, step: Step, shape: Shape, inputs: torch.Tensor, moves: Callable[[], int]) -> torch.Tensor:
        """A graph holds addresses, so it lasts until the cache `moves`. The step must be harmless to run twice."""
        if not self.working or self._seen != (shape, moves()):
            result = step(shape, inputs)
            self._seen, self._recorded = (shape, moves()), None
            return result
        if self._recorded is None:
            return self._record(step, shape, inputs)
        # The trial takes other inputs than the recording did, so that it finds any that were frozen in.
        if self._trial.passed is None and not self._trial.run(
            lambda: [self._replay(inputs)], lambda: [step(shape, inputs)], self._dtype
        ):
            return step(shape, inputs)
        return self._replay(inputs)

    def _record(self, step: Step, shape: Shape, inputs: torch.Tensor) -> torch.Tensor:
        fixed = inputs.clone()
        try:
            replay, result = record(lambda: step(shape, fixed))
        except REFUSALS as error:
            raise_if_fault(error, unless="captur")  # the driver's word for work that a graph cannot hold
            self._trial.fail(f"recording raises {error!r}")
            return step(shape, inputs)
        self._recorded = fixed, replay, result
        return self._replay(inputs) if self._trial.passed else step(shape, inputs)

    def _replay(self, inputs: torch.Tensor) -> torch.Tensor:
        assert self._recorded
        fixed, replay, result = self._recorded
        fixed.copy_(inputs)
        replay()
        return result


def coarse(shape: Shape) -> Shape:
    """A shape that is a little larger, and so changes seldom."""
    rows, groups, seats = (_up(size, max(1, 2 ** (size.bit_length() - 2))) for size in shape[:3])
    prompt, own = (_up(size, max(128, 2 ** (size.bit_length() - 3))) for size in shape[3:])
    return Shape(rows, groups, seats, prompt, own)


def _up(size: int, step: int) -> int:
    return -(-size // step) * step
