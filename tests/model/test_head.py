"""The tiled head against whole logits in float64."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from abreast.model import head as head_module
from abreast.model.head import Head, kl_divergence
from tests.model.plain import use_small_tiles

HIDDEN = 6
cases = {
    "vocab_size": st.sampled_from([1, 69, 70, 71, 200]),
    "num_tokens": st.sampled_from([1, 5, 40]),
    "temperature": st.sampled_from([0.3, 1.0, 2.0]),
    "scale": st.sampled_from([1.0, 0.25, 8.0]),
    "softcap": st.sampled_from([None, 2.0]),
}


@pytest.fixture(autouse=True, scope="module")
def _small_tiles():
    with pytest.MonkeyPatch.context() as patch:
        use_small_tiles(patch)
        yield


def whole_logits(head, layer, hidden, temperature):
    logits = layer(hidden) * head.scale
    return (head.softcap * torch.tanh(logits / head.softcap) if head.softcap else logits) / temperature


def assert_close(actual, expected):
    """To float32's rounding of the largest value."""
    tolerance = 2e-5 * max(1, expected.abs().max().item())
    torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=0)


@given(**cases, bias=st.booleans(), in_place=st.booleans(), used=st.sampled_from([[0], [1], [0, 1]]))
def test_scores_and_gradients_are_those_of_whole_logits(
    vocab_size, num_tokens, temperature, scale, softcap, bias, in_place, used
):
    torch.manual_seed(0)
    layer = nn.Linear(HIDDEN, vocab_size, bias)
    head, exact_layer = Head(layer, scale=scale, softcap=softcap, detailed=True), copy.deepcopy(layer).double()
    hidden = torch.randn(num_tokens, HIDDEN, requires_grad=True)
    exact_hidden = hidden.detach().double().requires_grad_()
    logits = whole_logits(head, exact_layer, exact_hidden, temperature)
    targets = torch.where(torch.arange(num_tokens) % 2 == 0, logits.argmax(-1), torch.randint(vocab_size, [num_tokens]))
    log_softmax = logits.log_softmax(-1)
    expected = [log_softmax.gather(1, targets[:, None])[:, 0], -(log_softmax.exp() * log_softmax).sum(-1)]

    # A gradient from an earlier micro-batch is added to.
    layer.weight.grad, exact_layer.weight.grad = torch.ones_like(layer.weight), torch.ones_like(exact_layer.weight)
    *actual, correct, mean_logit, collision = head.score(hidden, targets, temperature, in_place=in_place)
    grad_outputs = torch.randn(2, num_tokens)
    for outputs in (actual, expected):
        sum((outputs[index] * grad_outputs[index]).sum() for index in used).backward()

    assert_close(torch.stack(actual), torch.stack(expected))
    assert_close(mean_logit, logits.mean(-1))
    assert_close(collision, (2 * log_softmax).logsumexp(-1))
    if not softcap:  # which makes the greatest logits tie
        assert correct.tolist() == (logits.argmax(-1) == targets).tolist()
    for tensor, exact in zip([hidden, *layer.parameters()], [exact_hidden, *exact_layer.parameters()], strict=True):
        assert_close(tensor.grad, exact.grad)


@given(**cases)
def test_the_kl_divergence_is_that_of_whole_logits(vocab_size, num_tokens, temperature, scale, softcap):
    torch.manual_seed(0)
    heads = Head(nn.Linear(HIDDEN, vocab_size), scale=scale, softcap=softcap), Head(nn.Linear(HIDDEN + 2, vocab_size))
    hidden = torch.randn(num_tokens, HIDDEN), torch.randn(num_tokens, HIDDEN + 2)
    log_p, log_q = (
        whole_logits(head, head.linear, states, temperature).double().log_softmax(-1)
        for head, states in zip(heads, hidden, strict=True)
    )
    assert_close(kl_divergence(heads, hidden, temperature), (log_p.exp() * (log_p - log_q)).sum(-1))


def test_logits_of_minus_infinity_leave_the_entropy_and_the_gradient_finite():
    torch.manual_seed(0)
    allowed = torch.randn(4, 100, dtype=torch.float64, requires_grad=True)
    log_softmax = (allowed / 0.7).log_softmax(-1)
    expected = log_softmax[:, 3], -(log_softmax.exp() * log_softmax).sum(-1)
    sum(expected).sum().backward()

    # The last tile is wholly masked.
    logits = nn.functional.pad(allowed.detach().float(), (0, 100), value=-torch.inf).requires_grad_()
    log_probs, entropy, *_ = Head(None).score(logits, torch.full([4], 3), 0.7, in_place=True)
    (log_probs + entropy).sum().backward()
    assert_close(torch.stack([log_probs, entropy]), torch.stack(expected))
    assert_close(logits.grad, nn.functional.pad(allowed.grad, (0, 100)))


def test_saving_logits_or_computing_them_again_gives_the_same_bits(monkeypatch):
    torch.manual_seed(0)
    head, hidden = Head(nn.Linear(HIDDEN, 200), softcap=2.0), torch.randn(9, HIDDEN, requires_grad=True)
    gradients = []
    for budget in (0, 10**6):
        monkeypatch.setattr(head_module, "MAX_SAVED_BYTES", budget)
        log_probs, entropy, *_ = head.score(hidden, torch.arange(9) * 20, 0.7, in_place=False)
        gradients.append(torch.autograd.grad((log_probs + entropy).sum(), [hidden, *head.linear.parameters()]))
    torch.testing.assert_close(*gradients, atol=0, rtol=0)


def test_no_tokens_give_empty_scores_and_a_gradient_of_zeros():
    head = Head(nn.Linear(HIDDEN, 200))
    log_probs, *_ = head.score(torch.zeros(0, HIDDEN), torch.zeros(0, dtype=torch.long), 1.0, in_place=True)
    log_probs.sum().backward()
    assert log_probs.shape == (0,)
    assert not head.linear.weight.grad.any()
