"""The statistics of a generation batch."""

import torch

from abreast.errors import InputError
from abreast.metrics import Max, Mean, Metrics, Min, Moments, combine
from abreast.rollout.completion import Completion
from abreast.rollout.rewards import Verdict

_OTHERS = "reward reward_std loss entropy kl grad_norm learning_rate num_tokens epoch step"


def describe(
    completions: list[Completion], names: list[str], rewards: torch.Tensor, verdicts: list[Verdict]
) -> Metrics:
    """`rewards` is [completion, function], for the functions with these `names`."""
    own = combine([_lengths(completions), _tools(completions), _rewards(names, rewards)])
    # A value counts by the completions of its call, so that a mean is the same however they are dealt.
    logged = combine({name: Mean(value * size, size)} for verdict in verdicts for name, value, size in verdict.metrics)
    if taken := sorted(logged.keys() & {*own, *_OTHERS.split()}):
        raise InputError(f"log_metric({taken[0]!r}, ...) is refused: the trainer logs that name itself. Use another.")
    return own | logged


def _lengths(completions: list[Completion]) -> Metrics:
    lengths = torch.tensor([int(completion.written.sum()) for completion in completions], dtype=torch.float64)
    truncated = torch.tensor([completion.truncated for completion in completions])
    statistics: Metrics = {"completions/clipped_ratio": Mean.of(truncated.double())}
    for name, values in (("length", lengths), ("terminated_length", lengths[~truncated])):
        statistics[f"completions/mean_{name}"] = Mean.of(values)
        statistics[f"completions/min_{name}"] = Min.of(values)
        statistics[f"completions/max_{name}"] = Max.of(values)
    return statistics


def _tools(completions: list[Completion]) -> Metrics:
    dialogues = [completion.dialogue for completion in completions if completion.dialogue]
    calls, failures = sum(one.calls for one in dialogues), sum(one.failures for one in dialogues)
    figures: Metrics = {
        "tools/call_frequency": Mean(calls, len(dialogues)),
        "tools/failure_frequency": Mean(failures, calls),
    }
    return figures if dialogues else {}


def _rewards(names: list[str], rewards: torch.Tensor) -> Metrics:
    statistics: Metrics = {}
    for name, column in zip(names, rewards.T, strict=True):
        given = column[~column.isnan()]
        statistics |= {f"rewards/{name}/mean": Mean.of(given), f"rewards/{name}/std": Moments.of(given)}
    return statistics
