"""A whole layout's attention in one call of a GPU's variable-length kernel."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.attention import varlen

from abreast.model.attention import Rule
from abreast.model.layout import Segment
from abreast.model.trial import Trial

_TAKES_GROUPED_HEADS = "enable_gqa" in (varlen.varlen_attn.__kwdefaults__ or ())  # not in torch 2.11
_trials: dict[object, Trial] = {}


def has_kernel(query: torch.Tensor) -> bool:
    return query.is_cuda and query.element_size() == 2 and torch.cuda.get_device_capability(query.device)[0] >= 8


class Runs:
    """Each segment is a run of queries. Its keys are gathered into a run too: the prefix, its ancestors and itself."""

    def __init__(self, segments: list[Segment], prefix: int, device: torch.device) -> None:
        starts = np.cumsum([0, *(segment.length for segment in segments)])
        own = [np.arange(start, stop) + prefix for start, stop in itertools.pairwise(starts)]
        seen = [
            np.concatenate([np.arange(prefix), *(own[part] for part in (*segment.ancestors, number))])
            for number, segment in enumerate(segments)
        ]
        ends = np.cumsum([0, *map(len, seen)])
        self._bounds = [torch.from_numpy(array).int().to(device, non_blocking=True) for array in (starts, ends)]
        self._longest = max(map(len, own)), max(map(len, seen))
        gathered = prefix or ends[-1] != starts[-1]
        self._seen = torch.from_numpy(np.concatenate(seen)).to(device, non_blocking=True) if gathered else None

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rule: Rule) -> torch.Tensor:
        """From [1, head, token, width] to [1, token, head, width]. Keys and values start with the prefix's."""
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        if self._seen is not None:
            key, value = key.index_select(0, self._seen), value.index_select(0, self._seen)
        # The kernel aligns a run's last query with its last key.
        options: dict[str, Any] = {"scale": rule.scale, "window_size": (rule.window - 1 if rule.window else -1, 0)}
        if _TAKES_GROUPED_HEADS:
            options["enable_gqa"] = True
        else:
            key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
        kernel: Any = varlen.varlen_attn
        tensors = (tensor.contiguous() for tensor in (query, key, value))
        return kernel(*tensors, *self._bounds, *self._longest, **options)[None]


def serves(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rule: Rule, plainly: Callable[..., torch.Tensor]
) -> bool:
    """Whether the kernel does this kind of attention. `plainly(segments, query, key, value, rule)` is the measure."""
    if not (has_kernel(query) and rule.is_plain and not rule.dropout and query.shape[-1] == value.shape[-1] <= 256):
        return False
    kind = (query.dtype, query.shape[1], key.shape[1], query.shape[-1], bool(rule.window))
    trial = _trials.setdefault(kind, Trial("The variable-length attention kernel"))
    return _try(trial, (query, key, value), rule, plainly) if trial.passed is None else trial.passed


def _try(trial: Trial, like: tuple[torch.Tensor, ...], rule: Rule, plainly: Callable[..., torch.Tensor]) -> bool:
    """On a small tree, with gradients."""
    segments = [Segment(0, 70, ()), Segment(70, 33, (0,)), Segment(70, 1, (0,)), Segment(0, 20, ())]
    rule, draw = Rule(like[0].shape[-1] ** -0.5, rule.window and 9), torch.Generator().manual_seed(0)
    inputs = [torch.randn(1, one.shape[1], 124, one.shape[3], generator=draw).to(one).requires_grad_() for one in like]

    def results(attend: Callable[..., torch.Tensor]) -> list[torch.Tensor]:
        # Hooks of our own, so that activation checkpointing does not take these tensors for the block's.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda kept: kept):
            output = attend(*inputs, rule)
            return [output.detach(), *torch.autograd.grad(output, inputs, inputs[0].detach().transpose(1, 2).flip(1))]

    fast = Runs(segments, 0, like[0].device).attend
    return trial.run(lambda: results(fast), lambda: results(lambda *given: plainly(segments, *given)), like[0].dtype)
