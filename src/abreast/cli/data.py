"""A job's rows for training and for evaluation: opened, mixed, split, and in the trainer's forms."""

import codecs
import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from abreast.cli.flags import sorting, values
from abreast.cli.flags.words import Given
from abreast.cli.job import Job
from abreast.cli.sources import Source, open_source
from abreast.data import columns
from abreast.data.files import Reading
from abreast.data.forms import Forms
from abreast.data.keys import key
from abreast.data.located import Located
from abreast.data.order import shuffled
from abreast.data.rows import Flow, Rows, joined
from abreast.errors import InputError, suggest


class Splits(NamedTuple):
    train: Rows | Flow | None
    test: Rows | Flow | None


def load(job: Job, wanted: Iterable[str] = ()) -> Splits:
    """`wanted` are columns that rewards ask for. Each split's first row is read, so that most mistakes show now."""
    forms = _forms(job, wanted)
    reading = Reading(_encoding(job), forms.columns.expected, "prompt" if job.method.generates else _text_field(job))
    splits = Splits(*(None if rows is None else rows.map(forms) for rows in _open(job, reading)))
    for rows in splits:
        list(itertools.islice(rows or (), 1))
    return splits


def _open(job: Job, reading: Reading) -> Splits:
    data, train = job.data, None
    opened = functools.partial(open_source, reading=reading, streaming=data.dataset_streaming)
    main = Source(data.dataset_name or "", data.dataset_config, split=data.dataset_train_split)
    if data.datasets:
        sources = [_entry(number, entry) for number, entry in enumerate(data.datasets)]
        train = _mixed(sources, [_selected(opened(source), source) for source in sources])
    elif data.dataset_name and (job.trains or data.test_split_size):
        train = opened(main)
    if data.test_split_size is not None:
        seed = job.config.get("data_seed")
        return _held_out(train, data.test_split_size, job.config.get("seed", 0) if seed is None else seed)
    if data.eval_dataset_name:
        return Splits(train, opened(Source(data.eval_dataset_name, split=data.dataset_test_split), lone=True))
    if job.evaluates and data.datasets:
        raise InputError("A mixture has no split to evaluate on. Add test_split_size or eval_dataset_name.")
    test = dataclasses.replace(main, split=data.dataset_test_split)
    return Splits(train, opened(test, lone=not job.trains) if job.evaluates else None)


def _forms(job: Job, wanted: Iterable[str]) -> Forms:
    text = _text_field(job)
    accepted = tuple((text,) if form == ("text",) else form for form in job.method.forms)
    names = columns.Columns(_mapping(job.data.columns or {}), columns.STANDARD.union(wanted, [text]))
    return Forms(accepted, names, job.data.as_chat, job.method.optional)


def _text_field(job: Job) -> str:
    return job.config.get("dataset_text_field", "text")


def _encoding(job: Job) -> str | None:
    try:
        if name := job.data.dataset_encoding:
            "".encode(codecs.lookup(name).name)  # only text encodings can
    except LookupError:
        raise InputError(f"--dataset_encoding {name} is unknown. Use a name such as cp1251 or shift_jis.") from None
    return name


def _mapping(given: dict[str, str] | list[str]) -> dict[str, str]:
    if isinstance(given, dict):
        return {str(new): str(old) for new, old in given.items()}
    mapping: dict[str, str] = {}
    for pair in filter(str.strip, ",".join(given).split(",")):
        new, _, old = (part.strip() for part in pair.partition("="))
        if not (new and old) or new in mapping:
            raise InputError(f"--columns cannot use {pair!r}. Give each new name once: prompt=question,completion=a.")
        mapping[new] = old
    return mapping


def _entry(number: int, entry: dict[str, Any]) -> Source:
    hints, origin = sorting.hints(Source), f"datasets[{number}]"
    for name in map(str, entry.keys() - hints.keys()):
        hint = suggest(name, hints, f"It takes {', '.join(hints)}.")
        raise InputError(f"{origin} has the key {name}.{hint}")
    if "path" not in entry:
        raise InputError(f"{origin} needs a path: a file, a folder or a name on the hub.")
    return Source(**{name: values.read(Given(name, [entry[name]], f"{origin}.{name}"), hints[name]) for name in entry})


def _selected(rows: Rows | Flow, source: Source) -> Rows | Flow:
    def select(row: Located) -> Located:
        asker = f"{row.place}: the mixture"
        return Located(row.place, {name: row[columns.find(name, row, asker)] for name in source.columns or ()})

    if source.columns is None:
        return rows
    chosen = rows.map(select)
    return dataclasses.replace(chosen, columns=tuple(source.columns)) if isinstance(chosen, Rows) else chosen


def _mixed(sources: list[Source], parts: list[Any]) -> Rows | Flow:
    """With fractions, as many rows from the start of each part as keep those shares without repeating any."""
    shares = [source.fraction for source in sources if source.fraction is not None]
    if not shares:
        return joined(parts)
    if len(shares) < len(parts) or min(shares) < 0 or not any(shares) or isinstance(parts[0], Flow):
        raise InputError("fraction needs a share of at least 0 for every entry of datasets, and no streaming.")
    total = min(len(part) / share for part, share in zip(parts, shares, strict=True) if share)
    return joined([part.first(round(total * share)) for part, share in zip(parts, shares, strict=True)])


def _held_out(rows: Rows | Flow | None, size: float, seed: int) -> Splits:
    if not isinstance(rows, Rows):
        raise InputError("--test_split_size cannot split a stream. Give --eval_dataset_name.")
    count = max(1, round(size * len(rows))) if 0 < size < 1 else size
    if not 0 < count < len(rows) or count % 1:
        raise InputError(f"--test_split_size {size:g} cannot split {len(rows):,} rows. Use a share, or fewer rows.")
    return Splits(*rows.split(shuffled(range(int(count)), len(rows), key(seed, "held out"))))
