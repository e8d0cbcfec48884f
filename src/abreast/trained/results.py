"""An evaluation's scores, and their confidence intervals."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

FORMAT = 1
SUMMARY_FILE, SAMPLES_FILE = "evaluation.json", "samples.jsonl"
Z_95 = 1.959964
_RESAMPLES = 2000


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95% confidence interval. The bounds are None where there is too little to give one."""

    mean: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Score:
    """One measure of the model, of the base, and of their difference on the same prompts."""

    model: Estimate | None
    base: Estimate | None = None
    difference: Estimate | None = None


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` or `evaluate_tasks` found. `settings` say how, and `output_dir` holds the samples."""

    model: str
    base_model: str | None
    scores: dict[str, Score]
    settings: dict[str, object]
    output_dir: Path = field(compare=False)

    def write_summary(self, folder: Path) -> None:
        summary = {"format": FORMAT, **asdict(self)}
        del summary["output_dir"]
        (folder / SUMMARY_FILE).write_text(json.dumps(summary, indent=1, default=str))


# Statistics. A prompt's completions are not independent, so each function takes one value for each prompt.


def estimate_mean(values: np.ndarray) -> Estimate | None:
    """With a percentile bootstrap over `values` [prompt]. NaN is left out."""
    values = values[~np.isnan(values)]
    if len(values) < 2:
        return Estimate(float(values[0])) if len(values) else None
    rng = np.random.default_rng(0)
    low, high = np.percentile([rng.choice(values, len(values)).mean() for _ in range(_RESAMPLES)], [2.5, 97.5])
    return Estimate(float(values.mean()), float(low), float(high))


def estimate_share(values: np.ndarray) -> Estimate | None:
    """For `values` [prompt] from 0 to 1, with Wilson's interval. Unlike a bootstrap, it has a width if all are 0."""
    values = values[~np.isnan(values)]
    if not (size := len(values)):
        return None
    share, prior = float(values.mean()), Z_95**2 / size
    centre, radius = share + prior / 2, math.sqrt(prior * share * (1 - share) + prior**2 / 4)
    low, high = (centre - radius) / (1 + prior), (centre + radius) / (1 + prior)
    return Estimate(share, low if share > 0 else 0.0, high if share < 1 else 1.0)


def pass_at_k(rewards: np.ndarray, threshold: float, k: int) -> np.ndarray:
    """The chance [prompt] that one of k completions, drawn from `rewards` [prompt, completion], reaches `threshold`.

    It is NaN for a prompt with fewer than k scored completions.
    """
    counts = zip((~np.isnan(rewards)).sum(1), (rewards < threshold).sum(1), strict=True)
    return np.array([1 - math.comb(failed, k) / math.comb(n, k) if n >= k else math.nan for n, failed in counts])
