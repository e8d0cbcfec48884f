import json

import pytest

from abreast import InputError
from abreast.cli.methods import METHODS
from abreast.data.columns import STANDARD, Columns
from abreast.data.forms import Forms
from abreast.data.located import Located
from tests.tiny import turn

ASKED, ANSWERED, OTHER, SYSTEM = turn("user", "Q"), turn("assistant", "A"), turn("assistant", "B"), turn("system", "S")
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]


def shaped(method, row, as_chat=None, wanted=(), **mapping):
    forms = Forms(METHODS[method].forms, Columns(mapping, STANDARD.union(wanted)), as_chat, METHODS[method].optional)
    return forms(Located("a.csv, line 2", row))


@pytest.mark.parametrize(
    ("method", "row", "expected"),
    [
        ("sft", {"instruction": "Q", "input": "", "output": "A"}, {"prompt": ASKED, "completion": ANSWERED}),
        ("grpo", {"instruction": "Q", "input": "I", "output": "A"}, {"prompt": turn("user", "Q\n\nI"), "output": "A"}),
        (
            "sft",
            {"instruction": "Q", "output": "A", "system": "S", "history": '[["Q", "B"]]'},
            {"prompt": SYSTEM + ASKED + OTHER + ASKED},
        ),
        ("dpo", {"instruction": "Q", "chosen": "A", "rejected": "B"}, {"prompt": ASKED, "rejected": OTHER}),
        ("sft", {"conversations": SHAREGPT, "system": "S"}, {"conversations": SYSTEM + ASKED + ANSWERED}),
        ("grpo", {"conversations": SHAREGPT}, {"prompt": ASKED, "completion": ANSWERED}),
        ("grpo", {"messages": ASKED}, {"prompt": ASKED}),
        ("sft", {"messages": ASKED + ANSWERED, "system": "S"}, {"messages": SYSTEM + ASKED + ANSWERED}),
        ("kto", {"conversations": SHAREGPT, "label": "No"}, {"prompt": ASKED, "completion": ANSWERED, "label": False}),
        (
            "dpo",
            {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": {"from": "gpt", "value": "B"}},
            {"prompt": ASKED, "chosen": ANSWERED, "rejected": OTHER},
        ),
        ("sft", {"messages": json.dumps(ASKED + ANSWERED)}, {"messages": ASKED + ANSWERED}),
        ("sft", {"prompt": repr(ASKED), "completion": repr(ANSWERED)}, {"prompt": ASKED, "completion": ANSWERED}),
        ("sft", {"prompt": "Write a chat", "completion": repr(ASKED)}, {"completion": repr(ASKED)}),
        ("sft", {"input_ids": "[5, 6]", "labels": "[-100, 6]"}, {"input_ids": [5, 6], "labels": [-100, 6]}),
        ("reward", {"chosen": "A", "rejected": "B", "margin": "0,250"}, {"margin": 0.25}),
        ("grpo", {"Prompt ": "Q", "label": "007", "margin": "wide"}, {"prompt": "Q", "label": "007", "margin": "wide"}),
    ],
)
def test_known_forms_are_recognised(method, row, expected):
    found = shaped(method, row)
    assert {name: found[name] for name in expected} == expected


def test_as_chat_turns_text_into_messages_and_back():
    assert shaped("dpo", {"prompt": "Q", "chosen": "A", "rejected": "B", "system": "S"}, as_chat=True) == {
        "prompt": SYSTEM + ASKED,
        "chosen": ANSWERED,
        "rejected": OTHER,
        "system": "S",
    }
    plain = shaped("sft", {"instruction": "Q", "input": "I", "output": "A"}, as_chat=False)
    assert (plain["prompt"], plain["completion"]) == ("Q\n\nI\n\n", "A")


def test_mapped_columns_win_over_those_that_the_row_has():
    assert shaped("sft", {"Body Text": "T", "messages": ASKED}, text="body_text") == {"text": "T"}
    swapped = shaped(
        "kto", {"q": "Q", "chosen": "A", "rejected": "B"}, prompt="q", chosen="rejected", rejected="chosen"
    )
    assert swapped == {"prompt": "Q", "chosen": "B", "rejected": "A"}


def test_a_reward_gets_its_column_however_that_is_spelled():
    row = shaped("grpo", {"prompt": "Q", "ground_truth": "A", "Other": 1}, wanted=["groundTruth"])
    assert row == {"prompt": "Q", "groundTruth": "A", "Other": 1}


def test_sharegpt_calls_become_tool_calls():
    call = {"name": "add", "arguments": {"a": 1}}
    turns = [SHAREGPT[0], {"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": "1"}]
    assert shaped("grpo", {"conversations": turns})["prompt"][1:] == [
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": "1"},
    ]


@pytest.mark.parametrize(
    ("method", "row", "options", "said"),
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
def test_a_row_that_fits_no_form_is_named(method, row, options, said):
    with pytest.raises(InputError, match=f"^a.csv, line 2: .*{said}"):
        shaped(method, row, **options)


def test_as_chat_takes_an_alpaca_rows_parts_and_not_its_text():
    found = shaped("sft", {"instruction": "Q", "input": "I", "output": "A", "text": "Q I A"}, as_chat=True)
    assert (found["prompt"], found["completion"], "text" in found) == (turn("user", "Q\n\nI"), ANSWERED, False)
