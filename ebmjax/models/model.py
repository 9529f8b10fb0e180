"""`Model`: an energy, its parameters and the states of its sites."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array

from ..errors import InputError, listing
from ..keywords import Keyword
from ..pandas_labels import is_pandas, parameter_values
from .definition import Definition
from .shortcuts.routes import by_all_sites, describe_cost, row_cost
from .user_definition import UserDefinition

# Tables store the states as 16-bit integers.
MAX_STATES = 2**15 - 1


class ColumnRules(NamedTuple):
    """How a table's columns are coded for a class of model. The rules are needed before the model can be built."""

    most_levels: int = MAX_STATES  # the most levels of a column, if the model is given by name
    is_ordered: bool = False  # True if the order of a site's states matters
    keeps_declared: bool = False  # True if a column that is constant is kept when the user has declared its levels


class Model:
    """A distribution P(x) ∝ exp(−E(x)) over D discrete sites, from any pure JAX energy.

    Args:
        energy: `energy(params, x)`, a scalar for one row x [D] of states 0…q−1, given as floats.
        params: the starting values, as any pytree of numbers and arrays, such as an Equinox or Flax module. Integer and
            boolean arrays, keys, and a module's settings and statistics are constants, and are not fitted.
        sizes: the number of states q of each site.
        trainable: overrides which leaves are fitted. It has the structure of `params`, or of its top levels, and holds
            True to fit, False to hold, or None for the default. True for a whole module keeps its constants fixed.
        conditional: the energy is `energy(params, x, y)`, and the model is P(x | y).
        site_energies: a function with the energy's arguments that returns [D, max q]: entry (i, a) is the energy of x
            with site i set to a. Each row may be off by a constant, and entries past a site's states are ignored.
        multilinear: derive `site_energies` from one gradient in x. The energy must be linear in each site on its own.
        names: a name per flat parameter. By default they follow the pytree: `a[0]`, `b`, `layer.w[0,1]`.
            A dict's leaves come in the sorted order of its keys, and not in the order in which they were written.
        labels: a name per site. A table's columns are then matched to the sites by name.
        derive: without `site_energies` or `multilinear`, derive a shortcut from the energy itself. See `structure`.

    A shortcut that you give is checked against `energy` at random parameters: here, or for a conditional model on
    first use. Each use takes the functions as they are then, with the current values of any variables that they read.
    A fit's `model` keeps them as they were when it was fitted.

    >>> import jax.numpy as jnp
    >>> model = Model(lambda p, x: -x @ p["a"] - p["b"] * x.prod(), {"a": jnp.zeros(2), "b": 0.0}, sizes=[2, 2])
    >>> model.names
    ('a[0]', 'a[1]', 'b')
    """

    # All that the rest of the library reads from a model. It is internal, and may change from release to release.
    definition: Definition
    column_rules: ClassVar[ColumnRules] = ColumnRules()

    def __init__(
        self,
        energy: Callable[..., Array],
        params: Any,
        sizes: Iterable[int],
        trainable: Any = None,
        *,
        conditional: bool = False,
        site_energies: Callable[..., Array] | None = None,
        multilinear: bool = False,
        names: Sequence[str] | None = None,
        labels: Sequence[str] | None = None,
        derive: bool = True,
    ) -> None:
        if not callable(energy):
            raise InputError(f"energy must be a function of (params, x), not {type(energy).__name__}.")
        if multilinear and site_energies is not None:
            raise InputError("Give either site_energies or multilinear=True, not both.")
        self.definition = UserDefinition(
            energy,
            params,
            site_sizes(sizes),
            trainable,
            conditional=conditional,
            site_energies=site_energies,
            multilinear=multilinear,
            names=names,
            labels=labels,
            derive=derive,
        )
        if not conditional:
            self.definition.frozen(None)  # so that a faulty energy is refused at once

    def __init_subclass__(cls) -> None:
        _register_pytree(cls)

    def __hash__(self) -> int:
        return hash(self.definition)

    def __eq__(self, other: object) -> bool:
        """A model equals its frozen copies, but copies that hold different energies differ."""
        if not isinstance(other, Model) or self.definition.key != other.definition.key:
            return False
        are_both_frozen = self.definition.snapshots and other.definition.snapshots
        return not are_both_frozen or self.definition == other.definition

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self.sizes)} sites, {self.size} parameters>"

    @property
    def energy(self) -> Callable[..., Array]:
        """The function `energy(params, x)`, or `energy(params, x, y)` for a conditional model."""
        definition = self.definition
        return definition.energy_function if isinstance(definition, UserDefinition) else definition.energy

    @property
    def site_energies(self) -> Callable[..., Array] | None:
        """The model's own function for the energies of all single-site changes, [D, max q], if it has one."""
        return self.definition.written_site_energies

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of states of each site."""
        return self.definition.sizes

    @property
    def conditional(self) -> bool:
        """Whether the model is P(x | y), and so takes y."""
        return self.definition.conditional

    @property
    def labels(self) -> tuple[str, ...] | None:
        """The names of the sites, if they are known."""
        return self.definition.labels

    @property
    def features(self) -> tuple[str, ...] | None:
        """The names of y's columns, if they are known."""
        return self.definition.feature_names

    @property
    def size(self) -> int:
        """The number of parameters, P."""
        return self.definition.size

    @property
    def params(self) -> Any:
        """The starting values, as NumPy arrays unless they were traced. Constants keep their types and values."""
        return self.definition.layout.start_params()

    @property
    def names(self) -> tuple[str, ...]:
        """A name per parameter, in flat order."""
        return self.definition.names

    @property
    def structure(self) -> str:
        """Which shortcut gives the energy's single-site changes, or why none does, and what a row's changes cost.

        It also says so if the graph of the sites is narrow enough for exact sums, as that of a chain or a tree is.

        >>> print(Model(lambda w, x: -x @ w @ x, np.zeros((30, 30)), sizes=[2] * 30).structure)
        Derived from the energy: a quadratic form, by one matrix product. A row costs about ... and 31 without it.
        """
        return " ".join(filter(None, [self._describe_changes(), self.definition.describe_sums()]))

    def _describe_changes(self) -> str:
        if self.site_energies is not None:
            if self.conditional and not self.definition.snapshots:
                return "The model has its own site_energies. Their cost depends on y: see fit.model.structure."
            y = self.definition.snapshots[0].example[-1] if self.conditional else None
            definition = self.definition.frozen(y)
            cost = row_cost(definition, by_all_sites(definition.site_energies), y)
            return f"The model has its own site_energies. {describe_cost(self.sizes, cost)}"
        report = self.definition.derivation_report() if isinstance(self.definition, UserDefinition) else None
        return report or f"No shortcut was looked for. {describe_cost(self.sizes)}"

    def flatten(self, params: Any) -> Any:
        """The pytree as a vector [P]: a NumPy array, unless a leaf is a JAX array. A flat vector stays as it is.

        A pandas Series is read by its labels, which are the parameters' names.
        The pytree's constants must be the model's. Others are an error, or give NaN where they are traced.
        """
        return self.definition.layout.flatten(self._without_pandas(params))

    def unflatten(self, theta: Any) -> Any:
        """The vector [P] as the model's pytree."""
        return self.definition.layout.unflatten(
            parameter_values(theta, self.names, "theta") if is_pandas(theta) else theta
        )

    def _without_pandas(self, params: Any) -> Any:
        """The parameters with an array in place of each pandas object, which may be the whole or a leaf."""
        if is_pandas(params):
            return parameter_values(params, self.names, "params")
        layout = self.definition.layout
        leaves, structure = jax.tree.flatten(params)
        if not any(map(is_pandas, leaves)) or structure != layout.treedef:
            return params
        places = [place for place in range(len(leaves)) if place not in layout.static]
        for place, (path, span) in zip(places, layout.groups().items(), strict=True):
            if is_pandas(leaves[place]):
                leaves[place] = parameter_values(leaves[place], self.names[span], f"The parameter {path!r}")
        return jax.tree.unflatten(structure, leaves)


