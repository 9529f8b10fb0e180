"""Which observed variables show which hidden ones: bottlenecks and exclusive views, found from the graph alone."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import combinations, islice
from typing import Any

import networkx as nx

from ...errors import InputError, listing, printable, unknown
from ..graph import MOST_CELLS, Graph, Key, as_graph

View = tuple[str, ...]  # an observed variable, or sibling leaves merged to have enough states
ESTIMATORS = ("auto", "ml", "pl")
_NEAREST = 40  # views tried for each variable
_MOST_TRIALS = 100_000  # in the search for one set's exclusive views
MOST_ALIGNED = 6  # states, for a search over their permutations


class Plan:
    """How moments will recover a graph's tables. Printing it gives the steps in words.

    Attributes:
        bottlenecks: for each hidden variable that is decomposed, its three views. A view is a tuple of names.
        shared: for each hidden variable that is known through a tied table, the leaf that has it.
        exclusive: for each set of variables whose joint distribution is recovered, a view of each.
        aligned: whether the labels of separately decomposed variables must be matched, because tables are tied.
        estimator: for an undirected graph, `ml` or `pl`.
    """

    def __init__(self, graph: Graph, estimator: str | None) -> None:
        self.graph, self.estimator = graph, None if graph.directed else estimator
        self._separated, self._candidates = cache(self._find_separated), cache(self._find_candidates)
        found = {h: self._triple(h) for h in graph.hidden}
        self.bottlenecks = {h: views for h, views in found.items() if views}
        self.shared: dict[str, str] = {}
        self._families: list[list[str]] = []  # variables that share a leaf's table, and so their labels
        for group in graph.tied:
            members = {graph.leaves[x]: x for x in group if x in graph.leaves and graph.leaves[x] not in self.shared}  # type: ignore[index]
            k, d = graph.shape(group[0])[0], graph.shape(group[0])[-1]
            if len(members) > 1 and d >= k and members.keys() & self.bottlenecks.keys():
                self.shared |= members  # type: ignore[arg-type]
                self._families.append(list(members))
        self.exclusive: dict[tuple[str, ...], tuple[View, ...]] = {}
        self._usable: set[Key] = set()  # the copies of tables that are recovered
        self._pieces: dict[str, list[tuple[str, ...]]] = {}
        for copies in graph._copies.values():
            reasons = [self._admit(key) for key in copies]
            if all(reasons) or (any(reasons) and not graph._is_conditional(copies[0])):
                raise self._refusal(next(filter(None, reasons)))
        for v in graph._core if self.estimator == "pl" else ():
            self._pieces[v] = self._neighborhood(v)
            for piece in self._pieces[v]:
                if reason := self._view_set(piece):
                    raise self._refusal(f"{reason} Pseudolikelihood needs that set, but estimator ml may not.")
        self.aligned = self._needs_alignment()

    @staticmethod
    def _refusal(reason: str) -> InputError:
        return InputError(
            f"Moments cannot identify this graph: {reason} For EM alone, use --no-moments (moments=False)."
        )

    def __repr__(self) -> str:
        lines = [f"Decompose {h} from the views {_text(views)}." for h, views in self.bottlenecks.items()]
        lines += [f"Share one leaf table, and so the labels, among {listing(members)}." for members in self._families]
        lines += [
            f"Recover P({', '.join(group)}) from {_text(views)}."
            for group, views in self.exclusive.items()
            if len(group) > 1
        ]
        lines += ["Match the labels, so that tied tables agree."] * self.aligned
        last = {None: "Normalise", "ml": "Fit by supervised likelihood", "pl": "Fit by pseudolikelihood"}
        return "\n".join(map(printable, [*lines, f"{last[self.estimator]} to get the tables."]))

    # The graph's independences.

    def _find_separated(self, a: str, b: str, given: str) -> bool:
        network = self.graph._network
        if a == b or given in (a, b):
            return given in (a, b)
        if given in (self.graph.leaves.get(a), self.graph.leaves.get(b)):
            return True
        if self.graph.directed:
            return bool(nx.is_d_separator(network, a, b, given))
        return not nx.has_path(nx.restricted_view(network, [given], []), a, b)

    def _independent(self, first: Sequence[str], second: Sequence[str], given: str) -> bool:
        return all(self._separated(min(a, b), max(a, b), given) for a in first for b in second)

    @cached_property
    def _own_views(self) -> dict[str, list[View]]:
        """By the variable that they show directly."""
        graph = self.graph
        views: dict[str, list[View]] = {v: [(v,)] if v in graph.observed else [] for v in graph._core}
        small: dict[str, View] = {}
        for x, h in graph.leaves.items():
            if graph.sizes[x] >= graph.sizes[h]:
                views[h].append((x,))
            elif self._states(merged := (*small.pop(h, ()), x)) >= graph.sizes[h]:
                views[h].append(merged)
            else:
                small[h] = merged
        return views

    def _states(self, view: View) -> int:
        return math.prod(self.graph.sizes[x] for x in view)

    def _find_candidates(self, h: str) -> list[View]:
        """The nearest views that can have rank k: those reached through variables with k states or more."""
        graph, k = self.graph, self.graph.sizes[h]
        wide = nx.subgraph_view(graph._core, filter_node=lambda v: graph.sizes[v] >= k)

        def reached() -> Iterator[str]:
            # Upwards and then downwards: a path that turns at a common child carries no dependence.
            level, seen = [(h, True)], {(h, True)}
            for v, upwards in level:
                yield v
                steps = [(u, not graph.directed) for u in wide[v]]
                steps += [(u, True) for u in wide.predecessors(v)] if graph.directed and upwards else []
                level += [step for step in steps if step not in seen]
                seen.update(steps)

        found: dict[View, None] = {}
        for v in reached():
            found |= dict.fromkeys(self._own_views[v][:3])
            if len(found) >= _NEAREST:
                break
        return list(found)

    def _triple(self, h: str) -> tuple[View, ...]:
        views = self._candidates(h)
        for last in range(len(views)):
            earlier = [view for view in views[:last] if self._independent(view, views[last], h)]
            for a, b in combinations(earlier, 2):
                if self._independent(a, b, h) and self._states(a + b + views[last]) <= MOST_CELLS:
                    return views[last], b, a
        return ()

    # What is then known of each variable.

    def _known(self, v: str) -> tuple[View, ...]:
        """The views whose tables given v come first."""
        if v in self.graph.observed:
            return ((v,),)
        return ((self.shared[v],),) if v in self.shared else self.bottlenecks.get(v, ())

    def _through(self, v: str, view: View, known: Sequence[View]) -> View | None:
        """A known view from which P(view | v) follows."""
        if view in known:
            return view
        return next((other for other in reversed(known) if self._independent(view, other, v)), None)

    def _admit(self, key: Key) -> str:
        """Plan one copy of a table, or say why not."""
        graph, scope = self.graph, self.graph.scopes[key]
        reason = self._unsolved(scope[:1]) if key in graph.leaves else self._view_set(scope)
        if not reason:
            self._usable.add(key)
        return reason

    def _unsolved(self, variables: Sequence[str]) -> str:
        for h in variables:
            if not self._known(h):
                k, views = self.graph.sizes[h], self._candidates(h)
                lack = f"only {_text(views)} can" if views else "none can"
                lack = (
                    f"no three of {_text(views)} are independent given it"
                    if len(views) > 2
                    else f"{lack} show that many"
                )
                return f"{h} is no bottleneck. It needs three observed views of its {k} states, and {lack}."
        return ""

    def _view_set(self, group: tuple[str, ...]) -> str:
        """Find exclusive views for a set of variables, or say why there are none."""
        if group in self.exclusive or self._unsolved(group):
            return self._unsolved(group)

        def options(v: str) -> Iterator[View]:
            for view in self._candidates(v) if v in self.graph.hidden else self._known(v):
                if self._independent(view, group, v) and self._through(v, view, self._known(v)):
                    yield view

        def extend(chosen: tuple[View, ...]) -> Iterator[tuple[View, ...]]:
            yield chosen
            if len(chosen) < len(group):
                v = group[len(chosen)]
                for view in options(v):
                    pairs = zip(group, chosen, strict=False)
                    if all(
                        self._independent(view, other, v) and self._independent(view, other, u) for u, other in pairs
                    ):
                        yield from extend((*chosen, view))

        where = f"the set {{{', '.join(group)}}}"
        for v in group:
            if next(options(v), None) is None:
                return (
                    f"{v} has no exclusive view in {where}: given {v}, each of its views still depends on the others."
                )
        deepest = 0
        for chosen in islice(extend(()), _MOST_TRIALS):
            if (deepest := max(deepest, len(chosen))) == len(group):
                if self._states(sum(chosen, ())) > MOST_CELLS:
                    return f"the views of {where} would need a table of over 2^22 cells."
                self.exclusive[group] = chosen
                return ""
        return f"{group[deepest]} has no exclusive view in {where} that is also independent of the others' views."

    def _neighborhood(self, v: str) -> list[tuple[str, ...]]:
        """v with each group of its neighbors that stay connected without it."""
        core, groups = self.graph._core, list[list[str]]()
        for u in core[v]:
            group = next((group for group in groups if not self._independent([u], group[:1], v)), None)
            groups.append([u]) if group is None else group.append(u)
        if math.prod(self.graph.sizes[u] for u in (v, *core[v])) > 2**16:
            raise self._refusal(f"{v} and its neighbors have over 2^16 states, too many for pseudolikelihood.")
        return [(v, *group) for group in groups] or [(v,)]

    @cached_property
    def _units(self) -> dict[str, str]:
        """For each hidden variable, the first one that has the same labels."""
        return {h: h for h in self.graph.hidden} | {h: members[0] for members in self._families for h in members}

    def _needs_alignment(self) -> bool:
        needed = False
        for group in self.graph.tied:
            for axis in zip(*(self.graph.scopes[key] for key in group if key in self._usable), strict=True):
                if len({self._units.get(v) for v in axis}) > 1:
                    needed = True
                    if self.graph.sizes[axis[0]] > MOST_ALIGNED:
                        raise self._refusal(
                            f"{listing(dict.fromkeys(axis))} share a table but no leaf table, and labels are matched "
                            f"for at most {MOST_ALIGNED} states. Tie their leaves too."
                        )
        return needed


def _text(views: Sequence[View]) -> str:
    return listing("+".join(view) for view in views)


def plan(graph: Any, estimator: str = "auto") -> Plan:
    """Find the bottlenecks and exclusive views, or refuse with the variable at fault and the reason.

    An undirected graph's `estimator` is `ml`, the supervised likelihood, or `pl`. `auto` takes `ml` for up to 4,096
    states of the variables that are not leaves.

    >>> from ebmjax import latent
    >>> latent.plan(latent.bridge(3, 5))
    Decompose h1 from the views x2a, x1b, x1a.
    Decompose h2 from the views x1a, x2b, x2a.
    Recover P(h1, h2) from x1a, x2a.
    Normalise to get the tables.
    """
    graph = as_graph(graph)
    if estimator not in ESTIMATORS:
        raise unknown("estimator", estimator, ESTIMATORS)
    states = math.prod(graph.sizes[v] for v in graph._core)
    if estimator == "ml" and states > 2**24 and not graph.directed:
        raise InputError("The supervised likelihood sums over at most 2^24 states, and this graph has more. Use pl.")
    return Plan(graph, ("ml" if states <= 2**12 else "pl") if estimator == "auto" else estimator)
