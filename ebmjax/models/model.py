"""`Model`: an energy, its parameters and the states of its sites."""

import copy
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..errors import InputError, listing
from ..pandas_labels import is_pandas, parameter_values
from .checks import check_energy, outside_traces, snapshot_of
from .conditionals import Colours, Tables
from .layout import Layout
from .shortcuts import DerivedShortcut, count_neighbors, is_worth_deriving
from .snapshot import Snapshot

MAX_STATES = 2**15 - 1

_KEPT_SHORTCUTS = 4
_SLOW_NEIGHBORS = 100
_SLOW = (
    "Part of the energy has no shortcut, which makes fits slow. model.structure names the operation in the way: write "
    "that term otherwise, or give site_energies."
)


class Traits(NamedTuple):
    """What is known of a model without looking at its energy."""

    is_identifiable: bool = True
    is_linear: bool | None = None  # in θ; None leaves it to a trace
    is_sitewise: bool = False  # a site's conditional identifies every parameter that it uses
    is_ordered: bool = False  # the order of a site's states matters
    adjusts_for_covariates: bool = False  # y is there to be adjusted for, and a lasso does not select among its weights
    takes_blanks: bool = False  # the state −1 adds nothing to the energy, and is no other state
    most_levels: int = MAX_STATES  # of a column, where the model is given by name


