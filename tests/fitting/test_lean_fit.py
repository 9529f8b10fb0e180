"""The route of a protein's fit, which keeps few vectors of the parameters' size, on alignments of a small size."""

import jax
import numpy as np
import pytest
from scipy.special import softmax

import ebmjax as ebm
from ebmjax.engine.objective import Objective
from ebmjax.engine.rows import Rows
from ebmjax.engine.solvers.lbfgs import LBFGS
from ebmjax.estimators.estimator import NAMED
from ebmjax.estimators.row import Row
from ebmjax.estimators.row_function import Criterion
from ebmjax.fitting.preconditioning import CentredPreconditioner
from ebmjax.models.builtin import base
from ebmjax.runtime import memory
from ebmjax.runtime.memory import host_capacity

LETTERS = "-ACDEFGHIKLMNPQRSTVWY"


def family(sequences, columns):
    rng = np.random.default_rng(0)
    inherited = rng.integers(1, 21, (5, columns))[rng.integers(0, 5, sequences)]
    x = np.where(rng.random(inherited.shape) < 0.5, inherited, rng.integers(0, 21, inherited.shape))
    return x, ["".join(LETTERS[state] for state in row) for row in x]


@pytest.fixture
def as_if_long(set_limits):
    set_limits(compiled_start_parameters=0, large_model_parameters=0, packed_history_parameters=0)
    yield
    jax.clear_caches()  # A program keeps the limits that it read.


@pytest.mark.slow_except("200")
@pytest.mark.parametrize("sequences", [200, 1800])  # The second has enough rows for its features to be whitened.
def test_the_gradient_in_numpy_vanishes_at_the_estimate(as_if_long, sequences):
    x, letters = family(sequences, 20)
    result = ebm.contacts(letters, l2=4, counts=np.ones(sequences), tol=0.05)
    fit = result.fit
    assert (fit.status, fit.settings["dtype"]) == ("converged", "float32")
    z = np.eye(21)[x]
    couplings = fit.model.coupling_matrix(fit.params)
    residuals = (
        softmax(fit.model.field_matrix(fit.params) + np.einsum("ijab,njb->nia", couplings, z, optimize=True), 2) - z
    )
    one_way = np.einsum("nia,njb->ijab", residuals, z, optimize=True)
    gradient = (one_way + one_way.transpose(1, 0, 3, 2) + 8 * couplings)[np.triu_indices(20, 1)]
    assert np.linalg.norm(gradient) < 0.003 * np.linalg.norm(8 * fit.params.couplings)


def test_a_result_keeps_no_wide_vector_but_its_estimate(as_if_long):
    fit = ebm.contacts(family(200, 20)[1], l2=4, counts=np.ones(200), tol=1.0).fit
    problem = fit.recipe.problem
    holders = [fit, problem, fit.model.definition, fit.model.definition.places]
    arrays = [each for holder in holders for each in jax.tree.leaves(list(vars(holder).values()))]
    wide = [each for each in arrays if isinstance(each, np.ndarray) and each.nbytes > 4 * fit.model.size]
    # Zeros that were never written take no memory.
    assert [each is fit.theta for each in wide if each.any()] == [True]
    assert {"design", "tables", "edges", "ridge"}.isdisjoint(name for holder in holders for name in vars(holder))
    assert fit.l2.tolist() == [0.01] * 420 + [4] * (fit.model.size - 420)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "l2_fields"), [(1e12, 0.01), (1, 1e4)])
def test_the_default_fit_reaches_the_optimum_under_vast_counts_or_a_stiff_penalty_on_fields(count, l2_fields):
    rng = np.random.default_rng(0)
    x = rng.choice(4, (300, 6), p=[0.7, 0.2, 0.07, 0.03])
    x[:200, 1] = x[:200, 0]
    letters = ["".join("ACGU"[state] for state in row) for row in x]
    options = {"alphabet": "ACGU", "counts": np.full(300, count), "l2": count, "l2_fields": l2_fields}
    fit = ebm.contacts(letters, **options).fit
    exact = ebm.contacts(letters, tol=1e-3 * count**0.5, dtype="float64", **options).fit
    assert fit.converged
    assert fit.objective == pytest.approx(exact.objective, rel=1e-3)


