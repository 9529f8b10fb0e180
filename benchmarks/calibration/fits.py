"""The intervals and tests of one fit: its table, `edges`, `wald`, `contrasts` and `delta`."""

from functools import partial

import numpy as np

import ebmjax as ebm
from ebmjax.notes import Topic, about

from .populations import Chains, Clusters, Rows, Series, categories, covered, rejected, sampled


def _wald(fit, places):
    try:
        return rejected(ebm.wald(fit, np.eye(len(fit.theta))[places]).p)
    except ebm.InputError:  # some parameter has no standard error
        return np.nan


def ising(population, design, rng, *, blanks=0, **options):
    x, keywords = sampled(population, design, rng)
    x = np.where(rng.random(x.shape) < blanks, np.nan, x)
    fit = ebm.fit(ebm.Ising(population.d), x, levels=[0, 1], **keywords, **options)
    d, truth = population.d, population.theta
    absent = population.couplings == 0
    cover, edges = covered(fit.conf_int(), truth), ebm.edges(fit)
    p = edges.p.to_numpy()
    found = {"alarm edge": rejected(p[absent]), "alarm Holm": rejected(edges.p_holm[absent].min())}
    if not absent.all():
        found["power edge"] = rejected(p[~absent])
    found |= {"cover fields": cover[:d], "alarm wald": _wald(fit, d + np.flatnonzero(absent))}
    if about(fit.notes, Topic.RARE_ANSWERS_IN_CLUSTERS):
        # The warning names this case: often no sampled cluster has the answer as its own, and no table can show that.
        found["warned fields"] = found["cover fields"]
        found["cover fields"] = cover[:d] * np.nan
    found["alarm wald of 3"] = _wald(fit, d + np.flatnonzero(absent)[:3])
    difference = ebm.contrasts(fit, {fit.names[d]: 1, fit.names[d + 1]: -1})
    found["cover contrast"] = covered(difference.conf_int(), truth[d] - truth[d + 1])
    if not absent.all():
        found["cover edges"] = cover[d:][~absent]
        found["power wald"] = _wald(fit, d + np.arange(len(absent)))
    return found


def odds_ratio(population, design, rng):
    """`delta` on the scale of an odds ratio, and a fit in spins."""
    import jax.numpy as jnp

    x, keywords = sampled(population, design, rng)
    fit = ebm.fit(ebm.Ising(population.d), x, **keywords)
    ratios = ebm.delta(fit, lambda p: jnp.exp(p.couplings))
    return {
        "cover odds ratios": covered(ratios.conf_int(), np.exp(population.couplings)),
        "cover spin couplings": covered(fit.to_spins().conf_int()[population.d :], population.couplings / 4),
    }


def categorical(model, n, shares, rng, **options):
    """The first pair alone is coupled."""
    d = 5
    x = categories(rng, n, d, shares)
    fit = ebm.fit(model([len(shares)] * d), x, levels=list(range(len(shares))), **options)
    edges = ebm.edges(fit)
    p, holm = edges.p.to_numpy(), edges.p_holm.to_numpy()
    return {
        "alarm edge": rejected(p[1:]),
        "alarm Holm": rejected(np.fmin.reduce(holm[1:])),
        "power edge": rejected(p[0]),
    }


def cluster_covariate(design, treated, rng):
    """A CRF whose one feature is a property of some of the clusters, and has no effect."""
    population = Chains(5, 0.3)
    x, keywords = sampled(population, design, rng)
    fit = ebm.fit(ebm.CRF(5, 1), x, y=(keywords["clusters"] < treated)[:, None] * 1.0, **keywords)
    return {"alarm weight": rejected(fit.to_frame().p[-5:]), "alarm wald": _wald(fit, np.arange(-5, 0))}


