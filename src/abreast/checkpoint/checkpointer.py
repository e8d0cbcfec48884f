"""Finds the checkpoint to resume from, loads it, and saves new ones."""

import dataclasses
import json
import os
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypedDict, TypeVar

import torch
from torch.optim import Optimizer
from transformers import PreTrainedTokenizerBase, TrainerState

from abreast import folders
from abreast.checkpoint import directory, identity, migrate, restart, serialization
from abreast.checkpoint.background import BackgroundWrite
from abreast.checkpoint.serialization import EncodedState
from abreast.configs.base import Config, Sizes
from abreast.errors import InputError
from abreast.guard.report import print_stderr
from abreast.loader import DataLoader, digest_tokens
from abreast.log import logger
from abreast.model.introspection import base_model
from abreast.model.network import Network
from abreast.model.restoring import restore_weights
from abreast.model.saving import WriteTensors, write_model, write_safetensors
from abreast.model.streaming import Fetch
from abreast.parallel.engine import Engine
from abreast.parallel.optimizer import OptimizerWrapper
from abreast.parallel.side_channel import side_stream
from abreast.parallel.tensors import shard_like
from abreast.ranks import world
from abreast.ranks.sync import run_on_all_ranks, run_on_rank_zero

Item = TypeVar("Item")
_ResumeFrom = bool | str | os.PathLike[str] | None
_RunState = Callable[[], Mapping[str, object]]

# A resume restores these fields of `TrainerState`. The others follow from the config.
_RESTORED_FIELDS = ("epoch", "global_step", "num_input_tokens_seen", "log_history", "best_metric", "best_global_step")


_RECORD_FORMAT = 1
_RESCUE_LOCK, _RESCUE_STAGING = ".rescue.lock", ".unfinished-rescue"


class Command(TypedDict):
    """What `abreast` was asked to do, with the flags of any YAML file among the others."""

    method: str
    flags: list[tuple[str, list[object]]]


class RunRecord(TypedDict):
    format: int
    command: Command | None
    folder: str  # the working folder
    identity: identity.Identity


