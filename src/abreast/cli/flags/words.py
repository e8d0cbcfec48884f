"""Flags as they were given, on the command line or in a YAML file."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from abreast.data.files import decoding
from abreast.errors import InputError

_LONGEST_FILE = 2**20  # characters, also with its aliases written out
_TAG = "tag:yaml.org,2002:"
_NO_TEXT = re.compile("[\0\ud800-\udfff]")
# Mappings of text to text, in which YAML would make 7 of `007`, and False of `no`.
_TEXT_TO_TEXT = ("env", "columns", "speakers")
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
    """Reads `1e-5` as a number, which YAML 1.1 does not, and a date as text, since no setting takes one."""


_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"[-+]?(\d*\.)?\d+[eE][-+]?\d+$"), "-+.0123456789")
_Loader.add_constructor(f"{_TAG}timestamp", lambda loader, node: node.value)


def from_yaml(path: Path) -> list[Given]:
    try:
        loader = _Loader(_text(path))
        if not isinstance(root := loader.get_single_node(), yaml.MappingNode):
            raise InputError(f"{path} holds no settings. Write one on each line, as in `learning_rate: 2e-5`.")
        _check(path, root, {})
        _refuse_repeats(path, root)
        loader.flatten_mapping(root)
        return [_entry(loader, path, key, node) for key, node in root.value]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: it is not YAML: {error.problem}.") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply, or has an alias inside its own anchor.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not YAML: {error}") from None


def _text(path: Path) -> str:
    lines, size = [], 0
    for _, line in decoding.pieces(path, None, _LONGEST_FILE, decoding.Warnings()):
        lines.append(line)
        if (size := size + len(line)) > _LONGEST_FILE:
            raise InputError(f"{path} has over {_LONGEST_FILE:,} characters, so it cannot be a file of settings.")
    return "".join(lines)


def _check(path: Path, node: yaml.Node, sizes: dict[yaml.Node, int]) -> int:
    """Refuse what no setting can hold, before anything is built from it. Return the size with aliases written out."""
    if node in sizes:
        return sizes[node]
    place = f"{path}, line {node.start_mark.line + 1}"
    if isinstance(node, yaml.ScalarNode):
        if odd := _NO_TEXT.search(node.value):
            raise InputError(f"{place}: a setting cannot hold the character {odd[0]!r}. Remove it.")
        return max(1, len(node.value))
    parts = node.value
    if isinstance(node, yaml.MappingNode):
        if not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
            raise InputError(f"{place}: a key is a list or a mapping, where a name is needed. Put it in quotes.")
        parts = [part for pair in node.value for part in pair]
    sizes[node] = 1 + sum(_check(path, part, sizes) for part in parts)
    if sizes[node] > _LONGEST_FILE:
        raise InputError(f"{place}: with its aliases written out, it has over {_LONGEST_FILE:,} characters. Use fewer.")
    return sizes[node]


def _refuse_repeats(path: Path, root: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in root.value:
        name, line = _name(str(key.value)), key.start_mark.line + 1
        if lines.setdefault(name, line) != line:
            raise InputError(f"{path}, line {line}: {key.value} is set in line {lines[name]} too. Remove one.")


def _entry(loader: _Loader, path: Path, key: yaml.Node, node: yaml.Node) -> Given:
    name, origin = _name(key.value), f"{path}, line {key.start_mark.line + 1}: {key.value:.60}"
    try:
        if name in _TEXT_TO_TEXT and isinstance(node, yaml.MappingNode):
            loader.flatten_mapping(node)
            value = {inner.value: _value(loader, held) for inner, held in node.value}
        else:
            value = _value(loader, node)
    except (ValueError, LookupError, ArithmeticError):  # PyYAML lets these out, as for `!!int x`
        raise InputError(f"{origin} holds a value that YAML cannot read as its type. Put it in quotes.") from None
    return Given(name, [value], origin, in_file=True)


def _value(loader: _Loader, node: yaml.Node) -> Any:
    """A single value stays a word, to be read by its field's type: to YAML, `eval_strategy: no` is False."""
    is_word = isinstance(node, yaml.ScalarNode) and node.tag != f"{_TAG}null"
    return node.value if is_word else loader.construct_object(node, deep=True)
