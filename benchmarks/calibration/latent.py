"""The intervals of latent classes, hidden Markov models and latent graphs, and Wald tests on the classes' profiles.

The tables are drawn here in plain NumPy.
"""

from functools import partial
from itertools import combinations, permutations

import numpy as np

from ebmjax import latent, wald
from ebmjax.errors import collected_warnings
from ebmjax.notes import Topic, not_about

RARE = 0.05  # probabilities this near 0 or 1 are also counted apart, so that the others cannot hide them

PLAIN = np.array([[0.2, 0.15, 0.25, 0.3, 0.1, 0.2], [0.8, 0.7, 0.85, 0.75, 0.7, 0.9]])  # P(yes | class)
RARE_YES = np.array([[0.03, 0.03, 0.03, 0.03, 0.2, 0.2], [0.5, 0.6, 0.03, 0.4, 0.8, 0.8]])
NEVER_YES = np.array([[0, 0.002, 0.01, 0.3, 0.2, 0.2], [0.5, 0.6, 0.4, 1, 0.8, 0.8]])
WEAK = np.array([[0.3] * 5, [0.7] * 5])
MANY = np.array([[0.03, 0.1, 0.2, 0.03, 0.3] * 5, [0.3, 0.5, 0.2, 0.1, 0.6] * 5])
THREE = np.array([[0.1] * 9, [0.85] * 5 + [0.15] * 4, [0.25] * 2 + [0.85] * 7])

FIRST = np.array([0.6, 0.4])
NEXT = np.array([[0.9, 0.1], [0.2, 0.8]])
SYMBOL = np.array([[0.8, 0.15, 0.05], [0.1, 0.2, 0.7]])
RARE_SYMBOL = np.array([[0.85, 0.15, 0], [0.03, 0.17, 0.8]])
ABSORBING = np.array([[0.85, 0.15], [0, 1]])


def draw(rng, probabilities):
    """A state for each row of probabilities."""
    return (rng.random((len(probabilities), 1)) > probabilities.cumsum(axis=1)[:, :-1]).sum(axis=1)


def coverage(fit_once, truths):
    """Whether each interval holds the truth, and whether each test rejects.

    Of `truths`, one for each numbering of the states, the nearest counts. Each maps a label to the true values by name.
    """
    with collected_warnings() as warnings:
        fit = fit_once()
        limits = dict(zip(fit.names, fit.conf_int(), strict=True))
    # The warning of few clusters is about the errors, and tells the user to rely on the intervals.
    warned = bool(not_about(warnings, Topic.FEW_CLUSTERS, Topic.RARE_ANSWERS_IN_CLUSTERS))
    estimates = dict(zip(fit.names, fit.theta, strict=True))

    def distance(truth):
        return sum((estimates.get(name, p) - p) ** 2 for values in truth.values() for name, p in values.items())

    def holds(name, p):
        lower, upper = limits.get(name, (np.nan, np.nan))
        return np.nan if warned or np.isnan(lower) else float(lower - 1e-9 <= p <= upper + 1e-9)

    truth = min(truths, key=distance)
    every = {name: p for values in truth.values() for name, p in values.items()}
    truth = truth | {"rare probabilities": {name: p for name, p in every.items() if 0 <= min(p, 1 - p) < RARE}}
    found = {
        f"cover {label}": np.array([holds(name, p) for name, p in values.items()])
        for label, values in truth.items()
        if values
    }
    return found | wald_tests(fit, truth.get("profiles", {}), warned)


def wald_tests(fit, profiles, warned):
    """Tests that two probabilities are equal: up to five pairs that are, and five that differ by 0.1 to 0.3."""
    errors = dict(zip(fit.names, fit.se, strict=True))

    def rejects(a, b):
        if warned or np.isnan(errors.get(a, np.nan) + errors.get(b, np.nan)):
            return np.nan
        return float(wald(fit, {a: 1, b: -1}).p < 0.05)

    gaps = {(a, b): abs(profiles[a] - profiles[b]) for a, b in combinations(profiles, 2)}
    pairs = {
        "alarm wald": [pair for pair, gap in gaps.items() if gap == 0],
        "power wald": [pair for pair, gap in gaps.items() if 0.099 < gap < 0.301],
    }
    return {label: np.array([rejects(*pair) for pair in own[:5]]) for label, own in pairs.items() if own}


