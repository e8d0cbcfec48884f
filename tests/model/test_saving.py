"""What is saved loads again with transformers, peft and safetensors, and restores into a live model."""

from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file

from abreast import AutoModelForCausalLMWithValueHead, InputError
from abreast.model.loading import load_model
from abreast.model.restoring import fingerprint, restore_weights
from abreast.model.saving import SpillFile, save_model, write_model, write_safetensors
from tests import runs, tiny


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))


MODELS = {
    "plain": tiny.model,
    "tied": lambda: tiny.model(tie_word_embeddings=True),
    "experts": lambda: tiny.model("mixtral"),  # stored under other names than it has in memory
    "lora": lambda: with_lora(load_model(tiny.saved(tiny.model(), "base"), {})),
    "value head": lambda: AutoModelForCausalLMWithValueHead(tiny.model()).pretrained_model,
}


def trained(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight)
    return model


def assert_same_weights(actual, expected):
    torch.testing.assert_close(runs.weights(actual), runs.weights(expected), atol=0, rtol=0)


def write_checkpoint(model):
    folder = Path("checkpoint")
    folder.mkdir()
    write_model(model, None, folder, restorable=True)
    return folder, [file.name for file in folder.iterdir()]


def unsharded(_, value):
    return value


@pytest.mark.parametrize("kind", MODELS)
def test_a_saved_model_loads_with_the_same_weights(kind):
    model = trained(MODELS[kind]())
    save_model(model, None, Path("saved"))
    if kind == "value head":
        assert_same_weights(AutoModelForCausalLMWithValueHead.from_pretrained("saved").pretrained_model, model)
    else:
        assert_same_weights(load_model("saved", {}), model)


@pytest.mark.parametrize("kind", MODELS)
def test_restoring_fills_the_tensors_that_an_optimizer_holds(kind):
    model, fresh = trained(MODELS[kind]()), MODELS[kind]()
    addresses = [weight.data_ptr() for weight in fresh.parameters()]
    restore_weights(fresh, *write_checkpoint(model), unsharded)
    assert_same_weights(fresh, model)
    assert [weight.data_ptr() for weight in fresh.parameters()] == addresses


def test_restoring_into_another_model_is_refused():
    checkpoint = write_checkpoint(tiny.model())
    with pytest.raises(InputError, match="which this model lacks"):
        restore_weights(tiny.model(intermediate_size=40), *checkpoint, unsharded)
    with pytest.raises(InputError, match=r"lacks the weight model\.layers\.2"):
        restore_weights(tiny.model(num_hidden_layers=3), *checkpoint, unsharded)


def test_a_model_that_is_not_finite_leaves_the_saved_one_as_it_was():
    model = tiny.model()
    save_model(model, None, Path("saved"))
    model.model.norm.weight.data[0] = torch.inf
    with pytest.raises(InputError, match=r"model\.norm\.weight is not finite"):
        save_model(model, None, Path("saved"))
    assert_same_weights(load_model("saved", {}), tiny.model())


def test_an_earlier_adapter_is_set_aside_and_earlier_shards_are_overwritten():
    model = tiny.model(seed=1)
    save_model(MODELS["lora"](), None, Path("adapter"))
    tiny.model().save_pretrained("shards", max_shard_size="50KB")
    for folder in ("adapter", "shards"):
        save_model(model, None, Path(folder))
        assert_same_weights(load_model(folder, {}), model)
    assert Path("adapter/earlier-model-1/adapter_model.safetensors").exists()
    assert [file.name for file in Path("shards").rglob("*.safetensors*")] == ["model.safetensors"]


def test_a_fingerprint_follows_the_base_and_not_an_adapters_random_start():
    def of(base_seed, adapter_seed):
        base = tiny.model(seed=base_seed)
        torch.manual_seed(adapter_seed)
        model = with_lora(base)
        return fingerprint(model, model.named_parameters())

    assert of(0, 0) == of(0, 1) != of(1, 0)


def assorted_tensors():
    return {
        "odd bytes": torch.tensor([True, False, True]),
        "bf16": torch.linspace(-1, 1, 5).bfloat16(),
        "scalar": torch.tensor(7),
        "transposed": torch.arange(6.0).view(2, 3).T,
        "empty": torch.zeros(0, 4),
        "empty array": torch.from_numpy(np.zeros(0)),  # its stride is 0
        "one of a column": torch.arange(6.0).view(2, 3)[1:, 1],  # its stride is 3
    }


def test_tensors_written_one_at_a_time_in_any_order_load_with_safetensors():
    tensors = assorted_tensors()
    shapes = {name: tensor.to("meta") for name, tensor in tensors.items()}
    write_safetensors(Path("file.safetensors"), shapes, reversed(tensors.items()))
    torch.testing.assert_close(load_file("file.safetensors"), tensors, atol=0, rtol=0)


def test_a_spill_file_gives_tensors_back_and_leaves_no_file():
    tensors, spill = assorted_tensors(), SpillFile(Path("spill"))
    for name, tensor in tensors.items():
        spill.put(name, tensor)
    assert not list(Path("spill").iterdir())
    torch.testing.assert_close({name: spill.get(name) for name in reversed(tensors)}, tensors, atol=0, rtol=0)
    spill.close()
