import pickle
import subprocess
import sys

import pytest

from abreast import InputError, rewards
from abreast.rewards import grader
from tests import runs, tiny


def plain(text):
    return text


def chat(text):
    return [{"role": "assistant", "content": text}]


def in_parts(text):
    return chat([{"type": "text", "text": text[:3]}, {"type": "text", "text": text[3:]}])


def after_a_tool(text):
    return [{"role": "assistant", "content": None}, {"role": "tool", "content": r"\boxed{7}"}, *chat(text)]


@pytest.fixture(params=[plain, chat, in_parts, after_a_tool])
def completions(request):
    return lambda *texts: [request.param(text) for text in texts]


@pytest.mark.slow
def test_accuracy_compares_marked_answers_by_their_value(completions):
    cases = [
        (r"So it is \boxed{0.5}.", r"\frac{1}{2}", 1),
        (r"\boxed{\frac{1}{3}}", r"\frac{1}{2}", 0),
        (r"\boxed{18 \text{ cm}}", 18, 1),
        ("Perhaps 17, 18 or 19", "18", 0),
        (r"\boxed{3}", ["2", "3"], 1),
        (r"\boxed{3}", "no idea", None),
        (r"\boxed{3}", None, None),
    ]
    texts, solutions, expected = zip(*cases, strict=True)
    extra = {}
    assert rewards.accuracy_reward(completions(*texts), solutions, extra.__setitem__, prompts=texts) == list(expected)
    assert (extra["answer_parsed"][3], extra["gold_parsed"][5]) == ("[unparseable]", "[unparseable]")


@pytest.mark.slow
def test_only_the_answer_after_the_reasoning_counts(completions):
    texts = completions(
        r"\boxed{1}</think>\boxed{2}", r"\boxed{2}</think>\boxed{1}", r"<think>\boxed{2}", r"END \boxed{2}"
    )
    assert rewards.reasoning_accuracy_reward(texts, ["2"] * 4) == [1, 0, 0, 0]
    assert rewards.reasoning_accuracy_reward(texts, ["2"] * 4, ["END", "</think>"]) == [1, 0, 0, 1]


@pytest.mark.slow
def test_the_cosine_schedule_favours_short_right_and_long_wrong_answers():
    reward, ids = rewards.get_cosine_scaled_reward(6), [[0] * length for length in (0, 2, 6, 12)]
    assert reward([r"\boxed{1}"] * 4, ["1"] * 4, ids) == pytest.approx([1, 0.875, 0.5, 0.5])
    assert reward([r"\boxed{1}"] * 4, ["2", "2", "2", ""], ids) == pytest.approx([-1, -0.875, -0.5, None])


@pytest.mark.slow
def test_an_answer_that_times_out_gets_zero_and_the_next_is_graded(monkeypatch, caplog):
    monkeypatch.setattr(grader, "SECONDS_PER_ANSWER", 1.5)
    assert rewards.accuracy_reward([r"\boxed{9^{9^{9^{9}}}}", r"\boxed{4}"], ["4", "4"]) == [0, 1]
    assert "took over 1.5 s" in caplog.text


def test_a_missing_math_verify_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(InputError, match=r"Install abreast\[math\]"):
        rewards.accuracy_reward(["1"], ["1"])


def test_exact_match_ignores_only_the_space_around(completions):
    texts = completions(" Paris\n", "paris", "7", "7", "007", "Rome", "Oslo", "", "nan")
    solutions = ["Paris", "Paris", 7, 7.0, "7", ["Roma", "Rome"], chat("Oslo"), "", float("nan")]
    assert rewards.exact_match_reward(texts, solutions) == [1, 0, 1, 1, 0, 1, 1, None, None]


def test_think_format_needs_one_opening_tag_at_the_start_and_a_closing_tag(completions):
    texts = completions(
        "<think>a\nb</think>\nc", "<think></think>", " <think></think>", "<think>a", "<think></think><think>"
    )
    assert rewards.think_format_reward(texts) == [1, 1, 0, 0, 0]


def test_a_pattern_is_searched_for_or_picks_out_the_answer(completions):
    texts = completions("#### 1, or rather #### 2", "#### 3", "2")
    assert rewards.get_regex_reward(r"#### \d")(texts) == [1, 1, 0]
    assert rewards.get_regex_reward(r"#### (\d)", "answer")(texts, answer=[2, 2, 2]) == [1, 0, 0]
    assert rewards.get_regex_reward(r"\d", "answer")(texts, answer=[2, None, 2]) == [1, None, 1]


def test_the_penalties_for_repetition_and_length():
    repetition = rewards.get_repetition_penalty_reward(2, -2.0)
    assert repetition([[], [1], [1, 2, 3], [1, 2, 1, 2, 1], [4] * 5]) == [0, 0, 0, -1, -1.5]
    ids = [[0] * length for length in (6, 7, 10, 11)]
    assert rewards.get_soft_overlong_punishment(10, 4)(ids) == [0, -0.25, -1, -1]
    assert rewards.get_soft_overlong_punishment(10, 0)(ids) == [0, 0, 0, -1]


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: rewards.get_regex_reward("(a"), r"pattern='\(a' is not a regular expression"),
        (lambda: rewards.get_regex_reward("a", "answer")(["a"], Answer=["a"]), "column 'answer', but got only Answer"),
        (lambda: rewards.get_cosine_scaled_reward(0), "max_len=0"),
        (lambda: rewards.get_repetition_penalty_reward(0), "ngram_size=0"),
        (lambda: rewards.get_repetition_penalty_reward(max_penalty=1), "max_penalty=1"),
        (lambda: rewards.get_soft_overlong_punishment(10, -1), "soft_punish_cache=-1"),
    ],
)
def test_a_bad_setting_is_named(call, named):
    with pytest.raises(InputError, match=named):
        call()


@pytest.mark.slow
def test_a_trainer_logs_each_under_its_name():
    functions = [
        rewards.accuracy_reward,
        rewards.exact_match_reward,
        rewards.think_format_reward,
        rewards.get_cosine_scaled_reward(10),
        rewards.get_regex_reward("", name="anything"),
        rewards.get_repetition_penalty_reward(),
        rewards.get_soft_overlong_punishment(10, 5),
    ]
    rows = [{**row, "solution": "1"} for row in tiny.prompts(2)]
    entry = runs.outcome(runs.grpo(rows, None, {"reward_funcs": pickle.loads(pickle.dumps(functions))})).history[0]
    assert [name.split("/")[1] for name in entry if name.startswith("rewards/") and name.endswith("/mean")] == [
        "accuracy_reward",
        "exact_match_reward",
        "think_format_reward",
        "cosine_scaled_reward",
        "anything",
        "repetition_penalty_reward",
        "soft_overlong_punishment_reward",
    ]
    assert (entry["rewards/anything/mean"], entry["rewards/accuracy_reward/mean"]) == (1, 0)


@pytest.mark.slow
def test_importing_rewards_loads_no_heavy_library():
    code = "import sys, abreast.rewards; print(*{'torch', 'sympy', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"
