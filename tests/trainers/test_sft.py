import datasets
import peft
import pytest
import torch
import transformers

import abreast
from abreast import InputError
from tests import runs, tiny


def padded(rows):
    """The rows as a plain transformers batch."""
    tokenizer = tiny.tokenizer()
    texts = [tokenizer.apply_chat_template(row["prompt"] + row["completion"], tokenize=False) for row in rows]
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
    answered = (batch["input_ids"] == tiny.ASSISTANT).cumsum(1).bool() & (batch["input_ids"] != tiny.ASSISTANT)
    return {**batch, "labels": batch["input_ids"].where(answered & batch["attention_mask"].bool(), -100)}


def plain_figures(model, rows):
    batch = padded(rows)
    kept = batch["labels"][:, 1:] != -100
    logits, targets = model(**batch).logits[:, :-1][kept], batch["labels"][:, 1:][kept]
    return torch.distributions.Categorical(logits=logits), targets


@pytest.mark.parametrize(("loss_type", "peak"), [("nll", 0.1), ("dft", 5.0)])
def test_a_run_with_a_short_last_step_is_that_of_a_plain_loop(loss_type, peak):
    rows, model, expected = tiny.answers(11), tiny.model(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for start, rate in ((0, peak), (8, peak / 2)):
        predicted, targets = plain_figures(model, rows[start : start + 8])
        log_probs = predicted.log_prob(targets)
        loss = -(log_probs * (log_probs.exp().detach() if loss_type == "dft" else 1)).mean()
        loss.backward()
        figures = {
            "loss": loss,
            "grad_norm": torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0),
            "entropy": predicted.entropy().mean(),
            "mean_token_accuracy": (predicted.logits.argmax(-1) == targets).float().mean(),
            "num_tokens": padded(rows[: start + 8])["attention_mask"].sum(),
        }
        expected.append({"learning_rate": rate, **{name: value.item() for name, value in figures.items()}})
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()

    got = runs.outcome(
        runs.sft(
            rows, num_train_epochs=1, train_sampling_strategy="sequential", loss_type=loss_type, learning_rate=peak
        )
    )
    assert got.history[:2] == [
        pytest.approx({**e, "step": n + 1, "epoch": (n + 1) / 2}, rel=1e-4) for n, e in enumerate(expected)
    ]
    runs.assert_same_weights(got.start, runs.weights(model), got.end)


def test_optimizer_schedule_decay_and_clipping_are_those_of_transformers():
    rows = tiny.answers(8)
    settings = {
        "optim": "adamw_torch",
        "learning_rate": 0.01,
        "weight_decay": 0.3,
        "adam_epsilon": 1e-4,
        "max_steps": 4,
    }
    settings |= {
        "lr_scheduler_type": "cosine",
        "warmup_steps": 1,
        "max_grad_norm": 0.5,
        "per_device_train_batch_size": 8,
    }
    theirs = transformers.Trainer(
        tiny.model("phi"),
        transformers.TrainingArguments(**{**runs.CONFIG, **settings}, remove_unused_columns=False),
        data_collator=padded,
        train_dataset=rows,
    )
    theirs.train()
    got = runs.outcome(runs.sft(rows, tiny.model("phi"), **settings))
    runs.assert_same_weights(got.start, runs.weights(theirs.model), got.end)


def test_the_routers_loss_is_that_of_the_whole_batch():
    rows, model = tiny.answers(8), tiny.model("mixtral", router_aux_loss_coef=0.5)
    output = model(**padded(rows), output_router_logits=True)
    output.loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()

    got = runs.outcome(runs.sft(rows, tiny.model("mixtral", router_aux_loss_coef=0.5), max_steps=1, max_grad_norm=0))
    assert (got.steps("loss")[0], got.steps("aux_loss")[0]) == pytest.approx(
        (output.loss.item(), output.aux_loss.item())
    )
    runs.assert_same_weights(got.start, runs.weights(model), got.end)


