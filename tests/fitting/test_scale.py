"""Streams, checkpoints, errors without H, and float32."""

import gzip
import itertools
import sys

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import ebmjax as ebm
from ebmjax.engine.loops import HostLoop
from ebmjax.engine.sizes import check_covariance_size
from ebmjax.engine.sources import HostShares
from ebmjax.fitting import checkpoint
from ebmjax.runtime import memory
from tests import oracle

X = oracle.draw_ising(4, 1003).astype(np.int8)


@pytest.fixture(autouse=True)
def _small_pieces(set_limits):
    set_limits(
        piece_cells=1000, piece_bytes=4000, streamed_cells=100, block_bytes=4000, sampled_rows=20, sampled_cells=0
    )


def assert_same(one, other):
    assert (one.names, one.n, one.status, one.coding) == (other.names, other.n, other.status, other.coding)
    assert one.theta == pytest.approx(other.theta, abs=1e-8)
    assert one.cov == pytest.approx(other.cov, abs=1e-9, nan_ok=True)


@pytest.mark.slow_except("nodewise")
@pytest.mark.parametrize("estimator", ["pl", "nodewise"])
def test_a_mapped_array_is_used_in_place(tmp_path, estimator):
    np.save(tmp_path / "x.npy", X)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    fit = ebm.fit("ising", mapped, estimator)
    assert np.shares_memory(fit.recipe.problem.table.x, mapped)
    assert_same(fit, ebm.fit("ising", X, estimator))
    with pytest.raises(ebm.InputError, match="bootstrap needs the table in memory"):
        ebm.bootstrap(fit)


@pytest.mark.slow_except("design1")
@pytest.mark.parametrize("design", [{"clusters": "school", "counts": "n"}, {"lags": 3}])
def test_text_in_parts_with_labels_blanks_and_roles(tmp_path, design):
    rng = np.random.default_rng(1)
    table = pd.DataFrame(np.where(rng.random(X.shape) < 0.02, "", np.where(X, "yes", "no")), columns=list("abcd"))
    table.loc[:699, "d"] = "no"  # its other label comes late
    table = table.assign(w=rng.uniform(0, 3, 1003).round(1), t=rng.normal(size=1003), id=range(1003), same=1)
    roles = {"school": [f"s{i}" for i in rng.integers(0, 90, 1003)], "n": rng.integers(1, 4, 1003)}
    table = table.assign(**{name: values for name, values in roles.items() if name in design.values()})
    table[:600].to_csv(tmp_path / "part-2.csv", index=False, sep=";")
    (tmp_path / "part-10.csv").write_bytes(gzip.compress(table[600:].to_csv(index=False).encode()))
    table[:0].to_csv(tmp_path / "part-1.csv", index=False)
    options = {"weights": "w", "y": "t", **design}
    assert_same(ebm.fit("crf", ebm.stream(tmp_path), **options), ebm.fit("crf", table, **options))


@pytest.mark.parametrize(
    "x", [X.astype("S1"), X.astype(bool), 2.0 * X - 1, np.ma.array(X, mask=X.cumsum().reshape(-1, 4) % 9 == 0)]
)
def test_other_arrays_stream_as_they_read(x):
    assert_same(ebm.fit("ising", ebm.stream(x)), ebm.fit("ising", x))


def test_a_stream_has_the_empty_cells_of_all_its_rows():
    x = X.copy()
    x[:, 1] *= 1 - x[:, 0]
    x[:-1, 3] *= 1 - x[:-1, 2]
    x[-1, 2:] = 1  # the only such row, and not in the sample
    with pytest.warns(ebm.FitWarning):
        fit = ebm.fit("ising", ebm.stream(x), counts=np.ones(1003))
    assert fit.notes[-1] == "In the data, no row has x0 = 1 with x1 = 1."


def test_faults_in_a_stream_name_their_place(tmp_path):
    x = X.copy()
    x[900, 2] = 9
    with pytest.raises(ebm.InputError, match="first at row 900"):
        ebm.fit("ising", ebm.stream(x))
    (tmp_path / "a.csv").write_text("a,b\n0,1\n1,0\n")
    (tmp_path / "b.csv").write_text("b,a\n0,1\n1,1\n")
    with pytest.raises(ebm.InputError, match=r"b\.csv' are b, a"):
        ebm.fit("ising", ebm.stream(tmp_path / "*.csv"))
    with pytest.raises(ebm.InputError, match="typo"):
        ebm.stream([tmp_path / "a.csv", tmp_path / "typo.csv"])
    with pytest.raises(ebm.InputError, match="counts has 1,004 rows"):
        ebm.fit("ising", ebm.stream(X), counts=np.ones(1004))


