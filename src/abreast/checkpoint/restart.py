"""After torchrun has restarted a job, finds the checkpoint that each call of `train` wrote before the restart."""

import hashlib
import json
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from abreast.checkpoint import directory
from abreast.ranks.sync import run_on_all_ranks

_train_calls = Counter[tuple[int, Path]]()  # by torchrun's restart count and the output folder


class Launch(TypedDict):
    """One call of `train`, as `identity.json` keeps it."""

    agents: list[str]  # an id for each host's torchrun process, which a restart does not change
    call: int  # counts the script's calls of `train` with this output folder, from 1


def is_same_launch(saved: Launch | None, launch: Launch) -> bool:
    """One agent in common is enough, since a host may have been replaced."""
    return saved is not None and saved["call"] == launch["call"] and bool(set(saved["agents"]) & set(launch["agents"]))


def find_checkpoint(launch: Launch, output_dir: Path) -> Path | None:
    """The newest checkpoint that this call wrote. Another call of the script may have archived it."""
    folders = [output_dir, *reversed(directory.list_archives(output_dir))]
    candidates = [entry for folder in folders for entry in directory.list_checkpoints(folder).items()]
    for _, path in sorted(candidates, key=lambda entry: entry[0], reverse=True):
        with suppress(OSError, ValueError, KeyError, TypeError):  # it may be another trainer's, or damaged
            if is_same_launch(json.loads((path / directory.IDENTITY).read_bytes())["launch"], launch):
                return path
    return None


def begin_launch(output_dir: Path) -> tuple[Launch, bool]:
    """Count a call of `train`. Returns it, and whether it may have run before. All ranks must call it.

    Under torchrun it always may: a restart for a host that joins is not counted anywhere.
    """
    restart_count = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
    may_be_restarted = restart_count > 0 or "TORCHELASTIC_ERROR_FILE" in os.environ
    key = restart_count, output_dir.resolve()
    _train_calls[key] += 1
    by_rank = run_on_all_ranks("share the launch", lambda: (_agent_id(), _train_calls[key], may_be_restarted))
    agents, calls, restarted = zip(*by_rank, strict=True)
    return Launch(agents=sorted(set(agents)), call=calls[0]), any(restarted)


def _agent_id() -> str:
    # Users reuse run ids. But the agent's log folder, which holds `attempt_N/RANK/error.json`, has a random name.
    log_dir = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent.parent
    run_id = os.environ.get("TORCHELASTIC_RUN_ID")
    return hashlib.blake2b(os.fsencode(f"{run_id} {log_dir}"), digest_size=8).hexdigest()
