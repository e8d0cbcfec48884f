"""Fast paths, each beside the plain path whose results it must give.

A device's kernel is compared with its plain path at first use (`check`). A faster forward for a module is returned in
a `Forwards`, which `Network.running` installs for the length of a pass, so the user's model is never changed.
"""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor, nn

Forward = Callable[..., object]  # takes and returns what its module does
Forwards = dict[nn.Module, Forward]


class AutogradContext(Protocol):
    """The `ctx` of a `torch.autograd.Function`. torch's own class does not declare these attributes."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...
    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...
    def set_materialize_grads(self, value: bool) -> None: ...
