import re

import pytest

from tests.guard.jobs import LIKE_NCCL, REMOTE

TRANSPORT_TROUBLE = r"Connection (closed|reset)|Read error|SIGABRT|EnforceNotMet"


def assert_caught_first(outcome, *said):
    outcome.assert_reported("mismatch")
    assert set(outcome.statuses) == {1}
    assert not re.search(TRANSPORT_TROUBLE, outcome.output)
    assert [words for words in said if words not in outcome.text] == [], outcome.text


def test_entropies_of_unequal_length(run):
    outcome = run("""
        entropies = torch.rand((211, 187)[rank])
        fault()
        dist.all_gather([torch.empty_like(entropies) for _ in range(world)], entropies)  # here
    """)
    assert_caught_first(outcome, "float32[211]", "float32[187]", outcome.line("here"))


@pytest.mark.parametrize("before", ["", REMOTE], ids=["one host", "six hosts"])
def test_advantages_reduced_key_by_key_on_six_ranks(run, before):
    sizes = (7744, 7360, 7712, 7328, 7552, 7776)
    script = f"""
        stats = {{"loss": torch.ones(1), "advantages": torch.ones({sizes}[rank])}}
        fault()
        for value in stats.values():
            dist.all_reduce(value)  # here
    """
    outcome = run(script, 6, before=before)
    assert not list(outcome.folder.glob("host */*"))
    assert_caught_first(outcome, outcome.line("here"))
    assert [outcome.row(rank)["call"]["shape"] for rank in range(6)] == [f"[{size}]" for size in sizes]
    agreed = outcome.report["last_agreed"]
    assert (agreed["number"], agreed["call"]["shape"]) == (1, "[1]")


def test_logits_of_unequal_length(run):
    outcome = run("""
        logits = torch.zeros(2, (31, 40)[rank], 16)
        fault()
        dist.all_gather_into_tensor(torch.empty(4, *logits.shape[1:]), logits)  # here
    """)
    assert_caught_first(outcome, "[2, 31, 16]", "[2, 40, 16]", outcome.line("here"))


def test_a_scalar_on_six_ranks_and_a_vector_on_two(run):
    script = """
        correct = torch.zeros(8 if rank in (3, 7) else (), dtype=torch.long)
        fault()
        dist.all_gather([torch.empty_like(correct) for _ in range(world)], correct)  # here
    """
    outcome = run(script, 8, launcher=True)
    assert_caught_first(outcome)
    assert outcome.report["culprits"] == [3, 7]
    assert re.search(rf"0-2, 4-6 +all_gather\(int64\[\]\) +{outcome.line('here')}\n", outcome.text)
    assert re.search(rf"3, 7 +all_gather\(int64\[8\]\) +{outcome.line('here')}\n", outcome.text)


@pytest.mark.parametrize(
    ("call", "said"),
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
def test_every_aspect_is_compared(run, call, said):
    outcome = run(f"x = torch.ones(6)\nfault()\n{call}  # here\nprint('went on')")
    assert_caught_first(outcome, *said, outcome.line("here"))
    assert "went on" not in outcome.output


def test_a_subgroup_names_global_ranks(run):
    script = """
        group = dist.new_group([1, 2])
        fault()
        if rank:
            dist.broadcast(torch.ones(1), src=rank, group=group)
        dist.barrier()
    """
    outcome = run(script, 3)
    assert_caught_first(outcome, "root 1", "root 2", "waits for ranks 1-2 in barrier()")


def test_the_reducer_of_ddp_is_seen(run):
    outcome = run("""
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
        fault()
        if rank == 0:
            model(torch.ones(1, 4)).sum().backward()  # backward
        dist.all_reduce(torch.ones(1))  # metric
    """)
    assert_caught_first(outcome, "float32[10]", outcome.line("backward"), outcome.line("metric"))


def test_fsdp2_and_dtensor_are_seen(run):
    outcome = run("""
        from torch.distributed.fsdp import fully_shard
        model = fully_shard(torch.nn.Linear(4, 2), mesh=dist.init_device_mesh("cpu", (2,)))
        fault()
        if rank == 0:
            model.weight.full_tensor()  # dtensor
        model(torch.ones(1, 4))  # fsdp
    """)
    assert_caught_first(outcome, outcome.line("dtensor"), outcome.line("fsdp"))


@pytest.mark.parametrize("before", ["", LIKE_NCCL], ids=["gloo", "like nccl"])
def test_exchanges_with_different_labels(run, before):
    script = """
        fault()
        with guard.exchange("merge statistics" if rank else "accelerator.gather"):
            dist.all_reduce(torch.ones(3))  # here
        print("went on")
    """
    outcome = run(script, before=before)
    assert_caught_first(outcome, '"merge statistics"', '"accelerator.gather"', outcome.line("here"))
    assert "went on" not in outcome.output


@pytest.mark.parametrize("then", ["while True: dist.all_reduce(torch.ones(2))", "pass"])
def test_the_watchdog_finds_the_first_call_that_differed(run, then):
    script = f"""
        x = torch.ones(2)
        for step in range(100):
            fault() if step == 40 else None
            dist.all_reduce(x.int() if step >= 40 and rank == 2 else x)  # here
        {then}
    """
    outcome = run(script, 4, before=LIKE_NCCL)
    outcome.assert_reported("mismatch", [2], left=[0])
    assert outcome.row(2)["call"]["dtype"] == "int32"
    assert outcome.line("here") in outcome.text
    assert outcome.report["last_agreed"]["number"] == 40


def test_a_mismatch_that_blocks_is_found_by_the_watchdog(run):
    script = """
        dist.barrier()
        fault()
        dist.all_reduce(torch.ones(2)) if rank else dist.barrier()
    """
    outcome = run(script, before=LIKE_NCCL)
    assert_caught_first(outcome, "different collectives")


TWO_LINES = """
    fault()
    for _ in range(3):
        if rank == 0:
            dist.all_reduce(torch.ones(1))  # loss
        else:
            dist.all_reduce(torch.ones(1))  # accuracy
"""


@pytest.mark.parametrize("before", ["", LIKE_NCCL], ids=["gloo", "like nccl"])
def test_reducing_from_different_lines_is_one_warning(run, before):
    outcome = run(TWO_LINES, 3, before=before)
    assert outcome.statuses == [0, 0, 0]
    assert outcome.output.count("warning") == 1
    assert outcome.line("loss") in outcome.output
    assert outcome.line("accuracy") in outcome.output


@pytest.mark.parametrize("before", ["", LIKE_NCCL], ids=["gloo", "like nccl"])
def test_reducing_from_different_lines_is_a_fault_when_strict(run, before):
    outcome = run(TWO_LINES, before=before + "guard.install(strict=True)")
    assert_caught_first(outcome, "different lines", outcome.line("loss"), outcome.line("accuracy"))
