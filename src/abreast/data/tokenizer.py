"""Text and conversations to token ids and loss masks."""

import copy
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from abreast.data.chat import ChatRenderer
from abreast.data.chat.skeleton import Span
from abreast.data.fields import Messages, TemplateOptions, message_role, message_text
from abreast.data.image_reader import reader_of
from abreast.data.images import MARK, Picture, marked_pictures
from abreast.data.sample import common_length
from abreast.errors import InputError

WINDOW = 2**16  # characters
_OVERLAP = 2**11
# In a run of one character, a window that starts out of step never agrees with the one before. One of these is in step.
_SHIFTS = 64


class EncodedConversation(NamedTuple):
    """`ids` and the loss `mask` have shape [length]. The caller masks the prompt, whose text is `prompt_text`."""

    ids: np.ndarray
    mask: np.ndarray
    prompt_text: str


class Encoder:
    """Wraps a tokenizer. It gives one BOS at most, adds EOS only where asked, and loses nothing of a conversation.

    Conversations are parsed messages, of which the first `prompt_length` are the prompt. A text may hold marks of
    images, which `images.read_row` has put there.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        # A copy, because a fast tokenizer cannot serve two threads, and rows are encoded in the background.
        self._tokenizer = copy.deepcopy(tokenizer)
        self.images = reader_of(tokenizer)
        self._renderer = ChatRenderer(self._tokenizer)
        self._double_bos = [tokenizer.bos_token_id] * 2
        # Find the special tokens that the tokenizer puts around a text.
        bare, wrapped = self.tokenize("a").tolist(), self._tokenizer("a")["input_ids"]
        start = wrapped.index(bare[0]) if bare and bare[0] in wrapped else 0
        self._prefix = wrapped[:start]
        self._suffix = wrapped[start + len(bare) :] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def tokenize(self, text: str) -> np.ndarray:
        """Return the ids of a text that has its special tokens written out."""
        pictures = self._pictures(text)
        ids = self._tokenize_with_images(text, pictures) if pictures else token_ids(self._tokenizer, text)
        while ids[:2].tolist() == self._double_bos:
            ids = ids[1:]
        return ids

    def encode_text(self, text: str, *, add_eos: bool = False) -> np.ndarray:
        """Return the ids of plain text, after a BOS if the tokenizer adds one. An encoder's EOS is its separator."""
        ids = self.tokenize(text)
        if ids[: len(self._prefix)].tolist() != self._prefix:
            ids = np.insert(ids, 0, self._prefix)
        if add_eos and self._suffix and ids[-len(self._suffix) :].tolist() != self._suffix:
            ids = np.insert(ids, len(ids), self._suffix)
        return ids

    def encode_prompt(self, messages: Messages, options: TemplateOptions) -> np.ndarray:
        """Return the ids of a conversation, followed by the generation prompt."""
        text = self._renderer.render(messages, frozenset(), options, add_generation_prompt=True).text
        return self.tokenize(self._mark_images(text, messages))

    def encode_for_reward(self, messages: Messages, prompt_length: int, options: TemplateOptions) -> np.ndarray:
        """Return the ids of a conversation for a reward model, with the reasoning of all turns after the prompt."""
        return self.tokenize(self._renderer.render(messages, _assistant_turns(messages, prompt_length), options).text)

    def encode_conversation(
        self, messages: Messages, prompt_length: int, options: TemplateOptions, *, assistant_only: bool
    ) -> EncodedConversation:
        """Encode a conversation for training. The mask leaves out turns with `weight: 0`.

        With `assistant_only`, it has only the assistant's turns, with their stop tokens.
        """
        turns = _assistant_turns(messages, prompt_length)
        trained = frozenset(index for index in turns if "weight" not in messages[index])
        rendering = self._renderer.render(messages, trained, options)
        text, layout = rendering.text_with_stop_token, rendering.layout
        marked = self._mark_images(text, messages)
        ids = self.tokenize(marked)
        if not assistant_only:
            mask = ~self._mask_by_prefixes(text, messages, ids, rendering.map_spans(layout.zero_weight_spans))
        elif self._tokenizer.is_fast and layout.generation_spans is not None and marked == text:
            mask = self._mask_by_offsets(text, ids, rendering.map_spans(layout.generation_spans))
        else:
            mask = self._mask_by_prefixes(text, messages, ids, rendering.map_spans(layout.trained_spans))
        prompt_text = rendering.prompt_text(prompt_length) if prompt_length else ""
        return EncodedConversation(ids, mask, self._mark_images(prompt_text, messages, whole=False))

    def encode_unchecked(self, messages: Messages, options: TemplateOptions, *, reply: bool = False) -> list[int]:
        """Return the ids of the template's text, even if it drops a piece. `reply` adds the generation prompt."""
        template = self._renderer.get_template(options)
        text = template.render(template.adapt(messages), options, add_generation_prompt=reply)
        return self.tokenize(self._mark_images(text, messages)).tolist()

    def stop_tokens(self, options: TemplateOptions | None = None) -> list[int]:
        """Return the ids with which the chat template ends the assistant's turn. There are none without a template."""
        try:
            tokens = self._renderer.get_template(options or {}).stop_tokens.all
        except InputError:
            return []
        ids = self._tokenizer.convert_tokens_to_ids(list(tokens))
        assert isinstance(ids, list)
        return ids

    def _pictures(self, text: str) -> list[Picture]:
        return marked_pictures(text) if self.images else []

    def _mark_images(self, text: str, messages: Messages, *, whole: bool = True) -> str:
        """Put the messages' marks where the template has written an image. Unless `whole`, `text` is a prefix."""
        contents = (message_text(message) for message in messages) if self.images else ()
        marks = [picture.mark for content in contents for picture in self._pictures(content)]
        if not (marks and self.images):
            return text
        first, *others = text.split(self.images.placeholder)
        if whole and len(others) != len(marks):
            raise InputError(
                f"the chat template writes {self.images.placeholder} {len(others)} times, for {len(marks)} images. "
                "Use the template of the model's processor (chat_template_path, or `tokenizer.chat_template`)."
            )
        return first + "".join(mark + other for mark, other in zip(marks, others, strict=False))

    def _tokenize_with_images(self, text: str, pictures: list[Picture]) -> np.ndarray:
        """Each image is one special token while the text is tokenised, which splits it as the image's own would."""
        assert self.images
        token = self.images.processor.image_token
        stand_ins = (token.join(picture.layout.margins) for picture in pictures)
        ids = token_ids(self._tokenizer, MARK.sub(lambda _: next(stand_ins), text))
        places = np.flatnonzero(ids == self._tokenizer.convert_tokens_to_ids(token))
        if len(places) != len(pictures):
            raise InputError(f"its text has the token {token} {len(places)} times, for {len(pictures)} images.")
        first, *others = np.split(ids, places)
        parts = (part for picture, other in zip(pictures, others, strict=True) for part in (picture.run, other[1:]))
        return np.concatenate([first, *parts])

    def _mask_by_prefixes(self, text: str, messages: Messages, ids: np.ndarray, spans: list[Span]) -> np.ndarray:
        """Mark the tokens in the spans. One that straddles a span's start is in it, and one at its end is not."""

        def tokens_before(position: int) -> int:
            if position == len(text):
                return len(ids)
            return common_length(self.tokenize(self._mark_images(text[:position], messages, whole=False)), ids)

        mask = np.zeros(len(ids), bool)
        for start, stop in spans:
            mask[tokens_before(start) : tokens_before(stop)] = True
        return mask

    def _mask_by_offsets(self, text: str, ids: np.ndarray, spans: list[Span]) -> np.ndarray:
        """Mark the tokens that overlap a span, as transformers does for `{% generation %}`."""
        offsets = _concatenate(tokens[:, 1:] for tokens in _tokenize_in_windows(self._tokenizer, text))
        starts, stops = offsets.reshape(-1, 2)[-len(ids) :].T  # `ids` may lack a repeated BOS
        mask = np.zeros(len(ids), bool)
        for start, stop in spans:
            mask |= (stops > start) & (starts < stop)
        return mask


