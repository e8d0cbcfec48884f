"""How one model's chat template speaks of tools: reading its calls, and handing it their results."""

import re
from collections.abc import Collection
from typing import Any

from abreast.data.fields import Messages
from abreast.data.sample import common_length
from abreast.data.tokenizer import Encoder
from abreast.errors import InputError
from abreast.rollout.tools import notations
from abreast.rollout.tools.notations import ARGUMENTS, NAME, Call, Notation

_ASKED = [{"role": "user", "content": "a"}]
_RESULT = "zq_result"
_ID = "000000000"  # some templates insist on an id of nine characters
# A notation must also get this right, though it was learned from another call.
_TRIAL = {"count": 3, "digits": "007", "items": [1, 2], "words": 'a "b"\n c'}
_KINDS = {"count": "integer", "digits": "string", "items": "array", "words": "string"}
_TRIAL_SCHEMA = {"function": {"name": NAME, "parameters": {"properties": {k: {"type": v} for k, v in _KINDS.items()}}}}


class Dialect:
    """The tokenizer's `response_template` reads calls. Without one, their notation is learned from the template."""

    def __init__(self, tokenizer: Any, stops: Collection[int], template_options: dict[str, Any]) -> None:
        self._tokenizer, self._encoder = tokenizer, Encoder(tokenizer)
        self._stops, self._options = stops, template_options
        try:
            shown = self._decode(self.results([{"role": "tool", "name": NAME, "content": _RESULT}]))
        except InputError as error:
            raise InputError(f"tools cannot be used with this model: {error}") from None
        if _RESULT not in shown:
            raise InputError("tools cannot be used with this model: its chat template drops the results of tools.")
        self._notation = None if getattr(tokenizer, "response_template", None) else self._learn()
        self._reasons = "reasoning_content" in str(tokenizer.chat_template)
        special = [re.escape(token.content) for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(special))

    def message(self, before: list[int], turn: list[int], schemas: list[dict[str, Any]]) -> dict[str, Any]:
        """The assistant's message in a `turn`. One whose calls are malformed is plain text."""
        try:
            if self._notation:
                return self._read(self._notation, self._decode(turn[: self._stop(turn, len(turn) - 1)]), schemas)
            parsed = self._tokenizer.parse_response(turn, prefix=before, tools=schemas)
            functions = [call.get("function", call) for call in parsed.pop("tool_calls", None) or []]
            calls = _calls([(function.get("name"), function.get("arguments") or {}) for function in functions])
            return {**parsed, "role": "assistant", "content": self._plain(parsed.get("content") or ""), **calls}
        except (ValueError, TypeError, AttributeError, RecursionError):
            return {"role": "assistant", "content": self._plain(self._decode(turn))}

    def results(self, messages: Messages, **options: Any) -> list[int]:
        """The tokens between the end of a turn that called these tools, and the start of the next.

        They are cut from a made-up conversation. The real one is never rendered again, since a template may write
        a turn otherwise than the model did. `options` are the row's, for the template.
        """
        name = messages[0]["name"]
        turn = self._render(
            [_turn(name, ARGUMENTS), *({**one, "tool_call_id": _ID} for one in messages)], reply=True, **options
        )
        start = common_length(
            turn, self._render([_turn(name, _TRIAL), {**messages[0], "tool_call_id": _ID}], **options)
        )
        if ARGUMENTS["zq_first"] not in self._decode(turn):
            raise InputError("its chat template writes no tool calls. Set `tokenizer.chat_template` to one that does.")
        if self._stop(turn, start) == len(turn):
            raise InputError("no token that stops generation follows a call. List the template's in eos_token_id.")
        return turn[self._stop(turn, start) + 1 :]

    def _learn(self) -> Notation:
        trial = self._written(_TRIAL)
        for notation in notations.candidates(self._written(ARGUMENTS)):
            try:
                if _calls_in(notation, trial, [_TRIAL_SCHEMA]) == [(NAME, _TRIAL)]:
                    return notation
            except ValueError:
                continue
        raise InputError(
            f"tools cannot be used with this model as it is: its chat template writes a call as {trial!r}, which "
            "abreast cannot read. Set `tokenizer.response_template`, with which transformers parses a model's turns."
        )

    def _written(self, arguments: dict[str, Any]) -> str:
        """What the model would write to make a call."""
        turn = self._render([_turn(NAME, arguments)])
        start = common_length(turn, self._render([{"role": "assistant", "content": _RESULT}]))
        return self._decode(turn[start : self._stop(turn, start)])

    def _read(self, notation: Notation, text: str, schemas: list[dict[str, Any]]) -> dict[str, Any]:
        thought, closed, said = text.rpartition("</think>")
        calls = _calls(_calls_in(notation, said if notation.opening else self._plain(said), schemas))
        if calls:
            said = said.partition(notation.opening)[0].rstrip() if notation.opening else ""
        if closed and self._reasons:
            reasoning = self._plain(thought).replace("<think>", "", 1).strip()
            return {"role": "assistant", "reasoning_content": reasoning, "content": self._plain(said).lstrip(), **calls}
        return {"role": "assistant", "content": self._plain(thought + closed + said), **calls}

    def _render(self, messages: Messages, *, reply: bool = False, **options: Any) -> list[int]:
        return self._encoder.unchecked([*_ASKED, *messages], self._options | options, reply=reply)

    def _stop(self, tokens: list[int], start: int) -> int:
        """The place of the first token from `start` on that ends a turn, or else the end."""
        return next((place for place in range(start, len(tokens)) if tokens[place] in self._stops), len(tokens))

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def _plain(self, text: str) -> str:
        return self._special.sub("", text)


def _calls_in(notation: Notation, text: str, schemas: list[dict[str, Any]]) -> list[Call]:
    parts = text.split(notation.opening)[1:] if notation.opening else [text]
    return [call for part in parts for call in notation.read(part, schemas)]


def _calls(calls: list[Call]) -> dict[str, Any]:
    """A message's field for them."""
    if not all(isinstance(name, str) and name.isprintable() and isinstance(given, dict) for name, given in calls):
        raise ValueError(calls)
    listed = [{"type": "function", "function": {"name": name, "arguments": given}} for name, given in calls]
    return {"tool_calls": listed} if calls else {}


def _turn(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    call = {"type": "function", "id": _ID, "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}
