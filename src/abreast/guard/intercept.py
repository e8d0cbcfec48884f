"""Puts the guard in the path of every `c10d::` operator, where it records and checks each call before launching it.

Python's `torch.distributed`, DDP's reducer and the functional collectives of FSDP2 and DTensor all go through the
dispatcher, and `BackendSelect` is the last key before the backend's own kernel.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._ops import OpOverload
from torch.distributed import DistError, FileStore, PrefixStore, ProcessGroup, ReduceOp, Store, TCPStore, Work
from torch.distributed import distributed_c10d as c10d

from abreast.guard import config, diagnosis
from abreast.guard.compare import SharedFingerprints, StoreFingerprints
from abreast.guard.heartbeat import HeartbeatClient, agree_on_run_id, clone_store, unwrap_store
from abreast.guard.records import Call, Fingerprint
from abreast.guard.stacks import classify_transport_error, find_user_line
from abreast.guard.state import Activity, CallLog, RankState
from abreast.guard.watchdog import Watchdog

HOST_BACKENDS = {"gloo"}  # those whose blocking calls block the calling thread
_DISPATCH_KEY = torch._C.DispatchKey.BackendSelect
_REDUCE_OPS = {op.value: name for name, op in ReduceOp.RedOpType.__members__.items()}

Arguments = dict[str, Any]  # an operator's, by their names in its schema
Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Op:
    """A `c10d::` operator: its name in `torch.distributed`, and the arguments that the ranks must agree on."""

    name: str
    tensors_arg: str  # the tensors that every rank passes
    get_shapes: Callable[[Arguments], Shapes] | None = None  # if not simply those tensors' shapes
    peer_arg: str = ""  # the other end, for point-to-point with a given rank

    def get_tensors(self, args: Arguments) -> list[torch.Tensor]:
        value = args[self.tensors_arg]
        return value if isinstance(value, list) else [value]

    def describe(self, args: Arguments, global_ranks: list[int], label: str, line: str, direct: bool) -> Call:
        tensors = tuple([(tensor.dtype, tensor.is_sparse, tensor.shape) for tensor in self.get_tensors(args)])
        shapes = self.get_shapes(args) if self.get_shapes else None
        reduce_op = args["reduce_op"].op() if "reduce_op" in args else None
        root = args.get("root_rank")
        if root is not None and 0 <= root < len(global_ranks):
            root = global_ranks[root]
        return _make_call(self.name, tensors, shapes, reduce_op, root, label, line, direct)


@lru_cache(maxsize=4096)  # a training loop repeats its calls, so each is formatted and hashed once
def _make_call(
    name: str,
    tensors: tuple[tuple[torch.dtype, bool, torch.Size], ...],
    shapes: Shapes | None,
    reduce_op: int | None,
    root: int | None,
    label: str,
    line: str,
    direct: bool,
) -> Call:
    dtypes = [("sparse " if sparse else "") + str(dtype).removeprefix("torch.") for dtype, sparse, _ in tensors]
    dtype = "" if "barrier" in name else " ".join(dtypes if len(set(dtypes)) > 1 else dtypes[:1])
    if shapes is None:
        shapes = tuple(shape for _, _, shape in tensors)
    shape_text = "".join(str(list(shape)) for shape in shapes)
    shape, even_shape = ("", shape_text) if name == "all_to_all_single" else (shape_text, "")
    reduce_op_name = "" if reduce_op is None else _REDUCE_OPS[reduce_op]
    return Call(name, dtype, shape, reduce_op_name, root, even_shape, label, line, direct)


def _no_shapes(args: Arguments) -> Shapes:
    return ()


def _shard_shapes(shard_arg: str, all_shards_arg: str) -> Callable[[Arguments], Shapes]:
    """NCCL lets the shards of a gather differ by rank. Then it is the list of all their shapes that must agree."""

    def get_shapes(args: Arguments) -> Shapes:
        shapes = tuple(tensor.shape for tensor in args[all_shards_arg][0]) if args[all_shards_arg] else ()
        return shapes if len(set(shapes)) > 1 else tuple(tensor.shape for tensor in args[shard_arg])

    return get_shapes


def _even_split_shapes(args: Arguments) -> Shapes:
    has_splits = args["input_split_sizes"] or args["output_split_sizes"]
    return () if has_splits else ((args["input"].numel(),),)


OPS = {
    "allreduce_": Op("all_reduce", "tensors"),
    "allreduce_coalesced_": Op("all_reduce_coalesced", "tensors"),
    "reduce_": Op("reduce", "tensors"),
    "broadcast_": Op("broadcast", "tensors"),
    "allgather_": Op("all_gather", "input_tensors", _shard_shapes("input_tensors", "output_tensors")),
    "_allgather_base_": Op("all_gather_into_tensor", "input_tensor"),
    "allgather_coalesced_": Op("all_gather_coalesced", "input_list"),
    "allgather_into_tensor_coalesced_": Op("all_gather_into_tensor_coalesced", "inputs"),
    "gather_": Op("gather", "input_tensors"),
    "scatter_": Op("scatter", "output_tensors"),
    "reduce_scatter_": Op("reduce_scatter", "output_tensors", _shard_shapes("output_tensors", "input_tensors")),
    "_reduce_scatter_base_": Op("reduce_scatter_tensor", "output_tensor"),
    "reduce_scatter_tensor_coalesced_": Op("reduce_scatter_tensor_coalesced", "outputs"),
    "alltoall_": Op("all_to_all", "input_tensors", _no_shapes),
    "alltoall_base_": Op("all_to_all_single", "input", _even_split_shapes),
    "barrier": Op("barrier", "tensor", _no_shapes),
    "monitored_barrier_": Op("monitored_barrier", "tensor", _no_shapes),
    "send": Op("send", "tensors", peer_arg="dst"),
    "recv_": Op("recv", "tensors", peer_arg="src"),
    "recv_any_source_": Op("recv", "tensors"),
}


class Interceptor:
    """Guards the calls in one default process group and its subgroups, and starts their watchdog."""

    def __init__(self, world: ProcessGroup, settings: config.Settings, activity: Activity) -> None:
        store, rank = _get_store(world), world.rank()
        timeout = _get_timeout(world, world._device_types[0])
        run_id = agree_on_run_id(store, rank)
        prior_calls = {str(group.group_name): count for group in c10d._world.pg_map if (count := _count_calls(group))}
        self._activity = activity
        self._state = RankState(rank, world.size(), timeout, settings, activity, prior_calls=prior_calls)
        self._store_address = _store_address(store)
        self._groups: dict[tuple[str, str], tuple[CallLog, list[int]] | None] = {}  # by name and device type
        # The watchdog has a connection of its own, since this one blocks in `_wait_for_all_ranks`.
        self._store = PrefixStore(run_id, clone_store(store))
        self._store_fingerprints = StoreFingerprints(self._store)
        self._shared_fingerprints = SharedFingerprints(run_id, rank, world.size())
        client = HeartbeatClient(PrefixStore(run_id, clone_store(store)), rank, activity.clock)
        self.watchdog = Watchdog(self._state, client, run_id)
        self.watchdog.start()

    def run(self, op: Op, args: Arguments, launch: Callable[[], object]) -> object:
        """Record a call, check it, and return what `launch` does. That reads `args`, which may be changed first."""
        tensors = op.get_tensors(args)
        if not tensors or tensors[0].is_meta:  # torch refuses it, or is only tracing
            return launch()
        group = self._look_up_group(ProcessGroup.unbox(args["process_group"]), tensors[0].device)
        if group is None:
            return launch()
        log, global_ranks = group
        self._activity.progress += 1
        call = op.describe(args, global_ranks, self._activity.exchange.label, *find_user_line())
        if op.name not in ("send", "recv"):
            return self._run_collective(log, call, args, launch)
        if not op.peer_arg:
            self._state.any_source = True
        elif 0 <= args[op.peer_arg] < len(global_ranks):
            rank, peer = self._state.rank, global_ranks[args[op.peer_arg]]
            p2p_log = self._get_p2p_log(log, rank, peer) if op.name == "send" else self._get_p2p_log(log, peer, rank)
            p2p_log.append(call, blocking=_in_blocking_p2p(), background=_on_background_thread())
        return launch()

    def _run_collective(self, log: CallLog, call: Call, args: Arguments, launch: Callable[[], object]) -> object:
        blocking = not args.get("async_op", False)
        seq = log.append(call, blocking=blocking, background=_on_background_thread())
        if log.on_host or call.label:
            self._check_fingerprint(log, seq, call)
        if not log.on_host:
            if call.label:
                self._wait_for_all_ranks(log)
            return launch()
        # The guard's deadline takes the place of gloo's, which cannot tell a peer that advances from one that hangs.
        if (blocking or call.label) and args.get("timeout") == -1 and log.timeout >= self._state.deadline(log):
            args["timeout"] = int(config.NO_TIMEOUT.total_seconds() * 1000)
            log.timeout_lifted = True
        return self._launch_and_wait(log, launch) if blocking else launch()

    def _check_fingerprint(self, log: CallLog, seq: int, call: Call) -> None:
        ours = call.fingerprint
        first = self._shared_fingerprints.get_or_set(log.comm, seq, ours, self._ask_store)
        if first != ours and first.conflicts(ours, strict=self._state.settings.strict):
            self._state.fault = diagnosis.hash_mismatch_fault(log.comm, seq, [self._state.rank])
            self.watchdog.wait_for_fault(config.NO_TIMEOUT.total_seconds())
            raise RuntimeError(f"{call} at {call.line} differs from another rank's call.")

    def _ask_store(self, comm: str, seq: int, ours: Fingerprint) -> Fingerprint:
        if not self.watchdog.offline:
            with suppress(DistError):  # the watchdog deals with a lost store
                return self._store_fingerprints.get_or_set(comm, seq, ours)
        return ours

    def _wait_for_all_ranks(self, log: CallLog) -> None:
        """A barrier in the store before an exchange's first call, since NCCL's own timeout starts at the launch."""
        exchange = self._activity.exchange
        if exchange.synced or self.watchdog.offline:
            return
        exchange.synced = log.in_collective = log.timeout_lifted = True
        try:
            with suppress(DistError):
                generation, arrival = divmod(self._store.add(f"arrived/{log.comm}", 1) - 1, len(log.ranks))
                if arrival == len(log.ranks) - 1:
                    self._store.set(f"go/{log.comm}/{generation}", "1")
                    self._store.delete_key(f"go/{log.comm}/{generation - 1}")
                else:
                    self._store.wait([f"go/{log.comm}/{generation}"], config.NO_TIMEOUT)
        finally:
            log.in_collective = False

    def _launch_and_wait(self, log: CallLog, launch: Callable[[], Any]) -> object:
        """Wait here, so that the guard knows that this rank waits, and is the first to see a broken connection."""
        log.in_collective = True
        try:
            result = launch()
            if result is not None:
                Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        except RuntimeError as error:
            if classify_transport_error(error) == "broken":
                self.watchdog.wait_for_fault(config.LOST_RANK_TIMEOUT)
            raise
        finally:
            self._activity.progress += 1
            log.in_collective = log.blocked = False
        return result

    def _look_up_group(self, group: ProcessGroup, device: torch.device) -> tuple[CallLog, list[int]] | None:
        """The group's log, and its global ranks by group rank. None if the group is not one to guard."""
        if group not in c10d._world.pg_group_ranks:
            return None
        key = (group.group_name, device.type)
        if key not in self._groups:
            self._groups[key] = self._register_group(group, device)
        return self._groups[key]

    def _register_group(self, group: ProcessGroup, device: torch.device) -> tuple[CallLog, list[int]] | None:
        # A group on another store, such as one shared with an inference server, numbers its ranks in another world.
        if not has_peers(group) or _store_address(_get_store(group)) != self._store_address:
            return None
        name, ranks = group.group_name, c10d.get_process_group_ranks(group)
        backend = group._get_backend(device).name().lower()
        comm = f"{name}/{backend}/{min(ranks)}@{self._state.prior_calls.get(name, 0)}"
        timeout = _get_timeout(group, device)
        log = CallLog(comm, name, ranks, on_host=backend in HOST_BACKENDS, timeout=timeout, p2p=False)
        return self._state.logs.setdefault(comm, log), ranks

    def _get_p2p_log(self, group_log: CallLog, src: int, dst: int) -> CallLog:
        comm, logs = f"{group_log.comm}/{src}>{dst}", self._state.logs
        if comm not in logs:
            logs[comm] = CallLog(comm, group_log.group, {src, dst}, on_host=False, timeout=group_log.timeout, p2p=True)
        return logs[comm]


