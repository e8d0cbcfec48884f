"""Find a row's prompt and its answers, in whichever columns they are, and separate them from each other."""

from collections.abc import Mapping
from typing import NamedTuple, overload

from abreast.data import fields
from abreast.data.fields import Message, Messages, message_role, message_text, shared_length
from abreast.errors import InputError

PAIR = ("chosen", "rejected")
_QUESTION_COLUMNS = ("instruction", "question", "query", "input")


class PlainText(NamedTuple):
    prompt: str
    answers: list[str]


class Conversation(NamedTuple):
    prompt: Messages
    answers: list[Messages]


def split_prompt(row: Mapping[str, object], columns: tuple[str, ...]) -> PlainText | Conversation:
    """Return the row's prompt, with its system prompt, and the answer in each of the `columns`, without the prompt.

    `row` has no nulls. If a pair has no prompt in any column, it is the answers' common prefix, which may be empty.
    """
    first = fields.parse_text_or_messages(columns[0], row[columns[0]])
    if isinstance(first, str):
        parts = _split_texts(row, [first, *(fields.parse_text(name, row[name]) for name in columns[1:])])
    else:
        conversations = [first, *(fields.parse_conversation(name, row[name]) for name in columns[1:])]
        parts = _split_conversations(row, columns[0], conversations)
    if not parts.prompt and "prompt" not in row:
        return parts
    if isinstance(parts, PlainText):
        return PlainText(add_system_prompt(row, parts.prompt), parts.answers)
    return Conversation(add_system_prompt(row, parts.prompt), parts.answers)


def from_openai(row: dict[str, object]) -> dict[str, object]:
    """Return a row of OpenAI's preference files with the usual columns added. Return any other row itself."""
    chosen, rejected = row.get("preferred_output"), row.get("non_preferred_output")
    if chosen is not None and rejected is not None and row.get("chosen") is None:
        row = row | {"prompt": row.get("prompt") or row.get("input"), "chosen": chosen, "rejected": rejected}
    request = row.get("prompt")
    if isinstance(request, Mapping) and "messages" in request:
        row = row | {"prompt": request["messages"], "tools": request.get("tools") or row.get("tools")}
    return row


@overload
def add_system_prompt(row: Mapping[str, object], prompt: str) -> str: ...
@overload
def add_system_prompt(row: Mapping[str, object], prompt: Messages) -> Messages: ...
def add_system_prompt(row: Mapping[str, object], prompt: str | Messages) -> str | Messages:
    """Put the row's `system` column before a prompt or conversation, unless that has a system prompt already."""
    system = row.get("system")
    if not system or isinstance(system, int | float):  # a number is the user's own data, or a table's NaN
        return prompt
    system = fields.parse_text("system", system)
    if isinstance(prompt, str):
        return prompt if system.strip() in prompt else f"{system}\n\n{prompt}"
    first = fields.parse_messages("prompt", prompt[:1])[0]
    return prompt if message_role(first) == "system" else [{"role": "system", "content": system}, *prompt]


def find_question(row: Mapping[str, object]) -> str:
    """Return the text in columns such as `question`, which may stand in for `prompt`. It is empty if there are none."""
    values = (row.get(name) for name in _QUESTION_COLUMNS)
    texts = [value for value in values if isinstance(value, str) and value.strip()]
    return "\n\n".join(dict.fromkeys(texts))


def _split_texts(row: Mapping[str, object], answers: list[str]) -> PlainText | Conversation:
    prompt = _find_prompt(row)
    if prompt is None:
        common = _split_common_text(*answers)
        question = find_question(row)
        if not question or question.partition("\n")[0].strip() in common.prompt:
            return common
        prompt = f"{question}\n\n"
    if not isinstance(prompt, str):
        return _remove_repeated_prompt(prompt, [[{"role": "assistant", "content": answer}] for answer in answers])
    if len(answers) > 1 and all(answer.startswith(prompt) for answer in answers):
        answers = [answer.removeprefix(prompt) for answer in answers]
    return PlainText(prompt, answers)


