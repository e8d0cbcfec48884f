"""How long a run is."""

import math
import sys
from typing import Any, NamedTuple

from abreast.errors import InputError
from abreast.loop.feed import Feed, Order
from abreast.loop.step import Method

ENDLESS = sys.maxsize


class Schedule(NamedTuple):
    steps: int
    epochs: int
    steps_per_epoch: int | None


def schedule(args: Any, feed: Feed, order: Order, method: Method) -> Schedule:
    sizes = feed.sizes(order)
    if sizes is None:
        return Schedule(args.max_steps, ENDLESS, None) if args.max_steps > 0 else _until_the_stream_ends(args)
    full, rest = sizes
    per_epoch = full * method.steps_in(order.size) + (method.steps_in(rest) if rest else 0)
    if not per_epoch:
        raise InputError(
            f"dataloader_drop_last=True leaves nothing: train_dataset does not fill one batch of {order.size}."
        )
    if args.max_steps > 0:
        return Schedule(args.max_steps, ENDLESS, per_epoch)
    return Schedule(math.ceil(args.num_train_epochs * per_epoch), math.ceil(args.num_train_epochs), per_epoch)


def _until_the_stream_ends(args: Any) -> Schedule:
    shares = (args.warmup_steps, args.logging_steps, args.eval_steps, args.save_steps, args.num_train_epochs % 1)
    if not args.lr_scheduler_type.value.startswith("constant") or any(0 < (share or 0) < 1 for share in shares):
        raise InputError(
            "train_dataset is a stream, so the number of steps is unknown. Set max_steps; or, to read it to its end, "
            "set lr_scheduler_type='constant' and count epochs and steps in whole numbers."
        )
    return Schedule(ENDLESS, int(args.num_train_epochs), None)
