"""The routes to the energies of a row with some sites changed, and the choice of the cheapest.

Estimators and samplers all ask in one way. They give a row x [D], the `sites` [C, K] of C blocks, and M sets of new
`states` [C, M, K] for each block. A single site is a block with K = 1, and shorter blocks are padded with the site −1.
A model offers some routes to the answer. Each is traced for the question at hand, and the fastest is taken.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...limits import limits
from ...runtime.running_time import running_time
from ..tracing.snapshot import in_clean_thread
from .blocks import BlockEnergies, at_sites, changed_rows, from_changed_rows, picked_states

if TYPE_CHECKING:
    from ..definition import Definition

WHOLE_ENERGIES = "whole energies"
ALL_SITES = "all sites"  # `site_energies`, of which some are then picked
GIVEN_SITES = "given sites"


# The function from x, the sites and their new states to the energies. It returns None to decline too many sites.
Evaluate = Callable[[Array, Any, Any], Any]


class Route(NamedTuple):
    """One way to compute `BlockEnergies`.

    Attributes:
        name: tells it from the model's other routes.
        prepare: takes the parameters and y, and does the work that depends on no row. A sampler calls it once.
        confirm: for a route that was derived from a user's energy, whether it agrees with that energy. The answer takes
            a compilation, so it is asked only of a route that would be taken.
    """

    name: str
    prepare: Callable[[Any, Any], Evaluate]
    confirm: Callable[[], bool] | None = None


@jax.tree_util.register_static
@dataclass(frozen=True)
class Batch:
    """How many `rows` ask at once with the same parameters, and whether each asks about sites of its own."""

    rows: int
    has_own_sites: bool = False


# Where the number of rows is not known, the work that they share is taken to be spread over many.
USUAL_BATCH = Batch(4096)


class Request(NamedTuple):
    """The arguments of a route for one row of a batch. Only their shapes matter, and the values of static sites."""

    params: Any
    y: Any
    x: Array
    sites: Any
    states: Any
    batch: Batch = USUAL_BATCH

    @classmethod
    def of_all_sites(cls, sizes: tuple[int, ...], params: Any, y: Any) -> "Request":
        """The request of pseudolikelihood, for every other state of every site."""
        count = len(sizes)
        return cls(params, y, jnp.zeros(count), np.arange(count)[:, None], np.zeros((count, max(sizes) - 1, 1), int))

    @property
    def is_of_all_sites(self) -> bool:
        return isinstance(self.sites, np.ndarray) and self.sites.shape[1] == 1 and len(self.sites) >= len(self.x)


def cheapest_route(definition: "Definition", request: Request, *, may_derive: bool = True) -> Route:
    """The model's fastest route for this request. Without `may_derive`, only those that its author wrote count."""
    routes = definition.routes(request.y, request.sites.shape[1], may_derive)
    if request.is_of_all_sites:
        routes = [route for route in routes if route.name in (ALL_SITES, WHOLE_ENERGIES)]
        if routes[-1].confirm is None:  # These are what a written `site_energies` is for.
            return routes[-1]
    if len(routes) == 1:
        return routes[0]

    def handicapped_time(route: Route) -> float:
        return route_time(definition, route, request) * (1 if route.confirm is None else limits().shortcut_gain)

    serving = [route for route in routes if route_time(definition, route, request) < np.inf]
    return next(route for route in sorted(serving, key=handicapped_time) if route.confirm is None or route.confirm())


def route_time(definition: "Definition", route: Route, request: Request) -> float:
    """About how many nanoseconds the route takes for each row. It is infinite if the route declines the request."""
    params, y, x, sites, states, batch = request
    case = (
        route.name,
        *(snapshot.digest for snapshot in definition.snapshots),
        None if y is None else y.shape,
        hash(sites.tobytes()) if isinstance(sites, np.ndarray) else None,
        states.shape,
        batch,
    )

    def of_row(x: Array, y: Any, states: Array, own_sites: Any) -> Any:
        return route.prepare(params, y)(x, sites if own_sites is None else own_sites, states)

    def of_batch() -> Any:
        row = (x, y, states, sites if batch.has_own_sites else None)
        return jax.vmap(of_row)(*jax.tree.map(lambda array: jnp.broadcast_to(array, (batch.rows, *array.shape)), row))

    if case not in definition.route_times:
        try:
            traced = jax.make_jaxpr(of_batch)()
        except Exception:
            if route.confirm is None:
                raise
            return np.inf  # A user's trace may hold anything, and the plain energy still serves.
        definition.route_times[case] = running_time(traced.jaxpr) / batch.rows if traced.out_avals else np.inf
    return definition.route_times[case]


