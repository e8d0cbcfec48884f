"""Post-train language models: no hangs, the same run on any number of processes, and fast."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from abreast.configs.grpo import GRPOConfig, RLOOConfig
    from abreast.configs.offline import DPOConfig, KTOConfig, RewardConfig, SFTConfig
    from abreast.configs.ppo import PPOConfig
    from abreast.core import set_seed
    from abreast.errors import InputError
    from abreast.model.value_head import AutoModelForCausalLMWithValueHead, create_reference_model
    from abreast.trainers.grpo import GRPOTrainer, RLOOTrainer
    from abreast.trainers.ppo import PPOTrainer
    from abreast.trainers.preference import DPOTrainer, KTOTrainer, RewardTrainer
    from abreast.trainers.sft import SFTTrainer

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
_MODULE_OF = {
    "AutoModelForCausalLMWithValueHead": "model.value_head",
    "DPOConfig": "configs.offline",
    "DPOTrainer": "trainers.preference",
    "GRPOConfig": "configs.grpo",
    "GRPOTrainer": "trainers.grpo",
    "InputError": "errors",
    "KTOConfig": "configs.offline",
    "KTOTrainer": "trainers.preference",
    "PPOConfig": "configs.ppo",
    "PPOTrainer": "trainers.ppo",
    "RLOOConfig": "configs.grpo",
    "RLOOTrainer": "trainers.grpo",
    "RewardConfig": "configs.offline",
    "RewardTrainer": "trainers.preference",
    "SFTConfig": "configs.offline",
    "SFTTrainer": "trainers.sft",
    "create_reference_model": "model.value_head",
    "set_seed": "core",
}
_SUBMODULES = ("core", "extend", "guard", "objectives", "ranks", "rewards")


def __getattr__(name: str) -> object:
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"abreast.{_MODULE_OF[name]}"), name)
    if name in _SUBMODULES:
        return importlib.import_module(f"abreast.{name}")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("abreast")
    raise AttributeError(f"module 'abreast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
