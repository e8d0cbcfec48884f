"""Tables with one turn on each line, and the hints for tables whose columns are not the standard ones."""

import csv
import re
from pathlib import Path

import datasets
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from abreast import InputError
from abreast.cli.data import load_splits
from tests import runs, tiny
from tests.cli.command import logged, parse, run, workplace, write_jsonl  # noqa: F401
from tests.tiny import turn

TABLE = """conversation_id,speaker,text,topic,time
7,Customer,Hello,cats,9:00
8,Human,Who?,,9:01
7,Agent:,Good day,cats,9:02
8,bot,Me,hills,9:03
"""
FIRST, SECOND = turn("user", "Hello") + turn("assistant", "Good day"), turn("user", "Who?") + turn("assistant", "Me")
GROUPED = "--dataset_name a.csv --group_by conversation_id"


def load(flags, table=TABLE, method="sft"):
    Path("a.csv").write_text(table)
    return list(load_splits(parse(f"{method} {flags}")).train)


def test_lines_become_conversations_and_keep_the_columns_that_they_agree_on():
    rows = load(GROUPED)
    assert rows == [
        {"conversation_id": "7", "topic": "cats", "time": None, "messages": FIRST},
        {"conversation_id": "8", "topic": "hills", "time": None, "messages": SECOND},
    ]
    assert rows[1].place == "a.csv, line 3 (conversation '8')"


def test_a_method_that_samples_gets_the_conversation_before_its_last_answer():
    row = load(f"{GROUPED} --reward exact_match_reward --columns solution=topic", method="grpo")[0]
    assert (row["prompt"], row["solution"]) == (FIRST[:1], "cats")


def test_columns_and_speakers_may_have_any_names():
    table = "Our chats\n\nNr.;Who;Said\n1;Ali;Hello\n1;Kim Lee;Good day\n"
    flags = "--dataset_name a.csv --group_by Nr. --columns role=who,content=said --speakers 'kim lee=assistant,*=user'"
    assert [row["messages"] for row in load(flags, table)] == [FIRST]


def test_a_line_may_hold_a_call_and_a_weight():
    calls = '"[{""name"": ""add"", ""arguments"": {}}]"'
    table = f"conversation_id,role,content,tool_calls,weight\n1,user,Hello,,\n1,assistant,,{calls},0\n"
    answer = load(GROUPED, table)[0]["messages"][1]
    assert (answer["tool_calls"], answer["weight"]) == ([{"name": "add", "arguments": {}}], 0)


def test_each_file_counts_its_own_conversations_and_a_mixture_groups_only_the_part_that_asks():
    lines = [{"chat": 1, **message} for message in FIRST]
    for name in ("parts/a.parquet", "parts/b.parquet"):
        datasets.Dataset.from_list(lines).to_parquet(name)
    write_jsonl("whole.jsonl", [{"messages": SECOND}])
    Path("run.yaml").write_text("datasets: [{path: parts, group_by: chat}, {path: whole.jsonl}]")
    assert [row["messages"] for row in load("--config run.yaml")] == [FIRST, FIRST, SECOND]


