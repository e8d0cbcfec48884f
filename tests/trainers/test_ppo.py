"""PPO's step interface, against a plain implementation and across processes."""

import random
from typing import NamedTuple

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

LEARNING_RATE = 0.02
# What scripts for TRL 0.11 pass to `generate`.
LEGACY_SAMPLING = {"min_length": -1, "top_k": 0.0, "top_p": 1.0, "do_sample": True, "pad_token_id": tiny.END}


class Episode(NamedTuple):
    query: torch.Tensor
    response: torch.Tensor
    score: torch.Tensor


class PlainOutputs(NamedTuple):
    """For one response: two tensors of [tokens], and the log-distributions [tokens, vocabulary]."""

    log_probs: torch.Tensor
    values: torch.Tensor
    distributions: torch.Tensor


def value_model(kind="llama", **options):
    return AutoModelForCausalLMWithValueHead.from_pretrained(tiny.model(kind), **options)


def create_trainer(model=None, ref_model=None, arguments=None, **config):
    """`arguments` go to the trainer, and the rest to its config."""
    model = model or value_model()
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], LEARNING_RATE)
    tokenizer = tiny.tokenizer(pad_token="<|end|>")
    args = PPOConfig(use_cpu=True, output_dir="out", **config)
    return PPOTrainer(args, model, ref_model, tokenizer, optimizer=optimizer, **(arguments or {}))


def episodes(response_lengths, seed=0):
    rng = random.Random(seed)

    def tokens(count):
        return torch.tensor([rng.randrange(tiny.VOCABULARY) for _ in range(count)])

    return [
        Episode(tokens(rng.randint(1, 6)), tokens(length), torch.tensor(rng.gauss(0, 2))) for length in response_lengths
    ]


def step(trainer, batch, **options):
    queries = [episode.query for episode in batch]
    responses = [episode.response for episode in batch]
    scores = [episode.score for episode in batch]
    return trainer.step(queries, responses, scores, **options)


def forward(model, episode):
    logits, _, values = model.eval()(torch.cat([episode.query, episode.response])[None])
    positions = slice(len(episode.query) - 1, -1)
    distributions = logits[0, positions].log_softmax(-1)
    log_probs = distributions[range(len(episode.response)), episode.response]
    return PlainOutputs(log_probs, values[0, positions], distributions)


def kl_penalty(policy, reference, name):
    if name == "full":
        return (policy.distributions.exp() * (policy.distributions - reference.distributions)).sum(-1)
    log_ratio = policy.log_probs - reference.log_probs
    return {"kl": log_ratio, "abs": log_ratio.abs(), "mse": log_ratio**2 / 2}[name]


def gae(rewards, values, gamma, lam):
    deltas = rewards + gamma * torch.cat([values[1:], torch.zeros(1)]) - values
    decay = (gamma * lam) ** torch.arange(len(deltas))
    return torch.stack([(deltas[start:] * decay[: len(deltas) - start]).sum() for start in range(len(deltas))])


