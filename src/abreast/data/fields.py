"""Parse the fields of a row: text, token ids, tools and messages. Errors name the field, and the caller adds the row.

Messages come in the notations of OpenAI, Anthropic, ShareGPT and others. `parse_messages` brings them to one form:

    role               "system", "user", "assistant", "tool", one of `NATIVE_ROLES`, or an unknown name as it was given
    content            text, or a list of several text parts. A tool's result may be any JSON data
    reasoning_content  text (optional)
    tool_calls         calls in OpenAI's form (optional)
    weight             0, only on a turn that is not trained

Other keys are kept, for the chat template.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from abreast.errors import InputError

Message = dict[str, Any]
Messages = list[Message]
TemplateOptions = dict[str, Any]  # keyword arguments of `apply_chat_template`

_ROLE_NAMES = {
    "system": "system developer",
    "user": "user human",
    "assistant": "assistant gpt chatgpt bot model ai",
    "tool": "tool function observation ipython environment tool_response tool_result function_response",
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names.split()}
# Some templates have these as roles of their own, so they are renamed only once the template is known.
NATIVE_ROLES = ("developer", "observation", "ipython", "environment")
_CALL_ROLES = ("function_call", "tool_call")  # the content of such a message is an assistant's call
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_WEIGHT_KEYS = ("weight", "train", "training")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_MEDIA_TYPES = ("image", "image_url", "input_image", "audio", "input_audio", "audio_url", "video", "video_url", "file")
_NO_IMAGES = "need a vision model with its processor, in SFT, DPO, KTO, GRPO or RLOO, and no rollout_func"


def filled_fields(row: Mapping[str, object]) -> dict[str, object]:
    """Return the fields that are not None, which is what a table has for a missing one. Refuse unread images."""
    for name in ("image", "images"):
        if row.get(name) not in (None, [], ""):
            raise InputError(f"field {name!r} holds images, which {_NO_IMAGES}. Remove the column.")
    return _drop_nulls(row)


def wrong_columns_error(row: Mapping[str, object], accepted: str) -> InputError:
    columns = ", ".join(f"{name!r} (empty)" if value is None else repr(name) for name, value in row.items()) or "none"
    return InputError(f"found the columns {columns}, but a row needs {accepted}. Rename or fill the columns.")


def abbreviate(value: object) -> str:
    """Return a repr that is short enough for an error message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def parse_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise _wrong_type_error(name, value, "text")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"field {name!r} has a broken character at {error.start}. Mend or remove it.") from None
    return value


def parse_integers(name: str, value: object, *, length: int | None = None) -> np.ndarray:
    """Return a list, array or tensor of whole numbers as a 1-D int64 array. `length` is the row's number of tokens."""
    try:
        array = np.asarray(value.tolist() if hasattr(value, "tolist") else value)
    except ValueError:  # ragged lists
        array = None
    if array is None or array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        raise _wrong_type_error(name, value, "a list of whole numbers")
    if length is not None and len(array) != length:
        raise InputError(f"field {name!r} has {len(array)} entries for {length} tokens. It needs one for each.")
    return array.astype(np.int64)


def check_vocabulary(name: str, ids: np.ndarray, vocab_size: int, *, images: bool = False) -> None:
    """With `images`, the ids are an encoder's, whose negative ones stand for images."""
    unknown = ids[((ids < 0) & (not images)) | (ids >= vocab_size)]
    if len(unknown):
        raise InputError(
            f"field {name!r} has the token {unknown[0]}, but the model knows only 0 to {vocab_size - 1}. "
            "Use the model's own tokenizer, or resize its embeddings."
        )


def template_options(row: Mapping[str, object]) -> TemplateOptions:
    """Return what a row passes to the chat template: its `chat_template_kwargs` and its tools."""
    kwargs = row.get("chat_template_kwargs") or {}
    if not isinstance(kwargs, Mapping):
        raise _wrong_type_error("chat_template_kwargs", kwargs, "a dict")
    options = filled_fields(kwargs)
    tools = row.get("tools")
    if tools and isinstance(tools, str):
        try:
            tools = json.loads(tools)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"field 'tools' is not JSON ({error}). Give a list of tool schemas.") from None
    tools = tools or _functions_as_tools(row.get("functions"))
    if not tools:
        return options
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, dict) or callable(tool) for tool in tools):
        raise _wrong_type_error("tools", tools, "a list of tool schemas")
    return options | {"tools": tools}


def parse_messages(name: str, value: object) -> Messages:
    if not isinstance(value, list | tuple) or not value:
        raise _wrong_type_error(name, value, "a list of messages")
    return [message for index, raw in enumerate(value) for message in _parse_message(f"{name}[{index}]", raw)]


