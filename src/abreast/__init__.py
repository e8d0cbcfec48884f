"""Post-train language models: no hangs, the same run on any number of processes, and fast."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from abreast.core import set_seed
    from abreast.errors import InputError
    from abreast.model.value_head import AutoModelForCausalLMWithValueHead, create_reference_model
    from abreast.trainers.grpo.config import GRPOConfig
    from abreast.trainers.grpo.trainer import GRPOTrainer
    from abreast.trainers.ppo.config import PPOConfig
    from abreast.trainers.ppo.trainer import PPOTrainer
    from abreast.trainers.preference.dpo import DPOConfig, DPOTrainer
    from abreast.trainers.preference.kto import KTOConfig, KTOTrainer
    from abreast.trainers.preference.reward import RewardConfig, RewardTrainer
    from abreast.trainers.rloo import RLOOConfig, RLOOTrainer
    from abreast.trainers.sft.config import SFTConfig
    from abreast.trainers.sft.trainer import SFTTrainer

__all__ = [
    "AutoModelForCausalLMWithValueHead",
    "DPOConfig",
    "DPOTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "InputError",
    "KTOConfig",
    "KTOTrainer",
    "PPOConfig",
    "PPOTrainer",
    "RLOOConfig",
    "RLOOTrainer",
    "RewardConfig",
    "RewardTrainer",
    "SFTConfig",
    "SFTTrainer",
    "create_reference_model",
    "set_seed",
]

# Names are imported when first used: transformers takes seconds to load, and the command and the guard do without it.
_HOMES = {
    "AutoModelForCausalLMWithValueHead": "model.value_head",
    "DPOConfig": "trainers.preference.dpo",
    "DPOTrainer": "trainers.preference.dpo",
    "GRPOConfig": "trainers.grpo.config",
    "GRPOTrainer": "trainers.grpo.trainer",
    "InputError": "errors",
    "KTOConfig": "trainers.preference.kto",
    "KTOTrainer": "trainers.preference.kto",
    "PPOConfig": "trainers.ppo.config",
    "PPOTrainer": "trainers.ppo.trainer",
    "RLOOConfig": "trainers.rloo",
    "RLOOTrainer": "trainers.rloo",
    "RewardConfig": "trainers.preference.reward",
    "RewardTrainer": "trainers.preference.reward",
    "SFTConfig": "trainers.sft.config",
    "SFTTrainer": "trainers.sft.trainer",
    "create_reference_model": "model.value_head",
    "set_seed": "core",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"abreast.{_HOMES[name]}"), name)
    if name in ("core", "guard", "ranks", "rewards"):
        return importlib.import_module(f"abreast.{name}")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("abreast")
    raise AttributeError(f"module 'abreast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "core", "guard", "ranks", "rewards"]
