"""A rank that never joins a collective: it raises, exits, dies or is deadlocked."""

import re
import signal

import pytest

from tests.guard.jobs import INIT, INSTALL, LIKE_NCCL, ONE_HOST_PER_RANK

pytestmark = pytest.mark.slow


def one_rank_does(action, culprit=1, others="dist.all_reduce(torch.ones(5))"):
    return f"""
        dist.barrier()  # agreed
        if rank == {culprit}:
            mark_fault()
            {action}  # culprit
        else:
            {others}  # others
    """


@pytest.mark.parametrize(("culprit", "launcher"), [(0, False), (1, False), (1, True)])
def test_an_exception_is_reported_with_its_cause_and_the_waiting_ranks(run, culprit, launcher):
    script = f"""
        def flaky_judge():
            try:
                {{}}["key"]  # cause
            except KeyError as cause:
                error = ConnectionError("Connection reset by the judge")
                error.add_note("in row 7")
                raise error from cause  # raise
        dist.barrier()  # agreed
        if rank == {culprit}:
            mark_fault()
            flaky_judge()
        dist.all_reduce(torch.ones(5))  # others
    """
    result = run(script, 3, launcher=launcher)
    result.assert_reported("raised", [culprit])
    assert (
        result.report["headline"] == f"Rank {culprit} raised ConnectionError: Connection reset by the judge\nin row 7"
    )
    assert f"{result.line('raise')} in flaky_judge" in result.text
    assert re.search(rf"Caused by:\n  {result.line('cause')} in flaky_judge\n.*\n  KeyError: 'key'", result.text)
    assert f"waits for rank {culprit} in all_reduce(float32[5], SUM)  {result.line('others')}" in result.text
    assert f"barrier() at {result.line('agreed')}" in result.text
    assert result.output.strip() == f"{result.text}\nSaved as {result.folder}/fault-report.txt"


def test_the_same_exception_on_every_rank_is_printed_once(run):
    result = run('dist.barrier()\nmark_fault()\nraise ValueError("no column " + "`prompt`")', 4, launcher=True)
    result.assert_reported("raised", [0, 1, 2, 3])
    assert result.output.count("no column `prompt`") == 1
    assert "Traceback" not in result.output


def test_the_first_of_two_exceptions_is_the_headline(run):
    script = """
        dist.barrier()
        time.sleep(0 if rank else 1.2)
        mark_fault()
        raise (KeyError, ValueError)[rank]
    """
    run(script).assert_reported("raised", [1])


def test_a_rank_that_raises_still_runs_its_exit_handlers_and_flushes(run):
    action = "__import__('atexit').register(print, 'cleaned up'); 1 / 0"
    result = run(one_rank_does(action))
    result.assert_reported("raised", [1])
    assert result.output.endswith("cleaned up\n")


def test_an_exception_in_flight_during_destroy_process_group_is_the_headline(run):
    result = run("""
        try:
            mark_fault()
            assert rank == 0, "bad row"
            dist.barrier()
        finally:
            dist.destroy_process_group()
    """)
    result.assert_reported("left", [1])
    assert result.report["headline"].startswith("Rank 1 raised AssertionError: bad row")


@pytest.mark.parametrize(
    ("action", "culprit", "expected"),
    [
        ("sys.exit(3)", 1, "exited with status 3"),
        ("os._exit(0)", 0, "exited with status 0"),
        ("dist.destroy_process_group()", 1, "destroyed the process group"),
        ("raise KeyboardInterrupt", 1, "got a KeyboardInterrupt"),
        ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)", 1, "got a SIGTERM"),
    ],
)
def test_an_early_exit_is_reported(run, action, culprit, expected):
    result = run(one_rank_does(action, culprit), 3)
    result.assert_reported("left", [culprit], left=[culprit])
    assert result.report["headline"].startswith(f"Rank {culprit} {expected}")
    assert result.row(culprit)["line"].endswith(result.line("culprit"))
    assert result.row(2)["line"].endswith(result.line("others"))


@pytest.mark.parametrize(
    "others", ["dist.barrier()", "dist.recv(torch.ones(1), 1)", "dist.irecv(torch.ones(1), 1).wait()"]
)
def test_finishing_the_script_early_is_reported(run, others):
    result = run(one_rank_does("pass", others=others))
    result.assert_reported("left", [1], left=[1])
    assert "Rank 1 reached the end of the script" in result.text
    assert "Connection closed" not in result.output


def test_a_call_that_needs_rank_0_after_it_closed_the_store_is_reported(run):
    others = "time.sleep(3); pathlib.Path('fault').touch(); dist.barrier()"
    result = run(one_rank_does("pass", 0, others), 3, before="config.EXIT_LINGER = 0.2")
    result.assert_reported("left", [0], left=[0])


