"""Which fast paths a model can take. They are tried against its own padded forward pass, not looked up by name."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from abreast.data.plan import MIN_SHARED_PREFIX
from abreast.data.sample import Sample
from abreast.log import logger
from abreast.model.attention import UnsupportedAttentionError, use_attention
from abreast.model.dtypes import narrowest_dtype
from abreast.model.head import Head
from abreast.model.introspection import find_blocks
from abreast.model.kernels.check import UNSUPPORTED_ERRORS, raise_if_fault
from abreast.model.mixers import mixer_forwards, unserved_layer
from abreast.model.network import Network, Policy, Scorer

N = TypeVar("N", bound=Network)
_Keywords = dict[str, Tensor]

_PACKABLE_LAYER_TYPES = {
    *("attention", "full_attention", "sliding_attention", "chunked_attention", "indexed_attention"),
    *("linear_attention", "conv", "hybrid", "mlp", "moe"),
}
_PREFIX_LENGTH = 2  # tokens that all of the probe's samples start with
# A fast path may differ by this many times the effect of rounding, within these bounds in nats.
_TOLERANCE_FACTOR, _MIN_TOLERANCE, _MAX_TOLERANCE = 2.0, 1e-3, 0.4
# A gradient may differ by this many times the effect of rounding, or by this share of itself.
_GRADIENT_FACTOR, _MIN_GRADIENT_TOLERANCE = 4.0, 0.01
_MAX_GRADIENT_BLOCKS = 6  # whose weights a backward pass holds, where a model is otherwise streamed
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


def probe_policy(
    model: PreTrainedModel, dtype: torch.dtype = torch.float32, *, head_dtype: torch.dtype | None = None
) -> Policy:
    """The fastest policy that gives the model's own results, computing in `dtype`. A warning names each fallback."""
    # Try it at the precision of its weights, so that rounding hides as little as it can.
    plain = Policy(model, dtype=narrowest_dtype(model))
    head = _infer_head(plain)
    if head is None:
        logger.warning("This model's output layer is not a plain linear one, so its logits are computed whole.")
        head = Head(None)
    policy = _choose_path(replace(plain, head=head), plain, dtype)
    return replace(policy, head=replace(head, dtype=head_dtype or policy.dtype))


def probe_scorer(model: PreTrainedModel, dtype: torch.dtype = torch.float32) -> Scorer:
    """As `probe_policy`, for a reward model."""
    plain = Scorer(model, dtype=narrowest_dtype(model))
    return _choose_path(plain, plain, dtype)


def _choose_path(network: N, plain: N, dtype: torch.dtype) -> N:
    """`network`, packed and fused as far as it then agrees with `plain`."""
    model, model_type = network.model, network.model.config.model_type
    if dtype == torch.float32:
        dtype = network.dtype
    _warn_of_dynamic_rope(model)

    packed = replace(network, packed=True)
    if not (reason := _why_not_packable(network)):
        baseline = _compute_baseline(plain)
        reason = _find_mismatch(packed, baseline)
    if reason:
        logger.warning(
            f"This {model_type} model takes the padded path, which is slower but gives the same results: {reason}."
        )
        return replace(network, dtype=dtype)
    implementation = model.config.get_text_config()._attn_implementation
    logger.info(
        f"This {model_type} model takes the fast path: packed tokens and shared prompts, "
        f"with abreast's attention in place of attn_implementation={implementation!r}."
    )

    if reason := _find_mismatch(replace(packed, fused=True), baseline):
        logger.warning(f"This {model_type} model keeps its own blocks, which are slower. With fused ones, {reason}.")
    fastest = replace(packed, fused=not reason, dtype=dtype)
    if dtype != network.dtype and network.device.type == "cuda":
        # A kernel's check at first use waits for the device, so it takes place here and not in the first micro-batch.
        _find_mismatch(fastest, baseline)
    return fastest


