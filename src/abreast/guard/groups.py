"""What the guard needs to know of torch's process groups, and the lanes that it keeps for them."""

from collections.abc import Callable

import torch
from torch.distributed import FileStore, ProcessGroup, Store, TCPStore
from torch.distributed import distributed_c10d as c10d

from . import timing
from .board import base_store
from .lane import Lane

ON_HOST = {"gloo"}  # the backends whose blocking calls block the calling thread


def on_default_group(joined: Callable[[ProcessGroup], None], leaving: Callable[[], None]) -> None:
    """Call back as the default group comes and goes, however the script imported `init_process_group`."""
    update = c10d._update_default_pg

    def update_default_pg(pg: ProcessGroup | None) -> None:
        if pg is None:
            leaving()
        update(pg)
        if pg is not None:
            joined(pg)

    c10d._update_default_pg = update_default_pg


def default_group() -> ProcessGroup | None:
    return c10d._world.default_pg


def has_peers(group: ProcessGroup) -> bool:
    return isinstance(group, ProcessGroup) and group.size() > 1 and c10d._world.pg_map[group][0] != "fake"


def store_of(group: ProcessGroup) -> Store:
    return c10d._world.pg_map[group][1]


def timeout_of(group: ProcessGroup, device: torch.device) -> float:
    try:
        return group._get_backend(device).options._timeout.total_seconds()
    except (AttributeError, RuntimeError):  # a third party's backend
        return timing.DEADLINE


class Lanes:
    def __init__(self, world: ProcessGroup) -> None:
        self.rank = world.rank()
        self.all: dict[str, Lane] = {}
        self.late = {str(group.group_name): made for group in c10d._world.pg_map if (made := _calls_made(group))}
        self._address = _address(store_of(world))
        self._found: dict[tuple[str, str], tuple[Lane, list[int]] | None] = {}

    def of_group(self, group: ProcessGroup, device: torch.device) -> tuple[Lane, list[int]] | None:
        """The group's lane, and its members' global ranks by group rank. None if the group is not one to guard."""
        if group not in c10d._world.pg_group_ranks:
            return None
        key = (group.group_name, device.type)
        if key not in self._found:
            self._found[key] = self._open(group, device)
        return self._found[key]

    def of_pair(self, parent: Lane, sender: int, receiver: int) -> Lane:
        name = f"{parent.name}/{sender}>{receiver}"
        if name not in self.all:
            self.all[name] = Lane(
                name, parent.group, {sender, receiver}, on_host=False, timeout=parent.timeout, pair=True
            )
        return self.all[name]

    def _open(self, group: ProcessGroup, device: torch.device) -> tuple[Lane, list[int]] | None:
        # A group on another store, such as one shared with an inference server, numbers its ranks in another world.
        if not has_peers(group) or _address(store_of(group)) != self._address:
            return None
        members, name = c10d.get_process_group_ranks(group), group.group_name
        backend = group._get_backend(device).name().lower()
        lane = Lane(
            f"{name}/{backend}/{min(members)}@{self.late.get(name, 0)}",
            name,
            members,
            on_host=backend in ON_HOST,
            timeout=timeout_of(group, device),
            pair=False,
        )
        return self.all.setdefault(lane.name, lane), members


def _calls_made(group: ProcessGroup) -> int:
    try:
        return group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    except RuntimeError:  # the backend does not count
        return 0


def _address(store: Store) -> object:
    base = base_store(store)
    if isinstance(base, TCPStore):
        return base.host, base.port
    return base.path if isinstance(base, FileStore) else type(base)  # type: ignore[attr-defined]
