"""Plain NumPy versions of the mathematics, which share no code with the package."""

import itertools

import numpy as np

TRANSFERS = {
    "ml": np.log,
    "pl": np.log,
    "rm": lambda r: -((1 - r) ** 2),
    "gsm": lambda r: -((r / (1 - r)) ** -2 - 2 * r / (1 - r)),
    "mpf": lambda r: -np.sqrt((1 - r) / r),
}


def states(sizes):
    return np.array(list(itertools.product(*map(range, sizes))))


def ising_features(x):
    i, j = np.triu_indices(x.shape[-1], 1)
    return np.concatenate([x, x[..., i] * x[..., j]], axis=-1)


def distribution(energy, sizes):
    """All states and their probabilities."""
    x = states(sizes)
    energies = np.array([float(energy(row.astype(float))) for row in x])
    mass = np.exp(energies.min() - energies)
    return x, mass / mass.sum()


def draw_ising(d, n, seed=0, spread=0.5):
    rng = np.random.default_rng(seed)
    theta = rng.normal(0, spread, d * (d + 1) // 2)
    x, p = distribution(lambda x: -ising_features(x) @ theta, [2] * d)
    return rng.choice(x, n, p=p)


def neighborhoods(name, sizes, x):
    def changed(i, a):
        return np.where(np.arange(len(x)) == i, a, x)

    if name == "ml":
        return [list(states(sizes))]
    if name == "pl":
        return [[changed(i, a) for a in range(q)] for i, q in enumerate(sizes)]
    return [[x, changed(i, (x[i] + s) % q)] for i, q in enumerate(sizes) for s in range(1, q)]


def ratios(energy, x, sets):
    return np.array([1 / sum(np.exp(energy(x) - energy(other)) for other in members) for members in sets])


def m(name, energy, sizes, x):
    return TRANSFERS[name](ratios(energy, x, neighborhoods(name, sizes, x))).mean()


def jacobian(function, theta, step=1e-4):
    """By fourth-order central differences, with the parameter last."""
    columns = [
        (8 * (function(theta + h) - function(theta - h)) - function(theta + 2 * h) + function(theta - 2 * h))
        / 12
        / step
        for h in step * np.eye(len(theta))
    ]
    return np.stack(columns, axis=-1)


def ising_pl(x, counts=None, weights=None, ridge=0.0, start=None, free=None):
    """Pseudolikelihood as one stacked logistic regression: the estimate and its sandwich covariance.

    A ridge adds its curvature and the size of its gradient to the diagonal of J.
    """
    n, d = x.shape
    counts = np.ones(n) if counts is None else counts
    w = np.ones(n) if weights is None else weights / np.average(weights, weights=counts)
    design = np.stack([ising_features(np.where(e, 1, x)) - ising_features(np.where(e, 0, x)) for e in np.eye(d)], 1)
    theta = np.zeros(design.shape[-1]) if start is None else start.copy()
    free = np.ones(len(theta), bool) if free is None else free
    ridge = (ridge * np.ones(len(theta)))[free]
    for _ in range(30):
        p = 1 / (1 + np.exp(-design @ theta))
        a = design[..., free]
        scores = np.einsum("nd,ndp->np", x - p, a)
        hessian = np.einsum("n,nd,ndp,ndq->pq", counts * w, p * (1 - p), a, a, optimize=True) + 2 * np.diag(ridge)
        theta[free] += np.linalg.solve(hessian, counts * w @ scores - 2 * ridge * theta[free])
    meat = (scores.T * counts * w**2) @ scores + np.diag(2 * ridge * (1 + abs(theta[free])))
    bread, cov = np.linalg.inv(hessian), np.zeros((len(theta), len(theta)))
    cov[np.ix_(free, free)] = bread @ meat @ bread
    return theta, cov
