"""A language model with a value head, as PPO scripts know it."""

import copy
import os
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import nn

from abreast.data.keys import seeded
from abreast.errors import InputError
from abreast.model import blocks, loading, weights


class ValueHead(nn.Module):
    def __init__(self, width: int, dropout: float | None) -> None:
        super().__init__()
        self.dropout, self.summary = nn.Dropout(dropout or 0.0), nn.Linear(width, 1)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.summary(self.dropout(hidden).to(self.summary.weight.dtype))


class AutoModelForCausalLMWithValueHead(nn.Module):
    """Calling it gives `(logits, loss, values)`.

    The head is a part of `pretrained_model`, so that whatever trains, moves or copies that model takes it along.
    """

    def __init__(
        self,
        pretrained_model: Any,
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
        with seeded(0, torch.device("cpu")):
            head = ValueHead(pretrained_model.get_output_embeddings().weight.shape[1], summary_dropout_prob)
            if v_head_init_strategy:
                nn.init.normal_(head.summary.weight, std=v_head_initializer_range)
                nn.init.zeros_(head.summary.bias)
        pretrained_model.v_head = head.to(pretrained_model.device).train(pretrained_model.training)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *, peft_config: Any = None, **options: Any) -> Self:
        """Load a model, or wrap one. A value head that was saved with it is loaded too."""
        source = pretrained_model_name_or_path
        names = ("summary_dropout_prob", "v_head_init_strategy", "v_head_initializer_range")
        head_options = {name: options.pop(name) for name in names if name in options}
        model = cls(loading.add_adapter(loading.load_model(source, options), peft_config), **head_options)
        if not isinstance(source, str | os.PathLike):
            return model
        # TRL kept the head in the model's own file.
        if file := loading.find_file(source, weights.VALUE_HEAD, options) or loading.find_file(
            source, "model.safetensors", options
        ):
            with safe_open(file, "pt") as stored:
                saved = {name: stored.get_tensor(name) for name in stored.keys() if name.startswith("v_head.")}  # noqa: SIM118
            model.pretrained_model.load_state_dict(saved, strict=False)
        return model

    @property
    def v_head(self) -> ValueHead:
        return self.pretrained_model.v_head

    @property
    def config(self) -> Any:
        return self.pretrained_model.config

    @property
    def is_peft_model(self) -> bool:
        return loading.has_adapter(self.pretrained_model)

    def forward(self, input_ids: torch.Tensor | None = None, **inputs: Any) -> tuple[torch.Tensor, Any, torch.Tensor]:
        output = self.pretrained_model(input_ids=input_ids, **{**inputs, "output_hidden_states": True})
        return output.logits.float(), output.loss, self.v_head(output.hidden_states[-1])[..., 0]

    def generate(self, *inputs: Any, **options: Any) -> Any:
        """The model's own `generate`. It takes the `top_k=0.0` and `min_length=-1` of early scripts."""
        if options.get("top_k") is not None:
            options["top_k"] = int(options["top_k"])
        return self.pretrained_model.generate(*inputs, **options)

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """The folder also loads as a plain language model."""
        weights.save(self.pretrained_model, None, Path(save_directory))


def create_reference_model(model: Any, num_shared_layers: int | None = None, pattern: str | None = None) -> Any:
    """A frozen copy. Weights before layer `num_shared_layers` are frozen in `model` too, and shared with it."""
    if num_shared_layers is not None:
        names = [name for name, _ in model.named_parameters()]
        layers = [name for name, module in model.named_modules() if module in blocks.of(model)[num_shared_layers:][:1]]
        mark = pattern.format(layer=num_shared_layers) if pattern else f"{layers[0]}." if layers else None
        first = next((place for place, name in enumerate(names) if mark and mark in name), None)
        if first is None:
            raise InputError(f"num_shared_layers={num_shared_layers} is refused: the model has no such layer.")
        for name in names[:first]:
            model.get_parameter(name).requires_grad_(False)
    frozen = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
    return copy.deepcopy(model, frozen).requires_grad_(False).eval()
