"""One job under abreast's trainers, or under a plain transformers loop.

Both tell a listener where they are: "step", then in GRPO "token 1", "token 2"... and "generated", then "backward" (if
a step has several micro-batches) and "updated".
"""

import io
import itertools
import json
import sys
import tempfile
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import transformers

import abreast
from abreast import cli
from abreast.callbacks.display import Display
from abreast.rollout.generator import LocalGenerator
from benchmarks.table.checkpoints import checkpoint


@dataclass(frozen=True)
class Sampling:
    """What makes a job GRPO. Completions end only at `tokens`, or at the model's last position.

    Attributes:
        trained_groups: How many of a step's groups have unequal rewards, and so are trained on.
        unwatched: Tokens that the plain loop may take with the prompt, which leaves its cache the same.
    """

    tokens: int
    group: int = 8
    trained_groups: int = 0
    unwatched: int = 0


@dataclass(frozen=True)
class Job:
    """`steps` has each step's rows, as lists of tokens. `settings` are fields of abreast's config."""

    model: transformers.PretrainedConfig
    steps: list[list[list[int]]]
    micro_batch: int
    settings: dict = field(default_factory=dict)
    sampling: Sampling | None = None
    lora_rank: int | None = None
    four_bit: bool = False
    plain_dtype: torch.dtype = torch.bfloat16  # of the plain loop's weights

    def config(self):
        rows = len(self.steps[0]) * (self.sampling.group if self.sampling else 1)
        common = {
            "bf16": True,
            "max_steps": len(self.steps),
            "per_device_train_batch_size": self.micro_batch,
            "gradient_accumulation_steps": rows // self.micro_batch,
            "train_sampling_strategy": "sequential",
        }
        if not self.sampling:
            return common | {"max_length": None} | self.settings
        lengths = {"max_completion_length": self.sampling.tokens, "generation_kwargs": {"eos_token_id": -1}}
        return common | lengths | {"num_generations": self.sampling.group} | self.settings

    def dataset(self):
        rows = itertools.chain.from_iterable(self.steps)
        if not self.sampling:
            return [{"input_ids": row} for row in rows]
        return [
            {"prompt": " ".join(map(str, row)), "trained": index % len(self.steps[0]) < self.sampling.trained_groups}
            for index, row in enumerate(rows)
        ]

    def peft_config(self):
        if not self.lora_rank:
            return None
        import peft

        return peft.LoraConfig(r=self.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM")

    def quantization_config(self):
        if not self.four_bit:
            return None
        return transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )


