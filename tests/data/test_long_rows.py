"""A row far past `max_length` gives the tokens that it would give whole, in little memory."""

import random
import tracemalloc

import pytest

from abreast.data import sample, tokenizer
from tests import runs, tiny
from tests.tiny import turn

RNG = random.Random(0)
TEXTS = {
    "words": tiny.sentence(RNG, 6000, 6000),
    "one word": "see" + "e" * 20_001,
    "spaces": "a" + " " * 20_001 + "cat",
    "bytes and markers": "".join(RNG.choices(["猫", "😀", "\n", " the", "<|end|>", "é"], k=9000)),
}


@pytest.fixture
def longest(monkeypatch):
    """Small windows. The list holds the most characters that the tokenizer was given at once."""
    seen, kind = [0], type(tiny.tokenizer())
    call = kind.__call__

    def watched(self, text, **options):
        seen[0] = max(seen[0], len(text))
        return call(self, text, **options)

    monkeypatch.setattr(kind, "__call__", watched)
    monkeypatch.setattr(tokenizer, "WINDOW", 2**12)
    monkeypatch.setattr(sample, "_MIN_CLIP_LENGTH", 0)
    return seen


@pytest.mark.parametrize("name", TEXTS)
def test_windows_give_the_tokens_of_the_whole(name, longest):
    ids = tokenizer.token_ids(tiny.tokenizer(), TEXTS[name]).tolist()
    assert longest[0] < 2**13
    assert ids == tiny.tokenizer()(TEXTS[name])["input_ids"]


def rows(kind, text):
    long, short = turn("assistant", text), tiny.pairs(3)
    if kind == "SFT":
        return [{"messages": turn("user", "the cat") + long}, {"prompt": turn("user", text), "completion": long}]
    return [{**short[0], "chosen": long}, {**short[1], "prompt": turn("user", text)}, short[2]]


def trainer(kind, text, **config):
    make = runs.sft if kind == "SFT" else lambda data, **config: runs.preferring(kind, data, **config)
    return make(rows(kind, text), max_length=48, max_steps=1, **config)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("SFT", {}),
        ("SFT", {"truncation_mode": "keep_end", "assistant_only_loss": True}),
        ("SFT", {"packing": True}),
        ("DPO", {}),
        ("DPO", {"truncation_mode": "keep_end"}),
        ("KTO", {}),
        ("Reward", {}),
    ],
)
@pytest.mark.slow
def test_a_long_row_trains_as_if_it_had_been_held_whole(kind, config, request, caplog):
    whole = runs.outcome(trainer(kind, TEXTS["words"], **config))
    logged = [text for text in caplog.messages if "train_dataset" in text]
    caplog.clear()
    longest = request.getfixturevalue("longest")
    runs.assert_same(whole, runs.outcome(trainer(kind, TEXTS["words"], **config)))
    assert [text for text in caplog.messages if "train_dataset" in text] == logged != []
    assert longest[0] < 2**13


@pytest.mark.slow
def test_truncated_tokens_are_not_kept_in_memory(longest):
    trainer("SFT", "the")
    text = TEXTS["words"] * 8
    tracemalloc.start()
    sft = trainer("SFT", text)
    snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/abreast/data/*")])
    tracemalloc.stop()
    assert sum(trace.size for trace in snapshot.traces) < len(text) / 4
    assert sft.train().global_step == 1
