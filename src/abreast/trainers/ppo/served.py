"""What `PPOTrainer.generate` learns from its sampler, kept until the script brings the responses to `step`."""

import numpy as np

from abreast.rollout.sampling import Sequence
from abreast.trainers.ppo.experience import Scored


class ServedResponses:
    """The sampler's log-probs of the responses that this rank has generated since the last step."""

    def __init__(self) -> None:
        self._log_probs: dict[bytes, np.ndarray] = {}

    def note(self, draft: Sequence) -> None:
        if draft.log_probs:
            unknown = np.full(len(draft.prompt) - 1, np.nan)
            self._log_probs[draft.text.tobytes()] = np.concatenate([unknown, draft.log_probs], dtype=np.float32)

    def attach(self, samples: list[Scored]) -> list[Scored]:
        """A response that the script has edited, or got elsewhere, has NaN: it is not compared or corrected."""
        known, self._log_probs = self._log_probs, {}
        attached = []
        for sample in samples:
            tokens, places = sample.sequence.tokens, sample.sequence.loss_positions
            log_probs = known.get(tokens.tobytes(), np.full(len(tokens), np.nan, np.float32))
            attached.append(sample._replace(sampled=log_probs[places]))
        return attached
