"""Writing a checkpoint's tensors in the background, from a copy in host memory. Only rank 0 does."""

import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

import psutil
from torch import Tensor

from abreast.model.saving import write_safetensors

MEMORY_SHARE = 0.5  # of the host's available memory, which the copy may take


class BackgroundWrite:
    """One checkpoint. Call `add` for each file of tensors, and then `start`."""

    def __init__(self, *, copies: bool) -> None:
        self._room = MEMORY_SHARE * psutil.virtual_memory().available if copies else 0
        self._files: list[tuple[Path, dict[str, Tensor]]] = []
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def add(self, path: Path, shapes: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]]) -> None:
        """As `write_safetensors`. A file that there is no room to copy is written at once."""
        size = sum(tensor.numel() * tensor.element_size() for tensor in shapes.values())
        if size > self._room:
            write_safetensors(path, shapes, tensors)
        else:
            self._room -= size
            self._files.append((path, {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors}))

    def start(self, publishing: ExitStack, then: Callable[[], None]) -> None:
        """Write the copies, leave `publishing`, and call `then`."""

        def write() -> None:
            try:
                with publishing:
                    while self._files:
                        path, tensors = self._files.pop()
                        write_safetensors(path, tensors, tensors.items())
                then()
            except BaseException as error:
                self._files.clear()
                self._error = error

        self._thread = threading.Thread(target=write, name="abreast checkpoint")
        self._thread.start()

    def is_done(self, *, wait: bool) -> bool:
        """Raises what the write has raised."""
        assert self._thread
        self._thread.join(None if wait else 0)
        if error := self._error:
            self._error = None
            raise error
        return not self._thread.is_alive()
