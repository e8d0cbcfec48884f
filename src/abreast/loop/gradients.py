"""Summing gradients over units and ranks."""

import torch

from abreast.ranks.collectives import sum_in_place

# Under full determinism a gradient is a whole number of 2^-44ths, about 6e-14.
FRACTION_BITS = 44
_PIECE = 2**18  # elements converted at a time, so that the temporaries stay in cache


class FloatSum:
    """Autograd adds up this rank's units, and one reduction adds up the ranks."""

    def __init__(self, weights: list[torch.nn.Parameter], bucket_bytes: int) -> None:
        self._weights, self._bucket_bytes = weights, bucket_bytes
        for weight in weights:
            weight.grad = None

    def end_unit(self) -> None:
        """Called after each unit's backward passes."""

    def reached(self) -> list[bool]:
        """Which weights have a gradient on this rank."""
        return [weight.grad is not None for weight in self._weights]

    def reduce(self, reached: list[bool]) -> None:
        """Leave the whole sum in `grad`. A weight that no rank reached keeps None, so optimizers pass it by."""
        gradients = []
        for weight, anywhere in zip(self._weights, reached, strict=True):
            if anywhere:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                gradients.append(weight.grad)
        sum_in_place(gradients, label="reduce gradients", bucket_bytes=self._bucket_bytes)


class FixedPointSum(FloatSum):
    """Each unit's gradient is rounded to integers. Their sum is exact, and so the same in any order."""

    def __init__(self, weights: list[torch.nn.Parameter], bucket_bytes: int, units: int) -> None:
        super().__init__(weights, bucket_bytes)
        self._sums: dict[int, torch.Tensor] = {}
        self._largest = 2.0 ** (62 - FRACTION_BITS) / max(units, 1)
        self._overflows = torch.zeros((), dtype=torch.int64, device=weights[0].device)

    def end_unit(self) -> None:
        for number, weight in enumerate(self._weights):
            if weight.grad is None:
                continue
            gradient, total = weight.grad.reshape(-1), self._sum(number).view(-1)
            piece = _PIECE if gradient.is_cpu else len(gradient)
            for part, into in zip(gradient.split(piece), total.split(piece), strict=True):
                self._overflows += ~(part.abs().amax() < self._largest)  # also true of NaN
                into += part.mul_(2.0**FRACTION_BITS).round_().long()
            weight.grad = None

    def reached(self) -> list[bool]:
        return [number in self._sums for number in range(len(self._weights))]

    def reduce(self, reached: list[bool]) -> None:
        numbers = [number for number, anywhere in enumerate(reached) if anywhere]
        totals = [self._overflows, *map(self._sum, numbers)]
        sum_in_place(totals, label="reduce gradients", bucket_bytes=self._bucket_bytes)
        del totals
        # A sum that left the range is no number, and is treated like any other gradient that is none.
        scale = torch.nan if self._overflows else 2.0**-FRACTION_BITS
        for number in numbers:
            self._weights[number].grad = self._sums.pop(number).to(self._weights[number].dtype).mul_(scale)

    def _sum(self, number: int) -> torch.Tensor:
        if number not in self._sums:
            weight = self._weights[number]
            self._sums[number] = torch.zeros(weight.shape, dtype=torch.int64, device=weight.device)
        return self._sums[number]
