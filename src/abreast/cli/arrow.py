"""What `datasets` reads: the hub, Parquet, and its own folders. It is imported only for those."""

import glob
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from abreast.cli.mistakes import blamed_on
from abreast.data.located import Located
from abreast.data.rows import Flow, Rows
from abreast.errors import InputError
from abreast.log import logger

_SAVED = ("dataset_dict.json", "state.json")


def describes(folder: Path) -> bool:
    """Whether a folder has `datasets`' own account of its files: it was saved by it, or is a copy from the hub."""
    card = folder / "README.md"
    return _is_saved(folder) or (card.is_file() and b"\nconfigs:" in card.read_bytes())


def open_dataset(path: str, split: str, streaming: bool, **options: Any) -> Rows | Flow:
    label = f"{path}, split {split}"
    what = f"{path} cannot be read" if Path(path).exists() else f"There is no file {path}, and the hub answers"
    with blamed_on(what, Exception):
        if not _is_saved(Path(path)):
            return _rows(label, _datasets().load_dataset(path, split=split, streaming=streaming, **options))
        if given := [name for name, value in options.items() if value]:
            raise InputError(f"{path} was written by save_to_disk, so it takes no {given[0]}.")
        saved = _datasets().load_from_disk(path)
        if isinstance(saved, dict) and split not in saved:
            raise InputError(f"{path} has no split {split!r}. It has {', '.join(saved)}.")
        rows = _rows(label, saved[split]) if isinstance(saved, dict) else _rows(path, saved)
        return Flow(rows.__iter__) if streaming else rows


def open_parquet(path: Path, streaming: bool) -> Rows | Flow:
    kind = _datasets().IterableDataset if streaming else _datasets().Dataset
    with blamed_on(f"{path} cannot be read as Parquet", Exception):
        return _rows(str(path), kind.from_parquet(glob.escape(str(path))))


def _is_saved(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _SAVED)


def _datasets() -> Any:
    import datasets

    if not (logger.isEnabledFor(logging.INFO) and sys.stderr.isatty()):
        datasets.disable_progress_bars()
    return datasets


def _rows(label: str, dataset: Any) -> Rows | Flow:
    features = dataset.features or {}
    dataset = dataset.with_format(None)

    def located(number: int, row: dict[str, Any]) -> Located:
        return Located(f"{label}, row {number}", {name: _bare(held, features.get(name)) for name, held in row.items()})

    def stream() -> Iterator[Located]:
        with blamed_on(f"{label} cannot be read", Exception):
            yield from (located(number, row) for number, row in enumerate(dataset))

    if not hasattr(dataset, "__len__"):
        return Flow(stream)
    return Rows(len(dataset), tuple(features), lambda number: located(number, dataset[number]))


def _bare(value: Any, feature: Any) -> Any:
    """Arrow gives each dict the keys of all others in its column, and a template would print those as null."""
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        return [_bare(item, getattr(feature, "feature", None)) for item in value]
    if isinstance(value, dict) and isinstance(feature, dict | None):
        return {name: _bare(held, (feature or {}).get(name)) for name, held in value.items() if held is not None}
    return value
