import csv
import gzip
import io
import json
import re
import time
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from abreast import InputError
from abreast.data import files, rows
from abreast.data.columns import STANDARD_COLUMNS
from abreast.data.files import MAX_JSON_DEPTH
from abreast.data.rows import MAX_ROW_CHARS

CSV = 'prompt,completion\n"Café, s\'il vous plaît",007\n"Say ""no""\nagain",NA\nThe sky is, blue\n'
ROWS = [
    {"prompt": "Café, s'il vous plaît", "completion": "007"},
    {"prompt": 'Say "no"\nagain', "completion": "NA"},
    {"prompt": "The sky is", "completion": " blue"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(name, content, encoding=None):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(files.read_rows(Path(name), files.ReadOptions(encoding, STANDARD_COLUMNS)))


def table(rows, header=("prompt", "completion"), **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([header, *(row.values() for row in rows)])
    return out.getvalue()


@pytest.mark.parametrize(("name", "text"), [("a.csv", CSV), ("a.jsonl", JSONL)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_change_nothing(name, text, encoding, line_end):
    assert read(name, re.sub("\n(?!again)", line_end, text).encode(encoding)) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        *(table(ROWS, delimiter=separator) for separator in ";\t|"),
        table(ROWS, quoting=csv.QUOTE_ALL),
        table(ROWS, ("Prompt ", " COMPLETION")),
        table([{"index": n, **row} for n, row in enumerate(ROWS)], ("", "prompt", "completion")),
        table([{**row, "": ""} for row in ROWS], ("prompt", "completion", "")) + ",,\n,,\n",
        "Spring report,\n,\n" + CSV,
        "Messages\n" + CSV,
        "Spring report, final\n" + CSV,
        "Author,Kim\n" + CSV,
        "# Exported: May 1, 2024\n# By: it's \"us\n" + CSV,
        "sep=;\n" + table(ROWS, delimiter=";"),
        f"```csv\n{CSV}```\n",
        CSV.replace("NA\n", "NA\n\n   \n\ufeffprompt,completion\n").rstrip("\n"),
        'prompt | completion\n"Café, s\'il vous plaît"| 007  \n"Say ""no""\nagain"| NA\nThe sky is   | " blue"\n',
        'prompt, completion\n"Café, s\'il vous plaît", 007\n"Say ""no""\nagain", NA\nThe sky is, " blue"\n',
        'prompt, completion\n"Café, s\'il vous plaît","007"\n"Say ""no""\nagain", NA\nThe sky is," blue"\n',
    ],
)
def test_a_table_as_people_save_it(text):
    assert read("a.CSV", text) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        json.dumps({"version": 1, "data": ROWS}),
        "\n\n".join(json.dumps(row, indent=2) for row in ROWS),
        JSONL.replace("\n", ",\n  \n"),
    ],
)
def test_json_as_people_save_it(text):
    assert read("a.json", text) == read("a.jsonl.gz", gzip.compress(text.encode())) == ROWS


def test_quotations_and_commas_stay_where_a_file_has_no_quoting():
    assert read("a.tsv", 'prompt\tcompletion\n"No," he said\t5" wide\n') == [
        {"prompt": '"No," he said', "completion": '5" wide'}
    ]
    texts = ["One, text, two; three", "Four, five"]
    assert read("a.csv", f'text\n{texts[0]}\n"{texts[1]}"\n') == [{"text": text} for text in texts]


def test_a_text_file_has_a_row_on_each_line():
    result = read("a.txt", "  one \r\n\r\ntwo\u2028too")
    assert [(row.place, row["text"]) for row in result] == [
        ("a.txt, line 1", "  one"),
        ("a.txt, line 3", "two\u2028too"),
    ]


def test_a_row_knows_the_line_that_it_starts_on(caplog):
    assert [row.place for row in read("a.csv", "Title\n\n" + CSV)] == [f"a.csv, line {n}" for n in (4, 5, 7)]
    assert "the header is in line 3. Left out: 1 line above it" in caplog.text
    assert [row.place for row in read("a.json", json.dumps(ROWS, indent=1))] == [
        f"a.json, line {n}" for n in (2, 6, 10)
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Сегодня хорошая погода", "cp1251"),
        ("今天天气很好", "gbk"),
        ("こんにちは", "shift_jis"),
        ("Zażółć gęślą", "cp1250"),
    ],
)
def test_another_encoding_is_not_guessed_at_but_can_be_named(text, encoding):
    content = (f"one\n{text}\n" * 5).encode(encoding)
    with pytest.raises(InputError, match=r"a\.txt is not in UTF-8.*--dataset_encoding"):
        read("a.txt", content)
    with pytest.raises(InputError, match=r"a\.txt, line 2: it is not in utf-8"):
        read("a.txt", content, "utf-8")
    assert read("a.txt", content, encoding)[1] == {"text": text}


