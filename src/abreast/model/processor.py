"""The files of a multimodal model's processor. Training on text needs none, but the saved model does to take images.

They are copied as they are, since building a processor may need packages that training does not.
"""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

from transformers import PreTrainedTokenizerBase, ProcessorMixin

_TEMPLATE = "chat_template.json"
FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json", _TEMPLATE)


def keep(tokenizer: PreTrainedTokenizerBase, find: Callable[[str], str | Path | None]) -> None:
    """Note the files on the tokenizer, which is saved wherever the model is. `find` gives a file's path."""
    files = {name: Path(path).read_bytes() for name in FILES if (path := find(name))}
    if _TEMPLATE in files and not tokenizer.chat_template:
        tokenizer.chat_template = json.loads(files[_TEMPLATE])["chat_template"]
    tokenizer.abreast_processor = files, tokenizer.chat_template


def keep_given(tokenizer: PreTrainedTokenizerBase, processor: ProcessorMixin) -> None:
    tokenizer.chat_template = tokenizer.chat_template or processor.chat_template
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        if isinstance(processor.chat_template, str) and processor.chat_template != tokenizer.chat_template:
            (Path(folder) / _TEMPLATE).write_text(json.dumps({"chat_template": processor.chat_template}))
        keep(tokenizer, lambda name: next(Path(folder).glob(name), None))


def save(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    files, template = getattr(tokenizer, "abreast_processor", ({}, None))
    for name, content in files.items():
        # The processor would prefer its old template to the one that the model was trained on.
        if name != _TEMPLATE or template == tokenizer.chat_template:
            (folder / name).write_bytes(content)
