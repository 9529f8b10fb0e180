"""Latent classes whose shares depend on covariates, by a multinomial logit (Dayton and Macready 1988).

The coefficients take the place of an undirected graph's contrasts, so EM and the standard errors need no special case.
In θ, the coefficients are those of standardised covariates. In the *cells*, which are the estimates that users see,
they are in the covariates' original units.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...engine.rows import Rows, Source
from ...runtime.precision import working_dtype
from ..graphs.graph import Graph
from .likelihoods import Likelihood, Shared
from .parameters import Parameters


def class_priors(coefficients: Any, y: Any) -> Any:
    """log P(class | y), […, k], from each later class's intercept and slopes against class 0, [k − 1, 1 + F]."""
    xp = y.__array_namespace__()
    logits = coefficients[:, 0] + y @ coefficients[:, 1:].T
    logits = xp.concatenate([xp.zeros_like(logits[..., :1]), logits], axis=-1)
    if xp is not np:
        return jax.nn.log_softmax(logits)
    from scipy.special import log_softmax

    return log_softmax(logits, axis=-1)


class RegressionParameters(Parameters):
    """The layout of a class regression: the items' tables, and then the coefficients.

    `to_units` maps one class's coefficients from standardised covariates to the covariates' original units.
    """

    def __init__(self, graph: Graph, to_units: np.ndarray) -> None:
        from scipy.sparse import coo_array

        super().__init__(graph)
        ((hidden, self._classes),) = graph.hidden.items()
        self.keys.remove(hidden)
        del self.index[hidden]
        self.contrasts = coo_array(np.kron(np.eye(self._classes - 1), to_units))
        self.size = len(self.block) + self.contrasts.shape[1]

    def coefficients(self, theta: Any) -> Any:
        """Each later class's intercept and slopes against class 0, [k − 1, 1 + F]."""
        return theta[len(self.block) :].reshape(self._classes - 1, -1)

    def relabelled(self, cells: np.ndarray, orders: Mapping[str, np.ndarray]) -> np.ndarray:
        (order,) = orders.values()
        logits = np.pad(self.coefficients(cells), [(1, 0), (0, 0)])[order]
        return np.append(super().relabelled(cells, orders), logits[1:] - logits[0])


@dataclass(frozen=True)
class RegressionLikelihood(Likelihood):
    """The likelihood of a class regression.

    A row holds the items' states, and then the covariates, standardised by their `means` and `deviations`.
    """

    features: int
    # Compiled code reads neither of these, so different tables can share a compiled program.
    means: np.ndarray = field(compare=False)
    deviations: np.ndarray = field(compare=False)
    has_covariates: ClassVar[bool] = True

    @classmethod
    def of(cls, classes: Graph, means: np.ndarray, deviations: np.ndarray) -> "RegressionLikelihood":
        """The likelihood that adds covariates to this graph of plain latent classes."""
        graph = Graph(classes.hidden, classes.observed, classes.edges, directed=False)
        return cls(graph, len(means), means, deviations)

    @cached_property
    def layout(self) -> RegressionParameters:
        to_units = np.diag(np.append(1, 1 / self.deviations))
        to_units[0, 1:] = -self.means / self.deviations
        return RegressionParameters(self.graph, to_units)

    def work(self, columns: int) -> int:
        return super().work(columns) + self.layout.contrasts.shape[1]

    def data(self, x: np.ndarray, y: np.ndarray | None) -> np.ndarray:
        assert y is not None
        standardised = (y.reshape(len(y), -1) - self.means) / self.deviations
        return np.column_stack([x, standardised]).astype(working_dtype(None))

    def priors(self, theta: Any, data: Any) -> Any:
        """log P(class | y) for one row or many."""
        return class_priors(self.layout.coefficients(theta), data[..., -self.features :])

    def visits(self, theta: np.ndarray, counts: np.ndarray, rows: Rows) -> np.ndarray:
        return rows.weight @ np.exp(self.priors(theta, rows.data))

    def curvature(self, z: Array, rows: Source) -> Array:
        def kernel(chunk: Rows) -> Array:
            p = jnp.exp(self.priors(z, chunk.data))[:, 1:]
            design = jnp.pad(chunk.data[:, -self.features :], [(0, 0), (1, 0)], constant_values=1)
            covariance = p[:, :, None] * (np.eye(p.shape[1], dtype=p.dtype) - p[:, None])
            return jnp.einsum("n,nab,nf,ng->afbg", chunk.weight, covariance, design, design)

        size = self.layout.contrasts.shape[1]
        return rows.reduce(kernel).reshape(size, size) / rows.mass

    def prepare(self, z: Array) -> Shared:
        ((_, _, index),) = self.layout.leaf_index.values()
        return Shared(z[index], self.layout.coefficients(z))

    def __call__(self, shared: Shared, x: Array, offsets: Any = None, maximise: bool = False) -> Array:
        ((column, state, _),) = self.layout.leaf_index.values()
        evidence = (x[column] == state).astype(shared.emissions.dtype) @ shared.emissions
        offset = offsets[0] if offsets else 0
        joint = class_priors(shared.tables, x[-self.features :]) + evidence + offset
        return joint.max() if maximise else jax.nn.logsumexp(joint)
