import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

import abreast
from abreast import names

PAGE = (Path(__file__).parents[1] / "docs/names.md").read_text()
TRL_EXPORTS = """
    AsyncGRPOConfig AsyncGRPOTrainer BEMACallback DPOConfig DPOTrainer DatasetMixtureConfig DistillationConfig
    DistillationTrainer GRPOConfig GRPOTrainer KTOConfig KTOTrainer LogCompletionsCallback ModelConfig RLOOConfig
    RLOOTrainer RewardConfig RewardTrainer RichProgressCallback SFTConfig SFTTrainer ScriptArguments
    SyncRefModelCallback TrlParser WeaveCallback add_response_schema apply_chat_template clone_chat_template
    create_reference_model extract_prompt get_dataset get_peft_config get_quantization_config
    get_training_chat_template init_zero_verbose is_conversational is_conversational_from_value
    maybe_apply_chat_template maybe_convert_to_chatml maybe_extract_prompt maybe_unpair_preference_dataset pack_dataset
    prepare_multimodal_messages supports_tool_calling unpair_preference_dataset
"""


def test_the_page_lists_what_is_absent_and_each_of_those_says_what_to_use():
    rows = re.findall(r"^\| (`.*`) \| (.*) \|$", PAGE.partition("## Absent names")[2], re.MULTILINE)
    listed = {name: advice for cell, advice in rows for name in re.findall("`(.*?)`", cell)}
    assert listed == {name: advice for advice, group in names.ABSENT.items() for name in group.split()}
    assert {name for name in TRL_EXPORTS.split() if not hasattr(abreast, name)} <= listed.keys()
    for name, advice in listed.items():
        for statement in [f"import abreast.{name}", f"from abreast.trainer import {name}"][: 2 - ("." in name)]:
            with pytest.raises(ImportError, match=re.escape(advice)):
                exec(statement)


def test_every_name_can_be_imported():
    for name in (*abreast.__all__, *names.MODULE_OF):
        assert getattr(abreast.trainer.utils, name).__name__ == name
    pairs = (abreast.trainer.dpo_trainer, abreast.trainer.reward_trainer)
    assert len({module.DataCollatorForPreference for module in pairs}) == 2


def test_trls_paths_lead_to_the_same_objects():
    import abreast.trainer.sft_trainer
    from abreast.data_utils import pack_dataset
    from abreast.experimental.kto import KTOConfig
    from abreast.import_utils import is_absent_package_available, is_peft_available
    from abreast.scripts.utils import DatasetConfig

    assert abreast.trainer.sft_trainer.SFTTrainer is abreast.SFTTrainer
    assert abreast.models.utils.create_reference_model is abreast.create_reference_model
    assert (pack_dataset, KTOConfig) == (abreast.pack_dataset, abreast.KTOConfig)
    assert abreast.DatasetMixtureConfig([{"path": "a"}]).datasets == [DatasetConfig("a")]
    assert (is_peft_available(), is_absent_package_available()) == (True, False)
    assert (is_peft_available(min_version="0.1"), is_peft_available("999")) == (True, False)


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("from abreast import GKDTrainer", "has no GKDTrainer. Use DistillationTrainer"),
        ("from abreast import SFTrainer", "Did you mean SFTTrainer"),
        ("from abreast.experimental.orpo import ORPOTrainer", "has no experimental.orpo. Use DPOTrainer"),
        ("from abreast.experimental.gold.gold_trainer import GOLDTrainer", "Use DistillationTrainer"),
        ("from abreast.models import unwrap_model_for_generation", "trainer.generate"),
        ("from abreast.trainer.utils import nothing", "docs/names.md"),
        ("import abreast.extras.profiling", "docs/logs.md"),
    ],
)
def test_importing_an_absent_name_says_what_to_use(statement, advice):
    with pytest.raises(ImportError, match=advice):
        exec(statement)


def test_probing_for_a_name_works_as_on_any_module():
    assert not hasattr(abreast, "GKDTrainer")
    assert importlib.util.find_spec("abreast.nothing") is None
    with pytest.raises(AttributeError, match="Use DistillationTrainer"):
        abreast.trainer.GKDTrainer  # noqa: B018


def test_a_scripts_flags_are_imported_without_the_slow_libraries():
    code = (
        "import sys, abreast.trainer.utils; from abreast import ModelConfig, DatasetMixtureConfig;"
        "print(*sys.modules.keys() & {'torch', 'transformers', 'datasets'})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
