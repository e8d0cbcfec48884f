import importlib.util
import subprocess
import sys

import pytest

import abreast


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


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("from abreast import AsyncGRPOTrainer", "has no AsyncGRPOTrainer. .* not built yet. Use GRPOTrainer"),
        ("from abreast import SFTrainer", "Did you mean SFTTrainer"),
        ("from abreast.experimental.orpo import ORPOTrainer", "has no experimental.orpo. Use DPOTrainer"),
        ("from abreast.experimental.gold.gold_trainer import GOLDTrainer", "Distillation is not built yet"),
        ("from abreast.models import unwrap_model_for_generation", "trainer.generate"),
        ("from abreast.trainer.utils import hash_module", "docs/names.md"),
        ("import abreast.extras.profiling", "docs/logs.md"),
    ],
)
def test_importing_an_absent_name_says_what_to_use(statement, advice):
    with pytest.raises(ImportError, match=advice):
        exec(statement)


def test_probing_for_a_name_works_as_on_any_module():
    assert not hasattr(abreast, "DistillationTrainer")
    assert importlib.util.find_spec("abreast.nothing") is None
    with pytest.raises(AttributeError, match="Distillation is not built yet"):
        abreast.trainer.DistillationTrainer  # noqa: B018


def test_a_scripts_flags_are_imported_without_the_slow_libraries():
    code = (
        "import sys, abreast.trainer.utils; from abreast import ModelConfig, DatasetMixtureConfig;"
        "print(*sys.modules.keys() & {'torch', 'transformers', 'datasets'})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
