"""The one way to repeat a fit of any kind under other counts for its rows."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ...data.table import Table
from ...engine.batches import concatenated, counter, map_batches
from ...engine.status import Status
from ...errors import InputError
from ...inference.resampling_schemes import merged_weights, unit_name
from ...notes import Remedy
from ...runtime.precision import precision
from ...runtime.progress import Progress
from ...runtime.threads import one_blas_thread

_MOST_NUMBERS = 2**28  # in all the refits' estimates together, which is 2 GB


class Refits(NamedTuple):
    """Each refit's estimate, [B, P], which is NaN unless it converged, and the name of its status, [B]."""

    thetas: np.ndarray
    statuses: np.ndarray

    @property
    def converged(self) -> np.ndarray:
        return self.statuses == "converged"

    def failures(self) -> str:
        """How many refits failed in each way, such as `31 unbounded, 2 singular`. It is empty if none did."""
        tally = Counter(self.statuses[~self.converged].tolist())
        return ", ".join(f"{count:,} {status}" for status, count in tally.most_common())


class Refitter(ABC):
    """Repeats one fit under other counts for the rows of its `table`. A subclass says how to fit one batch.

    Attributes:
        size, dtype: the number of parameters, and the precision in which the refits run.
        width, pad, serial: how the refits are batched, as for `map_batches`.
        remedy: what a user can do if many refits fail.
        description: what each refit does besides fitting, such as `with labels aligned`, for a result's heading.
        on_boundary: which estimates lie on the boundary of the parameter space, where a resample hardly moves them.
    """

    table: Table
    size: int
    dtype: np.dtype
    remedy: Remedy
    width: int = 1
    pad: bool = False
    serial: bool = False
    description: str = ""
    on_boundary: Any = False

    def refit(self, counts: Iterable[np.ndarray], total: int, progress: Progress) -> Refits:
        """Fit again under each of `total` vectors of counts, which have an entry for each row of the table."""
        if total * self.size > _MOST_NUMBERS:
            raise InputError(f"{total:,} refits of {self.size:,} parameters would hold over 2^28 numbers. Use fewer.")

        def fit_batch(batch: list[Any]) -> tuple[np.ndarray, np.ndarray]:
            thetas, statuses = self.fit_batch(batch)
            return np.asarray(thetas, float), np.asarray(statuses, int)

        resamples = (self.prepare(number, row_counts) for number, row_counts in enumerate(counts))
        report = counter(progress, "refitted {}", total)
        with precision(self.dtype), one_blas_thread():
            batches = map_batches(
                fit_batch, resamples, width=self.width, pad=self.pad, serial=self.serial, report=report
            )
            thetas, statuses = concatenated(batches, total)
        thetas[statuses != Status.CONVERGED] = np.nan
        return Refits(thetas, np.array([status.name.lower() for status in Status])[statuses])

    def prepare(self, number: int, counts: np.ndarray) -> Any:
        """The resample with this number, as `fit_batch` takes it. By default it is the distinct rows' weights."""
        return merged_weights(self.table, counts)

    @abstractmethod
    def fit_batch(self, batch: list[Any]) -> tuple[Any, Any]:
        """The estimate [B, P] and the `Status` [B] for each of a batch of prepared resamples."""

    @property
    def unit_name(self) -> str:
        """What a resample draws, in the plural, such as `rows` or `clusters within strata`."""
        return unit_name(self.table)

    def penalty_noise(self, rng: np.random.Generator, count: int) -> Any:
        """Draws [count, P] of the part of the estimate's error that is due to a ridge, or 0 if there is none.

        A cell that is empty in the table is empty in every resample, so the refits alone would vary too little.
        """
        return 0.0


def refitter_of(fit: Any, purpose: str) -> Refitter:
    """The refitter of a converged fit of any kind. `purpose` names the caller in errors."""
    if not hasattr(fit, "recipe"):
        raise InputError(f"{purpose} takes the result of fit, fit_classes or fit_hmm, not a {type(fit).__name__}.")
    refitter = required_recipe(fit, purpose).refitter(fit, purpose)
    if not fit.converged:
        raise InputError(f"This fit ended as {fit.status}, so there is no estimate to resample. See its notes.")
    return refitter


def required_recipe(fit: Any, purpose: str) -> Any:
    """The fit's recipe. Raises `InputError` for a loaded or copied fit, which has none."""
    if fit.recipe is None:
        raise InputError(f"{purpose} needs the table, and a loaded or copied fit holds no rows. Fit the table again.")
    return fit.recipe
