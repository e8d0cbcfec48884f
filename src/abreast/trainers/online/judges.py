"""A trainer's `reward_funcs`, in all their forms, as plain functions."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from abreast import guard
from abreast.errors import InputError
from abreast.model import loading
from abreast.ranks.together import require_same
from abreast.rollout.reward_model import RewardModel
from abreast.rollout.rewards import Judges
from abreast.trainers import setup
from abreast.trainers.online.config import OnlineConfig

NONE = ()


def make_judges(reward_funcs: Any, tokenizers: Any, args: OnlineConfig, own: Sequence[Any] = ()) -> Judges:
    """`reward_funcs` is `NONE` where a script brings its rewards. `own` are those of environments."""
    sources = _listed(reward_funcs)
    if not (sources or own) and reward_funcs is not NONE:
        raise InputError("reward_funcs is missing. Pass a function, a reward model, or a list of them.")
    tokenizers = _listed(tokenizers) or [None] * len(sources)
    for name, given in (("reward_weights", args.reward_weights), ("reward_processing_classes", tokenizers)):
        if given is not None and len(given) != len(sources):
            raise InputError(f"{name} has {len(given)} entries for {len(sources)} reward functions. Give one for each.")
    functions = [_function(*pair, args) for pair in zip(sources, tokenizers, strict=True)]
    judges = Judges([*functions, *own], guard.watch)
    require_same("compare the reward functions", {"reward_funcs": judges.names}, "Give every rank the same ones.")
    return judges


def _listed(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _function(source: Any, tokenizer: Any, args: OnlineConfig) -> Any:
    options = {"trust_remote_code": args.trust_remote_code}
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    model = (
        _load(name, {**options, "dtype": args.mapping("model_init_kwargs").get("dtype", "float32")}) if name else source
    )
    if isinstance(model, torch.nn.Module) and hasattr(model, "config"):
        setup.align(model, args)
        tokenizer = loading.load_tokenizer(tokenizer, source, model, options)
        return RewardModel(
            model, tokenizer, args.per_device_eval_batch_size, args.mapping("chat_template_kwargs"), name
        )
    if not callable(source):
        raise InputError(f"reward_funcs holds a {type(source).__name__}. Pass functions, reward models or their names.")
    return source


def _load(name: str, options: dict[str, Any]) -> Any:
    if loading.find_file(name, "adapter_config.json", options):
        return loading.load_model(
            name, {**options, "num_labels": 1, "ignore_mismatched_sizes": True}, "SequenceClassification"
        )
    model, report = loading.load_model(name, {**options, "output_loading_info": True}, "SequenceClassification")
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{name} is not a reward model: it has no weights for {missing[0]}, so its rewards would be noise."
        )
    return model