def plain_step(model, reference, batch, kl_coef, options):
    """Train `model` in place. Returns the advantages [tokens], the KL [episodes], and each epoch's loss."""
    with torch.no_grad():
        old_outputs = [forward(model, episode) for episode in batch]
        ref_outputs = [forward(reference, episode) for episode in batch]
    kls = [kl_penalty(*pair, options.get("kl_penalty", "kl")) for pair in zip(old_outputs, ref_outputs, strict=True)]

    scores = torch.stack([episode.score for episode in batch])
    if options.get("use_score_scaling"):
        scores = ((scores - scores.mean()) / scores.std()).clamp(-options["score_clip"], options["score_clip"])
    rewards = [-kl_coef * kl for kl in kls]
    for token_rewards, score in zip(rewards, scores, strict=True):
        token_rewards[-1] += score
    if options.get("whiten_rewards"):
        mean, std = torch.cat(rewards).mean(), torch.cat(rewards).std()
        rewards = [(token_rewards - mean) / std + mean for token_rewards in rewards]

    gamma, lam = options.get("gamma", 1.0), options.get("lam", 0.95)
    advantages = torch.cat(
        [gae(token_rewards, old.values, gamma, lam) for token_rewards, old in zip(rewards, old_outputs, strict=True)]
    )
    old_log_probs = torch.cat([old.log_probs for old in old_outputs])
    old_values = torch.cat([old.values for old in old_outputs])
    returns = advantages + old_values
    advantages = (advantages - advantages.mean()) / advantages.std()

    losses = []
    for _ in range(options["ppo_epochs"]):
        outputs = [forward(model, episode) for episode in batch]
        ratio = (torch.cat([output.log_probs for output in outputs]) - old_log_probs).exp()
        values = torch.cat([output.values for output in outputs])
        clipped_values = old_values + (values - old_values).clamp(-0.2, 0.2)
        policy_loss = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        value_loss = torch.maximum((values - returns) ** 2, (clipped_values - returns) ** 2).mean() / 2
        loss = policy_loss + 0.1 * value_loss
        loss.backward()
        torch.optim.SGD(model.parameters(), LEARNING_RATE).step()
        model.zero_grad()
        losses.append(loss.item())
    return advantages, torch.stack([kl.sum() for kl in kls]), losses


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kl_penalty": "mse", "whiten_rewards": True},
        pytest.param({"kl_penalty": "abs", "gamma": 0.9, "lam": 0.5}, marks=pytest.mark.slow),
        pytest.param({"kl_penalty": "full", "adap_kl_ctrl": False}, marks=pytest.mark.slow),
        pytest.param({"use_score_scaling": True, "use_score_norm": True, "score_clip": 1.0}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_step_matches_a_plain_implementation(options):
    options, batch = {"ppo_epochs": 3, "horizon": 20.0, **options}, episodes([4, 1, 9, 6, 3])
    model, reference = value_model(), AutoModelForCausalLMWithValueHead(tiny.model(seed=1))
    advantages, kls, losses = plain_step(model, reference, batch, 0.2, options)

    trainer = create_trainer(None, reference, **options)
    start, stats = runs.weights(trainer.model), step(trainer, batch)
    assert stats["ppo/policy/advantages"] == pytest.approx(advantages.numpy(), abs=1e-4)
    assert stats["objective/kl_dist"] == pytest.approx(kls.numpy(), abs=1e-4)
    assert stats["ppo/loss/total"] == pytest.approx(np.mean(losses), rel=1e-4)
    runs.assert_same_weights(start, runs.weights(model), runs.weights(trainer.model))
    adjustment = np.clip(kls.mean().item() / 6 - 1, -0.2, 0.2) * 5 / 20 * options.get("adap_kl_ctrl", True)
    assert trainer.kl_ctl.value == pytest.approx(0.2 * (1 + adjustment))


def test_step_returns_trls_metrics():
    groups = {
        "objective": "kl kl_dist logprobs ref_logprobs kl_coef entropy",
        "ppo": "mean_non_score_reward time/ppo/optimizer_step",
        "ppo/loss": "policy value total",
        "ppo/policy": "entropy approxkl policykl clipfrac advantages advantages_mean ratio",
        "ppo/returns": "mean var",
        "ppo/val": "vpred error clipfrac mean var var_explained",
    }
    stats = step(create_trainer(value_model("gpt2"), ppo_epochs=1), episodes([3, 5]))
    assert {f"{group}/{name}" for group, names in groups.items() for name in names.split()} <= set(stats)
    assert (stats["objective/kl"], stats["ppo/policy/ratio"].tolist()) == (0, [1] * 8)


class Result(NamedTuple):
    start: dict
    end: dict
    stats: dict


def train_two_steps(rank_batches, **config):
    """Each rank brings `rank_batches[rank]` to both steps. The stats are the second step's."""
    trainer = create_trainer(**config)
    start = runs.weights(trainer.model)
    for _ in range(2):
        stats = step(trainer, rank_batches[ranks.rank()])
    return Result(start, runs.weights(trainer.model), stats)


def assert_same_step(expected, results):
    for result in results:
        runs.assert_same_weights(expected.start, expected.end, result.end)
        np.testing.assert_equal(result.stats, results[0].stats)
        for name, value in runs.untimed([expected.stats])[0].items():
            actual = np.sort(result.stats[name], axis=None)
            assert actual == pytest.approx(np.sort(value, axis=None), rel=1e-3, abs=1e-4), name


@pytest.mark.slow
@pytest.mark.exhaustive
def test_six_ranks_with_unequal_numbers_of_tokens_match_one_process():
    """An incident in TRL: reducing statistics of unequal length hung the job."""
    token_counts = [7744, 7360, 7712, 7328, 7552, 7776]
    rank_batches = [episodes([count // 32] * 32, seed) for seed, count in enumerate(token_counts)]
    global_batch = [episode for batch in rank_batches for episode in batch]
    expected = train_two_steps([global_batch], batch_size=192, ppo_epochs=1)
    results = on_ranks(6, lambda: train_two_steps(rank_batches, batch_size=32, ppo_epochs=1))
    stats = results[3].stats
    assert stats["ppo/policy/advantages"] == pytest.approx(expected.stats["ppo/policy/advantages"], abs=1e-3)
    assert len(stats["objective/logprobs"]) == sum(token_counts)
    assert_same_step(expected, results)


@pytest.mark.slow
@pytest.mark.parametrize("exact", [False, True])
def test_the_update_does_not_depend_on_how_samples_are_split_over_ranks(exact):
    batch = episodes([4, 1, 9, 6, 3, 2, 7])
    options = {
        "batch_size": 7,
        "mini_batch_size": 3,
        "use_score_scaling": True,
        "early_stopping": True,
        "full_determinism": exact,
    }
    expected = train_two_steps([batch], **options)
    results = on_ranks(3, lambda: train_two_steps([batch[:1:-1], [], batch[:2]], **options))
    assert_same_step(expected, results)
    assert not exact or runs.digest(results[1].end) == runs.digest(expected.end)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "updates"),
    [
        ({}, 4),
        ({"forward_batch_size": 2}, 12),
        ({"mini_batch_size": 99}, 4),
        ({"early_stopping": True, "target_kl": -9}, 1),
    ],
)
def test_batch_sizes_and_early_stopping_set_the_number_of_updates(options, updates):
    events = []
    callbacks = [runs.On(optimizer_step=lambda *_: events.append(1))]
    step(create_trainer(arguments={"callbacks": callbacks}, batch_size=5, **options), episodes([3] * 5))
    assert len(events) == updates


def test_an_update_past_the_ratio_threshold_is_skipped(caplog):
    trainer = create_trainer(ratio_threshold=0.5)
    start, stats = runs.weights(trainer.model), step(trainer, episodes([3, 4]))
    assert (runs.digest(runs.weights(trainer.model)), stats["skipped_steps"]) == (runs.digest(start), 4)
    assert "above ratio_threshold" in caplog.text


def test_masked_tokens_are_not_trained():
    stats = step(
        create_trainer(), episodes([3, 4]), response_masks=[torch.tensor([1, 0, 1]), torch.tensor([0.0, 1, 1, 0])]
    )
    assert len(stats["ppo/policy/advantages"]) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda q, r, s: (q, r, s[:1]), "step, on rank 1: got 2 queries, 2 responses, 1 rewards"),
        (lambda q, r, s: (q, [r[0], r[1][:0]], s), "step, on rank 1: responses[1] is empty"),
        (lambda q, r, s: (q, r, [s[0], float("nan")]), "rewards[1] is nan"),
        (lambda q, r, s: (q, r, [s[0], torch.ones(2)]), "rewards[1] is tensor([1., 1.])"),
    ],
)
def test_a_mistake_on_one_rank_is_one_error_on_all(corrupt, message):
    def work():
        columns = [list(column) for column in zip(*episodes([3, 4]), strict=True)]
        create_trainer().step(*(corrupt(*columns) if ranks.rank() else columns))

    assert message in refusal_on_ranks(2, work)


