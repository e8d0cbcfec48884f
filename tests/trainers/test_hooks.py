"""The compatibility path is held to the fast one, and to plain transformers."""

import functools
import logging

import numpy as np
import peft
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

import abreast
from abreast import InputError
from abreast.data.collators import DataCollatorForLanguageModeling, DataCollatorForPreference
from tests import runs, tiny
from tests.processes import on_ranks, refusal_on_ranks

MAKERS = {
    "SFT": runs.sft,
    "DPO": functools.partial(runs.preferring, "DPO", loss_type=["sigmoid", "sft", "aot"]),
    "KTO": functools.partial(runs.preferring, "KTO"),
    "Reward": functools.partial(runs.preferring, "Reward"),
    "GRPO": functools.partial(runs.grpo, beta=0.1, num_iterations=2),
    "RLOO": functools.partial(runs.grpo, kind="RLOO"),
}
COLLATOR = DataCollatorForLanguageModeling(tiny.PAD)


def overriding(trainer, compute_loss):
    trainer.__class__ = type("Mine", (type(trainer),), {"compute_loss": compute_loss})
    return trainer


def passing_on(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    return super(type(self), self).compute_loss(model, inputs, return_outputs, num_items_in_batch)


def token_losses(logits, labels):
    return cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")


def one_step(model, loss):
    start = runs.weights(model)
    loss.backward()
    torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.1).step()
    return start, runs.weights(model)


def assert_one_step(trainer, model, loss):
    trainer.args.max_steps, trainer.args.max_grad_norm = 1, 0
    got = runs.outcome(trainer)
    runs.assert_same_weights(*one_step(model, loss), got.end)
    assert got.steps("loss") == pytest.approx([loss.item()], rel=1e-5)


@pytest.mark.parametrize("kind", MAKERS)
def test_an_override_that_calls_super_changes_nothing(kind, caplog):
    make = functools.partial(MAKERS[kind], per_device_train_batch_size=3)
    runs.assert_same(runs.outcome(make()), runs.outcome(overriding(make(), passing_on)))
    assert caplog.text.count("takes the compatibility path") == 1 and "loss_fn" in caplog.text


@pytest.mark.parametrize(
    "config",
    [
        {"packing": True, "max_length": 64, "global_batch_size": 3},
        {"max_tokens_per_micro_batch": 70, "loss_type": "dft"},
        {"activation_checkpointing": True, "neftune_noise_alpha": 5},
        {"model": "mixtral", "router_aux_loss_coef": 0.5},
    ],
)
def test_the_paths_agree_under_other_settings(config):
    def make():
        return runs.sft(**config | {"model": tiny.model(config.get("model", "llama"))})

    runs.assert_same(runs.outcome(make()), runs.outcome(overriding(make(), passing_on)))


