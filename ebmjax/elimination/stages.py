"""The steps of an elimination, laid out as a few loops, so that a program's length does not depend on the graph's.

A *step* adds up the tables that hold one site, and sums that site out. The sum is a *message* to the step's parent in
the elimination tree. A *stage* is one loop over steps, whose cliques are padded to one shape. Axis 0 of a clique is the
site that it eliminates. Within a stage, messages wait on a small stack. A message to a later stage becomes one more
factor of that stage.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..limits import limits
from .alignment import Alignment, parts_touched
from .ordering import Cliques

_MOST_STAGES = 5
_GATHER_COST = 1  # the extra cost of a cell that is gathered, in cells
_LEAST_SAVING = 0.2  # the share of all cells that one more stage must save


class Inflow(NamedTuple):
    """Some `rows` of one source, which are added to these `steps` of a stage.

    The sources are the graph's arrays of tables, followed by the messages of each stage.
    """

    source: int
    rows: np.ndarray
    steps: np.ndarray
    alignment: Alignment


class StackMoves(NamedTuple):
    """How each step uses the stack, as arrays [steps].

    Attributes:
        slot: where the sum of the messages from its children lies, if `has_children`.
        parent_slot: where its own message goes. It is added to the slot if `has_elder_sibling`, or else replaces it.
    """

    slot: np.ndarray
    has_children: np.ndarray
    parent_slot: np.ndarray
    has_elder_sibling: np.ndarray


@dataclass(frozen=True, eq=False)
class EliminationStage:
    """One loop over steps.

    Attributes:
        shape: the shape to which its cliques are padded.
        cliques: the site on each axis of each step's clique, [steps, len(shape)], or −1 on an axis of padding.
        inflows: its factors, and the messages from earlier stages.
        to_parent: aligns each step's message with its parent's clique.
    """

    shape: tuple[int, ...]
    cliques: np.ndarray
    inflows: tuple[Inflow, ...]
    moves: StackMoves
    to_parent: Alignment

    @property
    def depth(self) -> int:
        """The slots of its stack, which are at most 1 + log₂ of its steps."""
        return int(self.moves.slot.max()) + 1

    @property
    def cells(self) -> int:
        """The cells of every step's clique and stack, and of every aligned table."""
        step_cells = math.prod(self.shape) + (self.depth - 1) * self.to_parent.cells
        inflow_cells = sum(len(inflow.rows) * inflow.alignment.cells for inflow in self.inflows)
        return len(self.cliques) * step_cells + inflow_cells

    @property
    def cost(self) -> int:
        """Its cells, plus an allowance for gathering messages and for being compiled. Orders are compared by it."""
        gathered_cells = len(self.cliques) * self.to_parent.cells * (self.to_parent.shared_axes is None)
        return self.cells + _GATHER_COST * gathered_cells + limits().stage_cells


class EliminationTree:
    """The steps of one order, and their division into stages. Arrays are indexed by the step's place in the order."""

    def __init__(self, cliques: Cliques, scopes: Sequence[np.ndarray], sizes: np.ndarray) -> None:
        self.scopes = scopes
        self.most_states = int(sizes.max())
        self.parents = np.array([min(separator, default=-1) for separator in cliques.separators])
        self.cliques = _clique_sites(cliques, sizes)
        self.shapes = np.where(self.cliques >= 0, sizes[self.cliques], 1)
        # A factor joins the step that eliminates the first of its sites.
        step_of = np.argsort(cliques.order)
        self.owners = [step_of[scope].min(axis=1) for scope in scopes]
        self.runs = self._divide()

    def padded_cells(self) -> float:
        """The cells of all the padded cliques, which are found without laying out the stages."""
        return sum(self._prefix_cells(run)[-1] for run in self.runs)

    def _prefix_cells(self, steps: np.ndarray) -> np.ndarray:
        """The cells of a stage of the first 1, 2, … of these steps."""
        return np.maximum.accumulate(self.shapes[steps]).prod(axis=1, dtype=float) * np.arange(1, len(steps) + 1)

    def _divide(self) -> list[np.ndarray]:
        """The steps of each stage. Subtrees of small cliques come first, and cuts are made where they save the most."""
        largest_below = self.shapes.prod(axis=1).tolist()
        for step, parent in enumerate(self.parents.tolist()):
            if parent >= 0:
                largest_below[parent] = max(largest_below[parent], largest_below[step])
        steps = np.argsort(largest_below, kind="stable")
        cuts = [0, len(steps)]
        while len(cuts) <= _MOST_STAGES:
            savings = np.zeros(len(steps))
            total_cells = 0.0
            for start, stop in pairwise(cuts):
                before = self._prefix_cells(steps[start:stop])
                after = self._prefix_cells(steps[start:stop][::-1])[::-1]
                savings[start + 1 : stop] = before[-1] - before[:-1] - after[1:]
                total_cells += before[-1]
            if savings.max() <= max(limits().stage_cells, _LEAST_SAVING * total_cells):
                break
            cuts = sorted([*cuts, int(savings.argmax())])
        return [np.sort(steps[start:stop]) for start, stop in pairwise(cuts)]

    def stages(self) -> tuple[EliminationStage, ...]:
        """The stages, in the order in which they run."""
        sources = [
            _Source(scope, owners, (self.most_states,) * scope.shape[1])
            for scope, owners in zip(self.scopes, self.owners, strict=True)
        ]
        stages = []
        for run in self.runs:
            steps, moves = _postorder(run.tolist(), self.parents.tolist())
            rank = (self.cliques[steps] >= 0).sum(axis=1).max()
            shape = tuple(self.shapes[steps, :rank].max(axis=0).tolist())
            cliques = self.cliques[steps, :rank]
            place = np.full(len(self.parents) + 1, -1, np.int32)  # the last entry serves a root's parent, which is −1
            place[steps] = np.arange(len(steps))
            inflows = [
                inflow
                for number, source in enumerate(sources)
                for inflow in source.inflows(number, place, cliques, shape)
            ]
            messages = _Source(cliques[:, 1:], self.parents[steps], shape[1:])
            parents = place[messages.owners]
            axes = np.where(parents[:, None] >= 0, _axes(messages.scopes, cliques[parents]), -1)
            stages.append(
                EliminationStage(shape, cliques, tuple(inflows), moves, Alignment.of(axes, messages.shape, shape))
            )
            sources.append(messages)
        return tuple(stages)


