"""Ranks whose calls differ."""

import pytest

from tests.guard.jobs import LIKE_NCCL

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("dist.all_reduce(x) if rank else dist.barrier()", ["different collectives", "barrier()"]),
        ("dist.all_reduce(x.int() if rank else x)", ["dtypes", "int32[6]", "float32[6]"]),
        ("dist.all_reduce(x, dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)", ["reduce ops", "MAX", "SUM"]),
        ("dist.broadcast(x, src=rank)", ["roots", "root 0", "root 1"]),
        ("dist.all_reduce(x.view(2 + rank, -1))", ["shapes", "[2, 3]", "[3, 2]"]),
        ("dist.all_reduce(x[rank:], async_op=True).wait()", ["[6]", "[5]"]),
        ("dist.all_to_all_single(x[2 * rank :].clone(), x[2 * rank :])", ["[6]", "[4]"]),
        ("dist.scatter(x[rank:], None if rank else [x, x], src=0)", ["[6]", "[5]"]),
        ("torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2)) if rank else dist.barrier()", ["barrier"]),
    ],
)
def test_every_field_of_a_call_is_compared(run, call, expected):
    result = run(f"x = torch.ones(6)\nmark_fault()\n{call}  # here\nprint('went on')")
    result.assert_mismatch(*expected, result.line("here"))
    assert "went on" not in result.output


def test_a_subgroup_names_global_ranks(run):
    script = """
        group = dist.new_group([1, 2])
        mark_fault()
        if rank:
            dist.broadcast(torch.ones(1), src=rank, group=group)
        dist.barrier()
    """
    result = run(script, 3)
    result.assert_mismatch("root 1", "root 2", "waits for ranks 1-2 in barrier()")


def test_ddp_collectives_are_compared(run):
    result = run("""
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
        mark_fault()
        if rank == 0:
            model(torch.ones(1, 4)).sum().backward()  # backward
        dist.all_reduce(torch.ones(1))  # metric
    """)
    result.assert_mismatch("float32[10]", result.line("backward"), result.line("metric"))


def test_fsdp2_and_dtensor_collectives_are_compared(run):
    result = run("""
        from torch.distributed.fsdp import fully_shard
        model = fully_shard(torch.nn.Linear(4, 2), mesh=dist.init_device_mesh("cpu", (2,)))
        mark_fault()
        if rank == 0:
            model.weight.full_tensor()  # dtensor
        model(torch.ones(1, 4))  # fsdp
    """)
    result.assert_mismatch(result.line("dtensor"), result.line("fsdp"))


@pytest.mark.parametrize("before", ["", LIKE_NCCL], ids=["gloo", "like nccl"])
def test_exchanges_with_different_labels_are_a_mismatch(run, before):
    script = """
        mark_fault()
        with guard.exchange("merge statistics" if rank else "accelerator.gather"):
            dist.all_reduce(torch.ones(3))  # here
        print("went on")
    """
    result = run(script, before=before)
    result.assert_mismatch('"merge statistics"', '"accelerator.gather"', result.line("here"))
    assert "went on" not in result.output


@pytest.mark.parametrize("then", ["while True: dist.all_reduce(torch.ones(2))", "pass"])
def test_the_watchdog_finds_the_first_call_that_differed(run, then):
    script = f"""
        x = torch.ones(2)
        for step in range(100):
            mark_fault() if step == 40 else None
            dist.all_reduce(x.int() if step >= 40 and rank == 2 else x)  # here
        {then}
    """
    result = run(script, 4, before=LIKE_NCCL)
    result.assert_reported("mismatch", [2], left=[0])
    assert result.row(2)["call"]["dtype"] == "int32"
    assert result.line("here") in result.text
    assert result.report["last_agreed"]["number"] == 40


def test_a_mismatch_that_blocks_is_found_by_the_watchdog(run):
    script = """
        dist.barrier()
        mark_fault()
        dist.all_reduce(torch.ones(2)) if rank else dist.barrier()
    """
    result = run(script, before=LIKE_NCCL)
    result.assert_mismatch("different collectives")


TWO_LINES = """
    mark_fault()
    for _ in range(3):
        if rank == 0:
            dist.all_reduce(torch.ones(1))  # loss
        else:
            dist.all_reduce(torch.ones(1))  # accuracy
"""


@pytest.mark.parametrize("before", ["", LIKE_NCCL], ids=["gloo", "like nccl"])
def test_reducing_from_different_lines_is_one_warning(run, before):
    result = run(TWO_LINES, 3, before=before)
    assert result.statuses == [0, 0, 0]
    assert result.output.count("warning") == 1
    assert result.line("loss") in result.output
    assert result.line("accuracy") in result.output


@pytest.mark.parametrize("before", ["", LIKE_NCCL], ids=["gloo", "like nccl"])
def test_reducing_from_different_lines_is_a_fault_when_strict(run, before):
    result = run(TWO_LINES, before=before + "guard.install(strict=True)")
    result.assert_mismatch("different lines", result.line("loss"), result.line("accuracy"))
