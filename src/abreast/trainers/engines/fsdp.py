"""A trainer on FSDP2. Only rank 0 ever holds the whole model to load or save it, and in host memory."""

import ctypes
import dataclasses
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from abreast import guard
from abreast.errors import InputError
from abreast.log import logger
from abreast.loop.engine import Engine
from abreast.loop.optimizer import Updater
from abreast.loop.sharded.fsdp import FsdpEngine, FsdpUpdater
from abreast.model import blocks
from abreast.model.network import Network
from abreast.model.reference import Reference
from abreast.model.shell import Shell, moved
from abreast.ranks import shards, world
from abreast.ranks.collectives import any_rank, gather_objects
from abreast.ranks.together import on_first
from abreast.trainers import setup
from abreast.trainers.engines.replicas import N, Replicas, fields_of, require_elementwise
from abreast.trainers.sharding import fsdp

_M_MMAP_THRESHOLD = -3  # glibc's name for the size from which a block is mapped by itself


class Fsdp(Replicas):
    _model: Any = None
    _resting = _everywhere = _training = False

    def load_options(self, source: Any) -> dict[str, Any]:
        if not isinstance(source, str | os.PathLike):
            return super().load_options(source)
        if self._args.mapping("model_init_kwargs").get("use_kernels"):
            raise InputError("use_kernels=True is refused with fsdp: the model is loaded before it has a device.")
        return {"use_kernels": False, "device_map": "meta" if world.rank() else None}

    def serve(self, model: Any, probe: Callable[[Any, torch.dtype], N]) -> N:
        _check(model, fsdp.wrapped_classes(self._args))
        setup.require_same_model(model)
        return moved(on_first("probe the model", lambda: moved(probe(model, self._args.compute_dtype), None)), model)

    def settle(self, policy: N, reference: Reference | None, optimizer: Any) -> N:
        if setup.device_of(self._args).type == "cpu":
            _give_freed_memory_back()
        model = self._model = policy.model
        self._for_generating, self._for_resting = Shell(model), Shell(model)
        self._wanted: list[tuple[Any, Path]] = []
        before = dict(model.named_parameters())
        self._shard(model)
        if reference:
            common = [name for name, weight in reference.policy.model.named_parameters() if before.get(name) is weight]
            self._shard(reference.policy.model)
            # Frozen weights, such as an adapter's base, are the policy's own shards.
            reference.policy.model.load_state_dict({n: model.get_parameter(n) for n in common}, False, assign=True)
            reference.origin = gather_objects(reference.origin, label="share the reference's fingerprint")[0]
        now = {weight: model.get_parameter(name) for name, weight in before.items()}
        for group in optimizer.param_groups if optimizer else ():
            group["params"] = [now.get(weight, weight) for weight in group["params"]]
        del before, now
        self.rest()
        return dataclasses.replace(policy, sharded=True)

    def begin(self, policy: Network) -> None:
        self._wake()  # a resume may change the weights

    @contextmanager
    def training(self) -> Iterator[None]:
        self._training = True
        try:
            yield
        finally:
            self._training = False

    def engine(self, policy: N, *, evaluation: bool = False) -> Engine[N]:
        plain = fields_of(super().engine(policy, evaluation=evaluation))
        return FsdpEngine(**plain, shell=self._for_generating, before_update=self._wake)

    def updater(self, model: Any, optimizer: Any, scheduler: Any) -> Updater:
        require_elementwise(optimizer, "fsdp")
        return FsdpUpdater(model, optimizer, scheduler, self._args.max_grad_norm)

    def rest(self, *, everywhere: bool = False) -> None:
        if everywhere:
            self._for_resting.fill(self._model, shards.whole)
        else:
            self._for_resting.fill_to_save(self._model, shards.on_host_of_first)
        self._resting, self._everywhere = True, everywhere
        while self._wanted:
            self.save(self._model, *self._wanted.pop(0))

    def alone(self, policy: N) -> N:
        if policy.model is not self._model:
            raise InputError("generate_ref_response=True is refused with fsdp: no rank holds the whole reference.")
        if not self._everywhere:
            raise InputError("With fsdp, generate() works only between calls of step(), in a loop of your own.")
        return self._for_resting.network(policy)

    def save(self, model: Any, tokenizer: Any, folder: Path) -> None:
        if self._resting:
            super().save(self._for_resting.model, tokenizer, folder)
        elif not self._training:
            raise InputError("With fsdp, the model cannot be saved after training has failed. Use the last checkpoint.")
        elif world.rank() == 0:
            logger.info(f"{folder} is written before the next update, when all ranks can give their shards.")
            self._wanted.append((tokenizer, folder))

    def _wake(self) -> None:
        if any_rank([bool(self._wanted)], label="share requests to save")[0]:
            self.rest()
        if self._resting:
            self._for_resting.empty()
            self._resting = self._everywhere = False

    def _shard(self, model: Any) -> None:
        with guard.watch("sharding the model"):
            shards.shard(model, blocks.of(model), setup.device_of(self._args), reshard=fsdp.reshards(self._args))
        model.register_forward_pre_hook(_refuse_outside_the_trainer, prepend=True)


def _give_freed_memory_back() -> None:
    """Gathered blocks come and go between shards that stay. glibc would keep the holes, undoing the saving."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_MMAP_") for name in os.environ):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)


def _refuse_outside_the_trainer(model: Any, _: Any) -> None:
    """The other ranks may not be making the same call, and this one would wait for them."""
    if model not in Network.in_use:
        raise InputError(
            "The model is sharded by fsdp, so only the trainer can run it. Call save_model, and load that folder."
        )


def _check(model: Any, wrapped: list[str]) -> None:
    found = {type(block).__name__ for block in blocks.of(model)}
    if not found:
        raise InputError("fsdp is refused: this model names no blocks to shard one by one. Use deepspeed.")
    if wrapped and set(wrapped) != found:
        raise InputError(f"fsdp_config: transformer_layer_cls_to_wrap={wrapped} is refused. The blocks are {found}.")
    if getattr(model, "is_quantized", False):
        raise InputError("fsdp with a quantized model is refused. Use deepspeed, or load the model in bfloat16.")
    if getattr(model.config.get_text_config(), "layerdrop", 0):
        raise InputError("fsdp with layerdrop is refused: every rank must run every block. Set layerdrop to 0.")
