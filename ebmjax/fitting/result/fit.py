"""The result of `fit`, and what it saves."""

from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from ...data.dependence import describe_errors
from ...data.images import FEW_ROWS
from ...errors import InputError, plural
from ...estimators import conditionals
from ...estimators.estimator import spelling_of
from ...inference.known import Withheld
from ...io.container import write_container
from ...io.writing import PathLike
from ...limits import limits
from ...models import BUILT_IN, Model
from ...models.copies import frozen_model
from ...models.energy import Energy
from ...models.offsets import finite
from ...notes import Topic, about, not_about, notes_to_save
from ...results.estimates import Estimates, Layout, read_only
from ...results.lasso_path import ARRAYS, Path
from ...results.sections import MANY, network_sections
from ...runtime.precision import precision, working_dtype
from ..runs import Runs
from .fit_errors import ConvertedErrors, FitErrors
from .history import history_frame
from .means import Frequencies
from .prediction import FittedModel

if TYPE_CHECKING:
    import pandas as pd

SAVED_SCALARS = ("status", "n", "steps", "evaluations")
SAVED_FLOATS = ("objective", "decrement")  # kept as arrays, since JSON has no infinity

_FEWEST_ROWS = 10  # With fewer rows, the states' frequencies are too noisy to check a model against.
_CHECKED_ROWS = 16  # the random rows whose energies a file keeps in place of a user's code