def _warn_of_dynamic_rope(model: PreTrainedModel) -> None:
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope"):
        limit = rope.get("original_max_position_embeddings", config.max_position_embeddings)
        logger.warning(
            f"This model's rotary scaling switches for a whole micro-batch once a row passes {limit:,} tokens. "
            "Keep rows within that, or results will depend on how they are batched."
        )


def _why_not_packable(network: Network) -> str | None:
    """What rules packing out, even if the probe's short samples would not show it."""
    model, config = network.model, network.model.config.get_text_config()
    if isinstance(network, Scorer) and not network.is_decoder:
        return "it is an encoder"
    layer_types = set(getattr(config, "layer_types", None) or ())
    if unknown := layer_types - _PACKABLE_LAYER_TYPES:
        return f"it has {' and '.join(sorted(unknown))} layers"
    # Text never reaches a vision or audio tower, so their convolutions do not count.
    if layer := unserved_layer(model.get_decoder()):
        return f"its {type(layer).__name__} layers mix tokens in a way of their own"
    carries_state = getattr(model, "_is_stateful", False) or "linear_attention" in layer_types
    if carries_state and not mixer_forwards(model):
        return "it carries a state from token to token"
    is_chunked = getattr(config, "attention_chunk_size", None) and not layer_types
    if is_chunked or getattr(config, "index_topk", None):
        return "its attention is chunked or sparse"
    return None


def _infer_head(plain: Policy) -> Head | None:
    """Find the output layer, its scale and its soft cap, or None if the model does anything else to its logits.

    It replaces the layer's output with known numbers, and sees what the model makes of them.
    """
    output_embeddings = plain.model.get_output_embeddings()
    modules = output_embeddings.modules() if output_embeddings else ()
    layers = [module for module in modules if type(module) is nn.Linear]
    # The first is so small that it shows the scale, and the second so large that it shows the cap.
    known = torch.tensor([2.0**-20, 2.0**40, -30.0, -3.0, 0.5, 7.0], device=plain.device)
    called = []

    def replace_output(layer: nn.Linear, _: object, output: Tensor) -> Tensor:
        called.append(layer)
        if layer.out_features < max(other.out_features for other in layers):
            return output  # an adapter's inner layer, whose successor may not take float32
        return known[torch.arange(output.shape[-1], device=known.device) % len(known)].expand(output.shape).clone()

    # Eager attention, since the model may not be on its device yet.
    with plain.running(learn=False), use_attention(plain.model, "eager"), plain.autocast(), ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(replace_output))
        input_ids = torch.zeros((1, 2), dtype=torch.long, device=plain.device)
        output = plain.model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False)
        logits = output.logits[0, -1].float()
    if len(called) != 1 or len(logits) != called[0].out_features or len(logits) < len(known):
        return None
    scale = (logits[0] / known[0]).item()
    softcap = logits[1].item() if logits[1] < scale * known[1] / 2 else None
    expected = torch.tanh(known * scale / softcap) * softcap if softcap else known * scale
    if not torch.allclose(logits, expected[torch.arange(len(logits)) % len(known)], rtol=1e-4, atol=0):
        return None
    return Head(called[0], plain.dtype, scale, softcap)


# The comparison


class _Result(NamedTuple):
    """The scores at the samples' loss positions, and their sum's gradient, [position, hidden], as `_trace` takes it."""

    scores: Tensor
    gradient: Tensor | None


@dataclass(frozen=True)
class _Baseline:
    """The model's own result, and how far a fast path's may be from it."""

    samples: list[Sample]
    result: _Result
    tolerance: float
    gradient_tolerance: float


