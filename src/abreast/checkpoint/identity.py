"""The settings and fingerprints that identify a run, compared between ranks and with a checkpoint's."""

import enum
import hashlib
import json
import math
import re
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NotRequired, TypedDict

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from abreast.checkpoint.restart import Launch
from abreast.configs import options
from abreast.configs.base import Config, Sizes
from abreast.errors import InputError
from abreast.log import logger
from abreast.model.network import Network
from abreast.model.restoring import Fingerprint, fingerprint
from abreast.parallel.tensors import full_tensor
from abreast.ranks.sync import require_same

Settings = dict[str, object]
Parts = dict[str, Settings]  # of the tokenizer, model, adapter, optimizer and scheduler, by their names in messages
_Changes = dict[str, tuple[object, object]]  # each setting's saved and current value

# Model and adapter settings that say where it came from, how it was initialised or what it returns.
_IGNORED_SETTINGS = re.compile(
    r"_.*|.*_(version|path)|architectures|auto_map(ping)?|revision|(torch_)?dtype|use_cache|return_dict"
    r"|output_(attentions|hidden_states)|id2label|label2id|initializer_range|gradient_checkpointing"
    r"|inference_mode|task_type|peft_type|init_(lora_)?weights|runtime_config"
)
# Keys of a parameter group that list its weights or choose a kernel.
_IGNORED_GROUP_KEYS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
_BATCH_SIZE_SETTINGS = (
    "global_batch_size",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "generation_batch_size",
    "steps_per_generation",
    "batch_size",
)
_LENGTH_SETTINGS = ("max_steps", "num_train_epochs")
_LIBRARIES = ("torch", "transformers", "peft")
_PROBE_TEXT = " The naïve ﬁsh's  2,048\tÉcoles\n\nsaid 你好, isn't it? "  # shows how a tokenizer splits and normalises
_MAX_LISTED_CHANGES = 6

# Schedules and some optimizers rewrite an optimizer's settings, so a second `train` reads them here.
_initial_optimizer_settings = weakref.WeakKeyDictionary[Optimizer, Settings]()


class Identity(TypedDict):
    """The content of `identity.json`."""

    run: Settings  # the config's fields that shape the run, and fingerprints of the data and the frozen weights
    text_only: dict[str, str]  # those fingerprints of weights, without a multimodal model's towers
    asked: Settings  # the settings behind `sizes`
    sizes: dict[str, int]
    parts: Parts
    versions: list[str | None]  # of the libraries that define the parts' settings
    tokens: str | None  # a digest of the data set's tokens, where all are held in memory
    launch: Launch | None
    attempt: NotRequired[str]  # tells one call of `train` from any other


def describe_run(
    args: Config, policy: Network, facts: Mapping[str, object], parts: Parts, token_digest: str | None, launch: Launch
) -> Identity:
    """The identity of the run that is about to start, checked to be the same on all ranks. All must call it.

    `facts` is what shapes the run besides the config and the policy, such as the data set's fingerprint.
    """
    model = policy.model
    frozen = ((name, full_tensor(weight)) for name, weight in model.named_parameters() if not weight.requires_grad)
    run = {**facts, "the frozen weights": fingerprint(model, frozen)}
    fingerprints = {name: fact for name, fact in run.items() if isinstance(fact, Fingerprint)}
    run |= {name: fact.whole for name, fact in fingerprints.items()}
    if args.full_determinism or policy.dropout:
        limit = args.limit()
        run["the micro-batch"] = f"{limit.rows} rows and {limit.tokens} tokens"
    run |= options.shaping(args)

    if hasattr(args, "max_completion_length"):  # the method generates
        stops = model.generation_config.eos_token_id
        parts = {**parts, "the generation config": {"eos_token_id": [stops] if isinstance(stops, int) else stops}}
    _require_same_on_all_ranks("compare the runs", parts, run)
    return {
        "run": run,
        "text_only": {name: fact.text_only for name, fact in fingerprints.items()},
        "asked": {name: getattr(args, name, None) for name in _BATCH_SIZE_SETTINGS},
        "sizes": args.sizes()._asdict(),
        "parts": parts,
        "versions": [getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES],
        "tokens": token_digest,
        "launch": launch,
    }