def _assistant_turns(messages: Messages, start: int) -> frozenset[int]:
    return frozenset(index for index in range(start, len(messages)) if message_role(messages[index]) == "assistant")


def token_ids(tokenizer: PreTrainedTokenizerBase, text: str) -> np.ndarray:
    """Return the ids of a text of any length, without the special tokens that the tokenizer would add.

    A fast tokenizer takes about 250 bytes for each character that it is given at once. So a long text is tokenised in
    overlapping windows, which are joined where both give the same tokens.
    """
    if len(text) <= WINDOW or not tokenizer.is_fast:
        return np.array(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], np.int32)
    return _concatenate(tokens[:, 0] for tokens in _tokenize_in_windows(tokenizer, text))


def _concatenate(arrays: Iterable[np.ndarray]) -> np.ndarray:
    buffer = bytearray()  # it grows in place, where np.concatenate would hold everything twice
    for array in arrays:
        buffer += array.astype(np.int32).tobytes()
    return np.frombuffer(buffer, np.int32)


def _tokenize_in_windows(tokenizer: PreTrainedTokenizerBase, text: str) -> Iterator[np.ndarray]:
    """Yield the text's tokens in the form of `_tokenize_window`, about a window's at a time."""
    start, stop = 0, WINDOW
    done = 0  # the character up to which tokens have been yielded
    window = _tokenize_window(tokenizer, text, start, stop)
    while stop < len(text):
        if following := _next_window(tokenizer, text, window, stop):
            seam = stop - _OVERLAP // 2
            yield _tokens_between(window, done, seam)
            start, window = following
            stop += WINDOW
            done = seam
        else:  # no window agrees with this one, so double it
            stop += stop - start
            window = _tokenize_window(tokenizer, text, start, stop)
    yield _tokens_between(window, done, len(text) + 1)


