"""Loops over the sites as operations on whole arrays, in which the analysis can see each step's sites.

A `scan`, and so a `fori_loop` or a `lax.map`, can run all its steps at once if what it carries into each step is known.
That is so for a running sum, and for a value that does not depend on its own past, such as the previous site's state.
Any other recurrence remains a loop of its own, which does no harm if it never reads x. A `cond` becomes a
selection, as it does inside such a loop.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..tracing.jaxprs import carry_places
from .rewriting import inlined
from .trace import Equation, Trace, Variable


def without_loops(trace: Trace, sources: Collection[Variable]) -> Trace:
    """The trace with each loop that reads these variables replaced, unless they enter a true recurrence in it."""
    while (replaced := inlined(trace, partial(_all_steps_at_once, trace.reading(sources)))) is not trace:
        trace = replaced  # which may bring an inner loop to the top
    return trace


def _all_steps_at_once(varying: Collection[Variable], equation: Equation) -> Any:
    """A jaxpr that gives the results of this equation without a loop or a branch, or None if there is none."""
    if equation.primitive.name not in ("scan", "cond") or equation.outvars[0] not in varying or equation.effects:
        return None
    avals = [operand.aval for operand in equation.invars]
    try:
        if equation.primitive.name == "cond":
            return jax.make_jaxpr(partial(_all_branches, equation))(*avals)
        loop = _Loop(equation)
        if not loop.length or loop.has_recurrence_in(varying):
            return None
        return jax.make_jaxpr(loop.results)(*avals)
    except Exception:  # the body may hold anything, such as an operation that has no `vmap`, and the loop still serves
        return None


def _all_branches(equation: Equation, branch: Array, *operands: Array) -> list[Array]:
    """The results of a `cond` as a selection among those of its branches, which is what `vmap` makes of it."""
    results = jax.vmap(lambda branch: equation.primitive.bind(branch, *operands, **equation.params))(branch[None])
    return [result[0] for result in results]


class _Loop:
    """A `scan`, whose body takes constants, then carries, then a slice of each sequence."""

    def __init__(self, equation: Equation) -> None:
        self.length = equation.params["length"]
        self._equation = equation
        body = Trace(equation.params["jaxpr"])
        self._body = body = without_loops(body, body.inputs)  # a running sum may pass through an inner loop
        carries = carry_places(equation)
        self._constants = body.inputs[: carries.start]
        self._sequences = body.inputs[carries.stop :]
        # For each carry, the variable that it becomes in the next step.
        self._next = dict(zip(body.inputs[carries], body.outputs, strict=False))
        self._readers = {variable: body.reading([variable]) for variable in body.inputs}
        self._sources = {carry: self._inputs_behind(carry) for carry in self._next}

    def _inputs_behind(self, carry: Variable) -> set[Variable]:
        """The body's inputs on which a carry depends after any number of steps."""
        sources: set[Variable] = set()
        pending = [carry]
        while pending:
            result = self._next[pending.pop()]
            new = {variable for variable, readers in self._readers.items() if result in readers} - sources
            sources |= new
            pending += new & self._next.keys()
        return sources

    def _cycle(self, carry: Variable) -> list[Variable]:
        """The carries that both depend on this one and affect it. It is among them if it depends on its own past."""
        return [other for other in self._next if other in self._sources[carry] and carry in self._sources[other]]

    def _is_running_sum(self, carry: Variable) -> bool:
        """Whether each step adds to the carry an amount that does not depend on it."""
        sums = {carry}
        for equation in self._body.equations:
            name = equation.primitive.name
            reading = [place for place, operand in enumerate(equation.invars) if operand in self._readers[carry]]
            result = equation.outvars[0]
            is_addition = (name == "add" and len(reading) == 1) or (name == "sub" and reading == [0])
            is_choice = name == "select_n" and reading == list(range(1, len(equation.invars)))
            is_copy = name == "convert_element_type" and reading == [0] and result.aval.dtype == carry.aval.dtype
            if (is_addition or is_choice or is_copy) and all(equation.invars[place] in sums for place in reading):
                sums.add(result)
        return self._cycle(carry) == [carry] and self._next[carry] in sums

    def has_recurrence_in(self, varying: Collection[Variable]) -> bool:
        """Whether a carry that is no running sum depends both on its own past and on any of these outer variables."""
        operands = zip(self._body.inputs, self._equation.invars, strict=True)
        inner = {variable for variable, operand in operands if operand in varying}
        recurrent = (carry for carry in self._next if self._cycle(carry) and not self._is_running_sum(carry))
        return any(self._sources[carry] & inner for carry in recurrent)

    def results(self, *operands: Array) -> list[Array]:
        """The loop's results: its final carries, and then its stacked outputs."""
        given = dict(zip(self._body.inputs, operands, strict=True))
        in_order = (lambda steps: steps[::-1]) if self._equation.params["reverse"] else (lambda steps: steps)
        constants = {variable: given[variable] for variable in self._constants}
        by_step = {variable: in_order(given[variable]) for variable in self._sequences}  # and each carry, once known
        finals = {}
        # A carry comes after those on which it depends.
        for carry in sorted(self._next, key=lambda carry: len(self._sources[carry] | {carry})):
            if carry in finals:
                continue
            first = given[carry]
            if not self._cycle(carry):
                (nexts,) = self._in_every_step([self._next[carry]], constants, by_step)
                by_step[carry] = jnp.concatenate([first[None], nexts[:-1]])
                finals[carry] = nexts[-1]
            elif self._is_running_sum(carry):
                (added,) = self._in_every_step([self._next[carry]], constants | {carry: jnp.zeros_like(first)}, by_step)
                by_step[carry] = lax.cumsum(jnp.concatenate([first[None], added[:-1]]))
                finals[carry] = first + added.sum(axis=0, dtype=added.dtype)
            else:
                cycle = self._cycle(carry)
                lasts, histories = self._recurrence({other: given[other] for other in cycle}, constants, by_step)
                by_step.update(zip(cycle, histories, strict=True))
                finals.update(zip(cycle, lasts, strict=True))
        outputs = self._in_every_step(self._body.outputs[len(self._next) :], constants, by_step)
        return [*(finals[carry] for carry in self._next), *map(in_order, outputs)]

    def _in_every_step(
        self, results: Sequence[Variable], constants: dict[Variable, Array], by_step: dict[Variable, Array]
    ) -> list[Array]:
        """These variables of the body, each with a leading axis for the steps."""

        def step(values: list[Array]) -> list[Array]:
            return self._body.evaluate(results, constants | dict(zip(by_step, values, strict=True)))

        return jax.vmap(step, axis_size=self.length)(list(by_step.values()))

    def _recurrence(
        self, firsts: dict[Variable, Array], constants: dict[Variable, Array], by_step: dict[Variable, Array]
    ) -> tuple[list[Array], list[Array]]:
        """The final values of these carries, and their values before each step, by a loop that reads nothing else."""
        read = [variable for variable in by_step if any(variable in self._sources[carry] for carry in firsts)]

        def step(carries: list[Array], values: list[Array]) -> tuple[list[Array], list[Array]]:
            given = constants | dict(zip([*firsts, *read], [*carries, *values], strict=True))
            return self._body.evaluate([self._next[carry] for carry in firsts], given), carries

        return lax.scan(step, list(firsts.values()), [by_step[variable] for variable in read], self.length)
