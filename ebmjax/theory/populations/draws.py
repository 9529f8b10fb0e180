"""The rows of a `Drawn` population: independent draws, our own chains', or a user's own, which are then checked."""

from functools import partial
from typing import Any

import jax
import numpy as np

from ...engine.objective import total_and_gradient
from ...engine.reduction import map_rows
from ...engine.rows import Rows
from ...errors import InputError
from ...estimators.estimator import NAMED
from ...estimators.row import Row
from ...estimators.row_function import Criterion
from ...estimators.sampled_likelihood import minus_energy
from ...keywords import Keyword
from ...models import Model
from ...notes import Note, Remedy
from ...runtime.programs import program
from ...sampling.exact import EliminatedSums, eliminated_sums
from ...sampling.kernels import Kernel
from ...sampling.mixing import MAX_R_HAT, r_hat
from ...sampling.query import Query
from ...sampling.runs import mixed_draws
from .distributions import GROUPS

_MIN_DRAWS_PER_PARAMETER = 20
_THIN = 10  # the sweeps between one chain's draws
_GROUP_CHAINS = 64  # the fewest chains in a group, and the longest run of a user's draws
_CHAINS_PER_Y = 8  # in a run, where there are several rows of y
_FALSE_ALARM_RATE = 1e-4  # of the test that a user's draws follow the model
_MIN_DRAWS_FOR_R_HAT = 64  # in a group with fewer draws, even independent ones can have too large an R̂

_MIX_LONGER = Remedy(
    "Raise {}. For well-separated modes, asymptotics and compare also take {}.",
    Keyword("sweeps"),
    Keyword("tempering", True),
)


def check_enough_draws(draws: int, parameters: int) -> None:
    """Refuse too few draws to estimate H and J."""
    needed = _MIN_DRAWS_PER_PARAMETER * parameters
    if draws < needed:
        raise InputError(
            f"{draws:,} draws are too few for {parameters:,} parameters. Raise {Keyword('draws')} to at least "
            f"{needed:,}."
        )


def _equally_weighted(x: np.ndarray, y: Any, dtype: np.dtype) -> Rows:
    weight = np.full(len(x), 1 / len(x), dtype)
    return Rows(Row(x, y), weight, weight)


def independent_sampler(source: Query, method: str, sweeps: int) -> EliminatedSums | None:
    """What gives independent draws in place of chains with this burn-in: variable elimination, if `auto` can use it."""
    return eliminated_sums(source, _CHAINS_PER_Y * sweeps) if method == "auto" else None


