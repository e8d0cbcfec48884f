from dataclasses import replace

import pytest

from benchmarks.guard_scale import CALL, SimulatedJob, measure


@pytest.mark.slow
def test_a_ranks_load_on_the_store_does_not_grow_with_the_ranks():
    few, many = measure(16, 2, rounds=1), measure(1024, 2, rounds=1)
    assert (few.requests, few.check_requests) == (many.requests, many.check_requests) == (2, 1)
    assert many.bytes < 1.1 * few.bytes


def test_a_ranks_load_on_the_store_does_not_grow_with_the_rate_of_collectives():
    slow, fast = measure(16, 1), measure(16, 1000)
    assert slow.requests == fast.requests == 2
    assert fast.bytes < 1.1 * slow.bytes


def test_one_odd_call_among_many_ranks_is_found_in_three_rounds():
    job = SimulatedJob(64)
    job.run_round(50)
    for number, rank in enumerate(job.ranks):
        rank.call(7)
        rank.call(1, replace(CALL, reduce_op="MAX") if number == 37 else CALL)
    faults = job.run_round(50)[0] + job.run_round(50)[0] + job.run_round(0)[0]
    assert faults
    assert all(fault.seq == 58 and 37 in fault.ranks and "reduce ops" in fault.headline for fault in faults)
