"""A job's rows for training and for evaluation: opened, mixed, split, and in the trainer's forms."""

import codecs
import dataclasses
import itertools
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from abreast.cli.flags import groups, sorting, values
from abreast.cli.flags.words import Given
from abreast.cli.job import Job
from abreast.cli.sources import Source, open_source
from abreast.data import columns, turns
from abreast.data.files import Reading
from abreast.data.forms import Forms
from abreast.data.keys import key
from abreast.data.located import BadRowError, Located
from abreast.data.order import shuffled
from abreast.data.rows import Flow, Rows, joined
from abreast.errors import InputError, suggest
from abreast.log import logger


class Splits(NamedTuple):
    train: Rows | Flow | None
    test: Rows | Flow | None


def load(job: Job, wanted: Iterable[str] = ()) -> Splits:
    """`wanted` are columns that rewards ask for. Each split's first row is read, so that most mistakes show now."""
    sources = [_entry(number, entry) for number, entry in enumerate(job.data.datasets or ())]
    ids = {name for name in (job.data.group_by, *(source.group_by for source in sources)) if name}
    if job.data.speakers and not ids:
        raise InputError("--speakers would have no effect without --group_by. Add that, or remove it.")
    mapping = _pairs("--columns", job.data.columns, "prompt=question,completion=a")
    of_a_turn = {name: mapping.pop(name) for name in turns.PARTS if ids and name in mapping}
    forms = _forms(job, mapping, wanted)
    expected = forms.columns.expected.union(ids, of_a_turn.values())
    reading = Reading(_encoding(job), expected, "prompt" if job.method.generates else _text_field(job))
    opener = _Opener(job.data, reading, of_a_turn)
    splits = Splits(*(None if rows is None else rows.map(forms) for rows in _open(job, sources, opener)))
    try:
        for rows in splits:
            with suppress(*[BadRowError] * bool(job.config.get("skip_bad_rows"))):
                list(itertools.islice(rows or (), 1))
    except BadRowError as error:
        if opener.hint:
            raise InputError(f"{str(error).removesuffix('.')}. {opener.hint}") from None
        raise
    if opener.hint:
        logger.warning(opener.hint)
    return splits


class _Opener:
    """Opens a source, and groups its lines if that is asked for. Where it is not and should be, `hint` says so."""

    def __init__(self, data: groups.Data, reading: Reading, of_a_turn: dict[str, str]) -> None:
        self._data, self._reading, self._of_a_turn = data, reading, of_a_turn
        self._speakers = _speakers(data.speakers)
        self.hint = ""

    def __call__(self, source: Source, *, lone: bool = False) -> Rows | Flow:
        parts: list[Any] = open_source(source, self._reading, streaming=self._data.dataset_streaming, lone=lone)
        if column := source.group_by or self._data.group_by:
            # File by file, since each may count its conversations from 1.
            parts = [*map(turns.Grouping(column, self._of_a_turn, self._speakers), parts)]
        else:
            self.hint = self.hint or turns.hint(parts[0], source.path)
        return joined(parts)


def _open(job: Job, sources: list[Source], opened: _Opener) -> Splits:
    data, train = job.data, None
    main = Source(data.dataset_name or "", data.dataset_config, split=data.dataset_train_split)
    if sources:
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


def _forms(job: Job, mapping: dict[str, str], wanted: Iterable[str]) -> Forms:
    text = _text_field(job)
    accepted = tuple((text,) if form == ("text",) else form for form in job.method.forms)
    # Where there are reward functions, these are theirs, under the names that they have.
    others = () if job.method.generates else ("question", "query", "functions")
    names = columns.Columns(mapping, columns.STANDARD.union(wanted, others, [text]))
    return Forms(accepted, names, job.data.as_chat, job.method.optional)


def _text_field(job: Job) -> str:
    return job.config.get("dataset_text_field", "text")


def _encoding(job: Job) -> str | None:
    try:
        if name := job.data.dataset_encoding:
            "".encode(codecs.lookup(name).name)  # only text encodings can
    except (LookupError, ValueError):
        raise InputError(f"--dataset_encoding {name} is unknown. Use a name such as cp1251 or shift_jis.") from None
    return name


def _pairs(flag: str, given: dict[str, str] | list[str] | None, example: str) -> dict[str, str]:
    if isinstance(given, dict):
        return {str(name): str(value) for name, value in given.items()}
    pairs: dict[str, str] = {}
    for pair in filter(str.strip, ",".join(given or ()).split(",")):
        name, _, value = (part.strip() for part in pair.partition("="))
        if not (name and value) or name in pairs:
            raise InputError(f"{flag} cannot use {pair!r}. Give each name once, as in {example}.")
        pairs[name] = value
    return pairs


def _speakers(given: dict[str, str] | list[str] | None) -> dict[str, str]:
    roles = _pairs("--speakers", given, "Kim=assistant,Ali=user")
    for speaker, role in roles.items():
        if role.lower() not in turns.ROLES:
            raise InputError(f"--speakers gives {speaker!r} the role {role!r}. Use one of {', '.join(turns.ROLES)}.")
    return {turns.speaker_name(speaker): role.lower() for speaker, role in roles.items()}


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
