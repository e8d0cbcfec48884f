"""Messages from one rank to some others, for ranks that do different work. The sender never waits."""

import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from abreast import guard, threads
from abreast.ranks.collectives import BUCKET_BYTES, flatten, split_into_buckets

T = TypeVar("T")


class Channel(Generic[T]):
    """Every rank of the job makes it. Messages arrive in order, through host memory, and under the guard."""

    def __init__(self, sender: int, receivers: Sequence[int], label: str, timeout: float) -> None:
        self._group = dist.new_group([sender, *receivers], timedelta(seconds=timeout), "gloo")
        self._sender, self._label = sender, label
        self._thread = threads.Pool(1)

    def send(self, message: T, tensors: Sequence[Tensor] = ()) -> Future[None]:
        """Copy the message and the tensors now, and send them in the background."""
        payload = pickle.dumps(message)
        buckets = split_into_buckets((tensor.detach() for tensor in tensors), BUCKET_BYTES)
        copies = [flatten(bucket)[0].to("cpu", copy=True) for bucket in buckets]
        return self._thread.submit(lambda: self._send(payload, copies))

    def send_later(self, message: Callable[[], T]) -> Future[None]:
        """Send what `message` returns, which may take its time."""
        return self._thread.submit(lambda: self._send(pickle.dumps(message()), []))

    def receive(self) -> T:
        length = int(self._broadcast(torch.zeros((), dtype=torch.int64)))
        return pickle.loads(self._broadcast(torch.empty(length, dtype=torch.uint8)).numpy().data)

    def receive_into(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite the tensors with those that were sent with the last message."""
        for bucket in split_into_buckets((tensor.detach() for tensor in tensors), BUCKET_BYTES):
            sizes = [tensor.numel() for tensor in bucket]
            flat = self._broadcast(torch.empty(sum(sizes), dtype=bucket[0].dtype))
            for tensor, piece in zip(bucket, flat.split(sizes), strict=True):
                tensor.copy_(piece.view(tensor.shape))

    def _send(self, payload: bytes, tensors: list[Tensor]) -> None:
        self._broadcast(torch.tensor(len(payload)))
        self._broadcast(torch.frombuffer(bytearray(payload), dtype=torch.uint8))
        while tensors:
            self._broadcast(tensors.pop(0))

    def _broadcast(self, tensor: Tensor) -> Tensor:
        with guard.exchange(self._label):
            dist.broadcast(tensor.view(-1).view(torch.uint8), self._sender, self._group)
        return tensor
