"""The helpers with which scripts prepare rows and `datasets` objects, under TRL's names.

No trainer needs them: each reads these formats as they are.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import datasets
import numpy as np
import pyarrow as pa

from abreast.data.answers import PAIR
from abreast.data.fields import Message, Messages, shared_length, text_parts
from abreast.data.sft import pack_best_fit
from abreast.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

Example = dict[str, Any]  # a row, whose columns are the user's
Tools = list[dict[str, object] | Callable[..., object]]
D = TypeVar("D", datasets.Dataset, datasets.DatasetDict, datasets.IterableDataset, datasets.IterableDatasetDict)

_ANSWERS = ("completion", *PAIR)
_CONVERSATIONS = ("messages", "prompt", *_ANSWERS)
_FORMATS = (
    ("messages",),
    ("prompt",),
    ("prompt", "completion"),
    ("prompt", "completion", "label"),
    ("prompt", *PAIR),
    PAIR,
)
_SHAREGPT_KEYS = {"from": "role", "value": "content"}


# Conversations


def is_conversational(example: Mapping[str, object]) -> bool:
    """Whether any of `messages`, `prompt`, `completion`, `chosen` and `rejected` is a list of messages."""
    return any(_is_list_of_dicts(example.get(name), "role") for name in _CONVERSATIONS)


def is_conversational_from_value(example: Mapping[str, object]) -> bool:
    """Whether the row has ShareGPT's `conversations`, in which each message has `from` and `value`."""
    return _is_list_of_dicts(example.get("conversations"), *_SHAREGPT_KEYS)


def maybe_convert_to_chatml(example: Example) -> Example:
    """Rename `conversations` to `messages`, and each message's `from` and `value` to `role` and `content`.

    It changes `example` itself and returns it, which is how `Dataset.map` learns that a column is gone.
    """
    if "conversations" in example:
        example["messages"] = example.pop("conversations")
    for name in _CONVERSATIONS:
        if _is_list_of_dicts(example.get(name)):
            example[name] = [
                {_SHAREGPT_KEYS.get(key, key): value for key, value in message.items()} for message in example[name]
            ]
    return example


def apply_chat_template(
    example: Example,
    processing_class: "PreTrainedTokenizerBase | ProcessorMixin",
    tools: Tools | None = None,
    **template_kwargs: object,
) -> Example:
    """Render a row's conversations as text. `messages` becomes `text`, and the others keep their names.

    The prompt's text and an answer's add up to the whole conversation's. `label` is kept, and no other column.
    """
    columns = {name for name in (*_CONVERSATIONS, "label") if name in example}
    if columns not in map(set, _FORMATS):
        formats = "; ".join(", ".join(names) for names in _FORMATS)
        raise KeyError(f"The row has the columns {sorted(columns)}, but needs one of these sets: {formats}.")
    options = {"tools": tools or None, **template_kwargs, **(example.get("chat_template_kwargs") or {})}

    def render(messages: Messages, **switches: Any) -> str:
        return str(processing_class.apply_chat_template(messages, tokenize=False, **switches, **options))

    if "messages" in columns:
        return {"text": render(example["messages"])}
    if "prompt" not in columns:
        return {name: render(example[name]) for name in PAIR}
    prompt = example["prompt"]
    role = prompt[-1]["role"]
    if role not in ("user", "tool", "assistant"):
        raise InputError(f"The prompt ends with the role {role!r}. End it with a turn of user, tool or assistant.")
    opening = render(prompt, add_generation_prompt=role != "assistant", continue_final_message=role == "assistant")
    wholes = {name: render(prompt + example[name]) for name in _ANSWERS if name in columns}
    # A generation prompt may hold more than an answer starts with, such as an opening <think>.
    length = min((shared_length(opening, whole) for whole in wholes.values()), default=len(opening))
    label = {"label": example["label"]} if "label" in columns else {}
    return {"prompt": opening[:length], **{name: whole[length:] for name, whole in wholes.items()}, **label}