def row_cost(definition: "Definition", route: Route, y: Any) -> float:
    """The time that the route takes for all of a row's single-site changes, in whole energies."""

    def cost() -> float:
        request = Request.of_all_sites(definition.sizes, definition.layout.unflatten(definition.layout.start), y)
        plain = route_time(definition, by_whole_energies(definition), request)
        return plain_row_cost(definition.sizes) * route_time(definition, route, request) / plain

    return in_clean_thread(cost, all(snapshot.runs_in_float64 for snapshot in definition.snapshots))


def plain_row_cost(sizes: tuple[int, ...]) -> int:
    """The energies that the plain route takes: the row's own, and that of each neighbor."""
    return 1 + sum(sizes) - len(sizes)


def describe_cost(sizes: tuple[int, ...], cost: float | None = None) -> str:
    """The sentence of `Model.structure` on a row's cost, by a shortcut of this `cost` or else by the plain route."""
    plain = plain_row_cost(sizes)
    if cost is None:
        return f"A row costs {plain:,} whole energies."
    rounded = max(round(float(f"{cost:.2g}")), 1)
    return f"A row costs about {rounded:,} whole energ{'y' if rounded == 1 else 'ies'}, and {plain:,} without it."


def example_x(definition: "Definition", params: Any) -> Array:
    """A row of the type that goes with these parameters."""
    return jnp.zeros(len(definition.sizes), jnp.result_type(float, *definition.layout.parameter_leaves(params)))


def whole_energies(energy: Callable[[Array], Array], x: Array, sites: Any, states: Array) -> BlockEnergies:
    """The blocks' energies, by evaluating `energy` at each changed row."""
    return from_changed_rows(jax.vmap(energy)(changed_rows(x, sites, states)), states)


def by_whole_energies(definition: "Definition") -> Route:
    """The plain route, which serves any energy."""
    return Route(WHOLE_ENERGIES, lambda params, y: partial(whole_energies, lambda x: definition.energy(params, x, y)))


def by_all_sites(site_energies: Callable[[Any, Array, Any], Array]) -> Route:
    """The route for blocks of one site that computes `site_energies(params, x, y)`, and picks from them."""

    def evaluate(params: Any, y: Any, x: Array, sites: Any, states: Array) -> BlockEnergies:
        return picked_states(at_sites(jnp.asarray(site_energies(params, x, y)), sites[:, 0]), x, sites, states)

    return Route(ALL_SITES, lambda params, y: partial(evaluate, params, y))


def one_site_energies(
    definition: "Definition", params: Any, y: Any, *, batch: Batch, may_derive: bool = True
) -> Callable[[Array, Array], Array]:
    """The function from x and a site's number to the energies [max q] of that site's states, up to a constant.

    Those of states that the site lacks mean nothing. The function holds tables that are made from the parameters,
    so make it outside any loop over the sites.
    """
    states = np.arange(max(definition.sizes))
    request = Request(params, y, example_x(definition, params), jnp.zeros((1, 1), int), states[None, 1:, None], batch)
    # A route that was written for given sites serves one site best, and to time the others would slow the first call.
    written = [route for route in definition.routes(y, 1, may_derive=False) if route.name == GIVEN_SITES]
    route = written[0] if written else cheapest_route(definition, request, may_derive=may_derive)
    evaluate = route.prepare(params, y)

    def energies(x: Array, site: Array) -> Array:
        if route.name != WHOLE_ENERGIES:
            return evaluate(x, jnp.reshape(site, (1, 1)), states[None, :, None]).changed[0]
        existing = jnp.minimum(states, jnp.asarray(definition.sizes)[site] - 1).astype(x.dtype)
        return jax.vmap(lambda state: definition.energy(params, x.at[site].set(state), y))(existing)

    return energies
