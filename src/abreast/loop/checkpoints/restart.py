"""After torchrun has restarted a job: which checkpoint each call of `train` wrote before."""

import collections
import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from abreast.loop.checkpoints import folder
from abreast.ranks.together import together

_calls = collections.Counter[tuple[int, Path]]()


class Launch(NamedTuple):
    """One call of `train`, in terms that a restart does not change.

    `agents` stand for the job's torchrun processes, one on each host. `call` counts the script's calls with this
    output folder.
    """

    agents: list[str]
    call: int
    restarted: bool

    def record(self) -> dict[str, Any]:
        """What a checkpoint keeps of it."""
        return {"agents": self.agents, "call": self.call}

    def newest(self, output_dir: Path) -> Path | None:
        """This call's latest checkpoint. Another call of the script may have set it aside."""
        places = [output_dir, *reversed(folder.shelves(output_dir))]
        saved = [entry for place in places for entry in folder.found(place).items()]
        return next((path for _, path in sorted(saved, key=lambda entry: -entry[0]) if self._wrote(path)), None)

    def is_recorded_in(self, identity: dict[str, Any]) -> bool:
        """One agent in common is enough, since a host may have been replaced."""
        saved = identity.get("launch")
        return saved is not None and saved["call"] == self.call and not set(saved["agents"]).isdisjoint(self.agents)

    def _wrote(self, checkpoint: Path) -> bool:
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            return self.is_recorded_in(json.loads((checkpoint / "identity.json").read_bytes()))
        return False


def begin(output_dir: Path) -> Launch:
    """All ranks call it, once for each `train`."""
    restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
    _calls[key := (restarts, output_dir.resolve())] += 1
    agents, calls, counts = zip(*together("share the launch", lambda: (_agent(), _calls[key], restarts)), strict=True)
    return Launch(sorted(set(agents)), calls[0], any(counts))


def _agent() -> str:
    """Users reuse a run id. The agent's log folder, which holds `attempt_N/RANK/error.json`, has a random name."""
    logs = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent.parent
    return hashlib.blake2b(os.fsencode(f"{os.environ.get('TORCHELASTIC_RUN_ID')} {logs}"), digest_size=8).hexdigest()
