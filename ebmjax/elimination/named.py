"""Variable elimination over a few named variables, one table at a time, in NumPy or JAX.

It multiplies probabilities where a plan adds their logarithms, pads nothing, and can keep some variables. That suits
the small tables of a latent graph. Under `jit`, its program grows with the graph.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .ordering import greedy_order

# A factor is its scope, which names some variables, and a table with an axis for each of them.
Factor = tuple[tuple[str, ...], Any]


def elimination_order(
    scopes: Iterable[Sequence[str]], sizes: Mapping[str, int], keep: Sequence[str] = ()
) -> tuple[list[str], int]:
    """An order in which to eliminate the variables that are not kept, and the total cells of the tables that it builds.

    The order is greedy: it always takes the variable whose elimination builds the smallest table.
    """
    all_scopes = [*scopes, keep]
    names = list(dict.fromkeys(name for scope in all_scopes for name in scope))
    numbers = {name: number for number, name in enumerate(names)}
    neighbors: list[set[int]] = [set() for _ in names]
    for scope in all_scopes:
        for name in scope:
            neighbors[numbers[name]].update(numbers[other] for other in scope if other != name)
    order, cells = greedy_order(neighbors, [sizes[name] for name in names], keep={numbers[name] for name in keep})
    return [names[number] for number in order], cells


def product(factors: Sequence[Factor], scope: Sequence[str]) -> Any:
    """The product of the factors, as a table with an axis for each variable of the scope."""
    result: Any = 1
    for variables, table in factors:
        aligned = table.transpose([variables.index(name) for name in scope if name in variables])
        result = result * aligned[tuple(slice(None) if name in variables else None for name in scope)]
    return result


def eliminate(
    factors: Sequence[Factor], order: Sequence[str], scale: Callable[[Any], Any], maximise: bool = False
) -> tuple[list[Factor], list[Any]]:
    """Sum out the variables in this order, or take the maximum over them if `maximise` is True.

    Each new table is divided by `scale(table)`, so that long products do not underflow. The result is the remaining
    factors and those divisors. Once no factor remains, the product of the divisors is the whole sum.
    """
    factors = list(factors)
    divisors = []
    for variable in order:
        involved = [factor for factor in factors if variable in factor[0]]
        factors = [factor for factor in factors if variable not in factor[0]]
        neighbors = tuple(dict.fromkeys(name for scope, _ in involved for name in scope if name != variable))
        joint = product(involved, (variable, *neighbors))
        table = joint.max(axis=0) if maximise else joint.sum(axis=0)
        divisors.append(scale(table) if neighbors else table)
        if neighbors:
            factors.append((neighbors, table / divisors[-1]))
    return factors, divisors
