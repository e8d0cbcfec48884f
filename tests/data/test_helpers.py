import copy

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

import abreast
from abreast import InputError, apply_chat_template, extract_prompt, pack_dataset
from tests import tiny

ASK, YES, NO = tiny.turn("user", "a"), tiny.turn("assistant", "yes"), tiny.turn("assistant", "no")
PROMPT = "<|user|>a<|end|><|assistant|>"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": ASK + YES, "id": 1}, {"text": f"{PROMPT}yes<|end|>"}),
        ({"prompt": ASK}, {"prompt": PROMPT}),
        ({"prompt": ASK + YES}, {"prompt": f"{PROMPT}yes"}),
        (
            {"prompt": ASK, "completion": NO, "label": False},
            {"prompt": PROMPT, "completion": "no<|end|>", "label": False},
        ),
        (
            {"prompt": ASK, "chosen": YES, "rejected": NO},
            {"prompt": PROMPT, "chosen": "yes<|end|>", "rejected": "no<|end|>"},
        ),
        (
            {"chosen": ASK + YES, "rejected": ASK + NO},
            {"chosen": f"{PROMPT}yes<|end|>", "rejected": f"{PROMPT}no<|end|>"},
        ),
        ({"prompt": "a", "id": 1}, {"prompt": "a", "id": 1}),
    ],
)
def test_each_format_is_rendered(row, expected):
    assert abreast.maybe_apply_chat_template(row, tiny.tokenizer()) == expected


def test_the_prompt_ends_where_an_answer_leaves_the_generation_prompt():
    tokenizer = tiny.tokenizer(chat_template=tiny.TEMPLATE.replace("%}<|assistant|>", "%}<|assistant|>{{ hint }}"))
    row = {"prompt": ASK, "chosen": YES, "rejected": NO, "chat_template_kwargs": {"hint": "y"}}
    assert apply_chat_template(row, tokenizer) == {"prompt": PROMPT, "chosen": "yes<|end|>", "rejected": "no<|end|>"}
    assert apply_chat_template({"prompt": ASK}, tokenizer, hint="y") == {"prompt": f"{PROMPT}y"}
    with pytest.raises(KeyError, match="needs one of these sets"):
        apply_chat_template({"prompt": ASK, "messages": ASK}, tokenizer)


def test_sharegpt_becomes_chatml_under_map():
    rows = datasets.Dataset.from_list([{"conversations": [{"from": "user", "value": "a"}]}])
    assert abreast.is_conversational_from_value(rows[0])
    assert not abreast.is_conversational(rows[0])
    converted = rows.map(abreast.maybe_convert_to_chatml, remove_columns="conversations")
    assert converted.to_list() == [{"messages": ASK}]
    assert abreast.is_conversational(converted[0])


def test_images_go_to_the_first_user_turn_or_to_their_places():
    messages = [*tiny.turn("system", "s"), *ASK, *ASK]
    original = copy.deepcopy(messages)
    text, image = {"type": "text", "text": "a"}, {"type": "image", "image": "I"}
    contents = [message["content"] for message in abreast.prepare_multimodal_messages(messages, ["I"])]
    assert contents == [[{"type": "text", "text": "s"}], [image, text], [text]]
    assert messages == original
    placed = tiny.turn("user", [text, {"type": "image"}])
    assert abreast.prepare_multimodal_messages(placed, ["I"]) == tiny.turn("user", [text, image])
    with pytest.raises(InputError, match="places for 1 images, but 0"):
        abreast.prepare_multimodal_messages(placed)


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [("It is red", "It is blue", "It is"), ("a ", "b ", ""), ("ab", "abc", "a"), (ASK + YES, ASK + NO, ASK)],
)
def test_the_prompt_is_what_both_answers_start_with(chosen, rejected, prompt):
    row = extract_prompt({"chosen": chosen, "rejected": rejected})
    assert (row["prompt"], prompt + row["chosen"], prompt + row["rejected"]) == (prompt, chosen, rejected)
    assert abreast.maybe_extract_prompt(row) is row


def test_a_text_prompt_beside_whole_conversations_is_replaced():
    assert abreast.maybe_extract_prompt({"prompt": "a", "chosen": ASK + YES, "rejected": ASK + NO})["prompt"] == ASK


@pytest.mark.parametrize("streams", [False, True])
def test_a_pair_becomes_two_labelled_rows(streams):
    rows = datasets.Dataset.from_list([{"prompt": "p", "chosen": "c", "rejected": "r", "id": 1}])
    unpaired = abreast.maybe_unpair_preference_dataset(rows.to_iterable_dataset() if streams else rows)
    shared = {"prompt": "p", "id": 1}
    assert list(unpaired) == [shared | {"completion": "c", "label": True}, shared | {"completion": "r", "label": False}]
    assert abreast.maybe_unpair_preference_dataset(unpaired) is unpaired


@given(st.lists(st.integers(0, 12), min_size=1, max_size=9).filter(any), st.integers(1, 8), st.booleans())
def test_packing_keeps_each_piece_whole_and_the_columns_in_step(lengths, limit, split):
    ids = [[100 * row + n for n in range(length)] for row, length in enumerate(lengths)]
    rows = datasets.Dataset.from_dict({"input_ids": ids, "labels": [[-n for n in row] for row in ids]})
    pieces = []
    for row in pack_dataset(rows, limit, "bfd_split" if split else "bfd"):
        assert len(row["input_ids"]) == sum(row["seq_lengths"]) <= limit
        assert row["labels"] == [-n for n in row["input_ids"]]
        pieces += [[row["input_ids"].pop(0) for _ in range(length)] for length in row["seq_lengths"]]
    assert sorted(pieces) == [row[n : n + limit] for row in ids for n in range(0, len(row), limit) if split or not n]


def test_packing_keeps_the_kind_and_format_of_a_data_set():
    rows = datasets.Dataset.from_dict({"input_ids": [[1, 2, 3], [4, 5, 6, 7], [8]]})
    wrapped = pack_dataset(rows.to_iterable_dataset().with_format("numpy"), 3, "wrapped")
    assert [row["input_ids"].tolist() for row in wrapped] == [[1, 2, 3], [4, 5, 6], [7, 8]]
    packed = pack_dataset(datasets.DatasetDict(train=rows.with_format("torch")), 4, map_kwargs={"batch_size": 2})
    assert [row["seq_lengths"].tolist() for row in packed["train"]] == [[4], [3], [1]]
    with pytest.raises(TypeError, match="column 'id' holds int64"):
        pack_dataset(rows.add_column("id", [1, 2, 3]), 4)
    with pytest.raises(InputError, match="'mask' and 'input_ids' differ in length"):
        pack_dataset(rows.add_column("mask", [[1], [1], [1]]), 4)
