import numpy as np
import pandas as pd
import pytest

import ebmjax as ebm
from ebmjax.data.building import build_table
from ebmjax.data.spec import ModelNeeds, TableSpec
from ebmjax.io.stream_coding import build_streamed_table
from ebmjax.runtime.devices import Processes
from tests import oracle

X = oracle.draw_ising(4, 9000).astype(np.int8)
OTHER = oracle.draw_ising(4, 9000, spread=1).astype(np.int8)
LAZY = {"optimizer": "lbfgs", "covariance": False}


@pytest.fixture(scope="module")
def errors():
    return ebm.fit("ising", X).se


@pytest.mark.parametrize("other", [OTHER, OTHER[:10]], ids=["as long", "shorter"])
def test_errors_from_an_overwritten_file_are_refused(tmp_path, errors, other):
    np.save(tmp_path / "x.npy", X)
    fit = ebm.fit("ising", ebm.stream(tmp_path / "x.npy"), **LAZY)
    np.save(tmp_path / "x.npy", other)
    for ask in (lambda: fit.se, lambda: fit.J, lambda: ebm.wald(fit, "couplings"), lambda: fit.save(tmp_path / "f")):
        with pytest.raises(ebm.InputError, match="has changed since it was fitted"):
            ask()
    np.save(tmp_path / "x.npy", X)
    assert fit.se == pytest.approx(errors, rel=1e-4)


@pytest.mark.slow_except("pl")
@pytest.mark.parametrize("estimator", ["pl", "nodewise"])
def test_errors_from_an_array_changed_in_place_are_refused_unless_they_were_read_before(estimator):
    x = X.copy()
    unread, read = (ebm.fit("ising", ebm.stream(x), estimator) for _ in range(2))
    before = read.summary()
    x[-1, -1] ^= 1
    with pytest.raises(ebm.InputError, match="has changed since it was fitted"):
        unread.se  # noqa: B018
    assert read.summary() == before


def test_a_table_that_was_copied_is_untouched_by_a_change(tmp_path, errors):
    x, wide, counts = X.copy(), X.astype(float), np.ones(len(X))
    pd.DataFrame(X, columns=list("abcd")).to_csv(tmp_path / "x.csv", index=False)
    sources = (x, ebm.stream(wide), ebm.stream(tmp_path / "x.csv"))
    fits = [ebm.fit("ising", source, counts=counts, **LAZY) for source in sources]
    x[:], wide[:], counts[:] = OTHER, OTHER, 7
    (tmp_path / "x.csv").write_text("a,b,c,d\n")
    for fit in fits:
        assert fit.se == pytest.approx(errors, rel=1e-4)


@pytest.mark.parametrize("dropping", [False, True])
@pytest.mark.parametrize("counts", [None, "n"])
def test_a_stream_gives_the_design_of_all_its_rows_as_a_table_does(tmp_path, set_limits, dropping, counts):
    frame = pd.DataFrame(X[:200], columns=list("abcd")).astype(object)
    frame = frame.assign(school=np.arange(200) // 10, region=np.arange(200) // 50, n=np.arange(200) % 3 + 1, w=1)
    if dropping:
        frame.loc[:9, "w"] = 0
        frame.loc[60:69, "a"] = None
        frame.loc[61, "school"] = None
    frame.to_csv(tmp_path / "x.csv", index=False)
    set_limits(piece_bytes=700)
    spec = TableSpec(columns=list("abcd"), clusters="school", strata="region", weights="w", counts=counts)
    in_memory = build_table(ebm.read_table(tmp_path / "x.csv"), spec, ModelNeeds())
    streamed = build_streamed_table(ebm.stream(tmp_path / "x.csv"), spec, ModelNeeds(), Processes())
    assert streamed.dependence.sampled.tolist() == [5, 5, 5, 5]  # with the schools that have no row left
    for name in ("clusters", "strata", "sampled"):
        np.testing.assert_array_equal(getattr(streamed.dependence, name), getattr(in_memory.dependence, name))
    np.testing.assert_array_equal(streamed.positions, in_memory.positions)
    np.testing.assert_array_equal(streamed.counts, in_memory.counts)


def test_several_processes_refuse_to_stream_a_design():
    with pytest.raises(ebm.InputError, match="need all the rows in each process"):
        build_streamed_table(ebm.stream(X), TableSpec(small_sample=True), ModelNeeds(), Processes(0, 2))
