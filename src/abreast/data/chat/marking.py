"""What a chat template can do, found by trying it, and a variant of it for code that needs `{% generation %}`.

abreast's trainers need no variant: they find the assistant's turns in any template.
"""

import json
import re
from importlib import resources
from typing import cast

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from abreast.data.chat import ChatRenderer
from abreast.data.chat.template import Template
from abreast.data.fields import Message, Messages, TemplateOptions
from abreast.errors import InputError

ProcessingClass = PreTrainedTokenizerBase | ProcessorMixin

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_QUESTION: Message = {"role": "user", "content": "zq_question"}
_ANSWER: Message = {"role": "assistant", "content": "zq_answer"}
_CALL = {"type": "function", "id": "000000000", "function": {"name": "zq_name", "arguments": {"zq_key": "zq_value"}}}
_CALLER: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT: Message = {"role": "tool", "name": "zq_name", "tool_call_id": "000000000", "content": "zq_result"}


def has_generation_markers(chat_template: str | dict[str, str]) -> bool:
    """Whether the template, or the default one of several, has `{% generation %}`."""
    return bool(_GENERATION_TAG.search(chat_template if isinstance(chat_template, str) else chat_template["default"]))


def supports_tool_calling(processing_class: ProcessingClass) -> bool:
    """Whether the chat template writes a call's name and arguments, and its result."""
    text = _try_rendering(processing_class, [_QUESTION, _CALLER, _RESULT])
    return all(word in text for word in ("zq_name", "zq_key", "zq_value", "zq_result"))


def is_chat_template_prefix_preserving(processing_class: ProcessingClass, chat_template: str | None = None) -> bool:
    """Whether a turn that calls a tool is written the same before and after its result is added."""
    before = _try_rendering(processing_class, [_QUESTION, _CALLER], chat_template)
    after = _try_rendering(processing_class, [_QUESTION, _CALLER, _RESULT], chat_template)
    return bool(before) and after.startswith(before)


def is_chat_template_stop_token_trained(processing_class: ProcessingClass, chat_template: str | None = None) -> bool:
    """Whether the template's `{% generation %}` takes in the token that ends an answer."""
    messages = [_QUESTION, _ANSWER, _QUESTION]
    if not (text := _try_rendering(processing_class, messages, chat_template)):
        return False
    template = load_template(processing_class, chat_template)
    marked = "".join(text[start:stop] for start, stop in template.generation_spans(messages, {}))
    return marked.rstrip().endswith(_closing_tokens(template))


def get_training_chat_template(
    processing_class: ProcessingClass | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    require_prefix_preservation: bool = True,
) -> str | None:
    """The chat template with `{% generation %}` around each turn of the assistant, or None if it needs no change.

    The new template wraps the old one, and writes the same text. With `require_prefix_preservation` there is one
    exception: a turn that calls tools stays as it is written when it comes last. `tokenizer` is an older name for
    `processing_class`.
    """
    if processing_class is None:
        processing_class = tokenizer
    elif tokenizer is not None:
        raise TypeError("processing_class and tokenizer name one argument. Pass only the first.")
    if processing_class is None:
        raise TypeError("get_training_chat_template needs a processing_class.")
    source, closing_tokens = _default_source(processing_class), _closing_tokens(load_template(processing_class))
    rewrites_calls = (
        require_prefix_preservation
        and supports_tool_calling(processing_class)
        and not is_chat_template_prefix_preserving(processing_class)
    )
    if not rewrites_calls and has_generation_markers(source) and is_chat_template_stop_token_trained(processing_class):
        return None

    unmarked = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)
    marked = (
        # Jinja drops the last line break of a template, but not of a macro.
        "{% macro original(messages, add_generation_prompt) +%}" + unmarked.removesuffix("\n") + "{%+ endmacro %}"
        f"{{% set closing_tokens = {json.dumps(closing_tokens, ensure_ascii=False)} %}}"
        f"{{% set keeps_calling_turns = {json.dumps(rewrites_calls)} %}}"
        + resources.files(__package__).joinpath("marking.jinja").read_text()
    )
    conversation = [_QUESTION, _ANSWER, _QUESTION, _ANSWER]
    if (
        _try_rendering(processing_class, conversation, marked) != _try_rendering(processing_class, conversation)
        or not is_chat_template_stop_token_trained(processing_class, marked)
        or _marks_the_questions_end(load_template(processing_class, marked))
        or (rewrites_calls and not is_chat_template_prefix_preserving(processing_class, marked))
    ):
        raise InputError(
            "This chat template cannot be given {% generation %} markers. abreast's trainers need none: "
            "keep the template, and set assistant_only_loss=True."
        )
    return marked


def tokenizer_of(processing_class: ProcessingClass) -> PreTrainedTokenizerBase:
    return cast(PreTrainedTokenizerBase, getattr(processing_class, "tokenizer", processing_class))


def load_template(processing_class: ProcessingClass, chat_template: str | None = None) -> Template:
    """`chat_template`, or else the tokenizer's or processor's own."""
    options: TemplateOptions = {"chat_template": chat_template or _default_source(processing_class)}
    return ChatRenderer(tokenizer_of(processing_class)).get_template(options)


def _closing_tokens(template: Template) -> tuple[str, ...]:
    """The stop tokens, and any other that closes an answer once a turn follows it."""
    gap = template.render([_QUESTION, _ANSWER, _QUESTION], {}).partition(_ANSWER["content"])[2]
    first = [token for token in template.added_tokens_in(gap)[:1] if gap.lstrip().startswith(token)]
    return (*template.stop_tokens.all, *first)


def _marks_the_questions_end(template: Template) -> bool:
    (start, _), *_ = template.generation_spans([_QUESTION, _ANSWER], {})
    before_answer = template.render([_QUESTION, _ANSWER], {}).partition(_ANSWER["content"])[0]
    return any(before_answer.count(token) > before_answer[:start].count(token) for token in _closing_tokens(template))


def _default_source(processing_class: ProcessingClass) -> str:
    source = processing_class.chat_template
    if not source:
        raise InputError("The tokenizer has no chat template. Set `tokenizer.chat_template`.")
    return source if isinstance(source, str) else source["default"]


def _try_rendering(processing_class: ProcessingClass, messages: Messages, chat_template: str | None = None) -> str:
    """The text is empty if there is no template, or it refuses."""
    try:
        template = load_template(processing_class, chat_template)
        return template.render(template.adapt(messages), {})
    except InputError:
        return ""
