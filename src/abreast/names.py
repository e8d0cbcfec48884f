"""TRL's import paths, and what to use in place of the names that abreast lacks. See docs/names.md.

A path such as `abreast.trainer.sft_trainer` has no file. Python asks `Finder` for it last, and gets a module in which
every public name can be looked up. Nothing is imported until a name is.
"""

import functools
import importlib
import importlib.util
import re
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from abreast.errors import suggest

_METHODS = ("async_grpo", "distillation", "dpo", "grpo", "kto", "reward", "rloo", "sft")
PATHS = {
    *("chat_template_utils", "data_utils", "import_utils", "models", "models.utils", "scripts", "scripts.utils"),
    *("trainer", "trainer.callbacks", "trainer.model_config", "trainer.utils", "experimental", "experimental.kto"),
    *("experimental.async_grpo", "experimental.distillation"),
    *(f"trainer.{method}_{part}" for method in _METHODS for part in ("config", "trainer")),
}

# Names that TRL has under those paths only, and the module that has each here.
MODULE_OF = {
    "DataCollatorForLanguageModeling": "data.collators",
    "DataCollatorForPreference": "data.collators",
    "DataCollatorForUnpairedPreference": "data.collators",
    "DatasetConfig": "data.mixture",
    "disable_dropout_in_model": "model.padded",
    "entropy_from_logits": "model.padded",
    "get_dataset_column_names": "data.helpers",
    "has_generation_markers": "data.chat.marking",
    "is_chat_template_prefix_preserving": "data.chat.marking",
    "is_chat_template_stop_token_trained": "data.chat.marking",
    "pad": "model.padded",
    "parse_response": "rollout.response_template",
    "selective_log_softmax": "model.padded",
}

# Names and paths that scripts for TRL import, by the advice for them.
ABSENT = {
    "Use DistillationTrainer, with a teacher of the student's vocabulary.": """
        experimental.async_distillation experimental.gkd experimental.gold experimental.iw_opd experimental.sdft
        experimental.sdpo experimental.server_distillation GKDConfig GKDTrainer
    """,
    "Use DPOTrainer, with its loss_type or a loss_fn of your own.": """
        experimental.cpo experimental.orpo CPOConfig CPOTrainer ORPOConfig ORPOTrainer
    """,
    "Use GRPOTrainer or RLOOTrainer, which also sample and learn from a reward.": """
        experimental.online_dpo OnlineDPOConfig OnlineDPOTrainer
    """,
    "Use GRPOTrainer with a loss_fn of your own.": "experimental.gmpo",
    "Give GRPOTrainer the environment's tools, or an environment_factory.": "experimental.openreward",
    "Use sync_ref_model=True, which keeps the reference at a moving average.": "experimental.bema_for_ref_model",
    "Run mergekit on the saved checkpoints.": "experimental.merge_model_callback",
    "Import PPOTrainer from abreast itself. It has the interface of TRL 0.11.": "experimental.ppo",
    "Pass no collator: the trainers read conversations and pairs as they are.": "experimental.utils",
    "Pass no collator: the trainers read images themselves. See docs/images.md.": """
        DataCollatorForVisionLanguageModeling DataCollatorForVisionPreference DataCollatorForVisionUnpairedPreference
    """,
    "Give SFTTrainer rows with prompt and completion, or set assistant_only_loss=True.": """
        DataCollatorForCompletionOnlyLM
    """,
    "Use clone_chat_template, or set chat_template_path.": "setup_chat_format",
    "Pass no device_map: the trainer places the model.": "get_kbit_device_map",
    "Set fsdp or deepspeed in the config: the trainer prepares every model.": "prepare_deepspeed prepare_fsdp",
    "Call trainer.generate, on every rank.": "unwrap_model_for_generation",
    "Set activation_offloading=True.": "get_act_offloading_ctx_manager models.activation_offloading",
    "Leave activation_checkpointing unset, and only as much is recomputed as memory requires.": """
        enable_selective_activation_checkpointing models.selective_activation_checkpointing
    """,
    "Remove the call: the head is always fused, as are the other kernels.": "add_fused_lm_head kernels",
    "Remove the call: the launcher chooses the address and the port.": "ensure_master_addr_port",
    "Set use_vllm=True, and start a server as docs/vllm.md says.": "generation scripts.vllm_serve",
    "Read the time of each phase in the log, as docs/logs.md says.": "extras",
    "Use abreast.ranks.": "distributed",
    "Subclass one of the trainers or configs, or see abreast.extend.": "trainer.base_config trainer.base_trainer",
    "Run the command, as in `abreast sft`.": """
        scripts.distillation scripts.dpo scripts.env scripts.grpo scripts.kto scripts.reward scripts.rloo scripts.sft
    """,
    "Call trainer.create_model_card.": "generate_model_card",
    "Set log_completions=True, or add a LogCompletionsCallback.": "print_prompt_completions_sample",
    "Call selective_log_softmax and entropy_from_logits.": "selective_log_softmax_and_entropy",
    "Call from_pretrained, or give the trainer the model's name.": "create_model_from_path",
    "Use peft's set_adapter or disable_adapter.": "use_adapter",
    "Use trainer.accelerator.main_process_first.": "global_then_local_main_first",
    "It is a part of TRL's own loop, which abreast does not have. See docs/extending.md.": """
        FusedCausalLMOutput RepeatSampler TRLExperimentalWarning add_hooks common_prefix_length compute_flops_per_token
        compute_mfu disable_gradient_checkpointing flush_left get_all_parameters get_callable_name
        get_chat_template_end_of_turn_token_id get_comet_experiment_url get_config_model_id get_git_commit_hash
        get_peak_flops get_peak_flops_per_device get_trackio_space_url hash_module identity is_async_callable
        iter_params log_table_to_comet_experiment maybe_gather_lm_head_ctx model_accepts_images nanmax nanmin nanstd
        permute_sequence_dict redact_secrets remove_hooks remove_none_values repeat_iterable_dataset
        shuffle_sequence_dict shutdown_event_loop_in_daemon split_pixel_values_by_grid split_tensor_dict
        start_event_loop_in_daemon strip_images_from_messages suppress_experimental_warning suppress_seqcls_warning
        suppress_warning unsplit_pixel_values_by_grid
    """,
}
_ADVICE = {name: advice for advice, names in ABSENT.items() for name in names.split()}
_SEE_THE_LIST = "docs/names.md lists what it has, and what it lacks."


