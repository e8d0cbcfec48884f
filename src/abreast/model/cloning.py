"""Giving a model another's chat template, with the tokens that it needs."""

import itertools
from typing import TypeVar, cast

from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from abreast.model.introspection import vocab_size

M = TypeVar("M", bound=PreTrainedModel)
T = TypeVar("T", bound=PreTrainedTokenizerBase)


def clone_chat_template(
    model: M, tokenizer: T, source_tokenizer_path: str, resize_to_multiple_of: int | None = 64
) -> tuple[M, T, list[int]]:
    """Give `tokenizer` the source's chat template, added tokens and EOS, and fit the model's embeddings to it.

    Both are changed in place, and returned with the ids of the new tokens. Those include a placeholder for each row
    that rounds the embeddings up to `resize_to_multiple_of`.
    """
    source, known = AutoTokenizer.from_pretrained(source_tokenizer_path), tokenizer.get_vocab()
    tokenizer.chat_template = source.get_chat_template()
    tokenizer.add_tokens([token for token in source.added_tokens_decoder.values() if token.content not in known])
    tokenizer.eos_token = source.eos_token
    model.config.get_text_config().eos_token_id = tokenizer.eos_token_id
    if model.can_generate():
        model.generation_config.eos_token_id = cast(int, tokenizer.eos_token_id)

    model.resize_token_embeddings(len(tokenizer), resize_to_multiple_of)
    taken = tokenizer.get_vocab()
    unused = (name for number in itertools.count() if (name := f"<extra_id_{number}>") not in taken)
    tokenizer.add_tokens(list(itertools.islice(unused, vocab_size(model) - len(tokenizer))))
    return model, tokenizer, sorted(index for token, index in tokenizer.get_vocab().items() if token not in known)
