"""CUDA graphs of the decoding step. Launching its kernels one by one takes longer than running them."""

import warnings
from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import nn

from abreast.model.trial import REFUSALS, Trial, raise_if_fault
from abreast.rollout.cache import Shape

Step = Callable[[Shape, torch.Tensor], torch.Tensor]
_trials: WeakKeyDictionary[nn.Module, Trial] = WeakKeyDictionary()


def available(device: torch.device) -> bool:
    return device.type == "cuda"


def record(work: Callable[[], torch.Tensor]) -> tuple[Callable[[], None], torch.Tensor]:
    """What replays the work, and where its result then lies."""
    _require_no_waiting(work)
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


def _require_no_waiting(work: Callable[[], torch.Tensor]) -> None:
    """A capture that waits for the device fails, and may leave the device's random generator unusable."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    if any("called a synchronizing" in str(warning.message) for warning in said):
        raise RuntimeError("this model waits for the device inside a step")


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
