"""Runs that must give the same result on every engine. Their weights are read back from saved folders."""

import functools
import importlib.util
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from abreast.ranks import gather_objects
from tests import runs, tiny

SETTINGS = {
    "plain": {},
    "fsdp": {"fsdp": True},
    "zero1": {"deepspeed": {"zero_optimization": {"stage": 1}}},
    # Buckets so small that the order in which gradients arrive matters.
    "zero2": {"deepspeed": {"zero_optimization": {"stage": 2, "reduce_bucket_size": 2000}}},
}
needs_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")
ENGINES = [
    "fsdp",
    pytest.param("zero1", marks=[needs_deepspeed, pytest.mark.exhaustive]),
    pytest.param("zero2", marks=needs_deepspeed),
]
# With a large epsilon, Adam does not turn rounding errors into whole steps.
ADAM = {"optim": "adamw_torch_fused", "learning_rate": 0.05, "adam_epsilon": 1e-2, "weight_decay": 0.1}
RARE = 300


def save_models(folder):
    tiny.saved(tiny.model(tie_word_embeddings=True), folder / "llama")
    tiny.saved(tiny.model("mixtral"), folder / "mixtral")
    tiny.saved(tiny.model("gpt2"), folder / "gpt2")
    tiny.saved(tiny.model(seed=1), folder / "other")
    tiny.saved(tiny.scorer(), folder / "scorer")


def lora(**options):
    return {"peft_config": peft.LoraConfig(r=2, task_type="CAUSAL_LM", **options)}


def model_with_rarely_used_weights():
    """Each block has a weight that only a micro-batch with the rare token reaches, and one that none does."""
    model, seen = tiny.model(), {}
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: seen.update(rare=bool((ids[0] == RARE).any())))
    for block in model.model.layers:
        block.mlp.rare, block.mlp.never = (torch.nn.Parameter(torch.zeros(32)) for _ in range(2))
        block.mlp.register_forward_hook(lambda mlp, _, output: output + mlp.rare if seen["rare"] else output)
    return model


def scorer_with_frozen_body():
    model = tiny.scorer()
    model.model.requires_grad_(False)
    return model


def rare_rows():
    return [{"input_ids": [5 + n, 40, *[RARE] * (n % 7 == 3), *range(50, 53 + n)]} for n in range(16)]


def grpo_with_uneven_lengths(folder, **config):
    """One prompt leaves room for a single token, and the other for over a hundred."""
    texts = ["the cat", " ".join(["cat"] * 200)]
    tokenizer = tiny.tokenizer()
    texts[1] = tokenizer.decode(tokenizer(texts[1])["input_ids"][:127])
    never_stop = {"eos_token_id": -1}
    data = [{"prompt": text} for text in texts]
    return runs.grpo(data, f"{folder}/gpt2", max_completion_length=200, generation_kwargs=never_stop, **config)


def cases(folder):
    llama, evaluation = f"{folder}/llama", {"eval_strategy": "steps", "eval_steps": 2}
    pairs = functools.partial(runs.preferring, model=llama)
    return {
        # 19 rows leave a last step of 3, and one row to evaluate leaves the other ranks none.
        "sft": functools.partial(
            runs.sft, None, llama, {"eval_dataset": tiny.answers(1, 5)}, num_train_epochs=1, **evaluation, **ADAM
        ),
        "sft-lora": functools.partial(runs.sft, None, llama, lora(lora_dropout=0.2), max_steps=2),
        "sft-experts": functools.partial(runs.sft, None, f"{folder}/mixtral", max_steps=2),
        "sft-unused": lambda **config: runs.sft(rare_rows(), model_with_rarely_used_weights(), max_steps=2, **config),
        "grpo": functools.partial(
            runs.grpo, None, llama, beta=0.1, sync_ref_model=True, ref_model_sync_steps=1, top_entropy_quantile=0.5
        ),
        "grpo-uneven-lengths": functools.partial(grpo_with_uneven_lengths, folder),
        "grpo-equal-rewards": functools.partial(
            runs.grpo, None, llama, {"reward_funcs": lambda completions, **_: [1.0] * len(completions)}, **ADAM
        ),
        "rloo-lora": functools.partial(runs.grpo, None, llama, lora(), kind="RLOO"),
        "ppo": functools.partial(runs.ppo, None, llama, max_steps=2, kl_penalty="full", learning_rate=0.01),
        "dpo": functools.partial(pairs, "DPO", arguments={"ref_model": f"{folder}/other"}),
        "kto": functools.partial(pairs, "KTO", precompute_ref_log_probs=True),
        "reward": functools.partial(runs.preferring, "Reward", None, f"{folder}/scorer"),
        "reward-head": lambda **config: runs.preferring("Reward", None, scorer_with_frozen_body(), **config),
    }


NAMES = list(cases(""))


def saved_weights(trainer, folder):
    """The weights, saved from rank 0 alone as many scripts do it."""
    if trainer.is_world_process_zero():
        trainer.save_model(folder)
    gather_objects(None)
    return {
        name: value.clone() for file in Path(folder).glob("*.safetensors") for name, value in load_file(file).items()
    }


def outcome(trainer, folder, **options):
    start = saved_weights(trainer, f"{folder}/start")
    trainer.train(**options)
    return runs.Outcome(start, saved_weights(trainer, f"{folder}/end"), runs.untimed(trainer.state.log_history))


def all_outcomes(folder, engine):
    outcomes = {}
    for name, make_trainer in cases(folder).items():
        output_dir = f"{folder}/{engine}/{name}"
        outcomes[name] = outcome(make_trainer(output_dir=output_dir, **SETTINGS[engine]), output_dir)
    return outcomes
