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

_STARTS = 256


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
        outcome, rng = Maximise(NAMED["pl"]).run(problem, options, loop), np.random.default_rng(options.seed)
        members, capacity = np.zeros((0, len(problem.model.sizes)), np.int32), self.rounds * self.states
        for _ in range(self.rounds):
            found = _search(problem, outcome.minimum.theta, members, rng)[: self.states]
            if not len(found):
                break
            members = np.concatenate([members, found])
            # Padded to its final length, so that every round runs the same compiled program.
            padded = Sets(members[None, np.arange(capacity) % len(members)], np.arange(capacity)[None] < len(members))
            if outcome.diagnosis.status != Status.UNBOUNDED:
                problem = problem.starting_at(outcome.minimum.theta)
            outcome = Maximise(contrastive(neighborhoods.sites() + padded, self.name)).run(problem, options, loop)
        note = f"The search chose {len(members)} low-energy states. The errors take that set as given."
        return outcome._replace(diagnosis=outcome.diagnosis._replace(notes=(note, *outcome.diagnosis.notes)))


@program
def _energies(model: Model, theta: Array, x: Array, y: Any) -> Array:
    return map_rows(Energy.at(model, theta, y), x.astype(theta.dtype))


def _search(problem: Problem, theta: np.ndarray, members: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """States outside `members`, best first: local minima, and then neighbors of those and of the members."""
    model, (x, y, *_), sizes = problem.model, problem.rows.sample.data, np.array(problem.model.sizes)
    starts = np.concatenate([rng.choice(x, _STARTS), rng.integers(0, sizes, (_STARTS, len(sizes)))])
    y, known = None if y is None else rng.choice(y), {row.tobytes() for row in members}

    def ranked(states: np.ndarray) -> list[np.ndarray]:
        states = np.unique(states.astype(np.int32), axis=0)
        filled = states[np.arange(1 << len(states).bit_length()) % len(states)]
        order = np.argsort(np.asarray(_energies(model, problem.cast(theta), filled, y))[: len(states)])
        fresh = [row for row in states[order] if row.tobytes() not in known]
        known.update(row.tobytes() for row in fresh)
        return fresh

    minima = ranked(np.asarray(descend(model, problem.cast(theta), starts, y, np.zeros(len(sizes), bool))[0]))
    centres = np.array([*members, *minima])
    changes = np.argwhere(np.arange(sizes.max()) < sizes[:, None])
    picks = rng.permutation(len(centres) * len(changes))[: max(2**24 // len(sizes), 1)]
    near, (site, state) = centres[picks // len(changes)], changes[picks % len(changes)].T
    near[np.arange(len(near)), site] = state
    return np.array([*minima, *ranked(near)], np.int32).reshape(-1, len(sizes))
