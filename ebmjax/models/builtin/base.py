"""`BuiltIn`, the base of the models that can be named and saved. Its docstring says how to add one."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ...errors import InputError
from ...runtime.memory import gigabytes, host_capacity
from ..definition import Definition
from ..model import ColumnRules, Model

# Any use of a model holds a few vectors of its parameters, in float64.
_BYTES_PER_PARAMETER = 32
_BYTES_PER_SITE = 200  # with its size and its name
_DEFAULT_SITES = 4

# The class behind each name that `fit`, the command and saved files accept.
BUILT_IN: dict[str, type["BuiltIn"]] = {}


class TableShape(NamedTuple):
    """What a model that is given by name may learn from its table: the sites' sizes, x [N, D] and y."""

    sizes: Sequence[int]
    x: np.ndarray
    y: np.ndarray | None


class DefaultShape(NamedTuple):
    """The shape of a model that is built without a table, as `ebmjax sweep` and `ebmjax verify` build theirs.

    Attributes:
        options: a value for each of the constructor's required options. The user's own values replace these.
        is_conditional: True if the model cannot do without covariates.
    """

    sites: int
    options: dict[str, Any]
    is_conditional: bool = False


class BuiltIn(Model):
    """A model that is rebuilt from its `kind` and its constructor's arguments, so that it can be named and saved.

    To add one, write a file in this folder with three classes:

        class ParityParams(NamedTuple):
            parity: Any
            fields: Any

        class ParityDefinition(Definition):
            def energy(self, params, x, y=None):
                return -params.parity * (x.sum() % 2) - x @ params.fields

            def parameter_names(self):
                return ["parity", *self.site_names]

        class Parity(BuiltIn):
            '''The docstring gives the energy, the arguments and an example.'''

            kind = "parity"

            def __init__(self, d):
                d, labels = count_sites(d)
                definition = ParityDefinition(ParityParams(0.0, zeros(d)), [2] * d, labels)
                super().__init__(definition, settings={"d": d})

    Then import the class in models/__init__.py. That is all that `fit("parity", table)`, the command and saved files
    need. Listing it in ebmjax/__init__.py makes it `ebmjax.Parity`. An entry in tests/zoo.py puts the model through
    the contract tests, which also require `site_energies`.

    Only `energy` is required of the definition. `parameter_names` follows the order of the NamedTuple's fields, and
    `site_energies` makes fits faster; `Definition` lists the other members. Keep any array that the energy reads as
    int32, or cast it on use, so that it suits both precisions.

    If the sites are not binary, take their `sizes` in the constructor, and add to the model's class:

        column_rules = ColumnRules(most_levels=3, is_ordered=True)

        @classmethod
        def for_table(cls, table, **options):
            return cls(table.sizes, **options)

    If the constructor has another required argument, override `default_shape`. For a model of fields and couplings,
    subclass `Pairwise` and `PairwiseDefinition` instead, as ising.py does. It then has edges, centralities, figures of
    its network, and fast nodewise fits.
    """

    kind: ClassVar[str]
    column_rules = ColumnRules(most_levels=2)

    def __init__(self, definition: Definition, settings: dict[str, Any]) -> None:
        """`settings` are keyword arguments that rebuild the model, in JSON's types. Labels are saved separately."""
        definition.settings = settings
        definition.key = (type(self), repr(settings))
        self.definition = definition

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "kind" in vars(cls):
            BUILT_IN.setdefault(cls.kind, cls)

    @classmethod
    def for_table(cls, table: TableShape, **options: Any) -> Self:
        """The model that `fit` builds for a table when it is given this class's `kind` and these `model_options`."""
        arguments = {"d": len(table.sizes), **options}
        return cls(**arguments)

    @classmethod
    def default_shape(cls, sites: int | None) -> DefaultShape:
        """The model's shape when there is no table. `sites` is the number that the user asked for, if any."""
        return DefaultShape(sites or _DEFAULT_SITES, {})


def count_sites(sites: Any, what: str = "sites") -> tuple[int, Sequence[str] | None]:
    """The number of sites and their labels, from either a number or a list of labels."""
    if isinstance(sites, int | np.integer) and sites >= 1:
        _check_parameter_count(int(sites), _BYTES_PER_SITE)
        return int(sites), None
    if isinstance(sites, str) or not hasattr(sites, "__len__") or not len(sites):
        raise InputError(f"Give the number of {what}, or a list of their names; got {sites!r}.")
    return len(sites), list(sites)


def zeros(count: int) -> np.ndarray:
    """Starting values for this many parameters. Raises `InputError` if they are too many."""
    _check_parameter_count(count)
    return np.zeros(count)


def _check_parameter_count(count: int, bytes_each: int = _BYTES_PER_PARAMETER) -> None:
    needed = bytes_each * count
    if needed > host_capacity():
        raise InputError(
            f"The model would have at least {count:,} parameters. They need {gigabytes(needed)} of memory, and there "
            f"are {gigabytes(host_capacity())}. Use fewer columns."
        )
