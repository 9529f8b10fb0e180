"""Questions that a fit's covariance answers: Wald tests, the delta method and information criteria."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import InputError, listing, unknown
from ..estimators import transfers
from ..fitting import Estimates, Fit
from ..inference.known import Known
from ..models.tracing.calling import call_detached
from ..notes import Topic, about
from ..pandas_labels import has_labels, in_order, is_pandas, without_labels
from ..results.estimates import heading_of, interval_centres, taken_as_zero
from ..results.parameter_names import places
from ..runtime.memory import check_memory
from ..runtime.precision import precision, working_dtype
from .joint_tests import HypothesisTest, joint_test

_CAVEATS = (
    Topic.FEW_CLUSTERS,
    Topic.RARE_ANSWERS_IN_CLUSTERS,
    Topic.FEW_DATA,
    Topic.LASSO_SELECTION,
    Topic.RIDGE,
    Topic.SERIAL_DEPENDENCE,
    Topic.INCONSISTENT_ESTIMATOR,
)


def caveats(fit: Estimates) -> tuple[str, ...]:
    """The notes that limit what the errors mean."""
    return tuple(about(fit.notes, *_CAVEATS))


def _check(fit: Any, function: str) -> None:
    if not isinstance(fit, Estimates):
        raise InputError(f"{function} takes a result that has estimates and a covariance, not a {type(fit).__name__}.")


def _span(fit: Estimates, name: Any) -> range:
    if isinstance(fit, Fit):
        return range(len(fit.theta))[places(fit.model, name, "the hypothesis")]
    if name not in fit.names:
        raise unknown("parameter", name, fit.names)
    return range(i := fit.names.index(name), i + 1)


def _coefficients_in_order(fit: Estimates, item: Any) -> Any:
    """A Series or DataFrame of coefficients as an array over all the parameters. A Series of names is a list."""
    if is_pandas(item) and item.ndim == 1 and all(isinstance(name, str) for name in item):
        return list(item)
    return in_order(item, fit.names, "The hypothesis", fill=0)


def _values_in_order(fit: Estimates, hypothesis: Any, matrix: np.ndarray, value: Any) -> Any:
    """A Series of values, by the labels of the hypothesis's rows, or else by the names that `contrasts` gives them."""
    if not is_pandas(value) or value.ndim == 2:
        return without_labels(value, "value")
    if is_pandas(hypothesis) and hypothesis.ndim == 2 and has_labels(hypothesis.index):
        return in_order(value, list(map(str, hypothesis.index)), "value")
    return in_order(value, [_written(fit, row) for row in matrix], "value")


