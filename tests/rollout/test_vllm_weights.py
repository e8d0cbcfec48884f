"""Exporting weights for vLLM, and sending them over NCCL to fakes of both versions of its sender."""

import abc
import functools
import sys
import threading
import types
from typing import NamedTuple

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from abreast import InputError
from abreast.rollout.vllm_client import VLLMClient
from abreast.rollout.vllm_weights import NcclTransport, export_weights
from tests import runs, tiny
from tests.vllm_server import Server

LORA = {"r": 2, "init_lora_weights": False}


@pytest.mark.parametrize(
    ("kind", "adapter"),
    [
        ("mixtral", None),
        ("qwen3", peft.LoraConfig(**LORA, target_modules="all-linear")),
        ("gpt2", peft.LoraConfig(**LORA, fan_in_fan_out=True)),
        ("llama", peft.LoraConfig(**LORA, use_dora=True, target_modules=["q_proj"], modules_to_save=["lm_head"])),
        ("llama", peft.LoraConfig(**LORA, target_modules=["embed_tokens", "v_proj"])),
        ("llama", peft.IA3Config(init_ia3_weights=False)),
    ],
)
def test_the_export_loads_as_the_same_model_and_leaves_the_original_unchanged(kind, adapter, tmp_path):
    tiny.model(kind).save_pretrained(tmp_path / "plain")
    model = peft.get_peft_model(tiny.model(kind), adapter).eval() if adapter else tiny.model(kind)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * weight.requires_grad * torch.randn_like(weight)
    before, sent = runs.digest(runs.weights(model)), dict(export_weights(model, torch.float32))

    assert runs.digest(runs.weights(model)) == before
    assert sent.keys() == load_file(tmp_path / "plain/model.safetensors").keys()
    save_file({name: tensor.contiguous() for name, tensor in sent.items()}, "plain/model.safetensors")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    torch.testing.assert_close(tiny.log_probs(loaded, range(20)), tiny.log_probs(model, range(20)), atol=1e-4, rtol=0)


def test_an_adapter_that_unties_the_head_is_refused():
    model = peft.get_peft_model(tiny.model("qwen3"), peft.LoraConfig(**LORA, target_modules=["lm_head"]))
    with pytest.raises(InputError, match="trains them apart"):
        dict(export_weights(model, torch.float32))


class ParamMeta(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple


class SourceUntil032(abc.ABC):
    @abc.abstractmethod
    def metadata(self): ...

    @abc.abstractmethod
    def __iter__(self): ...

    def read(self):
        return self.metadata(), list(self)


class SourceSince033(abc.ABC):
    @property
    @abc.abstractmethod
    def metadata(self): ...

    def iter_full(self):
        raise NotImplementedError

    def read(self):
        assert isinstance(vars(type(self))["metadata"], functools.cached_property)
        return self.metadata, list(self.iter_full())


class OneWorkerServer(Server):
    def answer(self, path, body):
        return {"world_size": 1} if path == "/get_world_size" else super().answer(path, body)


@pytest.fixture
def transport(monkeypatch):
    """`transport(source_class, send)` makes an NcclTransport whose sender calls `send(source)`."""

    def make(source_class, send, timeout=60):
        def trainer_init(_, client, source):
            return types.SimpleNamespace(send_weights=lambda: send(source))

        modules = {
            "base": {"ParamMeta": ParamMeta, "WeightSource": source_class},
            "clients": {"HTTPVLLMWeightSyncClient": lambda *_: None},
            "factory": {"WeightTransferTrainerFactory": types.SimpleNamespace(trainer_init=trainer_init)},
            "nccl_engine": {"NCCLTrainerInitInfo": lambda *_, rank: None},
        }
        for name, members in modules.items():
            monkeypatch.setitem(
                sys.modules, f"vllm.distributed.weight_transfer.{name}", types.SimpleNamespace(**members)
            )
        return NcclTransport(VLLMClient(server.url, timeout), 0, torch.device("cpu"))

    for name in ("set_device", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    with OneWorkerServer() as server:
        yield make


@pytest.mark.parametrize("source_class", [SourceUntil032, SourceSince033])
def test_each_update_sends_the_weights_that_were_declared(transport, source_class):
    updates = []
    nccl = transport(source_class, lambda source: updates.append(source.read()))
    for seed in (1, 2):
        weights = functools.partial(export_weights, tiny.model(seed=seed), torch.bfloat16)
        nccl.send(weights)
        declared, sent = updates[-1]
        assert declared == [(name, tensor.dtype, tensor.shape) for name, tensor in sent]
        torch.testing.assert_close(dict(sent), dict(weights()), rtol=0, atol=0)


def test_a_sender_that_raises_or_hangs_gives_an_error(transport):
    weights, released = functools.partial(export_weights, tiny.model(), torch.bfloat16), threading.Event()
    with pytest.raises(InputError, match=r"sender raised AttributeError.*version of vllm") as raised:
        transport(SourceSince033, lambda source: source.unknown).send(weights)
    assert "GPU" not in str(raised.value)
    with pytest.raises(InputError, match="within 1 s"):
        transport(SourceSince033, lambda _: released.wait(), timeout=1).send(weights)
    released.set()


def test_a_young_adapter_survives_the_rounding_to_bf16():
    config = peft.LoraConfig(r=4, lora_alpha=0.004, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(tiny.model().bfloat16().float(), config)

    def exported(model, dtype, **options):
        return torch.cat([tensor.float().flatten() for _, tensor in export_weights(model, dtype, **options)])

    base = exported(tiny.model().bfloat16(), torch.float32)
    change = exported(model, torch.float32) - base
    nearest, dithered = (exported(model, torch.bfloat16, dither=dither) - base for dither in (False, True))
    assert nearest @ change < 0.5 * change @ change
    assert (dithered @ change / (change @ change)).item() == pytest.approx(1, abs=0.2)
