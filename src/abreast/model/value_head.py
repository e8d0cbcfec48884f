"""A language model with a value head, and its frozen copy, under the names that PPO scripts use."""

import copy
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.generation.utils import GenerateOutput

from abreast.data.keys import fork_rng
from abreast.errors import InputError
from abreast.model.introspection import find_blocks, has_adapter
from abreast.model.loading import LoadOptions, add_adapter, find_file, load_model
from abreast.model.saving import VALUE_HEAD_FILE, save_model

if TYPE_CHECKING:
    from peft import PeftConfig

M = TypeVar("M", bound=nn.Module)

_HEAD_OPTIONS = ("summary_dropout_prob", "v_head_init_strategy", "v_head_initializer_range")


class ValueHead(nn.Module):
    """From [..., hidden] to [..., 1]."""

    def __init__(self, hidden_size: int, dropout: float | None) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout or 0.0)
        self.summary = nn.Linear(hidden_size, 1)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.summary(self.dropout(hidden).to(self.summary.weight.dtype))


class AutoModelForCausalLMWithValueHead(nn.Module):
    """Calling it gives `(logits, loss, values)`.

    The head is a part of `pretrained_model`, so that whatever trains, moves or copies that model takes it along.
    """

    def __init__(
        self,
        pretrained_model: PreTrainedModel,
        summary_dropout_prob: float | None = 0.1,
        v_head_init_strategy: str | None = None,
        v_head_initializer_range: float = 0.2,
    ) -> None:
        super().__init__()
        if v_head_init_strategy not in (None, "normal"):
            raise InputError(f"v_head_init_strategy={v_head_init_strategy!r} is refused. Use None or 'normal'.")
        self.pretrained_model = pretrained_model
        if hasattr(pretrained_model, "v_head"):
            return
        # Seeded, because scripts load the model before they seed, and the head must not differ from run to run.
        with fork_rng(0, torch.device("cpu")):
            head = ValueHead(pretrained_model.get_output_embeddings().weight.shape[1], summary_dropout_prob)
            if v_head_init_strategy:
                nn.init.normal_(head.summary.weight, std=v_head_initializer_range)
                nn.init.zeros_(head.summary.bias)
        pretrained_model.v_head = head.to(pretrained_model.device).train(pretrained_model.training)

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str] | PreTrainedModel,
        *,
        peft_config: "PeftConfig | None" = None,
        **options: Any,
    ) -> Self:
        """Load a model, or wrap one. A value head that was saved with it is loaded too."""
        source = pretrained_model_name_or_path
        head_options = {name: options.pop(name) for name in _HEAD_OPTIONS if name in options}
        model = cls(add_adapter(load_model(source, options), peft_config), **head_options)
        if isinstance(source, str | os.PathLike):
            model.pretrained_model.load_state_dict(_read_value_head(source, options), strict=False)
        return model

    @property
    def v_head(self) -> nn.Module:
        return self.pretrained_model.get_submodule("v_head")

    @property
    def config(self) -> PreTrainedConfig:
        return self.pretrained_model.config

    @property
    def is_peft_model(self) -> bool:
        return has_adapter(self.pretrained_model)

    def forward(self, input_ids: Tensor | None = None, **inputs: object) -> tuple[Tensor, Tensor | None, Tensor]:
        output = self.pretrained_model(input_ids=input_ids, **{**inputs, "output_hidden_states": True})
        return output.logits.float(), output.loss, self.v_head(output.hidden_states[-1])[..., 0]

    def generate(self, *inputs: Tensor, **options: Any) -> GenerateOutput | Tensor:
        """The model's own `generate`. It takes the `top_k=0.0` and `min_length=-1` of early scripts."""
        if options.get("top_k") is not None:
            options["top_k"] = int(options["top_k"])
        return self.pretrained_model.generate(*inputs, **options)  # type: ignore[operator]  # from a mixin

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """The folder also loads as a plain language model."""
        save_model(self.pretrained_model, None, Path(save_directory))


def _read_value_head(source: str | os.PathLike[str], options: LoadOptions) -> dict[str, Tensor]:
    """The head's saved weights, if any. TRL kept them in the model's own file."""
    file = find_file(source, VALUE_HEAD_FILE, options) or find_file(source, "model.safetensors", options)
    if not file:
        return {}
    with safe_open(file, "pt") as tensors:
        return {name: tensors.get_tensor(name) for name in tensors.keys() if name.startswith("v_head.")}  # noqa: SIM118


def create_reference_model(model: M, num_shared_layers: int | None = None, pattern: str | None = None) -> M:
    """A frozen copy. Weights before layer `num_shared_layers` are frozen in `model` too, and shared with it.

    `pattern` is a part of that layer's name, such as "transformer.h.{layer}". By default the layers are found.
    """
    if num_shared_layers is not None:
        for weight in _weights_before_layer(model, num_shared_layers, pattern):
            weight.requires_grad_(False)
    frozen = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
    return copy.deepcopy(model, memo=frozen).requires_grad_(False).eval()


def _weights_before_layer(model: nn.Module, layer: int, pattern: str | None) -> list[nn.Parameter]:
    blocks = find_blocks(model)[layer:]
    if pattern:
        layer_name = pattern.format(layer=layer)
    else:
        layer_name = next((f"{name}." for name, module in model.named_modules() if module in blocks[:1]), "")
    weights: list[nn.Parameter] = []
    for name, weight in model.named_parameters():
        if layer_name and layer_name in name:
            return weights
        weights.append(weight)
    raise InputError(f"num_shared_layers={layer} is refused: the model has no such layer.")
