"""Fitted latent models."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from ..data import Coding
from ..data.container import PathLike
from ..data.sequences import read_cells
from ..engine.precision import precision, working_dtype
from ..errors import InputError, listing, plural
from ..fitting.diagnosis import UNCHECKED
from ..fitting.estimates import Estimates, Result, Text, aligned, frozen
from ..fitting.using import decode, encode
from ..models import Model
from .builders import hmm
from .distribution import Tables, as_potts, centred, checked_tables, sample
from .errors import LatentSandwich
from .graph import Graph
from .likelihoods import ChainLikelihood, Likelihood, hidden_states, row_scores
from .parameters import parameters
from .planning import Plan, plan
from .polishing import Start, natural

if TYPE_CHECKING:
    import pandas as pd

MOST_ROW_WORK = 2**20

__all__ = ["ClassFit", "GraphFit", "HMMFit", "LatentFit", "Selection", "Start"]


class LatentFit(Estimates):
    """What all fitted latent models have. Hidden states are numbered from 0.

    Attributes:
        names, theta, se, cov: the tables' cells, flat and aligned, with each tied table once.
        boundary: which of them are probabilities at 0 or 1. These have no standard error.
        log_likelihood, aic, bic: over all rows. They are NaN where the likelihood is intractable.
        size: the number of free parameters.
        starts: each run of EM, with its log-likelihood.
        status: `converged`, `max_steps` or `singular`, which includes identical hidden states.
        graph, n, coding, notes: the model, the rows used, each column's labels, and what there is to know.
    """

    graph: Graph
    log_likelihood: float
    status: str
    starts: tuple[Start, ...]
    boundary: np.ndarray
    n: int | float
    coding: Coding
    _settings: dict[str, Any]
    _scientific = False
    _kind: ClassVar[str]
    _likelihood: ClassVar[type[Likelihood]] = Likelihood

    @classmethod
    def _names_for(cls, graph: Graph, coding: Coding) -> tuple[str, ...]:
        return tuple(parameters(graph).names(coding))

    @cached_property
    def names(self) -> tuple[str, ...]:
        return self._names_for(self.graph, self.coding)

    @property
    def converged(self) -> bool:
        return self.status == "converged"

    @property
    def size(self) -> int:
        return self.graph.size

    @property
    def aic(self) -> float:
        return 2 * self.size - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        return self.size * math.log(self.n) - 2 * self.log_likelihood

    @cached_property
    def tables(self) -> Tables:
        """The graph's tables, by variable or edge."""
        return {key: frozen(table) for key, table in parameters(self.graph).tables(self.theta).items()}

    @property
    def cov(self) -> np.ndarray:
        """Var(θ̂) by the sandwich, computed on first use."""
        if not self.starts:
            raise InputError("A moment estimate has no standard errors. Fit with polish=True, where EM is tractable.")
        return super().cov

    @cached_property
    def se(self) -> np.ndarray:
        """The standard errors, computed on first use. They are NaN without EM."""
        return frozen(np.sqrt(self.cov.diagonal().clip(0)) if self.starts else np.full(len(self.theta), np.nan))

    def conf_int(self, level: float = 0.95) -> np.ndarray:
        """Confidence intervals, [P, 2]. Those of probabilities are normal in the logit, so they stay within 0 and 1."""
        from scipy.special import expit, logit

        plain, count = super().conf_int(level), len(parameters(self.graph).block)
        p = self.theta[:count, None].clip(1e-300, 1 - 1e-16)
        return np.vstack([expit(logit(p) + (plain[:count] - p) / (p * (1 - p))), plain[count:]])

    def _columns(self, level: float, se: bool) -> dict[str, np.ndarray]:
        # Zero is on the boundary for a probability, so there is no z or p.
        return {name: values for name, values in super()._columns(level, se).items() if name not in ("z", "p")}

    def _marks(self) -> Iterator[tuple[int, str]]:
        yield from super()._marks()
        yield from ((int(i), "boundary") for i in np.flatnonzero(self.boundary))

    def to_frame(self, level: float = 0.95, *, se: bool = True) -> "pd.DataFrame":
        """A row per cell, indexed by name: `estimate`, `se`, `lower`, `upper` and `boundary`."""
        return super().to_frame(level, se=se).assign(boundary=self.boundary)

    def _title(self) -> str:
        raise NotImplementedError

    @property
    def _heading(self) -> tuple[str, ...]:  # type: ignore[override]
        status = self.status if self.converged else f"{self.status.upper()}, no trustworthy optimum"
        rows = "exact moments" if math.isinf(self.n) else plural(self.n, "sequence" if self._kind == "hmm" else "row")
        lines = [f"{self._title()}: {status}", f"{rows}, {plural(self.size, 'free parameter')}"]
        if math.isfinite(self.log_likelihood):
            lines.append(f"Log-likelihood {self.log_likelihood:.4f}, AIC {self.aic:.2f}, BIC {self.bic:.2f}")
        if self.starts:
            ends = {"Moment start": [], "Random starts": []}  # type: dict[str, list[float]]
            for run in sorted(self.starts, key=lambda run: -run.log_likelihood):
                ends["Moment start" if run.label == "moments" else "Random starts"].append(run.log_likelihood)
            for title, values in ends.items():
                texts = [f"{value:.2f}" for value in values]
                tally = (text + f" (×{texts.count(text)})" * (texts.count(text) > 1) for text in dict.fromkeys(texts))
                lines += [f"{title}: {listing(tally, 30)}"] if values else []
        return tuple(lines)

    def _checked(self) -> Self:
        """With the Hessian formed, and the status and notes that it gives."""
        if UNCHECKED not in self.notes or not isinstance(errors := self._uncertainty, LatentSandwich):
            return self
        changes: dict[str, Any] = {"notes": tuple(note for note in self.notes if note != UNCHECKED)}
        if errors.undetermined.any():
            changes = {"notes": (*changes["notes"], errors.singular_note()), "status": "singular"}
        return type(self)(**vars(self) | changes)

    def encode(self, data: Any) -> np.ndarray:
        """A table's labels as this fit's states, and −1 where a cell is missing."""
        return encode(self.coding, self._settings, data)

    def _infer(self, function: Any, x: np.ndarray, **options: Any) -> Any:
        import jax

        likelihood, dtype = self._likelihood(self.graph), working_dtype(None)
        if likelihood.work(1) > MOST_ROW_WORK:
            raise InputError("Exact inference on this graph takes over 2^20 cells a row, so it is not available.")
        layout = likelihood.layout
        with precision(dtype):
            return jax.device_get(
                function(likelihood, natural(layout.theta(self.tables), len(layout.block), dtype), x, **options)
            )

    def score(self, data: Any) -> np.ndarray:
        """Each row's log-likelihood, [N], with its missing cells summed out."""
        return np.asarray(self._infer(row_scores, self.encode(data)), float)

    def save(self, path: PathLike, *, covariance: bool | None = None) -> None:
        """Write one file that `ebmjax.load` opens. A costly covariance is left out, unless known or asked for."""
        from .saving import save_latent

        covariance = bool(self.starts) and (self._uncertainty.ready if covariance is None else covariance)
        save_latent(self._checked() if covariance else self, path, covariance)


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

    def sample(self, n: int, *, seed: int = 0, **options: Any) -> "pd.DataFrame":
        """Rows drawn from the fitted graph, as labels. The options are those of `latent.sample`."""
        states = sample(self.graph, self.tables, n, seed=seed, **options)
        return decode({v: self.coding.get(v, range(self.graph.sizes[v])) for v in states}, states.to_numpy())

    def relabelled(self, reference: Mapping[Any, Any]) -> Tables:
        """The tables with each hidden variable's states renumbered to match others, such as a simulation's truth."""
        from scipy.optimize import linear_sum_assignment

        graph, tables = self.graph, dict(self.tables)
        reference = {
            key: a if graph.is_conditional(key) else centred(a) for key, a in checked_tables(graph, reference).items()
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

    def encode(self, data: Any) -> np.ndarray:
        """Sequences as this fit's symbol numbers, [N, longest], and −1 where missing or ended."""
        return read_cells(data, None, self._settings["left_out"], self._settings["na"], absent_ok=True).states(
            self.coding
        )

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

    def sample(self, n: int, length: int, *, seed: int = 0) -> "pd.DataFrame":
        """n sequences drawn from the fitted model, as labels, one in each row."""
        graph = hmm(len(self.initial), len(self.symbols), length)
        states = sample(graph, {key: table for key, table in self.tables.items() if key in graph.scopes}, n, seed=seed)
        return decode(dict.fromkeys(states, self.symbols), states.to_numpy())


class Selection(Result):
    """Fits for several numbers of hidden states.

    Attributes:
        fits: by k. `selection[k]` is the same.
        best: the fit with the least BIC, which may be `singular`.
    """

    fits: Mapping[int, LatentFit]

    def __getitem__(self, k: int) -> LatentFit:
        return self.fits[k]

    @property
    def best(self) -> LatentFit:
        return min(self.fits.values(), key=lambda fit: fit.bic)

    def _digest(self) -> list[dict[str, Any]]:
        kept = ("log_likelihood", "size", "aic", "bic", "status")
        return [{"k": k, **{name: getattr(fit, name) for name in kept}} for k, fit in self.fits.items()]

    def to_frame(self) -> "pd.DataFrame":
        """A row per k: `log_likelihood`, `size`, `aic`, `bic` and `status`."""
        import pandas as pd

        return pd.DataFrame(self._digest()).set_index("k")

    def summary(self) -> str:
        """The same table as text."""
        rows = [["k", "log-likelihood", "parameters", "AIC", "BIC", "status", ""]]
        for k, fit in self.fits.items():
            figures = [f"{fit.log_likelihood:.4f}", f"{fit.size:,}", f"{fit.aic:.2f}", f"{fit.bic:.2f}"]
            rows.append([str(k), *figures, fit.status, "least BIC" * (fit is self.best)])
        return Text("\n".join(aligned(list(zip(*rows, strict=True)))))

    __repr__ = summary
