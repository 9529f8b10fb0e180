"""The two records that say how a sheet becomes a table: what the user asked for, and what the model needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from .roles import column_names


@dataclass(frozen=True, kw_only=True, eq=False)
class TableSpec:
    """The keywords of `fit` that describe the table, as the user gave them. `fit` documents each one."""

    columns: Any = None
    ignore: Any = None
    na: Any = None
    levels: Any = None
    counts: Any = None
    weights: Any = None
    y: Any = None
    clusters: Any = None
    strata: Any = None
    lags: Any = None
    small_sample: bool = False
    missing: str = "drop"
    max_missing: int | None = None

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """The table's keywords among those of a call. The call's other keywords are ignored."""
        return cls(**{field.name: keywords[field.name] for field in fields(cls) if field.name in keywords})

    @property
    def roles(self) -> dict[str, Any]:
        """The keywords that give a value for each row. Each is None, the values, or the name of their column."""
        return {name: getattr(self, name) for name in ("counts", "weights", "y", "clusters", "strata")}

    @property
    def role_columns(self) -> list[str]:
        """The names of the columns that have one of the `roles`, and so are not variables."""
        # As y, a list of strings names several columns. As `clusters` or `strata`, it is a label for each row.
        single_columns = [given for role, given in self.roles.items() if role != "y" and isinstance(given, str)]
        return [*column_names(self.y), *single_columns]


@dataclass(frozen=True, kw_only=True)
class ModelNeeds:
    """What a model requires of its table.

    Attributes:
        sizes: the number of states of each site, if the model exists already. The columns must then match its sites.
            If None, a model will be built to suit the columns, and any that it could not use are left out.
        labels: the names of the existing model's sites, if it has names.
        most_levels: the most levels that a column may have, where there are no `sizes`.
        ordered: True if the order of a column's levels matters, as it does on an ordinal scale.
        keeps_declared: True if a constant column is kept when the user has declared its levels.
        partial: True if the model takes any missing cells, so that a row is dropped only if all its cells are missing.
        takes_any_missing: True if missing cells that are to be summed out may have any number of joint states.
        fewest_rows: the fewest rows that can be fitted. One is enough for a model whose sites share parameters.
        is_tied: True if a model is yet to be built whose sites all share their parameters. No column is then left out.
        alike: groups of sites, by number. The sites of a group share one coding.
    """

    sizes: Sequence[int] | None = None
    labels: Sequence[str] | None = None
    most_levels: int = 2
    ordered: bool = False
    keeps_declared: bool = False
    partial: bool = False
    takes_any_missing: bool = False
    fewest_rows: int = 2
    is_tied: bool = False
    alike: Sequence[Sequence[int]] = ()

    def level_limits(self, columns: int) -> Sequence[int]:
        """The most levels that each of this many columns may have."""
        return self.sizes or [self.most_levels] * columns
