"""DPO, KTO and reward models against plain implementations, which take one sequence at a time with full logits."""

import math

import peft
import pytest
import torch
import transformers
from torch.nn.functional import sigmoid, softplus

from abreast import InputError
from abreast.data.preferences import DPOPreprocessor
from abreast.data.tokenizer import Encoder
from abreast.objectives.preference import DPO_LOSSES
from abreast.rollout.reward_model import RewardModel
from tests import runs, tiny
from tests.tiny import turn

BETA, LEARNING_RATE = 0.3, 0.02
ONE_STEP = {"max_steps": 1, "learning_rate": LEARNING_RATE, "max_grad_norm": 0}
SIDES = ("chosen", "rejected")
TOKENIZER = tiny.tokenizer()


def tokenize(messages, **options):
    return TOKENIZER.apply_chat_template(messages, return_dict=False, **options)


def forward(model, prompt, completion):
    """The completion's log-probs [tokens], and the log-distributions that they come from [tokens, vocabulary]."""
    start, ids = len(tokenize(prompt, add_generation_prompt=True)), tokenize(prompt + completion)
    distributions = tiny.log_probs(model, ids)[start - 1 : -1]
    return distributions[range(len(distributions)), ids[start:]], distributions


def token_log_probs(model, prompt, completion):
    return forward(model, prompt, completion)[0]


def perturbed_model():
    """A model that differs a little from `tiny.model()`, so that no ratio between them is 1."""
    model, other = tiny.model(), tiny.model(seed=1)
    with torch.no_grad():
        for weight, noise in zip(model.parameters(), other.parameters(), strict=True):
            weight.lerp_(noise, 0.1)
    return model


def assert_first_step(trainer, model, loss):
    """Check that the trainer's one step is SGD on `loss`, a function of `model`. Returns the step's metrics."""
    loss.backward()
    torch.optim.SGD(model.parameters(), LEARNING_RATE).step()
    actual = runs.outcome(trainer)
    assert actual.steps("loss") == pytest.approx([loss.item()], rel=1e-4)
    runs.assert_same_weights(actual.start, runs.weights(model), actual.end)
    return actual.history[0]


def pair_log_probs(model, rows):
    return [[token_log_probs(model, row["prompt"], row[side]) for side in SIDES] for row in rows]


def sum_log_probs(pairs, ld_alpha):
    """[2, pairs]. Tokens past the length of the shorter side have the weight `ld_alpha`."""
    sums = []
    for pair in pairs:
        shorter = min(map(len, pair))
        sums.append(torch.stack([side[:shorter].sum() + ld_alpha * side[shorter:].sum() for side in pair]))
    return torch.stack(sums).T


def wpo_weight(model, row):
    log_weight = 0
    for side in SIDES:
        log_probs, distributions = forward(model, row["prompt"], row[side])
        log_weight += (log_probs - (2 * distributions).exp().sum(-1).log()).mean()
    return log_weight.exp().detach()


F_DIVERGENCES = {
    "reverse_kl": lambda x: x,
    "forward_kl": lambda x: 1 - 1 / x.exp(),
    "js_divergence": lambda x: (2 * x.exp() / (1 + x.exp())).log(),
    "alpha_divergence": lambda x: 2 * (1 - x.exp() ** -0.5),
}


