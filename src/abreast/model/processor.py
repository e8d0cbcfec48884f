"""Building a vision model's processor from its files, without the parts for video and audio.

Those parts may need packages, such as torchvision, that images do not.
"""

import copy
import inspect
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

import transformers
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from abreast.errors import InputError

_PASS_ONE = "Load the model's processor, and pass it as processing_class."
_UNUSED_PARTS = ("video_processor", "feature_extractor")


def build_processor(files: Mapping[str, bytes], tokenizer: PreTrainedTokenizerBase, model_type: str) -> ProcessorMixin:
    """`files` are the contents of the processor's JSON files, by name."""
    names = "preprocessor_config.json", "processor_config.json"
    if not any(name in files for name in names):
        raise InputError(f"it has an image, but the model comes without a processor. {_PASS_ONE}")
    image_settings, settings = (json.loads(files.get(name, "{}")) for name in names)
    name = settings.get("processor_class") or image_settings.get("processor_class")
    name = name or PROCESSOR_MAPPING_NAMES.get(model_type) or ""
    if not hasattr(transformers, name):
        raise InputError(f"it has an image, but transformers has no processor for {model_type}. {_PASS_ONE}")
    try:
        return _build(getattr(transformers, name), files, settings, tokenizer)
    except ImportError as error:
        reason = " ".join(str(error).split()).partition(". ")[0]
        raise InputError(f"it has an image, whose processor lacks a package: {reason}. Install it.") from None


def _build(
    own_class: type[ProcessorMixin],
    files: Mapping[str, bytes],
    settings: Mapping[str, object],
    tokenizer: PreTrainedTokenizerBase,
) -> ProcessorMixin:
    def check_part(self: ProcessorMixin, part: str, value: object) -> None:
        if part not in _UNUSED_PARTS:
            own_class.check_argument_for_proper_class(self, part, value)

    accepted = inspect.signature(own_class.__init__).parameters
    arguments = {name: value for name, value in settings.items() if name in accepted}
    arguments |= dict.fromkeys(own_class.get_attributes())
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        arguments["image_processor"] = transformers.AutoImageProcessor.from_pretrained(folder)
    arguments["tokenizer"] = copy.deepcopy(tokenizer)
    arguments["chat_template"] = json.loads(files.get("chat_template.json", "{}")).get("chat_template")
    return type(own_class.__name__, (own_class,), {"check_argument_for_proper_class": check_part})(**arguments)
