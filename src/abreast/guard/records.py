"""The records that ranks exchange through the store, and their encoding.

A communicator (`comm`) is a set of ranks that must make the same calls in the same order: a process group on one
backend, or one sender and one receiver. A call's sequence number (`seq`) counts from 1 in its communicator.

`Call`, `Frame`, `Stack` and `Error` are also saved in `fault-report.json`, so their field names are a public format.
"""

import json
import zlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache, cached_property, lru_cache
from types import UnionType
from typing import Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

T = TypeVar("T")

# The fields of a call that must be equal on all ranks. A difference in an earlier one explains those in later ones.
MATCHED_FIELDS = ("label", "op", "dtype", "shape", "reduce_op", "root")


class Fingerprint(NamedTuple):
    """Hashes of the `Call` attributes of these names. An empty attribute hashes to 0, and is not compared."""

    signature: int
    even_shape: int
    call_site: int

    def conflicts(self, other: "Fingerprint", *, strict: bool) -> bool:
        return (
            self.signature != other.signature
            or _both_set_and_differ(self.even_shape, other.even_shape)
            or (strict and _both_set_and_differ(self.call_site, other.call_site))
        )


@dataclass(frozen=True)
class Call:
    """One rank's call of a collective or a point-to-point operation."""

    op: str
    dtype: str = ""
    shape: str = ""
    reduce_op: str = ""
    root: int | None = None
    even_shape: str = ""  # of an all_to_all without splits: compared only with another that has none
    label: str = ""  # of the enclosing `guard.exchange`
    line: str = ""  # the user's `path:number`
    direct: bool = False  # written by the user, rather than made by DDP, FSDP or DTensor

    def __str__(self) -> str:
        tensor = self.dtype + (self.shape or self.even_shape)
        details = [tensor, self.reduce_op, "" if self.root is None else f"root {self.root}"]
        text = f"{self.op}({', '.join(filter(None, details))})"
        return f'"{self.label}": {text}' if self.label else text

    @cached_property
    def signature(self) -> tuple[object, ...]:
        values = (getattr(self, name) for name in MATCHED_FIELDS)
        # A scalar and a vector of one are the same bytes, and healthy programs mix them.
        return tuple("[]" if value == "[1]" else value for value in values)

    @cached_property
    def call_site(self) -> str:
        """`file:number` of a user's unlabelled reduction, else empty. Hosts may keep a file in different folders."""
        return self.line.rpartition("/")[2] if self.reduce_op and self.direct and not self.label else ""

    @cached_property
    def fingerprint(self) -> Fingerprint:
        parts = (repr(self.signature), self.even_shape, self.call_site)
        return Fingerprint(*(zlib.crc32(part.encode()) for part in parts))

    def first_difference(self, other: "Call") -> str | None:
        """The name of the first field that differs. "line" is a fault only in strict mode."""
        for name, ours, theirs in zip(MATCHED_FIELDS, self.signature, other.signature, strict=True):
            if ours != theirs:
                return name
        if _both_set_and_differ(self.even_shape, other.even_shape):
            return "shape"
        return "line" if _both_set_and_differ(self.call_site, other.call_site) else None


def _both_set_and_differ(a: object, b: object) -> bool:
    return bool(a and b and a != b)


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    code: str
    user: bool


@dataclass(frozen=True)
class Stack:
    owner: str  # a thread or an asyncio task
    frames: list[Frame]  # outermost first


@dataclass(frozen=True)
class Error:
    message: str  # with its type and notes
    frames: list[Frame]
    transport: Literal["broken", "timeout"] | None = None  # set if it is only a symptom of a fault on another rank
    cause: "Error | None" = None


@dataclass(frozen=True)
class Exit:
    """How a rank is leaving the process group."""

    how: Literal["raised", "exited", "finished", "destroyed", "interrupted", "terminated"]
    code: int = 0
    line: str = ""
    error: Error | None = None


@dataclass(frozen=True)
class ProcessId:
    machine: str
    pid: int
    started: str  # tells the process from a later one with the same pid


