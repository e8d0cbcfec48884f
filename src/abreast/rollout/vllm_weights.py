"""Keeping a vLLM server's weights those of the policy: exporting them, sending them, and checking that they arrived."""

import copy
import dataclasses
import functools
import itertools
import re
import socket
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from abreast import threads
from abreast.data.sample import Sample
from abreast.errors import InputError
from abreast.log import logger
from abreast.model.dtypes import dithered
from abreast.model.introspection import base_model, has_adapter
from abreast.model.network import Policy
from abreast.model.streaming import loaded
from abreast.rollout.vllm_client import ServerError, ServerInfo, VLLMClient

NamedTensors = Iterator[tuple[str, Tensor]]

PROBE_TEXT = "The ferry left at nine, and by noon the two of them had counted all 47 islands that lie to the north."
_MAX_GAP = 0.5  # nats a token, beyond which the server holds another model
_FILE_BYTES = 2**28  # a file's tensors are held in host memory until it is written


class Transport(Protocol):
    """A way to get weights to the server. Its `str` describes it for the log."""

    def send(self, weights: Callable[[], NamedTensors]) -> None: ...


class _ProbeLogProbs(NamedTuple):
    server: np.ndarray
    policy: np.ndarray

    @property
    def gap(self) -> float:
        return float(np.abs(self.server - self.policy).mean())


