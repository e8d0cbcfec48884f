"""All that `check` finds, as JSON holds it. docs/command.md describes the format."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from abreast.cli import inputs, launch
from abreast.cli.check import memory, rows
from abreast.cli.job import Job, speak
from abreast.data import answers
from abreast.data.plan import Unit
from abreast.data.rows import Rows
from abreast.data.sample import count_targets, count_tokens
from abreast.errors import InputError
from abreast.log import logger
from abreast.loop.feed import SKIPPED
from abreast.trainers import preview
from abreast.trainers.preview import Fitting, Preview

FORMAT = 1
MOST_ROWS = 10_000
# These would reach for other processes, or for a tracker.
_LEFT_OUT = ("fsdp", "fsdp_config", "deepspeed", "use_vllm", "report_to", "log_with", "tracker_kwargs")


def gather(job: Job) -> dict[str, Any]:
    if min(job.check.rows, job.check.samples) < 0:
        raise InputError("--rows and --samples need whole numbers of at least 0.")
    if not job.trains:
        raise InputError("--do_train false leaves nothing to check: check looks at the rows that are trained on.")
    speak(True)
    with _warnings() as warnings:
        found = inputs.find(job)
        seen = _preview(found)
        if not (fittings := seen.fittings(MOST_ROWS)):
            raise InputError(f"None of the rows that check looks at can be used. The first is {seen.skipped[0]}")
        update, hands = seen.first_update()
        with found.naming_rows():
            samples = _samples(seen, job.check.samples) if seen.generates and job.check.samples else None
    train, test = (len(split) if isinstance(split, Rows) else None for split in found.splits)
    return {
        "format": FORMAT,
        "method": job.method.name,
        "model": job.model.model_name_or_path,
        "data": {"rows": train, "measured": len(fittings), "eval_rows": test},
        "rows": [rows.shown(fitting, seen.tokenizer, job.method.name) for fitting in fittings[: job.check.rows]],
        "lengths": rows.lengths(fittings),
        "truncation": rows.truncation(fittings, seen.max_length),
        "plan": _plan(seen, hands) | {"tokens": count_tokens(update), "trained_tokens": count_targets(update)},
        "memory": memory.estimate(job, seen, update, hands, max(count_tokens([one.kept]) for one in fittings)),
        "samples": samples,
        "skipped": seen.skipped,
        "warnings": [text for text in warnings if not text.startswith(SKIPPED)] + _advice(seen, fittings, samples),
    }


def _preview(found: inputs.Inputs) -> Preview:
    """The weights are loaded only to sample with."""
    job, launcher = found.job, launch.choose(found.job, to_run=False)
    processes, kind = launcher.processes if launcher else 1, job.method.trainer
    settings = {name: value for name, value in found.settings.items() if name not in _LEFT_OUT}
    settings |= {"report_to": "none", "log_level": "warning"}
    arguments = dict(found.arguments)
    if not job.method.generates:
        # A borrowed chat template may add tokens, whose embeddings are made from the others.
        kind = preview.without_running(kind, hollow=not settings.get("chat_template_path"))
        arguments.pop("quantization_config", None)
    found = dataclasses.replace(found, settings=settings, arguments=arguments)
    return Preview(found.trainer(kind, found.config(preview.on_processes(job.method.config, processes))), processes)


def _plan(seen: Preview, hands: list[list[Unit]]) -> dict[str, Any]:
    steps, steps_per_epoch = seen.steps()
    return {
        "processes": seen.processes,
        "global_batch_size": seen.sizes.step,
        "pinned": seen.args.global_batch_size is not None,
        "steps": steps,
        "steps_per_epoch": steps_per_epoch,
        "ranks": [
            {
                "rows": sum(len(unit.rows) for unit in hand),
                "micro_batches": sum(len(unit.batches) for unit in hand),
                "tokens": sum(unit.cost for unit in hand),
            }
            for hand in hands
        ],
    }


def _samples(seen: Preview, prompts: int) -> list[dict[str, Any]]:
    rollouts, totals = seen.rollouts(prompts)
    names, pairs = list(seen.reward_functions()), iter(rollouts.completions)

    def described(rewards: list[float], total: float) -> dict[str, Any]:
        completion = next(pairs)
        return {
            "text": seen.tokenizer.decode(completion.tokens.tolist(), skip_special_tokens=True),
            "truncated": bool(completion.truncated),
            "reward": _number(total),
            "rewards": dict(zip(names, map(_number, rewards), strict=True)),
        }

    return [
        {
            "place": prompt.record.where,
            "prompt": rows.last_words(prompt.record.fields["prompt"]),
            "completions": list(map(described, rewards, group)),
        }
        for prompt, rewards, group in zip(rollouts.prompts, rollouts.rewards.tolist(), totals.tolist(), strict=True)
    ]


def _advice(seen: Preview, fittings: list[Fitting], samples: list[dict[str, Any]] | None) -> list[str]:
    advice, fields = [], fittings[0].record.fields
    spoken = any(isinstance(value, list) for value in fields.values())
    plain = isinstance(fields.get("prompt"), str) or ("chosen" in fields and answers.request(fields))
    if plain and not spoken and seen.tokenizer.chat_template:
        advice.append("The prompts are plain text, and the model has a chat template. To use it, add --as_chat.")
    groups = [sample["completions"] for sample in samples or ()]
    if groups and all(len(group) > 1 and len({one["reward"] for one in group}) == 1 for group in groups):
        advice.append("Within each prompt, all completions have the same reward, so these samples would teach nothing.")
    if groups and all(one["truncated"] for group in groups for one in group):
        advice.append(f"No completion ended within {seen.longest_completion} tokens. Raise max_completion_length.")
    return advice


def _number(value: float) -> float | None:
    return value if math.isfinite(value) else None


@contextmanager
def _warnings() -> Iterator[list[str]]:
    """Hold back what the logger would say, for the end of the page."""
    held: list[str] = []

    def hold(record: logging.LogRecord) -> bool:
        held.append(record.getMessage())
        return False

    logger.addFilter(hold)
    try:
        yield held
    finally:
        logger.removeFilter(hold)
