"""`abreast check`: what a run would do, computed from the trainer's own preparation without training."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from transformers import PreTrainedTokenizerBase

from abreast.cli import check_output as output
from abreast.cli import memory
from abreast.cli.job import Job
from abreast.cli.launch import choose_launcher
from abreast.cli.report import finite_or_none
from abreast.cli.train import TrainerInputs, configure_logging, locate_reward_errors, prepare_inputs
from abreast.data import answers, pixels
from abreast.data.images import find_pictures, token_ids
from abreast.data.plan import Unit
from abreast.data.rows import RowDataset
from abreast.data.sample import Row, Sample, count_targets, count_tokens
from abreast.errors import InputError
from abreast.loader import SKIPPED
from abreast.log import logger
from abreast.trainers.preview import EncodedRow, Preview, on_processes, without_running

_MAX_MEASURED_ROWS = 10_000
_HISTOGRAM_BINS = 8
# These would need other processes, a server or a tracker.
_UNTRIED_SETTINGS = (
    *("fsdp", "fsdp_config", "deepspeed", "use_vllm", "vllm_server_base_url", "rollout_processes"),
    *("report_to", "log_with", "tracker_kwargs"),
)


def check_job(job: Job) -> output.CheckResult:
    if min(job.check.rows, job.check.samples) < 0:
        raise InputError("--rows and --samples need whole numbers of at least 0.")
    if job.check.memory is not None:
        memory.parse_size(job.check.memory)
    if not job.do_train:
        raise InputError("--do_train false leaves nothing to check: check looks at the rows that are trained on.")
    configure_logging(verbose=True)
    with _capture_log() as messages:
        inputs = prepare_inputs(job)
        preview = _create_preview(job, inputs)
        rows = preview.encode_rows(_MAX_MEASURED_ROWS)
        if not rows:
            raise InputError(f"None of the rows that check looks at can be used. The first is {preview.skipped[0]}")
        batch, rank_units = preview.first_update()
        samples = None
        if preview.generates and job.check.samples:
            with locate_reward_errors(inputs.splits):
                samples = _sample_completions(preview, job.check.samples)

    train_size, eval_size = (len(split) if isinstance(split, RowDataset) else None for split in inputs.splits)
    longest_row = max(count_tokens([row.truncated]) for row in rows)
    warnings = [message for message in messages if not message.startswith(SKIPPED)]
    return {
        "format": output.FORMAT,
        "method": job.method.name,
        "model": inputs.model,
        "data": {"rows": train_size, "measured": len(rows), "eval_rows": eval_size},
        "rows": [_describe_row(row, preview.tokenizer, job.method.name) for row in rows[: job.check.rows]],
        "lengths": _measure_lengths(rows),
        "truncation": _measure_truncation(rows, preview.max_length),
        "plan": _describe_plan(preview, batch, rank_units),
        "memory": memory.estimate(job, preview, batch, [*itertools.chain(*rank_units)], longest_row),
        "samples": samples,
        "skipped": preview.skipped,
        "warnings": warnings + _give_advice(preview, rows[0], samples or []),
    }


@contextmanager
def _capture_log() -> Iterator[list[str]]:
    """Collect the logger's messages in place of printing them."""
    messages: list[str] = []

    def capture(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return False

    logger.addFilter(capture)
    try:
        yield messages
    finally:
        logger.removeFilter(capture)


def _create_preview(job: Job, inputs: TrainerInputs) -> Preview:
    """Build the job's trainer in this process. Weights are loaded only if they are needed."""
    launcher = choose_launcher(job.launch, job.launcher_flags, use_cpu=job.use_cpu, dry_run=True)
    world_size = max(1, (launcher.world_size if launcher else 1) - job.config.get("rollout_processes", 0))
    config_kwargs = {name: value for name, value in inputs.config_kwargs.items() if name not in _UNTRIED_SETTINGS}
    config_kwargs.update(report_to="none", log_level="warning")
    trainer_class, trainer_kwargs = job.method.trainer_class, dict(inputs.trainer_kwargs)
    if not (job.method.generates or job.method.learns_from_teacher):
        # Another model's chat template may add tokens, whose embeddings are made from the existing weights.
        trainer_class = without_running(trainer_class, on_meta=not config_kwargs.get("chat_template_path"))
        trainer_kwargs.pop("quantization_config", None)
    inputs = dataclasses.replace(inputs, config_kwargs=config_kwargs, trainer_kwargs=trainer_kwargs)
    return Preview(inputs.create_trainer(on_processes(job.method.config_class, world_size), trainer_class), world_size)


def _give_advice(preview: Preview, first_row: EncodedRow, samples: list[output.SampledGroup]) -> list[str]:
    advice = []
    fields = first_row.record.fields
    has_messages = any(isinstance(value, list) for value in fields.values())
    has_plain_prompt = isinstance(fields.get("prompt"), str) or ("chosen" in fields and answers.find_question(fields))
    if has_plain_prompt and not has_messages and preview.tokenizer.chat_template:
        advice.append("The prompts are plain text, and the model has a chat template. To use it, add --as_chat.")
    if first_row.record.pictures and not preview.args.freeze_vision_tower:
        advice.append(
            "The estimate of memory leaves out the vision tower's activations. --freeze_vision_tower spares them."
        )
    groups = [sample["completions"] for sample in samples]
    group_rewards = [[completion["reward"] for completion in group] for group in groups]
    if groups and all(len(rewards) > 1 and len(set(rewards)) == 1 for rewards in group_rewards):
        advice.append("Within each prompt, all completions have the same reward, so these samples would teach nothing.")
    if groups and all(completion["truncated"] for group in groups for completion in group):
        advice.append(f"No completion ended within {preview.longest_completion} tokens. Raise max_completion_length.")
    return advice


# Rows, lengths and truncation


def _describe_row(row: EncodedRow, tokenizer: PreTrainedTokenizerBase, method_name: str) -> output.ShownRow:
    samples = row.truncated or row.original
    if method_name in ("dpo", "kto", "reward") and len(row.original) == 2:
        names = ["chosen", "rejected"]
    elif method_name == "kto":
        names = ["desirable" if row.record.fields["label"] else "undesirable"]
    else:
        names = [""] * len(samples)
    return {
        "place": row.record.where,
        "left_out": not row.truncated,
        "lost_tokens": _count_lost_tokens(row),
        "images": [
            {"name": pixels.describe(one.source), "size": list(one.size), "tokens": len(one.layout.tokens)}
            for one in row.record.pictures
        ],
        "sequences": [
            {"name": name, "tokens": sample.full_length, "spans": _decode_spans(sample, tokenizer, method_name)}
            for name, sample in zip(names, samples, strict=False)
        ],
    }


def _decode_spans(sample: Sample, tokenizer: PreTrainedTokenizerBase, method_name: str) -> list[output.Span]:
    """Split a sample's text where it changes between trained and untrained tokens."""
    # A language model learns the token after each loss position. A reward model's score is read at the position.
    trained_mask = np.zeros(len(sample), bool)
    trained_mask[sample.loss_positions + (0 if method_name == "reward" else 1)] = True
    spans: list[output.Span] = []
    end, previous_text = 0, ""
    for trained, run in itertools.groupby(trained_mask.tolist()):
        num_tokens = len(list(run))
        end += num_tokens
        # Decoded from the start, since some tokenizers drop the space that a text starts with.
        text = _decode(sample.tokens[:end], tokenizer)
        if end < len(sample):
            text = text.rstrip("\ufffd")  # part of a character that the next span completes
        spans.append({"text": text[len(previous_text) :], "tokens": num_tokens, "trained": trained})
        previous_text = text
    return spans


def _decode(tokens: np.ndarray, tokenizer: PreTrainedTokenizerBase) -> str:
    """With a note in place of each image's tokens."""
    text, done = "", 0
    for span, picture in find_pictures(tokens):
        text += _decode(tokens[done : span.start], tokenizer) + "[image of {} x {}]".format(*picture.size)
        done = span.stop
    return text + str(tokenizer.decode(tokens[done:].tolist(), clean_up_tokenization_spaces=False))


def _measure_lengths(rows: list[EncodedRow]) -> output.Lengths:
    lengths = np.array([max((sample.full_length for sample in row.original), default=0) for row in rows])
    shortest, median, p90, p99, longest = map(int, np.percentile(lengths, [0, 50, 90, 99, 100], method="higher"))
    width = math.ceil((longest - shortest + 1) / _HISTOGRAM_BINS)
    counts = np.bincount((lengths - shortest) // width).tolist()
    histogram: list[output.HistogramBin] = [
        {"from": start, "to": start + width - 1, "rows": num_rows}
        for start, num_rows in zip(range(shortest, longest + 1, width), counts, strict=True)
    ]
    return {"min": shortest, "median": median, "p90": p90, "p99": p99, "max": longest, "histogram": histogram}


def _measure_truncation(rows: list[EncodedRow], max_length: int | None) -> output.Truncation:
    truncated = [row for row in rows if _count_lost_tokens(row)]
    trained_tokens = sum(sample.full_targets for row in rows for sample in row.original)
    return {
        "max_length": max_length,
        "shortened_rows": sum(bool(row.truncated) for row in truncated),
        "left_out_rows": sum(not row.truncated for row in truncated),
        "first": truncated[0].record.where if truncated else None,
        "tokens": sum(sample.full_length for row in rows for sample in row.original),
        "lost_tokens": sum(map(_count_lost_tokens, truncated)),
        "trained_tokens": trained_tokens,
        "lost_trained_tokens": trained_tokens - count_targets(row.truncated for row in rows),
    }


def _count_lost_tokens(row: EncodedRow) -> int:
    return sum(sample.full_length for sample in row.original) - count_tokens([row.truncated])


# The first step


def _describe_plan(preview: Preview, batch: list[Row], rank_units: list[list[Unit]]) -> output.Plan:
    steps, steps_per_epoch = preview.steps()
    return {
        "processes": preview.processes,
        "global_batch_size": preview.sizes.step,
        "pinned": preview.args.global_batch_size is not None,
        "steps": steps,
        "steps_per_epoch": steps_per_epoch,
        "ranks": [
            {
                "rows": sum(len(unit.indices) for unit in units),
                "micro_batches": sum(len(unit.micro_batches) for unit in units),
                "tokens": sum(unit.cost for unit in units),
            }
            for units in rank_units
        ],
        "tokens": count_tokens(batch),
        "trained_tokens": count_targets(batch),
    }


def _sample_completions(preview: Preview, num_prompts: int) -> list[output.SampledGroup]:
    rollouts = preview.rollouts(num_prompts)
    completions = iter(rollouts.completions)  # of all prompts, in order

    def describe_next(rewards: list[float], total: float) -> output.SampledCompletion:
        completion = next(completions)
        return {
            "text": str(preview.tokenizer.decode(token_ids(completion.tokens).tolist(), skip_special_tokens=True)),
            "truncated": bool(completion.truncated),
            "reward": finite_or_none(total),
            "rewards": dict(zip(rollouts.reward_names, map(finite_or_none, rewards), strict=True)),
        }

    groups = zip(rollouts.prompts, rollouts.rewards.tolist(), rollouts.total_rewards.tolist(), strict=True)
    return [
        {
            "place": prompt.record.where,
            "prompt": _last_message_text(prompt.record.fields["prompt"]),
            "completions": list(map(describe_next, rewards, totals)),
        }
        for prompt, rewards, totals in groups
    ]


def _last_message_text(prompt: str | list[dict[str, object]]) -> str:
    return prompt if isinstance(prompt, str) else str(prompt[-1].get("content", prompt[-1]))
