import math

import peft
import pytest
import torch

from abreast import InputError
from abreast.model import head
from abreast.model.divergence import divergence
from abreast.model.network import Network
from tests import agents, runs, tiny
from tests.processes import on_ranks


def by_hand(log_p, log_q, beta):
    def kl(first, second):
        return (first.exp() * (first - second)).sum(-1)

    if beta in (0, 1):
        return kl(log_p, log_q) if beta else kl(log_q, log_p)
    log_m = torch.logaddexp(log_p + math.log(1 - beta), log_q + math.log(beta))
    return beta * kl(log_q, log_m) + (1 - beta) * kl(log_p, log_m)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize(("scale", "softcap"), [(1.0, None), (0.5, 2.0)])
def test_the_tiled_divergence_is_the_plain_one(beta, scale, softcap, monkeypatch):
    monkeypatch.setitem(head.TILE_ELEMENTS, "cpu", 1)
    torch.manual_seed(0)
    student, teacher = torch.nn.Linear(8, 1300), torch.nn.Linear(12, 1300)
    hidden, taught = (4 * torch.randn(5, 8)).requires_grad_(), 4 * torch.randn(5, 12)
    targets, weights = torch.randint(1300, (5,)), torch.randn(5)
    logits = scale * student(hidden)
    log_p = ((softcap * (logits / softcap).tanh() if softcap else logits) / 0.7).log_softmax(-1)
    expected = by_hand(log_p, (teacher(taught) / 0.7).log_softmax(-1), beta)

    heads = head.Head(student, scale=scale, softcap=softcap), head.Head(teacher)
    got = divergence(heads, (hidden, taught), targets, beta, 0.7)
    torch.testing.assert_close(tuple(got), (expected, log_p[range(5), targets], -(log_p.exp() * log_p).sum(-1)))
    inputs = hidden, student.weight, student.bias
    torch.testing.assert_close(*(torch.autograd.grad(value @ weights, inputs) for value in (got.divergence, expected)))


def teachers():
    return {"wide": tiny.model(seed=1, hidden_size=48), "capped": tiny.model("gemma2", seed=2)}


def distil(data=None, teacher=None, model=None, arguments=None, **config):
    arguments = {"teacher_model": teacher or tiny.model(seed=1), **(arguments or {})}
    sampling = {} if config.get("use_dataset_completions") else {"max_completion_length": 6}
    config = {"global_batch_size": 6, "max_steps": 2, **sampling, **config}
    return runs.trainer("Distillation", data or tiny.prompts(12), model, arguments, **config)


def with_ids(rows):
    return [{**row, "teacher_id": "wide" if index % 3 else "capped"} for index, row in enumerate(rows)]


@pytest.mark.parametrize("second", ["gemma2", "bloom"])
def test_each_row_learns_from_its_own_teacher_and_a_prefix_is_computed_once(second, monkeypatch):
    shared = list(range(10, 110))
    rows = with_ids({"input_ids": [*shared, 20 + n, 7, 8 + n]} for n in range(6))
    models, student = {**teachers(), "capped": tiny.model(second, seed=2)}, tiny.model()
    by_row = [
        by_hand(*(tiny.log_probs(one, row["input_ids"])[:-1] for one in (student, models[row["teacher_id"]])), 0.5)
        for row in rows
    ]
    loss = torch.cat(by_row).mean()
    loss.backward(inputs=list(student.parameters()))
    torch.optim.SGD(student.parameters(), 0.1).step()

    trainer = distil(rows, models, use_dataset_completions=True, beta=0.5, max_steps=1, max_grad_norm=0)
    tokens, call = {}, Network._call_model

    def count(network, inputs):
        tokens[network.model] = tokens.get(network.model, 0) + inputs["input_ids"].numel()
        return call(network, inputs)

    monkeypatch.setattr(Network, "_call_model", count)
    got = runs.outcome(trainer)
    runs.assert_same_weights(got.start, runs.weights(student), got.end)
    assert got.steps("loss") == pytest.approx([loss.item()], rel=1e-4)
    assert got.steps("teacher/capped/jsd") == pytest.approx([torch.cat(by_row[::3]).mean().item()], rel=1e-4)
    assert got.steps("teacher/capped/token_frac") == pytest.approx([1 / 3])
    assert max(tokens[trainer.model], tokens[models["wide"]]) < 120


