"""The fields of a row, checked. Errors name the field; whoever reads the row adds its number."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from abreast.errors import InputError

Messages = list[dict[str, Any]]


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
        raise InputError(f"field {name!r} holds {sample(value)}, where text is needed.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"field {name!r} has a broken character at {error.start}. Mend or remove it.") from None
    return value


def integers(name: str, value: Any, *, length: int | None = None) -> np.ndarray:
    try:
        array = np.asarray(value.tolist() if hasattr(value, "tolist") else value)
    except ValueError:
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        raise InputError(f"field {name!r} holds {sample(value)}, where a list of whole numbers is needed.")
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
        raise InputError(f"field 'chat_template_kwargs' holds {sample(given)}, where a dict is needed.")
    options = present(given)
    tools = fields.get("tools")
    try:
        tools = json.loads(tools) if isinstance(tools, str) and tools else tools
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"field 'tools' is not JSON ({error}). Give a list of tool schemas.") from None
    tools = tools or _functions(fields.get("functions"))
    if tools and not (isinstance(tools, list | tuple) and all(isinstance(one, dict) or callable(one) for one in tools)):
        raise InputError(f"field 'tools' holds {sample(tools)}, where a list of tool schemas is needed.")
    return {**options, "tools": tools} if tools else options


def _functions(given: Any) -> list[dict[str, Any]]:
    """OpenAI's older name for tools. A column of that name may also be the user's own."""
    schemas = isinstance(given, list) and all(
        isinstance(one, dict) and {"name", "parameters"} <= set(one) for one in given
    )
    return [{"type": "function", "function": function} for function in given] if schemas else []


def sample(value: Any) -> str:
    shown = repr(value)
    return shown if len(shown) <= 60 else f"{shown[:57]}..."
