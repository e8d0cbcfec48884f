"""What the ranks do when one of them runs out of memory in a pass: all drop the pass, agree on a remedy, and repeat it.

No remedy changes the batch. Those that keep the micro-batches come first where those key dropout, and only those that
keep the bits are used under `full_determinism`.
"""

import dataclasses
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from abreast.configs.base import Config
from abreast.data.sample import Row, count_tokens
from abreast.log import count, logger
from abreast.model.introspection import find_blocks, has_adapter
from abreast.model.network import Network
from abreast.model.oom import Fit, LocalRetries, OutOfMemory

N = TypeVar("N", bound=Network)
LimitName = Literal["tokens", "tokens without gradients", "rows with hooks"]
LocalReport = tuple[int, dict[str, int]] | None  # a rank's retries since the last exchange, and its limits


class Recut(Exception):
    """A remedy has been taken. Cut the micro-batches anew, and try again."""


class Shortage(NamedTuple):
    """The micro-batch in which a rank ran out of memory."""

    rank: int
    num_rows: int
    num_tokens: int
    longest: np.ndarray  # the first sample's tokens of its longest row
    longest_length: int

    @classmethod
    def of(cls, rank: int, rows: list[Row]) -> "Shortage":
        row = max(rows, key=lambda row: count_tokens([row]), default=())
        return cls(rank, len(rows), count_tokens(rows), row[0].tokens if row else np.zeros(0), count_tokens([row]))


class Recovery:
    """Every rank holds the same `fit`, except between a local retry and the next exchange."""

    def __init__(self, args: Config) -> None:
        self._args, self.fit = args, Fit()
        self.local = LocalRetries(self.fit, args.full_determinism)
        self.most_tokens = 0  # of any micro-batch that has been trained on
        self._retries = 0
        self._warned: set[str] = set()
        self._was_last_try = False

    def take_retries(self) -> int:
        retries, self._retries = self._retries, 0
        return retries

    def restore(self, fit: Fit) -> None:
        vars(self.fit).update(vars(fit))
        if fit != Fit():
            logger.info(f"The run had run out of memory, and goes on with what fitted: {self._describe()}.")

    def apply(self, network: N) -> N:
        fit = self.fit
        if not (fit.recompute or fit.small_tiles):
            return network
        return dataclasses.replace(
            network,
            recompute_every=1 if fit.recompute else network.recompute_every,
            offload=network.offload or (fit.offload and network.device.type == "cuda"),
            small_tiles=network.small_tiles or fit.small_tiles,
        )

    def report(self) -> LocalReport:
        self.local.exact = self._args.full_determinism
        retries, self.local.count = self.local.count, 0
        return (retries, self.fit.limits) if retries else None

    def merge(self, reports: list[LocalReport]) -> None:
        for rank, report in enumerate(reports):
            if report:
                self._retries += report[0]
                self.fit.limits |= {name: self.fit.limit(name, limit) for name, limit in report[1].items()}
                self._announce(f"Rank {rank} ran out of memory while it sampled or scored completions")

    def succeeded(self) -> None:
        self._was_last_try = False

    def remedy(self, network: Network, shortage: Shortage, limit: LimitName, *, learning: bool) -> None:
        """Take the next remedy, or raise `OutOfMemory`. All ranks must call it alike."""
        fit, exact = self.fit, self._args.full_determinism
        can_cut = shortage.num_rows > 1 and not exact
        cuts_now = can_cut and not (learning and network.dropout)
        if learning and network.recompute_every != 1 and _can_recompute(network):
            fit.recompute = True
        elif (
            not cuts_now
            and learning
            and network.device.type == "cuda"
            and network.recompute_every
            and not network.offload
        ):
            fit.recompute = fit.offload = True
        elif not (cuts_now or exact or network.small_tiles):
            fit.small_tiles = True
        elif can_cut:
            fit.limits[limit] = shortage.num_rows // 2 if limit == "rows with hooks" else shortage.num_tokens // 2
            if not cuts_now:
                self._warn_once("dropout", "To fit in memory, micro-batches are cut. That changes their dropout masks.")
        elif self._was_last_try:
            self._was_last_try = False
            raise self.error(shortage, "Nothing is left to try" + " that keeps the bits" * exact)
        else:
            self._was_last_try = True  # a cache may have been in the way
        self._retries += 1
        self._announce(f"Rank {shortage.rank} ran out of memory on {count(shortage.num_tokens, 'token')}")

    def error(self, shortage: Shortage, reason: str) -> OutOfMemory:
        args = self._args
        fitted = self.most_tokens if 0 < self.most_tokens < shortage.num_tokens else 0
        tokens = fitted or shortage.num_tokens // 2
        if shortage.longest_length > tokens:
            length = "max_completion_length" if hasattr(args, "max_completion_length") else "max_length"
            advice = f"Shorten or remove it, or set {length} so that a row has at most {tokens:,} tokens"
        else:
            advice = f"Set max_tokens_per_micro_batch={tokens}"
        advice += ", which has fitted." if fitted else "."
        if not args.activation_offloading:
            advice += " activation_offloading=True, LoRA and bf16 also save memory."
        return OutOfMemory(
            f"Rank {shortage.rank} ran out of memory in a micro-batch of {count(shortage.num_rows, 'row')}, whose "
            f"longest is {{row}}, with {count(shortage.longest_length, 'token')}. {reason}. {advice}",
            shortage.longest,
        )

    def _announce(self, what: str) -> None:
        message = f"{what}, and tried again with {self._describe() or 'its caches freed'}."
        if not self._warn_once(
            "retry", f"{message} The batch is unchanged. oom_retries counts this and any later time."
        ):
            logger.info(message)

    def _warn_once(self, topic: str, message: str) -> bool:
        if is_first := topic not in self._warned:
            self._warned.add(topic)
            logger.warning(message)
        return is_first

    def _describe(self) -> str:
        fit = self.fit
        flags = {"every block recomputed": fit.recompute, "offloading": fit.offload, "small tiles": fit.small_tiles}
        limits = [f"at most {limit:,} {name} at a time" for name, limit in fit.limits.items()]
        return ", ".join([*(name for name, is_on in flags.items() if is_on), *limits])


def _can_recompute(network: Network) -> bool:
    """A block that ran twice would add to prefix tuning's cache twice."""
    model = network.model
    return bool(find_blocks(model)) and not (
        has_adapter(model) and model.active_peft_config.peft_type == "PREFIX_TUNING"
    )
