"""No false alarms: each of these must end with status 0 and print nothing, even in strict mode."""

import pytest
from torch.distributed import TCPStore

from tests.guard.jobs import INIT, INSTALL, LIKE_NCCL

pytestmark = pytest.mark.slow

STRICT = "guard.install(strict=True)\n" + INIT
GLOO_AND_NCCL = pytest.mark.parametrize("before", ["", LIKE_NCCL], ids=["gloo", "like nccl"])


@GLOO_AND_NCCL
def test_every_kind_of_call_passes(run, before):
    script = """
        x = torch.full((4,), float(rank))
        ahead, behind = (rank + 1) % world, (rank - 1) % world

        inbox = torch.empty(4)
        for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, x, ahead), dist.P2POp(dist.irecv, inbox, behind)]):
            work.wait()
        assert inbox[0] == behind
        dist.send(x, 0) if rank else [dist.recv(inbox) for _ in range(world - 1)]

        sends, gets = [rank + peer for peer in range(world)], [peer + rank for peer in range(world)]
        dist.all_to_all_single(torch.empty(sum(gets)), torch.ones(sum(sends)), gets, sends)
        splits = [[1] * world] * 2 if rank else []
        dist.all_to_all_single(torch.empty(world), torch.ones(world), *splits)

        if rank == 0:
            dist.broadcast(torch.tensor(7.0), src=0)
        else:
            dist.broadcast(inbox[:1], src=0)
            assert inbox[0] == 7

        work = dist.all_reduce(x, async_op=rank == 1)
        work and work.wait()
        assert x[0] == 3
        dist.all_reduce(torch.eye(3)[rank].to_sparse())
        dist.all_reduce(torch.empty(0))
        dist.reduce(x, dst=1)
        dist.gather(x, None if rank else [torch.empty(4) for _ in range(world)])
        dist.scatter(x, None if rank else [torch.ones(4)] * world, src=0)
        dist.monitored_barrier()

        objects = [None] * world
        dist.all_gather_object(objects, "x" * 100 * rank)
        dist.broadcast_object_list(objects, src=2)
        dist.gather_object(rank * [rank], None if rank else objects)
        dist.scatter_object_list([None], [1, "two", [3]], src=1)

        for pair in ([0, 1], [1, 2], [0, 2]):
            group = dist.new_group(pair)
            for _ in range(sum(pair) if rank in pair else 0):
                dist.all_reduce(torch.ones(sum(pair)), group=group)

        if rank:
            with guard.exchange("save"):
                dist.all_reduce(x)
        else:
            with guard.exchange("save"):
                dist.all_reduce(x)
        time.sleep(1.2)
    """
    run(script, 3, before=before, start=STRICT).assert_healthy()


@GLOO_AND_NCCL
def test_async_calls_do_not_wait_for_peers(run, before):
    script = """
        groups = [dist.new_group(), dist.new_group()]
        while rank and not pathlib.Path("issued").exists():
            time.sleep(0.05)
        def start(group):
            return [dist.all_reduce(torch.ones(1 + n % 3), group=group, async_op=True) for n in range(1100)]
        works = start(groups[rank])
        pathlib.Path("issued").touch()
        time.sleep(1.5)  # each is now ahead of the other, in one of the groups
        works += start(groups[1 - rank])
        [work.wait() for work in works]
    """
    run(script, before=before + "config.STALL_THRESHOLD = 0.5").assert_healthy()


def test_waiting_for_a_slow_third_rank_while_async_calls_cross_is_no_cycle(run):
    script = """
        groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
        def start(group):
            return dist.barrier(groups[group], async_op=True)
        if rank == 2:
            time.sleep(4)
            dist.send(torch.ones(1), 0)
            dist.send(torch.ones(1), 1)
        else:
            first = start(rank)
            dist.irecv(torch.ones(1), 2).wait()
            start(1 - rank).wait()
            first.wait()
    """
    run(script, 3, before="config.STALL_THRESHOLD = 0.5").assert_healthy()


def test_a_thread_with_a_group_of_its_own_is_no_cycle(run):
    script = """
        side = dist.new_group()
        saver = threading.Timer(2.5 * rank, lambda: dist.barrier(side))
        saver.start()
        saver.join() if rank == 0 else None
        dist.barrier()
        saver.join()
    """
    run(script, before="config.STALL_THRESHOLD = 0.5").assert_healthy()


def test_uneven_ddp_fsdp2_and_dtensor_pass(run):
    script = """
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Shard, distribute_tensor
        def model():
            return torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 3))

        ddp = torch.nn.parallel.DistributedDataParallel(model())
        with ddp.join():
            for _ in range(2 + 2 * rank):
                ddp(torch.ones(1 + rank, 4)).sum().backward()

        mesh, sharded = dist.init_device_mesh("cpu", (2,)), model()
        for module in (*sharded, sharded):
            fully_shard(module, mesh=mesh)
        for _ in range(2):
            sharded(torch.ones(1 + rank, 4)).sum().backward()
            torch.nn.utils.clip_grad_norm_(sharded.parameters(), 1.0)
        assert distribute_tensor(torch.arange(5.0), mesh, [Shard(0)]).full_tensor().tolist() == [0, 1, 2, 3, 4]
    """
    run(script, start=STRICT).assert_healthy()


