"""An energy's jaxpr as one flat list of equations, of which any part can be evaluated."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Literal, Var

from ..tracing.jaxprs import constants_of, evaluate, is_reference, unwrapped

# JAX's `Var` and `JaxprEqn`. Its annotations do not say that their values have shapes and dtypes.
Variable = Any
Equation = Any

# These calls only group equations, so they are inlined. A call with a custom derivative must stay whole.
_GROUPINGS = ("jit", "remat2")
# These functions of `jax.nn` stay whole too. They are continuous, but the comparisons inside them look like jumps.
SMOOTH_ACTIVATIONS = ("elu", "celu", "leaky_relu")


class MutationError(Exception):
    """The function changes a `Ref` in a way that a trace cannot follow."""


class Trace:
    """A function as a list of `equations` that lead from its `inputs` and `constants` to its `outputs`.

    Every operand is a variable, never a literal. No equation changes a `jax.Ref`: a read of one is replaced by the
    value that was last written to it.

    Attributes:
        source: the equation that computes each variable, other than the inputs and the constants.
    """

    def __init__(self, jaxpr: Any) -> None:
        self._jaxpr = unwrapped(jaxpr)
        self._contents: dict[Variable, Variable] = {}  # the current value of each Ref that the function has made
        self.inputs: list[Variable] = [Var(variable.aval) for variable in jaxpr.invars]
        self.constants: dict[Variable, Any] = {}
        self.equations: list[Equation] = []
        self.outputs = self._inline(jaxpr, self.inputs)
        self.equations = self.leading_to(self.outputs)
        self.source = {result: equation for equation in self.equations for result in equation.outvars}

    def _inline(self, jaxpr: Any, operands: Sequence[Variable]) -> list[Variable]:
        """Add a jaxpr's equations and return its results. The variables are new, since it may be called twice."""
        renamed = dict(zip(jaxpr.invars, operands, strict=True))
        for variable, value in zip(jaxpr.constvars, constants_of(jaxpr), strict=True):
            renamed[variable] = self._constant(variable.aval, value)

        def read(operand: Any) -> Variable:
            return self._constant(operand.aval, operand.val) if isinstance(operand, Literal) else renamed[operand]

        for equation in jaxpr.eqns:
            results = self._add(equation, [read(operand) for operand in equation.invars])
            renamed.update(zip(equation.outvars, results, strict=True))
        return [read(result) for result in jaxpr.outvars]

    def _add(self, equation: Equation, operands: list[Variable]) -> list[Variable]:
        """Add the equation with these operands, or else the equations inside it, and return its results."""
        name = equation.primitive.name
        if name in _GROUPINGS and equation.params.get("name") not in SMOOTH_ACTIVATIONS:
            return self._inline(equation.params["jaxpr"], operands)
        reads_captured_reference = name == "get" and operands[0] not in self._contents
        if any(map(is_reference, [*operands, *equation.outvars])) and not reads_captured_reference:
            return self._follow_reference(equation, operands)
        results = [Var(variable.aval) for variable in equation.outvars]
        self.equations.append(equation.replace(invars=operands, outvars=results))
        return results

    def _follow_reference(self, equation: Equation, operands: list[Variable]) -> list[Variable]:
        """The results of an equation that makes, reads or writes the whole of a `Ref`."""
        name = equation.primitive.name
        if name == "new_ref":
            reference = Var(equation.outvars[0].aval)
            self._contents[reference] = operands[0]
            return [reference]
        is_indexed = "tree" in equation.params and equation.params["tree"].num_nodes > 1
        if name not in ("get", "freeze", "swap", "addupdate") or is_indexed or operands[0] not in self._contents:
            raise MutationError(f"`{name}` may change a Ref, or uses a part of one")
        reference = operands[0]
        before = self._contents[reference]
        if name == "addupdate":
            addition = jax.make_jaxpr(jax.lax.add)(before.aval, operands[1].aval)
            (self._contents[reference],) = self._inline(addition, [before, operands[1]])
            return []
        if name == "swap":
            self._contents[reference] = operands[1]
        return [before]

    def _constant(self, aval: Any, value: Any) -> Variable:
        variable = Var(aval)
        self.constants[variable] = value
        return variable

    def leading_to(self, results: Collection[Variable], given: Collection[Variable] = ()) -> list[Equation]:
        """The equations that compute these results, in order, if the `given` variables are already known."""
        needed = {result for result in results if result not in given}
        equations = []
        for equation in reversed(self.equations):
            if not needed.isdisjoint(equation.outvars):
                equations.append(equation)
                needed.update(operand for operand in equation.invars if operand not in given)
        return equations[::-1]

    def reading(self, variables: Collection[Variable]) -> set[Variable]:
        """The given variables, and all the variables that are computed from them."""
        readers = set(variables)
        for equation in self.equations:
            if not readers.isdisjoint(equation.invars):
                readers.update(equation.outvars)
        return readers

    def evaluate(self, results: Sequence[Variable], given: Mapping[Variable, Any]) -> list[Any]:
        """The values of the `results`, from the `given` values of inputs or of intermediate variables."""
        values = {**self.constants, **given}
        equations = self.leading_to(results, values)
        part = self._jaxpr.replace(constvars=[], invars=list(values), eqns=equations, outvars=list(results))
        return evaluate(part, list(values.values()))
