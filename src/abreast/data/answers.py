"""A row's prompt and its answers, from the columns that people keep them in."""

from collections.abc import Mapping
from typing import Any

from abreast.data import conversation, fields
from abreast.data.conversation import role_of, text_of
from abreast.data.fields import Messages
from abreast.errors import InputError

Said = str | Messages

PAIR = ("chosen", "rejected")
_REQUESTS = ("instruction", "question", "query", "input")


def from_openai(row: dict[str, Any]) -> dict[str, Any]:
    """A row of OpenAI's preference files, under the usual names. Any other row is returned as it is."""
    outputs = row.get("preferred_output"), row.get("non_preferred_output")
    if None not in outputs and row.get("chosen") is None:
        row = row | {"prompt": row.get("prompt") or row.get("input")} | dict(zip(PAIR, outputs, strict=True))
    if isinstance(request := row.get("prompt"), Mapping) and "messages" in request:
        row = row | {"prompt": request["messages"], "tools": request.get("tools") or row.get("tools")}
    return row


def opened(row: Mapping[str, Any], said: Any) -> Any:
    """A prompt or a conversation, after the row's `system` column, unless it has a system prompt already."""
    system = row.get("system")
    if not system or isinstance(system, int | float):  # a number is the user's own data, or a table's NaN
        return said
    system = fields.text("system", system)
    if isinstance(said, str):
        return said if system.strip() in said else f"{system}\n\n{said}"
    first = conversation.messages("prompt", said[:1])[0]
    return said if role_of(first["role"]) == "system" else [{"role": "system", "content": system}, *said]


def request(row: Mapping[str, Any]) -> str:
    """What a row without a `prompt` asks, in columns such as `question`. It is empty if there are none."""
    parts = [row[name] for name in _REQUESTS if isinstance(row.get(name), str) and row[name].strip()]
    return "\n\n".join(dict.fromkeys(parts))


def read(held: Mapping[str, Any], names: tuple[str, ...]) -> tuple[Any, list[Any]]:
    """The prompt, and the answers in the columns `names` without it. All are text, or all are messages.

    Where a pair has no prompt, it is the start that the two share, and may be empty.
    """
    first = conversation.text_or_messages(names[0], held[names[0]])
    answers: list[Any] = [first, *(_like(first, name, held[name]) for name in names[1:])]
    prompt = conversation.text_or_messages("prompt", held["prompt"]) if "prompt" in held else _implied(held, answers)
    if prompt is None:
        prompt, answers = _split(*answers)
    elif isinstance(prompt, str) and isinstance(first, str):
        if len(answers) > 1 and all(str(answer).startswith(prompt) for answer in answers):
            answers = [answer[len(prompt) :] for answer in answers]
    elif isinstance(prompt, str):
        prompt, answers = _plain_prompt(names[0], prompt, answers)
    else:
        spoken = [[{"role": "assistant", "content": one}] if isinstance(one, str) else one for one in answers]
        prompt, answers = _without_repeats(prompt, spoken)
    return opened(held, prompt) if prompt or "prompt" in held else prompt, answers


def _like(first: Said, name: str, value: Any) -> Said:
    if isinstance(first, str):
        return fields.text(name, value)
    return conversation.messages(name, [value] if isinstance(value, Mapping) else value)


def _implied(held: Mapping[str, Any], answers: list[Any]) -> Said | None:
    """The prompt of a pair without that column, if another column holds it and the answers do not."""
    plain = isinstance(answers[0], str)
    if not plain and _role(answers[0][0]) != "assistant":
        return None
    for name in ("messages", "conversations"):
        if name in held and _role((turns := conversation.messages(name, held[name]))[-1]) != "assistant":
            return turns
    asked = request(held)
    if not asked or (plain and asked.partition("\n")[0].strip() in _split(*answers)[0]):
        return None
    return asked + "\n\n" * plain


def _plain_prompt(name: str, prompt: str, answers: list[Any]) -> tuple[Messages, list[Messages]]:
    """Beside answers that are messages, it is the user's message, or else a copy of what they open with."""
    opening = next((n for n, one in enumerate(answers[0]) if _role(one) == "assistant"), len(answers[0]))
    if not any(_role(message) == "user" for message in answers[0][:opening]):
        systems = answers[0][:opening] if all(one[:opening] == answers[0][:opening] for one in answers) else []
        return [*systems, {"role": "user", "content": prompt}], [answer[len(systems) :] for answer in answers]
    asked = "".join(prompt.split())
    said = ["".join(text_of(message).split()) for message in answers[0] if _role(message) == "user"]
    if not any(_is_copy(*sorted((text, asked), key=len)) for text in said):
        raise InputError(
            f"field {name!r} holds a conversation that does not say the row's 'prompt'. Remove one of the two."
        )
    return _split(*answers) if len(answers) > 1 else (answers[0][:opening], [answers[0][opening:]])


def _is_copy(short: str, long: str) -> bool:
    """A copy may have labels around it, as in "Human: ... Assistant:". A few letters are in any text by chance."""
    return short == long or (len(short) >= 8 and short in long)


def _without_repeats(prompt: Messages, answers: list[Messages]) -> tuple[Messages, list[Messages]]:
    """Answers may open with their prompt, and only one of the two may have the system's message."""
    bare = _without_system(prompt)
    for number, answer in enumerate(answers):
        rest = _without_system(answer)
        for start in range(len(bare)):
            repeat = bare[start:]
            if _role(repeat[0]) != "assistant" and len(rest) > len(repeat) and all(map(_same, repeat, rest)):
                own = answer[: len(answer) - len(rest)]
                prompt = prompt if len(bare) < len(prompt) else own + prompt
                said = [message for message in own if not any(_same(message, known) for known in prompt)]
                answers[number] = said + rest[len(repeat) :]
                break
    return prompt, answers


def _split(chosen: Any, rejected: Any) -> tuple[Any, list[Any]]:
    """The start that two texts or conversations share, and what is left of each."""
    shared = conversation.shared_length(chosen, rejected)
    if isinstance(chosen, str):
        shared -= chosen[:shared].endswith(" ")  # a space belongs to the word after it
    else:
        shared -= shared in (len(chosen), len(rejected))  # each side keeps a message
    return chosen[:shared], [chosen[shared:], rejected[shared:]]


def _without_system(messages: Messages) -> Messages:
    return messages[1:] if _role(messages[0]) == "system" else messages


def _same(one: dict[str, Any], other: dict[str, Any]) -> bool:
    alike = _role(one) == _role(other) and one.get("tool_calls") == other.get("tool_calls")
    return alike and text_of(one).strip() == text_of(other).strip()


def _role(message: dict[str, Any]) -> str:
    return role_of(message["role"])
