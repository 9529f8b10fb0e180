"""`sweep`: the covariance of several estimators at each of many parameter vectors."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ..engine.sizes import check_covariance_size
from ..errors import InputError, listing, plural, printable
from ..estimators.estimator import is_likelihood
from ..fitting.parameters import start_and_free
from ..io.writing import PathLike
from ..models.model import Model, check_model
from ..results.estimates import Result, aligned, read_only, with_notes
from ..runtime.devices import Processes, device_name, find_mesh
from ..runtime.host import Seed, on_host
from ..runtime.progress import Progress
from ..runtime.threads import in_parallel
from ..sampling.enumeration import MAX_ENUMERATED
from ..sampling.query import check_counts, query
from .common import by_name, criteria
from .population import enumerated, is_sampled
from .sampled_batch import SampledBatch
from .sweep_batch import INCONSISTENT, OK, STATUSES, UNMIXED, Batch, Block, SweepPoint
from .sweep_file import SweepFile, headings

if TYPE_CHECKING:
    import pandas as pd

_TIE = 1e-9
_NO_BEST = (
    "There is no best estimator in {}, where some Σ is singular or not finite, and so cannot be ranked. The median "
    "excess leaves those out. Use smaller parameters, or leave out an estimator that does not determine them."
)
_UNMIXED = (
    "The tempered chains did not mix in {}, so those have no Σ. Raise --sweeps (sweeps=), and write to a new file."
)
_SAMPLED = (
    "The figures come from draws. The median Monte Carlo error of log det Σ is {:.2g}, and a win needs two errors. "
    "Raise --draws-each (draws=) to lower it."
)


class Sweep(Result):
    """M models by E estimators.

    Attributes:
        labels, names, theta: the estimators, the parameters and their values [M, P].
        log_det: log det Σ over the parameters that are not fixed, [M, E]. It is infinite unless the status is `ok`.
        exact, log_det_error: whether the states were enumerated, and otherwise the Monte Carlo errors, [M, E].
        status: [M, E] of `ok`, `inconsistent` (the truth is not the criterion's maximum), `singular`, `not_finite` or
            `unmixed` (the chains gave no sound draws).
        best: the label with the least `log_det` for each model. It is None if no estimator is `ok`, or if one whose Σ
            could not be computed might be better.
        statistics: each statistic's values, [M, …]. An estimator that is not `ok` gives them a Σ of NaN.
        resumed: how many models were read back from the file.
        device: where it ran.
    """

    labels: tuple[str, ...]
    names: tuple[str, ...]
    theta: np.ndarray
    log_det: np.ndarray
    log_det_error: np.ndarray
    exact: bool
    statistics: Mapping[str, np.ndarray]
    resumed: int
    device: str
    _codes: np.ndarray
    _efficient: np.ndarray  # which estimators are the likelihood, which none can beat

    @cached_property
    def status(self) -> np.ndarray:
        return read_only(np.array(STATUSES, object)[self._codes])

    @cached_property
    def _ranked(self) -> np.ndarray:
        """Whose place is known, [M, E]. An inconsistent estimator is last, but a Σ that was not computed may be any."""
        return (self._codes == OK) | (self._codes == INCONSISTENT)

    @cached_property
    def _has_best(self) -> np.ndarray:
        computed = self._codes == OK
        return (computed.any(axis=1) & self._ranked.all(axis=1)) | (computed & self._efficient).any(axis=1)

    @cached_property
    def best(self) -> np.ndarray:
        # Rounding error can put an estimator that ties with the likelihood just ahead of it.
        unbeatable = (self._codes == OK) & self._efficient
        choice = np.where(self._has_best, np.where(unbeatable, -np.inf, self.log_det).argmin(axis=1), -1)
        return read_only(np.array([*self.labels, None], object)[choice])

    @property
    def wins(self) -> np.ndarray:
        """In how many models the row's estimator has a lower `log_det` than the column's, [E, E].

        A model in which either has no Σ to rank counts for neither, as does a difference of
        under two Monte Carlo errors.
        """
        values = np.where(self._ranked, self.log_det, np.nan).T
        each = list(zip(values, np.nan_to_num(self.log_det_error).T, strict=True))
        wins = [[np.sum(a + _TIE + 2 * np.hypot(error, other) < b) for b, other in each] for a, error in each]
        return np.array(wins) * ~self._efficient

    def __repr__(self) -> str:
        return f"<Sweep: {plural(len(self.theta), 'model')} by {printable(listing(self.labels))}>"

    def to_frame(self) -> "pd.DataFrame":
        """A row per model, with the columns of the CSV file."""
        import pandas as pd

        shapes = {name: values.shape[1:] for name, values in self.statistics.items()}
        errors = [] if self.exact else [self.log_det_error]
        parts = [
            self.theta,
            self.log_det,
            self.status,
            *errors,
            *(a.reshape(len(a), -1) for a in self.statistics.values()),
        ]
        frame = pd.concat(map(pd.DataFrame, parts), axis=1)
        return frame.set_axis(headings(self.names, self.labels, shapes, not self.exact), axis=1)

    def summary(self, *, notes: bool = True) -> str:
        """Each estimator's median excess in log det Σ over the best, and how often it beats each other one."""
        digest = sweep_digest(self)
        columns = [
            ["estimator", *map(printable, self.labels)],
            ["median excess", *("-" if math.isnan(v := row["median_excess"]) else f"{v:z.4f}" for row in digest)],
            *(
                [
                    printable(f"beats {other}"),
                    *(f"{row['beats'][other]:,}" if other in row["beats"] else "-" for row in digest),
                ]
                for other in self.labels
            ),
        ]
        for status in STATUSES[1:]:
            if any(counts := [row["statuses"][status] for row in digest]):
                columns.append([status, *(f"{n:,}" for n in counts)])
        title = f"log det Σ of {plural(len(self.theta), 'model')}, each of {plural(len(self.names), 'parameter')}"
        return with_notes([title, "", *aligned(columns)], sweep_notes(self) if notes else ())


@on_host(pure="population_covariance")
def sweep(
    model: Model,
    estimators: Any,
    thetas: Any,
    *,
    y: Any = None,
    statistics: Mapping[str, Callable[[SweepPoint], Any]] | None = None,
    out: PathLike | None = None,
    devices: Any = None,
    progress: bool | None = None,
    fixed: Any = None,
    method: str = "exact",
    draws: int = 2**14,
    sweeps: int = 2000,
    seed: Seed = 0,
) -> Sweep:
    """log det Σ for each estimator at each of M true parameter vectors, a batch at a time.

    Args:
        estimators: a list, or a mapping from label to estimator.
        thetas: [M, P] in flat order, or the model's pytree with a leading axis on every leaf.
        y: for a conditional model, rows of y, each equally likely.
        statistics: JAX functions of one `SweepPoint`, by name. Each returns a number or an array.
        out: a CSV file, written as the sweep goes. If it holds the start of this same sweep, the sweep resumes.
        devices: those that share each batch, as for `fit`. Among several processes, the first writes the file.
        progress: whether to show progress on standard error. By default, once the sweep has taken a few seconds.
        fixed: names or a mask of the parameters that are known, at their values in `thetas`.
        method: `exact` enumerates up to 2^24 states, and `gibbs` draws from tempered chains. `auto` enumerates if it
            can.
        draws, sweeps, seed: for `gibbs`, the number of draws from each model, the burn-in and the seed.

    >>> import ebmjax as ebm
    >>> result = ebm.sweep(ebm.ThreeSiteMachine(), ["ml", "pl", "rm"], [[2, 2, 2, -2, -2, -2]])
    >>> result.log_det.round(4).tolist(), result.best.tolist()
    ([[21.7184, 22.1267, 22.3612]], ['ml'])
    """
    thetas, chosen, functions = _stacked(model, thetas), criteria(estimators), statistics or {}
    if not isinstance(functions, Mapping) or not all(map(callable, functions.values())):
        raise InputError('statistics must map names to functions, as in {"trace": lambda m: m.sigma["pl"].trace()}.')
    if isinstance(fixed, Mapping) and not all(np.asarray(value).dtype == bool for value in jax.tree.leaves(fixed)):
        raise InputError("In a sweep, fixed takes names or a mask. Put the values in thetas.")
    free = start_and_free(model, None, fixed)[2]
    check_counts(draws=draws, sweeps=sweeps, seed=seed)
    check_covariance_size(model.size)
    team = Processes.of(mesh := find_mesh(devices))
    with ExitStack() as stack:
        source = stack.enter_context(query(model, thetas[0], y, None))
        sampled = is_sampled(source, method, MAX_ENUMERATED)
        batch: Callable[[int, Any], Batch | SampledBatch]
        if sampled:
            batch = partial(SampledBatch, source, chosen, functions, free, (draws, sweeps, seed))
        else:
            rows = stack.enter_context(enumerated(model, thetas[0], y, uniform=True))
            batch = partial(Batch, rows, {name: rows.criterion(own) for name, own in chosen.items()}, functions, free)
        display = stack.enter_context(Progress(progress))
        stack.enter_context(team.watched())
        work = batch(len(thetas), mesh)
        shapes, file = work.statistics.shapes, None
        whole = Block.empty(len(thetas), len(chosen), shapes, sampled)

        def resume() -> tuple[int, Block] | None:
            nonlocal file
            if out is None or team.rank:
                return None
            file = stack.enter_context(SweepFile(out, headings(model.names, list(chosen), shapes, sampled)))
            return file.resume(thetas, whole, work if team.size == 1 else batch(1, None)), whole

        resumed, whole = team.each(resume)[0] or (0, whole)
        done, firsts = resumed, range(resumed, len(thetas), work.width)
        for block in in_parallel(lambda k: work(thetas[k : k + work.width], k), firsts, serial=work.serial):
            if file:
                file.append(thetas[done : done + len(block.codes)], block)
            done = whole.put(done, block)
            display.update(f"sweep: {done:,} of {len(thetas):,} models", done / len(thetas))
    return Sweep(
        labels=tuple(chosen),
        names=model.names,
        theta=thetas,
        log_det=whole.log_det,
        log_det_error=whole.errors if sampled else np.broadcast_to(0.0, whole.log_det.shape),
        exact=not sampled,
        statistics={name: read_only(values) for name, values in whole.statistics.items()},
        resumed=resumed,
        device=device_name(mesh),
        _codes=whole.codes,
        _efficient=np.array([is_likelihood(estimator) for estimator in chosen.values()]),
    )


def _stacked(model: Model, thetas: Any) -> np.ndarray:
    """[M, P], copied unless it cannot change."""
    check_model(model)
    layout = model.definition.layout
    if hasattr(thetas, "columns"):
        thetas = thetas[by_name(model.names, list(thetas.columns), "thetas")]
    if layout.constants and jax.tree.structure(thetas) == layout.treedef:
        layout.check_stacked_constants(thetas)
    try:
        if jax.tree.structure(thetas) == layout.treedef and not hasattr(thetas, "shape"):
            leaves = [np.asarray(a) for i, a in enumerate(jax.tree.leaves(thetas)) if i not in layout.static]
            sound = [a.shape[1:] for a in leaves] == layout.shapes
            thetas = np.hstack([a.reshape(len(a), -1) for a in leaves]) if sound else np.zeros(0)
        kept = isinstance(thetas, np.memmap) and not thetas.flags.writeable
        array = thetas if kept else np.array(thetas, float)
    except (TypeError, ValueError):
        array = np.zeros(0)
    if array.shape[1:] == layout.shapes[0] and len(layout.shapes) == 1 and array.ndim:
        array = array.reshape(len(array), model.size)
    if array.ndim != 2 or array.shape[1] != model.size or not len(array):
        raise InputError(
            f"thetas must be numbers of shape [M, {model.size}], with a row per model, or the model's pytree with a "
            f"leading axis on every leaf{f'; got shape {array.shape}' if array.size else ''}."
        )
    if not np.isfinite(array.sum()) and (bad := np.argwhere(~np.isfinite(array))).size:
        raise InputError(f"Row {bad[0, 0]} of thetas has a value that is not finite, for {model.names[bad[0, 1]]}.")
    return array


def sweep_digest(result: Sweep) -> list[dict[str, Any]]:
    """Per estimator, its statuses, its median excess over the best one, and its wins."""
    least, digest = result.log_det.min(axis=1), []
    for label, values, codes, wins in zip(result.labels, result.log_det.T, result._codes.T, result.wins, strict=True):
        compared = (codes == OK) & result._has_best
        excess = values[compared] - least[compared]
        counts = np.bincount(codes, minlength=len(STATUSES)).tolist()
        digest.append(
            {
                "label": label,
                "statuses": dict(zip(STATUSES, counts, strict=True)),
                "median_excess": float(np.median(excess)) if excess.size else math.nan,
                "beats": {other: int(n) for other, n in zip(result.labels, wins, strict=True) if other != label},
            }
        )
    return digest


def sweep_notes(result: Sweep) -> list[str]:
    """What a reader of its figures should know."""
    unmixed = (result._codes == UNMIXED).any(axis=1)
    undecided = ~result._has_best & ~result._ranked.all(axis=1) & ~unmixed
    notes = [
        note.format(plural(int(own.sum()), "model"))
        for note, own in [(_NO_BEST, undecided), (_UNMIXED, unmixed)]
        if own.any()
    ]
    if not result.exact and (result._codes == OK).any():
        notes.append(_SAMPLED.format(np.median(result.log_det_error[result._codes == OK])))
    return notes
