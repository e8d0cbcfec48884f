"""A trainer on FSDP2. Loading, probing and saving go a block at a time, so that no process holds the whole model."""

import ctypes
import dataclasses
import itertools
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from abreast import guard
from abreast.configs.base import Config
from abreast.errors import InputError
from abreast.log import logger
from abreast.loop.engine import Engine
from abreast.loop.optimizer import Updater
from abreast.loop.sharded.fsdp import FsdpEngine, FsdpUpdater
from abreast.model import blocks, shell
from abreast.model.loading import saves_adapter
from abreast.model.network import Network
from abreast.model.reference import Reference
from abreast.model.share import QUANTIZED, Share
from abreast.model.shell import Fetch, Shell, moved
from abreast.model.tensor_files import Spill
from abreast.ranks import shards, world
from abreast.ranks.collectives import any_rank
from abreast.ranks.together import on_first_asking
from abreast.trainers import setup
from abreast.trainers.engines.replicas import N, Replicas, fields_of, require_elementwise
from abreast.trainers.sharding import fsdp

_M_MMAP_THRESHOLD = -3  # glibc's name for the size from which a block is mapped by itself


class Fsdp(Replicas):
    """Between runs of the loop it is at rest: rank 0 can save alone, from a file or from the model's checkpoint."""

    _policy: Any = None
    _resting = _everywhere = _training = False
    _spill: Spill | None = None

    def __init__(self, args: Config) -> None:
        super().__init__(args)
        self._shares: list[Share] = []
        self._wanted: list[tuple[Any, Path]] = []  # calls of `save_model` that wait for the other ranks

    @property
    def _model(self) -> Any:
        return self._policy.model

    def load_options(self, source: Any) -> dict[str, Any]:
        if not isinstance(source, str | os.PathLike):
            return super().load_options(source)
        if self._args.mapping("model_init_kwargs").get("use_kernels"):
            raise InputError("use_kernels=True is refused with fsdp: the model is loaded before it has a device.")
        self._shares.append(Share(world.rank(), world.size()))
        return {"use_kernels": False, "device_map": self._shares[-1]}

    def serve(self, model: Any, probe: Callable[[Any, torch.dtype], N]) -> N:
        _check(model, fsdp.wrapped_classes(self._args))
        setup.require_same_model(model)
        named, device = shell.tensors(model), setup.device_of(self._args)
        holders = shards.holders(named)

        def probe_streamed(fetch: Fetch) -> Any:
            streamed = Shell(model)
            with streamed.emptied_after():
                streamed.stream(fetch)
                return moved(probe(streamed.model, self._args.compute_dtype), None)

        def from_holder(name: str) -> torch.Tensor:
            return shards.from_holder(named[name], holders[name], device)

        return moved(on_first_asking("probe the model", from_holder, probe_streamed), model)

    def settle(self, policy: N, reference: Reference | None, optimizer: Any) -> N:
        if setup.device_of(self._args).type == "cpu":
            _give_freed_memory_back()
        model = policy.model
        self._for_the_loop, self._for_resting = Shell(model), Shell(model)
        # By identity alone, so that each weight is freed once it is sharded.
        names = {id(weight): name for name, weight in model.named_parameters()}
        common = [n for n, w in reference.policy.model.named_parameters() if names.get(id(w)) == n] if reference else []
        self._shard(policy)
        if reference:
            self._shard(reference.policy)
            # Frozen weights, such as an adapter's base, are the policy's own shards.
            reference.policy.model.load_state_dict({n: model.get_parameter(n) for n in common}, False, assign=True)
        for group in optimizer.param_groups if optimizer else ():
            group["params"] = [model.get_parameter(names[id(w)]) if id(w) in names else w for w in group["params"]]
        self._policy = dataclasses.replace(policy, sharded=True)
        self._rest(untrained=next((share for share in self._shares if share.loaded(model)), None))
        return self._policy

    def begin(self, policy: Network) -> None:
        self._wake()  # a resume may change the weights

    @contextmanager
    def training(self) -> Iterator[None]:
        self._training = True
        try:
            yield
            self._wake()  # the last step's requests to save
        finally:
            self._training = False

    def engine(self, policy: N, *, evaluation: bool = False) -> Engine[N]:
        plain = fields_of(super().engine(policy, evaluation=evaluation))
        return FsdpEngine(**plain, shell=self._for_the_loop, before_update=self._wake)

    def updater(self, model: Any, optimizer: Any, scheduler: Any) -> Updater:
        require_elementwise(optimizer, "fsdp")
        return FsdpUpdater(model, optimizer, scheduler, self._args.max_grad_norm)

    def rest(self, *, everywhere: bool = False) -> None:
        if everywhere:
            self._wake()
            named = shell.tensors(self._model)
            self._for_resting.fill(lambda name: shards.whole(named[name]))
            self._resting = self._everywhere = True
        else:
            self._rest()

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

    def _rest(self, untrained: Share | None = None) -> None:
        """The blocks' weights go to a file, unless an adapter is all that is saved, or the checkpoint has them."""
        self._wake()
        named = shell.tensors(self._model)

        def keep(fetch: Fetch) -> None:
            later = untrained.reader() if untrained else None
            if not (later or saves_adapter(self._model)):
                later = self._spill_blocks(fetch)
            self._for_resting.stream(lambda name: fetch(name).cpu(), later)

        on_first_asking("keep the model for saving", lambda name: shards.whole(named[name]), keep)
        self._resting = True

    def _spill_blocks(self, fetch: Fetch) -> Fetch:
        try:
            self._spill = Spill(Path(self._args.output_dir))
            for name in itertools.chain(*self._for_resting.streamed().values()):
                self._spill.put(name, fetch(name))
        except OSError as error:
            raise InputError(
                f"With fsdp, {self._args.output_dir} must have room for a copy of the model: {error}. "
                "Make room, and resume from the last checkpoint."
            ) from None
        return self._spill.get

    def _wake(self) -> None:
        if any_rank([bool(self._wanted)], label="share requests to save")[0]:
            self.engine(self._policy).on_first("save the model", lambda policy, _: self._save_wanted(policy.model))
        if self._spill:
            self._spill.close()
        if self._resting:
            self._for_resting.empty()
        self._resting, self._everywhere, self._spill = False, False, None

    def _save_wanted(self, model: Any) -> None:
        while self._wanted:
            super().save(model, *self._wanted.pop(0))

    def _shard(self, network: Network) -> None:
        model, device = network.model, setup.device_of(self._args)
        with guard.watch("sharding the model"):
            shards.shard(model, blocks.of(model), device, reshard=fsdp.reshards(self._args), dtype=network.dtype)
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
        raise InputError(QUANTIZED)
    if getattr(model.config.get_text_config(), "layerdrop", 0):
        raise InputError("fsdp with layerdrop is refused: every rank must run every block. Set layerdrop to 0.")