def parse_conversation(name: str, value: object) -> Messages:
    """Parse a list of messages, or one message."""
    return parse_messages(name, [value] if isinstance(value, Mapping) else value)


def parse_text_or_messages(name: str, value: object) -> str | Messages:
    return parse_conversation(name, value) if isinstance(value, list | tuple | Mapping) else parse_text(name, value)


def canonical_role(name: str) -> str:
    """Return system, user, assistant or tool, for any known name of these. Return another name as it is."""
    return _ROLES.get(name) or _ROLES.get(_normalize_role(name), name)


def message_role(message: Message) -> str:
    return canonical_role(message["role"])


def message_text(message: Message, separator: str = "") -> str:
    """Return a parsed message's content as one text, with `separator` between its parts."""
    content = message["content"]
    if isinstance(content, str):
        return content
    return separator.join(part["text"] for part in content) if is_text_parts(content) else to_json(content)


def text_parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def is_text_parts(content: object) -> bool:
    """Whether a parsed message's content is a list of text parts, and not text or a tool's data."""
    if not isinstance(content, list) or not content:
        return False
    return all(
        isinstance(part, dict) and part.keys() == {"type", "text"} and part["type"] == "text" for part in content
    )


def call_arguments(call: Message) -> dict[str, object] | str:
    """Return a call's arguments as a dict. Text that is no JSON object, as in a rejected answer, stays text."""
    arguments = call["function"]["arguments"]
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments
    return parsed if isinstance(parsed, dict) else arguments


def to_json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{abbreviate(value)} cannot be written as JSON ({error}). Give it as text.") from None


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the common prefix of two texts or lists."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _parse_message(name: str, raw: object) -> Messages:
    """Return one message, or several if it has tools' results among its parts."""
    if not isinstance(raw, Mapping):
        raise _wrong_type_error(name, raw, "a dict of 'role' and 'content'")
    role, content = raw.get("role"), raw.get("content")
    if len(raw) == 2 and type(content) is str and role in ("user", "assistant", "system"):  # the usual case
        return [{"role": role, "content": parse_text(f"{name}.content", content)}]

    message: Message = _drop_nulls(raw)
    if isinstance(message.get("from"), str) and "value" in raw:  # ShareGPT
        message["role"] = canonical_role(message.pop("from").lower())
        message["content"] = message.pop("value", None)
    if not isinstance(message.get("role"), str):
        raise _wrong_type_error(name, raw, "a dict of 'role' and 'content'")
    role = _normalize_role(message["role"])
    if role in _CALL_ROLES:
        role = "assistant"
        message |= {"tool_calls": message.get("content"), "content": None}
    message["role"] = role if role in NATIVE_ROLES else _ROLES.get(role, message["role"])

    _normalize_weight(name, message)
    tool_results = _normalize_content(name, message)
    _normalize_reasoning(name, message)
    _normalize_calls(name, message)
    if message["content"] is None:
        if tool_results:
            return tool_results
        if not (message.get("tool_calls") or message.get("reasoning_content")):
            raise InputError(f"field '{name}.content' holds None, where text is needed.")
        message["content"] = ""
    return [*tool_results, message]


def _normalize_role(role: str) -> str:
    return role.strip().rstrip(".:").lower()


def _normalize_weight(name: str, message: Message) -> None:
    weights = {key: message.pop(key) for key in _WEIGHT_KEYS if key in message}
    for key, weight in weights.items():
        if weight not in (0, 1):
            raise InputError(f"field '{name}.{key}' holds {weight!r:.40}, but a turn is trained or not. Use 1 or 0.")
    if not all(weights.values()):
        message["weight"] = 0


