"""The validated arguments of a sampling function: a model, its parameters, and each row's clamped sites and y."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..data.table import distinct_rows
from ..errors import InputError, unknown
from ..keywords import keyword_name
from ..models.copies import frozen_model, refutations, without_derived
from ..models.model import Model, check_model, expect_y
from ..models.offsets import doubled, finite
from ..runtime.memory import check_memory
from ..runtime.precision import precision, working_dtype
from .faint_statistics import check_statistics_forbid
from .kernels import Kernel, check_kernel, choose_kernel

_GUARDED_ROWS = 32  # on which what was derived from an energy is compared with it
_MAX_COUNT = 2**31  # counts and seeds reach compiled programs as 32-bit integers

# The memory that a chain takes at its peak.
_BYTES_PER_CHAIN = 256
_BYTES_PER_STATE = 48
_BYTES_PER_KEPT_CELL = 8
# The chains of a dense pairwise model share tables of its couplings. These bytes a parameter include θ's own.
_SHARED_BYTES = 115
_SHARED_BYTES_ON_DEVICE = 90


@dataclass(frozen=True)
class Query:
    """A frozen model at θ, and N rows that each define a conditional distribution. Equal rows are one case.

    Attributes:
        clamp: the states of the clamped sites, and −1 at the free sites, [N, D].
        y: the rows of y, [N, …], or None.
        single: True if the user gave no rows. N is then 1, and results have no axis for the rows.
        at_double: θ with twice its stand-ins for infinity, or None if no parameter is infinite.
        given_kernel: the user's kernel, or None for the default.
    """

    model: Model
    theta: np.ndarray
    clamp: np.ndarray
    y: np.ndarray | None
    single: bool
    at_double: np.ndarray | None = None
    given_kernel: Kernel | None = None

    @cached_property
    def kernel(self) -> Kernel:
        """The frozen kernel that moves this query's chains."""
        return choose_kernel(self.model, self.given_kernel, self.y_at(0) if self.model.conditional else None)

    def y_at(self, rows: Any) -> Any:
        """The y of one row or of an array of rows, or None if the model has no y."""
        return None if self.y is None else self.y[rows]

    def guarded(self, uses_shortcut: bool = True) -> "Query":
        """The query without any derived shortcut or factor graph that disagrees with the energy at θ.

        Exact sums use no shortcut, so they are spared the seconds that deriving one takes.
        """
        y = self.y if self.model.conditional else None
        refuted = refutations(self.model, self.theta, None, y, _GUARDED_ROWS, uses_shortcut)
        return replace(self, model=without_derived(self.model, *refuted))

    def cases(self) -> tuple[np.ndarray, np.ndarray]:
        """The first row of each distinct case, and each row's case."""
        return self._cases

    @cached_property
    def _cases(self) -> tuple[np.ndarray, np.ndarray]:
        return distinct_rows(self.clamp) if self.y is None else distinct_rows(self.clamp, self.y)


@contextmanager
def query(
    model: Model, params: Any, y: Any, clamp: Any, *, guarded: bool = True, kernel: Kernel | None = None
) -> Iterator[Query]:
    """Validate the arguments and give their `Query`. Within the scope, JAX computes in the host layer's precision.

    A caller that passes `guarded=False` must call `Query.guarded` before it runs any chain or criterion.
    """
    check_model(model)
    check_kernel(kernel)
    dtype = working_dtype(None)
    given_theta = np.asarray(model.flatten(params), dtype)
    theta = finite(given_theta)
    states = _clamp_states(model, clamp)
    if not np.isfinite(theta).all():
        raise InputError("The parameters must be finite, or infinite to forbid states, but some are NaN.")
    expect_y(model, y)
    single = y is None and states.ndim == 1
    states = np.atleast_2d(states)
    if y is not None:
        y = np.asarray(y)
        if not y.ndim or not len(y) or y.dtype.kind not in "biuf" or not np.isfinite(y).all():
            raise InputError("y must be finite numbers with a leading axis for rows, even if there is only one.")
        if len(y) != len(states) and 1 not in (len(y), len(states)):
            raise InputError(f"y has {len(y)} rows, but clamp has {len(states)}.")
        y = y.astype(dtype) if y.dtype.kind == "f" else y
        count = max(len(y), len(states))
        y = np.broadcast_to(y, (count, *y.shape[1:]))
        states = np.broadcast_to(states, (count, states.shape[1]))
    with precision(dtype):
        frozen = frozen_model(model, None if y is None else y[0])
        check_statistics_forbid(frozen, given_theta, None if y is None else y[0])
        at_double = doubled(given_theta) if np.isinf(given_theta).any() else None
        request = Query(frozen, theta, states, y, single, at_double, kernel)
        yield request.guarded() if guarded else request


