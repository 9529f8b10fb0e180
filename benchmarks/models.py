"""What the other models and estimators achieve, on real tables and exact distributions."""

import itertools
import time
import warnings

import numpy as np

import ebmjax as ebm

from .common import peak_gb, report, shared_data


def crf():
    """Five-fold cross-validation. Each method's penalty is chosen inside each training part, on a fifth of it."""
    import pandas as pd
    from sklearn.linear_model import LogisticRegression

    table = pd.read_csv(shared_data("emotions.csv")).sample(frac=1, random_state=0).to_numpy()
    y, x, rows = table[:, :72], table[:, 72:].astype(int), np.arange(len(table))

    def standardised(train):
        return (y - y[train].mean(axis=0)) / y[train].std(axis=0)

    def ours(train, test, l2):
        z = standardised(train)
        result = ebm.fit(ebm.CRF(6, 72), x[train], y=z[train], l2={"weights": l2, "couplings": 0.1}, progress=False)
        assert result.converged
        return result.score(x[test], z[test], kind="likelihood")

    def theirs(train, test, l2):
        z = standardised(train)
        fits = [LogisticRegression(C=0.5 / l2, max_iter=1000).fit(z[train], label) for label in x[train].T]
        return sum(f.predict_log_proba(z[test])[range(len(test)), x[test, i]] for i, f in enumerate(fits))

    def crossed(method):
        scores = np.zeros(len(rows))
        for fold in range(5):
            train, test = rows[rows % 5 != fold], rows[rows % 5 == fold]
            inner = np.arange(len(train)) % 5 == 0
            best = max(2.0 ** np.arange(7), key=lambda l2: method(train[~inner], train[inner], l2).sum())
            scores[test] = method(train, test, best)
        return scores

    a, b = crossed(ours), crossed(theirs)
    detail = (
        f"{a.mean():.3f} against {b.mean():.3f}; the difference's standard error is {np.std(a - b) / len(a) ** 0.5:.3f}"
    )
    report("emotions, CRF less logistic regressions, nats a row", np.mean(a - b), least=0, detail=detail)


def lattice():
    import networkx as nx

    model = ebm.Ising(64 * 64, graph=nx.grid_2d_graph(64, 64, periodic=True), tied=True)
    truth = np.array([-2.0, 1.0])
    x = ebm.sample(model, model.unflatten(truth), 100)
    start = time.perf_counter()
    result = ebm.fit(model, x)
    detail = f"{time.perf_counter() - start:.1f} s; {result.theta.round(3)} ± {result.se.round(3)} for {truth}"
    assert result.converged
    report("64 × 64 tied lattice, peak GB to draw 100 samples and fit them", peak_gb(), most=1, detail=detail)


def spikes():
    """The moments are checked on fresh draws, against the sampling errors of the data's own."""
    import pandas as pd

    x = pd.read_csv(shared_data("spikes50.csv.gz")).to_numpy(np.float32)
    upper = np.triu_indices(50)
    observed = (x.T @ x / len(x))[upper]
    for name in ("sml", "pl"):
        start = time.perf_counter()
        result = ebm.fit("ising", x, name, progress=False)
        seconds = time.perf_counter() - start
        _ = result.se
        with_errors = time.perf_counter() - start
        draws = ebm.sample(result.model, result.params, 10**6, seed=1, thin=5, tempering=False).astype(np.float32)
        z = ((draws.T @ draws / len(draws))[upper] - observed) / np.sqrt(observed * (1 - observed) / len(x))
        rates = z[upper[0] == upper[1]]
        detail = f"{result.status} in {seconds:.0f} s, or {with_errors:.0f} s with errors; largest {abs(z).max():.2f}; "
        detail += f"rates alone {np.sqrt(np.mean(rates**2)):.2f}"
        if name == "pl":
            print(f"       spikes50 by pl, for comparison: {np.sqrt(np.mean(z**2)):.2f}. {detail}")
        else:
            report(
                "spikes50 by sml, RMS z of rates and pair frequencies", np.sqrt(np.mean(z**2)), most=1, detail=detail
            )


def log_dets():
    """Exact log det Σ of pl, of pl plus the set of both modes, and of ml, for six strongly coupled spins."""
    model, x = ebm.Ising(6), np.array(list(itertools.product([0, 1], repeat=6)))
    p = np.exp(1.6 * x.sum(axis=1) * (x.sum(axis=1) - 6) / 2)
    both = ebm.contrastive(ebm.neighborhoods.sites() + ebm.neighborhoods.sets([x[[0, -1]]]))
    return [np.linalg.slogdet(ebm.fit(model, x, e, counts=p / p.sum()).cov)[1] for e in ("pl", both, "ml")]


def non_local():
    pl, both, ml = log_dets()
    report(
        "two modes, pl's log det Σ less the non-local one's",
        pl - both,
        least=0,
        detail=f"{pl:.3f}, {both:.3f}; ml {ml:.3f}",
    )


def _digits():
    """Pixels of at least 8, shuffled: 1,200 rows to train, 250 to tune and 347 to test."""
    from sklearn.datasets import load_digits

    return np.split(np.random.default_rng(0).permutation(load_digits().data >= 8).astype(int), [1200, 1450])


