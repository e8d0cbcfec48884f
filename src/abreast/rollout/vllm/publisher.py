"""Updating the server's weights, and making sure by its log-probs that the update has arrived."""

import dataclasses
import uuid
from typing import NamedTuple

import numpy as np

from abreast.data.sample import Sample
from abreast.log import logger
from abreast.model.policy import Policy
from abreast.rollout.vllm.client import Client
from abreast.rollout.vllm.export import exported
from abreast.rollout.vllm.server import Setup
from abreast.rollout.vllm.transports import Folder, Nccl

PROBE = "The ferry left at nine, and by noon the two of them had counted all 47 islands that lie to the north."
_ANOTHER_MODEL = 0.5  # nats a token


class _Answers(NamedTuple):
    """The log-probs of the probe."""

    server: np.ndarray
    policy: np.ndarray

    @property
    def gap(self) -> float:
        return float(np.abs(self.server - self.policy).mean())


class Publisher:
    def __init__(self, client: Client, transport: Folder | Nccl, setup: Setup, probe: list[int]) -> None:
        self._client, self._transport, self._setup, self._probe = client, transport, setup, probe
        self._last_change: _Answers | None = None
        self._usual_gap: float | None = None

    def publish(self, policy: Policy, label: str) -> str:
        """Returns the name under which the server now holds the policy's weights."""
        version = f"{label}-{uuid.uuid4().hex[:8]}"
        self._client.call("/pause?mode=abort", {})
        # On a CPU, vLLM packs its own copy of a tied output layer, and renews it only when that layer is sent too.
        self._transport.send(lambda: exported(policy.model, self._setup.dtype, tied_head=self._setup.device == "cpu"))
        self._client.call("/update_weight_version", {"new_version": version})
        self._client.call("/resume", {})
        answers = _Answers(self._ask_server(version), self._ask_policy(policy))
        self._verify(answers)
        self._watch_gap(answers.gap)
        return version

    def _verify(self, now: _Answers) -> None:
        """An update may move log-probs by less than two engines differ. But old weights repeat theirs to the bit."""
        if not now.gap <= _ANOTHER_MODEL:
            raise self._client.error(
                f"does not serve the policy: after an update, its log-probs differ by {now.gap:.2g} a token. "
                "Start it with the model that is trained, and see its log for weights that it did not load."
            )
        last = self._last_change
        if last is None or not np.array_equal(now.server, last.server):
            self._last_change = now
        # A smaller move may be lost in the server's rounding.
        elif (moved := np.abs(now.policy - last.policy).mean()) > 3 * last.gap + 1e-3:
            raise self._client.error(
                f"serves old weights: the policy's log-probs have moved by {moved:.2g} a token, and its own not at "
                "all. See its log for weights that it did not load."
            )

    def _watch_gap(self, gap: float) -> None:
        if self._usual_gap is None:
            self._usual_gap = gap
        elif gap > 10 * self._usual_gap + 1e-3:
            logger.warning(
                f"The gap between the vLLM server's log-probs and the policy's has grown from {self._usual_gap:.2g} to "
                f"{gap:.2g} a token. See the server's log for weights that it does not load."
            )
            self._usual_gap = gap

    def _ask_server(self, version: str) -> np.ndarray:
        request = {"prompt": self._probe, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        entries = self._client.call("/v1/completions", {**request, "cache_salt": version})["choices"][0]
        pairs = zip(entries["prompt_logprobs"][1:], self._probe[1:], strict=True)
        return np.array([entry[str(token)]["logprob"] for entry, token in pairs])

    def _ask_policy(self, policy: Policy) -> np.ndarray:
        plain, sequence = (
            dataclasses.replace(policy, temperature=1.0),
            Sample.of(self._probe, [True] * len(self._probe)),
        )
        with plain.running(learn=False):
            return plain.score([sequence]).log_probs.cpu().numpy()