def _normalize_content(name: str, message: Message) -> Messages:
    """Leave text in `content`, and move reasoning and calls to their own keys. Return tools' results as messages."""
    if message.get("content") is None:
        message["content"] = message.pop("parts", None) or message.pop("refusal", None)
    content = message["content"]
    if content is None:
        return []
    parts = [content] if isinstance(content, Mapping) else content
    if message_role(message) == "tool" and not isinstance(content, str) and not _are_content_parts(parts):
        to_json(content)  # raises if the data cannot be written
        return []
    if not isinstance(parts, list | tuple):
        parse_text(f"{name}.content", content)
        return []

    texts, tool_results = [], []
    for index, raw in enumerate(parts):
        part_name = f"{name}.content[{index}]"
        if not isinstance(raw, Mapping):
            texts.append(parse_text(part_name, raw))
            continue
        part = _drop_nulls(raw)
        kind = part.get("type")
        if kind in ("thinking", "reasoning"):
            value = part.get(str(kind), part.get("text"))
            blocks = value if isinstance(value, list) else [value]
            reasoning = "".join(_parse_text_part(part_name, block) for block in blocks)
            message["reasoning_content"] = message.get("reasoning_content", "") + reasoning
        elif kind == "tool_use":
            message["tool_calls"] = [*message.get("tool_calls", ()), part]
        elif kind == "tool_result":
            result = {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": part.get("content", "")}
            tool_results += _parse_message(part_name, result)
        else:
            texts.append(_parse_text_part(part_name, part))

    if texts:
        message["content"] = text_parts(*texts) if len(texts) > 1 else texts[0]
    else:
        message["content"] = None if tool_results else ""
    return tool_results


def _parse_text_part(name: str, part: object) -> str:
    if not isinstance(part, Mapping):
        return parse_text(name, part)
    kind = part.get("type")
    if kind in _MEDIA_TYPES or any(part.get(key) is not None for key in _MEDIA_TYPES):
        if "image" in str(kind or [key for key in part if part[key] is not None]):
            raise InputError(f"field {name!r} holds an image, and images {_NO_IMAGES}. Remove it.")
        raise InputError(f"field {name!r} is not text but {kind or 'media'}, which is refused. Remove it.")
    values = [part[key] for key in ("text", "content", "value", "refusal") if part.get(key) is not None]
    if kind not in (None, *_TEXT_TYPES) or not values:
        raise _wrong_type_error(name, part, "a dict of 'type' and 'text'")
    return parse_text(name, values[0])


def _are_content_parts(result: object) -> bool:
    """Whether a tool's result is a list of content parts, and not data that the tool returned."""

    def is_part(part: Mapping[str, object]) -> bool:
        keys = _drop_nulls(part).keys()
        has_known_type = part.get("type") in (*_TEXT_TYPES, *_MEDIA_TYPES)
        return keys == {"text"} or (has_known_type and bool(keys & {"text", "content", *_MEDIA_TYPES}))

    if not isinstance(result, list | tuple) or not result:
        return False
    return all(isinstance(part, Mapping) and is_part(part) for part in result)


def _normalize_reasoning(name: str, message: Message) -> None:
    texts = [parse_text(f"{name}.{key}", message.pop(key)) for key in REASONING_KEYS if key in message]
    if len({text.strip() for text in texts} - {""}) > 1:
        raise InputError(f"field {name!r} has two different texts of reasoning. Keep one, as 'reasoning_content'.")
    if texts:
        message["reasoning_content"] = max(texts, key=len)


def _normalize_calls(name: str, message: Message) -> None:
    function_call = message.pop("function_call", None)
    calls = message.pop("tool_calls", None) or function_call
    if isinstance(calls, str):
        try:
            calls = json.loads(calls)
        except (ValueError, RecursionError):
            raise InputError(
                f"field {name!r} is a function call, but {abbreviate(calls)} is not JSON. Mend it."
            ) from None
    if calls:
        calls = calls if isinstance(calls, list | tuple) else [calls]
        message["tool_calls"] = [_parse_call(name, call) for call in calls]


def _parse_call(name: str, raw: object) -> Message:
    call = raw if isinstance(raw, Mapping) else {}
    function = call.get("function") or call
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise InputError(f"field {name!r} has the call {abbreviate(raw)}, which needs a 'name' and 'arguments'.")
    arguments: object = next((function[key] for key in _ARGUMENT_KEYS if function.get(key) not in (None, "")), {})
    if isinstance(arguments, Mapping):
        arguments = dict(arguments)
    as_text = parse_text(f"{name}.arguments", arguments if isinstance(arguments, str) else to_json(arguments))
    call_id = {} if call.get("id") is None else {"id": str(call["id"])}
    function = {"name": function["name"], "arguments": arguments if isinstance(arguments, dict) else as_text}
    return {**call_id, "type": "function", "function": function}


def _functions_as_tools(functions: object) -> list[dict[str, object]]:
    """`functions` is OpenAI's older name for tools. A column of that name may also be the user's own."""
    if not isinstance(functions, list):
        return []
    if not all(isinstance(function, dict) and {"name", "parameters"} <= function.keys() for function in functions):
        return []
    return [{"type": "function", "function": function} for function in functions]


def _drop_nulls(mapping: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in mapping.items() if value is not None}


def _wrong_type_error(name: str, value: object, expected: str) -> InputError:
    return InputError(f"field {name!r} holds {abbreviate(value)}, where {expected} is needed.")