@dataclass(frozen=True)
class CommStatus:
    """How far one rank has come in one communicator."""

    group: str
    ranks: str  # from `format_ranks`
    deadline: float
    seq: int  # of the last call
    age: float  # of the last call
    digest: int
    strict_digest: int | None  # None once a harmless difference has been found
    blocked: bool  # the rank can do nothing until the others make the last call
    p2p: bool
    diverged: bool  # a neighbour's digest differs, so `calls` has every call since they last matched
    calls: dict[str, Call]  # by sequence number: the last call, and others when a peer or a report needs them

    @property
    def last_call(self) -> Call:
        return self.calls[str(self.seq)]


@dataclass(frozen=True)
class Status:
    """The content of a rank's heartbeat. Times are in seconds."""

    rank: int
    deadline: float
    idle: float = 0.0  # since it last made progress
    watches: list[str] = field(default_factory=list)  # labels of the open `guard.watch` blocks, outermost first
    stacks: list[Stack] = field(default_factory=list)
    comms: dict[str, CommStatus] = field(default_factory=dict)
    prior_calls: dict[str, int] = field(default_factory=dict)  # by group: those made before the guard was installed
    in_collective: bool = False  # a thread is inside a blocking collective
    any_source: bool = False  # it has received from any source, so its receives cannot be counted by sender
    exit: Exit | None = None
    closing: bool = False  # it hosts the store, and asks the others to disconnect
    saw_fault: bool = False
    process: ProcessId | None = None
    host: str = ""
    heartbeat: int = 0
    pongs: int | None = None  # the pings that it has answered; None if it does not listen for them
    # Filled in by the reader:
    silent: float = 0.0  # since its last heartbeat
    lost: bool = False

    def seq(self, comm: str) -> int:
        return self.comms[comm].seq if comm in self.comms else 0

    @property
    def transport_error(self) -> Literal["broken", "timeout"] | None:
        """How the connection to a peer failed, if that is why this rank is exiting."""
        return self.exit.error.transport if self.exit and self.exit.error else None


Statuses = dict[int, Status]  # by rank


@dataclass(frozen=True)
class Fault:
    kind: Literal["mismatch", "raised", "lost", "left", "cycle", "stuck", "transport", "store"]
    headline: str
    advice: str
    ranks: list[int]  # those to look at first
    comm: str = ""
    seq: int = 0  # of the mismatched call, if it is known


def format_ranks(ranks: Iterable[int]) -> str:
    """As in `0-5, 7`."""
    spans: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if spans and spans[-1][-1] == rank - 1:
            spans[-1].append(rank)
        else:
            spans.append([rank])
    return ", ".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


@lru_cache(maxsize=1024)
def parse_ranks(text: str) -> frozenset[int]:
    spans = [span.split("-") for span in text.split(", ") if span]
    return frozenset(rank for span in spans for rank in range(int(span[0]), int(span[-1]) + 1))


def name_ranks(ranks: Collection[int]) -> str:
    """As in `rank 3` or `ranks 0-5, 7`."""
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {format_ranks(ranks)}"


def to_json(record: object, indent: int | None = None) -> str:
    return json.dumps(record, indent=indent, default=lambda obj: {f.name: getattr(obj, f.name) for f in fields(obj)})


def from_json(cls: type[T], text: str | bytes) -> T:
    """Rebuild a dataclass. Records are never pickled, so nothing read from the store can run code."""
    return _decoder(cls)(json.loads(text))  # type: ignore[arg-type]


@cache
def _decoder(hint: object) -> Callable[[Any], Any]:
    """The function that turns parsed JSON into a value of type `hint`. A union must be of the form `X | None`."""
    origin, args = get_origin(hint), get_args(hint)
    if isinstance(hint, type) and is_dataclass(hint):
        decoders = {name: _decoder(field_hint) for name, field_hint in get_type_hints(hint).items()}
        return lambda data: hint(**{name: decoders[name](value) for name, value in data.items()})
    if origin is list:
        return lambda data: list(map(_decoder(args[0]), data))
    if origin is dict:
        return lambda data: {key: _decoder(args[1])(value) for key, value in data.items()}
    if origin in (Union, UnionType):
        return lambda data: None if data is None else _decoder(args[0])(data)
    return lambda data: data
