import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from abreast import InputError
from abreast.data.prompts import PromptPreprocessor
from abreast.data.sample import Sample
from abreast.data.sft import SFTPreprocessor, pack_best_fit, pack_wrapped
from abreast.data.tokenizer import Encoder
from tests import tiny
from tests.tiny import BOS, END, turn

CHAT = turn("user", "the cat") + turn("assistant", "sat") + turn("user", "on a") + turn("assistant", "mat")


def encode(row, tokenizer=None, **options):
    """The row's tokens, and the text of those that are trained."""
    tokenizer = tokenizer or tiny.tokenizer()
    (sample,) = SFTPreprocessor(Encoder(tokenizer), tiny.VOCABULARY, **options).encode(row)
    return sample.tokens.tolist(), tokenizer.decode(sample.targets)


@pytest.mark.parametrize(
    ("row", "options", "trained"),
    [
        ({"text": "the cat sat"}, {}, " cat sat<|end|>"),
        ({"text": "the cat<|end|>"}, {}, " cat<|end|>"),
        ({"body": "the cat"}, {"text_field": "body"}, " cat<|end|>"),
        ({"text": "the cat", "conversations": CHAT}, {}, " cat<|end|>"),
        ({"body": "the cat", "messages": CHAT}, {"text_field": "body"}, " cat<|end|>"),
        ({"x": "cat"}, {"formatter": lambda row: f"the {row['x']}"}, " cat<|end|>"),
        ({"prompt": "the cat", "completion": " sat"}, {}, " sat<|end|>"),
        ({"prompt": "the cat", "completion": " sat"}, {"completion_only": False}, " cat sat<|end|>"),
        ({"prompt": CHAT[:1], "completion": CHAT[1:2]}, {}, "sat<|end|>"),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, {"assistant_only": True}, "sat<|end|>mat<|end|>"),
        ({"messages": CHAT[:2], "text": None}, {}, "the cat<|end|><|assistant|>sat<|end|>"),
        ({"messages": CHAT}, {"assistant_only": True}, "sat<|end|>mat<|end|>"),
        ({"messages": CHAT[1:]}, {"assistant_only": True}, "sat<|end|>mat<|end|>"),
        (
            {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "cat"}]},
            {"assistant_only": True},
            "cat<|end|>",
        ),
    ],
)
def test_each_form_trains_the_right_tokens(row, options, trained):
    assert encode(row, **options)[1] == trained


def test_a_token_that_straddles_prompt_and_completion_is_trained():
    assert encode({"prompt": "the ca", "completion": "t sat"})[1] == " cat sat<|end|>"


def test_an_end_token_that_is_also_the_pad_token_keeps_its_label():
    assert encode({"text": "the cat"}, tiny.tokenizer(pad_token="<|end|>"))[1].endswith("<|end|>")


@pytest.mark.parametrize("adds", ["<|bos|> $A", "<|bos|> $A <|end|>"])
@pytest.mark.parametrize(
    "row",
    [
        {"text": "the cat"},
        {"text": "<|bos|>the cat<|end|>"},
        {"prompt": "<|bos|>the", "completion": " cat"},
        {"prompt": CHAT[:1], "completion": CHAT[1:2]},
    ],
)
def test_there_is_one_bos_and_one_closing_eos(row, adds):
    tokenizer = tiny.tokenizer(adds=adds, chat_template="{{ bos_token }}" + tiny.TEMPLATE)
    tokens, _ = encode(row, tokenizer)
    prompt = PromptPreprocessor(Encoder(tokenizer), tiny.VOCABULARY, None, {}).encode(
        {"prompt": row.get("prompt", "the cat")}
    )
    assert (tokens[0], tokens.count(BOS), tokens[-1]) == (BOS, 1, END)
    assert tokens[-2] != END
    assert (prompt[0], prompt.tolist().count(BOS)) == (BOS, 1)
    assert prompt[-1] != END