class _Source(NamedTuple):
    """Tables of one `shape`, with their sites [F, k] and the steps [F] that they join."""

    scopes: np.ndarray
    owners: np.ndarray
    shape: tuple[int, ...]

    def inflows(self, number: int, place: np.ndarray, cliques: np.ndarray, shape: tuple[int, ...]) -> Iterator[Inflow]:
        """Its tables that join one stage, grouped by the parts of the `cliques` that they touch.

        `number` is this source's, `place` gives each step's row in the stage or −1, and `shape` is the stage's.
        """
        rows = np.flatnonzero(place[self.owners] >= 0).astype(np.int32)
        steps = place[self.owners[rows]]
        axes = _axes(self.scopes[rows], cliques[steps])
        groups = parts_touched(axes, len(shape)) @ [1, 2, 4]
        for group in np.unique(groups):
            members = groups == group
            yield Inflow(number, rows[members], steps[members], Alignment.of(axes[members], self.shape, shape))


def _clique_sites(cliques: Cliques, sizes: np.ndarray) -> np.ndarray:
    """Each step's site and then its separator's, padded with −1. Larger sites go first, which wastes least padding."""
    step_sizes = sizes[cliques.order].tolist()
    steps = np.full((len(sizes), 1 + max(map(len, cliques.separators))), -1)
    for step, separator in enumerate(cliques.separators):
        steps[step, : 1 + len(separator)] = [step, *sorted(separator, key=lambda other: (-step_sizes[other], other))]
    return np.where(steps >= 0, np.array(cliques.order)[steps], -1).astype(np.int32)


def _axes(scopes: np.ndarray, cliques: np.ndarray) -> np.ndarray:
    """The axis of each site of `scopes` [F, k] in the same row of `cliques`, or −1 for padding."""
    return np.where(scopes >= 0, (scopes[:, :, None] == cliques[:, None, :]).argmax(axis=2), -1)


def _postorder(steps: list[int], parents: list[int]) -> tuple[np.ndarray, StackMoves]:
    """These ascending steps in an order that finishes each subtree before it starts another, and their moves.

    The child that needs the deepest stack goes first, and shares its parent's slot (Sethi and Ullman's numbering).
    """
    children: dict[int, list[int]] = {step: [] for step in steps}
    depths: dict[int, int] = {}
    roots: list[int] = []
    for step in steps:
        children[step].sort(key=lambda child: -depths[child])
        depths[step] = max((depths[child] + rank for rank, child in enumerate(children[step][:2])), default=1)
        children.get(parents[step], roots).append(step)
    visits = []
    pending = [(root, 0, 0) for root in roots]
    while pending:
        step, slot, _ = visit = pending.pop()
        visits.append(visit)
        pending += [(child, slot + (rank > 0), slot) for rank, child in enumerate(children[step])]
    order, slots, parent_slots = np.array(visits[::-1], np.int32).T
    has_children = np.array([bool(children[step]) for step in order.tolist()])
    return order, StackMoves(slots, has_children, parent_slots, slots > parent_slots)
