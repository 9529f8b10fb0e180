"""The groups of a table: each row's group, and warnings about groups that may not be what the user means."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...data.coding import observed_levels
from ...data.columns import Column
from ...data.labels import missing_codes, na_hint
from ...data.roles import alike_labels
from ...data.table import Table
from ...errors import InputError, listing, plural

_MOST_GROUPS = 50
_MOST_PERMUTED_ROWS = 10**7

# The limits of the check for groups that the items determine.
_DETERMINED_AUC = 0.97
_MOST_SCORED_ROWS = 20_000
_MOST_SCORED_STATES = 2000
_FEWEST_SCORED_ROWS = 10  # in the group, and outside it


class Grouping(NamedTuple):
    """The rows of a table that belong to a group.

    Attributes:
        name: the name of the column that gives the groups.
        labels: each group's label in that column.
        group: each row's group, as a place in `labels`.
    """

    name: str
    labels: list[Any]
    table: Table
    group: np.ndarray

    @property
    def titles(self) -> list[str]:
        """Each group's title, such as `gender=female`."""
        return [f"{self.name}={label}" for label in self.labels]

    def counts(self) -> list[np.ndarray]:
        """For each group, the table's counts with zeros for the rows of other groups."""
        return [self.table.counts * (self.group == number) for number in range(len(self.labels))]

    def tables(self) -> dict[str, Table]:
        """Each group's own table, by its title."""
        tables = dict(zip(self.titles, map(self.table.recounted, self.counts()), strict=True))
        for title, table in tables.items():
            clusters = table.dependence.clusters
            size = table.n if clusters is None else clusters.max() + 1
            if size < 2:
                raise InputError(f"The group {title} has under two rows or clusters ({size:g}). Merge it with another.")
        return tables

    @property
    def is_paired(self) -> bool:
        """True if some cluster has rows in two groups, as when the same people answer twice."""
        clusters = self.table.dependence.clusters
        if clusters is None:
            return False
        return len(np.unique(clusters * (self.group.max() + 1) + self.group)) > int(clusters.max()) + 1

    @property
    def is_permutable(self) -> bool:
        """True if the groups' rows or clusters could be exchanged, were the groups alike."""
        table = self.table
        has_whole_rows = not (table.counts % 1).any() and table.n <= _MOST_PERMUTED_ROWS
        has_whole_clusters = table.dependence.clusters is not None and not self.is_paired
        return table.dependence.lags is None and (has_whole_rows or has_whole_clusters)


def group_labels(column: Column, rows: Any, name: str) -> list[Any]:
    """The labels that occur in these rows of the column. It is an error if they are too few or too many."""
    labels = observed_levels(column, rows)
    if not 2 <= len(labels) <= _MOST_GROUPS:
        raise InputError(
            f"{name!r} has {plural(len(labels), 'label')} ({listing(labels, 5)}), but a comparison takes from 2 to "
            f"{_MOST_GROUPS} groups. Choose another column."
        )
    return labels


def group_rows(table: Table, column: Column, name: str) -> tuple[Grouping, list[str]]:
    """The grouping of the table by a column, and a note on any rows that have no label there."""
    labels = group_labels(column, table.positions, name)
    group_of_value = [labels.index(value) if value in labels else -1 for value in column.values]
    group = column.look_up(group_of_value)[table.positions].astype(int)
    has_label = group >= 0
    notes = []
    if not has_label.all():
        notes.append(f"Left out {plural(table.counts[~has_label].sum(), 'row')} with no {name!r}.")
    labelled_rows = replace(table.recounted(table.counts * has_label), notes=())
    return Grouping(name, labels, labelled_rows, group[has_label]), notes


def label_warnings(column: Column, grouping: Grouping) -> list[str]:
    """Warnings of a group that may stand for missing values, and of two labels that were read as one number."""
    name = grouping.name
    warnings = []
    if codes := missing_codes(grouping.labels):
        remedy = f"use {na_hint(*codes)}" if column.name else "make those labels None or NaN"
        warnings.append(f"{name!r} has a group for {listing(map(repr, codes))}. If that means missing, {remedy}.")
    pair = alike_labels(column.as_written()[0])
    if pair and not any(label.isalpha() for label in pair):
        warnings.append(
            f"Labels of {name!r} such as {pair[0]!r} and {pair[1]!r} are one number, and so one group. If they are "
            "different groups, put a letter before each label."
        )
    return warnings


def berkson_warnings(grouping: Grouping) -> list[str]:
    """A warning if a linear score of the items, fitted without each row in turn, tells a group from the rest."""
    table = grouping.table
    sizes = table.coding.sizes
    if sum(sizes) > _MOST_SCORED_STATES:
        return []
    rows = np.random.default_rng(0).permutation(len(table.x))[:_MOST_SCORED_ROWS]
    x = table.x[rows]
    counts = table.counts[rows]
    indicators = [x[:, site] == state for site, size in enumerate(sizes) for state in range(1, size)]
    design = np.column_stack([np.ones(len(x)), *indicators])
    projector = design @ np.linalg.inv(design.T * counts @ design + np.eye(design.shape[1]))
    leverage = np.einsum("nk,nk->n", projector, design) * counts.clip(max=1)
    for number, title in enumerate(grouping.titles):
        is_member = grouping.group[rows] == number
        score = (projector @ (design.T @ (counts * is_member)) - leverage * is_member) / (1 - leverage)
        rank = np.unique(score.round(9), return_inverse=True)[1]
        members = np.bincount(rank, counts * is_member)
        others = np.bincount(rank, counts * ~is_member)
        if min(members.sum(), others.sum()) < _FEWEST_SCORED_ROWS:
            continue
        auc = members @ (others.cumsum() - others / 2) / members.sum() / others.sum()
        if auc >= _DETERMINED_AUC:
            return [
                f"The items all but determine the group: a score of them tells {title} from the rest with an AUC of "
                f"{auc:.3f}. If the groups were formed from these items, as a diagnosis is, that alone distorts each "
                "group's network, and makes them differ (Berkson's bias). Do not read the differences as differences "
                "in how the items interact."
            ]
    return []
