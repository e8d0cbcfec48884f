import pytest

from benchmarks import campaign


@pytest.mark.slow
@pytest.mark.parametrize("number", [2, 3])
def test_a_slice_of_the_campaign(number):
    """`run_job` raises on a hang, or on other weights than the undisturbed run's."""
    assert sum(campaign.run_job(number, most_starts=4)["faults"].values()) >= 3
