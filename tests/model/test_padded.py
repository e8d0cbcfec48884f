import pytest
import torch

from abreast.model.padded import disable_dropout_in_model, entropy_from_logits, pad, selective_log_softmax
from tests import tiny


def test_pad_fills_the_chosen_side_of_the_first_dimension():
    rows = [torch.tensor([[1, 2]]), torch.tensor([[3], [4]])]
    assert pad(rows).tolist() == [[[1, 2], [0, 0]], [[3, 0], [4, 0]]]
    assert pad([torch.tensor([1]), torch.tensor([2, 3])], -1, "left", 3).tolist() == [[-1, -1, 1], [-1, 2, 3]]


@pytest.mark.parametrize("extra", [(), (2,)])
def test_log_probs_and_entropies_are_those_of_the_whole_softmax(extra):
    logits, index = torch.randn(2, 3, 7), torch.randint(7, (2, 3, *extra))
    mask, log_probs = torch.tensor([[1, 1, 0], [0, 1, 1]]), (logits / 2).log_softmax(-1)
    expected = (log_probs.gather(-1, index.view(2, 3, -1)) * mask[..., None]).view(index.shape)
    torch.testing.assert_close(selective_log_softmax(logits, index, 2.0, mask), expected)
    torch.testing.assert_close(entropy_from_logits(logits / 2, 4), -(log_probs.exp() * log_probs).sum(-1))


def test_a_model_without_dropout_repeats_itself():
    model = tiny.model("gpt2").train()
    disable_dropout_in_model(model)
    assert torch.equal(tiny.log_probs(model, [5, 6, 7]), tiny.log_probs(model, [5, 6, 7]))
