"""A table's pandas labels are kept, and those that do not match are refused."""

import numpy as np
import pandas as pd
import pytest

import ebmjax as ebm


def test_a_mapping_of_series_keeps_its_row_labels():
    labels = {"a": pd.Series([0, 1, 1, 0]), "b": pd.Series([0, 1, 0, 1])}
    with pytest.raises(ebm.InputError, match="different row labels"):
        ebm.fit("crf", labels, y=pd.Series([0.3, 0.1, 0.4, 0.2]).sort_values())


def test_the_counts_of_an_alignment_cannot_go_by_label(tmp_path):
    (tmp_path / "family.fasta").write_text(">one\nACGU\n>two\nAGGU\n")
    with pytest.raises(ebm.InputError, match="pandas labels"):
        ebm.contacts(tmp_path / "family.fasta", counts=pd.Series({"two": 1.0, "one": 2.0}))


def test_a_stream_keeps_the_names_of_its_covariates():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, (200, 2))
    y = pd.DataFrame(rng.normal(size=(200, 2)), columns=["u", "v"])
    fit = ebm.fit("crf", ebm.stream(x), y=y)
    np.testing.assert_array_equal(fit.score(x, y[["v", "u"]]), fit.score(x, y.to_numpy()))
