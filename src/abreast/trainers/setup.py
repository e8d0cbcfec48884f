"""From a trainer's arguments to its config, tokenizer, policy and reference; and refusing those that cannot work."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch
import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from abreast.configs import options
from abreast.configs.base import Config, ReferenceConfig
from abreast.data.image_reader import reader_of
from abreast.errors import InputError
from abreast.log import logger
from abreast.model import loading, probe
from abreast.model.dtypes import downcast_weights, trained_weights, upcast_trained_weights, upcast_weights
from abreast.model.introspection import find_blocks, find_towers, has_adapter, has_dropout, vocab_size
from abreast.model.network import Network, Policy, Scorer
from abreast.model.saving import remember_loaded_dtypes
from abreast.model.vision import FeatureCache, Vision, is_tower_frozen
from abreast.model.whole_logits import PlainPolicy, PlainScorer, has_virtual_tokens
from abreast.ranks import world

if TYPE_CHECKING:
    from peft import PeftConfig

N = TypeVar("N", bound=Network)
C = TypeVar("C", bound=Config)
ModelOrName = PreTrainedModel | str | os.PathLike[str]


def resolve_config(config_class: type[C], args: object, model: ModelOrName) -> C:
    """The trainer's own kind of config, from none, from plain `TrainingArguments`, or checked as it is."""
    if args is None:
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else str(model.config.name_or_path)
        return config_class(f"{name.rstrip('/').split('/')[-1]}-{config_class.__name__.removesuffix('Config')}")
    if type(args) is transformers.TrainingArguments:
        return config_class(
            **{field.name: getattr(args, field.name) for field in dataclasses.fields(args) if field.init}
        )
    if isinstance(args, transformers.TrainingArguments) and (trl_class := _find_trl_class(args, config_class)):
        return _from_trl(config_class, trl_class, args)
    if not isinstance(args, config_class):
        given = f"{type(args).__module__}.{type(args).__name__}"
        raise InputError(f"args is a {given}. Pass abreast's {config_class.__name__}.")
    args.validate()
    return args


def _find_trl_class(args: object, config_class: type) -> type[transformers.TrainingArguments] | None:
    """TRL's config for the same method, if `args` is one."""
    trl_classes = (base for base in type(args).__mro__ if base.__module__.startswith("trl."))
    return next((base for base in trl_classes if base.__name__ == config_class.__name__), None)


def _from_trl(
    config_class: type[C], trl_class: type[transformers.TrainingArguments], args: transformers.TrainingArguments
) -> C:
    """The config that the script would have made with abreast's class."""
    fields = (field for field in dataclasses.fields(trl_class) if field.init)
    given = {field.name: getattr(args, field.name) for field in fields if not options.is_default(args, field)}
    # TRL fills in both of these, from either or from the batch.
    given.pop("generation_batch_size", None)
    if given.get("steps_per_generation") == args.gradient_accumulation_steps:
        del given["steps_per_generation"]
    if unknown := sorted(given.keys() - config_class.__dataclass_fields__.keys()):
        raise InputError(f"{unknown[0]} is refused: abreast's {config_class.__name__} lacks it. See docs/fields.md.")
    config = config_class(**given)
    for name in args.__dataclass_fields__.keys() - trl_class.__dataclass_fields__.keys():  # a subclass's own
        setattr(config, name, getattr(args, name))
    return config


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
    if args.activation_offloading and args.use_cpu:
        logger.info("activation_offloading only makes tiles smaller: on a CPU, activations are in host memory already.")
    if args.mapping("activation_checkpointing_kwargs").get("use_reentrant"):
        logger.info("use_reentrant=True has no effect: checkpointing is never reentrant, and gives the same gradients.")


def default_dtype(
    source: ModelOrName,
    options: loading.LoadOptions,
    args: Config,
    peft_config: "PeftConfig | None" = None,
    *,
    frozen: bool = False,
) -> dict[str, object]:
    """The load option that spares a model passed by name its float32 copy, if `options` name no dtype.

    Weights that are `frozen`, or under an adapter, stay as they are stored when the run computes in that dtype.
    """
    if not isinstance(source, str | os.PathLike) or options.get("dtype") or options.get("torch_dtype"):
        return {}
    name, dtype = os.fspath(source), args.compute_dtype
    if dtype == torch.float32:
        return {}
    if frozen or peft_config is not None or loading.find_file(name, "adapter_config.json", options):
        return {"dtype": dtype} if loading.stored_dtype(name, options, peft_config) == dtype else {}
    return {"dtype": dtype} if args.pure_bf16 else {}