@pytest.mark.slow
def test_a_legacy_script_runs_on_three_ranks():
    def collate(rows):
        return {key: [row[key] for row in rows] for key in rows[0]}

    def script():
        # Truncated at random before anything is seeded, so the ranks' rows differ.
        rows = [{"input_ids": torch.arange(5, 7 + random.SystemRandom().randrange(5)), "query": n} for n in range(17)]
        arguments = {"dataset": rows, "data_collator": collate}
        trainer = create_trainer(value_model("gpt2"), None, arguments, batch_size=2, forward_batch_size=16)
        batches, lengths = [], LengthSampler(2, 6)
        for batch in trainer.dataloader:
            responses = []
            for query in batch["input_ids"]:
                length = lengths()
                output = trainer.generate(query, max_new_tokens=length, eos_token_id=-1, **LEGACY_SAMPLING)
                assert (output.shape, output[0, : len(query)].tolist()) == ((1, len(query) + length), query.tolist())
                responses.append(output.squeeze()[-length:])
            rewards = [torch.tensor(float(ranks.rank())) for _ in responses]
            trainer.log_stats(trainer.step(batch["input_ids"], responses, rewards), batch, rewards)
            batches.append(batch["query"])
        if trainer.accelerator.is_main_process:
            trainer._save_pretrained(save_directory="tuned")
        return batches, trainer.state.log_history[0]["env/reward_mean"], runs.weights(trainer.model)

    results = on_ranks(3, script)
    assert [[len(batch) for batch in batches] for batches, _, _ in results] == [[2, 4], [2, 4], [2, 3]]
    assert sorted(number for batches, _, _ in results for batch in batches for number in batch) == list(range(17))
    assert [reward for _, reward, _ in results] == [1, 1, 1]
    saved = AutoModelForCausalLMWithValueHead.from_pretrained("tuned")
    assert runs.digest(runs.weights(saved)) == runs.digest(results[2][2])


