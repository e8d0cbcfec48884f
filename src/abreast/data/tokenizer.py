"""Text and conversations to token ids."""

import copy
import re
from typing import Any

import jinja2
import numpy as np

from abreast.data.fields import Messages
from abreast.data.long_text import token_ids
from abreast.data.sequence import common_length
from abreast.errors import InputError

_PROBE = "\ue000"  # a private-use character, which no template adds or trims


class Encoder:
    """A tokenizer that gives one BOS at most, and adds EOS only where asked."""

    def __init__(self, tokenizer: Any) -> None:
        # A copy, because a fast tokenizer cannot serve two threads, and rows are encoded in the background.
        self._tokenizer = copy.deepcopy(tokenizer)
        self._two_bos = [tokenizer.bos_token_id] * 2
        bare, full = self._ids("a").tolist(), self._tokenizer("a")["input_ids"]
        start = full.index(bare[0]) if bare and bare[0] in full else 0
        eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._opening, self._closing = full[:start], eos or full[start + len(bare) :]
        self._added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]

    def text(self, text: str, *, close: bool = False) -> list[int]:
        return self.plain(text, close=close).tolist()

    def plain(self, text: str, *, close: bool = False) -> np.ndarray:
        """Plain text, opened as the tokenizer opens it. With `close`, it ends in EOS, or in an encoder's separator."""
        ids = self._ids(text)
        if ids[: len(self._opening)].tolist() != self._opening:
            ids = np.insert(ids, 0, self._opening)
        if close and self._closing and ids[-len(self._closing) :].tolist() != self._closing:
            ids = np.insert(ids, len(ids), self._closing)
        return ids

    def chat(self, messages: Messages, *, reply: bool = False, **options: Any) -> np.ndarray:
        """A conversation. With `reply`, it ends where the assistant is to speak."""
        return self._ids(self._render(messages, reply, options))

    def assistant_mask(self, messages: Messages, **options: Any) -> np.ndarray:
        """Which tokens of `chat(messages)` the assistant wrote, with the ends of its turns."""
        whole = self._render(messages, False, options)
        ids = self._ids(whole)
        template = self._tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
        if re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", template):
            marked = self._tokenizer.apply_chat_template(
                messages, return_dict=True, return_assistant_tokens_mask=True, **options
            )
            return np.array(marked["assistant_masks"][-len(ids) :], bool)
        mask = np.zeros(len(ids), bool)
        for number, message in enumerate(messages):
            if message["role"] == "assistant":
                span = self._turn(messages, number, whole, options)
                start, stop = (common_length(self._ids(whole[:place]), ids) for place in span)
                mask[start:stop] = True
        return mask

    def end_of_turn(self) -> int | None:
        """The special token with which the chat template closes the assistant's turn."""
        exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _PROBE}]
        try:
            closing = self._render(exchange, False, {}).rpartition(_PROBE)[2]
        except InputError:
            return None
        ids = self._ids(closing[: self._through_special(closing, 0)])
        return int(ids[-1]) if len(ids) else None

    def _turn(self, messages: Messages, number: int, whole: str, options: dict[str, Any]) -> tuple[int, int]:
        """Where message `number` lies in the rendered conversation, without its header."""
        before = self._render(messages[:number], True, options) if number else _PROBE
        through = self._render(messages[: number + 1], False, options)
        if whole.startswith(before) and whole.startswith(through):
            return len(before), len(through)
        # The template writes a turn differently once others follow. See what changes when the turn does.
        blank = {"role": "assistant", "content": _PROBE}
        other = self._render([*messages[:number], blank, *messages[number + 1 :]], False, options)
        start = common_length(list(whole), list(other))
        stop = len(whole) - common_length(list(whole[start:][::-1]), list(other[start:][::-1]))
        return len(before) if whole.startswith(before) else start, self._through_special(whole, stop)

    def _through_special(self, text: str, start: int) -> int:
        """The end of the special token that stands at `start`, after any white space; or else `start`."""
        rest = text[start:].lstrip()
        lengths = [len(token) for token in self._added if rest.startswith(token)]
        return len(text) - len(rest) + max(lengths) if lengths else start

    def _render(self, messages: Messages, reply: bool, options: dict[str, Any]) -> str:
        if not self._tokenizer.chat_template and "chat_template" not in options:
            raise InputError(
                "it is a conversation, but the tokenizer has no chat template. "
                "Set `tokenizer.chat_template`, or use plain text."
            )
        reply = reply and not options.get("continue_final_message")
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=reply, **options)
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"the chat template refuses these messages: {error}") from None

    def _ids(self, text: str) -> np.ndarray:
        ids = token_ids(self._tokenizer, text)
        while ids[:2].tolist() == self._two_bos:
            ids = ids[1:]
        return ids
