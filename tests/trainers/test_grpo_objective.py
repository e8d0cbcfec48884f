"""GRPO and RLOO runs against plain implementations, which take one sequence at a time and build the full logits."""

import math
import random
import statistics

import pytest
import torch

from tests import runs, tiny

GROUPS, GROUP_SIZE, MAX_LENGTH, TEMPERATURE = 2, 3, 12, 0.8
REWARDS = [1.0, -2.0, 0.5, 3.0, 0.0, 0.25]
# Four steps on two generations, so that every second step is off-policy.
CONFIG = {
    "global_batch_size": GROUPS * GROUP_SIZE,
    "num_generations": GROUP_SIZE,
    "num_iterations": 2,
    "temperature": TEMPERATURE,
    "max_steps": 4,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
}


def fixed_rollout(prompts=None, trainer=None):
    """A `rollout_func` that always gives the same completions. The fourth is truncated."""
    rng = random.Random(0)
    prompt_ids = [[rng.randrange(5, 300) for _ in range(length)] for length in (19, 6)]
    completion_ids = [[rng.randrange(5, 300) for _ in range(length)] + [tiny.END] for length in (3, 8, 0, 11, 5, 2)]
    completion_ids[3].pop()
    return {
        "prompt_ids": [ids for ids in prompt_ids for _ in range(GROUP_SIZE)],
        "completion_ids": completion_ids,
        "logprobs": None,
    }


def forward(model):
    """Two lists with a [tokens] tensor for each completion: its log-probs, and its entropies."""
    rollout, log_probs, entropies = fixed_rollout(), [], []
    for prompt, completion in zip(rollout["prompt_ids"], rollout["completion_ids"], strict=True):
        distributions = tiny.log_probs(model, prompt + completion, TEMPERATURE)[len(prompt) - 1 : -1]
        log_probs.append(distributions[range(len(completion)), completion])
        entropies.append(-(distributions.exp() * distributions).sum(-1))
    return log_probs, entropies


@torch.no_grad()
def frozen_log_probs(model):
    return forward(model)[0]


def policy_losses(log_probs, old_log_probs, advantage, options):
    """The policy term for each token of one completion."""
    loss_type, epsilon = options.get("loss_type", "dapo"), options.get("epsilon", 0.2)
    epsilon_high = options.get("epsilon_high", 5.0 if loss_type == "cispo" else epsilon)
    log_ratio = log_probs - old_log_probs
    if options.get("importance_sampling_level") == "sequence":
        ratio = log_ratio.mean().exp().expand(len(log_probs))
    else:
        ratio = log_ratio.exp()

    if loss_type == "cispo":
        return -ratio.detach().clamp(max=epsilon_high) * advantage * log_probs
    if loss_type == "sapo":
        tau = 1.0 if advantage > 0 else 1.05
        return -advantage * 4 / tau / (1 + (-tau * (ratio - 1)).exp())
    if loss_type == "vespo":
        weight = math.exp(log_ratio.sum().item())
        power, decay = (2, 3) if advantage >= 0 else (3, 2)
        return -(weight**power) * math.exp(decay * (1 - weight)) * advantage * log_probs
    if advantage > 0:
        return -advantage * ratio.clamp(max=min(1 + epsilon_high, options.get("delta", math.inf)))
    return -advantage * ratio.clamp(min=1 - epsilon, max=options.get("delta"))


