"""Small Likert tables from known ordinal models, drawn in plain NumPy."""

import numpy as np
import pandas as pd

from tests import oracle

FIELDS = np.array([[0, 0.3, -0.4, -1.5], [0, 0.2, -0.6, -1.9], [0, 0.5, 0.4, -0.2]])
COUPLINGS = np.array([0.4, 0.0, -0.25])  # a:b, a:c, b:c
WEIGHTS = np.array([[0.5, 0.0], [0.0, -0.6], [-0.3, 0.4]])  # on age, and on being in the south


def table(rows=400, seed=0, weights=WEIGHTS, fields=FIELDS):
    """Three items from 1 to 4, and the covariates `age` and `region`."""
    rng, states = np.random.default_rng(seed), oracle.states([4] * 3)
    y = np.column_stack([rng.normal(size=rows), rng.integers(2, size=rows)])
    logits = fields[np.arange(3), states].sum(axis=1) + oracle.ising_features(states)[:, 3:] @ COUPLINGS
    drawn = np.argmax(logits + y @ weights.T @ states.T + rng.gumbel(size=(rows, len(states))), axis=1)
    frame = pd.DataFrame(states[drawn] + 1, columns=list("abc"))
    return frame.assign(age=y[:, 0], region=np.where(y[:, 1], "south", "north"))


def with_a_rare_answer(level=4, rows=200):
    """The items alone, where only the first row gives this answer to `a`."""
    frame = table(rows, weights=0 * WEIGHTS)[list("abc")]
    frame.loc[frame.a == level, "a"] = level - 1 if level > 1 else 2
    frame.loc[0] = [level, 2, 3]
    return frame
