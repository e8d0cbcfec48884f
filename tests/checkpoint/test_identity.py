"""A difference between ranks, or from a checkpoint, is refused by name. A restart finds its own checkpoint."""

import collections
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import save_file
from torch.optim.lr_scheduler import LambdaLR, StepLR

from abreast import InputError, PPOConfig, PPOTrainer, ranks
from tests import runs, tiny
from tests.processes import on_ranks

pytestmark = pytest.mark.slow

SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}
TEXTS = [{"words": f"the cat {number}"} for number in range(16)]


def with_lora(**options):
    return {"arguments": {"peft_config": peft.LoraConfig(**{"r": 2, **options})}}


def with_tokenizer(**options):
    return {"arguments": {"processing_class": tiny.tokenizer(**options)}}


def with_optimizer(kind, **options):
    return {"arguments": {"optimizer_cls_and_kwargs": (kind, {"lr": 0.1, **options})}}


def with_scheduler(make):
    model = tiny.model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return {"model": model, "arguments": {"optimizers": (optimizer, make(optimizer))}}


# A function from 0 or 1 to a trainer's arguments, and what an error calls the difference between the two.
DIFFERENCES = [
    (lambda on: with_lora(lora_alpha=8 + on), "the adapter's lora_alpha"),
    (lambda on: with_lora(use_rslora=bool(on)), "the adapter's use_rslora"),
    (lambda on: with_tokenizer(chat_template="Be nice. " * on + tiny.TEMPLATE), "the tokenizer's chat template"),
    (lambda on: {"model": tiny.model(rope_theta=5.0 + on)}, "the model's rope_parameters.rope_theta"),
    (lambda on: {"model": tiny.model(hidden_act=["silu", "gelu"][on])}, "the model's hidden_act"),
    (lambda on: with_optimizer([torch.optim.SGD, torch.optim.AdamW][on]), "the optimizer's type"),
    (lambda on: with_optimizer(torch.optim.SGD, momentum=0.5 + on / 4), "the optimizer's momentum"),
    (lambda on: with_scheduler(lambda o: StepLR(o, 2) if on else LambdaLR(o, lambda _: 1)), "the scheduler's type"),
]


@pytest.mark.parametrize(("make", "setting"), DIFFERENCES, ids=[setting for _, setting in DIFFERENCES])
def test_a_resume_names_what_has_changed(make, setting):
    uninterrupted = runs.outcome(runs.sft(**make(0), **SAVING))
    with pytest.raises(InputError, match=f"another run: {setting} was [^;]*$"):
        runs.sft(**make(1), **SAVING).train("out/checkpoint-2")
    resumed = runs.outcome(runs.sft(**make(0), **SAVING), resume_from_checkpoint="out/checkpoint-2")
    assert runs.digest(resumed.end) == runs.digest(uninterrupted.end)


def test_ranks_that_differ_are_stopped_before_the_first_step():
    cases = [
        *DIFFERENCES,
        (lambda on: with_tokenizer(adds="<|bos|> $A" * on), "the tokenizer's splitting of text"),
        (lambda on: with_scheduler(lambda o: StepLR(o, 2 + on)), "the scheduler's step_size"),
        (
            lambda on: with_scheduler(lambda o: LambdaLR(o, lambda n: 1 / (1 + on * n))),
            "the scheduler's factor at step 1",
        ),
    ]

    def manual_ppo_loop():
        trainer = PPOTrainer(PPOConfig(**runs.CONFIG, batch_size=2), tiny.model(), tokenizer=tiny.tokenizer())
        trainer.optimizer.param_groups[0]["lr"] += ranks.rank()
        trainer.step([[5, 6]], [[7, 8]], [1.0])

    def work():
        never = runs.On(step_begin=lambda *_: pytest.fail("a step began"))
        for make, setting in cases:
            with pytest.raises(InputError, match=f"ranks disagree about {setting}: "):
                trainer = runs.sft(**make(ranks.rank()), **SAVING)
                trainer.add_callback(never)
                trainer.train()
        with pytest.raises(InputError, match=r"the optimizer's lr: 0\.1 on rank 0, 1\.1 on rank 1"):
            manual_ppo_loop()

    on_ranks(2, work)


@pytest.mark.parametrize("kind", ["GRPO", "DPO", "KTO", "Reward", "PPO"])
def test_every_method_notices_another_template(kind):
    def make(template):
        rows = [{"prompt": row["prompt"]} for row in tiny.answers(8)] if kind in ("GRPO", "PPO") else None
        start = {"GRPO": runs.grpo, "PPO": runs.ppo}.get(kind) or (lambda *a, **k: runs.preferring(kind, *a, **k))
        return start(rows, **with_tokenizer(chat_template=template), save_strategy="steps", max_steps=1)

    make(tiny.TEMPLATE).train()
    with pytest.raises(InputError, match="the tokenizer's chat template was"):
        make(f"Be nice. {tiny.TEMPLATE}").train(True)


class Stream:
    def __iter__(self):
        return iter(TEXTS)


