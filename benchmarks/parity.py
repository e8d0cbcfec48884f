"""Check that abreast computes what TRL computes: `make parity`, or `python -m benchmarks.parity` with both installed.

Each case trains a tiny random model under each library, from the same weights and on the same batches, and compares the
final weights and every metric that TRL logs, except times. TRL takes each batch in one micro-batch, and abreast in
several. Nothing is downloaded. The exit status is 1 if any case is outside the tolerances.
"""

import argparse
import collections
import importlib
import math
import numbers
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import datasets
import tokenizers
import torch
import transformers

WEIGHT_TOLERANCE = 2e-4  # of the largest change that training made to any weight
METRIC_TOLERANCE = 2e-4  # of the metric's size, or of METRIC_FLOOR where that is larger
METRIC_FLOOR = 0.1

BATCH_SIZE, GROUP_SIZE, STEPS, PPO_STEPS = 8, 4, 4, 2
MICRO_BATCH_SIZE = {"trl": BATCH_SIZE, "abreast": 2}

# A case's name starts with its method. Its value holds the config fields that are particular to it.
CASES = {
    "sft": {},
    "sft-dft": {"loss_type": "dft"},
    "dpo": {},
    "dpo-ipo": {"loss_type": ["ipo"]},
    "kto": {},
    "reward": {},
    "grpo": {},
    "grpo-bnpo": {"loss_type": "bnpo", "num_iterations": 2, "epsilon": 0.05},
    "grpo-entropy": {"top_entropy_quantile": 0.2},
    "grpo-sequence": {
        "importance_sampling_level": "sequence",
        "loss_type": "grpo",
        "num_iterations": 2,
        "scale_rewards": "batch",
    },
}
PPO_CASES = {
    "ppo": {},
    "ppo-abs": {"kl_penalty": "abs", "gamma": 0.9, "lam": 0.5},
    "ppo-mse": {"kl_penalty": "mse"},
    "ppo-whiten": {"whiten_rewards": True},
    "ppo-full": {"kl_penalty": "full", "adap_kl_ctrl": False},
    # use_score_scaling cannot be compared: in TRL 0.11.4 it raises an AttributeError.
    "ppo-score-clip": {"score_clip": 1.0},
    "ppo-clipped": {"cliprange": 0.05, "cliprange_value": 0.05, "max_grad_norm": 0.5, "horizon": 20.0},
}

EOS_ID, PAD_ID = 0, 1
WORDS = [f"w{index}" for index in range(96)]
VOCABULARY = ["<eos>", "<pad>", "<unk>", "<user>", "<assistant>", *WORDS]
CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} <eos> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


class Run(NamedTuple):
    """What one library made of one case. `metrics` has an entry for each step."""

    initial_weights: dict[str, torch.Tensor]
    final_weights: dict[str, torch.Tensor]
    metrics: list[dict[str, float]]


def save_models(folder: Path) -> None:
    """Save the models that both libraries start from. Their weights are wide enough that tokens' entropies differ."""
    common = {
        "vocab_size": len(VOCABULARY),
        "bos_token_id": EOS_ID,
        "eos_token_id": EOS_ID,
        "pad_token_id": PAD_ID,
        "initializer_range": 0.2,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    llama = {**common, "intermediate_size": 64, "num_key_value_heads": 2}
    gpt2 = transformers.GPT2Config(**common, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    torch.manual_seed(0)
    models = {
        "policy": transformers.LlamaForCausalLM(transformers.LlamaConfig(**llama)),
        "reward": transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**llama, num_labels=1)),
        # PPO gets GPT-2, whose config the older transformers reads as this one writes it.
        "ppo-policy": transformers.GPT2LMHeadModel(gpt2),
        "ppo-reference": transformers.GPT2LMHeadModel(gpt2),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)