def plain_dpo_loss(model, rows, options):
    """The loss, and the log-ratios [pairs] of the chosen and of the rejected completions."""
    pairs, ld_alpha = pair_log_probs(model, rows), options.get("ld_alpha", 1)
    policy_chosen, policy_rejected = sum_log_probs(pairs, ld_alpha)
    with torch.no_grad():
        ref_chosen, ref_rejected = sum_log_probs(pair_log_probs(perturbed_model(), rows), ld_alpha)
    chosen, rejected = policy_chosen - ref_chosen, policy_rejected - ref_rejected
    chosen_length, rejected_length = torch.tensor([[len(side) for side in pair] for pair in pairs]).T
    margin_per_token = chosen / chosen_length - rejected / rejected_length
    f = F_DIVERGENCES[options.get("f_divergence_type", "reverse_kl")]
    h = BETA * (f(chosen) - f(rejected))
    eps = options.get("label_smoothing", 0)
    odds = eps / (1 - eps)

    def smoothed(margin):
        return (1 - eps) * softplus(-BETA * margin) + eps * softplus(BETA * margin)

    losses = {
        "sigmoid": lambda: softplus(-h),
        "sigmoid_norm": lambda: softplus(-BETA * margin_per_token),
        "hinge": lambda: (1 - h).clamp(min=0),
        "ipo": lambda: (margin_per_token - 1 / (2 * BETA)) ** 2,
        "robust": lambda: ((1 - eps) * softplus(-h) - eps * softplus(h)) / (1 - 2 * eps),
        "exo_pair": lambda: sigmoid(h) * (sigmoid(h) / (1 - eps)).log() + sigmoid(-h) * (sigmoid(-h) / eps).log(),
        "nca_pair": lambda: softplus(-BETA * chosen) + softplus(BETA * chosen) / 2 + softplus(BETA * rejected) / 2,
        "bco_pair": lambda: softplus(-BETA * chosen) + softplus(BETA * rejected),
        "sppo_hard": lambda: (chosen - 0.5 / BETA) ** 2 + (rejected + 0.5 / BETA) ** 2,
        "apo_zero": lambda: 1 - sigmoid(BETA * chosen) + sigmoid(BETA * rejected),
        "apo_down": lambda: sigmoid(BETA * chosen) + 1 - sigmoid(BETA * (chosen - rejected)),
        "discopop": lambda: softplus(-h) * (1 - sigmoid(h / 0.05)) + (-h).exp() * sigmoid(h / 0.05),
        "udpo": lambda: -(1 + math.sqrt(odds)) / (1 - math.sqrt(odds)) * (sigmoid(h) + odds * sigmoid(-h)).log(),
        "aot": lambda: smoothed((policy_chosen - policy_rejected).msort() - (ref_chosen - ref_rejected).msort()),
        "aot_unpaired": lambda: smoothed(chosen.msort() - rejected.msort()),
        "sft": lambda: -torch.cat([pair[0] for pair in pairs]),
    }
    pair_weights = torch.stack([wpo_weight(model, row) for row in rows]) if options.get("use_weighting") else 1
    terms = zip(options.get("loss_type", ["sigmoid"]), options.get("loss_weights", [1]), strict=True)
    loss = sum(weight * (losses[name]() * pair_weights).mean() for name, weight in terms)
    return loss, chosen, rejected


@pytest.mark.parametrize(
    "options",
    [
        *({"loss_type": [kind]} for kind in sorted(DPO_LOSSES.keys() - {"robust", "exo_pair"})),
        *(
            {"loss_type": [kind], "label_smoothing": 0.2}
            for kind in ("robust", "exo_pair", "udpo", "aot", "aot_unpaired")
        ),
        *(
            pytest.param({"f_divergence_type": kind}, marks=pytest.mark.slow)
            for kind in ("forward_kl", "js_divergence", "alpha_divergence")
        ),
        {"loss_type": ["sigmoid", "sft"], "loss_weights": [0.5, 2.0]},
        pytest.param({"loss_type": ["aot"], "ld_alpha": 0.3}, marks=pytest.mark.slow),
        {"precompute_ref_log_probs": True},
    ],
    ids=str,
)
def test_dpo_matches_a_plain_implementation(options):
    model, rows = tiny.model(), tiny.pairs(5)
    loss, chosen, rejected = plain_dpo_loss(model, rows, options)
    trainer = runs.preferring("DPO", rows, None, {"ref_model": perturbed_model()}, beta=BETA, **ONE_STEP, **options)
    metrics = assert_first_step(trainer, model, loss)
    assert metrics["rewards/margins"] == pytest.approx(BETA * (chosen - rejected).mean().item(), abs=1e-5)
    assert metrics["rewards/accuracies"] == pytest.approx((chosen > rejected).float().mean().item())


def test_precomputing_lets_a_reference_go_unless_the_script_holds_it():
    def reference(ref_model):
        return runs.preferring("DPO", arguments={"ref_model": ref_model}, precompute_ref_log_probs=True).ref_model

    held = tiny.model()
    assert reference(None) is None and reference(tiny.saved(held, "reference")) is None and reference(held) is held


@pytest.mark.slow
def test_dpo_with_weighting_matches_a_plain_implementation():
    loss, _, _ = plain_dpo_loss(tiny.model(), tiny.pairs(5), {"use_weighting": True})
    trainer = runs.preferring(
        "DPO", tiny.pairs(5), None, {"ref_model": perturbed_model()}, beta=BETA, use_weighting=True, **ONE_STEP
    )
    assert runs.outcome(trainer).steps("loss") == pytest.approx([loss.item()], rel=1e-4)


