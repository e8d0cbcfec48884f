"""Training on images, against each model's own forward pass."""

import pickle

import peft
import pytest
import torch
import transformers

from abreast import InputError
from abreast.data.images import token_ids
from abreast.model.vision import PACKED_FAMILIES
from abreast.rollout import prefill
from tests import agents, runs, tiny, vision
from tests.parallel.cases import ENGINES, SETTINGS
from tests.processes import on_ranks, refusal_on_ranks

FAMILIES = sorted({*PACKED_FAMILIES, "llava"})


def trainer(kind, family, rows, arguments=None, **config):
    arguments = {"processing_class": vision.processor(family) if family == "mistral3" else None, **(arguments or {})}
    config = {"max_steps": 1, "max_grad_norm": 0.0, "global_batch_size": 8, **config}
    if kind in ("GRPO", "RLOO"):
        return runs.grpo(rows, vision.saved(family, family), arguments, kind=kind, **config)
    return runs.trainer(kind, rows, vision.saved(family, family), arguments, **config)


def assert_stepped(made, own, loss):
    """The trainer makes the step of SGD that `loss` gives the model's own code."""
    loss.backward()
    got = runs.outcome(made)
    assert got.steps("loss") == [pytest.approx(loss.item(), rel=1e-4)]
    expected = {name: w.detach() - (0 if w.grad is None else 0.1 * w.grad) for name, w in own.named_parameters()}
    runs.assert_same_weights(got.start, expected, got.end)
    tower = next(name for name in expected if "vis" in name and "patch" in name and name.endswith("weight"))
    change = expected[tower] - got.start[tower]
    assert (got.end[tower] - expected[tower]).norm() < 0.01 * change.norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_sft_makes_the_models_own_step(family):
    rows = vision.rows([1, 1, 0, 2])
    rows += [{**rows[3], "completion": tiny.turn("assistant", text)} for text in ("a cat", "green hills", "far away")]
    made, own = trainer("SFT", family, rows, activation_checkpointing=True), vision.model(family)
    assert made._policy.packed == (family in PACKED_FAMILIES)
    assert_stepped(made, own, -torch.cat([vision.log_probs(own, row) for row in rows]).mean())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_sampler_sees_what_the_model_does(family, monkeypatch):
    monkeypatch.setattr(prefill.Prefiller, "_budget", 30)  # which ends inside an image
    rows = vision.rows([1, 1, 2, 0])
    made, own = trainer("GRPO", family, rows, num_generations=2, max_completion_length=4), vision.model(family)
    prompts = made._loader("train_dataset", made.train_dataset).items
    completions = made._create_collector().collect(prompts, made.state, evaluation=False).completions
    for row, completion in zip(rows, completions[::2], strict=True):
        inputs, new = vision.inputs(family, row["prompt"], row["images"], reply=True), torch.tensor(completion.tokens)
        assert token_ids(completion.prompt).tolist() == inputs["input_ids"][0].tolist()
        for name in [name for name in inputs if name.endswith(("input_ids", "type_ids"))]:
            inputs[name] = torch.cat([inputs[name], new[None] * (name == "input_ids")], 1)
        logits = own(**{**inputs, "attention_mask": None}).logits[0, -len(new) - 1 : -1]
        expected = logits.log_softmax(-1).gather(1, new.long()[:, None])[:, 0]
        assert completion.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_pair_encodes_its_image_once_for_policy_and_reference():
    rows = [
        {**row, "chosen": row.pop("completion"), "rejected": tiny.turn("assistant", "no")}
        for row in vision.rows([1, 2])
    ]
    made, own = trainer("DPO", "qwen3_vl", rows), vision.model("qwen3_vl")
    chosen, rejected = (
        torch.stack([vision.log_probs(own, row, side).sum() for row in rows]) for side in ("chosen", "rejected")
    )
    margins, calls = chosen - rejected, vision.count_encodings(made.model)
    assert_stepped(made, own, -torch.nn.functional.logsigmoid(0.1 * (margins - margins.detach())).mean())
    assert len(calls) == 3

    made = trainer("DPO", "qwen3_vl", rows, freeze_vision_tower=True)
    calls = [vision.count_encodings(model) for model in (made.model, made.ref_model)]
    got = runs.outcome(made)
    assert sum(map(len, calls)) == 3
    assert {name for name in got.end if not got.end[name].equal(got.start[name]) and "visual" in name} == set()


@pytest.mark.parametrize(("kind", "frozen", "passes"), [("GRPO", False, 2), ("GRPO", True, 1), ("RLOO", True, 1)])
def test_a_group_encodes_its_image_once(kind, frozen, passes):
    seen = []

    def reward(completions, completion_ids, images, **_):
        seen.extend(zip(images, completion_ids, strict=True))
        return runs.varied_reward(completions)

    rows = vision.rows([1, 1])
    made = trainer(kind, "gemma3", rows, {"reward_funcs": reward}, freeze_vision_tower=frozen, beta=0.1 * frozen)
    models = [model for model in (made.model, made.ref_model) if model]
    calls = [*map(vision.count_encodings, models)]
    for model in models:  # so that it would write little else
        model.lm_head.weight.data[vision.IMAGE] *= 100
    made.train()
    assert sum(map(len, calls)) == 2 * passes
    assert all(images in (rows[0]["images"], rows[1]["images"]) and vision.IMAGE not in ids for images, ids in seen)


