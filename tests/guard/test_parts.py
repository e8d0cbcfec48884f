"""The parts that need no second process."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed import HashStore

from abreast.guard import diagnosis, frames, gate, near_gate, output, report, spans, text, wire
from abreast.guard.board import fresh_corner
from abreast.guard.call import Call, difference
from abreast.guard.lane import Lane
from abreast.guard.ops import OPS
from abreast.guard.records import Ending, Status
from abreast.guard.settings import Settings

seeded = settings(derandomize=True, deadline=None, database=None)
calls = st.builds(
    Call,
    op=st.sampled_from(["all_reduce", "broadcast"]),
    shape=st.sampled_from(["[]", "[1]", "[2]"]),
    reduce_op=st.sampled_from(["", "SUM"]),
    root=st.sampled_from([None, 0]),
    even_shape=st.sampled_from(["", "[2]", "[4]"]),
    label=st.sampled_from(["", "a 'b'\n"]),
    line=st.sampled_from(["/a/x.py:1", "/b/x.py:1", "/a/x.py:2"]),
    direct=st.booleans(),
)


def status(rank, count, *, age=0.0, members=(0, 1, 2), **more):
    lane = Lane("world", "0", members, on_host=True, timeout=10, pair=False)
    for _ in range(count):
        lane.append(Call("barrier"), blocking=True)
    position = replace(lane.position(0, 10, final=True), age=age)
    return Status(rank, 10, **{"idle": age, "positions": {"world": position}, **more})


def diagnose(*statuses):
    return diagnosis.diagnose({status.rank: status for status in statuses}, strict=False)


def test_every_operator_of_this_torch_is_known():
    names = {name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")}
    schemas = {name: getattr(torch.ops.c10d, name).default._schema for name in names}
    arguments = {name: {argument.name for argument in schema.arguments} for name, schema in schemas.items()}
    assert {name for name in names if "process_group" in arguments[name]} == set(OPS)
    assert all({op.argument, op.peer or op.argument} <= arguments[name] for name, op in OPS.items())


@seeded
@given(st.sets(st.integers(0, 40)))
def test_folded_ranks_unfold(ranks):
    assert spans.unfold(spans.fold(ranks)) == ranks


def test_ranks_fold():
    assert spans.fold([7, 0, 1, 2, 3, 4, 5]) == "0-5, 7"


@seeded
@given(calls, calls)
def test_fingerprints_conflict_just_when_calls_do(a, b):
    aspect = difference(a, b)
    assert aspect == difference(b, a)
    assert a.fingerprint.conflicts(b.fingerprint, strict=True) == (aspect is not None)
    assert a.fingerprint.conflicts(b.fingerprint, strict=False) == (aspect not in (None, "line"))
    assert wire.decode(Call, wire.encode(a)) == a


@pytest.mark.parametrize("hosts", ["aaa", "aab", "abc"])
@seeded
@given(st.lists(st.integers(0, 2), max_size=60), st.integers(1, 12))
def test_the_gate_in_any_order_of_arrival(hosts, order, odd):
    """No two ranks pass with different calls, none is stopped over equal ones, and each host asks at most once."""
    store, made, passed, asked, near = HashStore(), [0, 0, 0], {}, [], []
    far = [gate.Gate(store) for _ in hosts]

    def ask(lane, number, own):
        asked.append((hosts[rank], number))
        return far[rank].first(lane, number, own)

    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        for rank, host in enumerate(hosts):
            patch.setattr(near_gate, "FOLDER", Path(folder, host))
            near_gate.FOLDER.mkdir(exist_ok=True)
            near.append(near_gate.NearGate("run", rank, 3))
        patch.setattr(gate, "SLOTS", 4)
        for rank in order:
            if made[rank] - min(made) < gate.SLOTS:
                made[rank] = number = made[rank] + 1
                call = Call("all_reduce", shape=f"[{number}, {rank if number == odd else 0}]").fingerprint
                assert near[rank].first("lane", number, call, ask) == passed.setdefault(number, call)
        assert hosts != "aaa" or not [*asked, *near_gate.FOLDER.iterdir()]
    assert len(asked) == len(set(asked))
    assert store.num_keys() <= 4


def test_asking_the_store_twice_changes_nothing():
    store, usual, odd = HashStore(), Call("barrier").fingerprint, Call("broadcast").fingerprint
    first, second = gate.Gate(store), gate.Gate(store)
    assert [first.first("lane", 1, usual), second.first("lane", 1, odd), second.first("lane", 1, odd)] == [usual] * 3


def test_ranks_meet_in_one_corner_even_if_the_last_attempt_died_half_joined(monkeypatch):
    store = HashStore()
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "0")
    old = fresh_corner(store, 0)
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    assert fresh_corner(store, 1) == fresh_corner(store, 0) != old


def test_a_wait_is_stuck_only_if_nothing_that_it_hangs_on_advances():
    waiter, holdout = status(0, 2, age=11), status(1, 1, age=11)
    assert diagnose(waiter, holdout, status(2, 2, age=11)).ranks == [1]
    assert diagnose(waiter, holdout, status(2, 1, age=11, idle=1)) is None


@pytest.mark.parametrize("count", [2, 3])
def test_a_wait_that_has_just_ended_is_not_stuck(count):
    stale = status(0, 2, age=11, inside=True, watches=["a callback"])
    assert diagnose(stale, status(1, count), status(2, 2, age=11, inside=True)) is None


def test_a_collective_that_all_have_joined_has_a_deadline_too():
    assert diagnose(*(status(rank, 2, age=11, inside=True) for rank in range(3))).kind == "stuck"


def test_ranks_that_exit_one_by_one_after_a_handled_sigterm_are_no_fault():
    assert diagnose(status(0, 2), status(1, 2, ending=Ending("exited", 143)), status(2, 2)) is None


def raised(error):
    try:
        raise error
    except Exception as caught:
        view = {0: status(0, 2), 1: status(1, 1, ending=Ending("raised", 1, "x.py:1", frames.capture(caught)))}
    assert wire.decode(Status, wire.encode(view[1])) == view[1]
    return report.build(diagnose(*view.values()), view, 2)


def test_a_message_is_only_text(tmp_path, capfd):
    output.publish(raised(ValueError("\x1b[2J{x} %s é \udc80")), tmp_path)
    assert r"\x1b[2J{x} %s é \udc80" in (tmp_path / "fault-report.txt").read_text(encoding="utf-8")
    assert "\x1b" not in capfd.readouterr().err


def test_the_json_format(tmp_path):
    output.publish(raised(ExceptionGroup("judges", [KeyError("a")])), tmp_path)
    saved = json.loads((tmp_path / "fault-report.json").read_text())
    assert saved["version"] == 1
    assert " ".join(saved) == "version time world_size kind headline culprits rows last_agreed advice hosts run"
    assert " ".join(saved["rows"][0]) == "ranks doing line call error stacks"
    assert "KeyError: 'a'" in saved["headline"]


def test_a_report_that_cannot_be_saved_is_still_printed(tmp_path, capfd):
    (tmp_path / "file").touch()
    it = raised(ValueError("bad row"))
    output.publish(it, tmp_path / "file")
    assert f"{text.report(it)}\nThis report could not be saved" in capfd.readouterr().err


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "soon"])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(ValueError, match="timeout must be a positive number"):
        Settings().update(None, timeout, None)


def test_the_environment_overrules_the_script(monkeypatch):
    monkeypatch.setenv("ABREAST_GUARD_TIMEOUT", "5")
    chosen = Settings()
    chosen.update(None, 1800, True)
    assert (chosen.timeout, chosen.strict) == (5, True)
    monkeypatch.setenv("ABREAST_GUARD_STRICT", "maybe")
    with pytest.raises(ValueError, match="ABREAST_GUARD_STRICT must be 0 or 1"):
        chosen.update(None, None, None)