@pytest.mark.parametrize("encoding", ["utf-32-le", "utf-32-be", "utf-16-be", "latin-1"])
def test_an_encoding_that_is_named_is_obeyed(encoding):
    text = "ÿþ and Ã©"  # in Latin-1, these are UTF-16's mark and a letter in UTF-8
    assert read("a.txt", text.encode(encoding), encoding) == [{"text": text}]


def test_a_named_encoding_that_needs_a_mark_says_so():
    with pytest.raises(InputError, match=r"a\.txt is not in utf-16: .*BOM"):
        read("a.txt", "text".encode("utf-16-le"), "utf-16")


@pytest.mark.parametrize("text", ["1\u00d72", "°C\n°C", "√2 ≈ 1.41", "a\x01b"])
def test_utf_8_is_read_as_such_however_odd_it_looks(text, caplog):
    assert "\n".join(row["text"] for row in read("a.txt", f"{text}\n")) == text
    assert not caplog.text


def test_a_guessed_encoding_gets_a_warning_with_an_excerpt(caplog):
    read("a.csv", CSV.encode("cp1252"))
    assert "a.csv: it is read as cp1252, which gives" in caplog.text
    assert "Café" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_the_sample_of_a_large_file_may_end_inside_a_character(encoding, monkeypatch):
    for size in range(32, 96, 4):
        monkeypatch.setattr(files, "_DETECTION_BYTES", size)
        assert read("a.txt", ("é漢😀 !\n" * 30).encode(encoding)) == [{"text": "é漢😀 !"}] * 30


def test_what_follows_the_sample_must_be_in_its_encoding(monkeypatch):
    monkeypatch.setattr(files, "_DETECTION_BYTES", 64)
    with pytest.raises(InputError, match=r"line 41: it is not in utf-8.*--dataset_encoding"):
        read("a.txt", ("one\n" * 40 + "déjà vu").encode("cp1252"))


