"""PPO's step interface, against a plain implementation and across processes."""

import random

import numpy as np
import peft
import pytest
import torch
import transformers

import abreast
from abreast import AutoModelForCausalLMWithValueHead, InputError, PPOConfig, PPOTrainer, ranks
from abreast.core import LengthSampler, respond_to_batch
from tests import runs, tiny
from tests.processes import on_ranks, refusal_on_ranks

RATE = 0.02
EARLY_SCRIPTS = {"min_length": -1, "top_k": 0.0, "top_p": 1.0, "do_sample": True, "pad_token_id": tiny.END}


def valued(kind="llama", **options):
    return AutoModelForCausalLMWithValueHead.from_pretrained(tiny.model(kind), **options)


def make(model=None, ref_model=None, arguments=None, **config):
    model = model or valued()
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], RATE)
    tokenizer = tiny.tokenizer(pad_token="<|end|>")
    return PPOTrainer(
        PPOConfig(use_cpu=True, output_dir="out", **config),
        model,
        ref_model,
        tokenizer,
        optimizer=optimizer,
        **(arguments or {}),
    )


def samples(lengths, seed=0):
    draw = random.Random(seed)

    def tokens(count):
        return torch.tensor([draw.randrange(tiny.VOCABULARY) for _ in range(count)])

    return [(tokens(draw.randint(1, 6)), tokens(length), torch.tensor(draw.gauss(0, 2))) for length in lengths]


def step(trainer, batch, **options):
    return trainer.step(*([sample[part] for sample in batch] for part in range(3)), **options)


def forward(model, query, response):
    logits, _, values = model.eval()(torch.cat([query, response])[None])
    rows = logits[0, len(query) - 1 : -1].log_softmax(-1)
    return rows[range(len(response)), response], values[0, len(query) - 1 : -1], rows


def plain_step(model, reference, batch, coefficient, o):
    """Returns the advantages, the KL, and each epoch's loss."""
    with torch.no_grad():
        old, other = ([forward(network, *sample[:2]) for sample in batch] for network in (model, reference))
    kls = [
        {"kl": a - b, "abs": (a - b).abs(), "mse": (a - b) ** 2 / 2, "full": (p.exp() * (p - q)).sum(-1)}[
            o.get("kl_penalty", "kl")
        ]
        for (a, _, p), (b, _, q) in zip(old, other, strict=True)
    ]
    scores = torch.stack([sample[2] for sample in batch])
    if o.get("use_score_scaling"):
        scores = ((scores - scores.mean()) / scores.std()).clamp(-o["score_clip"], o["score_clip"])
    rewards = [
        -coefficient * kl + score * (torch.arange(len(kl)) == len(kl) - 1)
        for kl, score in zip(kls, scores, strict=True)
    ]
    if o.get("whiten_rewards"):
        joined = torch.cat(rewards)
        rewards = [(reward - joined.mean()) / joined.std() + joined.mean() for reward in rewards]
    gamma, lam, advantages = o.get("gamma", 1.0), o.get("lam", 0.95), []
    for reward, (_, values, _) in zip(rewards, old, strict=True):
        errors = reward + gamma * torch.cat([values[1:], torch.zeros(1)]) - values
        advantages += [
            sum(error * (gamma * lam) ** k for k, error in enumerate(errors[t:])) for t in range(len(errors))
        ]
    advantages, old_values = torch.stack(advantages), torch.cat([values for _, values, _ in old])
    returns, advantages = advantages + old_values, (advantages - advantages.mean()) / advantages.std()

    losses = []
    for _ in range(o["ppo_epochs"]):
        log_probs, values = (torch.cat([forward(model, *sample[:2])[part] for sample in batch]) for part in (0, 1))
        ratio = (log_probs - torch.cat([one[0] for one in old])).exp()
        held = old_values + (values - old_values).clamp(-0.2, 0.2)
        loss = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        loss = loss + 0.1 * torch.maximum((values - returns) ** 2, (held - returns) ** 2).mean() / 2
        loss.backward()
        torch.optim.SGD(model.parameters(), RATE).step()
        model.zero_grad()
        losses.append(loss.item())
    return advantages, torch.stack([kl.sum() for kl in kls]), losses


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kl_penalty": "abs", "gamma": 0.9, "lam": 0.5},
        {"kl_penalty": "mse", "whiten_rewards": True},
        {"kl_penalty": "full", "adap_kl_ctrl": False},
        {"use_score_scaling": True, "use_score_norm": True, "score_clip": 1.0},
    ],
    ids=str,
)
def test_a_step_is_that_of_a_plain_implementation(options):
    options, batch = {"ppo_epochs": 3, "horizon": 20.0, **options}, samples([4, 1, 9, 6, 3])
    model, reference = valued(), AutoModelForCausalLMWithValueHead(tiny.model(seed=1))
    advantages, kls, losses = plain_step(model, reference, batch, 0.2, options)

    trainer = make(None, reference, **options)
    start, stats = runs.weights(trainer.model), step(trainer, batch)
    assert stats["ppo/policy/advantages"] == pytest.approx(advantages.numpy(), abs=1e-4)
    assert stats["objective/kl_dist"] == pytest.approx(kls.numpy(), abs=1e-4)
    assert stats["ppo/loss/total"] == pytest.approx(np.mean(losses), rel=1e-4)
    runs.assert_same_weights(start, runs.weights(model), runs.weights(trainer.model))
    moved = np.clip(kls.mean().item() / 6 - 1, -0.2, 0.2) * 5 / 20 * options.get("adap_kl_ctrl", True)
    assert trainer.kl_ctl.value == pytest.approx(0.2 * (1 + moved))


