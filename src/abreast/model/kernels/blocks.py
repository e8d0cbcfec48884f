"""Fused forwards for a block and its parts, on the model's own weights. `anatomy` says which modules they fit.

Each takes the place of one module's forward, and bypasses only children without hooks, so a user's hooks still fire.
The last block computes only the tokens whose outputs are read.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from abreast.model.attention import packed_attention
from abreast.model.dtypes import autocast_dtype
from abreast.model.introspection import find_blocks, has_custom_forward, is_unmodified, text_modules
from abreast.model.kernels import Forward, Forwards, anatomy
from abreast.model.kernels.decoding import DecodingWeights
from abreast.model.kernels.elementwise import NormKind, add_rms_norm, apply_rotary, gated, gated_rms_norm, rms_norm
from abreast.model.kernels.experts import grouped_forward
from abreast.model.kernels.projections import Projection, project
from abreast.model.kernels.tiles import in_tiles

Layer = Callable[[Tensor], Tensor]
Layers = Callable[[Tensor], Sequence[Tensor]]  # gives the output of each of several that share an input


@dataclass(frozen=True)
class Fuser:
    """Makes the forwards of one pass. The fields are `Network`'s."""

    dtype: torch.dtype
    sharded: bool
    decode: DecodingWeights | None
    small_tiles: bool

    def forwards(self, model: nn.Module) -> Forwards:
        """For every module that is recognised."""
        blocks = find_blocks(model)
        modules = (module for module in text_modules(model) if not has_custom_forward(module))
        forwards = ((module, self._forward(module, is_last=module in blocks[-1:])) for module in modules)
        return {module: forward for module, forward in forwards if forward}

    def plain_layer_forwards(self, model: nn.Module) -> Forwards:
        """For the `nn.Linear` layers alone, which need no probe."""
        layers = (module for module in text_modules(model) if type(module) is nn.Linear)
        return {layer: forward for layer in layers if (forward := self._linear(layer))}

    def linears(self, parent: nn.Module, *names: str) -> Layers:
        layers = [parent.get_submodule(name) for name in names]
        found = [each for layer in layers if is_unmodified(layer) and (each := Projection.of(layer, self.dtype))]
        return self._merge(found) if len(found) == len(layers) else lambda inputs: [layer(inputs) for layer in layers]

    def _linear(self, layer: nn.Module) -> Layer | None:
        if not (projection := Projection.of(layer, self.dtype)):
            return None
        outputs = self._merge([projection])
        return lambda inputs: outputs(inputs)[0]

    def _merge(self, layers: list[Projection]) -> Layers:
        def outputs(inputs: Tensor) -> Sequence[Tensor]:
            dtype = autocast_dtype(inputs)
            if not (inputs.numel() or self.sharded):  # as the head gets, whose weight need not be cast for that
                return [inputs.new_empty(*inputs.shape[:-1], layer.out_features, dtype=dtype) for layer in layers]
            if self.decode and (product := self.decode.product(layers, dtype, sharded=self.sharded)):
                return product(inputs)
            return project(layers, inputs, in_place=not self.sharded)

        return outputs

    def _forward(self, module: nn.Module, *, is_last: bool) -> Forward | None:
        if layout := anatomy.block_layout(module):
            return _Block(module, layout, is_last=is_last)
        if anatomy.is_rotary_attention(module):
            return _Attention(module, self)
        if anatomy.is_gated_mlp(module):
            return _MLP(module, self)
        if kind := anatomy.norm_kind(module):
            return functools.partial(_norm_forward, module, kind)
        if kind := anatomy.gated_norm_kind(module):
            return lambda inputs, gate: gated_rms_norm(inputs, gate, _weight(module), kind)
        return grouped_forward(module) or self._linear(module)


def _norm_forward(norm: nn.Module, kind: NormKind, inputs: Tensor) -> Tensor:
    if _weight(norm).dtype != inputs.dtype:  # families differ in which of the two the output has
        return type(norm).forward(norm, inputs)
    return rms_norm(inputs.reshape(-1, inputs.shape[-1]), _weight(norm), kind, inputs.dtype).view(inputs.shape)


