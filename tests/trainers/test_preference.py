"""DPO, KTO and reward models against plain implementations: one sequence at a time, and whole logits."""

import math

import peft
import pytest
import torch
import transformers
from torch.nn.functional import softplus

from abreast import InputError
from abreast.data.preferences import Pairs
from abreast.data.tokenizer import Encoder
from abreast.objectives.preference import PAIRWISE
from abreast.rollout.reward_model import RewardModel
from tests import runs, tiny
from tests.tiny import turn

BETA, RATE = 0.3, 0.02
ONE_STEP = {"max_steps": 1, "learning_rate": RATE, "max_grad_norm": 0}


def ids(messages, **options):
    return tiny.tokenizer().apply_chat_template(messages, return_dict=False, **options)


def answer(model, prompt, reply):
    """The log-probs of the reply's tokens, and the distributions that they come from."""
    start, whole = len(ids(prompt, add_generation_prompt=True)), ids(prompt + reply)
    rows = tiny.log_probs(model, whole)[start - 1 : -1]
    return rows[range(len(rows)), whole[start:]], rows


def nearby():
    """A reference that differs a little, so that no ratio is 1."""
    model, other = tiny.model(), tiny.model(seed=1)
    with torch.no_grad():
        for weight, noise in zip(model.parameters(), other.parameters(), strict=True):
            weight.lerp_(noise, 0.1)
    return model


def assert_first_step(trainer, model, loss):
    loss.backward()
    torch.optim.SGD(model.parameters(), RATE).step()
    got = runs.outcome(trainer)
    assert got.steps("loss") == pytest.approx([loss.item()], rel=1e-4)
    runs.assert_same_weights(got.start, runs.weights(model), got.end)
    return got.history[0]


def plain_dpo(model, rows, o):
    sides = [[answer(model, row["prompt"], row[side]) for side in ("chosen", "rejected")] for row in rows]
    olds = [[answer(nearby(), row["prompt"], row[side])[0].detach() for side in ("chosen", "rejected")] for row in rows]

    def total(pair):
        shared = min(map(len, pair))
        return torch.stack([side[:shared].sum() + o.get("ld_alpha", 1) * side[shared:].sum() for side in pair])

    (pc, pr), (rc, rr) = (torch.stack(list(map(total, held))).T for held in ([[s[0] for s in p] for p in sides], olds))
    nc, nr = torch.tensor([[len(side) for side in pair] for pair in olds]).T
    c, r, eps = pc - rc, pr - rr, o.get("label_smoothing", 0)
    f = {
        "reverse_kl": lambda x: x,
        "forward_kl": lambda x: 1 - 1 / x.exp(),
        "js_divergence": lambda x: (2 * x.exp() / (1 + x.exp())).log(),
        "alpha_divergence": lambda x: 2 * (1 - x.exp() ** -0.5),
    }[o.get("f_divergence_type", "reverse_kl")]
    h, s = BETA * (f(c) - f(r)), torch.sigmoid

    def noisy(x):
        return (1 - eps) * softplus(-BETA * x) + eps * softplus(BETA * x)

    odds = eps / (1 - eps)
    losses = {
        "sigmoid": lambda: softplus(-h),
        "sigmoid_norm": lambda: softplus(-BETA * (c / nc - r / nr)),
        "hinge": lambda: (1 - h).clamp(min=0),
        "ipo": lambda: (c / nc - r / nr - 1 / (2 * BETA)) ** 2,
        "robust": lambda: ((1 - eps) * softplus(-h) - eps * softplus(h)) / (1 - 2 * eps),
        "exo_pair": lambda: s(h) * (s(h) / (1 - eps)).log() + s(-h) * (s(-h) / eps).log(),
        "nca_pair": lambda: softplus(-BETA * c) + softplus(BETA * c) / 2 + softplus(BETA * r) / 2,
        "bco_pair": lambda: softplus(-BETA * c) + softplus(BETA * r),
        "sppo_hard": lambda: (c - 0.5 / BETA) ** 2 + (r + 0.5 / BETA) ** 2,
        "apo_zero": lambda: 1 - s(BETA * c) + s(BETA * r),
        "apo_down": lambda: s(BETA * c) + 1 - s(BETA * (c - r)),
        "discopop": lambda: softplus(-h) * (1 - s(h / 0.05)) + (-h).exp() * s(h / 0.05),
        "udpo": lambda: -(1 + math.sqrt(odds)) / (1 - math.sqrt(odds)) * (s(h) + odds * s(-h)).log(),
        "aot": lambda: noisy((pc - pr).sort().values - (rc - rr).sort().values),
        "aot_unpaired": lambda: noisy(c.sort().values - r.sort().values),
        "sft": lambda: -torch.cat([pair[0][0] for pair in sides]),
    }
    weights = 1
    if o.get("use_weighting"):
        weights = torch.stack(
            [sum((p - (2 * all_).exp().sum(-1).log()).mean() for p, all_ in pair).exp() for pair in sides]
        ).detach()
    kinds = o.get("loss_type", ["sigmoid"])
    return (
        sum(w * (losses[kind]() * weights).mean() for kind, w in zip(kinds, o.get("loss_weights", [1]), strict=True)),
        c,
        r,
    )


