"""From statuses to a fault, and from a fault to its report, in one process."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from abreast.guard import diagnosis
from abreast.guard.records import Call, Exit, Status, format_ranks, from_json, parse_ranks, to_json
from abreast.guard.report import build_report, format_report, publish_report
from abreast.guard.stacks import capture_error
from abreast.guard.state import CallLog


def status(rank, seq, *, age=0.0, **fields):
    """A rank of three with a deadline of 10 s, whose last of `seq` barriers was `age` seconds ago."""
    log = CallLog("world", "0", range(3), on_host=True, timeout=10, p2p=False)
    for _ in range(seq):
        log.append(Call("barrier"), blocking=True)
    comm = replace(log.status(0, 10, with_tail=True), age=age)
    return Status(rank, 10, **{"idle": age, "comms": {"world": comm}, **fields})


def diagnose(*statuses):
    return diagnosis.diagnose({status.rank: status for status in statuses}, strict=False)


def report_of(error):
    try:
        raise error
    except Exception as caught:
        raised = status(1, 1, exit=Exit("raised", 1, "x.py:1", capture_error(caught)))
    statuses = {0: status(0, 2), 1: raised, 2: status(2, 2)}
    assert from_json(Status, to_json(raised)) == raised
    return build_report(diagnose(*statuses.values()), statuses, 3)


def test_a_wait_is_stuck_only_if_no_awaited_rank_makes_progress():
    waiter, straggler = status(0, 2, age=11), status(1, 1, age=11)
    assert diagnose(waiter, straggler, status(2, 2, age=11)).ranks == [1]
    assert diagnose(waiter, straggler, status(2, 1, age=11, idle=1)) is None


@pytest.mark.parametrize("seq", [2, 3])
def test_a_wait_that_has_just_ended_is_not_stuck(seq):
    stale = status(0, 2, age=11, in_collective=True, watches=["a callback"])
    assert diagnose(stale, status(1, seq), status(2, 2, age=11, in_collective=True)) is None


def test_a_collective_that_all_have_joined_has_a_deadline_too():
    assert diagnose(*(status(rank, 2, age=11, in_collective=True) for rank in range(3))).kind == "stuck"


def test_ranks_that_exit_one_by_one_after_a_handled_sigterm_are_no_fault():
    assert diagnose(status(0, 2), status(1, 2, exit=Exit("exited", 143)), status(2, 2)) is None


def test_consecutive_ranks_are_formatted_as_a_range():
    assert format_ranks([7, 0, 1, 2, 3, 4, 5]) == "0-5, 7"


@settings(derandomize=True, deadline=None, database=None)
@given(st.sets(st.integers(0, 40)))
def test_formatted_ranks_parse_back(ranks):
    assert parse_ranks(format_ranks(ranks)) == ranks


def test_control_characters_in_a_message_are_escaped(tmp_path, capfd):
    publish_report(report_of(ValueError("\x1b[2J{x} %s é \udc80")), tmp_path)
    assert r"\x1b[2J{x} %s é \udc80" in (tmp_path / "fault-report.txt").read_text(encoding="utf-8")
    assert "\x1b" not in capfd.readouterr().err


def test_the_json_keeps_the_fields_of_version_1(tmp_path):
    publish_report(report_of(ExceptionGroup("judges", [KeyError("a")])), tmp_path)
    saved = json.loads((tmp_path / "fault-report.json").read_text())
    assert saved["version"] == 1
    assert " ".join(saved) == "version time world_size kind headline culprits rows last_agreed advice hosts run"
    assert " ".join(saved["rows"][0]) == "ranks doing line call error stacks"
    assert " ".join(saved["rows"][0]["call"]) == "op dtype shape reduce_op root even_shape label line direct"
    assert " ".join(saved["rows"][1]["error"]) == "message frames transport cause"
    assert " ".join(saved["rows"][1]["error"]["frames"][0]) == "file line function code user"
    assert " ".join(saved["last_agreed"]) == "number members call"
    assert "KeyError: 'a'" in saved["headline"]


def test_a_report_that_cannot_be_saved_is_still_printed(tmp_path, capfd):
    (tmp_path / "file").touch()
    report = report_of(ValueError("bad row"))
    publish_report(report, tmp_path / "file")
    assert f"{format_report(report)}\nThis report could not be saved" in capfd.readouterr().err
