"""The policy's weights as a checkpoint would hold them, with any adapter merged in. The model is never changed."""

import copy
import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import revert_weight_conversion

from abreast.errors import InputError
from abreast.model import shell

Named = Iterator[tuple[str, torch.Tensor]]


def exported(model: Any, dtype: torch.dtype, *, tied_head: bool = False) -> Named:
    """Matrices come in `dtype`, and a tied output layer only with `tied_head`. One block's copies exist at a time."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if getattr(base, "hf_quantizer", None):
        raise InputError("use_vllm is refused for a quantized model, whose weights the server could not load.")
    head = _tied_head(base)
    skipped = {getattr(base, "v_head", None), None if tied_head else head}
    for _, block in itertools.groupby(_tensors(base, "", skipped), lambda named: _block(named[0])):
        # transformers renames, fuses or splits some weights as it loads them.
        for name, tensor in revert_weight_conversion(base, dict(block)).items():
            yield name, tensor.to(dtype if tensor.ndim > 1 and tensor.is_floating_point() else tensor.dtype)


def _tensors(module: Any, prefix: str, skipped: set[Any]) -> Named:
    if module in skipped:
        return
    with shell.loaded(module):
        module = _merged(module)
        unsaved = module._non_persistent_buffers_set
        buffers = (named for named in module.named_buffers(recurse=False) if named[0] not in unsaved)
        for name, tensor in (*module.named_parameters(recurse=False), *buffers):
            yield prefix + name, tensor.detach()
        for name, child in module.named_children():
            yield from _tensors(child, f"{prefix}{name}.", skipped)


@torch.no_grad()
def _merged(module: Any) -> Any:
    """A copy takes the adapter. Merging and unmerging in place would round the base a little further each time."""
    if hasattr(module, "unload_and_optionally_merge_module"):
        return _merged(copy.deepcopy(module).float().unload_and_optionally_merge_module(True, False, None))
    if hasattr(module, "merge") and hasattr(module, "get_base_layer"):
        module = copy.deepcopy(module).float()
        module.merge()
        return module.get_base_layer()
    return module


def _tied_head(base: Any) -> nn.Module | None:
    """The output layer, where the server makes it of the embeddings."""
    if not getattr(base.config, "tie_word_embeddings", False):
        return None
    head = base.get_output_embeddings()
    output, embeddings = (_merged(module).weight for module in (head, base.get_input_embeddings()))
    if output is not embeddings and not torch.equal(output.float(), embeddings.float()):
        raise InputError(
            "use_vllm is refused: the server ties this model's output layer to its embeddings, and the adapter trains "
            "them apart. Leave both out of the adapter."
        )
    return head if getattr(head, "bias", None) is None else None


def _block(name: str) -> str:
    found = re.match(r".*?\.\d+\.", name)
    return found[0] if found else ""