@pytest.mark.parametrize(
    "options",
    [
        *({"loss_type": [kind]} for kind in sorted(PAIRWISE.keys() - {"robust", "exo_pair"})),
        *(
            {"loss_type": [kind], "label_smoothing": 0.2}
            for kind in ("robust", "exo_pair", "udpo", "aot", "aot_unpaired")
        ),
        *({"f_divergence_type": kind} for kind in ("forward_kl", "js_divergence", "alpha_divergence")),
        {"loss_type": ["sigmoid", "sft"], "loss_weights": [0.5, 2.0]},
        {"loss_type": ["aot"], "ld_alpha": 0.3},
        {"precompute_ref_log_probs": True},
    ],
    ids=str,
)
def test_dpo(options):
    model, rows = tiny.model(), tiny.pairs(5)
    loss, chosen, rejected = plain_dpo(model, rows, options)
    trainer = runs.preferring("DPO", rows, None, {"ref_model": nearby()}, beta=BETA, **ONE_STEP, **options)
    logged = assert_first_step(trainer, model, loss)
    assert logged["rewards/margins"] == pytest.approx(BETA * (chosen - rejected).mean().item(), abs=1e-5)
    assert logged["rewards/accuracies"] == pytest.approx((chosen > rejected).float().mean().item())
    assert (trainer.ref_model is None) == ("precompute_ref_log_probs" in options)


def test_dpo_with_weighting():
    loss, _, _ = plain_dpo(tiny.model(), tiny.pairs(5), {"use_weighting": True})
    trainer = runs.preferring(
        "DPO", tiny.pairs(5), None, {"ref_model": nearby()}, beta=BETA, use_weighting=True, **ONE_STEP
    )
    assert runs.outcome(trainer).steps("loss") == pytest.approx([loss.item()], rel=1e-4)


@pytest.mark.parametrize("kind", ["DPO", "KTO", "Reward"])
def test_a_pairs_prompt_is_computed_once(kind):
    row = {"prompt": "the cat " * 30, "chosen": "sat", "rejected": "ran"}
    trainer, tokens = runs.preferring(kind, [row], max_steps=1), []
    trainer.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, x: tokens.append(x[0].numel() * torch.is_grad_enabled())
    )
    trainer.train()
    assert sum(tokens) < 0.6 * trainer.state.num_input_tokens_seen


@pytest.mark.parametrize("labels", [(True, False), (True, True), (0, 0)])
@pytest.mark.parametrize("loss_type", ["kto", "apo_zero_unpaired"])
def test_kto(loss_type, labels):
    model, rows = tiny.model(), [{**row, "label": label} for row, label in zip(tiny.answers(2, 3), labels, strict=True)]

    def ratio(prompt, reply):
        return (answer(model, prompt, reply)[0] - answer(nearby(), prompt, reply)[0].detach()).sum()

    kl = sum(ratio(row["prompt"], other["completion"]).item() for row, other in zip(rows, rows[::-1], strict=True)) / 2
    point = max(kl, 0) if loss_type == "kto" else 0
    leads = [BETA * (ratio(row["prompt"], row["completion"]) - point) for row in rows]
    loss = (
        sum(
            2 * (1 - lead.sigmoid()) if label else 0.5 * lead.sigmoid()
            for lead, label in zip(leads, labels, strict=True)
        )
        / 2
    )
    options = {"beta": BETA, "loss_type": loss_type, "desirable_weight": 2.0, "undesirable_weight": 0.5, **ONE_STEP}
    logged = assert_first_step(runs.preferring("KTO", rows, None, {"ref_model": nearby()}, **options), model, loss)
    assert logged["kl"] == pytest.approx(point, abs=1e-4)
    assert [f"rewards/{name}" in logged for name in ("chosen", "rejected", "margins")] == [
        any(labels),
        not all(labels),
        len(set(labels)) == 2,
    ]


