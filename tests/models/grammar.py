"""Random energies, for testing the shortcuts that are derived from them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

SITES, PARAMETERS = 6, 5


@jax.custom_jvp
def cube(u):
    return u**3


cube.defjvp(lambda primals, tangents: (cube(*primals), 3 * primals[0] ** 2 * tangents[0]))


class Grammar:
    """Random functions of (θ, x). Each method gives one, whose constants are drawn when it is made."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def weights(self, *shape):
        basis = self.rng.normal(0, 0.3, (*shape, PARAMETERS))
        return self.one_of(lambda t: basis @ t, lambda t: jnp.sin(basis @ t), lambda t: jnp.asarray(basis[..., 0]))

    def nonlinear(self):
        return self.one_of(jnp.tanh, jax.nn.softplus, jnp.square, jax.jit(jnp.cos), cube, jax.nn.elu, jax.vmap(jnp.sin))

    def site_local(self):
        """A vector with an entry for each site."""
        table, bend, order = self.weights(SITES, 3), self.nonlinear(), self.rng.permutation(SITES)
        return self.one_of(
            lambda t, x: x,
            lambda t, x: 2 * x[::-1] - 1,
            lambda t, x: bend(x[order] - t[0]),
            lambda t, x: table(t)[np.arange(SITES), x.astype(int)],
            lambda t, x: jnp.sum(jax.nn.one_hot(x.astype(int), 3) * table(t), axis=1),
            lambda t, x: jnp.where(x == 1, t[1], x.reshape(2, 3).T.ravel() * 0 + 1),
            lambda t, x: jnp.zeros(SITES, x.dtype).at[order].set(x),
        )

    def local(self):
        """A vector whose entries read a few sites."""
        u, v, bend = self.site_local(), self.site_local(), self.nonlinear()
        table, kernel, (i, j) = self.weights(SITES, 3, 3), self.weights(2), self.rng.integers(0, SITES, (2, SITES))

        def twice_along(t, x):
            rows = jnp.take_along_axis(table(t), x[i, None, None].astype(int), axis=1)[:, 0]
            return jnp.take_along_axis(rows, x[j, None].astype(int), axis=1)[:, 0]

        return self.one_of(
            lambda t, x: u(t, x)[i] * v(t, x)[j],
            lambda t, x: bend(u(t, x) + jnp.roll(x, 1) * jnp.roll(x, 2)),
            lambda t, x: table(t)[np.arange(SITES), x[i].astype(int), x[j].astype(int)],
            lambda t, x: (x[i] == x[j]).astype(int) * 2,
            lambda t, x: bend(jnp.convolve(u(t, x), kernel(t), "same")),
            lambda t, x: jnp.tile(u(t, x).reshape(2, 3).prod(axis=1), 3),
            lambda t, x: jnp.pad(abs(jnp.diff(x)), (1, 0)) / (1 + t[2] ** 2),
            lambda t, x: jnp.stack([table(t)[k, x[k].astype(int), x[k - 1].astype(int)] for k in range(SITES)]),
            lambda t, x: bend(jnp.einsum("ab,cb->ac", x.reshape(3, 2), kernel(t) * jnp.ones((2, 1))).ravel()),
            twice_along,
        )

    def term(self):
        u, v, local, bend = self.site_local(), self.site_local(), self.local(), self.nonlinear()
        w, square, wide, counts = (
            self.weights(SITES),
            self.weights(SITES, SITES),
            self.weights(SITES, 2),
            self.weights(13),
        )
        whole = self.rng.integers(-2, 3, SITES)
        return self.one_of(
            lambda t, x: w(t) @ u(t, x),
            lambda t, x: w(t) @ local(t, x),
            lambda t, x: t[0] * jnp.cumsum(local(t, x)).sum(),
            lambda t, x: u(t, x) @ square(t) @ v(t, x),
            lambda t, x: jnp.triu(square(t) * jnp.outer(u(t, x), v(t, x))).sum(),
            lambda t, x: jnp.sum((u(t, x) @ wide(t) + t[3]) ** 2),
            lambda t, x: t[4] * x.astype(int).sum() ** 2,
            lambda t, x: bend(u(t, x) @ wide(t) + t[0]).sum(),
            lambda t, x: x[0] * jax.nn.logsumexp(jnp.tanh(v(t, x) @ square(t)) @ wide(t)),
            lambda t, x: counts(t)[x.sum().astype(int)],
            lambda t, x: jnp.where(x @ whole == 3, t[1], 0),
            lambda t, x: t[2] * (x.mean() > 0.5),
            lambda t, x: t[3] * (x @ np.full(SITES, 0.125) >= 0.375),
            lambda t, x: jnp.tanh(w(t) @ local(t, x)),
            lambda t, x: w(t) @ jnp.sort(x),
            lambda t, x: lax.scan(lambda h, a: (jnp.tanh(h * t[0] + a), None), t[1], x)[0],
        )

    def energy(self):
        terms = [self.term() for _ in range(3)]
        wrapped = self.one_of(lambda f: f, jax.jit, jax.checkpoint)
        return wrapped(lambda t, x: terms[0](t, x) - terms[1](t, x) / 2 + t[0] * terms[2](t, x) + t[1])


