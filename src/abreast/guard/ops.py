"""What each `c10d::` operator is called by users, and which of its arguments the ranks must agree on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch.distributed import ReduceOp

from .call import Call

Arguments = dict[str, Any]
Shapes = tuple[tuple[int, ...], ...]

_REDUCE_OPS = {op.value: name for name, op in ReduceOp.RedOpType.__members__.items()}


@dataclass(frozen=True)
class Op:
    name: str
    argument: str  # the tensors that every rank passes
    shapes: Callable[[Arguments], Shapes] | None = None  # if not simply those tensors'
    peer: str = ""  # the argument that names the other end, for point-to-point with a given rank

    def tensors(self, arguments: Arguments) -> list[torch.Tensor]:
        value = arguments[self.argument]
        return value if isinstance(value, list) else [value]

    def describe(self, arguments: Arguments, members: list[int], label: str, line: str, direct: bool) -> Call:
        held = tuple([(tensor.dtype, tensor.is_sparse, tensor.shape) for tensor in self.tensors(arguments)])
        shapes = self.shapes(arguments) if self.shapes else None
        reduce_op = arguments["reduce_op"].op() if "reduce_op" in arguments else None
        root = arguments.get("root_rank")
        root = members[root] if root is not None and 0 <= root < len(members) else root
        return _call(self.name, held, shapes, reduce_op, root, label, line, direct)


@lru_cache(maxsize=4096)
def _call(
    name: str,
    held: tuple[tuple[torch.dtype, bool, torch.Size], ...],
    shapes: Shapes | None,
    reduce_op: int | None,
    root: int | None,
    label: str,
    line: str,
    direct: bool,
) -> Call:
    dtypes = [("sparse " if sparse else "") + str(dtype).removeprefix("torch.") for dtype, sparse, _ in held]
    dtype = "" if "barrier" in name else " ".join(dtypes if len(set(dtypes)) > 1 else dtypes[:1])
    shape = "".join(str(list(shape)) for shape in ([shape for *_, shape in held] if shapes is None else shapes))
    shape, even_shape = ("", shape) if name == "all_to_all_single" else (shape, "")
    op = "" if reduce_op is None else _REDUCE_OPS[reduce_op]
    return Call(name, dtype, shape, op, root, even_shape, label, line, direct)


def _shapes(tensors: list[torch.Tensor]) -> Shapes:
    return tuple(tensor.shape for tensor in tensors)


def _nothing(arguments: Arguments) -> Shapes:
    return ()


def _parts(own: str, everyone: str) -> Callable[[Arguments], Shapes]:
    """NCCL lets the parts of a gather differ by rank. Then it is the list of them that must agree."""

    def shapes(arguments: Arguments) -> Shapes:
        parts = _shapes(arguments[everyone][0]) if arguments[everyone] else ()
        return parts if len(set(parts)) > 1 else _shapes(arguments[own])

    return shapes


def _if_even(arguments: Arguments) -> Shapes:
    uneven = arguments["input_split_sizes"] or arguments["output_split_sizes"]
    return () if uneven else ((arguments["input"].numel(),),)


OPS = {
    "allreduce_": Op("all_reduce", "tensors"),
    "allreduce_coalesced_": Op("all_reduce_coalesced", "tensors"),
    "reduce_": Op("reduce", "tensors"),
    "broadcast_": Op("broadcast", "tensors"),
    "allgather_": Op("all_gather", "input_tensors", _parts("input_tensors", "output_tensors")),
    "_allgather_base_": Op("all_gather_into_tensor", "input_tensor"),
    "allgather_coalesced_": Op("all_gather_coalesced", "input_list"),
    "allgather_into_tensor_coalesced_": Op("all_gather_into_tensor_coalesced", "inputs"),
    "gather_": Op("gather", "input_tensors"),
    "scatter_": Op("scatter", "output_tensors"),
    "reduce_scatter_": Op("reduce_scatter", "output_tensors", _parts("output_tensors", "input_tensors")),
    "_reduce_scatter_base_": Op("reduce_scatter_tensor", "output_tensor"),
    "reduce_scatter_tensor_coalesced_": Op("reduce_scatter_tensor_coalesced", "outputs"),
    "alltoall_": Op("all_to_all", "input_tensors", _nothing),
    "alltoall_base_": Op("all_to_all_single", "input", _if_even),
    "barrier": Op("barrier", "tensor", _nothing),
    "monitored_barrier_": Op("monitored_barrier", "tensor", _nothing),
    "send": Op("send", "tensors", peer="dst"),
    "recv_": Op("recv", "tensors", peer="src"),
    "recv_any_source_": Op("recv", "tensors"),
}
