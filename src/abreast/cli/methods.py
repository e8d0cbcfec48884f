"""What the command knows of each method before it has imported any."""

import importlib
from dataclasses import dataclass, field
from typing import Any

_PAIR, _PROMPT = ("chosen", "rejected"), (("prompt",),)
_MAX_LENGTH = {"--max_length N": "the most tokens in a row"}
_BETA = {"--beta X": "how closely the model is held to where it started"}
_SAMPLING = {"--max_completion_length N": "the most tokens in a completion"}
_GROUPS = {"--num_generations N": "completions for each prompt", **_SAMPLING}


@dataclass(frozen=True)
class Method:
    """`prefix` starts the names of its config and trainer. A row needs all the columns of one of the `forms`."""

    prefix: str
    summary: str
    forms: tuple[tuple[str, ...], ...]
    optional: tuple[str, ...] = ()
    usual_flags: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.prefix.lower()

    @property
    def generates(self) -> bool:
        return self.forms == _PROMPT

    @property
    def config(self) -> Any:
        return getattr(importlib.import_module("abreast"), f"{self.prefix}Config")

    @property
    def trainer(self) -> Any:
        return getattr(importlib.import_module("abreast"), f"{self.prefix}Trainer")


METHODS = {
    method.name: method
    for method in (
        Method(
            "SFT",
            "learn from examples",
            (("prompt", "completion"), ("messages",), ("text",), ("conversations",), ("input_ids",)),
            usual_flags={**_MAX_LENGTH, "--packing": "fill each row with several examples"},
        ),
        Method("GRPO", "learn from rewards, by comparing the completions of a prompt", _PROMPT, usual_flags=_GROUPS),
        Method("RLOO", "learn from rewards, with a leave-one-out baseline", _PROMPT, usual_flags=_GROUPS),
        Method("PPO", "learn from rewards, with a value head", _PROMPT, usual_flags=_SAMPLING),
        Method("DPO", "learn from chosen and rejected answers", (_PAIR,), ("prompt",), {**_MAX_LENGTH, **_BETA}),
        Method(
            "KTO",
            "learn from answers that are labelled good or bad",
            (("prompt", "completion", "label"), _PAIR),
            ("prompt",),
            {**_MAX_LENGTH, **_BETA},
        ),
        Method(
            "Reward",
            "train a reward model on chosen and rejected answers",
            (_PAIR, ("chosen_ids", "rejected_ids"), ("chosen_input_ids", "rejected_input_ids")),
            ("prompt", "margin"),
            _MAX_LENGTH,
        ),
    )
}
