"""Rows, as prompts that offer tools."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from abreast.data import conversation
from abreast.data.prompts import Prompts
from abreast.errors import InputError
from abreast.rollout.tools.toolbox import Toolbox


@dataclass(frozen=True)
class Tasks(Prompts):
    toolbox: Toolbox

    def encode(self, row: dict[str, Any]) -> np.ndarray:
        prompt, schemas = self.opening(row), self.toolbox.kit(row).schemas
        return super().encode({**row, "prompt": prompt, "tools": schemas})

    def opening(self, row: dict[str, Any], observation: str = "") -> Any:
        """The row's prompt, with what its environment said on reset. With an environment, a row need have none."""
        prompt = row.get("prompt")
        if isinstance(prompt, str):
            raise InputError("field 'prompt' is plain text, but tools need a conversation. Give a list of messages.")
        if prompt is None and self.toolbox.has_environments:
            prompt = [{"role": "user", "content": ""}]
        if not observation:
            return prompt
        *earlier, last = conversation.messages("prompt", prompt)
        added = observation if isinstance(last["content"], str) else [{"type": "text", "text": observation}]
        return [*earlier, {**last, "content": last["content"] + added}]


class BlankRows:
    """The data set of a run whose environment makes up the tasks."""

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return itertools.repeat({})
