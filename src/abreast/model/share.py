"""Loading a model that is to be sharded. Each process reads some of its blocks, and so none holds it all."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from abreast.errors import InputError
from abreast.model import blocks

QUANTIZED = "fsdp with a quantized model is refused. Use deepspeed, or load the model in bfloat16."


class Share:
    """Process `number` of `count` reads a run of blocks, and what lies outside blocks. The rest stays on `meta`.

    All read what lies outside, so that a new head or new embeddings draw the same random numbers on each.
    """

    def __init__(self, number: int, count: int) -> None:
        self._number, self._count = number, count
        self._readers: dict[str, int] = {}
        self._from_pretrained: Callable[..., Any]
        self._model: Any = None

    def load(self, from_pretrained: Callable[..., Any], options: dict[str, Any]) -> Any:
        if options.get("quantization_config"):
            raise InputError(QUANTIZED)
        self._from_pretrained = functools.partial(from_pretrained, **options)
        hollow = self._from_pretrained(device_map="meta")
        sizes = {block: sum(weight.numel() for weight in block.parameters()) for block in blocks.of(hollow)}
        before, total = 0, sum(sizes.values())
        for name, module in hollow.named_modules():
            if module in sizes:
                self._readers[name] = (before + sizes[module] // 2) * self._count // total
                before += sizes[module]
        self._model = self._read(self._number)
        return self._model

    def loaded(self, model: Any) -> bool:
        return model is self._model

    def reader(self) -> Callable[[str], torch.Tensor]:
        """Gives any block's weight by name, as the checkpoint has it. It holds one process's share at a time."""
        held: dict[str, torch.Tensor] = {}

        def read(name: str) -> torch.Tensor:
            if name not in held:
                held.clear()
                number = next(number for block, number in self._readers.items() if name.startswith(f"{block}."))
                with torch.random.fork_rng([]):
                    held.update(_taken_from(self._read(number)))
            return held.pop(name)

        return read

    def _read(self, number: int) -> Any:
        places = {block: "cpu" if reader == number else "meta" for block, reader in self._readers.items()}
        # Given two devices, transformers would add hooks that run the model across them, and drop the CPU's weights.
        with mock.patch("transformers.modeling_utils.accelerate_dispatch"):
            return self._from_pretrained(device_map={"": "cpu", **places})


def _taken_from(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The weights that have values. The model loses them, since it may live on until Python collects its cycles."""
    taken = {name: weight.detach() for name, weight in model.named_parameters() if not weight.is_meta}
    for weight in model.parameters():
        weight.data = weight.new_empty(0)
    return taken
