"""The memory that `abreast check` predicts from a model's sizes, and the settings that would make a run fit."""

import itertools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import nn
from transformers import PreTrainedModel

from abreast.cli import check_output as output
from abreast.cli.job import Job
from abreast.configs.online import OnlineConfig
from abreast.data.plan import Unit
from abreast.data.sample import Row, count_tokens
from abreast.errors import InputError
from abreast.model import head
from abreast.model.activations import Activations
from abreast.model.capacity import GPU_HEADROOM, HOST_HEADROOM, total_memory
from abreast.model.introspection import find_blocks, vocab_size
from abreast.model.kernels import anatomy
from abreast.rollout.cache import bytes_per_row, bytes_per_token
from abreast.rollout.decoder import COPY_SHARE, KEPT_SHARE
from abreast.rollout.reward_model import RewardModel
from abreast.trainers.preview import Preview

_CUDA_CONTEXT = 500_000_000
_MAX_SUGGESTIONS = 3
# Bytes of state for each weight, by a word in the optimizer's name.
_OPTIMIZER_BYTES = {"sgd": 0, "adafactor": 0, "4bit": 1, "8bit": 2, "lion": 4, "rmsprop": 4, "adagrad": 4}
_ADAM_BYTES = 8
# Bits for a weight, with its share of the scales.
_BITS_8, _BITS_4, _BITS_4_NESTED = 8.0, 4.5, 4.13
_UNITS = {"gb": 10**9, "gib": 2**30, "mb": 10**6, "mib": 2**20}


