"""The same answers give the same numbers from every format."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import ebmjax as ebm
from tests.tables import build_table

ROWS = 90
STEPS = ["Never", "Rarely", "Sometimes", "Often", "Mostly", "Always"]
NO_ANSWERS = ["IAP", "NIU", "Not in universe", "Valid skip", "No opinion", "N/A", "Refused", "Don't know"]
BINARY = [("No", "Yes"), ("Absent", "Present"), ("Disagree", "Agree"), ("False", "True")]


def draw_item(rng, trait, is_binary):
    """An item's true states (−1 where missing), its stored codes, their labels, and its cells in a plain table."""
    size = 2 if is_binary else int(rng.integers(4, 7))
    ranks = np.argsort(np.argsort(trait + rng.normal(size=ROWS)))
    states = ranks * size // ROWS
    if is_binary:
        words = BINARY[rng.integers(len(BINARY))]
        codes = [(0, 1), (1, 2), (2, 1), (5, 1)][rng.integers(4)]
        cells = list(words)
        labels = dict(zip(codes, words, strict=True))
    else:
        if rng.random() < 0.5:
            empty = rng.integers(1, size - 1)
            states[states == empty] = empty + 1
        cells = codes = (rng.integers(2) + np.arange(size)).tolist()
        labelled = range(size) if rng.random() < 0.7 else [0, size - 1]
        labels = {codes[state]: STEPS[state] for state in labelled}
    no_answer_code = int(rng.choice([-1, max(codes) + 1, 98]))
    labels[no_answer_code] = NO_ANSWERS[rng.integers(len(NO_ANSWERS))]
    # The last two entries stand for a label that means no answer, and for a blank.
    choices = np.select([rng.random(ROWS) < 0.04, rng.random(ROWS) < 0.03], [-2, -1], states)
    stored = np.array([*codes, no_answer_code, np.nan])[choices]
    plain = np.array([*cells, labels[no_answer_code], None], object)[choices]
    return choices.clip(-1), stored, labels, plain


def write_survey(seed, is_binary, folder):
    """The true states of the complete rows, and the survey in each format."""
    rng = np.random.default_rng(seed)
    trait = rng.normal(size=ROWS)
    items = {name: draw_item(rng, trait, is_binary or name == "c") for name in "abc"}
    states, stored, labels, plain = ({name: item[part] for name, item in items.items()} for part in range(4))
    frame = pd.DataFrame(plain)
    frame.to_csv(folder / "t.csv", index=False)
    frame.to_excel(folder / "t.xlsx", index=False)
    frame.astype("string").rename_axis("respondent").set_axis(np.arange(ROWS) % 2).to_parquet(folder / "t.parquet")
    pyreadstat.write_sav(pd.DataFrame(stored), folder / "t.sav", variable_value_labels=labels)
    pyreadstat.write_dta(pd.DataFrame(stored), folder / "t.dta", variable_value_labels=labels)
    x = np.column_stack(list(states.values()))
    return x[(x >= 0).all(axis=1)], [frame, *sorted(folder.iterdir())]


@pytest.mark.parametrize("is_binary", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_every_format_gives_the_true_states(seed, is_binary, tmp_path):
    x, sources = write_survey(seed, is_binary, tmp_path)
    assert len(sources) == 6
    for source in sources:
        table = build_table(ebm.read_table(source), most_levels=2 if is_binary else 64, ordered=not is_binary)
        np.testing.assert_array_equal(table.x, x, str(source))
        assert table.coding.sizes == tuple(x.max(axis=0) + 1)
        assert not table.warnings


@pytest.mark.slow_except("ising")
@pytest.mark.parametrize("model", ["ising", "ordinal"])
def test_every_format_gives_the_same_fit_and_scores(model, tmp_path):
    x, sources = write_survey(0, model == "ising", tmp_path)
    expected = ebm.fit(model, x)
    for source in sources:
        fit = ebm.fit(model, source)
        assert fit.converged
        np.testing.assert_allclose([fit.theta, fit.se], [expected.theta, expected.se], atol=1e-6)
        scores = fit.score(source)
        np.testing.assert_allclose(scores[~np.isnan(scores)], expected.score(x), atol=1e-6)
