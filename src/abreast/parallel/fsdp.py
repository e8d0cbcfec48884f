"""FSDP2: each rank holds a shard of every weight, of its gradient and of the optimizer's state.

Loading, probing and saving go a block at a time, so that they never need the whole model in one process.
"""

import ctypes
import dataclasses
import functools
import itertools
import os
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from abreast import guard
from abreast.configs import sharding
from abreast.configs.base import Config
from abreast.errors import InputError
from abreast.log import logger
from abreast.model.introspection import find_blocks, find_towers, saves_adapter
from abreast.model.kernels.linear import ensure_grad
from abreast.model.network import Network, Reference
from abreast.model.saving import SpillFile
from abreast.model.streaming import QUANTIZED_REFUSAL, Fetch, PartialLoader
from abreast.parallel.engine import Engine, N, T, agree_on_fast_paths, require_same_model
from abreast.parallel.gradients import GradientSum, find_grad_accumulators
from abreast.parallel.mesh import create_mesh
from abreast.parallel.optimizer import OptimizerWrapper, require_elementwise
from abreast.parallel.side_channel import SideChannel
from abreast.parallel.tensors import full_tensor, is_sharded, local_tensor
from abreast.parallel.unsharded import NetworkSpec, UnshardedCopy, locate, named_tensors
from abreast.ranks import world
from abreast.ranks.collectives import all_reduce, any_rank, broadcast, gather_objects
from abreast.ranks.sync import run_on_rank_zero_with_requests

_M_MMAP_THRESHOLD = -3  # glibc's option for the size from which an allocation gets a mapping of its own


