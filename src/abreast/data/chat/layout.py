"""What a template makes of one shape of conversation: how to restore what it drops, and where each turn lies.

Everything here works on skeletons, so positions count characters of a skeleton. The method is always the same: render
a variant of the conversation, such as its first turns alone, and compare the two texts.
"""

import itertools
import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from abreast.data.chat.skeleton import (
    END_THINK,
    THINK,
    Alignment,
    Kind,
    MissingPieceError,
    Outline,
    Skeleton,
    Slot,
    Span,
    Tolerance,
    placeholder,
)
from abreast.data.chat.template import Template
from abreast.data.fields import Messages, TemplateOptions, message_role, shared_length
from abreast.errors import InputError

# A template that finds no reasoning may write an empty block, just before the one that the content opens with.
_EMPTY_THINK_BLOCK = re.compile(rf"(?:{THINK}\s*(?:{END_THINK}\s*)?|{END_THINK}\s*)(?={THINK}\s*$)")
_SPARE_PIECE = 999_999  # an index that no real piece has


@dataclass(frozen=True)
class Shape:
    """An `Outline` without the pieces' values, and how it is rendered.

    Attributes:
        trained: The indices of the assistant's turns that must keep their reasoning.
        hidden: The indices of the turns whose content the template does not see, so that it cannot cut it.
    """

    template: Template
    options: TemplateOptions
    messages: Messages
    owners: list[int]
    kinds: list[Kind]
    trained: frozenset[int]
    hidden: frozenset[int]

    def is_assistant(self, index: int) -> bool:
        return message_role(self.messages[index]) == "assistant"

    def render(self, messages: Messages, add_generation_prompt: bool = False) -> Skeleton:
        return Skeleton(self.template.render(messages, self.options, add_generation_prompt, self.hidden))

    def try_render(self, messages: Messages, add_generation_prompt: bool = False) -> Skeleton | None:
        """Render a variant of the conversation. Return None if it is empty, or if the template refuses it."""
        try:
            return self.render(messages, add_generation_prompt) if messages else None
        except InputError:
            return None

    @cached_property
    def tolerance(self) -> Tolerance:
        """Labels may be dropped, and so may the reasoning of the assistant's turns that are not trained."""
        optional, partial = set(), set()
        for piece, (owner, kind) in enumerate(zip(self.owners, self.kinds, strict=True)):
            in_untrained_turn = owner not in self.trained and self.is_assistant(owner)
            if kind is Kind.LABEL or (kind is Kind.REASONING and in_untrained_turn):
                optional.add(piece)
            elif kind is Kind.CONTENT and in_untrained_turn:
                partial.add(piece)
        return Tolerance(self.template.keywords, frozenset(optional), frozenset(partial))

    def missing_pieces(self, skeleton: Skeleton) -> list[int]:
        optional = self.tolerance.optional
        return [piece for piece in range(len(self.kinds)) if piece not in skeleton and piece not in optional]


class _Edit(NamedTuple):
    """Replaces a span by `text`, which may hold placeholders."""

    start: int
    stop: int
    text: str