@pytest.mark.parametrize("kind", ["DPO", "KTO", "Reward"])
def test_a_pairs_prompt_is_computed_once(kind):
    row = {"prompt": "the cat " * 30, "chosen": "sat", "rejected": "ran"}
    trainer, trained_tokens = runs.preferring(kind, [row], max_steps=1), []
    trainer.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: trained_tokens.append(inputs[0].numel() * torch.is_grad_enabled())
    )
    trainer.train()
    assert sum(trained_tokens) < 0.6 * trainer.state.num_input_tokens_seen


@pytest.mark.parametrize(
    "labels", [(True, False), *(pytest.param(same, marks=pytest.mark.slow) for same in ((True, True), (0, 0)))]
)
@pytest.mark.parametrize("loss_type", ["kto", "apo_zero_unpaired"])
def test_kto_matches_a_plain_implementation(loss_type, labels):
    model, reference = tiny.model(), perturbed_model().requires_grad_(False)
    rows = [{**row, "label": label} for row, label in zip(tiny.answers(2, 3), labels, strict=True)]

    def log_ratio(prompt, completion):
        return (token_log_probs(model, prompt, completion) - token_log_probs(reference, prompt, completion)).sum()

    mismatched = zip(rows, rows[::-1], strict=True)
    kl = sum(log_ratio(row["prompt"], other["completion"]).item() for row, other in mismatched) / 2
    reference_point = max(kl, 0) if loss_type == "kto" else 0
    loss = 0
    for row in rows:
        value = sigmoid(BETA * (log_ratio(row["prompt"], row["completion"]) - reference_point))
        loss += (2 * (1 - value) if row["label"] else 0.5 * value) / len(rows)

    options = {"beta": BETA, "loss_type": loss_type, "desirable_weight": 2.0, "undesirable_weight": 0.5, **ONE_STEP}
    metrics = assert_first_step(
        runs.preferring("KTO", rows, None, {"ref_model": perturbed_model()}, **options), model, loss
    )
    assert metrics["kl"] == pytest.approx(reference_point, abs=1e-4)
    assert ("rewards/chosen" in metrics) == any(labels)
    assert ("rewards/rejected" in metrics) == (not all(labels))
    assert ("rewards/margins" in metrics) == (len(set(labels)) == 2)


@pytest.mark.slow
def test_ktos_reference_point_is_the_kl_on_mismatched_completions():
    rows, model, reference = tiny.judged(4), perturbed_model(), tiny.model(initializer_range=0.5)
    trainer = runs.preferring("KTO", rows, perturbed_model(), {"ref_model": reference, "eval_dataset": rows})
    pairs = [(row["prompt"], other["completion"]) for row, other in zip(rows, rows[-1:] + rows[:-1], strict=True)]
    log_ratios = [token_log_probs(model, *pair) - token_log_probs(trainer.ref_model, *pair) for pair in pairs]
    kl = torch.cat(log_ratios).sum().item() / 4
    assert 0 < trainer.evaluate()["eval_kl"] == pytest.approx(kl, rel=1e-4)