@pytest.mark.parametrize(
    ("rows", "strategy"), [(lambda: TEXTS, "steps"), (lambda: iter(TEXTS * 2), "steps"), (Stream, "epoch")]
)
def test_another_formatting_func_is_noticed_by_its_tokens(rows, strategy):
    def make(function):
        return runs.sft(rows(), None, {"formatting_func": function}, **{**SAVING, "save_strategy": strategy})

    uninterrupted = runs.outcome(make(lambda row: row["words"]))
    with pytest.raises(InputError, match=r"give other tokens .* formatting_func"):
        make(lambda row: row["words"].upper()).train("out/checkpoint-2")
    resumed = runs.outcome(make(lambda row: f"{row['words']}"), resume_from_checkpoint="out/checkpoint-2")
    assert runs.digest(resumed.end) == runs.digest(uninterrupted.end)


def test_a_resume_allows_changes_that_do_not_shape_the_run():
    rows = [{"text": row["words"]} for row in TEXTS]
    runs.sft(rows, tiny.saved(tiny.model(), "here"), **SAVING).train()
    moved = tiny.saved(tiny.model(use_cache=False), "there")
    assert runs.sft(rows, moved, **with_tokenizer(chat_template="unused"), **SAVING).train("out/checkpoint-2")[0] == 4


def test_a_template_that_writes_the_time_resumes_with_a_warning(caplog):
    template = "{{ strftime_now('%f') }}" + tiny.TEMPLATE
    rows = [{"messages": row["prompt"] + row["completion"]} for row in tiny.answers(8)]
    runs.sft(rows, **with_tokenizer(chat_template=template), **SAVING).train()
    runs.sft(rows, **with_tokenizer(chat_template=template), **SAVING).train("out/checkpoint-2")
    assert "the chat template writes the date" in caplog.text


def test_files_that_the_manifest_does_not_list_are_not_read():
    uninterrupted = runs.outcome(runs.sft(**SAVING))
    for name in ("model-old", "model-00001-of-00002", "trained"):
        save_file(runs.weights(tiny.model(seed=1)), f"out/checkpoint-2/{name}.safetensors")
    resumed = runs.outcome(runs.sft(**SAVING), resume_from_checkpoint="out/checkpoint-2")
    assert runs.digest(resumed.end) == runs.digest(uninterrupted.end)


def test_a_malformed_manifest_gives_a_one_line_error():
    runs.sft(**SAVING).train()
    file, trainer = Path("out/checkpoint-4/manifest.json"), runs.sft(**SAVING)
    good = json.loads(file.read_text())
    odd = [None, "1", -1, 1.5, [], ["ab"], [[1, 2]], {}, {"a": 1}]
    names = ["", "..", "../metrics.jsonl", str(file.absolute()), "a\0b", "a\nb", "\ud800", "a" * 5000]
    manifests = [
        *odd,
        *({**good, field: value} for field in good for value in odd),
        *({**good, "files": {**good["files"], name: {}}} for name in names),
        *({**good, "files": {**good["files"], "run.json": value}} for value in odd),
        {**good, "files": {name: value for name, value in good["files"].items() if name != "run.safetensors"}},
    ]
    for text in [*map(json.dumps, manifests), "[" * 100_000, '{"format": %s}' % ("9" * 5000)]:
        file.write_text(text)
        with pytest.raises(InputError, match=r"^out/checkpoint-4[ -~]{,40} is (damaged|missing)[ -~]{,120}$"):
            trainer.train(True)


@pytest.fixture
def attempt(monkeypatch):
    """Sets the environment that torchrun gives to a worker."""

    def start(job, number):
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", f"logs/none_{job}/attempt_{number}/0/error.json")
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(number))
        monkeypatch.setattr("abreast.checkpoint.restart._train_calls", collections.Counter())

    return start


@pytest.mark.parametrize(
    ("dies_at", "repeated"), [((0, 3), [3, 4, 1, 2, 3, 4, 5, 6]), ((1, 1), [1, 2, 3, 4, 5, 6]), ((1, 5), [5, 6])]
)
def test_a_restart_goes_on_with_the_call_that_was_interrupted(attempt, dies_at, repeated):
    def script(dies_at=None):
        model, steps = tiny.model(), []
        for stage in (0, 1):

            def step_end(state, control, stage=stage):
                steps.append(state.global_step)
                control.should_training_stop |= (stage, state.global_step) == (0, 4)  # as early stopping does
                if (stage, state.global_step) == dies_at:
                    raise MemoryError

            arguments = {"callbacks": [runs.On(step_end=step_end)]}
            runs.sft(None, model, arguments, **{**SAVING, "max_steps": 6}).train()
        return runs.digest(runs.weights(model)), steps

    expected, _ = script()
    shutil.rmtree("out")
    attempt("a", 0)
    with pytest.raises(MemoryError):
        script(dies_at)
    attempt("a", 1)
    assert script() == (expected, repeated)


def test_a_restart_leaves_an_older_jobs_checkpoints_alone(attempt):
    attempt("older", 0)
    first = runs.outcome(runs.sft(**SAVING))
    attempt("newer", 1)  # its first attempt died before it trained
    steps = []
    runs.sft(arguments={"callbacks": [runs.On(step_end=lambda s, _: steps.append(s.global_step))]}, **SAVING).train()
    assert steps == first.steps("step")[:4]
    assert Path("out/earlier-run-1/checkpoint-4").exists()