class Model:
    """A distribution P(x) ∝ exp(−E(x)) over D discrete sites, from any pure JAX energy.

    Args:
        energy: `energy(params, x)`, a scalar for one row x [D] of states 0…q−1, given as floats.
        params: the starting values, as any pytree of numbers and arrays, such as an Equinox or Flax module. Integer and
            boolean arrays, keys, and a module's settings and statistics are constants, and are not fitted.
        sizes: the number of states q of each site.
        trainable: overrides which leaves are fitted. It has the structure of `params`, or of its top levels, and holds
            True to fit, False to hold, or None for the default. True above a module leaves the module's constants be.
        conditional: the energy is `energy(params, x, y)`, and the model is P(x | y).
        site_energies: a function with the energy's arguments that returns [D, max q]: entry (i, a) is the energy of x
            with site i set to a. Each row may be off by a constant, and entries past a site's states are ignored.
        multilinear: derive `site_energies` from one gradient in x. The energy must be linear in each site on its own.
        names: a name per flat parameter. By default they follow the pytree: `a[0]`, `b`, `layer.w[0,1]`.
        labels: a name per site. A table's columns are then matched to the sites by name.
        derive: without `site_energies` or `multilinear`, derive a shortcut from the energy itself. See `structure`.

    A shortcut that you give is checked against `energy` at random parameters: here, or for a conditional model on
    first use. Each use takes the functions as they are then, with the current values of any variables that they read.
    A fit's `model` keeps them as they were when it was fitted.

    >>> model = Model(lambda p, x: -x @ p["a"] - p["b"] * x.prod(), {"a": jnp.zeros(2), "b": 0.0}, sizes=[2, 2])
    >>> model.names
    ('a[0]', 'a[1]', 'b')
    """

    features: tuple[str, ...] | None = None  # the names of y's columns, where they are known
    _levels: Sequence[Sequence[Any]] | None = None  # each site's labels, for parameter names
    _traits = Traits()
    # `(params, key, x)`: a whole Gibbs sweep, where the model has a faster one than site by site.
    _block_sweep: Any = None
    # In a frozen model, what stands for `energy` and, if the user gave it, for `site_energies`.
    _snapshots: tuple[Snapshot, ...] = ()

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
        self.energy = energy
        self.sizes = site_sizes(sizes)
        self.conditional = conditional
        self.site_energies = self._from_gradient if multilinear else site_energies
        self.labels = None if labels is None else _distinct(labels, len(self.sizes), "labels", "site")
        self._multilinear = multilinear
        self._derives = derive
        self._shortcuts: dict[tuple[Snapshot, Hashable], DerivedShortcut] = {}  # the latest, which frozen copies share
        self._layout = Layout(params, trainable)
        self._given_names = None if names is None else _distinct(names, self.size, "names", "parameter")
        # Compiled programs are shared between models with equal keys and the same snapshots.
        self._key: Any = object()
        self._checked: set[Hashable] = set()
        if not conditional:
            self._frozen(None)

    def __init_subclass__(cls) -> None:
        _register(cls)

    def __getstate__(self) -> dict[str, Any]:
        """A trace cannot be pickled, so the copy derives its shortcut again."""
        return vars(self) | {"_shortcuts": {}}

    def __copy__(self) -> Self:
        """A shallow copy shares the derived shortcuts, which `__getstate__` would drop."""
        model = object.__new__(type(self))
        vars(model).update(vars(self))
        return model

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        """A model equals its frozen copies, but copies that hold different energies differ."""
        if not isinstance(other, Model) or self._key != other._key:
            return False
        return not self._snapshots or not other._snapshots or self._snapshots == other._snapshots

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self.sizes)} sites, {self.size} parameters>"

    @property
    def size(self) -> int:
        """The number of parameters, P."""
        return self._layout.start.size

    @property
    def params(self) -> Any:
        """The starting values, as NumPy arrays unless they were traced. Constants keep their types and values."""
        if self._layout.traced_start is not None:
            return self._layout.traced_start
        return self.unflatten(self._layout.start.copy())

    @cached_property
    def names(self) -> tuple[str, ...]:
        """A name per parameter, in flat order."""
        return self._given_names or tuple(self._names())

    @property
    def structure(self) -> str:
        """Which shortcut gives the energy's single-site changes, or why none does.

        >>> print(Model(lambda w, x: -x @ w @ x, np.zeros((30, 30)), sizes=[2] * 30).structure)
        Derived from the energy: a quadratic form, by one matrix product.
        """
        if self.site_energies is not None:
            return "The model has its own site_energies."
        if not self._derives:
            return "No shortcut was looked for. Every neighbor takes a whole energy."
        if self.conditional:
            latest = self._latest_shortcut()
            return latest.description if latest else "A shortcut is looked for once the model is used with its y."
        shortcut = self._frozen(None)._derived(None)
        return shortcut.description if shortcut else "No shortcut is derived for an energy or a start that is traced."

    def flatten(self, params: Any) -> Any:
        """The pytree as a vector [P]: a NumPy array, unless a leaf is a JAX array. A flat vector stays as it is.

        A pandas Series is read by its labels, which are the parameters' names.
        The pytree's constants must be the model's. Others are an error, or give NaN where they are traced.
        """
        return self._layout.flatten(self._without_pandas(params))

    def unflatten(self, theta: Any) -> Any:
        """The vector [P] as the model's pytree."""
        return self._layout.unflatten(parameter_values(theta, self.names, "theta") if is_pandas(theta) else theta)

    def _without_pandas(self, params: Any) -> Any:
        """The parameters with an array in place of each pandas object, which may be the whole or a leaf."""
        if is_pandas(params):
            return parameter_values(params, self.names, "params")
        leaves, structure = jax.tree.flatten(params)
        if not any(map(is_pandas, leaves)) or structure != self._layout.treedef:
            return params
        places = [place for place in range(len(leaves)) if place not in self._layout.static]
        for place, (path, span) in zip(places, self._layout.groups().items(), strict=True):
            if is_pandas(leaves[place]):
                leaves[place] = parameter_values(leaves[place], self.names[span], f"The parameter {path!r}")
        return jax.tree.unflatten(structure, leaves)

    # A subclass may override what follows. Other packages reach it through energy.py, hints.py and naming.py, which say
    # what each part means.

    def _names(self) -> Iterable[str]:
        return self._layout.names()

    def _name(self, place: int) -> str:
        return self.names[place]

    def _start(self, x: np.ndarray, weight: np.ndarray, seed: int) -> np.ndarray:
        return self._layout.start

    def _notes(self) -> list[str]:
        shortcut = self._latest_shortcut()
        is_slow = self.site_energies is None and shortcut is not None and (not shortcut.is_used or shortcut.obstacles)
        notes = [self._layout.constants_note()] if self._layout.constants else []
        if is_slow and count_neighbors(self.sizes) >= _SLOW_NEIGHBORS:
            notes.append(_SLOW)
        return notes

    def _check_fit(self, x: np.ndarray, free_unpenalised: np.ndarray) -> None:
        pass

    def _smaller(self, params: Any) -> tuple["Model", Any]:
        return self, params

    def _conditional(self, params: Any, y: Any) -> Callable[[Array, Array], Array]:
        top = jnp.asarray(self.sizes) - 1

        def energies(x: Array, i: Array) -> Array:
            states = jnp.minimum(jnp.arange(max(self.sizes)), top[i]).astype(x.dtype)
            return jax.vmap(lambda a: self._energy(params, x.at[i].set(a), y))(states)

        return energies

    def _unpenalised(self) -> np.ndarray:
        return np.zeros(self.size, bool)

    def _groups(self) -> np.ndarray:
        return np.arange(self.size)

    def _frozen(self, y: Any) -> Self:
        model = self
        if not self._snapshots:
            has_shortcut = self.site_energies is not None and not self._multilinear
            names = ("energy", "site_energies") if has_shortcut else ("energy",)
            model = copy.copy(self)
            model._snapshots = tuple(snapshot_of(self._for_tracing(), name, y) for name in names)
        check_once(model, "energy", check_energy, y)
        return model

    def _for_tracing(self) -> Self:
        """A copy whose `unflatten` gives the pytree as a snapshot takes it, with the constants sealed."""
        model = copy.copy(self)
        model._layout = self._layout.sealing()
        return model

    def _call(self, which: int, params: Any, x: Array, y: Any) -> Array:
        assert self._snapshots, "a compiled program could outlive the energy of a model that is not frozen"
        snapshot = self._snapshots[which]
        params = self._layout.sealed(params)
        return snapshot(params, x, y) if self.conditional else snapshot(params, x)

    def _energy(self, params: Any, x: Array, y: Any) -> Array:
        return self._call(0, params, x, y)

    def _derived(self, y: Any) -> DerivedShortcut | None:
        """What is derived from a frozen model's energy, unless that must not be done or could not be checked."""
        if not self._derives:
            return None
        if self._layout.traced_start is not None or self._snapshots[0].reads_tracer:
            return None
        case = (self._snapshots[0], _type_of(y))
        shortcut = self._shortcuts.pop(case, None) or DerivedShortcut(self._for_tracing(), y)
        self._shortcuts[case] = shortcut
        for old in list(self._shortcuts)[:-_KEPT_SHORTCUTS]:
            self._shortcuts.pop(old, None)
        return shortcut

    def _latest_shortcut(self) -> DerivedShortcut | None:
        """The last that was derived: of a frozen model, from its own energy."""
        cases = [case for case in list(self._shortcuts) if not self._snapshots or case[0] is self._snapshots[0]]
        return self._shortcuts.get(cases[-1]) if cases else None

    def _used_shortcut(self, y: Any) -> DerivedShortcut | None:
        shortcut = self._derived(y) if self.site_energies is None and is_worth_deriving(self.sizes) else None
        return shortcut if shortcut and shortcut.is_used else None

    def _has_site_energies(self, y: Any) -> bool:
        return self.site_energies is not None or self._used_shortcut(y) is not None

    def _for_sweeps(self, params: Any, x: Array, y: Any) -> Tables | Colours | None:
        shortcut = self._derived(y)
        return shortcut.for_sweeps(self._layout.sealed(params), x, y) if shortcut and shortcut.is_used else None

    def _block_changes(self, params: Any, x: Array, y: Any, sites: np.ndarray, states: Array) -> Array | None:
        shortcut = self._used_shortcut(y)
        return shortcut.block_changes(self._layout.sealed(params), x, y, sites, states) if shortcut else None

    def _site_energies(self, params: Any, x: Array, y: Any) -> Array:
        if shortcut := self._used_shortcut(y):
            return shortcut.site_energies(self._layout.sealed(params), x, y)
        return self._from_gradient(params, x, y) if self._multilinear else self._call(1, params, x, y)

    def _from_gradient(self, params: Any, x: Array, y: Any = None) -> Array:
        model = self if self._snapshots else self._frozen(y)
        slope = jax.grad(model._energy, argnums=1)(params, x, y)
        return jnp.stack([a * slope if a else jnp.zeros_like(slope) for a in range(max(self.sizes))], axis=1)


