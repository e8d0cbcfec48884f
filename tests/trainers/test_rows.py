"""Rows in each accepted form give the right samples through the trainers, and the model learns to stop."""

import datasets
import peft
import pytest
import transformers

from abreast import InputError
from abreast.data.prompts import Prompt
from abreast.rollout.reward_model import RewardModel
from tests import runs, tiny
from tests.data import templates
from tests.tiny import turn

USER, CAT, MAT = turn("user", "the hills"), turn("assistant", "cat"), turn("assistant", "mat")
SYSTEM = turn("system", "seven")
PAIR = {"prompt": USER, "chosen": CAT, "rejected": MAT}
TEXTS = {"prompt": "the hills", "chosen": " cat", "rejected": " mat"}
OPENAI = {"input": {"messages": USER}, "preferred_output": CAT, "non_preferred_output": MAT}


def calling(name="find", **arguments):
    return [{"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}]


def make_trainer(kind, data, quirk="plain", **config):
    arguments = {"processing_class": templates.tokenizer(quirk), **config.pop("arguments", {})}
    model = templates.model(tiny.scorer if kind == "Reward" else tiny.model)
    if kind in ("GRPO", "RLOO", "PPO"):
        return runs.grpo(data, model, arguments, kind=kind, **config)
    return runs.trainer(kind, data, model, arguments, **{"max_steps": 1, **config})


def decode(trainer):
    """Return the text of each prompt or sample, with its trained tokens in «brackets»."""
    texts = []
    for item in trainer._loader("train_dataset", trainer.train_dataset).items:
        if isinstance(item, Prompt):
            texts.append(trainer.processing_class.decode(item.tokens))
            continue
        for sample in item if isinstance(item, tuple) else item.samples:
            words = [trainer.processing_class.decode([token]) for token in sample.tokens]
            marked = (f"«{word}»" if index - 1 in sample.loss_positions else word for index, word in enumerate(words))
            texts.append("".join(marked).replace("»«", ""))
    return texts


@pytest.mark.parametrize("kind", ["DPO", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("KTO", "Reward"))])
@pytest.mark.parametrize(
    ("row", "standard"),
    [
        (OPENAI, PAIR),
        (PAIR | {"prompt": "the hills"}, PAIR),
        (PAIR | {"chosen": "cat", "rejected": "mat"}, PAIR),
        (PAIR | {"chosen": CAT[0], "rejected": {"from": "gpt", "value": "mat"}}, PAIR),
        (PAIR | {"chosen": USER + CAT, "rejected": USER + MAT}, PAIR),
        (PAIR | {"chosen": SYSTEM + USER + CAT, "rejected": SYSTEM + USER + MAT}, PAIR | {"prompt": SYSTEM + USER}),
        ({"prompt": SYSTEM + USER, "chosen": USER + CAT, "rejected": MAT}, PAIR | {"prompt": SYSTEM + USER}),
        (PAIR | {"prompt": None, "question": "the hills", "system": "seven"}, PAIR | {"prompt": SYSTEM + USER}),
        (PAIR | {"prompt": None, "conversations": [{"from": "human", "value": "the hills"}]}, PAIR),
        (PAIR | {"prompt": SYSTEM + USER, "system": "green"}, PAIR | {"prompt": SYSTEM + USER}),
        (TEXTS | {"chosen": "the hills cat", "rejected": "the hills mat"}, TEXTS),
        (TEXTS | {"prompt": None, "question": "a", "system": "see"}, TEXTS | {"prompt": "see\n\na\n\n"}),
        ({"question": "the hills", "chosen": "the hills cat", "rejected": "the hills mat"}, TEXTS),
    ],
)
def test_a_pair_in_another_form_gives_the_samples_of_the_standard_form(kind, row, standard):
    assert decode(make_trainer(kind, [row])) == decode(make_trainer(kind, [standard]))


@pytest.mark.parametrize(
    ("row", "text"),
    [
        (
            {"prompt": "a", "completion": CAT, "system": "see"},
            "<|system|>see<|end|><|user|>a<|end|><|assistant|>«cat<|end|>»",
        ),
        ({"prompt": USER, "completion": USER + CAT}, "<|user|>the hills<|end|><|assistant|>«cat<|end|>»"),
        ({"messages": CAT, "system": "see"}, "<|system|>«see<|end|><|assistant|>cat<|end|>»"),
        ({"messages": CAT, "system": float("nan")}, "<|assistant|>«cat<|end|>»"),
        (
            {"messages": [*USER, CAT[0] | {"weight": 0}, *USER, {"from": "gpt", "value": "mat", "weight": 1}]},
            "<|user|>«the hills<|end|><|assistant|>»cat<|end|>«<|user|>the hills<|end|><|assistant|>mat<|end|>»",
        ),
        (
            {
                "prompt": USER,
                "completion": [
                    {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]},
                    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "ran"}]},
                ],
            },
            '<|user|>the hills<|end|><|assistant|>«<call>f {"a": 1}</call><|end|><|tool|>ran<|end|>»',
        ),
    ],
)
def test_an_example_in_another_form_trains_the_right_tokens(row, text):
    assert decode(make_trainer("SFT", [row])) == [text]