def drawn_rows(
    source: Query,
    sampler: EliminatedSums | None,
    parameters: int,
    draws: int,
    sweeps: int,
    seed: int,
    tempering: bool | None,
) -> tuple[Rows, int, tuple[str, ...], Kernel | None]:
    """At least `draws` draws for a model with this many parameters: from the `sampler`, or else from Markov chains.

    Returns:
        The `rows`, `run_length` and `notes` of a `Drawn`, and the kernel of any chains. A run holds one draw from each
        of the chains that share a y.
    """
    check_enough_draws(draws, parameters)
    y_count = len(source.clamp)
    run_length = _GROUP_CHAINS if y_count == 1 else _CHAINS_PER_Y
    # Each group has every y equally often. If there are too many for that, each has its own random share of them.
    runs_per_group = -(-draws // (GROUPS * run_length))
    if y_count <= runs_per_group:
        copies_per_group = -(-_GROUP_CHAINS // (y_count * run_length))
        y_rows = np.tile(np.arange(y_count), GROUPS * copies_per_group)
    else:
        rng = np.random.default_rng(seed)
        y_rows = rng.permutation(np.resize(rng.permutation(y_count), GROUPS * runs_per_group))
    kept = -(-draws // (len(y_rows) * run_length))
    y_row_of_draw = np.repeat(y_rows, kept * run_length)
    y = source.y_at(y_row_of_draw)
    if sampler is not None:
        x = sampler.draws(y_row_of_draw, np.random.default_rng([seed, 1])).astype(np.int16)
        return _equally_weighted(x, y, source.theta.dtype), run_length, (), None
    pairs = run_length // 2
    sampled = mixed_draws(
        source, np.repeat(y_rows, pairs), sweeps, _THIN, kept, seed, rows_per_tempered_pair=pairs, tempering=tempering
    )
    x = sampled.x.reshape(len(y_rows), run_length, kept, -1).swapaxes(1, 2).reshape(-1, len(source.model.sizes))
    rows = _equally_weighted(x, y, source.theta.dtype)
    if not sampled.fault:
        return rows, run_length, (), sampled.kernel
    finding = (
        f"The {sampled.kernel.name} chains have not mixed ({sampled.fault}), so the draws are not the model's and the "
        "Monte Carlo errors are too small."
    )
    return rows, run_length, (Note(finding, _MIX_LONGER),), sampled.kernel


def given_rows(source: Query, draws: Any) -> tuple[Rows, int]:
    """The `rows` and `run_length` of a `Drawn`, from a user's draws [K, D] or [rows of y, K, D].

    Each group holds successive draws. Any draws that are left over from equal groups are dropped.
    """
    states = _validated_states(source, draws)
    y_count, count, sites = states.shape
    per_group = count // GROUPS
    check_enough_draws(GROUPS * y_count * per_group, source.model.size)
    # Successive draws may be alike, so each run takes draws that lie far apart within their group.
    run_length = max(divisor for divisor in range(1, _GROUP_CHAINS + 1) if per_group % divisor == 0)
    if run_length == 1:
        run_length = per_group
    grouped = states[:, : GROUPS * per_group].reshape(y_count, GROUPS, run_length, -1, sites)
    x = grouped.transpose(1, 0, 3, 2, 4).reshape(-1, sites)
    y = source.y_at(np.tile(np.repeat(np.arange(y_count), per_group), GROUPS))
    return _equally_weighted(x, y, source.theta.dtype), run_length


def _validated_states(source: Query, draws: Any) -> np.ndarray:
    """A user's draws as states [rows of y, K, D]."""
    model = source.model
    states = np.asarray(draws)
    leading = (len(source.clamp),) if model.conditional else ()
    is_shaped = states.shape[: len(leading)] == leading and states.shape[len(leading) + 1 :] == (len(model.sizes),)
    if not is_shaped or states.dtype.kind not in "biuf" or states.shape[-2] < 2 * GROUPS:
        axes = ", ".join(map(str, [*leading, "K", len(model.sizes)]))
        raise InputError(
            f"draws must be a whole number, or your own draws as an array [{axes}] with K at least {2 * GROUPS}; got "
            f"shape {states.shape}."
        )
    if not np.all((states >= 0) & (states < model.sizes) & (states % 1 == 0)):
        raise InputError("The draws must be states 0…q−1. For spins s of ±1, give (s + 1) / 2.")
    return states.reshape(len(source.clamp), -1, len(model.sizes)).astype(np.int16)


@program
def _energies_and_score(model: Model, theta: Any, rows: Rows) -> tuple[jax.Array, jax.Array]:
    """Each row's energy, and the weighted sum of the rows' pseudolikelihood scores."""
    score = total_and_gradient(Criterion(model, NAMED["pl"]), theta, rows)[1]
    return -map_rows(partial(minus_energy, model, theta), rows.data), score


def faults_of_given_draws(source: Query, groups: list[Rows]) -> tuple[str, ...]:
    """A note that says why these groups of successive draws cannot be the model's, or no note if they can be."""
    from scipy.special import stdtrit

    per_group = jax.device_get([_energies_and_score(source.model, source.theta, group) for group in groups])
    energies, scores = zip(*per_group, strict=True)
    values = [np.column_stack([group.data.x, energy]) for group, energy in zip(groups, energies, strict=True)]
    if not np.isfinite(values).all():
        raise InputError("The energy is NaN or infinite at one of the draws. Check them and the parameters.")

    # Each group in the first half is paired with one in the second half, as if they were two chains.
    paired = np.arange(len(groups)).reshape(2, -1).T.ravel()
    one_kind = np.zeros(len(groups) // 2, int)
    largest = r_hat(np.mean(values, axis=1)[paired], np.var(values, axis=1)[paired], one_kind)
    if largest > MAX_R_HAT and len(groups[0].weight) >= _MIN_DRAWS_FOR_R_HAT:
        return (
            f"The draws have not mixed: between early and late ones R̂ is {largest:.3g}. Run your sampler for longer.",
        )

    # At the parameters that the draws come from, the pseudolikelihood's score has mean zero. A rare feature's score is
    # skewed, so its standard error is taken to be at least the effect of one more such event.
    standard_errors = np.std(scores, axis=0, ddof=1) / np.sqrt(len(groups))
    standard_errors = np.hypot(standard_errors, np.max(np.abs(scores), axis=0) / len(groups))
    z = abs(np.mean(scores, axis=0)) / np.maximum(standard_errors, groups[0].weight[0] / len(groups))
    if z.max() > -stdtrit(len(groups) - 1, _FALSE_ALARM_RATE / 2 / len(z)):
        note = (
            f"The draws do not look like the model's at these parameters, least so in "
            f"{source.model.names[z.argmax()]}. Check the coding of the states, the parameters and the burn-in."
        )
        return (note,)
    return ()