def test_lora_lowers_the_held_out_kl():
    arguments = {
        "peft_config": peft.LoraConfig(r=32, lora_alpha=32, target_modules="all-linear"),
        "eval_dataset": tiny.prompts(20)[12:],
    }
    teacher = tiny.model()
    teacher.model.layers[-1].mlp.down_proj.weight.data.zero_()
    trainer = distil(teacher=teacher, arguments=arguments, optim="adamw_torch", learning_rate=0.01, max_steps=6)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 0.9 * before


@pytest.mark.parametrize("config", [{}, {"fsdp": True}])
@pytest.mark.slow
def test_the_run_is_the_same_after_a_resume_on_other_ranks(config):
    names = {name: tiny.saved(model, name) for name, model in teachers().items()}

    def run(config, **options):
        trainer = distil(with_ids(tiny.prompts(12)), names, save_strategy="steps", save_steps=1, max_steps=3, **config)
        trainer.train(**options)
        sharded = [hasattr(next(model.parameters()), "to_local") for model in trainer.teacher_models.values()]
        return runs.untimed(trainer.state.log_history), sharded

    expected, _ = run({})
    got, sharded = on_ranks(2, lambda: run(config, resume_from_checkpoint="out/checkpoint-1"))[0]
    assert got == [pytest.approx(entry, rel=2e-4, abs=1e-5) for entry in expected]
    assert sharded == [bool(config)] * 2
    names["wide"] = tiny.saved(tiny.model(seed=5), "other")
    with pytest.raises(InputError, match="another run: the teacher 'wide'"):
        run({}, resume_from_checkpoint=True)


def test_a_tools_result_is_not_learned():
    setup = agents.grpo([agents.call("add", a=1, b=2)])
    arguments = {"processing_class": setup.processing_class, "tools": [agents.add]}
    config = {"generation_kwargs": setup.args.generation_kwargs, "max_completion_length": 40, "max_steps": 1}
    teacher = tiny.model(vocab_size=tiny.VOCABULARY + 8)
    trainer, learned = distil(agents.chats(6), teacher, agents.model(), arguments, **config), []
    make_update = trainer._algorithm._update
    trainer._algorithm._update = lambda rows, metrics: learned.extend(rows) or make_update(rows, metrics)
    assert runs.outcome(trainer).steps("tools/call_frequency")[0] > 0
    assert not any(tiny.USER in sample.targets for (sample,) in learned)


@pytest.mark.slow
def test_a_teacher_can_be_quantised():
    name = tiny.saved(tiny.model(seed=1, hidden_size=64, intermediate_size=64), "teacher")
    quantised = {
        "quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    }
    trainer = distil(teacher=name, teacher_model_init_kwargs=quantised, max_steps=1)
    assert trainer.teacher_models[None].is_quantized
    (expected,) = runs.outcome(distil(teacher=name, max_steps=1)).steps("loss")
    assert runs.outcome(trainer).steps("loss") == pytest.approx([expected], rel=0.1)


def test_what_cannot_work_is_refused_before_training():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(tiny.saved(tiny.model(), "other"))
    with pytest.raises(InputError, match=f"Token {len(tokenizer) - 1} is missing for the student, and '<think>' for"):
        distil(teacher="other")
    with pytest.raises(InputError, match="and the teacher for 1,000"):
        distil(teacher=tiny.model(vocab_size=1000))
    with pytest.raises(InputError, match=r"row 0: field 'teacher_id' is None. Use one of 'wide', 'capped'"):
        distil(teacher=teachers())
    with pytest.raises(InputError, match="The teacher is missing"):
        distil(arguments={"teacher_model": None})
    with pytest.raises(InputError, match="shares weights"):
        distil(teacher=(model := tiny.model()), model=model)
    with pytest.raises(InputError, match="top_k is refused with use_dataset_completions"):
        distil(use_dataset_completions=True, top_k=3)
