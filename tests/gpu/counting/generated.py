"""Counting Triton kernels: the library's own, and those that inductor generates for a `@fused` function.

`torch.compile` runs as it does on a GPU, up to the source of its kernels. The wrapper that it writes runs too, with its
allocations and its launches. Only the kernels are not built.
"""

import functools
import math
import os
import re
import sys
import tempfile
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver, jit

from abreast.model.kernels.compiled import CompiledKernel
from tests.gpu.counting.costs import Cost, size
from tests.gpu.runtime import map_tensors


def _attend_pieces(call):
    """It reads the tokens that rows have, and a prompt once for each block of its group's queries."""
    (_, kv_heads, _, _), heads = call.keys.shape, call.query.shape[1]
    lengths = (call.offsets + 1, call.prompt_lengths)
    own, shared = (part.clamp(max=call.WINDOW) if call.WINDOW else part for part in lengths)
    prompts = dict(zip((call.cells // call.group_size).tolist()[::-1], shared.tolist()[::-1], strict=True))
    tokens, width = int(own.sum()) + call.blocks_per_group * sum(prompts.values()), call.KEY_DIM + call.VALUE_DIM
    moved = tokens * kv_heads * width * call.keys.itemsize + size(call.query, call.partial, call.log_sums)
    return Cost(moved, 2 * int((own + shared).sum()) * heads * width)


# By a kernel's name, the cost of its launch as a function of its arguments, which hold numbers where those are known.
RULES = {
    "attend_pieces": _attend_pieces,
    "advance_state": lambda call: Cost(2 * size(call.state) + size(call.query, call.key, call.value, call.output)),
    "merge_pieces": lambda call: Cost(size(call.partial, call.log_sums, call.output)),
}


def install(device):
    _count_own_kernels(device)
    _count_inductor_kernels(device)


def _count_own_kernels(device):
    def run(kernel, *args, **kwargs):
        name, given = kernel.fn.__name__, dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        with torch._C._DisableTorchDispatch():
            arguments = SimpleNamespace(**map_tensors(device.known, given))
            device.launch(f"{name} (Triton)", functools.partial(RULES[name], arguments))

    jit.JITFunction.run = run


class _InductorKernel:
    """A tensor costs its size, or what the kernel's loads and stores can reach of it if that is less."""

    def __init__(self, device, name, source):
        self._device, self._name = device, name
        parameters = re.search(r"^def triton_\w*\((.*)\):", source, re.MULTILINE)[1]
        self._parameters = [parameter.split(":")[0].strip() for parameter in parameters.split(",")]
        self._accesses = {
            name: [len(re.findall(rf"tl\.(?:{verbs})\({name}\b", source)) for verbs in ("load", r"store|atomic_\w+")]
            for name in self._parameters
        }

    def run(self, *args, **_):
        arguments = dict(zip(self._parameters, args, strict=False))
        # A kernel over a list of tensors has their sizes in its source.
        counts = [value for name, value in arguments.items() if name.endswith("numel")] or [math.inf]
        moved = 0
        for name, tensor in arguments.items():
            if isinstance(tensor, torch.Tensor):
                reach = math.prod(counts) * tensor.itemsize
                moved += sum(min(size(tensor), count * reach) for count in self._accesses[name] if count)
                if self._accesses[name][1]:
                    self._device.forget(tensor)
        self._device.launch(f"{_fused_name()} (inductor)", Cost(moved))


def _fused_name():
    frame = sys._getframe(1)
    while frame and frame.f_code is not CompiledKernel.launch.__code__:
        frame = frame.f_back
    return frame.f_locals["self"].name if frame else "compiled"


def _count_inductor_kernels(device):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{tempfile.gettempdir()}/simulated-inductor-{os.getuid()}"
    from torch._dynamo import device_interface
    from torch._inductor import async_compile, config
    from torch._inductor.fx_passes import joint_graph

    # Both compute on the device, where no mode sees it.
    joint_graph.lazy_init, config.joint_graph_constant_folding = lambda *_: None, False
    config.compile_threads, config.use_static_cuda_launcher, config.bundle_triton_into_fx_graph_cache = 1, False, False
    async_compile.AsyncCompile.triton = lambda _, name, source, **__: _InductorKernel(device, name, source)
    major, minor = device.capability
    driver.set_active(SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 10 * major + minor, 32)))
    for name in ("current_device", "set_device", "get_device_properties", "is_bf16_supported", "synchronize"):
        setattr(device_interface.CudaInterface, name, staticmethod(getattr(torch.cuda, name)))
    torch._C._cuda_getCurrentRawStream = lambda _: 0
    torch._C._dynamo.guards._empty_strided_cuda = lambda shape, stride, dtype: torch.empty_strided(
        shape, stride, dtype=dtype, device="cuda"
    )
    torch.utils._triton.has_triton.cache_clear()