def register_kernels(get_interceptor: Callable[[], Interceptor | None]) -> torch.library.Library:
    """Route every call to the current interceptor, if any. The kernels last as long as the library returned."""
    library = torch.library.Library("c10d", "IMPL")
    for name, op in OPS.items():
        kernel = _make_kernel(getattr(torch.ops.c10d, name).default, op, get_interceptor)
        library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library


def _make_kernel(
    overload: OpOverload, op: Op, get_interceptor: Callable[[], Interceptor | None]
) -> Callable[..., object]:
    defaults = {argument.name: argument.default_value for argument in overload._schema.arguments}

    def kernel(keyset: torch._C.DispatchKeySet, *values: object) -> object:
        args = {**defaults, **dict(zip(defaults, values, strict=False))}

        def launch() -> object:
            return overload.redispatch(keyset.remove(_DISPATCH_KEY), *args.values())

        interceptor = get_interceptor()
        return interceptor.run(op, args, launch) if interceptor else launch()

    # A collective at a graph break runs with torch.compile's frame hook on, which would try to compile the guard.
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(kernel.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return kernel


def has_peers(group: ProcessGroup) -> bool:
    return isinstance(group, ProcessGroup) and group.size() > 1 and c10d._world.pg_map[group][0] != "fake"


def _get_store(group: ProcessGroup) -> Store:
    return c10d._world.pg_map[group][1]


def _get_timeout(group: ProcessGroup, device: torch.device) -> float:
    try:
        return group._get_backend(device).options._timeout.total_seconds()
    except (AttributeError, RuntimeError):  # a third party's backend
        return config.DEFAULT_DEADLINE


def _count_calls(group: ProcessGroup) -> int:
    try:
        return group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    except RuntimeError:  # the backend does not count
        return 0


def _store_address(store: Store) -> object:
    base = unwrap_store(store)
    if isinstance(base, TCPStore):
        return base.host, base.port
    return base.path if isinstance(base, FileStore) else type(base)  # type: ignore[attr-defined]


def _on_background_thread() -> bool:
    """Whether the main thread goes on during this call. It does not while autograd's threads work for it."""
    return threading.get_ident() != threading.main_thread().ident and torch._C._current_graph_task_id() == -1


def _in_blocking_p2p() -> bool:
    """`dist.send` and `dist.recv` reach the dispatcher just as `isend` and `irecv` do, and then wait."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("abreast.guard.", "torch.distributed.")):
        frame = frame.f_back
        if frame.f_code.co_name in ("send", "recv") and frame.f_globals.get("__package__") == "torch.distributed":
            return True
    return False
