"""How each value in an energy's trace depends on x, and the terms of which the energy is a weighted sum."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from .operations import SELECTIONS, is_continuous, is_linear, is_product_of_two, keeps_whole, singular_operand
from .supports import Support, supports_of_results, width
from .trace import Equation, Trace, Variable


class Dependence(NamedTuple):
    """Each entry of a value reads the sites of its `support`, and is a sum of functions of at most `order` of them."""

    support: Support
    order: float


class Analysis:
    """Everything here is proved from the equations. No value of x or of the parameters is tried.

    Attributes:
        varying: the dependence of each value that reads x.
        terms: the varying values of which the energy is an affine function, with weights that do not read x.
        combining: the equations of that function.
    """

    def __init__(self, trace: Trace, x_place: int) -> None:
        """x is that input of the trace."""
        self.trace = trace
        self.x = trace.inputs[x_place]
        (self.sites,) = self.x.aval.shape
        self.source = {result: equation for equation in trace.equations for result in equation.outvars}
        self.varying = {self.x: Dependence(sparse.eye_array(self.sites, dtype=bool, format="csr"), 1)}
        self._reading_inputs = set(trace.inputs)
        self._whole = {self.x, *(variable for variable, value in trace.constants.items() if _is_whole(value))}
        for equation in trace.equations:
            self._follow(equation)
        self.terms, self.combining = self._split()

    def _follow(self, equation: Equation) -> None:
        if not self._reading_inputs.isdisjoint(equation.invars):
            self._reading_inputs.update(equation.outvars)
        if keeps_whole(equation) and all(map(self._holds_whole_numbers, equation.invars)):
            self._whole.update(equation.outvars)

        orders = [self.varying[operand].order for operand in equation.invars if operand in self.varying]
        if not orders:
            return
        if is_linear(equation, self.varying):
            order = max(orders)
        elif is_product_of_two(equation):
            order = max(orders[0], 1) + max(orders[-1], 1)  # so that order 2 always means a product of two sums
        else:
            order = math.inf
        operands = [self._support(operand) for operand in equation.invars]
        supports = supports_of_results(equation, operands, partial(self._constant, equation))
        for result, support in zip(equation.outvars, supports, strict=True):
            self.varying[result] = Dependence(support, min(order, width(support)))

    def _support(self, variable: Variable) -> Support:
        if variable in self.varying:
            return self.varying[variable].support
        return sparse.csr_array((variable.aval.size, self.sites), dtype=bool)

    def _constant(self, equation: Equation, place: int) -> Any:
        operand = equation.invars[place]
        return None if operand in self._reading_inputs else self.trace.evaluate([operand], {})[0]

    def _holds_whole_numbers(self, variable: Variable) -> bool:
        return variable in self._whole or not jnp.issubdtype(variable.aval.dtype, jnp.inexact)

    def _split(self) -> tuple[list[Variable], list[Equation]]:
        """Go back from the energy for as long as the equations are linear in what reads x."""
        reached = dict.fromkeys([self.trace.output] if self.trace.output in self.varying else [])
        combining = []
        for equation in reversed(self.trace.equations):
            if any(result in reached for result in equation.outvars) and self._combines(equation):
                combining.append(equation)
                reached |= dict.fromkeys(operand for operand in equation.invars if operand in self.varying)
        combined = {result for equation in combining for result in equation.outvars}
        return [variable for variable in reached if variable not in combined], combining[::-1]

    def _combines(self, equation: Equation) -> bool:
        # Entries that are left out may be infinite, and a weight of 0 would not remove them.
        is_mask = equation.primitive.name in SELECTIONS and width(self.varying[equation.outvars[0]].support) <= 2
        return is_linear(equation, self.varying) and not is_mask

    def site_local_behind(self, sums: Sequence[Variable]) -> list[Variable]:
        """The site-local values of which these sums over sites are linear functions."""
        local = {variable for variable in self.varying if self.is_site_local(variable)}
        operands = (operand for equation in self.trace.leading_to(sums, local) for operand in equation.invars)
        return [variable for variable in dict.fromkeys([*sums, *operands]) if variable in local]

    def is_site_local(self, variable: Variable) -> bool:
        """Whether it reads x, and each of its entries reads one site at most."""
        return variable in self.varying and width(self.varying[variable].support) <= 1

    def sums_behind(self, term: Variable) -> list[Variable] | Equation:
        """The sums over sites through which alone a term reads x, or else the equation that is in the way.

        Each is taken where it is first summed, so that a neighbor's value differs only by the order of that sum.
        """
        sums: list[Variable] = []
        equations = [e for e in self.trace.leading_to([term]) if e.outvars[0] in self.varying]
        reader = {term: self.source[term]}
        jump_after: dict[Variable, Equation] = {}
        for equation in [*reversed(equations), None]:
            results = [result for result in ([self.x] if equation is None else equation.outvars) if result in reader]
            if not results:
                continue
            jump = next((jump_after[result] for result in results if result in jump_after), None)
            if equation is None or all(self._is_first_sum(result) for result in results):
                for result in results:
                    if self.is_site_local(result) and self._count_sites(result) > self.sites / 2:
                        return reader[result]
                    # A sum of fractions could meet a threshold exactly, or be empty, and rounding would then decide.
                    if jump and not self._holds_whole_numbers(result):
                        return jump
                sums += results
                continue
            jump = jump or (None if self._tolerates_rounding(equation) else equation)
            for operand in (operand for operand in equation.invars if operand in self.varying):
                reader[operand] = reader[results[0]] if is_linear(equation, self.varying) else equation
                if jump:
                    jump_after[operand] = jump
        return sums

    def _tolerates_rounding(self, equation: Equation) -> bool:
        operand = singular_operand(equation)
        suits_positives = equation.primitive.name in ("log", "log1p", "sqrt", "rsqrt", "pow", "div", "integer_pow")
        return is_continuous(equation) and (
            operand not in self.varying or (suits_positives and self._sign(operand) > 0)
        )

    def _sign(self, variable: Variable) -> int:
        """1 if all its entries are sure to be positive, 0 if none can be negative, and otherwise −1."""
        if variable not in self.source:
            return int(np.sign(np.nan_to_num(np.min(self.trace.constants.get(variable, -1)), nan=-1)))
        equation = self.source[variable]
        name = equation.primitive.name
        if name in ("exp", "exp2", "cosh", "logistic"):
            return 1
        if name in ("square", "abs") or (name == "integer_pow" and equation.params["y"] % 2 == 0):
            return 0
        if name in ("add", "mul", "div", "reduce_sum", "broadcast_in_dim", "reshape"):
            signs = [self._sign(operand) for operand in equation.invars]
            return max(signs) if name == "add" and min(signs) >= 0 else min(signs)
        return -1

    def _is_first_sum(self, variable: Variable) -> bool:
        has_local_operand = any(map(self.is_site_local, self.source[variable].invars))
        return self.varying[variable].order <= 1 and (has_local_operand or self.is_site_local(variable))

    def _count_sites(self, variable: Variable) -> int:
        return len(np.unique(self.varying[variable].support.indices))


def _is_whole(value: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(value), jnp.floating) and bool(np.all(np.rint(np.asarray(value)) == value))
