"""Reading a checkpoint's weights back into a live model, and the fingerprint that says whether it is the same model.

Release 0.2.0 trained some multimodal checkpoints as their text-only class, which names the weights differently and has
no vision tower. Such checkpoints still resume.
"""

import re
import zlib
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel

from abreast.errors import InputError
from abreast.model.introspection import base_model, has_adapter, is_multimodal
from abreast.model.saving import TRAINED_FILE, VALUE_HEAD_FILE, tensor_names

_SHARD_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors")
# Random at each start, and without effect on what the model computes then.
_UNFINGERPRINTED_MODULES = {"lora_A", "lora_embedding_B", "original_module", "v_head"}
_FINGERPRINT_SAMPLE = 251  # the most values read from each weight


@torch.no_grad()
def restore_weights(
    model: PreTrainedModel, folder: Path, files: Collection[str], shard_like: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """Copy what `write_model` saved as `restorable` into the model's own tensors, which the optimizer holds.

    `files` are the names in the folder that may be read. `shard_like(weight, value)` cuts out this rank's part.
    """
    if TRAINED_FILE in files:
        weight_files = [TRAINED_FILE]
    else:
        weight_files = [file for file in files if _SHARD_FILE.fullmatch(file) or file == VALUE_HEAD_FILE]
    saved_names = {folder / file: tensor_names(folder / file) for file in weight_files}
    renames = text_only_renames(model, [name for names in saved_names.values() for name in names])
    state_dict = model.state_dict(keep_vars=True)
    restored = set()
    for path, names in saved_names.items():
        for name in names:
            # Mapped anew for each, so that the pages of those that have been read do not stay in this process.
            with safe_open(path, "pt") as tensors:
                value = tensors.get_tensor(name)
            weight = state_dict.get(renames.get(name, name))
            if weight is None or weight.shape != value.shape:
                raise InputError(
                    f"{path} holds {name} {list(value.shape)}, which this model lacks. Use the same model."
                )
            weight.copy_(shard_like(weight, value))
            restored.add(weight)
    required = set(renames.values() or state_dict)  # text never changes a tower, which the text-only class lacks
    for name, weight in model.named_parameters():
        if weight.requires_grad and weight not in restored and name in required:
            raise InputError(f"{folder} lacks the weight {name}. Use the same model.")


class Fingerprint(NamedTuple):
    """Checksums that tell one model from another: of all its weights, and of those that its text-only class has."""

    whole: str
    text_only: str


def fingerprint(model: PreTrainedModel, weights: Iterable[tuple[str, Tensor]]) -> Fingerprint:
    """From evenly spaced values of each of the model's named `weights`."""
    text_names = set(_text_only_names(model).values())
    crc = text_crc = 0
    for name, weight in weights:
        if _UNFINGERPRINTED_MODULES.intersection(name.split(".")):
            continue
        values = weight.detach().flatten()
        sample = values[:: len(values) // _FINGERPRINT_SAMPLE + 1].float().cpu().numpy().tobytes()
        crc = zlib.crc32(sample, crc)
        if name in text_names or not text_names:
            text_crc = zlib.crc32(sample, text_crc)
    return Fingerprint(f"{crc:08x}", f"{text_crc:08x}")


def text_only_renames(model: PreTrainedModel, saved_names: Collection[str]) -> dict[str, str]:
    """From the text-only class's names to the model's, if `saved_names` are that class's. Otherwise empty."""
    renames = _text_only_names(model)
    if all(name in renames for name in saved_names) and any(renames[name] != name for name in saved_names):
        return renames
    return {}


def _text_only_names(model: PreTrainedModel) -> dict[str, str]:
    """From each weight's name in the text-only class to its name in this model. Empty if this one is text-only."""
    base, root = base_model(model), "base_model.model." if has_adapter(model) else ""
    if not is_multimodal(base) or not base.can_generate():
        return {}
    paths = {module: name for name, module in base.named_modules()}
    decoder = base.get_decoder()
    text_modules = {"model": getattr(decoder, "model", decoder), "lm_head": base.get_output_embeddings()}
    prefixes = {f"{root}{paths[module]}.": f"{root}{name}." for name, module in text_modules.items() if module in paths}
    prefixes["v_head."] = "v_head."
    return {
        text_prefix + name.removeprefix(prefix): name
        for name in model.state_dict(keep_vars=True)
        for prefix, text_prefix in prefixes.items()
        if name.startswith(prefix)
    }
