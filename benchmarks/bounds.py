"""How often the bounds on log Z hold its exact value, and the cost of annealing a neural energy."""

import time
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit, gammaln, logsumexp

import ebmjax as ebm
from ebmjax.limits import changed_limits, limits

from .common import interleaved, report


def small_rbm(rng, rows):
    """Each of these gives a model, its parameters, its exact log Z, and exact draws, all by plain NumPy."""
    model = ebm.RBM(24, 6)
    params = model.unflatten(rng.normal(0, 0.8, model.size))
    hidden = np.indices([2] * 6).reshape(6, -1).T
    logits = hidden @ np.asarray(params.weights).T + np.asarray(params.fields)
    log_mass = hidden @ np.asarray(params.offsets) + np.logaddexp(0, logits).sum(axis=1)
    drawn = rng.choice(len(hidden), rows, p=np.exp(log_mass - logsumexp(log_mass)))
    return model, params, logsumexp(log_mass), (rng.random((rows, 24)) < expit(logits[drawn])).astype(int)


def chain(rng, rows, sites=30):
    coupling = rng.uniform(1, 3)
    field = -coupling + rng.normal(0, 0.2)
    factor = np.exp([[0, field], [0, field + coupling]])
    ahead = np.ones((sites, 2))  # the mass of the later sites, given each state of a site
    for site in reversed(range(sites - 1)):
        ahead[site] = factor @ ahead[site + 1]
    x = np.zeros((rows, sites + 1), int)  # A first site at 0 adds no energy.
    for site in range(sites):
        mass = factor[x[:, site]] * ahead[site]
        x[:, site + 1] = rng.random(rows) * mass.sum(axis=1) < mass[:, 1]
    model = ebm.Ising(sites, graph=[(i, i + 1) for i in range(sites - 1)], tied=True)
    return model, np.array([field, coupling]), np.log(factor[0] @ ahead[0]), x[:, 1:]


def by_distance(log_weights, rng, rows):
    """A model whose energy depends on the distance from a pattern that is no corner."""
    sites = len(log_weights) - 1
    pattern = np.arange(sites) % 2
    distance = np.arange(sites + 1)
    log_mass = gammaln(sites + 1) - gammaln(distance + 1) - gammaln(sites - distance + 1) + log_weights
    drawn = rng.choice(sites + 1, rows, p=np.exp(log_mass - logsumexp(log_mass)))
    x = pattern ^ (rng.random((rows, sites)).argsort(axis=1) < drawn[:, None])
    model = ebm.Model(lambda p, x: -p[jnp.sum(x != pattern)], np.zeros(sites + 1), sizes=[2] * sites, derive=False)
    return model, log_weights, logsumexp(log_mass), x


def two_modes(rng, rows, sites=24):
    """Two opposite modes of unequal mass."""
    overlap = 1 - 2 * np.arange(sites + 1) / sites
    return by_distance(sites * rng.uniform(0.7, 1) * overlap**2 + rng.normal() * overlap, rng, rows)


def first_order(rng, rows, sites=24):
    """Three-spin interactions, near the point at which the ordered phase takes over from the disordered one."""
    overlap = 1 - 2 * np.arange(sites + 1) / sites
    return by_distance(sites * rng.uniform(0.62, 0.78) * overlap**3, rng, rows)


def one_hot(rng, rows, groups=8, size=5, penalty=25):
    """One-hot groups, which single flips cannot leave. The rows prefer other answers than the model does."""
    fields = rng.normal(0, 2, (groups, size))
    patterns = np.indices([2] * size).reshape(size, -1).T
    ones = patterns.sum(axis=1)
    log_z = logsumexp(fields @ patterns.T + penalty * ones * (2 - ones), axis=1).sum()
    answers = np.argmax(-fields / 3 + rng.gumbel(size=(rows, groups, size)), axis=2)
    couplings = -2 * penalty * np.kron(np.eye(groups), np.ones((size, size)))
    theta = np.concatenate([fields.ravel() + penalty, couplings[np.triu_indices(groups * size, 1)]])
    return ebm.Ising(groups * size), theta, log_z, np.eye(size, dtype=int)[answers].reshape(rows, -1)