def test_a_failing_exit_is_reported_when_the_launcher_ends_ranks_that_were_not_waiting(run):
    result = run(
        one_rank_does("sys.exit(2)", others="time.sleep(60)"), launcher=True, before="config.EXIT_LINGER = 0.2"
    )
    result.assert_reported("left", [1])


@pytest.mark.parametrize(
    ("culprit", "launcher", "others"),
    [
        (2, False, "dist.barrier()"),
        (2, True, "dist.barrier(async_op=True).wait()"),
        (0, False, "dist.barrier()"),
        (0, False, "time.sleep(60)"),
        (1, True, "time.sleep(60)"),
    ],
)
def test_a_killed_rank_is_reported(run, culprit, launcher, others):
    result = run(one_rank_does("os.kill(os.getpid(), signal.SIGKILL)", culprit, others), 4, launcher=launcher)
    result.assert_reported("lost", [culprit])
    assert "Connection closed" not in result.text
    assert "Traceback" not in result.output


def test_a_killed_rank_on_another_host_is_reported(run):
    action = "time.sleep(1); pathlib.Path('fault').touch(); os.kill(os.getpid(), signal.SIGKILL)"
    run(one_rank_does(action), 3, before=ONE_HOST_PER_RANK).assert_reported("lost", [1])


def test_a_cut_link_to_the_store_is_reported(run):
    # To its clients, a stopped server is like one behind a cut link: requests go out and nothing comes back.
    script = one_rank_does("os.kill(os.getpid(), signal.SIGSTOP)", 0)
    before = ONE_HOST_PER_RANK + "config.STORE_TIMEOUT = 2"
    share = "pids = [None, None]; dist.all_gather_object(pids, os.getpid())\n"
    share += "reaper = rank and __import__('subprocess').Popen(['sh', '-c', f'cat; kill -9 {pids[0]}'], stdin=-1)\n"
    result = run(script, before=before, start=INSTALL + INIT + share)
    result.assert_reported("store")
    assert result.row(1)["line"].endswith(result.line("others"))


def test_a_handler_of_sigterm_does_not_hold_up_the_report(run):
    before = "signal.signal(signal.SIGTERM, lambda *_: None)"
    result = run(one_rank_does("os.abort()", others="time.sleep(60)"), before=before, launcher=True)
    result.assert_reported("lost", [1])


def test_sigterm_to_every_rank_is_no_fault_even_inside_a_collective(run):
    result = run("""
        pids = [None, None]
        dist.all_gather_object(pids, os.getpid())
        if rank == 0:
            dist.barrier()
        time.sleep(0.3)
        for pid in pids:
            os.kill(pid, signal.SIGTERM)
        time.sleep(60)
    """)
    assert set(result.statuses) <= {128 + signal.SIGTERM, -signal.SIGTERM}
    assert result.output == ""


@pytest.mark.parametrize("before", ["", LIKE_NCCL], ids=["gloo", "like nccl"])
def test_a_deadlock_across_three_groups_is_reported(run, before):
    script = """
        groups = [dist.new_group([first, (first + 1) % 3]) for first in range(3)]
        mark_fault()
        dist.all_reduce(torch.ones(1), group=groups[rank])  # here
    """
    result = run(script, 3, before=before + "config.STALL_THRESHOLD = 1")
    result.assert_reported("cycle", [0, 1, 2])
    assert [result.row(rank)["doing"][:16] for rank in range(3)] == [f"waits for rank {rank}" for rank in (1, 2, 0)]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("dist.recv(x, 1)", "dist.irecv(x, 0).wait()"),
        ("dist.barrier(side, async_op=True).wait()", "model(x).sum().backward()"),
    ],
)
def test_a_deadlock_on_async_work_is_reported(run, first, second):
    script = f"""
        x, side = torch.ones(1), dist.new_group()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        mark_fault()
        if rank == 0:
            {first}  # first
        {second}  # second
    """
    result = run(script)
    result.assert_reported("cycle", [0, 1])
    assert result.row(0)["line"].endswith(result.line("first"))
    assert result.row(1)["line"].endswith(result.line("second"))


@pytest.mark.parametrize(
    "launch",
    [
        "torch.multiprocessing.start_processes(work, nprocs=2, start_method='fork')",
        "ranks = [multiprocessing.get_context('fork').Process(target=work, args=[r]) for r in (0, 1)]\n"
        "        [p.start() for p in ranks]; [p.join() for p in ranks]; sys.exit(ranks[0].exitcode)",
    ],
    ids=["torch.multiprocessing", "multiprocessing"],
)
def test_ranks_started_by_multiprocessing_are_guarded(run, launch):
    script = f"""
        import multiprocessing
        def work(rank):
            dist.init_process_group("gloo", rank=rank, world_size=2)
            mark_fault()
            assert rank == 0, "bad row"
            dist.barrier()
        {launch}
    """
    result = run(script, 1, start=INSTALL)
    assert result.statuses == [1]
    assert result.report["culprits"] == [1]
    assert "AssertionError: bad row" in result.output
