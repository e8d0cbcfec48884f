"""Packing: several sequences to a row, so that rows hold about the same number of tokens."""

import bisect

import numpy as np

from abreast.data.sample import Row, Sample


def pieces(sequence: Sample, length: int) -> list[Sample]:
    """The whole sequence, in parts of at most `length` tokens."""
    return [sequence.cut(start, start + length) for start in range(0, len(sequence), length)]


def best_fit(sequences: list[Sample], length: int) -> list[Row]:
    """Put each sequence, the longest first, in the fullest row that has room. Sequences stay apart."""
    rows: list[list[Sample]] = []
    by_room: list[tuple[int, int]] = []
    for sequence in sorted(sequences, key=len, reverse=True):
        found = bisect.bisect_left(by_room, (len(sequence), 0))
        if found < len(by_room):
            room, number = by_room.pop(found)
        else:
            room, number = length, len(rows)
            rows.append([])
        rows[number].append(sequence)
        bisect.insort(by_room, (room - len(sequence), number))
    return [tuple(row) for row in rows]


def wrapped(sequences: list[Sample], length: int) -> list[Row]:
    """Join all into one text and cut it every `length` tokens. Attention crosses the joins."""
    if not sequences:
        return []
    tokens = np.concatenate([sequence.tokens for sequence in sequences])
    labels, trained, start = tokens.copy(), np.zeros(len(tokens), bool), 0
    for sequence in sequences:
        labels[start + sequence.loss_positions + 1] = sequence.targets
        trained[start + sequence.loss_positions + 1] = True
        # In a text that is learned whole, the first token now has something to predict it.
        trained[start] = len(sequence.loss_positions) == len(sequence) - 1
        start += len(sequence)
    parts = (slice(start, start + length) for start in range(0, len(tokens), length))
    return [(Sample.of(tokens[part], trained[part], labels[part]),) for part in parts]
