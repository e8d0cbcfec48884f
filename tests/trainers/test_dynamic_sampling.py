import json
from pathlib import Path

import datasets
import pytest

from tests import runs, tiny
from tests.processes import on_ranks


def rows(count, every=3):
    return [{**row, "number": n, "useful": n % every == 0} for n, row in enumerate(tiny.prompts(count))]


def reward(completions, useful, **_):
    return [value * counts for value, counts in zip(runs.varied_reward(completions), useful, strict=True)]


def dynamic(data, **config):
    config = {"dynamic_sampling": True, "shuffle_dataset": False, "log_completions": True, **config}
    return runs.grpo(data, None, {"reward_funcs": reward}, **config)


def trained_rows():
    files = sorted(Path("out/completions").iterdir())
    return [[json.loads(line)["row"] for line in file.read_text().splitlines()][::4] for file in files]


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_further_prompts_fill_the_batch_and_are_used_up(kind):
    got = runs.outcome(dynamic(rows(16), kind=kind))
    assert trained_rows() == [[0, 3], [6, 9], [12, 15]]
    assert got.steps("dynamic_sampling/rounds") == [2, 3, 3]
    assert got.steps("frac_reward_zero_std") == pytest.approx([2 / 4, 4 / 6, 4 / 6])


def test_a_batch_is_filled_across_epochs():
    dynamic(rows(3), max_steps=3).train()
    assert trained_rows() == [[0, 0], [0], [0]]  # the later steps start on an epoch's short last batch


def test_without_equal_rewards_the_run_is_the_plain_one():
    plain = runs.outcome(dynamic(rows(6, every=1), dynamic_sampling=False))
    assert runs.digest(runs.outcome(dynamic(rows(6, every=1))).end) == runs.digest(plain.end)


@pytest.mark.parametrize("config", [{}, {"global_batch_size": 1, "generation_batch_size": 8, "beta": 0.1}])
def test_at_the_limit_it_trains_on_what_it_has_and_warns(config, caplog):
    got = runs.outcome(dynamic(rows(8, every=99), max_sampling_rounds=2, **config))
    assert got.steps("dynamic_sampling/filled") == [0.5, 0]
    assert trained_rows() == [[0], [4, 5]]
    assert "Step 1 reached max_sampling_rounds=2 with 1 of 2 groups" in caplog.text
    assert runs.digest(got.start) != runs.digest(got.end)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.slow
def test_the_run_is_the_same_after_a_resume_on_other_ranks(stream):
    def run(**options):
        data = datasets.Dataset.from_list(rows(11)).to_iterable_dataset() if stream else rows(11)
        config = {"max_steps": 6, "num_iterations": 2, "save_strategy": "steps", "save_steps": 3}
        return runs.outcome(dynamic(data, shuffle_dataset=not stream, **config), **options)

    whole = run()
    runs.assert_same(whole, on_ranks(2, lambda: run(resume_from_checkpoint="out/checkpoint-3"))[1])
