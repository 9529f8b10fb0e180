"""One network by `sml`: the karate club beside R's ergm and a hand-written fit, and the coverage of its intervals."""

import shutil
import subprocess
import time
import warnings
from collections import Counter

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
from jax import lax

import ebmjax as ebm

from .common import interleaved, report

# Estimates and standard errors: the means of three runs of R's ergm 4.12.
ERGM = np.array([[-3.91, 1.52, 0.69], [0.32, 0.28, 0.17]])
ERGM_WITH_UNOBSERVED = np.array([[-4.07, 1.40, 0.85], [0.36, 0.27, 0.22]])


def karate_club():
    """The dyads, and the function that counts edges, ties within a club, and shared partners at a decay of 0.5."""
    graph = nx.karate_club_graph()
    pairs = np.triu_indices(len(graph), 1)
    club = np.array([graph.nodes[node]["club"] for node in graph])
    is_within = 1.0 * (club[pairs[0]] == club[pairs[1]])

    def statistics(x):
        upper = jnp.zeros((len(graph),) * 2, x.dtype).at[pairs].set(x)
        adjacency = upper + upper.T
        partners = (adjacency @ adjacency)[pairs]
        shared = np.exp(0.5) * x @ (1 - jnp.exp(np.log1p(-np.exp(-0.5)) * partners))
        return jnp.stack([x.sum(), x @ is_within, shared])

    return nx.to_numpy_array(graph, weight=None)[pairs], statistics


def karate_model(statistics):
    return ebm.LogLinear(statistics, [2] * 561, names=["edges", "same club", "shared partners"])


def with_unobserved(ties):
    return np.where(np.arange(len(ties)) % 20 == 4, np.nan, ties)


def by_hand(ties, statistics):
    """A function that fits from the `pl` estimate, by damped Newton steps on 16 Metropolis chains of 10,240 moves."""
    dyads = len(ties)

    def move(theta, carry, uniforms):
        x, value = carry
        tie = jnp.searchsorted(x.cumsum(), uniforms[1] * x.sum(), side="right", method="compare_all")
        site = jnp.where(uniforms[0] < 0.5, (uniforms[1] * dyads).astype(int), tie)
        new = x.at[site].set(1 - x[site])
        new_value = statistics(new)
        forward, back = (1 / dyads + each[site] / each.sum() for each in (x, new))
        accepts = jnp.log(uniforms[2] * forward / back) < theta @ (new_value - value)
        return (jnp.where(accepts, new, x), jnp.where(accepts, new_value, value)), None

    @jax.jit
    def draw(theta, chains, key):
        def stretch(carry, uniforms):
            carry, _ = lax.scan(lambda carry, each: move(theta, carry, each), carry, uniforms)
            return carry, carry[1]

        uniforms = jax.random.uniform(key, (len(chains), 40, 256, 3))
        (chains, _), values = jax.vmap(lambda x, each: lax.scan(stretch, (x, statistics(x)), each))(chains, uniforms)
        return chains, values[:, 8:].reshape(-1, 3)

    def fit():
        with jax.enable_x64(True):
            theta = np.array([-3.6245, 1.7815, 0.3353])
            chains = np.tile(ties, (16, 1))
            for number in range(12):
                chains, values = jax.device_get(draw(theta, chains, jax.random.key(number)))
                gradient = np.asarray(statistics(ties)) - values.mean(axis=0)
                step = np.linalg.solve(np.cov(values.T), gradient)
                decrement = np.sqrt(gradient @ step)
                theta = theta + step / max(1, decrement / 1.5)
                if decrement < 0.2:
                    break
        return theta

    return fit


