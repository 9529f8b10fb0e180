"""A graph's conditional independences, and the observed variables that can serve as views of a hidden one."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations

import networkx as nx

from ..graphs.graph import MOST_CELLS, Graph

# A view of a hidden variable is an observed variable that depends on it, and has at least as many states. Several
# leaves of one parent may be merged into one view, to have enough states.
View = tuple[str, ...]

_MOST_CANDIDATES = 40  # views that are tried for each hidden variable


class ViewFinder:
    """Finds one graph's conditional independences and its hidden variables' views, and caches them."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.candidates = cache(self._find_candidates)
        self._are_separated = cache(self._find_separation)
        self._direct_views = self._find_direct_views()

    def states(self, view: View) -> int:
        """The number of joint states of a view's variables."""
        return math.prod(self.graph.sizes[name] for name in view)

    def are_independent(self, first: Sequence[str], second: Sequence[str], given: str) -> bool:
        """Whether the graph makes two sets of variables independent, given one other variable."""
        return all(self._are_separated(min(a, b), max(a, b), given) for a in first for b in second)

    def three_views(self, hidden: str) -> tuple[View, ...]:
        """The nearest three views that are independent given the hidden variable, or none if no three are."""
        views = self.candidates(hidden)
        for position, farthest in enumerate(views):
            nearer = [view for view in views[:position] if self.are_independent(view, farthest, hidden)]
            for a, b in combinations(nearer, 2):
                if self.are_independent(a, b, hidden) and self.states(a + b + farthest) <= MOST_CELLS:
                    return farthest, b, a
        return ()

    def helper_view(self, variable: str, view: View, known: Sequence[View]) -> View | None:
        """One of the views with a `known` table from which P(view | variable) follows, if there is one."""
        if view in known:
            return view
        return next((other for other in reversed(known) if self.are_independent(view, other, variable)), None)

    def _find_separation(self, a: str, b: str, given: str) -> bool:
        """Whether the graph makes a and b independent given one variable."""
        network = self.graph._network
        if a == b or given in (a, b):
            return given in (a, b)
        if given in (self.graph.leaves.get(a), self.graph.leaves.get(b)):
            return True
        if self.graph.directed:
            return bool(nx.is_d_separator(network, a, b, given))
        return not nx.has_path(nx.restricted_view(network, [given], []), a, b)

    def _find_direct_views(self) -> dict[str, list[View]]:
        """The views that show each variable directly: an observed variable itself, or a hidden variable's leaves."""
        graph = self.graph
        views: dict[str, list[View]] = {name: [(name,)] if name in graph.observed else [] for name in graph._core}
        too_small: dict[str, View] = {}
        for leaf, parent in graph.leaves.items():
            if graph.sizes[leaf] >= graph.sizes[parent]:
                views[parent].append((leaf,))
                continue
            merged = (*too_small.pop(parent, ()), leaf)
            if self.states(merged) >= graph.sizes[parent]:
                views[parent].append(merged)
            else:
                too_small[parent] = merged
        return views

    def _find_candidates(self, hidden: str) -> list[View]:
        """The nearest views whose table given the hidden variable can have full rank."""
        views: dict[View, None] = {}
        for variable in self._dependent_variables(hidden):
            views |= dict.fromkeys(self._direct_views[variable][:3])
            if len(views) >= _MOST_CANDIDATES:
                break
        return list(views)

    def _dependent_variables(self, hidden: str) -> Iterator[str]:
        """The variables that depend on a hidden one through variables with at least as many states, nearest first.

        A directed path may climb to parents and then descend to children. It may not climb again, since a path that
        turns at a common child carries no dependence.
        """
        graph = self.graph
        wide_enough = nx.subgraph_view(graph._core, filter_node=lambda name: graph.sizes[name] >= graph.sizes[hidden])
        queue = [(hidden, True)]
        seen = set(queue)
        for variable, may_climb in queue:
            yield variable
            steps = [(neighbor, not graph.directed) for neighbor in wide_enough[variable]]
            if graph.directed and may_climb:
                steps += [(parent, True) for parent in wide_enough.predecessors(variable)]
            queue += [step for step in steps if step not in seen]
            seen.update(steps)
