"""Under FSDP2 no process holds the whole model: not to load, probe, train, save or resume it, nor for a server."""

import weakref
from pathlib import Path

import pytest
import torch
import transformers
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from abreast.checkpoint import background
from abreast.model import saving
from abreast.rollout import vllm_weights
from tests import multimodal, runs, tiny
from tests.parallel import cases
from tests.processes import on_ranks
from tests.vllm_server import Server

pytestmark = pytest.mark.slow

BLOCKS, RANKS, INNER = 6, 3, 51
MATRICES = 3 * BLOCKS  # of the inner width, which nothing else has


class MatrixCounter(TorchDispatchMode):
    """Counts the most full matrices of the blocks, in any dtype, that are allocated at one time.

    Shards do not count, and nor do the parts of a mapped file, which cannot be resized.
    """

    def __init__(self):
        super().__init__()
        self.peak, self._storages = 0, weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented
        result = operation(*arguments, **(options or {}))
        matrix = type(result) is torch.Tensor and result.shape in ((32, INNER), (INNER, 32))
        if matrix and result.is_floating_point() and not result.is_meta:
            self._storages.add(result.untyped_storage())
            allocated = sum(storage.nbytes() > 0 and storage.resizable() for storage in self._storages)
            self.peak = max(self.peak, allocated)
        return result


@pytest.fixture
def deep_model(tmp_path):
    return tiny.saved(tiny.model(num_hidden_layers=BLOCKS, intermediate_size=INNER).bfloat16(), tmp_path / "deep_model")


def peak_matrices(work, processes=RANKS):
    def counted():
        with MatrixCounter() as counter:
            work()
        return counter.peak

    return max(on_ranks(processes, counted))


def test_no_rank_holds_the_model_to_load_train_save_or_resume(deep_model):
    def work():
        saving.MAX_SHARD_BYTES = 100_000
        background.MEMORY_SHARE = 0  # as on a host without room for a checkpoint's copy
        for steps in (1, 2):
            settings = {"save_strategy": "steps", "save_steps": 1, "activation_checkpointing": False}
            trainer = runs.sft(
                None, deep_model, fsdp=True, bf16=True, max_steps=steps, global_batch_size=3, **settings, **cases.ADAM
            )
            trainer.save_model("untrained")
            trainer.train(resume_from_checkpoint=steps > 1)
            trainer.save_model("saved")

    # A rank reads a third of the blocks. Two more may be gathered, or one and its gradient.
    assert 0 < peak_matrices(work) <= MATRICES / RANKS + 6 < MATRICES
    load = transformers.AutoModelForCausalLM.from_pretrained
    digests = [runs.digest(runs.weights(load(name))) for name in ("untrained", deep_model, "saved", "out/checkpoint-2")]
    assert digests[0] == digests[1] != digests[2] == digests[3]
    assert len(list(Path("saved").glob("model-*.safetensors"))) > 1


def test_a_server_gets_the_weights_a_block_at_a_time(deep_model):
    with Server(tiny.model(num_hidden_layers=BLOCKS, intermediate_size=INNER, seed=9)) as server:
        served = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url}
        arguments = cases.lora(target_modules="all-linear")

        def work():
            vllm_weights._FILE_BYTES = 20_000
            trainer = runs.grpo(
                None,
                deep_model,
                arguments,
                fsdp=True,
                max_steps=2,
                max_completion_length=3,
                global_batch_size=4,
                **served,
            )
            trainer.train()
            gaps = [entry.get("sampling/sampling_logp_difference/max", 0) for entry in trainer.state.log_history]
            assert 0 < max(gaps) < 1e-3

        assert 0 < peak_matrices(work) <= MATRICES / RANKS + 6


@pytest.mark.parametrize("family", ["qwen3_5", "llama4"])
def test_a_model_with_a_tower_is_saved_whole_from_its_shards(family):
    base = multimodal.saved(family, "base")

    def work(**engine):
        return cases.outcome(runs.sft(None, base, max_steps=2, router_aux_loss_coef=0.0, **engine), "saved")

    expected = work()
    runs.assert_same(expected, got := on_ranks(2, lambda: work(fsdp=True))[0])
    assert got.end.keys() == expected.end.keys() and runs.digest(got.start) == runs.digest(expected.start)
    multimodal.load("saved/end")
