"""Whether a checkpoint belongs to the run that is about to start."""

from pathlib import Path
from typing import Any

from abreast.configs import options
from abreast.configs.base import Config, Sizes
from abreast.errors import InputError
from abreast.log import logger
from abreast.loop import tokens
from abreast.loop.engine import Engine
from abreast.loop.feed import Feed
from abreast.model import weights
from abreast.ranks import shards
from abreast.trainers import identity

_LENGTH = ("max_steps", "num_train_epochs")
_SIZES = (
    "global_batch_size",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "generation_batch_size",
    "steps_per_generation",
    "batch_size",
)
_SHOWN = 6  # changes in one message


def describe(
    args: Config, data: Feed, engine: Engine[Any], facts: dict[str, Any], parts: identity.Parts
) -> dict[str, Any]:
    """What a checkpoint records of its run. `facts` are the trainer's own."""
    model = engine.policy.model
    frozen = ((name, shards.whole(weight)) for name, weight in model.named_parameters() if not weight.requires_grad)
    facts = {**facts, "train_dataset": data.fingerprint, "the frozen weights": weights.fingerprint(model, frozen)}
    prints = {name: fact for name, fact in facts.items() if isinstance(fact, weights.Fingerprint)}
    facts |= {name: fact.whole for name, fact in prints.items()}
    if engine.exact or engine.policy.dropout:
        facts["the micro-batch"] = f"{engine.limit.rows} rows and {engine.limit.tokens} tokens"
    if _generates(args):
        stops = model.generation_config.eos_token_id
        parts = {**parts, "the generation config": {"eos_token_id": [stops] if isinstance(stops, int) else stops}}
    return {
        "run": {**facts, **options.shaping(args)},
        "text_only": {name: fact.text_only for name, fact in prints.items()},
        "asked": {name: getattr(args, name, None) for name in _SIZES},
        "sizes": args.sizes()._asdict(),
        "parts": parts,
        "versions": identity.versions(),
        "tokens": None if data.items is None else tokens.digest(data.items),
    }


def continued_sizes(saved: dict[str, Any], now: dict[str, Any], path: Path) -> Sizes:
    """The batch sizes to go on with. Raises if a setting that shapes the run has changed."""
    # A setting that the checkpoint does not know is one that a later release added.
    changes = {
        name: (value, now["run"].get(name)) for name, value in saved["run"].items() if now["run"].get(name) != value
    }
    if "parts" not in saved:  # release 0.2.0 wrote it, perhaps from a multimodal checkpoint's text-only class
        changes = {name: pair for name, pair in changes.items() if (name, pair[0]) not in now["text_only"].items()}
    # Sizes may follow the number of processes, but not a change of the settings behind them.
    if saved["sizes"] != now["sizes"]:
        asked = saved["asked"].items()
        changes |= {name: (value, now["asked"][name]) for name, value in asked if now["asked"][name] != value}

    length = {name: changes.pop(name) for name in _LENGTH if name in changes}
    # Parts follow from the settings, and would only repeat a change of those.
    if changes := changes or _changed_parts(saved, now):
        raise InputError(
            f"{path} belongs to another run: {_listed(changes)}. Undo the change, "
            "or start a new run by passing the checkpoint as the model."
        )
    if length:
        logger.warning(f"The run's length has changed, and the learning rate's schedule with it: {_listed(length)}.")
    sizes = Sizes(**saved["sizes"])
    if saved["sizes"] != now["sizes"]:
        logger.info(f"The run keeps its global batch of {sizes.step}, in place of the {now['sizes']['step']} above.")
    return sizes


def refuse_other_tokens(path: Path, tokenizer: Any) -> None:
    """For a resume whose rows, settings and tokenizer are as they were, but whose tokens are not."""
    if "strftime_now" not in str(tokenizer.chat_template):
        raise InputError(
            f"{path} belongs to another run: the rows of train_dataset give other tokens than they did, as after a "
            "change of formatting_func. Undo the change, or start a new run by passing the checkpoint as the model."
        )
    logger.warning("The rows give other tokens than before the resume, since the chat template writes the date.")


def _generates(args: Config) -> bool:
    return hasattr(args, "max_completion_length")


def _changed_parts(saved: dict[str, Any], now: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    # Another version of a library has other settings, so only those that both know are compared.
    same_libraries = all(a == b for a, b in zip(saved.get("versions", ()), now["versions"], strict=False) if a and b)
    # A run that only reads its rows is the same run under any tokenizer that gives all of them the same tokens.
    same_tokens = now["tokens"] and now["tokens"] == saved.get("tokens") and "the generation config" not in now["parts"]
    changes: dict[str, tuple[Any, Any]] = {}
    for part, old in saved.get("parts", {}).items():
        if part in now["parts"] and not (part == "the tokenizer" and same_tokens):
            new = now["parts"][part]
            names = [name for name in {**old, **new} if same_libraries or (name in old and name in new)]
            changed = [name for name in names if old.get(name) != new.get(name)]
            changed = ["type"] if "type" in changed else changed
            changes |= {f"{part}'s {name}": (old.get(name), new.get(name)) for name in changed}
    return changes


def _listed(changes: dict[str, tuple[Any, Any]]) -> str:
    told = [f"{name} was {old!r} and is now {new!r}" for name, (old, new) in changes.items()]
    return "; ".join(told[:_SHOWN]) + (f"; and {len(told) - _SHOWN} more" if len(told) > _SHOWN else "")