class WeightUpdater:
    """Sends the policy's weights, and checks each update by the server's log-probs of the `probe` tokens."""

    def __init__(self, client: VLLMClient, transport: Transport, server: ServerInfo, probe: list[int]) -> None:
        self._client = client
        self._transport = transport
        self._server = server
        self._probe = probe
        self._last_change: _ProbeLogProbs | None = None  # from when the server's log-probs last changed
        self._baseline_gap: float | None = None

    def update(self, policy: Policy, label: str) -> str:
        """Returns the weight version, which starts with `label`, under which the server now holds the policy."""
        return self._swap(lambda: self._export(policy), lambda: self._probe_policy(policy), label)

    def snapshot(self, policy: Policy, label: str) -> Callable[[], str]:
        """Copy the weights to host memory. The result does their `update`, on any thread, while the policy trains."""
        weights = [(name, tensor.to("cpu", copy=True)) for name, tensor in self._export(policy)]
        log_probs = self._probe_policy(policy)
        return lambda: self._swap(lambda: iter(weights), lambda: log_probs, label)

    def _export(self, policy: Policy) -> NamedTensors:
        # On a CPU, vLLM packs its own copy of a tied output layer, and renews it only when that layer is sent too.
        tied_head, dtype = self._server.device == "cpu", self._server.dtype
        # Autocast rounds a weight to the nearest, but adds an adapter's part without rounding it into the base.
        dither = has_adapter(policy.model) or policy.dtype != dtype
        return export_weights(policy.model, dtype, tied_head=tied_head, dither=dither)

    def _swap(self, weights: Callable[[], NamedTensors], probe_policy: Callable[[], np.ndarray], label: str) -> str:
        version = f"{label}-{uuid.uuid4().hex[:8]}"
        self._client.call("/pause?mode=abort", {})
        self._transport.send(weights)
        self._client.call("/update_weight_version", {"new_version": version})
        self._client.call("/resume", {})
        log_probs = _ProbeLogProbs(self._probe_server(version), probe_policy())
        self._verify(log_probs)
        self._warn_if_gap_grew(log_probs.gap)
        return version

    def _probe_server(self, version: str) -> np.ndarray:
        request = {"prompt": self._probe, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        choice = self._client.call("/v1/completions", {**request, "cache_salt": version})["choices"][0]
        pairs = zip(choice["prompt_logprobs"][1:], self._probe[1:], strict=True)
        return np.array([entry[str(token)]["logprob"] for entry, token in pairs])

    def _probe_policy(self, policy: Policy) -> np.ndarray:
        policy = dataclasses.replace(policy, temperature=1.0)
        sample = Sample.of(self._probe, [True] * len(self._probe))
        with policy.running(learn=False):
            return policy.score([sample]).log_probs.cpu().numpy()

    def _verify(self, current: _ProbeLogProbs) -> None:
        """An update may move the log-probs by less than two engines differ, but old weights repeat theirs exactly."""
        if not current.gap <= _MAX_GAP:
            raise self._client.error(
                f"does not serve the policy: after an update, its log-probs differ by {current.gap:.2g} a token. "
                "Start it with the model that is trained, and see its log for weights that it did not load."
            )
        last = self._last_change
        if last is None or not np.array_equal(current.server, last.server):
            self._last_change = current
            return
        moved = np.abs(current.policy - last.policy).mean()
        if moved > 3 * last.gap + 1e-3:  # a smaller move may be lost in the server's rounding
            raise self._client.error(
                f"serves old weights: the policy's log-probs have moved by {moved:.2g} a token, and its own not at "
                "all. See its log for weights that it did not load."
            )

    def _warn_if_gap_grew(self, gap: float) -> None:
        if self._baseline_gap is None:
            self._baseline_gap = gap
        elif gap > 10 * self._baseline_gap + 1e-3:
            logger.warning(
                f"The gap between the vLLM server's log-probs and the policy's has grown from {self._baseline_gap:.2g} "
                f"to {gap:.2g} a token. See the server's log for weights that it does not load."
            )
            self._baseline_gap = gap


def export_weights(
    model: PreTrainedModel, dtype: torch.dtype, *, tied_head: bool = False, dither: bool = False
) -> NamedTensors:
    """The weights as a checkpoint would hold them, with any adapter merged in. The model is not changed.

    Matrices come in `dtype`, and a tied output layer only with `tied_head`. One block's copies exist at a time.
    """
    base = base_model(model)
    if getattr(base, "hf_quantizer", None):
        raise InputError("use_vllm is refused for a quantized model, whose weights the server could not load.")
    head = _find_tied_head(base)
    skipped = {getattr(base, "v_head", None), None if tied_head else head}
    for _, block in itertools.groupby(_named_tensors(base, "", skipped), lambda named: _block_prefix(named[0])):
        # transformers renames, fuses or splits some weights as it loads them.
        for name, tensor in revert_weight_conversion(base, dict(block)).items():
            own = dtype if tensor.ndim > 1 and tensor.is_floating_point() else tensor.dtype
            yield name, dithered(tensor, own) if dither else tensor.to(own)


def _named_tensors(module: nn.Module, prefix: str, skipped: set[nn.Module | None]) -> NamedTensors:
    if module in skipped:
        return
    with loaded(module):
        module = _merge_adapter(module)
        for name, parameter in module.named_parameters(recurse=False):
            yield prefix + name, parameter.detach()
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                yield prefix + name, buffer.detach()
        for name, child in module.named_children():
            yield from _named_tensors(child, f"{prefix}{name}.", skipped)


@torch.no_grad()
def _merge_adapter(module: Any) -> Any:
    """Merges into a copy, since merging and unmerging in place would round the base a little further each time."""
    if hasattr(module, "unload_and_optionally_merge_module"):
        return _merge_adapter(copy.deepcopy(module).float().unload_and_optionally_merge_module(True, False, None))
    if hasattr(module, "merge") and hasattr(module, "get_base_layer"):
        module = copy.deepcopy(module).float()
        module.merge()
        return module.get_base_layer()
    return module


def _find_tied_head(model: PreTrainedModel) -> nn.Module | None:
    """The output layer, if the server builds it from the embeddings."""
    if not getattr(model.config, "tie_word_embeddings", False):
        return None
    head = model.get_output_embeddings()
    head_weight = _merge_adapter(head).weight
    embedding_weight = _merge_adapter(model.get_input_embeddings()).weight
    if head_weight is not embedding_weight and not torch.equal(head_weight.float(), embedding_weight.float()):
        raise InputError(
            "use_vllm is refused: the server ties this model's output layer to its embeddings, and the adapter trains "
            "them apart. Leave both out of the adapter."
        )
    return head if getattr(head, "bias", None) is None else None


def _block_prefix(name: str) -> str:
    """Such as "model.layers.3.", or "" for a weight outside the blocks."""
    match = re.match(r".*?\.\d+\.", name)
    return match[0] if match else ""


class FolderTransport:
    """The server reloads from safetensors files, in a folder that it sees at the same path."""

    def __init__(self, client: VLLMClient, folder: Path) -> None:
        self._client = client
        self._folder = folder.resolve()

    def __str__(self) -> str:
        return f"through {self._folder}"

    def send(self, weights: Callable[[], NamedTensors]) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            # A new name each time, so that a network file system cannot show the server the last one's contents.
            with tempfile.TemporaryDirectory(prefix="vllm-", dir=self._folder, ignore_cleanup_errors=True) as path:
                _write_shards(weights(), Path(path))
                self._reload(path)
        except (OSError, SafetensorError) as error:
            raise ServerError(f"The weights for vLLM cannot be written: {error}. Set vllm_weights_dir.") from None

    def _reload(self, path: str) -> None:
        try:
            self._client.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
        except ServerError as error:
            raise ServerError(f"{error} It must serve this model, and see {self._folder} (vllm_weights_dir).") from None


def _write_shards(weights: NamedTensors, folder: Path) -> None:
    # A temporary folder is private, and the server may run as another user.
    mode = folder.parent.stat().st_mode
    folder.chmod(mode)
    shard: dict[str, Tensor] = {}
    shard_bytes = 0
    numbers = itertools.count()

    def flush() -> None:
        file = folder / f"model-{next(numbers):05d}.safetensors"
        save_file(shard, file)
        file.chmod(mode & 0o666)
        shard.clear()

    for name, tensor in weights:
        if shard and shard_bytes + tensor.nbytes > _FILE_BYTES:
            flush()
            shard_bytes = 0
        shard[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        shard_bytes += tensor.nbytes
    flush()


class NcclTransport:
    """Uses vLLM's own sender, so the `vllm` package must be installed beside the trainer."""

    def __init__(self, client: VLLMClient, port: int, device: torch.device) -> None:
        self._client = client
        self._port = port
        self._device = device
        self._weights: Callable[[], NamedTensors] | None = None
        self._send_weights: Callable[[], None] | None = None

    def __str__(self) -> str:
        return f"over NCCL, on port {self._port}"

    def send(self, weights: Callable[[], NamedTensors]) -> None:
        use_a_folder = "set vllm_weights_dir to send them through a folder."
        self._weights = weights
        try:
            # NCCL can wait forever, so it runs on a thread that can be abandoned.
            failure = threads.Pool(1).submit(self._send).exception(self._client.timeout)
        except TimeoutError:
            raise self._client.error(
                f"did not take the weights over NCCL within {self._client.timeout:g} s. Restart it on GPUs that the "
                f"trainer does not use, raise vllm_server_timeout, or {use_a_folder}"
            ) from None
        finally:
            self._weights = None
        if isinstance(failure, InputError | torch.OutOfMemoryError):
            raise failure
        if failure:
            raise self._client.error(
                f"did not get the weights, since vLLM's NCCL sender raised {failure!r}. Install the server's version "
                f"of vllm beside the trainer, or {use_a_folder}"
            ) from failure

    def _send(self) -> None:
        from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
        from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

        torch.cuda.set_device(self._device)
        torch.cuda.synchronize()
        if self._send_weights is None:
            world_size = self._client.call("/get_world_size")["world_size"] + 1
            sender = WeightTransferTrainerFactory.trainer_init(
                NCCLTrainerInitInfo(self._local_address(), self._port, world_size, rank=0),
                client=HTTPVLLMWeightSyncClient(self._client.url, self._client.timeout),
                source=_as_weight_source(self._read_weights),
            )
            self._send_weights = sender.send_weights
        self._send_weights()

    def _read_weights(self) -> NamedTensors:
        if self._weights is None:
            raise TimeoutError("The trainer has stopped waiting for this update.")
        return self._weights()

    def _local_address(self) -> str:
        """The address from which this host reaches the server."""
        server = urlsplit(self._client.url)
        with socket.create_connection((server.hostname, server.port or 80), self._client.timeout) as connection:
            return connection.getsockname()[0]


def _as_weight_source(read: Callable[[], NamedTensors]) -> object:
    """The weights as vLLM's sender takes them. Their names, dtypes and shapes are the same in every update."""
    from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource

    metadata = [ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in read()]

    if hasattr(WeightSource, "iter_full"):  # from vLLM 0.33 on

        class Source(WeightSource):
            @functools.cached_property
            def metadata(self) -> list[ParamMeta]:
                return metadata

            def iter_full(self) -> NamedTensors:
                return read()

        return Source()

    class LegacySource(WeightSource):
        def metadata(self) -> list[ParamMeta]:
            return metadata

        def __iter__(self) -> NamedTensors:
            return read()

    return LegacySource()
