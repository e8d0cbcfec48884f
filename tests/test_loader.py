"""Data sets of any size: each row once, in an order that does not depend on the ranks."""

import tracemalloc

import datasets
import numpy as np
import pytest

from abreast import InputError, loader, ranks
from abreast.data.prompts import Prompt
from abreast.data.sample import Sample
from abreast.data.source import Record
from tests import runs, tiny
from tests.processes import on_ranks, refusal_on_ranks


class Generated:
    """A table whose rows are computed when they are read."""

    def __init__(self, rows):
        self.rows, self.reads = rows, 0

    def __len__(self):
        return self.rows

    def __getitem__(self, number):
        self.reads += 1
        return {"input_ids": [5 + (number * position) % 300 for position in range(1, 4 + number % 9)]}


class Numbers:
    """A preprocessor whose items are the rows' numbers. A negative one is bad."""

    regroups = False

    def encode(self, row):
        if row["n"] < 0:
            raise InputError("it is negative.")
        return row["n"]

    def finish(self, records, encoded, name):
        assert [record.fields["n"] for record in records] == encoded
        return encoded


@pytest.fixture(params=["eager", "lazy", "stream"])
def load_numbers(request, monkeypatch):
    def load(numbers, skip_bad_rows=False):
        rows = [{"n": number} for number in numbers]
        if request.param == "lazy":
            monkeypatch.setattr(loader, "MAX_EAGER_ROWS", 0)
        if request.param == "stream":
            rows = datasets.Dataset.from_list(rows).to_iterable_dataset()
        return loader.create_loader("rows", rows, Numbers(), skip_bad_rows=skip_bad_rows)

    return load


def read_epoch(data, order, epoch=0):
    batches = []
    while batch := data.batch(order, epoch, len(batches)):
        batches.append(batch.items)
    return batches


@pytest.mark.parametrize(("drop_last", "lengths"), [(False, [4, 4, 3]), (True, [4, 4])])
def test_a_batch_depends_only_on_its_epoch_and_index(load_numbers, drop_last, lengths):
    data, order = load_numbers(range(11)), loader.Order(4, seed=1, drop_last=drop_last)
    epochs = [read_epoch(data, order, epoch) for epoch in (0, 1)]
    assert epochs[0] != epochs[1]
    assert data.sizes(order) == (None if data.streams else (2, sum(lengths[2:])))
    for batches in epochs:
        assert [len(batch) for batch in batches] == lengths
        assert len(set().union(*batches)) == sum(lengths)
    for epoch, index in [(1, 1), (0, 1), (0, 1), (1, 0), (0, 0)]:
        assert data.batch(order, epoch, index).items == epochs[epoch][index]


def test_a_bad_row_is_an_error_unless_it_is_skipped(load_numbers, caplog):
    numbers, order = [0, 1, -1, -1, 4], loader.Order(2)
    with pytest.raises(InputError, match=r"^rows, row 2: it is negative"):
        read_epoch(load_numbers(numbers), order)
    data = load_numbers(numbers, skip_bad_rows=True)
    for epoch in (0, 1):
        assert [batch for batch in read_epoch(data, order, epoch) if batch] == [[0, 1], [4]]
    assert caplog.messages[:2] == [f"Skipped rows, row {row}: it is negative." for row in (2, 3)]
    assert caplog.text.count("Skipped") == 2


def test_the_token_digest_is_the_one_that_stored_checkpoints_have():
    sample = Sample.of([5, 6, 7], [False, True, True])
    prompt = Prompt(Record(0, {"prompt": np.arange(3)}), np.array([8, 9], np.int32))
    assert loader.digest_tokens([(sample, sample), prompt]) == "954a27cc117c5d6e"
    assert loader.digest_tokens([(sample.with_values(reference=np.ones(2)), sample), prompt]) == "954a27cc117c5d6e"
    assert loader.digest_tokens([(sample,), (sample,), prompt]) != "954a27cc117c5d6e"