def _split_conversations(row: Mapping[str, object], column: str, answers: list[Messages]) -> Conversation:
    if "prompt" not in row and message_role(answers[0][0]) != "assistant":  # the answers open with their prompt
        return _split_common_messages(*answers)
    prompt = _find_prompt(row)
    if prompt is None:
        prompt = find_question(row)
        if not prompt:
            return _split_common_messages(*answers)
    if isinstance(prompt, str):
        return _reconcile_text_prompt(column, prompt, answers)
    return _remove_repeated_prompt(prompt, answers)


def _find_prompt(row: Mapping[str, object]) -> str | Messages | None:
    """Return the `prompt`, or else a conversation in the row that still waits for its answer."""
    if "prompt" in row:
        return fields.parse_text_or_messages("prompt", row["prompt"])
    for name in ("messages", "conversations"):
        if name in row:
            messages = fields.parse_messages(name, row[name])
            if message_role(messages[-1]) != "assistant":
                return messages
    return None


def _reconcile_text_prompt(column: str, prompt: str, answers: list[Messages]) -> Conversation:
    """Beside answers that are messages, a text prompt is the user's message, or a copy of one that they open with."""
    first = answers[0]
    roles = [message_role(message) for message in first]
    length = roles.index("assistant") if "assistant" in roles else len(first)
    opening = first[:length]
    if "user" not in roles[:length]:
        system = opening if all(answer[:length] == opening for answer in answers) else []
        user = {"role": "user", "content": prompt}
        return Conversation([*system, user], [answer[len(system) :] for answer in answers])
    if not any(_is_copy(prompt, message_text(message)) for message in first if message_role(message) == "user"):
        raise InputError(
            f"field {column!r} holds a conversation that does not say the row's 'prompt'. Remove one of the two."
        )
    return _split_common_messages(*answers) if len(answers) > 1 else Conversation(opening, [first[length:]])


def _is_copy(first: str, second: str) -> bool:
    """A copy may have labels around it, as in "Human: ... Assistant:". A few letters are in any text by chance."""
    short, long = sorted(("".join(text.split()) for text in (first, second)), key=len)
    return short == long or (len(short) >= 8 and short in long)


def _remove_repeated_prompt(prompt: Messages, answers: list[Messages]) -> Conversation:
    """Answers may open with the prompt or its last turns, and only one of the two may have the system message."""
    _, prompt_turns = _split_system(prompt)
    trimmed = []
    for answer in answers:
        system, turns = _split_system(answer)
        if repeated := _count_repeated_turns(prompt_turns, turns):
            if len(prompt) == len(prompt_turns):
                prompt = system + prompt
            system = [message for message in system if not any(_same_message(message, known) for known in prompt)]
        trimmed.append(system + turns[repeated:])
    return Conversation(prompt, trimmed)


def _count_repeated_turns(prompt: Messages, answer: Messages) -> int:
    """Return the length of the longest end of `prompt` that `answer` opens with and goes on from."""
    for start, message in enumerate(prompt):
        end = prompt[start:]
        if message_role(message) != "assistant" and len(answer) > len(end) and all(map(_same_message, end, answer)):
            return len(end)
    return 0


def _split_common_text(chosen: str, rejected: str) -> PlainText:
    prompt = chosen[: shared_length(chosen, rejected)].removesuffix(" ")  # a space belongs to the word after it
    return PlainText(prompt, [chosen[len(prompt) :], rejected[len(prompt) :]])


def _split_common_messages(chosen: Messages, rejected: Messages) -> Conversation:
    length = min(shared_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)  # each side keeps a message
    return Conversation(chosen[:length], [chosen[length:], rejected[length:]])


def _split_system(messages: Messages) -> tuple[Messages, Messages]:
    length = 1 if message_role(messages[0]) == "system" else 0
    return messages[:length], messages[length:]


def _same_message(first: Message, second: Message) -> bool:
    return (
        message_role(first) == message_role(second)
        and first.get("tool_calls") == second.get("tool_calls")
        and message_text(first).strip() == message_text(second).strip()
    )
