import threading
from pathlib import Path

import pytest
import transformers

from abreast.checkpoint import background, directory
from tests import runs
from tests.processes import refusal_on_ranks

SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 5, "optim": "adamw_torch", "learning_rate": 0.01}


@pytest.fixture
def disk(monkeypatch):
    """Background writes wait until it is set."""
    is_ready, write = threading.Event(), background.write_safetensors

    def slowly(*arguments):
        assert threading.current_thread() is threading.main_thread() or is_ready.wait(60)
        write(*arguments)

    monkeypatch.setattr(background, "write_safetensors", slowly)
    return is_ready


def test_training_goes_on_while_a_copy_is_written(disk):
    def step_end(state, _):
        seen.append(Path("out/checkpoint-2").exists())
        if state.global_step == 4:
            disk.set()

    seen = []
    whole = runs.outcome(runs.sft(arguments={"callbacks": [runs.On(step_end=step_end)]}, **SAVING))
    assert seen == [False] * 4 + [True] and Path("out/checkpoint-5/manifest.json").exists()
    resumed = runs.outcome(runs.sft(**SAVING), resume_from_checkpoint="out/checkpoint-2")
    assert runs.digest(resumed.end) == runs.digest(whole.end)


def test_without_room_for_a_copy_the_tensors_are_written_at_once(disk, monkeypatch):
    monkeypatch.setattr(background, "MEMORY_SHARE", 0)
    runs.sft(**SAVING).train()  # nothing waits for `disk`
    directory.verify_checkpoint(Path("out/checkpoint-2"))


@pytest.mark.parametrize("module", ["script", "transformers.integrations.tracker"])
def test_on_save_finds_its_checkpoint_whole_and_only_a_scripts_stalls_the_run(module, disk):
    class Listener(transformers.TrainerCallback):
        __module__ = module

        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                disk.set()

        def on_save(self, args, state, control, **_):
            directory.verify_checkpoint(Path(f"out/checkpoint-{state.global_step}"))
            seen.append((state.global_step, trainer.state.global_step, len(list(Path("out").glob("checkpoint-*")))))

    seen = []
    trainer = runs.sft(arguments={"callbacks": [Listener()]}, save_total_limit=1, **SAVING)
    trainer.train()
    assert [(step, kept) for step, _, kept in seen] == [(2, 1), (4, 1), (5, 1)]
    assert (seen[0][1] == 2) == (module == "script")


@pytest.mark.slow
def test_a_failed_write_is_an_error_on_every_rank():
    def work():
        def fill_the_disk(state, _):
            if state.global_step == 4:
                background.write_safetensors = lambda *_: Path("/dev/full").write_bytes(b"x")

        runs.sft(arguments={"callbacks": [runs.On(step_end=fill_the_disk)]}, **SAVING).train()

    assert "checkpoint-4 could not be written" in refusal_on_ranks(2, work)
    assert [path.name for path in Path("out").glob("*checkpoint*")] == ["checkpoint-2"]