def _summed(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    labels = inputs.pop("labels")
    return token_losses(model(**inputs).logits, labels) / num_items_in_batch.item() * self.accelerator.num_processes


def _mean(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    return model(**inputs).loss


def _super_without_the_count(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    return super(type(self), self).compute_loss(model, inputs)


@pytest.mark.parametrize("compute_loss", [_summed, _mean, _super_without_the_count])
def test_a_sum_and_a_mean_both_give_the_whole_steps_loss(compute_loss):
    runs.assert_same_weights(*runs.outcome(runs.sft())[:2], runs.outcome(overriding(runs.sft(), compute_loss)).end)


def test_loss_is_scaled_for_ga_is_believed():
    trainer, model = overriding(runs.sft(tiny.answers(4), train_sampling_strategy="sequential"), _mean), tiny.model()
    trainer.loss_is_scaled_for_ga = True
    halves = (COLLATOR([trainer.train_dataset[index] for index in half]) for half in ((0, 1), (2, 3)))
    assert_one_step(trainer, model, sum(model(**half).loss for half in halves))


def masking_odd_tokens(examples):
    inputs = COLLATOR(examples)
    return {**inputs, "labels": inputs["labels"].masked_fill(inputs["input_ids"] % 2 == 1, -100)}


def test_a_collators_labels_are_counted_over_the_whole_step():
    trainer, model = runs.sft(tiny.answers(7), arguments={"data_collator": masking_odd_tokens}), tiny.model()
    assert_one_step(trainer, model, model(**masking_odd_tokens(list(trainer.train_dataset))).loss)


def test_transformers_collators_work_with_left_padding_and_without_any():
    rows = [{"text": row["prompt"], "other": "words"} for row in tiny.prompts(8)]
    expected = runs.outcome(runs.sft(rows))
    for collator in (
        transformers.DataCollatorForSeq2Seq(tiny.tokenizer(padding_side="left")),
        transformers.DataCollatorWithFlattening(),
    ):
        # Left padding makes transformers predict a row's first token from the padding.
        def collate(examples, collator=collator):
            return collator([{**row, "labels": [-100, *row["labels"][1:]]} for row in examples])

        runs.assert_same(expected, runs.outcome(runs.sft(rows, arguments={"data_collator": collate})))


def test_a_collator_may_read_raw_rows():
    tokenizer, model = tiny.tokenizer(), tiny.model()

    def tokenize(rows):
        return COLLATOR([tokenizer(row["sentence"]) for row in rows])

    rows = [{"sentence": row["prompt"]} for row in tiny.prompts(7)]
    trainer = runs.sft(rows, arguments={"data_collator": tokenize}, dataset_kwargs={"skip_prepare_dataset": True})
    assert_one_step(trainer, model, model(**tokenize(rows)).loss)


def test_an_override_gets_the_rows_own_columns_under_any_names():
    def collate(examples):
        inputs = COLLATOR(examples)
        return {"ids": inputs["input_ids"], "weight": torch.tensor([row["weight"] for row in examples])}

    def weighted(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return (model(inputs["ids"]).logits[:, 0, 0] * inputs["weight"]).mean()

    rows = [{"input_ids": [9 + index, 7, 8], "weight": index / 2} for index in range(7)]
    trainer, model = runs.sft(rows, arguments={"data_collator": collate}, remove_unused_columns=False), tiny.model()
    assert_one_step(overriding(trainer, weighted), model, weighted(None, model, collate(rows)))


def test_a_preference_collator_decides_what_the_reference_scores_too():
    collator = DataCollatorForPreference(tiny.PAD, max_length=28)
    short = [row for row in tiny.pairs(40) if len(row["prompt"][0]["content"]) < 30]
    got = runs.outcome(runs.preferring("DPO", short, arguments={"data_collator": collator}))
    runs.assert_same(runs.outcome(runs.preferring("DPO", short, max_length=28)), got)
    assert got.steps("loss")[0] == pytest.approx(np.log(2), abs=1e-5)


def test_changing_the_default_collator_takes_effect(caplog):
    trainer = runs.sft()
    trainer.data_collator.pad_to_multiple_of = 64
    widths = []
    trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    trainer.train()
    assert set(widths) == {64}


def test_compute_loss_func_and_label_smoothing():
    def doubled(outputs, labels, num_items_in_batch):
        return 2 * token_losses(outputs.logits, labels) / num_items_in_batch

    trainer, model = runs.sft(tiny.answers(7), arguments={"compute_loss_func": doubled}), tiny.model()
    inputs = COLLATOR(list(trainer.train_dataset))
    assert_one_step(trainer, model, 2 * model(**inputs).loss)

    model = tiny.model()
    logits, labels = model(**inputs).logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten()
    smoothed = cross_entropy(logits, labels, label_smoothing=0.2)
    assert_one_step(runs.sft(tiny.answers(7), label_smoothing_factor=0.2), model, smoothed)


def test_a_grpo_override_gets_trls_tensors():
    def reinforce(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        ids, mask = (torch.cat([inputs[f"prompt_{name}"], inputs[f"completion_{name}"]], 1) for name in ("ids", "mask"))
        logits = model(ids, mask).logits[:, inputs["prompt_ids"].shape[1] - 1 : -1]
        log_probs = logits.log_softmax(-1).gather(2, inputs["completion_ids"][..., None])[..., 0]
        return -(inputs["advantages"][:, None] * log_probs * inputs["completion_mask"]).sum() / num_items_in_batch

    runs.assert_same_weights(*runs.outcome(runs.grpo())[:2], runs.outcome(overriding(runs.grpo(), reinforce)).end)


def test_a_script_may_call_compute_loss_itself():
    trainer = runs.sft()
    inputs = next(iter(trainer.get_train_dataloader()))
    loss, outputs = trainer.compute_loss(trainer.model, inputs, return_outputs=True)
    expected = tiny.model()(**inputs)
    assert loss.requires_grad and loss.item() == pytest.approx(expected.loss.item())
    assert torch.allclose(outputs.logits, expected.logits, atol=1e-5)


# Predictions


def accuracy(prediction):
    guesses, labels = prediction.predictions[:, :-1], prediction.label_ids[:, 1:]
    return {"right": (guesses == labels)[labels != -100].mean(), "rows": len(labels), "first": labels[0].max()}


def _evaluate(**config):
    arguments = {"compute_metrics": accuracy, "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}
    trainer = runs.sft(arguments=arguments, per_device_eval_batch_size=3, learning_rate=0.5, **config)
    trainer.train()
    return runs.untimed([trainer.evaluate(tiny.answers(7))])[0]


def test_compute_metrics_sees_every_row_once_and_leaves_training_fast(caplog):
    metrics = _evaluate()
    assert metrics["eval_rows"] == 7 and 0 < metrics["eval_right"] == pytest.approx(metrics["eval_mean_token_accuracy"])
    assert "evaluation takes the compatibility path" in caplog.text and "every step" not in caplog.text


def test_predict_gives_logits_in_the_datas_order():
    trainer = runs.sft(arguments={"eval_dataset": tiny.answers(5)}, per_device_eval_batch_size=2)
    logits, labels, metrics = trainer.predict(trainer.eval_dataset)
    for row, row_logits, row_labels in zip(trainer.eval_dataset, logits, labels, strict=True):
        length = len(row["labels"])
        assert row_labels[:length].tolist() == row["labels"] and set(row_labels[length:]) <= {-100}
        expected = tiny.model()(torch.tensor([row["input_ids"]])).logits[0].detach()
        assert np.allclose(row_logits[:length], expected, atol=1e-4)
    assert metrics["test_loss"] == pytest.approx(trainer.evaluate()["eval_loss"])
    assert runs.grpo().predict(tiny.prompts(2))[:2] == (None, None)


def test_batch_eval_metrics_gets_one_micro_batch_at_a_time():
    calls = []

    def by_batch(prediction, compute_result):
        calls.append((len(prediction.inputs["input_ids"]), len(prediction.losses), compute_result))
        return {"calls": len(calls)}

    config = {"batch_eval_metrics": True, "include_for_metrics": ["inputs", "loss"], "per_device_eval_batch_size": 3}
    assert runs.sft(arguments={"compute_metrics": by_batch}, **config).evaluate(tiny.answers(11))["eval_calls"] == 4
    assert calls == [(3, 3, False)] * 3 + [(2, 2, True)]


@pytest.mark.parametrize(("kind", "rows"), [("DPO", 10), ("KTO", 5), ("Reward", 10)])
def test_compute_metrics_set_later_on_a_preference_trainer(kind, rows):
    trainer, data = MAKERS[kind](), (tiny.judged if kind == "KTO" else tiny.pairs)(5)
    plain = trainer.evaluate(data)
    trainer.compute_metrics = lambda prediction: {"rows": len(prediction.predictions)}
    metrics = trainer.evaluate(data)
    assert metrics["eval_rows"] == rows and metrics["eval_loss"] == pytest.approx(plain["eval_loss"], rel=1e-5)


# Adapters with virtual tokens

VIRTUAL = {
    "prompt": functools.partial(peft.PromptTuningConfig, num_virtual_tokens=3),
    "prefix": functools.partial(peft.PrefixTuningConfig, num_virtual_tokens=3),
    "encoder": functools.partial(peft.PromptEncoderConfig, num_virtual_tokens=3, encoder_hidden_size=8),
}


@pytest.mark.parametrize("kind", VIRTUAL)
@pytest.mark.parametrize("hooked", [False, True])
def test_virtual_tokens_train_as_in_peft(kind, hooked):
    def adapted():
        torch.manual_seed(0)
        return peft.get_peft_model(tiny.model(), VIRTUAL[kind](task_type="CAUSAL_LM"))

    trainer, model = runs.sft(tiny.answers(7), adapted()), adapted()
    loss = model(**COLLATOR(list(trainer.train_dataset))).loss
    assert_one_step(overriding(trainer, passing_on) if hooked else trainer, model, loss)


@pytest.mark.parametrize("kind", ["DPO", "Reward", "GRPO"])
def test_other_methods_train_virtual_tokens(kind):
    config = VIRTUAL["prompt"](task_type="SEQ_CLS" if kind == "Reward" else "CAUSAL_LM")

    def make(**settings):
        return MAKERS[kind](arguments={"peft_config": config}, **settings)

    outcome = runs.outcome(make())
    if kind == "Reward":  # one row at a time, there is no padding
        runs.assert_same(outcome, runs.outcome(make(per_device_train_batch_size=1)))
    else:
        runs.assert_same(outcome, runs.outcome(overriding(make(), passing_on)))
    if kind == "GRPO":  # the sampler sees the virtual tokens too
        assert outcome.steps("sampling/sampling_logp_difference/mean")[0] < 1e-4


# Several ranks


def _with_every_hook(**config):
    def collate(examples):
        inputs = COLLATOR(examples)
        return {**inputs, "labels": inputs["labels"].masked_fill(torch.rand(inputs["labels"].shape) < 0.3, -100)}

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        rows = self.accelerator.gather(inputs["attention_mask"].sum(1))
        self._metrics["train" if model.training else "eval"]["longest"].append(rows.max().item())
        return passing_on(self, model, inputs, return_outputs, num_items_in_batch)

    arguments = {
        "data_collator": collate,
        "eval_dataset": tiny.answers(5, seed=1),
        "compute_metrics": accuracy,
        "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1),
    }
    # Three micro-batches a step and one in the last, so that ranks have different numbers of them, or none.
    sizes = {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 2, "num_train_epochs": 1}
    trainer = runs.sft(arguments=arguments, eval_strategy="steps", eval_steps=2, **sizes, **config)
    overriding(trainer, compute_loss).train()
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    saved = transformers.AutoModelForCausalLM.from_pretrained("out")
    trainer.end()
    return runs.Outcome(runs.weights(tiny.model()), runs.weights(saved), runs.untimed(trainer.state.log_history))


@pytest.mark.slow
@pytest.mark.parametrize("engine", [{}, {"fsdp": True}, {"deepspeed": {"zero_optimization": {"stage": 2}}}])
def test_hooks_give_the_same_run_on_any_number_of_ranks(engine):
    alone = _with_every_hook()
    assert alone.steps("longest") and alone.steps("eval_longest") and alone.steps("eval_right")
    for outcome in on_ranks(2, lambda: _with_every_hook(**engine)):
        runs.assert_same(alone, outcome)


@pytest.mark.slow
def test_under_fsdp_an_override_may_call_the_reference():
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        with torch.no_grad():
            logits = self.ref_model(inputs["input_ids"], inputs["attention_mask"]).logits
        self._metrics["train"]["reference"].append(logits[:, 0].mean().item())
        return passing_on(self, model, inputs)

    def history(**config):
        trainer = overriding(runs.preferring("DPO", per_device_train_batch_size=3, **config), compute_loss)
        trainer.train()
        return runs.untimed(trainer.state.log_history)

    alone = [pytest.approx(entry, rel=2e-4, abs=1e-5) for entry in history()]
    assert on_ranks(2, lambda: history(fsdp=True)) == [alone, alone]


@pytest.mark.slow
def test_a_collator_that_fails_on_one_rank_is_one_error_on_all():
    def collate(examples):
        return examples if abreast.ranks.rank() else COLLATOR(examples)

    message = refusal_on_ranks(2, lambda: runs.sft(arguments={"data_collator": collate}).train())
    assert "The data_collator collate returned a list" in message


# Refusals


def _changing_advantages(self, model, inputs, **options):
    return passing_on(self, model, {**inputs, "advantages": inputs["advantages"] + 1}, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: overriding(runs.grpo(), _changing_advantages), r"changed inputs\['advantages'\].*advantage_fn"),
        (lambda: overriding(runs.sft(), lambda self, model, inputs, **_: model(**inputs).logits), "one number"),
        (lambda: overriding(runs.sft(), lambda self, *_, **__: torch.zeros(())), "without a gradient"),
        (lambda: runs.sft(arguments={"data_collator": lambda rows: {"ids": 1}}), "lacks 'input_ids'"),
        (lambda: runs.sft(arguments={"data_collator": lambda rows: {"input_ids": [[1]]}}), "'input_ids' is a list"),
        (lambda: runs.sft(arguments={"data_collator": lambda _: {"input_ids": torch.tensor([[1, 999]])}}), "999"),
        (lambda: runs.sft(arguments={"data_collator": lambda _: {"input_ids": torch.tensor([[1, 9]])}}), "no 'labels'"),
        (lambda: runs.preferring("DPO", arguments={"data_collator": lambda _: {"extra": 1}}), "'extra', which nothing"),
        (lambda: runs.preferring("DPO", label_smoothing_factor=0.1), "label_smoothing_factor is refused"),
        (lambda: runs.sft(arguments={"compute_loss_func": print}, loss_type="dft"), "both give the loss"),
    ],
)
def test_a_hook_that_cannot_work_is_refused(make, message, caplog):
    caplog.set_level(logging.ERROR)
    with pytest.raises(InputError, match=message):
        make().train()
