"""A PPO step: one batch of experience, and several updates on it."""

import dataclasses
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from abreast.data.keys import key
from abreast.data.order import shuffled
from abreast.data.sample import Row, count_targets, count_tokens
from abreast.loop.step import Loss, Step
from abreast.metrics import Mean, Metrics, Moments, Values, combine, pack, unpack
from abreast.model.policy import Outputs
from abreast.objectives import ppo
from abreast.trainers.online.method import OnlineMethod
from abreast.trainers.ppo import figures
from abreast.trainers.ppo.config import PPOConfig
from abreast.trainers.ppo.experience import Experience, Scored, estimate

_STATISTICS = ("statistics", "running", "this_epoch")


@dataclass
class Round:
    """A step under way. `experience` is in an order that depends on the samples alone, and `arrival` undoes it."""

    experience: list[Experience]
    arrival: list[int]
    tokens: int
    statistics: Metrics
    ratios: list[np.ndarray]
    running: Metrics  # the moments of all scores so far, these included
    updates: int = 0
    this_epoch: Metrics = dataclasses.field(default_factory=dict)

    def state(self) -> dict[str, Any]:
        packed = {name: pack(getattr(self, name)) for name in _STATISTICS}
        return {**vars(self), **packed, "experience": [one.state() for one in self.experience]}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Round":
        unpacked = {name: unpack(state[name]) for name in _STATISTICS}
        return cls(**{**state, **unpacked, "experience": [*map(Experience.from_state, state["experience"])]})


@dataclass(frozen=True)
class PPO(OnlineMethod):
    """A batch is prompts to sample from, or `Scored` responses that a script brings."""

    args: PPOConfig

    @property
    def kl_coef(self) -> float:
        return self.carried.get("kl_coef", self.args.init_kl_coef)

    def step(self, batch: list[Any], part: int) -> Step:
        if "round" not in self.carried:
            self.carried["round"] = self._begin(batch, evaluation=False)
        self.carried["started"], current = time.perf_counter(), self.carried["round"]
        return self._update(current, self._mini_batch(current))

    def evaluation(self, batch: list[Any]) -> Step:
        current = self._begin(batch, evaluation=True)
        step = self._update(current, list(range(len(current.experience))), ratios=False)
        return dataclasses.replace(step, statistics=current.statistics)

    def after(self, statistics: Metrics) -> Metrics | None:
        args, current = self.args, self.carried["round"]
        for name in [name for name in statistics if name.startswith("ratio/")]:
            current.ratios[int(name.removeprefix("ratio/"))] = statistics.pop(name).value.numpy()
        statistics["ppo/time/ppo/optimizer_step"] = Mean(time.perf_counter() - self.carried.pop("started"))
        current.statistics = combine([current.statistics, statistics])
        current.this_epoch = combine([current.this_epoch, statistics])
        current.updates += 1
        epochs, within = divmod(current.updates, self._updates_per_epoch(current))
        if within:
            return None
        moved, current.this_epoch = current.this_epoch.get("ppo/policy/policykl"), {}
        stopped = args.early_stopping and moved and moved.value > 1.5 * args.target_kl
        if epochs < args.ppo_epochs and current.experience and not stopped:
            return None
        if args.adap_kl_ctrl and current.experience:
            share = len(current.experience) / args.horizon
            self.carried["kl_coef"] = ppo.adapted(
                self.kl_coef, current.statistics["objective/kl"].value, args.target, share
            )
        self.carried.update(current.running, last=self.carried.pop("round"))
        return super().after(current.statistics | figures.explained(current.statistics))

    def state(self) -> dict[str, Any]:
        current = self.carried.get("round")
        running = pack({"scores": self.carried.get("scores", Moments(0, 0.0, 0.0))})
        return {**super().state(), "kl_coef": self.kl_coef, "running": running, "round": current and current.state()}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.carried.clear()
        self.carried.update(unpack(state["running"]), kl_coef=state["kl_coef"])
        if state["round"]:
            self.carried["round"] = Round.from_state(state["round"])

    def _begin(self, batch: list[Any], *, evaluation: bool) -> Round:
        assert self.reference
        brought = bool(batch) and isinstance(batch[0], Scored)
        samples, tokens, statistics = (
            (batch, count_tokens((s.sequence,) for s in batch), {}) if brought else self._sample(batch, evaluation)
        )
        order = sorted(range(len(samples)), key=lambda number: samples[number].digest())
        samples, running = self._scaled([samples[number] for number in order])
        experience = estimate(samples, self.engine, self.reference.policy, self.args, self.kl_coef) if samples else []
        statistics |= figures.describe(samples, experience, self.kl_coef) if samples else {}
        ratios = [np.ones_like(one.log_probs) for one in experience]
        return Round(experience, np.argsort(order).tolist(), tokens, statistics, ratios, {"scores": running})

    def _sample(self, prompts: list[Any], evaluation: bool) -> tuple[list[Scored], int, Metrics]:
        rollouts, totals, statistics = self._collect(prompts, evaluation=evaluation)
        self.completion_log.record(rollouts, self.collector.judges.names, None, evaluation=evaluation)
        samples = [
            Scored(completion.sequence(completion.written), score, completion.sampled_at(completion.written))
            for completion, score in zip(rollouts.completions, totals.flatten().tolist(), strict=True)
            if not (np.isnan(score) or (self.args.mask_truncated_completions and completion.truncated))
        ]
        return samples, rollouts.tokens, statistics

    def _scaled(self, samples: list[Scored]) -> tuple[list[Scored], Moments]:
        args, scores = self.args, torch.tensor([sample.score for sample in samples], dtype=torch.float64)
        running = self.carried.get("scores", Moments(0, 0.0, 0.0)) + Moments.of(scores).on_host()
        if args.use_score_scaling:
            # Scores that have all been equal have no scale yet.
            scores = (scores - running.mean * args.use_score_norm) / (running.value or 1)
        if args.score_clip is not None:
            scores = scores.clamp(-args.score_clip, args.score_clip)
        return [sample._replace(score=score) for sample, score in zip(samples, scores.tolist(), strict=True)], running

    def _updates_per_epoch(self, current: Round) -> int:
        return max(1, min(self.args.updates_per_epoch, len(current.experience)))

    def _mini_batch(self, current: Round) -> list[int]:
        total, parts = len(current.experience), self._updates_per_epoch(current)
        epoch, part = divmod(current.updates, parts)
        seed = key(self.args.seed, "mini-batch", self.callbacks.state.global_step, epoch)
        return sorted(shuffled(range(total * part // parts, total * (part + 1) // parts), total, seed))

    def _update(self, current: Round, members: list[int], *, ratios: bool = True) -> Step:
        rows: list[Row] = [(current.experience[member].sequence,) for member in members]
        args, targets = self.args, count_targets(rows)

        def loss(numbers: tuple[int, ...], scores: Outputs) -> Loss:
            chosen = [current.experience[members[number]] for number in numbers]
            shares, statistics, ratio = figures.losses(chosen, scores, args)
            for number, part in zip(numbers, ratio.split([len(one.log_probs) for one in chosen]), strict=True):
                statistics |= {f"ratio/{members[number]}": Values(part)} if ratios else {}
            return Loss({name: total / targets for name, total in shares.items()}, statistics)

        def objection(statistics: Metrics) -> str | None:
            ratio = statistics["ppo/policy/ratio_mean"].value
            return f"a mean ratio of {ratio:.3g}, above ratio_threshold" if ratio > args.ratio_threshold else None

        return self._balanced(Step(rows, loss, targets, current.tokens, objection=objection))
