"""Flax and Equinox networks as energies, fitted by `fit` and by a loop of one's own.

ebmjax depends on neither library: `pip install flax equinox` to run this.
"""

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import optax

import ebmjax as ebm

# The third site is mostly the parity of the first two, which no pairwise model can express.
rng = np.random.default_rng(0)
x = rng.integers(0, 2, (2000, 3))
x[:, 2] = x[:, 0] ^ x[:, 1] ^ (rng.random(2000) < 0.1)
key, scores = jax.random.key(0), {}


def log_likelihood(model, params):
    return float(ebm.criterion(model, "ml", params, x))


ising = ebm.fit("ising", x)
scores["Ising"] = log_likelihood(ising.model, ising.params)

# An Equinox module is itself the pytree of parameters.
network = eqx.nn.MLP(3, "scalar", width_size=16, depth=1, activation=jax.nn.tanh, key=key)
model = ebm.Model(lambda network, x: network(2 * x - 1), network, sizes=[2] * 3)
# A tenth of the rows is held out, and the fit stops once their score ceases to rise.
result = ebm.fit(model, x, "rm", optimizer=optax.adam(0.02), batch_size=64, validation=0.1)
scores["Equinox, by fit"] = log_likelihood(model, result.params)

# A Flax module is applied to its variables.
module = nn.Sequential([nn.Dense(16), nn.tanh, nn.Dense(1)])
params = module.init(key, np.zeros(3))
model = ebm.Model(lambda params, x: module.apply(params, 2 * x - 1)[0], params, sizes=[2] * 3)
optimizer = optax.adam(0.02)


@jax.jit
def step(params, state, batch, key):
    gradient = jax.grad(lambda params: ebm.loss(model, "rm", params, batch, key=key, components=2).mean())(params)
    updates, state = optimizer.update(gradient, state)
    return optax.apply_updates(params, updates), state


state = optimizer.init(params)
for step_key in jax.random.split(key, 750):
    params, state = step(params, state, rng.choice(x, 64), step_key)
scores["Flax, by a loop"] = log_likelihood(model, params)

for name, score in scores.items():
    print(f"{name}: {score:.3f} nats a row")
