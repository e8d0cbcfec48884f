"""Where a model computes, which is not always where its weights are kept."""

import torch
from torch import nn


def compute_device(model: nn.Module) -> torch.device:
    """The device of the model's inputs. FSDP2 may keep its shards on the host, and copy them over for each pass."""
    weight = next(model.parameters())
    mesh = getattr(weight, "device_mesh", None)
    if mesh is not None and mesh.device_type != weight.device.type:
        return torch.device(mesh.device_type, torch.accelerator.current_device_index())
    return weight.device
