"""What all fitted latent models share."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import numpy as np

from ...data import Coding
from ...data.dependence import describe_errors
from ...errors import InputError, listing, plural
from ...fitting.result.prediction import encode
from ...io.container import write_container
from ...io.writing import PathLike
from ...keywords import Keyword
from ...notes import Topic, about, not_about, notes_to_save
from ...results.estimates import Estimates, Layout, Section, check_level, read_only
from ...runtime.precision import precision, working_dtype
from ...runtime.progress import with_progress
from ..em.likelihoods import Likelihood, row_scores
from ..em.parameters import parameters
from ..em.solver import natural_parameters
from ..em.starts import Start
from ..graphs.distribution import Tables
from ..graphs.graph import Graph
from ..inference.intervals import IntervalBasis
from ..inference.uncertainty import LatentErrors

if TYPE_CHECKING:
    import pandas as pd

MOST_ROW_WORK = 2**20  # Exact inference counts as intractable if it computes more numbers than this for one row.


class LatentFit(Estimates):
    """The base class of fitted latent classes, hidden Markov models and graphs. Hidden states are numbered from 0.

    Attributes:
        names, theta, se, cov: the names, estimates, standard errors and covariance of the model's probabilities and
            log-potentials, in one flat order. Tables that are tied appear once.
        boundary: a mask of the estimates that are probabilities at 0 or 1. These have an interval, but no standard
            error.
        log_likelihood, aic, bic: the log-likelihood of all rows, and its information criteria. They are NaN where the
            likelihood is intractable. BIC's sample size is the number of rows, or of an HMM's observed steps.
        size: the number of free parameters.
        starts: each run of EM, with its log-likelihood.
        starts_at_best: how many runs reached the best optimum. It is None without EM, or if a file does not record it.
        status: `converged`, `max_steps` or `singular`, which includes identical hidden states.
        graph, n, coding, notes: the model, the rows used, each column's labels, and remarks on the fit.
        device: the device on which the fit ran.
    """

    graph: Graph
    log_likelihood: float
    status: str
    starts: tuple[Start, ...]
    boundary: np.ndarray
    n: int | float
    coding: Coding
    _settings: dict[str, Any]
    _saved_intervals: IntervalBasis | None = None  # of a loaded or copied fit
    _scientific: Any = False  # a mask of the estimates that a summary may print in scientific notation
    _kind: ClassVar[str]  # the kind of result, as a saved file names it
    _row_noun: ClassVar[str] = "row"
    _likelihood: ClassVar[type[Likelihood]] = Likelihood

    @cached_property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(parameters(self.graph).names(self.coding))

    @property
    def converged(self) -> bool:
        return self.status == "converged"

    @property
    def device(self) -> str:
        return str(self._settings["device"])

    @property
    def starts_at_best(self) -> int | None:
        return self._settings.get("starts_at_best")

    @property
    def size(self) -> int:
        return self.graph.size

    @property
    def aic(self) -> float:
        return 2 * self.size - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        return self.size * math.log(self._observations) - 2 * self.log_likelihood

    @property
    def _observations(self) -> float:
        """The sample size of BIC: the number of rows, or of an HMM's observed steps."""
        return self._settings.get("steps", self.n)

    @cached_property
    def tables(self) -> Tables:
        """The graph's tables, by variable or edge."""
        return {key: read_only(table) for key, table in parameters(self.graph).tables(self.theta).items()}

    @property
    def cov(self) -> np.ndarray:
        """Var(θ̂) by the sandwich, computed on first use."""
        if not self.starts:
            remedy = f"Fit with {Keyword('polish', True)}, where EM is tractable."
            raise InputError(f"A moment estimate has no standard errors. {remedy}")
        return super().cov

    @cached_property
    def se(self) -> np.ndarray:
        """The standard errors, computed on first use. They are NaN without EM."""
        if not self.starts:
            return read_only(np.full(len(self.theta), np.nan))
        return read_only(np.sqrt(self.errors.variances.clip(0)))

    def conf_int(self, level: float = 0.95) -> np.ndarray:
        """Confidence intervals, [P, 2]. Every probability has an interval within [0, 1], even on the boundary."""
        check_level(level)
        return self._interval_basis().limits(self.theta, level)

    def _interval_basis(self) -> IntervalBasis:
        if isinstance(self.errors, LatentErrors):
            return self.errors.interval_basis
        if self._saved_intervals is not None:
            return self._saved_intervals
        # At most the standard errors are known. Each probability is taken to rest on all the observations.
        is_probability = np.arange(len(self.theta)) < len(parameters(self.graph).block)
        trials = np.where(is_probability, self._observations, np.inf)
        infinite_df = np.full(len(trials), np.inf)
        return IntervalBasis(self.theta, self.se**2, trials, infinite_df, infinite_df)

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds no rows, so it keeps the arrays that its intervals need, if those are known or cheap."""
        if isinstance(self.errors, LatentErrors) and self.errors.ready:
            return vars(self) | {"_saved_intervals": self.errors.interval_basis}
        return vars(self)

    def to_dict(self, level: float = 0.95, *, se: bool = True) -> dict[str, np.ndarray]:
        # Zero is on the boundary for a probability, so there is no z or p.
        if not se:
            return {"estimate": self.theta}
        lower, upper = self.conf_int(level).T
        return {"estimate": self.theta, "se": self.se, "lower": lower, "upper": upper}

    def layout(self, se: bool) -> Layout:
        marks = dict(super().layout(se).marks)
        if se:
            marks |= dict.fromkeys(np.flatnonzero(self.boundary).tolist(), "boundary")
        return Layout(tuple(self._sections()), marks, self._scientific)

    def _sections(self) -> Iterator[Section]:
        """The parts of the summary, if it has any."""
        yield from ()

    def to_frame(self, level: float = 0.95, *, se: bool = True) -> "pd.DataFrame":
        """A DataFrame with a row for each parameter, by name: `estimate`, `se`, `lower`, `upper` and `boundary`."""
        return super().to_frame(level, se=se).assign(boundary=self.boundary)

    def _title(self) -> str:
        raise NotImplementedError

    @property
    def heading(self) -> tuple[str, ...]:  # type: ignore[override]
        status = self.status if self.converged else f"{self.status.upper()}, no trustworthy optimum"
        rows = "exact moments" if math.isinf(self.n) else plural(self.n, self._row_noun)
        lines = [f"{self._title()}: {status}", f"{rows}, {plural(self.size, 'free parameter')}"]
        kind_of_errors = describe_errors(self._settings)
        if kind_of_errors != describe_errors({}):
            lines[1] += f"; {kind_of_errors}"
        if math.isfinite(self.log_likelihood):
            lines.append(f"Log-likelihood {self.log_likelihood:.4f}, AIC {self.aic:.2f}, BIC {self.bic:.2f}")
        if len(self.starts) > 1 and self.starts_at_best is not None:
            lines.append(f"{self.starts_at_best:,} of {len(self.starts):,} starts reached this optimum")
        from_moments = [run.log_likelihood for run in self.starts if run.label == "moments"]
        from_random = [run.log_likelihood for run in self.starts if run.label != "moments"]
        if from_moments:
            lines.append(f"Moment start: {_tally(from_moments)}")
        if from_random:
            lines.append(f"Random starts: {_tally(from_random)}")
        return tuple(lines)

    def checked(self) -> Self:
        """This fit after a check of its Hessian for flat directions, with the status and the notes that follow."""
        errors = self.errors
        if not about(self.notes, Topic.UNCHECKED_HESSIAN) or not isinstance(errors, LatentErrors):
            return self
        notes = (*not_about(self.notes, Topic.UNCHECKED_HESSIAN), *errors.faults())
        status = "singular" if errors.undetermined.any() else self.status
        return type(self)(**vars(self) | {"notes": notes, "status": status})

    def encode(self, data: Any) -> np.ndarray:
        """A table's labels as this fit's states, and −1 where a cell is missing."""
        return encode(self.coding, self._settings, data)

    def _likelihood_and_theta(self) -> tuple[Likelihood, np.ndarray]:
        """The likelihood function for new rows, and the estimate in the form that it takes."""
        likelihood = self._likelihood(self.graph)
        return likelihood, likelihood.layout.theta(self.tables)

    def _infer(self, function: Any, x: np.ndarray, **options: Any) -> Any:
        """Apply `row_scores` or `hidden_states` to the coded rows x, at the estimate."""
        likelihood, theta = self._likelihood_and_theta()
        dtype = working_dtype(None)
        if likelihood.work(1) > MOST_ROW_WORK:
            raise InputError("Exact inference on this graph takes over 2^20 cells a row, so it is not available.")
        with precision(dtype):
            z = natural_parameters(theta, len(likelihood.layout.block), dtype)
            return jax.device_get(function(likelihood, z, x, **options))

    def _saved_settings(self) -> dict[str, Any]:
        """The settings that a saved file holds. A subclass may add to them."""
        return self._settings

    @with_progress
    def score(self, data: Any) -> np.ndarray:
        """Each row's log-likelihood, [N], with its missing cells summed out."""
        return np.asarray(self._infer(row_scores, self.encode(data)), float)

    def save(self, path: PathLike, *, covariance: bool | None = None) -> None:
        """Write one file that `ebmjax.load` opens. A costly covariance is left out, unless known or asked for."""
        covariance = bool(self.starts) and (self.errors.ready if covariance is None else covariance)
        _write(self.checked() if covariance else self, path, covariance)


def _tally(log_likelihoods: list[float]) -> str:
    """The distinct log-likelihoods from the highest down, each with the number of runs that ended there."""
    counts = Counter(f"{value:.2f}" for value in sorted(log_likelihoods, reverse=True))
    return listing((text if count == 1 else f"{text} (×{count})" for text, count in counts.items()), 30)


def _write(fit: LatentFit, path: PathLike, covariance: bool) -> None:
    # Numbers that may be NaN or infinite are arrays, since JSON cannot hold them.
    scalars = {name: np.array(getattr(fit, name, np.nan), float) for name in ("log_likelihood", "n", "gap")}
    ends = np.array([run.log_likelihood for run in fit.starts], float)
    arrays = {"theta": fit.theta, "boundary": fit.boundary, "start_log_likelihoods": ends, **scalars}
    meta = {
        "graph": fit.graph._settings,
        "coding": list(fit.coding.items()),
        "status": fit.status,
        **notes_to_save(fit.notes),
        "settings": fit._saved_settings(),
        "starts": [(run.label, run.steps, run.finished) for run in fit.starts],
    }
    if covariance:
        arrays |= {"cov": fit.cov, "intervals": np.array(fit._interval_basis())}
    write_container(path, fit._kind, meta, arrays)