def create_tokenizer() -> transformers.PreTrainedTokenizerBase:
    token_ids = {token: index for index, token in enumerate(VOCABULARY)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(token_ids, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>", chat_template=CHAT_TEMPLATE
    )


def random_ids(rng: random.Random) -> list[int]:
    return [VOCABULARY.index(word) for word in rng.choices(WORDS, k=rng.randint(2, 14))]


def create_dataset(method: str) -> datasets.Dataset:
    """Rows for exactly one batch, so that the order in which a library reads them cannot matter."""
    rng = random.Random(0)

    def message(role: str) -> list[dict[str, str]]:
        return [{"role": role, "content": " ".join(VOCABULARY[token] for token in random_ids(rng))}]

    if method == "sft":
        rows = [{"prompt": message("user"), "completion": message("assistant")} for _ in range(BATCH_SIZE)]
    elif method == "kto":
        # KTO's estimate of the KL pairs each prompt with another row's answer. Two rows can be paired in only one way.
        rows = [
            {"prompt": message("user"), "completion": message("assistant"), "label": good} for good in (True, False)
        ]
    elif method == "grpo":
        rows = [{"prompt": message("user")} for _ in range(BATCH_SIZE // GROUP_SIZE)]
    else:
        rows = [
            {"prompt": message("user"), "chosen": message("assistant"), "rejected": message("assistant")}
            for _ in range(BATCH_SIZE)
        ]
    return datasets.Dataset.from_list(rows)


def fixed_rollout(prompts: list, trainer: transformers.Trainer) -> dict[str, list | None]:
    """A `rollout_func` whose completions depend only on the step, the prompt and the position in the group."""
    prompt_ids, completion_ids, seen = [], [], collections.Counter()
    for prompt in prompts:
        ids = trainer.processing_class.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
        seen[tuple(ids)] += 1
        rng = random.Random(repr((trainer.state.global_step, ids, seen[tuple(ids)])))
        prompt_ids.append(ids)
        completion_ids.append([*random_ids(rng), EOS_ID])
    return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}


def checksum_reward(completion_ids: list[list[int]], **_: object) -> list[float]:
    """No reward equals its group's mean, where rounding would decide the advantage's sign, and so the clip ratios."""
    return [math.sin(sum(ids)) for ids in completion_ids]


def copy_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    # The libraries hang the value head on different parents.
    return {
        name.removeprefix("pretrained_model."): weight.detach().clone() for name, weight in model.named_parameters()
    }


def scalar_metrics(entry: dict[str, object]) -> dict[str, float]:
    """The single numbers in a log entry, without times."""
    return {
        name: float(value)
        for name, value in entry.items()
        if "time" not in name and (isinstance(value, numbers.Real) or getattr(value, "size", None) == 1)
    }


def train(library: ModuleType, case: str, folder: Path) -> Run:
    method = case.partition("-")[0]
    prefix = "Reward" if method == "reward" else method.upper()
    micro_batch_size = MICRO_BATCH_SIZE[library.__name__]
    config = {
        "output_dir": str(folder / library.__name__ / case),
        "max_steps": STEPS,
        "per_device_train_batch_size": micro_batch_size,
        "gradient_accumulation_steps": BATCH_SIZE // micro_batch_size,
        # Adam would divide a rounding error in a tiny gradient by that gradient's size.
        "optim": "sgd",
        "learning_rate": 0.1,
        "use_cpu": True,
        "bf16": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    arguments = {}
    if method == "grpo":
        config |= {"num_generations": GROUP_SIZE, "max_completion_length": 16, "beta": 0.04, "temperature": 0.8}
        arguments = {"reward_funcs": checksum_reward, "rollout_func": fixed_rollout}
    trainer = getattr(library, f"{prefix}Trainer")(
        model=str(folder / ("reward" if method == "reward" else "policy")),
        args=getattr(library, f"{prefix}Config")(**config, **CASES[case]),
        train_dataset=create_dataset(method),
        processing_class=create_tokenizer(),
        **arguments,
    )
    initial_weights = copy_weights(trainer.model)
    trainer.train()
    metrics = [scalar_metrics(entry) for entry in trainer.state.log_history if "loss" in entry]
    return Run(initial_weights, copy_weights(trainer.model), metrics)


def train_ppo(library: ModuleType, case: str, folder: Path) -> Run:
    model, reference = (
        library.AutoModelForCausalLMWithValueHead.from_pretrained(str(folder / name), summary_dropout_prob=0.0)
        for name in ("ppo-policy", "ppo-reference")
    )
    torch.manual_seed(0)
    model.v_head.summary.reset_parameters()
    options = {"batch_size": BATCH_SIZE, "mini_batch_size": BATCH_SIZE, "ppo_epochs": 3, **PPO_CASES[case]}
    if library.__name__ == "abreast":
        options |= {
            "per_device_train_batch_size": MICRO_BATCH_SIZE["abreast"],
            "output_dir": str(folder / "abreast" / case),
            "use_cpu": True,
        }
    else:
        options |= {"accelerator_kwargs": {"cpu": True}}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    trainer = library.PPOTrainer(
        library.PPOConfig(**options), model, reference, create_tokenizer(), optimizer=optimizer
    )
    if library.__name__ == "trl":
        # TRL keeps the weights to clip in an iterator, which is empty after the first update.
        trainer.model_params = list(trainer.model_params)

    rng, initial_weights, metrics = random.Random(0), copy_weights(model), []
    for _ in range(PPO_STEPS):
        queries = [torch.tensor(random_ids(rng)) for _ in range(BATCH_SIZE)]
        responses = [torch.tensor(random_ids(rng)) for _ in range(BATCH_SIZE)]
        if options.get("whiten_rewards"):
            # TRL's whitening gives padding a reward, which reaches the returns. Equal total lengths need no padding.
            queries = [
                query.repeat(8)[: 16 - len(response)] for query, response in zip(queries, responses, strict=True)
            ]
        scores = [torch.tensor(rng.gauss(0, 2)) for _ in range(BATCH_SIZE)]
        metrics.append(scalar_metrics(trainer.step(queries, responses, scores)))
    return Run(initial_weights, copy_weights(model), metrics)


def run_worker(library_name: str, folder: Path, cases: list[str]) -> None:
    library = importlib.import_module(library_name)
    for case in cases:
        run = (train_ppo if case in PPO_CASES else train)(library, case, folder)
        torch.save(run._asdict(), folder / f"{library_name}-{case}.pt")


def launch_worker(python: str, library_name: str, folder: Path, cases: list[str]) -> dict[str, Run]:
    """Run the cases in a process of their own, so that neither library's global state reaches the other."""
    if not cases:
        return {}
    command = [python, "-m", "benchmarks.parity", "--worker", library_name, str(folder), *cases]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{process.stderr[-3000:]}\n{' '.join(command)} failed.")
    return {case: Run(**torch.load(folder / f"{library_name}-{case}.pt")) for case in cases}


def max_difference(first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> float:
    return max((first[name] - second[name]).abs().nan_to_num(math.inf).max().item() for name in first | second)


def weight_error(expected: Run, actual: Run) -> float:
    """The largest difference in a final weight, as a share of the largest change that training made."""
    update = max_difference(expected.initial_weights, expected.final_weights)
    return max_difference(expected.final_weights, actual.final_weights) / update if 0 < update < math.inf else math.inf


def metric_errors(expected: Run, actual: Run) -> dict[str, float]:
    """The largest relative difference in each of TRL's metrics. It is infinite for one that is missing or NaN."""
    errors = collections.defaultdict(float)
    for expected_entry, actual_entry in zip(expected.metrics, actual.metrics, strict=True):
        for name, value in expected_entry.items():
            error = abs(actual_entry.get(name, math.inf) - value) / max(abs(value), METRIC_FLOOR)
            errors[name] = max(errors[name], math.inf if math.isnan(error) else error)
    return errors


def print_comparison(case: str, expected: Run, actual: Run) -> bool:
    """Print the case's row of the table, and return whether the runs agree."""
    weights, metrics = weight_error(expected, actual), metric_errors(expected, actual)
    failures = ["weights"] if weights > WEIGHT_TOLERANCE else []
    failures += [name for name, error in metrics.items() if error > METRIC_TOLERANCE]
    verdict = f"DIFFERENT: {', '.join(failures)}" if failures else "same"
    print(f"| {case} | {weights:.1e} | {len(metrics)} | {max(metrics.values()):.1e} | {verdict} |")
    return not failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES | PPO_CASES)}. By default, all.")
    parser.add_argument("--ppo", metavar="PYTHON", help="a Python that has TRL 0.11.4, which the PPO cases need")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.worker:
        run_worker(flags.worker[0], Path(flags.worker[1]), flags.cases)
        return

    available = CASES | PPO_CASES if flags.ppo else CASES
    cases = flags.cases or list(available)
    for case in cases:
        if case not in available:
            parser.error(f"{case} needs --ppo" if case in PPO_CASES else f"there is no case {case}")

    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_models(folder)
        expected = launch_worker(sys.executable, "trl", folder, [case for case in cases if case in CASES])
        expected |= launch_worker(flags.ppo, "trl", folder, [case for case in cases if case in PPO_CASES])
        actual = launch_worker(sys.executable, "abreast", folder, cases)

    print("| Case | Error in weights | Metrics | Error in metrics | Verdict |\n|---|---|---|---|---|")
    verdicts = [print_comparison(case, expected[case], actual[case]) for case in cases]
    print(
        f"\n{sum(verdicts)} of {len(cases)} cases agree, "
        f"within {WEIGHT_TOLERANCE:.0e} in weights and {METRIC_TOLERANCE:.0e} in metrics."
    )
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