def check_once(model: Model, subject: Hashable, check: Callable[[Model, Any, float], None], y: Any) -> None:
    """Run `check(model, y, tolerance)`, unless the subject has passed with these functions and this shape of y."""
    case = (subject, _type_of(y), *(snapshot.digest for snapshot in model._snapshots))
    if case not in model._checked:
        outside_traces(partial(check, model), y)
        model._checked.add(case)


def _type_of(y: Any) -> Hashable:
    """All that a check or a derivation takes from one row of y."""
    return None if y is None else (y.shape, y.dtype.kind)


def _register(kind: type[Model]) -> None:
    """Make it a pytree without leaves, so that `jit` compiles once for each model and its snapshots."""
    jax.tree_util.register_pytree_node(kind, lambda model: ((), (model, model._snapshots)), lambda key, _: key[0])


_register(Model)


def check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise InputError(f"The first argument must be a Model, such as Ising(4), not {model!r}.")


def site_sizes(sizes: Iterable[int]) -> tuple[int, ...]:
    """Validated numbers of states."""
    listed = list(sizes) if isinstance(sizes, Iterable) else []
    if not listed or not all(isinstance(q, int | np.integer) and 2 <= q <= MAX_STATES for q in listed):
        raise InputError(
            f"sizes must list each site's number of states, from 2 to {MAX_STATES:,}, such as [2, 2, 3]; "
            f"got {listing(listed) if listed else repr(sizes)}."
        )
    return tuple(int(q) for q in listed)


def _distinct(texts: Sequence[str], count: int, argument: str, thing: str) -> tuple[str, ...]:
    result = tuple(str(text) for text in texts)
    if len(result) != count or len(set(result)) != count:
        raise InputError(f"{argument} must hold {count} different strings, one per {thing}; got {listing(result)}.")
    return result
