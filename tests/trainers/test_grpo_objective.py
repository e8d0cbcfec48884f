"""Whole GRPO and RLOO runs against plain implementations: one sequence at a time, and whole logits."""

import copy
import math
import random
import statistics

import pytest
import torch

from tests import runs, tiny

GROUPS, SIZE, LONGEST, TEMPERATURE, RATE = 2, 3, 12, 0.8, 0.03


def rollouts():
    draw = random.Random(0)
    prompts = [[draw.randrange(5, 300) for _ in range(length)] for length in (19, 6)]
    completions = [[draw.randrange(5, 300) for _ in range(length)] + [tiny.END] for length in (3, 8, 0, 11, 5, 2)]
    completions[3].pop()
    return {"prompt_ids": [p for p in prompts for _ in range(SIZE)], "completion_ids": completions, "logprobs": None}


REWARDS = [1.0, -2.0, 0.5, 3.0, 0.0, 0.25]


def scores(model, prompt, completion):
    rows = tiny.log_probs(model, prompt + completion, TEMPERATURE)[len(prompt) - 1 : -1]
    return rows[range(len(completion)), completion], -(rows.exp() * rows).sum(-1)


def token_losses(now, old, advantage, o):
    kind, low = o.get("loss_type", "dapo"), 1 - o.get("epsilon", 0.2)
    high = o.get("epsilon_high", 5.0 if kind == "cispo" else o.get("epsilon", 0.2))
    ratio = (now - old).mean().exp().expand(len(now)) if o.get("importance_sampling_level") else (now - old).exp()
    if kind == "cispo":
        return -ratio.detach().clamp(max=high) * advantage * now
    if kind == "sapo":
        tau = 1.0 if advantage > 0 else 1.05
        return -advantage * 4 / tau / (1 + (-tau * (ratio - 1)).exp())
    if kind == "vespo":
        w, (k, decay) = math.exp((now - old).sum().item()), (2, 3) if advantage >= 0 else (3, 2)
        return -(w**k) * math.exp(decay * (1 - w)) * advantage * now
    if advantage > 0:
        return -advantage * ratio.clamp(max=min(1 + high, o.get("delta", math.inf)))
    return -advantage * ratio.clamp(min=low, max=o.get("delta"))


