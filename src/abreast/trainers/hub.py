"""Model cards, and uploads to the Hugging Face Hub. See docs/hub.md.

Only rank 0 talks to the hub, on a thread of its own. While it does, the ranks ask it for the outcome once a second. So
no collective lasts as long as an upload, and a failure is raised on every rank.
"""

import atexit
import concurrent.futures
import functools
import os
import shutil
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from huggingface_hub import CommitInfo, HfApi
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from abreast import guard, threads
from abreast.checkpoint import directory
from abreast.errors import InputError
from abreast.log import logger
from abreast.model.saving import TRAINED_FILE
from abreast.parallel.fsdp import FSDPEngine
from abreast.ranks import world
from abreast.ranks.sync import run_on_all_ranks, run_on_rank_zero
from abreast.trainers.model_card import create_card

if TYPE_CHECKING:
    from abreast.trainers.base import Trainer

T = TypeVar("T")

# Of `output_dir`. The logs quote the user's data, and the reports name their machines.
_NOT_UPLOADED = (
    *(".*", "_*", "checkpoint-*", "earlier-*"),
    *("completions/*", "eval-*/*", "fault-report*", "metrics.jsonl", "report.html"),
)
# Of a checkpoint, when only its model is wanted.
_RUN_FILES = (directory.MANIFEST, directory.TRAINER_STATE, directory.IDENTITY, "run.*", TRAINED_FILE)
_STAGING = ".uploading"
# The hub's client reports no progress, so an upload has stalled if it takes this much longer than at that speed.
_GRACE_SECONDS, _SLOWEST_BYTES_PER_SECOND = 1800, 100_000


