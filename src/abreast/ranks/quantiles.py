"""An exact quantile of any number of values. `torch.quantile` stops at 16 million."""

import math

import numpy as np
import torch

from abreast.errors import InputError


def exact_quantile(values: torch.Tensor, q: float) -> torch.Tensor | None:
    """Interpolates linearly, as `torch.quantile` does. None where there are no values."""
    if not 0 <= q <= 1:
        raise InputError(f"A quantile lies between 0 and 1, not at {q}.")
    if not values.numel():
        return None
    dtype = torch.promote_types(values.dtype, torch.float32)
    place = q * (values.numel() - 1)
    around = [math.floor(place), math.ceil(place)]
    numbers = values.detach().flatten().to("cpu", dtype).numpy()
    low, high = map(float, np.partition(numbers, around)[around])
    between = low if low == high else low + (high - low) * (place - around[0])
    return torch.tensor(math.nan if np.isnan(numbers).any() else between, dtype=dtype, device=values.device)