@dataclass(frozen=True)
class _Run:
    """What one process's memory depends on. `trained` counts weights, and `limit` is the device's bytes."""

    preview: Preview
    on_gpu: bool
    limit: int
    trained: int
    adapter: bool
    quantized_bits: float | None
    pure_bf16: bool
    optimizer_bytes: int
    recompute_every: int | None
    offload: bool
    tokens: int  # of the largest micro-batch
    longest_prompt: int

    def parts(self, *, least: bool = False) -> dict[output.MemoryPart, int]:
        """With `least`, nothing that only saves time takes memory."""
        args, size = self.preview.args, 2 if self.pure_bf16 else 4
        reward_funcs = self.preview.reward_functions().values() if self.preview.generates else []
        keeps_reference = args.needs_reference and not getattr(args, "precompute_ref_log_probs", False)
        parts: dict[output.MemoryPart, int] = {
            "weights": size * self.trained + self._frozen_bytes(),
            "gradients": (size + 8 * args.full_determinism) * self.trained,
            "optimizer": (4 if self.pure_bf16 else self.optimizer_bytes) * self.trained,
            "reference": size * self.trained * keeps_reference + self.preview.teacher_bytes,
            "reward_models": sum(f.model.get_memory_footprint() for f in reward_funcs if isinstance(f, RewardModel)),
            "context": _CUDA_CONTEXT * self.on_gpu,
        }
        usable = self.limit * (1 - (GPU_HEADROOM if self.on_gpu else HOST_HEADROOM))
        spare = 0 if least else int(usable) - sum(parts.values())
        sampler = self._sampler_bytes(least=least) if self.preview.generates else 0
        stays = self.on_gpu and self.recompute_every != 0 and sampler <= KEPT_SHARE * spare
        activations = self._activation_bytes(spare - sampler * stays)
        # Sampling and the backward pass take turns, unless the sampler keeps its memory.
        return parts | {"activations": activations + sampler * stays, "sampler": sampler}

    def peak(self, *, least: bool = False) -> int:
        parts = self.parts(least=least)
        return sum(parts.values()) - min(parts["activations"], parts["sampler"])

    @property
    def _model(self) -> PreTrainedModel:
        return self.preview.model

    def _frozen_bytes(self) -> int:
        embeddings = (self._model.get_input_embeddings(), self._model.get_output_embeddings())
        unquantized = {getattr(module, "weight", None) for module in embeddings}
        total = 0.0
        for weight in self._model.parameters():
            if weight.requires_grad and not self._adds_adapter:
                continue
            size = min(weight.element_size(), self.preview.args.compute_dtype.itemsize if self._adds_adapter else 4)
            # A model that samples has been quantised already.
            is_quantized = self.quantized_bits and weight.is_floating_point() and weight not in unquantized
            total += weight.numel() * (self.quantized_bits / 8 if self.quantized_bits and is_quantized else size)
        return int(total)

    @property
    def _adds_adapter(self) -> bool:
        """Whether this is a suggestion to train an adapter on what is now trained whole."""
        return self.adapter and all(weight.requires_grad for weight in self._model.parameters())

    def _activation_bytes(self, spare: int) -> int:
        blocks, dtype = find_blocks(self._model), self.preview.args.compute_dtype
        fused = bool(blocks) and any(map(anatomy.is_rotary_attention, blocks[0].modules()))
        sizes = Activations.of(self._model, dtype, fused=fused, tiled=self.offload)
        if self.pure_bf16 or self._adds_adapter:
            sizes = replace(sizes, block_weights=0)
        logits = self.tokens * vocab_size(self._model) * dtype.itemsize
        tile = head.TILE_ELEMENTS["cpu" if not self.on_gpu else "small" if self.offload else "other"] * dtype.itemsize
        saved = min(head.MAX_SAVED_SHARE * self.limit, max(spare, 0) / 4) if self.on_gpu else head.MAX_SAVED_BYTES
        for_head = min(logits, int(saved) * (not self.offload)) + 2 * min(logits, tile)
        for_head += self.tokens * 4 * sizes.block_input
        # A quantised weight is unpacked for each product.
        unpacked = max(weight.numel() for weight in blocks[0].parameters()) * dtype.itemsize if blocks else 0
        offloaded = self.offload and self.on_gpu

        def peak(kept: int) -> int:
            in_head = sizes.held(self.tokens, kept=kept, offloaded=offloaded) + for_head
            in_block = sizes.peak(self.tokens, kept=kept, offloaded=offloaded) + unpacked * bool(self.quantized_bits)
            return max(in_head, in_block)

        if self.recompute_every is None:
            return max(size for size in map(peak, range(sizes.num_blocks + 1)) if size <= max(spare, peak(0)))
        recomputed = math.ceil(sizes.num_blocks / self.recompute_every) if self.recompute_every else 0
        return peak(sizes.num_blocks - recomputed)

    def _sampler_bytes(self, *, least: bool) -> int:
        """The cache holds each prompt once, and each completion. With little memory, it takes one group at a time."""
        preview, args = self.preview, self.preview.args
        assert isinstance(args, OnlineConfig)
        prompts_per_rank = 1 if least and self.on_gpu else math.ceil(preview.sizes.items / preview.processes)
        completions = min(args.max_rows_in_flight, prompts_per_rank * args.num_generations)
        tokens = math.ceil(completions / args.num_generations) * self.longest_prompt
        tokens += completions * preview.longest_completion
        copy = self._model.num_parameters() * args.compute_dtype.itemsize
        is_copied = not self.adapter or copy <= COPY_SHARE * self.limit
        states = completions * bytes_per_row(self._model.config)
        return tokens * bytes_per_token(self._model.config, args.compute_dtype) + states + copy * is_copied


def parse_size(text: str) -> int:
    """A number alone counts as GB."""
    if not (match := re.fullmatch(r"(\d+\.?\d*) ?(gb|gib|mb|mib)?", text.strip().lower())) or not float(match[1]):
        raise InputError(f"--memory {text!r} is refused. Give a size such as 24GB or 80GiB.")
    return int(float(match[1]) * _UNITS[match[2] or "gb"])


