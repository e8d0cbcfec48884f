"""Callbacks that complete the evaluation prompts with `trainer.generate`, and log the texts. Add them on every rank."""

import importlib.util
import itertools
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

from transformers import GenerationConfig, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState

from abreast import guard, user_code
from abreast.callbacks import completion_log
from abreast.data.fields import Messages
from abreast.errors import InputError
from abreast.log import logger, transcript
from abreast.ranks.sync import run_on_rank_zero
from abreast.trainers.base import Trainer

Scorer = Callable[[str, str], float]

# The fields of a `GenerationConfig` that say nothing about how to sample.
_NOT_SAMPLING = ("bos_token_id", "pad_token_id", "use_cache", "transformers_version", "_from_model_config")


class _Sampling(TrainerCallback):
    def __init__(
        self, trainer: Trainer[Any], generation_config: GenerationConfig | None, num_prompts: int | None
    ) -> None:
        name = type(self).__name__
        if not isinstance(trainer, Trainer):
            raise InputError(f"{name} samples with one of abreast's trainers, and this is a {type(trainer).__name__}.")
        if trainer.eval_dataset is None:
            raise InputError(f"{name} completes the prompts of eval_dataset. Pass one to the trainer.")
        self.trainer, self.generation_config = trainer, generation_config
        self._options = _sampling_options(trainer, generation_config or GenerationConfig())
        datasets = (
            trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, Mapping) else [trainer.eval_dataset]
        )
        rows = itertools.chain.from_iterable(cast(Iterable[Iterable[Mapping[str, Any]]], datasets))
        self._prompts: list[str | Messages] = []
        for index, row in enumerate(itertools.islice(rows, num_prompts)):
            if row.get("prompt") is None:
                raise InputError(f"eval_dataset, row {index}: it has no 'prompt' for {name} to complete. Add one.")
            self._prompts.append(row["prompt"])

    def _sample(self) -> list[tuple[str, str]]:
        """Each prompt, as text, and its completion."""
        groups = self.trainer.generate(self._prompts, **self._options)
        return [(transcript(prompt), group[0]) for prompt, group in zip(self._prompts, groups, strict=True)]


class LogCompletionsCallback(_Sampling, ExportableState):
    """Every `freq` steps, by default `eval_steps`, completes the first `num_prompts` prompts of `eval_dataset`.

    All so far are in `table`, which goes to wandb, trackio and Comet. Without those, rank 0 prints the new ones.
    """

    def __init__(
        self,
        trainer: Trainer[Any],
        generation_config: GenerationConfig | None = None,
        num_prompts: int | None = None,
        freq: int | None = None,
    ) -> None:
        super().__init__(trainer, generation_config, num_prompts)
        self.freq = freq
        self.table: list[tuple[str, str, str]] = []  # step, prompt and completion

    def state(self) -> dict[str, object]:
        return {"attributes": {"table": self.table}}

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if not (self.freq or state.eval_steps):
            raise InputError("LogCompletionsCallback does not know when to sample. Pass freq, or set eval_steps.")

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.global_step % (self.freq or state.eval_steps):
            return
        samples = self._sample()
        self.table += [(str(state.global_step), *sample) for sample in samples]
        if not state.is_world_process_zero:
            return
        columns, rows = ["step", "prompt", "completion"], [list(row) for row in self.table]
        trackers = [name for name in ("wandb", "trackio", "comet_ml") if name in (args.report_to or ())]
        for name in trackers:
            tracker = importlib.import_module(name)
            if name == "comet_ml":
                tracker.get_running_experiment().log_table("completions.csv", tabular_data=rows, headers=columns)
            else:
                tracker.log({"completions": tracker.Table(columns=columns, data=rows)})
        if not trackers:
            completion_log.print_table(state.global_step, columns[1:], [list(sample) for sample in samples])


