"""Model cards, and uploads to a hub on localhost."""

from pathlib import Path

import huggingface_hub
import peft
import pytest
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM

from abreast import InputError, guard
from tests import runs, tiny
from tests.hub import TOKEN, Hub
from tests.processes import on_ranks, refusal_on_ranks

SAVING = {"push_to_hub": True, "max_steps": 3, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}


@pytest.fixture
def hub(monkeypatch):
    for name in ("ENDPOINT", "HF_HUB_DISABLE_XET"):  # so that what `sft` sets is undone
        monkeypatch.setattr(huggingface_hub.constants, name, getattr(huggingface_hub.constants, name))
    with Hub() as server:
        yield server
        server.is_open.set()
        server.shutdown()


def sft(url, **config):
    huggingface_hub.constants.ENDPOINT, huggingface_hub.constants.HF_HUB_DISABLE_XET = url, True
    return runs.sft(**{"hub_token": TOKEN, "max_steps": 1, **config})


def uploaded_digest(hub, tmp_path):
    return runs.digest(runs.weights(AutoModelForCausalLM.from_pretrained(hub.download(tmp_path / "download"))))


def test_the_card_names_the_method_the_base_and_the_data():
    model = tiny.model()
    model.config.name_or_path = "someone/base"
    trainer = runs.preferring("DPO", model=model, arguments={"peft_config": peft.LoraConfig(r=2)})
    assert trainer.model.model_tags == ["abreast", "dpo"]
    trainer.create_model_card("<b>a\n# b", "someone/pairs", tags="mine")
    card = ModelCard.load("out/README.md")
    assert (card.data.base_model, card.data.datasets, card.data.library_name) == (
        "someone/base",
        ["someone/pairs"],
        "peft",
    )
    assert card.data.tags == ["generated_from_trainer", "abreast", "dpo", "mine"]
    assert "# \\<b\\>a \\# b\n" in card.text


def test_the_card_leaves_local_paths_out():
    runs.sft(model=tiny.saved(tiny.model(), "private")).create_model_card(dataset_name="private")
    assert "private" not in Path("out/README.md").read_text()


def test_a_push_uploads_the_model_and_no_log_or_checkpoint(hub, tmp_path):
    trainer = sft(hub.url, save_strategy="steps", hub_private_repo=True, hub_revision="trial")
    trainer.train()
    assert not hub.created
    commit = trainer.push_to_hub(dataset_name="someone/rows")
    assert (trainer.hub_model_id, commit.commit_url) == ("me/out", f"{hub.url}/me/out/commit/1")
    assert hub.created[0].get("private") or hub.created[0]["visibility"] == "private"
    assert hub.commits == [("trial", "End of training")]
    assert uploaded_digest(hub, tmp_path) == runs.digest(runs.weights(trainer.model))
    assert not [name for name in hub.files if name.startswith((".", "checkpoint", "metrics"))]
    assert b"someone/rows" in hub.files["README.md"]
    assert trainer.push_to_hub("Again", blocking=False).result().commit_message == "Again"


@pytest.mark.parametrize(
    ("strategy", "steps", "folders"),
    [
        ("end", [], []),
        ("every_save", [1, 3], []),
        ("checkpoint", [1, 1, 3, 3], ["last-checkpoint"]),
        ("all_checkpoints", [1, 1, 2, 2, 3, 3], ["checkpoint-1", "checkpoint-2", "checkpoint-3"]),
    ],
)
def test_checkpoints_go_up_during_training_by_the_strategy(hub, tmp_path, strategy, steps, folders):
    trainer = sft(hub.url, **SAVING, hub_strategy=strategy, hub_model_id="team/name")
    hub.is_open.clear()  # the first upload outlasts its checkpoint, and the next two saves
    trainer.add_callback(runs.On(epoch_end=lambda *_: hub.is_open.set()))
    trainer.train()
    assert [int(message.split()[4].rstrip(",")) for _, message in hub.commits] == steps
    assert sorted(name.split("/")[0] for name in hub.files if name.endswith("run.json")) == folders
    assert not list(Path("out").glob(".uploading/*"))
    if steps:
        assert uploaded_digest(hub, tmp_path) == runs.digest(runs.weights(trainer.model))
    if folders:
        resumed = sft(hub.url, max_steps=3, output_dir="resumed")
        resumed.train(tmp_path / "download" / folders[0])
        assert runs.digest(runs.weights(resumed.model)) == runs.digest(runs.weights(trainer.model))
    trainer.save_model("elsewhere")
    assert hub.commits[-1] == ("main", "Model save")
    assert uploaded_digest(hub, tmp_path) == runs.digest(runs.weights(trainer.model))


@pytest.mark.slow
def test_an_upload_may_outlast_the_guards_deadline(hub):
    def work(url=hub.url):
        trainer = sft(url, fsdp=True, push_to_hub=True)
        trainer.train()
        guard.install(timeout=2)
        trainer.save_model()  # rank 0 uploads, while rank 1 is in the next call already
        return trainer.push_to_hub().commit_url

    hub.delay = 4
    assert on_ranks(2, work) == [f"{hub.url}/me/out/commit/2"] * 2
    assert (len(hub.created), len(hub.commits)) == (1, 2)
    assert hub.files["model.safetensors"] == Path("out/model.safetensors").read_bytes()


@pytest.mark.slow
def test_a_failure_is_one_error_on_every_rank(hub):
    url, hub.is_full = hub.url, True
    message = refusal_on_ranks(2, lambda: sft(url, push_to_hub=True, hub_token="mistyped"))
    assert "401" in message
    assert "mistyped" not in message
    assert "403" in refusal_on_ranks(2, lambda: sft(url, **SAVING).train())
    assert list(Path("out").glob("checkpoint-*"))

    def push_from_a_callback():
        trainer = sft(url, fsdp=True)
        trainer.add_callback(runs.On(step_end=lambda *_: trainer.push_to_hub()))
        trainer.train()

    assert "refused during training" in refusal_on_ranks(2, push_from_a_callback)


def test_a_stalled_upload_is_an_error(hub, monkeypatch):
    monkeypatch.setattr("abreast.trainers.hub._GRACE_SECONDS", 0)
    trainer = sft(hub.url)
    hub.is_open.clear()
    with pytest.raises(InputError, match="stalled"):
        trainer.push_to_hub()
