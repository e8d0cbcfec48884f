"""Supervised losses, and the record of tokens that every per-token loss gets."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """The trained tokens of a micro-batch. Its sequences are whole, and lie end to end."""

    log_probs: Tensor  # [token], differentiable
    entropy: Tensor  # [token], differentiable
    sequence_index: Tensor  # [token], from 0 within this micro-batch
    lengths: Tensor  # [sequence], the number of trained tokens

    def sequence_sum(self, values: Tensor) -> Tensor:
        """[token] to [sequence]. Index the result with `sequence_index` to get back to [token]."""
        return values.new_zeros(len(self.lengths)).index_add(0, self.sequence_index, values)

    def sequence_mean(self, values: Tensor) -> Tensor:
        """[token] to [sequence]."""
        return self.sequence_sum(values) / self.lengths.clamp(min=1)


def nll_loss(tokens: Tokens) -> Tensor:
    """The negative log-likelihood of each token."""
    return -tokens.log_probs


def dft_loss(tokens: Tokens) -> Tensor:
    """Dynamic fine-tuning: each token's negative log-likelihood, weighted by its probability."""
    return -tokens.log_probs * tokens.log_probs.detach().exp()


SFT_LOSSES = {"nll": nll_loss, "dft": dft_loss}
