"""How `simulate` fits a batch of drawn tables: all on the device, or by calling `fit` on each."""

import zlib
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh

from ...api import fit
from ...data.images import FEW_ROWS
from ...engine.batches import itemwise
from ...engine.objective import Objective
from ...engine.rows import Rows
from ...engine.scale import Scale
from ...engine.status import Status
from ...errors import collected_warnings
from ...estimators import Estimator
from ...estimators.row_function import Criterion
from ...fitting.preconditioning import preconditioner_for
from ...fitting.procedure import Procedure
from ...fitting.refitting.on_device import FitsWithErrors, fit_tables
from ...inference.reference import Reference
from ...models.model import Model
from ...procedures.sml.procedure import SML
from ...runtime.devices import batch_split, replicated
from ..covariance.asymptotic import asymptotics_in
from ..populations.distributions import Population


class FitSettings(NamedTuple):
    """The keywords of `fit` that all of a study's fits share, the `level` of their intervals, and their devices.

    `ridge` and `free` are what `l2` and `fixed` come to for each parameter, [P].
    """

    l2: Any
    fixed: Any
    ridge: np.ndarray
    free: np.ndarray
    seed: int
    level: float
    mesh: Mesh | None


class TableFits(NamedTuple):
    """The estimates and standard errors […, P], the intervals […, P, 2] and the `Status` […] of many tables' fits."""

    theta: Any
    se: Any
    intervals: Any
    status: Any

    @classmethod
    def failed(cls, shape: tuple[int, ...], size: int) -> Self:
        """Fits that all ended as `SINGULAR`."""
        unknown = np.full((*shape, size), np.nan)
        return cls(unknown, unknown.copy(), np.stack([unknown] * 2, -1), np.full(shape, Status.SINGULAR, np.int8))

    @classmethod
    def of(cls, theta: Any, variances: Any, status: Any, reference: Reference, level: float) -> Self:
        """The fits with these estimates and variances [B, P], and with intervals from a `reference` over all B·P."""
        se = np.sqrt(variances.clip(0))
        return cls(theta, se, reference.interval(theta.ravel(), se.ravel(), level).reshape(*theta.shape, 2), status)


class Fitter(NamedTuple):
    """One estimator or procedure of a study.

    Attributes:
        target: the parameters that it estimates, [P].
        sigma: its asymptotic covariance, [P, P], or NaN if that is not known.
        fit: the function from a batch of tables, and their number of rows, to their fits.
        unknowns: how many parameters it solves for, which sets the memory that a table needs.
    """

    target: np.ndarray | None
    sigma: np.ndarray
    notes: tuple[str, ...]
    fit: Callable[[Rows, int], TableFits] | None
    unknowns: int


def seed_for(array: np.ndarray, seed: int) -> int:
    """A seed that depends only on the array's values and the user's seed."""
    return zlib.crc32((array.astype("<f8") + 0).tobytes(), seed) % 2**31  # Adding 0 turns −0 into 0.


def fits_together() -> bool:
    """True if a batch's tables are fitted side by side, and not one after another.

    An accelerator needs a whole batch at once to be busy. On a CPU, each fit would only wait for the slowest.
    """
    return jax.default_backend() != "cpu"


class BatchNewton(NamedTuple):
    """Newton's method with sandwich errors, for a batch of one population's tables. A `mesh` shares out the tables."""

    criterion: Criterion
    ridge: np.ndarray
    free: np.ndarray
    scale: Scale
    mesh: Mesh | None

    @classmethod
    def near(
        cls, theta: Any, source: Population, criterion: Criterion, ridge: Any, free: Any, mesh: Mesh | None
    ) -> Self:
        """The solver for fits that lie near θ. The parameters' scales are measured on the whole population."""
        model = criterion.model
        ridge = ridge.astype(source.dtype)
        preconditioner = preconditioner_for(model)(model, source.rows, theta, ridge, free, len(source.rows.weight))
        scale = Scale(preconditioner.logit_scale.astype(source.dtype), np.ones((), source.dtype))
        return cls(criterion, ridge, free, scale, mesh)

    def fit(self, tables: Rows, start: Any, *, one_step: bool = False, combinations: Any = None) -> FitsWithErrors:
        """The tables' fits from one `start` [P], or from one each. The keywords are those of `fit_tables`."""
        starts = np.broadcast_to(start, (len(tables.weight), len(self.free))).astype(self.ridge.dtype)
        shared = (self.criterion, self.ridge, self.free, self.scale, np.bool_(one_step), combinations)
        if self.mesh is None:
            return jax.device_get(_fit_share(*shared, (tables, starts)))
        fit_shares = batch_split(_fit_share, self.mesh)
        return jax.device_get(fit_shares(replicated(shared, self.mesh), (jax.device_get(tables), starts)))


def _fit_share(
    criterion: Criterion, ridge: Any, free: Any, scale: Scale, one_step: Any, combinations: Any, share: Any
) -> FitsWithErrors:
    """The fits of the tables that one device has. Its `share` holds them and their starts."""
    tables, starts = share
    return fit_tables(Objective(criterion, tables, ridge, free), starts, scale, one_step, combinations, fits_together())


def estimator_fitter(source: Population, estimator: Estimator, label: str, settings: FitSettings) -> Fitter:
    """The fitter that takes Newton steps on the device, from the estimator's limit θ∞ in the population.

    If the estimator has no Σ there, the fitter has no `fit`, and its last note says why.
    """
    model = source.model
    asymptotics = asymptotics_in(source, estimator, label, settings.fixed, with_errors=False)
    if not np.isfinite(asymptotics.log_det):
        return Fitter(source.theta, asymptotics.sigma * np.nan, asymptotics.notes, None, model.size)
    start = asymptotics.theta
    newton = BatchNewton.near(start, source, source.criterion(estimator), settings.ridge, settings.free, settings.mesh)

    def fit_batch(tables: Rows, n: int) -> TableFits:
        if n <= FEW_ROWS:  # `fit` may then take its errors from the model too, which a batch cannot do
            return fit_each(model, tables, estimator, start, settings)
        fits = newton.fit(tables, start)
        return TableFits.of(fits.theta, fits.variances, fits.status, fits.reference(n), settings.level)

    target = source.theta if source.well_specified else start
    return Fitter(target, asymptotics.sigma, asymptotics.notes, fit_batch, model.size)


def fit_each(model: Model, tables: Rows, method: Estimator | Procedure, init: Any, settings: FitSettings) -> TableFits:
    """Call `fit` on each of a batch of tables, whose weights are counts."""
    keywords = {"init": init, "l2": settings.l2, "fixed": settings.fixed, "devices": 1, "progress": False}

    def fit_one(table: Rows) -> TableFits:
        rows = np.repeat(np.arange(len(table.weight)), table.weight.astype(int))
        y = None if table.data.y is None else table.data.y[rows]
        x = table.data.x[rows]
        # Chains that all had one seed would give each table the same Monte Carlo error, which would look like a bias.
        seed = seed_for(x, settings.seed) if isinstance(method, SML) else settings.seed
        with collected_warnings():
            result = fit(model, x, method, y=y, seed=seed, **keywords).checked()
            if result.converged:
                return TableFits(result.theta, result.se, result.conf_int(settings.level), Status.CONVERGED)
        unknown = result.theta * np.nan
        return TableFits(unknown, unknown, np.column_stack([unknown, unknown]), Status[result.status.upper()])

    tables = jax.device_get(tables)
    return itemwise(fit_one)(jax.tree.map(itemgetter(number), tables) for number in range(len(tables.weight)))
