"""The lines and the progress bar that rank 0 prints."""

import re

import pytest

from tests import runs
from tests.callbacks.test_metrics_log import crash_at


def test_off_a_terminal_each_entry_is_a_plain_line(capsys):
    runs.grpo(max_steps=2, disable_tqdm=False).train()
    first, second, _ = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"step 1/2  reward [\d.]+  [\d,.]+ tokens/s  0:\d\d:\d\d left  loss [ -~]+", first)
    assert second.startswith("step 2/2  reward") and "left" not in second


def test_on_a_terminal_a_bar_follows_every_step(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with pytest.raises(MemoryError):
        runs.sft(arguments=crash_at(3), max_steps=4, logging_steps=10, disable_tqdm=False).train()
    output = capsys.readouterr().out
    assert re.search(r"━.* step 2/4  loss [\d.]+  [\d,.]+ tokens/s  0:\d\d:\d\d left", output)
    assert "\x1b[?25h" in output  # the cursor is back
