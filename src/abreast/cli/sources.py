"""Opening one source of rows: a file, a pattern, a folder, or a name on the hub."""

import glob
import logging
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from abreast.cli.errors import as_input_error
from abreast.data.files import READERS, ReadOptions, format_suffix, read_rows
from abreast.data.mixture import DatasetConfig
from abreast.data.rows import LocatedRow, RowDataset, RowStream, spool
from abreast.data.source import without_decoding
from abreast.errors import InputError, suggest
from abreast.log import count, logger

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")

_SUFFIXES = (*READERS, ".parquet")
_FORMAT_NAMES = "JSONL, JSON, CSV, TSV, Parquet or text"
_DATASETS_BUILDERS = ("json", "csv", "parquet", "text")
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_NOT_DATA = re.compile(r"readme|licen[cs]e|requirements|dataset_infos?|[._~].*", re.IGNORECASE)


@dataclass
class Source(DatasetConfig):
    """A data set to read. Its fields are the keys of an entry in a mixture: TRL's, and `group_by`."""

    group_by: str | None = None


def open_source(
    source: Source, options: ReadOptions, *, streaming: bool, allow_unsplit: bool = False
) -> list[RowDataset | RowStream]:
    """Return the rows of each of the source's files.

    Files whose names give no split are the training split. With `allow_unsplit`, they are whichever is asked for.
    """
    paths = _resolve_files(source, allow_unsplit or source.split == "train")
    if paths is None:
        return [_load_dataset(source, streaming)]
    return [_open_file(path, options, streaming) for path in paths]


def _open_file(path: Path, options: ReadOptions, streaming: bool) -> RowDataset | RowStream:
    if format_suffix(path) not in _SUFFIXES:
        raise InputError(
            f"{path} is not named as a {_FORMAT_NAMES} file is. Save it as one, or give it the right ending."
        )
    if format_suffix(path) == ".parquet":
        return _load_parquet(path, streaming)
    return RowStream(lambda: read_rows(path, options)) if streaming else spool(read_rows(path, options))


# Finding local files


def _resolve_files(source: Source, allow_unsplit: bool) -> list[Path] | None:
    """Return None for what only `datasets` can read: the hub, URLs, and folders in its own formats."""
    path = Path(source.path).expanduser()
    if source.path in _DATASETS_BUILDERS and (source.data_files or source.data_dir):
        path = Path()
    elif not path.exists():
        if format_suffix(path) not in _SUFFIXES and HUB_NAME.fullmatch(source.path):
            return None
        paths = _expand_pattern(Path(), source.path)
        if not allow_unsplit:
            raise _missing_split_error(path, source.split)
        return paths
    elif _is_saved_dataset(path) or _has_dataset_card(path):
        return None

    if source.name:
        raise InputError(f"{source.path} has no subset {source.name!r}: only data sets of the hub's form have those.")
    path /= source.data_dir or ""
    if not source.data_files:
        return _files_in_split(path, source.split, allow_unsplit)
    splits = source.data_files if isinstance(source.data_files, dict) else {"train": source.data_files}
    if source.split not in splits:
        raise InputError(f"data_files has no split {source.split!r}. It has {', '.join(splits)}.")
    files = splits[source.split]
    patterns = [files] if isinstance(files, str) else files
    if any("://" in pattern for pattern in patterns):
        return None
    return [file for pattern in patterns for file in _expand_pattern(path, pattern)]


def _expand_pattern(folder: Path, pattern: str) -> list[Path]:
    path = folder / Path(pattern).expanduser()
    matches = [path] if path.is_file() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        raise InputError(f"There is no file {path}.{suggest(str(path), map(str, path.parent.glob('*')))}")
    return matches


def _files_in_split(path: Path, split: str, allow_unsplit: bool) -> list[Path]:
    """A file is in the split that its name, or a subfolder's, has as a word."""
    file_words = _list_data_files(path) if path.is_dir() else {path: set()}
    file_splits = {
        file: [name for name, synonyms in _SPLIT_WORDS.items() if synonyms & words]
        for file, words in file_words.items()
    }
    files = [file for file, words in file_words.items() if words & _SPLIT_WORDS.get(split, {split.lower()})]
    if not files:
        if not allow_unsplit or any(file_splits.values()):
            raise _missing_split_error(path, split)
        files = list(file_words)

    for file in files:
        if len(file_splits[file]) > 1:
            names = " and for ".join(file_splits[file])
            raise InputError(f"{file} is named for {names}. Rename it, or give it by itself.")
        if format_suffix(file) != format_suffix(files[0]):
            raise InputError(f"{path} holds both {files[0].name} and {file.name}. Name one, or keep one format there.")
    unused = [file for file in file_words if file not in files and not file_splits[file]]
    if split == "train" and unused:
        logger.warning(f"Left out: {count(len(unused), 'file')} whose name has no split, such as {str(unused[0])!r}.")
    return files