def karate():
    ties, statistics = karate_club()
    model = karate_model(statistics)
    fits = (lambda: ebm.fit(model, ties[None], "sml", progress=False), by_hand(ties, statistics))
    times = {"first call": interleaved(1, *fits), "warm": interleaved(3, *fits)}
    for name, (ours, theirs) in times.items():
        report(f"{name}, over hand-written", ours / theirs, most=2, detail=f"{ours:.1f} s and {theirs:.1f} s")
    for name, x, (theta, se) in [("whole", ties, ERGM), ("28 unobserved", with_unobserved(ties), ERGM_WITH_UNOBSERVED)]:
        fit = ebm.fit(model, x[None], "sml", progress=False)
        report(
            f"{name}, errors from ergm", np.max(abs(fit.theta - theta) / se), most=0.3, detail=f"{fit.theta.round(2)}"
        )
        report(f"{name}, % off its errors", 100 * np.max(abs(fit.se / se - 1)), most=15, detail=f"{fit.se.round(2)}")
    if (times_in_r := _times_in_r(ties)) is not None:
        for (name, (ours, _)), theirs in zip(times.items(), times_in_r, strict=True):
            report(f"{name}, over R's ergm", ours / theirs, detail=f"{ours:.1f} s and {theirs:.1f} s")


def _times_in_r(ties):
    """The first and the median warm time of ergm, by the Rscript on PATH. Like ours, it finds no log Z."""
    if not shutil.which("Rscript"):
        print("skipped: R's ergm, since no Rscript is on PATH")
        return None
    clubs = ",".join(repr(club) for _, club in nx.karate_club_graph().nodes(data="club"))
    script = f"""
        library(ergm); a <- matrix(0, 34, 34); a[lower.tri(a)] <- c({",".join(map(str, ties.astype(int)))})
        g <- network(a + t(a), directed = FALSE); g %v% "club" <- c({clubs})
        terms <- g ~ edges + nodematch("club") + gwesp(0.5, fixed = TRUE); set.seed(0)
        cat("", replicate(4, system.time(ergm(terms, eval.loglik = FALSE))[["elapsed"]]))
    """
    run = subprocess.run(["Rscript", "-"], input=script, capture_output=True, text=True)
    if run.returncode:
        print(f"skipped: R's ergm, which did not run: {run.stderr.strip()[-200:]}")
        return None
    first, *warm = map(float, run.stdout.split()[-4:])
    return first, np.median(warm)


def shared_partner_terms(x, nodes, xp=jnp):
    """The edges and the geometrically weighted shared partners, at a decay of 0.5, of networks' dyads […, D]."""
    pairs = np.triu_indices(nodes, 1)
    dyad = np.zeros((nodes, nodes), np.int32)
    dyad[pairs] = np.arange(len(pairs[0]))
    adjacency = x[..., dyad + dyad.T] * ~np.eye(nodes, dtype=bool)
    partners = (adjacency @ adjacency)[..., pairs[0], pairs[1]]
    shared = np.exp(0.5) * xp.sum(x * (1 - xp.exp(np.log1p(-np.exp(-0.5)) * partners)), axis=-1)
    return xp.stack([x.sum(axis=-1), shared], axis=-1)


def likelihood_coverage(count=200, nodes=16):
    """Intervals from each of many networks with shared partners, which are drawn by Gibbs sweeps in NumPy.

    A fit that gives no interval counts as a miss.
    """
    truth = np.array([-1.8, 0.4])
    dyads = nodes * (nodes - 1) // 2
    rng = np.random.default_rng(0)
    networks = np.zeros((count, dyads))
    weights = np.zeros(count)
    for site in np.tile(np.arange(dyads), 50):
        flipped = np.where(np.arange(dyads) == site, 1 - networks, networks)
        new_weights = shared_partner_terms(flipped, nodes, np) @ truth
        accepts = rng.logistic(size=count) < new_weights - weights
        networks[accepts] = flipped[accepts]
        weights[accepts] = new_weights[accepts]

    model = ebm.LogLinear(lambda x: shared_partner_terms(x, nodes), [2] * dyads)
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        fits = [ebm.fit(model, x[None], "sml", seed=seed, progress=False) for seed, x in enumerate(networks)]
    bounds = np.array([fit.conf_int() for fit in fits])
    covered = 100 * ((bounds[..., 0] < truth) & (truth < bounds[..., 1])).mean(axis=0)
    errors = np.sqrt(covered * (100 - covered) / count)
    detail = f"by parameter {covered.round(1).tolist()} ± {errors.round(1).tolist()}; "
    detail += f"statuses {dict(Counter(fit.status for fit in fits))}; "
    detail += f"{(time.perf_counter() - start) / count:.1f} s a fit"
    report(f"{nodes} nodes with shared partners, % covered", covered.min(), least=92, detail=detail)
