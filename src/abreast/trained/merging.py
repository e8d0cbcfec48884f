"""A plain model with a trained one's weights, in which a block is merged only while it is being written."""

import copy
import ctypes
import functools
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from abreast.errors import InputError
from abreast.model.dtypes import dithered
from abreast.model.introspection import base_model, find_blocks, has_adapter
from abreast.model.streaming import BLOCK_LOADER

_QUANTIZED_WEIGHTS = ("Params4bit", "Int8Params")  # bitsandbytes' classes


def merged_model(trained: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """A streamed model in `dtype`, for `write_model`. `trained` is not changed.

    Quantised weights are dequantised, since the adapter learned to correct those and not the original ones.
    """
    _require_mergeable(trained)
    source = base_model(trained)
    blocks = set(find_blocks(source))
    outside_blocks = dict(_merged_weights(source, skip=blocks))
    model = _empty_copy(source, dtype, outside_blocks)
    names = {module: name for name, module in source.named_modules()}
    for block in blocks:
        target = model.get_submodule(names[block])
        setattr(target, BLOCK_LOADER, functools.partial(_merged_block, block, target))
    _swap_in(model, outside_blocks)
    return model


def _require_mergeable(trained: PreTrainedModel) -> None:
    quantizer = getattr(base_model(trained), "hf_quantizer", None)
    if quantizer and (method := quantizer.quantization_config.quant_method) != "bitsandbytes":
        raise InputError(f"A model that is quantised with {method} cannot be exported. Only bitsandbytes is undone.")
    if has_adapter(trained):
        config = trained.active_peft_config
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise InputError(f"This {type(config).__name__} acts on tokens, so it cannot be merged. Load it with peft.")
        if quantizer and config.peft_type != "LORA":
            raise InputError(f"This {type(config).__name__} cannot be merged into quantised weights. Only LoRA can.")


def _empty_copy(source: PreTrainedModel, dtype: torch.dtype, outside_blocks: Mapping[str, Tensor]) -> PreTrainedModel:
    """The same class without adapter or quantisation, on the meta device."""
    config = copy.deepcopy(source.config)
    vars(config).pop("quantization_config", None)
    # An adapter on one of two tied matrices makes them differ.
    ties = source.get_expanded_tied_weights_keys(all_submodels=True).items()
    pairs = [(outside_blocks[a], outside_blocks[b]) for a, b in ties if a in outside_blocks and b in outside_blocks]
    if not all(torch.equal(a.to(dtype), b.to(dtype)) for a, b in pairs):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    with torch.device("meta"):
        model = type(source)._from_config(config, dtype=dtype)
    if source.can_generate():
        model.generation_config = source.generation_config
    if source.dtype != torch.float32:  # some 16-bit models keep a few weights in float32
        wide = {name for name, tensor in source.state_dict().items() if tensor.dtype == torch.float32}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if name in wide:
                tensor.data = tensor.data.float()
    return model.requires_grad_(False)


@contextmanager
def _merged_block(source: nn.Module, target: nn.Module) -> Iterator[None]:
    _swap_in(target, dict(_merged_weights(source)))
    yield
    target.to("meta")
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # glibc does not reuse the gaps that aligned tensors leave, and would grow by every block


def _swap_in(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Give values to the meta tensors that `weights` name. They stay the same objects, so tied ones stay tied."""
    for name, tensor in module.state_dict(keep_vars=True).items():
        if name in weights and tensor.is_meta:
            value = dithered(weights[name].detach(), tensor.dtype)
            torch.utils.swap_tensors(tensor, nn.Parameter(value, False) if isinstance(tensor, nn.Parameter) else value)


def _merged_weights(
    module: nn.Module, prefix: str = "", skip: Container[nn.Module] = ()
) -> Iterator[tuple[str, Tensor]]:
    """The module's weights and buffers, by the names that they would have without an adapter."""
    if hasattr(module, "base_layer") or hasattr(module, "unload_and_optionally_merge_module"):
        module = _merge(module)
    elif _is_quantized(module):
        module = _dequantize(module)
    for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        yield prefix + name, tensor
    for name, child in module.named_children():
        if child not in skip:
            yield from _merged_weights(child, f"{prefix}{name}.", skip)


def _merge(layer: nn.Module) -> nn.Module:
    """The plain module that computes what one of peft's layers does. The sum is taken in float32."""
    from peft.tuners import lora

    dequantized = {id(module): _dequantize(module) for module in layer.modules() if _is_quantized(module)}
    merged = copy.deepcopy(layer, memo=dict(dequantized)).float()
    if unload := getattr(merged, "unload_and_optionally_merge_module", None):
        return unload(merge=True, safe_merge=False, adapter_names=None)
    # A quantised layer's own `merge` would quantise the sum again.
    layer_class = lora.Linear if dequantized else type(merged)
    layer_class.merge(merged)  # type: ignore[union-attr]
    return merged.get_submodule("base_layer")


def _is_quantized(module: nn.Module) -> bool:
    return any(type(weight).__name__ in _QUANTIZED_WEIGHTS for weight in module.parameters(recurse=False))


def _dequantize(module: nn.Module) -> nn.Linear:
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    weight = dequantize_bnb_weight(module.get_parameter("weight"), getattr(module, "state", None))
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight, linear.bias = nn.Parameter(weight, requires_grad=False), copy.deepcopy(module.bias)  # type: ignore[assignment]
    return linear