def class_truths(shares, rates):
    for order in permutations(range(len(shares))):
        yield {
            "shares": {f"class={h}": shares[old] for h, old in enumerate(order)},
            "profiles": {f"x{i}=1|class={h}": p for h, old in enumerate(order) for i, p in enumerate(rates[old])},
        }


def fit_answers(rng, classes, shares, rates, blank=0.0, **design):
    x = (rng.random((len(classes), rates.shape[1])) < rates[classes]).astype(float)
    x[rng.random(x.shape) < blank] = np.nan
    fit = partial(latent.fit_classes, x, len(shares), starts=1, progress=False, **design)
    return coverage(fit, class_truths(shares, rates))


def independent_rows(rows, shares, rates, rng, blank=0.0):
    return fit_answers(rng, rng.choice(len(shares), rows, p=shares), shares, rates, blank)


def weighted_rows(rows, spread, shares, rates, rng):
    """The last class is sampled at three times its share, and the weights, which are also noisy, undo that."""
    chance = np.append(np.ones(len(shares) - 1), 3)
    classes = rng.choice(len(shares), rows, p=shares * chance / (shares @ chance))
    return fit_answers(rng, classes, shares, rates, weights=rng.lognormal(0, spread, rows) / chance[classes])


def clustered_rows(rows, count, spread, shares, rates, rng, strata=None, weighted=False, largest=None):
    """Clusters of lognormal sizes, each with its own class shares and its own chances of a yes about the true ones.

    `largest` is the share of the rows in the largest cluster.
    """
    from scipy.special import ndtr, ndtri

    sizes = np.exp(spread * ndtri((np.arange(count) + 0.5) / count))
    if largest:
        sizes[-1] = sizes[:-1].sum() * largest / (1 - largest)
    clusters = np.repeat(np.arange(count), np.maximum(np.round(rows * sizes / sizes.sum()), 1).astype(int))

    def correlated_uniforms(columns, correlation):
        shared = rng.normal(size=(count, columns))[clusters]
        return ndtr(np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * rng.normal(size=shared.shape))

    classes = (correlated_uniforms(1, 0.2) > np.cumsum(shares)[:-1]).sum(axis=1)
    x = (correlated_uniforms(rates.shape[1], 0.1) < rates[classes]).astype(int)
    design = {
        "clusters": clusters,
        "strata": None if strata is None else clusters % strata,
        "weights": rng.lognormal(0, 0.5, len(x)) if weighted else None,
    }
    fit = partial(latent.fit_classes, x, len(shares), starts=1, progress=False, **design)
    return coverage(fit, class_truths(shares, rates))


def stratified_rows(rows, rates, rng):
    """Four equal strata, in which the second class has shares from 10% to 50%."""
    strata = np.arange(rows) % 4
    classes = (rng.random(rows) < np.array([0.1, 0.2, 0.4, 0.5])[strata]).astype(int)
    return fit_answers(rng, classes, [0.7, 0.3], rates, strata=strata)


def sequences(lengths, transition, emission, rng, spread=0.0):
    """A two-state chain. `spread` is that of the sequences' lognormal weights."""
    lengths = np.array(lengths)
    states = [draw(rng, np.tile(FIRST, (len(lengths), 1)))]
    for _ in range(lengths.max() - 1):
        states.append(draw(rng, transition[states[-1]]))
    x = draw(rng, emission[np.transpose(states).ravel()]).reshape(len(lengths), -1)
    rows = [row[:length] for row, length in zip(x, lengths, strict=True)]
    weights = rng.lognormal(0, spread, len(rows)) if spread else None
    truths = (
        {
            "first states": {f"first={h}": FIRST[old] for h, old in enumerate(order)},
            "transitions": {f"next=1|state={h}": transition[old, order[1]] for h, old in enumerate(order)},
            "emissions": {
                f"symbol={a}|state={h}": p for h, old in enumerate(order) for a, p in enumerate(emission[old])
            },
        }
        for order in permutations(range(2))
    )
    return coverage(partial(latent.fit_hmm, rows, 2, weights=weights, starts=0, progress=False), truths)


