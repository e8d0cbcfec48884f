"""The state of this rank, written by the threads that do its work and read by its watchdog."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field

from . import frames, processes
from .activity import Activity
from .lane import Lane
from .records import Ending, Fault, Status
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
    inside: bool = False
    wildcard: bool = False
    ending: Ending | None = None
    fault: Fault | None = None  # found at the gate
    changed: threading.Event = field(default_factory=threading.Event)
    _calls: tuple[int, float] = (0, 0.0)  # how many it has made, and since when

    def deadline(self, lane: Lane | None = None) -> float:
        if lane is None:
            return self.settings.timeout or self.world_timeout
        # A group that was given more time than the default one, and more than torch gives by default, was meant to.
        patient = lane.timeout > max(self.world_timeout, 1800.0)
        return lane.timeout if patient else self.settings.timeout or lane.timeout

    def ring(self) -> set[int]:
        return {(self.number - 1) % self.world_size, (self.number + 1) % self.world_size}

    def status(self, alarm: Fault | None = None) -> Status:
        idle, final = self.activity.idle(), bool(alarm or self.ending)
        lanes = [lane for lane in list(self.lanes.values()) if lane.last.number]
        focus = {alarm.lane: alarm.index} if alarm else {}
        return Status(
            rank=self.number,
            deadline=self.deadline(),
            idle=idle,
            watches=list(self.activity.watches),
            stacks=frames.live_stacks()
            if final or self._quiet_for(lanes) > min(_STACK_AFTER, self.deadline() / 2)
            else [],
            positions={
                lane.name: lane.position(self._before_torch(lane), final=final, focus=focus.get(lane.name, 0))
                for lane in lanes
            },
            late=self.late,
            inside=self.inside,
            wildcard=self.wildcard,
            ending=self.ending,
            answered=alarm is not None,
            process=processes.this_process(),
        )

    def _before_torch(self, lane: Lane) -> float:
        """NCCL aborts the process at its own timeout, so the report has to be out by then."""
        deadline = self.deadline(lane)
        return deadline if self.inside else min(deadline, lane.timeout - min(10.0, lane.timeout / 4))

    def _quiet_for(self, lanes: list[Lane]) -> float:
        calls, now = sum(lane.last.number for lane in lanes), self.activity.clock.now()
        if calls != self._calls[0]:
            self._calls = (calls, now)
        return now - self._calls[1]
