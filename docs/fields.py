"""Writes fields.md from the configs: `python docs/fields.py`."""

import dataclasses
import inspect
from pathlib import Path

import abreast
from abreast.configs.base import Config
from abreast.configs.options import INHERITED, Use, use_of

OPENING = """# Config fields

This page is generated from the configs by `python docs/fields.py`. [Moving from TRL](from-trl.md) says where a
supported field behaves differently, and why.

A field is supported, unless it is marked as one of these:

- **No effect.** What it asks for is done already, or is not needed. It is accepted, and the log says so.
- **Refused.** Setting it is an error that names it. So is setting a field that a later transformers adds.

A supported field with a * shapes the run: all ranks must agree on it, and so must a resume.
"""
MARKS = {Use.UNNEEDED: "**No effect:** {}.", Use.REFUSED: "**Refused:** {}."}


def table(rows: list[tuple[str, str, Use, str]]) -> list[str]:
    """Fields that have no effect, or are refused, for one reason share a line."""
    lines, shared = ["| Field | Default | Meaning |", "|---|---|---|"], {}
    for name, default, use, text in rows:
        if use in MARKS:
            shared.setdefault(MARKS[use].format(text), []).append(f"`{name}`")
        else:
            lines.append(f"| `{name}`{' *' * (use is Use.SHAPES)} | `{default}` | {text} |")
    return [*lines, *(f"| {', '.join(names)} | | {reason} |" for reason, names in sorted(shared.items())), ""]


def own_fields(kind: type) -> list[tuple[str, str, Use, str]]:
    fields = [kind.__dataclass_fields__[name] for name in inspect.get_annotations(kind) if not name.startswith("_")]
    return [
        (f.name, repr(f.default_factory() if f.default is dataclasses.MISSING else f.default), *use_of(f))
        for f in fields
    ]


def page() -> str:
    configs = [getattr(abreast, name) for name in abreast.__all__ if name.endswith("Config")]
    kinds = dict.fromkeys(kind for config in configs for kind in reversed(config.__mro__) if issubclass(kind, Config))
    works = [f"`{name}`{' *' * (use is Use.SHAPES)}" for name, (use, _) in INHERITED.items() if use not in MARKS]
    lines = [OPENING, "## From `TrainingArguments`\n", f"These work as in transformers: {', '.join(works)}.\n"]
    lines += table([(name, "", use, reason) for name, (use, reason) in INHERITED.items() if use in MARKS])
    sections: dict[str, list[tuple[str, str, Use, str]]] = {}
    for kind in sorted(kinds, key=lambda kind: -sum(issubclass(config, kind) for config in configs)):
        users = [config.__name__.removesuffix("Config") for config in configs if issubclass(config, kind)]
        sections.setdefault("All trainers" if kind is Config else ", ".join(users), []).extend(own_fields(kind))
    for title, rows in sections.items():
        lines += [f"## {title}\n", *table(rows)]
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page())
