"""What a backward pass is going to reach."""

from typing import Any

import torch


def accumulators(tensors: list[torch.Tensor]) -> dict[torch.Tensor, Any]:
    """Each leaf behind the tensors, and the node that adds up its gradient."""
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors if tensor.grad_fn]
    seen = set(waiting)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                waiting.append(node)
    return {node.variable: node for node in seen if hasattr(node, "variable")}