def _clamp_states(model: Model, clamp: Any) -> np.ndarray:
    """The user's `clamp` as an array [D] or [N, D], with −1 at the free sites."""
    sizes = np.array(model.sizes)
    if clamp is None or isinstance(clamp, Mapping):
        site_numbers = {name: i for i, name in enumerate(model.labels or [f"x{i}" for i in range(len(sizes))])}
        given = clamp or {}
        clamp = np.full(len(sizes), -1.0)
        for site, state in given.items():
            if site not in site_numbers and site not in range(len(sizes)):
                raise unknown("site", site, site_numbers)
            clamp[site_numbers.get(site, site)] = state if isinstance(state, int | float | np.number) else np.nan
    states = np.asarray(clamp)
    is_shaped = states.dtype.kind in "biuf" and states.ndim in (1, 2) and states.shape[-1] == len(sizes) and states.size
    if not is_shaped or not np.all((states >= -1) & (states < sizes) & (states % 1 == 0)):
        raise InputError(
            f"clamp must map sites to states 0…q−1, or be an array [{len(sizes)}] or [N, {len(sizes)}] of states with "
            "−1 at the free sites."
        )
    return states.astype(np.int16)


def starting_states(model: Model, init: Any, cases: int = 1) -> np.ndarray:
    """The user's `init` as states [N, D]. With several `cases` there must be one start, or one for each."""
    states = np.atleast_2d(init)
    sites = len(model.sizes)
    is_shaped = states.dtype.kind in "biuf" and states.shape[1:] == (sites,) and len(states)
    if not is_shaped or not np.all((states >= 0) & (states < model.sizes) & (states % 1 == 0)):
        raise InputError(f"init must be states 0…q−1, none missing, as an array [{sites}] or [N, {sites}].")
    if cases > 1 and len(states) not in (1, cases):
        raise InputError(f"init has {len(states)} rows, but y or clamp has {cases}. Give one start, or one for each.")
    return states.astype(int)


def method_with(kernel: Kernel | None, method: str) -> str:
    """The user's `method`, except that a given kernel asks for chains."""
    if kernel is not None and method == "exact":
        raise InputError("A kernel moves Markov chains, which the method 'exact' does not run. Use the method 'gibbs'.")
    return "gibbs" if kernel is not None and method == "auto" else method


def check_chains(query: Query, chains: int, remedy: str, kept: int = 0, rungs: int = 1) -> None:
    """Refuse chains that would not fit in memory, each with a state on that many rungs and `kept` draws."""
    if query.model.definition.regressions is not None:
        size = query.model.size
        task = f"Sampling a model of {size:,} parameters"
        check_memory(_SHARED_BYTES * size, task, "Use fewer columns.", _SHARED_BYTES_ON_DEVICE * size)
    sizes = query.model.sizes
    y_bytes = 0 if query.y is None else query.y[0].nbytes
    bytes_per_rung = _BYTES_PER_CHAIN + _BYTES_PER_STATE * sum(sizes) + y_bytes
    needed = int(chains) * (rungs * bytes_per_rung + _BYTES_PER_KEPT_CELL * int(kept) * len(sizes))
    task = f"Running {chains:,} chains"
    if kept > 1:
        task += f" for {kept:,} draws each"
    check_memory(needed, task, remedy)


def check_counts(**counts: Any) -> None:
    """Refuse any of these arguments that is not a positive whole number. One that is named `seed` may also be 0."""
    for name, value in counts.items():
        least = 0 if name == "seed" else 1
        if not isinstance(value, int | np.integer) or not least <= value < _MAX_COUNT:
            raise InputError(f"{keyword_name(name)} must be a whole number from {least} to 2^31; got {value!r}.")