class HubMixin:
    """A trainer's methods for the hub."""

    hub_model_id: str | None = None  # the repository, once it exists

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | Iterable[str] | None = None
    ) -> None:
        """Write README.md in `output_dir`. Rank 0 writes, and no rank waits for another."""
        if world.rank() != 0:
            return
        trainer = cast("Trainer[Any]", self)
        args, model, folder = trainer.args, trainer._trained_model, Path(trainer.args.output_dir)
        location = self.hub_model_id or args.hub_model_id or folder.absolute().name
        card = create_card(
            model,
            args,
            trainer.state,
            name=model_name or location.split("/")[-1],
            location=location,
            dataset_name=dataset_name,
            tags=[*(model.model_tags or ()), *([tags] if isinstance(tags, str) else tags or ())],
        )
        try:
            card.save(folder / "README.md")
        except OSError as error:
            raise InputError(f"The model card cannot be written in {folder}: {error}.") from None

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Create the repository, unless it exists. All ranks must call it."""
        self.hub_model_id = self._hub.wait_together(lambda: self._hub.create_repository(token, private))

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card_options: Any,
    ) -> CommitInfo | Future[CommitInfo] | None:
        """Save the model and a card in `output_dir`, and upload that folder. All ranks must call it.

        It returns the commit. Without `blocking`, rank 0 gets its future and the others None.
        `card_options` are for `create_model_card`.
        """
        if self._hub.holds_saves_back:
            raise InputError("With fsdp, push_to_hub() is refused during training. Set push_to_hub=True in the config.")
        if self.hub_model_id is None:
            self.init_hf_repo(token, private)
        cast("Trainer[Any]", self)._callbacks.fire("on_push_begin")
        run_on_all_ranks("save the model for its upload", self._hub.save_model)

        def start() -> Future[CommitInfo]:
            self.create_model_card(**card_options)
            return self._hub.upload_output(commit_message, token, revision)

        if blocking:
            return self._hub.wait_together(start)
        started: list[Future[CommitInfo]] = []
        run_on_rank_zero("start an upload", lambda: started.append(start()))
        for upload in started:
            atexit.register(self._hub.wait_alone, upload)
        return started[0] if started else None

    def _set_up_hub(self) -> None:
        """Tag the model. With `push_to_hub`, find out before training whether the repository can be made."""
        trainer = cast("Trainer[Any]", self)
        own_config = next(cls for cls in trainer.config_class.__mro__ if cls.__module__.startswith("abreast."))
        method = own_config.__name__.removesuffix("Config").lower()
        tags = {"": [], "reward": ["reward-trainer"]}.get(method, [method])
        trainer._trained_model.add_model_tags(["abreast", *tags])
        self._hub = _Hub(trainer)
        trainer.add_callback(self._hub)
        if trainer.args.push_to_hub:
            self.init_hf_repo()
        elif trainer.args.hub_strategy != "every_save" or trainer.args.hub_always_push:
            logger.info("hub_strategy and hub_always_push have no effect: push_to_hub is off.")

    def _push_saved_model(self, folder: Path) -> None:
        """The rest of `save_model`, in which no rank waits for another."""
        if not self._hub.args.push_to_hub or world.rank() != 0 or self._hub.is_saving:
            return
        if self._hub.holds_saves_back:
            logger.info("With fsdp, save_model uploads nothing during training. Checkpoints follow hub_strategy.")
            return
        self.hub_model_id = self.hub_model_id or self._hub.wait_alone(self._hub.create_repository())
        trainer = cast("Trainer[Any]", self)
        if folder.resolve() != (output_dir := Path(trainer.args.output_dir).resolve()):
            trainer._engine.save_model(trainer._trained_model, trainer.processing_class, output_dir)
        self.create_model_card()
        self._hub.wait_alone(self._hub.upload_output("Model save"))


class _Hub(TrainerCallback):
    """Runs rank 0's requests in order, and uploads checkpoints as `hub_strategy` says."""

    def __init__(self, trainer: "Trainer[Any]") -> None:
        self._trainer, self.args = trainer, trainer.args
        self._pool, self._deadline = threads.Pool(1), 0.0
        self._is_training = self.is_saving = False
        self._uploads: list[Future[Any]] = []  # of checkpoints, until their outcome is read
        self._skipped: Path | None = None  # the newest checkpoint, if it came during an upload

    @property
    def acts_on_save(self) -> bool:
        return self.args.push_to_hub

    @property
    def holds_saves_back(self) -> bool:
        """Whether `save_model` would write only before the next update."""
        return self._is_training and isinstance(self._trainer._engine, FSDPEngine)

    def save_model(self) -> None:
        """Through the trainer's method, which a subclass may override, but without the upload that follows it."""
        self.is_saving = True
        try:
            self._trainer.save_model(self.args.output_dir)
        finally:
            self.is_saving = False

    # Requests. Only rank 0 makes them.

    def create_repository(self, token: str | None = None, private: bool | None = None) -> Future[str]:
        private = self.args.hub_private_repo if private is None else private
        name, api = self._name, HfApi(token=token or self.args.hub_token)
        return self._submit(lambda: api.create_repo(name, private=private, exist_ok=True).repo_id)

    def upload_output(
        self, message: str | None, token: str | None = None, revision: str | None = None
    ) -> Future[CommitInfo]:
        return self._upload(Path(self.args.output_dir), "", _NOT_UPLOADED, message, token, revision)

    def _upload(
        self,
        folder: Path,
        path_in_repo: str,
        ignored: Iterable[str],
        message: str | None,
        token: str | None = None,
        revision: str | None = None,
    ) -> Future[CommitInfo]:
        api = HfApi(token=token or self.args.hub_token)
        upload = functools.partial(
            api.upload_folder,
            repo_id=self._name,
            folder_path=folder,
            path_in_repo=path_in_repo,
            ignore_patterns=list(ignored),
            commit_message=message,
            revision=revision or self.args.hub_revision,
        )
        return self._submit(upload, sum(path.stat().st_size for path in folder.glob("[!.]*") if path.is_file()))

    def _submit(self, request: Callable[[], T], size: int = 0) -> Future[T]:
        self._deadline = max(self._deadline, time.monotonic() + _GRACE_SECONDS) + size / _SLOWEST_BYTES_PER_SECOND
        return self._pool.submit(request)

    @property
    def _name(self) -> str:
        return self._trainer.hub_model_id or self.args.hub_model_id or Path(self.args.output_dir).absolute().name

    # Waiting

    def wait_together(self, start: Callable[[], Future[T]]) -> T:
        """Rank 0 calls `start`, and every rank gets the request's result or its error."""
        started: list[Future[T]] = []
        run_on_rank_zero("start a request to the hub", lambda: started.append(start()))
        while not (results := run_on_rank_zero("wait for the hub", lambda: self._poll(started))):
            pass
        return results[0]

    def wait_alone(self, request: Future[T]) -> T:
        while not (results := self._poll([request])):
            guard.advance()
        return results[0]

    def _poll(self, requests: list[Future[T]], seconds: float = 1) -> list[T]:
        """The results, or nothing if one is not there within `seconds`. It raises for a request that has failed."""
        done, waiting = concurrent.futures.wait(requests, seconds)
        problem = next((repr(error) for request in done if (error := request.exception())), "")
        if not problem and waiting and time.monotonic() > self._deadline:
            problem = "it has stalled"
        if problem:
            raise InputError(
                f"A request to the hub for {self._name} failed: {problem[:600]}. Check hub_model_id, the token and the "
                f"network. What has been saved is in {self.args.output_dir}, to upload or resume from."
            )
        return [] if waiting else [request.result() for request in requests]

    # Checkpoints

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self._is_training, self._skipped, self._uploads = True, None, []
        if self._uploads_checkpoints and self._trainer.hub_model_id is None:  # a script has set push_to_hub since
            self._trainer.init_hf_repo()

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if not self._uploads_checkpoints:
            return
        checkpoint = directory.checkpoint_path(Path(self.args.output_dir), state.global_step)
        self._trainer._callbacks.fire("on_push_begin")

        def start() -> None:
            if self._poll(self._uploads, seconds=0):
                self._uploads = []
            if self._uploads and not (args.hub_always_push or args.hub_strategy == "all_checkpoints"):
                self._skipped = checkpoint
            else:
                self._upload_checkpoint(checkpoint)

        run_on_rank_zero("start uploading a checkpoint", start)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._is_training = False
        if not self._uploads_checkpoints:
            return

        def is_done() -> bool:
            if self._skipped:
                self._upload_checkpoint(self._skipped)
            return not self._uploads or bool(self._poll(self._uploads))

        while not run_on_rank_zero("wait for the hub", is_done):
            pass

    @property
    def _uploads_checkpoints(self) -> bool:
        return self.args.push_to_hub and self.args.hub_strategy != "end"

    def _upload_checkpoint(self, checkpoint: Path) -> None:
        """Upload its model to the top of the repository, and all of it to a folder there if the strategy says so."""
        self._trainer.create_model_card()
        staging, self._skipped = checkpoint.parent / _STAGING, None
        folder = staging / checkpoint.name  # a copy, since save_total_limit may remove the checkpoint first
        try:
            shutil.rmtree(folder if self._uploads else staging, ignore_errors=True)  # what a killed run has left
            shutil.copytree(checkpoint, folder / "whole", copy_function=_link_or_copy)
            ignore = shutil.ignore_patterns(*_RUN_FILES, "README.md")
            shutil.copytree(folder / "whole", folder / "model", ignore=ignore, copy_function=_link_or_copy)
            shutil.copy(checkpoint.with_name("README.md"), folder / "model")
        except OSError as error:
            raise InputError(f"{checkpoint} cannot be copied for its upload: {error}. Resume from it.") from None
        message = f"Training in progress, step {checkpoint.name.removeprefix('checkpoint-')}"
        self._uploads.append(self._upload(folder / "model", "", (), message))
        if self.args.hub_strategy in ("checkpoint", "all_checkpoints"):
            name = "last-checkpoint" if self.args.hub_strategy == "checkpoint" else checkpoint.name
            self._uploads.append(self._upload(folder / "whole", name, (), f"{message}, checkpoint"))
        self._uploads.append(self._pool.submit(lambda: shutil.rmtree(folder)))


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # not every file system has hard links
        shutil.copyfile(source, target)
