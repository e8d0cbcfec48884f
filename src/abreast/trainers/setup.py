"""From a trainer's arguments to a model that is the same on every rank."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import transformers

from abreast.configs.base import Config
from abreast.errors import InputError
from abreast.log import logger
from abreast.model import blocks, loading
from abreast.model.network import Network
from abreast.ranks import world
from abreast.ranks.collectives import copy_from_first, gather_objects
from abreast.ranks.together import require_same
from abreast.trainers import experts

N = TypeVar("N", bound=Network)
_FAST_PATHS = {"flat": "packed tokens", "lean": "fused blocks", "head": "the tiled head"}


def config_for(kind: type[Config], args: Any, model: Any) -> Any:
    """The trainer's own kind of config."""
    if args is None:
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else model.config.name_or_path
        return kind(f"{name.rstrip('/').split('/')[-1]}-{kind.__name__.removesuffix('Config')}")
    if type(args) is transformers.TrainingArguments:
        return kind(**{field.name: getattr(args, field.name) for field in dataclasses.fields(args) if field.init})
    if not isinstance(args, kind):
        raise InputError(f"args is a {type(args).__module__}.{type(args).__name__}. Pass abreast's {kind.__name__}.")
    args.validate()
    return args


def start_logging(args: Config) -> None:
    if world.rank():
        logger.setLevel(logging.ERROR)
    else:
        logger.setLevel(logging.INFO if args.log_level == "passive" else args.log_level.upper())
    transformers.logging.set_verbosity(args.get_process_log_level())
    if world.rank() or args.disable_tqdm:
        transformers.logging.disable_progress_bar()
    logger.info(args.describe(args.sizes()))
    logger.info(args.describe_precision())
    for name, reason in args.unneeded().items():
        logger.info(f"{name} has no effect: {reason}.")
    if args.mapping("activation_checkpointing_kwargs").get("use_reentrant"):
        logger.info("use_reentrant=True has no effect: checkpointing is never reentrant, and gives the same gradients.")


def device_of(args: Config) -> torch.device:
    return torch.device("cpu") if args.use_cpu else torch.empty(0, device=args.device).device


def align(model: Any, args: Config) -> None:
    """Place the model, and give it rank 0's weights."""
    loading.place(model, device_of(args))
    require_same_model(model)
    copy_from_first([*model.parameters(), *model.buffers()], label="copy rank 0's weights")


def require_same_model(model: Any) -> None:
    weights = {name: (list(weight.shape), weight.requires_grad) for name, weight in model.named_parameters()}
    require_same("compare the models", weights, "Give every rank the same model.")


def make_network(model: Any, args: Config, serve: Callable[[Any], N]) -> N:
    """Make the model ready to train. `serve` places it, and finds out how to run it."""
    loading.widen_trained_weights(model)
    dropout = loading.has_dropout(model)
    if dropout and getattr(args, "disable_dropout", False):
        logger.info("Dropout is off, since outputs are compared. disable_dropout=False turns it on.")
        dropout = False
    recompute = args.activation_checkpointing or any(
        getattr(m, "gradient_checkpointing", False) for m in model.modules()
    )
    for module in model.modules():
        if getattr(module, "gradient_checkpointing", False):
            module.gradient_checkpointing = False  # ours takes its place
    if (recompute or args.torch_compile) and not blocks.of(model):
        raise InputError("This model names no blocks to wrap. Set activation_checkpointing and torch_compile to False.")
    compiler = functools.partial(
        torch.compile, backend=args.torch_compile_backend, mode=args.torch_compile_mode, dynamic=True
    )
    return dataclasses.replace(
        agree_on_path(serve(model)),
        dropout=dropout,
        routed=bool(experts.coefficient(model, args.router_aux_loss_coef)),
        recompute_every=args.mapping("activation_checkpointing_kwargs").get("every_n_layers", 1) if recompute else 0,
        compiler=compiler if args.torch_compile else None,
    )


def agree_on_path(network: N) -> N:
    """The fastest way to run the model that passed the probe on every rank's hardware. The plan depends on it."""
    head = getattr(network, "head", None)
    passed = {"flat": network.packed, "lean": network.fused, "head": bool(head and head.linear)}
    ranks = gather_objects(passed, label="agree on the model's path")
    for rank, theirs in enumerate(ranks):
        if lost := [_FAST_PATHS[name] for name in passed if passed[name] and not theirs[name]]:
            logger.warning(f"Rank {rank} cannot use {' or '.join(lost)}, so no rank does. See that rank's device.")
            passed = {name: passed[name] and theirs[name] for name in passed}
    network = dataclasses.replace(network, packed=passed["flat"], fused=passed["lean"])
    if head and not passed["head"]:
        whole_logits: dict[str, Any] = {"head": dataclasses.replace(head, linear=None, scale=1.0, softcap=None)}
        return dataclasses.replace(network, **whole_logits)
    return network


@contextmanager
def deterministic_kernels(wanted: bool) -> Iterator[None]:
    if not wanted or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    settings: Any = torch.utils.deterministic
    filled = settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    settings.fill_uninitialized_memory = False  # a pass over every new tensor, and nothing reads one unwritten
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        settings.fill_uninitialized_memory = filled


def refuse_overrides(trainer: type, base: type) -> None:
    """A subclass's hook into transformers' loop would never be called."""
    hooks = {
        *dir(transformers.Trainer),
        "_compute_loss",
        "_generate_and_score_completions",
        "_calculate_rewards",
        "_generate",
        "_prepare_dataset",
    }
    own = [kind for kind in trainer.__mro__ if not kind.__module__.startswith("abreast.") and kind is not object]
    for kind in own:
        for name, value in vars(kind).items():
            if name in hooks and callable(value) and not hasattr(base, name):
                raise InputError(
                    f"{kind.__name__}.{name} is refused: abreast has a loop of its own, which would never call it. "
                    "Use a callback, a reward function or rollout_func."
                )


def refuse_collating(data_collator: Any, **logit_users: Any) -> None:
    refuse_arguments("rows are never padded, so there is nothing to collate", data_collator=data_collator)
    refuse_arguments("outputs never exist whole. Compute other figures in a callback's on_evaluate", **logit_users)


def refuse_arguments(reason: str, **arguments: Any) -> None:
    if given := [name for name, value in arguments.items() if value is not None and value != []]:
        raise InputError(f"{' and '.join(given)} is refused: {reason}.")
