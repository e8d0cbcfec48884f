"""The NCCL transport, against stand-ins that keep the two contracts which vLLM's sender has had with its source."""

import abc
import functools
import sys
import threading
import types
from typing import NamedTuple

import pytest
import torch

from abreast import InputError
from abreast.rollout.vllm.client import Client
from abreast.rollout.vllm.export import exported
from abreast.rollout.vllm.transports import Nccl
from tests import tiny
from tests.vllm_server import Server


class ParamMeta(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple


class Until032(abc.ABC):
    @abc.abstractmethod
    def metadata(self): ...

    @abc.abstractmethod
    def __iter__(self): ...

    def read(self):
        return self.metadata(), list(self)


class Since033(abc.ABC):
    @property
    @abc.abstractmethod
    def metadata(self): ...

    def iter_full(self):
        raise NotImplementedError

    def read(self):
        assert isinstance(vars(type(self))["metadata"], functools.cached_property)
        return self.metadata, list(self.iter_full())


class WithOneWorker(Server):
    def answer(self, path, body):
        return {"world_size": 1} if path == "/get_world_size" else super().answer(path, body)


@pytest.fixture
def transport(monkeypatch):
    """`transport(contract, send)` gives one whose sender calls `send(source)`."""

    def make(contract, send, timeout=60):
        def trainer_init(_, client, source):
            return types.SimpleNamespace(send_weights=lambda: send(source))

        modules = {
            "base": {"ParamMeta": ParamMeta, "WeightSource": contract},
            "clients": {"HTTPVLLMWeightSyncClient": lambda *_: None},
            "factory": {"WeightTransferTrainerFactory": types.SimpleNamespace(trainer_init=trainer_init)},
            "nccl_engine": {"NCCLTrainerInitInfo": lambda *_, rank: None},
        }
        for name, members in modules.items():
            monkeypatch.setitem(
                sys.modules, f"vllm.distributed.weight_transfer.{name}", types.SimpleNamespace(**members)
            )
        return Nccl(Client(server.url, timeout), 0, torch.device("cpu"))

    for name in ("set_device", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    with WithOneWorker() as server:
        yield make


@pytest.mark.parametrize("contract", [Until032, Since033])
def test_each_update_sends_the_weights_that_were_declared(transport, contract):
    updates = []
    nccl = transport(contract, lambda source: updates.append(source.read()))
    for seed in (1, 2):
        weights = functools.partial(exported, tiny.model(seed=seed), torch.bfloat16)
        nccl.send(weights)
        declared, sent = updates[-1]
        assert declared == [(name, tensor.dtype, tensor.shape) for name, tensor in sent]
        torch.testing.assert_close(dict(sent), dict(weights()), rtol=0, atol=0)


def test_a_sender_that_raises_is_named_and_one_that_waits_is_left_behind(transport):
    weights, released = functools.partial(exported, tiny.model(), torch.bfloat16), threading.Event()
    with pytest.raises(InputError, match=r"sender raised AttributeError.*version of vllm") as raised:
        transport(Since033, lambda source: source.unknown).send(weights)
    assert "GPU" not in str(raised.value)
    with pytest.raises(InputError, match="within 1 s"):
        transport(Since033, lambda _: released.wait(), timeout=1).send(weights)
    released.set()