def _next_window(
    tokenizer: PreTrainedTokenizerBase, text: str, window: np.ndarray, stop: int
) -> tuple[int, np.ndarray] | None:
    """Return the start and tokens of a next window that agrees with `window` in the middle of their overlap."""
    middle = stop - _OVERLAP * 3 // 4, stop - _OVERLAP // 4
    expected = _tokens_between(window, *middle)
    if not len(expected):
        return None

    def agrees(tokens: np.ndarray) -> bool:
        return np.array_equal(_tokens_between(tokens, *middle), expected)

    first_start = int(_tokens_between(window, stop - _OVERLAP, stop)[0, 1])
    for start in range(first_start, first_start + _SHIFTS):
        if agrees(_tokenize_window(tokenizer, text, start, stop)):  # the overlap alone is cheap to try
            following = _tokenize_window(tokenizer, text, start, stop + WINDOW)
            return (start, following) if agrees(following) else None
    return None


def _tokenize_window(tokenizer: PreTrainedTokenizerBase, text: str, start: int, stop: int) -> np.ndarray:
    """Return [tokens, 3] for `text[start:stop]`: each token's id, and where in `text` it starts and stops."""
    encoding = tokenizer(text[start:stop], add_special_tokens=False, verbose=False, return_offsets_mapping=True)
    offsets = np.array(encoding["offset_mapping"], np.int64).reshape(-1, 2) + start
    return np.column_stack([np.array(encoding["input_ids"], np.int64), offsets])


def _tokens_between(window: np.ndarray, start: int, stop: int) -> np.ndarray:
    return window[(window[:, 1] >= start) & (window[:, 1] < stop)]
