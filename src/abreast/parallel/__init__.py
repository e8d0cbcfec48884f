"""Training on several processes: one `Engine` interface, implemented with replicas, FSDP2 or DeepSpeed."""

from abreast.configs.base import Config
from abreast.log import logger
from abreast.parallel.deepspeed import DeepSpeedEngine
from abreast.parallel.engine import Engine
from abreast.parallel.fsdp import FSDPEngine
from abreast.parallel.replicated import ReplicatedEngine
from abreast.ranks import world

__all__ = ["Engine", "create_engine"]


def create_engine(args: Config) -> Engine:
    if not (args.fsdp or args.deepspeed):
        return ReplicatedEngine(args)
    if world.size() == 1:
        logger.info(f"{'fsdp' if args.fsdp else 'deepspeed'} has no effect: one process has nobody to share with.")
        return ReplicatedEngine(args)
    return FSDPEngine(args) if args.fsdp else DeepSpeedEngine(args)