class Layout:
    """How every conversation of one shape is rendered.

    Attributes:
        skeleton: What the template writes, with the pieces that it dropped put back.
        dropped_piece: The first piece that could not be put back, or None.
    """

    def __init__(self, shape: Shape, add_generation_prompt: bool) -> None:
        self._shape = shape
        self._unrepaired = shape.render(shape.messages, add_generation_prompt)
        self._repairs = _find_repairs(shape, self._unrepaired)
        self.skeleton = Skeleton(_apply_edits(self._unrepaired.text, self._repairs))
        self.dropped_piece = min(shape.missing_pieces(self.skeleton), default=None)
        self._prompt_ends: dict[int, tuple[int, str]] = {}

    def align(self, text: str, outline: Outline) -> Alignment:
        """Repair the template's `text` for one conversation, and find its pieces. Raise `MissingPieceError` if not."""
        if self.dropped_piece is not None:
            raise MissingPieceError(self.dropped_piece)
        if self._repairs:
            to_text = Alignment(text, self._unrepaired, outline, self._shape.tolerance).map_position
            edits = [_Edit(to_text(edit.start), to_text(edit.stop), outline.fill(edit.text)) for edit in self._repairs]
            text = _apply_edits(text, edits)
        return Alignment(text, self.skeleton, outline, self._shape.tolerance)

    def prompt_end(self, prompt_length: int) -> tuple[int, str]:
        """Return a position and a suffix: the first messages, as a prompt, are the skeleton up to there, and that.

        Raise `MissingPieceError` if the template writes a trained piece before the prompt's end.
        """
        if prompt_length not in self._prompt_ends:
            self._prompt_ends[prompt_length] = self._find_prompt_end(prompt_length)
        return self._prompt_ends[prompt_length]

    @cached_property
    def missing_stop_token(self) -> str:
        """The stop token to add, if the conversation ends in a trained turn that the template leaves open."""
        messages, stop_tokens = self._shape.messages, self._shape.template.stop_tokens
        is_closed = any(token in self.skeleton.gaps[-1] for token in stop_tokens.all)
        if is_closed or len(messages) - 1 not in self._shape.trained:
            return ""
        return stop_tokens.call if "tool_calls" in messages[-1] else stop_tokens.answer

    @cached_property
    def trained_spans(self) -> list[Span]:
        return [span for index in sorted(self._shape.trained) for span in self._turn_spans(index)]

    @cached_property
    def zero_weight_spans(self) -> list[Span]:
        """The messages with `weight: 0`: an assistant's whole turn, or another role's pieces."""
        spans: list[Span] = []
        for index, message in enumerate(self._shape.messages):
            if "weight" in message and self._shape.is_assistant(index):
                spans += self._turn_spans(index)
            elif "weight" in message:
                spans += [(slot.start, slot.stop) for slot in self._slots if self._owner(slot) == index]
        return spans

    @cached_property
    def generation_spans(self) -> list[Span] | None:
        """What the template marks with `{% generation %}`. None if that goes against the messages' roles or weights."""
        shape = self._shape
        if not shape.template.has_generation_tags or self._repairs or shape.hidden or self.zero_weight_spans:
            return None
        spans = shape.template.generation_spans(shape.messages, shape.options)
        for slot in self._slots:
            is_marked = any(start <= slot.start < stop for start, stop in spans)
            if is_marked and not shape.is_assistant(self._owner(slot)):
                return None
            if not is_marked and self._owner(slot) in shape.trained:
                return None
        return spans

    @cached_property
    def _slots(self) -> list[Slot]:
        """The slots that belong to one message. An id, or a name that is repeated beside a result, does not."""
        return [
            slot
            for index, slot in enumerate(self.skeleton.slots)
            if self.skeleton.first_slot[slot.piece] == index and self._shape.kinds[slot.piece] is not Kind.LABEL
        ]

    def _owner(self, slot: Slot) -> int:
        return self._shape.owners[slot.piece]

    def _find_prompt_end(self, prompt_length: int) -> tuple[int, str]:
        last_slot = next((slot for slot in reversed(self._slots) if self._owner(slot) < prompt_length), None)
        gap_start = last_slot.stop if last_slot else 0
        gap_stop = next((slot.start for slot in self._slots if slot.start >= gap_start), len(self.skeleton.text))
        for slot in self._slots:
            if slot.start < gap_start and self._owner(slot) in self._shape.trained:
                raise MissingPieceError(slot.piece)
        prompt = self._shape.try_render(self._shape.messages[:prompt_length], add_generation_prompt=True)
        ending = _text_after(prompt, last_slot)
        if ending is None:
            return gap_stop, ""
        shared = shared_length(ending, self.skeleton.text[gap_start:gap_stop])
        return gap_start + shared, ending[shared:]

    def _turn_spans(self, index: int) -> list[Span]:
        return _Turn(self._shape, self.skeleton, self._slots, index).find_spans()