def explain(path: str, name: str) -> str:
    """Why there is no `name` under `path`, which is empty for `abreast` itself, and what to use."""
    dotted = f"{path}.{name}".lstrip(".")
    known = [*importlib.import_module("abreast").__all__, *(MODULE_OF if path else ())]
    advice = _ADVICE.get(dotted) or _ADVICE.get(name) or suggest(name, known, _SEE_THE_LIST).lstrip()
    return f"abreast has no {dotted}. {advice}"


class Finder:
    """Makes the modules of `PATHS`, and explains an import that fails.

    `from module import name` drops the message of an `AttributeError`. But it then tries `name` as a submodule, which
    leads here.
    """

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, dotted = fullname.partition(".")
        if package != "abreast":
            return None
        if dotted in PATHS:
            return ModuleSpec(fullname, self, is_package=True)  # type: ignore[arg-type]  # importlib.abc is slow to import
        parent, _, name = dotted.rpartition(".")
        if parent in PATHS or (not parent and (name in _ADVICE or name[:1].isupper())):
            raise ModuleNotFoundError(explain(parent, name))  # without `name=`, which `from` would pass over
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """An ordinary module will do."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_look_up, module.__name__.removeprefix("abreast."))


def _look_up(path: str, name: str) -> object:
    package = importlib.import_module("abreast")
    if f"{path}.{name}" in PATHS:
        return importlib.import_module(f"abreast.{path}.{name}")
    if (path, name) == ("trainer.reward_trainer", "DataCollatorForPreference"):  # TRL has two classes of this name
        return importlib.import_module("abreast.data.collators").DataCollatorForRewardPairs
    if name in MODULE_OF:
        return getattr(importlib.import_module(f"abreast.{MODULE_OF[name]}"), name)
    if name in package.__all__:
        return getattr(package, name)
    if path == "import_utils" and (match := re.fullmatch(r"is_(\w+)_available", name)):
        return functools.partial(_is_available, match[1])
    raise AttributeError(explain(path, name))


def _is_available(package: str, min_version: str | None = None) -> bool:
    from importlib.metadata import version

    from packaging.version import Version

    found = importlib.util.find_spec(package) is not None
    return found and (min_version is None or Version(version(package)) >= Version(min_version))
