"""Carrying out a plan: from moments to the views' tables, the hidden marginals, and the graph's own tables."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...errors import InputError, listing
from ...runtime.progress import Progress
from ..distribution import ExactMoments, Tables
from ..graph import Graph, Key
from .alignment import align
from .counting import Moment, count_moments
from .marginals import hidden_marginal
from .planning import Plan, View
from .potentials import fit_potentials
from .views import FLAGGED, decompose, stochastic, weakest_pair

_WEAK = 1e-4  # from exact moments, a canonical correlation below this would lose too many digits
_AGREE = 1e-7
_UNCONVERGED = "The fit of the log-potentials to the hidden marginals did not converge."


class Recovery:
    """The moment estimate `tables`, with `doubts` that bear on whether it can be trusted, and other `notes`.

    `source` is `ExactMoments`, or states [N, observed] and their weights. Call it in the working precision's scope.
    """

    def __init__(
        self, plan: Plan, source: Any, method: str | None, seed: int, dtype: np.dtype, progress: Progress
    ) -> None:
        self._plan, self._graph, self._dtype, self._progress = plan, plan.graph, dtype, progress
        self._exact = isinstance(source, ExactMoments)
        self._method = method or ("pseudoinverse" if self._exact else "composite")
        self.doubts: list[str] = []
        self.notes: list[str] = []
        self.gap = 0.0
        self._n = math.inf if self._exact else float(source[1].sum())
        self._moments = self._gather(source)
        self._solve(seed)
        if plan.aligned:
            untied = self._graph.with_ties([])
            for h, order in align(plan, *self._copies(untied)).items():
                self._views[h] = {view: table[order] for view, table in self._views[h].items()}
        self.tables = self._pooled(*self._copies(self._graph))
        if self._exact:
            self._verify(source)

    def _steps(self) -> Iterator[tuple[View, ...]]:
        """The views of every moment that is needed."""
        plan = self._plan
        yield from (*plan.bottlenecks.values(), *plan.exclusive.values())
        wanted = [(v, view) for group, views in plan.exclusive.items() for v, view in zip(group, views, strict=True)]
        wanted += [(h, (x,)) for x, h in self._graph.leaves.items() if x in plan._usable]
        routes = [(v, view, plan._known(v)) for v, view in wanted]
        routes += [(h, (x,), plan.bottlenecks[h]) for h, x in plan.shared.items() if h in plan.bottlenecks]
        for v, view, known in routes:
            other = plan._through(v, view, known)
            yield (view,) if other == view else (other, view)  # type: ignore[misc]

    def _gather(self, source: Any) -> dict[tuple[View, ...], Moment]:
        steps = {views: sum(views, ()) for views in self._steps()}
        if self._exact:
            found = {views: Moment(source.joint(names), math.inf) for views, names in steps.items()}
        else:
            column = {name: i for i, name in enumerate(self._graph.observed)}
            scopes = {views: tuple(column[name] for name in names) for views, names in steps.items()}
            counted = count_moments(source[0], source[1], list(self._graph.observed.values()), scopes.values())
            found = {views: counted[scope] for views, scope in scopes.items()}
        for views, moment in found.items():
            if not moment.n:
                raise InputError(
                    f"No row has all of {listing(steps[views])}, whose moments the plan needs. For EM alone, use "
                    "--no-moments (moments=False)."
                )
        return {views: Moment(m.table.reshape(list(map(self._plan._states, views))), m.n) for views, m in found.items()}

    def _solve(self, seed: int) -> None:
        """Each variable's table for each of its first views, [k, d]."""
        plan, graph = self._plan, self._graph
        self._views: dict[str, dict[View, np.ndarray]] = {
            v: {(v,): np.eye(graph.sizes[v])} for v in graph._core if v in graph.observed
        }
        weak, unwhitened = set(), []
        for h, views in plan.bottlenecks.items():
            self._progress.update(f"decomposing {h}")
            moment, k = self._moments[views], graph.sizes[h]
            test = weakest_pair(moment.table, k, moment.n)
            if test.singular_value < _WEAK if self._exact else test.p > FLAGGED:
                weak.add(h)
            found = decompose(moment.table, k, exact=self._exact, seed=seed)
            unwhitened += [h] * (not found.whitened)
            self._views[h] = dict(zip(views, found.tables, strict=True))
        for members in plan._families:
            solved = [h for h in members if h in plan.bottlenecks]
            if sound := [h for h in solved if h not in weak]:
                weak -= set(members)
            table = _matched([self._conditional(h, (plan.shared[h],)) for h in sound or solved])
            self._views |= {h: {(plan.shared[h],): table} for h in members}
        names = listing(h for h in graph.hidden if h in weak)
        if weak and self._exact:
            raise InputError(
                f"These moments do not have the rank of {names}: it has fewer states, or a view is blind to it."
            )
        if weak:
            self.doubts.append(
                f"The rank check cannot confirm the number of states of {names} (p > {FLAGGED}). There may be fewer, "
                "or the views may be too weak for this many rows, so the moment estimate is unreliable."
            )
        if unwhitened:
            self.notes.append(
                f"Whitening met a negative eigenvalue for {listing(unwhitened)}, a sign of noisy moments."
            )

    def _marginal(self, views: tuple[View, ...], tables: Sequence[np.ndarray]) -> np.ndarray:
        moment = self._moments[views]
        # A symbol that EM sent to zero must not make the table impossible.
        tables = tables if self._exact else [stochastic(table, 1e-9) for table in tables]
        found = hidden_marginal(moment.table, tables, self._method, tol=max(1e-2 / moment.n, 1e-13))
        self.gap = np.fmax(self.gap, found.gap)
        return stochastic(found.z.ravel()).reshape(found.z.shape)

    def _with(self, v: str, view: View) -> np.ndarray:
        """P(v, view), through a view of v that is known."""
        known = self._views[v]
        other = self._plan._through(v, view, list(known))
        assert other is not None
        if other == view:
            return self._marginal((view,), [known[view]])[:, None] * known[view]
        return self._marginal((other, view), [known[other], np.eye(self._plan._states(view))])

    def _conditional(self, v: str, view: View) -> np.ndarray:
        return self._views[v][view] if view in self._views[v] else stochastic(self._with(v, view))

    def _joint(self, group: tuple[str, ...]) -> np.ndarray:
        self._progress.update(f"recovering P({', '.join(group)})")
        views = self._plan.exclusive[group]
        tables = [self._conditional(v, view) for v, view in zip(group, views, strict=True)]
        for v, view, table in zip(group, views, tables, strict=True):
            if self._exact and np.linalg.svd(table, compute_uv=False)[-1] < _WEAK:
                raise InputError(f"In these moments {'+'.join(view)} cannot tell the states of {v} apart.")
        return self._marginal(views, tables)

    def _copies(self, graph: Graph) -> tuple[Tables, dict[Key, np.ndarray]]:
        """An estimate of each copy of a table that can be recovered, and of the probabilities of its rows."""
        plan = self._plan
        joints = {group: self._joint(group) for group in plan.exclusive}
        copies, weights = dict[Key, np.ndarray](), dict[Key, np.ndarray]()
        for key, scope in graph.scopes.items():
            if key in plan._usable and graph._is_conditional(key):
                joint = self._with(scope[0], scope[1:]) if key in graph.leaves else joints[scope]
                weights[key] = joint.sum(axis=-1, keepdims=True)
                known = self._views[scope[0]].get(scope[1:]) if key in graph.leaves else None
                copies[key] = stochastic(joint * (weights[key] > 1e-13)) if known is None else known
        if not graph.directed:
            potentials, converged = fit_potentials(plan, graph, joints, self._n, self._dtype, self._progress)
            copies |= potentials
            if not converged and _UNCONVERGED not in self.doubts:
                self.doubts.append(_UNCONVERGED)
        return copies, weights

    def _pooled(self, copies: Tables, weights: dict[Key, np.ndarray]) -> Tables:
        tables = dict(copies)
        for keys in self._graph._copies.values():
            if used := [key for key in keys if key in weights]:
                mass: Any = sum(weights[key] for key in used)
                if self._exact and mass.min() < 1e-6:
                    raise InputError(f"In these moments some states of the parents of {keys[0]} all but never occur.")
                tables |= dict.fromkeys(
                    keys, stochastic(np.sum([(weights[key] + 1e-300) * copies[key] for key in used], axis=0))
                )
        return tables

    def _verify(self, source: ExactMoments) -> None:
        """From exact moments the tables must give those moments back."""
        fitted = ExactMoments(self._graph, self.tables)
        for views, moment in self._moments.items():
            if abs(fitted.joint(names := sum(views, ())).ravel() - moment.table.ravel()).max() > _AGREE:
                raise InputError(
                    f"No tables were found that give the exact moments of {listing(names)}. They may come from another "
                    "graph, or have views too weak to resolve."
                )


def _matched(tables: Sequence[np.ndarray]) -> np.ndarray:
    """The mean of several estimates of one table, once their rows are matched to the most typical one's."""
    from scipy.optimize import linear_sum_assignment

    def towards(reference: np.ndarray) -> np.ndarray:
        return np.array([a[linear_sum_assignment(abs(reference[:, None] - a).sum(axis=2))[1]] for a in tables])

    reference = min(tables[:20], key=lambda table: abs(towards(table) - table).sum())
    return towards(towards(reference).mean(axis=0)).mean(axis=0)
