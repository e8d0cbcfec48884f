"""Sampling for a model that flat tokens cannot serve: its own `generate` runs it, and our keys pick the tokens."""

from collections.abc import Callable

import torch
import transformers

from abreast.model.loading import has_adapter
from abreast.model.policy import Policy
from abreast.rollout.sampling import SamplingParams, Sequence, extend


def complete_plainly(
    policy: Policy, group: list[Sequence], sampling: SamplingParams, advance: Callable[[], None]
) -> None:
    """Complete drafts that have the same tokens so far, and so need no padding."""

    def force(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        running = [row for row, draft in enumerate(group) if not draft.finished(sampling)]
        if running:
            extend([group[row] for row in running], logits[running].clamp(min=-1e30), sampling)
        advance()
        chosen = torch.tensor([draft.tokens[-1] for draft in group], device=logits.device)
        return torch.nn.functional.one_hot(chosen, logits.shape[1]).to(logits.dtype)

    def finished(ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return torch.tensor([draft.finished(sampling) for draft in group], device=ids.device)

    ids = torch.as_tensor(group[0].text, dtype=torch.long, device=policy.device).repeat(len(group), 1)
    room = group[0].room(sampling) - len(group[0].tokens)
    blank = transformers.GenerationConfig(max_new_tokens=room, use_cache=True)
    # `generate` fills every setting that is not given from the model's own, so those must be out of the way.
    model = policy.model.get_base_model() if has_adapter(policy.model) else policy.model
    saved, model.generation_config = model.generation_config, blank
    try:
        model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            generation_config=blank,
            logits_processor=transformers.LogitsProcessorList([force]),
            stopping_criteria=transformers.StoppingCriteriaList([finished]),
            synced_gpus=False,
        )
    finally:
        model.generation_config = saved
