"""The ranks as FSDP2 sees them: one row that shares the weights, or with hybrid sharding a row for each replica."""

import itertools
import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from abreast.configs import sharding
from abreast.configs.base import Config
from abreast.errors import InputError
from abreast.log import count, logger
from abreast.ranks import world
from abreast.ranks.collectives import gather_objects


def create_mesh(args: Config, device: torch.device) -> DeviceMesh:
    """A mesh of [shard], or of [replica, shard]. All ranks must call it."""
    replicas = sharding.num_replicas(args)
    if replicas is None:
        replicas = _count_hosts()
        if replicas == 1:
            logger.info("hybrid_shard shards over all processes, since they are on one host.")
    if replicas == 1:
        return init_device_mesh(device.type, (world.size(),))
    if world.size() % replicas:
        raise InputError(f"fsdp_config: dp_replicate_size={replicas} must divide the {world.size()} processes.")
    ranks = torch.arange(world.size()).view(replicas, -1)
    logger.info(f"Hybrid sharding: {replicas} replicas, each over {count(ranks.shape[1], 'process', 'processes')}.")
    timeout = timedelta(seconds=args.ddp_timeout)  # `init_device_mesh` would give its groups torch's default
    groups = [dist.new_subgroups_by_enumeration(rows.tolist(), timeout)[0] for rows in (ranks.T, ranks)]
    return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=("replicate", "shard"))


def _count_hosts() -> int:
    # torchrun says how many processes a host has. Containers on different hosts may have one name.
    local_size = os.environ.get("LOCAL_WORLD_SIZE")
    host = (local_size, world.rank() // int(local_size)) if local_size else socket.gethostname()
    hosts = gather_objects(host, label="find the hosts")
    sizes = [len(list(ranks)) for _, ranks in itertools.groupby(hosts)]
    if len(set(sizes)) > 1 or len(sizes) != len(set(hosts)):
        raise InputError(
            "hybrid_shard is refused: every host must run the same number of processes, with consecutive ranks. "
            "Start them so, or use fsdp=True."
        )
    return len(sizes)