def _cells():
    def cell(name, population, design, replicates, **options):
        said = "".join(f", {key} {value}" for key, value in options.items())
        kind = "independent variables" if population.coupling == 0 else "variables"
        title = f"fit: {population.d} {kind}, {population.share:.0%} yes, {name}{said}"
        return title, partial(ising, population, design, **options), replicates

    for d, replicates in [(5, 300), (10, 150), (25, 40)]:
        for n in (200, 1000, 5000):
            for share in (0.03, 0.15, 0.5):
                # A penalty is tried where cells are often empty, and a plain fit where they are not always.
                expected_cell = n * share**2
                for l2 in [None] * (expected_cell > 4) + [1, 0.1] * (expected_cell < 5):
                    yield cell(f"{n} rows", Chains(d, share), Rows(n), replicates, **({"l2": l2} if l2 else {}))
    for l2 in (1, 0.1):
        yield cell("500 rows", Chains(10, 0.03, 0), Rows(500), 150, l2=l2)
        for share in (0.03, 0.3):
            yield cell("500 rows, couplings of 1.4", Chains(6, share, 1.4), Rows(500), 200, l2=l2)
    yield cell("1000 rows, couplings of -1.5", Chains(6, 0.15, -1.5), Rows(1000), 200)
    for share in (0.15, 0.5):
        yield cell("700 rows", Chains(20, share, 0), Rows(700), 60)
    yield cell("200 rows", Chains(10, 0.5), Rows(200), 150, l2=1)
    for estimator in ("ml", "rm", "mpf", "nodewise"):
        yield cell("300 rows", Chains(8, 0.25), Rows(300), 150, estimator=estimator)
        yield cell("500 rows", Chains(8, 0.05), Rows(500), 100, estimator=estimator, l2=0.1)
        yield cell("30 clusters", Chains(6, 0.3), Clusters(1000, 30), 150, estimator=estimator)
    for l1 in (0.2, 2):
        yield cell("500 rows", Chains(10, 0.03), Rows(500), 100, l1=l1)
    for count in (20, 50, 100):
        for d, share, n in [(6, 0.5, 1000), (6, 0.1, 3000), (15, 0.3, 2000)]:
            yield cell(f"{n} rows in {count} unequal clusters", Chains(d, share), Clusters(n, count), 1200 // d)
    for share, count in [(0.03, 50), (0.03, 100), (0.15, 35), (0.25, 100)]:
        yield cell(f"5000 rows in {count} unequal clusters", Chains(5, share), Clusters(5000, count), 300)
    designs = {
        "64 equal clusters": Clusters(960, 64, spread=0),
        "50 clusters, one with 80% of the rows": Clusters(2000, 50, largest=0.8),
        "50 unrelated clusters, one with 80% of the rows": Clusters(2000, 50, largest=0.8, alike=0),
        "50 clusters, one with 30% of the rows": Clusters(2000, 50, largest=0.3),
        "40 clusters in 20 strata": Clusters(2000, 40, strata=20),
        "a subpopulation of 100 clusters in 25 strata": Clusters(3000, 100, 0.5, alike=0.6, strata=25, kept=0.5),
        "500 rows with lognormal weights": Rows(500, spread=1),
        "2000 rows in time order": Series(2000),
    }
    for name, design in designs.items():
        yield cell(name, Chains(6, 0.4), design, 200)
    yield cell("30 clusters", Chains(6, 0.05), Clusters(1000, 30), 200, l2=1)
    yield cell("30 clusters", Chains(6, 0.4), Clusters(1000, 30), 200, small_sample=True)
    yield cell("300 rows", Chains(5, 0.3), Rows(300), 100, blanks=0.1, missing="marginalize")
    for n in (200, 1000):
        yield f"fit: delta and spins, {n} rows", partial(odds_ratio, Chains(5, 0.3), Rows(n)), 150
    for n, shares, options in [
        (300, (0.4, 0.3, 0.3), {}),
        (2000, (0.6, 0.2, 0.1, 0.1), {}),
        (300, (0.03, 0.6, 0.3, 0.07), {"l2": 1}),
        (300, (0.8, 0.1, 0.07, 0.03), {"l2": 0.1}),
        (300, (0.8, 0.1, 0.07, 0.03), {"l1": 1}),
    ]:
        for model in (ebm.Potts, ebm.Ordinal):
            name = f"fit: {model.kind}, {n} rows, shares {shares}{''.join(f', {k} {v}' for k, v in options.items())}"
            yield name, partial(categorical, model, n, shares, **options), 150
    for count, treated in [(20, 10), (40, 5)]:
        trial = partial(cluster_covariate, Clusters(1500, count), treated)
        yield f"fit: crf, a feature of {treated} of {count} unequal clusters", trial, 200


CELLS = list(_cells())
