"""Rows as the model will see them, their lengths, and what fitting them to `max_length` loses."""

import itertools
import math
from typing import Any

import numpy as np

from abreast.data.sample import Sample, count_targets, count_tokens
from abreast.trainers.preview import Fitting

_BINS = 8
_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}


def shown(fitting: Fitting, tokenizer: Any, method: str) -> dict[str, Any]:
    sequences = fitting.kept or fitting.whole
    return {
        "place": fitting.record.where,
        "left_out": not fitting.kept,
        "lost_tokens": _lost(fitting),
        "sequences": [
            {"name": name, "tokens": one.full_length, "spans": _spans(one, tokenizer, _trained(one, method))}
            for name, one in zip(_names(fitting, method), sequences, strict=False)
        ],
    }


def lengths(fittings: list[Fitting]) -> dict[str, Any]:
    """Of each row's longest sequence, before anything is cut."""
    found = np.array([max((one.full_length for one in fitting.whole), default=0) for fitting in fittings])
    least, width = int(found.min()), math.ceil((np.ptp(found) + 1) / _BINS)
    counts = np.bincount((found - least) // width).tolist()
    return {
        **{name: int(np.percentile(found, share, method="higher")) for name, share in _PERCENTILES.items()},
        "histogram": [
            {"from": least + number * width, "to": least + (number + 1) * width - 1, "rows": rows}
            for number, rows in enumerate(counts)
        ],
    }


def truncation(fittings: list[Fitting], max_length: int | None) -> dict[str, Any]:
    hit = [fitting for fitting in fittings if _lost(fitting)]
    trained = sum(one.full_targets for fitting in fittings for one in fitting.whole)
    return {
        "max_length": max_length,
        "shortened_rows": sum(bool(fitting.kept) for fitting in hit),
        "left_out_rows": sum(not fitting.kept for fitting in hit),
        "first": hit[0].record.where if hit else None,
        "tokens": sum(one.full_length for fitting in fittings for one in fitting.whole),
        "lost_tokens": sum(map(_lost, hit)),
        "trained_tokens": trained,
        "lost_trained_tokens": trained - count_targets(fitting.kept for fitting in fittings),
    }


def last_words(prompt: Any) -> str:
    return prompt if isinstance(prompt, str) else str(prompt[-1].get("content", prompt[-1]))


def _lost(fitting: Fitting) -> int:
    return sum(one.full_length for one in fitting.whole) - count_tokens([fitting.kept])


def _names(fitting: Fitting, method: str) -> list[str]:
    if method in ("dpo", "kto", "reward") and len(fitting.whole) == 2:
        return ["chosen", "rejected"]
    if method == "kto":
        return ["desirable" if fitting.record.fields["label"] else "undesirable"]
    return [""] * max(len(fitting.whole), len(fitting.kept))


def _trained(sequence: Sample, method: str) -> list[bool]:
    """A language model learns the token after each place. A reward model's score is read at the place itself."""
    mask = np.zeros(len(sequence), bool)
    mask[sequence.loss_positions + (method != "reward")] = True
    return mask.tolist()


def _spans(sequence: Sample, tokenizer: Any, trained: list[bool]) -> list[dict[str, Any]]:
    """Each is decoded with what precedes it, since some tokenizers drop the space that a text starts with."""
    spans, end, before = [], 0, ""
    for marked, run in itertools.groupby(trained):
        tokens = len(list(run))
        end += tokens
        text = tokenizer.decode(sequence.tokens[:end].tolist(), clean_up_tokenization_spaces=False)
        text = text if end == len(sequence) else text.rstrip("\ufffd")  # a character that the next span completes
        spans.append({"text": text[len(before) :], "tokens": tokens, "trained": marked})
        before = text
    return spans
