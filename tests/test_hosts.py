"""Real torchrun jobs on two hosts, with unequal numbers of processes."""

import json
import pickle
import time
from pathlib import Path

import pytest

from abreast import ranks
from tests import runs, tiny
from tests.hosts import ADDRESSES, Cluster
from tests.processes import on_ranks

pytestmark = pytest.mark.slow

EXIT_TIMEOUT = 30  # seconds from a fault to the exit of every process on the surviving hosts
RUN_TIMEOUT = 150  # seconds for a job to start and run


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as new_cluster:
        yield new_cluster


def create_trainer(output_dir, **arguments):
    saving = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 3}
    config = {"max_steps": 5, "beta": 0.1, "optim": "adamw_torch", "learning_rate": 0.01, "full_determinism": True}
    arguments = {"eval_dataset": tiny.prompts(3, seed=1), **arguments}
    return runs.grpo(tiny.prompts(12), None, arguments, output_dir=str(output_dir), **saving, **config)


def fingerprint(outcome):
    return runs.digest(outcome.end), outcome.history


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """The fingerprint of the run on one process."""
    folder = tmp_path_factory.mktemp("single-process")
    return on_ranks(1, lambda: fingerprint(runs.outcome(create_trainer(folder))))[0]


def job(shared, *, pause_at=None, **options):
    """Each rank saves its fingerprint in `shared`. At step `pause_at`, all wait until the file `go` appears there."""

    def pause(state, _):
        if state.global_step == pause_at:
            (shared / "paused").touch()
            wait_for(shared / "go")

    def work():
        outcome = runs.outcome(create_trainer(shared / "out", callbacks=[runs.On(step_begin=pause)]), **options)
        (shared / f"{ranks.rank()}.outcome").write_bytes(pickle.dumps(fingerprint(outcome)))

    return work


def wait_for(path):
    deadline = time.monotonic() + RUN_TIMEOUT
    while not path.exists():
        assert time.monotonic() < deadline, f"{path} never appeared"
        time.sleep(0.05)


def wait_for_fingerprints(shared, hosts):
    deadline = time.monotonic() + RUN_TIMEOUT
    for host in hosts:
        assert host.wait(deadline) == 0, host.output
        assert "abreast.guard" not in host.output
    return [pickle.loads(path.read_bytes()) for path in shared.glob("*.outcome")]


def break_after_step_3(cluster, counts, *faults):
    """Start a job, and call `faults` between steps 3 and 4. Returns the time by which the survivors must exit."""
    cluster.launch(job(cluster.shared, pause_at=3), counts)
    wait_for(cluster.shared / "paused")
    for fault in faults:
        fault()
    (cluster.shared / "go").touch()
    return time.monotonic() + EXIT_TIMEOUT


def saved_report(cluster):
    return json.loads((cluster.shared / "out/fault-report.json").read_text())