@pytest.mark.parametrize(
    ("kind", "row", "error"),
    [
        ("SFT", {"messages": [CAT[0] | {"weight": 0.5}]}, r"'messages\[0\].weight' holds 0.5"),
        ("SFT", {"messages": turn("user", [{"type": "image_url", "image_url": {}}])}, "need a vision model"),
        ("SFT", {"messages": [{"role": "assistant", "tool_calls": [{"function": {}}]}]}, "needs a 'name'"),
        ("SFT", {"messages": USER + calling()}, r"drops the tool call 'find' of message 2 \(assistant\)"),
        ("KTO", {"prompt": USER, "completion": calling(), "label": True}, "drops the tool call"),
        ("Reward", PAIR | {"rejected": calling()}, "drops the tool call"),
        ("GRPO", {"prompt": USER + calling() + USER}, "drops the tool call"),
        ("RLOO", {"prompt": USER + calling() + USER}, "drops the tool call"),
        ("PPO", {"prompt": USER + calling() + USER}, "drops the tool call"),
        ("DPO", PAIR | {"chosen": turn("user", "a")}, "'chosen' has no turn of the assistant"),
        ("DPO", {"ask": "on a mat", "chosen": "cat", "rejected": "mat"}, "the text in 'ask' would go unread"),
    ],
)
def test_what_cannot_be_written_is_refused_before_the_first_step(kind, row, error):
    with pytest.raises(InputError, match=f"train_dataset, row 0: .*{error}"):
        make_trainer(kind, [row], "drops calls", **{"num_generations": 1} if kind == "PPO" else {})


