"""Installs the guard in every Python process that `abreast guard` starts, once that process imports torch.

This folder goes first on PYTHONPATH, and Python imports the first `sitecustomize` that it finds when it starts.
"""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

HERE = Path(__file__).resolve().parent


class AfterTorch:
    """An import finder that finds nothing itself, and only adds a last step to the loading of torch."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != "torch":
            return None
        found = (finder.find_spec(name, path, target) for finder in sys.meta_path if not isinstance(finder, AfterTorch))
        spec: Any = next(filter(None, found), None)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_guard(module: ModuleType) -> None:
                load(module)
                install()

            spec.loader.exec_module = load_and_guard
        return spec


def install() -> None:
    if importlib.util.find_spec("abreast") is None:  # the command runs another environment's Python
        sys.path.append(str(HERE.parents[2]))
    importlib.import_module("abreast.guard").install()


def run_the_one_that_this_hides() -> None:
    others = [entry for entry in sys.path if Path(entry).resolve() != HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, AfterTorch())
    run_the_one_that_this_hides()
