"""Writes fields.md, and a reference page for each trainer, from the code: `python docs/fields.py`."""

import dataclasses
import inspect
from pathlib import Path

import abreast
from abreast.configs.base import Config
from abreast.configs.options import INHERITED, Use, use_of
from abreast.trainers.attributes import Setting

METHODS = ("SFT", "DPO", "KTO", "Reward", "GRPO", "AsyncGRPO", "RLOO", "PPO", "Distillation")
OPENING = """# Config fields

These are the fields that all trainers share. Each trainer's page has its own, and its arguments: {links}.
[Moving from TRL](from-trl.md) says where a field behaves differently, and why.
`python docs/fields.py` generates these pages.

A field is supported, unless it is marked as one of these:

- **No effect.** What it asks for is done already, or is not needed. It is accepted, and the log says so.
- **Refused.** Setting it is an error that names it. So is setting a field that a later transformers adds.

A supported field with a * shapes the run: all ranks must agree on it, and so must a resume.
"""
MARKS = {Use.UNNEEDED: "**No effect:** {}.", Use.REFUSED: "**Refused:** {}."}
ARGUMENTS = {
    "model": "A name, a folder, a saved adapter's folder, or a loaded model.",
    "ref_model": "The reference. By default a frozen copy of the model as it is given.",
    "teacher_model": "A name, a folder or a loaded model, or a dict of [several](../distillation.md#teachers).",
    "args": "The config. One of TRL's class, or plain `TrainingArguments`, is converted.",
    "train_dataset": "A `datasets` object, a list of dicts or any iterable of dicts. [The columns](../data.md).",
    "eval_dataset": "The same, or a dict of several by name.",
    "processing_class": "The tokenizer. By default the model's.",
    "callbacks": "transformers' [callbacks](../customizing.md#a-callback).",
    "optimizers": "Your own optimizer and scheduler, as a pair. Either may be None.",
    "optimizer_cls_and_kwargs": "An optimizer's class and its arguments, for weights that are not loaded yet.",
    "quantization_config": "How to quantise a model that is passed by name, as for [QLoRA](../precision.md).",
    "peft_config": "A new adapter, such as [LoRA](../customizing.md#lora).",
    "formatting_func": "From a row to the text to learn.",
    "data_collator": "From examples to a padded micro-batch. A [hook](../hooks.md).",
    "compute_loss_func": "From outputs, labels and `num_items_in_batch` to the loss. A [hook](../hooks.md).",
    "compute_metrics": "From an evaluation's logits and labels to metrics. A [hook](../hooks.md).",
    "preprocess_logits_for_metrics": "Shrinks each micro-batch's logits before they are kept.",
    "loss_fn": "[Your own loss](../extending.md), on the fast path.",
    "advantage_fn": "[Your own advantages](../extending.md#advantages).",
    "reward_funcs": "A [reward function](../rewards.md), a reward model or its name, or a list of those.",
    "reward_processing_classes": "A tokenizer for each reward model. By default its own.",
    "tools": "Functions that the model may [call](../tools.md).",
    "environment_factory": "Makes an [environment](../tools.md) for each completion.",
    "rollout_func": "Writes the completions [in place of the sampler](../tools.md).",
}
PPO_ARGUMENTS = {
    **ARGUMENTS,
    **{old: f"Another name for `{new}`." for old, new in (("config", "args"), ("tokenizer", "processing_class"))},
    "dataset": "Another name for `train_dataset`.",
    "optimizer": "Your own optimizer.",
    "lr_scheduler": "Your own scheduler.",
    "data_collator": "Collates the batches of `trainer.dataloader`, for [a loop of your own](../ppo.md).",
    "training_data_collator": "Refused, since rows are never padded.",
    "num_shared_layers": "Freezes this many layers, which the reference then shares.",
}


def table(rows: list[tuple[str, str, Use, str]]) -> list[str]:
    """Fields that have no effect, or are refused, for one reason share a line."""
    lines, shared = ["| Field | Default | Meaning |", "|---|---|---|"], {}
    for name, default, use, text in rows:
        if use in MARKS:
            shared.setdefault(MARKS[use].format(text), []).append(f"`{name}`")
        else:
            lines.append(f"| `{name}`{' *' * (use is Use.SHAPES)} | `{default}` | {text} |")
    return [*lines, *(f"| {', '.join(names)} | | {reason} |" for reason, names in sorted(shared.items())), ""]


def rows_of(kind: type) -> list[tuple[str, str, Use, str]]:
    """The fields that this config adds to its base's, or changes. A trainer's base is `Config`."""
    bases = [base for base in kind.__mro__ if issubclass(base, Config) and (base is Config) == (kind is Config)]
    names = dict.fromkeys(name for base in bases for name in inspect.get_annotations(base) if not name.startswith("_"))
    return [
        (f.name, repr(f.default_factory() if f.default is dataclasses.MISSING else f.default), *use_of(f))
        for f in map(kind.__dataclass_fields__.get, names)
    ]


def shared_page() -> str:
    links = ", ".join(f"[{method}](trainers/{method.lower()}.md)" for method in METHODS)
    works = [f"`{name}`{' *' * (use is Use.SHAPES)}" for name, (use, _) in INHERITED.items() if use not in MARKS]
    lines = [OPENING.format(links=links), "## All trainers\n", *table(rows_of(Config))]
    lines += ["## From `TrainingArguments`\n", f"These work as in transformers: {', '.join(works)}.\n"]
    return "\n".join(lines + table([(name, "", use, why) for name, (use, why) in INHERITED.items() if use in MARKS]))


def trainer_page(method: str) -> str:
    trainer, meanings = getattr(abreast, f"{method}Trainer"), PPO_ARGUMENTS if method == "PPO" else ARGUMENTS
    lines = [f"# `{method}Trainer`\n", inspect.getdoc(trainer).splitlines()[0] + "\n", "## Arguments\n"]
    lines += ["| Argument | Is |", "|---|---|"]
    lines += [f"| `{name}` | {meanings[name]} |" for name in inspect.signature(trainer).parameters]
    lines += [
        f"\n## `{method}Config`\n",
        "Besides [the fields of all trainers](../fields.md), which explains the marks:\n",
    ]
    lines += table(rows_of(trainer.config_class))
    live = [name for name, value in inspect.getmembers(trainer) if isinstance(value, Setting) and value.live]
    if live := live + ["reward_weights"] * ("reward_funcs" in inspect.signature(trainer).parameters):
        names = ", ".join(f"`{name}`" for name in live)
        lines.append(
            f"A callback may [change these attributes](../customizing.md#a-schedule) of the trainer: {names}.\n"
        )
    return "\n".join(lines)


def pages() -> dict[str, str]:
    return {"fields.md": shared_page(), **{f"trainers/{method.lower()}.md": trainer_page(method) for method in METHODS}}


if __name__ == "__main__":
    for name, text in pages().items():
        (Path(__file__).parent / name).write_text(text)