def test_step_returns_the_statistics_of_the_interface():
    groups = {
        "objective": "kl kl_dist logprobs ref_logprobs kl_coef entropy",
        "ppo": "mean_non_score_reward time/ppo/optimizer_step",
        "ppo/loss": "policy value total",
        "ppo/policy": "entropy approxkl policykl clipfrac advantages advantages_mean ratio",
        "ppo/returns": "mean var",
        "ppo/val": "vpred error clipfrac mean var var_explained",
    }
    stats = step(make(valued("gpt2"), ppo_epochs=1), samples([3, 5]))
    assert {f"{group}/{name}" for group, names in groups.items() for name in names.split()} <= set(stats)
    assert (stats["objective/kl"], stats["ppo/policy/ratio"].tolist()) == (0, [1] * 8)


def dealt(hands, **config):
    """Two steps, in which each rank brings its hand. Returns the weights before and after, and the statistics."""
    trainer = make(**config)
    start = runs.weights(trainer.model)
    stats = [step(trainer, hands[ranks.rank()]) for _ in range(2)][-1]
    return start, runs.weights(trainer.model), stats


def assert_same_step(expected, results):
    for _, weights, stats in results:
        runs.assert_same_weights(*expected[:2], weights)
        np.testing.assert_equal(stats, results[0][2])
        for name, value in runs.untimed([expected[2]])[0].items():
            assert np.sort(stats[name], axis=None) == pytest.approx(np.sort(value, axis=None), rel=1e-3, abs=1e-4), name


def test_the_incident_of_six_ranks_with_advantages_of_unequal_size():
    sizes = [7744, 7360, 7712, 7328, 7552, 7776]
    hands = [samples([size // 32] * 32, seed) for seed, size in enumerate(sizes)]
    expected = dealt([[sample for hand in hands for sample in hand]], batch_size=192, ppo_epochs=1)
    results = on_ranks(6, lambda: dealt(hands, batch_size=32, ppo_epochs=1))
    assert results[3][2]["ppo/policy/advantages"] == pytest.approx(expected[2]["ppo/policy/advantages"], abs=1e-3)
    assert len(results[3][2]["objective/logprobs"]) == sum(sizes)
    assert_same_step(expected, results)


@pytest.mark.parametrize("exact", [False, True])
def test_the_same_samples_give_the_same_update_however_they_are_dealt(exact):
    batch = samples([4, 1, 9, 6, 3, 2, 7])
    options = {
        "batch_size": 7,
        "mini_batch_size": 3,
        "use_score_scaling": True,
        "early_stopping": True,
        "full_determinism": exact,
    }
    expected = dealt([batch], **options)
    results = on_ranks(3, lambda: dealt([batch[:1:-1], [], batch[:2]], **options))
    assert_same_step(expected, results)
    assert not exact or runs.digest(results[1][1]) == runs.digest(expected[1])


@pytest.mark.parametrize(
    ("options", "updates"),
    [
        ({}, 4),
        ({"forward_batch_size": 2}, 12),
        ({"mini_batch_size": 99}, 4),
        ({"early_stopping": True, "target_kl": -9}, 1),
    ],
)
def test_the_number_of_updates(options, updates):
    seen = []
    step(
        make(arguments={"callbacks": [runs.On(optimizer_step=lambda *_: seen.append(1))]}, batch_size=5, **options),
        samples([3] * 5),
    )
    assert len(seen) == updates


def test_an_update_past_the_ratio_threshold_is_skipped(caplog):
    trainer = make(ratio_threshold=0.5)
    start, stats = runs.weights(trainer.model), step(trainer, samples([3, 4]))
    assert (runs.digest(runs.weights(trainer.model)), stats["skipped_steps"]) == (runs.digest(start), 4)
    assert "above ratio_threshold" in caplog.text


def test_masked_tokens_are_not_trained():
    stats = step(make(), samples([3, 4]), response_masks=[torch.tensor([1, 0, 1]), torch.tensor([0.0, 1, 1, 0])])
    assert len(stats["ppo/policy/advantages"]) == 4


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda q, r, s: (q, r, s[:1]), "step, on rank 1: got 2 queries, 2 responses, 1 rewards"),
        (lambda q, r, s: (q, [r[0], r[1][:0]], s), "step, on rank 1: responses[1] is empty"),
        (lambda q, r, s: (q, r, [s[0], float("nan")]), "rewards[1] is nan"),
        (lambda q, r, s: (q, r, [s[0], torch.ones(2)]), "rewards[1] is tensor([1., 1.])"),
    ],
)
def test_a_mistake_on_one_rank_is_one_error_on_all(spoil, message):
    def work():
        parts = [list(part) for part in zip(*samples([3, 4]), strict=True)]
        make().step(*(spoil(*parts) if ranks.rank() else parts))

    assert message in refusal_on_ranks(2, work)


