"""Post-train language models: no hangs, the same run on any number of processes, and fast."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from abreast.errors import InputError
    from abreast.trainers.grpo.config import GRPOConfig
    from abreast.trainers.grpo.trainer import GRPOTrainer
    from abreast.trainers.sft.config import SFTConfig
    from abreast.trainers.sft.trainer import SFTTrainer

__all__ = ["GRPOConfig", "GRPOTrainer", "InputError", "SFTConfig", "SFTTrainer"]

# Names are imported when first used: transformers takes seconds to load, and the command and the guard do without it.
_HOMES = {
    "GRPOConfig": "trainers.grpo.config",
    "GRPOTrainer": "trainers.grpo.trainer",
    "InputError": "errors",
    "SFTConfig": "trainers.sft.config",
    "SFTTrainer": "trainers.sft.trainer",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"abreast.{_HOMES[name]}"), name)
    if name in ("guard", "ranks"):
        return importlib.import_module(f"abreast.{name}")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("abreast")
    raise AttributeError(f"module 'abreast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "guard", "ranks"]