class _Turn:
    """Finds where the assistant's turn `index` lies in a skeleton: after its header, and up to its stop token."""

    def __init__(self, shape: Shape, skeleton: Skeleton, slots: list[Slot], index: int) -> None:
        self._shape = shape
        self._text = skeleton.text
        self._slots = slots
        self._index = index
        self._stop_tokens = shape.template.stop_tokens.all
        self._as_prompt = shape.try_render(shape.messages[:index], add_generation_prompt=True)
        self._as_last_turn = shape.try_render(shape.messages[: index + 1])

    def find_spans(self) -> list[Span]:
        """Return one span, or several if the template writes tools' results inside the turn."""
        runs = self._find_runs()
        if len(runs) == 1 and (span := self._span_from_prefixes(self._slots[runs[0]])):
            return [span]
        spans: list[Span] = []
        for run in runs:
            previous = self._slots[run.start - 1] if run.start else None
            next_start = self._slots[run.stop].start if run.stop < len(self._slots) else len(self._text)
            if slots := self._slots[run]:
                start = slots[0].start if spans else self._header_end(previous, slots[0].start)
                content_end = slots[-1].stop
                closing = _text_after(self._as_last_turn, slots[-1]) or ""
            else:  # an empty turn: its content is where a plain answer's would be
                start = self._header_end(previous, next_start)
                opening = _text_after(self._as_plain_answer, previous) or ""
                content_end = max(start, self._end_of_agreement(opening, previous, next_start))
                closing = ""
            spans.append((start, self._turn_end(content_end, next_start, closing)))
        return spans

    def _find_runs(self) -> list[slice]:
        """Return the turn's runs of consecutive slots. Without a piece it has an empty one, after earlier messages."""
        owners = [self._shape.owners[slot.piece] for slot in self._slots]
        runs = []
        start = 0
        for owner, group in itertools.groupby(owners):
            stop = start + len(list(group))
            if owner == self._index:
                runs.append(slice(start, stop))
            start = stop
        if runs:
            return runs
        start = max((position + 1 for position, owner in enumerate(owners) if owner < self._index), default=0)
        return [slice(start, start)]

    def _span_from_prefixes(self, slots: list[Slot]) -> Span | None:
        """The usual case: the text starts with the turn's prompt, and with the conversation that the turn ends."""
        if self._as_prompt is None or self._as_last_turn is None:
            return None
        if not (self._text.startswith(self._as_prompt.text) and self._text.startswith(self._as_last_turn.text)):
            return None
        start, stop = len(self._as_prompt.text), len(self._as_last_turn.text)
        if slots and not (start <= slots[0].start and slots[-1].stop <= stop):
            return None
        closing = self._text[slots[-1].stop if slots else start : stop]
        if any(token in closing for token in self._stop_tokens):
            return start, stop
        return start, self._skip_token(stop, self._stop_tokens)

    def _header_end(self, previous: Slot | None, limit: int) -> int:
        """The header is the generation prompt. If the turn opens otherwise, it is what a plain answer shares."""
        gap = self._text[previous.stop if previous else 0 : limit]
        header = _text_after(self._as_prompt, previous)
        if header is None or not gap.startswith(header):
            header = _text_after(self._as_plain_answer, previous) or header
        return limit if header is None else self._end_of_agreement(header, previous, limit)

    def _turn_end(self, content_end: int, limit: int, closing: str) -> int:
        """The turn ends after the first stop token. `closing` is what follows its content when it is the last turn."""
        gap = self._text[content_end:limit]
        if ends := [gap.index(token) + len(token) for token in self._stop_tokens if token in gap]:
            return content_end + min(ends)
        # Without one, it ends after what it has of `closing`, or after an added token, whichever is later.
        shared = gap[: shared_length(closing, gap)].rstrip()
        first_token = tuple(self._shape.template.added_tokens_in(gap)[:1])
        return max(content_end + len(shared), self._skip_token(content_end, first_token))

    @cached_property
    def _as_plain_answer(self) -> Skeleton | None:
        """The conversation with an ordinary answer in place of this turn."""
        messages = list(self._shape.messages)
        messages[self._index] = {"role": "assistant", "content": placeholder(_SPARE_PIECE)}
        return self._shape.try_render(messages)

    def _end_of_agreement(self, expected: str, previous: Slot | None, limit: int) -> int:
        """Return the position, at most `limit`, up to which the text after the slot `previous` is as `expected`."""
        start = previous.stop if previous else 0
        return start + shared_length(expected, self._text[start:limit])

    def _skip_token(self, position: int, tokens: tuple[str, ...]) -> int:
        """Return the end of the one of `tokens` that stands at `position`, after any white space. Else `position`."""
        rest = self._text[position:].lstrip()
        lengths = [len(token) for token in tokens if rest.startswith(token)]
        return len(self._text) - len(rest) + max(lengths) if lengths else position


def _text_after(skeleton: Skeleton | None, slot: Slot | None) -> str | None:
    """Return all that follows the slot's piece in another skeleton, or its whole text for no slot. None if absent."""
    if skeleton is None:
        return None
    if slot is None:
        return skeleton.text
    return skeleton.text_after(slot.piece) if slot.piece in skeleton else None


