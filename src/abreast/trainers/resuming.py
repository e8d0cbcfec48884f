"""Whether a checkpoint belongs to the run that is about to start."""

from pathlib import Path
from typing import Any

from abreast.errors import InputError
from abreast.log import logger
from abreast.loop.engine import Engine
from abreast.loop.feed import Feed
from abreast.model import weights
from abreast.ranks import shards
from abreast.trainers import options
from abreast.trainers.config import Config, Sizes

_LENGTH = ("max_steps", "num_train_epochs")
_SIZES = (
    "global_batch_size",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "generation_batch_size",
    "steps_per_generation",
    "batch_size",
)


def identity(args: Config, data: Feed, engine: Engine[Any], facts: dict[str, Any]) -> dict[str, Any]:
    """What a checkpoint records of its run. `facts` are the trainer's own."""
    named = engine.policy.model.named_parameters()
    frozen = ((name, shards.whole(weight)) for name, weight in named if not weight.requires_grad)
    facts = {**facts, "train_dataset": data.fingerprint, "the frozen weights": weights.fingerprint(frozen)}
    if engine.exact or engine.policy.dropout:
        facts["the micro-batch"] = f"{engine.limit.rows} rows and {engine.limit.tokens} tokens"
    asked = {name: getattr(args, name, None) for name in _SIZES}
    return {"run": {**facts, **options.shaping(args)}, "asked": asked, "sizes": args.sizes()._asdict()}


def continued_sizes(saved: dict[str, Any], now: dict[str, Any], path: Path) -> Sizes:
    """The batch sizes to go on with. Raises if anything that shapes the run has changed."""
    # A setting that the checkpoint does not know is one that a later release added.
    changes = {
        name: (value, now["run"].get(name)) for name, value in saved["run"].items() if now["run"].get(name) != value
    }
    # Sizes may follow the number of processes, but not a change of the settings behind them.
    if saved["sizes"] != now["sizes"]:
        asked = saved["asked"].items()
        changes |= {name: (value, now["asked"][name]) for name, value in asked if now["asked"][name] != value}

    length = {name: changes.pop(name) for name in _LENGTH if name in changes}
    if changes:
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


def _listed(changes: dict[str, tuple[Any, Any]]) -> str:
    return "; ".join(f"{name} was {old!r} and is now {new!r}" for name, (old, new) in changes.items())