def bridge(rows, directed, rng):
    """Two linked hidden variables of two states, with three binary leaves each."""
    graph = latent.bridge(2, 2, leaves=3, directed=directed)
    joint = np.array([[0.5, 0.1], [0.12, 0.28]])
    hidden = np.column_stack(np.divmod(rng.choice(4, rows, p=joint.ravel()), 2))
    rates = np.array([[0.03, 0.15, 0.2] * 2, [0.8, 0.85, 0.9] * 2])
    x = rng.random((rows, 6)) < rates[hidden.repeat(3, axis=1), range(6)]
    table = dict(zip(graph.observed, x.T.astype(int), strict=True))

    def truth(first, second):
        turned = joint[np.ix_(first, second)]
        if directed:
            links = {"h1=1": turned[1].sum(), **{f"h2=1|h1={h}": turned[h, 1] / turned[h].sum() for h in (0, 1)}}
        else:
            spin = np.array([-1, 1])
            logs = np.log(turned) / 4
            links = {"h1=1": spin @ logs.sum(axis=1), "h2=1": logs.sum(axis=0) @ spin, "h1=1:h2=1": spin @ logs @ spin}
        leaves = {
            f"{leaf}=1|h{1 + i // 3}={h}": rates[old, i]
            for i, leaf in enumerate(graph.observed)
            for h, old in enumerate((first, second)[i // 3])
        }
        return {"hidden tables": links, "leaves": leaves}

    truths = (truth(first, second) for first in permutations(range(2)) for second in permutations(range(2)))
    return coverage(partial(latent.fit_graph, graph, table, starts=0, progress=False), truths)


EVEN = np.array([0.6, 0.4])
SMALL = np.array([0.93, 0.07])
UNEQUAL = [2, 3, 5, 8, 12, 30] * 25

CELLS = [
    ("classes, 200 rows", partial(independent_rows, 200, EVEN, PLAIN), 100),
    ("classes, 200 rows, 3% yes", partial(independent_rows, 200, EVEN, RARE_YES), 100),
    ("classes, 200 rows, a class of 7%", partial(independent_rows, 200, SMALL, PLAIN), 100),
    ("classes, 200 rows, weakly separated", partial(independent_rows, 200, EVEN, WEAK), 100),
    ("classes, 200 rows, 25 items", partial(independent_rows, 200, [0.8, 0.2], MANY), 60),
    ("classes, 1,000 rows, a class of 2%", partial(independent_rows, 1000, [0.98, 0.02], PLAIN), 80),
    ("classes, 1,000 rows, on the boundary", partial(independent_rows, 1000, EVEN, NEVER_YES), 100),
    ("classes, 5,000 rows, 3% yes, a class of 7%", partial(independent_rows, 5000, SMALL, RARE_YES), 100),
    ("three classes, 500 rows, 10% blank", partial(independent_rows, 500, [0.6, 0.3, 0.1], THREE, blank=0.1), 50),
    ("classes, 500 weighted rows, 3% yes", partial(weighted_rows, 500, 1.2, np.array([0.85, 0.15]), RARE_YES), 100),
    ("classes, 4 strata", partial(stratified_rows, 600, RARE_YES), 80),
    ("classes, 20 unequal clusters", partial(clustered_rows, 1000, 20, 0.5, EVEN, PLAIN), 100),
    ("classes, 40 clusters, a class of 7%", partial(clustered_rows, 1000, 40, 0.5, SMALL, PLAIN), 80),
    ("classes, 50 very unequal clusters, 3% yes", partial(clustered_rows, 2000, 50, 1.0, EVEN, RARE_YES), 100),
    ("classes, 50 clusters, one with 80%", partial(clustered_rows, 2000, 50, 0, EVEN, PLAIN, largest=0.8), 50),
    (
        "classes, 100 clusters in 10 strata, weights",
        partial(clustered_rows, 1000, 100, 0.7, EVEN, RARE_YES, strata=10, weighted=True),
        100,
    ),
    ("HMM, 50 sequences of 10", partial(sequences, [10] * 50, NEXT, SYMBOL), 70),
    ("HMM, 150 sequences of 2 to 30, a rare symbol", partial(sequences, UNEQUAL, NEXT, RARE_SYMBOL), 50),
    ("HMM, 150 sequences, an absorbing state", partial(sequences, UNEQUAL, ABSORBING, SYMBOL), 60),
    ("HMM, 150 weighted sequences", partial(sequences, UNEQUAL, NEXT, SYMBOL, spread=0.8), 70),
    ("HMM, one sequence of 500", partial(sequences, [500], NEXT, SYMBOL), 70),
    ("HMM, one sequence of 500 and 40 of 5", partial(sequences, [500] + [5] * 40, NEXT, SYMBOL), 20),
    ("directed latent graph, 500 rows", partial(bridge, 500, True), 80),
    ("undirected latent graph, 500 rows", partial(bridge, 500, False), 50),
]