def test_torch_compile_sees_nothing_of_the_guard_and_the_guard_sees_its_calls(run):
    script = """
        from torch._dynamo.utils import counters
        def double_and_sum(x):
            x = x * 2
            dist.all_reduce(x)
            return x + 1
        def with_a_break(x):
            dist.all_reduce(x, async_op=True).wait()
            return x + 1
        assert torch.compile(double_and_sum, backend="aot_eager", fullgraph=True)(torch.ones(2)).tolist() == [5, 5]
        assert torch.compile(with_a_break, backend="aot_eager")(torch.ones(2)).tolist() == [3, 3]
        assert counters["frames"]["total"] < 8, counters["frames"]
        mark_fault()
        torch.compile(double_and_sum, backend="aot_eager")(torch.ones(3 + rank))
    """
    result = run(script, start=STRICT)
    result.assert_reported("mismatch")
    assert result.report["last_agreed"]["number"] == 2
    assert result.output.startswith("\nabreast.guard")


@pytest.mark.parametrize("first", [0, 2])
def test_a_rank_that_is_no_longer_needed_may_finish_first(run, first):
    script = f"""
        group = dist.new_group(sorted({{0, 1, 2}} - {{{first}}}))
        if rank != {first}:
            time.sleep(2)
            dist.barrier(group)
    """
    run(script, 3, before="config.EXIT_LINGER = 0.2").assert_healthy()


def test_caught_exceptions_and_forked_workers_are_no_fault(run):
    script = """
        import multiprocessing
        for failure in (lambda: 1 / 0, lambda: sys.exit(2), lambda: dist.broadcast(torch.ones(1), src=5)):
            try:
                with guard.watch("a callback"), guard.exchange("a call"):
                    failure()
            except (Exception, SystemExit):
                pass
        assert len(list(torch.utils.data.DataLoader(range(4), num_workers=1))) == 4
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply_async(time.sleep, [60])
            time.sleep(0.2)
        dist.barrier()
    """
    run(script).assert_healthy()


@pytest.mark.parametrize("launcher", [False, True])
def test_a_second_process_group_is_guarded_afresh(run, launcher):
    script = """
        dist.all_reduce(torch.ones(1))
        store = dist.PrefixStore("again", dist.distributed_c10d._get_default_store())
        dist.destroy_process_group()
        assert not any("watchdog" in thread.name for thread in threading.enumerate())
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
        dist.all_reduce(torch.ones(2))
        mark_fault()
        dist.all_reduce(torch.ones(3 + rank))
    """
    result = run(script, launcher=launcher)
    result.assert_reported("mismatch")
    assert result.report["last_agreed"]["call"]["shape"] == "[2]"


def test_a_restart_on_the_same_store_does_not_see_the_old_fault(fork_server, tmp_path):
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    failed = fork_server.run(tmp_path / "0", "mark_fault()\nassert rank\ndist.barrier()", store=store)
    failed.assert_reported("raised", [0])
    for key in store.list_keys():  # gloo would connect to the addresses of the dead
        if "/cpu/" in key:
            store.delete_key(key)
    fork_server.run(tmp_path / "1", "dist.barrier()\ntime.sleep(1)", store=store).assert_healthy()


def test_a_group_on_a_file_store_is_guarded(run):
    start = INSTALL + 'dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)'
    run("dist.barrier()\nmark_fault()\ndist.all_reduce(torch.ones(1 + rank))", start=start).assert_reported("mismatch")


def test_a_group_that_was_used_before_install_is_guarded(run):
    start = INIT + "dist.barrier()\n" + INSTALL
    run("mark_fault()\ndist.all_reduce(torch.ones(1 + rank))", start=start).assert_reported("mismatch")


def test_installing_at_different_points_is_a_warning(run):
    start = INIT + "rank or guard.install()\ndist.barrier()\n" + INSTALL
    result = run("dist.all_reduce(torch.ones(1))\ntime.sleep(1.2)", start=start)
    assert result.statuses == [0, 0]
    assert result.output.count("Install it before `init_process_group`") == 1


def test_installing_on_one_rank_only_is_harmless(run):
    result = run(
        "dist.barrier()\ntime.sleep(1 + rank * 1.5)",
        start="config.EXIT_LINGER = 0.2\nrank and guard.install()\n" + INIT,
    )
    assert result.statuses == [0, 0]


def test_a_single_process_that_raises_gets_pythons_traceback(run):
    result = run("with guard.watch('a callback'): 1 / 0", 1)
    assert result.statuses == [1]
    assert "Traceback (most recent call last)" in result.output
    assert not list(result.folder.glob("fault-report.*"))


def test_switched_off_it_touches_nothing(run):
    script = """
        with guard.watch("a callback"), guard.exchange(f"label {rank}"):
            guard.advance()
            dist.barrier()
        assert threading.active_count() == 1 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    """
    run(script, env={"ABREAST_GUARD": "0"}).assert_healthy()


def test_it_opens_no_port(run):
    script = """
        def listening():
            mine = {os.readlink(fd) for fd in pathlib.Path("/proc/self/fd").iterdir() if fd.exists()}
            tables = [pathlib.Path("/proc/self/net", name) for name in ("tcp", "tcp6")]
            rows = [row.split() for table in tables if table.exists() for row in table.read_text().splitlines()]
            return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in mine}
        before = listening()
        guard.install()
        dist.barrier()
        assert before and listening() == before
    """
    run(script, start=INIT).assert_healthy()
