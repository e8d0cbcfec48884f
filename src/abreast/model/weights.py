"""A model's weights on disk, in the files that `from_pretrained` and peft read."""

import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from abreast.errors import InputError
from abreast.log import logger
from abreast.model.loading import has_adapter

VALUE_HEAD = "v_head.safetensors"
TRAINED = "trained.safetensors"
# Random at each start, and without effect on what the model computes then.
_IDLE = ("lora_A", "lora_embedding_B", "original_module", "v_head")


def save(model: Any, tokenizer: Any, folder: Path, *, restorable: bool = False) -> None:
    """With `restorable`, every trained weight is stored by the name it has in memory, which `restore` needs."""
    _mend_generation_config(model)
    tensors = model.state_dict()
    # A file of its own, so that the rest loads as a plain model or adapter.
    value_head = {name: tensors.pop(name) for name in list(tensors) if name.startswith("v_head.")}
    options = {} if has_adapter(model) else {"save_original_format": not restorable, "state_dict": tensors}
    model.save_pretrained(folder, **options)
    if value_head:
        save_file(value_head, folder / VALUE_HEAD)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if has_adapter(model) or getattr(model, "_hf_peft_config_loaded", False):
        trained = {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}
        outside = [name for name in trained if not {*model.peft_config, "v_head"} & set(name.split("."))]
        if restorable or outside:
            save_file(trained, folder / TRAINED)
        if outside and not restorable:
            logger.warning(
                f"{outside[0]} is trained but is not part of the adapter, so peft will not load it. "
                f"It is saved in {folder / TRAINED}. To have it in the adapter, list it in modules_to_save."
            )


@torch.no_grad()
def restore(model: Any, folder: Path, fit: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> None:
    """Copy saved weights into the model's own tensors, which the optimizer holds. `fit` cuts out a rank's part."""
    tensors, filled = model.state_dict(keep_vars=True), set()
    for file in [*folder.glob(TRAINED)] or [*folder.glob("model*.safetensors"), *folder.glob(VALUE_HEAD)]:
        for name, tensor in load_file(file).items():
            if name not in tensors or tensors[name].shape != tensor.shape:
                raise InputError(
                    f"{file} holds {name} {list(tensor.shape)}, which this model lacks. Use the same model."
                )
            tensors[name].copy_(fit(tensors[name], tensor))
            filled.add(tensors[name])
    for name, weight in model.named_parameters():
        if weight.requires_grad and weight not in filled:
            raise InputError(f"{folder} lacks the weight {name}. Use the same model.")


def fingerprint(weights: Iterable[tuple[str, torch.Tensor]]) -> str:
    """Tells one model's named weights from another's, by a sample of each."""
    checksum = 0
    for name, weight in weights:
        if not set(name.split(".")) & set(_IDLE) and not weight.is_meta:
            flat = weight.detach().flatten()
            checksum = zlib.crc32(flat[:: len(flat) // 251 + 1].float().cpu().numpy().tobytes(), checksum)
    return f"{checksum:08x}"


def _mend_generation_config(model: Any) -> None:
    """transformers loads sampling settings that lack `do_sample`, but then refuses to save them."""
    try:
        if config := getattr(model, "generation_config", None):
            config.validate(strict=True)
    except ValueError:
        logger.warning("The model's generation config has sampling settings, so it is saved with do_sample=True.")
        model.generation_config.do_sample = True