def _compute_baseline(plain: Network) -> _Baseline:
    """Two padded passes with eager attention: one as it is, and one with every layer's output off by a rounding."""
    samples = _create_samples(plain.model.config.get_text_config().vocab_size)
    precision = _PrecisionMode()
    with use_attention(plain.model, "eager"), precision:
        try:
            result = _run(plain, samples, learn=True)
        except UNSUPPORTED_ERRORS as error:  # a reference or a reward model need not have a backward pass
            raise_if_fault(error)
            result = _run(plain, samples, learn=False)
        perturbed = functools.partial(_perturb_outputs, epsilon=max(precision.epsilon, _matmul_epsilon(plain.device)))
        rounded = _run(plain, samples, learn=result.gradient is not None, context=perturbed)
    tolerance = min(max(_TOLERANCE_FACTOR * _distance(rounded.scores, result.scores), _MIN_TOLERANCE), _MAX_TOLERANCE)
    gradient_tolerance = max(_GRADIENT_FACTOR * _gradient_distance(rounded, result), _MIN_GRADIENT_TOLERANCE)
    return _Baseline(samples, result, tolerance, gradient_tolerance)


def _find_mismatch(packed: Network, baseline: _Baseline) -> str | None:
    """Why the network, run after a shared prefix, does not give the baseline's result. None if it does."""
    expected = baseline.result
    try:
        result = _run(packed, baseline.samples, learn=expected.gradient is not None)
    except UnsupportedAttentionError as error:
        return str(error)
    except UNSUPPORTED_ERRORS as error:
        raise_if_fault(error)
        return f"packed tokens raise {error!r}"
    if (expected.scores.isfinite() & ~result.scores.isfinite()).any():
        return "packed tokens give scores that are not finite"
    distance = _distance(result.scores, expected.scores)
    if distance > baseline.tolerance:
        return f"packed tokens give scores that are off by {distance:.1e}, where {baseline.tolerance:.1e} is allowed"
    distance, tolerance = _gradient_distance(result, expected), baseline.gradient_tolerance
    if distance > tolerance:
        return f"packed tokens give a gradient that is off by {distance:.0%}, where {tolerance:.0%} is allowed"
    return None


def _create_samples(vocab_size: int) -> list[Sample]:
    """A small tree. Over a third of its loss positions lie on later branches, so a fault there shows in `_distance`."""
    rng = np.random.default_rng(0)
    shared = rng.integers(vocab_size, size=MIN_SHARED_PREFIX + 3)
    branches = [(shared, 4), (shared, 12), (shared[:_PREFIX_LENGTH], 12)]
    sequences = [np.concatenate([start, rng.integers(vocab_size, size=length)]) for start, length in branches]
    return [Sample.of(tokens, np.arange(len(tokens)) > _PREFIX_LENGTH) for tokens in sequences]


def _run(
    network: Network,
    samples: list[Sample],
    *,
    learn: bool,
    context: Callable[[nn.Module], AbstractContextManager[object]] = nullcontext,
) -> _Result:
    """Score the samples inside `context(model)`, after their shared prefix if the network is packed."""
    length = max(map(len, samples))
    with (
        _frozen(network.model),
        network.running(learn=learn),
        context(network.model),
        _trace(network, length) as shifts,
    ):
        prefix = network.prefix(samples[0].tokens[:_PREFIX_LENGTH]) if network.packed else None
        if prefix and not prefix.layers:
            raise UnsupportedAttentionError("it has no attention, or attention code of its own")
        outputs = network.score(samples, prefix)
        scores = outputs.values if isinstance(network, Scorer) else outputs.log_probs
        if not scores.requires_grad:
            return _Result(scores, None)
        scores.sum().backward()
        if prefix:
            torch.autograd.backward(*prefix.gradients())
    return _Result(scores.detach(), shifts[0].grad if shifts else None)


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    """No weight gets a gradient, which there may be no room for, and no hook on a weight fires."""
    with ExitStack() as stack:
        for weight in model.parameters():
            if weight.requires_grad:
                stack.callback(weight.requires_grad_(False).requires_grad_)
        yield


