"""Text and conversations to token ids."""

import copy
from typing import Any, NamedTuple

import numpy as np

from abreast.data.chat.layout import Span
from abreast.data.chat.writer import Writer
from abreast.data.conversation import role_of
from abreast.data.fields import Messages
from abreast.data.long_text import token_ids, token_offsets
from abreast.data.sample import common_length
from abreast.errors import InputError


class Lesson(NamedTuple):
    """A conversation's tokens, which of them may be trained, and the text of its prompt."""

    ids: np.ndarray
    mask: np.ndarray
    prompt: str


class Encoder:
    """A tokenizer that gives one BOS at most, adds EOS only where asked, and loses nothing of a conversation."""

    def __init__(self, tokenizer: Any) -> None:
        # A copy, because a fast tokenizer cannot serve two threads, and rows are encoded in the background.
        self._tokenizer = copy.deepcopy(tokenizer)
        self._writer = Writer(self._tokenizer)
        self._two_bos = [tokenizer.bos_token_id] * 2
        bare, full = self.ids("a").tolist(), self._tokenizer("a")["input_ids"]
        start = full.index(bare[0]) if bare and bare[0] in full else 0
        eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._opening, self._closing = full[:start], eos or full[start + len(bare) :]

    def ids(self, text: str) -> np.ndarray:
        """A text that has its special tokens written out."""
        ids = token_ids(self._tokenizer, text)
        while ids[:2].tolist() == self._two_bos:
            ids = ids[1:]
        return ids

    def plain(self, text: str, *, close: bool = False) -> np.ndarray:
        """Plain text, opened as the tokenizer opens it. With `close`, it ends in EOS, or in an encoder's separator."""
        ids = self.ids(text)
        if ids[: len(self._opening)].tolist() != self._opening:
            ids = np.insert(ids, 0, self._opening)
        if close and self._closing and ids[-len(self._closing) :].tolist() != self._closing:
            ids = np.insert(ids, len(ids), self._closing)
        return ids

    def text(self, text: str, *, close: bool = False) -> list[int]:
        """The same, as a list."""
        return self.plain(text, close=close).tolist()

    def prompt(self, messages: Messages, options: dict[str, Any]) -> np.ndarray:
        """A conversation that ends where the assistant is to speak."""
        return self.ids(self._writer.write(messages, frozenset(), True, options).text)

    def scored(self, messages: Messages, first: int, options: dict[str, Any]) -> np.ndarray:
        """A conversation for a reward model to read. Its answer starts at message `first`."""
        return self.ids(self._writer.write(messages, _answers(messages, first), False, options).text)

    def lesson(self, messages: Messages, first: int, options: dict[str, Any], *, assistant_only: bool) -> Lesson:
        """A conversation to learn from message `first` on. The mask leaves out turns with `weight: 0`.

        With `assistant_only` it has only the assistant's turns, with their stop tokens.
        """
        trained = frozenset(number for number in _answers(messages, first) if "weight" not in messages[number])
        written = self._writer.write(messages, trained, False, options)
        text, layout = written.closed_text, written.layout
        ids = self.ids(text)
        if not assistant_only:
            mask = ~self._within(text, ids, written.spans(layout.weightless_spans))
        elif self._tokenizer.is_fast and layout.generated_spans is not None:
            mask = self._touching(text, len(ids), written.spans(layout.generated_spans))
        else:
            mask = self._within(text, ids, written.spans(layout.trained_spans))
        return Lesson(ids, mask, written.prompt(first) if first else "")

    def unchecked(self, messages: Messages, options: dict[str, Any], *, reply: bool = False) -> list[int]:
        """Whatever the template writes of these messages, given in the form that it takes."""
        template = self._writer.template(options)
        return self.ids(template.render(template.adapt(messages), reply, options)).tolist()

    def stop_tokens(self, options: dict[str, Any] | None = None) -> list[int]:
        """The tokens with which the chat template ends the assistant's turn."""
        try:
            return self._tokenizer.convert_tokens_to_ids(list(self._writer.template(options or {}).stops.all))
        except InputError:
            return []

    def _within(self, text: str, ids: np.ndarray, spans: list[Span]) -> np.ndarray:
        """A token that straddles the start of a span is in it, and one that straddles the end is not."""
        mask = np.zeros(len(ids), bool)
        for span in spans:
            start, stop = (len(ids) if end == len(text) else common_length(self.ids(text[:end]), ids) for end in span)
            mask[start:stop] = True
        return mask

    def _touching(self, text: str, length: int, spans: list[Span]) -> np.ndarray:
        """The tokens that overlap a span, as transformers counts them for `{% generation %}`."""
        starts, stops = token_offsets(self._tokenizer, text)[-length:].T
        mask = np.zeros(length, bool)
        for start, stop in spans:
            mask |= (stops > start) & (starts < stop)
        return mask


def _answers(messages: Messages, first: int) -> frozenset[int]:
    return frozenset(n for n in range(first, len(messages)) if role_of(messages[n]["role"]) == "assistant")
