"""All that a run needs to go on, into a checkpoint and out again."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from abreast import metrics as statistics
from abreast.errors import InputError
from abreast.loop import tokens
from abreast.loop.checkpoints import codec, folder
from abreast.loop.checkpoints.restart import Launch
from abreast.loop.loop import Loop, Progress
from abreast.model import text_only, weights
from abreast.model.network import Network
from abreast.model.shell import Fetch
from abreast.ranks import shards
from abreast.ranks.together import on_first, together

_COUNTERS = ("epoch", "global_step", "num_input_tokens_seen", "log_history", "best_metric", "best_global_step")


def locate(output_dir: Path, wanted: bool | str | os.PathLike[str] | None, launch: Launch) -> Path | None:
    """The checkpoint to resume from, verified. After torchrun has restarted the job, this call's own comes first."""

    def work() -> Path | None:
        newest = next(reversed(folder.found(output_dir).values()), None)
        if launch.restarted and (own := launch.newest(output_dir)):
            path = own
        elif newest and wanted is True:
            path = newest
        elif wanted is True:
            raise InputError(f"resume_from_checkpoint=True, but {output_dir} holds no checkpoint.")
        elif wanted:
            path = Path(wanted)
        else:
            return None
        folder.verify(path)
        if "run.json" not in folder.listed(path):
            raise InputError(f"{path} was saved with save_only_model=True, so the run cannot go on from it.")
        return path

    return on_first("find the checkpoint", work)


def read_identity(path: Path) -> dict[str, Any]:
    def work() -> dict[str, Any]:
        if not (path / "identity.json").exists():
            raise InputError(f"{path} cannot be seen from every rank. Keep checkpoints in a folder that all share.")
        return json.loads((path / "identity.json").read_text())

    return together("read the checkpoint", work)[0]


class Keeper:
    """Saves one run's checkpoints. `identity` says which run that is."""

    def __init__(self, args: Any, tokenizer: Any, identity: dict[str, Any], resumed: Path | None) -> None:
        self._args, self._tokenizer, self._identity = args, tokenizer, identity
        self._output_dir, self._resumed = Path(args.output_dir), resumed
        self._claimed = False

    def claim(self) -> None:
        """Make the output folder this run's. Where it resumed from there, checkpoints up to that one are its own."""

        def work() -> None:
            held = folder.found(self._output_dir).items()
            own = [step for step, path in held if self._resumed and path.samefile(self._resumed)]
            folder.set_aside(self._output_dir, max(own, default=-1))

        if not self._claimed:
            on_first("clear the output folder", work)
            self._claimed = True

    def save(self, loop: Loop) -> Path:
        self.claim()
        state = loop.callbacks.state
        path = folder.path_for(self._output_dir, state.global_step)
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(path)

        # The step is saved already where an epoch ends on it, or where the run has only just resumed.
        if on_first("save a checkpoint", (path / folder.MANIFEST).exists):
            return path
        run = None if self._args.save_only_model else codec.encode(_state(loop), "run")

        def work(policy: Network, fetch: Fetch) -> None:
            folder.write(path, lambda staging: self._fill(staging, policy.model, state, run, fetch))
            folder.prune(self._output_dir, self._args.save_total_limit, state.best_model_checkpoint)

        loop.learner.engine.on_first("save a checkpoint", work, run.tensors if run else {})
        return path

    def _fill(self, path: Path, model: Any, state: Any, run: codec.Encoded | None, fetch: Fetch) -> None:
        weights.write(model, self._tokenizer, path, restorable=True)
        (path / "trainer_state.json").write_text(json.dumps(dataclasses.asdict(state), indent=1, default=_plain))
        if run:
            (path / "identity.json").write_text(json.dumps(self._identity, indent=1))
            codec.dump(run, path / "run", fetch)


