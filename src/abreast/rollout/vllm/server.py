"""What a server says of itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch

from abreast.rollout.sampling import SamplingParams
from abreast.rollout.vllm.client import Client


@dataclass(frozen=True)
class Setup:
    """How the server was started."""

    device: str
    dtype: torch.dtype
    context: int
    logprobs_mode: str
    transfer: str | None

    @classmethod
    def ask(cls, client: Client, advance: Callable[[], None]) -> Self:
        """Waits for a server that is still starting."""
        client.wait_until_up(advance)
        try:
            config = client.call("/server_info?config_format=json")["vllm_config"]
            model, transfer = config["model_config"], config.get("weight_transfer_config") or {}
            dtype = getattr(torch, model["dtype"].removeprefix("torch."))
            device = config["device_config"]["device"]
            return cls(device, dtype, model["max_model_len"], model["logprobs_mode"], transfer.get("backend"))
        except (KeyError, TypeError, AttributeError) as error:
            raise client.error(f"describes itself in an unknown way ({error!r}). Use vLLM 0.32 to 0.36.") from None

    def obstacle(self, sampling: SamplingParams, temperature: float, regex: str | None) -> str | None:
        """Why the server's log-probs cannot be compared with those of a policy at `temperature`, if they cannot."""
        if regex:
            return "they are taken among the tokens that vllm_structured_outputs_regex allows"
        if self.logprobs_mode == "raw_logprobs" and temperature == 1:
            return None
        if self.logprobs_mode == "processed_logprobs" and sampling.temperature == temperature and not sampling.filters:
            return None
        return (
            f"it runs with --logprobs-mode {self.logprobs_mode}. raw_logprobs serves a temperature of 1, and "
            "processed_logprobs serves any temperature, but no top_k, top_p, min_p or other filter"
        )
