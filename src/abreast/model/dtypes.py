"""Mixed precision: trained weights are float32, unless `pure_bf16` is set, and products take the compute dtype."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from abreast.errors import InputError
from abreast.log import logger
from abreast.model.introspection import has_custom_forward
from abreast.model.kernels import Forwards

EXPERT_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")  # each [expert, rows, columns], as transformers names them
GROUPED_MM_ALIGNMENT = 8  # the kernel needs rows that are multiples of 16 bytes
_DITHER_STEPS = 49_471, 37_345  # of 65,536: they spread thresholds evenly along rows and columns


def narrowest_dtype(model: nn.Module) -> torch.dtype:
    """The least precise floating-point dtype among the model's weights."""
    dtypes = {weight.dtype for weight in model.parameters()}
    return next((dtype for dtype in (torch.bfloat16, torch.float16) if dtype in dtypes), torch.float32)


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which the tensor would be multiplied now."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def trained_weights(model: nn.Module) -> list[nn.Parameter]:
    if trained := [weight for weight in model.parameters() if weight.requires_grad]:
        return trained
    raise InputError("The model has no weight with requires_grad. Load an adapter with is_trainable=True.")


def upcast_trained_weights(model: nn.Module) -> None:
    """Keep trained weights in float32: in 16 bits, an update under a 500th of a weight is rounded away."""
    trained = trained_weights(model)
    if dtype := next((weight.dtype for weight in trained if weight.element_size() < 4), None):
        logger.info(f"Trained weights are kept in float32, not {str(dtype).removeprefix('torch.')}.")
    upcast_weights(model, trained)


def upcast_weights(model: nn.Module, weights: list[nn.Parameter]) -> None:
    """Cast some of the model's weights to float32.

    If others stay narrower, hooks cast the inputs and outputs of the modules that changed, so the model still runs.
    """
    old_dtypes = {weight: weight.dtype for weight in weights if weight.element_size() < 4}
    for weight in old_dtypes:
        weight.data = weight.data.float()
    if any(weight.element_size() < 4 for weight in model.parameters()):
        _cast_around(model, old_dtypes)


def downcast_weights(model: nn.Module, weights: list[nn.Parameter]) -> None:
    """Cast some of the model's weights to bfloat16, with the same hooks if others keep another dtype."""
    old_dtypes = {weight: weight.dtype for weight in weights if weight.dtype != torch.bfloat16}
    for weight in weights:
        weight.data = weight.data.bfloat16().contiguous()  # the optimizer updates it through a flat view
    if any(weight.is_floating_point() and weight.dtype != torch.bfloat16 for weight in model.parameters()):
        _cast_around(model, old_dtypes)


def _cast_around(model: nn.Module, old_dtypes: dict[nn.Parameter, torch.dtype]) -> None:
    """The modules whose weights have changed dtype take and give tensors of the old one."""
    for module in model.modules():
        changed = [weight for weight in module.parameters(recurse=False) if weight in old_dtypes]
        if changed:
            module.register_forward_pre_hook(_cast_inputs)
            module.register_forward_hook(functools.partial(_cast_output, old_dtypes[changed[0]]))


def _cast_inputs(module: nn.Module, inputs: object) -> object:
    # Not simply to float32: FSDP2 narrows all weights while the module runs.
    widest = max(module.parameters(recurse=False), key=Tensor.element_size)
    return _cast_floats(inputs, widest.dtype)


def _cast_output(dtype: torch.dtype, module: nn.Module, inputs: object, output: object) -> object:
    return _cast_floats(output, dtype)


def _cast_floats(nested: object, dtype: torch.dtype) -> object:
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, nested)


def expert_forwards(model: nn.Module, dtype: torch.dtype, *, decode: bool) -> Forwards:
    """Forwards that run a mixture's experts in `dtype`, since autocast does not cover grouped products.

    With `decode`, a trained weight is cast once for all tokens, as in `kernels.decoding`.
    """
    cast_once = functools.cache(lambda weight: weight.to(dtype))

    def cast(weight: Tensor) -> Tensor:
        if weight.element_size() < 2 or any(size % GROUPED_MM_ALIGNMENT for size in weight.shape[1:]):
            return weight
        return cast_once(weight) if decode and weight.requires_grad else weight.to(dtype)

    def forward(module: nn.Module, *args: object, **kwargs: object) -> object:
        return type(module).forward(_CastExperts(module, cast), *args, **kwargs)

    return {module: functools.partial(forward, module) for module in model.modules() if _is_grouped_experts(module)}


def _is_grouped_experts(module: nn.Module) -> bool:
    # `is_transposed` marks the classes that transformers runs with grouped products.
    grouped = "is_transposed" in vars(module) and isinstance(getattr(module, "down_proj", None), Tensor)
    return grouped and not has_custom_forward(module)


class _CastExperts:
    """A proxy for the module during one forward pass. Its weights cannot be swapped: an adapter may compute them."""

    def __init__(self, module: nn.Module, cast: Callable[[Tensor], Tensor]) -> None:
        self._module = module
        for name in EXPERT_WEIGHTS:
            if isinstance(weight := getattr(module, name, None), Tensor):
                setattr(self, name, cast(weight))

    def __getattr__(self, name: str) -> object:
        return getattr(self._module, name)


def dithered(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight.to(dtype)`, but from float32 to bf16 with `dither`."""
    if (weight.dtype, dtype) != (torch.float32, torch.bfloat16) or not weight.dim():
        return weight.to(dtype)
    matrix = weight.detach().clone(memory_format=torch.contiguous_format).view(-1, weight.shape[-1])
    return dither(matrix).to(dtype).view(weight.shape)


def dither(weight: Tensor) -> Tensor:
    """Round a float32 matrix to bf16's grid in place, up or down by a fixed pattern, so that it is right on average.

    A base often lies on that grid, so rounding to the nearest would erase a young adapter, and any small update.
    """
    rows, columns = (torch.arange(size, dtype=torch.int32, device=weight.device) for size in weight.shape)
    thresholds = (rows[:, None] * _DITHER_STEPS[0] + columns * _DITHER_STEPS[1]).bitwise_and_(0xFFFF)
    weight.view(torch.int32).add_(thresholds).bitwise_and_(~0xFFFF)
    return weight
