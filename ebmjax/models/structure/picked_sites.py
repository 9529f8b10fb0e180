"""A term of a site that y picks, as a masked term of each site.

The last tag of a padded sequence is `x[length - 1]`, which may be any site. But `end[x[length - 1]]` equals the sum of
`where(t == length - 1, end[x[t]], 0)` over all t, whose entries each read one.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .analysis import Analysis
from .operations import is_float
from .supports import width
from .trace import Equation, Trace, Variable

_MOST_VALUES = 2**22  # The most entries of a value once it has been computed for each site that may be picked.


def with_picked_sites_masked(analysis: Analysis, states: int) -> Analysis:
    """The analysis of the energy with such terms rewritten, if that narrows its widest term. Otherwise this one."""
    picks = {term: pick for term in analysis.terms if (pick := _pick_behind(analysis, term))}
    if not picks:
        return analysis
    inputs = analysis.trace.inputs
    trace = Trace(jax.make_jaxpr(partial(_energy, analysis.trace, picks))(*(variable.aval for variable in inputs)))
    rewritten = Analysis(trace, inputs.index(analysis.x), states)
    return rewritten if _widest(rewritten) < _widest(analysis) else analysis


def _widest(analysis: Analysis) -> float:
    return max((width(analysis.varying[term].support) for term in analysis.terms), default=0)


def _pick_behind(analysis: Analysis, term: Variable) -> Equation | None:
    """The look-up by which a wide term reads one entry of a vector of the sites, if there is exactly one."""
    if not is_float(term) or width(analysis.varying[term].support) <= 2:
        return None
    equations = [equation for equation in analysis.trace.leading_to([term]) if equation.outvars[0] in analysis.varying]
    picks = [equation for equation in equations if _is_pick(analysis, equation)]
    if len(picks) != 1:
        return None
    largest = max(equation.outvars[0].aval.size for equation in equations)
    return picks[0] if largest * picks[0].invars[0].aval.size <= _MOST_VALUES else None


def _is_pick(analysis: Analysis, equation: Equation) -> bool:
    if equation.primitive.name not in ("dynamic_slice", "gather") or equation.invars[0].aval.ndim != 1:
        return False
    vector, index = equation.invars
    is_single_index = index.aval.size == 1 and index not in analysis.varying
    return is_single_index and analysis.is_site_local(vector) and not analysis.is_site_local(equation.outvars[0])


def _energy(trace: Trace, picks: dict[Variable, Equation], *inputs: Any) -> Array:
    given = dict(zip(trace.inputs, inputs, strict=True))
    masked = {term: _masked_sum(trace, given, term, pick) for term, pick in picks.items()}
    return trace.evaluate(trace.outputs, given | masked)[0]


def _masked_sum(trace: Trace, given: dict[Variable, Any], term: Variable, pick: Equation) -> Array:
    """The term's value, as a sum over all the places that the look-up could read."""
    vector, index = pick.invars
    values, chosen = trace.evaluate(pick.invars, given)

    def term_at(place: Array) -> Array:
        (picked,) = trace.evaluate(pick.outvars, {vector: values, index: place.reshape(index.aval.shape)})
        return trace.evaluate([term], given | {pick.outvars[0]: picked})[0]

    # An index out of bounds reads the nearest end. In this mode it reads a filling, as the place past the end does.
    fills = pick.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP
    last = vector.aval.size - 1 + fills
    chosen = jnp.where(chosen < 0, last if fills else 0, jnp.minimum(chosen, last)).reshape(())
    places = jnp.arange(last + 1, dtype=index.aval.dtype)
    is_chosen = (places == chosen).reshape(-1, *[1] * term.aval.ndim)
    return jnp.where(is_chosen, jax.vmap(term_at)(places), 0).sum(axis=0)
