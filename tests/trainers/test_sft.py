"""The SFT trainer, against plain loops and `transformers.Trainer`."""

import datasets
import peft
import pytest
import torch
import transformers

import abreast
from abreast import InputError
from tests import runs, tiny


def collate(rows):
    """The rows as a right-padded transformers batch, with labels on the completions."""
    tokenizer = tiny.tokenizer()
    texts = [tokenizer.apply_chat_template(row["prompt"] + row["completion"], tokenize=False) for row in rows]
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
    completion_mask = (batch["input_ids"] == tiny.ASSISTANT).cumsum(1).bool() & (batch["input_ids"] != tiny.ASSISTANT)
    return {**batch, "labels": batch["input_ids"].where(completion_mask & batch["attention_mask"].bool(), -100)}


def plain_forward(model, rows):
    """The predicted distribution at each loss position, and the target there."""
    batch = collate(rows)
    loss_mask = batch["labels"][:, 1:] != -100
    logits, targets = model(**batch).logits[:, :-1][loss_mask], batch["labels"][:, 1:][loss_mask]
    return torch.distributions.Categorical(logits=logits), targets


@pytest.mark.parametrize(("loss_type", "learning_rate"), [("nll", 0.1), ("dft", 5.0)])
def test_a_run_with_a_short_last_step_matches_a_plain_loop(loss_type, learning_rate):
    rows, model, expected = tiny.answers(11), tiny.model(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for start, scheduled_rate in ((0, learning_rate), (8, learning_rate / 2)):
        predicted, targets = plain_forward(model, rows[start : start + 8])
        log_probs = predicted.log_prob(targets)
        loss = -(log_probs * (log_probs.exp().detach() if loss_type == "dft" else 1)).mean()
        loss.backward()
        metrics = {
            "loss": loss,
            "grad_norm": torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0),
            "entropy": predicted.entropy().mean(),
            "mean_token_accuracy": (predicted.logits.argmax(-1) == targets).float().mean(),
            "num_tokens": collate(rows[: start + 8])["attention_mask"].sum(),
        }
        expected.append({"learning_rate": scheduled_rate, **{name: value.item() for name, value in metrics.items()}})
        optimizer.param_groups[0]["lr"] = scheduled_rate
        optimizer.step()
        optimizer.zero_grad()

    config = {"num_train_epochs": 1, "train_sampling_strategy": "sequential", "learning_rate": learning_rate}
    actual = runs.outcome(runs.sft(rows, loss_type=loss_type, **config))
    for step, entry in enumerate(expected, 1):
        assert actual.history[step - 1] == pytest.approx({**entry, "step": step, "epoch": step / 2}, rel=1e-4)
    runs.assert_same_weights(actual.start, runs.weights(model), actual.end)


@pytest.mark.slow
def test_optimizer_schedule_decay_and_clipping_match_transformers():
    rows = tiny.answers(8)
    settings = {
        "optim": "adamw_torch",
        "learning_rate": 0.01,
        "weight_decay": 0.3,
        "adam_epsilon": 1e-4,
        "max_steps": 4,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 1,
        "max_grad_norm": 0.5,
        "per_device_train_batch_size": 8,
    }
    plain_trainer = transformers.Trainer(
        tiny.model("phi"),
        transformers.TrainingArguments(**{**runs.CONFIG, **settings}, remove_unused_columns=False),
        data_collator=collate,
        train_dataset=rows,
    )
    plain_trainer.train()
    actual = runs.outcome(runs.sft(rows, tiny.model("phi"), **settings))
    runs.assert_same_weights(actual.start, runs.weights(plain_trainer.model), actual.end)


def test_the_router_loss_covers_the_whole_batch():
    rows, model = tiny.answers(8), tiny.model("mixtral", router_aux_loss_coef=0.5)
    output = model(**collate(rows), output_router_logits=True)
    output.loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()

    actual = runs.outcome(runs.sft(rows, tiny.model("mixtral", router_aux_loss_coef=0.5), max_steps=1, max_grad_norm=0))
    assert actual.steps("loss")[0] == pytest.approx(output.loss.item())
    assert actual.steps("aux_loss")[0] == pytest.approx(output.aux_loss.item())
    runs.assert_same_weights(actual.start, runs.weights(model), actual.end)


@pytest.mark.slow
def test_evaluation_weighs_every_token_once():
    rows, few = tiny.answers(300), tiny.answers(3, seed=1)
    metrics = runs.sft(arguments={"eval_dataset": {"many": rows, "few": few}}).evaluate()
    for name, data in (("many", rows), ("few", few)):
        predicted, targets = plain_forward(tiny.model(), data)
        assert metrics[f"eval_{name}_loss"] == pytest.approx(-predicted.log_prob(targets).mean().item())
        assert metrics[f"eval_{name}_entropy"] == pytest.approx(predicted.entropy().mean().item())


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"per_device_train_batch_size": 5},
        {"max_tokens_per_micro_batch": 40},
        {"gradient_checkpointing": False},
        {"activation_checkpointing_kwargs": {"every_n_layers": 2}},
        {"global_batch_size": None, "gradient_accumulation_steps": 4},
        {"torch_compile_backend": "aot_eager"},
        {"data": datasets.Dataset.from_list(tiny.answers(19))},
        {"data": datasets.Dataset.from_list(tiny.answers(19)).with_format("numpy")},
    ],
    ids=lambda change: next(iter(change)),
)
def test_performance_settings_and_data_containers_do_not_change_the_run(change):
    runs.assert_same(runs.outcome(runs.sft(max_steps=3)), runs.outcome(runs.sft(max_steps=3, **change)))