def _weight(norm: nn.Module) -> Tensor:
    """Ask for it at each call, since FSDP2 swaps it."""
    assert isinstance(norm.weight, Tensor)
    return norm.weight


def _bypassed_norm(norm: nn.Module) -> NormKind | None:
    return anatomy.norm_kind(norm) if is_unmodified(norm) else None


class _Block:
    def __init__(self, block: nn.Module, layout: anatomy.BlockLayout, *, is_last: bool) -> None:
        self._attention = block.get_submodule("self_attn" if hasattr(block, "self_attn") else "linear_attn")
        self._mlp = block.get_submodule("mlp")
        fuses_attention = anatomy.is_rotary_attention(self._attention) and is_unmodified(self._attention)
        fuses_mlp = anatomy.is_gated_mlp(self._mlp) and is_unmodified(self._mlp)
        self._before_attention, self._after_attention, self._before_mlp, self._after_mlp = (
            _Norm(block.get_submodule(name) if name else None, narrow=narrow)
            for name, narrow in zip(layout, (fuses_attention, False, fuses_mlp, False), strict=True)
        )
        self._skips = is_last and fuses_mlp  # a router's loss must see every token

    def __call__(self, hidden: Tensor, *, abreast_output_indices: Tensor | None = None, **kwargs: object) -> Tensor:
        """[1, token, hidden] in and out. The last block's output is right only at `abreast_output_indices`."""
        attended = _first(self._attention(hidden_states=self._before_attention(hidden), **kwargs))
        if not self._skips or (indices := abreast_output_indices) is None:
            return self._finish(hidden, attended)
        output = self._finish(hidden.index_select(1, indices), attended.index_select(1, indices))
        return hidden.to(output.dtype).index_copy(1, indices, output)

    def _finish(self, residual: Tensor, attended: Tensor) -> Tensor:
        hidden, normalized = self._before_mlp.of_sum(residual, self._after_attention(attended))
        return hidden + self._after_mlp(_first(self._mlp(normalized)))