def contrast_matrix(fit: Estimates, hypothesis: Any) -> np.ndarray:
    hypothesis = _coefficients_in_order(fit, hypothesis)
    if isinstance(hypothesis, list | tuple):
        hypothesis = [_coefficients_in_order(fit, item) for item in hypothesis]
    size, items = len(fit.theta), [hypothesis] if isinstance(hypothesis, str | Mapping) else hypothesis
    try:
        if not all(isinstance(item, str | Mapping) for item in items):
            matrix = np.atleast_2d(np.asarray(hypothesis, float))
        else:
            rows: list[np.ndarray] = []
            for item in items:
                for terms in ({i: 1} for i in _span(fit, item)) if isinstance(item, str) else [item]:
                    check_memory(32 * size * len(rows), "This many contrasts", "Ask for fewer at once.")
                    rows.append(np.zeros(size))
                    for name, coefficient in terms.items():
                        rows[-1][name if isinstance(item, str) else _span(fit, name)] += coefficient
            matrix = np.array(rows)
    except (TypeError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        matrix = np.zeros(0)
    if matrix.ndim != 2 or matrix.shape[1] != size or not np.isfinite(matrix).all() or not matrix.any(axis=1).all():
        raise InputError(
            "A hypothesis is parameters' names, mappings such as {'a:b': 1, 'a:c': -1}, or a matrix with "
            f"{size} columns and no row of zeros."
        )
    return matrix


def _uncertainty(fit: Estimates, matrix: np.ndarray) -> Known:
    return fit.errors.of_contrasts(matrix).without(np.any((matrix != 0) & taken_as_zero(fit), axis=1))


def contrasts(fit: Estimates, hypothesis: Any) -> Estimates:
    """Chosen parameters or linear combinations R·θ̂, with their covariance. `hypothesis` gives R, as for `wald`.

    Where H is costly, it solves H·u = r by conjugate gradients and never forms H, so it serves a million parameters.

    >>> import ebmjax as ebm
    >>> fit = ebm.fit("ising", {"a": [0, 0, 1, 1], "b": [0, 1, 0, 1]}, counts=[40, 10, 10, 40])
    >>> found = ebm.contrasts(fit, ["a:b", {"a": 1, "b": -1}])
    >>> found.names, found.se.round(4).tolist()
    (('a:b', 'a − b'), [0.5, 0.4472])
    """
    _check(fit, "contrasts")
    matrix, notes = contrast_matrix(fit, hypothesis), list(caveats(fit))
    names = [_written(fit, row) for row in matrix]
    errors = _uncertainty(fit, matrix)
    if (blind := np.isnan(errors.variances)).any():
        notes.append(f"No standard error for {listing(np.array(names)[blind])}: the fit does not determine it.")
    heading = ("Contrasts", *heading_of(fit)[:2])
    return Estimates(
        theta=matrix @ fit.theta,
        notes=tuple(notes),
        _names=tuple(names),
        _heading=heading,
        errors=errors,
    )


def _written(fit: Estimates, row: np.ndarray) -> str:
    places = np.flatnonzero(row)
    terms = (f"{'−+'[int(row[i] > 0)]} {f'{abs(row[i]):g}·' * int(abs(row[i]) != 1)}{fit.names[i]}" for i in places[:6])
    return " ".join(terms).removeprefix("+ ") + " …" * (len(places) > 6)


def wald(fit: Estimates, hypothesis: Any, value: Any = 0) -> HypothesisTest:
    """Test that R·θ = `value`, by (Rθ̂ − value)ᵀ(R·cov·Rᵀ)⁻¹(Rθ̂ − value), on as many `df` as the rank of R.

    With under ten degrees of freedom for each restriction, the covariance is too noisy to invert. Rao and Scott's
    statistic then takes the place of Wald's, and a note says so.

    `hypothesis` gives the rows of R: a parameter's name, a whole leaf's such as `couplings`, a mapping from names to
    coefficients, a list of any of those, or the matrix itself. A Series, or a DataFrame's columns, go by name. For a
    nonlinear hypothesis, test the result of `delta`.

    >>> import ebmjax as ebm
    >>> fit = ebm.fit("ising", ebm.rochdale(), counts="count")
    >>> ebm.wald(fit, "couplings").df, round(ebm.wald(fit, {"EconActive:Child": 1, "EconActive:Asian": -1}).p, 2)
    (28, 0.23)
    """
    _check(fit, "wald")
    matrix = contrast_matrix(fit, hypothesis)
    value = _values_in_order(fit, hypothesis, matrix, value)
    if (
        np.size(value) not in (1, len(matrix))
        or np.asarray(value).dtype.kind not in "iuf"
        or not np.isfinite(value).all()
    ):
        raise InputError(f"value must be one finite number, or one for each of the {len(matrix)} restrictions.")
    from scipy.linalg import qr

    gap, lengths = matrix @ interval_centres(fit) - np.ravel(value), np.linalg.norm(matrix, axis=1)
    used = matrix[:, matrix.any(axis=0)]
    triangle, order = qr(used.T / lengths, mode="r", pivoting=True)
    own = order[: np.sum(abs(triangle.diagonal()) > 1e-9)]
    if len(own) < len(matrix) and not np.allclose(used @ np.linalg.lstsq(used[own], gap[own])[0], gap, atol=1e-8):
        raise InputError("The restrictions contradict each other. Check value.")
    errors = _uncertainty(fit, matrix[own])
    if (lacking := np.flatnonzero(matrix[own[np.isnan(errors.variances)]].any(axis=0))).size:
        raise InputError(
            f"{listing(fit.names[i] for i in lacking)} cannot be tested, having no standard error. See the fit's notes."
        )
    found = joint_test(gap[own], errors)
    if math.isnan(found.p):
        raise InputError(
            f"These {len(own)} restrictions have a singular covariance: some involve fixed parameters alone, or follow "
            "from the others. Test fewer at once."
        )
    return found._replace(notes=(*caveats(fit), *found.notes))


def flat_statistic(fit: Estimates, function: Any, by_name: bool) -> tuple[list[str], Callable[[Any], Any]]:
    """The names of a function's outputs, and the function from θ to them as a vector."""
    if not callable(function):
        raise InputError(f"The statistic must be a function of the parameters, not {function!r}.")

    def call(theta: Any) -> Any:
        named = by_name or not isinstance(fit, Fit)
        result = function(_ByName(fit, theta) if named else fit.model.unflatten(theta))  # type: ignore[attr-defined]
        return dict(result.items()) if hasattr(result, "iloc") and result.ndim == 1 else result

    with precision(working_dtype(None)):
        example = call(np.array(fit.theta))
    leaves = example if isinstance(example, Mapping) else {"value": example}
    names = []
    for key, leaf in leaves.items():
        try:
            shape = np.asarray(leaf, float).shape
        except (TypeError, ValueError):
            raise InputError("The function must return a number, an array, or a mapping from names to those.") from None
        names += [f"{key}[{','.join(map(str, index))}]" if index else str(key) for index in np.ndindex(shape)]

    def flat(theta: Any) -> Any:
        result, xp = call(theta), theta.__array_namespace__()
        parts = [result[key] for key in leaves] if isinstance(example, Mapping) else [result]
        return xp.concatenate([xp.ravel(xp.asarray(part, dtype=theta.dtype)) for part in parts])

    return names, flat


class _ByName(Mapping[str, Any]):
    def __init__(self, fit: Estimates, theta: Any) -> None:
        self._fit, self._theta = fit, theta

    def __getitem__(self, name: str) -> Any:
        span = _span(self._fit, name)
        return self._theta[span.start] if len(span) == 1 else self._theta[span.start : span.stop]

    def __iter__(self) -> Any:
        return iter(self._fit.names)

    def __len__(self) -> int:
        return len(self._theta)


def delta(fit: Estimates, function: Callable[[Any], Any], *, by_name: bool = False) -> Estimates:
    """A JAX function of the parameters, with the covariance G·cov·Gᵀ from its Jacobian G.

    The function takes the model's pytree, or with `by_name` a mapping from each parameter's name. A latent model's
    always takes the mapping. It returns a number, an array, or a mapping from names to those.

    >>> import ebmjax as ebm, jax.numpy as jnp
    >>> fit = ebm.fit("ising", {"a": [0, 0, 1, 1], "b": [0, 1, 0, 1]}, counts=[40, 10, 10, 40])
    >>> ratio = ebm.delta(fit, lambda p: {"odds ratio": jnp.exp(p["a:b"])}, by_name=True)
    >>> ratio.names, ratio.theta.round(3).tolist(), ratio.se.round(3).tolist()
    (('odds ratio',), [16.0], [8.0])
    """
    _check(fit, "delta")
    names, flat = flat_statistic(fit, function, by_name)
    with precision(working_dtype(None)):
        centre = jnp.asarray(interval_centres(fit))
        try:
            value = np.asarray(call_detached(flat, jnp.asarray(fit.theta)), float)
            debiased = np.asarray(call_detached(flat, centre), float)
            slopes = np.asarray(call_detached(jax.jacrev(flat), centre), float)
        except jax.errors.JAXTypeError:
            raise InputError(
                "delta differentiates the function, so write it with jax.numpy. Or use bootstrap."
            ) from None
    errors = _uncertainty(fit, slopes)
    if errors.is_debiased:
        errors = errors.shifted(debiased - np.where(np.isfinite(value), value, np.nan))
    notes = list(caveats(fit))
    # A zero variance here means a flat or constant function, for which a linear approximation says nothing.
    if (blind := ~(errors.variances > 0) | ~np.isfinite(value)).any():
        errors = errors.without(blind)
        notes.append(
            f"No standard error for {listing(np.array(names)[blind])}: it depends on parameters that have none, or its "
            "gradient is zero or not finite. A bootstrap may serve."
        )
    heading = ("By the delta method", *heading_of(fit)[:2])
    return Estimates(theta=value, notes=tuple(notes), _names=tuple(names), _heading=heading, errors=errors)


def adjust(p: Any, method: str = "holm") -> np.ndarray:
    """p-values corrected for their number: `holm` for the chance of any false finding, or `fdr` (Benjamini–Hochberg).

    A NaN stays NaN, and counts as a test that found nothing.

    >>> adjust([0.01, 0.04, 0.03]).round(2).tolist(), adjust([0.01, 0.04, 0.03], "fdr").round(2).tolist()
    ([0.03, 0.06, 0.06], [0.03, 0.04, 0.04])
    """
    if method not in ("holm", "fdr"):
        raise unknown("correction", method, ["holm", "fdr"])
    p = np.asarray(p, float)
    if p.ndim != 1 or np.any((p < 0) | (p > 1)):
        raise InputError("p must be a list of p-values, from 0 to 1.")
    order = np.argsort(p)
    ranked, rank, result = np.nan_to_num(p[order], nan=1), np.arange(len(p)), np.empty(len(p))
    if method == "holm":
        result[order] = np.maximum.accumulate(ranked * (len(p) - rank))
    else:
        result[order] = np.minimum.accumulate((ranked * len(p) / (rank + 1))[::-1])[::-1]
    return np.where(np.isnan(p), np.nan, result.clip(max=1))


class InformationCriteria(NamedTuple):
    """The summed composite `log_likelihood` ℓ, the effective number of parameters `df`, and `aic` and `bic`."""

    log_likelihood: float
    df: float
    aic: float
    bic: float


def information_criteria(fit: Fit) -> InformationCriteria:
    """−2ℓ + 2·df (Varin and Vidoni) and −2ℓ + log(n)·df (Gao and Song), with df = tr(−H⁻¹J).

    They compare models that were fitted to the same rows by the same estimator, whose transfer must be the logarithm.
    Under `pl` an edge is in two conditionals, so it counts about twice. Where the errors come from neighboring sites,
    as for one image, n counts the sites.
    """
    if not isinstance(fit, Fit) or fit.estimator is None or getattr(fit.estimator, "transfer", None) != transfers.LOG:
        raise InputError("Information criteria need a fit by a composite likelihood: pl, ml, composite or contrastive.")
    if not fit.converged:
        raise InputError(f"This fit ended as {fit.status}, so it has no information criteria. See its notes.")
    groups = fit.model.definition.lasso_groups()
    norms = np.sqrt(np.bincount(groups, (fit.theta * (fit.l1 > 0)) ** 2))[groups]
    penalty = fit.l2 @ fit.theta**2 + fit.l1 @ (fit.theta**2 / np.where(norms > 0, norms, 1))
    value = float(penalty - fit.objective)
    estimated = np.ix_(~fit.fixed & ~fit.left_out, ~fit.fixed & ~fit.left_out)
    components = fit.estimator.neighborhood.count(fit.model.sizes)
    df = float(np.trace(np.linalg.solve(-fit.H[estimated], fit.J[estimated])) * components)
    units = fit.n * len(fit.coding) if "errors" in fit.settings else fit.n
    return InformationCriteria(value, df, 2 * df - 2 * value, math.log(units) * df - 2 * value)
