import pytest

from abreast import InputError
from abreast.data.examples import Examples
from abreast.data.prompts import Prompts
from abreast.data.tokenizer import Encoder
from tests import tiny
from tests.tiny import BOS, END, turn

CHAT = turn("user", "the cat") + turn("assistant", "sat") + turn("user", "on a") + turn("assistant", "mat")


def read(row, tokenizer=None, **options):
    """The row's tokens, and the text of those that are trained."""
    tokenizer = tokenizer or tiny.tokenizer()
    (sequence,) = Examples(Encoder(tokenizer), tiny.VOCABULARY, **options).encode(row)
    return sequence.tokens.tolist(), tokenizer.decode(sequence.targets)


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
    assert read(row, **options)[1] == trained


def test_a_token_that_straddles_prompt_and_completion_is_trained():
    assert read({"prompt": "the ca", "completion": "t sat"})[1] == " cat sat<|end|>"


def test_an_end_token_that_is_also_the_pad_token_keeps_its_label():
    assert read({"text": "the cat"}, tiny.tokenizer(pad_token="<|end|>"))[1].endswith("<|end|>")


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
    tokens, _ = read(row, tokenizer)
    prompt = Prompts(Encoder(tokenizer), tiny.VOCABULARY, None, {}).encode({"prompt": row.get("prompt", "the cat")})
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
    assert read({"messages": CHAT}, tiny.tokenizer(chat_template=template), assistant_only=True)[1] == trained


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
def test_ready_tokens(row, expected):
    sequences = Examples(Encoder(tiny.tokenizer()), tiny.VOCABULARY).encode(row)
    assert [(s.tokens.tolist(), s.targets.tolist()) for s in sequences] == expected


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
        ({"text": "a", "image": "x.png"}, {}, "text only"),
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
        read(row, **options)


def test_a_conversation_needs_a_template():
    with pytest.raises(InputError, match="no chat template"):
        read({"messages": CHAT}, tiny.tokenizer(chat_template=None))