def describe_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Parts:
    """The settings of the tokenizer, the model and its adapters."""
    adapter_configs = getattr(model, "peft_config", None) or {}
    adapter_types = [str(_to_json(config.peft_type)) for config in adapter_configs.values()]
    adapter: Settings = {"type": ", ".join(adapter_types) or None}
    for name, config in adapter_configs.items():
        adapter |= _flatten_config(config.to_dict(), "" if name == "default" else f"{name}.")
    model_config = model.config.to_dict()
    return {
        "the tokenizer": {
            "chat template": tokenizer.chat_template and _digest(tokenizer.chat_template),
            "vocabulary": _digest(tokenizer.get_vocab()),
            "splitting of text": _digest(tokenizer.encode(_PROBE_TEXT, verbose=False)),
            "bos_token": tokenizer.bos_token,
            "eos_token": tokenizer.eos_token,
        },
        "the model": {"type": model_config.pop("model_type", None), **_flatten_config(model_config)},
        "the adapter": adapter,
    }


def describe_initial_optimizer(optimizer: Optimizer, model: nn.Module) -> Settings:
    """The optimizer's settings from before it first trained."""
    if optimizer not in _initial_optimizer_settings:
        _initial_optimizer_settings[optimizer] = _describe_optimizer(optimizer, model)
    return _initial_optimizer_settings[optimizer]


def _describe_optimizer(optimizer: Optimizer, model: nn.Module) -> Settings:
    """The first parameter group's settings, and where the other groups differ from it."""
    names = {weight: name for name, weight in model.named_parameters()}
    settings: Settings = {"type": type(optimizer).__name__, "number of groups": len(optimizer.param_groups)}
    for index, group in enumerate(optimizer.param_groups):
        group_settings = {name: _to_json(value) for name, value in group.items() if name not in _IGNORED_GROUP_KEYS}
        group_settings["lr"] = group_settings.pop("initial_lr", group_settings.get("lr"))
        weight_names = [names.get(weight) for weight in group["params"]]
        group_settings["weights"] = f"{len(weight_names)}, {_digest(weight_names)}"
        for name, value in group_settings.items():
            if index == 0:
                settings[name] = value
            elif value != settings.get(name):
                settings[f"{name} in group {index}"] = value
    return settings


def _describe_scheduler(scheduler: LRScheduler, steps: int) -> Settings:
    settings: Settings = {"type": type(scheduler).__name__}
    settings |= {name: _to_json(value) for name, value in scheduler.state_dict().items()}
    if isinstance(scheduler, LambdaLR):  # its state leaves the functions out, so sample them
        sampled_steps = {0, *(min(2**power, max(steps - 1, 0)) for power in range(21))}
        with suppress(ArithmeticError, LookupError, ValueError):  # a function may be defined for fewer steps
            for step in sorted(sampled_steps):
                settings[f"factor at step {step}"] = _to_json([factor(step) for factor in scheduler.lr_lambdas])
    return settings


def _flatten_config(config: Mapping[str, object], prefix: str = "") -> Settings:
    """The settings that shape the computation, with dotted names for nested ones."""
    settings: Settings = {}
    for name, value in config.items():
        if _IGNORED_SETTINGS.fullmatch(str(name)):
            continue
        if isinstance(value, Mapping) and value:
            settings |= _flatten_config(value, f"{prefix}{name}.")
        else:
            settings[f"{prefix}{name}"] = _to_json(value)
    return settings


def _to_json(value: object) -> object:
    """The value as JSON would give it back, and the same in every process."""
    if isinstance(value, enum.Enum):
        return _to_json(value.value)
    if hasattr(value, "tolist"):
        return _to_json(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {str(name): _to_json(item) for name, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_to_json, value), key=str)
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    return type(value).__name__


