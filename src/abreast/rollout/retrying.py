"""The built-in sampler, tried again with fewer rows in flight when it runs out of memory."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from abreast.log import count
from abreast.model.network import Policy
from abreast.model.oom import LocalRetries, OutOfMemory, is_out_of_memory
from abreast.rollout.generator import LocalGenerator, OnTurnEnd, RunTurn
from abreast.rollout.sampling import SamplingParams, Sequence

_LIMIT = "rows in flight"


@dataclass(frozen=True)
class RetryingGenerator:
    """Unfinished sequences start their turn again. Their noise is keyed, so they come out the same."""

    generator: LocalGenerator
    retries: LocalRetries

    @property
    def params(self) -> SamplingParams:
        return self.generator.params

    @property
    def max_num_seqs(self) -> int:
        return self.retries.fit.limit(_LIMIT, self.generator.max_num_seqs)

    @contextmanager
    def session(self, policy: Policy, sequences: list[Sequence]) -> Iterator[RunTurn]:
        opened: list[RunTurn] = []  # by the first turn, and again after each failure

        def attempt(groups: list[list[Sequence]], on_turn_end: OnTurnEnd) -> bool:
            try:
                if not opened:
                    generator = dataclasses.replace(self.generator, max_num_seqs=self.max_num_seqs)
                    opened.append(stack.enter_context(generator.session(policy, sequences)))
                opened[0](groups, on_turn_end)
            except RuntimeError as error:
                if not is_out_of_memory(error) or in_callback:
                    raise
                opened.clear()
                stack.__exit__(type(error), error, None)  # so that the session keeps no cache
                return False
            return True

        def run_turn(groups: list[list[Sequence]], on_turn_end: OnTurnEnd) -> None:
            starts = {one: (len(one.tokens), len(one.log_probs)) for group in groups for one in group}

            def end_turn(sequence: Sequence) -> bool:
                del starts[sequence]
                in_callback.append(sequence)  # where a user's function runs, which cannot be called twice
                goes_on = on_turn_end(sequence)
                in_callback.clear()
                return goes_on

            while not attempt(groups, end_turn) and starts:
                longest = max(starts, key=lambda sequence: len(sequence.prompt) + len(sequence.tokens))
                if not self.retries.halve(_LIMIT, min(self.max_num_seqs, len(starts))):
                    raise self._error(longest)
                for sequence, (tokens, generated) in starts.items():
                    sequence.rewind(tokens, generated)
                groups = [left for group in groups if (left := [one for one in group if one in starts])]
            self.retries.succeeded(_LIMIT)

        in_callback: list[Sequence] = []
        with ExitStack() as stack:
            yield run_turn

    def _error(self, sequence: Sequence) -> OutOfMemory:
        advice = (
            "Lower max_rows_in_flight" if self.retries.exact else "Shorten or remove it, lower max_completion_length"
        )
        return OutOfMemory(
            f"The sampler ran out of memory on {{row}}, with a prompt of {count(len(sequence.prompt), 'token')} and "
            f"{len(sequence.tokens):,} more generated. Nothing is left to try. {advice}, or use a vLLM server.",
            sequence.prompt,
        )
