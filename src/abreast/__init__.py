"""Post-train language models: no hangs, the same run on any number of processes, and fast."""

import importlib
import sys
from typing import TYPE_CHECKING

from abreast import names

if TYPE_CHECKING:
    from abreast.callbacks.averaging import BEMACallback, SyncRefModelCallback
    from abreast.callbacks.rich_progress import RichProgressCallback
    from abreast.configs.async_grpo import AsyncGRPOConfig
    from abreast.configs.distillation import DistillationConfig
    from abreast.configs.grpo import GRPOConfig, RLOOConfig
    from abreast.configs.offline import DPOConfig, KTOConfig, RewardConfig, SFTConfig
    from abreast.configs.parser import TrlParser, init_zero_verbose
    from abreast.configs.ppo import PPOConfig
    from abreast.configs.script import ModelConfig, ScriptArguments, get_peft_config, get_quantization_config
    from abreast.core import set_seed
    from abreast.data.chat.marking import get_training_chat_template, supports_tool_calling
    from abreast.data.helpers import (
        apply_chat_template,
        extract_prompt,
        is_conversational,
        is_conversational_from_value,
        maybe_apply_chat_template,
        maybe_convert_to_chatml,
        maybe_extract_prompt,
        maybe_unpair_preference_dataset,
        pack_dataset,
        prepare_multimodal_messages,
        unpair_preference_dataset,
    )
    from abreast.data.mixture import DatasetMixtureConfig, get_dataset
    from abreast.errors import InputError
    from abreast.model.cloning import clone_chat_template
    from abreast.model.value_head import AutoModelForCausalLMWithValueHead, create_reference_model
    from abreast.rollout.response_template import add_response_schema
    from abreast.trainers.async_grpo import AsyncGRPOTrainer
    from abreast.trainers.distillation import DistillationTrainer
    from abreast.trainers.grpo import GRPOTrainer, RLOOTrainer
    from abreast.trainers.ppo import PPOTrainer
    from abreast.trainers.preference import DPOTrainer, KTOTrainer, RewardTrainer
    from abreast.trainers.sampling_callbacks import LogCompletionsCallback, WeaveCallback
    from abreast.trainers.sft import SFTTrainer

__all__ = [
    "AsyncGRPOConfig",
    "AsyncGRPOTrainer",
    "AutoModelForCausalLMWithValueHead",
    "BEMACallback",
    "DPOConfig",
    "DPOTrainer",
    "DatasetMixtureConfig",
    "DistillationConfig",
    "DistillationTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "InputError",
    "KTOConfig",
    "KTOTrainer",
    "LogCompletionsCallback",
    "ModelConfig",
    "PPOConfig",
    "PPOTrainer",
    "RLOOConfig",
    "RLOOTrainer",
    "RewardConfig",
    "RewardTrainer",
    "RichProgressCallback",
    "SFTConfig",
    "SFTTrainer",
    "ScriptArguments",
    "SyncRefModelCallback",
    "TrlParser",
    "WeaveCallback",
    "add_response_schema",
    "apply_chat_template",
    "clone_chat_template",
    "create_reference_model",
    "extract_prompt",
    "get_dataset",
    "get_peft_config",
    "get_quantization_config",
    "get_training_chat_template",
    "init_zero_verbose",
    "is_conversational",
    "is_conversational_from_value",
    "maybe_apply_chat_template",
    "maybe_convert_to_chatml",
    "maybe_extract_prompt",
    "maybe_unpair_preference_dataset",
    "pack_dataset",
    "prepare_multimodal_messages",
    "set_seed",
    "supports_tool_calling",
    "unpair_preference_dataset",
]

# Names are imported when first used: transformers takes seconds to load, and the command and the guard do without it.
_MODULE_OF = {
    "AsyncGRPOConfig": "configs.async_grpo",
    "AsyncGRPOTrainer": "trainers.async_grpo",
    "AutoModelForCausalLMWithValueHead": "model.value_head",
    "BEMACallback": "callbacks.averaging",
    "DPOConfig": "configs.offline",
    "DPOTrainer": "trainers.preference",
    "DatasetMixtureConfig": "data.mixture",
    "DistillationConfig": "configs.distillation",
    "DistillationTrainer": "trainers.distillation",
    "GRPOConfig": "configs.grpo",
    "GRPOTrainer": "trainers.grpo",
    "InputError": "errors",
    "KTOConfig": "configs.offline",
    "KTOTrainer": "trainers.preference",
    "LogCompletionsCallback": "trainers.sampling_callbacks",
    "ModelConfig": "configs.script",
    "PPOConfig": "configs.ppo",
    "PPOTrainer": "trainers.ppo",
    "RLOOConfig": "configs.grpo",
    "RLOOTrainer": "trainers.grpo",
    "RewardConfig": "configs.offline",
    "RewardTrainer": "trainers.preference",
    "RichProgressCallback": "callbacks.rich_progress",
    "SFTConfig": "configs.offline",
    "SFTTrainer": "trainers.sft",
    "ScriptArguments": "configs.script",
    "SyncRefModelCallback": "callbacks.averaging",
    "TrlParser": "configs.parser",
    "WeaveCallback": "trainers.sampling_callbacks",
    "add_response_schema": "rollout.response_template",
    "apply_chat_template": "data.helpers",
    "clone_chat_template": "model.cloning",
    "create_reference_model": "model.value_head",
    "extract_prompt": "data.helpers",
    "get_dataset": "data.mixture",
    "get_peft_config": "configs.script",
    "get_quantization_config": "configs.script",
    "get_training_chat_template": "data.chat.marking",
    "init_zero_verbose": "configs.parser",
    "is_conversational": "data.helpers",
    "is_conversational_from_value": "data.helpers",
    "maybe_apply_chat_template": "data.helpers",
    "maybe_convert_to_chatml": "data.helpers",
    "maybe_extract_prompt": "data.helpers",
    "maybe_unpair_preference_dataset": "data.helpers",
    "pack_dataset": "data.helpers",
    "prepare_multimodal_messages": "data.helpers",
    "set_seed": "core",
    "supports_tool_calling": "data.chat.marking",
    "unpair_preference_dataset": "data.helpers",
}
_SUBMODULES = ("core", "extend", "guard", "objectives", "ranks", "rewards", "trained")

sys.meta_path.append(names.Finder())


def __getattr__(name: str) -> object:
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"abreast.{_MODULE_OF[name]}"), name)
    if name in _SUBMODULES or name in names.PATHS:
        return importlib.import_module(f"abreast.{name}")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("abreast")
    raise AttributeError(names.explain("", name))


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
