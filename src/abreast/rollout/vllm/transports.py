"""Ways to get weights to the server."""

import functools
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from abreast import threads
from abreast.errors import InputError
from abreast.rollout.vllm.client import Client, ServerError
from abreast.rollout.vllm.export import Named

Weights = Callable[[], Named]
_FILE_BYTES = 2**28  # which are held in host memory


class Folder:
    """The server reloads from files, in a folder that it sees at the same path."""

    def __init__(self, client: Client, folder: Path) -> None:
        self._client, self._folder = client, folder.resolve()

    def __str__(self) -> str:
        return f"through {self._folder}"

    def send(self, weights: Weights) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            # A new name each time, so that a network file system cannot show the server the last one's contents.
            with tempfile.TemporaryDirectory(prefix="vllm-", dir=self._folder, ignore_cleanup_errors=True) as path:
                _write(weights(), Path(path))
                self._reload(path)
        except (OSError, SafetensorError) as error:
            raise ServerError(f"The weights for vLLM cannot be written: {error}. Set vllm_weights_dir.") from None

    def _reload(self, path: str) -> None:
        try:
            self._client.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
        except ServerError as error:
            raise ServerError(f"{error} It must serve this model, and see {self._folder} (vllm_weights_dir).") from None


def _write(weights: Named, folder: Path) -> None:
    held: dict[str, torch.Tensor] = {}
    size = 0

    def flush() -> None:
        file = folder / f"model-{len(list(folder.iterdir())):05d}.safetensors"
        save_file(held, file)
        file.chmod(folder.parent.stat().st_mode & 0o666)
        held.clear()

    # A temporary folder is private, and the server may run as another user.
    folder.chmod(folder.parent.stat().st_mode)
    for name, tensor in weights:
        if held and size + tensor.nbytes > _FILE_BYTES:
            flush()
            size = 0
        held[name], size = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format), size + tensor.nbytes
    flush()


class Nccl:
    """vLLM's own sender, so the `vllm` package must be installed beside the trainer."""

    def __init__(self, client: Client, port: int, device: torch.device) -> None:
        self._client, self._port, self._device = client, port, device
        self._weights: Weights | None = None
        self._sender: Any = None

    def __str__(self) -> str:
        return f"over NCCL, on port {self._port}"

    def send(self, weights: Weights) -> None:
        self._weights, through_a_folder = weights, "set vllm_weights_dir to send them through a folder."
        try:
            # NCCL waits for good, so it gets a thread that can be left behind.
            failure = threads.Pool(1).submit(self._send).exception(self._client.timeout)
        except TimeoutError:
            raise self._client.error(
                f"did not take the weights over NCCL within {self._client.timeout:g} s. Restart it on GPUs that the "
                f"trainer does not use, raise vllm_server_timeout, or {through_a_folder}"
            ) from None
        finally:
            self._weights = None
        if isinstance(failure, InputError | torch.OutOfMemoryError):
            raise failure
        if failure:
            raise self._client.error(
                f"did not get the weights, since vLLM's NCCL sender raised {failure!r}. Install the server's version "
                f"of vllm beside the trainer, or {through_a_folder}"
            ) from failure

    def _send(self) -> None:
        from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
        from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

        torch.cuda.set_device(self._device)
        torch.cuda.synchronize()
        if self._sender is None:
            members = self._client.call("/get_world_size")["world_size"] + 1
            self._sender = WeightTransferTrainerFactory.trainer_init(
                NCCLTrainerInitInfo(self._own_address(), self._port, members, rank=0),
                client=HTTPVLLMWeightSyncClient(self._client.url, self._client.timeout),
                source=_weight_source(self._read),
            )
        self._sender.send_weights()

    def _read(self) -> Named:
        if self._weights is None:
            raise TimeoutError("The trainer has stopped waiting for this update.")
        return self._weights()

    def _own_address(self) -> str:
        """The one from which this host reaches the server."""
        server = urlsplit(self._client.url)
        with socket.create_connection((server.hostname, server.port or 80), self._client.timeout) as connection:
            return connection.getsockname()[0]


def _weight_source(read: Weights) -> Any:
    """The weights as vLLM's sender takes them. Their names, types and shapes are the same in every update."""
    from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource

    declared = [ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in read()]

    if hasattr(WeightSource, "iter_full"):  # from vLLM 0.33 on

        class Source(WeightSource):
            @functools.cached_property
            def metadata(self) -> list[ParamMeta]:
                return declared

            def iter_full(self) -> Named:
                return read()

        return Source()

    class EarlierSource(WeightSource):
        def metadata(self) -> list[ParamMeta]:
            return declared

        def __iter__(self) -> Named:
            return read()

    return EarlierSource()
