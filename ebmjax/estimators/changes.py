"""The changes of a linear energy's statistics between a row and its neighbors.

If E(x) = offset(x) + θ·s(x), then E(x′) − E(x) = Δoffset + θ·Δs. Neither change depends on θ, so once they are
tabulated, a criterion is that of a regression on Δs and never evaluates the energy. For a network, Δs are the dyads'
change statistics.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..engine.components import map_components
from ..engine.reduction import map_rows
from ..models import Model
from ..models.energy import Energy
from .log_ratio import Ratio
from .neighborhoods.base import Neighborhood, pick
from .neighborhoods.given import Custom
from .neighborhoods.listed import Shifted, Transpositions
from .neighborhoods.single import SiteChanges, Sites
from .row import Row


class Changes(NamedTuple):
    """The changes from one row to the M other members of each of C components. Many rows have a leading axis.

    Attributes:
        neighborhood: whose members they are.
        offsets: the change of the energy at θ = 0, [C, M]. It is infinite for a forbidden member.
        statistics: the change of the energy's gradient in θ, [C, M, P].
        exists: a mask [C, M] of the members that are no padding.
    """

    neighborhood: Neighborhood
    offsets: Any
    statistics: Any
    exists: Any

    def ratio(self, neighborhood: Neighborhood, sizes: tuple[int, ...], theta: Array, components: Any) -> Ratio:
        """R for the chosen components of a neighborhood that is `tabulated_as` this one."""
        if neighborhood == self.neighborhood or max(sizes) == 2:
            places = components
        else:  # Its members are among those of `Sites`, which lists each site's shifts from 1 up.
            assert isinstance(neighborhood, SiteChanges)
            site, shift = (pick(table, components) for table in neighborhood.shifts(sizes))
            places = (site[:, None], shift - 1)
        differences = self.offsets[places] + self.statistics[places] @ theta
        exists = self.exists[places]
        if differences.shape[1] == 1:
            return Ratio.from_log_odds(differences[:, 0], exists[:, 0])
        return Ratio.from_energy_differences(differences, exists)


def tabulated_as(neighborhood: Neighborhood) -> Neighborhood | None:
    """The neighborhood whose `Changes` serve this one. It is None unless each row has its own listed members."""
    if isinstance(neighborhood, SiteChanges):
        return Sites()
    return neighborhood if isinstance(neighborhood, Shifted | Transpositions | Custom) else None


def changes_of_rows(
    model: Model, neighborhood: Neighborhood, theta: Array, rows: Row, components: Array
) -> tuple[Changes, Array]:
    """The `Changes` of these components of each row, and whether they all give the energy's own changes at θ.

    They do not if the energy is NaN somewhere, or if it only seems linear, as under `stop_gradient`.
    """

    def of_row(row: Row) -> tuple[Changes, Array]:
        return map_components(changes_of_row, (model, neighborhood, theta), row, len(components), components)

    changes, agree = map_rows(of_row, rows)
    return changes, agree.all()


def changes_of_row(shared: tuple[Model, Neighborhood, Array], row: Row, components: Array) -> tuple[Changes, Array]:
    """The `Changes` of these components of one row, all at once, and whether each gives the energy's changes at θ."""
    model, neighborhood, theta = shared
    x = row.x.astype(theta.dtype)

    def energy(point: Array, state: Array) -> Array:
        return Energy.at(model, point, row.y)(state).astype(theta.dtype)

    def expansion(state: Array) -> tuple[Array, Array, Array]:
        """The energy at 0 and at θ, and its gradient. Under `vmap` they share the work that does not read θ."""
        points = jnp.stack([jnp.zeros_like(theta), theta])
        values, gradients = jax.vmap(jax.value_and_grad(energy), (0, None))(points, state)
        return values[0], values[1], gradients[0]

    others, exists = neighborhood.members(model.sizes, x, components)
    others = jnp.where(exists[..., None], others, x)
    at_zero, at_theta, gradient = expansion(x)
    others_at_zero, others_at_theta, others_gradients = jax.vmap(jax.vmap(expansion))(others)
    offsets = others_at_zero - at_zero
    is_forbidden = offsets == jnp.inf
    statistics = jnp.where(is_forbidden[..., None], 0, others_gradients - gradient)

    error = others_at_theta - at_theta - (offsets + statistics @ theta)
    magnitude = 1 + abs(at_zero) + abs(others_at_zero) + (abs(gradient) + abs(others_gradients)) @ abs(theta)
    is_close = abs(error) < np.sqrt(jnp.finfo(theta.dtype).eps) * magnitude
    agree = jnp.where(is_forbidden, others_at_theta == jnp.inf, is_close)
    are_states = ~jnp.isnan(others).any(axis=-1)  # A user's neighborhood gives NaN for a state that does not exist.
    return Changes(neighborhood, offsets, statistics, exists), (agree & are_states).all(axis=1)