conversations = st.lists(
    st.lists(
        st.fixed_dictionaries(
            {"role": st.sampled_from(["user", "assistant"]), "content": st.text('a ,"\n', min_size=1)}
        ),
        min_size=1,
        max_size=4,
    ),
    min_size=1,
    max_size=4,
)


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(conversations, st.randoms(), st.booleans())
def test_conversations_that_were_written_line_by_line_are_read_back(written, random, streaming):
    conversation_ids = [number for number, messages in enumerate(written) for _ in messages]
    if not streaming:
        random.shuffle(conversation_ids)
    remaining = [iter(messages) for messages in written]
    lines = [{"id": index, **next(remaining[index])} for index in conversation_ids]
    with Path("b.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["id", "role", "content"])
        writer.writeheader()
        writer.writerows(lines)
    rows = load(f"--dataset_name b.csv --group_by id --dataset_streaming {streaming}")
    assert [row["messages"] for row in rows] == [written[index] for index in dict.fromkeys(conversation_ids)]


@pytest.mark.parametrize(
    ("flags", "table", "message"),
    [
        (GROUPED, TABLE.replace("bot", "Kim"), "line 5: the speaker 'Kim' has no role. Add --speakers Kim=ROLE"),
        (GROUPED, TABLE.replace("8,bot", ",bot"), "line 5: 'conversation_id' is empty"),
        (GROUPED, TABLE.replace(",Me,", ",,"), "line 5: field 'text' is empty"),
        (GROUPED, TABLE.replace("speaker", "who"), "needs each turn's role. .* --columns role=COLUMN"),
        (GROUPED, "conversation_id,turn,role,text\n1,2,bot,a\n1,1,user,b\n", "line 3: 'turn' goes back from 2 to 1"),
        (f"{GROUPED} --dataset_streaming", TABLE, "line 4: conversation '7' goes on after another's lines"),
        (f"{GROUPED} --speakers assistant=Kim", TABLE, "--speakers gives 'assistant' the role 'Kim'"),
        ("--dataset_name a.csv --group_by conversation", TABLE, "Did you mean 'conversation_id'"),
        ("--dataset_name a.csv --speakers Kim=user", TABLE, "no effect without --group_by"),
        ("--dataset_name a.csv", TABLE.replace("text", "utterance"), "add --group_by conversation_id$"),
    ],
    ids=lambda value: value[:25],
)
def test_what_cannot_be_grouped_is_explained(flags, table, message):
    with pytest.raises(InputError, match=message):
        load(flags, table)


@pytest.mark.parametrize("streaming", ["false", "true"])
@pytest.mark.parametrize(("table", "hints"), [(TABLE, 1), ("id,author,text\n1,Ali,a\n2,Kim,b\n", 0)], ids=["1", "0"])
def test_lines_that_look_like_turns_get_a_hint(table, hints, streaming, caplog):
    load(f"--dataset_name a.csv --dataset_streaming {streaming}", f"Title\n{table}")
    assert caplog.text.count("add --group_by conversation_id") == hints
    assert caplog.text.count("the header is in line 2") == 1


@pytest.mark.slow
def test_a_conversation_with_a_bad_line_can_be_skipped(caplog):
    Path("a.csv").write_text(TABLE.replace("Hello", ""))
    run(f"sft {GROUPED} --skip_bad_rows --max_steps 1")
    assert "a.csv, line 2: field 'text' is empty" in caplog.text
    assert len(logged("loss")) == 1


@pytest.mark.slow
def test_the_documented_script_gives_the_same_run_as_the_command():
    lines = [
        f"{number},{speaker},{row[side][0]['content']}\n"
        for number, row in enumerate(tiny.answers(5))
        for speaker, side in (("customer", "prompt"), ("agent", "completion"))
    ]
    Path("chats.csv").write_text("conversation_id,speaker,text\n" + "".join(lines))
    run("sft --dataset_name chats.csv --group_by conversation_id --global_batch_size 8")
    page, names = (Path(__file__).parents[2] / "docs/files.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert logged("loss") == pytest.approx(runs.outcome(runs.sft(names["rows"], output_dir="script")).steps("loss"))


@pytest.mark.parametrize(
    ("method", "table", "suggestion"),
    [
        (
            "sft",
            "Ticket ID,Customer message,Agent reply\nT-1,Help,Yes",
            "prompt=customer_message,completion=agent_reply",
        ),
        ("sft", "answer,date,question\n7,2024-05-01,Sum?", "prompt=question,completion=answer"),
        ("sft", "code,english,french\nX1,Good day,Bonne nuit", "prompt=english,completion=french"),
        ("sft", "id,body\n1,Good day", "prompt=body,completion=COLUMN"),
        ("dpo", "prompt,bad answer,good answer\nWhy?,No,So", "chosen=good_answer,rejected=bad_answer"),
        ("dpo", "question,left,right\nWhy is it so?,No,So", "chosen=left,rejected=right"),
        ("sft", "Q (en),$(A)\nWhy?,So", "'prompt=q_(en),completion=$(a)'"),
    ],
)
def test_the_hint_proposes_the_columns_that_hold_the_text(method, table, suggestion):
    with pytest.raises(InputError, match=f"--columns {re.escape(suggestion)}$"):
        load("--dataset_name a.csv", table, method)