@pytest.mark.slow
def test_torch_compile_compiles():
    graphs = []
    torch._dynamo.reset()
    runs.sft(max_steps=1, torch_compile_backend=lambda graph, _: graphs.append(graph) or graph).train()
    assert graphs


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["bfd", "bfd_split"])
def test_packed_examples_do_not_see_each_other(strategy):
    one_batch = {"global_batch_size": 64, "max_steps": 1}
    packed = runs.sft(packing=True, packing_strategy=strategy, max_length=64, **one_batch)
    runs.assert_same(runs.outcome(runs.sft(**one_batch)), runs.outcome(packed))


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "tokens", "steps"), [("bfd", 16, 2), ("bfd_split", 26, 3), ("wrapped", 26, 3)])
def test_packing_fills_rows_and_only_bfd_truncates(strategy, tokens, steps):
    rows = [{"input_ids": list(range(5, 5 + length))} for length in (20, 3, 3)]
    trainer = runs.sft(
        rows, packing=True, packing_strategy=strategy, max_length=10, global_batch_size=1, num_train_epochs=1
    )
    trainer.train()
    assert (trainer.state.num_input_tokens_seen, trainer.state.global_step) == (tokens, steps)


@pytest.mark.slow
def test_rows_that_truncation_empties_are_counted_and_left_out(caplog):
    rows = [{"prompt": "the cat " * length, "completion": "sat"} for length in (1, 9, 2, 9, 9)]
    trainer = runs.sft(rows, max_length=12, global_batch_size=1, num_train_epochs=1)
    assert "leaves nothing to learn in 3 of 5 rows (the first is row 1)" in caplog.text
    assert trainer.train().global_step == 2
    assert runs.sft(rows, max_length=12, truncation_mode="keep_end", global_batch_size=1).train().global_step == 15
    with pytest.raises(
        InputError, match=r"truncation to 2 tokens leaves nothing to learn in any of its 5 rows.*max_length"
    ):
        runs.sft(rows, max_length=2)


def test_rows_are_truncated_to_the_models_context_length():
    trainer = runs.sft([{"text": "the cat " * 200}], tiny.model("gpt2"), max_steps=1)
    trainer.train()
    assert trainer.state.num_input_tokens_seen == 128


def test_small_updates_to_a_bfloat16_model_are_not_rounded_away():
    actual = runs.outcome(runs.sft(model=tiny.model().bfloat16(), learning_rate=1e-5, optim="adamw_torch", max_steps=1))
    assert (actual.end["model.norm.weight"] != actual.start["model.norm.weight"]).all()


@pytest.mark.slow
def test_a_model_loaded_by_name_is_saved_as_it_was_trained(tmp_path):
    args = abreast.SFTConfig(**runs.CONFIG, max_steps=2)
    base = tiny.saved(tiny.model("mixtral"), tmp_path / "base")
    trainer = abreast.SFTTrainer(base, args, train_dataset=tiny.answers(4))
    trainer.model.generation_config.temperature = 0.5  # which transformers will load, but not save
    trainer.train()
    trainer.save_model()
    saved = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert runs.digest(runs.weights(saved)) == runs.digest(runs.weights(trainer.model))
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == tiny.TEMPLATE


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lora_trains_and_saves_only_the_adapter(dtype):
    config = peft.LoraConfig(r=4, task_type="CAUSAL_LM", modules_to_save=["lm_head"])
    trainer = runs.sft(model=tiny.model().to(dtype), arguments={"peft_config": config})
    actual = runs.outcome(trainer)
    changed = {name for name in actual.start if not torch.equal(actual.start[name], actual.end[name])}
    assert changed == {name for name in actual.start if "lora_" in name or "modules_to_save" in name}
    trainer.save_model("adapter")
    loaded, ids = peft.PeftModel.from_pretrained(tiny.model(), "adapter"), torch.arange(9)[None]
    assert all(torch.equal(loaded.get_parameter(name), actual.end[name]) for name in changed)
    assert trainer.model(ids).logits.dtype == dtype


def test_chat_template_path_adds_the_templates_tokens(tmp_path):
    source = tiny.tokenizer(chat_template=tiny.TEMPLATE.replace("<|end|>", "<|over|>"), eos_token="<|over|>")
    source.add_tokens([f"<|{number}|>" for number in range(40)])
    source.save_pretrained("source")
    trainer = runs.sft(chat_template_path="source", max_steps=1)
    trainer.train()
    assert trainer.model.config.vocab_size == len(trainer.processing_class) > tiny.VOCABULARY
    assert trainer.processing_class.convert_tokens_to_ids("<|over|>") in trainer.model.generation_config.eos_token_id