def _list_data_files(folder: Path) -> dict[Path, set[str]]:
    """Return the data files under `folder`, each with the words of its relative path."""
    file_words = {}
    for file in sorted(folder.rglob("*")):
        parts = file.relative_to(folder).with_suffix("").parts
        if format_suffix(file) in _SUFFIXES and file.is_file() and not any(map(_NOT_DATA.fullmatch, parts)):
            text = "/".join(parts).lower()
            file_words[file] = {*re.findall(r"[a-z]+", text), *re.findall(r"\w+", text)}
    if not file_words:
        raise InputError(f"{folder} holds no {_FORMAT_NAMES} file.")
    return file_words


def _missing_split_error(path: Path, split: str) -> InputError:
    return InputError(
        f"{path} has no split {split!r}. Give files to train on with --dataset_name, "
        "and to evaluate on with --eval_dataset_name or --test_split_size."
    )


# What `datasets` reads: the hub, Parquet, and its own folders


def _is_saved_dataset(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("dataset_dict.json", "state.json"))  # of `save_to_disk`


def _has_dataset_card(folder: Path) -> bool:
    """Whether the folder is a copy from the hub, with a README that lists its files."""
    card = folder / "README.md"
    return card.is_file() and b"\nconfigs:" in card.read_bytes()


def _import_datasets() -> ModuleType:
    """It is slow to import, and most local files do without it."""
    import datasets

    if not (logger.isEnabledFor(logging.INFO) and sys.stderr.isatty()):
        datasets.disable_progress_bars()
    return datasets


def _load_dataset(source: Source, streaming: bool) -> RowDataset | RowStream:
    path, split = source.path, source.split
    label = f"{path}, split {split}"
    options = {"name": source.name, "data_dir": source.data_dir, "data_files": source.data_files}
    problem = f"{path} cannot be read" if Path(path).exists() else f"There is no file {path}, and the hub answers"
    with as_input_error(problem, Exception):
        datasets = _import_datasets()
        if not _is_saved_dataset(Path(path)):
            return _wrap_dataset(label, datasets.load_dataset(path, split=split, streaming=streaming, **options))

        for name, value in options.items():
            if value:
                raise InputError(f"{path} was written by save_to_disk, so it takes no {name}.")
        saved = datasets.load_from_disk(path)
        if isinstance(saved, dict) and split not in saved:
            raise InputError(f"{path} has no split {split!r}. It has {', '.join(saved)}.")
        rows = _wrap_dataset(label, saved[split]) if isinstance(saved, dict) else _wrap_dataset(path, saved)
        return RowStream(rows.__iter__) if streaming else rows


def _load_parquet(path: Path, streaming: bool) -> RowDataset | RowStream:
    datasets = _import_datasets()
    dataset_class = datasets.IterableDataset if streaming else datasets.Dataset
    with as_input_error(f"{path} cannot be read as Parquet", Exception):
        return _wrap_dataset(str(path), dataset_class.from_parquet(glob.escape(str(path))))


def _wrap_dataset(label: str, dataset: "Dataset | IterableDataset") -> RowDataset | RowStream:
    """Give each row a place, which is `label` and its index."""
    features = dataset.features or {}
    dataset = without_decoding(dataset.with_format(None))

    def locate(index: int, row: dict[str, object]) -> LocatedRow:
        fields = {name: _drop_arrow_nulls(value, features.get(name)) for name, value in row.items()}
        return LocatedRow(f"{label}, row {index}", fields)

    def stream() -> Iterator[LocatedRow]:
        with as_input_error(f"{label} cannot be read", Exception):
            for index, row in enumerate(dataset):
                yield locate(index, row)

    if not hasattr(dataset, "__len__"):
        return RowStream(stream)
    return RowDataset(len(dataset), tuple(features), lambda index: locate(index, dataset[index]))


def _drop_arrow_nulls(value: object, feature: object) -> object:
    """Arrow gives each dict the keys of all others in its column, and a chat template would print those as null."""
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        return [_drop_arrow_nulls(item, getattr(feature, "feature", None)) for item in value]
    if isinstance(value, dict) and isinstance(feature, dict | None):
        features = feature or {}
        return {key: _drop_arrow_nulls(item, features.get(key)) for key, item in value.items() if item is not None}
    return value
