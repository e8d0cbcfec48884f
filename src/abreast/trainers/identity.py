"""The tokenizer, model, adapter and optimizer of a run, as JSON values that ranks and checkpoints can compare."""

import enum
import hashlib
import json
import math
import re
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from abreast.ranks.together import require_same

# By name, such as "the adapter", the settings of each. "type" comes first.
Parts = dict[str, dict[str, Any]]

# Settings that say where a model came from, how it was initialised or what it returns, not what it computes.
_IDLE = re.compile(
    r"_.*|.*_(version|path)|architectures|auto_map(ping)?|revision|(torch_)?dtype|use_cache|return_dict"
    r"|output_(attentions|hidden_states)|id2label|label2id|initializer_range|gradient_checkpointing"
    r"|inference_mode|task_type|peft_type|init_(lora_)?weights|runtime_config"
)
_KERNELS = ("foreach", "fused", "capturable", "differentiable")  # they choose how an optimizer runs
_SAMPLE_TEXT = " The naïve ﬁsh's  2,048\tÉcoles\n\nsaid 你好, isn't it? "
_first_seen = weakref.WeakKeyDictionary[Any, dict[str, Any]]()


def of_model(model: Any, tokenizer: Any) -> Parts:
    config = model.config.to_dict()
    configs = getattr(model, "peft_config", None) or {}
    adapter = {"type": ", ".join(_plain(one.peft_type) for one in configs.values()) or None}
    for name, one in configs.items():
        adapter |= _settings(one.to_dict(), "" if name == "default" else f"{name}.")
    return {
        "the tokenizer": {
            "chat template": tokenizer.chat_template and _digest(tokenizer.chat_template),
            "vocabulary": _digest(tokenizer.get_vocab()),
            "splitting of text": _digest(tokenizer.encode(_SAMPLE_TEXT, verbose=False)),
            "bos_token": tokenizer.bos_token,
            "eos_token": tokenizer.eos_token,
        },
        "the model": {"type": config.pop("model_type", None), **_settings(config)},
        "the adapter": adapter,
    }


def of_optimizer(optimizer: Any, model: Any) -> Parts:
    """As it was before it first trained, since schedules and some optimizers rewrite its settings."""
    if optimizer not in _first_seen:
        _first_seen[optimizer] = _optimizer_now(optimizer, model)
    return {"the optimizer": _first_seen[optimizer]}


def of_schedule(optimizer: Any, scheduler: Any, model: Any, steps: int) -> Parts:
    """The optimizer and its scheduler as they stand, for a run of `steps`."""
    state = {"type": type(scheduler).__name__, **_plain(scheduler.state_dict())}
    if isinstance(scheduler, LambdaLR):  # its state leaves the functions out
        with suppress(ArithmeticError, LookupError, ValueError):  # one may be defined for fewer steps
            for step in sorted({0, *(min(2**power, steps - 1) for power in range(21))} - {-1}):
                state[f"factor at step {step}"] = _plain([factor(step) for factor in scheduler.lr_lambdas])
    return {"the optimizer": _optimizer_now(optimizer, model), "the scheduler": state}


def versions() -> list[str | None]:
    """Of the libraries that say which settings there are."""
    return [getattr(sys.modules.get(name), "__version__", None) for name in ("torch", "transformers", "peft")]


def require_same_on_all_ranks(label: str, parts: Parts, facts: Mapping[str, Any] | None = None) -> None:
    named = {f"{part}'s {name}": value for part, settings in parts.items() for name, value in settings.items()}
    require_same(label, {**named, **(facts or {})}, "Make the trainer in the same way on every rank.")


def _optimizer_now(optimizer: Any, model: Any) -> dict[str, Any]:
    names = {weight: name for name, weight in model.named_parameters()}
    found: dict[str, Any] = {"type": type(optimizer).__name__, "number of groups": len(optimizer.param_groups)}
    for number, group in enumerate(optimizer.param_groups):
        settings = {name: value for name, value in group.items() if name not in (*_KERNELS, "params", "param_names")}
        settings["lr"] = settings.pop("initial_lr", group.get("lr"))
        settings["weights"] = f"{len(group['params'])}, {_digest([names.get(weight) for weight in group['params']])}"
        for name, value in _plain(settings).items():
            if not number:
                found[name] = value
            elif value != found.get(name):
                found[f"{name} in group {number}"] = value
    return found


def _settings(config: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Those that shape the computation, with dots in the names of nested ones."""
    found: dict[str, Any] = {}
    for name, value in config.items():
        if not _IDLE.fullmatch(str(name)):
            nested = isinstance(value, Mapping) and value
            found |= _settings(value, f"{prefix}{name}.") if nested else {f"{prefix}{name}": _plain(value)}
    return found


def _plain(value: Any) -> Any:
    """As JSON gives it back, and equal in every process."""
    if isinstance(value, enum.Enum):
        return _plain(value.value)
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=str)
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else type(value).__name__


def _digest(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=4).hexdigest()
