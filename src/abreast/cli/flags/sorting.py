"""Each flag goes to the dataclass that has its field, or to the launcher, or is refused."""

import dataclasses
import functools
import typing
from typing import Any, NamedTuple

from abreast.cli.flags import groups, launchers, values
from abreast.cli.flags.words import Given
from abreast.cli.methods import METHODS, Method
from abreast.errors import InputError, suggest

# Their annotations say text, and they take more.
_ALSO: dict[str, Any] = {"resume_from_checkpoint": bool, "scale_rewards": bool, "fsdp": bool | list[str]}
_REPEATABLE = ("reward", "columns", "speakers")
# A config keeps these for a script to read, so the command would ignore them.
FOR_SCRIPTS = {
    "model_name": "--model_name_or_path",
    "query_dataset": "--dataset_name",
    "reward_model": "--reward_model_name_or_path",
    "steps": "--max_steps",
    "do_predict": "--do_eval",
}


class Sorted(NamedTuple):
    """The settings that were given, for each dataclass; and the flags that are a launcher's."""

    settings: dict[type, dict[str, Any]]
    launcher: list[Given]


def groups_of(method: Method) -> list[type]:
    return [groups.Model, groups.Data, *[groups.Rewards] * method.generates, groups.Launch, method.config]


@functools.cache
def hints(group: type) -> dict[str, Any]:
    found = typing.get_type_hints(group)
    names = [field.name for field in dataclasses.fields(group) if field.init]
    return {name: found[name] | _ALSO[name] if name in _ALSO else found[name] for name in names}


def sort(given: list[Given], method: Method, *more: type) -> Sorted:
    owners = {name: group for group in (*groups_of(method), *more) for name in hints(group)}
    result, last = Sorted({group: {} for group in owners.values()}, []), {}
    for flag in _joined([_unnegated(flag, owners) for flag in given]):
        if flag.name in FOR_SCRIPTS.keys() & owners.keys():
            raise InputError(f"{flag.origin} is refused: only a script would read it. Use {FOR_SCRIPTS[flag.name]}.")
        if group := owners.get(flag.name):
            result.settings[group][flag.name] = values.read(flag, hints(group)[flag.name])
        elif flag.name in launchers.names():
            last[flag.name] = flag
        else:
            raise _unknown(flag, method, [name for name in owners if name not in FOR_SCRIPTS])
    result.launcher.extend(last.values())
    return result


def _unnegated(flag: Given, owners: dict[str, type]) -> Given:
    """`--no_packing` is `--packing false`."""
    name = flag.name.removeprefix("no_")
    if flag.name in owners or name not in owners or not values.is_switch(hints(owners[name])[name]):
        return flag
    return flag._replace(name=name, values=[not values.read(flag, bool)])


def _joined(given: list[Given]) -> list[Given]:
    """Of a flag that is given twice the last counts, except that `--reward a --reward b` is `--reward a b`."""
    joined: dict[tuple[str, bool], Given] = {}
    for flag in given:
        if (earlier := joined.get((flag.name, flag.in_file))) and flag.name in _REPEATABLE and not flag.in_file:
            flag = flag._replace(values=earlier.values + flag.values)
        joined[flag.name, flag.in_file] = flag
    return list(joined.values())


def _unknown(flag: Given, method: Method, known: list[str]) -> InputError:
    takers = [name for name, other in METHODS.items() if any(flag.name in hints(group) for group in groups_of(other))]
    takers += ["check"] * (flag.name in hints(groups.Check))
    dashes = "" if flag.in_file else "--"
    hint = f" It is for {', '.join(takers)}." if takers and flag.name not in FOR_SCRIPTS else ""
    for names in (known, launchers.names()):
        hint = hint or suggest(dashes + flag.name.lower(), (dashes + name for name in names))
    return InputError(f"{flag.origin} is not a setting of {method.name}.{hint or ' --help-all lists them.'}")
