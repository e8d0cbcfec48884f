"""Adapters for the layers that mix tokens by other means than plain attention, so that they take packed tokens.

Such a layer keeps its own forward. That calls a few functions which transformers gives the same names in every family,
for the convolution and the recurrence, and those are bound to the ones here. So an adapter serves a kind of layer.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

from abreast.model.attention import AttentionView, Mask, UnsupportedAttentionError
from abreast.model.dtypes import autocast_dtype
from abreast.model.introspection import has_custom_forward
from abreast.model.kernels import Forward, Forwards
from abreast.model.kernels.anatomy import names_used, rebind
from abreast.model.kernels.convolution import convolve
from abreast.model.kernels.indexer import Indexer
from abreast.model.kernels.scan import ScanInputs


def mixer_forwards(model: nn.Module) -> Forwards:
    """A forward for each layer that needs an adapter, and has one."""
    adapters = ((module, _adapter(module)) for module in model.modules() if not has_custom_forward(module))
    return {module: functools.partial(adapter, module) for module, adapter in adapters if adapter}


def mask_forwards(model: PreTrainedModel) -> Forwards:
    """A forward that hands the decoder a mask for each type of layer, if it has more than plain attention.

    Making its own, it would wait for the device, and its chunks could not be told from a window.
    """
    config = model.config.get_text_config()
    if set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention", "attention"}:
        return {}
    masks = {
        "full_attention": Mask(),
        "sliding_attention": Mask(window=getattr(config, "sliding_window", None)),
        "chunked_attention": Mask(chunk=getattr(config, "attention_chunk_size", None)),
        "indexed_attention": Mask(),
        "linear_attention": None,
        "conv": None,
    }
    *_, decoder = (module for module in model.get_decoder().modules() if isinstance(module, PreTrainedModel))
    forward = decoder.forward
    return {decoder: lambda *args, **kwargs: forward(*args, **kwargs | {"attention_mask": masks})}


def unserved_layer(decoder: nn.Module) -> nn.Module | None:
    """A layer with a convolution or an indexer that no adapter serves. Packed rows would run into each other in it."""
    for module in decoder.modules():
        children = dict(module.named_children())
        has_convolution = any(isinstance(child, nn.Conv1d) for child in children.values())
        if not (has_convolution or "indexer" in children or _adapter(module)) or "base_layer" in children:
            continue
        parts = [module, children["indexer"]] if "indexer" in children else [module]
        if any(has_custom_forward(part) or not _adapter(part) for part in parts):
            return module
    return None


def _adapter(module: nn.Module) -> Forward | None:
    if (kind := type(module)) not in _adapters:
        names = names_used(module)
        known = (adapter for name, adapter in _BY_NAME_USED.items() if name in names)
        _adapters[kind] = next(known, None) or _with_packed_functions(kind, names)
    return _adapters[kind]


_adapters: dict[type, Forward | None] = {}


def _with_packed_functions(kind: type[nn.Module], names: set[str]) -> Forward | None:
    """The class's forward with `_FUNCTIONS` in place of its own, if it calls some of those and no unknown one."""
    forward = inspect.unwrap(kind.forward)
    called = {name for name in names if callable(forward.__globals__.get(name))}
    if not (called & _FUNCTIONS.keys() and called <= _FUNCTIONS.keys() | _HARMLESS_FUNCTIONS):
        return None
    rebound = rebind(forward, _FUNCTIONS)
    # The layer hands its keyword arguments on to those functions.
    return lambda layer, *args, **kwargs: rebound(layer, *args, **kwargs, abreast_layer=layer)


def _view(kwargs: Mapping[str, Any]) -> AttentionView:
    if "abreast_view" not in kwargs:
        raise UnsupportedAttentionError("its blocks do not pass their arguments on to every layer that mixes tokens")
    return kwargs["abreast_view"]


# Short convolutions: all of LFM's mixer, and the start of every recurrent one


@torch.compiler.disable
def _convolution(
    conv: nn.Conv1d, inputs: Tensor, _cache: object, _layer: int, activation: str | None = None, **kwargs: object
) -> Tensor:
    """[1, channel, token] in and out."""
    tokens, (taps,), (dilation,) = inputs.squeeze(0).T.to(autocast_dtype(inputs)), conv.kernel_size, conv.dilation
    function = functools.partial(convolve, weight=conv.weight.squeeze(1), dilation=dilation)
    outputs = _view(kwargs).states.slide(conv, tokens, (taps - 1) * dilation, function)
    if conv.bias is not None:
        outputs = outputs + conv.bias.to(outputs.dtype)
    return (ACT2FN[activation](outputs) if activation else outputs).T.unsqueeze(0)


# Gated DeltaNet, and Kimi's delta attention, which has a decay for each channel


@torch.compiler.disable
def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, *, g: Tensor, beta: Tensor, abreast_layer: nn.Module, **kwargs: object
) -> tuple[Tensor, None]:
    """All are [1, token, head, ...]."""
    if not kwargs.get("use_qk_l2norm_in_kernel"):
        raise UnsupportedAttentionError("its delta rule does not normalise its keys")
    parts = query, key, value, g.float() if g.ndim == 4 else g.float().unsqueeze(-1), beta.unsqueeze(-1)
    inputs = ScanInputs._make(part.squeeze(0) for part in parts)
    return _view(kwargs).states.scan(abreast_layer, inputs).unsqueeze(0), None


# Mamba 2