class FSDPEngine(Engine):
    """Outside the loop it is paused: rank 0 can then save alone, from a temporary file or the model's checkpoint."""

    _forward_communicates = True
    _backward_communicates = True

    def __init__(self, args: Config) -> None:
        super().__init__(args)
        self._loaders: list[PartialLoader] = []
        self._training = False
        self._paused = False
        self._paused_everywhere = False
        self._spill: SpillFile | None = None  # the blocks' weights on disk, during a pause
        self._pending_saves: list[tuple[PreTrainedTokenizerBase | None, Path]] = []

    def load_options(self, source: object) -> dict[str, object]:
        if not isinstance(source, str | os.PathLike):
            return super().load_options(source)
        if self.args.mapping("model_init_kwargs").get("use_kernels"):
            raise InputError("use_kernels=True is refused with fsdp: the model is loaded before it has a device.")
        self._loaders.append(PartialLoader(world.rank(), world.size()))
        return {"use_kernels": False, "device_map": self._loaders[-1]}

    def probe(self, model: PreTrainedModel, probe: Callable[[PreTrainedModel, torch.dtype], N]) -> N:
        _require_shardable(model, sharding.layer_classes_to_wrap(self.args))
        require_same_model(model)
        tensors = named_tensors(model)
        owners = _find_owners(tensors)

        def broadcast_tensor(name: str) -> Tensor:
            return _broadcast_from(owners[name], tensors[name], self.device)

        def probe_streamed(fetch: Fetch) -> NetworkSpec[N]:
            with closing(UnshardedCopy(model)) as copy:
                copy.stream(fetch)
                return NetworkSpec(probe(copy.model, self.args.compute_dtype))

        spec = run_on_rank_zero_with_requests("probe the model", broadcast_tensor, probe_streamed)
        return agree_on_fast_paths(spec.bind(model))

    def prepare(self, policy: N, reference: Reference | None, optimizer: Optimizer | None) -> N:
        if self.device.type == "cpu":
            _return_freed_memory_to_system()
            if sharding.cpu_offload(self.args):
                logger.info("Offloading moves nothing: on a CPU, the shards are in host memory already.")
        model = policy.model
        self._temporary_copy = UnshardedCopy(model)
        self._paused_copy = UnshardedCopy(model)
        # Keyed by id, so that each weight is freed once it is sharded.
        names = {id(weight): name for name, weight in model.named_parameters()}
        self._shard(policy)
        if reference:
            # Frozen weights, such as an adapter's base, stay shared with the policy.
            reference_model = reference.policy.model
            shared = [name for name, weight in reference_model.named_parameters() if names.get(id(weight)) == name]
            self._shard(reference.policy)
            shards = {name: model.get_parameter(name) for name in shared}
            reference_model.load_state_dict(shards, strict=False, assign=True)
        for group in optimizer.param_groups if optimizer else ():
            group["params"] = [
                model.get_parameter(names[id(weight)]) if id(weight) in names else weight for weight in group["params"]
            ]
        self.policy = policy = dataclasses.replace(policy, sharded=True)
        self._pause_on_rank_zero(next((loader for loader in self._loaders if loader.model is model), None))
        return policy

    def prepare_frozen(self, network: Network) -> None:
        self._shard(network)

    def wrap_optimizer(self, optimizer: Optimizer, scheduler: LRScheduler) -> OptimizerWrapper:
        require_elementwise(optimizer, "fsdp")
        replicas = self._mesh.size() // self._mesh.shape[-1]
        return FSDPOptimizer(self.policy.model, optimizer, scheduler, self.args.max_grad_norm, replicas)

    def begin_training(self) -> None:
        self._unpause()  # a resume may change the weights

    @contextmanager
    def training(self) -> Iterator[None]:
        self._training, self._shards = True, named_tensors(self.policy.model)
        try:
            yield
            self._unpause()  # for the last step's pending saves
        finally:
            self._training = False

    def pause(self, *, everywhere: bool = False) -> None:
        if everywhere:
            self._unpause()
            self._paused_copy.fill(self._gatherer())
            self._paused = self._paused_everywhere = True
        else:
            self._pause_on_rank_zero()

    def local_copy(self, policy: N) -> N:
        if policy.model is not self.policy.model:
            raise InputError("generate_ref_response=True is refused with fsdp: no rank holds the whole reference.")
        if not self._paused_everywhere:
            raise InputError("With fsdp, generate() works only between calls of step(), in a loop of your own.")
        return self._paused_copy.network_like(policy)

    @contextmanager
    def unsharded(self, policy: N) -> Iterator[N]:
        """Ranks generate for different lengths of time, so each needs a full copy, in the dtype that it computes in."""
        with closing(self._temporary_copy) as copy:
            copy.fill(self._gatherer(dtype=None if policy.dtype == torch.float32 else policy.dtype))
            yield copy.network_like(policy)

    def on_rank_zero(self, label: str, work: Callable[[Network, Fetch], T], tensors: Mapping[str, Tensor] = {}) -> T:
        """The policy that `work` gets is streamed: the other ranks send their shards as it needs them."""

        def work_streamed(fetch: Fetch) -> T:
            with closing(self._temporary_copy) as copy:
                copy.stream(fetch)
                return work(copy.network_like(self.policy), fetch)

        return run_on_rank_zero_with_requests(label, self._gatherer(tensors), work_streamed)

    def rescue(
        self,
        step: int,
        tensors: Callable[[], Mapping[str, Tensor]],
        work: Callable[[Network, Fetch], None],
        all_alive: bool,
    ) -> None:
        def work_streamed(fetch: Fetch) -> None:
            # In a pass that is stuck, some of the model's weights are gathered copies, in a narrower dtype.
            self._paused_copy.source_weight = self._shards.__getitem__
            self._paused_copy.stream(fetch)
            work(self._paused_copy.network_like(self.policy), fetch)

        if all_alive:
            SideChannel(str(step)).on_rank_zero({**self._shards, **tensors()}, work_streamed)

    def save_model(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, folder: Path) -> None:
        if self._paused:
            super().save_model(self._paused_copy.model, tokenizer, folder)
        elif not self._training:
            raise InputError("With fsdp, the model cannot be saved after training has failed. Use the last checkpoint.")
        elif world.rank() == 0:
            logger.info(f"{folder} is written before the next update, when all ranks can give their shards.")
            self._pending_saves.append((tokenizer, folder))

    def _start_gradient_sum(self, loss_scale: float, num_units: int) -> GradientSum:
        self._unpause()
        return FSDPGradientSum(self.policy.model, loss_scale)

    @functools.cached_property
    def _mesh(self) -> DeviceMesh:
        return create_mesh(self.args, self.device)

    def _shard(self, network: Network) -> None:
        args, offload = self.args, OffloadPolicy()
        if sharding.cpu_offload(args):
            offload = CPUOffloadPolicy(pin_memory=self.device.type != "cpu" and sharding.pin_memory(args))
        reshard = sharding.reshard_after_forward(args)
        with guard.watch("sharding the model"):
            shard_model(network.model, self._mesh, self.device, network.dtype, reshard=reshard, offload=offload)
        network.model.register_forward_pre_hook(_refuse_direct_call, prepend=True)

    def _gatherer(self, extra: Mapping[str, Tensor] = {}, *, dtype: torch.dtype | None = None) -> Fetch:
        """A function that gathers one of the policy's tensors, or of `extra`, by name. All ranks must call it."""
        tensors = {**named_tensors(self.policy.model), **extra}
        return lambda name: full_tensor(tensors[name], dtype)

    def _pause_on_rank_zero(self, loader: PartialLoader | None = None) -> None:
        """Give rank 0 a streamed copy. `loader` is given while the blocks' weights are still its checkpoint's."""
        self._unpause()

        def make_copy(fetch: Fetch) -> None:
            fetch_blocks = loader.checkpoint_reader() if loader else None
            if not (fetch_blocks or saves_adapter(self.policy.model)):
                fetch_blocks = self._spill_blocks(fetch)
            self._paused_copy.stream(lambda name: fetch(name).cpu(), fetch_blocks)

        run_on_rank_zero_with_requests("copy the model for saving", self._gatherer(), make_copy)
        self._paused = True

    def _spill_blocks(self, fetch: Fetch) -> Fetch:
        """Write the blocks' weights to a temporary file, and return a function that reads them back."""
        try:
            self._spill = SpillFile(Path(self.args.output_dir))
            for name in itertools.chain(*self._paused_copy.streamed_weights().values()):
                self._spill.put(name, fetch(name))
        except OSError as error:
            raise InputError(
                f"With fsdp, {self.args.output_dir} must have room for a copy of the model: {error}. "
                "Make room, and resume from the last checkpoint."
            ) from None
        return self._spill.get

    def _unpause(self) -> None:
        """All ranks call it before the weights change."""
        self._run_pending_saves()
        if self._spill:
            self._spill.close()
            self._spill = None
        if self._paused:
            self._paused_copy.close()
        self._paused = self._paused_everywhere = False

    def _run_pending_saves(self) -> None:
        def save(policy: Network, _: Fetch) -> None:
            while self._pending_saves:
                tokenizer, folder = self._pending_saves.pop(0)
                Engine.save_model(self, policy.model, tokenizer, folder)

        if any_rank([bool(self._pending_saves)], label="check for pending saves")[0]:
            self.on_rank_zero("save the model", save)


