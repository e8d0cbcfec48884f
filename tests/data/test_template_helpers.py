"""The chat-template helpers, on templates with the quirks that real ones have."""

import pytest
from abreast.chat_template_utils import is_chat_template_prefix_preserving, parse_response

import abreast
from abreast import InputError, add_response_schema, get_training_chat_template, supports_tool_calling
from tests import runs, tiny
from tests.data import templates
from tests.rollout.test_tool_parser import FORMATS, SCHEMAS, TOOL_CALLS, make_tokenizer

ASK, CALL = tiny.turn("user", "ask"), [{"role": "assistant", "content": "", "tool_calls": TOOL_CALLS[:1]}]
CONVERSATION = [*ASK, *tiny.turn("assistant", "one"), *ASK, *tiny.turn("assistant", "two")]


def marked_text(tokenizer, messages, template):
    encoded = tokenizer.apply_chat_template(messages, chat_template=template, return_assistant_tokens_mask=True)
    return tokenizer.decode(
        [n for n, kept in zip(encoded["input_ids"], encoded["assistant_masks"], strict=True) if kept]
    )


@pytest.mark.parametrize(
    ("quirk", "expected"),
    [
        ("plain", "one<|end|>two<|end|>"),
        ("trims", "\none <|end|>\n\ntwo <|end|>\n"),
        ("cuts reasoning", "one<|end|>two<|end|>"),
        ("never closes a turn", "one<|user|>two"),
        ("closes each piece", "one<|sep|><|over|>two<|sep|><|over|>"),
        ("marks results as generated", "one<|end|>two<|end|>"),
    ],
)
def test_the_training_template_writes_the_same_text_and_marks_the_answers(quirk, expected):
    tokenizer = templates.tokenizer(quirk)
    template = get_training_chat_template(tokenizer)
    assert marked_text(tokenizer, CONVERSATION, template) == expected
    for messages, prompted in [(CONVERSATION, False), (CONVERSATION, True), (CONVERSATION[:3], True), (ASK, False)]:
        options = {"tokenize": False, "add_generation_prompt": prompted, "tools": SCHEMAS}
        original = tokenizer.apply_chat_template(messages, **options)
        assert tokenizer.apply_chat_template(messages, chat_template=template, **options) == original


def test_a_template_that_marks_its_answers_needs_no_other():
    assert get_training_chat_template(templates.tokenizer("marks generation")) is None


def test_a_template_whose_turns_cannot_be_found_is_refused():
    with pytest.raises(InputError, match="assistant_only_loss=True"):
        get_training_chat_template(templates.tokenizer("closes the last turn otherwise"))


def test_a_turn_that_calls_tools_stays_as_it_was_written():
    tokenizer = templates.tokenizer("plain")
    tokenizer.chat_template = templates.template(thought="{{ '<think></think>' if loop.last and loop.index > 1 }}")
    assert not is_chat_template_prefix_preserving(tokenizer)
    assert not is_chat_template_prefix_preserving(tokenizer, get_training_chat_template(tokenizer, None, False))
    template = get_training_chat_template(tokenizer)
    call = '<think></think><call>add {"a": 1, "b": "2"}</call><|end|>'
    assert marked_text(tokenizer, [*ASK, *CALL, *tiny.turn("tool", "3")], template) == call


def test_sft_trains_the_same_tokens_with_the_training_template():
    def train(template):
        rows, tokenizer = [{"messages": CONVERSATION}], tiny.tokenizer(chat_template=template)
        return runs.outcome(runs.sft(rows, arguments={"processing_class": tokenizer}, assistant_only_loss=True))

    runs.assert_same(train(tiny.TEMPLATE), train(get_training_chat_template(tiny.tokenizer())))


@pytest.mark.parametrize("quirk", ["plain", "needs text arguments", "needs parts", "drops calls", "drops results"])
def test_tool_calling_needs_calls_and_results_to_be_written(quirk):
    assert supports_tool_calling(templates.tokenizer(quirk)) == (not quirk.startswith("drops"))


@pytest.mark.parametrize("call_format", [name for name in FORMATS if name != "python"])
def test_transformers_reads_a_turn_back_with_the_response_template(call_format):
    tokenizer = add_response_schema(make_tokenizer(call_format))
    message = {"role": "assistant", "content": "so", "tool_calls": TOOL_CALLS}
    message = {"role": "assistant", "tool_calls": TOOL_CALLS[:1]} if call_format == "bare" else message
    text = tokenizer.apply_chat_template([message], tokenize=False).removeprefix("<|assistant|>")
    if call_format == "tags":  # transformers reads a bare value as a number, whatever the tool's schema says
        text, message = text.replace(">2<", ">x<"), message | {"tool_calls": [_with_b("x"), TOOL_CALLS[1]]}
    assert tokenizer.parse_response(text, prefix="<|assistant|>") == message
    assert parse_response(tokenizer, tokenizer.encode(text), [tiny.ASSISTANT]) == {"content": "", **message}


def _with_b(value):
    return {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": value}}}


def test_reasoning_that_the_prompt_opens_is_read_apart():
    tokenizer = templates.tokenizer("cuts reasoning")
    tokenizer.chat_template = tokenizer.chat_template.replace("m.tool_calls or []", "[]")
    prompt = tokenizer.apply_chat_template(ASK, add_generation_prompt=True, return_dict=False)
    parsed = parse_response(add_response_schema(tokenizer), tokenizer.encode("hm</think>yes<|end|>"), prompt)
    assert parsed == {"role": "assistant", "reasoning_content": "hm", "content": "yes"}


def test_an_unknown_call_format_is_refused_and_changes_nothing():
    tokenizer = make_tokenizer("python")
    with pytest.raises(InputError, match="cannot read"):
        add_response_schema(tokenizer)
    assert not tokenizer.response_template


def test_a_cloned_template_brings_its_tokens_and_the_embeddings_grow():
    source = templates.tokenizer("plain")
    source.eos_token = "<|over|>"
    source.save_pretrained("source")
    model, tokenizer, added = abreast.clone_chat_template(tiny.model(), tiny.tokenizer(), "source", 192)
    assert tokenizer.chat_template == source.chat_template
    assert len(tokenizer) == model.lm_head.out_features == 384
    assert added == list(range(len(tiny.tokenizer()), 384))
    assert model.generation_config.eos_token_id == tokenizer.convert_tokens_to_ids("<|over|>") == tokenizer.eos_token_id
