"""A rank that cannot come."""

import re
import signal

import pytest

from tests.guard.jobs import INIT, INSTALL, LIKE_NCCL, REMOTE


def one_rank_does(action, culprit=1, others="dist.all_reduce(torch.ones(5))"):
    return f"""
        dist.barrier()  # agreed
        if rank == {culprit}:
            fault()
            {action}  # culprit
        else:
            {others}  # others
    """


@pytest.mark.parametrize(("culprit", "launcher"), [(0, False), (1, False), (1, True)])
def test_a_rank_raises(run, culprit, launcher):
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
            fault()
            flaky_judge()
        dist.all_reduce(torch.ones(5))  # others
    """
    outcome = run(script, 3, launcher=launcher)
    outcome.assert_reported("raised", [culprit])
    assert (
        outcome.report["headline"] == f"Rank {culprit} raised ConnectionError: Connection reset by the judge\nin row 7"
    )
    assert f"{outcome.line('raise')} in flaky_judge" in outcome.text
    assert re.search(rf"Caused by:\n  {outcome.line('cause')} in flaky_judge\n.*\n  KeyError: 'key'", outcome.text)
    assert f"waits for rank {culprit} in all_reduce(float32[5], SUM)  {outcome.line('others')}" in outcome.text
    assert f"barrier() at {outcome.line('agreed')}" in outcome.text
    assert outcome.output.strip() == f"{outcome.text}\nSaved as {outcome.folder}/fault-report.txt"


def test_the_same_exception_on_every_rank_is_said_once(run):
    outcome = run('dist.barrier()\nfault()\nraise ValueError("no column " + "`prompt`")', 4, launcher=True)
    outcome.assert_reported("raised", [0, 1, 2, 3])
    assert outcome.output.count("no column `prompt`") == 1
    assert "Traceback" not in outcome.output


def test_the_first_of_two_exceptions_is_the_headline(run):
    script = """
        dist.barrier()
        time.sleep(0 if rank else 1.2)
        fault()
        raise (KeyError, ValueError)[rank]
    """
    run(script).assert_reported("raised", [1])


def test_a_rank_that_raises_still_runs_its_exit_handlers_and_flushes(run):
    action = "__import__('atexit').register(print, 'cleaned up'); 1 / 0"
    outcome = run(one_rank_does(action))
    outcome.assert_reported("raised", [1])
    assert outcome.output.endswith("cleaned up\n")


def test_an_exception_on_its_way_through_destroy_process_group(run):
    outcome = run("""
        try:
            fault()
            assert rank == 0, "bad row"
            dist.barrier()
        finally:
            dist.destroy_process_group()
    """)
    outcome.assert_reported("left", [1])
    assert outcome.report["headline"].startswith("Rank 1 raised AssertionError: bad row")


@pytest.mark.parametrize(
    ("action", "culprit", "said"),
    [
        ("sys.exit(3)", 1, "exited with status 3"),
        ("os._exit(0)", 0, "exited with status 0"),
        ("dist.destroy_process_group()", 1, "destroyed the process group"),
        ("raise KeyboardInterrupt", 1, "got a KeyboardInterrupt"),
        ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)", 1, "got a SIGTERM"),
    ],
)
def test_a_rank_leaves(run, action, culprit, said):
    outcome = run(one_rank_does(action, culprit), 3)
    outcome.assert_reported("left", [culprit], left=[culprit])
    assert outcome.report["headline"].startswith(f"Rank {culprit} {said}")
    assert outcome.row(culprit)["line"].endswith(outcome.line("culprit"))
    assert outcome.row(2)["line"].endswith(outcome.line("others"))


@pytest.mark.parametrize(
    "others", ["dist.barrier()", "dist.recv(torch.ones(1), 1)", "dist.irecv(torch.ones(1), 1).wait()"]
)
def test_a_rank_finishes_the_script(run, others):
    outcome = run(one_rank_does("pass", others=others))
    outcome.assert_reported("left", [1], left=[1])
    assert "Rank 1 reached the end of the script" in outcome.text
    assert "Connection closed" not in outcome.output


def test_the_stores_host_is_long_gone_when_it_is_needed(run):
    others = "time.sleep(3); pathlib.Path('fault').touch(); dist.barrier()"
    outcome = run(one_rank_does("pass", 0, others), 3, before="timing.LINGER = 0.2")
    outcome.assert_reported("left", [0], left=[0])


def test_a_failing_exit_is_reported_when_the_launcher_ends_ranks_that_were_not_waiting(run):
    outcome = run(one_rank_does("sys.exit(2)", others="time.sleep(60)"), launcher=True, before="timing.LINGER = 0.2")
    outcome.assert_reported("left", [1])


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
def test_a_rank_is_killed(run, culprit, launcher, others):
    outcome = run(one_rank_does("os.kill(os.getpid(), signal.SIGKILL)", culprit, others), 4, launcher=launcher)
    outcome.assert_reported("lost", [culprit])
    assert "Connection closed" not in outcome.text
    assert "Traceback" not in outcome.output


def test_a_rank_on_another_host_is_killed(run):
    action = "time.sleep(1); pathlib.Path('fault').touch(); os.kill(os.getpid(), signal.SIGKILL)"
    run(one_rank_does(action), 3, before=REMOTE).assert_reported("lost", [1])


def test_the_link_to_the_store_is_cut(run):
    # To its clients, a stopped server is like one behind a cut link: requests go out and nothing comes back.
    script = one_rank_does("os.kill(os.getpid(), signal.SIGSTOP)", 0)
    before = REMOTE + "timing.STORE = 2"
    share = "pids = [None, None]; dist.all_gather_object(pids, os.getpid())\n"
    share += "reaper = rank and __import__('subprocess').Popen(['sh', '-c', f'cat; kill -9 {pids[0]}'], stdin=-1)\n"
    outcome = run(script, before=before, start=INSTALL + INIT + share)
    outcome.assert_reported("store")
    assert outcome.row(1)["line"].endswith(outcome.line("others"))


def test_a_handler_of_sigterm_does_not_hold_up_the_report(run):
    before = "signal.signal(signal.SIGTERM, lambda *_: None)"
    outcome = run(one_rank_does("os.abort()", others="time.sleep(60)"), before=before, launcher=True)
    outcome.assert_reported("lost", [1])


def test_sigterm_to_every_rank_is_no_fault_even_inside_a_collective(run):
    outcome = run("""
        pids = [None, None]
        dist.all_gather_object(pids, os.getpid())
        if rank == 0:
            dist.barrier()
        time.sleep(0.3)
        for pid in pids:
            os.kill(pid, signal.SIGTERM)
        time.sleep(60)
    """)
    assert set(outcome.statuses) <= {128 + signal.SIGTERM, -signal.SIGTERM}
    assert outcome.output == ""


@pytest.mark.parametrize("before", ["", LIKE_NCCL], ids=["gloo", "like nccl"])
def test_a_cycle_through_three_groups(run, before):
    script = """
        groups = [dist.new_group([first, (first + 1) % 3]) for first in range(3)]
        fault()
        dist.all_reduce(torch.ones(1), group=groups[rank])  # here
    """
    outcome = run(script, 3, before=before + "timing.STANDSTILL = 1")
    outcome.assert_reported("cycle", [0, 1, 2])
    assert [outcome.row(rank)["doing"][:16] for rank in range(3)] == [f"waits for rank {rank}" for rank in (1, 2, 0)]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("dist.recv(x, 1)", "dist.irecv(x, 0).wait()"),
        ("dist.barrier(side, async_op=True).wait()", "model(x).sum().backward()"),
    ],
)
def test_a_cycle_of_two(run, first, second):
    script = f"""
        x, side = torch.ones(1), dist.new_group()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        fault()
        if rank == 0:
            {first}  # first
        {second}  # second
    """
    outcome = run(script)
    outcome.assert_reported("cycle", [0, 1])
    assert outcome.row(0)["line"].endswith(outcome.line("first"))
    assert outcome.row(1)["line"].endswith(outcome.line("second"))


@pytest.mark.parametrize(
    "launch",
    [
        "torch.multiprocessing.start_processes(work, nprocs=2, start_method='fork')",
        "ranks = [multiprocessing.get_context('fork').Process(target=work, args=[r]) for r in (0, 1)]\n"
        "        [it.start() for it in ranks]; [it.join() for it in ranks]; sys.exit(ranks[0].exitcode)",
    ],
    ids=["torch.multiprocessing", "multiprocessing"],
)
def test_ranks_started_by_multiprocessing(run, launch):
    script = f"""
        import multiprocessing
        def work(rank):
            dist.init_process_group("gloo", rank=rank, world_size=2)
            fault()
            assert rank == 0, "bad row"
            dist.barrier()
        {launch}
    """
    outcome = run(script, 1, start=INSTALL)
    assert outcome.statuses == [1]
    assert outcome.report["culprits"] == [1]
    assert "AssertionError: bad row" in outcome.output
