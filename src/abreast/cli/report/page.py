"""The page: its styles, its scripts and the runs' data, in one file that loads nothing else."""

import base64
import hashlib
import html
import json
from importlib import resources
from string import Template
from typing import Any

_SCRIPTS = ("elements", "chart", "curves", "times", "completions", "page")


def render(runs: list[dict[str, Any]]) -> str:
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    return Template(_asset("page.html")).substitute(
        title=html.escape(", ".join(run["name"] for run in runs)),
        style=_asset("page.css"),
        script=script,
        # The browser runs no script but the one with this digest.
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # With no `<`, nothing that a model wrote can end the element.
        runs=json.dumps(runs, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text(encoding="utf-8")
