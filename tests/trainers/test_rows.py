"""Rows in the forms that people have train what they say, and the model learns to stop."""

import datasets
import peft
import pytest
import transformers

from abreast import InputError
from abreast.rollout.reward_model import RewardModel
from tests import runs, tiny
from tests.data import templates
from tests.tiny import turn

ASKED, CAT, MAT = turn("user", "the hills"), turn("assistant", "cat"), turn("assistant", "mat")
SYSTEM = turn("system", "seven")
PAIR = {"prompt": ASKED, "chosen": CAT, "rejected": MAT}
TEXTS = {"prompt": "the hills", "chosen": " cat", "rejected": " mat"}
OPENAI = {"input": {"messages": ASKED}, "preferred_output": CAT, "non_preferred_output": MAT}


def calling(name="find", **arguments):
    return [{"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}]


def trainer(kind, data, quirk="plain", **config):
    arguments = {"processing_class": templates.tokenizer(quirk), **config.pop("arguments", {})}
    model = templates.model(tiny.scorer if kind == "Reward" else tiny.model)
    if kind in ("GRPO", "RLOO", "PPO"):
        return runs.grpo(data, model, arguments, kind=kind, **config)
    return runs.trainer(kind, data, model, arguments, **{"max_steps": 1, **config})


def shown(made):
    """Each sequence's text, with its trained tokens in brackets."""
    found = []
    for item in made._feed("train_dataset", made.train_dataset).items:
        for sequence in (item,) if hasattr(item, "tokens") else getattr(item, "sequences", item):
            trained = set(getattr(sequence, "places", ()))
            words = [made.processing_class.decode([token]) for token in sequence.tokens]
            marked = (f"«{word}»" if place - 1 in trained else word for place, word in enumerate(words))
            found.append("".join(marked).replace("»«", ""))
    return found


@pytest.mark.parametrize("kind", ["DPO", "KTO", "Reward"])
@pytest.mark.parametrize(
    ("row", "meant"),
    [
        (OPENAI, PAIR),
        (PAIR | {"prompt": "the hills"}, PAIR),
        (PAIR | {"chosen": "cat", "rejected": "mat"}, PAIR),
        (PAIR | {"chosen": CAT[0], "rejected": {"from": "gpt", "value": "mat"}}, PAIR),
        (PAIR | {"chosen": ASKED + CAT, "rejected": ASKED + MAT}, PAIR),
        (PAIR | {"chosen": SYSTEM + ASKED + CAT, "rejected": SYSTEM + ASKED + MAT}, PAIR | {"prompt": SYSTEM + ASKED}),
        ({"prompt": SYSTEM + ASKED, "chosen": ASKED + CAT, "rejected": MAT}, PAIR | {"prompt": SYSTEM + ASKED}),
        (PAIR | {"prompt": None, "question": "the hills", "system": "seven"}, PAIR | {"prompt": SYSTEM + ASKED}),
        (PAIR | {"prompt": None, "conversations": [{"from": "human", "value": "the hills"}]}, PAIR),
        (PAIR | {"prompt": SYSTEM + ASKED, "system": "green"}, PAIR | {"prompt": SYSTEM + ASKED}),
        (TEXTS | {"chosen": "the hills cat", "rejected": "the hills mat"}, TEXTS),
        (TEXTS | {"prompt": None, "question": "a", "system": "see"}, TEXTS | {"prompt": "see\n\na\n\n"}),
        ({"question": "the hills", "chosen": "the hills cat", "rejected": "the hills mat"}, TEXTS),
    ],
)
def test_a_pair_in_another_form_trains_what_it_means(kind, row, meant):
    assert shown(trainer(kind, [row])) == shown(trainer(kind, [meant]))


@pytest.mark.parametrize(
    ("row", "text"),
    [
        (
            {"prompt": "a", "completion": CAT, "system": "see"},
            "<|system|>see<|end|><|user|>a<|end|><|assistant|>«cat<|end|>»",
        ),
        ({"prompt": ASKED, "completion": ASKED + CAT}, "<|user|>the hills<|end|><|assistant|>«cat<|end|>»"),
        ({"messages": CAT, "system": "see"}, "<|system|>«see<|end|><|assistant|>cat<|end|>»"),
        ({"messages": CAT, "system": float("nan")}, "<|assistant|>«cat<|end|>»"),
        (
            {"messages": [*ASKED, CAT[0] | {"weight": 0}, *ASKED, {"from": "gpt", "value": "mat", "weight": 1}]},
            "<|user|>«the hills<|end|><|assistant|>»cat<|end|>«<|user|>the hills<|end|><|assistant|>mat<|end|>»",
        ),
        (
            {
                "prompt": ASKED,
                "completion": [
                    {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]},
                    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "ran"}]},
                ],
            },
            '<|user|>the hills<|end|><|assistant|>«<call>f {"a": 1}</call><|end|><|tool|>ran<|end|>»',
        ),
    ],
)
def test_an_example_in_another_form_trains_what_it_means(row, text):
    assert shown(trainer("SFT", [row])) == [text]


