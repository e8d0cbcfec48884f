"""What a transformers model has and can do, read from its modules and its config. Nothing here changes a model."""

from typing import TYPE_CHECKING, TypeGuard

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

if TYPE_CHECKING:
    from peft import PeftModel

_TOWER_NAMES = ("vision_tower", "visual", "vision_model", "vision_encoder", "image_tower")
_TEXT_NAMES = ("language_model", "text_model")


def has_adapter(model: nn.Module) -> "TypeGuard[PeftModel]":
    return hasattr(model, "get_base_model")


def base_model(model: PreTrainedModel) -> PreTrainedModel:
    """The transformers model inside peft's wrapper, or the model itself. Its layers still hold the adapter."""
    return model.get_base_model() if has_adapter(model) else model


def saves_adapter(model: nn.Module) -> bool:
    """Whether `save_pretrained` writes only an adapter, which peft or transformers itself has added."""
    return has_adapter(model) or getattr(model, "_hf_peft_config_loaded", False)


def is_multimodal(model: PreTrainedModel) -> bool:
    return model.config.get_text_config() is not model.config


def tower_owner(model: nn.Module) -> nn.Module | None:
    """The module that holds a vision tower and the decoder, and joins the two. None if there is no tower."""
    for module in model.modules():
        if not module._modules.keys().isdisjoint(_TOWER_NAMES) and not module._modules.keys().isdisjoint(_TEXT_NAMES):
            return module
    return None


def find_towers(model: nn.Module) -> list[nn.Module]:
    """The modules that text never reaches: the vision tower, its projector, and any others, such as for audio."""
    owner = tower_owner(model)
    children = owner.named_children() if owner else ()
    return [child for name, child in children if name not in (*_TEXT_NAMES, "lm_head", "score", "v_head")]


def text_modules(model: nn.Module) -> list[nn.Module]:
    """All modules but the towers', which always run their own code."""
    in_towers = {module for tower in find_towers(model) for module in tower.modules()}
    return [module for module in model.modules() if module not in in_towers]


def vocab_size(model: PreTrainedModel) -> int:
    """The number of rows in the token embedding."""
    weight = model.get_input_embeddings().weight
    assert isinstance(weight, Tensor)
    return weight.shape[0]


def layer_size(config: PreTrainedConfig, *names: str) -> int:
    """The largest that any of these settings is in any layer, or 0. Some models give each layer its own."""
    configs = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    values = [getattr(layer, name, None) or 0 for layer in configs for name in names]
    return max(max(value) if isinstance(value, list | tuple) else value for value in values)


def state_shape(config: PreTrainedConfig) -> tuple[int, int, int]:
    """The heads, key width and value width of a recurrent layer's state. Zeros for a model without one."""
    return (
        layer_size(config, "linear_num_value_heads", "linear_num_heads", "mamba_n_heads", "mamba_num_heads"),
        layer_size(config, "linear_key_head_dim", "linear_head_dim", "mamba_d_state", "ssm_state_size"),
        layer_size(config, "linear_value_head_dim", "linear_head_dim", "mamba_d_head", "mamba_head_dim"),
    )


def context_limit(model: PreTrainedModel, max_length: int | None = None) -> int | None:
    """The most tokens, up to `max_length`, that the model takes. Rotary positions set no limit; learned ones do."""
    config = model.config.get_text_config()
    is_rotary = getattr(config, "rope_parameters", None)
    max_positions = None if is_rotary else getattr(config, "max_position_embeddings", None)
    return min((limit for limit in (max_positions, max_length) if limit and limit > 0), default=None)


def has_dropout(model: nn.Module) -> bool:
    """Whether training mode may draw random numbers, in a dropout module or by a rate that a layer holds."""
    for module in model.modules():
        rates = [rate for name, rate in vars(module).items() if "drop" in name or "jitter" in name]
        if isinstance(module, nn.Dropout):
            rates.append(module.p)
        if any(isinstance(rate, float) and rate > 0 for rate in rates):
            return True
    return False


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks, such as decoder layers: the units of checkpointing, compiling, fusing and sharding.

    A tower's are left out. It runs as often as a rank has images, so its blocks cannot have collectives of their own.
    """
    modules = text_modules(model)
    blocks: list[nn.Module] = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
    if blocks:
        return blocks
    class_names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    return [module for module in modules if type(module).__name__ in class_names]


def has_custom_forward(module: nn.Module) -> bool:
    """Whether this instance's `forward` has been replaced."""
    return "forward" in vars(module)


def is_unmodified(module: nn.Module) -> bool:
    """Whether calling the module runs its class's forward and nothing else, so that a fused kernel may bypass it."""
    # transformers leaves hooks of its own, which only collect outputs.
    return _hook_packages(module) <= {"transformers"} and not has_custom_forward(module)


def has_user_hooks(module: nn.Module) -> bool:
    return bool(_hook_packages(module) - {"transformers", "abreast"})


def _hook_packages(module: nn.Module) -> set[str]:
    registries = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    hooks = (getattr(hook, "func", hook) for registry in registries for hook in registry.values())
    return {str(getattr(hook, "__module__", "")).partition(".")[0] for hook in hooks}