class Fit(Estimates, FittedModel):
    """An immutable fitted model, which holds NumPy arrays.

    Attributes:
        names, theta, se, cov: flat, and in the same order. `params` is `theta` as the model's pytree.
        H, J: the mean Hessian of m (with a penalty's curvature) and the mean of ∇m ∇mᵀ. `cov` is H⁻¹JH⁻¹/n,
            with a penalty's own variance added to J. After a lasso they are taken at `theta`, and `cov` at `debiased`.
        debiased: after a lasso, the estimate that `se`, `cov`, the p-values and the intervals belong to.
        reference: the scaled t distribution behind each p-value and interval.
        status: `converged`, `stopped_early`, `max_steps`, `stalled`, `unbounded`, `singular` or `degenerate`.
        notes: what was left out, penalised or found wrong.
        n: the rows used, counts included.
        coding: each column's labels, in the order of their states.
        model, estimator: as fitted. The estimator is None after a procedure, or if your own was not passed to `load`.
        objective: the minimised −Σ_rows Σ_components g + penalty. It is NaN for `sml`, and if no optimum was sought.
        l2, l1, fixed, left_out: per parameter, the penalties' strengths, whether it was held, and whether a lasso set
            it to zero.
        path: what a `Lasso` tried, or None.
        steps, evaluations, decrement: the solver's work, and the Newton decrement at its end.
        frequencies: the internal record of how often each state occurs in the table. It is None if that is not known.
        unused_sites: the internal count, for an image or a few, of the sites that are missing, skipped or forced.
        device: where it ran, such as `cpu` or `4 × NVIDIA H100`.
        settings: the estimator's name, the optimizer, `tol`, `dtype` and how the table was read.
        recipe: the library's own record of the table and the procedure, from which it refits. A loaded or copied fit
            has None.
    """

    status: str
    n: int | float
    objective: float
    _l2: Runs
    l1: np.ndarray
    fixed: np.ndarray
    left_out: np.ndarray
    path: Path | None
    steps: int
    evaluations: int
    decrement: float
    _example_y: np.ndarray | None  # one row of y, for a conditional model
    _history: np.ndarray | None = None
    recipe: Any = None

    @cached_property
    def l2(self) -> np.ndarray:
        return read_only(self._l2.expanded())

    @cached_property
    def frequencies(self) -> Frequencies | None:
        if self.recipe is None:
            return None
        problem = self.recipe.problem
        if problem.is_streamed or len(problem.table.x) < _FEWEST_ROWS:
            return None
        return Frequencies.of_table(problem.table, max(self.model.sizes))

    @cached_property
    def unused_sites(self) -> int:
        if self.recipe is None or "errors" not in self.settings or self.n > FEW_ROWS:
            return 0
        table = self.recipe.problem.table
        with precision(working_dtype(None)):
            probabilities = np.asarray(conditionals(self.model, self.params, table.x.clip(0), table.y))
        is_forced = (probabilities > 0).sum(axis=-1) == 1
        return int(table.counts @ (is_forced | ~table.used_sites).sum(axis=1))

    def __getstate__(self) -> dict[str, Any]:
        """The state for a copy or a pickle. That holds no rows, so what comes from them is computed now."""
        return vars(self) | {"frequencies": self.frequencies, "unused_sites": self.unused_sites}

    @property
    def settings(self) -> Mapping[str, Any]:
        return MappingProxyType(self._settings)

    @property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.model.names

    @property
    def device(self) -> str:
        return str(self.settings["device"])

    @property
    def converged(self) -> bool:
        return self.status == "converged"

    @property
    def history(self) -> "pd.DataFrame | None":
        """A minibatch fit's learning curve, with the columns `step`, `training` and `validation`. Other fits give None.

        A score is the mean over rows of the criterion m, or of pseudolikelihood's for `sml`. Higher is better.
        """
        return None if self._history is None else history_frame(self._history)

    @property
    def H(self) -> np.ndarray:
        return self._hessian_or_meat("H")

    @property
    def J(self) -> np.ndarray:
        return self._hessian_or_meat("J")

    def _hessian_or_meat(self, name: str) -> np.ndarray:
        matrix = self.errors.hessian_or_meat(name)
        if matrix is None:
            raise InputError("This estimate is a linear map of another's, so it has a covariance but no H or J.")
        return read_only(matrix)

    @property
    def heading(self) -> tuple[str, ...]:  # type: ignore[override]
        name = type(self.model).__name__ if type(self.model) is not Model else "Custom"
        status = self.status if ended_as_asked(self) else f"{self.status.upper()}, no trustworthy optimum"
        sizes = [plural(self.n, "row"), plural(len(self.coding), "variable"), plural(self.model.size, "parameter")]
        return (
            f"{name} model by {self.settings['estimator']}: {status}",
            f"{', '.join(sizes)}; {self._errors_in_words()}",
            *(f"Coding: {line}" for line in str(self.coding).split("\n")),
            *self.settings.get("caveats", ()),
        )

    def _errors_in_words(self) -> str:
        if isinstance(self.errors, Withheld):
            return "no standard errors"
        words = describe_errors(self.settings)
        if self._l2.values.any() or self.l1.any():
            words = f"penalised, with {words}"
        if self.errors.is_debiased:
            return f"{words} of the debiased estimates"
        if self.errors.ready and follows_a_lasso(self):
            return f"{words}, not accounting for selection"
        return words

    def layout(self, se: bool) -> Layout:
        is_listed = np.count_nonzero(~self.left_out) <= limits().listed_parameters
        sections = tuple(network_sections(self.model, self.coding, self.theta, self.left_out)) if is_listed else ()
        layout = self.model.definition.layout
        is_by_leaf = not sections and self.model.size >= MANY
        leaves = dict(zip(layout.paths, layout.shapes, strict=True)) if is_by_leaf else None
        return super().layout(se)._replace(sections=sections, leaves=leaves)

    def checked(self) -> Self:
        """This fit, with a status and notes that rest on its Hessian. A large fit forms that only when asked to."""
        if not isinstance(self.errors, FitErrors) or not about(self.notes, Topic.UNCHECKED_HESSIAN):
            return self
        errors = self.errors.checked()
        notes = (*not_about(self.notes, Topic.UNCHECKED_HESSIAN), *errors.diagnosis.notes)
        changes = {"status": errors.diagnosis.status.name.lower(), "notes": notes, "errors": errors}
        return type(self)(**vars(self) | changes)

    def to_spins(self) -> Estimates:
        """An Ising fit for spins s = ±1, with E = −Σ h_i·s_i − Σ_{i<j} J_ij·s_i·s_j: h under `a`, and J under `a:b`."""
        return self._converted("spins", "In spins: state 0 is −1 and state 1 is +1")

    def to_w(self) -> Estimates:
        """An Ising fit as the symmetric W of E = −xᵀWx: W_aa under `a`, and W_ab under `a:b`."""
        return self._converted("w", "As the symmetric W of E = −xᵀWx")

    def _converted(self, name: str, title: str) -> Estimates:
        convert = self.model.definition.conversions().get(name)
        if convert is None:
            raise InputError(f"to_{name} converts an Ising model, and this is {self.model!r}.")
        depends_on_kept_terms = convert(np.where(self.left_out, 0.0, 1.0)) != 0
        return Estimates(
            theta=convert(self.theta),
            notes=self.notes,
            left_out=self.left_out & ~depends_on_kept_terms,
            names=self.names,
            heading=(*self.heading, title),
            errors=ConvertedErrors(self.errors, convert),
        )

    def save(self, path: PathLike, *, covariance: bool | None = None) -> None:
        """Write one file that `ebmjax.load` opens. An earlier file is replaced only once the new one is whole.

        A costly covariance is left out, unless it is known already or `covariance` is True.
        """
        write_container(path, "fit", *fit_contents(self, self.errors.ready if covariance is None else covariance))


