"""A neural energy on nine standard binary tables, and the time of its `sml` step beside plain JAX's.

EBMJAX_DENSITY_TABLES and EBMJAX_DENSITY_ESTIMATORS each take names with commas between them. By default all are run.
"""

import os
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import ebmjax as ebm

from .common import interleaved, report, shared_data

# Test negative log-likelihoods, in nats. The first six are of hidden Chow-Liu trees, from Table 2 of "A Compositional
# Theory of Curvature in Probabilistic Circuits". The others are the best in Table 4 of Germain et al. 2015 (MADE).
PUBLISHED = {
    "nltcs": 6.00,
    "plants": 12.67,
    "baudio": 39.62,
    "jester": 52.82,
    "bnetflix": 56.21,
    "accidents": 26.55,
    "dna": 79.66,
    "mushrooms": 9.55,
    "nips": 272.39,
}
WIDEST_GAP = 0.2  # nats between the bounds on log Z, for a table to count as beaten
WIDTH = 128
BATCH = 256
# The penalties are priors, so they are divided by the number of rows. The couplings' is SPARSITY·log(KNEE + |w|).
# It removes small couplings as a lasso does, but spares the very large ones of columns that exclude each other.
SPARSITY = 6
KNEE = 0.3
DECAY = 3000  # AdamW's weight decay on the hidden layers
COMPONENTS = 16  # the sites of each row that a step of pl or rm compares
BRIEF_ANNEALING = 300  # steps, for pl and rm. Fits by sml are annealed for as long as the default chooses.


def neural_model(rows):
    """An Ising energy plus two hidden layers, on centred inputs. It starts at the table's independent sites."""
    mean = ((rows.sum(axis=0) + 0.5) / (len(rows) + 1)).astype(np.float32)
    sites = len(mean)
    rng = np.random.default_rng(0)
    start = {
        "fields": np.log(mean / (1 - mean)),
        "couplings": np.zeros((sites, sites)),
        "first": rng.normal(size=(sites, WIDTH)) / sites**0.5,
        "second": rng.normal(size=(WIDTH, WIDTH)) / WIDTH**0.5,
        **{name: np.zeros(WIDTH) for name in ("first_bias", "second_bias", "first_output", "second_output")},
    }

    def energy(params, x):
        centred = x - mean
        first = jax.nn.silu(centred @ params["first"] + params["first_bias"])
        second = jax.nn.silu(first @ params["second"] + params["second_bias"])
        pairwise = x @ params["fields"] + centred @ jnp.triu(params["couplings"], 1) @ centred
        return -(pairwise + first @ params["first_output"] + second @ params["second_output"])

    return ebm.Model(energy, jax.tree.map(np.float32, start), [2] * sites)


def penalised_adam(rows, terms):
    """Adam for a table of so many `rows`, whose loss is the mean of so many `terms` in each row."""

    def with_penalty(gradient, params):
        couplings = params["couplings"]
        slope = SPARSITY * jnp.sign(couplings) / (KNEE + abs(couplings))
        return gradient | {"couplings": gradient["couplings"] + slope / (rows * terms)}

    def roles(params):
        special = {"fields": "ising", "couplings": "ising", "first_bias": "bias", "second_bias": "bias"}
        return {name: special.get(name, "weight") for name in params}

    optimizers = {
        "ising": optax.adam(1e-2),
        "bias": optax.adam(3e-3),
        "weight": optax.adamw(3e-3, weight_decay=DECAY / rows),
    }
    return optax.chain(optax.stateless(with_penalty), optax.multi_transform(optimizers, roles))


def read(name):
    paths = (shared_data(f"density/{name}.{part}.csv.gz") for part in ("train", "valid", "test"))
    return [np.loadtxt(path, delimiter=",", dtype=np.int8) for path in paths]


def fitted(train, valid, estimator):
    """The fit that stops on the validation rows. Every table has the same architecture and settings."""
    rows, sites = train.shape
    # A row's loss under pl and rm is a mean over its sites, and under sml a sum.
    if estimator == "sml":
        settings = {"optimizer": penalised_adam(rows, terms=1)}
    else:
        settings = {"optimizer": penalised_adam(rows, terms=sites), "components": COMPONENTS}
    model = neural_model(train)
    return ebm.fit(
        model, train, estimator, batch_size=BATCH, validation=valid, levels=[0, 1], progress=False, **settings
    )


def chosen(variable, choices):
    names = os.environ.get(variable, ",".join(choices)).split(",")
    if unknown := set(names) - set(choices):
        raise SystemExit(f"{variable} has the unknown names {sorted(unknown)}. The choices are: {', '.join(choices)}.")
    return names


