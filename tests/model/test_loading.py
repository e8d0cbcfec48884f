"""Loading models, adapters and tokenizers, and their dtypes."""

import peft
import pytest
import torch

from abreast import InputError
from abreast.model.dtypes import upcast_trained_weights
from abreast.model.introspection import context_limit, has_dropout, vocab_size
from abreast.model.loading import add_adapter, add_stop_tokens, load_model
from abreast.model.tokenizer import load_tokenizer
from tests import tiny

TOKENS = range(10, 30)


def dtypes(model):
    return {weight.dtype for weight in model.parameters()}


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, torch.float32),
        ({"dtype": None}, torch.float32),
        ({"dtype": "auto"}, torch.bfloat16),
        ({"torch_dtype": "float16"}, torch.float16),
    ],
)
def test_a_model_loads_in_float32_unless_told_otherwise(options, dtype):
    assert dtypes(load_model(tiny.saved(tiny.model().bfloat16(), "model"), options)) == {dtype}


def test_options_that_cannot_take_effect_are_refused(monkeypatch):
    model = tiny.model()
    assert load_model(model, {"trust_remote_code": True, "revision": None}) is model
    with pytest.raises(InputError, match=r"\(dtype\) apply while a model is loaded"):
        load_model(model, {"dtype": "bfloat16"})
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    with pytest.raises(InputError, match="spreads a model over devices"):
        load_model("model", {"device_map": "auto"})


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_loads_with_its_base_its_tokenizer_and_the_tokens_that_it_added():
    base, tokenizer = load_model(tiny.saved(tiny.model(), "base"), {}), tiny.tokenizer()
    tokenizer.add_tokens([f"<new{number}>" for number in range(tiny.VOCABULARY + 3 - len(tokenizer))])
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = add_adapter(base, peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")).eval()
    adapted.save_pretrained("adapter")
    tokenizer.save_pretrained("adapter")

    loaded = load_model("adapter", {}).eval()
    assert vocab_size(loaded) == len(load_tokenizer(None, "adapter", loaded, {})) == tiny.VOCABULARY + 3
    assert torch.equal(tiny.log_probs(loaded, TOKENS), tiny.log_probs(adapted, TOKENS))
    assert all(weight.requires_grad == ("lora" in name) for name, weight in loaded.named_parameters())
    with pytest.raises(InputError, match="has an adapter already"):
        add_adapter(loaded, peft.LoraConfig())
    with pytest.raises(InputError, match="a SequenceClassification model is needed"):
        load_model("adapter", {}, "SequenceClassification")


def test_a_tokenizer_pads_with_its_end_token_and_a_missing_or_wrong_one_is_refused():
    model = tiny.model()
    assert load_tokenizer(tiny.tokenizer(pad_token=None), model, model, {}).pad_token_id == tiny.END
    with pytest.raises(InputError, match="its tokenizer is unknown"):
        load_tokenizer(None, model, model, {})
    with pytest.raises(InputError, match="processing_class is a str"):
        load_tokenizer("model", model, model, {})


def test_trained_weights_become_float32_and_the_model_still_runs_with_the_rest_in_bf16():
    model = tiny.model().bfloat16().requires_grad_(False)
    with pytest.raises(InputError, match="no weight with requires_grad"):
        upcast_trained_weights(model)
    expected = tiny.log_probs(model, TOKENS)
    trained = model.model.layers[0].mlp.up_proj.requires_grad_()
    upcast_trained_weights(model)
    assert [weight for weight in model.parameters() if weight.dtype == torch.float32] == [trained.weight]
    torch.testing.assert_close(tiny.log_probs(model, TOKENS), expected, atol=0.1, rtol=0)


def test_stop_tokens_are_added_to_the_generation_config_once():
    model = tiny.model()
    assert add_stop_tokens(model, 7, None, tiny.END, 7) == model.generation_config.eos_token_id == [tiny.END, 7]


def test_only_learned_positions_limit_the_context():
    rotary, learned = tiny.model(max_position_embeddings=128), tiny.model("gpt2", n_positions=128)
    assert [context_limit(rotary, length) for length in (None, 50, 500)] == [None, 50, 500]
    assert [context_limit(learned, length) for length in (None, 50, 500)] == [128, 50, 128]


def test_dropout_is_found_in_modules_and_in_rates():
    models = tiny.model(), tiny.model("gpt2"), tiny.model(attention_dropout=0.1)
    assert [has_dropout(model) for model in models] == [False, True, True]
