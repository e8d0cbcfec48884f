"""Brings what an older checkpoint holds up to the current format. No other module knows format 1.

Format 1 gained optional keys after release 0.2.0. That release also trained some multimodal models as their text-only
class, whose weights have other names.
"""

from typing import Any, cast

from transformers import PreTrainedModel

from abreast.checkpoint.identity import Identity
from abreast.model import text_only
from abreast.parallel.optimizer import OptimizerWrapper

_State = dict[str, Any]  # as read from a file of any format


def migrate_identity(saved: _State, current: Identity) -> Identity:
    """The content of an `identity.json`, with every key. What it did not record is then not compared."""
    run = dict(saved["run"])
    if "parts" not in saved:  # 0.2.0, perhaps with the text-only class
        for name, fingerprint in current["text_only"].items():
            if run.get(name) == fingerprint:
                run[name] = current["run"][name]
    defaults: _State = {"text_only": {}, "parts": {}, "versions": [], "tokens": None, "launch": None}
    return cast(Identity, {**defaults, **saved, "run": run})


def migrate_run_state(
    state: _State, version: int, global_step: int, model: PreTrainedModel, optimizer: OptimizerWrapper
) -> _State:
    """The content of a `run.json` of format `version`, in the current format. All ranks must call it."""
    if version > 1:
        return state
    if "health" not in state:  # 0.2.0, whose identity.json does not name the optimizer's class
        optimizer.require_same_kind(state["optimizer"])
        _rename_text_only_weights(state, model, optimizer)

    progress = dict(state["progress"])
    progress["step_in_batch"] = progress.pop("part")
    progress["batch_fingerprint"] = progress.pop("mark")
    progress["token_digests"] = state.get("tokens", {})
    return {
        "progress": progress,
        "health": state.get("health", {"updates": global_step}),
        "optimizer": state["optimizer"],
        "reference": state["method"].get("reference", {}),
        "algorithm": _algorithm_state(state["method"]),
        "callbacks": state["callbacks"],
        "evaluation_due": state["evaluation_due"],
        "stop_due": state.get("stop_due", False),
        "loss_scale": state.get("loss_scale", {}),
    }


def _algorithm_state(method: _State) -> _State:
    """An algorithm's state dataclass as `to_plain` gives it, from format 1's `method`."""
    return {name: value for name, value in method.items() if name != "reference"}


def _rename_text_only_weights(state: _State, model: PreTrainedModel, optimizer: OptimizerWrapper) -> None:
    """If the run trained the model's text-only class, give its state the weight names of the whole class."""
    saved_optimizer, method = state["optimizer"], state["method"]
    saved_names = [name for group in saved_optimizer["groups"] for name in group["params"]]
    new_names = text_only.renaming(model, saved_names)
    if not new_names:
        return
    saved_optimizer["weights"] = {new_names[name]: value for name, value in saved_optimizer["weights"].items()}
    if "reference" in method:
        method["reference"] = {new_names[name]: weight for name, weight in method["reference"].items()}

    # This run's groups hold the towers' weights too. Those have no state, since text gives them no gradient.
    text_names = set(new_names.values())
    for saved_group, group in zip(saved_optimizer["groups"], optimizer.state_dict()["groups"], strict=False):
        renamed = [new_names[name] for name in saved_group["params"]]
        if renamed == [name for name in group["params"] if name in text_names]:
            saved_group["params"] = group["params"]
