import io
import re
import sys
import threading
from types import SimpleNamespace

import pytest

import ebmjax as ebm
from ebmjax.runtime import progress


def test_a_log_is_told_the_time_left_at_the_pace_after_compilation(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LOG_INTERVAL", 10)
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


@pytest.fixture
def every_update(monkeypatch):
    """Every update prints a line, and the display's thread prints none."""
    monkeypatch.setattr(progress, "_LOG_INTERVAL", 0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr(progress._Display, "_keep_showing", lambda *_: None)


def test_work_that_never_reports_is_shown_by_its_name(monkeypatch):
    printed = threading.Event()

    class Log(io.StringIO):
        def flush(self):
            printed.set()

    @progress.with_progress
    def one_long_call():
        return printed.wait(60)

    monkeypatch.setattr(progress, "_LOG_INTERVAL", 0.01)
    monkeypatch.setattr(sys, "stderr", log := Log())
    assert one_long_call() and re.match(r"\d+ s  one_long_call\n", log.getvalue())


def test_nested_work_shares_one_display_in_which_the_outermost_count_wins(every_update, capsys):
    with progress.Progress(None, "title") as outer:
        with progress.stage("inner"):
            pass
        outer.update("1 of 2", 0.5)
        with progress.stage("hidden") as inner:
            inner.update("hidden too", 0.9)
    assert capsys.readouterr().err.splitlines() == ["0 s  inner", *["0 s  1 of 2"] * 3]


@pytest.mark.parametrize("setting", [None, False])
def test_errors_that_are_read_later_follow_the_setting_of_their_fit(every_update, capsys, setting):
    fit = ebm.fit("ising", [[0, 0], [0, 1], [1, 0], [1, 1], [1, 1]], progress=setting)
    assert (fit.se > 0).all()
    shown = capsys.readouterr().err
    assert shown == "" if setting is False else "computing the scores' covariance" in shown


def test_a_score_counts_its_cases_unless_it_is_told_not_to(every_update, capsys):
    y = [[0.0], [1.0], [2.0], [1.0]]
    x = [[0, 0], [0, 1], [1, 0], [1, 1]]
    fit = ebm.fit(ebm.CRF(2, 1), x, y=y, l2=1, progress=False)
    silent = fit.score(x, y, kind="likelihood", progress=False)
    assert capsys.readouterr().err == ""
    assert (fit.score(x, y, kind="likelihood") == silent).all()
    assert "listing the states: 2 of 3 cases" in capsys.readouterr().err
