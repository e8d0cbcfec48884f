"""`abreast report`, on real runs' folders and on made-up long ones, and its page in a real browser."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from abreast import cli
from abreast.cli.report import Curve, EvenSample, summarize_runs
from abreast.trained import evaluate
from tests import runs, tiny

HOSTILE = '</script><!-- <img src=x onerror="document.title=1"><b id="made">&amp; ${x} $runs \u2028'
FAULT = {
    "version": 1,
    "time": "2030-01-01T00:00:00+00:00",
    "world_size": 2,
    "kind": "raised",
    "headline": "Rank 1 raised ValueError: <b id='made'>",
    "culprits": [1],
    "rows": [{"ranks": [0], "doing": "running"}, {"ranks": [1], "doing": "raised an exception", "line": "a.py:3"}],
    "last_agreed": None,
    "advice": "Fix it.",
}
BROWSER_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def run_report(*arguments):
    cli.main(["report", *arguments])


def write_log(folder, entries, tail=""):
    Path(folder).mkdir(parents=True)
    Path(folder, "metrics.jsonl").write_text("".join(json.dumps({"_format": 1, **e}) + "\n" for e in entries) + tail)
    return Path(folder)


def sample(text, reward=1.0):
    return {"row": 0, "prompt": text, "completion": text, "rewards": {text: reward}, "extra": {text: text}}


@pytest.fixture(scope="module")
def browser():
    api, chromium = pytest.importorskip("playwright.sync_api"), shutil.which("chromium")
    if chromium is None:
        pytest.skip("chromium is not on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS)


@pytest.fixture
def visit(browser):
    """Opens the report on some folders. It must load nothing else, and make no error."""
    page, requests, errors = browser.new_page(), [], []
    page.set_default_timeout(20_000)
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))

    def open_report(*folders):
        run_report(*map(str, folders), "-o", "pages/report.html")
        page.goto(Path("pages/report.html").absolute().as_uri())
        return page

    yield open_report
    page.close()
    assert (len(requests), errors) == (1, [])


@pytest.mark.slow
def test_real_runs_are_overlaid_with_their_times_and_completions(visit):
    evaluating = {"arguments": {"eval_dataset": tiny.prompts(2)}, "eval_strategy": "steps", "eval_steps": 2}
    runs.grpo(output_dir="runs/a", **evaluating).train()
    runs.grpo(output_dir="runs/b", seed=1).train()
    page, lines = visit("runs/a", "runs/b"), "[data-metric=reward] .line"
    assert page.locator("tbody tr").all_inner_texts()[1].split()[:4] == ["b", "finished", "3", "1"]
    assert (page.locator(lines).count(), page.locator(f"{lines}.evaluation").count()) == (3, 1)
    assert page.locator(".rank [data-phase=generate]").count() == 2

    first = json.loads(Path("runs/b/metrics.jsonl").read_text().splitlines()[0])
    page.get_by_label("a", exact=True).uncheck()
    assert page.locator(lines).count() == 1
    page.locator("[data-metric=reward] svg").hover(position={"x": 5, "y": 50})
    assert page.locator("[data-metric=reward] .tip").inner_text() == f"{first['reward']:.4g} step 1"
    page.locator(".batch input").fill("0")
    assert page.locator(".completion-text").all_text_contents() == [row["completion"] for row in first["_samples"]]
    page.locator("summary").click()
    page.locator("[data-metric=learning_rate]").wait_for()


@pytest.mark.slow
def test_what_a_model_wrote_stays_text(visit):
    folder = write_log("<i>", [{"step": 1, "loss": None, HOSTILE: 2, "__proto__": 1, "_samples": [sample(HOSTILE)]}])
    (folder / "fault-report.json").write_text(json.dumps(FAULT))
    page = visit(folder)
    page.locator("summary").click()
    assert page.locator(".charts.small figcaption").text_content() == HOSTILE
    assert page.locator(".completion-text, .prompt pre, dt").all_text_contents() == [HOSTILE] * 3
    assert FAULT["headline"] in page.locator(".fault pre").text_content()
    assert (page.title(), page.locator("#made, img").count()) == ("<i> · abreast report", 0)
    assert page.locator("[data-metric=loss] .gap").count() == 1
    assert page.locator("td").first.text_content() == "fault"


@pytest.mark.slow
def test_a_mark_on_the_curve_links_to_a_bad_steps_rows(visit):
    bad = {"step": 2, "cause": "a loss of 9", "rows": [{"place": "a.csv, line 4", "loss": None, "text": HOSTILE}]}
    closing = {"step": 4, "train_runtime": 1, "train_loss": 5, "reward": 0.5, "_bad_steps": [bad]}
    page = visit(write_log("out", [{"step": 1, "loss": 1}, {"step": 3, "loss": 9}, closing]))
    page.locator('[data-metric="loss"] a').click()
    assert page.locator(":target pre").text_content() == HOSTILE and "a.csv, line 4" in page.inner_text(":target")
    assert [chart.get_attribute("data-metric") for chart in page.locator(".chart").all()] == ["reward", "loss"]


def test_a_long_run_on_many_ranks_makes_a_small_page_that_names_the_slow_rank(visit):
    seconds = {"learn": [1 + (rank == 777) for rank in range(1024)], "wait": [rank != 777 for rank in range(1024)]}
    entries = [{"step": step, "loss": 1 / step, "_samples": [sample("word " * 50)]} for step in range(1, 20_001)]
    for entry in entries[999::1000]:
        entry["_seconds"] = seconds if entry["step"] > 5000 else {"learn": [3, 3]}
    page = visit(write_log("long", entries))
    assert Path("pages/report.html").stat().st_size < 150_000
    assert page.locator(".segment h3 small").all_inner_texts() == [
        "steps 1 to 5,000, on 2 ranks",
        "steps 5,001 to 20,000, on 1,024 ranks",
    ]
    assert page.locator(".rank").nth(2).inner_text().split("\n") == ["rank 777", "2 s, 0.0% waiting"]
    assert page.locator(".batch label").inner_text() == "step 20,000"


@pytest.mark.slow
def test_a_folder_of_the_last_release_opens(visit):
    shutil.copytree(Path(__file__).parents[1] / "checkpoint/formats/1", "old")
    Path("old/completions").mkdir()
    row = {**sample("a"), "format": 1, "step": 2, "completion": tiny.turn("assistant", "b"), "advantage": math.nan}
    Path("old/completions/completions_00002.jsonl").write_text(json.dumps(row) + "\n")
    Path("old/fault-report.txt").write_text("abreast.guard: Rank 1 died.")
    page = visit("old")
    assert page.locator("h2").all_inner_texts() == ["Faults", "Curves", "Completions"]
    assert page.locator("tbody tr").inner_text().split()[:4] == ["old", "fault", "2", "1.775"]
    assert page.locator(".completion-text").inner_text() == "assistant: b"


def test_an_evaluation_shows_its_scores_and_both_models_samples_as_text(visit):
    tiny.saved(tiny.model(seed=1), "run")
    rows, settings = [{"prompt": HOSTILE}, {"prompt": "the cat"}], {"num_generations": 2, "max_completion_length": 3}
    result = evaluate("run", rows, runs.varied_reward, base_model=tiny.saved(tiny.model(), "first"), **settings)
    page = visit("run")
    assert page.locator("h2").all_inner_texts() == ["Evaluations"]
    name, *cells = page.locator("#evaluations tbody tr").first.inner_text().split("\t")
    shown = [float(cell.split()[0]) for cell in cells]
    score = result.scores[name]
    assert shown == pytest.approx([score.model.mean, score.base.mean, score.difference.mean], rel=0.01)
    assert page.locator(".completion small").all_inner_texts() == ["run", "run", "first", "first"]
    assert (page.locator(".prompt pre").text_content(), page.locator("#made").count()) == (HOSTILE, 0)
    page.locator("#evaluations input").fill("1")
    assert page.locator(".prompt pre").text_content() == "the cat"


def test_a_curve_keeps_its_spikes_and_its_gaps():
    curve = Curve()
    for step in range(10_000):
        curve.add(step, {4321: 99.0, 7654: math.inf}.get(step, 1.0))
    summary = curve.summarize()
    assert (len(summary["points"]), max(point[3] for point in summary["points"]), summary["gaps"]) == (240, 99, [7654])


@pytest.mark.parametrize("total", [0, 1, 7, 8, 9, 1000])
def test_an_even_sample_is_evenly_spaced_and_has_both_ends(total):
    items = EvenSample(8, range(total)).items()
    assert min(total, 4) <= len(items) <= 8
    assert items == sorted({*range(0, total, items[1] if total > 1 else 1), *range(total)[-1:]})


def test_seconds_are_weighted_by_the_steps_behind_them():
    entries = [{"step": 3, "loss": 1, "_seconds": {"learn": [1, 2]}}, {"step": 4, "_seconds": {"wait": [4, 0]}}]
    (run,) = summarize_runs([write_log("a", entries)])
    assert run["segments"] == [{"ranks": 2, "first": 1, "last": 4, "seconds": {"learn": [0.75, 1.5], "wait": [1, 0]}}]


def test_a_half_written_last_line_is_ignored_and_a_damaged_one_is_named(capsys, caplog):
    write_log("a", [{"step": 1, "loss": 1}], tail='{"step": 2, "lo')
    run_report("a")
    assert (capsys.readouterr().out, caplog.text) == ("a/report.html\n", "")
    run_report(str(write_log("b", [{"step": 1, "loss": 1}], tail='\0\0\n[1]\n{"step": 2, "loss": 3}\n')), "a")
    assert "b/metrics.jsonl: left out 2 damaged lines, from line 2." in caplog.text
    assert '"points":[[1,1.0],[2,3.0]]' in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "missing is not a folder"),
        (["."], ". holds no log entry"),
        (["later"], "later/metrics.jsonl has format 2"),
        (["good", "-o", "good/metrics.jsonl"], "good/metrics.jsonl is refused"),
        (["good", "-o", "good/metrics.jsonl/a.html"], "File exists"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, capsys):
    write_log("later", [{"step": 1, "_format": 2}])
    write_log("good", [{"step": 1, "loss": 1}])
    with pytest.raises(SystemExit, match="2"):
        run_report(*arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_it_imports_nothing_slow():
    write_log("a", [{"step": 1, "loss": 1}])
    code = "import sys, abreast.cli; abreast.cli.main(['report', 'a']); print(*{'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "a/report.html\n\n"
