"""`nonlocal`: pseudolikelihood plus a contrast among low-energy states, which a search finds round by round."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from ..engine.loops import HostLoop
from ..engine.reduction import map_rows
from ..engine.status import Status
from ..estimators import contrastive, neighborhoods
from ..estimators.estimator import NAMED
from ..estimators.neighborhoods.given import Sets
from ..fitting.options import Options
from ..fitting.problem import Problem
from ..fitting.procedure import Estimate, Maximise, Procedure
from ..models import Model
from ..models.energy import Energy
from ..runtime.programs import program
from ..sampling.draws import descend
from ..sampling.query import check_counts

_STARTS = 256  # of the search from rows of the table, and as many from random states
_MOST_NEIGHBOR_CELLS = 2**24


@dataclass(frozen=True)
class NonLocal(Procedure):
    """A non-local contrastive objective, grown by search. `fit(…, "nonlocal")` uses the defaults.

    From the `pl` estimate, each of the `rounds` descends the energy from rows and from random states. It adds the
    minima and then their lowest neighbors to one set, up to `states` new ones, and refits by
    `contrastive(sites() + sets([that set]))`. The errors take the final set as given.
    """

    rounds: int = 4
    states: int = 32
    name = "nonlocal"

    def __post_init__(self) -> None:
        check_counts(rounds=self.rounds, states=self.states)

    def run(self, problem: Problem, options: Options, loop: HostLoop) -> Estimate:
        estimate = Maximise(NAMED["pl"]).run(problem, options, loop)
        rng = np.random.default_rng(options.seed)
        members = np.zeros((0, len(problem.model.sizes)), np.int32)
        slots = np.arange(self.rounds * self.states)
        for _ in range(self.rounds):
            new_members = _low_energy_states(problem, estimate.minimum.theta, members, rng)[: self.states]
            if not len(new_members):
                break
            members = np.concatenate([members, new_members])
            # The set is padded to its final length, so that every round runs the same compiled program.
            padded = Sets(members[None, slots % len(members)], slots[None] < len(members))
            if estimate.diagnosis.status != Status.UNBOUNDED:
                problem = problem.starting_at(estimate.minimum.theta)
            estimate = Maximise(contrastive(neighborhoods.sites() + padded, self.name)).run(problem, options, loop)
        note = f"The search chose {len(members)} low-energy states. The errors take that set as given."
        return estimate._replace(diagnosis=estimate.diagnosis._replace(notes=(note, *estimate.diagnosis.notes)))


@program
def _energies(model: Model, theta: Array, x: Array, y: Any) -> Array:
    return map_rows(Energy.at(model, theta, y), x.astype(theta.dtype))


def _low_energy_states(
    problem: Problem, theta: np.ndarray, members: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """States outside `members`: local minima, then neighbors of those and of the members, each in order of energy."""
    model = problem.model
    sizes = np.array(model.sizes)
    x, y, *_ = problem.rows.sample.data
    starts = np.concatenate([rng.choice(x, _STARTS), rng.integers(0, sizes, (_STARTS, len(sizes)))])
    if y is not None:
        y = rng.choice(y)
    seen = {row.tobytes() for row in members}

    def unseen_by_energy(states: np.ndarray) -> list[np.ndarray]:
        states = np.unique(states.astype(np.int32), axis=0)
        # Padding to a power of two limits the number of programs that are compiled.
        padded = states[np.arange(1 << len(states).bit_length()) % len(states)]
        order = np.argsort(np.asarray(_energies(model, problem.cast(theta), padded, y))[: len(states)])
        unseen = [row for row in states[order] if row.tobytes() not in seen]
        seen.update(row.tobytes() for row in unseen)
        return unseen

    nothing_clamped = np.zeros(len(sizes), bool)
    minima = unseen_by_energy(np.asarray(descend(model, problem.cast(theta), starts, y, nothing_clamped)[0]))
    neighbors = unseen_by_energy(_single_site_changes(np.array([*members, *minima]), sizes, rng))
    return np.array([*minima, *neighbors], np.int32).reshape(-1, len(sizes))


def _single_site_changes(centres: np.ndarray, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The states that set one site of one of the `centres` to any value, or a random subset if they are too many."""
    changes = np.argwhere(np.arange(sizes.max()) < sizes[:, None])
    picks = rng.permutation(len(centres) * len(changes))[: max(_MOST_NEIGHBOR_CELLS // len(sizes), 1)]
    centre, change = np.divmod(picks, len(changes))
    site, state = changes[change].T
    neighbors = centres[centre]
    neighbors[np.arange(len(neighbors)), site] = state
    return neighbors
