"""A fitted latent graph."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import InputError
from ...fitting.result.prediction import decode
from ...models import Model
from ...models.copies import labelled
from ...pandas_labels import is_pandas
from ...runtime.host import Seed, on_host
from ...runtime.progress import with_progress
from ..em.likelihoods import hidden_states
from ..graphs.distribution import Tables, as_potts, centred, checked_tables, sample
from ..graphs.graph import Key
from ..moments.planning import Plan, plan
from .base import LatentFit

if TYPE_CHECKING:
    import pandas as pd


class GraphFit(LatentFit):
    """A fitted `Graph`.

    Attributes:
        tables: the estimated tables, by variable or by edge. An undirected graph's log-potentials sum to zero along
            each axis.
        plan: the steps by which the method of moments recovered the tables.
        gap: how precisely the moment estimate was computed. Each hidden marginal maximises a composite likelihood, and
            this is the largest bound on the shortfall from that maximum, per row.
        model, params: an undirected graph as an ordinary `Potts` model of all its variables, hidden ones first.
    """

    gap: float
    _kind = "graph"

    def _title(self) -> str:
        used = [run.label for run in self.starts]
        if not used:
            method = "moments"
        elif "moments" in used:
            method = "moments and EM"
        else:
            method = "EM"
        return f"{'Directed' if self.graph.directed else 'Undirected'} latent graph by {method}"

    @cached_property
    def plan(self) -> Plan:
        return plan(self.graph, self._settings["estimator"] or "auto")

    @cached_property
    def _potts(self) -> tuple[Model, Any]:
        if self.graph.directed:
            raise InputError("A directed graph has conditional tables, and no energy. Use .tables.")
        model, params = as_potts(self.graph, self.tables, list(self.graph.sizes))
        levels = [self.coding.get(name, range(size)) for name, size in self.graph.sizes.items()]
        return labelled(model, model.labels, levels), params

    @property
    def model(self) -> Model:
        return self._potts[0]

    @property
    def params(self) -> Any:
        return self._potts[1]

    @with_progress
    def posteriors(self, data: Any) -> dict[str, np.ndarray]:
        """P(state | the row) for each hidden variable, [N, k]."""
        return dict(zip(self.graph.hidden, self._infer(hidden_states, self.encode(data), maximise=False), strict=True))

    def predict(self, data: Any) -> "pd.DataFrame":
        """The jointly most probable hidden states of each row. A DataFrame's rows keep their index."""
        import pandas as pd

        indicators = self._infer(hidden_states, self.encode(data), maximise=True)
        states = {name: each.argmax(axis=1) for name, each in zip(self.graph.hidden, indicators, strict=True)}
        return pd.DataFrame(states, index=data.index if is_pandas(data) else None)

    @on_host()
    def sample(self, n: int, *, seed: Seed = 0, **options: Any) -> "pd.DataFrame":
        """Rows drawn from the fitted graph, as labels. The options are those of `latent.sample`."""
        states = sample(self.graph, self.tables, n, seed=seed, **options)
        levels = {name: self.coding.get(name, range(self.graph.sizes[name])) for name in states}
        return decode(levels, states.to_numpy())

    def relabelled(self, reference: Mapping[Any, Any]) -> Tables:
        """The tables with the hidden states renumbered to match the `reference` tables, such as the true ones."""
        from scipy.optimize import linear_sum_assignment

        graph = self.graph
        tables = dict(self.tables)
        targets = {
            key: table if graph._is_conditional(key) else centred(table)
            for key, table in checked_tables(graph, reference).items()
        }
        matched = set(graph.observed)

        def comparable_tables(hidden: str) -> list[Key]:
            """The tables that join this variable only to variables whose states are already matched."""
            scopes = graph.scopes.items()
            return [key for key, scope in scopes if len(scope) > 1 and set(scope) - matched == {hidden}]

        while unmatched := [name for name in graph.hidden if name not in matched]:
            hidden = max(unmatched, key=lambda name: len(comparable_tables(name)))
            k = graph.sizes[hidden]
            axes = {key: scope.index(hidden) for key, scope in graph.scopes.items() if hidden in scope}
            cost = np.zeros((k, k))
            for key, axis in axes.items():
                target_rows = np.moveaxis(targets[key], axis, 0).reshape(k, -1)
                rows = np.moveaxis(tables[key], axis, 0).reshape(k, -1)
                if key not in comparable_tables(hidden):
                    # Sorted rows do not depend on the other variables' labels. They get little weight.
                    target_rows = np.sort(target_rows) / 10
                    rows = np.sort(rows) / 10
                cost += np.sum((target_rows[:, None] - rows) ** 2, axis=2)
            _, order = linear_sum_assignment(cost)
            tables |= {key: tables[key].take(order, axis) for key, axis in axes.items()}
            matched.add(hidden)
        return tables