def _digest(value: object) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=4).hexdigest()


def require_same_model_setup(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Raise on every rank unless all have the same tokenizer, model config and adapters."""
    _require_same_on_all_ranks("compare the trainers", describe_model(model, tokenizer))


def require_same_optimizer(optimizer: Optimizer, scheduler: LRScheduler, model: nn.Module, steps: int) -> None:
    """Raise on every rank unless all have the same optimizer, and the same schedule over `steps`."""
    parts = {
        "the optimizer": _describe_optimizer(optimizer, model),
        "the scheduler": _describe_scheduler(scheduler, steps),
    }
    _require_same_on_all_ranks("compare the optimizers", parts)


def _require_same_on_all_ranks(label: str, parts: Parts, facts: Mapping[str, object] = {}) -> None:
    settings = {f"{part}'s {name}": value for part in parts for name, value in parts[part].items()}
    require_same(label, {**settings, **facts}, "Make the trainer in the same way on every rank.")


def require_same_run(saved: Identity, current: Identity, path: Path) -> Sizes:
    """Raise if a setting that shapes the run has changed since `path` was saved. Returns the sizes to go on with."""
    changes = _changed_settings(saved["run"], current["run"])
    # The sizes may differ because the number of processes does, but not because a setting behind them does.
    if sizes_differ := saved["sizes"] != current["sizes"]:
        changes |= _changed_settings(saved["asked"], current["asked"])
    length_changes = {name: changes.pop(name) for name in _LENGTH_SETTINGS if name in changes}

    # The parts follow from the settings, so they would only repeat a change of those.
    if changes := changes or _changed_parts(saved, current):
        raise InputError(
            f"{path} belongs to another run: {_format_changes(changes)}. Undo the change, "
            "or start a new run by passing the checkpoint as the model."
        )
    if length_changes:
        logger.warning(
            "The run's length has changed, and the learning rate's schedule with it: "
            f"{_format_changes(length_changes)}."
        )
    sizes = Sizes(**saved["sizes"])
    if sizes_differ:
        logger.info(
            f"The run keeps its global batch of {sizes.step}, in place of the {current['sizes']['step']} above."
        )
    return sizes


def _changed_settings(saved: Settings, current: Settings) -> _Changes:
    """A setting that `saved` lacks was added by a later release, and is not compared."""
    return {name: (value, current.get(name)) for name, value in saved.items() if current.get(name) != value}


def _changed_parts(saved: Identity, current: Identity) -> _Changes:
    version_pairs = zip(saved["versions"], current["versions"], strict=False)
    same_libraries = all(old == new for old, new in version_pairs if old and new)
    # A run that does not generate is the same under any tokenizer that gives all its rows the same tokens.
    same_tokens = current["tokens"] is not None and current["tokens"] == saved["tokens"]
    ignores_tokenizer = same_tokens and "the generation config" not in current["parts"]

    changes: _Changes = {}
    for part, old in saved["parts"].items():
        new = current["parts"].get(part)
        if new is None or (part == "the tokenizer" and ignores_tokenizer):
            continue
        # Another version of a library has other settings, so then only those that both have are compared.
        names = [*(old | new)] if same_libraries else [name for name in old if name in new]
        changed = [name for name in names if old.get(name) != new.get(name)]
        if "type" in changed:  # it explains the rest
            changed = ["type"]
        changes |= {f"{part}'s {name}": (old.get(name), new.get(name)) for name in changed}
    return changes


def _format_changes(changes: _Changes) -> str:
    clauses = [f"{name} was {old!r} and is now {new!r}" for name, (old, new) in changes.items()]
    if len(clauses) > _MAX_LISTED_CHANGES:
        clauses[_MAX_LISTED_CHANGES:] = [f"and {len(clauses) - _MAX_LISTED_CHANGES} more"]
    return "; ".join(clauses)