def adapt_tokenizer(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, args: Config) -> None:
    """Apply those of `chat_template_path`, `eos_token` and `pad_token` that the config has, to the model too."""
    path = getattr(args, "chat_template_path", None)
    if path and path.endswith((".jinja", ".j2")):
        if not Path(path).is_file():
            raise InputError(f"chat_template_path: there is no file {path}.")
        tokenizer.chat_template = Path(path).read_text(encoding="utf-8-sig")
    elif path:
        _borrow_template(model, tokenizer, path, with_adapter=has_adapter(model))
    for name in ("eos_token", "pad_token"):
        if (token := getattr(args, name, None)) is not None:
            if token not in tokenizer.get_vocab():
                raise InputError(f"{name}={token!r} is not in the tokenizer's vocabulary. Choose a token that is.")
            setattr(tokenizer, name, token)
    loading.add_stop_tokens(model, tokenizer.eos_token_id)


def _borrow_template(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, name: str, *, with_adapter: bool
) -> None:
    source, vocabulary = transformers.AutoTokenizer.from_pretrained(name), tokenizer.get_vocab()
    missing = [token for token in source.added_tokens_decoder.values() if token.content not in vocabulary]
    if missing and with_adapter:
        raise InputError(
            f"chat_template_path={name!r} brings new tokens, such as {missing[0].content!r}, whose embeddings "
            "the model's adapter does not train. Merge that adapter first, and pass a peft_config."
        )
    tokenizer.add_tokens(missing)
    tokenizer.chat_template, tokenizer.eos_token = source.get_chat_template(), source.eos_token
    if len(tokenizer) > vocab_size(model):
        model.resize_token_embeddings(len(tokenizer), mean_resizing=model.device.type != "meta")


def probe_policy(model: PreTrainedModel, dtype: torch.dtype, head_dtype: torch.dtype | None = None) -> Policy:
    if _announce_virtual_tokens(model):
        return PlainPolicy.of(model, dtype)
    return probe.probe_policy(model, dtype, head_dtype=head_dtype)


def probe_scorer(model: PreTrainedModel, dtype: torch.dtype) -> Scorer:
    return PlainScorer.of(model, dtype) if _announce_virtual_tokens(model) else probe.probe_scorer(model, dtype)


def _announce_virtual_tokens(model: PreTrainedModel) -> bool:
    if found := has_virtual_tokens(model):
        logger.warning(
            "This adapter adds or watches tokens, so it takes the compatibility path, which is slower and needs more "
            "memory: rows are padded, and logits are whole. LoRA keeps the fast path."
        )
    return found


def create_policy(model: PreTrainedModel, args: Config, place: Callable[[PreTrainedModel], N]) -> N:
    """Make the model ready to train. `place` puts it on its device, and finds the fastest way to run it."""
    loading.keep_4bit_layers_differentiable(model)
    remember_loaded_dtypes(model, args.compute_dtype)
    if args.pure_bf16:
        downcast_weights(model, trained_weights(model))
    else:
        upcast_trained_weights(model)
    dropout = has_dropout(model)
    if dropout and getattr(args, "disable_dropout", False):
        logger.info("Dropout is off, since outputs are compared. disable_dropout=False turns it on.")
        dropout = False

    recompute_every = args.recompute_every
    for module in model.modules():
        if getattr(module, "gradient_checkpointing", False):
            # Ours takes the place of the model's.
            recompute_every, vars(module)["gradient_checkpointing"] = recompute_every or 1, False
    if has_adapter(model) and model.active_peft_config.peft_type == "PREFIX_TUNING":
        if recompute_every or args.activation_offloading:
            logger.info("Activation checkpointing is off: a block that ran twice would add to the prefix twice.")
        recompute_every = 0
    if not find_blocks(model):
        if recompute_every or args.activation_offloading or args.torch_compile:
            raise InputError(
                "This model names no blocks to wrap. "
                "Set activation_checkpointing, activation_offloading and torch_compile to False."
            )
        recompute_every = 0
    compiler = functools.partial(
        torch.compile, backend=args.torch_compile_backend, mode=args.torch_compile_mode, dynamic=True
    )
    return dataclasses.replace(
        place(model),
        dropout=dropout,
        routed=bool(router_coef(model, args)),
        recompute_every=recompute_every,
        offload=args.activation_offloading and not args.use_cpu,
        small_tiles=args.activation_offloading,
        compiler=compiler if args.torch_compile else None,
    )


