"""The change in a Potts model's log P from one sequence to its variants, at a cost that follows their changes."""

import numpy as np

_MOST_GATHERED = 2**20  # couplings that are looked up at a time


def changes_in_log_probability(
    fields: np.ndarray, couplings: np.ndarray, reference: np.ndarray, variants: np.ndarray
) -> np.ndarray:
    """log P(variant) − log P(reference) for each of the variants [N, L]. A negative state enters no term.

    `fields` is [L, q], and `couplings` [pairs, q, q] has the pairs of columns in the order of `np.triu_indices`.
    """
    length = len(reference)
    pair_at = np.zeros((length, length), int)
    pair_at[np.triu_indices(length, 1)] = np.arange(len(couplings))
    alone = _with_the_rest_unchanged(fields, couplings, reference)

    is_changed = variants != reference
    change_counts = is_changed.sum(axis=1)
    totals = np.zeros(len(variants))
    for count in np.unique(change_counts[change_counts > 0]):
        alike = np.flatnonzero(change_counts == count)
        first, second = np.triu_indices(count, 1)
        for rows in np.array_split(alike, 1 + len(alike) * len(first) // _MOST_GATHERED):
            columns = np.nonzero(is_changed[rows])[1].reshape(len(rows), count)
            old = reference[columns]
            new = variants[rows[:, None], columns]
            totals[rows] = (alone[columns, new] * (new >= 0) - alone[columns, old] * (old >= 0)).sum(axis=1)
            # Each change was scored beside the other's old state, so each pair of changes needs a correction.
            pairs = pair_at[columns[:, first], columns[:, second]]
            for sign, left, right in [(1, new, new), (-1, new, old), (-1, old, new), (1, old, old)]:
                a = left[:, first]
                b = right[:, second]
                totals[rows] += sign * couplings[pairs, a, b].sum(axis=1, dtype=float, where=(a >= 0) & (b >= 0))
    return totals


def _with_the_rest_unchanged(fields: np.ndarray, couplings: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Each state's field plus its couplings to the reference's other columns, [L, q]."""
    i, j = np.triu_indices(len(reference), 1)
    pairs = np.arange(len(couplings))
    totals = fields.astype(float)
    np.add.at(totals, i, couplings[pairs, :, reference[j]] * (reference[j, None] >= 0))
    np.add.at(totals, j, couplings[pairs, reference[i], :] * (reference[i, None] >= 0))
    return totals