@pytest.mark.parametrize(
    ("kind", "row", "said"),
    [
        ("SFT", {"messages": [CAT[0] | {"weight": 0.5}]}, r"'messages\[0\].weight' holds 0.5"),
        ("SFT", {"messages": turn("user", [{"type": "image_url", "image_url": {}}])}, "trains on text only"),
        ("SFT", {"messages": [{"role": "assistant", "tool_calls": [{"function": {}}]}]}, "needs a 'name'"),
        ("SFT", {"messages": ASKED + calling()}, r"drops the tool call 'find' of message 2 \(assistant\)"),
        ("KTO", {"prompt": ASKED, "completion": calling(), "label": True}, "drops the tool call"),
        ("Reward", PAIR | {"rejected": calling()}, "drops the tool call"),
        ("GRPO", {"prompt": ASKED + calling() + ASKED}, "drops the tool call"),
        ("RLOO", {"prompt": ASKED + calling() + ASKED}, "drops the tool call"),
        ("PPO", {"prompt": ASKED + calling() + ASKED}, "drops the tool call"),
        ("DPO", PAIR | {"chosen": turn("user", "a")}, "'chosen' has no turn of the assistant"),
        ("DPO", {"ask": "on a mat", "chosen": "cat", "rejected": "mat"}, "the text in 'ask' would go unread"),
    ],
)
def test_what_cannot_be_written_is_refused_before_the_first_step(kind, row, said):
    with pytest.raises(InputError, match=f"train_dataset, row 0: .*{said}"):
        trainer(kind, [row], "drops calls", **{"num_generations": 1} if kind == "PPO" else {})


@pytest.mark.parametrize("streams", [False, True])
def test_the_nulls_that_arrow_adds_are_not_trained(streams):
    rows = [{"messages": ASKED + one} for one in (calling(a=1), calling(b="cat"), CAT)]
    table = datasets.Dataset.from_list(rows)
    assert table[0]["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"a": 1, "b": None}
    options = {"train_sampling_strategy": "sequential", "global_batch_size": 3}
    got = runs.outcome(trainer("SFT", table.to_iterable_dataset() if streams else table, **options))
    assert got.steps("loss") == runs.outcome(trainer("SFT", rows, **options)).steps("loss")


def test_a_null_that_the_user_wrote_is_trained():
    assert '{"a": null}' in shown(trainer("SFT", [{"messages": ASKED + calling(a=None)}]))[0]


def test_a_pair_that_differs_only_in_its_reasoning_stays_different():
    chosen, rejected = (turn("assistant", f"<think>\n{thought}\n</think>cat") for thought in ("sat", "ran"))
    assert shown(trainer("DPO", [{"prompt": ASKED, "chosen": chosen, "rejected": rejected}], "cuts reasoning")) == [
        f"<|user|>the hills<|end|><|assistant|><think>\n«{thought}\n</think>cat<|end|>»" for thought in ("sat", "ran")
    ]


def test_text_that_a_template_would_cut_is_kept():
    said = "<think>a</think>the tag is </think>, see"
    assert shown(trainer("SFT", [{"prompt": ASKED, "completion": turn("assistant", said)}], "cuts reasoning")) == [
        "<|user|>the hills<|end|><|assistant|><think>«a</think>the tag is </think>, see<|end|>»"
    ]


def test_a_template_may_take_its_own_switch_out_of_a_text_but_nothing_else():
    def read(edit, text):
        options = {"chat_template": templates.template(content=f"{{{{ m.content{edit} }}}}")}
        return shown(trainer("GRPO", [{"prompt": turn("user", text), "chat_template_kwargs": options}]))

    assert read(".replace('/no_think', '')", "the /no_think cat") == ["<|user|>the  cat<|end|><|assistant|>"]
    with pytest.raises(InputError, match="drops the content 'the cat sat on a mat' of message 1"):
        read("[:12]", "the cat sat on a mat")


def test_tools_that_a_template_does_not_write_are_warned_of(caplog):
    runs.sft([{"messages": ASKED + CAT, "tools": [{"name": "find"}]}] * 2)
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
    made = trainer(kind, [PAIR | {"completion": CAT}], quirk, arguments=lora)
    assert shown(made)[0].endswith(trained)
    made.save_model()
    saved = transformers.GenerationConfig.from_pretrained("out").eos_token_id
    assert made.processing_class.convert_ids_to_tokens(saved) == ["<|end|>", *stops]


def test_a_system_column_reaches_the_model_and_the_rewards():
    seen = []

    def reward(prompts, completions, **_):
        seen.extend(prompts)
        return runs.varied_reward(completions)

    made = trainer("GRPO", [{"prompt": ASKED, "system": "seven"}], arguments={"reward_funcs": reward})
    made.train()
    assert shown(made) == ["<|system|>seven<|end|><|user|>the hills<|end|><|assistant|>"]
    assert seen == [SYSTEM + ASKED] * 4


def test_a_prompt_that_a_reward_model_cannot_read_is_refused_before_the_first_step():
    judge = {
        "reward_funcs": templates.model(tiny.scorer),
        "reward_processing_classes": templates.tokenizer("drops the system"),
    }
    with pytest.raises(InputError, match=r"row 1: the reward model .* drops the content 'seven' of message 1"):
        trainer("GRPO", [{"prompt": ASKED}, {"prompt": SYSTEM + ASKED}], arguments=judge)


def test_a_reward_model_reads_a_completions_reasoning_and_says_what_it_cannot_read(caplog):
    def scores(quirk, *completions):
        return RewardModel(templates.model(tiny.scorer), templates.tokenizer(quirk), 2, {})([ASKED] * 2, completions)

    thoughts = (turn("assistant", f"<think>{thought}</think>cat") for thought in ("sat", "ran"))
    assert len(set(scores("cuts reasoning", *thoughts))) == 2
    calls = ([{"content": "", **calling(a=number)[0]}] for number in (1, 2))
    assert len(scores("drops calls", *calls)) == 2
    assert sum("may not see all of a completion: the chat template drops" in text for text in caplog.messages) == 1
