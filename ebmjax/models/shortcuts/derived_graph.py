"""The factor graph that is derived from a user's frozen energy, and whether it may be used."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...errors import InputError
from ..factors import FactorGraph
from ..tracing.calling import is_traced
from ..tracing.checks import example_y
from ..tracing.snapshot import has_float64
from .analyses import analysis_at_start, analysis_of
from .graph_comparison import GraphComparison

if TYPE_CHECKING:
    from ..definition import Definition
    from ..structure.analysis import Analysis
    from ..structure.factorisation import Factorisation


class DerivedGraph(FactorGraph):
    """The factors of a frozen energy, from the terms of its trace. `y` is one row of y.

    Its scopes cost no compilation. Its tables may be used only if `is_confirmed`, which compares them with the energy.

    Attributes:
        definition: the frozen definition, with its constants wrapped.
        is_in_use: whether the graph has been confirmed for some caller, and so must be checked at that caller's θ.
    """

    def __init__(self, definition: "Definition", y: Any, analysis: "Analysis") -> None:
        self.definition = definition
        self._example_y = y
        self._factorisations: dict[Analysis, Factorisation] = {}
        self._widest = self._factorisation(analysis)
        self.scopes = self._widest.scopes
        self.is_in_use = False

    @classmethod
    def of(cls, definition: "Definition", y: Any) -> "DerivedGraph | None":
        """The graph, or None if the trace cannot be followed, never reads x, or has a term of too many sites."""
        y = example_y(y)
        try:
            analysis = analysis_at_start(definition, y)
        except Exception:  # a trace may hold anything, and the plain energy still serves
            return None
        is_listed = all(analysis.varying[term].support is not None for term in analysis.terms)
        return cls(definition, y, analysis) if analysis.terms and is_listed else None

    def _factorisation(self, analysis: "Analysis") -> "Factorisation":
        from ..structure.factorisation import Factorisation

        if analysis not in self._factorisations:
            self._factorisations[analysis] = Factorisation(analysis, self.definition.sizes)
        return self._factorisations[analysis]

    def tables(self, params: Any, y: Any = None) -> tuple[Array, ...]:
        params = self.definition.layout.with_wrapped_constants(params)
        dtype = jnp.result_type(*filter(is_traced, jax.tree.leaves(params)))
        analysis, inputs = analysis_of(self.definition, params, np.zeros(len(self.definition.sizes), dtype), y)
        factorisation = self._factorisation(analysis)
        scopes = factorisation.scopes
        if len(scopes) != len(self.scopes) or not all(map(np.array_equal, scopes, self.scopes)):
            raise InputError(
                "The sites that interact in this energy depend on the types of its arguments. Give the parameters and "
                "y in the types in which the model first met them, or build the model with derive=False."
            )
        return factorisation.tables(inputs)

    def is_confirmed(self) -> bool:
        """Whether the tables fit in memory, and agree with the energy near the start in the caller's precision."""
        is_widest = jax.enable_x64.value or not has_float64()
        is_confirmed = self._is_confirmed_in_widest and (is_widest or self._is_confirmed_in_float32)
        self.is_in_use |= is_confirmed
        return is_confirmed

    def is_confirmed_at(self, theta: np.ndarray, x: Any, y: Any, most_rows: int) -> bool:
        """Whether the tables agree with the energy at θ, on rows from all over the table. x or y may be None."""
        return _confirms(partial(self._comparison.on_table, theta, x, y, most_rows))

    @cached_property
    def _comparison(self) -> GraphComparison:
        return GraphComparison(self.definition, self)

    @cached_property
    def _is_confirmed_in_widest(self) -> bool:
        return self._widest.is_affordable and _confirms(partial(self._comparison.near_start, self._example_y))

    @cached_property
    def _is_confirmed_in_float32(self) -> bool:
        return _confirms(partial(self._comparison.near_start, self._example_y, np.float32))


def _confirms(compare: Callable[[], bool]) -> bool:
    """Whether the comparison runs and finds agreement."""
    try:
        return compare()
    except Exception:  # other types need another trace, and if the fault is the energy's, the plain path shows it
        return False
