import json
from pathlib import Path

import pytest
import torch

from abreast import InputError
from tests import runs, tiny
from tests.processes import on_ranks

ODD = "zq#7 xv!k 9~wj \x1b[31m"


def with_an_odd_row(at, **config):
    rows = [{"text": ODD if index == at else "the cat sat on a mat"} for index in range(240)]
    options = {"global_batch_size": 4, "train_sampling_strategy": "sequential", "lr_scheduler_type": "constant"}
    return runs.sft(rows, **options | config)


def files():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


def test_a_replay_matches_the_log_names_the_row_and_writes_nothing():
    config = {"max_steps": 9, "save_strategy": "steps", "save_steps": 4, "logging_steps": 3}
    with_an_odd_row(17, **config).train()
    before = files()
    replay = with_an_odd_row(17, **config).replay(5)
    assert (replay.start, replay.logged_step, replay.matches) == (Path("out/checkpoint-4"), 6, True)
    assert [row.place for row in replay.rows] == ["row 17", "row 16", "row 18", "row 19"] and files() == before

    model, ids = tiny.model().from_pretrained("out/checkpoint-4"), with_an_odd_row(17).train_dataset[16:20]["input_ids"]
    loss = model(torch.tensor(ids[1:2]), labels=torch.tensor(ids[1:2])).loss
    (loss * (len(ids[1]) - 1) / sum(len(row) - 1 for row in ids)).backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    assert (replay.rows[0].loss, replay.rows[0].grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    assert "matches the log" in str(replay) and "zq#7" in str(replay) and "\x1b" not in str(replay)


def test_a_replay_says_when_it_differs():
    runs.grpo().train()
    assert runs.grpo().replay(2).matches

    def varied_reward(completions, **_):
        return [len(text) for text in completions]

    replay = runs.grpo(arguments={"reward_funcs": varied_reward}).replay(2)
    assert not replay.matches and "does NOT match" in str(replay)
    assert len(replay.rows) == 8 and len({row.place for row in replay.rows}) == 2


@pytest.mark.slow
def test_a_run_on_two_processes_replays_on_one_with_its_batch():
    on_ranks(2, lambda: runs.preferring("DPO", global_batch_size=None).train())
    replay = runs.preferring("DPO", global_batch_size=None).replay(3)
    assert replay.matches and replay.start is None and len(replay.rows) == 4


def test_a_replay_that_cannot_be_made_is_refused():
    with pytest.raises(InputError, match="no record of a run"):
        runs.sft().replay(1)
    trained = runs.sft(max_steps=2)
    trained.train()
    for trainer, step, message in (
        (trained, 1, "has not trained"),
        (runs.sft(max_steps=2), 3, "ends with step 2"),
        (runs.sft(max_steps=2), 0, "count from 1"),
        (runs.sft(max_steps=2, seed=5), 1, "seed was 42"),
    ):
        with pytest.raises(InputError, match=message):
            trainer.replay(step)


def bad_steps():
    entries = map(json.loads, Path("out/metrics.jsonl").read_text().splitlines())
    return [bad for entry in entries for bad in entry.get("_bad_steps", ())]


def test_a_spike_is_logged_with_its_rows_and_changes_nothing(caplog, monkeypatch):
    got = runs.outcome(with_an_odd_row(4 * 55 + 2, max_steps=58, learning_rate=0.5))
    (bad,) = bad_steps()
    assert (bad["step"], bad["rows"][0]["place"]) == (56, "row 222")
    assert "Step 56 has a" in caplog.text and "row 222" in caplog.text and "\x1b" not in caplog.text
    monkeypatch.setattr("abreast.callbacks.spikes._LEAST_HISTORY", 99)
    assert runs.digest(runs.outcome(with_an_odd_row(222, max_steps=58, learning_rate=0.5)).end) == runs.digest(got.end)


def test_a_gradient_that_is_not_finite_is_logged_with_its_row(caplog):
    def loss_fn(tokens):
        is_odd = tokens.lengths[tokens.sequence_index] > 12
        return -tokens.log_probs * torch.where(is_odd, torch.nan, 1.0)

    with_an_odd_row(6, max_steps=3, arguments={"loss_fn": loss_fn}).train()
    assert [(bad["step"], bad["rows"][0]["place"], bad["rows"][0]["loss"]) for bad in bad_steps()] == [
        (2, "row 6", None)
    ]
    assert "row 6 (nan a token)" in caplog.text
