"""PPO's losses on a micro-batch, and the statistics that its interface names."""

import numpy as np
import torch

from abreast.metrics import Mean, Metrics, Moments, combine
from abreast.model.policy import Outputs
from abreast.objectives import ppo
from abreast.trainers.online.mismatch import Mismatch, correct, gap_statistics
from abreast.trainers.ppo.config import PPOConfig
from abreast.trainers.ppo.experience import Experience, Scored
from abreast.trainers.surveys import flat


def losses(
    chosen: list[Experience], scores: Outputs, args: PPOConfig
) -> tuple[dict[str, torch.Tensor], Metrics, torch.Tensor]:
    """Sums of the losses over a micro-batch's tokens, its statistics, and its ratios."""
    assert scores.values is not None
    old, old_values, advantages, returns = (
        flat([getattr(one, name) for one in chosen], scores)
        for name in ("log_probs", "values", "advantages", "returns")
    )
    ratio = (scores.log_probs - old).exp()
    mismatch = _mismatch(chosen, scores, old, args)
    policy = ppo.policy_loss(ratio, advantages * mismatch.tokens if mismatch else advantages, args.cliprange)
    value = ppo.value_loss(scores.values, old_values, returns, args.cliprange_value)
    total = policy.loss.sum() + args.vf_coef * value.loss.sum()
    figures = {
        "policy/entropy": scores.entropy,
        "policy/approxkl": (scores.log_probs - old).square() / 2,
        "policy/policykl": old - scores.log_probs,
        "policy/clipfrac": policy.clipped,
        "policy/advantages_mean": advantages,
        "policy/ratio_mean": ratio,
        "val/vpred": scores.values,
        "val/error": (scores.values - returns).square(),
        "val/clipfrac": value.clipped,
    }
    sums = {
        "loss": total,
        "ppo/loss/total": total,
        "ppo/loss/policy": policy.loss.sum(),
        "ppo/loss/value": value.loss.sum(),
    }
    statistics: Metrics = {f"ppo/{name}": Mean.of(values) for name, values in figures.items()}
    return sums, statistics | (mismatch.statistics if mismatch else {}), ratio.detach()


def _mismatch(chosen: list[Experience], scores: Outputs, old: torch.Tensor, args: PPOConfig) -> Mismatch | None:
    if not (correction := args.correction()) or any(one.sampled is None for one in chosen):
        return None
    owner = flat([np.repeat(np.arange(len(chosen)), [len(one.log_probs) for one in chosen])], scores)
    return correct(old, flat([one.sampled for one in chosen], scores), owner, len(chosen), correction)


def describe(samples: list[Scored], experience: list[Experience], kl_coef: float) -> Metrics:
    def joined(name: str) -> torch.Tensor:
        return torch.from_numpy(np.concatenate([getattr(one, name) for one in experience])).double()

    scores = torch.tensor([sample.score for sample in samples], dtype=torch.float64)
    statistics: Metrics = {
        "objective/kl": Mean(joined("kl").sum(), len(samples)),
        "objective/kl_coef": Mean(kl_coef),
        "objective/entropy": Mean(-joined("log_probs").sum(), len(samples)),
        "ppo/mean_non_score_reward": Mean.of(-kl_coef * joined("kl")),
        "ppo/mean_scores": Mean.of(scores),
        "ppo/std_scores": Moments.of(scores),
    }
    for name, values in (("returns", joined("returns")), ("val", joined("values"))):
        moments = Moments.of(values)
        statistics |= {
            f"ppo/{name}/mean": Mean.of(values),
            f"ppo/{name}/var": Mean(moments.squares, max(moments.count - 1, 1)),
        }
    if all(one.sampled is not None for one in experience):
        statistics |= gap_statistics(joined("log_probs"), joined("sampled").numpy())
    return combine([statistics])


def explained(statistics: Metrics) -> Metrics:
    """The share of the returns' variance that the values explain, where they vary."""
    error, variance = statistics.get("ppo/val/error"), statistics.get("ppo/returns/var")
    return (
        {"ppo/val/var_explained": Mean(1 - error.value / variance.value)}
        if error and variance and variance.value
        else {}
    )
