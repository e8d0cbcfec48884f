"""Installs the guard in every Python process that `abreast guard` starts, once that process imports torch.

This folder goes first on PYTHONPATH, and Python imports the first `sitecustomize` that it finds when it starts.
"""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

HERE = Path(__file__).resolve().parent


class TorchImportHook:
    """An import finder that lets the others find torch, and installs the guard as the last step of loading it."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch":
            return None
        finders = [finder for finder in sys.meta_path if not isinstance(finder, TorchImportHook)]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_install(module: ModuleType) -> None:
                load(module)
                install()

            spec.loader.exec_module = load_and_install  # type: ignore[method-assign]
        return spec


def install() -> None:
    if importlib.util.find_spec("abreast") is None:  # the command runs another environment's Python
        sys.path.append(str(HERE.parents[2]))
    importlib.import_module("abreast.guard").install()


def run_shadowed_sitecustomize() -> None:
    other_entries = [entry for entry in sys.path if Path(entry).resolve() != HERE]
    spec = PathFinder.find_spec("sitecustomize", other_entries)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, TorchImportHook())
    run_shadowed_sitecustomize()
