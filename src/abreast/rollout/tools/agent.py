"""From prompts to episodes, each with an environment of its own."""

import copy
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from abreast.data import fields
from abreast.data.keys import key, seeded
from abreast.data.prompts import Prompt
from abreast.errors import InputError
from abreast.model.policy import Policy
from abreast.rollout.background import Watch
from abreast.rollout.completion import Dialogue
from abreast.rollout.reward_call import accepted
from abreast.rollout.sampling import Sequence
from abreast.rollout.sources import Deliver
from abreast.rollout.tools.calls import Caller, as_text, call_now
from abreast.rollout.tools.dialect import Dialect
from abreast.rollout.tools.rounds import Episode, Rounds
from abreast.rollout.tools.tasks import Tasks
from abreast.rollout.writer import Writer


@dataclass(frozen=True)
class Agent:
    """A source of completions. In each, the model may call tools in `most_rounds` turns."""

    writer: Writer
    tasks: Tasks
    dialect: Dialect
    most_rounds: float
    most_calls: int
    watch: Watch

    def __call__(
        self, policy: Policy, prompts: list[Prompt], keys: list[int], generations: int, deliver: Deliver
    ) -> None:
        with ExitStack() as stack:
            episodes = [
                self._begin(policy, group, prompts[group], keys[group], sample, stack)
                for group in range(len(prompts))
                for sample in range(generations)
            ]
            caller = stack.enter_context(closing(Caller(self.most_calls, self.watch)))
            write = stack.enter_context(self.writer.writing(policy, [episode.draft for episode in episodes]))
            rounds = Rounds(episodes, self.writer.sampling, self.dialect, caller, self.most_rounds, deliver)
            # A completion that waits for a tool keeps its keys and values, so it counts as in flight.
            for start in range(0, len(episodes), self.writer.most_rows):
                rounds.play(episodes[start : start + self.writer.most_rows], write)

    def _begin(self, policy: Policy, group: int, prompt: Prompt, seed: int, sample: int, stack: ExitStack) -> Episode:
        row, tokens, environment, observation = prompt.record.fields, prompt.tokens, None, ""
        kit = self.tasks.toolbox.kit(row)
        if self.tasks.toolbox.has_environments:
            # How many must be made depends on the rank, so what they draw may not move the generators.
            with seeded(key(seed, "environment", sample), policy.device), self.watch("environment_factory"):
                environment = kit.borrow()
            stack.callback(kit.give_back, environment)
            # One key for the group: its completions are compared, so a task drawn at random must be the same task.
            with seeded(key(seed, "reset"), policy.device):
                observation = self._reset(environment, row)
        opening = self.tasks.opening(row, observation)
        try:
            tokens = self.tasks.encode({**row, "prompt": opening}) if observation else tokens
        except InputError as error:
            raise InputError(f"With what reset returned for {prompt.record.where}, {error}") from None
        options = {name: value for name, value in fields.template_options(row).items() if name != "tools"}
        return Episode(group, Sequence(tokens, key(seed, sample)), Dialogue(opening), kit, environment, options)

    def _reset(self, environment: Any, row: dict[str, Any]) -> str:
        name = f"{type(environment).__name__}.reset"
        columns = {key: value for key, value in row.items() if key != "environment" or not self.tasks.toolbox.routes}
        given = accepted(name, environment.reset, columns)
        with self.watch(name):
            observation = call_now(name, environment.reset, copy.deepcopy(given))
        return "" if observation is None else as_text(name, observation)
