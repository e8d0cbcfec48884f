"""An estimate of one process's memory, from the model's sizes and the first update."""

import math
from typing import Any

from abreast.cli.job import Job
from abreast.data.plan import Unit
from abreast.data.sample import Row, count_tokens
from abreast.rollout.reward_model import RewardModel
from abreast.trainers.preview import Preview

# Bytes of state for each weight, by a word in the optimizer's name. Adam's two moments take 8.
_OPTIMIZERS = {"sgd": 0, "adafactor": 0, "4bit": 1, "8bit": 2, "lion": 4, "rmsprop": 4, "adagrad": 4}


def estimate(job: Job, seen: Preview, update: list[Row], hands: list[list[Unit]], longest: int) -> dict[str, Any]:
    """In bytes. Sampling and the backward pass take turns, so the peak counts the larger of the two."""
    args, weights = seen.args, list(seen.model.parameters())
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    optimizer = next((size for word, size in _OPTIMIZERS.items() if word in str(args.optim).lower()), 8)
    keeps_reference = getattr(args, "needs_reference", False) and not getattr(args, "precompute_ref_log_probs", False)
    tokens = max([longest + seen.longest_completion, *(_tokens(unit, update) for hand in hands for unit in hand)])
    parts = {
        "weights": 4 * trained + _frozen(job, seen.model),
        "gradients": (4 + 8 * args.full_determinism) * trained,
        "optimizer": optimizer * trained,
        "reference": 4 * trained * keeps_reference,
        "reward_models": _reward_models(seen) if seen.generates else 0,
        "activations": _activations(seen, tokens),
        "sampler": _cache(seen, longest) if seen.generates else 0,
    }
    return {
        "parameters": sum(weight.numel() for weight in weights),
        "trained_parameters": trained,
        "micro_batch_tokens": tokens,
        "sharded": bool(job.config.get("fsdp") or job.config.get("deepspeed")),
        "parts": parts,
        "peak": sum(parts.values()) - min(parts["activations"], parts["sampler"]),
    }


def _frozen(job: Job, model: Any) -> int:
    """Quantisation leaves the embeddings as they are."""
    bits = 0 if job.method.generates else 4 if job.model.load_in_4bit else 8 if job.model.load_in_8bit else 0
    ends = {
        id(getattr(module, "weight", None)) for module in (model.get_input_embeddings(), model.get_output_embeddings())
    }
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    return sum(w.numel() * (bits if bits and id(w) not in ends else 8 * w.element_size()) // 8 for w in frozen)


def _reward_models(seen: Preview) -> int:
    functions = seen.reward_functions().values()
    return sum(function.model.get_memory_footprint() for function in functions if isinstance(function, RewardModel))


def _tokens(unit: Unit, update: list[Row]) -> int:
    """Its largest micro-batch, with the prefix once."""
    batches = [[update[number] for number in batch] for batch in unit.batches]
    return unit.prefix + max(count_tokens(rows) - unit.prefix * sum(map(len, rows)) for rows in batches)


def _activations(seen: Preview, tokens: int) -> int:
    """A block keeps about ten vectors of the model's width for each token, and three of its inner width."""
    config = seen.model.config.get_text_config()
    width, layers = config.hidden_size, config.num_hidden_layers
    inner = (getattr(config, "intermediate_size", None) or 4 * width) * (getattr(config, "num_experts_per_tok", 1) or 1)
    block = (10 * width + 3 * inner) * seen.args.compute_dtype.itemsize
    every = seen.args.mapping("activation_checkpointing_kwargs").get("every_n_layers", 1)
    recomputed = math.ceil(layers / every) if seen.args.activation_checkpointing else 0
    return tokens * ((layers - recomputed + 2) * block + recomputed * width * 4)


def _cache(seen: Preview, prompt: int) -> int:
    """Keys and values: each prompt's once, and each completion's."""
    args, config = seen.args, seen.model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    per_token = 2 * config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or heads) * size
    rows = min(args.max_rows_in_flight, math.ceil(seen.sizes.items / seen.processes) * args.num_generations)
    tokens = math.ceil(rows / args.num_generations) * prompt + rows * seen.longest_completion
    return tokens * per_token * args.compute_dtype.itemsize
