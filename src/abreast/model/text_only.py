"""Release 0.2.0 trained some multimodal checkpoints as their text-only class, which names the weights differently."""

from collections.abc import Collection
from typing import Any

from abreast.model.loading import has_adapter


def names(model: Any) -> dict[str, str]:
    """From each weight's name in the text-only class to its name in this model. Empty where the model is text-only."""
    base = model.get_base_model() if has_adapter(model) else model
    if base.config.get_text_config() is base.config or not base.can_generate():
        return {}
    paths, start = {module: name for name, module in base.named_modules()}, "base_model.model." * has_adapter(model)
    decoder = base.get_decoder()
    parts = {"model": getattr(decoder, "model", decoder), "lm_head": base.get_output_embeddings()}
    prefixes = {f"{start}{paths[part]}.": f"{start}{name}." for name, part in parts.items() if part in paths}
    prefixes["v_head."] = "v_head."
    return {
        old + name.removeprefix(new): name
        for name in model.state_dict(keep_vars=True)
        for new, old in prefixes.items()
        if name.startswith(new)
    }


def renaming(model: Any, stored: Collection[str]) -> dict[str, str]:
    """`names`, if the `stored` ones are the text-only class's and not the model's own. Otherwise empty."""
    found = names(model)
    return found if all(name in found for name in stored) and any(found[name] != name for name in stored) else {}