@pytest.mark.parametrize("pad", [pytest.param("<|pad|>", marks=pytest.mark.slow), "<|end|>"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom", "distilbert"])
def test_a_reward_model_trains_on_the_position_that_transformers_scores(kind, pad):
    tokenizer = tiny.tokenizer(pad_token=pad)
    rows = [{**row, "margin": index / 4} for index, row in enumerate(tiny.pairs(5))]
    model = tiny.scorer(kind, pad_token_id=tokenizer.pad_token_id)
    chosen, rejected = (
        torch.cat([model(torch.tensor([tokenize(row["prompt"] + row[side])])).logits[0] for row in rows])
        for side in SIDES
    )
    loss = (softplus(rejected - chosen + torch.arange(5) / 4) + 0.1 * (chosen + rejected) ** 2).mean()
    model_copy = tiny.scorer(kind, pad_token_id=tokenizer.pad_token_id)
    config = {"center_rewards_coefficient": 0.1, **ONE_STEP}
    trainer = runs.preferring("Reward", rows, model_copy, {"processing_class": tokenizer}, **config)
    metrics = assert_first_step(trainer, model, loss)
    rewards = torch.cat([chosen, rejected])
    expected = [rewards.min().item(), rewards.max().item(), (chosen > rejected).float().mean().item()]
    assert [metrics["min_reward"], metrics["max_reward"], metrics["accuracy"]] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_a_reward_model_made_from_a_language_model_scores_as_it_was_trained(tmp_path):
    rows = [{"prompt": "the cat", "chosen": " sat", "rejected": " ran far"}]
    arguments = {"eval_dataset": rows, "peft_config": peft.LoraConfig(r=2)}
    trainer = runs.preferring("Reward", rows, tiny.saved(tiny.model(), tmp_path / "base"), arguments)
    actual = runs.outcome(trainer)
    assert any("score" in name and not torch.equal(actual.start[name], actual.end[name]) for name in actual.start)
    margin = trainer.evaluate()["eval_margin"]
    trainer.model.merge_and_unload().save_pretrained("scorer")
    reward_model = RewardModel(
        transformers.AutoModelForSequenceClassification.from_pretrained("scorer"), tiny.tokenizer(), 2, {}
    )
    good, bad = reward_model(["the cat"] * 2, [" sat", " ran far"])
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
    samples = DPOPreprocessor(Encoder(tiny.tokenizer()), tiny.VOCABULARY, None).encode(row)
    assert [tiny.tokenizer().decode(sample.targets) for sample in samples] == trained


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
def test_bad_input_is_refused_by_name(kind, row, options, message):
    with pytest.raises(InputError, match=message):
        runs.preferring(kind, [row], **options)


@pytest.mark.slow
def test_precomputing_refuses_a_stream():
    with pytest.raises(InputError, match="train_dataset is a stream"):
        runs.preferring("DPO", iter(tiny.pairs(3)), precompute_ref_log_probs=True)


def test_precomputed_log_probs_outlast_the_reference():
    def eval_loss(**config):
        trainer = runs.preferring("DPO", arguments={"eval_dataset": tiny.pairs(2)}, **config)
        trainer.train()
        return trainer.evaluate()["eval_loss"]

    assert eval_loss(precompute_ref_log_probs=True) == pytest.approx(eval_loss(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["DPO", "KTO", "Reward"])
def test_a_stream_trains_with_lora_and_the_loss_falls(kind):
    options = {"optim": "adamw_torch", "learning_rate": 0.02, "max_steps": 6}
    trainer = runs.preferring(kind, iter(tiny.pairs(2) * 40), None, {"peft_config": peft.LoraConfig(r=4)}, **options)
    losses = runs.outcome(trainer).steps("loss")
    assert len(losses) == 6
    assert losses[-1] < losses[0] - 0.05


@pytest.mark.slow
@pytest.mark.parametrize("bf16", [False, True])
def test_a_bfloat16_reference_agrees_with_the_policy_at_the_first_step(bf16):
    trainer = runs.preferring("DPO", None, tiny.model().bfloat16(), {"ref_model": tiny.model().bfloat16()}, bf16=bf16)
    assert runs.outcome(trainer).steps("rewards/margins")[0] == 0


@pytest.mark.slow
def test_grpo_takes_the_adapters_that_sft_and_reward_training_saved(tmp_path):
    base = tiny.saved(tiny.model(), tmp_path / "base")
    lora = {"peft_config": peft.LoraConfig(r=2, task_type="CAUSAL_LM")}
    rows = [{"prompt": "the cat", "chosen": " sat", "rejected": " ran far"}]
    tuned = runs.sft(None, base, lora, max_steps=1)
    reward_model = runs.preferring("Reward", rows, base, {"peft_config": peft.LoraConfig(r=2), "eval_dataset": rows})
    for trainer, folder in ((tuned, "tuned"), (reward_model, "scorer")):
        trainer.train()
        trainer.save_model(folder)

    def rollout(prompts, trainer):
        answers = trainer.processing_class([" sat", " ran far"] * 2)["input_ids"]
        return {
            "prompt_ids": trainer.processing_class(prompts)["input_ids"],
            "completion_ids": answers,
            "logprobs": None,
        }

    arguments = {"reward_funcs": "scorer", "rollout_func": rollout, "processing_class": None}
    actual = runs.outcome(runs.grpo(rows, "tuned", arguments))
    assert runs.digest(actual.start) == runs.digest(runs.weights(tuned.model)) != runs.digest(actual.end)
    assert actual.steps("rewards/scorer/mean") == pytest.approx([reward_model.evaluate()["eval_mean_reward"]], abs=1e-5)
