"""Checkpoints with real shapes and random weights, which take no download and no room on the disk."""

import tempfile
from contextlib import contextmanager
from unittest import mock

import tokenizers
import torch
import transformers
from torch import nn

WORDS = 1000  # that the tokenizer knows, each the number of its id

_QWEN3 = {"vocab_size": 151_936, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
QWEN3_06B = transformers.Qwen3Config(
    hidden_size=1024, intermediate_size=3072, num_hidden_layers=28, num_attention_heads=16, **_QWEN3
)
QWEN3_4B = transformers.Qwen3Config(
    hidden_size=2560, intermediate_size=9728, num_hidden_layers=36, num_attention_heads=32, **_QWEN3
)
# Three layers of gated DeltaNet to one of attention, at 0.75B weights.
QWEN3_5 = transformers.Qwen3_5TextConfig(
    vocab_size=248_320,
    hidden_size=1024,
    intermediate_size=3584,
    num_hidden_layers=24,
    num_attention_heads=8,
    num_key_value_heads=2,
    linear_num_key_heads=16,
    linear_num_value_heads=16,
    tie_word_embeddings=True,
)
LLAMA_8B = transformers.LlamaConfig(
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=2**22,  # the real one's 131,072 would cut the longest rows short
)
TINY = transformers.Qwen3Config(
    vocab_size=1024,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
)
TINY_HYBRID = transformers.Qwen3_5TextConfig(
    vocab_size=1024,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=4,
    num_attention_heads=2,
    num_key_value_heads=1,
    linear_num_key_heads=1,
    linear_num_value_heads=1,
)


def changed(config, **fields):
    return type(config).from_dict(config.to_dict() | {"layer_types": None} | fields)


def count_weights(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config).num_parameters()


@contextmanager
def checkpoint(config, device):
    """The folder of a model that is stored in bf16. Its weights are made on `device` when `from_pretrained` asks."""

    def from_pretrained(folder, *, dtype="auto", quantization_config=None, **_):
        stored = transformers.AutoConfig.from_pretrained(folder)
        return _create_model(stored, stored.dtype if dtype == "auto" else dtype, quantization_config, device)

    with tempfile.TemporaryDirectory() as folder:
        changed(config, dtype="bfloat16", bos_token_id=None, eos_token_id=None).save_pretrained(folder)
        _create_tokenizer().save_pretrained(folder)
        with mock.patch.object(transformers.AutoModelForCausalLM, "from_pretrained", from_pretrained):
            yield folder


def _create_tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(word): word for word in range(WORDS)}, "0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>")


@torch.no_grad()
def _create_model(config, dtype, quantization, device):
    """A layer at a time, so that a model in 4 bits needs no room for itself in 16."""
    torch.manual_seed(0)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, module in list(model.named_modules()):
        model._init_weights(module.to_empty(device=device, recurse=False))
        if quantization and isinstance(module, nn.Linear) and module is not model.lm_head:
            model.set_submodule(name, _quantize(module, quantization))
            module.to_empty(device="meta")
    model.tie_weights()
    if quantization:
        model.is_loaded_in_4bit = model.is_quantized = True
        model.quantization_method, model.config.quantization_config = quantization.quant_method, quantization
    return model.eval()


def _quantize(linear, quantization):
    from bitsandbytes.nn import Linear4bit, Params4bit

    kind = {
        "quant_type": quantization.bnb_4bit_quant_type,
        "compress_statistics": quantization.bnb_4bit_use_double_quant,
    }
    sizes = linear.in_features, linear.out_features
    layer = Linear4bit(*sizes, bias=False, compute_dtype=quantization.bnb_4bit_compute_dtype, device="meta", **kind)
    layer.weight = Params4bit(linear.weight.data, requires_grad=False, module=layer, **kind).to(linear.weight.device)
    return layer
