"""Reading flags from the command line and from YAML files, and converting their values by a field's annotation.

Reading comes first and needs no types, because `--env` must be set before the config that has the types is imported.
"""

import json
import math
import re
import types
import typing
from pathlib import Path
from typing import NamedTuple, TypeVar, overload

import yaml

from abreast.data.files import ReadOptions, decode_lines
from abreast.errors import InputError

T = TypeVar("T")

_ALIASES = {
    "reward_funcs": "reward",
    "nproc_per_node": "processes",
    "config_file": "accelerate_config",
    "streaming": "dataset_streaming",
    "torch_dtype": "dtype",
}
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", dict: "a JSON object", str: "text"}

_MAX_YAML_CHARS = 2**20  # also with its aliases expanded
_YAML_TAG = "tag:yaml.org,2002:"
_INVALID_CHARACTER = re.compile("[\0\ud800-\udfff]")
# Mappings of text to text, in which YAML would read `007` as 7, and `no` as False.
_STRING_MAPPINGS = ("env", "columns", "speakers")


class Flag(NamedTuple):
    """A flag as the user gave it.

    `values` are unconverted strings, or one list, dict or None from YAML. `origin` names the flag in errors, as in
    "--max-steps" or "run.yaml, line 3: max_steps".
    """

    name: str
    values: list[object]
    origin: str
    from_file: bool = False


def read_flags(argv: list[str]) -> list[Flag]:
    """Return the flags of any `--config` files, and then those of the command line, which override them."""
    flags: list[Flag] = []
    for word in argv:
        if word.startswith("--"):
            spelling, equals, value = word.partition("=")
            flags.append(Flag(_canonical_name(spelling[2:]), [value] if equals else [], origin=spelling))
        elif flags:
            flags[-1].values.append(word)
        else:
            raise InputError(f"{word!r} follows no flag. Name what it is, as in --dataset_name or --config.")
    config_flags = [flag for flag in flags if flag.name == "config"]
    if any(len(flag.values) != 1 for flag in config_flags):
        raise InputError("--config takes one YAML file.")
    file_flags = [flag for config in config_flags for flag in read_yaml(Path(str(config.values[0])))]
    return file_flags + [flag for flag in flags if flag.name != "config"]


def _canonical_name(spelling: str) -> str:
    name = spelling.replace("-", "_")
    return _ALIASES.get(name, name)


# Converting values


@overload
def parse_value(flag: Flag, annotation: type[T]) -> T: ...
@overload
def parse_value(flag: Flag, annotation: object) -> object: ...
def parse_value(flag: Flag, annotation: object) -> object:
    """Return the flag's value as one of the types in `annotation`, such as `int | None`."""
    accepted = accepted_types(annotation)
    if not flag.values:
        if bool in accepted:
            return True
        raise InputError(f"{flag.origin} needs a value: {_describe_type(annotation)}.")
    if len(flag.values) > 1 and list not in accepted:
        raise InputError(f"{flag.origin} takes one value, but {flag.values[1]!r} follows {flag.values[0]!r}.")
    value = flag.values if len(flag.values) > 1 else flag.values[0]
    try:
        return _convert(value, annotation)
    except (ValueError, RecursionError):
        # YAML's aliases can make a small file into a list that is too large to print.
        shown = f"{value!r:.60}" if isinstance(value, str | None) else f"this {type(value).__name__}"
        raise InputError(f"{flag.origin} needs {_describe_type(annotation)}, not {shown}.") from None


def accepted_types(annotation: object) -> dict[object, object]:
    """Return the plain types in `annotation` as keys. The value of `list` is its items' annotation."""
    origin, args = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return {plain: item for member in args for plain, item in accepted_types(member).items()}
    if origin in (list, tuple):
        return {list: args[0] if args else str}
    if origin in (*_TYPE_NAMES, types.NoneType):
        return {origin: None}
    return {str: None}  # such as an enum, which the config converts


def _describe_type(annotation: object) -> str:
    accepted = accepted_types(annotation)
    names = [name for plain, name in _TYPE_NAMES.items() if plain in accepted]
    return " or ".join(names) or f"a list, each {_describe_type(accepted.get(list, str))}"


def _convert(value: object, annotation: object) -> object:
    """Raise `ValueError` if `value` does not fit."""
    accepted = accepted_types(annotation)
    if isinstance(value, str | int | float):
        return _convert_string(str(value), accepted)
    if isinstance(value, list) and list in accepted:
        return [_convert(item, accepted[list]) for item in value]
    if type(value) not in accepted:
        raise ValueError(value)
    return value


