"""A job's training and evaluation rows: opened, grouped, mixed, split, and converted to the trainer's formats."""

import codecs
import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

from abreast.cli.arguments import DataArguments, field_types
from abreast.cli.flags import Flag, parse_value
from abreast.cli.job import Job
from abreast.cli.sources import Source, open_source
from abreast.data import turns
from abreast.data.columns import STANDARD_COLUMNS, ColumnMapper, find_column
from abreast.data.files import ReadOptions
from abreast.data.formats import RowFormatter
from abreast.data.keys import key, permutation
from abreast.data.mixture import share_sizes
from abreast.data.rows import BadRowError, LocatedRow, RowDataset, RowStream, concatenate
from abreast.errors import InputError, suggest
from abreast.log import logger


class Splits(NamedTuple):
    train: RowDataset | RowStream | None
    test: RowDataset | RowStream | None


def load_splits(job: Job, reward_columns: Iterable[str] = ()) -> Splits:
    """Open the job's data. `reward_columns` are those that reward functions ask for.

    This reads the first row of each split, so that most mistakes show before a model is loaded.
    """
    args = job.data
    mixture = [_parse_source(index, entry) for index, entry in enumerate(args.datasets or ())]
    group_columns = {name for name in (args.group_by, *(source.group_by for source in mixture)) if name}
    if args.speakers and not group_columns:
        raise InputError("--speakers would have no effect without --group_by. Add that, or remove it.")
    mapping = _parse_pairs("--columns", args.columns, example="prompt=question,completion=a")
    # `role=` and `content=` apply to the lines that are grouped, and the rest to the rows that result.
    turn_mapping = {name: mapping.pop(name) for name in turns.PARTS if group_columns and name in mapping}

    text_column = job.config.get("dataset_text_field", "text")
    formats = tuple((text_column,) if columns == ("text",) else columns for columns in job.method.formats)
    canonical_names = STANDARD_COLUMNS.union(reward_columns, [text_column])
    if not job.method.generates:  # otherwise these go to reward functions, under the names that they have
        canonical_names |= {"question", "query", "functions"}
    formatter = RowFormatter(formats, ColumnMapper(mapping, canonical_names), args.as_chat, job.method.optional_columns)

    _validate_encoding(args.dataset_encoding)
    expected_columns = canonical_names.union(mapping.values(), group_columns, turn_mapping.values())
    options = ReadOptions(args.dataset_encoding, expected_columns, "prompt" if job.method.generates else text_column)
    opener = _SourceOpener(args, options, turn_mapping, _parse_speakers(args.speakers))
    splits = Splits(*(None if rows is None else rows.map(formatter) for rows in _open_splits(job, mixture, opener)))

    for rows in splits:
        try:
            next(iter(rows or ()), None)
        except BadRowError as error:
            if job.config.get("skip_bad_rows"):
                continue
            if opener.grouping_hint:
                raise InputError(f"{str(error).removesuffix('.')}. {opener.grouping_hint}") from None
            raise
    if opener.grouping_hint:
        logger.warning(opener.grouping_hint)
    return splits


@dataclasses.dataclass
class _SourceOpener:
    """Opens sources, and groups their lines into conversations where `group_by` asks for it."""

    args: DataArguments
    options: ReadOptions
    turn_mapping: dict[str, str]
    speakers: dict[str, str]
    grouping_hint: str = ""  # advice, if a source looks as if it should be grouped and is not

    def open(self, source: Source, *, allow_unsplit: bool = False) -> RowDataset | RowStream:
        parts = open_source(source, self.options, streaming=self.args.dataset_streaming, allow_unsplit=allow_unsplit)
        if column := source.group_by or self.args.group_by:
            group = turns.Grouping(column, self.turn_mapping, self.speakers)
            parts = [group(part) for part in parts]  # file by file, since each may count its conversations from 1
        elif not self.grouping_hint:
            self.grouping_hint = turns.hint(parts[0], source.path)
        rows = concatenate(parts)
        return rows if source.columns is None else _select_columns(rows, source.columns)


