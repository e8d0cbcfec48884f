"""The state of this rank, written by the threads that do its work and read by its watchdog."""

import socket
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field

from . import frames, processes, timing
from .activity import Activity
from .lane import Lane
from .records import Ending, Fault, Position, Status
from .settings import Settings

_STACK_AFTER = 2.0  # seconds without a collective, before the status carries a stack


@dataclass
class Rank:
    number: int
    world_size: int
    world_timeout: float
    settings: Settings
    activity: Activity
    lanes: Mapping[str, Lane] = field(default_factory=dict)
    late: dict[str, int] = field(default_factory=dict)
    wildcard: bool = False
    ending: Ending | None = None
    closing: bool = False
    pongs: int | None = None
    fault: Fault | None = None  # found at the gate
    changed: threading.Event = field(default_factory=threading.Event)  # wakes the watchdog

    def deadline(self, lane: Lane | None = None) -> float:
        if lane is None:
            return self.settings.timeout or self.world_timeout
        # A group that was given more time than the default one, and more than torch gives by default, was meant to.
        patient = lane.timeout > max(self.world_timeout, timing.DEADLINE)
        return lane.timeout if patient else self.settings.timeout or lane.timeout

    def ring(self) -> set[int]:
        return {(self.number - 1) % self.world_size, (self.number + 1) % self.world_size}

    def status(self, alarm: Fault | None = None) -> Status:
        ending, idle = self.ending, self.activity.idle()
        lanes = [lane for lane in list(self.lanes.values()) if lane.last.number]
        positions = {lane.name: self._position(lane, alarm, final=bool(alarm or ending)) for lane in lanes}
        quiet = all(position.age > min(_STACK_AFTER, self.deadline() / 2) for position in positions.values())
        return Status(
            rank=self.number,
            deadline=self.deadline(),
            idle=idle,
            watches=list(self.activity.watches),
            stacks=frames.live_stacks() if alarm or ending or quiet else [],
            positions=positions,
            late=self.late,
            inside=any(lane.inside for lane in lanes),
            wildcard=self.wildcard,
            ending=ending,
            closing=self.closing,
            answered=alarm is not None,
            process=processes.this_process(),
            host=socket.gethostname(),
            pongs=self.pongs,
        )

    def _position(self, lane: Lane, alarm: Fault | None, *, final: bool) -> Position:
        deadline = self.deadline(lane)
        if not lane.patient:  # NCCL aborts the process at its own timeout, so the report has to be out by then
            deadline = min(deadline, lane.timeout - min(10.0, lane.timeout / 4))
        focus = alarm.index if alarm and alarm.lane == lane.name else 0
        return lane.position(self.activity.clock.now(), deadline, final=final, focus=focus)