def plain_grpo_loss(model, old_log_probs, ref_log_probs, options):
    log_probs, entropies = forward(model)
    trained = [
        index
        for index, completion in enumerate(fixed_rollout()["completion_ids"])
        if completion[-1] == tiny.END or not options.get("mask_truncated_completions")
    ]
    threshold = torch.cat([entropies[index] for index in trained]).quantile(1 - options.get("top_entropy_quantile", 1))

    token_losses, bonus_entropies = [], []
    for index in trained:
        group = REWARDS[index // GROUP_SIZE * GROUP_SIZE :][:GROUP_SIZE]
        advantage = (REWARDS[index] - statistics.fmean(group)) / (statistics.stdev(group) + 1e-4)
        current, old, reference = log_probs[index], old_log_probs[index], ref_log_probs[index]
        entropy_mask = entropies[index] >= threshold - 1e-5
        losses = policy_losses(current, old, advantage, options) * entropy_mask
        if advantage < 0 and (old - current).mean() > options.get("off_policy_mask_threshold", math.inf):
            losses = losses * 0
        kl = (reference - current).exp() - (reference - current) - 1
        if options.get("use_bias_correction_kl", True):
            kl = kl * (current - old).exp()
        token_losses.append(losses + options.get("beta", 0) * kl)
        bonus_entropies.append(entropies[index][entropy_mask])

    loss_type, completions = options.get("loss_type", "dapo"), GROUPS * GROUP_SIZE
    if loss_type in ("grpo", "sapo"):
        loss = sum(losses.mean() for losses in token_losses) / completions
    elif loss_type == "dr_grpo":
        loss = torch.cat(token_losses).sum() / (completions * MAX_LENGTH)
    elif loss_type == "luspo":
        loss = torch.cat(token_losses).sum() / completions
    else:
        loss = torch.cat(token_losses).mean()
    return loss - options.get("entropy_coef", 0) * torch.cat(bonus_entropies).mean()


def sgd_step(model, loss, learning_rate):
    loss.backward()
    torch.optim.SGD(model.parameters(), learning_rate).step()
    model.zero_grad()
    return loss.item()


def assert_matches_plain_run(trainer, model, losses):
    actual = runs.outcome(trainer)
    assert actual.steps("loss") == pytest.approx(losses, rel=1e-3, abs=1e-5)
    runs.assert_same_weights(actual.start, runs.weights(model), actual.end)


@pytest.mark.parametrize(
    "options",
    [
        *({"loss_type": name} for name in ("grpo", "sapo", "cispo", "vespo")),
        {"top_entropy_quantile": 0.4, "beta": 0.1, "entropy_coef": 0.3},
        *(
            pytest.param(options, marks=pytest.mark.slow)
            for options in (
                *({"loss_type": name} for name in ("dapo", "bnpo", "dr_grpo", "luspo")),
                {"loss_type": "cispo", "epsilon_high": 1.05},
                {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.03},
                {"epsilon": 0.05, "epsilon_high": 0.1, "delta": 1.15},
                {"beta": 0.5},
                {"beta": 0.5, "use_bias_correction_kl": False, "sync_ref_model": True, "ref_model_sync_steps": 1},
                {"mask_truncated_completions": True, "loss_type": "grpo"},
                {"off_policy_mask_threshold": 0.05},
            )
        ),
    ],
    ids=str,
)
def test_grpo_matches_a_plain_implementation(options):
    model, reference, learning_rate, losses = tiny.model(), tiny.model(), 0.03, []
    for step in range(4):
        if step % 2 == 0:
            old_log_probs, ref_log_probs = frozen_log_probs(model), frozen_log_probs(reference)
        losses.append(sgd_step(model, plain_grpo_loss(model, old_log_probs, ref_log_probs, options), learning_rate))
        if options.get("sync_ref_model"):
            for weight, ref_weight in zip(model.parameters(), reference.parameters(), strict=True):
                ref_weight.data.lerp_(weight.data, 0.6)

    arguments = {"reward_funcs": lambda **_: REWARDS, "rollout_func": fixed_rollout}
    config = {**CONFIG, "max_completion_length": MAX_LENGTH, "learning_rate": learning_rate, **options}
    assert_matches_plain_run(runs.grpo(tiny.prompts(GROUPS), None, arguments, **config), model, losses)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"beta": 0.0}, marks=pytest.mark.slow),
        pytest.param({"normalize_advantages": True, "reward_clip_range": (-1, 2)}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_rloo_matches_a_plain_implementation(options):
    def sequence_log_probs(model):
        return torch.stack([log_probs.sum() for log_probs in forward(model)[0]])

    model, learning_rate, losses = tiny.model(), 0.002, []
    ref_log_probs = sequence_log_probs(model).detach()
    for step in range(4):
        if step % 2 == 0:
            old_log_probs = sequence_log_probs(model).detach()
            rewards = torch.tensor(REWARDS).clamp(*options.get("reward_clip_range", (-9, 9)))
            rewards = rewards - options.get("beta", 0.05) * (old_log_probs - ref_log_probs)
            groups = rewards.view(GROUPS, GROUP_SIZE)
            baselines = (groups.sum(1, keepdim=True) - groups) / (GROUP_SIZE - 1)
            advantages = (groups - baselines).flatten()
            if options.get("normalize_advantages"):
                advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-4)
        ratio = (sequence_log_probs(model) - old_log_probs).exp()
        loss = torch.maximum(-ratio * advantages, -ratio.clamp(0.8, 1.2) * advantages).mean()
        losses.append(sgd_step(model, loss, learning_rate))

    config = {**CONFIG, "learning_rate": learning_rate, **options}
    trainer = runs.grpo(tiny.prompts(GROUPS), None, {"reward_funcs": lambda **_: REWARDS}, kind="RLOO", **config)
    trainer.rollout_func = fixed_rollout
    assert_matches_plain_run(trainer, model, losses)
