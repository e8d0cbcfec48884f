"""Which fast paths serve a model. They are tried against its own forward pass, not looked up by name."""

import dataclasses
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import nn

from abreast.log import logger
from abreast.model import attention, llama
from abreast.model.baseline import PREFIX, Baseline
from abreast.model.head import Head
from abreast.model.network import Network
from abreast.model.policy import Policy
from abreast.model.scorer import Scorer
from abreast.model.trial import REFUSALS, raise_if_fault

N = TypeVar("N", bound=Network)
_SERVED_LAYERS = {"full_attention", "sliding_attention", "attention"}


def serve(model: Any, dtype: torch.dtype = torch.float32, *, head_dtype: torch.dtype | None = None) -> Policy:
    """The fastest policy that gives the model's own results. A warning says where it falls back."""
    # Try it at the precision of its weights, so that rounding hides as little as it can.
    plain = Policy(model, dtype=narrowest(model))
    head = _measure_head(plain)
    if head is None:
        logger.warning("This model's output layer is not a plain linear one, so its logits are computed whole.")
    fast = _fastest(dataclasses.replace(plain, head=head or Head(None)), plain, dtype)
    return dataclasses.replace(fast, head=dataclasses.replace(fast.head, dtype=head_dtype or fast.dtype))


def serve_scorer(model: Any, dtype: torch.dtype = torch.float32) -> Scorer:
    plain = Scorer(model, dtype=narrowest(model))
    return _fastest(plain, plain, dtype, None if plain.token_head else "it is an encoder")


def narrowest(model: nn.Module) -> torch.dtype:
    dtypes = {weight.dtype for weight in model.parameters()}
    return next((dtype for dtype in (torch.bfloat16, torch.float16) if dtype in dtypes), torch.float32)


def _fastest(network: N, plain: N, dtype: torch.dtype, obstacle: str | None = None) -> N:
    model, dtype = network.model, network.dtype if dtype == torch.float32 else dtype
    _warn_of_dynamic_rope(model)
    if obstacle := obstacle or _obstacle(model):
        return _padded(network, dtype, obstacle)
    baseline, flat = Baseline.of(plain), dataclasses.replace(network, packed=True)
    if obstacle := _disagreement(flat, baseline):
        return _padded(network, dtype, obstacle)
    name, own = model.config.model_type, model.config.get_text_config()._attn_implementation
    logger.info(
        f"This {name} model takes the fast path: packed tokens and shared prompts, "
        f"with abreast's attention in place of attn_implementation={own!r}."
    )
    lean = llama.fits(model)
    if lean and (obstacle := _disagreement(dataclasses.replace(flat, fused=True), baseline)):
        logger.warning(f"This {name} model keeps its own blocks, which are slower. With fused ones, {obstacle}.")
    fastest = dataclasses.replace(flat, fused=lean and not obstacle, dtype=dtype)
    if dtype != network.dtype and network.device.type == "cuda":
        # A kernel's trial waits for the device, so it takes place here and not in the first micro-batch.
        _attempt(fastest, baseline)
    return fastest


def _padded(network: N, dtype: torch.dtype, obstacle: str) -> N:
    name = network.model.config.model_type
    logger.warning(f"This {name} model takes the padded path, which is slower but gives the same results: {obstacle}.")
    return dataclasses.replace(network, dtype=dtype)


def _warn_of_dynamic_rope(model: Any) -> None:
    config = model.config.get_text_config()
    if (rope := getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        limit = rope.get("original_max_position_embeddings", config.max_position_embeddings)
        logger.warning(
            f"This model's rotary scaling switches for a whole micro-batch once a row passes {limit:,} tokens. "
            "Keep rows within that, or results will depend on how they are batched."
        )


def _obstacle(model: Any) -> str | None:
    """What rules flat tokens out, also where a short trial would not show it."""
    config = model.config.get_text_config()
    if unserved := set(getattr(config, "layer_types", None) or ()) - _SERVED_LAYERS:
        return f"it has {' and '.join(sorted(unserved))} layers"
    # Text never reaches a vision or audio tower, so their convolutions do not count.
    convolves = any(isinstance(module, nn.Conv1d) for module in model.get_decoder().modules())
    if convolves or getattr(model, "_is_stateful", False):
        return "it carries a state from token to token"
    if getattr(config, "attention_chunk_size", None) or getattr(config, "index_topk", None):
        return "its attention is chunked or sparse"
    return None


def _disagreement(flat: Network, baseline: Baseline) -> str | None:
    """Why the network's scores on flat tokens are not the baseline's."""
    got = _attempt(flat, baseline)
    if isinstance(got, str):
        return got
    return (objection := baseline.objection(got)) and f"packed tokens give {objection}"


def _attempt(flat: Network, baseline: Baseline) -> torch.Tensor | str:
    """The scores of the baseline's sequences after a shared prefix, or why the model gives none."""
    try:
        with flat.running(learn=False):
            prefix = flat.prefix(baseline.sequences[0].tokens[:PREFIX])
            return flat.score(baseline.sequences, prefix)[0] if prefix.layers else "it has attention code of its own"
    except attention.Unservable as error:
        return str(error)
    except REFUSALS as error:
        raise_if_fault(error)
        return f"packed tokens raise {error!r}"


def _measure_head(plain: Policy) -> Head | None:
    """Put known numbers in place of the output layer's, and see what the model makes of them."""
    output_layer = plain.model.get_output_embeddings()
    linears = [module for module in output_layer.modules() if type(module) is nn.Linear] if output_layer else []
    known = torch.tensor([2.0**-20, 2.0**40, -30.0, -3.0, 0.5, 7.0], device=plain.device)
    called = []

    def replace(linear: nn.Linear, _: Any, output: torch.Tensor) -> torch.Tensor:
        called.append(linear)
        if linear.out_features < max(other.out_features for other in linears):
            return output  # an adapter's inner layer, whose successor may not take float32
        return known[torch.arange(output.shape[-1], device=known.device) % len(known)].expand(output.shape).clone()

    # Eager attention, since the model may not be on its device yet.
    with plain.running(learn=False), attention.using(plain.model, "eager"), plain.autocast(), ExitStack() as hooks:
        for linear in linears:
            hooks.enter_context(linear.register_forward_hook(replace))
        ids = torch.zeros((1, 2), dtype=torch.long, device=plain.device)
        logits = plain.model(input_ids=ids, attention_mask=ids + 1, use_cache=False).logits[0, -1].float()
    if len(called) != 1 or len(logits) != called[0].out_features or len(logits) < len(known):
        return None
    scale = (logits[0] / known[0]).item()
    softcap = logits[1].item() if logits[1] < scale * known[1] / 2 else None
    expected = torch.tanh(known * scale / softcap) * softcap if softcap else known * scale
    fits = torch.allclose(logits, expected[torch.arange(len(logits)) % len(known)], rtol=1e-4, atol=0)
    return Head(called[0], plain.dtype, scale, softcap) if fits else None
