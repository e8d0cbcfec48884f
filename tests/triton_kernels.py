"""Triton kernels without a GPU: their numbers in Triton's interpreter, and their compilation for three GPUs.

Both go through the kernel's own launcher, so they see the signatures and constants of a real call. The interpreter has
no arithmetic in bf16, nor `tl.dot`, and it truncates to bf16 where a GPU rounds. It needs `tl.sum(x)` for `x.sum()`.
"""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter, jit

from abreast.model.kernels.twins import coarsest_dtype

# Bytes for one block. Code for sm_80 must also fit the consumer cards, sm_86 and sm_89, which have less than an A100.
SHARED_MEMORY = {75: 64 * 1024, 80: 99 * 1024, 90: 227 * 1024}


@contextmanager
def interpreted():
    """Launches run in the interpreter. Unlike `TRITON_INTERPRET`, this leaves the process able to compile."""

    def launch(function, *args, **kwargs):
        return interpreter.InterpretedFunction(function.fn).run(*args, **kwargs)

    def call(function, *args, **kwargs):
        patches = interpreter._patch_lang(function.fn)
        try:
            return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)
        finally:
            patches.restore()

    with mock.patch.multiple(jit.JITFunction, run=launch, __call__=call), np.errstate(all="ignore"):
        yield


def assert_matches_twin(kernel, *args, **kwargs):
    """Results differ by a few roundings of their largest. Where there is a real GPU, the arguments are on it."""
    expected = kernel.results(kernel.plain, *args, **kwargs)
    if torch.cuda.is_available():
        actual = kernel.results(kernel.launch, *args, **kwargs)
    else:
        with interpreted():
            actual = kernel.results(kernel.launch, *args, **kwargs)
    precision = max(1e-5, 2 * torch.finfo(coarsest_dtype((*args, *kwargs.values()))).eps)
    for result, twin in zip(actual, expected, strict=True):
        largest = twin.nan_to_num(0, 0, 0).abs().max().item() if twin.is_floating_point() and twin.numel() else 0
        torch.testing.assert_close(result, twin, atol=precision * largest, rtol=0, equal_nan=True)


def assert_compiles(kernel, make_args):
    """`make_args(dtype)` gives a call's arguments, in fp16 for sm_75 and in bf16 for the others.

    Nothing runs. Returns the compiled kernels.
    """
    compiled, run = [], jit.JITFunction.run

    def compile_only(function, *args, warmup, **kwargs):
        compiled.append(run(function, *args, warmup=True, **kwargs))

    for arch in SHARED_MEMORY:
        active = SimpleNamespace(
            get_current_device=lambda arch=arch: f"sm_{arch}",
            get_current_stream=lambda _: 0,
            get_current_target=lambda arch=arch: GPUTarget("cuda", arch, 32),
        )
        with mock.patch.object(jit.JITFunction, "run", compile_only), mock.patch.object(jit, "driver") as driver:
            driver.active = active
            kernel.launch(*make_args(torch.float16 if arch < 80 else torch.bfloat16))
    assert {binary.metadata.target.arch for binary in compiled} == set(SHARED_MEMORY)
    for binary in compiled:
        assert binary.asm["cubin"]
        assert binary.metadata.shared <= SHARED_MEMORY[binary.metadata.target.arch], binary.metadata
    return compiled