@torch.compiler.disable
def _state_space(
    layer: nn.Module, inputs: Tensor, b: Tensor, c: Tensor, dt: Tensor, _cache: object, **kwargs: object
) -> Tensor:
    """[1, token, channel] in and out. C is the query and B the key. The step `dt` scales the value and the decay."""
    settings, weights = vars(layer), {name: getattr(layer, name).float() for name in ("A_log", "D", "dt_bias")}
    query, key = (part.squeeze(0).unflatten(1, (settings["n_groups"], -1)) for part in (c, b))
    heads = inputs.squeeze(0).unflatten(1, (settings["num_heads"], -1))
    step = nn.functional.softplus(dt.squeeze(0) + weights["dt_bias"]).clamp(*settings["time_step_limit"]).unsqueeze(-1)
    value, log_decay = (heads * step).to(heads.dtype), -weights["A_log"].exp().unsqueeze(-1) * step
    outputs = _view(kwargs).states.scan(layer, ScanInputs(query, key, value, log_decay, None))
    return (outputs + heads * weights["D"].unsqueeze(-1)).flatten(1).unsqueeze(0)


# Qwen4's indexer


@torch.compiler.disable
@torch.no_grad()
def _index(
    indexer: nn.Module, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **kwargs: object
) -> tuple[Indexer, Tensor]:
    """In place of the chosen keys' indices: what chooses them, and each token's index key, [token, width].

    That is the key of the group which would end with the token: their mean, rotated as the first of them.
    """
    settings, part = vars(indexer), indexer.get_submodule
    width, group_size = settings["index_head_dim"], settings["compress_ratio"]
    rotate = functools.partial(_own_global(indexer, "apply_rotary_pos_emb"), unsqueeze_dim=2)
    cos, sin = position_embeddings
    projected = part("index_qk_proj")(hidden_states)
    queries = rotate(part("q_layernorm")(projected[..., :-width].unflatten(2, (-1, width))), cos=cos, sin=sin)

    def pool(tokens: Tensor) -> Tensor:
        groups = tokens.unfold(1, group_size, 1)
        return torch.cat([groups[:, :, :width].mean(-1), groups[:, :, width:, 0]], -1)

    features = torch.cat([projected[..., -width:], cos, sin], -1).squeeze(0).float()
    pooled = _view(kwargs).states.slide(indexer, features, group_size - 1, pool).unsqueeze(0)
    means, cos, sin = pooled.split([width, cos.shape[-1], sin.shape[-1]], -1)
    keys = rotate(part("k_layernorm")(means.to(projected.dtype)).unsqueeze(2), cos=cos, sin=sin)
    return Indexer(queries[0].to(autocast_dtype(queries)), settings["token_budget"], group_size), keys[0, :, 0]


def _own_global(module: nn.Module, name: str) -> Callable[..., Tensor]:
    return inspect.unwrap(type(module).forward).__globals__[name]


# Qwen4's n-gram embeddings, and the convolution over them


@torch.compiler.disable
def _embed_ngrams(layer: nn.Module, input_ids: Tensor, _cache: object, **kwargs: object) -> Tensor:
    reach, padding = vars(layer)["context_len"], vars(layer)["eos_token_id"]

    def embed(shifted: Tensor) -> Tensor:
        return type(layer).forward(layer, shifted.squeeze(-1) + padding, None)[:, reach:]

    return _view(kwargs).states.slide(layer, input_ids.T - padding, reach, embed).unsqueeze(0)


class _WithPackedConvolution(NamedTuple):
    """A proxy for a layer that has its convolution in a method."""

    layer: nn.Module

    def __getattr__(self, name: str) -> object:
        return getattr(self.layer, name)

    def _short_conv(self, inputs: Tensor, cache: object, **kwargs: object) -> Tensor:
        return _convolution(self.layer.conv1d, inputs.mT, cache, 0, "silu", **kwargs).mT


def _mix_ngrams(layer: nn.Module, *args: object, **kwargs: object) -> object:
    return type(layer).forward(_WithPackedConvolution(layer), *args, **kwargs)


# Llama 4's attention


class _Positions(NamedTuple):
    """A cache that holds nothing. The layer adds its length to each token's index to get the token's position."""

    position_ids: Tensor

    def get_seq_length(self, _layer: int) -> Tensor:
        return self.position_ids[0] - torch.arange(self.position_ids.shape[1], device=self.position_ids.device)

    def update(self, key: Tensor, value: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        return key, value


def _attend_by_position(layer: nn.Module, *args: object, abreast_positions: Tensor, **kwargs: object) -> object:
    """Its queries' temperature goes by their index in the pass. That shows only past thousands of tokens."""
    name = "cache" if "cache" in kwargs else "past_key_values"
    return type(layer).forward(layer, *args, **kwargs | {name: _Positions(abreast_positions)})


_FUNCTIONS: dict[str, Callable[..., object]] = {
    "causal_conv1d_forward": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_scan_forward": _state_space,
    "mamba2_split_conv1d_scan_combined": lambda *_, **__: None,  # says that there is no kernel for the whole layer
    "build_attention_mask_from_topk": lambda *_, **__: Mask(),
}
# These treat each token by itself, or are called only with a cache.
_HARMLESS_FUNCTIONS = {
    *("apply_mask_to_padding_states", "apply_rotary_pos_emb", "eager_attention_forward"),
    *("torch_recurrent_gated_delta_rule", "recurrent_kimi_delta_attention"),
}
# Layers that call no such function, by a name that only their forward uses.
_BY_NAME_USED: dict[str, Forward] = {
    "index_qk_proj": _index,
    "ngram_embedding": _embed_ngrams,
    "ple_embedding": _mix_ngrams,
    "attn_temperature_tuning": _attend_by_position,
}
