"""Loading and saving the tokenizer, together with the files of a multimodal model's processor.

Training on text needs no processor, but the saved model does to take images. Its files are copied as they are, since
building a processor may need packages that training does not. One is built only at the first image.
"""

import copy
import functools
import json
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from abreast.data.image_reader import ImageReader
from abreast.data.pixels import Opener
from abreast.errors import InputError
from abreast.model.introspection import find_towers, has_adapter, is_multimodal
from abreast.model.loading import LoadOptions, find_file, load_saved_tokenizer
from abreast.model.processor import build_processor

_PROCESSOR_TEMPLATE = "chat_template.json"
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    _PROCESSOR_TEMPLATE,
)


def load_tokenizer(
    processing_class: object, source: object, model: PreTrainedModel, options: LoadOptions
) -> PreTrainedTokenizerBase:
    """The user's tokenizer or processor's tokenizer, or else the one saved with the model.

    `source` is what the user passed as the model: its name, its path or the model itself.
    """
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    if processing_class is None:
        processing_class = load_saved_tokenizer(_tokenizer_name(name, model, options), options)
    tokenizer = processing_class
    if isinstance(processing_class, ProcessorMixin):
        tokenizer = getattr(processing_class, "tokenizer", None)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise InputError(f"processing_class is a {type(processing_class).__name__}. Pass a transformers tokenizer.")
    if isinstance(processing_class, ProcessorMixin):
        _attach_processor(tokenizer, processing_class)
    elif is_multimodal(model):
        _attach_processor_files(tokenizer, functools.partial(_find_processor_file, name, model, options))
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def attach_image_reader(
    tokenizer: PreTrainedTokenizerBase, processing_class: object, model: PreTrainedModel, opener: Opener | None
) -> None:
    """Let every `Encoder` of this tokenizer read images, if the model has a tower. Without an `opener`, none does."""
    vars(tokenizer).pop("abreast_images", None)
    if opener is None or not find_towers(model):
        return
    load: Callable[[], ProcessorMixin]
    if isinstance(processing_class, ProcessorMixin):
        load = functools.partial(copy.deepcopy, processing_class)  # its tokenizer will serve another thread
    else:
        files, _ = getattr(tokenizer, "abreast_processor", ({}, None))
        load = functools.partial(build_processor, files, tokenizer, model.config.model_type)
    tokenizer.abreast_images = ImageReader(load, opener)


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    files, loaded_template = getattr(tokenizer, "abreast_processor", ({}, None))
    for name, content in files.items():
        # The processor would prefer its old template to the one that the model was trained on.
        if name != _PROCESSOR_TEMPLATE or loaded_template == tokenizer.chat_template:
            (folder / name).write_bytes(content)


def _tokenizer_name(name: str | None, model: PreTrainedModel, options: LoadOptions) -> str:
    # An adapter's folder may have a tokenizer of its own, while the model's name is its base's.
    if name and find_file(name, "tokenizer_config.json", options):
        return name
    if not model.config.name_or_path:
        raise InputError("The model was not loaded by name, so its tokenizer is unknown. Pass processing_class.")
    return model.config.name_or_path


def _find_processor_file(name: str | None, model: PreTrainedModel, options: LoadOptions, file_name: str) -> str | None:
    """Look where the model was loaded from, and then where its adapter's base was."""
    if name is not None:
        file = find_file(name, file_name, options)
        if file or not has_adapter(model):
            return file
    with suppress(OSError, ValueError):  # a loaded model's name may be empty, or lead nowhere
        return find_file(model.config.name_or_path or "", file_name, {**options, "revision": None, "subfolder": ""})
    return None


def _attach_processor(tokenizer: PreTrainedTokenizerBase, processor: ProcessorMixin) -> None:
    template = processor.chat_template
    tokenizer.chat_template = tokenizer.chat_template or template
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        if isinstance(template, str) and template != tokenizer.chat_template:
            Path(folder, _PROCESSOR_TEMPLATE).write_text(json.dumps({"chat_template": template}))
        _attach_processor_files(tokenizer, lambda name: next(Path(folder).glob(name), None))


def _attach_processor_files(tokenizer: PreTrainedTokenizerBase, find: Callable[[str], str | Path | None]) -> None:
    """Store the files' contents on the tokenizer, which is saved wherever the model is. `find` gives a file's path."""
    files = {name: Path(path).read_bytes() for name in PROCESSOR_FILES if (path := find(name))}
    if _PROCESSOR_TEMPLATE in files and not tokenizer.chat_template:
        tokenizer.chat_template = json.loads(files[_PROCESSOR_TEMPLATE])["chat_template"]
    tokenizer.abreast_processor = files, tokenizer.chat_template
