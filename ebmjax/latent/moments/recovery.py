"""The method of moments, which carries out a `Plan`.

A *view* of a hidden variable is an observed variable that depends on it. Tensor decompositions give the views'
conditional tables. Those give the hidden variables' joint distributions, and these give the graph's tables.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...errors import InputError, listing
from ...keywords import Keyword
from ...runtime.progress import Progress
from ..graphs.distribution import ExactMoments, Tables
from ..graphs.graph import Graph, Key
from .alignment import align
from .counting import Moment, count_moments
from .independence import View
from .marginals import hidden_marginal
from .planning import Plan
from .potentials import fit_potentials
from .views import RANK_TEST_LEVEL, decompose, stochastic, weakest_pair

_LEAST_CORRELATION = 1e-4  # from exact moments, a canonical correlation below this would lose too many digits
_EXACT_TOLERANCE = 1e-7  # how closely the recovered tables must give exact moments back


class Recovery:
    """The moment estimate of a graph's tables. Construct it within the scope of the working precision.

    `source` is `ExactMoments`, or a pair of the observed states [N, observed variables] and the rows' weights [N].

    Attributes:
        tables: the estimate.
        warnings: reasons not to trust the estimate.
        notes: other remarks on it.
        gap: the largest bound on a composite likelihood's distance from its maximum, for one row.
    """

    def __init__(
        self, plan: Plan, source: Any, method: str | None, seed: int, dtype: np.dtype, progress: Progress
    ) -> None:
        self._plan = plan
        self._graph = plan.graph
        self._dtype = dtype
        self._progress = progress
        self._is_exact = isinstance(source, ExactMoments)
        self._method = method or ("pseudoinverse" if self._is_exact else "composite")
        self._n = math.inf if self._is_exact else float(source[1].sum())
        self._potentials_converged = True
        self.warnings: list[str] = []
        self.notes: list[str] = []
        self.gap = 0.0

        self._moments = self._gather_moments(source)
        # For each variable, P(view | variable) [k, d] of the views that are known. An observed variable shows itself.
        self._view_tables: dict[str, dict[View, np.ndarray]] = {
            name: {(name,): np.eye(size)} for name, size in self._graph.observed.items() if name in self._graph._core
        }
        self._decompose(seed)
        if plan.aligned:
            estimates, weights = self._estimates(self._graph.with_ties([]))
            for hidden, order in align(plan, estimates, weights).items():
                self._view_tables[hidden] = {view: table[order] for view, table in self._view_tables[hidden].items()}
        self.tables = self._pooled(*self._estimates(self._graph))
        if not self._potentials_converged:
            self.warnings.append("The fit of the log-potentials to the hidden marginals did not converge.")
        if self._is_exact:
            self._verify()

    def _needed_moments(self) -> Iterator[tuple[View, ...]]:
        """The views of each joint table that the plan reads."""
        plan = self._plan
        yield from plan.bottlenecks.values()
        yield from plan.exclusive.values()
        # Each of these pairs of a variable and a view needs P(view | variable), by way of a view whose table is known.
        wanted = [pair for group, views in plan.exclusive.items() for pair in zip(group, views, strict=True)]
        wanted += [(parent, (leaf,)) for leaf, parent in self._graph.leaves.items() if leaf in plan._recoverable]
        routes = [(variable, view, plan._known_views(variable)) for variable, view in wanted]
        for hidden, leaf in plan.shared.items():
            if hidden in plan.bottlenecks:
                routes.append((hidden, (leaf,), plan.bottlenecks[hidden]))
        for variable, view, known in routes:
            helper = plan._finder.helper_view(variable, view, known)
            assert helper is not None
            yield (view,) if helper == view else (helper, view)

    def _gather_moments(self, source: Any) -> dict[tuple[View, ...], Moment]:
        """Each joint table that the plan reads, with an axis for each view."""
        names_in = {views: sum(views, ()) for views in self._needed_moments()}
        if self._is_exact:
            moments = {views: Moment(source.joint(names), math.inf) for views, names in names_in.items()}
        else:
            x, weight = source
            column = {name: i for i, name in enumerate(self._graph.observed)}
            scopes = {views: tuple(column[name] for name in names) for views, names in names_in.items()}
            counted = count_moments(x, weight, list(self._graph.observed.values()), scopes.values())
            moments = {views: counted[scope] for views, scope in scopes.items()}
        for views, moment in moments.items():
            if not moment.n:
                raise InputError(
                    f"No row has all of {listing(names_in[views])}, whose moments the plan needs. For EM alone, use "
                    f"{Keyword('moments', False)}."
                )
            moments[views] = Moment(moment.table.reshape([self._plan._finder.states(view) for view in views]), moment.n)
        return moments

    def _decompose(self, seed: int) -> None:
        """Find the tables of each decomposed variable's three views, and then the leaf tables that are shared."""
        plan = self._plan
        unconfirmed = set()
        unwhitened = []
        for hidden, views in plan.bottlenecks.items():
            self._progress.update(f"decomposing {hidden}")
            moment = self._moments[views]
            k = self._graph.sizes[hidden]
            test = weakest_pair(moment.table, k, moment.n)
            lacks_rank = test.singular_value < _LEAST_CORRELATION if self._is_exact else test.p > RANK_TEST_LEVEL
            if lacks_rank:
                unconfirmed.add(hidden)
            decomposition = decompose(moment.table, k, exact=self._is_exact, seed=seed)
            if not decomposition.whitened:
                unwhitened.append(hidden)
            self._view_tables[hidden] = dict(zip(views, decomposition.tables, strict=True))

        for family in plan._families:
            decomposed = [hidden for hidden in family if hidden in plan.bottlenecks]
            confirmed = [hidden for hidden in decomposed if hidden not in unconfirmed]
            if confirmed:
                unconfirmed -= set(family)
            estimates = [self._view_table(hidden, (plan.shared[hidden],)) for hidden in confirmed or decomposed]
            table = _mean_of_matched(estimates)
            self._view_tables |= {hidden: {(plan.shared[hidden],): table} for hidden in family}

        names = listing(hidden for hidden in self._graph.hidden if hidden in unconfirmed)
        if unconfirmed and self._is_exact:
            raise InputError(
                f"These moments do not have the rank of {names}: it has fewer states, or a view does not depend on it."
            )
        if unconfirmed:
            self.warnings.append(
                f"The rank check cannot confirm the number of states of {names} (p > {RANK_TEST_LEVEL}). There may be "
                "fewer, or the views may be too weak for this many rows, so the moment estimate is unreliable."
            )
        if unwhitened:
            self.notes.append(
                f"Whitening met a negative eigenvalue for {listing(unwhitened)}, a sign of noisy moments."
            )

    def _marginal(self, views: tuple[View, ...], tables: Sequence[np.ndarray]) -> np.ndarray:
        """The joint distribution of the variables behind these views, given each view's table."""
        moment = self._moments[views]
        if not self._is_exact:
            # A symbol to which EM gave no probability must not make the observed table impossible.
            tables = [stochastic(table, 1e-9) for table in tables]
        marginal = hidden_marginal(moment.table, tables, self._method, tol=max(1e-2 / moment.n, 1e-13))
        self.gap = np.fmax(self.gap, marginal.gap)
        return stochastic(marginal.z.ravel()).reshape(marginal.z.shape)

    def _joint_with_view(self, variable: str, view: View) -> np.ndarray:
        """P(variable, view), by way of a view of the variable whose table is known."""
        finder = self._plan._finder
        known = self._view_tables[variable]
        helper = finder.helper_view(variable, view, list(known))
        assert helper is not None
        if helper == view:
            return self._marginal((view,), [known[view]])[:, None] * known[view]
        return self._marginal((helper, view), [known[helper], np.eye(finder.states(view))])

    def _view_table(self, variable: str, view: View) -> np.ndarray:
        """P(view | variable), [k, d]."""
        known = self._view_tables[variable]
        return known[view] if view in known else stochastic(self._joint_with_view(variable, view))

    def _joint(self, group: tuple[str, ...]) -> np.ndarray:
        """The joint distribution of a set of variables that has exclusive views."""
        self._progress.update(f"recovering P({', '.join(group)})")
        views = self._plan.exclusive[group]
        tables = [self._view_table(variable, view) for variable, view in zip(group, views, strict=True)]
        for variable, view, table in zip(group, views, tables, strict=True):
            if self._is_exact and np.linalg.svd(table, compute_uv=False)[-1] < _LEAST_CORRELATION:
                raise InputError(f"In these moments {'+'.join(view)} cannot tell the states of {variable} apart.")
        return self._marginal(views, tables)

    def _estimates(self, graph: Graph) -> tuple[Tables, dict[Key, np.ndarray]]:
        """An estimate of each copy of a table that can be recovered, and the probabilities of that table's rows."""
        plan = self._plan
        joints = {group: self._joint(group) for group in plan.exclusive}
        estimates: Tables = {}
        weights: dict[Key, np.ndarray] = {}
        for key, scope in graph.scopes.items():
            if key not in plan._recoverable or not graph._is_conditional(key):
                continue
            if key in graph.leaves:
                joint = self._joint_with_view(scope[0], scope[1:])
                known = self._view_tables[scope[0]].get(scope[1:])
            else:
                joint = joints[scope]
                known = None
            weights[key] = joint.sum(axis=-1, keepdims=True)
            estimates[key] = stochastic(joint * (weights[key] > 1e-13)) if known is None else known
        if not graph.directed:
            potentials, converged = fit_potentials(plan, graph, joints, self._n, self._dtype, self._progress)
            estimates |= potentials
            self._potentials_converged &= converged
        return estimates, weights

    def _pooled(self, estimates: Tables, weights: dict[Key, np.ndarray]) -> Tables:
        """The graph's tables, in which each row of a tied table is the weighted mean of that row's estimates."""
        tables = dict(estimates)
        for keys in self._graph._tied_groups.values():
            estimated = [key for key in keys if key in weights]
            if not estimated:
                continue
            row_weights = np.sum([weights[key] for key in estimated], axis=0)
            if self._is_exact and row_weights.min() < 1e-6:
                raise InputError(f"In these moments some states of the parents of {keys[0]} all but never occur.")
            total = np.sum([(weights[key] + 1e-300) * estimates[key] for key in estimated], axis=0)
            tables |= dict.fromkeys(keys, stochastic(total))
        return tables

    def _verify(self) -> None:
        """Refuse tables that do not give back the exact moments from which they came."""
        fitted = ExactMoments(self._graph, self.tables)
        for views, moment in self._moments.items():
            names = sum(views, ())
            if abs(fitted.joint(names).ravel() - moment.table.ravel()).max() > _EXACT_TOLERANCE:
                raise InputError(
                    f"No tables were found that give the exact moments of {listing(names)}. They may come from another "
                    "graph, or have views too weak to resolve."
                )


def _mean_of_matched(tables: Sequence[np.ndarray]) -> np.ndarray:
    """The mean of several estimates of one table, once their rows are matched to those of the most typical estimate."""
    from scipy.optimize import linear_sum_assignment

    def matched_to(reference: np.ndarray) -> np.ndarray:
        distances = (abs(reference[:, None] - table).sum(axis=2) for table in tables)
        orders = (linear_sum_assignment(distance)[1] for distance in distances)
        return np.array([table[order] for table, order in zip(tables, orders, strict=True)])

    most_typical = min(tables[:20], key=lambda table: abs(matched_to(table) - table).sum())
    first_mean = matched_to(most_typical).mean(axis=0)
    return matched_to(first_mean).mean(axis=0)
