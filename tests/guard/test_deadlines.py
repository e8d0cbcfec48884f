"""Ranks that are slow, and ranks that are stuck."""

import re

import pytest

from tests.guard.jobs import INIT, LIKE_NCCL, ONE_HOST_PER_RANK

pytestmark = pytest.mark.slow

SHORT_TIMEOUT = 'guard.install(timeout=2)\ndist.init_process_group("gloo", timeout=datetime.timedelta(seconds=2))\n'
NO_GROUP = "guard.install(timeout=2)\n"
JUDGE = """
    def stuck_judge():
        mark_fault()
        time.sleep(3600)  # stuck
"""


def test_a_slow_rank_is_named_once_with_its_stack_and_not_killed(run):
    script = """
        def load_data():
            while "Still waiting" not in pathlib.Path("log").read_text():
                time.sleep(0.1)  # slow
            time.sleep(1.5)
        if rank == 2:
            load_data()
        dist.barrier()
    """
    result = run(script, 4, before="config.SLOW_NOTICE_AFTER = 3")
    assert result.statuses == [0] * 4
    assert result.output.count("Still waiting for rank 2") == 1
    assert re.search(r"0-1, 3 +waits for rank 2 in barrier", result.output)
    assert re.search(r"script.py:\d+ in load_data", result.output)
    assert not list(result.folder.glob("fault-report.*"))


@pytest.mark.parametrize("wait", ["dist.barrier()", "dist.barrier(async_op=True).wait()"])
def test_a_stuck_rank_is_the_headline_when_torchs_timeout_is_the_same(run, wait):
    result = run(f"{JUDGE}\n    stuck_judge() if rank == 1 else {wait}", 3, start=SHORT_TIMEOUT)
    result.assert_reported("stuck", [1], after=2)
    assert f"{result.line('stuck')} in stuck_judge" in result.text
    assert "Timed out" not in result.output


def test_the_process_groups_timeout_is_the_default(run):
    result = run(
        f"{JUDGE}\n    stuck_judge() if rank else dist.barrier()", start=SHORT_TIMEOUT.replace("timeout=2", "")
    )
    result.assert_reported("stuck", [1], after=2)


@pytest.mark.parametrize(("ranks", "start"), [(1, NO_GROUP), (3, SHORT_TIMEOUT)], ids=["the only rank", "every rank"])
def test_stuck_watched_code_is_reported(run, ranks, start):
    result = run(f"{JUDGE}\n    with guard.watch('step'), guard.watch('the judge'): stuck_judge()", ranks, start=start)
    result.assert_reported("stuck", list(range(ranks)), after=2)
    assert result.seconds > 2
    assert result.report["headline"].endswith(" in the judge.")
    assert result.text.count(f"{result.line('stuck')} in stuck_judge") == 1


def test_a_stuck_coroutine_on_another_thread_is_shown(run):
    script = """
        import asyncio
        async def ask():
            await asyncio.sleep(3600)  # stuck
        async def judge():
            await ask()
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        mark_fault()
        with guard.watch("the judge"):
            asyncio.run_coroutine_threadsafe(judge(), loop).result()
    """
    result = run(script, 1, start=NO_GROUP)
    result.assert_reported("stuck", after=2)
    assert f"{result.line('stuck')} in ask" in result.text


def test_a_runaway_regex_does_not_escape_by_holding_the_gil(run):
    script = """
        import re
        mark_fault()
        with guard.watch("the judge"):
            re.match("(a+)+$", "a" * 100 + "!")  # stuck
    """
    result = run(script, 1, start=NO_GROUP)
    result.assert_reported("stuck", after=10)
    assert result.line("stuck") in result.text


def test_a_rank_that_never_releases_the_gil_is_killed(run):
    result = run("dist.barrier()\nmark_fault()\nhold_gil(3600) if rank else dist.barrier()", start=SHORT_TIMEOUT)
    result.assert_reported("stuck", [1], after=2)
    assert "holding the GIL" in result.row(1)["doing"]


@pytest.mark.parametrize("before", ["", LIKE_NCCL], ids=["gloo", "like nccl"])
def test_work_that_advances_outlasts_every_timeout(run, before):
    script = """
        with guard.watch("a callback"):
            for _ in range(45 if rank == 2 else 0):
                time.sleep(0.1)
                guard.advance()
            with guard.exchange("share rows"):
                dist.all_reduce(torch.ones(1), async_op=True).wait()
    """
    run(script, 4, before=before, start=SHORT_TIMEOUT).assert_healthy()


def test_a_plain_call_waits_for_work_that_advances_and_idle_ranks_are_left_alone(run):
    script = """
        for _ in range(35 * rank):
            time.sleep(0.1)
            guard.advance()
        dist.barrier()
        time.sleep(3.5)
        dist.barrier()
    """
    run(script, start=SHORT_TIMEOUT).assert_healthy()


@pytest.mark.parametrize("before", ["", ONE_HOST_PER_RANK], ids=["this host", "another host"])
def test_a_rank_that_holds_the_gil_is_not_taken_for_dead(run, before):
    script = """
        time.sleep(1.5)
        hold_gil(3 * rank)
        dist.barrier()
    """
    before += "config.PING_AFTER, config.PING_TIMEOUT, config.STORE_TIMEOUT = 0.6, 1, 1.5"
    run(script, before=before).assert_healthy()


def test_time_spent_suspended_does_not_count(run):
    script = """
        import subprocess
        with guard.watch("a callback"):
            time.sleep(0.3)
            subprocess.run(["sh", "-c", f"kill -STOP {os.getpid()}; sleep 4; kill -CONT {os.getpid()}"])
            time.sleep(0.6)
    """
    run(script, 1, start="guard.install(timeout=3.5)").assert_healthy()


def test_a_later_install_changes_only_what_it_gives(run):
    start = f"guard.install(output_dir='out/deep', timeout=600)\n{INIT}guard.install(timeout=1)\nguard.install()"
    result = run(
        "assert not os.path.exists('out')\ndist.barrier()\ntime.sleep(60) if rank else dist.barrier()", start=start
    )
    assert result.statuses == [1, 1]
    assert "Rank 1 made no progress" in (result.folder / "out/deep/fault-report.txt").read_text()
