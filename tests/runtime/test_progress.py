import io
import re
import sys
from types import SimpleNamespace

from ebmjax.runtime import progress


def test_a_log_is_told_the_time_left_at_the_pace_after_compilation(monkeypatch, capsys):
    clock = iter([0, 5, 65, 66, 80, 90])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    with progress.Progress(None) as display:
        for text, share in [("early", 0.1), ("fitting", 0.4), ("too soon", 0.5), ("next stage", 0.2), ("on", 0.6)]:
            display.update(text, share)
    lines = ["65 s  fitting; about 0:02:00 left", "80 s  next stage", "90 s  on; about 0:00:10 left"]
    assert capsys.readouterr().err.splitlines() == lines


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_a_bar_that_is_erased_and_shows_text_as_text(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with progress.Progress(True) as display:
        display.update("first", 0.25)
        display.update("[/bold] \x1b]0;title", 0.5)
    shown = terminal.getvalue()
    assert re.search(r"\[/bold\].*title; about 0:00:\d\d left", shown) and "\x1b]" not in shown
    assert shown.endswith("\x1b[2K") and sys.stderr is terminal