def test_a_script_for_early_trl():
    def script():
        # Truncated at random before anything is seeded, so the ranks' rows differ.
        rows = [{"input_ids": torch.arange(5, 7 + random.SystemRandom().randrange(5)), "query": n} for n in range(17)]
        collate = lambda data: {key: [row[key] for row in data] for key in data[0]}  # noqa: E731
        trainer = make(
            valued("gpt2"), None, {"dataset": rows, "data_collator": collate}, batch_size=2, forward_batch_size=16
        )
        seen, lengths = [], LengthSampler(2, 6)
        for batch in trainer.dataloader:
            responses = []
            for query in batch["input_ids"]:
                length = lengths()
                whole = trainer.generate(query, max_new_tokens=length, eos_token_id=-1, **EARLY_SCRIPTS)
                assert (whole.shape, whole[0, : len(query)].tolist()) == ((1, len(query) + length), query.tolist())
                responses.append(whole.squeeze()[-length:])
            rewards = [torch.tensor(float(ranks.rank())) for _ in responses]
            trainer.log_stats(trainer.step(batch["input_ids"], responses, rewards), batch, rewards)
            seen.append(batch["query"])
        if trainer.accelerator.is_main_process:
            trainer._save_pretrained(save_directory="tuned")
        return seen, trainer.state.log_history[0]["env/reward_mean"], runs.weights(trainer.model)

    results = on_ranks(3, script)
    assert [[len(batch) for batch in seen] for seen, _, _ in results] == [[2, 4], [2, 4], [2, 3]]
    assert sorted(number for seen, _, _ in results for batch in seen for number in batch) == list(range(17))
    assert [reward for _, reward, _ in results] == [1, 1, 1]
    assert runs.digest(runs.weights(AutoModelForCausalLMWithValueHead.from_pretrained("tuned"))) == runs.digest(
        results[2][2]
    )


def test_generate_takes_a_list():
    trainer, queries = (
        make(ref_model=AutoModelForCausalLMWithValueHead(tiny.model(seed=1))),
        [q for q, _, _ in samples([1] * 4)],
    )
    ours, theirs = trainer.generate(queries, generate_ref_response=True, max_length=12)
    for model, got in ((tiny.model(), ours), (tiny.model(seed=1), theirs)):
        assert [row.tolist() for row in got] == [
            model.generate(query[None], max_length=12)[0].tolist() for query in queries
        ]

    lengths = iter([1, 5, 2, 3])
    responses = trainer.generate(queries, lambda: next(lengths), return_prompt=False, eos_token_id=-1, **EARLY_SCRIPTS)
    assert [len(response) for response in responses] == [1, 5, 2, 3]
    first, second = trainer.generate(queries[:1] * 2, max_new_tokens=9, **EARLY_SCRIPTS)
    assert first.tolist() != second.tolist()