def maybe_apply_chat_template(
    example: Example,
    processing_class: "PreTrainedTokenizerBase | ProcessorMixin",
    tools: Tools | None = None,
    **template_kwargs: object,
) -> Example:
    """`apply_chat_template` for a conversational row. Any other is returned as it is."""
    if not is_conversational(example):
        return example
    return apply_chat_template(example, processing_class, tools, **template_kwargs)


def prepare_multimodal_messages(messages: Messages, images: Sequence[object] | None = None) -> Messages:
    """Return new messages whose content is a list of parts, as a processor takes them, with `images` put in.

    The images go before the first plain text of the user, or into the parts `{"type": "image"}` that have none.
    """
    images = list(images or ())
    unplaced = [{"type": "image"} for _ in images]
    prepared: Messages = []
    for message in messages:
        role, content = message["role"], message.get("content")
        if role not in ("system", "user", "assistant", "tool"):
            raise InputError(f"A message has the role {role!r}. Use system, user, assistant or tool.")
        if isinstance(content, str):
            content = text_parts(content)
            if role == "user":
                content, unplaced = unplaced + content, []
        prepared.append(message | {"content": [dict(part) for part in content]} if content else dict(message))

    parts: list[Message] = [part for turn in prepared if turn["role"] != "tool" for part in turn.get("content") or ()]
    places = [part for part in parts if part["type"] == "image" and "image" not in part]
    if len(places) != len(images):
        raise InputError(f"The messages have places for {len(places)} images, but {len(images)} were given.")
    for place, image in zip(places, images, strict=True):
        place["image"] = image
    return prepared


def _is_list_of_dicts(value: object, *keys: str) -> bool:
    """Whether it is a list that starts with a dict that has these keys."""
    return isinstance(value, list) and any(isinstance(first, dict) and first.keys() >= set(keys) for first in value[:1])


# Preferences


def extract_prompt(example: Mapping[str, Any]) -> Example:
    """Return `prompt`, `chosen` and `rejected`, where the prompt is the text or messages that both start with."""
    chosen, rejected = example["chosen"], example["rejected"]
    length = shared_length(chosen, rejected)
    # Neither answer is left empty, and a space stays with the word that follows it, as in a token.
    if length and (length in (len(chosen), len(rejected)) or chosen[length - 1] == " "):
        length -= 1
    return {"prompt": chosen[:length], "chosen": chosen[length:], "rejected": rejected[length:]}


def maybe_extract_prompt(example: Example) -> Example:
    """`extract_prompt` for a pair that has no prompt of its answers' kind. Any other row is returned as it is."""
    if not all(name in example for name in PAIR):
        return example
    kinds = {_is_list_of_dicts(example.get(name), "role") for name in ("prompt", "chosen")}
    return example if "prompt" in example and len(kinds) == 1 else extract_prompt(example)


def unpair_preference_dataset(dataset: D, **map_kwargs: object) -> D:
    """Make each pair two rows with `completion` and `label`. Other columns are kept in both.

    Of each batch of `Dataset.map`, which takes `map_kwargs`, the chosen answers come first.
    """
    return dataset.map(_unpair, batched=True, remove_columns=get_dataset_column_names(dataset), **map_kwargs)


def maybe_unpair_preference_dataset(dataset: D, num_proc: int | None = None, desc: str | None = None) -> D:
    """`unpair_preference_dataset` for a data set of pairs. Any other is returned as it is."""
    if not set(PAIR) <= set(get_dataset_column_names(dataset)):
        return dataset
    given = {name: value for name, value in {"num_proc": num_proc, "desc": desc}.items() if value is not None}
    return unpair_preference_dataset(dataset, **given)  # a stream's `map` takes neither


def get_dataset_column_names(dataset: D) -> list[str]:
    """The columns of a data set or of its first split. A stream that does not know them gives its first row's."""
    split = next(iter(dataset.values())) if isinstance(dataset, dict) else dataset
    return split.column_names or list(next(iter(split), ()))


def _unpair(batch: Mapping[str, list[object]]) -> dict[str, Sequence[object]]:
    chosen, rejected = batch["chosen"], batch["rejected"]
    others = {name: 2 * batch[name] for name in batch if name not in PAIR}
    return others | {"completion": chosen + rejected, "label": [True] * len(chosen) + [False] * len(rejected)}


