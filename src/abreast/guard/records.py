"""What ranks tell each other through the store."""

from dataclasses import dataclass, field
from typing import Literal

from .call import Call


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
    transport: Literal["broken", "timeout"] | None = None  # set if it only tells of trouble on another rank
    cause: "Error | None" = None


@dataclass(frozen=True)
class Ending:
    how: Literal["raised", "exited", "finished", "destroyed", "interrupted", "terminated"]
    status: int = 0
    line: str = ""
    error: Error | None = None


@dataclass(frozen=True)
class Process:
    """Enough to find a process again from its own machine."""

    machine: str
    pid: int
    started: str


@dataclass(frozen=True)
class Position:
    """How far a rank has come in one lane."""

    group: str
    members: str
    deadline: float
    count: int
    age: float  # of the last call
    digest: int
    fine_digest: int | None  # None once a harmless difference has been found
    blocked: bool  # the rank can do nothing until the others make this call
    pair: bool  # point-to-point
    disputed: bool  # `calls` has all those since it last agreed with a neighbour
    calls: dict[str, Call]  # by index: the latest, and others when there is something to clear up

    @property
    def last(self) -> Call:
        return self.calls[str(self.count)]


@dataclass(frozen=True)
class Status:
    rank: int
    deadline: float
    idle: float = 0.0  # since it last advanced
    watches: list[str] = field(default_factory=list)
    stacks: list[Stack] = field(default_factory=list)
    positions: dict[str, Position] = field(default_factory=dict)
    late: dict[str, int] = field(default_factory=dict)  # by group, the calls made before the guard was installed
    inside: bool = False  # its thread is inside a blocking collective
    wildcard: bool = False  # it has received from "any rank", so its receives cannot be counted
    ending: Ending | None = None
    closing: bool = False  # it hosts the store, and asks the others to let go of it
    answered: bool = False  # it has seen the alarm
    process: Process | None = None
    host: str = ""
    beat: int = 0
    pongs: int | None = None  # None if it answers no pings
    # Filled in by the reader:
    silent: float = 0.0
    lost: bool = False

    def count(self, lane: str) -> int:
        return self.positions[lane].count if lane in self.positions else 0


@dataclass(frozen=True)
class Fault:
    kind: Literal["mismatch", "raised", "lost", "left", "cycle", "stuck", "transport", "store"]
    headline: str
    advice: str
    ranks: list[int]  # those to look at first
    lane: str = ""
    index: int = 0  # of the call in that lane, for a mismatch


View = dict[int, Status]
