"""A mixture of data sets: its settings, each part's share of it, and loading it with `datasets`."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from abreast.errors import InputError, suggest

if TYPE_CHECKING:
    from datasets import DatasetDict


@dataclass
class DatasetConfig:
    """One part of a mixture: arguments of `datasets.load_dataset`, the `columns` to keep, and its share of the rows."""

    path: str
    name: str | None = None
    data_dir: str | None = None
    data_files: str | list[str] | dict[str, str | list[str]] | None = None
    split: str = "train"
    columns: list[str] | None = None
    fraction: float | None = None


@dataclass
class DatasetMixtureConfig:
    """What `get_dataset` loads. An entry of `datasets` may be a dict, as a YAML file gives it."""

    datasets: list[DatasetConfig] = field(default_factory=list, metadata={"help": "The parts, in a YAML file."})
    streaming: bool = field(default=False, metadata={"help": "Read their rows as they are needed."})
    test_split_size: float | None = field(default=None, metadata={"help": "A share, or number, of rows to hold out."})

    def __post_init__(self) -> None:
        self.datasets = [_parse_part(index, part) for index, part in enumerate(self.datasets)]


def get_dataset(mixture_config: DatasetMixtureConfig) -> "DatasetDict":
    """Load the parts, and join them in order as the split "train". With `test_split_size` there is also "test"."""
    import datasets

    configs, streaming, test_size = mixture_config.datasets, mixture_config.streaming, mixture_config.test_split_size
    if not configs:
        raise InputError("The mixture is empty. List its parts under datasets.")
    fractions = [config.fraction for config in configs]
    has_fractions = any(fraction is not None for fraction in fractions)
    if streaming and (has_fractions or test_size is not None):
        setting = "fraction" if has_fractions else "test_split_size"
        raise InputError(f"{setting} is not supported with streaming datasets, whose length is unknown. Remove one.")

    parts = []
    for config in configs:
        options = {name: getattr(config, name) for name in ("path", "name", "data_dir", "data_files", "split")}
        part = datasets.load_dataset(**options, streaming=streaming)
        parts.append(part if config.columns is None else part.select_columns(config.columns))
    if has_fractions:
        sizes = share_sizes([len(part) for part in parts], fractions)
        parts = [part.select(range(size)) for part, size in zip(parts, sizes, strict=True)]
    rows = datasets.concatenate_datasets(parts)
    if test_size is None:
        return datasets.DatasetDict(train=rows)
    # A flag gives a number of rows as a float. Without a seed, each rank would hold out other rows.
    return rows.train_test_split(test_size=int(test_size) if test_size % 1 == 0 else test_size, seed=0)


def share_sizes(lengths: Sequence[int], fractions: Sequence[float | None]) -> list[int]:
    """The most rows that each part can give, if the parts keep the ratio of `fractions` and repeat no row."""
    shares = [fraction for fraction in fractions if fraction is not None and fraction >= 0]
    if len(shares) < len(lengths) or not any(shares):
        raise InputError("fraction needs a share of at least 0 for every entry of datasets, and one above 0.")
    total = min(length / share for length, share in zip(lengths, shares, strict=True) if share)
    return [round(total * share) for share in shares]


def _parse_part(index: int, part: DatasetConfig | Mapping[str, Any]) -> DatasetConfig:
    if not isinstance(part, Mapping):
        return part
    names = [field.name for field in dataclasses.fields(DatasetConfig)]
    for key in map(str, part):
        if key not in names:
            hint = suggest(key, names, f"It takes {', '.join(names)}.")
            raise InputError(f"datasets[{index}] has the key {key}.{hint}")
    if "path" not in part:
        raise InputError(f"datasets[{index}] needs a path: a folder, or a name on the hub.")
    return DatasetConfig(**part)