def _state(loop: Loop) -> dict[str, Any]:
    """All ranks call it, since DeepSpeed's optimizer gathers its state."""
    packed = {name: statistics.pack(getattr(loop.progress, name)) for name in ("unlogged", "overall")}
    scale = loop.learner.engine.loss_scale
    return {
        "progress": {**vars(loop.progress), **packed},
        "optimizer": loop.learner.updater.state(),
        "method": loop.learner.method.state(),
        "callbacks": loop.callbacks.export(),
        "evaluation_due": loop.callbacks.control.should_evaluate,
        "stop_due": loop.callbacks.control.should_training_stop,
        "tokens": loop.tokens,
        "health": vars(loop.learner.health),
        **({"loss_scale": vars(scale)} if scale else {}),
    }


def restore(loop: Loop, path: Path, *, restarted: bool) -> None:
    """Put the loop where the checkpoint's run stood. If it was `restarted`, a run that had stopped stays stopped."""
    run, saved = codec.load(path / "run"), json.loads((path / "trainer_state.json").read_text())
    if "health" not in run:  # release 0.2.0 wrote it, and did not record the optimizer's class
        loop.learner.updater.require_same_kind(run["optimizer"])
        _rename_text_only(run, loop)
    weights.restore(loop.learner.engine.policy.model, path, folder.listed(path), shards.like)
    vars(loop.learner.health).update(run.get("health", {"updates": saved["global_step"]}))
    loop.tokens = run.get("tokens", {})
    loop.learner.updater.restore(run["optimizer"])
    loop.learner.method.restore(run["method"])
    if scale := loop.learner.engine.loss_scale:
        vars(scale).update(run.get("loss_scale", {}))
    loop.progress = Progress(
        **{**run["progress"], **{name: statistics.unpack(run["progress"][name]) for name in ("unlogged", "overall")}}
    )
    state = loop.callbacks.state
    vars(state).update({name: saved[name] for name in _COUNTERS})
    if best := saved["best_model_checkpoint"]:
        beside = path.with_name(Path(best).name)  # the folder may have been moved
        state.best_model_checkpoint = str(beside) if beside.exists() else best
    loop.callbacks.control.should_evaluate = run["evaluation_due"]
    loop.callbacks.control.should_training_stop = restarted and run.get("stop_due", False)
    if loop.args.restore_callback_states_from_checkpoint:
        loop.callbacks.restore(run["callbacks"])


def _rename_text_only(run: dict[str, Any], loop: Loop) -> None:
    """Where the run trained the model's text-only class, give its state this class's names, and add the towers."""
    optimizer, method = run["optimizer"], run["method"]
    stored = [name for group in optimizer["groups"] for name in group["params"]]
    if not (renamed := text_only.renaming(loop.learner.engine.policy.model, stored)):
        return
    optimizer["weights"] = {renamed[name]: state for name, state in optimizer["weights"].items()}
    if "reference" in method:
        method["reference"] = {renamed[name]: weight for name, weight in method["reference"].items()}
    text = set(renamed.values())
    for group, own in zip(optimizer["groups"], loop.learner.updater.state()["groups"], strict=False):
        if [renamed[name] for name in group["params"]] == [name for name in own["params"] if name in text]:
            group["params"] = own["params"]


def reads_the_same_tokens(loop: Loop, path: Path) -> bool:
    """A large data set is known only by a sample, so read a batch of the restored run again. Other rows are an error.

    It is the one that was used last, which a stream has to pass anyway; between epochs, the first.
    """
    progress = loop.progress
    if progress.mark and progress.steps_in_epoch:
        batch = loop.feed.batch(loop.order, progress.epoch, progress.batch - (progress.part == 0))
        if batch is None or batch.mark != progress.mark:
            raise InputError(f"train_dataset has changed since {path} was saved: its last step read other rows.")
        return loop.tokens.get("last") in (None, tokens.digest(batch.items))
    if "first" in loop.tokens:
        batch = loop.feed.batch(loop.order, 0, 0)
        return batch is not None and loop.tokens["first"] == tokens.digest(batch.items)
    return True


def _plain(value: Any) -> Any:
    """Users may log anything."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
