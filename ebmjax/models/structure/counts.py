"""Weighted counts as look-ups of their weights.

A log-linear model is often written with counts, as `zeros((q, q)).at[x[:-1], x[1:]].add(1)`. Any count may depend on
every site. But the counts times their weights equal the sum of `weights[x[:-1], x[1:]]`, whose entries each read two.
"""

from collections import Counter
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .analysis import Analysis
from .operations import on_reals
from .terms import Terms
from .trace import Equation, Trace, Variable


def without_counts(analysis: Analysis, states: int) -> Trace | None:
    """The energy's trace with look-ups in place of the terms that are counts, or None if it has no such term."""
    trace = analysis.trace
    readers = Counter(operand for equation in trace.equations for operand in equation.invars)
    additions = {}
    for term in analysis.terms:
        # Counts that also enter another term, as under a logarithm, must still be made.
        if (listed := _additions(analysis, term, readers)) and trace.reading([term]) & set(analysis.terms) == {term}:
            additions[term] = listed
    if not additions:
        return None
    return Trace(jax.make_jaxpr(partial(_energy, analysis, states, additions))(*(v.aval for v in trace.inputs)))


def _additions(analysis: Analysis, counts: Variable, readers: Counter[Variable]) -> list[Equation]:
    """The scatters that add to the counts at places that depend on x, from the last to the first."""
    additions = []
    while (equation := analysis.trace.source.get(counts)) and equation.primitive.name == "scatter-add":
        if equation.invars[1] not in analysis.varying or analysis.magnitudes.may_wrap(counts):
            break
        additions.append(equation)
        counts = equation.invars[0]
        if readers[counts] > 1:
            break
    return additions


def _energy(analysis: Analysis, states: int, additions: dict[Variable, list[Equation]], *inputs: Any) -> Array:
    """The energy with the counts as they were before these additions, plus each addition times its weight."""
    trace = analysis.trace
    given = dict(zip(trace.inputs, inputs, strict=True))
    terms = Terms(analysis, (states,) * analysis.sites, given)
    before = trace.evaluate([listed[-1].invars[0] for listed in additions.values()], given)
    (energy,) = trace.evaluate(trace.outputs, given | dict(zip(additions, before, strict=True)))
    for counts, listed in additions.items():
        ones = jnp.ones(counts.aval.shape, terms.dtype)
        weights = terms.weighted([counts], [ones]).reshape(ones.shape)
        operands = trace.evaluate([operand for equation in listed for operand in equation.invars[1:]], given)
        for equation, places, added in zip(listed, operands[::2], operands[1::2], strict=True):
            amounts = jnp.asarray(added, terms.dtype)
            # The transpose of a scatter is the look-up, and treats a place that is out of bounds as the scatter does.
            (looked_up,) = jax.vjp(partial(_scattered, equation, ones, places), amounts)[1](weights)
            energy += jnp.sum(looked_up * amounts)
    return energy


def _scattered(equation: Equation, counts: Array, places: Array, amounts: Array) -> Array:
    return on_reals(equation, [counts, places, amounts])[0].astype(counts.dtype)
