"""Every rank holds all of the model, of its gradient and of the optimizer's state."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch

from abreast import guard
from abreast.configs.base import Config
from abreast.errors import InputError
from abreast.loop.engine import Engine
from abreast.loop.optimizer import Updater
from abreast.loop.scaling import LossScale
from abreast.model import weights
from abreast.model.network import Network
from abreast.model.reference import Reference
from abreast.ranks import shards, world, zero
from abreast.ranks.collectives import copy_from_first
from abreast.trainers import setup

N = TypeVar("N", bound=Network)
# These update each element by itself, and so give the same result on a part of a weight as on the whole.
_ELEMENTWISE = ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "NAdam", "RAdam", "RMSprop", "SGD")


class Replicas:
    """A trainer calls these in order: `load_options`, `serve`, `settle`, and then any of the rest."""

    def __init__(self, args: Config) -> None:
        self._args = args
        self._scale = LossScale() if args.fp16 else None

    def load_options(self, source: Any) -> dict[str, Any]:
        """What to tell `from_pretrained` besides."""
        if isinstance(source, torch.nn.Module):
            if any(map(shards.is_sharded, source.parameters())):
                raise InputError("The model is sharded already, by another trainer. Save it, and pass that folder.")
            zero.release(source)
        return {}

    def serve(self, model: Any, probe: Callable[[Any, torch.dtype], N]) -> N:
        """Give the model rank 0's weights, and let the `probe` find out how to run it."""
        setup.align(model, self._args)
        return probe(model, self._args.compute_dtype)

    def settle(self, policy: N, reference: Reference | None, optimizer: Any) -> N:
        """The last step of a trainer's making. `optimizer` is the user's own, if any."""
        return policy

    def begin(self, policy: Network) -> None:
        """A script may have changed the weights since then."""
        copy_from_first((w for w in policy.model.parameters() if w.requires_grad), label="copy rank 0's weights")

    def training(self) -> AbstractContextManager[None]:
        """Around the loop."""
        return nullcontext()

    def engine(self, policy: N, *, evaluation: bool = False) -> Engine[N]:
        args, bucket = self._args, (self._args.ddp_bucket_cap_mb or 32) * 2**20
        return Engine(policy, args.limit(evaluation=evaluation), args.seed, args.full_determinism, bucket, self._scale)

    def updater(self, model: Any, optimizer: Any, scheduler: Any) -> Updater:
        return Updater(model, optimizer, scheduler, self._args.max_grad_norm)

    def rest(self, *, everywhere: bool = False) -> None:
        """All ranks call it when training pauses. Until the next update, rank 0 can then `save` without the others,
        and with `everywhere` each rank can run the policy `alone`."""

    def alone(self, policy: N) -> N:
        return policy

    def save(self, model: Any, tokenizer: Any, folder: Path) -> None:
        """No rank waits for another, so a script may call it on all ranks or on rank 0."""
        if world.rank() == 0:
            weights.save(model, tokenizer, folder, guard.advance)


def fields_of(engine: Engine[Any]) -> dict[str, Any]:
    return {field.name: getattr(engine, field.name) for field in dataclasses.fields(engine)}


def require_elementwise(optimizer: Any, setting: str) -> None:
    if not any(isinstance(optimizer, getattr(torch.optim, name)) for name in _ELEMENTWISE):
        raise InputError(
            f"{setting} with the optimizer {type(optimizer).__name__} is refused: a rank has only part of each weight. "
            f"Use one of torch's {', '.join(_ELEMENTWISE)}."
        )
