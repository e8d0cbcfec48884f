"""The config's changes to the tokenizer, and the model's to match."""

from pathlib import Path
from typing import Any

import transformers

from abreast.errors import InputError
from abreast.model import loading


def adapt(model: Any, tokenizer: Any, args: Any, peft_config: Any) -> None:
    """Apply those of `chat_template_path`, `eos_token` and `pad_token` that the config has."""
    path = getattr(args, "chat_template_path", None)
    if path and path.endswith((".jinja", ".j2")):
        if not Path(path).is_file():
            raise InputError(f"chat_template_path: there is no file {path}.")
        tokenizer.chat_template = Path(path).read_text(encoding="utf-8-sig")
    elif path:
        _borrow_template(model, tokenizer, path, peft_config is not None or loading.has_adapter(model))
    for name in ("eos_token", "pad_token"):
        if (token := getattr(args, name, None)) is not None:
            if token not in tokenizer.get_vocab():
                raise InputError(f"{name}={token!r} is not in the tokenizer's vocabulary. Choose a token that is.")
            setattr(tokenizer, name, token)
    loading.stop_tokens(model, tokenizer.eos_token_id)


def _borrow_template(model: Any, tokenizer: Any, source_name: str, with_adapter: bool) -> None:
    source, known = transformers.AutoTokenizer.from_pretrained(source_name), tokenizer.get_vocab()
    missing = [token for token in source.added_tokens_decoder.values() if token.content not in known]
    if missing and with_adapter:
        raise InputError(
            f"chat_template_path={source_name!r} brings new tokens, such as {missing[0].content!r}, whose embeddings "
            "an adapter would not train. Add them to the model first, or train without peft_config."
        )
    tokenizer.add_tokens(missing)
    tokenizer.chat_template, tokenizer.eos_token = source.get_chat_template(), source.eos_token
    if len(tokenizer) > loading.vocabulary(model):
        model.resize_token_embeddings(len(tokenizer), mean_resizing=model.device.type != "meta")