# Packing


def pack_dataset(
    dataset: D, seq_length: int, strategy: str = "bfd", map_kwargs: Mapping[str, object] | None = None
) -> D:
    """Pack rows into rows of at most `seq_length` tokens. Every column is a list with a value for each token.

    Args:
        strategy: "bfd" truncates a longer row, and "bfd_split" splits it. Both put the longest first into the fullest
            row that has room, and add the column `seq_lengths`. "wrapped" joins all rows, and cuts them evenly.
        map_kwargs: For `Dataset.map`. Each of its batches is packed by itself.
    """
    if strategy not in ("bfd", "bfd_split", "wrapped"):
        raise InputError(f"strategy={strategy!r} is refused. Use one of 'bfd', 'bfd_split', 'wrapped'.")
    if seq_length < 1:
        raise InputError(f"seq_length={seq_length!r} is refused. Use a whole number of at least 1.")
    if isinstance(dataset, dict):
        splits = {name: pack_dataset(split, seq_length, strategy, map_kwargs) for name, split in dataset.items()}
        return type(dataset)(splits)

    settings = {"seq_length": seq_length, "strategy": strategy}
    packed = dataset.with_format("arrow").map(_pack_table, batched=True, fn_kwargs=settings, **(map_kwargs or {}))
    if isinstance(dataset, datasets.IterableDataset):  # it has no public way to read its format
        return packed.with_format(dataset._formatting and dataset._formatting.format_type)
    old = dataset.format
    columns = old["columns"] + [name for name in packed.column_names if name not in dataset.column_names]
    return packed.with_format(old["type"], columns, old["output_all_columns"], **old["format_kwargs"])


def _pack_table(table: pa.Table, seq_length: int, strategy: str) -> pa.Table:
    if "seq_lengths" in table.column_names:
        raise InputError("The data set has 'seq_lengths', so it is packed already.")
    columns = {name: table[name].combine_chunks() for name in table.column_names}
    rows = _plan_rows(_token_counts(columns), seq_length, strategy)
    positions = np.concatenate([np.arange(0), *(np.arange(span.start, span.stop) for row in rows for span in row)])
    seq_lengths = [[len(span) for span in row] for row in rows]
    offsets = [0, *itertools.accumulate(map(sum, seq_lengths))]
    packed = {name: type(old).from_arrays(offsets, old.flatten().take(positions)) for name, old in columns.items()}
    if strategy != "wrapped":
        packed["seq_lengths"] = pa.array(seq_lengths, pa.list_(pa.int32()))
    return pa.table(packed)


def _token_counts(columns: Mapping[str, pa.Array]) -> list[int]:
    """Each row's number of tokens, on which all columns must agree."""
    counts = {}
    for name, column in columns.items():
        if not isinstance(column, pa.ListArray | pa.LargeListArray):
            raise TypeError(f"The column {name!r} holds {column.type}, but only lists can be packed. Remove it.")
        counts[name] = column.value_lengths().fill_null(0).to_pylist()
    first, *others = counts
    if uneven := [name for name in others if counts[name] != counts[first]]:
        raise InputError(f"In some row, {uneven[0]!r} and {first!r} differ in length. Each needs a value per token.")
    return counts[first]


def _plan_rows(counts: list[int], seq_length: int, strategy: str) -> Sequence[Sequence[range]]:
    """The spans that make up each packed row, as positions among all rows' tokens."""
    bounds = [0, sum(counts)] if strategy == "wrapped" else [0, *itertools.accumulate(counts)]
    spans = [range(start, stop) for start, stop in itertools.pairwise(bounds)]
    if strategy == "bfd":
        spans = [span[:seq_length] for span in spans]
    pieces = [span[start : start + seq_length] for span in spans for start in range(0, len(span), seq_length)]
    if strategy == "wrapped":
        return [[piece] for piece in pieces]
    return pack_best_fit(pieces, seq_length)  # type: ignore[arg-type, return-value]  # it reads only their lengths
