"""What a template makes of one shape of conversation: the pieces that it drops, and where each turn lies."""

import itertools
import re
from functools import cached_property
from typing import Any, NamedTuple

from abreast.data.chat.locate import Located, LostError
from abreast.data.chat.skeleton import (
    CONTENT,
    END_THINK,
    LABEL,
    REASONING,
    THINK,
    Outline,
    Skeleton,
    Slot,
    filled,
    mark,
)
from abreast.data.chat.template import Options, Template
from abreast.data.conversation import role_of, shared_length
from abreast.data.fields import Messages
from abreast.errors import InputError

Span = tuple[int, int]

# A template that finds no reasoning may write an empty block, just before the one that the content opens with.
_EMPTY_BLOCK = re.compile(rf"(?:{THINK}\s*(?:{END_THINK}\s*)?|{END_THINK}\s*)(?={THINK}\s*$)")
_SPARE = 999_999  # the number of a mark that no piece has


class Edit(NamedTuple):
    """Puts `text`, which may hold marks, in place of a span of a skeleton."""

    start: int
    stop: int
    text: str


class Layout:
    """`trained` are the numbers of the assistant's turns that must keep their reasoning.

    With `hide`, the template does not see what those say. `lost` is a piece that cannot be written, if there is one.
    """

    def __init__(
        self, template: Template, outline: Outline, trained: frozenset[int], reply: bool, options: Options, hide: bool
    ) -> None:
        self._template, self._options, self.trained = template, options, trained
        self._marked, self._owners, self._kinds = outline.marked, outline.owners, outline.kinds
        self._roles = [role_of(message["role"]) for message in outline.marked]
        self.hidden = trained if hide else frozenset()
        self._prompts: dict[int, tuple[int, str]] = {}
        idle = [n for n, owner in enumerate(self._owners) if self._roles[owner] == "assistant" and owner not in trained]
        labels = [number for number, kind in enumerate(self._kinds) if kind == LABEL]
        self._optional = frozenset(labels + [number for number in idle if self._kinds[number] == REASONING])
        self._partial = frozenset(number for number in idle if self._kinds[number] == CONTENT)

        self._raw = Skeleton(template.render(self._marked, reply, options, self.hidden))
        self._edits = self._repairs()
        self.skeleton = Skeleton(_edited(self._raw.text, self._edits)) if self._edits else self._raw
        self.lost = next(iter(self._missing(self.skeleton)), None)

    def locate(self, text: str, values: list[Any]) -> Located:
        """The template's `text` for a conversation of this shape, with what it dropped put back, or LostError."""
        rules = (self._kinds, values), self._optional, self._partial, self._template.keywords
        if self.lost is not None:
            raise LostError(self.lost)
        if self._edits:
            raw = Located(text, self._raw, *rules)
            edits = [Edit(raw.place(start), raw.place(stop), filled(new, values)) for start, stop, new in self._edits]
            text = _edited(text, edits)
        return Located(text, self.skeleton, *rules)

    @cached_property
    def closing(self) -> str:
        """The stop token, where the conversation ends in a trained turn that the template leaves open."""
        stops = self._template.stops
        if len(self._marked) - 1 not in self.trained or any(token in self.skeleton.gaps[-1] for token in stops.all):
            return ""
        return stops.call if "tool_calls" in self._marked[-1] else stops.answer

    def prompt(self, count: int) -> tuple[int, str]:
        """The text of the first `count` messages as a prompt: the skeleton up to a position, and what follows there."""
        if count not in self._prompts:
            last = next((slot for slot in reversed(self._pieces) if self._owners[slot.piece] < count), None)
            start = last.stop if last else 0
            stop = next((slot.start for slot in self._pieces if slot.start >= start), len(self.skeleton.text))
            if early := [one for one in self._pieces if one.start < start and self._owners[one.piece] in self.trained]:
                raise LostError(early[0].piece)
            tail = _after(self._render(self._marked[:count], reply=True), last)
            shared = shared_length(tail, self.skeleton.text[start:stop]) if tail is not None else stop - start
            self._prompts[count] = start + shared, (tail or "")[shared:]
        return self._prompts[count]

    @cached_property
    def trained_spans(self) -> list[Span]:
        return [span for number in sorted(self.trained) for span in self._turn(number)]

    @cached_property
    def weightless_spans(self) -> list[Span]:
        """Those of the messages with `weight: 0`."""
        spans: list[Span] = []
        for number in (number for number, message in enumerate(self._marked) if "weight" in message):
            own = [(slot.start, slot.stop) for slot in self._pieces if self._owners[slot.piece] == number]
            spans += self._turn(number) if self._roles[number] == "assistant" else own
        return spans

    @cached_property
    def generated_spans(self) -> list[Span] | None:
        """What the template marks with `{% generation %}`, unless that goes against the messages' roles or weights."""
        if not self._template.marks_generation or self._edits or self.hidden or self.weightless_spans:
            return None
        spans = self._template.generated(self._marked, self._options)
        for slot in self._pieces:
            owner, inside = self._owners[slot.piece], any(start <= slot.start < stop for start, stop in spans)
            if inside != (self._roles[owner] == "assistant") and (inside or owner in self.trained):
                return None
        return spans

    @cached_property
    def _pieces(self) -> list[Slot]:
        """The slots that belong to one message. An id, or a name that is said again beside a result, does not."""
        first, kinds = self.skeleton.first, self._kinds
        return [one for n, one in enumerate(self.skeleton.slots) if first[one.piece] == n and kinds[one.piece] != LABEL]

    def _missing(self, skeleton: Skeleton) -> list[int]:
        return [
            piece for piece in range(len(self._kinds)) if piece not in skeleton.first and piece not in self._optional
        ]

    def _render(self, marked: Messages, *, reply: bool = False) -> Skeleton | None:
        try:
            return Skeleton(self._template.render(marked, reply, self._options, self.hidden)) if marked else None
        except InputError:
            return None

    def _repairs(self) -> list[Edit]:
        """At most one for each gap."""
        edits = {}
        for number, slot in enumerate(self._raw.slots):
            reasons = self._kinds[slot.piece] == REASONING and self._owners[slot.piece] in self.trained
            if reasons and (empty := _EMPTY_BLOCK.search(self._raw.gaps[number])):
                start = self._raw.gap_starts[number]
                edits[number] = Edit(start + empty.start(), start + empty.end(), "")
        for piece in self._missing(self._raw):
            if self._kinds[piece] in (CONTENT, REASONING):
                if not (found := self._as_when_last(piece) or self._as_before_a_call(piece)):
                    break
                number, gap = found
                edits[number] = _difference(self._raw.gaps[number], gap, self._raw.gap_starts[number])
        return sorted(edits.values())

    def _as_when_last(self, piece: int) -> tuple[int, str] | None:
        """The number of the gap that lacks a piece, and its text in the conversation that ends with that turn.

        Many templates write reasoning only in the last turns, and some the system's message only in a prompt.
        """
        owner = self._owners[piece]
        users = [number for number, role in enumerate(self._roles) if role == "user"]
        last = owner if self._roles[owner] == "assistant" else max([owner, *users])
        donor = self._render(self._marked[: last + 1])
        if donor is None or piece not in donor.first:
            return None
        known = [number for number, slot in enumerate(donor.slots) if slot.piece in self._raw.first]
        left = max((number for number in known if number < donor.first[piece]), default=-1)
        right = min((number for number in known if number > donor.first[piece]), default=None)
        if right is None:
            return None
        number = self._raw.first[donor.slots[right].piece]
        neighbours = [slot.piece for slot in self._raw.slots[:number][-1:]]
        if neighbours != [slot.piece for slot in donor.slots[: left + 1][-1:]]:
            return None
        return number, donor.text[donor.gap_starts[left + 1] : donor.slots[right].start]

    def _as_before_a_call(self, piece: int) -> tuple[int, str] | None:
        """The same, for a template that writes reasoning only where the turn calls a tool."""
        owner = self._owners[piece]
        own = [n for n, slot in enumerate(self._raw.slots) if self._owners[slot.piece] == owner]
        if not own or self._marked[owner].get("reasoning_content") != mark(piece):
            return None
        call = {"type": "function", "function": {"name": mark(_SPARE), "arguments": {}}}
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        bare, full = (
            self._render([*self._marked[:owner], turn | more]) for more in ({}, {"reasoning_content": mark(piece)})
        )
        if not (bare and full and piece in full.first and _SPARE in bare.first):
            return None
        header, before = bare.gaps[bare.first[_SPARE]], full.gaps[full.first[piece]]
        written = before + mark(piece) + full.gaps[full.first[piece] + 1]
        header = header[: len(header) - shared_length(header[::-1], written[::-1])]
        block = written[len(header) : len(header) + len(written) - len(bare.gaps[bare.first[_SPARE]])]
        gap = self._raw.gaps[own[0]]
        if not (gap.startswith(header) and written.startswith(header) and mark(piece) in block):
            return None
        return own[0], header + block + gap[len(header) :]

    def _turn(self, number: int) -> list[Span]:
        """Where an assistant's turn lies: without its header, with its stop token, and around results inside it."""
        text = self.skeleton.text
        before, through = self._render(self._marked[:number], reply=True), self._render(self._marked[: number + 1])
        runs = self._runs(number)
        if before and through and text.startswith(before.text) and text.startswith(through.text) and len(runs) == 1:
            _, own, _ = runs[0]
            start, stop = len(before.text), len(through.text)
            if not own or start <= own[0].start < own[-1].stop <= stop:
                unclosed = not any(token in text[own[-1].stop if own else start : stop] for token in self._stops)
                return [(start, self._past(stop, self._stops) if unclosed else stop)]
        spans: list[Span] = []
        for last, own, limit in runs:
            start = own[0].start if spans else self._start(number, before, last, own[0].start if own else limit)
            end = own[-1].stop if own else max(start, self._empty_content(number, last, limit))
            spans.append((start, self._stop(_after(through, own[-1]) if own else None, end, limit)))
        return spans

    def _runs(self, number: int) -> list[tuple[Slot | None, list[Slot], int]]:
        """Each unbroken run of a message's slots, between the slot before it and the start of the one after it."""
        slots, end = self._pieces, len(self.skeleton.text)
        groups = itertools.groupby(range(len(slots)), lambda place: self._owners[slots[place].piece] == number)
        bounds = [(places[0], places[-1] + 1) for places in (list(group) for own, group in groups if own)]
        earlier = max((place + 1 for place, slot in enumerate(slots) if self._owners[slot.piece] < number), default=0)
        return [
            (slots[start - 1] if start else None, slots[start:stop], slots[stop].start if stop < len(slots) else end)
            for start, stop in bounds or [(earlier, earlier)]
        ]

    def _start(self, number: int, before: Skeleton | None, last: Slot | None, limit: int) -> int:
        """After the prompt for this turn. If the turn does not open so, after what it shares with a plain answer."""
        start = last.stop if last else 0
        gap, tail = self.skeleton.text[start:limit], _after(before, last)
        if tail is None or not gap.startswith(tail):
            tail = _after(self._with_plain_answer(number), last) or tail
        return limit if tail is None else start + shared_length(tail, gap)

    def _empty_content(self, number: int, last: Slot | None, limit: int) -> int:
        """Where a turn that says nothing would say it."""
        start = last.stop if last else 0
        tail = _after(self._with_plain_answer(number), last) or ""
        return start + shared_length(tail, self.skeleton.text[start:limit])

    def _with_plain_answer(self, number: int) -> Skeleton | None:
        plain = {"role": "assistant", "content": mark(_SPARE)}
        return self._render([*self._marked[:number], plain, *self._marked[number + 1 :]])

    def _stop(self, tail: str | None, start: int, limit: int) -> int:
        """After the first stop token. Without one, after what is left of the `tail` that it has as the last turn."""
        gap = self.skeleton.text[start:limit]
        if ends := [gap.index(token) + len(token) for token in self._stops if token in gap]:
            return start + min(ends)
        closing = gap[: shared_length(tail or "", gap)].rstrip()
        return max(start + len(closing), self._past(start, self._template.markers(gap)[:1]))

    def _past(self, start: int, tokens: tuple[str, ...] | list[str]) -> int:
        """The end of the one of `tokens` that stands at `start`, after any white space; or else `start`."""
        rest = self.skeleton.text[start:].lstrip()
        lengths = [len(token) for token in tokens if rest.startswith(token)]
        return len(self.skeleton.text) - len(rest) + max(lengths) if lengths else start

    @property
    def _stops(self) -> tuple[str, ...]:
        return self._template.stops.all


def _after(skeleton: Skeleton | None, slot: Slot | None) -> str | None:
    return skeleton.after(slot.piece if slot else None) if skeleton else None


def _difference(old: str, new: str, offset: int) -> Edit:
    """The shortest edit that turns `old`, which starts at `offset`, to `new`."""
    start = shared_length(old, new)
    end = shared_length(old[start:][::-1], new[start:][::-1])
    return Edit(offset + start, offset + len(old) - end, new[start : len(new) - end])


def _edited(text: str, edits: list[Edit]) -> str:
    parts, done = [], 0
    for start, stop, new in edits:
        parts += [text[done:start], new]
        done = stop
    return "".join([*parts, text[done:]])
