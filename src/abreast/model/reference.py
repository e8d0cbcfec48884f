"""The reference policy: the model as it stood before training."""

import copy
import dataclasses

import torch

from abreast.model.policy import Policy


class Reference:
    """A copy of the policy, unless one is `given`.

    Only the trained weights are copied and the rest are shared, so with LoRA it costs a second adapter.
    """

    def __init__(self, policy: Policy, given: Policy | None = None) -> None:
        trained = {name: weight for name, weight in policy.model.named_parameters() if weight.requires_grad}
        self._followed, self._trained = policy.model, list(trained)
        self._own = [name for name, _ in given.model.named_parameters()] if given else self._trained
        if given is None:
            frozen = {id(weight): weight for weight in policy.model.parameters() if not weight.requires_grad}
            model, head = copy.deepcopy((policy.model, policy.head), frozen)
            given = dataclasses.replace(policy, model=model.requires_grad_(False), head=head)
        plain = dataclasses.replace(given.head, detailed=False)
        self.policy = dataclasses.replace(given, head=plain, temperature=policy.temperature, routed=False, valued=False)

    def own_weights(self) -> dict[str, torch.Tensor]:
        """Those that it does not share with the policy, by name."""
        return {name: self.policy.model.get_parameter(name) for name in self._own}

    @torch.no_grad()
    def approach(self, share: float) -> None:
        """Mix `share` of the policy's weights in."""
        for name, weight in self.state().items():
            weight.lerp_(self._followed.get_parameter(name), share)

    def state(self) -> dict[str, torch.Tensor]:
        return {name: self.policy.model.get_parameter(name) for name in self._trained}

    @torch.no_grad()
    def restore(self, state: dict[str, torch.Tensor]) -> None:
        for name, weight in state.items():
            self.policy.model.get_parameter(name).copy_(weight)
