"""Typed state to plain state, to disk, and back."""

import collections
import dataclasses
import enum
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from abreast import InputError
from abreast.checkpoint import from_plain, serialization, to_plain
from abreast.data.sample import Sample
from abreast.metrics import Max, Mean, Metric, Metrics, Moments, Sum, Values, pack


class Point(NamedTuple):
    x: float
    weights: torch.Tensor | None = None


@dataclass(frozen=True)
class State:
    samples: list[tuple[Sample, ...]]
    pair: tuple[int, Point]
    by_step: Mapping[int, Point | None]
    metrics: Metrics
    running: Moments | None
    anything: Any
    parent: "State | None" = None


def through_disk(plain):
    with tempfile.TemporaryDirectory() as folder:
        encoded, path = serialization.encode(plain, "state"), Path(folder, "state.json")
        serialization.write(encoded, path, encoded.tensors.get)
        return serialization.read(path)


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    if dataclasses.is_dataclass(expected):
        assert_identical(vars(actual), vars(expected))
    elif isinstance(expected, dict):
        assert_identical(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for items in zip(actual, expected, strict=True):
            assert_identical(*items)
    elif isinstance(expected, torch.Tensor | np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert repr(actual.tolist()) == repr(expected.tolist())
    else:
        assert repr(actual) == repr(expected)  # which holds for NaN too


floats = st.floats()
numbers = st.lists(st.integers(0, 99), max_size=4)
tensors = st.builds(torch.tensor, numbers | st.just(3), dtype=st.sampled_from([torch.bfloat16, torch.int64]))
arrays = numbers.map(lambda values: np.array(values, np.float32)[::-1])
keys = st.sampled_from([1, "1", "$tensor", "$pairs", "a", "a/0", (1, "a"), None])
untyped = st.recursive(
    st.none() | st.booleans() | st.integers() | floats | st.text("a$é\n", max_size=3) | tensors | arrays,
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=8,
)
points = st.builds(Point, floats, st.none() | tensors)
samples = numbers.map(lambda ids: Sample.of([1, *ids], [True] * (1 + len(ids))).with_values(old=np.zeros(len(ids))))
moments = st.builds(Moments, st.integers(0, 9), floats, floats)
metrics = st.builds(Mean, floats, floats) | st.builds(Max, st.none() | floats) | st.builds(Values, tensors) | moments


def states(parent):
    return st.builds(
        State,
        st.lists(st.lists(samples, max_size=2).map(tuple), max_size=2),
        st.tuples(st.integers(), points),
        st.dictionaries(st.integers(), st.none() | points, max_size=2),
        st.dictionaries(st.sampled_from(["loss", "$kl"]), metrics),
        st.none() | moments,
        untyped,
        parent,
    )


@given(states(st.none() | states(st.none())))
def test_typed_state_comes_back_identical(state):
    assert_identical(from_plain(State, through_disk(to_plain(state))), state)


def test_plain_state_comes_back_from_disk():
    state = {
        "a": (1, [None, float("inf")]),
        "$tensor": "text",
        "counts": collections.Counter({3: 1}),
        "empty": np.zeros(0, bool),
        "same path": {1: np.zeros(1), "1": np.ones(1)},
    }
    loaded = through_disk({**state, "t": torch.ones(2, 3, dtype=torch.bfloat16).T})
    assert torch.equal(loaded.pop("t"), torch.ones(3, 2, dtype=torch.bfloat16))
    np.testing.assert_equal(loaded, state)
    with pytest.raises(InputError, match="cannot hold the object at state/callback/0"):
        serialization.encode({"callback": [object()]}, "state")
    with pytest.raises(InputError, match="cannot hold the ndarray at state/words"):
        serialization.encode({"words": np.array(["a"])}, "state")


def test_empty_and_single_values_are_stored_whatever_their_strides():
    state = [np.zeros(0, np.int32), torch.arange(3.0)[None][:, 1], torch.tensor(2.0).expand(1)]
    assert_identical(through_disk(state), state)


def test_fields_become_dicts_and_metrics_are_packed():
    metrics = {"loss": Mean(1.5, 2)}
    assert to_plain({"point": Point(1.0), "metrics": metrics}) == {
        "point": {"x": 1.0, "weights": None},
        "metrics": pack(metrics),
    }


def test_tensors_are_copied():
    weights = torch.zeros(2)
    from_plain(Point, {"x": 0.0, "weights": weights}).weights.add_(1)
    assert not weights.any()


@dataclass(frozen=True)
class Counts:
    seen: int
    limit: int = 9
    history: list[int] = field(default_factory=list, init=False)


def test_a_missing_field_gets_its_default_and_one_outside_init_is_restored():
    counts = from_plain(Counts, {"seen": 1, "history": [4]})
    assert (counts.seen, counts.limit, counts.history) == (1, 9, [4])


@pytest.mark.parametrize(
    ("plain", "reason"),
    [({"seen": 1, "lost": 2}, "it has a field lost"), ({}, "missing .* 'seen'"), (3, "it is a int")],
)
def test_state_of_an_edited_class_is_refused(plain, reason):
    with pytest.raises(InputError, match=f"does not fit this run's Counts: .*{reason}"):
        from_plain(Counts, plain)


class Total(Sum):
    pass


@pytest.mark.parametrize(
    ("hint", "value", "message"),
    [
        (set[int], {1}, "the set at Holder/value"),
        (object, enum.Enum("Mode", "fast").fast, "the Mode at Holder/value"),
        (list[Any], [Point(1.0)], "the Point at Holder/value/0. Declare it as Point"),
        (Point | Counts, Counts(1), "the Counts at Holder/value. Declare it as Counts"),
        (dict, {"loss": Sum(1)}, "the Sum at Holder/value/loss. Declare it as Metric"),
        (Metric, Total(1), "the Total at Holder/value. Use one of abreast's"),
        (collections.Counter[str], collections.Counter("a"), "the Counter at Holder/value. Use a dict"),
        ("Undefined", 1, "a Holder, because its type hints cannot be read"),
    ],
)
def test_what_could_not_be_rebuilt_is_refused_when_it_is_saved(hint, value, message):
    holder = dataclasses.make_dataclass("Holder", [("value", hint)])
    with pytest.raises(InputError, match=f"cannot hold {message}"):
        to_plain(holder(value))
