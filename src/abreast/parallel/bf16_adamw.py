"""AdamW for `pure_bf16`: weights and moments are kept in bfloat16, and rounded stochastically.

Rounded to the nearest, an update under a 500th of a weight would be lost, and the second moment, which decays by a
1000th a step, would never fall. Stochastic rounding is right on average. Its noise is a function of the seed, the step,
the weight's name and the element's index in the whole weight, so it is the same however the weight is sharded.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from abreast.data.keys import key, splitmix64
from abreast.model.kernels.compiled import fused
from abreast.parallel.tensors import local_rows, local_tensor

# Elements updated at a time, so that no float32 copy of a weight exists. On a CPU, the temporaries stay in cache.
_CPU_CHUNK_SIZE, _DEVICE_CHUNK_SIZE = 2**16, 2**24


class BF16AdamW(Optimizer):
    """`groups` are torch's parameter groups, and `names` has each weight's name in the model."""

    def __init__(
        self,
        groups: Iterable[dict[str, object]],
        names: Mapping[nn.Parameter, str],
        *,
        seed: int,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        if not (lr >= 0 and eps >= 0 and all(0 <= beta < 1 for beta in betas)):
            raise ValueError(f"AdamW needs lr >= 0, eps >= 0 and betas in [0, 1), and got {lr}, {eps} and {betas}.")
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self._names, self._seed = names, seed

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        loss = closure() if closure else None
        coefficients = functools.cache(_coefficients)  # so that they are sent to the device once
        for group in self.param_groups:
            settings = float(group["lr"]), *group["betas"], group["eps"], group["weight_decay"]
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
                state["step"] += 1
                self._update(weight, weight.grad, coefficients(*settings, state["step"], weight.device))
        return loss

    @torch.no_grad()
    def _update(self, weight: nn.Parameter, grad: Tensor, coefficients: Tensor) -> None:
        state = self.state[weight]
        kept = [local_tensor(tensor).view(-1) for tensor in (weight, state["exp_avg"], state["exp_avg_sq"])]
        grad = local_tensor(grad).reshape(-1)
        first_index = local_rows(weight).start * math.prod(weight.shape[1:]) if weight.ndim else 0
        stream = key(self._seed, "rounding", state["step"], self._names[weight]) >> 1  # with room to add an index
        size = _CPU_CHUNK_SIZE if grad.is_cpu else _DEVICE_CHUNK_SIZE
        for start in range(0, len(grad), size):
            values, exp_avg, exp_avg_sq = (tensor[start : start + size] for tensor in kept)
            counter = torch.full((), stream + first_index + start, dtype=torch.int64, device=grad.device)
            updated = adamw_update(grad[start : start + size], values, exp_avg, exp_avg_sq, coefficients, counter)
            torch._foreach_copy_([values, exp_avg, exp_avg_sq], list(updated))


def _coefficients(
    lr: float, beta1: float, beta2: float, eps: float, weight_decay: float, step: int, device: torch.device
) -> Tensor:
    values = [1 - beta1, 1 - beta2, lr / (1 - beta1**step), (1 - beta2**step) ** -0.5, eps, lr * weight_decay]
    return torch.tensor(values, dtype=torch.float32).to(device, non_blocking=True)


@fused
def adamw_update(
    grad: Tensor, weight: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, coefficients: Tensor, counter: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The new weight and moments, all [element] in bfloat16. Element `i` takes its noise from `counter + i`."""
    rate1, rate2, step_size, correction, eps, decay = (coefficients[index] for index in range(6))
    grad, weight, exp_avg, exp_avg_sq = grad.float(), weight.float(), exp_avg.float(), exp_avg_sq.float()
    exp_avg = exp_avg + rate1 * (grad - exp_avg)
    exp_avg_sq = exp_avg_sq + rate2 * (grad * grad - exp_avg_sq)
    weight = weight - (decay * weight + step_size * exp_avg / (exp_avg_sq.sqrt() * correction + eps))
    noise = _random_bits(torch.arange(grad.shape[0], device=grad.device) + counter)
    return _round(weight, noise >> 48), _round(exp_avg, noise >> 32), _round(exp_avg_sq, noise >> 16)


def _random_bits(counters: Tensor) -> Tensor:
    return splitmix64(0, counters - 1)


def _round(values: Tensor, noise: Tensor) -> Tensor:
    """From float32 to bfloat16, its upper half: add 16 bits of `noise` to the lower half, and cut that off."""
    bits = (values.view(torch.int32) + (noise & 0xFFFF).int()) & -0x10000
    return torch.where(values.isnan(), values, bits.view(torch.float32)).bfloat16()  # a NaN's bits could overflow
