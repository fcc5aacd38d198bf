"""Estimators, clustering, trees and tables."""

import jax
import jax.numpy as jnp
from jax import lax

from tools.cliff_hunt.programs import Data, Instance, program


@program("vmap", tolerance=0.05)
def k_means(d: Data) -> Instance:
    def run(x):
        def step(_, centres):
            nearest = jnp.argmin(jnp.linalg.norm(x[:, None] - centres, axis=-1), 1)
            return jax.ops.segment_sum(x, nearest, 10) / jnp.maximum(jnp.bincount(nearest, length=10), 1)[:, None]

        return lax.fori_loop(0, 5, step, x[:10])

    return run, d.normal(d.size(3200), 4)


@program("grad", "vmap")
def gaussian_mixture(d: Data) -> Instance:
    def run(x, means, scales):
        shares = jax.nn.softmax(jax.scipy.stats.norm.logpdf(x[:, None], means, scales).sum(-1))
        means = shares.T @ x / shares.sum(0)[:, None]
        return means, jnp.einsum("nk,nki,nkj->kij", shares, x[:, None] - means, x[:, None] - means)

    return run, d.normal(d.size(6000), 3), d.normal(5, 3), d.uniform(5, 3, low=0.5)


@program("grad")
def gaussian_process(d: Data) -> Instance:
    def run(x, y, length):
        r = jnp.sqrt(jnp.sum(((x[:, None] - x) / length) ** 2, -1) + 1e-6)
        factor = jnp.linalg.cholesky((1 + r) * jnp.exp(-r) + jnp.eye(len(x)))
        return y @ jax.scipy.linalg.cho_solve((factor, True), y) + 2 * jnp.log(jnp.diag(factor)).sum()

    n = d.size(200, 3)
    return run, d.normal(n, 3), d.normal(n), d.uniform(3, low=0.5)


@program("vmap", tolerance=0.02)
def nearest_neighbours(d: Data) -> Instance:
    def run(queries, points, labels):
        _, nearest = lax.top_k(-jnp.abs(queries[:, None] - points).sum(-1), 7)
        return jax.nn.one_hot(labels[nearest], 5).mean(1)

    n = d.size(2000)
    return run, d.normal(50, 16), d.normal(n, 16), d.integers(5, n)


@program("vmap")
def random_forest(d: Data) -> Instance:
    def predict(x, features, thresholds):
        def descend(_, node):
            return 2 * node + 1 + (x[features[node]] > thresholds[node])

        return thresholds[lax.fori_loop(0, 6, descend, 0)]

    def run(x, features, thresholds):
        return jax.vmap(lambda x: jax.vmap(predict, (None, 0, 0))(x, features, thresholds).mean())(x)

    return run, d.normal(d.size(800), 20), d.integers(20, 30, 127), d.normal(30, 127)


@program("vmap")
def group_by(d: Data) -> Instance:
    def run(keys, values):
        unique, inverse, counts = jnp.unique(keys, return_inverse=True, return_counts=True, size=500)
        return unique, jax.ops.segment_sum(values, inverse, 500) / jnp.maximum(counts, 1)

    n = d.size(6000)
    return run, 7 * d.integers(500, n), d.normal(n)


@program("vmap")
def filter_rows(d: Data) -> Instance:
    def run(table):
        return table[jnp.nonzero((table[:, 0] > 0) & (table[:, 3] < 1), size=len(table) // 2)[0]]

    return run, d.normal(d.size(32000), 6)


@program("vmap")
def spearman(d: Data) -> Instance:
    return lambda x: jnp.corrcoef(x.argsort(0).argsort(0), rowvar=False), d.normal(d.size(640), 8)


@program("grad", "vmap", "f64")
def cox_likelihood(d: Data) -> Instance:
    def run(w, x, events):
        risk = x @ w
        return jnp.sum(events * (risk - lax.cumlogsumexp(risk, reverse=True)))

    n = d.size(8000)
    return run, d.normal(6), d.normal(n, 6), d.integers(2, n)


@program("grad", "vmap", "f64")
def multilevel_counts(d: Data) -> Instance:
    def run(effects, dispersion, groups, counts):
        p = jax.nn.sigmoid(effects[groups])
        return jax.scipy.stats.nbinom.logpmf(counts, dispersion[groups], p).sum()

    n = d.size(16000)
    return run, d.normal(40), d.uniform(40, low=1, high=5), d.integers(40, n), d.integers(20, n)


@program("grad", "vmap")
def interpolation(d: Data) -> Instance:
    return lambda x, y: jnp.interp(x, jnp.arange(256) / 256, y), d.uniform(d.size(16000)), d.normal(256)


@program("grad", "vmap")
def missing_values(d: Data) -> Instance:
    def run(x):
        x = jnp.where(x > 1.5, jnp.nan, x)
        last = lax.cummax(jnp.where(jnp.isnan(x), 0, jnp.arange(len(x))[:, None]))
        return jnp.nan_to_num(jnp.take_along_axis(x, last, 0)), jnp.nanmean(x, 0), jnp.nanmax(x, 0)

    return run, d.normal(d.size(12000), 5)


@program()
def kalman_filter(d: Data) -> Instance:
    def run(f, observations):
        def step(state, y):
            mean, covariance = f @ state[0], f @ state[1] @ f.T + jnp.eye(4)
            gain = covariance[:, 0] / (covariance[0, 0] + 1)
            mean += gain * (y - mean[0])
            return (mean, covariance - jnp.outer(gain, covariance[0])), mean

        return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), observations)[1]

    return run, d.normal(4, 4, deviation=0.3), d.normal(d.size(3000))


@program("grad", "f64")
def exponential_garch(d: Data) -> Instance:
    def run(p, returns):
        def step(log_variance, r):
            z = r * jnp.exp(-log_variance / 2)
            return p[0] * log_variance + p[1] * (jnp.abs(z) - 0.8), log_variance + z * z

        return lax.scan(step, p[0] * 0, returns)[1].sum()

    return run, d.uniform(2, low=0.1, high=0.3), d.normal(d.size(10000))
