"""The plan by which moments recover a graph's tables. It is made from the graph alone.

A *view* of a hidden variable is an observed variable that depends on it, and has at least as many states. A hidden
variable is a *bottleneck* if three of its views are independent given it. A tensor decomposition then gives each view's
conditional table. A set of hidden variables has *exclusive views* if each member has a view that depends on the set
only through that member. Those views' joint table then gives the joint distribution of the set.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, cast

from ...errors import InputError, listing, printable, unknown
from ...keywords import Keyword
from ..graphs.graph import MOST_CELLS, Graph, Key, as_graph
from .independence import View, ViewFinder

ESTIMATORS = ("auto", "ml", "pl")
MOST_ALIGNED = 6  # the most states whose permutations are searched, to match the labels of two hidden variables
_MOST_TRIALS = 100_000  # in the search for one set's exclusive views
_LAST_STEPS = {None: "Normalise", "ml": "Fit by supervised likelihood", "pl": "Fit by pseudolikelihood"}


class Plan:
    """How moments will recover a graph's tables. Printing it gives the steps in words.

    Attributes:
        bottlenecks: for each hidden variable that is decomposed, its three views. A view is a tuple of names.
        shared: for each hidden variable that is known through a tied table, the leaf that has that table.
        exclusive: for each set of variables whose joint distribution is recovered, a view of each variable.
        aligned: whether the labels of separately decomposed variables must be matched, because tables are tied.
        estimator: for an undirected graph, `ml` or `pl`.
    """

    def __init__(self, graph: Graph, estimator: str | None) -> None:
        self.graph = graph
        self.estimator = None if graph.directed else estimator
        self._finder = ViewFinder(graph)
        triples = {hidden: self._finder.three_views(hidden) for hidden in graph.hidden}
        self.bottlenecks = {hidden: views for hidden, views in triples.items() if views}

        # A family is a set of hidden variables that share a leaf's table, and so the labels of their states.
        self.shared: dict[str, str] = {}
        self._families: list[list[str]] = []
        self._plan_shared_tables()
        # A family's first member leads it, and any other hidden variable leads itself.
        self._leaders = {hidden: hidden for hidden in graph.hidden}
        self._leaders |= {hidden: family[0] for family in self._families for hidden in family}

        self.exclusive: dict[tuple[str, ...], tuple[View, ...]] = {}
        self._recoverable: set[Key] = set()
        self._plan_tables()
        # Pseudolikelihood needs the joint distribution of each variable with each group of its neighbors.
        self._pieces: dict[str, list[tuple[str, ...]]] = {}
        if self.estimator == "pl":
            self._plan_neighborhoods()
        self.aligned = self._needs_alignment()

    def __repr__(self) -> str:
        lines = [f"Decompose {hidden} from the views {_text(views)}." for hidden, views in self.bottlenecks.items()]
        lines += [f"Share one leaf table, and so the labels, among {listing(family)}." for family in self._families]
        lines += [
            f"Recover P({', '.join(group)}) from {_text(views)}."
            for group, views in self.exclusive.items()
            if len(group) > 1
        ]
        if self.aligned:
            lines.append("Match the labels, so that tied tables agree.")
        lines.append(f"{_LAST_STEPS[self.estimator]} to get the tables.")
        return "\n".join(map(printable, lines))

    def _known_views(self, variable: str) -> tuple[View, ...]:
        """The views whose tables, given this variable, are known before any joint distribution is recovered."""
        if variable in self.graph.observed:
            return ((variable,),)
        if variable in self.shared:
            return ((self.shared[variable],),)
        return self.bottlenecks.get(variable, ())

    def _plan_shared_tables(self) -> None:
        """Find the families in which one decomposed member gives a tied leaf table of full rank to the others."""
        graph = self.graph
        for group in graph.tied:
            leaves = [cast(str, key) for key in group if key in graph.leaves]
            leaf_of = {graph.leaves[leaf]: leaf for leaf in leaves if graph.leaves[leaf] not in self.shared}
            shape = graph.shape(group[0])
            can_have_full_rank = shape[-1] >= shape[0]
            if len(leaf_of) > 1 and can_have_full_rank and leaf_of.keys() & self.bottlenecks.keys():
                self.shared |= leaf_of
                self._families.append(list(leaf_of))

    def _plan_tables(self) -> None:
        """Plan the recovery of each table. Tied probabilities need only one copy, but tied potentials need all."""
        for copies in self.graph._tied_groups.values():
            obstacles = [self._plan_table(key) for key in copies]
            if all(obstacles) or (any(obstacles) and not self.graph._is_conditional(copies[0])):
                raise _refusal(next(filter(None, obstacles)))

    def _plan_table(self, key: Key) -> str:
        """Plan the recovery of one copy of a table. Return the obstacle in words, or an empty string."""
        scope = self.graph.scopes[key]
        obstacle = self._lack_of_views(scope[:1]) if key in self.graph.leaves else self._plan_joint(scope)
        if not obstacle:
            self._recoverable.add(key)
        return obstacle

    def _plan_neighborhoods(self) -> None:
        for variable in self.graph._core:
            self._pieces[variable] = self._neighborhood(variable)
            for piece in self._pieces[variable]:
                obstacle = self._plan_joint(piece)
                if obstacle:
                    raise _refusal(f"{obstacle} Pseudolikelihood needs that set, but estimator ml may not.")

    def _lack_of_views(self, variables: Sequence[str]) -> str:
        """Why one of these variables has no view with a known table, or an empty string if each has one."""
        for hidden in variables:
            if self._known_views(hidden):
                continue
            views = self._finder.candidates(hidden)
            if len(views) > 2:
                lack = f"no three of {_text(views)} are independent given it"
            elif views:
                lack = f"only {_text(views)} can show that many"
            else:
                lack = "none can show that many"
            k = self.graph.sizes[hidden]
            return f"{hidden} is no bottleneck. It needs three observed views of its {k} states, and {lack}."
        return ""

    def _plan_joint(self, group: tuple[str, ...]) -> str:
        """Find exclusive views for a set of variables. Return the obstacle in words, or an empty string."""
        obstacle = self._lack_of_views(group)
        if obstacle or group in self.exclusive:
            return obstacle
        where = f"the set {{{', '.join(group)}}}"
        for name in group:
            if next(self._exclusive_views(name, group), None) is None:
                reason = f"given {name}, each of its views still depends on the others"
                return f"{name} has no exclusive view in {where}: {reason}."
        longest = 0
        for chosen in islice(self._compatible_views(group, ()), _MOST_TRIALS):
            longest = max(longest, len(chosen))
            if longest == len(group):
                if self._finder.states(sum(chosen, ())) > MOST_CELLS:
                    return f"the views of {where} would need a table of over 2^22 cells."
                self.exclusive[group] = chosen
                return ""
        return f"{group[longest]} has no exclusive view in {where} that is also independent of the others' views."

    def _exclusive_views(self, variable: str, group: tuple[str, ...]) -> Iterator[View]:
        """The variable's views that depend on the group only through it, and whose tables can be recovered."""
        finder = self._finder
        known = self._known_views(variable)
        for view in finder.candidates(variable) if variable in self.graph.hidden else known:
            if finder.are_independent(view, group, variable) and finder.helper_view(variable, view, known):
                yield view

    def _compatible_views(self, group: tuple[str, ...], chosen: tuple[View, ...]) -> Iterator[tuple[View, ...]]:
        """Search depth first: yield the views chosen for the group's first variables, and each way to extend them."""
        yield chosen
        if len(chosen) == len(group):
            return
        are_independent = self._finder.are_independent
        variable = group[len(chosen)]
        for view in self._exclusive_views(variable, group):
            if all(
                are_independent(view, earlier_view, variable) and are_independent(view, earlier_view, earlier)
                for earlier, earlier_view in zip(group, chosen, strict=False)
            ):
                yield from self._compatible_views(group, (*chosen, view))

    def _neighborhood(self, variable: str) -> list[tuple[str, ...]]:
        """The variable together with each group of its neighbors that stay connected when it is removed."""
        neighbors = list(self.graph._core[variable])
        if self._finder.states((variable, *neighbors)) > 2**16:
            raise _refusal(f"{variable} and its neighbors have over 2^16 states, too many for pseudolikelihood.")
        groups: list[list[str]] = []
        for neighbor in neighbors:
            for group in groups:
                if not self._finder.are_independent([neighbor], group[:1], variable):
                    group.append(neighbor)
                    break
            else:
                groups.append([neighbor])
        return [(variable, *group) for group in groups] or [(variable,)]

    def _needs_alignment(self) -> bool:
        """Whether variables of different families lie along the same axis of tied tables."""
        is_needed = False
        for group in self.graph.tied:
            scopes = [self.graph.scopes[key] for key in group if key in self._recoverable]
            for variables in zip(*scopes, strict=True):
                if len({self._leaders.get(name) for name in variables}) > 1:
                    is_needed = True
                    if self.graph.sizes[variables[0]] > MOST_ALIGNED:
                        raise _refusal(
                            f"{listing(dict.fromkeys(variables))} share a table but no leaf table, and labels are "
                            f"matched for at most {MOST_ALIGNED} states. Tie their leaves too."
                        )
        return is_needed


def _refusal(reason: str) -> InputError:
    return InputError(f"Moments cannot identify this graph: {reason} For EM alone, use {Keyword('moments', False)}.")


def _text(views: Sequence[View]) -> str:
    return listing("+".join(view) for view in views)


def plan(graph: Any, estimator: str = "auto") -> Plan:
    """The steps by which the method of moments will recover a graph's tables.

    If moments cannot identify the graph, the error names the variable at fault and the reason.

    An undirected graph's log-potentials are fitted to the recovered marginals, as if the hidden variables had been
    observed. The `estimator` for that fit is `ml`, the likelihood, or `pl`, the pseudolikelihood. `auto` takes `ml` if
    the variables that are not leaves have at most 4,096 joint states.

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
    states = math.prod(graph.sizes[name] for name in graph._core)
    if estimator == "ml" and states > 2**24 and not graph.directed:
        raise InputError("The supervised likelihood sums over at most 2^24 states, and this graph has more. Use pl.")
    if estimator == "auto":
        estimator = "ml" if states <= 2**12 else "pl"
    return Plan(graph, estimator)
