"""Distillation: at each token of a completion, move the student's whole distribution towards its teacher's."""

from dataclasses import dataclass, replace

import numpy as np

from abreast.algorithms.interface import Algorithm, Context, Loss, MicroBatch, Result, Update, as_rows
from abreast.data.prompts import Prompt
from abreast.data.sample import Row, count_targets
from abreast.data.teachers import TeacherIds
from abreast.metrics import Mean, Metrics
from abreast.model.network import Outputs
from abreast.model.student import TEACHER


@dataclass
class Distillation(Algorithm[Prompt | Row]):
    """The policy is a `Student`. An item is a prompt for it to complete, or a row that names its teacher already."""

    teacher_ids: TeacherIds

    def step(self, batch: list[Prompt | Row], context: Context) -> Result:
        prompts = [item for item in batch if isinstance(item, Prompt)]
        if not prompts:
            return context.update(self._update([item for item in batch if isinstance(item, tuple)], {}))
        rollouts = context.rollout(prompts)
        teachers = [self.teacher_ids.index(prompt.record.fields) for prompt in prompts]
        samples = [
            sample.with_values(**{TEACHER: np.full(len(sample.targets), teacher, np.int32)})
            for sample, teacher in zip(rollouts.samples, np.repeat(teachers, rollouts.rewards.shape[1]), strict=True)
        ]
        result = context.update(self._update(as_rows(samples), rollouts.metrics))
        return replace(result, tokens=rollouts.num_tokens, new_tokens=rollouts.num_tokens)

    def _update(self, rows: list[Row], metrics: Metrics) -> Update:
        tokens = count_targets(rows)

        def loss(batch: MicroBatch, outputs: Outputs) -> Loss:
            divergence = outputs.values
            logged: Metrics = {"entropy": Mean.of(outputs.entropy)}
            for index, name in enumerate(self.teacher_ids.names):
                own = batch.per_token(TEACHER) == index
                logged[f"teacher/{name}/jsd"] = Mean((divergence.detach() * own).sum(), own.sum())
                logged[f"teacher/{name}/token_frac"] = Mean.of(own)
            return Loss(divergence.sum() / tokens, logged)

        return Update(rows, loss, metrics, denominator=tokens)