def covered(make, runs, **options):
    """The share of the runs whose bounds hold log Z, and the median gap between the bounds."""
    holds = []
    gaps = []
    for seed in range(runs):
        model, params, log_z, x = make(np.random.default_rng(seed), 500)
        bounds = ebm.log_partition(model, params, method="ais", init=x, seed=seed, progress=False, **options)
        holds.append(bounds.lower <= log_z <= bounds.upper)
        gaps.append(bounds.upper - bounds.lower)
    return np.mean(holds), np.median(gaps)


def bounds_coverage():
    warnings.simplefilter("ignore", ebm.FitWarning)
    for make in (small_rbm, chain, two_modes, first_order, one_hot):
        for what, runs, options in [("in 40 steps", 40, {"steps": 40}), ("lengthening itself", 20, {"chains": 64})]:
            # A fiftieth of the usual work, since near a transition every run would take all of it.
            with changed_limits(annealing_work=limits().annealing_work / 50):
                share, gap = covered(make, runs, **options)
            name = make.__name__.replace("_", " ")
            detail = f"{runs} runs, with a median gap of {gap:.2f} nats"
            report(f"{name}, {what}: share of bounds that hold log Z", share, least=0.95, detail=detail)


def network_energy(p, x):
    first = jax.nn.silu((x - 0.5) @ p["A"])
    return -x @ p["h"] - (x - 0.5) @ p["W"] @ (x - 0.5) - first @ p["u"] - jax.nn.silu(first @ p["B"]) @ p["v"]


@partial(jax.jit, static_argnames="steps")
def by_hand(p, x, key, steps):
    """Annealing from the uniform distribution in float32, with one Langevin proposal at each temperature."""
    energies = jax.vmap(partial(network_energy, p))

    def look(x, beta):
        energy, gradient = jax.vmap(jax.value_and_grad(partial(network_energy, p)))(x)
        return beta * energy, -beta * gradient * (1 - 2 * x) / 2 - 2

    def step(state, at):
        x, log_weights = state
        beta, key = at
        flip_key, accept_key = jax.random.split(key)
        energy, odds = look(x, beta)
        flips = jax.random.uniform(flip_key, x.shape) < jax.nn.sigmoid(odds)
        proposal = jnp.where(flips, 1 - x, x)
        new_energy, new_odds = look(proposal, beta)
        log_ratio = (flips * (new_odds - odds) - jax.nn.softplus(new_odds) + jax.nn.softplus(odds)).sum(axis=1)
        is_accepted = jnp.log(jax.random.uniform(accept_key, energy.shape)) < energy - new_energy + log_ratio
        return (jnp.where(is_accepted[:, None], proposal, x), log_weights - energies(x) / steps), None

    path = (jnp.arange(1, steps + 1) / steps, jax.random.split(key, steps))
    return jax.lax.scan(step, (x, jnp.zeros(len(x))), path)[0][1]


def neural_annealing(sites=100, width=128, steps=64, repeats=3):
    rng = np.random.default_rng(0)
    shapes = {"h": sites, "W": (sites, sites), "A": (sites, width), "B": (width, width), "u": width, "v": width}
    params = {name: rng.normal(0, 0.05, shape).astype(np.float32) for name, shape in shapes.items()}
    model = ebm.Model(network_energy, params, [2] * sites)
    x = rng.integers(2, size=(256, sites))
    proposals = 2 * (steps + steps // 8) * ebm.kernels.langevin().steps  # both ways, with the burn-ins

    def ours(steps=steps):
        ebm.log_partition(model, params, init=x, steps=steps, kernel=ebm.kernels.langevin(), progress=False)

    def theirs():
        by_hand(params, x.astype(np.float32), jax.random.key(0), proposals).block_until_ready()

    for name, function in [("log_partition", ours), ("by hand", theirs)]:
        start = time.perf_counter()
        function()
        report(f"{name}, first call, s", time.perf_counter() - start)
    # A run also searches for narrow modes, at a cost that its length does not change.
    shorter, longer, baseline = interleaved(repeats, ours, partial(ours, 2 * steps), theirs)
    report(f"log_partition in {steps} steps, warm, s", shorter)
    mine = longer - shorter
    detail = f"{1e3 * mine / proposals:.2f} ms against {1e3 * baseline / proposals:.2f} ms, for 256 chains"
    report("a Langevin proposal in log_partition, over one by hand", mine / baseline, most=1.3, detail=detail)
