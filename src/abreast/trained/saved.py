"""Finding the model in a run's folder and the base that it was trained from, and loading them for inference."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file
from transformers import BitsAndBytesConfig, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from abreast.checkpoint.directory import list_checkpoints
from abreast.errors import InputError, suggest
from abreast.log import logger
from abreast.model import loading
from abreast.model.loading import LoadOptions
from abreast.model.origin import ORIGIN_FILE, Origin, read_origin
from abreast.model.saving import TRAINED_FILE

Name = str | os.PathLike[str]

_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"


@dataclass(frozen=True)
class SavedModel:
    """A model or an adapter, on disk or on the hub.

    Attributes:
        options: For `from_pretrained`. For a QLoRA adapter they hold the quantisation that it was trained on.
        base_name: An adapter's base, or the model that a full model's run started from, if that is known.
    """

    name: str
    options: LoadOptions
    is_adapter: bool
    is_reward_model: bool
    base_name: str | None
    fallback_template: str | None = None  # the chat template, if its tokenizer has none

    @classmethod
    def find(cls, run: Name, options: LoadOptions | None = None) -> Self:
        """A run's folder gives its final model, or else its newest checkpoint. No weights are loaded."""
        name, options = os.fspath(run), dict(options or {})
        if not _is_model(name, options):
            name = _newest_checkpoint(Path(name))
        origin_file = loading.find_file(name, ORIGIN_FILE, options)
        origin = read_origin(Path(origin_file)) if origin_file else Origin()
        adapter = _read_json(name, _ADAPTER_CONFIG, options)
        if adapter is None:
            architectures = str((_read_json(name, _CONFIG, options) or {}).get("architectures"))
            return cls(name, options, False, "ForSequenceClassification" in architectures, origin.base_model)

        base_name = str(adapter.get("base_model_name_or_path") or "")
        if not _is_model(base_name, {**options, "revision": adapter.get("revision"), "subfolder": ""}):
            raise InputError(
                f"{name} is an adapter for {base_name!r}, and there is no model there. Work in the folder where it was "
                f"trained, or correct base_model_name_or_path in its {_ADAPTER_CONFIG}."
            )
        if origin.quantization_config:
            options.setdefault("quantization_config", BitsAndBytesConfig.from_dict(origin.quantization_config))
        return cls(name, options, True, adapter.get("task_type") == "SEQ_CLS", base_name)

    def find_base(self, name: Name | None = None) -> "SavedModel":
        """The model to compare with: `name`, or else the base, which is quantised as it is under the adapter."""
        own = ("revision", "subfolder") if name is None else ("revision", "subfolder", "quantization_config")
        options = {key: value for key, value in self.options.items() if key not in own}
        if name is None:
            name = self.base_name
            if not name or not _is_model(name, options):
                problem = f"was trained from {name}, and there is no model there" if name else "does not name its base"
                raise InputError(f"{self.name} {problem}. Give the model to compare with as base_model.")
            if self.is_adapter:
                options["revision"] = (_read_json(self.name, _ADAPTER_CONFIG, self.options) or {}).get("revision")
            elif Path(name).resolve() == Path(self.name).resolve():
                raise InputError(f"{self.name} was saved over its base. Give the model to compare with as base_model.")
        base = SavedModel.find(name, options)
        base.require_language_model()
        return replace(base, fallback_template=self.load_tokenizer().chat_template)

    def find_in_lineage(self, file_name: str) -> str | None:
        """The path of a file of this model's, or else of its base's, or of that one's base."""
        model, seen = self, set()
        with suppress(InputError):
            while model.name not in seen:
                if file := loading.find_file(model.name, file_name, model.options):
                    return file
                seen.add(model.name)
                model = model.find_base()
        return None

    def require_language_model(self) -> None:
        if self.is_reward_model:
            raise InputError(
                f"{self.name} is a reward model, which writes no text. To score with it, give it to eval as a reward."
            )

    def load(self, **defaults: object) -> PreTrainedModel:
        """The frozen model, with its adapter. `defaults` apply where `options` say nothing."""
        options = {**defaults, **self.options}
        load = loading.load_reward_model if self.is_reward_model else loading.load_model
        model = load(self.name, options)
        self.restore_weights_beside_adapter(model)
        if self.is_adapter and (file := loading.find_file(self.name, "generation_config.json", options)):
            model.get_base_model().generation_config = GenerationConfig.from_pretrained(Path(file).parent)  # type: ignore[operator]
        loading.keep_4bit_layers_differentiable(model)  # so that they compute as they did in training
        return model.requires_grad_(False).eval()

    def load_for_inference(self) -> PreTrainedModel:
        """On the accelerator in the dtype in which it is stored, or else on the CPU in float32."""
        device = torch.accelerator.current_accelerator(check_available=True)
        return self.load(dtype="auto", device_map=device.type) if device else self.load(dtype="float32")

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        has_own = not self.is_adapter or loading.find_file(self.name, "tokenizer_config.json", self.options)
        name = self.name if has_own else self.base_name or ""
        tokenizer = loading.load_saved_tokenizer(name, self.options if has_own else {**self.options, "revision": None})
        tokenizer.chat_template = tokenizer.chat_template or self.fallback_template
        return tokenizer

    def restore_weights_beside_adapter(self, model: PreTrainedModel) -> None:
        """A script may have trained weights that are not the adapter's, which peft does not load."""
        if self.is_adapter and (file := loading.find_file(self.name, TRAINED_FILE, self.options)):
            model.load_state_dict(load_file(file), strict=False)


def _is_model(name: Name, options: LoadOptions) -> bool:
    try:
        return bool(name) and any(loading.find_file(name, file, options) for file in (_CONFIG, _ADAPTER_CONFIG))
    except (OSError, ValueError):  # it is no folder, and the hub has no such name
        return False


def _newest_checkpoint(folder: Path) -> str:
    if checkpoints := list_checkpoints(folder):
        newest = checkpoints[max(checkpoints)]
        logger.warning(f"{folder} has no final model, so its newest checkpoint is used: {newest.name}.")
        return str(newest)
    remedy = "Give a run's output_dir, a checkpoint, a model's or an adapter's folder, or a name on the hub."
    siblings = (str(path) for path in folder.parent.glob("*") if path.is_dir() and path != folder)
    raise InputError(f"There is no model at {folder}. {remedy}{suggest(str(folder), siblings)}")


def _read_json(name: str, file_name: str, options: LoadOptions) -> dict[str, object] | None:
    if not (file := loading.find_file(name, file_name, options)):
        return None
    try:
        return dict(json.loads(Path(file).read_bytes()))
    except (ValueError, TypeError):
        raise InputError(f"{file} is damaged. Restore it, or use a checkpoint.") from None
