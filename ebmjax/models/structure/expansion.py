"""Two rewrites that leave an energy's value as it is, and give it the finest terms, however it was spelled.

`without_zeros` leaves a constant's zeros out of sums, so `(A * outer(x, x)).sum()` becomes a sum over A's edges.
`multiplied_out` turns a product of sums into a sum of products, so `x @ A @ x` and `x[i] @ x[j]` become that sum too.

Dense forms such as `x @ W @ x` stay as they are, since a matrix product is the fastest way to compute them.
"""

import math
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

    def replace(equation: Equation, draft: Draft) -> list[Variable] | None:
        result, *others = equation.outvars
        if others or result not in varying or not result.aval.size:
            return None
        gatherer = Gatherer(zeros, varying, draft)
        if (mask := zeros.nonzero(result)) is not None and not mask.any():
            return [gatherer.value(result, [])]
        listed = _sparse_summands(zeros, varying, equation)
        return None if listed is None else [gatherer.value(result, listed)]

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
    # A selection that keeps most of a term, as cropping a border does, counts as the term itself.
    candidates = {term: term for term in analysis.terms}
    for equation in analysis.combining:
        whole = equation.invars[0]
        part = equation.outvars[0]
        if equation.primitive.name in ("slice", "gather") and part.aval.size < whole.aval.size <= 2 * part.aval.size:
            candidates[part] = whole

    def replace(equation: Equation, draft: Draft) -> list[Variable] | None:
        term, *others = equation.outvars
        if others or term not in candidates or width(analysis.varying[term].support) <= 2 or not is_summable(term):
            return None
        listed = _finest_form(analysis, term, _count_pairs(analysis.varying[candidates[term]].support))
        return None if listed is None else [Gatherer(analysis.zeros, analysis.varying, draft).value(term, listed)]

    return rewritten(analysis.trace, replace)


def _finest_form(analysis: "Analysis", term: Variable, fewest: float) -> list[Products] | None:
    """The term's own summands or its full expansion, if either joins under `fewest` pairs of sites, or else None.

    An expansion that joins the same pairs, as that of a square does, would only cost time and digits.
    """
    entries = np.arange(term.aval.size)
    whole = Products(entries, (Factor(term, entries),))
    own_summands = _opened(analysis, term, whole, 0)
    if own_summands is None:
        return None
    finest = None
    for listed in (own_summands, _expanded(analysis, term, own_summands)):
        if listed is not None and (count := _count_pairs(_support_of(analysis, listed))) < fewest:
            finest = listed
            fewest = count
    return finest


def _expanded(analysis: "Analysis", term: Variable, listed: Sequence[Products]) -> list[Products] | None:
    """The same sum, as products whose factors are no sums over sites. None if there would be too many."""
    most = MOST_SUMMANDS
    if analysis.varying[term].order == 2:
        # Indicators give up to q² products for each edge. With many states, one table of couplings may then cost less.
        most = min(most, max(analysis.sites**2 * analysis.states // 4, MOST_SUMMANDS // analysis.states**2))
    pending = list(listed)
    finished: list[Products] = []
    while pending:
        products = pending.pop()
        for place in range(len(products.factors)):
            if (opened := _opened(analysis, term, products, place)) is not None:
                pending += opened
                break
        else:
            finished.append(products)
        kinds = [*pending, *finished]
        count = sum(len(kind.sums) for kind in kinds)
        if len(kinds) > _MOST_KINDS or count > most or len(products.factors) > MOST_SITES:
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
    return opened


def _support_of(analysis: "Analysis", listed: Sequence[Products]) -> Support:
    """The support of all the products, or None if they are not local or cannot safely stand for their term."""
    supports = [sparse.csr_array((0, analysis.sites), dtype=bool)]
    for products in listed:
        support = sparse.csr_array((len(products.sums), analysis.sites), dtype=bool)
        for variable, entries, _, _ in products.factors:
            if analysis.magnitudes.may_be_infinite(variable):  # ∞·(a + b) is infinite where ∞·a + ∞·b may be NaN
                return None
            if variable in analysis.varying:
                if analysis.varying[variable].support is None:
                    return None
                support = support + analysis.varying[variable].support[entries]
        supports.append(support)
    joined = sparse.vstack(supports, format="csr")
    return joined if width(joined) <= np.clip(analysis.sites / 2, 2, MOST_SITES) else None


def _count_pairs(support: Support) -> float:
    """The number of ordered pairs of sites on which some entry depends."""
    return math.inf if support is None else (support.T @ support).nnz
