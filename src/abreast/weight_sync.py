"""Keeping a vLLM server on the policy's weights. Rank 0 sends them, and every rank asks for its own completions."""

import importlib.util
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from abreast import guard
from abreast.configs import options
from abreast.configs.online import OnlineConfig
from abreast.data.tokenizer import Encoder
from abreast.errors import InputError
from abreast.log import logger
from abreast.model.introspection import vocab_size
from abreast.model.network import Network, Policy
from abreast.parallel.engine import Engine
from abreast.ranks.sync import run_on_rank_zero
from abreast.rollout.sampling import SamplingParams
from abreast.rollout.vllm_client import ServerInfo, VLLMClient, VLLMGenerator
from abreast.rollout.vllm_weights import PROBE_TEXT, FolderTransport, NcclTransport, Transport, WeightUpdater


class WeightSync:
    """All ranks make it together, and call `send` together."""

    def __init__(
        self,
        args: OnlineConfig,
        engine: Engine,
        policy: Policy,
        tokenizer: PreTrainedTokenizerBase,
        *,
        in_background: bool = False,
    ) -> None:
        self._args, self._engine, self._temperature = args, engine, policy.temperature
        self._vocabulary = range(vocab_size(policy.model))
        self._client = VLLMClient(args.server_url(), args.vllm_server_timeout)
        self._server = run_on_rank_zero("find the vLLM server", self._find_server)
        # NCCL calls from a second thread could deadlock with those of training.
        transport = self._folder_transport() if in_background else self._choose_transport()
        probe = Encoder(tokenizer).encode_text(PROBE_TEXT)[:64].tolist()
        self._updater = WeightUpdater(self._client, transport, self._server, probe)
        self._weight_version = self._logged_reason = ""
        logger.info(
            f"Generating on the vLLM server at {self._client.url}, in {str(self._server.dtype).removeprefix('torch.')} "
            f"and within {self._server.max_model_len:,} tokens. Weights go {transport}."
        )
        if args.full_determinism:
            logger.warning("full_determinism does not reach the vLLM server, whose rounding depends on its batches.")

    def send(self, step: int) -> None:
        def update(policy: Network, _: object) -> str:
            assert isinstance(policy, Policy)
            with guard.watch("sending weights to the vLLM server"):
                return self._updater.update(policy, f"step-{step}")

        self._weight_version = self._engine.on_rank_zero("send weights to the vLLM server", update)

    def snapshot(self, step: int) -> Callable[[], None]:
        """Copy the weights to rank 0. There the result sends them, on any thread, while training goes on."""
        updates: list[Callable[[], str]] = []

        def copy(policy: Network, _: object) -> None:
            assert isinstance(policy, Policy)
            updates.append(self._updater.snapshot(policy, f"step-{step}"))

        def send() -> None:
            with guard.watch("sending weights to the vLLM server"):
                self._weight_version = updates.pop()()

        self._engine.on_rank_zero("copy the weights for the vLLM server", copy)
        return send

    def generator(self, params: SamplingParams, max_num_seqs: int) -> VLLMGenerator:
        """It fails if the server holds other weights than those that were sent last."""
        regex, server_len = self._args.vllm_structured_outputs_regex, self._server.max_model_len
        reason = self._server.why_incomparable(params, self._temperature, regex)
        if reason and self._args.correction():
            switch = "vllm_importance_sampling_correction"
            remedy = f"Change that, or set {switch}=False" if hasattr(self._args, switch) else "Change that"
            raise InputError(f"The vLLM server's log-probs cannot be compared with the policy's: {reason}. {remedy}.")
        if reason and reason != self._logged_reason:
            logger.info(f"The gap between the server's log-probs and the policy's is not logged: {reason}.")
            self._logged_reason = reason
        params = replace(
            params,
            max_model_len=min(params.max_model_len or server_len, server_len),
            # Scripts say "never stop" with a token that does not exist, which the server would refuse.
            stop_tokens=frozenset(token for token in params.stop_tokens if token in self._vocabulary),
        )
        return VLLMGenerator(
            self._client, params, max_num_seqs, guard.advance, lambda: self._weight_version, regex, not reason
        )

    def _find_server(self) -> ServerInfo:
        if not self._client.is_up():
            logger.info(f"Waiting up to {self._client.timeout:g} s for the vLLM server at {self._client.url}.")
        return ServerInfo.fetch(self._client, guard.advance)

    def _choose_transport(self) -> Transport:
        args, backend, device = self._args, self._server.transfer_backend, self._engine.device
        if backend and not args.vllm_weights_dir:
            if backend == "nccl" and device.type == "cuda" and importlib.util.find_spec("vllm"):
                return NcclTransport(self._client, args.vllm_group_port, device)
            logger.warning(
                f"The server's {backend} transport is not used. abreast sends over nccl, from a GPU, "
                "where the vllm package is installed."
            )
        if options.non_default(args, "vllm_group_port"):
            logger.info("vllm_group_port has no effect: the weights do not go over NCCL.")
        return self._folder_transport()

    def _folder_transport(self) -> Transport:
        return FolderTransport(self._client, Path(self._args.vllm_weights_dir or self._args.output_dir))
