"""`save_model`: the folder holds the new model or the old one, and never a mixture."""

import itertools
import json
import os
import resource
import shutil
import signal
from pathlib import Path

import peft
import pytest
import torch
import transformers

import abreast
from abreast import InputError
from tests import runs, tiny
from tests.processes import Job, on_ranks

TOKENS = torch.arange(5, 25)[None]


def lora(model=None, **options):
    config = peft.LoraConfig(**{"r": 2, "init_lora_weights": False, "task_type": "CAUSAL_LM", **options})
    return runs.sft(model=model or tiny.saved(tiny.model(), "base"), arguments={"peft_config": config})


def loads_as(trainer, folder="out", auto=transformers.AutoModelForCausalLM):
    return torch.allclose(auto.from_pretrained(folder)(TOKENS).logits, trainer.model.eval()(TOKENS).logits, atol=1e-5)


def contents(folder="out"):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_model_and_an_adapter_replace_each_other_and_the_other_is_kept():
    adapter, full = lora(), runs.sft(model=tiny.model(seed=1))
    adapter.save_model()
    full.save_model()
    assert loads_as(full) and loads_as(adapter, "out/earlier-model-1")
    adapter.save_model()
    assert loads_as(adapter) and loads_as(full, "out/earlier-model-2")


@pytest.mark.slow
def test_shards_a_value_head_and_templates_do_not_outlive_their_model():
    runs.ppo(
        arguments={"processing_class": tiny.tokenizer(chat_template={"default": "a", "tool_use": "b"})}
    ).save_model()
    tiny.model().save_pretrained("out", max_shard_size="20KB")
    trainer = runs.sft(
        [{"text": "a cat"}], tiny.model(seed=1), {"processing_class": tiny.tokenizer(chat_template=None)}
    )
    trainer.save_model()
    trainer.save_model("clean")
    shutil.rmtree("out/earlier-model-1")
    assert contents() == contents("clean")
    assert not transformers.AutoTokenizer.from_pretrained("out").chat_template


def test_a_users_own_files_stay():
    files = dict.fromkeys(("config.json", "model-old.safetensors", "vocab.txt", "notes/model.bin"), b'{"mine": 1}')
    Path("out/notes").mkdir(parents=True)
    for name, content in {**files, "README.md": b"My own words."}.items():
        Path("out", name).write_bytes(content)
    lora().save_model()
    assert files.items() <= contents().items()
    assert "My own words." in Path("out/README.md").read_text()


def test_an_adapter_that_is_saved_beside_its_base_leaves_the_base():
    trainer = lora(tiny.saved(tiny.model(), "out"))
    trainer.save_model()
    assert loads_as(trainer)


@pytest.mark.slow
@pytest.mark.parametrize("bias", ["all", "lora_only"])
def test_an_adapter_records_its_stop_tokens_and_holds_its_biases(bias, caplog):
    trainer = lora(tiny.saved(tiny.model(attention_bias=True, eos_token_id=tiny.BOS), "base"), bias=bias)
    trainer.train()
    trainer.save_model()
    assert transformers.GenerationConfig.from_pretrained("out").eos_token_id == [tiny.BOS, tiny.END]
    assert loads_as(trainer) and loads_as(trainer, auto=peft.AutoPeftModelForCausalLM)
    assert "not part of the adapter" not in caplog.text
    trainer.model.base_model.model.model.norm.requires_grad_(True)
    trainer.save_model()
    assert "norm.weight is trained but is not part of the adapter" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("limit", [100, 2_000, 6_000])
def test_a_full_disk_gives_an_error_and_leaves_the_earlier_model(limit):
    runs.sft().save_model()
    before, trainer = contents(), lora(r=1, target_modules=["q_proj"])
    Path("out/README.md").write_bytes(before.setdefault("README.md", b"A short card."))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(InputError, match=r"out could not be written: .*File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
        try:
            trainer.save_model()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents() == before


@pytest.mark.slow
def test_at_no_moment_would_a_kill_leave_a_mixture_and_a_failed_move_is_undone(monkeypatch):
    lora().save_model()
    Path("out/README.md").unlink()
    trainer, rename = runs.sft(model=tiny.model(seed=1)), Path.rename
    trainer.save_model("clean")
    old, new = contents(), contents("clean")

    def checked_rename(source, destination):
        seen = {name: content for name, content in contents().items() if "/" not in name and name[0] != "."}
        assert seen in (old, new) or not {"config.json", "adapter_config.json"} & seen.keys()
        if next(failures):
            raise OSError("the disk has gone")
        return rename(source, destination)

    monkeypatch.setattr(Path, "rename", checked_rename)
    for failing in itertools.count():
        failures = map(failing.__eq__, itertools.count())
        try:
            trainer.save_model()
            break
        except InputError:
            assert contents() == old
    assert failing > len(new) and loads_as(trainer)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "seed"), [(signal.SIGTERM, 1), (signal.SIGKILL, 0)])
def test_a_signal_waits_for_the_save_and_a_kill_leaves_the_earlier_model(number, seed):
    def work():
        trainer = runs.sft(model=tiny.model(seed=1))
        save = trainer.processing_class.save_pretrained
        type(trainer.processing_class).save_pretrained = lambda _, folder: (os.kill(os.getpid(), number), save(folder))
        trainer.save_model()

    runs.sft().save_model()
    assert Job(1, work).wait() in ([-number], [128 + number])
    assert loads_as(runs.sft(model=tiny.model(seed=seed)))
    runs.sft().save_model()
    assert not list(Path("out").glob(".*"))


@pytest.mark.slow
def test_every_rank_may_save_a_model_with_a_value_head_to_one_folder():
    def work():
        model = abreast.AutoModelForCausalLMWithValueHead.from_pretrained(tiny.model())
        for _ in range(5):
            model.save_pretrained("out")

    on_ranks(2, work)
    assert sorted(contents()) == ["config.json", "generation_config.json", "model.safetensors", "v_head.safetensors"]
    assert json.loads(contents()["config.json"])["model_type"] == "llama"


def test_weights_that_are_not_finite_are_not_saved():
    trainer = runs.sft()
    trainer.save_model()
    before = contents()
    trainer.model.model.norm.weight.data[3] = torch.inf
    with pytest.raises(InputError, match=r"model\.norm\.weight is not finite"):
        trainer.save_model()
    assert contents() == before
