"""A user's own draws from a model: their shape, and whether they look like the model's."""

from functools import partial
from typing import Any

import jax
import numpy as np

from ..engine.objective import total_and_gradient
from ..engine.reduction import map_rows
from ..engine.rows import Rows
from ..errors import InputError
from ..estimators.estimator import NAMED
from ..estimators.row_function import Criterion
from ..estimators.sampled_likelihood import minus_energy
from ..models import Model
from ..runtime.programs import program
from ..sampling.mixing import MAX_R_HAT, r_hat
from ..sampling.query import Query

_FALSE_ALARMS = 1e-4
_FEWEST_FOR_R_HAT = 64  # draws in a group, below which even independent ones can fail


def given_states(source: Query, draws: Any, groups: int) -> np.ndarray:
    """The draws as [groups, rows of y, K, D]. Each group holds successive ones, and any that are left over go."""
    model, states = source.model, np.asarray(draws)
    lead = (len(source.clamp),) * model.conditional
    is_shaped = states.shape[: len(lead)] == lead and states.shape[len(lead) + 1 :] == (len(model.sizes),)
    if not is_shaped or states.dtype.kind not in "biuf" or states.shape[-2] < 2 * groups:
        raise InputError(
            f"draws must be a whole number, or your own draws as an array {[*lead, 'K', len(model.sizes)]} with K at "
            f"least {2 * groups}; got shape {states.shape}.".replace("'", "")
        )
    if not np.all((states >= 0) & (states < model.sizes) & (states % 1 == 0)):
        raise InputError("The draws must be states 0…q−1. For spins s of ±1, give (s + 1) / 2.")
    states = states.reshape(len(source.clamp), -1, len(model.sizes)).astype(np.int16)
    whole = states.shape[1] // groups * groups
    return states[:, :whole].reshape(len(states), groups, -1, len(model.sizes)).swapaxes(0, 1)


@program
def _energies_and_score(model: Model, theta: Any, rows: Rows) -> tuple[jax.Array, jax.Array]:
    score = total_and_gradient(Criterion(model, NAMED["pl"]), theta, rows)[1]
    return -map_rows(partial(minus_energy, model, theta), rows.data), score


def fault_of_draws(source: Query, groups: list[Rows]) -> str:
    """Why these groups of successive draws cannot be taken for the model's, or an empty string."""
    from scipy.special import stdtrit

    energies, scores = zip(
        *jax.device_get([_energies_and_score(source.model, source.theta, g) for g in groups]), strict=True
    )
    values = [np.column_stack([group.data.x, own]) for group, own in zip(groups, energies, strict=True)]
    if not np.isfinite(values).all():
        raise InputError("The energy is NaN or infinite at one of the draws. Check them and the parameters.")
    early_with_late = np.arange(len(groups)).reshape(2, -1).T.ravel()
    worst = r_hat(
        np.mean(values, axis=1)[early_with_late],
        np.var(values, axis=1)[early_with_late],
        np.zeros(len(groups) // 2, int),
    )
    if worst > MAX_R_HAT and len(groups[0].weight) >= _FEWEST_FOR_R_HAT:
        return f"The draws have not mixed: between early and late ones R̂ is {worst:.3g}. Run your sampler for longer."

    # At the parameters that the draws come from, pseudolikelihood's score has mean zero. A rare feature's score is
    # skewed, so the error is at least that of one more such event.
    mean, spread = np.mean(scores, axis=0), np.std(scores, axis=0, ddof=1)
    errors = np.hypot(spread / np.sqrt(len(groups)), np.max(np.abs(scores), axis=0) / len(groups))
    z = abs(mean) / np.maximum(errors, groups[0].weight[0] / len(groups))
    if z.max() > -stdtrit(len(groups) - 1, _FALSE_ALARMS / 2 / len(z)):
        return (
            f"The draws do not look like the model's at these parameters, least so in "
            f"{source.model.names[z.argmax()]}. Check the coding of the states, the parameters and the burn-in."
        )
    return ""