def test_ktos_reference_point_is_the_kl_on_other_rows_answers():
    rows = tiny.judged(4)
    trainer = runs.preferring(
        "KTO", rows, nearby(), {"ref_model": tiny.model(initializer_range=0.5), "eval_dataset": rows}
    )
    pairs = [(row["prompt"], other["completion"]) for row, other in zip(rows, rows[-1:] + rows[:-1], strict=True)]
    kl = sum((answer(nearby(), *pair)[0] - answer(trainer.ref_model, *pair)[0]).sum().item() for pair in pairs) / 4
    assert 0 < trainer.evaluate()["eval_kl"] == pytest.approx(kl, rel=1e-4)


@pytest.mark.parametrize("pad", ["<|pad|>", "<|end|>"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom", "distilbert"])
def test_a_reward_model_is_trained_where_transformers_reads_it(kind, pad):
    tokenizer, rows = tiny.tokenizer(pad_token=pad), [{**row, "margin": n / 4} for n, row in enumerate(tiny.pairs(5))]
    model = tiny.scorer(kind, pad_token_id=tokenizer.pad_token_id)
    chosen, rejected = (
        torch.cat([model(torch.tensor([ids(row["prompt"] + row[side])])).logits[0] for row in rows])
        for side in ("chosen", "rejected")
    )
    loss = (softplus(rejected - chosen + torch.arange(5) / 4) + 0.1 * (chosen + rejected) ** 2).mean()
    given = tiny.scorer(kind, pad_token_id=tokenizer.pad_token_id)
    trainer = runs.preferring(
        "Reward", rows, given, {"processing_class": tokenizer}, center_rewards_coefficient=0.1, **ONE_STEP
    )
    logged = assert_first_step(trainer, model, loss)
    both = torch.cat([chosen, rejected])
    expected = [both.min().item(), both.max().item(), (chosen > rejected).float().mean().item()]
    assert [logged["min_reward"], logged["max_reward"], logged["accuracy"]] == pytest.approx(expected, abs=1e-5)


def test_a_reward_model_made_from_a_language_model_scores_as_it_was_trained(tmp_path):
    rows = [{"prompt": "the cat", "chosen": " sat", "rejected": " ran far"}]
    arguments = {"eval_dataset": rows, "peft_config": peft.LoraConfig(r=2)}
    trainer = runs.preferring("Reward", rows, tiny.saved(tiny.model(), tmp_path / "base"), arguments)
    got = runs.outcome(trainer)
    assert any("score" in name and not torch.equal(got.start[name], got.end[name]) for name in got.start)
    margin = trainer.evaluate()["eval_margin"]
    trainer.model.merge_and_unload().save_pretrained("judge")
    judge = RewardModel(
        transformers.AutoModelForSequenceClassification.from_pretrained("judge"), tiny.tokenizer(), 2, {}
    )
    good, bad = judge(["the cat"] * 2, [" sat", " ran far"])
    assert good - bad == pytest.approx(margin, abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "cause"), [("DPO", "truncation to"), ("KTO", "truncation to"), ("Reward", "the limit of")]
)
def test_rows_past_max_length_are_counted(kind, cause, caplog):
    rows = [{"prompt": "the cat " * length, "chosen": "sat", "rejected": "ran"} for length in (1, 20)]
    runs.preferring(kind, rows, max_length=16)
    assert f"{cause} 16 tokens leaves nothing to learn in 1 of 2 rows (the first is row 1)" in caplog.text


HELLO, CAT, MAT = turn("user", "the"), turn("assistant", "cat"), turn("assistant", "mat")


@pytest.mark.parametrize(
    ("row", "trained"),
    [
        ({"chosen": "the cat sat", "rejected": "the cat ran"}, [" sat<|end|>", " ran<|end|>"]),
        ({"chosen": "the cat sat", "rejected": "the cat see"}, [" sat<|end|>", " see<|end|>"]),
        ({"chosen": "the cat", "rejected": "the cat ran"}, ["<|end|>", " ran<|end|>"]),
        ({"chosen": HELLO + CAT, "rejected": HELLO + MAT}, ["cat<|end|>", "mat<|end|>"]),
        ({"prompt": "the", "chosen": HELLO + CAT, "rejected": HELLO + MAT}, ["cat<|end|>", "mat<|end|>"]),
        ({"chosen": HELLO + CAT, "rejected": HELLO + CAT + MAT}, ["cat<|end|>", "cat<|end|><|assistant|>mat<|end|>"]),
    ],
)
def test_an_implicit_prompt_is_split_off_without_loss(row, trained):
    sequences = Pairs(Encoder(tiny.tokenizer()), tiny.VOCABULARY, None).encode(row)
    assert [tiny.tokenizer().decode(sequence.targets) for sequence in sequences] == trained


@pytest.mark.parametrize(
    ("kind", "row", "options", "message"),
    [
        ("DPO", {"chosen": "cat", "rejected": "mat"}, {}, "row 0: its answers have no prompt"),
        ("DPO", {"chosen": CAT, "rejected": MAT}, {}, "row 0: 'chosen' and 'rejected' share no opening"),
        ("DPO", {"chosen": "cat", "rejected": MAT}, {}, "row 0: field 'rejected'"),
        ("DPO", {"text": "a"}, {}, "found the columns 'text', but a row needs 'chosen' and 'rejected'"),
        ("DPO", tiny.pairs(1)[0], {"label_smoothing": 0.1}, "label_smoothing is refused"),
        ("KTO", {"prompt": "a", "completion": "b", "label": "no"}, {}, "row 0: field 'label' holds 'no'"),
        ("Reward", {"chosen": "a", "rejected": "b", "margin": "1"}, {}, "row 0: field 'margin'"),
    ],
)
def test_bad_input_is_named(kind, row, options, message):
    with pytest.raises(InputError, match=message):
        runs.preferring(kind, [row], **options)


def test_precomputing_refuses_data_that_it_has_not_seen():
    with pytest.raises(InputError, match="train_dataset is a stream"):
        runs.preferring("DPO", iter(tiny.pairs(3)), precompute_ref_log_probs=True)
    trainer = runs.preferring("DPO", arguments={"eval_dataset": tiny.pairs(2)}, precompute_ref_log_probs=True)
    with pytest.raises(InputError, match="the reference is gone"):
        trainer.evaluate(tiny.pairs(2, 5))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(math.log(2))


@pytest.mark.parametrize("kind", ["DPO", "KTO", "Reward"])
def test_a_stream_trains_with_lora_and_the_loss_falls(kind):
    options = {"optim": "adamw_torch", "learning_rate": 0.02, "max_steps": 6}
    trainer = runs.preferring(kind, iter(tiny.pairs(2) * 40), None, {"peft_config": peft.LoraConfig(r=4)}, **options)
    losses = runs.outcome(trainer).steps("loss")
    assert len(losses) == 6
    assert losses[-1] < losses[0] - 0.05


@pytest.mark.parametrize("bf16", [False, True])
def test_a_reference_that_comes_in_bfloat16_agrees_with_the_policy_at_the_first_step(bf16):
    trainer = runs.preferring("DPO", None, tiny.model().bfloat16(), {"ref_model": tiny.model().bfloat16()}, bf16=bf16)
    assert runs.outcome(trainer).steps("rewards/margins")[0] == 0


def test_each_stage_takes_the_adapter_that_the_one_before_saved(tmp_path):
    base, lora = (
        tiny.saved(tiny.model(), tmp_path / "base"),
        {"peft_config": peft.LoraConfig(r=2, task_type="CAUSAL_LM")},
    )
    rows = [{"prompt": "the cat", "chosen": " sat", "rejected": " ran far"}]
    tuned = runs.sft(None, base, lora, max_steps=1)
    judge = runs.preferring("Reward", rows, base, {"peft_config": peft.LoraConfig(r=2), "eval_dataset": rows})
    for trainer, folder in ((tuned, "tuned"), (judge, "judge")):
        trainer.train()
        trainer.save_model(folder)

    def rollout(prompts, trainer):
        answers = trainer.processing_class([" sat", " ran far"] * 2)["input_ids"]
        return {
            "prompt_ids": trainer.processing_class(prompts)["input_ids"],
            "completion_ids": answers,
            "logprobs": None,
        }

    got = runs.outcome(
        runs.grpo(rows, "tuned", {"reward_funcs": "judge", "rollout_func": rollout, "processing_class": None})
    )
    assert runs.digest(got.start) == runs.digest(runs.weights(tuned.model)) != runs.digest(got.end)
    assert got.steps("rewards/judge/mean") == pytest.approx([judge.evaluate()["eval_mean_reward"]], abs=1e-5)