@pytest.mark.slow
@pytest.mark.parametrize("streams", [False, True])
def test_the_nulls_that_arrow_adds_are_not_trained(streams):
    rows = [{"messages": USER + answer} for answer in (calling(a=1), calling(b="cat"), CAT)]
    table = datasets.Dataset.from_list(rows)
    assert table[0]["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"a": 1, "b": None}
    options = {"train_sampling_strategy": "sequential", "global_batch_size": 3}
    from_table = runs.outcome(make_trainer("SFT", table.to_iterable_dataset() if streams else table, **options))
    assert from_table.steps("loss") == runs.outcome(make_trainer("SFT", rows, **options)).steps("loss")


def test_a_null_that_the_user_wrote_is_trained():
    assert '{"a": null}' in decode(make_trainer("SFT", [{"messages": USER + calling(a=None)}]))[0]


def test_a_pair_that_differs_only_in_its_reasoning_stays_different():
    chosen, rejected = (turn("assistant", f"<think>\n{thought}\n</think>cat") for thought in ("sat", "ran"))
    trainer = make_trainer("DPO", [{"prompt": USER, "chosen": chosen, "rejected": rejected}], "cuts reasoning")
    assert decode(trainer) == [
        f"<|user|>the hills<|end|><|assistant|><think>\n«{thought}\n</think>cat<|end|>»" for thought in ("sat", "ran")
    ]


def test_text_that_a_template_would_cut_is_kept():
    content = "<think>a</think>the tag is </think>, see"
    trainer = make_trainer("SFT", [{"prompt": USER, "completion": turn("assistant", content)}], "cuts reasoning")
    assert decode(trainer) == ["<|user|>the hills<|end|><|assistant|><think>«a</think>the tag is </think>, see<|end|>»"]


def test_a_template_may_take_its_own_switch_out_of_a_text_but_nothing_else():
    def read(edit, text):
        options = {"chat_template": templates.template(content=f"{{{{ m.content{edit} }}}}")}
        return decode(make_trainer("GRPO", [{"prompt": turn("user", text), "chat_template_kwargs": options}]))

    assert read(".replace('/no_think', '')", "the /no_think cat") == ["<|user|>the  cat<|end|><|assistant|>"]
    with pytest.raises(InputError, match="drops the content 'the cat sat on a mat' of message 1"):
        read("[:12]", "the cat sat on a mat")


def test_tools_that_a_template_does_not_write_are_warned_of(caplog):
    runs.sft([{"messages": USER + CAT, "tools": [{"name": "find"}]}] * 2)
    assert sum("does not write a row's 'tools'" in message for message in caplog.messages) == 1


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
@pytest.mark.parametrize(
    ("quirk", "stops", "trained"),
    [
        ("never closes a turn", ["<|user|>", "<|tool|>"], "«cat<|user|>»"),
        ("closes each piece", ["<|over|>"], "«cat<|sep|><|over|>»"),
        ("has results inside the turn", ["<|wait|>"], "«cat<|end|>»"),
    ],
)
def test_the_token_that_ends_a_turn_is_trained_and_saved(kind, quirk, stops, trained):
    lora = {"peft_config": peft.LoraConfig(r=2)} if kind == "SFT" else {}
    trainer = make_trainer(kind, [PAIR | {"completion": CAT}], quirk, arguments=lora)
    assert decode(trainer)[0].endswith(trained)
    trainer.save_model()
    saved = transformers.GenerationConfig.from_pretrained("out").eos_token_id
    assert trainer.processing_class.convert_ids_to_tokens(saved) == ["<|end|>", *stops]


@pytest.mark.slow
def test_a_system_column_reaches_the_model_and_the_rewards():
    seen = []

    def reward(prompts, completions, **_):
        seen.extend(prompts)
        return runs.varied_reward(completions)

    trainer = make_trainer("GRPO", [{"prompt": USER, "system": "seven"}], arguments={"reward_funcs": reward})
    trainer.train()
    assert decode(trainer) == ["<|system|>seven<|end|><|user|>the hills<|end|><|assistant|>"]
    assert seen == [SYSTEM + USER] * 4


def test_a_prompt_that_a_reward_model_cannot_read_is_refused_before_the_first_step():
    reward_model = {
        "reward_funcs": templates.model(tiny.scorer),
        "reward_processing_classes": templates.tokenizer("drops the system"),
    }
    with pytest.raises(InputError, match=r"row 1: the reward model .* drops the content 'seven' of message 1"):
        make_trainer("GRPO", [{"prompt": USER}, {"prompt": SYSTEM + USER}], arguments=reward_model)


def test_a_reward_model_reads_a_completions_reasoning_and_warns_of_what_it_cannot_read(caplog):
    def scores(quirk, *completions):
        return RewardModel(templates.model(tiny.scorer), templates.tokenizer(quirk), 2, {})([USER] * 2, completions)

    thoughts = (turn("assistant", f"<think>{thought}</think>cat") for thought in ("sat", "ran"))
    assert len(set(scores("cuts reasoning", *thoughts))) == 2
    calls = ([{"content": "", **calling(a=number)[0]}] for number in (1, 2))
    assert len(scores("drops calls", *calls)) == 2
    assert sum("may not see all of a completion: the chat template drops" in text for text in caplog.messages) == 1