@dataclass(frozen=True)
class Abreast:
    device: torch.device

    def run(self, job, listen, on_model=lambda model: None):
        """Returns the log's entry for each step."""
        callback = transformers.TrainerCallback()
        callback.on_step_begin = lambda *_, **__: listen("step")
        callback.on_step_end = lambda *_, **__: listen("updated")
        substeps = itertools.cycle(range(1, max(2, job.config()["gradient_accumulation_steps"])))
        # All of a step's substeps end together, after its last backward pass.
        callback.on_substep_end = lambda *_, **__: listen("backward") if next(substeps) == 1 else None

        kind, rewards = ("GRPO", [reward]) if job.sampling else ("SFT", [])
        quiet = {"save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "log_level": "warning"}
        with checkpoint(job.model, self.device) as name, tempfile.TemporaryDirectory() as folder, _watch_tokens(listen):
            trainer = getattr(abreast, f"{kind}Trainer")(
                name,
                *rewards,
                args=getattr(abreast, f"{kind}Config")(
                    folder, use_cpu=self.device.type == "cpu", **quiet, **job.config()
                ),
                train_dataset=job.dataset(),
                callbacks=[callback],
                peft_config=job.peft_config(),
                quantization_config=job.quantization_config(),
            )
            trainer.remove_callback(Display)
            on_model(trainer.model)
            trainer.train()
        return trainer.state.log_history[:-1]

    def predict(self, job, memory):
        """The peak that `abreast check` gives for a device of `memory` bytes."""
        flags = job.config() | {"memory": f"{memory / 10**9}GB", "json": True, "samples": 0}
        if job.lora_rank:
            flags |= {"use_peft": True, "lora_r": job.lora_rank, "lora_dropout": 0, "lora_target_modules": "all-linear"}
        flags |= {"load_in_4bit": True, "use_bnb_nested_quant": True} if job.four_bit else {}
        flags |= {"reward": f"{__name__}.reward"} if job.sampling else {}
        with checkpoint(job.model, self.device) as name, redirect_stdout(io.StringIO()) as printed:
            rows = Path(name, "rows.jsonl")
            rows.write_text("".join(json.dumps(row) + "\n" for row in job.dataset()))
            flags |= {"model_name_or_path": name, "dataset_name": str(rows), "output_dir": f"{name}/out"}
            argv = [f"--{flag}={it if isinstance(it, str) else json.dumps(it)}" for flag, it in flags.items()]
            cli.main(["check", "grpo" if job.sampling else "sft", *argv])
        return json.loads(printed.getvalue())["memory"]["peak"]


def reward(trained, **_):
    return [float(index % 2 and flag) for index, flag in enumerate(trained)]


@contextmanager
def _watch_tokens(listen):
    """No callback hears of a decoded token, and a module's hook would not fire in a graph's replay."""
    open_session = LocalGenerator.session

    @contextmanager
    def session(generator, policy, sequences):
        told = 0

        def on_progress():
            nonlocal told
            generator.on_progress()
            while told < len(sequences[0].tokens):
                told += 1
                listen(f"token {told}")

        with open_session(replace(generator, on_progress=on_progress), policy, sequences) as run_turn:
            yield run_turn
            listen("generated")

    with mock.patch.object(LocalGenerator, "session", session):
        yield


@dataclass(frozen=True)
class Plain:
    """Padded rows, SDPA, autocast, fused AdamW and `generate`. Layers are recomputed, unless the job says not to."""

    device: torch.device
    liger: bool = False

    def run(self, job, listen, on_model=lambda model: None):
        # Liger patches the family's module for the rest of the process.
        with mock.patch.dict(vars(sys.modules[transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(job.model)].__module__])):
            return self._train(job, listen, on_model)

    def _train(self, job, listen, on_model):
        model, log = self._load(job), []
        on_model(model)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(trained, job.settings.get("learning_rate", 2e-5), weight_decay=0, fused=True)
        for rows in job.steps:
            listen("step")
            batches = self._generate(model, job, rows, listen) if job.sampling else self._collate(job, rows)
            model.train()
            losses = []
            for batch in batches:
                with torch.autocast(self.device.type, torch.bfloat16):
                    loss = model(**batch, use_cache=False).loss / len(batches)
                loss.backward()
                losses.append(loss.detach())
            listen("backward")
            if losses:
                norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
                optimizer.step()
                optimizer.zero_grad()
                log.append({"loss": sum(losses).item(), "grad_norm": norm.item()})
            listen("updated")
        return log

    def _load(self, job):
        with checkpoint(job.model, self.device) as name:
            options = {"dtype": job.plain_dtype, "quantization_config": job.quantization_config()}
            model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
        if self.liger:
            from liger_kernel.transformers import _apply_liger_kernel_to_instance

            _apply_liger_kernel_to_instance(model)
        if job.settings.get("activation_checkpointing", True):
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if not job.lora_rank:
            return model
        import peft

        return peft.get_peft_model(model, job.peft_config())

    def _pad(self, rows, side):
        """Token ids, and their mask if anything is padded. SDPA takes its fastest kernel only without one."""
        ids = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], True, -1, side)
        mask = (ids >= 0).long().to(self.device) if ids.min() < 0 else None
        return ids.clamp(min=0).to(self.device), mask

    def _collate(self, job, rows):
        starts = range(0, len(rows), job.micro_batch)
        padded = [self._pad(rows[start : start + job.micro_batch], "right") for start in starts]
        return [
            {"input_ids": ids, "attention_mask": mask, "labels": ids if mask is None else ids.where(mask > 0, -100)}
            for ids, mask in padded
        ]

    def _generate(self, model, job, prompts, listen):
        """Micro-batches that learn the completions. A policy loss would cost the same as their cross-entropy."""
        sampling = job.sampling
        rows = [prompt + [0] * sampling.unwatched for prompt in prompts for _ in range(sampling.group)]
        ids, mask = self._pad(rows, "left")
        mask = torch.ones_like(ids) if mask is None else mask
        new, counter = sampling.tokens - sampling.unwatched, itertools.count(sampling.unwatched)
        # A streamer is handed the prompt, and then each token.
        streamer = SimpleNamespace(put=lambda _: listen(f"token {next(counter)}"), end=lambda: listen("generated"))
        with torch.autocast(self.device.type, torch.bfloat16):
            ids = model.eval().generate(
                ids, attention_mask=mask, do_sample=True, top_k=0, max_new_tokens=new, pad_token_id=0, streamer=streamer
            )
        mask = torch.nn.functional.pad(mask, (0, new), value=1)
        starts = range(0, sampling.trained_groups * sampling.group, job.micro_batch)
        return [
            {
                "input_ids": ids[span],
                "attention_mask": mask[span],
                "labels": ids[span, -new - 1 :],
                "logits_to_keep": new + 1,
            }
            for span in (slice(start, start + job.micro_batch) for start in starts)
        ]
