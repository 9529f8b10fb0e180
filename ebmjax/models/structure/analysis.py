"""How each value in an energy's trace depends on x, and the terms of which the energy is a weighted sum."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .custom_derivatives import has_entrywise_derivatives
from .expansion import multiplied_out, without_zeros
from .magnitudes import Magnitudes
from .operations import SELECTIONS, is_linear, is_product_of_two, may_leave_out
from .rounding import Rounding
from .sparse_matrices import without_sparse_matrices
from .supports import Support, supports_of_results, width
from .trace import Equation, Trace, Variable
from .windows import without_windows
from .zeros import Zeros


class Dependence(NamedTuple):
    """How a value depends on x.

    Attributes:
        support: the sites that each entry can depend on.
        order: each entry is a sum of functions of at most this many sites.
    """

    support: Support
    order: float


class Analysis:
    """The dependence of an energy's values on x, proved from the equations without trying any x or θ.

    Attributes:
        trace: the energy's trace, rewritten to have the finest terms. It has the inputs of the one that was given.
        varying: the `Dependence` of each value that depends on x.
        terms: the varying values of which the energy is an affine function, whose weights do not depend on x.
        combining: the equations of that affine function.
        maskable: the terms, and the values between them and the energy, of which some entries may never reach it.
    """

    def __init__(self, trace: Trace, x_place: int, states: int) -> None:
        """x is the trace's input number `x_place`, and no site has more than `states` states."""
        self.x = trace.inputs[x_place]
        (self.sites,) = self.x.aval.shape
        self.states = states
        self.zeros = Zeros(without_windows(without_sparse_matrices(trace)))
        self._analyse(without_zeros(self.zeros, self.x))
        if (finer := multiplied_out(self)) is not self.trace:
            self._analyse(finer)

    def _analyse(self, trace: Trace) -> None:
        self.trace = trace
        if self.zeros.trace is not trace:
            self.zeros = Zeros(trace)
        (self.energy,) = trace.outputs
        self.magnitudes = Magnitudes(trace, self.x, self.states - 1)
        self.varying = {self.x: Dependence(sparse.eye_array(self.sites, dtype=bool, format="csr"), 1)}
        for equation in trace.equations:
            self._follow(equation)
        self.rounding = Rounding(trace, self.varying, {})
        self._depending_on_inputs = trace.reading(trace.inputs)
        self.terms, self.combining = self._split()
        self.maskable: set[Variable] = set()
        for equation in reversed(self.combining):
            if may_leave_out(equation) or not self.maskable.isdisjoint(equation.outvars):
                self.maskable.update(operand for operand in equation.invars if operand in self.varying)

    def _follow(self, equation: Equation) -> None:
        """Record the dependence of the equation's results, given that of its operands."""
        orders = [self.varying[operand].order for operand in equation.invars if operand in self.varying]
        if not orders:
            return
        if self._is_linear(equation):
            order = max(orders)
        elif is_product_of_two(equation) and not self.magnitudes.may_wrap(equation.outvars[0]):
            order = max(orders[0], 1) + max(orders[-1], 1)  # so that order 2 always means a product of two sums
        else:
            order = math.inf
        operands = [self._support(operand) for operand in equation.invars]
        supports = supports_of_results(equation, operands, self.zeros)
        is_listed = any(support is not None for support in supports)
        if is_listed and not has_entrywise_derivatives(self.trace, equation):
            supports = [None] * len(supports)
        for result, support in zip(equation.outvars, supports, strict=True):
            self.varying[result] = Dependence(support, min(order, width(support)))

    def _is_linear(self, equation: Equation) -> bool:
        return is_linear(equation, self.varying) and not self.magnitudes.may_wrap(equation.outvars[0])

    def _support(self, variable: Variable) -> Support:
        if variable in self.varying:
            return self.varying[variable].support
        return sparse.csr_array((variable.aval.size, self.sites), dtype=bool)

    def _split(self) -> tuple[list[Variable], list[Equation]]:
        """The terms and the combining equations, found by going back from the energy through linear equations."""
        reached = dict.fromkeys([self.energy] if self.energy in self.varying else [])
        combining = []
        for equation in reversed(self.trace.equations):
            if any(result in reached for result in equation.outvars) and self._combines(equation):
                combining.append(equation)
                reached |= dict.fromkeys(operand for operand in equation.invars if operand in self.varying)
        combined = {result for equation in combining for result in equation.outvars}
        return [variable for variable in reached if variable not in combined], combining[::-1]

    def _combines(self, equation: Equation) -> bool:
        return self._is_linear(equation) and not self._ends_small_term(equation)

    def _ends_small_term(self, equation: Equation) -> bool:
        """Whether a linear equation's result is a term of one or two sites that is better left whole."""
        name = equation.primitive.name
        support, order = self.varying[equation.outvars[0]]
        if width(support) > 2:
            return False
        if name in ("add", "sub"):
            # If 1e9·(1 − is_allowed) were split into a constant and a term, the two would cancel each other's digits.
            return order == width(support) and not self._depending_on_inputs.issuperset(equation.invars)
        # A selection needs no mask for its weights. But a condition on y, as a weight, leaves a term that rows share.
        is_by_inputs = name == "select_n" and equation.invars[0] in self._depending_on_inputs
        return name in SELECTIONS and not is_by_inputs

    def site_local_behind(self, sums: Sequence[Variable]) -> list[Variable]:
        """The site-local values of which these sums over sites are linear functions."""
        local = {variable for variable in self.varying if self.is_site_local(variable)}
        operands = (operand for equation in self.trace.leading_to(sums, local) for operand in equation.invars)
        return [variable for variable in dict.fromkeys([*sums, *operands]) if variable in local]

    def is_site_local(self, variable: Variable) -> bool:
        """Whether the value depends on x, and each of its entries depends on at most one site."""
        return variable in self.varying and width(self.varying[variable].support) <= 1

    def sums_behind(self, term: Variable) -> list[Variable] | Equation:
        """The sums over sites through which a term depends on x, or else the equation that prevents that form.

        Each sum is taken where it is first formed. Its value at a neighbor then differs from the user's own only by the
        order of the additions.
        """
        sums: list[Variable] = []
        equations = [equation for equation in self.trace.leading_to([term]) if equation.outvars[0] in self.varying]
        # For each value on the way back from the term: the next nonlinear equation that reads it, and any later
        # equation whose result a rounding error could change by much.
        reader = {term: self.trace.source[term]}
        jump_after: dict[Variable, Equation] = {}
        for equation in [*reversed(equations), None]:  # None stands for the input x
            outputs = [self.x] if equation is None else equation.outvars
            results = [result for result in outputs if result in reader]
            if not results:
                continue
            jump = next((jump_after[result] for result in results if result in jump_after), None)
            if equation is None or all(self._is_first_sum(result) for result in results):
                for result in results:
                    # If most sites enter a nonlinear operation one by one, there is no sum to update.
                    if self.is_site_local(result) and self._count_sites(result) > self.sites / 2:
                        return reader[result]
                    # A sum of fractions could meet a threshold exactly, or be empty, and rounding would then decide.
                    if jump and not self.magnitudes.is_exact(result):
                        return jump
                sums += results
                continue
            jump = jump or (None if self.rounding.is_harmless_in(equation) else equation)
            for operand in (operand for operand in equation.invars if operand in self.varying):
                reader[operand] = reader[results[0]] if self._is_linear(equation) else equation
                if jump:
                    jump_after[operand] = jump
        return sums

    def _is_first_sum(self, variable: Variable) -> bool:
        """Whether the value is a sum of functions of single sites, formed directly from site-local values."""
        has_local_operand = any(map(self.is_site_local, self.trace.source[variable].invars))
        return self.varying[variable].order <= 1 and (has_local_operand or self.is_site_local(variable))

    def _count_sites(self, variable: Variable) -> int:
        """The number of sites on which any entry of the value depends."""
        return len(np.unique(self.varying[variable].support.indices))