def energies_of(model: Model, theta: np.ndarray, x: np.ndarray, y: Any) -> np.ndarray:
    """The model's energy at θ for each row of x, under one row of y, [N]."""
    model = frozen_model(model, y)
    with precision(working_dtype(None)):
        params = model.unflatten(jax.numpy.asarray(finite(theta)))
        y = None if y is None else jax.numpy.asarray(y)
        return np.asarray(jax.vmap(Energy(model, params, y))(jax.numpy.asarray(x, float)), float)


def fit_contents(fit: Fit, covariance: bool) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The text and the arrays of a saved fit. docs/files.md describes the format."""
    model = fit.model
    arrays = {name: np.asarray(getattr(fit, name)) for name in ("theta", "fixed", *SAVED_FLOATS)}
    arrays["l2"] = fit._l2.expanded()
    if fit.l1.any() or fit.left_out.any():
        arrays |= {"l1": fit.l1, "left_out": fit.left_out}
    if fit.path is not None:
        arrays |= {f"path_{name}": getattr(fit.path, name) for name in ARRAYS}
    if fit.frequencies is not None:
        arrays |= {"shares": fit.frequencies.shares, "share_rows": fit.frequencies.rows}
    if fit.unused_sites:
        arrays["unused_sites"] = np.asarray(fit.unused_sites)
    if fit._history is not None:
        arrays["history"] = fit._history
    if covariance or isinstance(fit.errors, Withheld):
        arrays |= fit.errors.arrays()
    described: dict[str, Any]
    kind = getattr(model, "kind", "")
    if BUILT_IN.get(kind) is type(model):
        described = {"kind": kind, "settings": model.definition.settings, "labels": model.labels}
    else:
        described = {"kind": None, "names": model.names, "sizes": model.sizes, "labels": model.labels}
        # A few energies, by which `load` tells this model from another with the same parameters.
        x = np.random.default_rng(0).integers(0, model.sizes, (_CHECKED_ROWS, len(model.sizes)))
        y = fit._example_y
        arrays |= {"check_x": x, "check_energies": energies_of(model, fit.theta, x, y)}
        if y is not None:
            arrays["check_y"] = y
        if model.definition.y_layout is not None:
            described["y_layout"] = model.definition.y_layout.leaves
    meta = {
        "model": {**described, "features": model.features},
        "named_estimator": fit.estimator is not None and spelling_of(fit.estimator) is not None,
        "coding": list(fit.coding.items()),
        **notes_to_save(fit.notes),
        "settings": dict(fit.settings),
        **{name: getattr(fit, name) for name in SAVED_SCALARS},
    }
    return meta, arrays


def ended_as_asked(result: Any) -> bool:
    """Whether a result converged, or is a minibatch fit that sought no optimum, as one that stops early does."""
    return bool(result.converged) or (isinstance(result, Fit) and isinstance(result.errors, Withheld))


def follows_a_lasso(fit: Any) -> bool:
    """Whether this is a fit whose terms a lasso shrank or selected."""
    return isinstance(fit, Fit) and bool(fit.l1.any() or fit.left_out.any() or fit.path is not None)
