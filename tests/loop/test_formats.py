"""Checkpoints that a release wrote must resume in every later one. Never rewrite a folder in `formats/`: add one."""

import json
from pathlib import Path

import pytest

from abreast.loop.checkpoints import folder
from tests import runs, tiny

FORMATS = Path(__file__).parent / "formats"


def trainer(**config):
    """At step 3 it holds unused rollouts, a synced reference, an adaptive coefficient and unlogged statistics."""
    model = tiny.model(
        hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, tie_word_embeddings=True
    )
    options = {"optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 6, "logging_steps": 2, "num_iterations": 2}
    options |= {
        "beta": 0.1,
        "sync_ref_model": True,
        "ref_model_sync_steps": 1,
        "use_adaptive_entropy": True,
        "entropy_target": 9.0,
    }
    return runs.grpo(tiny.prompts(6), model, **options, **config)


@pytest.mark.parametrize("version", range(1, folder.FORMAT + 1))
def test_a_stored_checkpoint_goes_on_as_its_run_did(version):
    expected = json.loads((FORMATS / f"{version}/history.json").read_text())
    got = runs.outcome(trainer(), resume_from_checkpoint=FORMATS / f"{version}/checkpoint-3")
    # Later releases log more.
    history = [{name: entry[name] for name in old} for entry, old in zip(got.history, expected, strict=True)]
    assert history == [pytest.approx(entry, rel=1e-3, abs=1e-6) for entry in expected]
