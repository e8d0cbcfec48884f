"""Messages as people write them, to one form.

A message has a `role` and a `content`, which is text, or several text parts. It may have `reasoning_content`,
`tool_calls` in OpenAI's form, and `weight: 0`. A tool's result may be data, not text. Other keys are kept.
"""

import json
from collections.abc import Mapping
from typing import Any

from abreast.data import fields
from abreast.data.fields import Messages
from abreast.errors import InputError

Message = dict[str, Any]

_NAMES = {
    "system": "system developer",
    "user": "user human",
    "assistant": "assistant gpt chatgpt bot model ai",
    "tool": "tool function observation ipython environment tool_response tool_result function_response",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
# Some templates have these as roles of their own, so they are renamed only once the template is known.
NATIVE_ROLES = ("developer", "observation", "ipython", "environment")
_CALLERS = ("function_call", "tool_call")  # as a role, with the call for content
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_WEIGHT_KEYS = ("weight", "train", "training")
_TEXT_PARTS = (None, "text", "input_text", "output_text", "refusal")
_MEDIA = ("image", "image_url", "input_image", "audio", "input_audio", "audio_url", "video", "video_url", "file")


def role_of(name: str) -> str:
    """One of system, user, assistant and tool, for any known name of these. Another name is returned as it is."""
    return _ROLES.get(name) or _ROLES.get(_folded(name), name)


def messages(name: str, value: Any) -> Messages:
    """The field `name`, which must hold a list of messages."""
    if not isinstance(value, list | tuple) or not value:
        raise InputError(f"field {name!r} holds {fields.sample(value)}, where a list of messages is needed.")
    return [one for number, given in enumerate(value) for one in _read(f"{name}[{number}]", given)]


def text_or_messages(name: str, value: Any) -> str | Messages:
    if isinstance(value, Mapping):
        return messages(name, [value])
    return messages(name, value) if isinstance(value, list | tuple) else fields.text(name, value)


def text_of(message: Message, joint: str = "") -> str:
    """A message's content as one text, with `joint` between its parts."""
    content = message["content"]
    if isinstance(content, str):
        return content
    return joint.join(part["text"] for part in content) if is_parts(content) else as_json(content)


def shared_length(one: str | Messages, other: str | Messages) -> int:
    """The length of the start that two texts, or two conversations, share."""
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def is_parts(content: Any) -> bool:
    return isinstance(content, list) and bool(content) and all(_is_text_part(part) for part in content)


def arguments_of(call: Message) -> dict[str, Any] | str:
    """A call's arguments as a dict. Text that is no JSON object, as in a rejected answer, stays text."""
    given = call["function"]["arguments"]
    try:
        parsed = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        return given
    return parsed if isinstance(parsed, dict) else given


def as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{fields.sample(value)} cannot be written as JSON ({error}). Give it as text.") from None


def _read(name: str, given: Any) -> Messages:
    """One message; or several, where it has tools' results among its parts."""
    if not isinstance(given, Mapping):
        raise _no_message(name, given)
    role, content = given.get("role"), given.get("content")
    if len(given) == 2 and type(content) is str and role in ("user", "assistant", "system"):
        return [{"role": role, "content": fields.text(f"{name}.content", content)}]
    message = {key: value for key, value in given.items() if value is not None}
    if isinstance(message.get("from"), str) and "value" in given:
        speaker = message.pop("from").lower()
        message |= {"role": role_of(speaker), "content": message.pop("value", None)}
    if not isinstance(message.get("role"), str):
        raise _no_message(name, given)
    role = _folded(message["role"])
    if role in _CALLERS:
        role, message["tool_calls"], message["content"] = "assistant", message.get("content"), None
    message["role"] = role if role in NATIVE_ROLES else _ROLES.get(role, message["role"])
    _settle_weight(name, message)
    results = _settle_content(name, message)
    _settle_reasoning(name, message)
    _settle_calls(name, message)
    if message["content"] is None:
        if results:
            return results
        if not (message.get("tool_calls") or message.get("reasoning_content")):
            raise InputError(f"field '{name}.content' holds None, where text is needed.")
        message["content"] = ""
    return [*results, message]


def _settle_weight(name: str, message: Message) -> None:
    weights = {key: message.pop(key) for key in _WEIGHT_KEYS if key in message}
    for key, weight in weights.items():
        if weight not in (0, 1):
            raise InputError(f"field '{name}.{key}' holds {weight!r:.40}, but a turn is trained or not. Use 1 or 0.")
    if not all(weights.values()):
        message["weight"] = 0


def _settle_content(name: str, message: Message) -> Messages:
    """Leave text in `content`, and move other parts to their own keys. Returns the results among them."""
    content = message.setdefault("content", None)
    if content is None:
        content = message["content"] = message.pop("parts", None) or message.pop("refusal", None)
    if content is None:
        return []
    parts = [content] if isinstance(content, Mapping) else content
    if role_of(message["role"]) == "tool" and not isinstance(content, str) and not _are_typed(parts):
        as_json(content)
        return []
    if not isinstance(parts, list | tuple):
        fields.text(f"{name}.content", content)
        return []
    texts, results = [], []
    for number, part in enumerate(parts):
        where = f"{name}.content[{number}]"
        part = {key: value for key, value in part.items() if value is not None} if isinstance(part, Mapping) else part
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in ("thinking", "reasoning"):
            thought = part.get(kind, part.get("text"))
            thought = "".join(_text(where, one) for one in (thought if isinstance(thought, list) else [thought]))
            message["reasoning_content"] = message.get("reasoning_content", "") + thought
        elif kind == "tool_use":
            message["tool_calls"] = [*message.get("tool_calls", ()), part]
        elif kind == "tool_result":
            result = {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": part.get("content", "")}
            results += _read(where, result)
        else:
            texts.append(_text(where, part))
    several = [{"type": "text", "text": text} for text in texts]
    message["content"] = several if len(texts) > 1 else texts[0] if texts else None if results else ""
    return results


def _text(name: str, part: Any) -> str:
    if not isinstance(part, Mapping):
        return fields.text(name, part)
    kind = part.get("type")
    if kind in _MEDIA or any(part.get(key) is not None for key in _MEDIA):
        raise InputError(
            f"field {name!r} is not text but {kind or 'media'}, and abreast trains on text only. Remove it."
        )
    keys = [key for key in ("text", "content", "value", "refusal") if part.get(key) is not None]
    if kind not in _TEXT_PARTS or not keys:
        raise InputError(f"field {name!r} holds {fields.sample(part)}, where a dict of 'type' and 'text' is needed.")
    return fields.text(name, part[keys[0]])


def _are_typed(parts: Any) -> bool:
    """Whether a tool's result is a list of parts, and not data that the tool returned."""
    kinds = (*_TEXT_PARTS[1:], *_MEDIA)
    if not isinstance(parts, list | tuple) or not parts or not all(isinstance(part, Mapping) for part in parts):
        return False
    filled = [{key for key, value in part.items() if value is not None} for part in parts]
    return all(
        keys == {"text"} or (part.get("type") in kinds and bool(keys & {"text", "content", *_MEDIA}))
        for part, keys in zip(parts, filled, strict=True)
    )


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.keys() == {"type", "text"} and part["type"] == "text"


def _settle_reasoning(name: str, message: Message) -> None:
    given = [fields.text(f"{name}.{key}", message.pop(key)) for key in REASONING_KEYS if key in message]
    if len({text.strip() for text in given} - {""}) > 1:
        raise InputError(f"field {name!r} has two different texts of reasoning. Keep one, as 'reasoning_content'.")
    if given:
        message["reasoning_content"] = max(given, key=len)


def _settle_calls(name: str, message: Message) -> None:
    old = message.pop("function_call", None)
    calls = message.pop("tool_calls", None) or old
    if isinstance(calls, str):
        try:
            calls = json.loads(calls)
        except (ValueError, RecursionError):
            raise InputError(
                f"field {name!r} is a function call, but {fields.sample(calls)} is not JSON. Mend it."
            ) from None
    if calls:
        message["tool_calls"] = [_call(name, call) for call in (calls if isinstance(calls, list | tuple) else [calls])]


def _call(name: str, given: Any) -> Message:
    function = (given.get("function") or given) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise InputError(f"field {name!r} has the call {fields.sample(given)}, which needs a 'name' and 'arguments'.")
    keys = ("arguments", "parameters", "args", "input")
    arguments: Any = next((function[key] for key in keys if function.get(key) not in (None, "")), {})
    arguments = dict(arguments) if isinstance(arguments, Mapping) else arguments
    fields.text(f"{name}.arguments", written := arguments if isinstance(arguments, str) else as_json(arguments))
    known = {"id": str(given["id"])} if given.get("id") is not None else {}
    function = {"name": function["name"], "arguments": arguments if isinstance(arguments, dict) else written}
    return {**known, "type": "function", "function": function}


def _folded(role: str) -> str:
    return role.strip().rstrip(".:").lower()


def _no_message(name: str, given: Any) -> InputError:
    return InputError(f"field {name!r} holds {fields.sample(given)}, where a dict of 'role' and 'content' is needed.")
