"""A shuffle that takes no memory: any place of a keyed permutation can be computed alone."""

import numpy as np

from abreast.data.keys import bits, key

_ROUNDS = 6


def shuffled(places: range, total: int, seed: int) -> list[int]:
    """What a permutation of `range(total)` holds at `places`.

    A Feistel network permutes the next power of four, and is applied again to whatever lands past the end.
    """
    half = max(3, ((total - 1).bit_length() + 1) // 2)
    shift, mask = np.uint64(half), np.uint64(2**half - 1)
    keys = [key(seed, turn) for turn in range(_ROUNDS)]
    values = np.arange(places.start, places.stop, dtype=np.uint64)
    pending = np.ones(len(values), bool)
    while pending.any():
        left, right = values[pending] >> shift, values[pending] & mask
        for turn_key in keys:
            left, right = right, left ^ (bits(turn_key, right) & mask)
        values[pending] = (left << shift) | right
        pending = values >= total
    return values.tolist()
