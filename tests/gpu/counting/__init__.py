"""A simulated H100 that computes nothing and counts launches, time and memory, at any size. Import it before torch.

    device = Counting(size=24 * 10**9).install()
    ...                     # make a model on "cuda", and warm up
    device.reset()
    ...                     # take a step
    print(device.count().profile())

`costs.py` has the model of time, and `device.py` says what the host sees of the device's numbers.
"""

import tests.gpu.driver  # noqa: F401
from tests.gpu.counting.device import Count, Counting

__all__ = ["Count", "Counting"]
