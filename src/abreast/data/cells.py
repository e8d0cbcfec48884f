"""Values that a table holds as text: labels, margins, and lists written as JSON or as Python prints them."""

import ast
import json
import math
import re
from typing import Any

from abreast.data import answers
from abreast.errors import InputError

_TRUE, _FALSE = {"true", "yes", "1", "1.0"}, {"false", "no", "0", "0.0"}
_LISTS = re.compile(r"messages|conversations|history|chat_template_kwargs|\w+_(ids|masks?)|seq_lengths")
_STARTS_WITH_A_MESSAGE = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_STARTS_WITH_A_REQUEST = re.compile(r"""\s*\{\s*["'](messages|tools)["']\s*:""")  # as in OpenAI's preference files
_ANSWERS = ("completion", "chosen", "rejected")
_LONGEST_LITERAL = 2**20  # Python's parser takes many times a text's size in memory


def parsed(row: dict[str, Any], used: frozenset[str]) -> dict[str, Any]:
    """The row, with values in place of text in the `used` columns. Others stay as they are."""
    texts = {name: value for name, value in row.items() if name in used and isinstance(value, str)}
    chats = {name for name, text in texts.items() if _STARTS_WITH_A_MESSAGE.match(text)}
    if row.get("preferred_output") and _STARTS_WITH_A_REQUEST.match(texts.get("prompt", "")):
        chats.add("prompt")
    # After a plain prompt, one answer that looks like messages is text to be learned. A pair of them is messages.
    is_text = "prompt" in texts.keys() - chats and not chats.issuperset(answers.PAIR)
    spoken = chats & {"prompt", *(() if is_text else _ANSWERS)}
    values = {name: _structure(name, text) for name, text in texts.items() if name in spoken or _LISTS.fullmatch(name)}
    if "labels" in texts and row.get("input_ids") is not None:
        values["labels"] = _structure("labels", texts["labels"])
    values |= {name: read(texts[name]) for name, read in (("label", _label), ("margin", _margin)) if name in texts}
    return answers.from_openai(row | values) if isinstance(values.get("prompt"), dict) else row | values


def of_a_message(fields: dict[str, Any]) -> dict[str, Any]:
    """A message's further fields, with values in place of the text of `tool_calls` and `weight`."""
    texts = [name for name in ("tool_calls", "weight") if isinstance(fields.get(name), str)]
    return fields | {name: _structure(name, fields[name]) for name in texts}


def _structure(name: str, text: str) -> Any:
    for read in (json.loads, ast.literal_eval)[: 1 + (len(text) <= _LONGEST_LITERAL)]:
        try:
            return read(text.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    raise InputError(f"field {name!r} holds {text[:40]!r}, which is not JSON. Mend it, or map the column otherwise.")


def _label(text: str) -> bool:
    if text.strip().lower() not in _TRUE | _FALSE:
        raise InputError(f"field 'label' holds {text[:40]!r}. Use true or false, yes or no, or 1 or 0.")
    return text.strip().lower() in _TRUE


def _margin(text: str) -> float:
    try:
        # A comma is a decimal one, unless it could as well part thousands.
        value = float(text if re.search(r"[1-9]\d*,\d{3}\s*$", text) else text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"field 'margin' holds {text[:40]!r}, where a number such as 1.5 is needed.")
    return value