class Checkpointer:
    """The checkpoints of one call of `train`. All ranks make it and call its methods together, and rank 0 writes.

    Call `identify_run` first, and then `load` if there is a `resume_path`.

    Args:
        resume_from: A checkpoint's folder, or True for the newest in `args.output_dir`. If torchrun has restarted the
            job, a checkpoint that this call wrote before the restart comes first.
        replayed: For a replay, the identity of its run, which also holds where no checkpoint is resumed.

    Attributes:
        resume_path: The checkpoint to resume from, with its files verified. None for a fresh run.
    """

    def __init__(
        self,
        args: Config,
        engine: Engine,
        tokenizer: PreTrainedTokenizerBase,
        resume_from: _ResumeFrom,
        replayed: identity.Identity | None = None,
    ) -> None:
        self._args, self._engine, self._tokenizer = args, engine, tokenizer
        self._output_dir = Path(args.output_dir)
        self._claimed = self._resumes_own_launch = self._is_writing = False
        self._replayed = replayed
        self._write: BackgroundWrite | None = None  # on rank 0
        self._launch, self._restarted = restart.begin_launch(self._output_dir)
        self.resume_path = run_on_rank_zero("find the checkpoint", lambda: self._find_checkpoint(resume_from))

    def _find_checkpoint(self, resume_from: _ResumeFrom) -> Path | None:
        if (
            self._restarted
            and not self._replayed
            and (own_checkpoint := restart.find_checkpoint(self._launch, self._output_dir))
        ):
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
        self._identity["attempt"] = run_on_rank_zero("name the run", lambda: uuid.uuid4().hex)
        if (saved := self._read_identity(self.resume_path) if self.resume_path else self._replayed) is None:
            return self._args.sizes()

        sizes = identity.require_same_run(saved, self._identity, self.resume_path or self._output_dir)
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
                f"{self.resume_path or self._output_dir} belongs to another run: the rows of train_dataset give other "
                "tokens than they did, as after a change of formatting_func. Undo the change, or start a new run by "
                "passing the checkpoint as the model."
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

    def record_run(self, command: Command | None) -> None:
        """Note what a replay needs. `command` is None for a script's run."""
        record = {"format": _RECORD_FORMAT, "command": command, "folder": str(Path.cwd()), "identity": self._identity}
        if world.rank() == 0:
            with suppress(OSError):  # a run is worth more than its replay
                (self._output_dir / directory.RUN_RECORD).write_text(json.dumps(record, indent=1, default=str))

    def claim_output_dir(self) -> None:
        """Archive other runs' checkpoints. If this run resumed from one here, those up to that one are its own."""
        if not self._claimed:
            run_on_rank_zero("clear the output folder", self._archive_others)
            self._claimed = True

    def _archive_others(self) -> None:
        last_own_step = -1
        for step, path in directory.list_checkpoints(self._output_dir).items():
            if self.resume_path and path.samefile(self.resume_path):
                last_own_step = step
        directory.archive_checkpoints(self._output_dir, last_own_step)

    def save(self, trainer_state: TrainerState, run_state: _RunState, *, wait: bool) -> Path:
        """Save this step, and return the checkpoint's folder. Without `wait`, it exists once `is_written` says so.

        `run_state` returns plain state, in which tensors may be sharded. All ranks call it, or none does.
        """
        self.is_written(wait=True)
        self.claim_output_dir()
        path = directory.checkpoint_path(self._output_dir, trainer_state.global_step)
        if trainer_state.best_global_step == trainer_state.global_step:
            trainer_state.best_model_checkpoint = str(path)
        # The step is saved already where an epoch ends on it, or where the run has only just resumed.
        if run_on_rank_zero("save a checkpoint", (path / directory.MANIFEST).exists):
            return path
        encoded = self._encode(run_state)
        limit, best = self._args.save_total_limit, trainer_state.best_model_checkpoint

        def start(policy: Network, fetch: Fetch) -> None:
            write = BackgroundWrite(copies=not wait)
            with ExitStack() as stack:
                folder = stack.enter_context(directory.writing_checkpoint(path))
                self._fill(folder, policy, trainer_state, encoded, fetch, write.add)
                write.start(stack.pop_all(), lambda: directory.prune_checkpoints(self._output_dir, limit, best))
            self._write = write

        self._engine.on_rank_zero("save a checkpoint", start, encoded.tensors if encoded else {})
        self._is_writing = True
        if wait:
            self.is_written(wait=True)
        return path

    def is_written(self, *, wait: bool) -> bool:
        """Whether the last checkpoint is on disk. All ranks must call it, and all raise if its write has failed."""
        if self._is_writing:
            self._is_writing = False  # also if it raises
            done = run_on_rank_zero("write a checkpoint", lambda: not self._write or self._write.is_done(wait=wait))
            self._is_writing = not done
        return not self._is_writing

    def finish_alone(self) -> None:
        """After an error, when ranks may not wait for each other: let a checkpoint that is being written end."""
        try:
            if self._write:
                self._write.is_done(wait=True)
        except InputError as error:
            logger.warning(str(error))

    def rescue(self, trainer_state: TrainerState, run_state: _RunState, all_alive: bool) -> None:
        """Save this step from a side thread, after a fault. Each rank that is left calls it, and one writes."""
        self.finish_alone()
        step, encoded = trainer_state.global_step, list[EncodedState | None]()

        def tensors() -> dict[str, torch.Tensor]:
            encoded.append(self._encode(run_state))
            return encoded[0].tensors if encoded[0] else {}

        def write(policy: Network, fetch: Fetch) -> None:
            # The others wait here. Once one exits, a launcher would soon kill the one that writes.
            lock = folders.Lock(self._output_dir / _RESCUE_LOCK, wait=True)
            try:
                own = [
                    number
                    for number, path in directory.list_checkpoints(self._output_dir).items()
                    if self._is_own(path)
                ]
                if not (own or self._claimed):
                    self._archive_others()
                path = directory.checkpoint_path(self._output_dir, step)
                if max(own, default=0) < step and not path.exists():
                    # transformers would write a model on rank 0 only. This process is about to end.
                    vars(base_model(policy.model))["should_save_on_this_rank"] = bool
                    with directory.writing_checkpoint(path, _RESCUE_STAGING) as folder:
                        self._fill(folder, policy, trainer_state, encoded[0], fetch, write_safetensors)
                    print_stderr(f"abreast: Rank {world.rank()} has saved the last complete step in {path}.")
            finally:
                lock.release()

        if step:
            with side_stream(self._engine.device):
                self._engine.rescue(step, tensors, write, all_alive)

    def _is_own(self, path: Path) -> bool:
        with suppress(OSError, ValueError):
            return json.loads((path / directory.IDENTITY).read_bytes()).get("attempt") == self._identity["attempt"]
        return False

    def _encode(self, run_state: _RunState) -> EncodedState | None:
        return None if self._args.save_only_model else serialization.encode(run_state(), "run")

    def _fill(
        self,
        folder: Path,
        policy: Network,
        trainer_state: TrainerState,
        encoded: EncodedState | None,
        fetch: Fetch,
        write_tensors: WriteTensors,
    ) -> None:
        write_model(policy.model, self._tokenizer, folder, restorable=True, write_tensors=write_tensors)
        state_json = json.dumps(dataclasses.asdict(trainer_state), indent=1, default=_logged_value_to_json)
        (folder / directory.TRAINER_STATE).write_text(state_json)
        if encoded:
            (folder / directory.IDENTITY).write_text(json.dumps(self._identity, indent=1))
            serialization.write(encoded, folder / directory.RUN_STATE, fetch, write_tensors)


def read_run_record(output_dir: Path) -> RunRecord:
    file = output_dir / directory.RUN_RECORD
    try:
        record = json.loads(file.read_bytes())
    except (OSError, ValueError):
        raise InputError(
            f"{output_dir} has no record of a run. Give the output_dir of one. Release 0.2.0 wrote none."
        ) from None
    if record["format"] > _RECORD_FORMAT:
        raise InputError(f"{file} has format {record['format']}, and this abreast reads {_RECORD_FORMAT}. Upgrade it.")
    return record


def _logged_value_to_json(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)  # users may log anything
