"""Brings what an older checkpoint holds up to the current format. No other module knows format 1.

Format 1 gained optional keys after release 0.2.0. That release also trained some multimodal models as their text-only
class, whose weights have other names.
"""

from typing import Any, cast

from transformers import PreTrainedModel

from abreast.checkpoint.identity import Identity
from abreast.model.restoring import text_only_renames
from abreast.parallel.optimizer import OptimizerWrapper

_State = dict[str, Any]  # as read from a file of any format

_PER_TOKEN_NAMES = {
    "sampled": "sampler_log_probs",
    "old": "old_log_probs",
    "log_probs": "old_log_probs",  # PPO's
    "reference": "ref_log_probs",
    **{name: name for name in ("kl", "values", "advantages", "returns")},
}


def migrate_identity(saved: _State, current: Identity) -> Identity:
    """The content of an `identity.json`, with every key. What it did not record is then not compared."""
    run = {"pure_bf16": False, **saved["run"]}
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
    if "round" in method:
        experience = method["round"] and _ppo_experience(method["round"])
        return {"kl_coef": method["kl_coef"], "score_moments": method["running"]["scores"], "experience": experience}
    samples = method.get("samples", [])
    state = {"samples": [*map(_sample, samples)], "advantages": [sample["advantage"] for sample in samples]}
    if bonus := method.get("bonus"):
        state |= {"entropy_coef": bonus["coefficient"], "last_entropy": bonus["last_entropy"]}
    return state


def _ppo_experience(saved: _State) -> _State:
    return {
        "samples": [*map(_sample, saved["experience"])],
        "original_order": saved["arrival"],
        "ratios": saved["ratios"],
        "num_tokens": saved["tokens"],
        "score_moments": saved["running"]["scores"],
        "metrics": saved["statistics"],
        "epoch_metrics": saved["this_epoch"],
        "updates": saved["updates"],
    }


def _sample(saved: _State) -> _State:
    return {
        "tokens": saved["sequence"]["tokens"],
        "loss_positions": saved["sequence"]["places"],
        "targets": saved["sequence"]["targets"],
        "per_token": {new: saved[old] for old, new in _PER_TOKEN_NAMES.items() if saved.get(old) is not None},
    }


def _rename_text_only_weights(state: _State, model: PreTrainedModel, optimizer: OptimizerWrapper) -> None:
    """If the run trained the model's text-only class, give its state the weight names of the whole class."""
    saved_optimizer, method = state["optimizer"], state["method"]
    saved_names = [name for group in saved_optimizer["groups"] for name in group["params"]]
    new_names = text_only_renames(model, saved_names)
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
