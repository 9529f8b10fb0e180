"""Draws, marginals and the most probable state: exact where the free sites allow, and otherwise by chains.

These functions all take `y`, the rows of covariates of a conditional model, and `clamp`, the sites whose states are
given. `clamp` is a mapping from site (name or number) to state, or an array [D] or [N, D] with −1 at the free sites.
`method` is `auto`, `exact` or `gibbs`, which runs Markov chains under any `kernel`. Exact answers need few states or a
narrow graph. Chains burn in for `sweeps` sweeps, are tempered as `sample` describes, and raise a `FitWarning` if they
have not mixed. `progress` is as for `fit`.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..errors import InputError, warn
from ..keywords import Keyword
from ..models import Model
from ..models.energy import Energy
from ..runtime.host import Seed, on_host
from ..runtime.memory import check_memory
from ..runtime.programs import program
from .exact import exact_sums
from .forbidden_clamps import refuse_forbidden_clamps
from .kernels import Kernel
from .query import Query, check_counts, method_with, query, starting_states
from .runs import TEMPERED_PAIRS, Draws, mixed_draws

_MAX_CELLS = 2**31
# The memory of a table of draws at its peak, while the states are copied and given their labels.
_BYTES_PER_CELL = 32
_BYTES_PER_DRAW = 32
_MARGINAL_PAIRS = 64  # where the rows are fewer than this, they share this many pairs of chains
# Greedy descent starts from this many draws in all, and from at least this many for each row.
_DESCENT_STARTS = 1024
_MIN_DESCENT_STARTS = 16
_MAX_DESCENT_SWEEPS = 100
_IN_BATCHES = "Draw in batches with different seeds."


def check_draws(n: int, sites: int) -> None:
    """Refuse a table of n draws that would be too large to index, or to hold in memory."""
    if int(n) * sites > _MAX_CELLS:
        raise InputError(f"{n:,} draws would pass the limit of 2^31 cells. {_IN_BATCHES}")
    check_memory(int(n) * (_BYTES_PER_CELL * sites + _BYTES_PER_DRAW), f"A table of {n:,} draws", _IN_BATCHES)


@on_host(pure="gibbs_step")
def sample(
    model: Model,
    params: Any,
    n: int | None = None,
    *,
    y: Any = None,
    clamp: Any = None,
    seed: Seed = 0,
    method: str = "auto",
    sweeps: int = 200,
    thin: int = 10,
    init: Any = None,
    chains: int = 1024,
    tempering: bool | None = None,
    kernel: Kernel | None = None,
    progress: bool | None = None,
) -> np.ndarray:
    """n draws of states, [n, D]. Where `y` or `clamp` has several rows, there is one draw for each.

    Exact draws are independent. Other draws come from up to about `chains` chains, `thin` sweeps apart within each.

    Args:
        init: states [D] or [N, D] at which chains start, in place of random ones. Draw k then comes from a chain
            that started at row k modulo N, and by default there is one draw for each row.
        tempering: whether to temper the chains. By default they are if plain chains from random starts do not mix,
            and the model is not too large.
        kernel: one of `ebmjax.kernels`, or your own. To give one asks for chains. The default is chosen by cost.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(["a", "b"])
    >>> ebm.sample(model, model.unflatten([0.0, -30.0, 60.0]), 2, clamp={"a": 1}).tolist()
    [[1, 1], [1, 1]]
    """
    method = method_with(kernel, method)
    with query(model, params, y, clamp, guarded=False, kernel=kernel) as request:
        cases = len(request.clamp)
        init = None if init is None else starting_states(model, init, cases)
        if n is None:
            n = cases if init is None else max(cases, len(init))
        check_counts(n=n, sweeps=sweeps, thin=thin, seed=seed, chains=chains)
        if cases not in (1, n):
            raise InputError(f"There is one draw per row of y or clamp: {cases}, not {n}. Repeat rows to get more.")
        check_draws(n, len(model.sizes))
        if init is not None or tempering:
            if method == "exact":
                raise InputError("init and tempering are for Gibbs chains. Leave them out, or use the method 'gibbs'.")
            method = "gibbs" if method == "auto" else method
        refuse_forbidden_clamps(request)
        exact = exact_sums(request, method, ("gibbs",), 2 * sweeps * n / len(request.cases()[0]))
        if exact is not None:
            return exact.draws(np.arange(n) % cases, np.random.default_rng(seed))
        tempering = tempering if init is None else bool(tempering)
        return _sample_by_chains(request.guarded(), n, sweeps, thin, seed, init, chains, tempering).astype(int)


def _sample_by_chains(
    request: Query, n: int, sweeps: int, thin: int, seed: int, init: Any, chains: int, tempering: bool | None
) -> np.ndarray:
    """The n draws of `sample` from Markov chains, [n, D]."""
    sites = len(request.model.sizes)
    if len(request.clamp) > 1:
        # Each row has a pair of chains. The first gives its draw, and the second only serves to check the mixing.
        starts = None if init is None else np.repeat(np.broadcast_to(init, (n, sites)), 2, axis=0)
        draws = mixed_draws(request, np.arange(n), sweeps, 1, 1, seed, init=starts, tempering=tempering)
        return _states_or_warning(draws)[:, 0, 0]
    sharing = -(-min(n, chains) // (2 * TEMPERED_PAIRS))
    pairs = sharing * TEMPERED_PAIRS
    starts = None
    if init is not None:
        # With a whole number of chains for each start, draw k comes from start k modulo their number.
        init = init[:n]
        sharing = 1
        pairs = len(init) * -(-pairs // len(init))
        starts = np.resize(init, (2 * pairs, sites))
    kept = -(-n // (2 * pairs))
    rows = np.zeros(pairs, int)
    draws = mixed_draws(
        request, rows, sweeps, thin, kept, seed, rows_per_tempered_pair=sharing, init=starts, tempering=tempering
    )
    x = _states_or_warning(draws).reshape(2 * pairs, kept, sites).swapaxes(0, 1).reshape(-1, sites)
    if init is None:
        x = np.random.default_rng(seed).permutation(x)
    return x[:n]


def _states_or_warning(draws: Draws) -> np.ndarray:
    """The states of these draws. It also warns if the chains have not mixed."""
    if draws.fault:
        warn(
            f"The {draws.kernel.name} chains have not mixed: {draws.fault}. The draws may depend on their starts. "
            f"Raise {Keyword('sweeps')}, and for a model with well-separated modes add {Keyword('tempering', True)}."
        )
    return draws.x


def _successive_states(request: Query, sweeps: int, seed: int, tempering: bool | None) -> np.ndarray:
    """For each row, `sweeps` successive states of two chains, or of more where the rows are few: [N, draws, D]."""
    pairs_per_row = max(1, _MARGINAL_PAIRS // len(request.clamp))
    rows = np.repeat(np.arange(len(request.clamp)), pairs_per_row)
    sharing = math.gcd(pairs_per_row, 4)
    draws = mixed_draws(request, rows, sweeps, 1, sweeps, seed, rows_per_tempered_pair=sharing, tempering=tempering)
    return _states_or_warning(draws).reshape(len(request.clamp), -1, len(request.model.sizes))


@on_host(pure="conditionals")
def marginals(
    model: Model,
    params: Any,
    *,
    y: Any = None,
    clamp: Any = None,
    seed: Seed = 0,
    method: str = "auto",
    sweeps: int = 500,
    tempering: bool | None = None,
    kernel: Kernel | None = None,
    progress: bool | None = None,
) -> np.ndarray:
    """P(x_i = a | the clamped sites, y): [D, max q], or [N, D, max q] where `y` or `clamp` has rows.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(2)
    >>> ebm.marginals(model, model.unflatten([0.0, 0.0, np.log(3)]), clamp={0: 1}).round(2).tolist()
    [[0.0, 1.0], [0.25, 0.75]]
    """
    check_counts(sweeps=sweeps, seed=seed)
    method = method_with(kernel, method)
    with query(model, params, y, clamp, guarded=False, kernel=kernel) as request:
        refuse_forbidden_clamps(request)
        exact = exact_sums(request, method, ("gibbs",), 4 * sweeps)
        if exact is not None:
            result = exact.marginals()
        else:
            draws = _successive_states(request.guarded(), sweeps, seed, tempering)
            result = np.stack([(draws == a).mean(axis=1) for a in range(max(model.sizes))], axis=-1)
        return result[0] if request.single else result


@on_host()
def most_probable(
    model: Model,
    params: Any,
    *,
    y: Any = None,
    clamp: Any = None,
    seed: Seed = 0,
    method: str = "auto",
    sweeps: int = 200,
    tempering: bool | None = None,
    kernel: Kernel | None = None,
    progress: bool | None = None,
) -> np.ndarray:
    """The state of lowest energy given the clamped sites and y: [D], or [N, D] where `y` or `clamp` has rows.

    On a chain it is Viterbi's path. A site on which the energy does not depend, such as a padded position, gets its
    first state. If no exact method applies, it is the best that greedy descent reaches from chains' draws, with a
    warning.

    >>> import ebmjax as ebm
    >>> model = ebm.Ising(2)
    >>> ebm.most_probable(model, model.unflatten([1.0, -3.0, 1.0])).tolist()
    [1, 0]
    """
    check_counts(sweeps=sweeps, seed=seed)
    method = method_with(kernel, method)
    with query(model, params, y, clamp, guarded=False, kernel=kernel) as request:
        refuse_forbidden_clamps(request)
        exact = exact_sums(request, method, ("gibbs",), 4 * sweeps)
        if exact is not None:
            x = exact.most_probable()
        else:
            warn("The states were searched, not listed: a better one may exist.")
            request = request.guarded()
            draws = _successive_states(request, sweeps, seed, tempering)
            starts_per_row = max(_MIN_DESCENT_STARTS, _DESCENT_STARTS // len(draws))
            starts = draws[:, np.random.default_rng(seed).permutation(draws.shape[1])[:starts_per_row]]
            minima, energies = jax.vmap(partial(descend, request.model, request.theta))(
                starts, request.y, request.clamp >= 0
            )
            x = np.asarray(minima, int)[range(len(draws)), np.argmin(energies, axis=1)]
        return x[0] if request.single else x


@program
def descend(model: Model, theta: Array, starts: Array, y: Any, clamped: Array) -> tuple[Array, Array]:
    """Greedy descent: from each start [B, D], set each free site to its best state until none changes.

    Returns:
        The local minima, [B, D], and their energies, [B].
    """
    params = model.unflatten(theta)
    sizes = jnp.asarray(model.sizes)
    conditional = Energy(model, params, y).one_site_energies()

    def update(i: Array, x: Array) -> Array:
        energies = jnp.where(jnp.arange(max(model.sizes)) < sizes[i], conditional(x, i), jnp.inf)
        better = ~clamped[i] & (energies.min() < energies[x[i].astype(int)])
        return x.at[i].set(jnp.where(better, energies.argmin(), x[i]))

    def is_moving(carry: tuple[Array, Array, Any]) -> Array:
        x, previous, sweeps = carry
        return jnp.any(x != previous) & (sweeps < _MAX_DESCENT_SWEEPS)

    def sweep(carry: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        x, _, sweeps = carry
        return lax.fori_loop(0, len(x), update, x), x, sweeps + 1

    def descend_from(start: Array) -> tuple[Array, Array]:
        x, _, _ = lax.while_loop(is_moving, sweep, (start, start - 1, 0))
        return x, Energy(model, params, y)(x)

    return jax.vmap(descend_from)(starts.astype(theta.dtype))
