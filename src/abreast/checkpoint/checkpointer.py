"""Finds the checkpoint to resume from, loads it, and saves new ones."""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer
from transformers import PreTrainedTokenizerBase, TrainerState

from abreast.checkpoint import directory, identity, migrate, restart, serialization
from abreast.configs.base import Config, Sizes
from abreast.errors import InputError
from abreast.loader import DataLoader, digest_tokens
from abreast.log import logger
from abreast.model.network import Network
from abreast.model.restoring import restore_weights
from abreast.model.saving import write_model
from abreast.parallel.engine import Engine
from abreast.parallel.optimizer import OptimizerWrapper
from abreast.parallel.tensors import shard_like
from abreast.ranks.sync import run_on_all_ranks, run_on_rank_zero

Item = TypeVar("Item")
_ResumeFrom = bool | str | os.PathLike[str] | None

# A resume restores these fields of `TrainerState`. The others follow from the config.
_RESTORED_FIELDS = ("epoch", "global_step", "num_input_tokens_seen", "log_history", "best_metric", "best_global_step")


class Checkpointer:
    """The checkpoints of one call of `train`. All ranks make it and call its methods together, and rank 0 writes.

    Call `identify_run` first, and then `load` if there is a `resume_path`.

    Args:
        resume_from: A checkpoint's folder, or True for the newest in `args.output_dir`. If torchrun has restarted the
            job, a checkpoint that this call wrote before the restart comes first.

    Attributes:
        resume_path: The checkpoint to resume from, with its files verified. None for a fresh run.
    """

    def __init__(
        self, args: Config, engine: Engine, tokenizer: PreTrainedTokenizerBase, resume_from: _ResumeFrom
    ) -> None:
        self._args, self._engine, self._tokenizer = args, engine, tokenizer
        self._output_dir = Path(args.output_dir)
        self._claimed = self._resumes_own_launch = False
        self._launch, self._restarted = restart.begin_launch(self._output_dir)
        self.resume_path = run_on_rank_zero("find the checkpoint", lambda: self._find_checkpoint(resume_from))

    def _find_checkpoint(self, resume_from: _ResumeFrom) -> Path | None:
        if self._restarted and (own_checkpoint := restart.find_checkpoint(self._launch, self._output_dir)):
            path = own_checkpoint
        elif resume_from is True:
            checkpoints = directory.list_checkpoints(self._output_dir)
            if not checkpoints:
                raise InputError(f"resume_from_checkpoint=True, but {self._output_dir} holds no checkpoint.")
            path = checkpoints[max(checkpoints)]
        elif resume_from:
            path = Path(resume_from)
        else:
            return None
        directory.verify_checkpoint(path)
        if directory.RUN_STATE not in directory.read_manifest(path).files:
            raise InputError(f"{path} was saved with save_only_model=True, so the run cannot go on from it.")
        return path

    def identify_run(
        self, loader: DataLoader[Item], facts: Mapping[str, object], optimizer: Optimizer, scheduler_name: str
    ) -> Sizes:
        """Check that all ranks, and the checkpoint to resume from, belong to the same run.

        `facts` is what shapes the run besides the config, the data and the model, by the names that errors use.
        Returns the batch sizes to train with. A resumed run keeps its own, on any number of processes.
        """
        policy = self._engine.policy
        parts = identity.describe_model(policy.model, self._tokenizer)
        parts["the optimizer"] = identity.describe_initial_optimizer(optimizer, policy.model)
        parts["the scheduler"] = {"type": scheduler_name}
        facts = {**facts, "train_dataset": loader.fingerprint}
        token_digest = None if loader.items is None else digest_tokens(loader.items)
        self._identity = identity.describe_run(self._args, policy, facts, parts, token_digest, self._launch)
        if self.resume_path is None:
            return self._args.sizes()

        saved = self._read_identity(self.resume_path)
        sizes = identity.require_same_run(saved, self._identity, self.resume_path)
        self.check_tokens(same=token_digest is None or saved["tokens"] in (None, token_digest))
        self._identity["sizes"] = sizes._asdict()
        self._resumes_own_launch = self._restarted and restart.is_same_launch(saved["launch"], self._launch)
        return sizes

    def _read_identity(self, path: Path) -> identity.Identity:
        def read() -> str:
            if not (path / directory.IDENTITY).exists():
                raise InputError(f"{path} cannot be seen from every rank. Keep checkpoints in a folder that all share.")
            return (path / directory.IDENTITY).read_text()

        saved = json.loads(run_on_all_ranks("read the checkpoint", read)[0])
        return migrate.migrate_identity(saved, self._identity)

    def check_tokens(self, same: bool) -> None:
        """Refuse the resume unless the rows give the `same` tokens as before, or the template writes the date."""
        if same:
            return
        if "strftime_now" not in str(self._tokenizer.chat_template):
            raise InputError(
                f"{self.resume_path} belongs to another run: the rows of train_dataset give other tokens than they "
                "did, as after a change of formatting_func. Undo the change, or start a new run by passing the "
                "checkpoint as the model."
            )
        logger.warning("The rows give other tokens than before the resume, since the chat template writes the date.")

    def load(self, trainer_state: TrainerState, optimizer: OptimizerWrapper) -> dict[str, Any]:
        """Restore the weights and `trainer_state` from `resume_path`, and return the run's state for the loop.

        The state is in the current format, and its tensors are mapped from the file: copy those that are kept.
        `optimizer` is only read, to migrate an older format.
        """
        path = self.resume_path
        assert path is not None
        model, manifest = self._engine.policy.model, directory.read_manifest(path)
        saved = json.loads((path / directory.TRAINER_STATE).read_text())
        run_state = serialization.read(path / directory.RUN_STATE)
        run_state = migrate.migrate_run_state(run_state, manifest.format, saved["global_step"], model, optimizer)
        # A run that had stopped stays stopped after torchrun's restart. One that a user resumes goes on.
        run_state["stop_due"] = self._resumes_own_launch and run_state["stop_due"]

        restore_weights(model, path, manifest.files, shard_like)
        for name in _RESTORED_FIELDS:
            setattr(trainer_state, name, saved[name])
        if best := saved["best_model_checkpoint"]:
            sibling = path.with_name(Path(best).name)  # the output folder may have been moved
            trainer_state.best_model_checkpoint = str(sibling) if sibling.exists() else best
        return run_state

    def load_best(self, path: Path) -> None:
        """Restore only the weights, from a checkpoint of this run."""
        run_on_rank_zero("verify the best checkpoint", lambda: directory.verify_checkpoint(path))
        restore_weights(self._engine.policy.model, path, directory.read_manifest(path).files, shard_like)

    def claim_output_dir(self) -> None:
        """Archive other runs' checkpoints. If this run resumed from one here, those up to that one are its own."""

        def archive() -> None:
            last_own_step = -1
            for step, path in directory.list_checkpoints(self._output_dir).items():
                if self.resume_path and path.samefile(self.resume_path):
                    last_own_step = step
            directory.archive_checkpoints(self._output_dir, last_own_step)

        if not self._claimed:
            run_on_rank_zero("clear the output folder", archive)
            self._claimed = True

    def save(self, trainer_state: TrainerState, run_state: Callable[[], Mapping[str, object]]) -> Path:
        """Save a checkpoint of this step, and return its folder.

        `run_state` returns plain state, in which tensors may be sharded. All ranks call it, or none does.
        """
        self.claim_output_dir()
        path = directory.checkpoint_path(self._output_dir, trainer_state.global_step)
        if trainer_state.best_global_step == trainer_state.global_step:
            trainer_state.best_model_checkpoint = str(path)
        # The step is saved already where an epoch ends on it, or where the run has only just resumed.
        if run_on_rank_zero("save a checkpoint", (path / directory.MANIFEST).exists):
            return path
        encoded = None if self._args.save_only_model else serialization.encode(run_state(), "run")

        def write(policy: Network, fetch: Callable[[str], torch.Tensor]) -> None:
            def fill(folder: Path) -> None:
                write_model(policy.model, self._tokenizer, folder, restorable=True)
                state_json = json.dumps(dataclasses.asdict(trainer_state), indent=1, default=_logged_value_to_json)
                (folder / directory.TRAINER_STATE).write_text(state_json)
                if encoded:
                    (folder / directory.IDENTITY).write_text(json.dumps(self._identity, indent=1))
                    serialization.write(encoded, folder / directory.RUN_STATE, fetch)

            directory.write_checkpoint(path, fill)
            best = trainer_state.best_model_checkpoint
            directory.prune_checkpoints(self._output_dir, self._args.save_total_limit, best)

        self._engine.on_rank_zero("save a checkpoint", write, encoded.tensors if encoded else {})
        return path


def _logged_value_to_json(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)  # users may log anything
