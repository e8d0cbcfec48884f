"""A model's weights on disk, in the files that `from_pretrained` and peft read."""

import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from abreast.errors import InputError
from abreast.model.loading import has_adapter

VALUE_HEAD = "v_head.safetensors"


def save(model: Any, tokenizer: Any, folder: Path, *, by_own_names: bool = False) -> None:
    """With `by_own_names`, tensors keep the names they have in memory, which `restore` needs."""
    _mend_generation_config(model)
    tensors = model.state_dict()
    # A file of its own, so that the rest loads as a plain model or adapter.
    value_head = {name: tensors.pop(name) for name in list(tensors) if name.startswith("v_head.")}
    options = {} if has_adapter(model) else {"save_original_format": not by_own_names, "state_dict": tensors}
    model.save_pretrained(folder, **options)
    if value_head:
        save_file(value_head, folder / VALUE_HEAD)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def restore(model: Any, folder: Path) -> None:
    """Copy saved weights into the model's own tensors, which the optimizer holds."""
    if has_adapter(model):
        import peft

        name = model.active_adapter
        saved = load_file(folder / ("" if name == "default" else name) / "adapter_model.safetensors")
        peft.set_peft_model_state_dict(model, saved, name)
        if (folder / VALUE_HEAD).exists():
            model.load_state_dict(load_file(folder / VALUE_HEAD), strict=False)
        return
    tensors, filled = model.state_dict(), set()
    for file in (*folder.glob("model*.safetensors"), *folder.glob(VALUE_HEAD)):
        for name, tensor in load_file(file).items():
            if name not in tensors or tensors[name].shape != tensor.shape:
                raise InputError(
                    f"{file} holds {name} {list(tensor.shape)}, which this model lacks. Use the same model."
                )
            filled.add(tensors[name].copy_(tensor).data_ptr())
    for name, weight in model.named_parameters():
        if weight.requires_grad and weight.data_ptr() not in filled:
            raise InputError(f"{folder} lacks the weight {name}. Use the same model.")


def fingerprint(tensors: Iterable[torch.Tensor]) -> str:
    """Tells one set of weights from another, from a sample of each tensor."""
    checksum = 0
    for tensor in tensors:
        flat = tensor.detach().flatten()
        checksum = zlib.crc32(flat[:: len(flat) // 251 + 1].float().cpu().numpy().tobytes(), checksum)
    return f"{checksum:08x}"


def _mend_generation_config(model: Any) -> None:
    """transformers loads sampling settings that lack `do_sample`, but then refuses to save them."""
    try:
        if config := getattr(model, "generation_config", None):
            config.validate(strict=True)
    except ValueError:
        model.generation_config.do_sample = True
