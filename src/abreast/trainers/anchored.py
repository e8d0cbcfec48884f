"""What methods that hold the policy near a reference have in common."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from abreast.configs import options
from abreast.configs.base import Config
from abreast.configs.options import option
from abreast.errors import InputError
from abreast.loop.callbacks import Callbacks
from abreast.loop.engine import Engine
from abreast.loop.step import Method, Step
from abreast.metrics import Metrics
from abreast.model import loading, probe, weights
from abreast.model.policy import Policy
from abreast.model.reference import Reference
from abreast.ranks import shards
from abreast.trainers import experts, setup
from abreast.trainers.trainer import Trainer


@dataclass(repr=False)
class AnchoredConfig(Config):
    learning_rate: float = option(1e-6, "The peak learning rate.")
    disable_dropout: bool = option(True, "Turn dropout off, so that log-probs can be compared.")
    sync_ref_model: bool = option(False, "Move the reference towards the policy from time to time.")
    ref_model_mixup_alpha: float = option(0.6, "The policy's share in that mixture.")
    ref_model_sync_steps: int = option(512, "Steps between those moves.")

    @property
    def needs_reference(self) -> bool:
        return bool(getattr(self, "beta", True))

    def validate(self) -> None:
        super().validate()
        options.within(self, "ref_model_mixup_alpha", 0, 1)
        options.within(self, "ref_model_sync_steps", 1, whole=True)
        if self.sync_ref_model and not self.needs_reference:
            raise InputError("sync_ref_model=True is refused: with beta=0 there is no reference. Set beta.")


@dataclass(frozen=True)
class AnchoredMethod(Method):
    args: Any
    engine: Engine[Policy]
    reference: Reference | None
    callbacks: Callbacks

    def after(self, statistics: Metrics) -> Metrics | None:
        due = (self.callbacks.state.global_step + 1) % self.args.ref_model_sync_steps == 0
        if self.reference and self.args.sync_ref_model and due:
            self.reference.approach(self.args.ref_model_mixup_alpha)
        return statistics

    def state(self) -> dict[str, Any]:
        return {"reference": self.reference.state() if self.reference and self.args.sync_ref_model else {}}

    def restore(self, state: dict[str, Any]) -> None:
        if self.reference:
            held, model = state["reference"].items(), self.reference.policy.model
            self.reference.restore({name: shards.like(model.get_parameter(name), value) for name, value in held})

    def _balanced(self, step: Step) -> Step:
        weight = experts.coefficient(self.engine.policy.model, self.args.router_aux_loss_coef)
        return experts.balanced(step, self.engine, weight)


class AnchoredTrainer(Trainer):
    _given_reference: Any = None

    @property
    def ref_model(self) -> Any:
        """The reference, or None where none is kept."""
        return self._reference and self._reference.policy.model

    def _serve(self, model: Any, dtype: torch.dtype) -> Policy:
        return probe.serve(model, dtype)

    def _make_policy(self) -> Policy:
        policy = self._make_network(self._serve)
        if self.args.needs_reference:
            self._reference = Reference(policy, self._load_reference(policy))
        return policy

    def _load_reference(self, policy: Policy) -> Policy | None:
        if self._given_reference is None:
            return None
        given = self._given_reference
        by_name = self._load_options if isinstance(given, str | os.PathLike) else {}
        model = loading.load_model(given, by_name | self._home.load_options(given))
        if model is policy.model:
            raise InputError("ref_model is the model itself, so it would train too. Pass None, for a frozen copy.")
        if loading.vocabulary(model) != loading.vocabulary(policy.model):
            raise InputError("ref_model has another vocabulary than the model. Pass one with the same tokenizer.")
        theirs = dict(model.named_parameters())
        trained = {name for name, weight in policy.model.named_parameters() if weight.requires_grad}
        # As the policy's were, or the two would round differently and the first KL would not be 0.
        loading.widen(model, [weight for name, weight in theirs.items() if name in trained])
        if self.args.sync_ref_model and not trained <= theirs.keys():
            raise InputError("sync_ref_model=True needs a ref_model with the model's own weights. Pass None.")
        self._given_reference = None
        return setup.agree_on_path(self._home.serve(model, self._serve))

    def _facts(self) -> dict[str, Any]:
        if self._reference is None or self.args.sync_ref_model:
            return {}
        own = ((name, shards.whole(weight)) for name, weight in self._reference.own_weights().items())
        origin = weights.fingerprint(self._reference.policy.model, own)
        return {"the reference (the model that the run started from)": origin}
