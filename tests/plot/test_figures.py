import base64
import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex

import ebmjax as ebm
from ebmjax.plot.canvas import NEGATIVE
from tests import oracle

NAMES = ["<script>alert(1)</script>", r"$\nosuch{$", "\x1b[31m收入"]


@pytest.fixture(scope="module")
def table():
    return pd.DataFrame(oracle.draw_ising(3, 600, spread=1), columns=NAMES)


def test_a_negative_coupling_keeps_its_sign():
    fit = ebm.fit("ising", {"a": [0, 0, 1, 1], "b": [0, 1, 0, 1]}, counts=[10, 40, 40, 10])
    assert to_hex(ebm.plot.network(fit).axes[0].collections[0].get_colors()[0]) == NEGATIVE
    assert ebm.plot.heatmap(fit).axes[0].images[0].get_array()[0, 1] == pytest.approx(-2.772589)
    assert ebm.plot.intervals(fit).axes[0].collections[0].get_segments()[0][:, 0] == pytest.approx(fit.conf_int()[2])


def test_groups_share_a_layout_and_a_scale(table):
    result = ebm.compare_groups("ising", table, np.arange(600) % 2)
    axes = ebm.plot.network(result).axes
    assert [text.get_position() for text in axes[0].texts] == [text.get_position() for text in axes[1].texts]
    widths = np.concatenate([ax.collections[0].get_linewidths() for ax in axes])
    assert np.corrcoef(widths, np.sort(abs(result.estimates[:, 3:])).ravel())[0, 1] == pytest.approx(1)


@pytest.mark.parametrize("kind", ["png", "pdf", "svg"])
def test_names_are_never_math(table, kind, tmp_path):
    fit = ebm.fit("ising", table)
    for draw in (ebm.plot.network, ebm.plot.heatmap, ebm.plot.intervals):
        draw(fit, tmp_path / f"figure.{kind}")  # as math, the second name would not parse
        assert (tmp_path / f"figure.{kind}").stat().st_size > 2000


@pytest.mark.slow
def test_the_report_is_self_contained_and_escapes_names(table, tmp_path):
    fit = ebm.fit("ising", table, ebm.Lasso())
    more = [ebm.bootstrap(fit, resamples=3), ebm.stability(fit, fractions=[0.1, 0.2], resamples=2)]
    ebm.plot.report(fit, tmp_path / "page.html", *more)
    page, tags, texts, parser = (tmp_path / "page.html").read_text("utf-8"), [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(page)
    assert "script" not in tags
    assert {NAMES[0], *fit.notes} <= set(texts)
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    figures = [base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"), validate=True) for source in sources]
    assert len(figures) == 8
    assert not any(b"<script" in re.sub(rb"<!--.*?-->", b"", figure) for figure in figures)


@pytest.mark.filterwarnings("ignore::ebmjax.FitWarning")
def test_a_failed_fit_is_drawn_as_failed(tmp_path):
    fit = ebm.fit("ising", {"a": [0, 0, 1], "b": [0, 1, 0]}, counts=[10, 10, 10])
    figure = ebm.plot.network(fit)
    assert "UNBOUNDED" in figure.axes[0].get_title("center")
    assert "no estimate" in [text.get_text() for text in figure.legends[0].texts]
    ebm.plot.report(fit, tmp_path / "page.html")
    assert "no trustworthy optimum" in (tmp_path / "page.html").read_text("utf-8")