def freeze_towers(model: PreTrainedModel) -> None:
    """With their projectors, and any adapter's layers in them."""
    if not (towers := find_towers(model)):
        raise InputError("freeze_vision_tower=True is refused: this model has no vision tower.")
    for tower in towers:
        tower.requires_grad_(False)


def add_vision(network: N, tokenizer: PreTrainedTokenizerBase) -> N:
    """Let the network take the images that the tokenizer's encoders read."""
    model, reader = network.model, reader_of(tokenizer)
    if reader is None:
        return network
    if reader.in_use and has_virtual_tokens(model):
        raise InputError("Images are refused with an adapter that adds or watches tokens. Use LoRA.")
    vision = Vision(reader, FeatureCache() if is_tower_frozen(model) else None)
    if network.packed and not vision.allows_packing(model):
        logger.warning(
            f"With images, this {model.config.model_type} model takes the padded path, which is slower but gives the "
            "same results: an image is encoded for each row that has it."
        )
    return dataclasses.replace(network, vision=vision, packed=network.packed and vision.allows_packing(model))


def router_coef(model: PreTrainedModel, args: Config) -> float:
    """The weight of the experts' load-balancing loss. It is 0 for a model without routers."""
    config, coef = model.config.get_text_config(), args.router_aux_loss_coef
    if hasattr(config, "output_router_logits") and hasattr(config, "num_experts_per_tok"):
        return getattr(config, "router_aux_loss_coef", 0.0) if coef is None else coef
    if coef:
        raise InputError(f"router_aux_loss_coef={coef} is refused: this model has no routers that report their logits.")
    return 0.0


def match_reference(reference: PreTrainedModel, model: PreTrainedModel, args: Config) -> None:
    """Check a user's `ref_model` against the model, and give it the model's dtypes."""
    if reference is model:
        raise InputError("ref_model is the model itself, so it would train too. Pass None, for a frozen copy.")
    if vocab_size(reference) != vocab_size(model):
        raise InputError("ref_model has another vocabulary than the model. Pass one with the same tokenizer.")
    loading.keep_4bit_layers_differentiable(reference)  # so that it computes as the model does
    weights = dict(reference.named_parameters())
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    # Or the two would round differently, and the first KL would not be 0.
    cast = downcast_weights if args.pure_bf16 else upcast_weights
    cast(reference, [weight for name, weight in weights.items() if name in trained])
    if isinstance(args, ReferenceConfig) and args.sync_ref_model and not trained <= weights.keys():
        raise InputError("sync_ref_model=True needs a ref_model with the model's own weights. Pass None.")


@contextmanager
def deterministic_kernels(enabled: bool) -> Iterator[None]:
    if not enabled or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    settings = torch.utils.deterministic
    fills = settings.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)
    # Filling is a pass over every new tensor, and nothing reads one that is unwritten.
    settings.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        settings.fill_uninitialized_memory = fills  # type: ignore[attr-defined]


def refuse_optimizers(args: Config, **arguments: object) -> None:
    if args.pure_bf16:
        refuse_arguments("pure_bf16=True needs its own AdamW, which rounds stochastically", **arguments)


def refuse_arguments(reason: str, **arguments: object) -> None:
    if given := [name for name, value in arguments.items() if value is not None and value != []]:
        raise InputError(f"{' and '.join(given)} is refused: {reason}.")


def require_callable(**functions: object) -> None:
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise InputError(f"{name} is a {type(function).__name__}. Pass a function. See docs/extending.md.")
