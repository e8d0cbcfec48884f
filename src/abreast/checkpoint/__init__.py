"""Saving and resuming a run. A checkpoint holds nothing that depends on the rank. See docs/checkpoints.md."""

from abreast.checkpoint.checkpointer import Checkpointer
from abreast.checkpoint.directory import lock_output_dir
from abreast.checkpoint.identity import require_same_model_setup, require_same_optimizer
from abreast.checkpoint.serialization import from_plain, to_plain

__all__ = [
    "Checkpointer",
    "from_plain",
    "lock_output_dir",
    "require_same_model_setup",
    "require_same_optimizer",
    "to_plain",
]
