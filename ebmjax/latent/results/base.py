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
from ..em.likelihoods import Likelihood, row_scores
from ..em.parameters import parameters
from ..em.solver import natural
from ..em.starts import Start
from ..graphs.distribution import Tables
from ..graphs.graph import Graph
from ..inference.intervals import IntervalBasis
from ..inference.uncertainty import LatentErrors

if TYPE_CHECKING:
    import pandas as pd

MOST_ROW_WORK = 2**20


class LatentFit(Estimates):
    """What all fitted latent models have. Hidden states are numbered from 0.

    Attributes:
        names, theta, se, cov: the tables' cells, flat and aligned, with each tied table once.
        boundary: which of them are probabilities at 0 or 1. These have an interval, but no standard error.
        log_likelihood, aic, bic: over all rows. They are NaN where the likelihood is intractable. BIC's sample size is
            the rows, or an HMM's observed steps.
        size: the number of free parameters.
        starts: each run of EM, with its log-likelihood.
        starts_at_best: how many of them reached the best one. It is None without EM, or if a file does not record it.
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
    _scientific: Any = False
    _kind: ClassVar[str]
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
        return read_only(np.sqrt(self.errors.variances.clip(0)) if self.starts else np.full(len(self.theta), np.nan))

    def conf_int(self, level: float = 0.95) -> np.ndarray:
        """Confidence intervals, [P, 2]. A probability's lies within 0 and 1, and one on the boundary has one too."""
        check_level(level)
        return self._interval_basis().limits(self.theta, level)

    def _interval_basis(self) -> IntervalBasis:
        if isinstance(self.errors, LatentErrors):
            return self.errors.interval_basis
        if self._saved_intervals is not None:
            return self._saved_intervals
        # Only the errors are known, if even those. No row of probabilities has more trials than the whole table.
        is_probability = np.arange(len(self.theta)) < len(parameters(self.graph).block)
        trials = np.where(is_probability, self._observations, np.inf)
        return IntervalBasis(self.theta, self.se**2, trials, *np.full((2, len(trials)), np.inf))

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds no rows, so it keeps the basis of its intervals if that is known or cheap."""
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
        """A row per cell, indexed by name: `estimate`, `se`, `lower`, `upper` and `boundary`."""
        return super().to_frame(level, se=se).assign(boundary=self.boundary)

    def _title(self) -> str:
        raise NotImplementedError

    @property
    def heading(self) -> tuple[str, ...]:  # type: ignore[override]
        status = self.status if self.converged else f"{self.status.upper()}, no trustworthy optimum"
        rows = "exact moments" if math.isinf(self.n) else plural(self.n, "sequence" if self._kind == "hmm" else "row")
        lines = [f"{self._title()}: {status}", f"{rows}, {plural(self.size, 'free parameter')}"]
        if (errors := describe_errors(self._settings)) != describe_errors({}):
            lines[1] += f"; {errors}"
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
        """This fit once its Hessian is formed, with the status and the notes that follow from it."""
        is_unchecked = bool(about(self.notes, Topic.UNCHECKED_HESSIAN))
        if not is_unchecked or not isinstance(errors := self.errors, LatentErrors):
            return self
        notes = (*not_about(self.notes, Topic.UNCHECKED_HESSIAN), *errors.faults())
        status = "singular" if errors.undetermined.any() else self.status
        return type(self)(**vars(self) | {"notes": notes, "status": status})

    def encode(self, data: Any) -> np.ndarray:
        """A table's labels as this fit's states, and −1 where a cell is missing."""
        return encode(self.coding, self._settings, data)

    def _parameters(self) -> tuple[Likelihood, np.ndarray]:
        """The likelihood of new rows, and its θ."""
        likelihood = self._likelihood(self.graph)
        return likelihood, likelihood.layout.theta(self.tables)

    def _infer(self, function: Any, x: np.ndarray, **options: Any) -> Any:
        """Apply `row_scores` or `hidden_states` to the coded rows x, at the estimate."""
        likelihood, theta = self._parameters()
        dtype = working_dtype(None)
        if likelihood.work(1) > MOST_ROW_WORK:
            raise InputError("Exact inference on this graph takes over 2^20 cells a row, so it is not available.")
        with precision(dtype):
            z = natural(theta, len(likelihood.layout.block), dtype)
            return jax.device_get(function(likelihood, z, x, **options))

    def _saved_settings(self) -> dict[str, Any]:
        return self._settings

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


def latent_kind(result: Any) -> str | None:
    """A latent fit's kind, such as `hmm`, as its saved file names it. It is None for any other result."""
    return result._kind if isinstance(result, LatentFit) else None
