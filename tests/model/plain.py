"""The plain way to compute what `abreast.model` does: one sample at a time, with the model's own forward pass."""

import numpy as np
import torch

from abreast.data.sample import Sample
from abreast.model import head
from tests import tiny

PREFIX_LENGTH = 7


def branching_samples():
    """Five samples that share `PREFIX_LENGTH` tokens. Some share more, and two are equal."""
    rng = np.random.default_rng(0)
    common = rng.integers(5, tiny.VOCABULARY, 30)
    sequences = [
        np.concatenate([common[:shared], rng.integers(5, tiny.VOCABULARY, extra)])
        for shared, extra in [(30, 9), (30, 1), (24, 5), (PREFIX_LENGTH, 12)]
    ]
    return [
        Sample.of(tokens, (np.arange(len(tokens)) > PREFIX_LENGTH) & (np.arange(len(tokens)) % 5 != 2))
        for tokens in [*sequences, sequences[0]]
    ]


def use_small_tiles(monkeypatch):
    """Several tiles and a short last one. Some are saved for the backward pass, and some computed again."""
    monkeypatch.setattr(head, "TILE_ELEMENTS", dict.fromkeys(head.TILE_ELEMENTS, 0))
    monkeypatch.setattr(head, "MIN_TILE_WIDTH", 70)
    monkeypatch.setattr(head, "MAX_SAVED_BYTES", 16_000)


def objective(log_probs, entropy, min_weight):
    """Weighs each token differently, so that a gradient which reaches the wrong one shows."""
    return (log_probs * torch.linspace(min_weight, 1, len(log_probs)).to(log_probs)).sum() + 0.3 * entropy.sum()


def pop_gradients(model):
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    model.zero_grad()
    return gradients


def assert_matches_plain(policy, samples, micro_batches, prefixes, min_weight=-1):
    """Run `micro_batches`, which are slices of `samples`, after nested `prefixes`, each a length and `scored`."""
    model = policy.model
    distributions = torch.cat([tiny.log_probs(model, s.tokens, policy.temperature)[s.loss_positions] for s in samples])
    targets = torch.as_tensor(np.concatenate([s.targets for s in samples]), device=distributions.device).long()
    expected = [distributions.gather(1, targets[:, None])[:, 0], -(distributions.exp() * distributions).sum(-1)]
    objective(*expected, min_weight).backward()
    expected_gradients = pop_gradients(model)

    with policy.running(learn=True):
        chain = [None]
        for length, scored in prefixes:
            chain.append(policy.prefix(samples[0].tokens[:length], chain[-1], scored=scored))
        outputs = [policy.score(samples[part], chain[-1]) for part in micro_batches]
        log_probs, entropy, correct = (
            torch.cat([getattr(part, name) for part in outputs]) for name in ("log_probs", "entropy", "correct")
        )
        objective(log_probs, entropy, min_weight).backward()
        for prefix in reversed(chain[1:]):
            torch.autograd.backward(*prefix.gradients())

    torch.testing.assert_close([log_probs, entropy], expected, atol=5e-5, rtol=1e-5)
    assert correct.tolist() == (distributions.argmax(-1) == targets).tolist()
    assert_same_gradients(pop_gradients(model), expected_gradients)


def assert_same_gradients(actual, expected):
    largest = max(gradient.abs().max().item() for gradient in expected.values())
    torch.testing.assert_close(actual, expected, atol=2e-5 * largest, rtol=0)


def assert_policy_matches_plain(policy):
    """On `branching_samples`, in two micro-batches that share a prefix if they can."""
    prefixes = [(PREFIX_LENGTH, False)] if policy.packed else []
    assert_matches_plain(policy, branching_samples(), [slice(3), slice(3, None)], prefixes)
