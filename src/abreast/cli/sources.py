"""Where rows come from: a file, a folder, or the hub."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from abreast.cli import arrow
from abreast.data import files
from abreast.data.rows import Flow, Rows, spooled
from abreast.errors import InputError, suggest
from abreast.log import count, logger

_SUFFIXES = (*files.READERS, ".parquet")
_FORMATS = "JSONL, JSON, CSV, TSV, Parquet or text"
_BUILDERS = ("json", "csv", "parquet", "text")
_SPLITS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_NOT_DATA = re.compile(r"readme|licen[cs]e|requirements|dataset_infos?|[._~].*", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """An entry of a mixture, with TRL's keys and `group_by`."""

    path: str
    name: str | None = None
    data_dir: str | None = None
    data_files: str | list[str] | dict[str, Any] | None = None
    split: str = "train"
    columns: list[str] | None = None
    fraction: float | None = None
    group_by: str | None = None


def open_source(source: Source, reading: files.Reading, *, streaming: bool, lone: bool = False) -> list[Rows | Flow]:
    """The rows of each file. With `lone`, files that name no split are the one that is asked for, whichever that is."""
    found = _local_files(source, lone or source.split == "train")
    if found is None:
        options = {"name": source.name, "data_dir": source.data_dir, "data_files": source.data_files}
        return [arrow.open_dataset(source.path, source.split, streaming, **options)]
    return [_open_file(path, reading, streaming) for path in found]


def _open_file(path: Path, reading: files.Reading, streaming: bool) -> Rows | Flow:
    if files.suffix(path) not in _SUFFIXES:
        raise InputError(f"{path} is not named as a {_FORMATS} file is. Save it as one, or give it the right ending.")
    if files.suffix(path) == ".parquet":
        return arrow.open_parquet(path, streaming)
    return Flow(lambda: files.read(path, reading)) if streaming else spooled(files.read(path, reading))


def _local_files(source: Source, lone: bool) -> list[Path] | None:
    """None for what only `datasets` can read: the hub, and folders in its own formats."""
    path = Path(source.path).expanduser()
    if source.path in _BUILDERS and (source.data_files or source.data_dir):
        path = Path()
    elif not path.exists():
        if files.suffix(path) in _SUFFIXES or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source.path):
            found = _matching(Path(), source.path)
            return found if lone else _refuse_split(path, source.split)
        return None
    elif arrow.describes(path):
        return None
    if source.name:
        raise InputError(f"{source.path} has no subset {source.name!r}: only data sets of the hub's form have those.")
    path /= source.data_dir or ""
    if source.data_files:
        return _listed(path, source)
    return _in_split(path, source.split, lone)


def _listed(folder: Path, source: Source) -> list[Path] | None:
    listed: Any = source.data_files if isinstance(source.data_files, dict) else {"train": source.data_files}
    if source.split not in listed:
        raise InputError(f"data_files has no split {source.split!r}. It has {', '.join(listed)}.")
    patterns = [listed[source.split]] if isinstance(listed[source.split], str) else listed[source.split]
    if any("://" in pattern for pattern in patterns):
        return None
    return [path for pattern in patterns for path in _matching(folder, pattern)]


def _matching(folder: Path, pattern: str) -> list[Path]:
    path = folder / Path(pattern).expanduser()
    found = [path] if path.is_file() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not found:
        raise InputError(f"There is no file {path}.{suggest(str(path), map(str, path.parent.glob('*')))}")
    return found


def _in_split(path: Path, split: str, lone: bool) -> list[Path]:
    """A file is in the split that its name, or its folder's, has as a word."""
    held = _data_files(path) if path.is_dir() else {path: set()}
    usual = {file: [name for name, known in _SPLITS.items() if known & words] for file, words in held.items()}
    named = [file for file, words in held.items() if words & _SPLITS.get(split, {split.lower()})]
    if not named and (not lone or any(usual.values())):
        _refuse_split(path, split)
    chosen = named or list(held)
    for file in chosen:
        if len(usual[file]) > 1:
            raise InputError(f"{file} is named for {' and for '.join(usual[file])}. Rename it, or give it by itself.")
        if files.suffix(file) != files.suffix(chosen[0]):
            raise InputError(f"{path} holds both {chosen[0].name} and {file.name}. Name one, or keep one format there.")
    if split == "train" and (stray := [file for file in held if file not in chosen and not usual[file]]):
        logger.warning(f"Left out: {count(len(stray), 'file')} whose name has no split, such as {str(stray[0])!r}.")
    return chosen


def _refuse_split(path: Path, split: str) -> NoReturn:
    raise InputError(
        f"{path} has no split {split!r}. Give files to train on with --dataset_name, "
        "and to evaluate on with --eval_dataset_name or --test_split_size."
    )


def _data_files(folder: Path) -> dict[Path, set[str]]:
    """Each with the words of its path."""
    held = {}
    for file in sorted(folder.rglob("*")):
        parts = file.relative_to(folder).with_suffix("").parts
        if files.suffix(file) in _SUFFIXES and file.is_file() and not any(map(_NOT_DATA.fullmatch, parts)):
            text = "/".join(parts).lower()
            held[file] = {*re.findall(r"[a-z]+", text), *re.findall(r"\w+", text)}
    if not held:
        raise InputError(f"{folder} holds no {_FORMATS} file.")
    return held
