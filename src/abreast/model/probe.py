"""Which fast paths serve a model. They are tried against its own forward pass, not looked up by name."""

import dataclasses
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from abreast.data.sequence import Sequence
from abreast.data.stems import LEAST_SHARED
from abreast.log import logger
from abreast.model import attention, llama
from abreast.model.head import Head
from abreast.model.network import Network
from abreast.model.policy import Policy
from abreast.model.scorer import Scorer

N = TypeVar("N", bound=Network)
_SERVED_LAYERS = {"full_attention", "sliding_attention", "attention"}


def serve(model: Any, dtype: torch.dtype = torch.float32, *, head_dtype: torch.dtype | None = None) -> Policy:
    """The fastest policy that gives the model's own results. The log says where it falls back."""
    # Try it at the precision of its weights, so that rounding hides as little as it can.
    plain = Policy(model, dtype=narrowest(model))
    head = _measure_head(plain)
    if head is None:
        logger.info("This model's output layer is not a plain linear one, so its logits are computed whole.")
    fast = _flattened(dataclasses.replace(plain, head=head or Head(None)), plain, dtype)
    return dataclasses.replace(fast, head=dataclasses.replace(fast.head, dtype=head_dtype or fast.dtype))


def serve_scorer(model: Any, dtype: torch.dtype = torch.float32) -> Scorer:
    plain = Scorer(model, dtype=narrowest(model))
    return _flattened(plain, plain, dtype, None if plain.token_head else "it is an encoder")


def _flattened(network: N, plain: N, dtype: torch.dtype, obstacle: str | None = None) -> N:
    obstacle = obstacle or _obstacle(network.model) or _disagreement(dataclasses.replace(network, flat=True), plain)
    config = network.model.config.get_text_config()
    if (rope := getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        limit = rope.get("original_max_position_embeddings", config.max_position_embeddings)
        logger.warning(
            f"This model's rotary scaling switches for a whole micro-batch once a row passes {limit:,} tokens. "
            "Keep rows within that, or results will depend on how they are batched."
        )
    if obstacle:
        name = network.model.config.model_type
        logger.info(f"This {name} model takes the padded path, which is slower but gives the same results: {obstacle}.")
    network = dataclasses.replace(network, flat=not obstacle)
    if network.flat and llama.fits(network.model):
        network = dataclasses.replace(network, lean=not _disagreement(dataclasses.replace(network, lean=True), plain))
    return dataclasses.replace(network, dtype=network.dtype if dtype == torch.float32 else dtype)


def narrowest(model: nn.Module) -> torch.dtype:
    dtypes = {weight.dtype for weight in model.parameters()}
    return next((dtype for dtype in (torch.bfloat16, torch.float16) if dtype in dtypes), torch.float32)


def _obstacle(model: Any) -> str | None:
    """What rules flat tokens out, also where a short trial would not show it."""
    config = model.config.get_text_config()
    if unserved := set(getattr(config, "layer_types", None) or ()) - _SERVED_LAYERS:
        return f"it has {' and '.join(sorted(unserved))} layers"
    if getattr(model, "_is_stateful", False) or any(isinstance(module, nn.Conv1d) for module in model.modules()):
        return "it carries a state from token to token"
    if getattr(config, "attention_chunk_size", None) or getattr(config, "index_topk", None):
        return "its attention is chunked or sparse"
    return None


def _disagreement(flat: Network, plain: Network) -> str | None:
    """Score a small tree, with a shared prefix, flat and plainly."""
    draw = np.random.default_rng(0)
    vocabulary = flat.model.config.get_text_config().vocab_size
    shared, start = draw.integers(vocabulary, size=LEAST_SHARED + 3), 2
    texts = [np.concatenate([shared[:length], draw.integers(vocabulary, size=4)]) for length in (None, None, start)]
    sequences = [Sequence.of(text, np.arange(len(text)) > start) for text in texts]
    try:
        with flat.running(learn=False):
            prefix = flat.prefix(sequences[0].tokens[:start])
            if not prefix.layers:
                return "it has attention code of its own"
            got = flat.score(sequences, prefix)[0]
    except attention.Unservable as error:
        return str(error)
    except Exception as error:
        return f"it fails on flat tokens with {error!r}"
    with plain.running(learn=False), attention.using(flat.model, "eager"):
        expected = plain.score(sequences)[0]
    # Rounding moves a few tokens, as when it tips a router. A wrong layout moves most of them.
    gap = (got - expected).abs().quantile(0.75).item()
    # A model that gives NaN does so on either path.
    return (
        f"flat tokens move its log-probs by {gap:.1e}"
        if gap > (1e-3 if flat.dtype == torch.float32 else 0.25)
        else None
    )


def _measure_head(plain: Policy) -> Head | None:
    """Put known numbers in place of the output layer's, and see what the model makes of them."""
    output_layer = plain.model.get_output_embeddings()
    linears = [module for module in output_layer.modules() if type(module) is nn.Linear] if output_layer else []
    known = torch.tensor([2.0**-20, 2.0**40, -30.0, -3.0, 0.5, 7.0], device=plain.device)
    called = []

    def replace(linear: nn.Linear, _: Any, output: torch.Tensor) -> torch.Tensor:
        called.append(linear)
        return known[torch.arange(output.shape[-1], device=known.device) % len(known)].expand(output.shape).clone()

    # Eager attention, since the model may not be on its device yet.
    with plain.running(learn=False), attention.using(plain.model, "eager"), plain.autocast(), ExitStack() as hooks:
        for linear in linears:
            hooks.enter_context(linear.register_forward_hook(replace))
        ids = torch.zeros((1, 2), dtype=torch.long, device=plain.device)
        try:
            logits = plain.model(input_ids=ids, attention_mask=ids + 1, use_cache=False).logits[0, -1].float()
        except RuntimeError:  # an adapter's inner layer does not take these numbers
            return None
    if len(called) != 1 or len(logits) != called[0].out_features or len(logits) < len(known):
        return None
    scale = (logits[0] / known[0]).item()
    softcap = logits[1].item() if logits[1] < scale * known[1] / 2 else None
    expected = torch.tanh(known * scale / softcap) * softcap if softcap else known * scale
    fits = torch.allclose(logits, expected[torch.arange(len(logits)) % len(known)], rtol=1e-4, atol=0)
    return Head(called[0], plain.dtype, scale, softcap) if fits else None