def test_kto_with_lora_learns_from_pictures_alone():
    rows = [{**vision.rows([1])[0], "images": [vision.picture(3 * n)], "label": n == 0} for n in (0, 1)]
    lora = {"peft_config": peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")}
    losses = runs.outcome(trainer("KTO", "idefics3", rows, lora, max_steps=6, learning_rate=1.0)).steps("loss")
    assert losses[-1] < losses[0] - 1e-3  # equal samples would cancel out


def mixed_run(kind, **config):
    """Of its steps of four rows, one has a single image and one has none."""
    rows = vision.rows([1, 0, 0, 0, 0, 0, 0, 0, 2, 1, 1, 0])
    config = {"global_batch_size": 4, "max_steps": 3, "train_sampling_strategy": "sequential", **config}
    if kind == "GRPO":
        return runs.grpo(rows, "model", {"processing_class": None}, **{**config, "global_batch_size": 16})
    return runs.trainer(kind, rows, "model", {"processing_class": None}, **config)


def trained(kind, resume=None, **config):
    made = mixed_run(kind, **config)
    made.train(resume)
    made.save_model("trained")


def saved_weights(folder):
    return runs.weights(type(vision.model("qwen3_vl")).from_pretrained(folder))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["plain", *ENGINES])
def test_ranks_and_steps_without_images_give_the_same_run(engine):
    start = saved_weights(vision.saved("qwen3_vl", "model"))
    for kind in ("SFT", "GRPO") if engine in ("plain", "fsdp") else ("SFT",):
        trained(kind, output_dir=kind, save_strategy="steps", save_steps=1)
        expected = saved_weights("trained")
        on_ranks(2, lambda kind=kind: trained(kind, **SETTINGS[engine]))
        runs.assert_same_weights(start, expected, saved_weights("trained"))
        if engine == "plain":
            on_ranks(2, lambda kind=kind: trained(kind, f"{kind}/checkpoint-2"))
            runs.assert_same_weights(start, expected, saved_weights("trained"))


@pytest.mark.slow
def test_a_missing_file_is_one_error_on_every_rank():
    rows = [*vision.rows([1]), {**vision.rows([1])[0], "images": ["gone.png"]}]
    folder = vision.saved("idefics3", "model")
    message = refusal_on_ranks(2, lambda: runs.sft(rows, folder, {"processing_class": None}))
    assert "row 1: field 'images[0]': there is no file 'gone.png'" in message


def hooked(made, seen):
    builtin = made.compute_loss

    def compute_loss(model, inputs, **options):
        seen.append(inputs)
        return builtin(model, inputs, **options)

    made.compute_loss = compute_loss
    return made


@pytest.mark.parametrize(
    ("kind", "family"),
    [("SFT", "qwen3_vl"), ("SFT", "gemma3"), ("DPO", "qwen3_vl"), ("KTO", "idefics3"), ("GRPO", "gemma3")],
)
def test_hooks_get_the_processors_tensors_and_the_same_step(kind, family):
    rows, seen = vision.rows([1, 0, 2, 1]), []
    if kind in ("DPO", "KTO"):
        rows = [{**row, "chosen": row.pop("completion"), "rejected": tiny.turn("assistant", "no")} for row in rows]
    config = {"max_steps": 2, "per_device_train_batch_size": 3}
    fast = runs.outcome(trainer(kind, family, rows, **config))
    slow = runs.outcome(hooked(trainer(kind, family, rows, **config), seen))
    runs.assert_same_weights(fast.start, fast.end, slow.end)
    assert any("pixel_values" in inputs for inputs in seen)
    assert all(inputs[name].min() >= 0 for inputs in seen for name in inputs if name.endswith("_ids"))


def collated_by_the_processor():
    def collate(rows):
        own = vision.processor("qwen3_vl")
        texts = [own.tokenizer.apply_chat_template(row["prompt"] + row["completion"], tokenize=False) for row in rows]
        images = [image for row in rows for image in row["images"]] or None
        inputs = own(text=texts, images=images, padding=True, return_tensors="pt", add_special_tokens=False)
        masked = (inputs["attention_mask"] == 0) | (inputs["input_ids"] == vision.IMAGE)
        return {**inputs, "labels": inputs["input_ids"].masked_fill(masked, -100)}

    config = {"dataset_kwargs": {"skip_prepare_dataset": True}, "per_device_train_batch_size": 2}
    rows = vision.rows([0, 0, 2, 1])
    arguments = {"data_collator": collate, "processing_class": None}
    return runs.sft(rows, "model", arguments, max_steps=1, max_grad_norm=0.0, **config), collate(rows)


