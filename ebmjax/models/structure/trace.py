"""An energy's jaxpr as one flat list of equations, of which any part can be evaluated."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jax.extend.core import Literal, Var

from ..jaxprs import constants_of, evaluate, unwrapped

# JAX's `Var` and `JaxprEqn`. Its annotations do not say that their values have shapes and dtypes.
Variable = Any
Equation = Any

# These calls only group equations. One with a derivative rule of its own must stay whole.
_GROUPINGS = ("jit", "remat2")
# So must these functions of `jax.nn`, which are continuous although they compare.
SMOOTH_ACTIVATIONS = ("elu", "celu", "leaky_relu")


class Trace:
    """`equations` lead from the `inputs` and the `constants` to the one `output`. Their operands are all variables."""

    def __init__(self, closed_jaxpr: Any) -> None:
        self._jaxpr = unwrapped(closed_jaxpr)
        self.inputs: list[Variable] = [Var(variable.aval) for variable in self._jaxpr.invars]
        self.constants: dict[Variable, Any] = {}
        self.equations: list[Equation] = []
        (self.output,) = self._inline(closed_jaxpr, self.inputs)
        self.equations = self.leading_to([self.output])

    def _inline(self, jaxpr: Any, operands: Sequence[Variable]) -> list[Variable]:
        """Add a jaxpr's equations with fresh variables, since one jaxpr may be called twice. Give its results."""
        renamed = dict(zip(jaxpr.invars, operands, strict=True))
        for variable, value in zip(jaxpr.constvars, constants_of(jaxpr), strict=True):
            renamed[variable] = self._constant(variable.aval, value)

        def read(operand: Any) -> Variable:
            return self._constant(operand.aval, operand.val) if isinstance(operand, Literal) else renamed[operand]

        for equation in jaxpr.eqns:
            own_operands = [read(operand) for operand in equation.invars]
            if equation.primitive.name in _GROUPINGS and equation.params.get("name") not in SMOOTH_ACTIVATIONS:
                results = self._inline(equation.params["jaxpr"], own_operands)
            else:
                results = [Var(variable.aval) for variable in equation.outvars]
                self.equations.append(equation.replace(invars=own_operands, outvars=results))
            renamed.update(zip(equation.outvars, results, strict=True))
        return [read(result) for result in jaxpr.outvars]

    def _constant(self, aval: Any, value: Any) -> Variable:
        variable = Var(aval)
        self.constants[variable] = value
        return variable

    def leading_to(self, results: Collection[Variable], given: Collection[Variable] = ()) -> list[Equation]:
        """The equations that these results need, in order, when the `given` variables need none."""
        needed = {result for result in results if result not in given}
        equations = []
        for equation in reversed(self.equations):
            if not needed.isdisjoint(equation.outvars):
                equations.append(equation)
                needed.update(operand for operand in equation.invars if operand not in given)
        return equations[::-1]

    def evaluate(self, results: Sequence[Variable], given: Mapping[Variable, Any]) -> list[Any]:
        """The values of some variables from those of others, which may be inputs or lie anywhere along the way."""
        values = {**self.constants, **given}
        equations = self.leading_to(results, values)
        part = self._jaxpr.replace(constvars=[], invars=list(values), eqns=equations, outvars=list(results))
        return evaluate(part, list(values.values()))
