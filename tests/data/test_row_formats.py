import json

import pytest

from abreast import InputError
from abreast.cli.methods import METHODS
from abreast.data.columns import STANDARD_COLUMNS, ColumnMapper
from abreast.data.formats import RowFormatter
from abreast.data.rows import LocatedRow
from tests.tiny import turn

QUESTION, ANSWER, OTHER, SYSTEM = turn("user", "Q"), turn("assistant", "A"), turn("assistant", "B"), turn("system", "S")
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]


def convert(method, row, as_chat=None, reward_columns=(), **mapping):
    mapper = ColumnMapper(mapping, STANDARD_COLUMNS.union(reward_columns))
    formatter = RowFormatter(METHODS[method].formats, mapper, as_chat, METHODS[method].optional_columns)
    return formatter(LocatedRow("a.csv, line 2", row))


@pytest.mark.parametrize(
    ("method", "row", "expected"),
    [
        ("sft", {"instruction": "Q", "input": "", "output": "A"}, {"prompt": QUESTION, "completion": ANSWER}),
        ("grpo", {"instruction": "Q", "input": "I", "output": "A"}, {"prompt": turn("user", "Q\n\nI"), "output": "A"}),
        (
            "sft",
            {"instruction": "Q", "output": "A", "system": "S", "history": '[["Q", "B"]]'},
            {"prompt": SYSTEM + QUESTION + OTHER + QUESTION},
        ),
        ("dpo", {"instruction": "Q", "chosen": "A", "rejected": "B"}, {"prompt": QUESTION, "rejected": OTHER}),
        ("sft", {"conversations": SHAREGPT, "system": "S"}, {"conversations": SYSTEM + QUESTION + ANSWER}),
        ("grpo", {"conversations": SHAREGPT}, {"prompt": QUESTION, "completion": ANSWER}),
        ("grpo", {"messages": QUESTION}, {"prompt": QUESTION}),
        ("sft", {"messages": QUESTION + ANSWER, "system": "S"}, {"messages": SYSTEM + QUESTION + ANSWER}),
        ("kto", {"conversations": SHAREGPT, "label": "No"}, {"prompt": QUESTION, "completion": ANSWER, "label": False}),
        (
            "dpo",
            {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": {"from": "gpt", "value": "B"}},
            {"prompt": QUESTION, "chosen": ANSWER, "rejected": OTHER},
        ),
        ("sft", {"messages": json.dumps(QUESTION + ANSWER)}, {"messages": QUESTION + ANSWER}),
        ("sft", {"prompt": repr(QUESTION), "completion": repr(ANSWER)}, {"prompt": QUESTION, "completion": ANSWER}),
        ("sft", {"prompt": "Write a chat", "completion": repr(QUESTION)}, {"completion": repr(QUESTION)}),
        ("sft", {"input_ids": "[5, 6]", "labels": "[-100, 6]"}, {"input_ids": [5, 6], "labels": [-100, 6]}),
        ("reward", {"chosen": "A", "rejected": "B", "margin": "0,250"}, {"margin": 0.25}),
        ("grpo", {"Prompt ": "Q", "label": "007", "margin": "wide"}, {"prompt": "Q", "label": "007", "margin": "wide"}),
    ],
)
def test_known_formats_are_recognised(method, row, expected):
    converted = convert(method, row)
    assert {name: converted[name] for name in expected} == expected


def test_as_chat_turns_text_into_messages_and_back():
    assert convert("dpo", {"prompt": "Q", "chosen": "A", "rejected": "B", "system": "S"}, as_chat=True) == {
        "prompt": SYSTEM + QUESTION,
        "chosen": ANSWER,
        "rejected": OTHER,
        "system": "S",
    }
    plain = convert("sft", {"instruction": "Q", "input": "I", "output": "A"}, as_chat=False)
    assert (plain["prompt"], plain["completion"]) == ("Q\n\nI\n\n", "A")


def test_mapped_columns_win_over_those_that_the_row_has():
    assert convert("sft", {"Body Text": "T", "messages": QUESTION}, text="body_text") == {"text": "T"}
    swapped = convert(
        "kto", {"q": "Q", "chosen": "A", "rejected": "B"}, prompt="q", chosen="rejected", rejected="chosen"
    )
    assert swapped == {"prompt": "Q", "chosen": "B", "rejected": "A"}


def test_a_reward_gets_its_column_however_that_is_spelled():
    row = convert("grpo", {"prompt": "Q", "ground_truth": "A", "Other": 1}, reward_columns=["groundTruth"])
    assert row == {"prompt": "Q", "groundTruth": "A", "Other": 1}


def test_sharegpt_calls_become_tool_calls():
    call = {"name": "add", "arguments": {"a": 1}}
    turns = [SHAREGPT[0], {"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": "1"}]
    assert convert("grpo", {"conversations": turns})["prompt"][1:] == [
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": "1"},
    ]


@pytest.mark.parametrize(
    ("method", "row", "options", "message"),
    [
        ("sft", {"question": "Q", "answer": "A"}, {}, "as in --columns prompt=question,completion=answer$"),
        ("sft", {"prompt": "Q", "completion": None}, {}, r"'completion' \(empty\).*Fill the row"),
        ("grpo", {"question": "Q"}, {"prompt": "qestion"}, "Did you mean 'question'"),
        ("sft", {"text": "T"}, {"as_chat": True}, "--as_chat needs a 'prompt'"),
        ("sft", {"messages": "[{oops"}, {}, "field 'messages' holds .*not JSON"),
        ("kto", {"prompt": "Q", "completion": "A", "label": "maybe"}, {}, "field 'label' holds 'maybe'"),
        ("reward", {"chosen": "A", "rejected": "B", "margin": "1,250"}, {}, "field 'margin' holds '1,250'"),
    ],
)
def test_a_row_that_fits_no_format_is_named(method, row, options, message):
    with pytest.raises(InputError, match=f"^a.csv, line 2: .*{message}"):
        convert(method, row, **options)


def test_as_chat_takes_an_alpaca_rows_parts_and_not_its_text():
    converted = convert("sft", {"instruction": "Q", "input": "I", "output": "A", "text": "Q I A"}, as_chat=True)
    assert (converted["prompt"], converted["completion"], "text" in converted) == (
        turn("user", "Q\n\nI"),
        ANSWER,
        False,
    )