@pytest.mark.slow
def test_a_scripts_own_collator_may_read_the_images():
    vision.saved("qwen3_vl", "model")
    (made, inputs), own = collated_by_the_processor(), vision.model("qwen3_vl")
    start = runs.weights(own)
    assert_stepped(made, own, own(**inputs).loss)
    for weights in on_ranks(2, lambda: runs.outcome(collated_by_the_processor()[0]).end):
        runs.assert_same_weights(start, runs.weights(made.model), weights)


def test_compute_metrics_gets_the_logits_of_rows_with_images():
    def mean_loss(prediction):
        logits, labels = (torch.from_numpy(part) for part in (prediction.predictions, prediction.label_ids))
        return {"own": torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:]).item()}

    rows, own = vision.rows([1, 0, 2]), vision.model("qwen3_vl")
    metrics = trainer("SFT", "qwen3_vl", rows, {"compute_metrics": mean_loss}).evaluate(rows)
    expected = -torch.cat([vision.log_probs(own, row) for row in rows]).mean().item()
    assert [metrics["eval_own"], metrics["eval_loss"]] == pytest.approx([expected] * 2, rel=1e-4)


def test_what_cannot_take_images_says_so():
    rows = vision.rows([1])
    with pytest.raises(InputError, match="data_collator is refused for rows whose images"):
        trainer("SFT", "idefics3", rows, {"data_collator": lambda examples: {}}).train()
    with pytest.raises(InputError, match="packing=True is refused for rows with images"):
        trainer("SFT", "idefics3", rows * 2, label_smoothing_factor=0.1, packing=True).train()
    with pytest.raises(InputError, match="packing_strategy='wrapped' would cut"):
        trainer("SFT", "idefics3", rows, packing=True, packing_strategy="wrapped")
    with pytest.raises(InputError, match="which a reward model cannot read"):
        trainer("GRPO", "idefics3", rows, {"reward_funcs": tiny.saved(tiny.scorer(), "scorer")})
    with pytest.raises(InputError, match="need a vision model"):
        runs.sft(rows)
    with pytest.raises(InputError, match="has no vision tower"):
        runs.sft(freeze_vision_tower=True)


def look() -> list:
    """Take a photo."""
    return [{"type": "image", "image": vision.picture(1)}, {"type": "text", "text": "a cat"}]


def with_a_camera(**config):
    """The model chooses between calling `look` and ending its turn."""
    folder, tokenizer, call = vision.saved("qwen3_vl", "model"), vision.tokenizer("qwen3_vl"), agents.call("look")
    calls = "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|end|>"
    tokenizer.chat_template = tokenizer.chat_template.replace("<|end|>", calls)
    tokenizer.add_tokens([call])
    allowed = (tiny.END, tokenizer.convert_tokens_to_ids(call))
    suppressed = {"suppress_tokens": [token for token in range(tiny.VOCABULARY + 16) if token not in allowed]}
    arguments = {"processing_class": tokenizer, "tools": [look], "reward_funcs": agents.size}
    config |= {"generation_kwargs": suppressed, "max_completion_length": 80, "max_steps": 1}
    return runs.grpo(vision.rows([0, 1]), folder, arguments, **config)


def test_a_tools_image_is_seen_in_sampling_and_in_training():
    made = with_a_camera(max_tool_calling_iterations=1)
    prompts = made._loader("train_dataset", made.train_dataset).items
    rollouts = made._create_collector().collect(prompts, made.state, evaluation=False)
    index = next(index for index, one in enumerate(rollouts.completions[:4]) if one.dialogue.pictures)
    sample, ids = rollouts.samples[index], torch.tensor(token_ids(rollouts.samples[index].tokens))[None].long()
    photos = len(rollouts.completions[index].dialogue.pictures)
    own = vision.inputs("qwen3_vl", vision.question(photos), [vision.picture(1)] * photos)
    own |= {"input_ids": ids, "mm_token_type_ids": (ids == vision.IMAGE).int(), "attention_mask": None}
    expected = vision.model("qwen3_vl")(**own).logits[0].log_softmax(-1)[sample.loss_positions, sample.targets].tolist()
    assert sample.per_token["sampler_log_probs"] == pytest.approx(expected, abs=1e-4)
    assert made._create_context(made.args.sizes()).log_probs([(sample,)])[0] == pytest.approx(expected, abs=1e-4)
    assert pickle.loads(pickle.dumps(rollouts.completions[index])).dialogue.pictures[0].source.startswith(b"\x89PNG")
    with pytest.raises(InputError, match="a batch of completions serves several steps"):
        with_a_camera(num_iterations=2).train()


def test_qlora_follows_the_quantised_models_own_forward_pass():
    pytest.importorskip("bitsandbytes")
    quantized = transformers.BitsAndBytesConfig(load_in_4bit=True)
    lora = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
    rows = vision.rows([1, 0, 2])
    made = trainer("SFT", "idefics3", rows, {"peft_config": lora, "quantization_config": quantized}, max_steps=3)
    expected = -torch.cat([vision.log_probs(made.model, row) for row in rows]).mean().item()
    losses = runs.outcome(made).steps("loss")
    assert losses[-1] < losses[0] == pytest.approx(expected, rel=1e-3)
