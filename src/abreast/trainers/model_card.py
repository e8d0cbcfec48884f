"""The README.md that describes a trained model on the hub."""

import re
import sys
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData
from transformers import PreTrainedModel, TrainerState

from abreast.configs.base import Config
from abreast.model.introspection import saves_adapter

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def create_card(
    model: PreTrainedModel,
    args: Config,
    state: TrainerState,
    *,
    name: str,
    location: str,
    dataset_name: str | None,
    tags: Iterable[str],
) -> ModelCard:
    """`location` is the repository or folder that the example loads. A local base model or data set is not named."""
    base, dataset = _on_the_hub(model.config.name_or_path), _on_the_hub(dataset_name)
    task = "text-generation" if model.can_generate() else "text-classification"
    data = ModelCardData(
        base_model=base,
        datasets=dataset and [dataset],
        library_name="peft" if saves_adapter(model) else "transformers",
        model_name=name,
        pipeline_tag=task,
        tags=list(dict.fromkeys(["generated_from_trainer", *tags])),
    )
    evaluations = [entry["eval_loss"] for entry in state.log_history if "eval_loss" in entry]
    run = getattr(sys.modules.get("wandb"), "run", None)
    facts = {
        "Base model": base and f"[{_escape(base)}](https://huggingface.co/{base})",
        "Data": dataset and f"[{_escape(dataset)}](https://huggingface.co/datasets/{dataset})",
        "Steps": state.global_step,
        "Global batch": args.sizes().step,
        "Peak learning rate": args.learning_rate,
        "Last evaluation loss": evaluations and f"{evaluations[-1]:.4g}",
        "Log": run and run.url and f"<{run.url}>",
        "Versions": ", ".join(f"{package} {version(package)}" for package in ("abreast", "transformers", "torch")),
    }
    lines = [
        f"---\n{data.to_yaml()}\n---\n",
        f"# {_escape(name)}\n",
        f"{'An adapter' if saves_adapter(model) else 'A model'} trained with abreast.\n",
        # Indented, so that no name can end the block.
        f"    from transformers import pipeline\n\n    model = pipeline({task!r}, model={location!r})\n",
        "| | |\n|---|---|",
        *(f"| {label} | {value} |" for label, value in facts.items() if value),
    ]
    return ModelCard("\n".join(lines) + "\n")


def _on_the_hub(name: str | None) -> str | None:
    return name if name and _HUB_NAME.fullmatch(name) and not Path(name).exists() else None


def _escape(text: str) -> str:
    """So that Markdown shows it as it is."""
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", " ".join(text.split()))
