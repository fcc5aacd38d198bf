"""Random numbers, Markov chains and Monte Carlo."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tools.cliff_hunt.programs import Data, Instance, program


@program("vmap", tolerance=0.05)
def metropolis(d: Data) -> Instance:
    steps = d.size(400)

    def run(key, x):
        def step(x, key):
            first, second = jax.random.split(key)
            new = x + 0.5 * jax.random.normal(first, x.shape)
            x = jnp.where(jnp.log(jax.random.uniform(second)) < 0.5 * (x @ x - new @ new), new, x)
            return x, x

        return lax.scan(step, x, jax.random.split(key, steps))[1]

    return run, d.key(), d.normal(5)


@program("grad", "vmap")
def leapfrog_logistic(d: Data) -> Instance:
    def run(w, p, x, y):
        def energy(w):
            return jnp.sum(jnp.logaddexp(0, x @ w) - y * (x @ w)) / len(y) + w @ w / 2

        def step(state, _):
            w, p = state
            p -= 0.05 * jax.grad(energy)(w)
            return (w + 0.05 * p, p), None

        return lax.scan(step, (w, p), length=25)[0]

    n = d.size(2000)
    return run, d.normal(10), d.normal(10), d.normal(n, 10), d.integers(2, n)


@program("vmap", tolerance=0.05)
def ising_checkerboard(d: Data) -> Instance:
    def run(key, spins):
        colour = jnp.indices(spins.shape).sum(0) % 2

        def sweep(i, s):
            field = sum(jnp.roll(s, shift, axis) for shift in (1, -1) for axis in (0, 1))
            flip = jax.random.uniform(jax.random.fold_in(key, i), s.shape) < jnp.exp(-0.8 * s * field)
            return jnp.where(flip & (colour == i % 2), -s, s)

        return lax.fori_loop(0, 10, sweep, spins)

    n = d.size(100, 2)
    return run, d.key(), (2 * d.integers(2, n, n) - 1).astype(np.int8)


@program("vmap", tolerance=0.1)
def particle_filter(d: Data) -> Instance:
    def run(key, particles, observations):
        def step(x, inputs):
            key, y = inputs
            x = 0.9 * x + 0.5 * jax.random.normal(key, x.shape)
            weights = jax.nn.softmax(-0.5 * (x - y) ** 2)
            return x[jnp.searchsorted(jnp.cumsum(weights), (jnp.arange(len(x)) + 0.5) / len(x))], weights @ x

        return lax.scan(step, particles, (jax.random.split(key, len(observations)), observations))[1]

    return run, d.key(), d.normal(d.size(1000)), d.normal(10)


@program(tolerance=0.05)
def dirichlet(d: Data) -> Instance:
    return jax.random.dirichlet, d.key(), d.uniform(d.size(100), 10, low=0.5, high=3)


@program(tolerance=0.05)
def poisson(d: Data) -> Instance:
    return jax.random.poisson, d.key(), d.uniform(d.size(2000), high=30)


@program("vmap", tolerance=0.05)
def nucleus_sampling(d: Data) -> Instance:
    def run(key, logits):
        order = jnp.argsort(-logits)
        ranked = jnp.take_along_axis(logits, order, -1)
        kept = jnp.cumsum(jax.nn.softmax(ranked), -1) < 0.9
        choice = jax.random.categorical(key, jnp.where(kept, ranked, -jnp.inf))
        return order[jnp.arange(len(order)), choice]

    return run, d.key(), d.normal(2, d.size(4000))


@program("grad", "vmap")
def bootstrap(d: Data) -> Instance:
    def run(key, x):
        means = jax.vmap(lambda key: jax.random.choice(key, x, x.shape).mean())(jax.random.split(key, 100))
        return jnp.percentile(means, jnp.array([2.5, 97.5]))

    return run, d.key(), d.normal(d.size(800))


@program("vmap")
def shuffle_rows(d: Data) -> Instance:
    return jax.random.permutation, d.key(), d.normal(d.size(4000), 12)


@program("grad", "vmap")
def asian_option(d: Data) -> Instance:
    paths = d.size(1000)

    def run(key, volatility, spot):
        returns = volatility * 0.1 * jax.random.normal(key, (paths, 100)) - volatility**2 / 200
        return jnp.maximum(jnp.mean(spot * jnp.exp(jnp.cumsum(returns, 1)), 1) - 1, 0).mean()

    return run, d.key(), d.uniform(low=0.1, high=0.4), d.uniform(low=0.9, high=1.1)


@program("vmap", tolerance=0.05)
def gillespie(d: Data) -> Instance:
    steps = d.size(400)

    def run(key, rates):
        changes = jnp.array([[1, 0], [-1, 0], [0, 1], [0, -1]])

        def step(state, key):
            t, x = state
            u = jax.random.uniform(key, (2,))
            sums = jnp.cumsum(rates * jnp.array([20, x[0], x[0], x[1]]))
            return (t - jnp.log1p(-u[0]) / sums[-1], x + changes[jnp.argmax(sums > u[1] * sums[-1])]), x

        return lax.scan(step, (0.0, jnp.array([10, 10])), jax.random.split(key, steps))

    return run, d.key(), d.uniform(4, low=0.5)
