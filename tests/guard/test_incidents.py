"""The mismatched collectives that have hung real training runs."""

import re

import pytest

from tests.guard.jobs import ONE_HOST_PER_RANK


def test_gathering_entropies_of_unequal_length_is_reported(run):
    result = run("""
        entropies = torch.rand((211, 187)[rank])
        mark_fault()
        dist.all_gather([torch.empty_like(entropies) for _ in range(world)], entropies)  # here
    """)
    result.assert_mismatch("float32[211]", "float32[187]", result.line("here"))


@pytest.mark.parametrize("before", ["", ONE_HOST_PER_RANK], ids=["one host", "six hosts"])
def test_reducing_advantages_of_unequal_length_is_reported(run, before):
    sizes = (7744, 7360, 7712, 7328, 7552, 7776)
    script = f"""
        stats = {{"loss": torch.ones(1), "advantages": torch.ones({sizes}[rank])}}
        mark_fault()
        for value in stats.values():
            dist.all_reduce(value)  # here
    """
    result = run(script, 6, before=before)
    assert not list(result.folder.glob("host */*"))
    result.assert_mismatch(result.line("here"))
    assert [result.row(rank)["call"]["shape"] for rank in range(6)] == [f"[{size}]" for size in sizes]
    agreed = result.report["last_agreed"]
    assert (agreed["number"], agreed["call"]["shape"]) == (1, "[1]")


def test_gathering_logits_of_unequal_length_is_reported(run):
    result = run("""
        logits = torch.zeros(2, (31, 40)[rank], 16)
        mark_fault()
        dist.all_gather_into_tensor(torch.empty(4, *logits.shape[1:]), logits)  # here
    """)
    result.assert_mismatch("[2, 31, 16]", "[2, 40, 16]", result.line("here"))


def test_gathering_a_scalar_on_six_ranks_and_a_vector_on_two_blames_the_two(run):
    script = """
        correct = torch.zeros(8 if rank in (3, 7) else (), dtype=torch.long)
        mark_fault()
        dist.all_gather([torch.empty_like(correct) for _ in range(world)], correct)  # here
    """
    result = run(script, 8, launcher=True)
    result.assert_mismatch()
    assert result.report["culprits"] == [3, 7]
    assert re.search(rf"0-2, 4-6 +all_gather\(int64\[\]\) +{result.line('here')}\n", result.text)
    assert re.search(rf"3, 7 +all_gather\(int64\[8\]\) +{result.line('here')}\n", result.text)
