"""In 16 bits, what is multiplied in the chosen precision, and what is kept or summed in float32."""

import peft
import pytest
import torch

from abreast.model import head
from abreast.model.kernels.blocks import Fuser
from abreast.model.probe import probe_policy
from tests import runs, tiny
from tests.gpu import kernels
from tests.gpu.models import with_large_biases
from tests.gpu.watching import GAP, cuda, distance, warnings_from_now

pytestmark = pytest.mark.slow

PRECISIONS = {"bf16": 0.03, "fp16": 0.004}  # and the gap that rounding explains


def biased_trainer(precision, **config):
    """Its rewards are so small that the gradient does not overflow at fp16's first loss scale."""
    reward = {"reward_funcs": lambda completions, **_: [value / 1e3 for value in runs.varied_reward(completions)]}
    config |= {precision: True, "max_steps": 1, "scale_rewards": "none", "per_device_train_batch_size": 8}
    return runs.grpo(None, with_large_biases(), reward, **config)


def gap_with_large_biases(precision, **config):
    return runs.outcome(biased_trainer(precision, **config)).steps(GAP)[0]


@pytest.mark.parametrize("device", ["cpu", cuda])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_large_attention_biases_leave_the_sampler_close_to_the_trainer(precision, device, caplog):
    assert gap_with_large_biases(precision, use_cpu=device == "cpu") < PRECISIONS[precision]
    assert "takes the fast path" in caplog.text


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_gpu_takes_no_float32_copy_of_the_cache(precision, gpu):
    def work(device):
        warnings, trainer = warnings_from_now(), biased_trainer(precision, use_cpu=False)
        device.launches.clear()
        (gap,) = runs.outcome(trainer).steps(GAP)
        # The cache is [slot, head, token, width], with room for 128 tokens.
        copies = [launch for launch in device.launched("_to_copy") if launch.shapes[0][-2:] in ((128, 8), (8, 128))]
        reads = [launch for launch in device.launched("bmm") if launch.shapes[1][-2:] == (8, 128)]
        return gap, warnings, copies, len(reads)

    gap, warnings, copies, reads = gpu(work)
    assert gap < PRECISIONS[precision]
    assert (warnings, copies) == ([], []) and reads


def test_a_gpu_whose_products_give_no_float32_takes_copies_and_says_so(gpu):
    def work(_):
        del kernels.KERNELS[kernels.aten.bmm.dtype]
        warnings = warnings_from_now()
        return gap_with_large_biases("bf16", use_cpu=False), warnings

    gap, (warning,) = gpu(work)
    assert gap < PRECISIONS["bf16"]
    assert "float32 copies" in warning


def test_attention_that_has_no_fused_kernel_keeps_its_scores_in_float32():
    def run(**config):
        model = with_large_biases(
            kind="gemma2", attention_bias=True, attn_logit_softcapping=1e6, query_pre_attn_scalar=8
        )
        model.requires_grad_(False).model.layers[0].self_attn.v_proj.requires_grad_()
        return runs.outcome(runs.sft(model=model, max_steps=1, **config))

    assert distance(run(), run(bf16=True)) < 0.05


def experts_trainer(lora, **config):
    adapter = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"], init_lora_weights=False
    )
    # With all experts chosen, rounding cannot tip a router.
    model = tiny.model("mixtral", num_experts_per_tok=4, initializer_range=0.1)
    model.set_experts_implementation("grouped_mm")
    return runs.sft(None, model, {"peft_config": adapter} if lora else {}, max_steps=1, **config)


@pytest.mark.parametrize("options", [{"lora": False}, {"lora": True, "activation_checkpointing": True}], ids=str)
def test_experts_with_float32_weights_compute_in_bf16(options, gpu):
    def work(device):
        trainer = experts_trainer(use_cpu=False, **options)
        device.launches.clear()
        return runs.outcome(trainer), {launch.dtypes[:2] for launch in device.launched("_grouped_mm")}

    actual, multiplied = gpu(work)
    assert multiplied == {(torch.bfloat16, torch.bfloat16)}
    assert distance(runs.outcome(experts_trainer(**options)), actual) < 0.05


def test_experts_compute_in_bf16_in_a_compiled_block_too(monkeypatch):
    monkeypatch.setattr(Fuser, "forwards", lambda *_: {})  # a compiled block runs the model's own code
    expected = runs.outcome(experts_trainer(lora=False, bf16=True))
    actual = runs.outcome(experts_trainer(lora=False, bf16=True, torch_compile=True, torch_compile_backend="eager"))
    assert distance(expected, actual) < 1e-4


def test_experts_are_cast_once_for_all_decoded_tokens(gpu):
    def work(device):
        casts = []
        for length in (2, 6):
            model = tiny.model("mixtral")
            trainer = runs.grpo(model=model, use_cpu=False, max_steps=1, max_completion_length=length)
            device.launches.clear()
            trainer.train()
            shape = tuple(model.model.layers[0].mlp.experts.down_proj.shape)
            casts.append(sum(launch.shapes == (shape,) for launch in device.launched("_to_copy")))
        return casts

    short, long = gpu(work)
    assert 0 < short == long


def head_gradients(device, width):
    """Of the hidden states and the weight, in bf16, with tiles of `width` logits."""
    head.TILE_ELEMENTS, head.MIN_TILE_WIDTH = dict.fromkeys(head.TILE_ELEMENTS, 0), width
    policy = probe_policy(tiny.model().to(device), torch.bfloat16)
    hidden = torch.randn(50, 32, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
    targets = torch.arange(50, device=device)
    for part in (slice(None),) if width == tiny.VOCABULARY else (slice(20), slice(20, None)):
        policy.head.score(hidden[part], targets[part], 1.0, in_place=True)[0].sum().backward()
    return [hidden.grad.cpu(), policy.head.linear.weight.grad.cpu()]


def test_the_heads_gradient_does_not_depend_on_tiles_or_micro_batches(gpu):
    def work(device):
        pairs = []
        for name in (device.name, "cpu"):
            pairs += zip(head_gradients(name, tiny.VOCABULARY), head_gradients(name, 16), strict=True)
        return pairs

    for expected, tiled in gpu(work):
        # Rounding each part to bf16 would give 2e-3.
        assert (expected - tiled).norm() < 1e-4 * expected.norm()
