"""The fields of a row, checked. Errors name the field; whoever reads the row adds its number."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from abreast.errors import InputError

Messages = list[dict[str, Any]]

_SHAREGPT_ROLES = {"human": "user", "observation": "tool", **dict.fromkeys(("gpt", "chatgpt", "bot"), "assistant")}


def present(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that hold something. Tables fill the gaps between rows of different forms with None."""
    for name in ("image", "images"):
        if fields.get(name) not in (None, []):
            raise InputError(f"field {name!r} holds images, and abreast trains on text only. Remove the column.")
    return {name: value for name, value in fields.items() if value is not None}


def wrong_columns(fields: Mapping[str, Any], accepted: str) -> InputError:
    found = ", ".join(repr(name) + " (empty)" * (value is None) for name, value in fields.items()) or "none"
    return InputError(f"found the columns {found}, but a row needs {accepted}. Rename or fill the columns.")


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"field {name!r} holds {_sample(value)}, where text is needed.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"field {name!r} has a broken character at {error.start}. Mend or remove it.") from None
    return value


def messages(name: str, value: Any) -> Messages:
    if not isinstance(value, list | tuple) or not value:
        raise InputError(f"field {name!r} holds {_sample(value)}, where a list of messages is needed.")
    return [_message(f"{name}[{number}]", message) for number, message in enumerate(value)]


def text_or_messages(name: str, value: Any) -> str | Messages:
    return messages(name, value) if isinstance(value, list | tuple) else text(name, value)


def integers(name: str, value: Any, *, length: int | None = None) -> np.ndarray:
    try:
        array = np.asarray(value.tolist() if hasattr(value, "tolist") else value)
    except ValueError:
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        raise InputError(f"field {name!r} holds {_sample(value)}, where a list of whole numbers is needed.")
    if length is not None and len(array) != length:
        raise InputError(f"field {name!r} has {len(array)} entries for {length} tokens. It needs one for each.")
    return array.astype(np.int64)


def check_vocabulary(name: str, ids: np.ndarray, vocabulary: int) -> None:
    if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        raise InputError(
            f"field {name!r} has the token {outside[0]}, but the model knows only 0 to {vocabulary - 1}. "
            "Use the model's own tokenizer, or resize its embeddings."
        )


def template_options(fields: Mapping[str, Any]) -> dict[str, Any]:
    """What a row passes to the chat template."""
    if not isinstance(given := fields.get("chat_template_kwargs") or {}, Mapping):
        raise InputError(f"field 'chat_template_kwargs' holds {_sample(given)}, where a dict is needed.")
    options = present(given)
    tools = fields.get("tools")
    try:
        tools = json.loads(tools) if isinstance(tools, str) and tools else tools
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"field 'tools' is not JSON ({error}). Give a list of tool schemas.") from None
    return {**options, "tools": tools} if tools else options


def _message(name: str, message: Any) -> dict[str, Any]:
    if isinstance(message, Mapping) and isinstance(message.get("from"), str) and "value" in message:
        message = _from_sharegpt(name, message["from"].lower(), message["value"])
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"field {name!r} holds {_sample(message)}, where a dict of 'role' and 'content' is needed.")
    kept = {key: value for key, value in message.items() if value is not None}
    if "tool_calls" in kept:
        kept.setdefault("content", "")
    if not isinstance(kept.get("content"), list):
        text(f"{name}.content", kept.get("content"))
    return kept


def _from_sharegpt(name: str, speaker: str, value: Any) -> dict[str, Any]:
    if speaker != "function_call":
        return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": value}
    try:
        calls = json.loads(text(f"{name}.value", value))
    except (json.JSONDecodeError, RecursionError):
        raise InputError(f"field {name!r} is a function call, but {_sample(value)} is not JSON. Mend it.") from None
    calls = calls if isinstance(calls, list) else [calls]
    return {"role": "assistant", "tool_calls": [{"type": "function", "function": call} for call in calls]}


def _sample(value: Any) -> str:
    shown = repr(value)
    return shown if len(shown) <= 60 else f"{shown[:57]}..."