@pytest.mark.slow
def test_generate_takes_a_list():
    trainer = create_trainer(ref_model=AutoModelForCausalLMWithValueHead(tiny.model(seed=1)))
    queries = [episode.query for episode in episodes([1] * 4)]
    outputs, ref_outputs = trainer.generate(queries, generate_ref_response=True, max_length=12)
    for model, actual in ((tiny.model(), outputs), (tiny.model(seed=1), ref_outputs)):
        expected = [model.generate(query[None], max_length=12)[0].tolist() for query in queries]
        assert [output.tolist() for output in actual] == expected

    lengths = iter([1, 5, 2, 3])
    responses = trainer.generate(
        queries, lambda: next(lengths), return_prompt=False, eos_token_id=-1, **LEGACY_SAMPLING
    )
    assert [len(response) for response in responses] == [1, 5, 2, 3]
    first, second = trainer.generate(queries[:1] * 2, max_new_tokens=9, **LEGACY_SAMPLING)
    assert first.tolist() != second.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [False, True])
def test_the_value_head_survives_a_save_and_load(adapter, tmp_path):
    options = {"peft_config": peft.LoraConfig(r=2, task_type="CAUSAL_LM")} if adapter else {}
    base = tiny.saved(tiny.model(), tmp_path / "base")
    trainer = create_trainer(AutoModelForCausalLMWithValueHead.from_pretrained(base, **options))
    before = trainer.model.v_head.summary.weight.clone()
    step(trainer, episodes([3, 4]))
    trainer.save_pretrained("tuned")
    loaded, ids = AutoModelForCausalLMWithValueHead.from_pretrained("tuned"), torch.arange(9)[None]
    assert not torch.equal(loaded.v_head.summary.weight, before)
    torch.testing.assert_close(loaded.eval()(ids), trainer.model.eval()(ids))
    torch.testing.assert_close(transformers.AutoModelForCausalLM.from_pretrained("tuned")(ids).logits, loaded(ids)[0])


