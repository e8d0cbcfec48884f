"""The load-balancing loss of a mixture of experts, over the whole global batch."""

import dataclasses
from typing import Any

from abreast.errors import InputError
from abreast.loop.engine import Engine
from abreast.loop.step import Loss, Step
from abreast.model.policy import Outputs
from abreast.objectives.routing import balance
from abreast.trainers.surveys import flat


def coefficient(model: Any, wanted: float | None) -> float:
    config = model.config.get_text_config()
    if hasattr(config, "output_router_logits") and hasattr(config, "num_experts_per_tok"):
        return getattr(config, "router_aux_loss_coef", 0.0) if wanted is None else wanted
    if wanted:
        raise InputError(
            f"router_aux_loss_coef={wanted} is refused: this model has no routers that report their logits."
        )
    return 0.0


def balanced(step: Step, engine: Engine[Any], weight: float) -> Step:
    """Add the loss to a step. It depends on how often the whole batch picks each expert, which takes a survey."""
    if not weight:
        return step

    def read(_: tuple[int, ...], scores: Outputs) -> tuple[Any, int]:
        assert scores.routing
        return scores.routing.choices, scores.routing.decisions

    surveyed = engine.survey("survey the routers", step.rows, read)
    choices: Any = sum(counts for counts, _ in surveyed)
    decisions = sum(number for _, number in surveyed)

    def loss(numbers: tuple[int, ...], scores: Outputs) -> Loss:
        assert scores.routing
        shares, statistics = step.loss(numbers, scores)
        share = balance(scores.routing.probabilities, flat([choices], scores), decisions)
        return Loss({**shares, "loss": shares["loss"] + weight * share, "aux_loss": share}, statistics)

    return dataclasses.replace(step, loss=loss)
