"""The same global batch gives the same run on one, two and three processes."""

import peft
import pytest
import torch

from abreast import ranks
from tests import runs, tiny
from tests.processes import on_ranks, refusal_on_ranks

EVALUATION = {"eval_strategy": "steps", "eval_steps": 2}


def logging_reward(completions, log_metric, **_):
    log_metric("letters", sum(map(len, completions)) / len(completions))
    return runs.varied_reward(completions)


def mostly_masked_rows():
    """Eight rows, of which only one has labels."""
    rows = [{"input_ids": list(range(5, 15 + n)), "labels": [-100] * (10 + n)} for n in range(8)]
    rows[3]["labels"] = rows[3]["input_ids"]
    return rows


def mostly_truncated_rollout(prompts, trainer):
    """A `rollout_func` under which only one completion of the batch ends, and the rest are truncated."""
    completions = [
        [9, 8, tiny.END] if prompt == "ends" and index % 4 == 0 else [9 + index % 4]
        for index, prompt in enumerate(prompts)
    ]
    return {"prompt_ids": [[5, 6]] * len(prompts), "completion_ids": completions, "logprobs": None}


def model_with_a_rare_weight():
    """A model with a weight that only token 299 uses, and a weight that nothing uses."""
    model = tiny.model()
    model.rare = torch.nn.Parameter(torch.zeros(32))
    model.never = torch.nn.Parameter(torch.ones(3))
    model.model.embed_tokens.register_forward_hook(
        lambda _, ids, output: output + (ids[0] == 299)[..., None] * model.rare if 299 in ids[0] else output
    )
    return model


RARE_ROWS = [{"input_ids": [5 + n, 299 if n == 2 else 6, 7, 8]} for n in range(6)]
CASES = {
    # An incident: without packing, ranks held logits of unequal length, and a last step had fewer rows than ranks.
    "sft-uneven": lambda: runs.sft(
        tiny.answers(17), None, {"eval_dataset": tiny.answers(2, 1)}, num_train_epochs=2, **EVALUATION
    ),
    "sft-one-micro-batch": lambda: runs.sft(per_device_train_batch_size=8, max_steps=3, logging_steps=2),
    "sft-dropout": lambda: runs.sft(model=tiny.model("gpt2"), max_steps=3),
    "sft-packed": lambda: runs.sft(
        packing=True, max_length=48, global_batch_size=4, max_tokens_per_micro_batch=60, max_steps=3
    ),
    "sft-experts": lambda: runs.sft(model=tiny.model("mixtral", router_aux_loss_coef=0.1), max_steps=2),
    "sft-lora": lambda: runs.sft(arguments={"peft_config": peft.LoraConfig(r=4, lora_dropout=0.2)}, max_steps=3),
    # An incident: some ranks had only masked labels.
    "sft-masked": lambda: runs.sft(mostly_masked_rows(), global_batch_size=4),
    "sft-rare-weight": lambda: runs.sft(RARE_ROWS, model_with_a_rare_weight(), max_steps=2),
    "sft-other-weights-on-each-rank": lambda: runs.sft(model=tiny.model(seed=ranks.rank()), max_steps=1),
    "grpo": lambda: runs.grpo(
        None, None, {"reward_funcs": logging_reward, "eval_dataset": tiny.prompts(3, 1)}, beta=0.04, **EVALUATION
    ),
    # An incident: the threshold gathered entropies of unequal length.
    "grpo-entropy": lambda: runs.grpo(
        top_entropy_quantile=0.2, entropy_coef=0.01, generation_kwargs={"eos_token_id": list(range(40))}
    ),
    # An incident: a rank with no tokens skipped that gather.
    "grpo-entropy-empty-rank": lambda: runs.grpo(
        [{"prompt": "ends"}, {"prompt": "goes on"}],
        arguments={"rollout_func": mostly_truncated_rollout},
        top_entropy_quantile=0.5,
        mask_truncated_completions=True,
    ),
    "grpo-reused": lambda: runs.grpo(
        generation_batch_size=12,
        global_batch_size=6,
        num_iterations=2,
        loss_type="bnpo",
        scale_rewards="batch",
        top_entropy_quantile=0.5,
    ),
    "rloo": lambda: runs.grpo(kind="RLOO", num_iterations=2, normalize_advantages=True),
    "ppo": lambda: runs.ppo(
        None,
        None,
        {"eval_dataset": tiny.prompts(2, 1)},
        mini_batch_size=3,
        use_score_scaling=True,
        learning_rate=0.01,
        **EVALUATION,
    ),
    "dpo": lambda: runs.preferring("DPO", None, None, {"eval_dataset": tiny.pairs(2, 1)}, **EVALUATION),
    "dpo-aot": lambda: runs.preferring("DPO", loss_type=["aot", "aot_unpaired", "sft"]),
    "kto": lambda: runs.preferring("KTO", None, None, {"ref_model": tiny.model(seed=1)}),
    "kto-precomputed": lambda: runs.preferring("KTO", tiny.pairs(9), precompute_ref_log_probs=True),
    "reward": lambda: runs.preferring("Reward"),
    "reward-encoder": lambda: runs.preferring("Reward", None, tiny.scorer("distilbert")),
    "grpo-padded-path": lambda: runs.grpo(model=tiny.model("bloom"), max_steps=2),
}


