"""Handing a trained model to lm-eval, for its benchmarks or a user's own tasks."""

import gc
import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from abreast.errors import InputError, suggest
from abreast.log import logger
from abreast.model.loading import LoadOptions
from abreast.ranks import world
from abreast.trained import results
from abreast.trained.evaluation import choose_base
from abreast.trained.output import new_folder, next_evaluation_dir
from abreast.trained.results import Estimate, Evaluation, Score
from abreast.trained.saved import Name, SavedModel

_Output = dict[str, Any]  # of `lm_eval.simple_evaluate`


def evaluate_tasks(
    run: Name,
    tasks: Sequence[str],
    *,
    include_path: Name | None = None,
    num_fewshot: int | None = None,
    limit: int | None = None,
    as_chat: bool = False,
    batch_size: int = 8,
    compare: bool | None = None,
    base_model: Name | None = None,
    output_dir: Name | None = None,
    model_init_kwargs: LoadOptions | None = None,
) -> Evaluation:
    """Run lm-eval in this process, and write its scores and its own output to a new folder.

    Args:
        tasks: Names of lm-eval's tasks, or of those in the YAML files in the folder `include_path`.
        limit: The most examples of each task.
        as_chat: Whether prompts are put in the chat template.
        compare: As for `evaluate`, and so are `base_model` and `output_dir`.
    """
    if importlib.util.find_spec("lm_eval") is None:
        raise InputError('tasks need lm-eval, which is missing. Install the extra: pip install ".[eval]" in a clone.')
    if world.size() > 1:
        raise InputError("lm-eval's tasks run in one process. Start this without a launcher.")
    if include_path is not None and not Path(include_path).is_dir():
        raise InputError(f"include_path: there is no folder {include_path}. Give the one with the tasks' YAML files.")
    saved = SavedModel.find(run, model_init_kwargs)
    saved.require_language_model()
    base = choose_base(saved, compare, base_model)
    if as_chat and not saved.load_tokenizer().chat_template:
        raise InputError(f"as_chat is refused: {saved.name} has no chat template.")

    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=include_path and str(include_path))
    for task in tasks:
        if task not in manager.all_tasks:
            hint = suggest(task, manager.all_tasks, "For your own, give the folder of its YAML file as include_path.")
            raise InputError(f"lm-eval has no task {task!r}.{hint}")
    settings = {"tasks": list(tasks), "num_fewshot": num_fewshot, "limit": limit, "apply_chat_template": as_chat}

    def run_tasks(model: SavedModel) -> _Output:
        gc.collect()  # the previous model has reference cycles
        logger.info(f"Evaluating {model.name}.")
        wrapped = HFLM(model.load_for_inference(), tokenizer=model.load_tokenizer(), batch_size=batch_size)
        return simple_evaluate(wrapped, task_manager=manager, **settings)

    folder = next_evaluation_dir(saved.name) if output_dir is None else Path(output_dir)
    with new_folder(folder, markers=(results.SUMMARY_FILE,)) as scratch:
        output, base_output = run_tasks(saved), run_tasks(base) if base else None
        base_estimates = _estimates(base_output) if base_output else {}
        scores = {name: Score(estimate, base_estimates.get(name)) for name, estimate in _estimates(output).items()}
        evaluation = Evaluation(saved.name, base.name if base else None, scores, dict(settings), folder)
        evaluation.write_summary(scratch)
        for name, content in (("lm-eval.json", output), ("lm-eval-base.json", base_output)):
            if content:
                (scratch / name).write_text(json.dumps(content, default=str))
    return evaluation


def _estimates(output: _Output) -> dict[str, Estimate]:
    """lm-eval names a value `METRIC,FILTER`, and its standard error `METRIC_stderr,FILTER`."""
    estimates = {}
    for task, values in output["results"].items():
        for label, mean in values.items():
            metric, _, filter_name = label.partition(",")
            if filter_name and not metric.endswith("_stderr") and isinstance(mean, int | float):
                error = values.get(f"{metric}_stderr,{filter_name}")
                bounds = (mean - results.Z_95 * error, mean + results.Z_95 * error) if isinstance(error, float) else ()
                estimates[f"{task}/{label.removesuffix(',none')}"] = Estimate(*map(float, (mean, *bounds)))
    return estimates
