"""A fitted latent graph."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError
from ..fitting.prediction import decode
from ..models import Model
from ..models.naming import labelled
from ..pandas_labels import is_pandas
from ..runtime.host import Seed, on_host
from .distribution import Tables, as_potts, centred, checked_tables, sample
from .likelihoods import hidden_states
from .moments.planning import Plan, plan
from .results import LatentFit

if TYPE_CHECKING:
    import pandas as pd


class GraphFit(LatentFit):
    """A fitted `Graph`.

    Attributes:
        tables: by variable, or by edge for an undirected graph's log-potentials, which sum to zero along each axis.
        plan: how the moments were used.
        gap: the largest bound on a composite likelihood's distance from its maximum, a row.
        model, params: an undirected graph as an ordinary `Potts` model of all its variables, hidden ones first.
    """

    gap: float
    _kind = "graph"

    def _title(self) -> str:
        used = [run.label for run in self.starts]
        method = "moments" if not used else "moments and EM" if "moments" in used else "EM"
        return f"{'Directed' if self.graph.directed else 'Undirected'} latent graph by {method}"

    @cached_property
    def plan(self) -> Plan:
        return plan(self.graph, self._settings["estimator"] or "auto")

    @cached_property
    def _potts(self) -> tuple[Model, Any]:
        if self.graph.directed:
            raise InputError("A directed graph has conditional tables, and no energy. Use .tables.")
        model, params = as_potts(self.graph, self.tables, list(self.graph.sizes))
        return labelled(
            model, model.labels, [self.coding.get(v, range(q)) for v, q in self.graph.sizes.items()]
        ), params

    @property
    def model(self) -> Model:
        return self._potts[0]

    @property
    def params(self) -> Any:
        return self._potts[1]

    def posteriors(self, data: Any) -> dict[str, np.ndarray]:
        """P(state | the row) for each hidden variable, [N, k]."""
        return dict(zip(self.graph.hidden, self._infer(hidden_states, self.encode(data), best=False), strict=True))

    def predict(self, data: Any) -> "pd.DataFrame":
        """The jointly most probable hidden states of each row. A DataFrame's rows keep their index."""
        import pandas as pd

        indicators = self._infer(hidden_states, self.encode(data), best=True)
        states = {name: each.argmax(axis=1) for name, each in zip(self.graph.hidden, indicators, strict=True)}
        return pd.DataFrame(states, index=data.index if is_pandas(data) else None)

    @on_host()
    def sample(self, n: int, *, seed: Seed = 0, **options: Any) -> "pd.DataFrame":
        """Rows drawn from the fitted graph, as labels. The options are those of `latent.sample`."""
        states = sample(self.graph, self.tables, n, seed=seed, **options)
        return decode({v: self.coding.get(v, range(self.graph.sizes[v])) for v in states}, states.to_numpy())

    def relabelled(self, reference: Mapping[Any, Any]) -> Tables:
        """The tables with each hidden variable's states renumbered to match others, such as a simulation's truth."""
        from scipy.optimize import linear_sum_assignment

        graph, tables = self.graph, dict(self.tables)
        reference = {
            key: a if graph._is_conditional(key) else centred(a) for key, a in checked_tables(graph, reference).items()
        }
        settled, waiting = set(graph.observed), list(graph.hidden)
        while waiting:
            # Tables whose other variables are settled decide. Failing those, sorted rows do not depend on their labels.
            def evidence(h: str) -> list[Any]:
                return [
                    key
                    for key, scope in graph.scopes.items()
                    if h in scope and len(scope) > 1 and settled.issuperset(set(scope) - {h})
                ]

            h = max(waiting, key=lambda h: len(evidence(h)))
            own, cost = [key for key, scope in graph.scopes.items() if h in scope], np.zeros((graph.sizes[h],) * 2)
            for key in own:
                a, b = (
                    np.moveaxis(t[key], graph.scopes[key].index(h), 0).reshape(len(cost), -1)
                    for t in (reference, tables)
                )
                a, b = (a, b) if key in evidence(h) else (np.sort(a) / 10, np.sort(b) / 10)
                cost += np.sum((a[:, None] - b) ** 2, axis=2)
            order = linear_sum_assignment(cost)[1]
            tables |= {key: tables[key].take(order, graph.scopes[key].index(h)) for key in own}
            settled.add(h)
            waiting.remove(h)
        return tables