class FSDPGradientSum(GradientSum):
    """FSDP2 reduce-scatters a block's gradients as the backward pass leaves it, and sends only those that exist.

    So a weight that this rank's micro-batch does not use is given zeros, or the ranks would send different sizes.
    """

    def __init__(self, model: nn.Module, loss_scale: float) -> None:
        self._names = {weight: name for name, weight in model.named_parameters() if weight.requires_grad}
        super().__init__(list(self._names), loss_scale)
        self._model = model
        self._used: set[str] = set()
        self._gathered_names: dict[Tensor, str] = {}
        self._logits: list[Tensor] = []

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        model, model_blocks = self._model, set(find_blocks(self._model))
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                if module is model or module in model_blocks:
                    hook = functools.partial(self._record_gathered_weights, name)
                    hooks.enter_context(module.register_forward_pre_hook(hook))
            # FSDP2 notices a backward pass at a block's output or at the model's, and the head bypasses the latter.
            if not any(weight.requires_grad for block in model_blocks for weight in block.parameters()):
                hooks.enter_context(model.register_forward_hook(lambda _, __, out: self._logits.append(out.logits)))
            yield

    def backward(self, tensors: list[Tensor], grad_tensors: list[Tensor] | None, *, last: bool) -> None:
        used = find_grad_accumulators(tensors)
        for weight, name in self._gathered_names.items():
            if weight in used:
                self._used.add(name)
            else:
                ensure_grad(weight)
        zeros = [0 * logits.sum() for logits in self._logits]
        self._logits.clear()
        super().backward([*tensors, *zeros], grad_tensors, last=last)

    def reduce(self) -> None:
        used_here = (name in self._used for name in self._names.values())
        for weight, used in zip(self._weights, self._used_on_any_rank(used_here), strict=True):
            if not used:
                weight.grad = None
        self._unscale([local_tensor(weight.grad) for weight in self._weights if weight.grad is not None])

    def _record_gathered_weights(self, prefix: str, module: nn.Module, _: object) -> None:
        """While a module runs, gathered tensors stand in for its shards, and they are what autograd sees."""
        for name, weight in module.named_parameters(prefix):
            if weight.requires_grad and not is_sharded(weight):
                self._gathered_names[weight] = name