def _find_repairs(shape: Shape, skeleton: Skeleton) -> list[_Edit]:
    """Return the edits that remove empty think blocks and put dropped pieces back, at most one for each gap."""
    edits = {}
    for index, slot in enumerate(skeleton.slots):
        is_trained_reasoning = shape.kinds[slot.piece] is Kind.REASONING and shape.owners[slot.piece] in shape.trained
        if is_trained_reasoning and (block := _EMPTY_THINK_BLOCK.search(skeleton.gaps[index])):
            offset = skeleton.gap_starts[index]
            edits[index] = _Edit(offset + block.start(), offset + block.end(), "")
    for piece in shape.missing_pieces(skeleton):
        if shape.kinds[piece] in (Kind.CONTENT, Kind.REASONING):
            repair = _gap_as_in_last_turn(shape, skeleton, piece) or _gap_as_before_a_call(shape, skeleton, piece)
            if repair is None:
                break
            index, new_gap = repair
            edits[index] = _shortest_edit(skeleton.gaps[index], new_gap, skeleton.gap_starts[index])
    return sorted(edits.values())


def _gap_as_in_last_turn(shape: Shape, skeleton: Skeleton, piece: int) -> tuple[int, str] | None:
    """Return the index of the gap that lacks `piece`, and its text in a conversation that ends sooner.

    Many templates write reasoning only in the last turns, and some write the system message only in a prompt.
    """
    last = shape.owners[piece]
    if not shape.is_assistant(last):
        user_turns = [index for index, message in enumerate(shape.messages) if message_role(message) == "user"]
        last = max([last, *user_turns])
    shorter = shape.try_render(shape.messages[: last + 1])
    if shorter is None or piece not in shorter:
        return None

    # The piece's nearest neighbours that both skeletons have must be next to each other in `skeleton`.
    position = shorter.first_slot[piece]
    left = next((slot for slot in reversed(shorter.slots[:position]) if slot.piece in skeleton), None)
    right = next((slot for slot in shorter.slots[position + 1 :] if slot.piece in skeleton), None)
    if right is None:
        return None
    index = skeleton.first_slot[right.piece]
    piece_before_gap = skeleton.slots[index - 1].piece if index else None
    if piece_before_gap != (left.piece if left else None):
        return None
    return index, shorter.text[left.stop if left else 0 : right.start]


def _gap_as_before_a_call(shape: Shape, skeleton: Skeleton, piece: int) -> tuple[int, str] | None:
    """As `_gap_as_in_last_turn`, for a template that writes reasoning only in a turn that calls a tool."""
    owner, reasoning = shape.owners[piece], placeholder(piece)
    index = next((index for index, slot in enumerate(skeleton.slots) if shape.owners[slot.piece] == owner), None)
    if index is None or shape.messages[owner].get("reasoning_content") != reasoning:
        return None

    # Render a call in place of the turn, without the reasoning and with it.
    call = {"type": "function", "function": {"name": placeholder(_SPARE_PIECE), "arguments": {}}}
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    bare = shape.try_render([*shape.messages[:owner], turn])
    reasoned = shape.try_render([*shape.messages[:owner], {**turn, "reasoning_content": reasoning}])
    if bare is None or reasoned is None or _SPARE_PIECE not in bare or piece not in reasoned:
        return None

    # Before the call, `bare` has header + opening of the call, and `reasoned` has header + block + the same opening.
    without_block = bare.gap_before(_SPARE_PIECE)
    with_block = reasoned.gap_before(piece) + reasoning + reasoned.gap_after(piece)
    header = without_block[: len(without_block) - _shared_suffix_length(without_block, with_block)]
    block = with_block[len(header) : len(header) + len(with_block) - len(without_block)]
    gap = skeleton.gaps[index]
    if not (gap.startswith(header) and with_block.startswith(header) and reasoning in block):
        return None
    return index, header + block + gap[len(header) :]


def _shortest_edit(old: str, new: str, offset: int) -> _Edit:
    """Return the shortest edit that turns `old`, which starts at `offset`, into `new`."""
    prefix = shared_length(old, new)
    suffix = _shared_suffix_length(old[prefix:], new[prefix:])
    return _Edit(offset + prefix, offset + len(old) - suffix, new[prefix : len(new) - suffix])


def _shared_suffix_length(first: str, second: str) -> int:
    return shared_length(first[::-1], second[::-1])


def _apply_edits(text: str, edits: list[_Edit]) -> str:
    parts = []
    cursor = 0
    for edit in edits:
        parts += [text[cursor : edit.start], edit.text]
        cursor = edit.stop
    return "".join([*parts, text[cursor:]])