@pytest.mark.slow_except("lbfgs")
@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "lbfgs"},
        {"estimator": "rm"},
        {"estimator": ebm.Lasso()},
        {"estimator": ebm.Lasso("nodewise")},
        {"estimator": "sml"},
        {"optimizer": optax.adam(0.02)},
    ],
    ids=["lbfgs", "two stages", "lasso", "nodewise lasso", "sml", "optax"],
)
def test_an_interrupted_fit_resumes_to_the_same_numbers(tmp_path, set_limits, options):
    unbroken = ebm.fit("ising", X, **options)
    set_limits(visit_seconds=0)  # or the clock would decide the number of visits
    visits = []

    def run(name, interrupted_at=None):
        class Counted(checkpoint.CheckpointFile):
            def keep(self, state):
                super().keep(state)
                visits.append(name)
                if len(visits) == interrupted_at:
                    raise KeyboardInterrupt

        with Counted(tmp_path / name, unbroken.recipe) as file:
            return unbroken.recipe.run(HostLoop(checkpoint=file))[0]

    whole = run("whole")
    total = len(visits)
    with pytest.raises(KeyboardInterrupt):
        run("broken", interrupted_at=total + 2 * total // 3)
    resumed = run("broken")
    assert len(visits) == 2 * total
    assert (resumed.theta.tolist(), resumed.steps) == (whole.theta.tolist(), whole.steps)
    assert whole.theta.tolist() == unbroken.theta.tolist()


@pytest.mark.parametrize("fetches", [1, 9])
def test_ctrl_c_while_a_block_is_fetched_stays_an_interrupt(monkeypatch, caplog, fetches):
    fetch = HostShares.piece
    calls = itertools.count(1)

    def interrupted(shares, device, start, length):
        if length > 1 and next(calls) == fetches:
            raise KeyboardInterrupt
        return fetch(shares, device, start, length)

    monkeypatch.setattr(HostShares, "piece", interrupted)
    if jax.default_backend() != "cpu":
        pytest.skip("An accelerator holds so small a table in its own memory.")
    with pytest.raises(KeyboardInterrupt):
        ebm.fit(ebm.Model(lambda p, x: -p @ x, np.zeros(4), [2] * 4), ebm.stream(X))
    assert not caplog.records


def test_a_checkpoint_belongs_to_one_fit(tmp_path):
    path = tmp_path / "state"
    with pytest.warns(ebm.FitWarning):
        ebm.fit("ising", X, checkpoint=path, max_steps=1)
    before = path.read_bytes()
    for data, options in [(X[::-1], {}), (X, {"l2": 1}), (X, {"estimator": "mpf"})]:
        with pytest.raises(ebm.InputError, match="checkpoint of another fit"):
            ebm.fit("ising", data, **options, checkpoint=path)
    assert path.read_bytes() == before
    assert (
        checkpoint.optimizer_text(optax.adam(0.1))
        == checkpoint.optimizer_text(optax.adam(0.1))
        != checkpoint.optimizer_text(optax.adam(0.2))
    )
    assert ebm.fit("ising", X, checkpoint=path).theta.tolist() == ebm.fit("ising", X).theta.tolist()


@pytest.mark.slow_except("options1")
@pytest.mark.parametrize(
    "options",
    [
        {"weights": 1 + np.arange(1003) % 3, "fixed": ["x1"], "l2": 3},
        {"clusters": np.arange(1003) // 7, "estimator": "nodewise"},
    ],
)
def test_errors_without_the_hessian(set_limits, options):
    exact = ebm.fit("ising", X, **options)
    exact_cov, expected = exact.cov, ebm.wald(exact, "x0:x1")
    set_limits(affordable_hessian_parameters=0, covariance_parameters=0)  # forming H is then an error
    fit = ebm.fit("ising", ebm.stream(X), **options, optimizer="lbfgs", covariance=False, tol=1e-6)
    matrix = np.random.default_rng(0).normal(size=(3, 10))
    assert ebm.contrasts(fit, matrix).cov == pytest.approx(matrix @ exact_cov @ matrix.T, rel=1e-4, abs=1e-6)
    found = ebm.wald(fit, "x0:x1")
    assert found.statistic == pytest.approx(expected.statistic, rel=1e-3)
    assert found.p == pytest.approx(expected.p, rel=0.01)  # without H, a unit's leverage is its share of the rows


@pytest.mark.slow
def test_a_contrast_that_the_data_leave_open_has_no_error(set_limits):
    model = ebm.Model(lambda p, x: -(p[0] + p[1]) * x[0] - p[2] * x[1], np.zeros(3), [2, 2])
    set_limits(affordable_hessian_parameters=0, covariance_parameters=0)
    fit = ebm.fit(model, X[:, :2], optimizer="lbfgs", covariance=False)
    se = ebm.contrasts(fit, [[1, 0, 0], [1, 1, 0]]).se
    assert se == pytest.approx([np.nan, (1003 * X[:, 0].var()) ** -0.5], rel=1e-3, nan_ok=True)


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
def test_programs_are_released_before_the_memory_maps_run_out(monkeypatch, set_limits):
    cleared = []
    monkeypatch.setattr(memory.jax, "clear_caches", lambda: cleared.append(True))
    for share, count in [(1, 0), (1e-6, 1)]:
        set_limits(memory_map_share=share)
        ebm.fit("ising", X)
        assert len(cleared) == count


def test_what_cannot_fit_in_memory_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "host_capacity", lambda: 10**9)
    with pytest.raises(ebm.InputError, match=r"needs about 5\.6 GB of memory, and there are 1\.0 GB"):
        check_covariance_size(10_000)


@pytest.mark.slow_except("rochdale-pl")
@pytest.mark.parametrize("estimator", ["pl", "rm", "ml"])
@pytest.mark.parametrize("name", ["rochdale", "lsat7", "adhd"])
def test_float32_is_within_a_hundredth_of_an_error(shared, name, estimator):
    reference = pd.read_csv(shared / "reference" / f"{name}_ising.csv")
    path = shared / "data" / f"{name.replace('adhd', 'adhd_items')}.csv"
    fit = ebm.fit("ising", path, estimator, counts="count" if name == "rochdale" else None, dtype="float32")
    se = reference[f"{estimator}_se"].to_numpy()
    assert abs((fit.theta - reference[estimator].to_numpy()) / se).max() < 0.01
    assert abs(fit.se / se - 1).max() < 0.01
