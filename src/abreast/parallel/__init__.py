"""Training on several processes: one `Engine` interface, implemented with replicas, FSDP2 or DeepSpeed."""

from abreast.configs import sharding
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
    if sharding.uses_deepspeed(args):
        return DeepSpeedEngine(args)
    if args.deepspeed:
        offload = ", which offloads weights, gradients and the optimizer together" * sharding.cpu_offload(args)
        logger.info(f"DeepSpeed's ZeRO stage 3 runs on FSDP2{offload}. What the docs say of fsdp applies.")
    return FSDPEngine(args)
