import asyncio
import contextlib
import functools
import math

import numpy as np
import pytest
import torch

from abreast import InputError
from abreast.rollout.reward_model import RewardModel
from abreast.rollout.rewards import RewardBatch, RewardManager
from abreast.rollout.sources import parse_rollouts
from tests import tiny


def score(*functions):
    columns = {"prompts": ["p", "q"], "completions": ["a", "bb"], "completion_ids": [[1], [2, 2]], "answer": [3, 4]}
    manager = RewardManager(list(functions), lambda _: contextlib.nullcontext())
    with RewardBatch(manager, [17, 40], "state", overlap=False) as batch:
        batch.submit(0, columns)
        return batch.result()


@pytest.mark.parametrize(
    "result", [[1, 0], (True, False), np.array([1.0, 0]), torch.tensor([1, 0]), [torch.tensor(1.0), np.float32(0)]]
)
def test_numbers_of_any_kind_are_rewards(result):
    assert score(lambda **_: result).rewards.tolist() == [[1], [0]]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([1.0, math.nan], "returned nan for a completion of row 40"),
        ([math.inf, 0], "returned inf for a completion of row 17"),
        ([0, 2**2000], "returned a number of 2,001 bits for a completion of row 40"),
        ([1, "2"], "returned '2' for a completion of row 40"),
        ([[1, 2], 0], r"returned \[1, 2\] for a completion of row 17"),
        ([1.0], "returned 1 rewards for the 2 completions of row 17, 40"),
        (1.0, "returned a float"),
        (None, "returned a NoneType"),
        ({"a": 1, "b": 2}, "returned a dict"),
    ],
)
def test_an_invalid_reward_names_the_function_and_the_row(result, message):
    def grader(**_):
        return result

    with pytest.raises(InputError, match=f"grader {message}"):
        score(grader)


def test_async_functions_run_at_the_same_time():
    first_in, second_in = asyncio.Event(), asyncio.Event()

    async def meet(started, other, value, **_):
        started.set()
        await asyncio.wait_for(other.wait(), 20)
        return [value, None]

    result = score(
        functools.partial(meet, first_in, second_in, 1),
        lambda answer: answer,
        functools.partial(meet, second_in, first_in, 2),
    )
    np.testing.assert_equal(result.rewards, [[1, 3, 2], [np.nan, 4, np.nan]])


def test_functions_with_the_same_name_are_numbered():
    assert RewardManager([lambda: 0, len, lambda: 1], None).names == ["<lambda>", "len", "<lambda>_2"]


def test_editing_an_argument_does_not_affect_the_next_function():
    def editor(completion_ids, **_):
        completion_ids[1].clear()
        return [0, 0]

    assert score(editor, lambda completion_ids: map(len, completion_ids)).rewards[:, 1].tolist() == [1, 2]


def test_a_missing_column_lists_the_available_ones():
    with pytest.raises(InputError, match=r"'solution'.*prompts, completions, completion_ids, answer"):
        score(lambda solution, **_: solution)


@pytest.mark.parametrize("conversational", [False, True])
def test_a_reward_model_scores_each_text_as_it_would_alone(conversational):
    model, tokenizer, rows = tiny.scorer(), tiny.tokenizer(), tiny.answers(5)
    prompts, completions = (
        [row[side] if conversational else row[side][0]["content"] for row in rows] for side in rows[0]
    )
    joined = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
    texts = tokenizer.apply_chat_template(joined, tokenize=False) if conversational else joined
    expected = [model(**tokenizer(text, return_tensors="pt")).logits.item() for text in texts]
    assert RewardModel(model, tokenizer, 3, {})(prompts, completions) == pytest.approx(expected, abs=1e-5)
    tokenizer.pad_token = None
    assert RewardModel(model, tokenizer, 3, {})(prompts, completions) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"completion_ids": [[1]]}, "'completion_ids' must have one entry for each of the 2 prompts"),
        ({"completion_ids": [[1], [500]]}, "row 9: field 'completion_ids' has the token 500"),
        ({"prompt_ids": [[], [1]]}, "row 4: field 'prompt_ids' is empty"),
        ({"env_mask": [[1], [1]]}, "row 9: field 'env_mask' has 1 entries for 2 tokens"),
        ({"logprobs": [[0.0], [0.0]]}, "row 9: field 'logprobs' has 1 entries for 2 tokens"),
    ],
)
def test_bad_rollouts_name_the_field_and_the_row(change, message):
    output = {"prompt_ids": [[5], [6]], "completion_ids": [[7], [8, 0]], "logprobs": None, **change}
    with pytest.raises(InputError, match=message):
        parse_rollouts(output, [4, 9], {0}, 100)