def density():
    tables = chosen("EBMJAX_DENSITY_TABLES", PUBLISHED)
    estimators = chosen("EBMJAX_DENSITY_ESTIMATORS", ["sml", "pl", "rm"])
    wins = dict.fromkeys(estimators, 0)
    for name in tables:
        train, valid, test = read(name)
        for estimator in estimators:
            start = time.process_time()
            fit = fitted(train, valid, estimator)
            seconds = time.process_time() - start
            detail = f"{fit.steps} steps, {fit.status}"
            report(f"{name} by {estimator}, processor seconds to fit", seconds, most=600, detail=detail)

            start = time.process_time()
            log_z = fit.log_partition(steps=None if estimator == "sml" else BRIEF_ANNEALING, progress=False)
            mean_energy = float(jax.vmap(partial(fit.model.energy, fit.params))(test.astype(np.float32)).mean())
            cautious = mean_energy + log_z.upper
            gap = log_z.upper - log_z.lower
            detail = f"Published {PUBLISHED[name]}, estimated {mean_energy + log_z.value:.3f}, cautious {cautious:.3f}"
            report(f"{name} by {estimator}, cautious test negative log-likelihood", cautious, detail=detail)
            detail = f"Annealing took {time.process_time() - start:.0f} processor seconds"
            report(f"{name} by {estimator}, nats between the bounds", gap, detail=detail)
            wins[estimator] += cautious < PUBLISHED[name] and gap < WIDEST_GAP
    for estimator, count in wins.items():
        least = 5 if estimator == "sml" and len(tables) == len(PUBLISHED) else -np.inf
        report(f"Tables of {len(tables)} on which {estimator} beats the published figure", count, least=least)


def steps_by_hand(model, rows, count):
    """A function that takes so many Adam steps in plain JAX, each after 20 Langevin proposals on 256 chains."""
    optimizer = optax.adam(1e-3)
    energies = jax.vmap(model.energy, (None, 0))

    def propose(params, carry, key):
        x, penalty = carry

        def evaluate(x):
            energy, slopes = jax.vmap(jax.value_and_grad(model.energy, 1), (None, 0))(params, x)
            return energy, slopes * (x - 0.5) - penalty

        flip_key, accept_key = jax.random.split(key)
        energy, log_odds = evaluate(x)
        flips = jax.random.uniform(flip_key, x.shape) < jax.nn.sigmoid(log_odds)
        proposal = jnp.where(flips, 1 - x, x)
        new_energy, new_log_odds = evaluate(proposal)
        forth, back = ((flips * odds - jax.nn.softplus(odds)).sum(axis=1) for odds in (log_odds, new_log_odds))
        accepts = jnp.log(jax.random.uniform(accept_key, energy.shape)) < energy - new_energy + back - forth
        return (jnp.where(accepts[:, None], proposal, x), penalty + 0.05 * (0.6 - accepts.mean())), None

    def step(carry, key):
        params, average, memory, chains, penalty = carry
        batch_key, restart_key, chain_key = jax.random.split(key, 3)
        batch = jax.random.choice(batch_key, rows, (BATCH,))
        chains = jnp.where(jax.random.uniform(restart_key, (BATCH, 1)) < 0.02, batch, chains)
        (chains, penalty), _ = lax.scan(partial(propose, params), (chains, penalty), jax.random.split(chain_key, 20))
        gradient = jax.grad(lambda params: energies(params, batch).mean() - energies(params, chains).mean())(params)
        updates, memory = optimizer.update(gradient, memory)
        params = optax.apply_updates(params, updates)
        return (params, optax.incremental_update(params, average, 0.02), memory, chains, penalty), None

    params = jax.tree.map(jnp.float32, model.params)
    start = (params, params, optimizer.init(params), rows[:BATCH], jnp.float32(2))
    run = jax.jit(lambda start: lax.scan(step, start, jax.random.split(jax.random.key(0), count))[0])
    return lambda: jax.block_until_ready(run(start))


def sml_step(count=200):
    """A whole `fit`, with its preparation and its learning curve, against the bare steps by hand."""
    rng = np.random.default_rng(0)
    rows = (rng.logistic(size=(5000, 100)) < rng.normal(size=(5000, 4)) @ rng.normal(0, 0.5, (4, 100))).astype(np.int8)
    model = neural_model(rows)
    ours = partial(ebm.fit, model, rows, "sml", optimizer=optax.adam(1e-3), max_steps=count, progress=False)
    by_hand = steps_by_hand(model, jnp.asarray(rows, jnp.float32), count)
    first = interleaved(1, ours, by_hand)
    warm = interleaved(3, ours, by_hand) / count
    detail = f"{warm[0] * 1e3:.1f} ms against {warm[1] * 1e3:.1f} ms; first calls {first[0]:.1f} s and {first[1]:.1f} s"
    report("A step of sml, time over the hand-written one's", warm[0] / warm[1], most=1.3, detail=detail)
