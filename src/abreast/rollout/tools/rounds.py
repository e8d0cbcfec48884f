"""Turns of the model and of its tools, in rounds. How long a tool takes never decides what is decoded together."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from abreast.rollout.completion import Completion, Dialogue
from abreast.rollout.sampling import SamplingParams, Sequence
from abreast.rollout.sources import Deliver
from abreast.rollout.tools.calls import Caller, Pending
from abreast.rollout.tools.dialect import Dialect
from abreast.rollout.tools.toolbox import Kit
from abreast.rollout.writer import Write


@dataclass(frozen=True)
class Episode:
    group: int
    draft: Sequence
    dialogue: Dialogue
    kit: Kit
    environment: Any
    template_options: dict[str, Any]

    def completion(self, sampling: SamplingParams) -> Completion:
        extra = {} if self.environment is None else {"environments": self.environment}
        return Completion.sampled(self.draft, sampling, extra=extra, dialogue=self.dialogue)


class Rounds:
    """A completion's tools start when its turn ends, while others are still decoded. It goes on in the next round."""

    def __init__(
        self,
        episodes: list[Episode],
        sampling: SamplingParams,
        dialect: Dialect,
        caller: Caller,
        most_rounds: float,
        deliver: Deliver,
    ) -> None:
        self._sampling, self._dialect, self._caller = sampling, dialect, caller
        self._most_rounds, self._deliver = most_rounds, deliver
        self._episodes = {episode.draft: episode for episode in episodes}
        self._unfinished = Counter(episode.group for episode in episodes)
        self._waiting: dict[Sequence, list[Pending]] = {}

    def play(self, episodes: list[Episode], write: Write) -> None:
        alike: dict[tuple[int, bytes], list[Sequence]] = defaultdict(list)
        for episode in episodes:
            alike[episode.group, episode.draft.prompt.tobytes()].append(episode.draft)
        groups = list(alike.values())
        while groups:
            write(groups, self._end_turn)
            waiting, self._waiting = self._waiting, {}
            groups = [[draft] for draft, calls in waiting.items() if self._hand_back(self._episodes[draft], calls)]

    def _end_turn(self, draft: Sequence) -> bool:
        episode, text, length = self._episodes[draft], draft.text.tolist(), draft.turn_length
        message = self._dialect.message(text[:-length], text[-length:], episode.kit.schemas)
        episode.dialogue.messages.append(message)
        if "tool_calls" in message and draft.stopped(self._sampling) and len(draft.inserted) < self._most_rounds:
            self._waiting[draft] = self._caller.start(episode.kit.tools(episode.environment), message["tool_calls"])
            return True
        self._finish(episode)
        return False

    def _hand_back(self, episode: Episode, calls: list[Pending]) -> bool:
        """Whether the episode goes on. Results that would leave no room for an answer are dropped."""
        results, failed = zip(*map(self._caller.finish, calls), strict=True)
        episode.dialogue.calls += len(calls)
        episode.dialogue.failures += sum(failed)
        tokens = self._dialect.results(list(results), **episode.template_options)
        if len(episode.draft.tokens) + len(tokens) >= episode.draft.room(self._sampling):
            self._finish(episode)
            return False
        episode.draft.insert(tokens)
        episode.dialogue.messages += results
        return True

    def _finish(self, episode: Episode) -> None:
        self._unfinished[episode.group] -= 1
        if not self._unfinished[episode.group]:
            group = [other for other in self._episodes.values() if other.group == episode.group]
            self._deliver(episode.group, [other.completion(self._sampling) for other in group])