@pytest.mark.slow
def test_what_a_result_has_no_memory_for_is_refused(as_if_long, set_limits, monkeypatch):
    letters = family(200, 20)[1]
    result = ebm.contacts(letters, l2=4, counts=np.ones(200), tol=1.0)
    fit = result.fit
    set_limits(listed_parameters=1000)
    monkeypatch.setattr(memory, "host_capacity", lambda: 50 * fit.model.size)
    assert len(fit.summary(notes=False).splitlines()) < 40
    assert len(result.to_frame()) == 190
    for start, call in {
        "Naming": lambda: fit.to_frame(se=False),
        "A summary that lists": lambda: fit.summary(full=True),
        "Solving for contrasts": lambda: fit.errors.of_contrasts(np.eye(1, fit.model.size)),
        "Sampling a model": lambda: result.sample(2),
        "A check of 20 columns": lambda: result.check(letters, letters),
    }.items():
        with pytest.raises(ebm.InputError, match=f"{start}.* needs about"):
            call()


@pytest.mark.slow
def test_a_checkpoint_resumes_with_its_packed_history(as_if_long, tmp_path):
    letters = family(200, 20)[1]
    with pytest.warns(ebm.FitWarning, match="Not converged"):
        ebm.contacts(letters, max_steps=3, checkpoint=tmp_path / "state")
    resumed = ebm.contacts(letters, checkpoint=tmp_path / "state")
    assert "Resumed from a checkpoint." in resumed.notes
    assert resumed.fit.theta.tolist() == ebm.contacts(letters).fit.theta.tolist()


@pytest.mark.slow
def test_a_tolerance_that_float32_cannot_reach_gets_float64():
    fit = ebm.contacts(family(100, 3)[1], tol=1e-7).fit
    assert (fit.status, fit.settings["dtype"]) == ("converged", "float64")


@pytest.mark.slow
@pytest.mark.skipif(host_capacity() < 20e9, reason="the model's untouched zeros take 18 GB of address space")
def test_a_step_is_traced_for_more_parameters_than_int32_counts(monkeypatch):
    monkeypatch.setattr(base, "host_capacity", lambda: 2**40)
    model = ebm.Potts([21] * 3200, gauge="full")
    assert model.size == 3200 * 21 + 3200 * 3199 // 2 * 441 > 2**31
    assert model.definition.parameter_name(model.size - 1) == "x3198=20:x3199=20"

    def step(theta, free, x, weight):
        rows = Rows(Row(x, None), weight, weight)
        solver = LBFGS(1.0, basis=CentredPreconditioner(model, rows, theta, theta, free, len(x)).basis())
        return solver.step(Objective(Criterion(model, NAMED["pl"]), rows, theta, free), solver.init(theta))

    shapes = [((model.size,), "f"), ((model.size,), bool), ((64, 3200), "int8"), ((64,), "f")]
    state = jax.eval_shape(step, *(jax.ShapeDtypeStruct(*each) for each in shapes))
    assert state.direction.shape == state.memory.steps.shape[1:] == (model.size,)


@pytest.mark.slow
def test_a_deep_alignments_default_fit_settles_its_rare_letters():
    rng = np.random.default_rng(0)
    x = np.stack([rng.choice(5, 100_000, p=shares) for shares in rng.dirichlet(np.full(5, 0.15), 8)], axis=1)
    x[:, 1::3] = np.where(rng.random((100_000, 3)) < 0.7, (x[:, ::3] + 3) % 5, x[:, 1::3])
    rows, counts = np.unique(x, axis=0, return_counts=True)
    letters = ["".join("-ACGU"[state] for state in row) for row in rows]
    default, exact = (ebm.contacts(letters, counts=counts, tol=tol).score_mutations() for tol in (None, 1e-3))
    assert abs(default - exact).max() < 1
