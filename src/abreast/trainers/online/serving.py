"""A run's tie to its vLLM server. Rank 0 sends the weights, and every rank asks for its own completions."""

import dataclasses
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from abreast import guard
from abreast.data.tokenizer import Encoder
from abreast.errors import InputError
from abreast.log import logger
from abreast.loop.engine import Engine
from abreast.model import loading
from abreast.model.policy import Policy
from abreast.model.shell import Fetch
from abreast.ranks.together import on_first
from abreast.rollout.sampling import SamplingParams
from abreast.rollout.vllm.client import Client
from abreast.rollout.vllm.publisher import PROBE, Publisher
from abreast.rollout.vllm.remote import Remote
from abreast.rollout.vllm.server import Setup
from abreast.rollout.vllm.transports import Folder, Nccl
from abreast.trainers.online.config import OnlineConfig


def announce(args: OnlineConfig) -> None:
    """Say what becomes of the vLLM settings."""
    if args.use_vllm and not args.on_server:
        logger.info("vllm_mode='colocate' is served by the built-in sampler, on the weights that train.")
    for name, reason in args.idle_vllm_fields().items():
        logger.info(f"{name} has no effect: {reason}.")


class Serving:
    """All ranks make it together, and call `update` together."""

    def __init__(self, args: OnlineConfig, policy: Policy, tokenizer: Any) -> None:
        self._args, self._temperature, self._version, self._said = args, policy.temperature, "", ""
        self._vocabulary = range(loading.vocabulary(policy.model))
        self._client = Client(args.server_url(), args.vllm_server_timeout)
        self._setup = on_first("find the vLLM server", self._find)
        transport = self._transport(policy.device)
        self._publisher = Publisher(self._client, transport, self._setup, Encoder(tokenizer).text(PROBE)[:64])
        logger.info(
            f"Generating on the vLLM server at {self._client.url}, in {str(self._setup.dtype).removeprefix('torch.')} "
            f"and within {self._setup.context:,} tokens. Weights go {transport}."
        )
        if args.full_determinism:
            logger.warning("full_determinism does not reach the vLLM server, whose rounding depends on its batches.")

    def update(self, engine: Engine[Policy], step: int) -> None:
        def publish(policy: Policy, _: Fetch) -> str:
            with guard.watch("sending weights to the vLLM server"):
                return self._publisher.publish(policy, f"step-{step}")

        self._version = engine.on_first("send weights to the vLLM server", publish)

    def updater(self) -> Callable[[Engine[Policy], int], None]:
        """An `update` for one run or one evaluation, within which the weights change only with the step."""
        sent = None

        def update(engine: Engine[Policy], step: int) -> None:
            nonlocal sent
            if sent != step:
                self.update(engine, step)
            sent = step

        return update

    def writer(self, sampling: SamplingParams) -> Remote:
        args, regex = self._args, self._args.vllm_structured_outputs_regex
        obstacle = self._setup.obstacle(sampling, self._temperature, regex)
        if obstacle and args.correction():
            raise InputError(
                f"The vLLM server's log-probs cannot be compared with the policy's: {obstacle}. "
                "Change that, or set vllm_importance_sampling_correction=False."
            )
        if obstacle and obstacle != self._said:
            logger.info(f"The gap between the server's log-probs and the policy's is not logged: {obstacle}.")
            self._said = obstacle
        sampling = dataclasses.replace(
            sampling,
            context=min(sampling.context or self._setup.context, self._setup.context),
            # Scripts say "never stop" with a token that does not exist, which the server would refuse.
            stop_tokens=frozenset(token for token in sampling.stop_tokens if token in self._vocabulary),
        )
        rows = args.max_rows_in_flight
        return Remote(self._client, sampling, rows, guard.advance, lambda: self._version, regex, not obstacle)

    def _find(self) -> Setup:
        if not self._client.is_up():
            logger.info(f"Waiting up to {self._client.timeout:g} s for the vLLM server at {self._client.url}.")
        return Setup.ask(self._client, guard.advance)

    def _transport(self, device: torch.device) -> Folder | Nccl:
        args = self._args
        if self._setup.transfer and not args.vllm_weights_dir:
            if self._setup.transfer == "nccl" and device.type == "cuda" and importlib.util.find_spec("vllm"):
                return Nccl(self._client, args.vllm_group_port, device)
            logger.warning(
                f"The server's {self._setup.transfer} transport is not used. abreast sends over nccl, from a GPU, "
                "where the vllm package is installed."
            )
        if args.set_among("vllm_group_port"):
            logger.info("vllm_group_port has no effect: the weights do not go over NCCL.")
        return Folder(self._client, Path(args.vllm_weights_dir or args.output_dir))