@jax.custom_jvp
def mixing_slope(u):
    """Its value is entrywise, and its surrogate derivative is not."""
    return jnp.tanh(u)


mixing_slope.defjvp(lambda primals, tangents: (mixing_slope(*primals), jax.jvp(jax.nn.softmax, primals, tangents)[1]))


def with_backward_rule(rule):
    function = jax.custom_vjp(lambda u: jnp.sin(u))
    function.defvjp(lambda u: (jnp.sin(u), u), lambda u, cotangent: (rule(u, cotangent),))
    return function


straight_through = with_backward_rule(lambda u, cotangent: cotangent)
reversed_slope = with_backward_rule(lambda u, cotangent: cotangent * jnp.flip(u))


class ConditionalGrammar(Grammar):
    """Random functions of (θ, x, y). y holds whole numbers, which may all be 0 or lie past the last site."""

    def nonlinear(self):
        return self.one_of(super().nonlinear(), mixing_slope, straight_through, reversed_slope)

    def in_integers(self):
        """A term in an integer type, whose arithmetic may wrap around."""
        # Under jit, jaxlib 0.10 on a CPU fails to wrap products of 8 bits that are summed, so those have no reference.
        dtype = self.one_of(np.uint16, np.uint32, np.int16, np.int32, np.uint32)
        top = np.iinfo(dtype).max
        factors = self.rng.integers(top // 2, top, SITES).astype(dtype)

        def codes(x):
            bits = x.astype(dtype)
            return bits + 2 * jnp.roll(bits, 1) + 4 * jnp.roll(bits, 2)

        return self.one_of(
            lambda t, x: t[0] * (codes(x) * factors / float(top)).sum(),
            lambda t, x: t[1] * (x.astype(dtype) * factors).sum(dtype=dtype) / float(top),
            lambda t, x: t[2] * ((x.astype(dtype) * factors) / float(top)).sum() ** 2,
            lambda t, x: t[3] * jnp.sin(x[0].astype(dtype) * factors[0] / float(top) + x.sum()),
        )

    def conditional_term(self):
        term = self.one_of(self.term, self.term, self.in_integers)()
        u, local, w = self.site_local(), self.local(), self.weights(SITES)

        def guarded_mean(t, x, y):
            return jnp.where(y.sum() > 0, (x @ (y / y.sum()) - 1 / y.sum()) / y.sum(), 0)

        def through_ref(t, x, y):
            total = jax.new_ref(t[0] * y[0] * x[0])
            total[...] += w(t) @ local(t, x)
            return total[...]

        return self.one_of(
            lambda t, x, y: term(t, x) * (1 + y[0]),
            lambda t, x, y: jnp.where(y[0] > 0, term(t, x) / y[0], 0),
            lambda t, x, y: jnp.where(y[1] > 1, jnp.where(x.sum() > 2, jnp.inf, 0), term(t, x)),
            lambda t, x, y: t[0] * guarded_mean(t, x, y) + term(t, x),
            lambda t, x, y: t[1] * jnp.where(y[2] > 0, (x @ jnp.log(y[2] * np.arange(1, 7))) ** 2, 0),
            lambda t, x, y: t[2] * x[y.astype(int)].sum() + term(t, x),
            lambda t, x, y: t[3] * (x * jnp.roll(x, 1) * jnp.roll(x, 2))[y.astype(int)].sum(),
            lambda t, x, y: jnp.stack([term(t, x), w(t) @ u(t, x) / y[3]])[(y[3] > 0).astype(int)],
            lambda t, x, y: jnp.log(jnp.exp(jnp.clip(t[4] * y, -30, 30) * x).sum()),
            through_ref,
        )

    def energy(self):
        first, second = self.conditional_term(), self.conditional_term()
        return lambda t, x, y: first(t, x, y) + second(t, x, y) / 2