def rbm():
    """Each method's settings are tuned by exact log-likelihood. Time is that of the chosen fit, warm."""
    from sklearn.neural_network import BernoulliRBM

    (train, tune, test), model = _digits(), ebm.RBM(64, 16)

    def likelihood(params, x):
        energies = -np.logaddexp(0, x @ params.weights + params.offsets).sum(axis=1) - x @ params.fields
        return -energies.mean() - ebm.log_partition(model, params, method="exact").value

    def ours(name, steps, l2):
        options = {"max_steps": steps, "covariance": False, "progress": False}
        return ebm.fit(model, train, name, l2={"*": 0.01, "weights": l2}, **options).params

    def theirs(rate, batch, epochs):
        fitted = BernoulliRBM(16, learning_rate=rate, batch_size=batch, n_iter=epochs, random_state=0).fit(train * 1.0)
        return type(model.params)(fitted.intercept_visible_, fitted.intercept_hidden_, fitted.components_.T)

    runs = [(10, 200), (50, 600), (50, 3000), (200, 3000)]  # batch size and epochs
    grids = {
        "pl": (ours, [("pl", 300, l2) for l2 in (0.1, 0.3, 1)]),
        "rm": (ours, [("rm", 300, l2) for l2 in (0.1, 0.3, 1)]),
        "sml": (ours, [("sml", 3100, l2) for l2 in (0.01, 0.03, 0.1)]),
        "BernoulliRBM": (theirs, [(rate, *run) for rate in (0.01, 0.03, 0.1) for run in runs]),
    }
    held_out = {}
    for name, (method, grid) in grids.items():
        with warnings.catch_warnings(action="ignore", category=ebm.FitWarning):
            best = max(grid, key=lambda settings, method=method: likelihood(method(*settings), tune))
            start = time.perf_counter()
            params = method(*best)
        seconds, held_out[name] = time.perf_counter() - start, likelihood(params, test)
        print(
            f"       digits RBM by {name}: {held_out[name]:.2f} nats a row in {seconds:.0f} s, with {best}", flush=True
        )
    peer = held_out.pop("BernoulliRBM")
    report("digits RBM, our best less BernoulliRBM's, nats a row", max(held_out.values()) - peer, least=0)


def neural():
    """An Ising energy plus six 3 × 3 convolutions, against the Ising model alone, each with its penalty tuned."""
    import jax.numpy as jnp
    import optax

    (train, tune, test), ising, rng = _digits(), ebm.Ising(64), np.random.default_rng(0)

    pixels = np.pad(np.arange(64).reshape(8, 8), 1, constant_values=64)  # 64 is the blank border
    patches = np.lib.stride_tricks.sliding_window_view(pixels, (3, 3)).reshape(64, 9)

    def drives(p, x):
        return (jnp.append(x, 0)[patches] - 0.5) @ p["kernel"] + p["bias"]

    def output(p, drive):
        return drive / jnp.sqrt(1 + drive**2) @ p["out"]

    def energy(p, x):
        return ising.energy(p["ising"], x) + output(p, drives(p, x)).sum()

    def site_energies(p, x):
        """A flip touches only the nine patches that hold its pixel."""
        holders, sign = patches[:, ::-1], 1 - 2 * x
        near = jnp.pad(drives(p, x), [(0, 1), (0, 0)])[holders]
        changes = (output(p, near + sign[:, None, None] * p["kernel"]) - output(p, near)) * (holders < 64)
        return ising.site_energies(p["ising"], x) + (sign * changes.sum(axis=1))[:, None] * jnp.arange(2)

    def best(fits):
        return max(fits, key=lambda f: f.score(tune).mean())

    with warnings.catch_warnings(action="ignore", category=ebm.FitWarning):
        options = {"progress": False, "covariance": False}
        pairwise = best(
            ebm.fit(ising, train, name, l2={"fields": 0.01, "couplings": l2}, **options)
            for name in ("pl", "rm")
            for l2 in (0.5, 1, 2, 4, 8)
        )
        shapes = {"kernel": (9, 6), "bias": (6,), "out": (6,)}
        start = {"ising": pairwise.params, **{name: rng.normal(0, 0.3, shape) for name, shape in shapes.items()}}
        model = ebm.Model(energy, start, [2] * 64, site_energies=site_energies)
        options |= {"optimizer": optax.adam(0.01), "max_steps": 3750}
        network = best(
            ebm.fit(model, train, "rm", l2={"*": 0.05, "ising.fields": 0.01, "ising.couplings": l2}, **options)
            for l2 in (0.5, 1, 2, 4)
        )
    gain = network.score(test) - pairwise.score(test)
    report(
        "digits, neural by rm less Ising, log pseudolikelihood a row",
        gain.mean(),
        least=0,
        detail=f"± {gain.std() / len(gain) ** 0.5:.2f}",
    )
    a = network.score(test, kind="likelihood")
    b = pairwise.score(test, kind="likelihood")
    detail = f"{a.mean():.2f} against {b.mean():.2f}; ± {np.std(a - b) / len(a) ** 0.5:.2f} by rows, "
    detail += f"± {np.hypot(a.error, b.error):.2f} by log Z"
    report("digits, neural by rm less Ising, log-likelihood a row", np.mean(a - b), least=0, detail=detail)
