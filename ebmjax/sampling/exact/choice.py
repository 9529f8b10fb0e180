"""Whether a query is answered by enumeration, by variable elimination, or not exactly at all."""

import math

import numpy as np

from ...errors import InputError, unknown
from ...limits import limits
from ...models.factors import FactorGraph, plan_if_narrow
from ..enumeration import MAX_ENUMERATED, count_text
from ..query import Query
from .base import ExactSums
from .by_elimination import EliminatedSums, PlannedGraph
from .by_enumeration import EnumeratedSums
from .held_sites import scopes_without

_MAX_AUTOMATIC_STATES = 2**26  # the method `auto` enumerates at most this many states, summed over the distinct cases
_TINY_MODEL_STATES = 2**10  # listing this many states for a case takes little more than the call itself
# The method `auto` eliminates if that writes at most this many table entries, even where sampling would be quicker.
_AUTOMATIC_CELLS = 2**32
_CELLS_PER_SAMPLED_STATE = 4  # a Gibbs sweep spends about this many entries' time on each state of each site


def exact_sums(query: Query, method: str, sampling_methods: tuple[str, ...], sweeps: float) -> ExactSums | None:
    """The quicker exact method for this query, or None if it is to be sampled.

    Args:
        method: the user's choice among `auto`, `exact` and the `sampling_methods`.
        sweeps: the Gibbs sweeps that sampling would take for each case. `auto` samples if elimination takes long, and
            longer than those.
    """
    methods = ["auto", "exact", *sampling_methods]
    if method not in methods:
        raise unknown("method", method, methods)
    if method in sampling_methods:
        return None
    enumerated = EnumeratedSums(query)
    sizes = query.model.sizes
    free_sizes = np.where(query.clamp[enumerated.first_rows] < 0, sizes, 1)
    bits = np.log2(free_sizes).sum(axis=1)
    states = np.exp2(bits).sum() if bits.max() <= math.log2(MAX_ENUMERATED) + 1e-9 else math.inf
    can_enumerate = states < math.inf if method == "exact" else states <= _MAX_AUTOMATIC_STATES
    counted_states = min(states, math.prod(sizes)) if math.prod(sizes) <= _TINY_MODEL_STATES else states
    if can_enumerate and counted_states * len(sizes) <= limits().listed_cells:
        return enumerated

    eliminated = eliminated_sums(query, math.inf if method == "exact" else sweeps)
    if eliminated is not None and not (can_enumerate and states < eliminated.work):
        return eliminated
    if method == "exact" and not can_enumerate:
        raise InputError(
            f"There are {count_text(free_sizes[bits.argmax()].tolist())} states, and at most 2^24 can be enumerated. "
            f"No narrow graph was found to sum over either. Use the method {sampling_methods[0]!r}."
        )
    return enumerated if can_enumerate else None


def eliminated_sums(query: Query, sweeps: float) -> EliminatedSums | None:
    """Variable elimination for this query. None if its graph is wide, or if `sweeps` for each case are far quicker.

    If the whole graph will not do, the sites that every row clamps are cut out of it. That comes second, because each
    set of such sites needs its own plan and its own compilation.
    """
    is_held = query.clamp.min(axis=0) >= 0
    has_held_sites = bool(is_held.any())
    if _factor_graph(query, has_held_sites) is None:
        return None
    # The guard compares a derived graph with the energy only once the graph has been asked for.
    guarded = query.guarded(uses_shortcut=False)
    model = guarded.model
    graph = _factor_graph(guarded, has_held_sites)
    if graph is None:
        return None
    cases = len(query.cases()[0])
    most_cells = max(_AUTOMATIC_CELLS / cases, _CELLS_PER_SAMPLED_STATE * sweeps * sum(model.sizes))
    plan = plan_if_narrow(graph.scopes, model.sizes)
    if plan is not None and plan.cells <= most_cells:
        return EliminatedSums(query, PlannedGraph(model, plan))
    plan = plan_if_narrow(scopes_without(graph.scopes, is_held), model.sizes) if has_held_sites else None
    if plan is not None and plan.cells <= most_cells:
        return EliminatedSums(query, PlannedGraph(model, plan, tuple(np.flatnonzero(is_held).tolist())))
    return None


def _factor_graph(query: Query, may_be_wide: bool) -> FactorGraph | None:
    """The model's factor graph. A wide one is left alone if it can be, since checking it takes a compilation."""
    definition = query.model.definition
    y = query.y_at(0) if query.model.conditional else None
    if may_be_wide:
        return definition.factor_graph(y)
    elimination = definition.elimination(y)
    return None if elimination is None else elimination.graph
