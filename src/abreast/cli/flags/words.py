"""Flags as they were given, on the command line or in a YAML file."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from abreast.data.files import decoding
from abreast.errors import InputError

_LONGEST_FILE = 2**20
_OTHER_NAMES = {
    "reward_funcs": "reward",
    "nproc_per_node": "processes",
    "config_file": "accelerate_config",
    "streaming": "dataset_streaming",
    "torch_dtype": "dtype",
}


class Given(NamedTuple):
    """`values` are words still to be read, or what YAML made of a list or a mapping. `origin` is for errors."""

    name: str
    values: list[Any]
    origin: str
    in_file: bool = False


def read(words: list[str]) -> list[Given]:
    """The flags of any `--config` file come first, so that those of the command line override them."""
    given = _split(words)
    files = [flag for flag in given if flag.name == "config"]
    if any(len(flag.values) != 1 for flag in files):
        raise InputError("--config takes one YAML file.")
    from_files = [flag for file in files for flag in from_yaml(Path(file.values[0]))]
    return from_files + [flag for flag in given if flag.name != "config"]


def _split(words: list[str]) -> list[Given]:
    given: list[Given] = []
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            given.append(Given(_name(flag[2:]), [value] * bool(equals), flag))
        elif given:
            given[-1].values.append(word)
        else:
            raise InputError(f"{word!r} follows no flag. Name what it is, as in --dataset_name or --config.")
    return given


def _name(spelled: str) -> str:
    name = spelled.replace("-", "_")
    return _OTHER_NAMES.get(name, name)


class _Loader(yaml.SafeLoader):
    """Reads `1e-5` as a number, which YAML 1.1 does not."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]*\d[eE][-+]?\d+$"), "-+.0123456789")


def from_yaml(path: Path) -> list[Given]:
    try:
        loader = _Loader(_text(path))
        if not isinstance(root := loader.get_single_node(), yaml.MappingNode):
            raise InputError(f"{path} holds no settings. Write one on each line, as in `learning_rate: 2e-5`.")
        _refuse_repeats(path, root)
        loader.flatten_mapping(root)
        return [_entry(loader, path, key, node) for key, node in root.value]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: it is not YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not YAML: {error}") from None


def _text(path: Path) -> str:
    lines, size = [], 0
    for _, line in decoding.pieces(path, None, _LONGEST_FILE):
        lines.append(line)
        if (size := size + len(line)) > _LONGEST_FILE:
            raise InputError(f"{path} has over {_LONGEST_FILE:,} characters, so it cannot be a file of settings.")
    return "".join(lines)


def _refuse_repeats(path: Path, root: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in root.value:
        name, line = _name(str(key.value)), key.start_mark.line + 1
        if lines.setdefault(name, line) != line:
            raise InputError(f"{path}, line {line}: {key.value} is set in line {lines[name]} too. Remove one.")


def _entry(loader: _Loader, path: Path, key: yaml.Node, node: yaml.Node) -> Given:
    """A single value stays a word, to be read by its field's type: to YAML, `eval_strategy: no` is False."""
    is_word = isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null")
    value = node.value if is_word else loader.construct_object(node, deep=True)
    return Given(_name(str(key.value)), [value], f"{path}, line {key.start_mark.line + 1}: {key.value}", in_file=True)
