"""A reward model's outputs and gradients against its own forward pass."""

import numpy as np
import pytest
import torch

from abreast.data.sample import Sample
from abreast.model.probe import probe_scorer
from tests import tiny
from tests.model.plain import PREFIX_LENGTH, assert_same_gradients, branching_samples, pop_gradients


@pytest.mark.parametrize(("kind", "packed"), [("llama", True), ("gpt2", True), ("bloom", False), ("distilbert", False)])
def test_rewards_are_the_classifiers_logits(kind, packed):
    model = tiny.scorer(kind)
    samples = [Sample(s.tokens, np.array([len(s) - 1]), s.tokens[-1:]) for s in branching_samples()]
    expected = torch.cat([model(torch.tensor(sample.tokens[None]).long()).logits[0] for sample in samples])
    grad_output = torch.linspace(1, 2, len(samples))
    expected.backward(grad_output)
    expected_gradients = pop_gradients(model)

    scorer = probe_scorer(model)
    assert scorer.packed == packed
    with scorer.running(learn=True):
        prefix = scorer.prefix(samples[0].tokens[:PREFIX_LENGTH]) if packed else None
        outputs = scorer.score(samples, prefix)
        outputs.values.backward(grad_output)
        if prefix:
            torch.autograd.backward(*prefix.gradients())
    torch.testing.assert_close(outputs.values, expected, atol=5e-5, rtol=1e-5)
    assert_same_gradients(pop_gradients(model), expected_gradients)
    assert len(outputs.log_probs) == len(outputs.entropy) == 0