@pytest.mark.parametrize(
    ("cell", "warning"),
    [
        ("    return 1 ", "a.csv, line 2: a cell has spaces at both ends"),
        ("one\r\ntwo", "a.csv, line 2: a cell holds a carriage return"),
        (unicodedata.normalize("NFD", "déjà"), "a.csv, line 2: accents are stored apart"),
    ],
)
def test_an_odd_cell_is_kept_with_one_warning(cell, warning, caplog):
    written = [{"prompt": "a", "completion": cell}] * 2
    assert read("a.csv", table(written)) == written
    assert [warning in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("header", ["prompt,completion", "prompt, completion", "prompt , completion"])
def test_a_quoted_cell_is_exact_under_any_header(header):
    result = read("a.csv", f'{header}\n"def ""f"": ", "    return 1 "\n')
    assert result == [{"prompt": 'def "f": ', "completion": "    return 1 "}]


def test_a_code_fence_is_a_row_unless_it_closes_one_above_the_header():
    expected = [{"text": text} for text in ("```", "a", "```")]
    assert read("a.csv", "text\n```\na\n```\n") == read("a.csv", "```csv\ntext\n```\na\n```\n```\n\n") == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "a.csv has no rows"),
        ("a.csv", "prompt,completion\n", "a.csv has no rows"),
        ("a.csv", CSV + "one, two, three\n", "line 6: the row has 3 cells, and the header 2"),
        ("a.csv", CSV + "one\n", "line 6: the row has 1 cell"),
        ("a.csv", CSV + '"one,two\nthree,four\n', "line 6: a quote opens"),
        ("a.csv", CSV + '"No" he said,two\n', "line 6: a cell goes on after its closing quote"),
        ("a.csv", "prompt,Prompt\na,b\n", "line 1: two columns are named 'prompt'"),
        ("a.jsonl", JSONL + "{'text': 1}\n" + JSONL, "line 4: it is not JSON"),
        ("a.jsonl", JSONL + '{"text": "a"\n' + JSONL, "line 4: it is not JSON. .* in line 5"),
        ("a.jsonl", JSONL + '{"text": "a', "line 4: it is not JSON. Unterminated"),
        ("a.jsonl", JSONL + '"text"\n', "line 4: it holds 'text', where an object is needed"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "line 1: the key 'text' is there twice"),
        ("a.json", "\n[" + JSONL, "line 2: the list that starts here has no end"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "rows under 'train' and 'test'"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_a_broken_file_is_named_with_its_line(name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start", "more"),
    [("a.jsonl", '\n{"text": "', "x"), ("a.txt", "\n", "x"), ("a.csv", 'text,id\n"', "x" * 999 + "\n")],
    ids=["jsonl", "txt", "csv"],
)
def test_a_row_past_the_limit_is_refused_quickly(name, start, more):
    started = time.process_time()
    with pytest.raises(InputError, match="line 2: the row has over 16,777,216 characters"):
        read(name, start + more * (2 * MAX_ROW_CHARS // len(more)))
    assert time.process_time() - started < 3


@pytest.mark.slow
def test_a_list_on_one_line_may_be_longer_than_a_row():
    row = {"text": "x" * 2**20}
    assert read("a.json", json.dumps([row] * 17)) == [row] * 17


def test_nesting_has_a_limit():
    def nested(levels):
        return '{"a":' * levels + "1" + "}" * levels

    assert read("a.jsonl", nested(MAX_JSON_DEPTH)) == [json.loads(nested(MAX_JSON_DEPTH))]
    for levels in (MAX_JSON_DEPTH + 1, 10**6):
        with pytest.raises(InputError, match="line 1: it is nested over 32 levels"):
            read("a.jsonl", nested(levels))


FRAGMENTS = [*"ab0é漢😀 ,;|\t\n\r\"'\\{[#\u00d7\u0301\u2028", "\r\n", ", ", "    ", "```", "text", "input", "NA"]
cells = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=6).map("".join)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
HEADERS = [("prompt", "completion"), ("text",), ("id", "chosen", "rejected"), ("q", "a")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@pytest.mark.slow
@settings(max_examples=400)
@given(st.data(), st.sampled_from(HEADERS), st.sampled_from(",;\t|"), st.booleans(), encodings)
def test_what_a_csv_writer_wrote_is_read_back(folder, data, header, separator, quote_all, encoding):
    rows = st.tuples(*[cells] * len(header)).map(lambda row: dict(zip(header, row, strict=True)))
    # White space alone, outside quotes, is a blank line.
    rows = rows.filter(lambda row: quote_all or "".join(row.values()).strip())
    written = data.draw(st.lists(rows, min_size=1, max_size=5))
    quoting = csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
    text = table(written, header, delimiter=separator, quoting=quoting)
    assert read(folder / "a.csv", text.encode(encoding)) == written


@pytest.mark.slow
@given(st.lists(st.fixed_dictionaries({"text": cells | st.text()}), min_size=1), st.booleans(), encodings)
def test_what_a_json_writer_wrote_is_read_back(folder, written, escaped, encoding):
    text = "".join(json.dumps(row, ensure_ascii=escaped) + "\r\n" for row in written)
    assert read(folder / "a.jsonl.gz", gzip.compress(text.encode(encoding))) == written


values = st.recursive(
    st.none() | st.booleans() | st.integers() | cells, lambda v: st.lists(v) | st.dictionaries(cells, v)
)


@pytest.mark.slow
@given(st.lists(st.fixed_dictionaries({"text": values}), min_size=1, max_size=4), st.booleans(), st.integers(0, 60))
def test_json_is_read_back_wherever_a_block_ends(folder, written, escaped, early):
    text = " " * (2**16 - early) + json.dumps(written, ensure_ascii=escaped, indent=0)
    assert read(folder / "a.json", text) == written


@given(st.sampled_from([("a.csv", CSV), ("a.jsonl", JSONL)]), st.integers(0, 160), st.binary(max_size=4))
def test_damage_gives_rows_or_an_error_that_names_the_file(folder, sample, at, noise):
    name, content = folder / sample[0], sample[1].encode()
    try:
        places = [row.place for row in read(name, content[:at] + noise + content[at + 1 :])]
    except InputError as error:
        places = [str(error)]
    assert places
    assert all(place.startswith(str(name)) for place in places)


@given(st.sets(st.integers(0, 9)))
def test_a_split_keeps_every_row_once_and_in_order(folder, test_indices):
    dataset = rows.spool(read(folder / "a.txt", "\n".join("0123456789")))
    train, test = ([int(row["text"]) for row in part] for part in dataset.split(test_indices))
    assert (train, test) == ([n for n in range(10) if n not in test_indices], sorted(test_indices))


def test_a_large_file_is_spooled_to_disk(monkeypatch):
    monkeypatch.setattr(rows, "_MAX_SPOOL_BYTES_IN_MEMORY", 10)
    dataset = rows.spool(read("a.csv", CSV))
    assert [dataset[2], dataset[0], dataset[1].place] == [ROWS[2], ROWS[0], "a.csv, line 3"]


def test_rows_may_be_spaced_under_a_header_that_is_not():
    assert read("a.csv", 'prompt,completion\n"a", "b, c"\nd, "e"\n') == [
        {"prompt": "a", "completion": "b, c"},
        {"prompt": "d", "completion": "e"},
    ]


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("q,a\nWhich file holds it?,text\n", {"q": "Which file holds it?", "a": "text"}),
        ("q, a\nWhat is NLP input?, text\n", {"q": "What is NLP input?", "a": "text"}),
        ("q, a\nWhat is NLP input?,text\n", {"q": "What is NLP input?", "a": "text"}),
        ("q, a\nprose, text\n", {"q": "prose", "a": "text"}),
        ('q,a\n"Fill in:\ninput,output\n",b\n', {"q": "Fill in:\ninput,output\n", "a": "b"}),
        ("q,a\nup,down\nhot,cold\nwet,dry\ninput,output\n", {"q": "up", "a": "down"}),
        ("word\none\ntwo\nthree\ntext\nfour\n", {"word": "one"}),
        ("text\nsome;input\nmore\n", {"text": "some;input"}),
        ("Messages\nid;text\n1;a\n", {"id": "1", "text": "a"}),
        ("Spring report, final\nid,text\n1,a\n", {"id": "1", "text": "a"}),
        ("Author,Kim\n\nid,text\n1,a\n", {"id": "1", "text": "a"}),
        ("Exported,2024-05-01\nid,text\n1,a\n", {"id": "1", "text": "a"}),
        ("# By us, today\nq,a\n1,b\n", {"q": "1", "a": "b"}),
    ],
)
def test_the_header_is_told_from_titles_and_from_rows_that_hold_a_columns_name(text, first):
    assert read("a.csv", text)[0] == first