def plain_loss(model, first, reference, o):
    data, sums, entropy_terms = rollouts(), [], []
    pairs = list(zip(data["prompt_ids"], data["completion_ids"], strict=True))
    kept = [n for n, (_, c) in enumerate(pairs) if c[-1] == tiny.END or not o.get("mask_truncated_completions")]
    scored = {n: scores(model, *pairs[n]) for n in kept}
    threshold = torch.cat([entropy for _, entropy in scored.values()]).quantile(1 - o.get("top_entropy_quantile", 1))
    for n, (now, entropy) in scored.items():
        group = REWARDS[n // SIZE * SIZE :][:SIZE]
        advantage = (REWARDS[n] - statistics.fmean(group)) / (statistics.stdev(group) + 1e-4)
        old, ref = (scores(other, *pairs[n])[0].detach() for other in (first, reference))
        chosen = entropy >= threshold - 1e-5
        losses = token_losses(now, old, advantage, o) * chosen
        if advantage < 0 and (old - now).mean() > o.get("off_policy_mask_threshold", math.inf):
            losses = losses * 0
        kl = ((ref - now).exp() - (ref - now) - 1) * ((now - old).exp() if o.get("use_bias_correction_kl", True) else 1)
        sums.append(((losses + o.get("beta", 0) * kl).sum(), len(now)))
        entropy_terms.append(entropy[chosen])
    total, kind = sum(value for value, _ in sums), o.get("loss_type", "dapo")
    if kind in ("grpo", "sapo"):
        loss = sum(value / length for value, length in sums) / len(pairs)
    else:
        loss = total / {"dr_grpo": len(pairs) * LONGEST, "luspo": len(pairs)}.get(kind, sum(n for _, n in sums))
    return loss - o.get("entropy_coef", 0) * torch.cat(entropy_terms).mean()


@pytest.mark.parametrize(
    "options",
    [
        *({"loss_type": kind} for kind in ("grpo", "dapo", "bnpo", "dr_grpo", "luspo", "sapo", "cispo", "vespo")),
        {"loss_type": "cispo", "epsilon_high": 1.05},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.03},
        {"epsilon": 0.05, "epsilon_high": 0.1, "delta": 1.15},
        {"beta": 0.5},
        {"beta": 0.5, "use_bias_correction_kl": False, "sync_ref_model": True, "ref_model_sync_steps": 1},
        {"top_entropy_quantile": 0.4, "beta": 0.1, "entropy_coef": 0.3},
        {"mask_truncated_completions": True, "loss_type": "grpo"},
        {"off_policy_mask_threshold": 0.05},
    ],
    ids=str,
)
def test_losses_and_weights(options):
    model, reference, losses = tiny.model(), tiny.model(), []
    for step in range(4):
        if step % 2 == 0:
            first, surveyed = copy.deepcopy(model), copy.deepcopy(reference)
        losses.append(plain_loss(model, first, surveyed, options))
        losses[-1].backward()
        with torch.no_grad():
            for weight, other in zip(model.parameters(), reference.parameters(), strict=True):
                weight -= RATE * weight.grad
                other += 0.6 * (weight - other) * options.get("sync_ref_model", False)
        model.zero_grad()

    arguments = {"reward_funcs": lambda **_: REWARDS, "rollout_func": lambda prompts, trainer: rollouts()}
    sizes = {"global_batch_size": 6, "num_generations": SIZE, "num_iterations": 2, "max_completion_length": LONGEST}
    steps = {"max_steps": 4, "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    got = runs.outcome(
        runs.grpo(tiny.prompts(GROUPS), None, arguments, temperature=TEMPERATURE, **sizes, **steps, **options)
    )

    assert got.steps("loss") == pytest.approx([loss.item() for loss in losses], rel=1e-3, abs=1e-5)
    runs.assert_same_weights(got.start, runs.weights(model), got.end)


@pytest.mark.parametrize(
    "options", [{}, {"beta": 0.0}, {"normalize_advantages": True, "reward_clip_range": (-1, 2)}], ids=str
)
def test_rloo(options):
    model, data, losses = tiny.model(), rollouts(), []

    def log_probs(network):
        return torch.stack(
            [scores(network, *pair)[0].sum() for pair in zip(data["prompt_ids"], data["completion_ids"], strict=True)]
        )

    for step in range(4):
        if step % 2 == 0:
            old = log_probs(model).detach()
            rewards = torch.tensor(REWARDS).clamp(*options.get("reward_clip_range", (-9, 9)))
            rewards = (rewards - options.get("beta", 0.05) * (old - log_probs(tiny.model()).detach())).view(
                GROUPS, SIZE
            )
            advantages = torch.stack([r - (group.sum() - r) / (SIZE - 1) for group in rewards for r in group])
            if options.get("normalize_advantages"):
                advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-4)
        ratio = (log_probs(model) - old).exp()
        losses.append(torch.maximum(-ratio * advantages, -ratio.clamp(0.8, 1.2) * advantages).mean())
        losses[-1].backward()
        torch.optim.SGD(model.parameters(), 0.002).step()
        model.zero_grad()

    steps = {
        "max_steps": 4,
        "learning_rate": 0.002,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "num_iterations": 2,
    }
    sizes = {"global_batch_size": 6, "num_generations": SIZE, "temperature": TEMPERATURE}
    trainer = runs.grpo(
        tiny.prompts(GROUPS), None, {"reward_funcs": lambda **_: REWARDS}, kind="RLOO", **steps, **sizes, **options
    )
    trainer.rollout_func = lambda *_: rollouts()
    got = runs.outcome(trainer)
    assert got.steps("loss") == pytest.approx([loss.item() for loss in losses], rel=1e-3, abs=1e-5)
    runs.assert_same_weights(got.start, runs.weights(model), got.end)
