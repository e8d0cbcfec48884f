"""Where a trainer's weights live, and which engine trains them."""

from abreast.configs.base import Config
from abreast.log import logger
from abreast.ranks import world
from abreast.trainers.engines.fsdp import Fsdp
from abreast.trainers.engines.replicas import Replicas
from abreast.trainers.engines.zero import DeepSpeed


def choose(args: Config) -> Replicas:
    if world.size() == 1 and (args.fsdp or args.deepspeed):
        logger.info(f"{'fsdp' if args.fsdp else 'deepspeed'} has no effect: one process has nobody to share with.")
        return Replicas(args)
    return Fsdp(args) if args.fsdp else DeepSpeed(args) if args.deepspeed else Replicas(args)