@contextmanager
def _trace(network: Network, length: int) -> Iterator[list[Tensor]]:
    """Add zeros, [position, hidden], to a block's input. They are in the list once it has run, and get a gradient.

    From that block on, the model has every type of layer. At the prefix's positions, which have no loss, all of the
    gradient has come through keys, values and states.
    """
    shifts: list[Tensor] = []
    blocks = find_blocks(network.model.get_decoder())
    layer_types = getattr(network.model.config.get_text_config(), "layer_types", None) or [None]
    count = min(1 + max(map(layer_types[::-1].index, layer_types)), _MAX_GRADIENT_BLOCKS)

    def shift(_: nn.Module, args: tuple[Tensor, ...], kwargs: _Keywords) -> tuple[tuple[Tensor, ...], _Keywords] | None:
        if not args:
            return None
        hidden = args[0]
        if not shifts:
            shifts.append(hidden.new_zeros(length, hidden.shape[-1], dtype=torch.float32).requires_grad_())
        positions = kwargs.get("abreast_positions", slice(hidden.shape[-2]))
        return (hidden + shifts[0][positions].to(hidden.dtype), *args[1:]), kwargs

    with ExitStack() as hooks:
        for block in blocks[-count:][:1]:
            hooks.enter_context(block.register_forward_pre_hook(shift, with_kwargs=True))
        yield shifts


def _gradient_distance(actual: _Result, expected: _Result) -> float:
    """The difference as a share of the gradient: over the prefix, or the upper quartile over positions if greater."""
    if expected.gradient is None or not expected.gradient.isfinite().all():
        return 0.0
    gradient = torch.zeros_like(expected.gradient) if actual.gradient is None else actual.gradient
    errors, sizes = (gradient - expected.gradient).norm(dim=1).nan_to_num(torch.inf), expected.gradient.norm(dim=1)
    floor = 1e-3 * sizes.max() + torch.finfo(sizes.dtype).tiny
    in_prefix = errors[:_PREFIX_LENGTH].norm() / (sizes[:_PREFIX_LENGTH].norm() + floor)
    return max(in_prefix.item(), (errors / (sizes + floor)).quantile(0.75, interpolation="lower").item())


def _distance(actual: Tensor, expected: Tensor) -> float:
    """The upper quartile of the differences. Rounding moves a few tokens far, as when it tips a router."""
    differences = (actual - expected).abs()
    differences = differences[differences.isfinite()]
    return differences.quantile(0.75).item() if len(differences) else 0.0


class _PrecisionMode(TorchFunctionMode):
    """Records the `epsilon` of the coarsest dtype in a pass, which a quantised layer or an engine may choose itself.

    It also takes attention's products in float32, as fused kernels do. Eager attention would round them.
    """

    epsilon = torch.finfo(torch.float32).eps

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if function in _MATMULS and not kwargs:
            left, right = args
            if isinstance(left, Tensor) and isinstance(right, Tensor) and left.ndim == right.ndim == 4:
                with torch.autocast(left.device.type, enabled=False):
                    return function(left.float(), right.float())
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.dtype in (torch.bfloat16, torch.float16):
            self.epsilon = max(self.epsilon, torch.finfo(result.dtype).eps)
        return result


def _matmul_epsilon(device: torch.device) -> float:
    """The precision of a float32 product. It is measured, since flags and the environment can each turn TF32 on."""
    numbers = torch.linspace(1, 2, 2**16, dtype=torch.float32, device=device).view(256, 256)
    identity = torch.eye(256, dtype=torch.float32, device=device)
    return 2 * (numbers @ identity - numbers).abs().max().item()


@contextmanager
def _perturb_outputs(model: nn.Module, epsilon: float) -> Iterator[None]:
    """Multiply each number that a leaf module puts out by a random factor within `epsilon` of 1."""
    generator = torch.Generator().manual_seed(0)

    def perturb(module: nn.Module, inputs: object, output: object) -> Tensor | None:
        if not (isinstance(output, Tensor) and output.is_floating_point()):
            return None
        factors = torch.empty(output.shape, dtype=torch.float32).uniform_(1 - epsilon, 1 + epsilon, generator=generator)
        return (output * factors.to(output.device)).to(output.dtype)

    with ExitStack() as hooks:
        for module in model.modules():
            if next(module.children(), None) is None:
                hooks.enter_context(module.register_forward_hook(perturb))
        yield
