"""What the probe holds a fast path to: the model's own scores, and how far rounding alone can move them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from abreast.data.sample import Sample
from abreast.data.stems import LEAST_SHARED
from abreast.model import attention
from abreast.model.network import Network

PREFIX = 2  # tokens that all of the sequences start with
# A fast path may differ by this many times the effect of rounding, within these bounds in nats.
_MARGIN, _LEAST, _MOST = 2.0, 1e-3, 0.4
_PRODUCTS = (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)


@dataclass(frozen=True)
class Baseline:
    """`sequences` form a small tree. `expected` has a score for each of their loss positions."""

    sequences: list[Sample]
    expected: torch.Tensor
    tolerance: float

    @classmethod
    def of(cls, plain: Network) -> Self:
        """Two padded passes with eager attention: one as it is, and one with every layer's output off by a rounding."""
        sequences, watch = _tree(plain.model.config.get_text_config().vocab_size), _Watch()
        with plain.running(learn=False), attention.using(plain.model, "eager"), watch:
            expected = plain.score(sequences)[0]
            with _jittered(plain.model, max(watch.epsilon, _product_epsilon(plain.device))):
                rounding = _gap(plain.score(sequences)[0], expected)
        return cls(sequences, expected, min(max(_MARGIN * rounding, _LEAST), _MOST))

    def objection(self, got: torch.Tensor) -> str | None:
        """What is wrong with a fast path's scores, if anything."""
        if (self.expected.isfinite() & ~got.isfinite()).any():
            return "scores that are not finite"
        gap = _gap(got, self.expected)
        return (
            f"scores that are off by {gap:.1e}, where {self.tolerance:.1e} is allowed" if gap > self.tolerance else None
        )


def _tree(vocabulary: int) -> list[Sample]:
    """Over a third of the loss positions lie on later branches, so that a fault of those alone shows in `_gap`."""
    draw = np.random.default_rng(0)
    shared, branches = draw.integers(vocabulary, size=LEAST_SHARED + 3), ((None, 4), (None, 12), (PREFIX, 12))
    texts = [np.concatenate([shared[:start], draw.integers(vocabulary, size=own)]) for start, own in branches]
    return [Sample.of(text, np.arange(len(text)) > PREFIX) for text in texts]


def _gap(got: torch.Tensor, expected: torch.Tensor) -> float:
    """The upper quartile of the distances. Rounding moves a few tokens far, as when it tips a router."""
    distances = (got - expected).abs()
    distances = distances[distances.isfinite()]
    return distances.quantile(0.75).item() if len(distances) else 0.0


class _Watch(TorchFunctionMode):
    """Notes the coarsest type that a pass computes in, which a quantised layer or an engine may choose for itself.

    It also takes attention's products in float32, as fused kernels do. Eager attention would round them.
    """

    epsilon = torch.finfo(torch.float32).eps

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in _PRODUCTS and not kwargs and all(operand.ndim == 4 for operand in args):
            with torch.autocast(args[0].device.type, enabled=False):
                return function(*(operand.float() for operand in args))
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype in (torch.bfloat16, torch.float16):
            self.epsilon = max(self.epsilon, torch.finfo(result.dtype).eps)
        return result


def _product_epsilon(device: torch.device) -> float:
    """The precision of a float32 product. It is measured, since flags and the environment can each turn TF32 on."""
    numbers = torch.linspace(1, 2, 2**16, dtype=torch.float32, device=device).view(256, 256)
    return 2 * (numbers @ torch.eye(256, dtype=torch.float32, device=device) - numbers).abs().max().item()


@contextmanager
def _jittered(model: nn.Module, epsilon: float) -> Iterator[None]:
    """Move each number that a layer puts out by a random share of itself, up to `epsilon`."""
    draw = torch.Generator().manual_seed(0)

    def jitter(_: nn.Module, __: Any, output: Any) -> torch.Tensor | None:
        if not (isinstance(output, torch.Tensor) and output.is_floating_point()):
            return None
        factors = torch.empty(output.shape, dtype=torch.float32).uniform_(1 - epsilon, 1 + epsilon, generator=draw)
        return (output * factors.to(output.device)).to(output.dtype)

    with ExitStack() as hooks:
        for module in model.modules():
            if next(module.children(), None) is None:
                hooks.enter_context(module.register_forward_hook(jitter))
        yield