def run_all_cases():
    return {name: runs.outcome(create_trainer()) for name, create_trainer in CASES.items()}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Indexed by the number of processes, then the rank, then the case."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("runs"))
        return {count: on_ranks(count, run_all_cases) for count in (1, 2, 3)}


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("case", CASES)
def test_weights_and_metrics_match_one_process(outcomes, case, count):
    first, *others = (rank_outcomes[case] for rank_outcomes in outcomes[count])
    runs.assert_same(outcomes[1][0][case], first)
    for other in others:
        assert (runs.digest(other.end), other.history) == (runs.digest(first.end), first.history)


@pytest.mark.slow
def test_a_weight_used_on_one_rank_trains_and_an_unused_weight_does_not(outcomes):
    end = outcomes[3][2]["sft-rare-weight"].end
    assert end["rare"].abs().min() > 0
    assert end["never"].tolist() == [1, 1, 1]


@pytest.mark.slow
def test_dropout_is_on_in_sft(outcomes):
    model = tiny.model("gpt2", resid_pdrop=0.0, attn_pdrop=0.0, embd_pdrop=0.0)
    without_dropout = runs.outcome(runs.sft(model=model, max_steps=3)).steps("loss")[0]
    assert without_dropout != pytest.approx(outcomes[1][0]["sft-dropout"].steps("loss")[0], rel=1e-4)


@pytest.mark.slow
def test_every_prompt_gets_the_same_completions_in_a_whole_group():
    def work():
        groups = []

        def reward(number, completion_ids, **_):
            groups.extend((number[start], completion_ids[start : start + 4]) for start in range(0, len(number), 4))
            return [sum(ids) % 5 for ids in completion_ids]

        runs.grpo(arguments={"reward_funcs": reward}).train()
        return groups

    def all_groups(processes):
        return sorted(group for groups in on_ranks(processes, work) for group in groups)

    expected = all_groups(1)
    assert [number for number, _ in expected] == [0, 1, 2, 3, 4]
    assert all_groups(2) == expected
    assert all_groups(3) == expected


@pytest.mark.slow
def test_without_global_batch_size_the_batch_grows_with_the_processes():
    def work():
        return runs.outcome(runs.sft(global_batch_size=None, gradient_accumulation_steps=2, max_steps=2))

    runs.assert_same(runs.outcome(runs.sft(max_steps=2)), on_ranks(2, work)[1])


def test_grpo_gives_the_same_run_on_two_processes():
    """One case that needs no fixture, so that the quick tests have an online run across ranks."""

    def work():
        return runs.outcome(runs.grpo(beta=0.04, top_entropy_quantile=0.5, max_steps=2))

    expected = work()
    for actual in on_ranks(2, work):
        runs.assert_same(expected, actual)


@pytest.mark.slow
@pytest.mark.parametrize("exact", [False, True])
def test_a_non_finite_gradient_on_one_rank_skips_the_step_on_all(exact):
    def work():
        trainer = runs.sft(max_steps=3, optim="adamw_torch", full_determinism=exact)
        digests = []
        trainer.add_callback(runs.On(step_end=lambda *_: digests.append(runs.digest(runs.weights(trainer.model)))))
        trainer.model.model.norm.weight.register_hook(
            lambda grad: grad * torch.inf if (ranks.rank(), len(digests)) == (1, 1) else grad
        )
        return runs.outcome(trainer).history, digests

    (history, digests), other = on_ranks(2, work)
    assert other == (history, digests)
    assert digests[0] == digests[1] != digests[2]
    assert [(entry.get("skipped_steps"), "grad_norm" in entry) for entry in history[:3]] == [
        (None, True),
        (1, False),
        (None, True),
    ]


def nan_on_row_1(number, **_):
    return [float("nan") if n == 1 else 1.0 for n in number]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "message"),
    [
        (
            lambda: runs.grpo(arguments={"reward_funcs": nan_on_row_1}).train(),
            "nan_on_row_1 returned nan for a completion of row 1",
        ),
        (lambda: runs.sft([*tiny.answers(5), {"text": 7}]), "train_dataset, row 5: field 'text' holds 7"),
        (lambda: runs.sft(tiny.answers(5, seed=ranks.rank())), "train_dataset differs between rank 0 and rank 1"),
        (lambda: runs.sft(seed=ranks.rank()), "disagree about seed: 0 on rank 0, 1 on rank 1"),
        (lambda: runs.sft(model=tiny.model(num_hidden_layers=1 + ranks.rank())), "disagree about model.layers.1"),
    ],
)
def test_bad_input_on_one_rank_is_the_same_error_on_all(work, message):
    assert message in refusal_on_ranks(2, work)
