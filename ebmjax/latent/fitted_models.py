"""The three kinds of fitted latent model."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ..data import Coding
from ..data.sequences import Cells, Fitted, read_cells
from ..engine.host import on_host
from ..errors import InputError, plural
from ..fitting.prediction import decode
from ..models import Model
from ..sampling.draws import check_draws
from ..sampling.query import check_counts
from .builders import hmm
from .distribution import Tables, as_potts, centred, checked_tables, sample
from .graph import Graph
from .likelihoods import ChainLikelihood, hidden_states
from .planning import Plan, plan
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
        return model._labelled(
            model.labels, [self.coding.get(v, range(q)) for v, q in self.graph.sizes.items()]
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
        """The jointly most probable hidden states of each row."""
        import pandas as pd

        found = self._infer(hidden_states, self.encode(data), best=True)
        return pd.DataFrame({h: a.argmax(axis=1) for h, a in zip(self.graph.hidden, found, strict=True)})

    @on_host()
    def sample(self, n: int, *, seed: int = 0, **options: Any) -> "pd.DataFrame":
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


class ClassFit(LatentFit):
    """Fitted latent classes, from the largest to the smallest.

    Attributes:
        shares: P(class), [k].
        profiles: for each column, P(level | class), [k, levels], in the order of `coding`.
    """

    _kind = "classes"

    def _title(self) -> str:
        return f"{len(self.shares)} latent class{'es' * (len(self.shares) > 1)}"

    @property
    def shares(self) -> np.ndarray:
        return self.tables[next(iter(self.graph.hidden))]

    @property
    def profiles(self) -> dict[str, np.ndarray]:
        return {item: self.tables[item] for item in self.coding}

    def posteriors(self, data: Any) -> np.ndarray:
        """P(class | the row), [N, k]."""
        return self._infer(hidden_states, self.encode(data), best=False)[0]

    def predict(self, data: Any) -> np.ndarray:
        """Each row's most probable class, [N]."""
        return self.posteriors(data).argmax(axis=1)

    @on_host()
    def sample(self, n: int, *, seed: int = 0) -> "pd.DataFrame":
        """Rows drawn from the fitted classes, as labels."""
        return decode(self.coding, sample(self.graph, self.tables, n, seed=seed).to_numpy())


class HMMFit(LatentFit):
    """A fitted hidden Markov model, with its states from the most visited to the least.

    Attributes:
        initial, transition, emission: P(first state) [k], P(next | state) [k, k] and P(symbol | state) [k, symbols].
        symbols: the labels, in the order of the emission's columns.
    """

    _kind = "hmm"
    _likelihood = ChainLikelihood

    @classmethod
    def _names_for(cls, graph: Graph, coding: Coding) -> tuple[str, ...]:
        states = range(graph.sizes["h1"])
        rest = [("next", states), ("symbol", coding["symbol"])]
        return *(f"first={a}" for a in states), *(
            f"{v}={b}|state={a}" for v, values in rest for a in states for b in values
        )

    def _title(self) -> str:
        return f"Hidden Markov model with {plural(len(self.initial), 'state')}"

    initial = property(lambda self: self.tables["h1"])
    transition = property(lambda self: self.tables["h2"])
    emission = property(lambda self: self.tables["x1"])
    symbols = property(lambda self: self.coding["symbol"])

    def _cells(self, data: Any) -> Cells:
        fitted = Fitted(self.symbols, *(self._settings.get(name, ()) for name in Fitted._fields[1:]))
        return read_cells(data, na=self._settings["na"], fitted=fitted)

    def encode(self, data: Any) -> np.ndarray:
        """Sequences as this fit's symbol numbers, [N, longest], and −1 where missing or ended."""
        return self._cells(data).states(self.coding)

    def _states(self, data: Any, best: bool) -> tuple[np.ndarray, np.ndarray]:
        x = self.encode(data)
        return self._infer(hidden_states, x, best=best), np.maximum.accumulate(x[:, ::-1] >= 0, axis=1)[:, ::-1]

    def posteriors(self, data: Any) -> np.ndarray:
        """P(state | the whole sequence), [N, longest, k], and NaN after a sequence's last observed step."""
        found, inside = self._states(data, False)
        return np.where(inside[..., None], found, np.nan)

    def predict(self, data: Any) -> np.ndarray:
        """Each sequence's most probable path, [N, longest], and −1 after its last observed step."""
        found, inside = self._states(data, True)
        return np.where(inside, found.argmax(axis=2), -1)

    @on_host()
    def sample(self, n: int, length: int, *, seed: int = 0) -> "pd.DataFrame":
        """n sequences drawn from the fitted model, as labels, one in each row."""
        check_counts(n=n, length=length)
        check_draws(int(n), 2 * int(length))
        graph = hmm(len(self.initial), len(self.symbols), length)
        states = sample(graph, {key: table for key, table in self.tables.items() if key in graph.scopes}, n, seed=seed)
        return decode(dict.fromkeys(states, self.symbols), states.to_numpy())
