import itertools
import json
import math
from pathlib import Path

import numpy as np
import pytest

from abreast import InputError
from abreast.trained import Estimate, evaluate, evaluate_tasks
from abreast.trained.results import estimate_mean, estimate_share, pass_at_k
from tests import runs, tiny
from tests.processes import on_ranks, refusal_on_ranks

SAMPLING = {"num_generations": 4, "max_completion_length": 10, "use_cpu": True}


def trained_run():
    trainer = runs.grpo(None, tiny.saved(tiny.model(), "base"), {"eval_dataset": tiny.prompts(5)}, max_steps=1)
    before = trainer.evaluate()["eval_reward"]
    trainer.train()
    trainer.save_model()
    return before, trainer.evaluate()["eval_reward"]


def samples(folder):
    return [json.loads(line) for line in Path(folder, "samples.jsonl").read_text().splitlines()]


def test_it_scores_as_the_trainers_evaluation_did_before_and_after():
    before, after = trained_run()
    result = evaluate("out", tiny.prompts(5), runs.varied_reward, pass_threshold=1.6, **SAMPLING)
    reward = result.scores["reward"]
    assert (reward.model.mean, reward.base.mean) == pytest.approx((after, before))
    assert reward.difference.low < reward.difference.mean == pytest.approx(after - before) != 0
    assert (result.base_model, result.output_dir) == ("base", Path("out/eval-1"))

    lines = samples(result.output_dir)
    assert [line["model"] for line in lines] == (["trained"] * 4 + ["base"] * 4) * 5
    passes = np.array([line["reward"] >= 1.6 for line in lines if line["model"] == "trained"]).reshape(5, 4)
    assert 0 < result.scores["pass@1"].model.mean == pytest.approx(passes.mean())
    assert result.scores["pass@4"].model.mean == pytest.approx(passes.any(1).mean())
    assert evaluate("out", tiny.prompts(1), runs.varied_reward, **SAMPLING).output_dir == Path("out/eval-2")


def test_a_model_differs_from_itself_by_nothing_and_unscored_completions_are_left_out():
    def odd_rows(number, **_):
        return [float(n) if n % 2 else None for n in number]

    model = tiny.saved(tiny.model(), "model")
    rewards, settings = [runs.varied_reward, odd_rows], {**SAMPLING, "num_generations": 1}
    scores = evaluate(model, iter(tiny.prompts(5)), rewards, base_model=model, **settings).scores
    assert scores["rewards/odd_rows"].model.mean == 2
    assert {score.difference for score in scores.values()} == {Estimate(0, 0, 0)}


@pytest.mark.slow
def test_any_number_of_processes_give_the_same_result_and_the_same_refusal():
    def work(folder):
        return evaluate("out", tiny.prompts(2), runs.varied_reward, output_dir=folder, **SAMPLING)

    trained_run()
    assert on_ranks(3, lambda: work("three")) == [work("one")] * 3
    assert samples("three") == samples("one")
    assert "one exists already" in refusal_on_ranks(2, lambda: work("one"))


def test_a_failure_leaves_no_folder_and_a_missing_base_is_an_error_only_if_asked_for(caplog):
    model, rows = tiny.saved(tiny.model(), "model"), tiny.prompts(2)
    with pytest.raises(InputError, match="row 0"):
        evaluate(model, rows, lambda completions, **_: [math.inf] * len(completions), **SAMPLING)
    assert not Path("model/eval-1").exists() and "does not name its base" in caplog.text
    with pytest.raises(InputError, match="does not name its base"):
        evaluate(model, rows, runs.varied_reward, compare=True)
    with pytest.raises(InputError, match="learning_rate is not a setting of an evaluation"):
        evaluate(model, rows, runs.varied_reward, learning_rate=1.0)


def test_pass_at_k_is_the_share_of_subsets_that_pass():
    rewards = np.array([[0, 1, 0, 0.5, 2], [0, 0, 0, 0, 0], [1, np.nan, np.nan, 0, 0]])
    for k in (1, 2, 3):
        expected = [np.mean([max(some) >= 1 for some in itertools.combinations(r[~np.isnan(r)], k)]) for r in rewards]
        assert pass_at_k(rewards, 1, k) == pytest.approx(expected)
    assert math.isnan(pass_at_k(rewards, 1, 4)[2])


def test_the_intervals_are_those_of_the_textbook():
    values = np.random.default_rng(1).normal(3, 2, 400)
    mean, radius = estimate_mean(values), 1.96 * values.std() / 20
    assert (mean.low, mean.high) == pytest.approx((values.mean() - radius, values.mean() + radius), abs=radius / 10)
    share, none = estimate_share(np.repeat([1.0, 0.0], [8, 2])), estimate_share(np.zeros(10))
    assert (share.low, share.high, none.low, none.high) == pytest.approx((0.4902, 0.9433, 0, 0.2775), abs=1e-4)


@pytest.mark.slow
def test_lm_eval_scores_a_task_of_ones_own_as_the_models_log_probs_say(tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    rows = [{"text": row["prompt"], "choices": ["cat", "mat"], "label": 0} for row in tiny.prompts(12)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("tasks").mkdir()
    data = {"data_files": {"test": "rows.jsonl"}, "cache_dir": str(tmp_path / "cache")}
    task = {"task": "mine", "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    task |= {"output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "label"}
    Path("tasks/mine.yaml").write_text(json.dumps(task))

    def accuracy(model):
        def likelihood(text):
            ids = tiny.tokenizer().encode(text)
            return tiny.log_probs(model, ids)[range(len(ids) - 1), ids[1:]].sum().item()

        return np.mean([likelihood(f"{row['text']} cat") > likelihood(f"{row['text']} mat") for row in rows])

    model, base = tiny.model(seed=1), tiny.model()
    result = evaluate_tasks(
        tiny.saved(model, "run"), ["mine"], include_path="tasks", base_model=tiny.saved(base, "base")
    )
    score = result.scores["mine/acc"]
    assert (score.model.mean, score.base.mean) == pytest.approx((accuracy(model), accuracy(base)))
    assert len(json.loads(Path("run/eval-1/lm-eval.json").read_text())["samples"]["mine"]) == 12