@pytest.mark.slow
def test_a_value_head_that_trl_saved_inside_the_model_is_read():
    model = value_model(v_head_init_strategy="normal")
    model.pretrained_model.save_pretrained("from-trl")
    loaded = AutoModelForCausalLMWithValueHead.from_pretrained("from-trl")
    assert torch.equal(loaded.v_head.summary.weight, model.v_head.summary.weight)


def test_shared_layers_are_frozen_and_not_copied():
    model = value_model()
    reference = abreast.create_reference_model(model, num_shared_layers=1)
    shared = {name for (name, a), b in zip(model.named_parameters(), reference.parameters(), strict=True) if a is b}
    assert shared == {name for name, weight in model.named_parameters() if not weight.requires_grad}
    assert shared == {name for name, _ in model.named_parameters() if "embed_tokens" in name or "layers.0." in name}
    assert not any(weight.requires_grad for weight in reference.parameters())


def test_length_sampler_and_respond_to_batch_sample_as_asked():
    abreast.set_seed(0)
    assert {LengthSampler(2, 5)() for _ in range(50)} == {2, 3, 4}
    queries = torch.tensor([[5, 6], [7, 8]])
    greedy = value_model().generate(
        queries, max_new_tokens=3, min_length=-1, top_k=1.0, do_sample=True, eos_token_id=None
    )
    assert respond_to_batch(value_model(), queries, txt_len=3, top_k=1).tolist() == greedy[:, 2:].tolist()


@pytest.mark.slow
def test_train_raises_the_reward():
    def count_spaces(completions, **_):
        return [text.count(" ") for text in completions]

    options = {
        "optim": "adamw_torch",
        "learning_rate": 0.01,
        "max_steps": 12,
        "global_batch_size": 16,
        "init_kl_coef": 0.01,
    }
    trainer = runs.ppo(
        tiny.prompts(32), None, {"reward_funcs": count_spaces}, per_device_train_batch_size=16, **options
    )
    rewards = runs.outcome(trainer).steps("reward")
    assert len(rewards) == 12
    assert rewards[-1] > rewards[0] + 3


def test_train_needs_rewards():
    with pytest.raises(InputError, match="need reward_funcs"):
        create_trainer().train()


@pytest.mark.slow
def test_a_step_that_raised_leaves_nothing_for_the_next():
    failures = [MemoryError()]

    def fail_once(*_):
        if failures:
            raise failures.pop()

    trainer = create_trainer(arguments={"callbacks": [runs.On(pre_optimizer_step=fail_once)]}, use_score_scaling=True)
    fresh = create_trainer(use_score_scaling=True)
    with pytest.raises(MemoryError):
        step(trainer, episodes([6, 6, 6], seed=1))
    np.testing.assert_equal(*runs.untimed([step(trainer, episodes([3, 4])), step(fresh, episodes([3, 4]))]))


@pytest.mark.slow
def test_a_script_may_set_the_kl_coefficient():
    trainer = create_trainer()
    trainer.kl_ctl.value = 0.5
    assert step(trainer, episodes([3, 4]))["objective/kl_coef"] == 0.5


def test_generate_accepts_settings_that_change_nothing():
    options = {
        "eos_token_id": 100_000,
        "min_length": 5,
        "use_cache": True,
        "num_beams": 1,
        "temperature": 0.0,
        "do_sample": False,
    }
    assert create_trainer().generate(torch.tensor([5, 6]), max_new_tokens=np.int64(3), **options).shape == (1, 5)


@pytest.mark.slow
def test_the_sizes_that_the_log_suggests_keep_the_number_of_updates():
    def work():
        config = PPOConfig(use_cpu=True, batch_size=8, mini_batch_size=4)
        return config.describe(config.sizes()), config.updates_per_epoch

    description, updates = on_ranks(2, work)[0]
    assert description.endswith("set global_batch_size=16 and mini_batch_size=8.")
    assert PPOConfig(use_cpu=True, global_batch_size=16, mini_batch_size=8).updates_per_epoch == updates == 2