def _convert_string(text: str, accepted: dict[object, object]) -> object:
    # Where text is accepted, only unmistakable words are None or a bool: `--report_to none`, `--eval_strategy no`.
    none_words = ("None", "null") if str in accepted else ("None", "null", "none")
    bool_words = ("true", "false") if str in accepted else _BOOLEANS
    if types.NoneType in accepted and text in none_words:
        return None
    if dict in accepted and text.lstrip().startswith("{"):
        return json.loads(text)
    if list in accepted and text.lstrip().startswith("["):
        return [_convert(item, accepted[list]) for item in json.loads(text)]
    if bool in accepted and text.lower() in bool_words:
        return _BOOLEANS[text.lower()]
    if (number := _convert_number(text, accepted)) is not None:
        return number
    if str in accepted:
        return text
    if list in accepted:
        return [_convert(text, accepted[list])]
    raise ValueError(text)


def _convert_number(text: str, accepted: dict[object, object]) -> int | float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    if int in accepted and number.is_integer():
        return int(text) if text.isdecimal() else int(number)  # as in 1e3
    return number if float in accepted and not math.isnan(number) else None


# YAML files


class _Loader(yaml.SafeLoader):
    """Reads `1e-5` as a number, which YAML 1.1 does not, and a date as text, since no setting takes one."""


_Loader.add_implicit_resolver(f"{_YAML_TAG}float", re.compile(r"[-+]?(\d*\.)?\d+[eE][-+]?\d+$"), "-+.0123456789")
_Loader.add_constructor(f"{_YAML_TAG}timestamp", lambda loader, node: node.value)


def read_yaml(path: Path) -> list[Flag]:
    """Return a flag for each top-level key. This works on PyYAML's nodes, which know their lines."""
    try:
        loader = _Loader(_read_text(path))
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{path} holds no settings. Write one on each line, as in `learning_rate: 2e-5`.")
        _validate_node(path, root, sizes={})
        _require_unique_keys(path, root)
        loader.flatten_mapping(root)
        return [_node_to_flag(loader, path, key, node) for key, node in root.value]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: it is not YAML: {error.problem}.") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply, or has an alias inside its own anchor.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not YAML: {error}") from None


def _read_text(path: Path) -> str:
    lines, size = [], 0
    for _, line in decode_lines(path, ReadOptions(), _MAX_YAML_CHARS):
        lines.append(line)
        size += len(line)
        if size > _MAX_YAML_CHARS:
            raise InputError(f"{path} has over {_MAX_YAML_CHARS:,} characters, so it cannot be a file of settings.")
    return "".join(lines)


def _validate_node(path: Path, node: yaml.Node, sizes: dict[yaml.Node, int]) -> int:
    """Refuse what no setting can hold, before anything is built from it. Return the size with aliases expanded."""
    if node in sizes:
        return sizes[node]
    place = f"{path}, line {node.start_mark.line + 1}"
    if isinstance(node, yaml.ScalarNode):
        if invalid := _INVALID_CHARACTER.search(node.value):
            raise InputError(f"{place}: a setting cannot hold the character {invalid[0]!r}. Remove it.")
        return max(1, len(node.value))
    children = node.value
    if isinstance(node, yaml.MappingNode):
        if not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
            raise InputError(f"{place}: a key is a list or a mapping, where a name is needed. Put it in quotes.")
        children = [child for pair in node.value for child in pair]
    sizes[node] = 1 + sum(_validate_node(path, child, sizes) for child in children)
    if sizes[node] > _MAX_YAML_CHARS:
        raise InputError(
            f"{place}: with its aliases written out, it has over {_MAX_YAML_CHARS:,} characters. Use fewer."
        )
    return sizes[node]


def _require_unique_keys(path: Path, root: yaml.MappingNode) -> None:
    first_lines: dict[str, int] = {}
    for key, _ in root.value:
        line = key.start_mark.line + 1
        first_line = first_lines.setdefault(_canonical_name(key.value), line)
        if first_line != line:
            raise InputError(f"{path}, line {line}: {key.value} is set in line {first_line} too. Remove one.")


def _node_to_flag(loader: _Loader, path: Path, key: yaml.Node, node: yaml.Node) -> Flag:
    name = _canonical_name(key.value)
    origin = f"{path}, line {key.start_mark.line + 1}: {key.value:.60}"
    value: object
    try:
        if name in _STRING_MAPPINGS and isinstance(node, yaml.MappingNode):
            loader.flatten_mapping(node)
            value = {inner_key.value: _node_value(loader, inner_node) for inner_key, inner_node in node.value}
        else:
            value = _node_value(loader, node)
    except (ValueError, LookupError, ArithmeticError):  # PyYAML lets these out, as for `!!int x`
        raise InputError(f"{origin} holds a value that YAML cannot read as its type. Put it in quotes.") from None
    return Flag(name, [value], origin, from_file=True)


def _node_value(loader: _Loader, node: yaml.Node) -> object:
    """A scalar stays a string, to be converted by its field's type: to YAML, `eval_strategy: no` is False."""
    if isinstance(node, yaml.ScalarNode) and node.tag != f"{_YAML_TAG}null":
        return node.value
    return loader.construct_object(node, deep=True)
