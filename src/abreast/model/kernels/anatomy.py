"""What a model's modules are made of, so that a fused forward serves every family that is built from the same parts.

A forward is recognised by the names that its code uses: one that uses any other may do something more. Norms and
rotary embeddings are recognised by what they make of known numbers. The probe then confirms the whole.
"""

import copy
import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from abreast.model.kernels.check import UNSUPPORTED_ERRORS
from abreast.model.kernels.elementwise import Activation, NormKind, apply_rotary, gated_rms_norm, rms_norm

T = TypeVar("T")


class BlockLayout(NamedTuple):
    """The names of the modules around a block's attention and its MLP. A post-norm comes before the residual sum."""

    before_attention: str | None
    after_attention: str | None
    before_mlp: str | None
    after_mlp: str | None


_BLOCK_LAYOUTS = [
    BlockLayout("input_layernorm", None, "post_attention_layernorm", None),  # Llama
    BlockLayout("input_layernorm", "resid_attn_dropout", "post_attention_layernorm", "resid_mlp_dropout"),  # Phi-3
    BlockLayout("input_layernorm", "post_self_attn_layernorm", "post_attention_layernorm", "post_mlp_layernorm"),  # GLM
    BlockLayout(None, "post_attention_layernorm", None, "post_feedforward_layernorm"),  # OLMo 2
    BlockLayout(  # Gemma 2
        "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
    ),
]
_ATTENTION_NAMES = {
    *("q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "q_norm", "k_norm", "apply_rotary_pos_emb", "use_rope"),
    *("head_dim", "num_attention_heads", "num_key_value_heads", "layer_idx", "config", "training", "getattr"),
    *("scaling", "attention_dropout", "sliding_window", "attn_logit_softcapping", "sinks"),
    *("ALL_ATTENTION_FUNCTIONS", "get_interface", "_attn_implementation", "eager_attention_forward", "update"),
    *("shape", "view", "reshape", "transpose", "contiguous"),
}
_OUTPUT_GATE_NAMES = {"torch", "chunk", "sigmoid"}
_NORM_NAMES = {
    *("weight", "variance_epsilon", "eps", "_norm", "with_scale"),
    *("torch", "float32", "dtype", "to", "float", "type_as", "pow", "mean", "rsqrt"),
}
_GATED_MLPS = [
    {"gate_proj", "up_proj", "act_fn", "down_proj"},
    {"gate_up_proj", "chunk", "activation_fn", "down_proj"},
]


def _tanh_gelu(inputs: Tensor) -> Tensor:
    return nn.functional.gelu(inputs, approximate="tanh")


_ACTIVATIONS: dict[str, Activation] = {
    "SiLU": nn.functional.silu,
    "SiLUActivation": nn.functional.silu,
    "GELUTanh": _tanh_gelu,
}


def block_layout(module: nn.Module) -> BlockLayout | None:
    names = {"self_attn" if name == "linear_attn" else name for name in names_used(module)} - {"block_type"}
    return next((layout for layout in _BLOCK_LAYOUTS if names == {"self_attn", "mlp", *filter(None, layout)}), None)


def is_gated_mlp(module: nn.Module) -> bool:
    return names_used(module) in _GATED_MLPS


def activation(module: nn.Module) -> Activation | None:
    return _ACTIVATIONS.get(type(module).__name__)


def is_rotary_attention(module: nn.Module) -> bool:
    names = names_used(module) - (_OUTPUT_GATE_NAMES if has_output_gate(module) else set())
    if not {"o_proj", "apply_rotary_pos_emb"} <= names <= _ATTENTION_NAMES:
        return False
    return has_interleaved_rotary(module) is not None


def has_output_gate(attention: nn.Module) -> bool:
    """Whether `q_proj` gives each head a gate for its output, after its query."""
    if not names_used(attention) >= {"q_proj", "o_proj", *_OUTPUT_GATE_NAMES}:
        return False
    q_proj, o_proj = (attention.get_submodule(name) for name in ("q_proj", "o_proj"))
    return getattr(q_proj, "out_features", None) == 2 * getattr(o_proj, "in_features", 0)


def attribute_used(module: nn.Module, name: str) -> bool:
    return name in names_used(module)


def has_interleaved_rotary(attention: nn.Module) -> bool | None:
    """None if its rotary embedding is of neither kind."""
    return _try_rotary(inspect.unwrap(type(attention).forward).__globals__["apply_rotary_pos_emb"])


@functools.cache
def _try_rotary(rotate: Callable[..., tuple[Tensor, Tensor]]) -> bool | None:
    heads, angles = _known_numbers(3, 2, 8), _known_numbers(3, 1, 4).repeat(1, 1, 2)
    cos, sin = angles.cos(), angles.sin()

    def theirs() -> Tensor:
        by_head = heads.transpose(0, 1)[None]
        return rotate(by_head, by_head, cos.transpose(0, 1), sin.transpose(0, 1))[0][0].transpose(0, 1)

    return next(
        (kind for kind in (False, True) if _gives(theirs, apply_rotary(heads, cos, sin, interleaved=kind))), None
    )


def norm_kind(module: nn.Module) -> NormKind | None:
    """None if it is no RMS norm with a weight."""
    eps, weight = vars(module).get("variance_epsilon", vars(module).get("eps")), getattr(module, "weight", None)
    if not (isinstance(eps, float) and isinstance(weight, Tensor) and weight.ndim == 1):
        return None
    if (key := (type(module), eps)) not in _norm_kinds:
        _norm_kinds[key] = _try_norm(module, eps) if set() < names_used(module) <= _NORM_NAMES else None
    return _norm_kinds[key]


_norm_kinds: dict[tuple[type, float], NormKind | None] = {}


def _try_norm(norm: nn.Module, eps: float) -> NormKind | None:
    inputs, weight = _known_numbers(3, 8) * eps**0.5, _known_numbers(8)  # so small that `eps` shows
    theirs = functools.partial(type(norm).forward, _with_weight(norm, weight), inputs)
    kinds = (NormKind(eps, offset) for offset in (0.0, 1.0))
    return next((kind for kind in kinds if _gives(theirs, rms_norm(inputs, weight, kind, torch.float32))), None)


def gated_norm_kind(module: nn.Module) -> NormKind | None:
    """None if it is no RMS norm whose output is multiplied by the SiLU of a second input."""
    names, settings = names_used(module), vars(module)
    if not {"ACT2FN", "weight"} <= names <= {*_NORM_NAMES, "ACT2FN", "activation"}:
        return None
    if settings.get("activation") != "silu" or not isinstance(eps := settings.get("variance_epsilon"), float):
        return None
    if (key := (type(module), eps)) not in _gated_norm_kinds:
        inputs, gate, weight = _known_numbers(3, 8) * eps**0.5, _known_numbers(3, 8).flip(0), _known_numbers(8)
        theirs = functools.partial(type(module).forward, _with_weight(module, weight), inputs, gate)
        is_same = _gives(theirs, gated_rms_norm(inputs, gate, weight, NormKind(eps)))
        _gated_norm_kinds[key] = NormKind(eps) if is_same else None
    return _gated_norm_kinds[key]


_gated_norm_kinds: dict[tuple[type, float], NormKind | None] = {}


def _with_weight(norm: nn.Module, weight: Tensor) -> nn.Module:
    stand_in = copy.copy(norm)
    vars(stand_in)["_parameters"] = {"weight": weight}
    return stand_in


def names_used(module: nn.Module) -> set[str]:
    """The attributes and globals in a forward of transformers' own. Any other forward has none."""
    forward = inspect.unwrap(type(module).forward)
    return set(forward.__code__.co_names if forward.__module__.startswith("transformers.models.") else ())


def rebind(function: Callable[..., T], replacements: Mapping[str, object]) -> Callable[..., T]:
    """A copy of the function, without its decorators, to which these global names mean something else."""
    function = inspect.unwrap(function)
    names = {**function.__globals__, **replacements}
    return types.FunctionType(function.__code__, names, argdefs=function.__defaults__, closure=function.__closure__)


def _known_numbers(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")


def _gives(compute: Callable[[], Tensor], expected: Tensor) -> bool:
    try:
        return torch.allclose(compute(), expected, atol=1e-5)
    except UNSUPPORTED_ERRORS:
        return False