class WeaveCallback(_Sampling):
    """After each evaluation, completes the first `num_prompts` prompts of `eval_dataset`, and logs them to W&B Weave.

    Args:
        project_name: Needed unless Weave or wandb has been initialised.
        scorers: By name, functions from a prompt and its completion to a score. Rank 0 calls them.
        dataset_name, model_name: The names that Weave shows.
    """

    def __init__(
        self,
        trainer: Trainer[Any],
        project_name: str | None = None,
        scorers: Mapping[str, Scorer] | None = None,
        generation_config: GenerationConfig | None = None,
        num_prompts: int | None = None,
        dataset_name: str = "eval_dataset",
        model_name: str | None = None,
    ) -> None:
        super().__init__(trainer, generation_config, num_prompts)
        self.project_name, self.scorers, self.dataset_name = project_name, dict(scorers or {}), dataset_name
        self.model_name = model_name or trainer.model.config.name_or_path or "model"
        self._logged_step: int | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self._logged_step = None
        run_on_rank_zero("connect to Weave", self._connect)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.global_step != self._logged_step:  # several data sets each have an evaluation
            self._logged_step, samples = state.global_step, self._sample()
            run_on_rank_zero("log to Weave", lambda: self._log(state.global_step, samples))

    def _connect(self) -> None:
        if importlib.util.find_spec("weave") is None:
            raise InputError("WeaveCallback needs a package that is missing. Run: pip install weave")
        import weave

        if weave.get_client() is None:
            run = getattr(sys.modules.get("wandb"), "run", None)
            project = self.project_name or (run and f"{run.entity}/{run.project}")
            if not project:
                raise InputError("WeaveCallback has no project. Pass project_name, or call weave.init first.")
            weave.init(project)

    def _log(self, step: int, samples: list[tuple[str, str]]) -> None:
        self._connect()  # `evaluate` may come without `train`
        import weave

        settings = self.generation_config and self.generation_config.to_dict()
        attributes = {"training_step": step, "model_name": self.model_name, "generation_config": settings}
        log = weave.EvaluationLogger(model=self.model_name, dataset=self.dataset_name, eval_attributes=attributes)
        scores: dict[str, list[float]] = defaultdict(list)
        for prompt, completion in samples:
            prediction = log.log_prediction(inputs={"prompt": prompt}, output=completion)
            for name, scorer in self.scorers.items():
                try:
                    score = float(user_code.call(f"The scorer {name}", scorer, prompt, completion))
                except Exception as error:  # a log must not end the run
                    logger.warning(f"The scorer {name} gave no score at step {step}: {error!r}")
                    continue
                prediction.log_score(scorer=name, score=score)
                scores[name].append(score)
            prediction.finish()
            guard.advance()
        means = {f"avg_{name}": statistics.fmean(values) for name, values in scores.items()}
        log.log_summary({"total_predictions": len(samples), **means})


def _sampling_options(trainer: Trainer[Any], config: GenerationConfig) -> dict[str, Any]:
    """The arguments of `trainer.generate`, with transformers' defaults. A field that it cannot honour is refused."""
    given = {name: value for name, value in config.to_diff_dict().items() if name not in _NOT_SAMPLING}
    options = {
        name: given.pop(name, default) for name, default in (("temperature", 1.0), ("top_p", 1.0), ("top_k", 50))
    }
    if not given.pop("do_sample", False):
        options["temperature"] = 0.0
    if lengths := [given.pop(name) for name in ("max_new_tokens", "max_length") if name in given]:
        options["max_completion_length"] = lengths[0]
    own = getattr(trainer.model, "generation_config", GenerationConfig()).eos_token_id
    if given.get("eos_token_id") in (own, trainer.processing_class.eos_token_id):
        given.pop("eos_token_id", None)
    if given:
        raise InputError(
            f"generation_config: {', '.join(given)} is refused. "
            "It takes do_sample, temperature, top_k, top_p, max_new_tokens and max_length."
        )
    return options
