"""A checkpoint of any format must resume in every later release.

Never rewrite a folder in `formats/`. `python -m tests.checkpoint.test_formats` adds one for a new format.
"""

import json
import shutil
import tempfile
import zlib
from pathlib import Path

import pytest
import torch

from abreast import InputError
from abreast.checkpoint import directory, migrate, serialization
from tests import runs, tiny

FORMATS = Path(__file__).parent / "formats"


def make_trainer(**config):
    """At step 3 it holds unused rollouts, a synced reference, an adaptive coefficient and unlogged metrics."""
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


def assert_continues(trainer, checkpoint):
    expected = json.loads(checkpoint.with_name("history.json").read_text())
    got = runs.outcome(trainer, resume_from_checkpoint=checkpoint)
    # Later releases log more.
    history = [{name: entry[name] for name in old} for entry, old in zip(got.history, expected, strict=True)]
    assert history == [pytest.approx(entry, rel=1e-3, abs=1e-6) for entry in expected]


@pytest.mark.parametrize("version", range(1, directory.FORMAT + 1))
def test_a_stored_checkpoint_continues_its_run(version):
    assert_continues(make_trainer(), FORMATS / f"{version}/checkpoint-3")


def test_a_ppo_step_that_release_0_2_stopped_between_two_updates_continues():
    model = tiny.model(
        hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, tie_word_embeddings=True
    )
    trainer = runs.ppo(None, model, max_steps=3, mini_batch_size=4, use_score_scaling=True, horizon=16)
    assert_continues(trainer, FORMATS / "1-ppo/checkpoint-1")


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.Adamax])
def test_a_checkpoint_of_release_0_2_refuses_another_optimizer(kind):
    trainer = make_trainer()
    trainer.optimizer = kind(trainer.model.parameters(), 0.01)
    with pytest.raises(InputError, match=f"optimizer is not this run's {kind.__name__}"):
        trainer.train(FORMATS / "1/checkpoint-3")


class AnyOptimizer:
    def require_same_kind(self, state):
        """Accept it."""


def test_release_0_2s_run_state_gets_every_key_of_the_current_format():
    old = serialization.read(FORMATS / "1/checkpoint-3/run.json")
    state = migrate.migrate_run_state(old, 1, 3, tiny.model(), AnyOptimizer())
    assert state.pop("progress") == {
        "epoch": 0,
        "batch": 1,
        "step_in_batch": 1,
        "steps_in_epoch": 3,
        "batch_fingerprint": "",
        "token_digests": {},
        **{name: old["progress"][name] for name in ("unlogged", "latest", "overall")},
    }
    assert state.pop("optimizer") is old["optimizer"]
    assert state.pop("reference") is old["method"]["reference"]
    assert "reference" not in state.pop("algorithm")
    assert state == {
        "health": {"updates": 3},
        "callbacks": {},
        "evaluation_due": False,
        "stop_due": False,
        "loss_scale": {},
    }


def test_the_optional_keys_of_format_1_are_kept():
    optional = {"health": {"updates": 2, "lost_steps": 1}, "stop_due": True, "loss_scale": {"value": 8.0}}
    old = {**serialization.read(FORMATS / "1/checkpoint-3/run.json"), **optional, "tokens": {"last": "ab"}}
    old["method"] = {}
    old["progress"]["mark"] = "cd"
    state = migrate.migrate_run_state(old, 1, 3, model=None, optimizer=None)
    assert {name: state[name] for name in optional} == optional
    assert (state["progress"]["token_digests"], state["progress"]["batch_fingerprint"]) == ({"last": "ab"}, "cd")
    assert state["reference"] == {}


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        ({"run": {"the frozen weights": "text"}}, "all"),
        ({"run": {"the frozen weights": "other"}}, "other"),
        ({"run": {"the frozen weights": "text"}, "parts": {}}, "text"),
    ],
)
def test_only_release_0_2_may_have_the_text_only_fingerprint(saved, expected):
    current = {"run": {"the frozen weights": "all"}, "text_only": {"the frozen weights": "text"}}
    assert migrate.migrate_identity(saved, current)["run"] == {"the frozen weights": expected, "pure_bf16": False}


def rewrite_as_release_0_2(checkpoint):
    """Turn a new checkpoint, of a method without state of its own, into what that release would have written."""
    manifest, identity, run = (
        json.loads((checkpoint / f"{name}.json").read_text()) for name in ("manifest", "identity", "run")
    )
    identity = {name: identity[name] for name in ("run", "asked", "sizes")}
    progress = run["progress"]
    progress["part"], progress["mark"] = progress.pop("step_in_batch"), progress.pop("batch_fingerprint")
    del progress["token_digests"]
    method = {"reference": run["reference"]}
    run = {"method": method, **{name: run[name] for name in ("progress", "optimizer", "callbacks", "evaluation_due")}}
    for name, content in (("identity.json", identity), ("run.json", run)):
        data = json.dumps(content).encode()
        (checkpoint / name).write_bytes(data)
        manifest["files"][name] = {"bytes": len(data), "crc32": zlib.crc32(data)}
    (checkpoint / "manifest.json").write_text(json.dumps({**manifest, "format": 1}))
    return checkpoint


def store_current_format():
    folder = FORMATS / str(directory.FORMAT)
    folder.mkdir()
    with tempfile.TemporaryDirectory() as output_dir:
        history = runs.outcome(make_trainer(output_dir=output_dir, save_strategy="steps", save_steps=3)).history
        shutil.copytree(Path(output_dir, "checkpoint-3"), folder / "checkpoint-3")
    (folder / "history.json").write_text(json.dumps(history, indent=1))


if __name__ == "__main__":
    store_current_format()
