"""`trainer.accelerator`: what scripts use of accelerate's, with collectives that accept uneven tensors."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from abreast import ranks
from abreast.configs.base import Config

# A tensor, or lists, tuples and dicts of tensors. A result has the form of its argument.
Nested = TypeVar("Nested")
Model = TypeVar("Model")


class Accelerator:
    """Whatever is not defined here (`print`, `main_process_first`, ...) comes from accelerate's `PartialState`."""

    def __init__(self, args: Config, device: torch.device) -> None:
        self.state, self.device = args.distributed_state, device
        self.num_processes, self.process_index = ranks.size(), ranks.rank()
        self.is_main_process = self.process_index == 0
        self.mixed_precision, self._dtype = "bf16" if args.bf16 else "fp16" if args.fp16 else "no", args.compute_dtype

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For hooks, which ranks call different numbers of times: there is one process, and nothing is sent."""
        num_processes, self.num_processes = self.num_processes, 1
        try:
            yield
        finally:
            self.num_processes = num_processes

    def __getattr__(self, name: str) -> Any:
        if name != "state" and hasattr(self.state, name):
            return getattr(self.state, name)
        raise AttributeError(f"abreast's accelerator has no {name!r}. See docs/from-trl.md for what it has.")

    def gather(self, tensor: Nested) -> Nested:
        """Join all ranks' tensors along the first dimension. Lists and dicts of tensors keep their form."""
        return _map_tensors(tensor, lambda part: self._gather(part, "accelerator.gather"))

    def gather_for_metrics(self, input_data: object, use_gather_object: bool = False) -> Any:
        """Like `gather`, and joins lists of any objects. No row is ever repeated, so none has to be dropped."""
        label = "accelerator.gather_for_metrics"
        # An empty list looks like either kind, so the ranks decide together.
        if any(self._gather_objects(use_gather_object or not _all_tensors(input_data), label)):
            by_rank = self._gather_objects(input_data, label)
            return [item for part in by_rank for item in (part if isinstance(part, list | tuple) else [part])]
        return _map_tensors(input_data, lambda part: self._gather(part, label))

    def reduce(self, tensor: Nested, reduction: str = "sum", scale: float = 1.0) -> Nested:
        def reduced(part: torch.Tensor) -> torch.Tensor:
            total = (
                ranks.reduce(part, reduction, label="accelerator.reduce") if self._is_whole else part.detach().clone()
            )
            return total if scale == 1 else total * scale

        return _map_tensors(tensor, reduced)

    def pad_across_processes(self, tensor: Nested, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Nested:
        def padded(part: torch.Tensor) -> torch.Tensor:
            shape = list(part.shape)
            shape[dim] = max(self._gather_objects(shape[dim], "accelerator.pad_across_processes")) - shape[dim]
            filler = part.new_full(shape, pad_index)
            return torch.cat([filler, part] if pad_first else [part, filler], dim)

        return _map_tensors(tensor, padded)

    def wait_for_everyone(self) -> None:
        self._gather_objects(None, "accelerator.wait_for_everyone")

    def unwrap_model(self, model: Model, *_: object, **__: object) -> Model:
        """Models are never wrapped."""
        return model

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self._dtype, self.mixed_precision != "no")

    @property
    def _is_whole(self) -> bool:
        return self.num_processes == ranks.size()

    def _gather(self, tensor: torch.Tensor, label: str) -> torch.Tensor:
        return ranks.gather(tensor, label=label) if self._is_whole else torch.atleast_1d(tensor.detach())

    def _gather_objects(self, value: Nested, label: str) -> list[Nested]:
        return ranks.gather_objects(value, label=label) if self._is_whole else [value]


def _map_tensors(data: object, apply: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(data, Mapping):
        # Sorted, so that ranks that filled a dict in different orders still pair its entries.
        mapped = {name: _map_tensors(data[name], apply) for name in sorted(data)}
        return {name: mapped[name] for name in data}
    if isinstance(data, list | tuple):
        parts = [_map_tensors(part, apply) for part in data]
        return type(data)(*parts) if hasattr(data, "_fields") else type(data)(parts)
    return apply(torch.as_tensor(data))


def _all_tensors(data: object) -> bool:
    if isinstance(data, Mapping | list | tuple):
        return all(map(_all_tensors, data.values() if isinstance(data, Mapping) else data))
    return isinstance(data, torch.Tensor)