def _first(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    """Attention adds its weights, and some experts their scores."""
    return output[0] if isinstance(output, tuple) else output


class _Norm:
    """What a block has in a norm's place, if anything. With `narrow`, only products read it, so it has their dtype."""

    def __init__(self, module: nn.Module | None, *, narrow: bool) -> None:
        self._module, self._narrow = module or nn.Identity(), narrow
        self._kind = _bypassed_norm(self._module)

    def __call__(self, inputs: Tensor) -> Tensor:
        if not self._kind:
            return self._module(inputs)
        return rms_norm(inputs.squeeze(0), _weight(self._module), self._kind, self._dtype(inputs)).unsqueeze(0)

    def of_sum(self, residual: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
        if not self._kind:
            hidden = residual + branch
            return hidden, self._module(hidden)
        hidden, normalized = add_rms_norm(
            residual.squeeze(0), branch.squeeze(0), _weight(self._module), self._kind, self._dtype(residual)
        )
        return hidden.unsqueeze(0), normalized.unsqueeze(0)

    def _dtype(self, inputs: Tensor) -> torch.dtype:
        return (
            autocast_dtype(inputs) if self._narrow else torch.promote_types(inputs.dtype, _weight(self._module).dtype)
        )


class _Attention:
    def __init__(self, layer: nn.Module, fuser: Fuser) -> None:
        def used(name: str, default: object = None) -> object:
            return getattr(layer, name) if anatomy.attribute_used(layer, name) else default

        self._layer, self._head_dim = layer, vars(layer)["head_dim"]
        names = ["qkv_proj"] if used("qkv_proj") else ["q_proj", "k_proj", "v_proj"]
        self._qkv_proj, self._o_proj = fuser.linears(layer, *names), layer.get_submodule("o_proj")
        self._norms = [layer.get_submodule(name) if used(name) else None for name in ("q_norm", "k_norm")]
        self._norm_kinds = [norm and _bypassed_norm(norm) for norm in self._norms]
        self._rotates, self._interleaved = used("use_rope", True), bool(anatomy.has_interleaved_rotary(layer))
        self._softcap, self._has_sinks = used("attn_logit_softcapping"), used("sinks") is not None
        self._is_gated = anatomy.has_output_gate(layer)

    def __call__(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor] | None,
        attention_mask: object,
        **kwargs: object,
    ) -> tuple[Tensor, None]:
        layer, settings = self._layer, vars(self._layer)
        query, key, value = self._split([output.squeeze(0) for output in self._qkv_proj(hidden_states)])
        if self._is_gated:
            query, gate = query.unflatten(1, (-1, 2 * self._head_dim)).chunk(2, -1)
            query = query.flatten(1)
        angles = [part.transpose(0, 1) for part in position_embeddings] if position_embeddings and self._rotates else []
        query, key = (self._embed(index, part, angles) for index, part in enumerate((query, key)))
        heads = (part.transpose(0, 1).unsqueeze(0) for part in (query, key, value.unflatten(1, (-1, self._head_dim))))
        kwargs |= {
            "scaling": settings["scaling"],
            "dropout": settings["attention_dropout"] if layer.training else 0.0,
            "softcap": self._softcap,
            "s_aux": layer.sinks if self._has_sinks else None,
        }
        attend: Callable[..., tuple[Tensor, None]] = packed_attention
        output, _ = attend(layer, *heads, attention_mask, **kwargs)
        if self._is_gated:
            output = gated(gate, output.squeeze(0), _sigmoid).unsqueeze(0)
        return self._o_proj(output.flatten(2)), None

    def _split(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(outputs) > 1:
            return outputs
        kv_width = vars(self._layer)["num_key_value_heads"] * self._head_dim
        return outputs[0].split([outputs[0].shape[1] - 2 * kv_width, kv_width, kv_width], 1)

    def _embed(self, index: int, flat: Tensor, angles: list[Tensor]) -> Tensor:
        """From the queries or keys, [token, width], to [token, head, head_dim], rotated if there are `angles`."""
        norm, kind = self._norms[index], self._norm_kinds[index]
        if norm and len(_weight(norm)) != self._head_dim:  # OLMo's is over all heads
            flat, norm = rms_norm(flat, _weight(norm), kind, flat.dtype) if kind else norm(flat[None])[0], None
        heads = flat.unflatten(1, (-1, self._head_dim))
        if norm and not (kind and angles):
            heads, norm = norm(heads.unsqueeze(0)).squeeze(0), None
        if not angles:
            return heads
        cos, sin = angles
        fused_norm = (_weight(norm), kind) if norm and kind else None
        return apply_rotary(heads, cos, sin, interleaved=self._interleaved, norm=fused_norm)


def _sigmoid(inputs: Tensor) -> Tensor:
    return inputs.sigmoid()


class _MLP:
    def __init__(self, mlp: nn.Module, fuser: Fuser) -> None:
        merged = anatomy.attribute_used(mlp, "gate_up_proj")
        self._mlp, self._tiled = mlp, fuser.small_tiles and not fuser.decode
        self._gate_up_proj = fuser.linears(mlp, *(["gate_up_proj"] if merged else ["gate_proj", "up_proj"]))
        self._act_fn = mlp.get_submodule("activation_fn" if merged else "act_fn")
        self._activation = anatomy.activation(self._act_fn) if is_unmodified(self._act_fn) else None
        self._down_proj = mlp.get_submodule("down_proj")

    def __call__(self, hidden_states: Tensor) -> Tensor:
        if not self._tiled:
            return self._compute(hidden_states)
        return in_tiles(self._compute, self._mlp, hidden_states)

    def _compute(self, inputs: Tensor) -> Tensor:
        outputs = self._gate_up_proj(inputs)
        gate, up = outputs if len(outputs) > 1 else outputs[0].chunk(2, -1)
        if not self._activation:
            return self._down_proj(self._act_fn(gate) * up)
        return self._down_proj(gated(gate.flatten(0, -2), up.flatten(0, -2), self._activation).view(gate.shape))