def estimate(job: Job, preview: Preview, batch: list[Row], units: list[Unit], longest_row: int) -> output.Memory:
    """For the first update's `batch` and `units`, and for the longest row by itself."""
    args, model, given = preview.args, preview.model, job.check.memory
    row_tokens, optimizer_name = longest_row + preview.longest_completion, str(args.optim).lower()
    bits = (_BITS_4_NESTED if job.model.use_bnb_nested_quant else _BITS_4) if job.model.load_in_4bit else None
    run = _Run(
        preview,
        on_gpu=not args.use_cpu or (given is not None and not job.use_cpu),
        limit=parse_size(given) if given else total_memory(torch.device(args.device)) or 0,
        trained=model.num_parameters(only_trainable=True),
        adapter=not all(weight.requires_grad for weight in model.parameters()),
        quantized_bits=_BITS_8 if job.model.load_in_8bit else bits,
        pure_bf16=args.pure_bf16,
        optimizer_bytes=next((size for word, size in _OPTIMIZER_BYTES.items() if word in optimizer_name), _ADAM_BYTES),
        recompute_every=args.recompute_every,
        offload=args.activation_offloading,
        tokens=max([row_tokens, *(_largest_micro_batch(unit, batch) for unit in units)]),
        longest_prompt=longest_row,
    )
    least = run.peak(least=True)
    return {
        "parameters": model.num_parameters(),
        "trained_parameters": run.trained,
        "micro_batch_tokens": run.tokens,
        "sharded": bool(job.config.get("fsdp") or job.config.get("deepspeed")),
        "parts": run.parts(),
        "peak": run.peak(),
        "least_peak": least,
        "limit": run.limit,
        "fits_with": _suggest(run, row_tokens, job.model.lora_r) if least > run.limit > 0 else [],
    }


def _suggest(run: _Run, row_tokens: int, lora_rank: int) -> list[output.Suggestion]:
    """The fewest changes that fit. Those that leave the training as it is come first."""
    layers = (m for block in find_blocks(run.preview.model) for m in block.modules() if isinstance(m, nn.Linear))
    lora_size = lora_rank * sum(layer.in_features + layer.out_features for layer in layers)
    changes: dict[str, Callable[[_Run], _Run]] = {
        "--activation_checkpointing true": lambda run: replace(run, recompute_every=1),
        "--per_device_train_batch_size 1": lambda run: replace(run, tokens=row_tokens),
        "--activation_offloading": lambda run: replace(run, offload=True),
        "--optim adamw_8bit": lambda run: replace(run, optimizer_bytes=min(run.optimizer_bytes, 2)),
    }
    if run.preview.args.bf16 and run.optimizer_bytes == _ADAM_BYTES:
        changes["--pure_bf16"] = lambda run: replace(run, pure_bf16=True)
    if not run.adapter:
        changes["--use_peft --lora_target_modules all-linear"] = lambda run: replace(
            run, adapter=True, trained=lora_size
        )
    if not run.quantized_bits:
        changes["--load_in_4bit --use_bnb_nested_quant"] = lambda run: replace(run, quantized_bits=_BITS_4_NESTED)

    found: list[output.Suggestion] = []
    for count in range(1, len(changes) + 1):
        for flags in itertools.combinations(changes, count):
            changed = run
            for flag in flags:
                changed = changes[flag](changed)
            is_valid = (changed.adapter or not changed.quantized_bits) and not (
                (changed.offload and changed.recompute_every == 0)
                or (changed.pure_bf16 and changed.optimizer_bytes != _ADAM_BYTES)
            )
            is_new = not any(all(flag in flags for flag in earlier["flags"]) for earlier in found)
            if is_valid and is_new and (peak := changed.peak(least=True)) <= run.limit:
                found.append({"flags": list(flags), "least_peak": peak})
    return found[:_MAX_SUGGESTIONS]


def _largest_micro_batch(unit: Unit, batch: list[Row]) -> int:
    """Return its number of tokens, with the shared prefix counted once."""
    micro_batches = [[batch[index] for index in indices] for indices in unit.micro_batches]
    suffix_tokens = [count_tokens(rows) - unit.prefix_length * sum(map(len, rows)) for rows in micro_batches]
    return unit.prefix_length + max(suffix_tokens)