def filtered_stream():
    """Filtering leaves the four shards with 0, 1, 5 and 5 rows."""
    shards = datasets.Dataset.from_list(tiny.prompts(20)).to_iterable_dataset(num_shards=4)
    return shards.filter(lambda row: row["number"] > 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "numbers"),
    [(filtered_stream, range(9, 20)), (lambda: iter(tiny.prompts(7)), range(7)), (lambda: tiny.prompts(7), range(7))],
    ids=["filtered", "one-shot", "large"],
)
def test_each_row_is_used_once_and_all_ranks_end_together(data, numbers):
    def work():
        loader.MAX_EAGER_ROWS, seen = 0, []

        def reward(number, completions, **_):
            seen.extend(number[::4])
            return runs.varied_reward(completions)

        return runs.outcome(runs.grpo(data(), None, {"reward_funcs": reward}, lr_scheduler_type="constant")), seen

    ((alone, order),), shared = on_ranks(1, work), on_ranks(3, work)
    assert sorted(order) == sorted(number for _, seen in shared for number in seen) == list(numbers) != order
    for outcome, _ in shared:
        runs.assert_same(alone, outcome)


@pytest.mark.slow
def test_a_large_table_and_a_stream_train_as_a_small_one_does(monkeypatch):
    options = {"max_steps": 5, "train_sampling_strategy": "sequential"}
    small, shuffled = runs.outcome(runs.sft(**options)), runs.outcome(runs.sft(max_steps=5))
    stream = runs.outcome(runs.sft(datasets.Dataset.from_list(tiny.answers(19)).to_iterable_dataset(), **options))
    monkeypatch.setattr(loader, "MAX_EAGER_ROWS", 0)
    runs.assert_same(shuffled, runs.outcome(runs.sft(max_steps=5)))
    assert (runs.digest(stream.end), stream.steps("loss")) == (runs.digest(small.end), small.steps("loss"))


@pytest.mark.slow
def test_each_epoch_has_an_order_of_its_own():
    seen = []
    runs.grpo(
        arguments={"reward_funcs": lambda number, **_: seen.extend(number[::4]) or number}, num_train_epochs=2
    ).train()
    assert sorted(seen[:5]) == sorted(seen[5:]) == list(range(5))
    assert seen[:5] != seen[5:]


@pytest.mark.slow
@pytest.mark.parametrize("packing", [False, True])
def test_three_hundred_million_rows_start_and_resume_from_a_sample(packing):
    def run(**resume):
        data = Generated(300_000_000)
        trainer = runs.sft(
            data, packing=packing, max_length=32, save_strategy="steps", save_steps=2, num_train_epochs=1
        )
        trainer.add_callback(
            runs.On(step_end=lambda state, control: setattr(control, "should_training_stop", state.global_step == 3))
        )
        return runs.outcome(trainer, **resume), data.reads, trainer.state.max_steps

    uninterrupted, _, steps = run()
    tracemalloc.start()
    resumed, reads, _ = run(resume_from_checkpoint="out/checkpoint-2")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert runs.digest(resumed.end) == runs.digest(uninterrupted.end)
    assert (reads < 1300, peak < 2**25) == (True, True)
    # Rows have 7 tokens on average, so a step of 8 packs takes about 8 * 32 / 7 of them.
    assert steps == pytest.approx(300_000_000 / (8 * 32 / 7 if packing else 8), rel=0.1)


@pytest.mark.slow
def test_a_bad_row_deep_in_a_stream_is_named_on_every_rank():
    message = refusal_on_ranks(2, lambda: runs.sft(iter([*tiny.answers(14), {"text": 1}]), max_steps=3).train())
    assert "train_dataset, row 14: field 'text'" in message


@pytest.mark.slow
def test_a_stream_that_ends_sooner_on_one_rank_is_an_error_and_no_hang():
    message = refusal_on_ranks(2, lambda: runs.sft(iter(tiny.answers(12 + 8 * ranks.rank())), max_steps=3).train())
    assert "differs between rank 0 and rank 1, which read 4 and 8 rows" in message


def test_a_schedule_over_a_stream_needs_a_length():
    with pytest.raises(InputError, match="Set max_steps"):
        runs.sft(iter(tiny.answers(4))).train()


def test_a_stream_that_runs_dry_ends_the_run(caplog):
    assert runs.sft(iter(tiny.answers(9)), max_steps=50).train().global_step == 2
    assert "no rows left for epoch 2" in caplog.text


def test_drop_last_leaves_out_the_short_batch():
    assert runs.sft(dataloader_drop_last=True, num_train_epochs=1).train().global_step == 2
