"""AdamW in bfloat16, against torch's in float32."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from abreast.data import keys
from abreast.parallel import bf16_adamw
from abreast.parallel.bf16_adamw import BF16AdamW
from abreast.parallel.optimizer import OptimizerWrapper

SIZE = 20_000


def train(gradients, *, start=1.0, name="weight", seed=0, reference=None, **settings):
    """The weight and its state after a step on each gradient. With a `reference` dtype, torch's AdamW steps in that."""
    weight = torch.nn.Parameter(torch.full((SIZE,), start, dtype=reference or torch.bfloat16))
    settings = {"lr": 1e-4, "weight_decay": 0.0, **settings}
    if reference:
        optimizer = torch.optim.AdamW([weight], **settings)
    else:
        optimizer = BF16AdamW([{"params": [weight]}], {weight: name}, seed=seed, **settings)
    for gradient in gradients:
        weight.grad = torch.full_like(weight, gradient)
        optimizer.step()
    return {"weight": weight.detach(), **optimizer.state[weight]}


def test_updates_too_small_for_bf16_add_up_as_in_float32():
    gradients, settings = [0.5, 1.0, -0.25, 2.0] * 50, {"weight_decay": 0.5, "betas": (0.8, 0.99), "eps": 0.1}
    got, expected = train(gradients, **settings), train(gradients, reference=torch.float32, **settings)
    assert (train(gradients, reference=torch.bfloat16, **settings)["weight"] == 1).all()
    assert 1 - got["weight"].float().mean().item() == pytest.approx(1 - expected["weight"].mean().item(), rel=0.01)
    for name in ("exp_avg", "exp_avg_sq"):
        assert got[name].dtype == torch.bfloat16
        assert got[name].float().mean().item() == pytest.approx(expected[name].mean().item(), rel=1e-3)


def test_the_second_moment_decays():
    gradients = [1.0] * 10 + [0.0] * 300
    expected = train(gradients, reference=torch.float32)["exp_avg_sq"].mean().item()
    assert train(gradients, reference=torch.bfloat16)["exp_avg_sq"].mean().item() > 1.3 * expected
    assert train(gradients)["exp_avg_sq"].float().mean().item() == pytest.approx(expected, rel=5e-3)


def test_the_noise_follows_the_seed_and_the_name_but_not_the_chunks(monkeypatch):
    def weight(**options):
        return train([1.0] * 3, lr=1e-3, **options)["weight"]

    expected = weight()
    assert not torch.equal(weight(seed=1), expected) and not torch.equal(weight(name="other"), expected)
    monkeypatch.setattr(bf16_adamw, "_CPU_CHUNK_SIZE", 777)
    assert torch.equal(weight(), expected)


def test_the_noise_is_splitmix64():
    counters = np.arange(2**61, 2**61 + 100)
    expected = keys.splitmix64(0, counters - 1).view(np.int64)
    assert bf16_adamw._random_bits(torch.from_numpy(counters)).tolist() == expected.tolist()


def test_rounding_keeps_what_bf16_can_hold_and_what_is_not_finite():
    gpu_nan = torch.tensor([0x7FFFFFFF], dtype=torch.int32).view(torch.float32)
    values = torch.cat([torch.tensor([0.0, -1.5, 2.0**-130, torch.inf, -torch.inf]), gpu_nan])
    rounded = bf16_adamw._round(values, torch.full((6,), -1))
    torch.testing.assert_close(rounded.float(), values, rtol=0, atol=0, equal_nan=True)


def test_the_norm_of_a_bf16_gradient_has_float32s_precision():
    model = torch.nn.Linear(300, 300).bfloat16()
    for weight in model.parameters():
        weight.grad = torch.rand(weight.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = torch.cat([weight.grad.double().flatten() for weight in model.parameters()]).norm().item()
    optimizer = torch.optim.SGD(model.parameters())
    wrapper = OptimizerWrapper(model, optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer), None)
    assert wrapper.clip_grad_norm() == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_the_update_compiles_to_one_graph_for_all_sizes_and_draws_the_same_noise():
    compiled = bf16_adamw.adamw_update.launch
    coefficients = bf16_adamw._coefficients(1e-3, 0.9, 0.999, 1e-8, 0.1, 3, torch.device("cpu"))
    for index, size in enumerate((SIZE, SIZE + 13)):
        tensors = [torch.rand(size, generator=torch.Generator().manual_seed(seed)).bfloat16() for seed in range(4)]
        inputs = *tensors, coefficients, torch.tensor(2**61 + size)
        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            for got, expected in zip(compiled(*inputs), bf16_adamw.adamw_update(*inputs), strict=True):
                assert (got != expected).sum() < 5  # a fused multiply-add may tip a rare one over


def test_a_step_makes_nothing_wider_than_bf16_of_a_whole_weight(monkeypatch):
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            result = operation(*arguments, **(options or {}))
            if (options or {}).get("dtype") == torch.float32 and isinstance(arguments[0], torch.Tensor):
                sizes.append(arguments[0].numel())  # a reduction may copy its input
            if isinstance(result, torch.Tensor) and result.element_size() > 2:
                sizes.append(result.numel())
            return result

    monkeypatch.setattr(bf16_adamw, "_CPU_CHUNK_SIZE", 1000)
    monkeypatch.setattr("abreast.parallel.optimizer._NORM_CHUNK_SIZE", 1000)
    model = torch.nn.Linear(300, 300, bias=False).bfloat16()
    model.weight.grad = torch.ones_like(model.weight)
    optimizer = BF16AdamW([{"params": [model.weight]}], {model.weight: "weight"}, seed=0, lr=1e-3)
    wrapper = OptimizerWrapper(model, optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer), 1.0)
    with Watch():
        wrapper.clip_grad_norm()
        wrapper.step()
    assert max(sizes) == 1000