MARKED = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "{% endgeneration %}{% else %}{{ m.content }}{% endif %}<|end|>{% endfor %}"
)
THINKS_LAST = (
    "{% for m in messages %}<|{{ m.role }}|>{% if loop.last and m.role == 'assistant' %}hm {% endif %}"
    "{{ m.content }}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
CLOSES = tiny.TEMPLATE + "{% if not add_generation_prompt %}<|pad|>{% endif %}"


@pytest.mark.parametrize(
    ("template", "trained"),
    [(MARKED, "satmat"), (THINKS_LAST, "sat<|end|>hm mat<|end|>\n"), (CLOSES, "sat<|end|>mat<|end|><|pad|>")],
)
def test_assistant_turns_are_found_in_any_template(template, trained):
    assert encode({"messages": CHAT}, tiny.tokenizer(chat_template=template), assistant_only=True)[1] == trained


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"input_ids": [5, 6, 7]}, [([5, 6, 7], [6, 7])]),
        ({"input_ids": [5, 6, 7], "labels": [-100, -100, 9]}, [([5, 6, 7], [9])]),
        ({"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}, [([5, 6, 7], [7])]),
        ({"input_ids": [0, 5, 0, 0], "attention_mask": [0, 1, 1, 0]}, [([5, 0], [0])]),
        ({"input_ids": [5, 6, 7, 8], "seq_lengths": [2, 2]}, [([5, 6], [6]), ([7, 8], [8])]),
    ],
)
def test_tokenised_rows_keep_their_labels_and_masks(row, expected):
    samples = SFTPreprocessor(Encoder(tiny.tokenizer()), tiny.VOCABULARY).encode(row)
    assert [(s.tokens.tolist(), s.targets.tolist()) for s in samples] == expected


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"question": "a", "text": None}, {}, r"'question', 'text' \(empty\).*'messages', 'prompt' with 'completion'"),
        ({"text": 3}, {}, "'text' holds 3, where text"),
        ({"text": "a\ud83d"}, {}, "broken character"),
        ({"prompt": "a", "completion": CHAT}, {}, "'completion' holds a conversation that does not say"),
        ({"messages": [{"content": "a"}]}, {}, r"'messages\[0\]'"),
        ({"messages": [{"role": "user"}]}, {}, r"'messages\[0\].content' holds None"),
        ({"messages": CHAT, "tools": "{"}, {}, "'tools' is not JSON"),
        ({"text": "a", "image": "x.png"}, {}, "need a vision model"),
        ({"text": "a"}, {"assistant_only": True}, "not a conversation"),
        ({"text": "a"}, {"completion_only": True}, "marks no completion"),
        ({"text": "a"}, {"formatter": lambda row: ["a"]}, r"formatting_func\(row\)"),
        ({"input_ids": [1, 999]}, {}, "token 999"),
        ({"input_ids": [[1], [2, 3]]}, {}, "whole numbers"),
        ({"input_ids": [1, 2], "labels": [1]}, {}, "1 entries for 2 tokens"),
    ],
)
def test_a_bad_row_names_its_field(row, options, message):
    with pytest.raises(InputError, match=message):
        encode(row, **options)


def test_a_conversation_needs_a_template():
    with pytest.raises(InputError, match="no chat template"):
        encode({"messages": CHAT}, tiny.tokenizer(chat_template=None))


@given(st.lists(st.integers(2, 30), max_size=40), st.integers(30, 64))
def test_packing_keeps_every_sample_and_wastes_little(lengths, length):
    samples = [Sample.of(np.arange(n), np.ones(n, bool)) for n in lengths]
    rows = pack_best_fit(samples, length)
    filled = [sum(map(len, packed)) for packed in rows]
    assert sorted(id(sample) for packed in rows for sample in packed) == sorted(map(id, samples))
    assert max(filled, default=0) <= length
    assert len(rows) <= math.ceil(11 / 9 * sum(lengths) / length) + len(lengths) // 4 + 1
    assert sum(tokens <= length / 2 for tokens in filled) <= 1


def test_wrapped_packing_joins_texts_and_keeps_their_masks():
    text, answer = Sample.of([1, 2, 3], [1, 1, 1]), Sample.of([4, 5, 6], [0, 0, 1])
    rows = pack_wrapped([text, answer, text], 7)
    assert [(s.tokens.tolist(), s.targets.tolist()) for (s,) in rows] == [
        ([1, 2, 3, 4, 5, 6, 1], [2, 3, 6, 1]),
        ([2, 3], [3]),
    ]