@pytest.mark.parametrize("adapter", [False, True])
def test_the_value_head_survives_a_save_and_load(adapter, tmp_path):
    options = {"peft_config": peft.LoraConfig(r=2, task_type="CAUSAL_LM")} if adapter else {}
    trainer = make(
        AutoModelForCausalLMWithValueHead.from_pretrained(tiny.saved(tiny.model(), tmp_path / "base"), **options)
    )
    before = trainer.model.v_head.summary.weight.clone()
    step(trainer, samples([3, 4]))
    trainer.save_pretrained("tuned")
    loaded, ids = AutoModelForCausalLMWithValueHead.from_pretrained("tuned"), torch.arange(9)[None]
    assert not torch.equal(loaded.v_head.summary.weight, before)
    torch.testing.assert_close(loaded.eval()(ids), trainer.model.eval()(ids))
    torch.testing.assert_close(transformers.AutoModelForCausalLM.from_pretrained("tuned")(ids).logits, loaded(ids)[0])


def test_a_value_head_that_trl_saved_inside_the_model_is_read():
    model = valued(v_head_init_strategy="normal")
    model.pretrained_model.save_pretrained("theirs")
    assert torch.equal(
        AutoModelForCausalLMWithValueHead.from_pretrained("theirs").v_head.summary.weight, model.v_head.summary.weight
    )


def test_shared_layers_are_frozen_and_held_once():
    model = valued()
    reference = abreast.create_reference_model(model, num_shared_layers=1)
    shared = {name for (name, a), b in zip(model.named_parameters(), reference.parameters(), strict=True) if a is b}
    assert shared == {name for name, weight in model.named_parameters() if not weight.requires_grad}
    assert shared == {name for name, _ in model.named_parameters() if "embed_tokens" in name or "layers.0." in name}
    assert not any(weight.requires_grad for weight in reference.parameters())


def test_helpers_of_early_scripts():
    abreast.set_seed(0)
    assert {LengthSampler(2, 5)() for _ in range(50)} == {2, 3, 4}
    queries = torch.tensor([[5, 6], [7, 8]])
    greedy = valued().generate(queries, max_new_tokens=3, min_length=-1, top_k=1.0, do_sample=True, eos_token_id=None)
    assert respond_to_batch(valued(), queries, txt_len=3, top_k=1).tolist() == greedy[:, 2:].tolist()


def test_train_raises_the_reward():
    def spaces(completions, **_):
        return [text.count(" ") for text in completions]

    options = {
        "optim": "adamw_torch",
        "learning_rate": 0.01,
        "max_steps": 12,
        "global_batch_size": 16,
        "init_kl_coef": 0.01,
    }
    rewards = runs.outcome(
        runs.ppo(tiny.prompts(32), None, {"reward_funcs": spaces}, per_device_train_batch_size=16, **options)
    ).steps("reward")
    assert len(rewards) == 12
    assert rewards[-1] > rewards[0] + 3


def test_train_needs_rewards():
    with pytest.raises(InputError, match="need reward_funcs"):
        make().train()


def test_a_step_that_raised_leaves_nothing_for_the_next():
    failures = [MemoryError()]

    def fail_once(*_):
        if failures:
            raise failures.pop()

    trainer, fresh = (
        make(arguments={"callbacks": [runs.On(pre_optimizer_step=fail_once)]}, use_score_scaling=True),
        make(use_score_scaling=True),
    )
    with pytest.raises(MemoryError):
        step(trainer, samples([6, 6, 6], seed=1))
    np.testing.assert_equal(*runs.untimed([step(trainer, samples([3, 4])), step(fresh, samples([3, 4]))]))


def test_a_script_may_set_the_kl_coefficient():
    trainer = make()
    trainer.kl_ctl.value = 0.5
    assert step(trainer, samples([3, 4]))["objective/kl_coef"] == 0.5


def test_generate_takes_settings_that_ask_for_nothing_more():
    options = {
        "eos_token_id": 100_000,
        "min_length": 5,
        "use_cache": True,
        "num_beams": 1,
        "temperature": 0.0,
        "do_sample": False,
    }
    assert make().generate(torch.tensor([5, 6]), max_new_tokens=np.int64(3), **options).shape == (1, 5)


def test_the_sizes_that_the_log_names_keep_the_number_of_updates():
    def work():
        config = PPOConfig(use_cpu=True, batch_size=8, mini_batch_size=4)
        return config.describe(config.sizes()), config.updates_per_epoch

    said, updates = on_ranks(2, work)[0]
    assert said.endswith("set global_batch_size=16 and mini_batch_size=8.")
    assert PPOConfig(use_cpu=True, global_batch_size=16, mini_batch_size=8).updates_per_epoch == updates == 2
