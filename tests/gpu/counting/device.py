"""The device that counts. Its tensors have shapes and addresses, and no memory.

The host must still read some numbers. A small tensor is `known` if it follows from the host's data alone, as positions
and lengths do. Whatever depends on a weight reads as zero, and `all` and `allclose` hold of it. So every check at first
use passes, and every sampled token is 0.
"""

import functools
import mmap
import warnings
from collections import Counter, defaultdict
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from tests.gpu import driver
from tests.gpu.counting import costs, generated, operators
from tests.gpu.runtime import CONTEXT, EMPTY, HOST, Pool, Runtime, aten, find_tensors, map_tensors, place, view_like

_KNOWN_BYTES = 2**21  # the most that a known tensor has
_HOLLOW_BYTES = 2**25  # an empty tensor on the host that has more is not given memory either
_META = torch.device("meta")
_COMPARISONS = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge}
_ZEROS = {aten.zeros, aten.zeros_like, aten.new_zeros}


class Count(NamedTuple):
    """What has happened since `reset`.

    Attributes:
        peak: The device's bytes, with the CUDA context.
        host: The peak of the host's bytes that are pinned, came from the device, or are large and empty.
        copied: Bytes between host and device.
        operations: Launches, ms and bytes, by the place in the code and the operator.
        holders: The device's bytes at its peak, by the place that allocated them.
    """

    launches: int
    ms: float
    peak: int
    host: int
    copied: int
    waits: int
    recordings: int
    replays: int
    operations: dict[tuple[str, str], tuple[float, float, float]]
    holders: dict[str, int]

    def profile(self, lines=25):
        """The costliest operations, and the largest holders of memory."""
        operations = sorted(self.operations.items(), key=lambda item: -item[1][1])
        rest = np.sum([(0, 0, 0), *(figures for _, figures in operations[lines:])], 0)
        text = [
            f"{self.launches:,} launches, {self.ms:,.2f} ms, peak {self.peak / 1e9:.2f} GB, host {self.host / 1e9:.2f} "
            f"GB, copied {self.copied / 1e9:.2f} GB, {self.waits} waits",
            f"{'launches':>9} {'ms':>10} {'GB moved':>9}",
        ]
        for (where, name), (launches, ms, moved) in [*operations[:lines], (("", "the rest"), rest)]:
            text.append(f"{launches:9,.0f} {ms:10,.2f} {moved / 1e9:9,.2f}  {name}  {where}")
        text.append(f"{'GB at the peak':>30}")
        text += [
            f"{size / 1e9:30.2f}  {where}" for where, size in Counter(self.holders).most_common(lines // 2) if size
        ]
        return "\n".join(text)


class _Plan(NamedTuple):
    """What an operator does with arguments of given shapes. `results` are on the meta device, or arguments' indices."""

    results: object
    written: list[int]
    cost: costs.Cost | None


class Counting(Runtime):
    def __init__(self, size=80 * 10**9, capability=(9, 0)):
        super().__init__(capability, size)
        self._plans = {}
        self.reset()

    def install(self):
        driver.hollow.value = True
        super().install()
        operators.register()
        generated.install(self)
        device = self

        class Graph:
            """Holds what a replay must do again: count each launch, and update the known tensors."""

            def __init__(self):
                self.steps, self._pool = [], Pool()

            def pool(self):
                return self._pool

            def replay(self):
                device._events["replays"] += 1
                with torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
                    for step in self.steps:
                        step()

        torch.cuda.CUDAGraph, torch.cuda.graph = Graph, self._capturing
        return self

    def reset(self):
        self._operations, self._events = defaultdict(lambda: [0, 0.0, 0]), Counter()
        self.memory.reset_peak()
        self.host_memory.reset_peak()

    def count(self):
        operations = {key: tuple(figures) for key, figures in self._operations.items()}
        launches, ms = (sum(figures[column] for figures in operations.values()) for column in (0, 1))
        events = (self._events[name] for name in ("copied", "waits", "recordings", "replays"))
        peaks = self.memory.peak + CONTEXT, self.host_memory.peak
        return Count(launches, ms, *peaks, *events, operations, self.memory.at_peak)

    def wait(self):
        super().wait()
        self._events["waits"] += 1

    def launch(self, name, cost):
        """`cost` may be a function of known tensors, which a graph then asks at each replay."""
        key, first = (place(), name), cost() if callable(cost) else cost
        if first.workspace:
            self.memory.take(first.workspace, f"{name}'s workspace")

        def add(cost):
            figures = self._operations[key]
            figures[:] = figures[0] + cost.launches, figures[1] + 1e3 * cost.seconds, figures[2] + cost.bytes

        if self.capture:
            self.capture.steps.append(lambda: add(cost() if callable(cost) else cost))
        else:
            add(first)

    def known(self, tensor):
        """The tensor on the host if its numbers are known, and else on the meta device."""
        values = _values(tensor)
        return _on_meta(tensor) if values is None else view_like(tensor, values)

    def forget(self, tensor):
        vars(tensor.untyped_storage()).pop("values", None)

    def run(self, operator, args, kwargs, tensors, target):
        family = operator.overloadpacket
        if target.type != "cuda" and not any(map(_is_hollow, tensors)):
            if family not in EMPTY or target != HOST:
                return operator(*args, **kwargs)
        elif target == _META:
            return operator(*map_tensors(_on_meta, args), **kwargs)
        if family in (aten.equal, aten.allclose, aten._local_scalar_dense):
            if all(_values(tensor) is not None for tensor in tensors):
                return operator(*map_tensors(self.known, args), **kwargs)
            return torch.zeros((), dtype=args[0].dtype).item() if family is aten._local_scalar_dense else True
        if _has_dynamic_shape(operator, args, kwargs):
            return self._run_on_host(operator, args, kwargs)

        key = operator, _signature(args), _signature(tuple(kwargs.items()))
        plan = self._plans.get(key) or self._plans.setdefault(key, _plan(operator, args, kwargs, tensors))
        results = _map_results(lambda result: self._create(result, tensors, target, family), plan.results)
        if family in EMPTY:
            return results
        outputs = [*(tensors[index] for index in plan.written), *find_tensors(results)]
        if plan.cost and any(tensor.is_cuda for tensor in (*tensors, *outputs)):
            cost = plan.cost
            if operator.namespace == "torch_attn":
                cost = functools.partial(costs.varlen_cost, operator, *self._known((args, kwargs, results)))
            self.launch(family.__name__, cost)
            if family in (aten._to_copy, aten.copy_) and outputs[0].is_cuda != tensors[-1].is_cuda:
                self._events["copied"] += outputs[0].nbytes
        self._follow_values(operator, args, kwargs, tensors, [tensors[index] for index in plan.written], results)
        return results

    def _known(self, nested):
        return map_tensors(self.known, nested)

    def _create(self, result, tensors, target, family):
        if isinstance(result, _Argument):
            return tensors[result]
        if target.type == "cuda":
            return self.allocate(result.shape, result.stride(), result.dtype)
        size = result.untyped_storage().nbytes()
        if size <= (_HOLLOW_BYTES if family in EMPTY else _KNOWN_BYTES):
            return torch.empty_strided(result.shape, result.stride(), dtype=result.dtype).zero_()
        with warnings.catch_warnings(action="ignore"):  # that it cannot be written
            zeros = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
            storage = torch.frombuffer(zeros, dtype=torch.uint8).untyped_storage()
        storage.block = self.host_memory.take(size, place())
        return view_like(result, storage)

    def _follow_values(self, operator, args, kwargs, tensors, written, results):
        """Compute the outputs on the host, if they are small and the inputs are known."""
        family = operator.overloadpacket
        new = [result for result in find_tensors(results) if not any(result is tensor for tensor in written)]
        read = tensors[1:] if family in (aten.copy_, aten.fill_, aten.zero_) else tensors
        is_large = any(tensor.untyped_storage().nbytes() > _KNOWN_BYTES for tensor in (*written, *new))
        if is_large or torch.Tag.nondeterministic_seeded in operator.tags or operator.namespace != "aten":
            computable = False
        elif family in _ZEROS:  # an optimizer's moments would take much memory
            computable = not results.is_floating_point()
        else:
            computable = operator not in operators.SHAPES and all(_values(tensor) is not None for tensor in read)
        if not computable:
            for tensor in written:
                self.forget(tensor)
            if family is aten.all:
                view_like(results, _make_known(results)).fill_(True)
            elif family in _COMPARISONS and results.numel() == 1:
                view_like(results, _make_known(results)).copy_(operator(*map_tensors(self._or_zeros, args)))
            return
        for tensor in (*written, *new):
            _make_known(tensor)
        args, kwargs, new = self._known((args, {**kwargs, "device": HOST} if "device" in kwargs else kwargs, new))

        def compute():
            for output, result in zip(new, find_tensors(operator(*args, **kwargs)), strict=False):
                output.copy_(result)

        compute()
        if self.capture:
            self.capture.steps.append(compute)

    def _or_zeros(self, tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype) if _values(tensor) is None else self.known(tensor)

    def _run_on_host(self, operator, args, kwargs):
        """For an operator whose result has a size that depends on numbers."""

        def to_device(result):
            tensor = self.allocate(result.shape, result.stride(), result.dtype)
            view_like(tensor, _make_known(tensor)).copy_(result)
            return tensor

        results = operator(*map_tensors(self._or_zeros, args), **kwargs)
        self.launch(operator.overloadpacket.__name__, costs.Cost(costs.size(args, results)))
        return map_tensors(to_device, results)

    @contextmanager
    def _capturing(self, graph, pool=None, **_):
        memory, graph._pool = self.memory, pool or graph.pool()
        before = memory.peak, memory.at_peak
        memory.reset_peak()
        self.capture = graph
        self._events["recordings"] += 1
        try:
            yield
        finally:
            self.capture = None
        if (temporaries := memory.peak - memory.allocated) > (pool := graph.pool()).size:
            pool.block = None
            pool.size, pool.block = temporaries, memory.take(temporaries, "CUDA graphs")
        if before[0] > memory.peak:
            memory.peak, memory.at_peak = before


class _Argument(int):
    """A result that is the operator's own argument, by its index among the tensors."""


def _plan(operator, args, kwargs, tensors):
    args, kwargs = map_tensors(_on_meta, (args, {**kwargs, "device": _META} if "device" in kwargs else kwargs))
    indices = {id(tensor): index for index, tensor in enumerate(find_tensors((args, *kwargs.values())))}
    arguments = costs.named(operator, args, kwargs)
    schema = operator._schema.arguments
    written = find_tensors([arguments[part.name] for part in schema if part.alias_info and part.alias_info.is_write])
    results = operators.SHAPES.get(operator, operator)(*args, **kwargs)
    new = [result for result in find_tensors(results) if id(result) not in indices]
    idle = not any(tensor.numel() for tensor in (*new, *written))
    return _Plan(
        map_tensors(lambda result: _Argument(indices[id(result)]) if id(result) in indices else result, results),
        [indices[id(tensor)] for tensor in written],
        None if idle else costs.operator_cost(operator, args, kwargs, new, written),
    )


def _map_results(function, nested):
    if isinstance(nested, list | tuple):
        return type(nested)([_map_results(function, part) for part in nested])
    return function(nested) if isinstance(nested, torch.Tensor | _Argument) else nested


def _signature(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return (type(value), value) if isinstance(value, int | float) else value


def _on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _is_hollow(tensor):
    return tensor.is_cuda or (tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "block"))


def _values(tensor):
    """The storage on the host that has the tensor's numbers, or None."""
    storage = tensor.untyped_storage()
    return getattr(storage, "values", None) if _is_hollow(tensor) else storage


def _make_known(tensor):
    if _values(tensor) is None:
        storage = tensor.untyped_storage()
        storage.values = torch.zeros(storage.nbytes(), dtype=torch.uint8).untyped_storage()
    return _values(tensor)


def _has_dynamic_shape(operator, args, kwargs):
    if operator is aten.index.Tensor:
        return any(index.dtype == torch.bool for index in find_tensors(args[1]))
    return torch.Tag.dynamic_output_shape in operator.tags and kwargs.get("output_size") is None