def test_evaluation_weighs_every_token_once():
    rows, few = tiny.answers(300), tiny.answers(3, seed=1)
    metrics = runs.sft(arguments={"eval_dataset": {"many": rows, "few": few}}).evaluate()
    for name, data in (("many", rows), ("few", few)):
        predicted, targets = plain_figures(tiny.model(), data)
        assert metrics[f"eval_{name}_loss"] == pytest.approx(-predicted.log_prob(targets).mean().item())
        assert metrics[f"eval_{name}_entropy"] == pytest.approx(predicted.entropy().mean().item())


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
def test_what_should_not_change_a_run_does_not(change):
    runs.assert_same(runs.outcome(runs.sft(max_steps=3)), runs.outcome(runs.sft(max_steps=3, **change)))


def test_torch_compile_compiles():
    graphs = []
    torch._dynamo.reset()
    runs.sft(max_steps=1, torch_compile_backend=lambda graph, _: graphs.append(graph) or graph).train()
    assert graphs


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split"])
def test_packed_examples_do_not_see_each_other(strategy):
    whole = {"global_batch_size": 64, "max_steps": 1}
    packed = runs.sft(packing=True, packing_strategy=strategy, max_length=64, **whole)
    runs.assert_same(runs.outcome(runs.sft(**whole)), runs.outcome(packed))


@pytest.mark.parametrize(("strategy", "tokens", "steps"), [("bfd", 16, 2), ("bfd_split", 26, 3), ("wrapped", 26, 3)])
def test_packing_fills_rows_and_only_bfd_truncates(strategy, tokens, steps):
    rows = [{"input_ids": list(range(5, 5 + length))} for length in (20, 3, 3)]
    trainer = runs.sft(
        rows, packing=True, packing_strategy=strategy, max_length=10, global_batch_size=1, num_train_epochs=1
    )
    trainer.train()
    assert (trainer.state.num_input_tokens_seen, trainer.state.global_step) == (tokens, steps)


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


def test_rows_are_cut_to_the_positions_that_the_model_has():
    trainer = runs.sft([{"text": "the cat " * 200}], tiny.model("gpt2"), max_steps=1)
    trainer.train()
    assert trainer.state.num_input_tokens_seen == 128


def test_small_updates_to_a_bfloat16_model_are_not_rounded_away():
    got = runs.outcome(runs.sft(model=tiny.model().bfloat16(), learning_rate=1e-5, optim="adamw_torch", max_steps=1))
    assert (got.end["model.norm.weight"] != got.start["model.norm.weight"]).all()


def test_a_model_loaded_by_name_is_saved_as_it_was_trained(tmp_path):
    args = abreast.SFTConfig(**runs.CONFIG, max_steps=2)
    trainer = abreast.SFTTrainer(
        tiny.saved(tiny.model("mixtral"), tmp_path / "base"), args, train_dataset=tiny.answers(4)
    )
    trainer.model.generation_config.temperature = 0.5  # which transformers will load, but not save
    trainer.train()
    trainer.save_model()
    assert runs.digest(runs.weights(transformers.AutoModelForCausalLM.from_pretrained("out"))) == runs.digest(
        runs.weights(trainer.model)
    )
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == tiny.TEMPLATE


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lora_trains_and_saves_only_the_adapter(dtype):
    config = peft.LoraConfig(r=4, task_type="CAUSAL_LM", modules_to_save=["lm_head"])
    trainer = runs.sft(model=tiny.model().to(dtype), arguments={"peft_config": config})
    got = runs.outcome(trainer)
    changed = {name for name in got.start if not torch.equal(got.start[name], got.end[name])}
    assert changed == {name for name in got.start if "lora_" in name or "modules_to_save" in name}
    trainer.save_model("adapter")
    loaded, ids = peft.PeftModel.from_pretrained(tiny.model(), "adapter"), torch.arange(9)[None]
    assert all(torch.equal(loaded.get_parameter(name), got.end[name]) for name in changed)
    assert trainer.model(ids).logits.dtype == dtype


def test_a_borrowed_chat_template_brings_its_tokens(tmp_path):
    source = tiny.tokenizer(chat_template=tiny.TEMPLATE.replace("<|end|>", "<|over|>"), eos_token="<|over|>")
    source.add_tokens([f"<|{number}|>" for number in range(40)])
    source.save_pretrained("source")
    trainer = runs.sft(chat_template_path="source", max_steps=1)
    trainer.train()
    assert trainer.model.config.vocab_size == len(trainer.processing_class) > tiny.VOCABULARY
    assert trainer.processing_class.convert_tokens_to_ids("<|over|>") in trainer.model.generation_config.eos_token_id