def _open_splits(job: Job, mixture: list[Source], opener: _SourceOpener) -> Splits:
    args = job.data
    source = Source(args.dataset_name or "", args.dataset_config, split=args.dataset_train_split)
    train = None
    if mixture:
        train = _mix(mixture, [opener.open(entry) for entry in mixture])
    elif args.dataset_name and (job.do_train or args.test_split_size):
        train = opener.open(source)

    if args.test_split_size is not None:
        data_seed = job.config.get("data_seed")
        return _hold_out(train, args.test_split_size, job.config.get("seed", 0) if data_seed is None else data_seed)
    if args.eval_dataset_name:
        test_source = Source(args.eval_dataset_name, split=args.dataset_test_split)
        return Splits(train, opener.open(test_source, allow_unsplit=True))
    if not job.do_eval:
        return Splits(train, None)
    if mixture:
        raise InputError("A mixture has no split to evaluate on. Add test_split_size or eval_dataset_name.")
    test_source = dataclasses.replace(source, split=args.dataset_test_split)
    return Splits(train, opener.open(test_source, allow_unsplit=not job.do_train))


def _select_columns(rows: RowDataset | RowStream, columns: list[str]) -> RowDataset | RowStream:
    def select(row: LocatedRow) -> LocatedRow:
        needed_by = f"{row.place}: the mixture"
        return LocatedRow(row.place, {name: row[find_column(name, row, needed_by)] for name in columns})

    if isinstance(rows, RowStream):
        return rows.map(select)
    return dataclasses.replace(rows.map(select), columns=tuple(columns))


def _mix(sources: list[Source], parts: list[RowDataset | RowStream]) -> RowDataset | RowStream:
    """With fractions, take as many rows from the start of each part as keep those shares without repeating a row."""
    fractions = [source.fraction for source in sources]
    if all(fraction is None for fraction in fractions):
        return concatenate(parts)
    datasets = [part for part in parts if isinstance(part, RowDataset)]
    if len(datasets) < len(parts):
        raise InputError("fraction is refused with streaming, since a stream's length is unknown. Remove one.")
    sizes = share_sizes([len(dataset) for dataset in datasets], fractions)
    return concatenate([dataset.take(size) for dataset, size in zip(datasets, sizes, strict=True)])


def _hold_out(rows: RowDataset | RowStream | None, size: float, seed: int) -> Splits:
    """Split off a random share of the rows if `size` is below 1, and otherwise that many."""
    if not isinstance(rows, RowDataset):
        raise InputError("--test_split_size cannot split a stream. Give --eval_dataset_name.")
    num_test = max(1, round(size * len(rows))) if 0 < size < 1 else size
    if not 0 < num_test < len(rows) or num_test % 1:
        raise InputError(f"--test_split_size {size:g} cannot split {len(rows):,} rows. Use a share, or fewer rows.")
    return Splits(*rows.split(permutation(range(int(num_test)), len(rows), key(seed, "held out"))))


# The values of the data flags


def _validate_encoding(name: str | None) -> None:
    try:
        if name:
            "".encode(codecs.lookup(name).name)  # fails for a codec that is not a text encoding, such as rot13
    except (LookupError, ValueError):
        raise InputError(f"--dataset_encoding {name} is unknown. Use a name such as cp1251 or shift_jis.") from None


def _parse_pairs(flag: str, value: dict[str, str] | list[str] | None, example: str) -> dict[str, str]:
    """Parse a mapping, or strings such as `a=b,c=d`."""
    if isinstance(value, dict):
        return {str(left): str(right) for left, right in value.items()}
    pairs: dict[str, str] = {}
    for pair in filter(str.strip, ",".join(value or ()).split(",")):
        left, _, right = (part.strip() for part in pair.partition("="))
        if not (left and right) or left in pairs:
            raise InputError(f"{flag} cannot use {pair!r}. Give each name once, as in {example}.")
        pairs[left] = right
    return pairs


def _parse_speakers(value: dict[str, str] | list[str] | None) -> dict[str, str]:
    roles = _parse_pairs("--speakers", value, example="Kim=assistant,Ali=user")
    for speaker, role in roles.items():
        if role.lower() not in turns.ROLES:
            raise InputError(f"--speakers gives {speaker!r} the role {role!r}. Use one of {', '.join(turns.ROLES)}.")
    return {turns.speaker_name(speaker): role.lower() for speaker, role in roles.items()}


def _parse_source(index: int, entry: dict[str, object]) -> Source:
    """Parse one entry of `datasets`."""
    annotations, origin = field_types(Source), f"datasets[{index}]"
    for name in map(str, entry):
        if name not in annotations:
            hint = suggest(name, annotations, f"It takes {', '.join(annotations)}.")
            raise InputError(f"{origin} has the key {name}.{hint}")
    if "path" not in entry:
        raise InputError(f"{origin} needs a path: a file, a folder or a name on the hub.")
    kwargs: dict[str, Any] = {
        name: parse_value(Flag(name, [value], f"{origin}.{name}"), annotations[name]) for name, value in entry.items()
    }
    return Source(**kwargs)