def _register_pytree(kind: type[Model]) -> None:
    """Make the class a pytree without leaves, so that `jit` compiles once for each model and its snapshots."""
    jax.tree_util.register_pytree_node(kind, lambda model: ((), (model, model.definition)), lambda key, _: key[0])


_register_pytree(Model)


def check_model(model: Any) -> None:
    """Raise `InputError` unless a public function's first argument is a model."""
    if not isinstance(model, Model):
        raise InputError(f"The first argument must be a Model, such as Ising(4), not {model!r}.")


def expect_y(model: Model, y: Any) -> None:
    """Raise `InputError` if the model needs y and has none, or is given y and takes none."""
    if model.conditional and y is None:
        raise InputError("This model is conditional: pass y.")
    if not model.conditional and y is not None:
        raise InputError(
            f"This model takes no y or features. Leave out {Keyword('y')}, or use the model crf, ordinal or potts."
        )


def site_sizes(sizes: Iterable[int]) -> tuple[int, ...]:
    """The sites' numbers of states, checked."""
    listed = list(sizes) if isinstance(sizes, Iterable) else []
    if not listed or not all(isinstance(q, int | np.integer) and 2 <= q <= MAX_STATES for q in listed):
        raise InputError(
            f"sizes must list each site's number of states, from 2 to {MAX_STATES:,}, such as [2, 2, 3]; "
            f"got {listing(listed) if listed else repr(sizes)}."
        )
    return tuple(int(q) for q in listed)