def assert_resumes_on(host, cluster, expected):
    host.launch(job(cluster.shared, resume_from_checkpoint=True), "--nproc-per-node=2", "--master-port=29501")
    assert wait_for_fingerprints(cluster.shared, [host]) == [expected] * 2
    assert "after step 3" in host.output  # which a survivor has saved
    lines = [json.loads(line) for line in (cluster.shared / "out/metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines if "loss" in line] == [1, 2, 3, 4, 5]


def test_two_hosts_match_one_process_bit_for_bit(cluster, expected):
    cluster.launch(job(cluster.shared), (1, 2), forked=False)
    assert wait_for_fingerprints(cluster.shared, cluster.hosts) == [expected] * 3


def test_a_cut_link_ends_both_sides_and_the_fuller_report_is_kept(cluster):
    deadline = break_after_step_3(cluster, (1, 3), cluster.second.unplug)
    assert [host.wait(deadline) for host in cluster.hosts] == [1, 1]
    assert [host.output.count("Likely cause") for host in cluster.hosts] == [1, 1]
    assert "Look at ranks 1-3 on second." in cluster.first.output
    assert f"The host that keeps it, {ADDRESSES[0]}, is gone" in cluster.second.output
    report = saved_report(cluster)
    assert (report["kind"], report["culprits"], report["hosts"]) == ("lost", [1, 2, 3], {"first": "0", "second": "1-3"})


def test_losing_the_second_host_ends_the_job_and_it_resumes_on_the_first(cluster, expected):
    deadline = break_after_step_3(cluster, (2, 1), cluster.second.kill)
    assert cluster.first.wait(deadline) == 1
    assert (saved_report(cluster)["kind"], saved_report(cluster)["culprits"]) == ("lost", [2])
    assert_resumes_on(cluster.first, cluster, expected)


def test_losing_the_host_with_rank_0_and_the_store_ends_the_job_and_it_resumes_on_the_second(cluster, expected):
    deadline = break_after_step_3(cluster, (1, 2), cluster.first.kill)
    assert cluster.second.wait(deadline) == 1
    report = saved_report(cluster)
    assert (report["kind"], cluster.second.output.count("Likely cause")) == ("store", 1)
    assert [row["doing"] for row in report["rows"] if 0 in row["ranks"]] == ["not heard from"]
    assert_resumes_on(cluster.second, cluster, expected)


def test_an_elastic_job_goes_on_without_a_host_and_takes_it_back(cluster, expected):
    shared = cluster.shared

    def pause(state, _):
        """Steps 2 and 4 each wait until the number of hosts has changed."""
        if ranks.rank() == 0:
            with (shared / "sizes").open("a") as file:
                file.write(f"{state.global_step}:{ranks.size()} ")
        if (state.global_step, ranks.size()) in ((1, 3), (3, 2)):
            (shared / f"paused-{state.global_step}").touch()
            wait_for(shared / f"go-{state.global_step}")

    def work():
        outcome = runs.outcome(create_trainer(shared / "out", callbacks=[runs.On(step_begin=pause)]))
        (shared / f"{ranks.rank()}.outcome").write_bytes(pickle.dumps(fingerprint(outcome)))

    def launch(host, count):
        address, waits = ADDRESSES[host is cluster.second], "keep_alive_interval=1,keep_alive_max_attempt=10"
        last_call = 5 if (shared / "paused-1").exists() else 20
        flags = f"""--nnodes=1:2 --max-restarts=2 --nproc-per-node={count} --rdzv-backend=c10d --rdzv-id=job
            --rdzv-endpoint={ADDRESSES[0]}:29400 --local-addr={address}
            --rdzv-conf=is_host={host is cluster.first},last_call_timeout={last_call},{waits}"""
        host.launch(work, *flags.split(), TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")

    launch(cluster.first, 2)
    launch(cluster.second, 1)
    wait_for(shared / "paused-1")
    cluster.second.kill()
    (shared / "go-1").touch()
    wait_for(shared / "paused-3")
    signals = cluster.first.output.count("Closing process")
    launch(cluster.second, 1)
    deadline = time.monotonic() + RUN_TIMEOUT
    while cluster.first.output.count("Closing process") <= signals and time.monotonic() < deadline:
        time.sleep(0.1)
    (shared / "go-3").touch()
    assert [host.wait(deadline) for host in cluster.hosts] == [0, 0], cluster.first.output + cluster.second.output
    assert [pickle.loads(path.read_bytes()) for path in shared.glob("*.outcome")] == [expected] * 3
    assert (shared / "sizes").read_text().split() == ["0:3", "1:3", "1:2", "2:2", "3:2", "3:3", "4:3"]


def test_a_schedulers_sigterm_saves_the_last_step_without_a_fault_report(cluster):
    def signal_both():
        cluster.first.terminate()
        cluster.second.terminate()
        time.sleep(1)  # for torchrun to pass it on, before the ranks go on

    deadline = break_after_step_3(cluster, (1, 2), signal_both)
    assert all(host.wait(deadline) for host in cluster.hosts)
    saved = sorted(path.name for path in (cluster.shared / "out").iterdir())
    assert saved == [".abreast-run.json", "checkpoint-2", "checkpoint-3", "metrics.jsonl"], (
        cluster.first.output + cluster.second.output
    )


def test_a_checkpoint_that_one_host_cannot_see_is_named(cluster):
    def work():
        create_trainer(Path("local")).train()
        create_trainer(Path("local")).train(resume_from_checkpoint="local/checkpoint-2")

    cluster.launch(work, (1, 1))
    assert [host.wait(time.monotonic() + RUN_TIMEOUT) for host in cluster.hosts] == [1, 1]
    assert "local/checkpoint-2 cannot be seen from every rank" in cluster.first.output + cluster.second.output
