"""Two rewrites that leave an energy's value as it is, and give it the finest terms, however it was spelled.

`without_zeros` leaves a constant's zeros out of sums, so `(A * outer(x, x)).sum()` becomes a sum over A's edges.
`multiplied_out` turns a product of sums into a sum of products, so `x @ A @ x` and `x[i] @ x[j]` become that sum too.

Dense forms such as `x @ W @ x` stay as they are, since a matrix product is the fastest way to compute them.
"""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from .gathering import Gatherer
from .operations import is_float, is_summable
from .rewriting import Draft, rewritten
from .summands import MOST_SUMMANDS, Factor, Products, summands
from .supports import MOST_SITES, Support, width
from .trace import Equation, Trace, Variable
from .zeros import Zeros

if TYPE_CHECKING:
    from .analysis import Analysis

_DENSE_SHARE = 1 / 3  # A sum is dense if it has more than this share of the summands, or of the sites, that it could.
_MOST_KINDS = 64  # The most kinds of product that one term is multiplied out into. Each kind is compiled separately.
_LARGE_VALUE = 2**14  # From this many entries, a value is not computed whole just to gather a few of them.


def without_zeros(zeros: Zeros, x: Variable) -> Trace:
    """The trace with its sparse sums and matrix products computed from the entries that are not zero."""
    varying = zeros.trace.reading([x])

    def replace(equation: Equation, draft: Draft) -> Variable | None:
        (result,) = equation.outvars
        if result not in varying or not result.aval.size:
            return None
        gatherer = Gatherer(zeros, varying, draft)
        if (mask := zeros.nonzero(result)) is not None and not mask.any():
            return gatherer.value(result, [])
        listed = _sparse_summands(zeros, varying, equation)
        return None if listed is None else gatherer.value(result, listed)

    return rewritten(zeros.trace, replace)


def _sparse_summands(zeros: Zeros, varying: Collection[Variable], equation: Equation) -> list[Products] | None:
    """The summands of the equation's result, if it is better computed from those. Otherwise None."""
    name = equation.primitive.name
    (result,) = equation.outvars
    if name not in ("gather", "reduce_sum", "dot_general"):
        return None
    entries = np.arange(result.aval.size)
    offered = max(operand.aval.size for operand in equation.invars if operand in varying)
    if name == "gather":
        is_few = offered >= _LARGE_VALUE and len(entries) <= _DENSE_SHARE * offered
        return summands(zeros, result, entries) if is_few and is_summable(result) else None
    if not is_summable(result) or all(zeros.nonzero(operand) is None for operand in equation.invars):
        return None
    listed = summands(zeros, result, entries, max(offered, MOST_SITES * len(entries)))
    if not listed or name == "reduce_sum":
        return listed
    (products,) = listed
    (summed, _), _ = equation.params["dimension_numbers"]
    whole = len(entries) * np.prod([equation.invars[0].aval.shape[axis] for axis in summed])
    selects = len(products.sums) < offered
    # A long sum stays a matrix product, which suits the rule for functions of sums.
    is_local = len(products.sums) <= _DENSE_SHARE * whole and np.bincount(products.sums).max() <= MOST_SITES
    return listed if selects or is_local else None


def multiplied_out(analysis: "Analysis") -> Trace:
    """The trace with each term that is a product of sums multiplied out, if fewer sites then share a term."""
    wide_terms = {term for term in analysis.terms if width(analysis.varying[term].support) > 2 and is_summable(term)}

    def replace(equation: Equation, draft: Draft) -> Variable | None:
        (term,) = equation.outvars
        listed = _expanded(analysis, term) if term in wide_terms else None
        if listed is None or not _is_finer(analysis, term, listed):
            return None
        return Gatherer(analysis.zeros, analysis.varying, draft).value(term, listed)

    return rewritten(analysis.trace, replace)


def _expanded(analysis: "Analysis", term: Variable) -> list[Products] | None:
    """The term as a sum of products whose factors are no sums over sites. None if there would be too many."""
    entries = np.arange(term.aval.size)
    pending = [Products(entries, (Factor(term, entries),))]
    finished: list[Products] = []
    while pending:
        products = pending.pop()
        opened = next(
            filter(None, (_opened(analysis, term, products, place) for place in range(len(products.factors)))), None
        )
        if opened is None:
            finished.append(products)
        else:
            pending += [kind for kind in opened if len(kind.sums)]
        kinds = [*pending, *finished]
        if len(kinds) > _MOST_KINDS or sum(len(kind.sums) for kind in kinds) > MOST_SUMMANDS:
            return None
        if len(products.factors) > MOST_SITES:
            return None
    return finished


def _opened(analysis: "Analysis", term: Variable, products: Products, place: int) -> list[Products] | None:
    """The products with the factor at this place replaced by its summands, or None if it is to stay whole."""
    variable, entries, divides, case = products.factors[place]
    if divides or case is not None or variable not in analysis.varying or analysis.is_site_local(variable):
        return None
    equation = analysis.trace.source[variable]
    is_whole_quotient = equation.primitive.name == "div" and not is_float(variable)
    if not is_summable(variable) or is_whole_quotient or analysis.magnitudes.may_wrap(variable):
        return None
    # A term's own sum may be long. One inside it is dense if it takes in a good share of the sites.
    is_dot = equation.primitive.name == "dot_general"
    longest = max(operand.aval.size for operand in equation.invars) * MOST_SITES if is_dot else MOST_SUMMANDS
    most = longest if variable is term else _DENSE_SHARE * analysis.sites * len(entries)
    listed = summands(analysis.zeros, variable, entries, most)
    if listed is None:
        return None
    others = products._replace(factors=products.factors[:place] + products.factors[place + 1 :])
    opened = []
    for inner in listed:
        outer = others.at(inner.sums)
        opened.append(Products(outer.sums, outer.factors + inner.factors, outer.sign * inner.sign))
    return opened or [products.at(np.arange(0))]


def _is_finer(analysis: "Analysis", term: Variable, listed: Sequence[Products]) -> bool:
    """Whether fewer pairs of sites share one of these products than share an entry of the term."""
    supports = []
    for products in listed:
        # ∞·(a + b) is infinite where ∞·a + ∞·b may be NaN.
        if any(analysis.magnitudes.may_be_infinite(factor.variable) for factor in products.factors):
            return False
        support = sparse.csr_array((len(products.sums), analysis.sites), dtype=bool)
        for factor in products.factors:
            if factor.variable in analysis.varying:
                whole = analysis.varying[factor.variable].support
                if whole is None:
                    return False
                support = support + whole[factor.entries]
        supports.append(support)
    before = analysis.varying[term].support
    if not supports:
        return True
    after = sparse.vstack(supports, format="csr")
    if width(after) > min(MOST_SITES, max(analysis.sites / 2, 2)):
        return False
    return before is None or _count_pairs(after) < _count_pairs(before)


def _count_pairs(support: Support) -> int:
    return int((support.T @ support).nnz)
