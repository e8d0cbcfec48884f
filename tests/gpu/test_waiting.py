"""Inside a micro-batch the host never waits for the device, so a GPU's queue is never empty."""

import pytest
import torch

from abreast.objectives.importance import ImportanceCorrection
from abreast.parallel.passes import Passes
from tests.gpu.test_trainers import create_trainer
from tests.gpu.watching import cuda
from tests.marks import usually
from tests.trainers.test_skipping import constant_on_even_rows

pytestmark = pytest.mark.slow

CASES = {
    "sft": ("SFT", {"eval_strategy": "steps", "eval_steps": 1}),
    "experts": ("SFT", {"kind": "mixtral", "router_aux_loss_coef": 0.1}),
    "recurrent": ("GRPO", {"kind": "qwen3_5_text"}),
    "dpo": ("DPO", {}),
    "kto": ("KTO", {}),
    "reward": ("Reward", {}),
    "grpo": ("GRPO", {"top_entropy_quantile": 0.5, "off_policy_mask_threshold": 1.0, "entropy_coef": 0.1}),
    "grpo-reused": ("GRPO", {"beta": 0.0, "num_iterations": 2, "max_steps": 2, "reward": constant_on_even_rows}),
    "rloo": ("RLOO", {"beta": 0.0}),
    "ppo": ("PPO", {"kl_penalty": "full"}),
}


def stalls(device, method, prepare=lambda _: None, **config):
    """The functions that waited in a run with micro-batches of one row, and in one with micro-batches of eight."""
    results = []
    for rows in (8, 1, 8):  # a kernel's check at first use waits
        sizes = {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows}
        trainer = create_trainer(method, **{"max_steps": 1, "use_cpu": False, **sizes, **config})
        prepare(trainer)
        device.stalls.clear()
        device.busy = False
        trainer.train()
        results.append(dict(device.stalls))
    return results[1:]


@pytest.mark.parametrize("case", usually(CASES, "sft", "experts", "recurrent", "grpo"))
def test_more_micro_batches_bring_no_more_waits(case, gpu):
    method, config = CASES[case]
    many, few = gpu(lambda device: stalls(device, method, **config))
    assert many == few


def test_a_servers_importance_weights_bring_no_wait(gpu):
    def work(device):
        log_probs, sequence_index = torch.zeros(4, device=device.name), torch.arange(4, device=device.name) // 2
        for mode in ("token_mask", "sequence_truncate"):
            ImportanceCorrection(mode, 0.5, 2.0).weights(log_probs, log_probs - 1, sequence_index, 2)
        return device.stalls

    assert not gpu(work)


def test_a_wait_in_the_forward_pass_would_be_seen(gpu):
    def prepare(trainer):
        trainer.model.model.norm.register_forward_hook(lambda _, __, output: output * (output.sum().item() * 0 + 1))

    many, few = gpu(lambda device: stalls(device, "SFT", prepare))
    assert sum(many.values()) == sum(few.values()) + 7


@pytest.mark.parametrize("device", [cuda])
@pytest.mark.parametrize("case", [case for case in CASES if case != "experts"])
def test_a_real_gpu_reports_no_wait_in_a_micro_batch(case, device, monkeypatch):
    batch, calls = Passes.run_micro_batch, []

    def checked_batch(*args, **kwargs):
        calls.append(1)
        torch.cuda.set_sync_debug_mode("error")
        try:
            return batch(*args, **kwargs)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    method, config = CASES[case]
    create_trainer(method, **{"max_steps": 1, "use_cpu": False, **config}).train()  # for the checks at first use
    monkeypatch.setattr(Passes, "run_micro_batch", checked_batch)
    create_trainer(method, **{"max_steps": 1, "use_cpu": False, **config}).train()
    assert calls