@dataclasses.dataclass(eq=False)
class FSDPOptimizer(OptimizerWrapper):
    replicas: int  # how many ranks hold each shard

    def _total_norm(self, gradients: list[Tensor]) -> Tensor:
        square = super()._total_norm(gradients).double().square()
        all_reduce([square], label="reduce the gradient's norm")
        return (square / self.replicas).sqrt().float()


def shard_model(
    model: nn.Module,
    mesh: DeviceMesh,
    device: torch.device,
    dtype: torch.dtype,
    *,
    reshard: bool,
    offload: OffloadPolicy,
) -> None:
    """Shard a block at a time, each from the rank that loaded it. Weights are gathered in `dtype` to compute."""
    owners = _find_owners(named_tensors(model, remove_duplicate=False))
    prefixes = {module: name for name, module in model.named_modules()}
    precision = MixedPrecisionPolicy()
    if dtype != torch.float32:
        # Autocast alone would keep its copy of every block until the forward pass ends.
        precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in (*find_blocks(model), model):
        _materialize(model, named_tensors(module, prefixes[module], remove_duplicate=False), owners, device)
        # What lies outside the blocks stays gathered after a forward pass, because the head runs after it.
        reshard_module = reshard and module is not model
        sharded = fully_shard(
            module, mesh=mesh, reshard_after_forward=reshard_module, mp_policy=precision, offload_policy=offload
        )
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


def _materialize(model: nn.Module, tensors: dict[str, Tensor], owners: dict[str, int], device: torch.device) -> None:
    """Give every rank these tensors' values, in new tensors, since another model may hold the old. Ties are kept."""
    replacements: dict[Tensor, Tensor] = {}
    for name, old in tensors.items():
        if is_sharded(old):
            continue
        if old not in replacements:
            new = _broadcast_from(owners[name], old, device)
            replacements[old] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
        setattr(*locate(model, name), replacements[old])


def _find_owners(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """The first rank that has each tensor's values, and not only its shape on the meta device."""
    loaded = {name for name, tensor in tensors.items() if not tensor.is_meta}
    owners: dict[str, int] = {}
    for rank, names in enumerate(gather_objects(loaded, label="find the loaded weights")):
        for name in names:
            owners.setdefault(name, rank)
    if missing := [name for name in tensors if name not in owners]:
        raise InputError(f"No rank has the values of {missing[0]}, which is on the meta device. Pass the model's name.")
    return owners


def _broadcast_from(owner: int, tensor: Tensor, device: torch.device) -> Tensor:
    values = torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.detach().to(device)
    broadcast([values], src=owner, label="broadcast a weight")
    return values


def _require_shardable(model: PreTrainedModel, classes_to_wrap: list[str]) -> None:
    block_classes = {type(block).__name__ for block in find_blocks(model)}
    if not block_classes:
        raise InputError("fsdp is refused: this model names no blocks to shard one by one. Use ZeRO stage 2.")
    in_towers = {type(module).__name__ for tower in find_towers(model) for module in tower.modules()} - block_classes
    if classes_to_wrap and set(classes_to_wrap) - in_towers != block_classes:
        raise InputError(
            f"fsdp_config: transformer_layer_cls_to_wrap={classes_to_wrap} is refused. The blocks are {block_classes}."
        )
    if getattr(model, "is_quantized", False):
        raise InputError(QUANTIZED_REFUSAL)
    if getattr(model.config.get_text_config(), "layerdrop", 0):
        raise InputError("fsdp with layerdrop is refused: every rank must run every block. Set layerdrop to 0.")


def _refuse_direct_call(model: nn.Module, _: object) -> None:
    """The other ranks may not be making the same call, and this one would wait for them."""
    if model not in Network.in_use:
        raise InputError(
            "The model is sharded by fsdp, so only the trainer can run it. Call save_model, and load that folder."
        )


def _return_freed_memory_to_system() -> None:
    """Gathered blocks come and go between shards that stay. glibc would keep the holes, undoing the saving."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_MMAP_") for name in os.environ):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)
