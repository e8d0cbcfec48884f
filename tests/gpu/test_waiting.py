"""Inside a micro-batch the host reads no tensor, so a GPU's queue never runs dry."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from abreast.loop.passes import Passes
from tests import runs
from tests.gpu.test_attention import cuda

MAKERS = {
    "sft": runs.sft,
    "grpo": lambda **config: runs.grpo(beta=0.1, top_entropy_quantile=0.5, **config),
    "dpo": lambda **config: runs.preferring("DPO", **config),
    "kto": lambda **config: runs.preferring("KTO", **config),
    "reward": lambda **config: runs.preferring("Reward", **config),
}


class Reads(TorchDispatchMode):
    """Notes the operators whose result, or its shape, the host needs."""

    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_dispatch__(self, operator, _, arguments=(), options=None):
        if operator.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2"):
            self.found.append(operator)
        return operator(*arguments, **(options or {}))


@pytest.mark.parametrize("device", ["cpu", cuda])
@pytest.mark.parametrize("method", MAKERS)
def test_a_micro_batch_never_waits_for_the_device(method, device, monkeypatch):
    batch, found, watched = Passes.batch, [], []

    def watching(*arguments, **options):
        if not torch.is_grad_enabled():
            return batch(*arguments, **options)
        watched.append(1)
        try:
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("error")
            with Reads(found):
                return batch(*arguments, **options)
        finally:
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Passes, "batch", watching)
    MAKERS[method](max_steps=1, use_cpu=device == "cpu", bf16=False).train()
    assert watched and not found
