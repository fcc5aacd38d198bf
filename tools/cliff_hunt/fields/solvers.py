"""Linear systems, differential equations and optimisers."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tools.cliff_hunt.programs import Data, Instance, program


@program("grad", "vmap", "f64")
def jacobi_poisson(d: Data) -> Instance:
    def run(u, f):
        def sweep(_, u):
            around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
            return u.at[1:-1, 1:-1].set(0.25 * (around - f[1:-1, 1:-1]))

        return lax.fori_loop(0, 30, sweep, u)

    n = d.size(130, 2)
    return run, d.normal(n, n), d.normal(n, n)


@program("grad", "vmap")
def sparse_conjugate_gradient(d: Data) -> Instance:
    def run(weights, rows, columns, b):
        def apply(x):
            flow = weights * (x[rows] - x[columns])
            return 4 * x + jnp.zeros_like(x).at[rows].add(flow).at[columns].add(-flow)

        return jax.scipy.sparse.linalg.cg(apply, b, maxiter=12, tol=0)[0]

    n = d.size(2000)
    return run, d.uniform(5 * n), d.integers(n, 5 * n), d.integers(n, 5 * n), d.normal(n)


@program("grad", "vmap")
def thomas(d: Data) -> Instance:
    def run(lower, diagonal, upper, b):
        def eliminate(last, row):
            a, m, c, r = row
            pivot = m - a * last[0]
            new = (c / pivot, (r - a * last[1]) / pivot)
            return new, new

        def substitute(x, row):
            x = row[1] - row[0] * x
            return x, x

        _, rows = lax.scan(eliminate, (0.0, 0.0), (lower, diagonal, upper, b))
        return lax.scan(substitute, 0.0, rows, reverse=True)[1]

    n = d.size(20000)
    return run, d.uniform(n), d.uniform(n, low=3, high=4), d.uniform(n), d.normal(n)


@program("grad")
def multigrid(d: Data) -> Instance:
    def around(u):
        p = jnp.pad(u, 1)
        return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:]

    def cycle(f, levels=3):
        u = 0.2 * f
        if levels:
            n = len(f) // 2
            coarse = cycle((f - 4 * u + around(u)).reshape(n, 2, n, 2).sum((1, 3)), levels - 1)
            u += coarse.repeat(2, 0).repeat(2, 1)
        return 0.2 * (u + f + around(u))

    n = 8 * d.size(40, 2)
    return cycle, d.normal(n, n)


@program("vmap")
def gaussian_elimination(d: Data) -> Instance:
    def run(a):
        def step(k, a):
            rows = jnp.arange(len(a))
            p = jnp.argmax(jnp.where(rows >= k, jnp.abs(a[:, k]), -1))
            a = a.at[jnp.array([k, p])].set(a[jnp.array([p, k])])
            return a - jnp.outer(jnp.where(rows > k, a[:, k] / a[k, k], 0), a[k])

        return lax.fori_loop(0, len(a), step, a)

    n = d.size(100, 3)
    return run, d.normal(n, n) + n * np.eye(n, dtype=np.float32)


@program("grad", "vmap", "f64")
def runge_kutta_lorenz(d: Data) -> Instance:
    steps = d.size(4000)

    def run(y, p):
        def f(y):
            return jnp.array([p[0] * (y[1] - y[0]), y[0] * (p[1] - y[2]) - y[1], y[0] * y[1] - p[2] * y[2]])

        def step(y, _, h=1e-3):
            k1 = f(y)
            k2 = f(y + h / 2 * k1)
            k3 = f(y + h / 2 * k2)
            return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + f(y + h * k3)), y

        return lax.scan(step, y, length=steps)[1]

    return run, d.uniform(3, low=1, high=2), d.uniform(3, low=2, high=4)


@program("vmap", tolerance=0.02)
def adaptive_oscillators(d: Data) -> Instance:
    from jax.experimental.ode import odeint

    def run(y, damping):
        def f(y, _):
            return jnp.stack([y[:, 1], -jnp.sin(y[:, 0]) - damping * y[:, 1]], axis=1)

        return odeint(f, y, jnp.linspace(0, 5, 10), rtol=1e-4, atol=1e-4)

    n = d.size(800)
    return run, d.normal(n, 2, deviation=0.5), d.uniform(n)


@program("vmap", "f64")
def kepler_newton(d: Data) -> Instance:
    def solve(mean, e):
        def error(x):
            return x - e * jnp.sin(x) - mean

        return lax.while_loop(lambda x: jnp.abs(error(x)) > 1e-4, lambda x: x - error(x) / jax.grad(error)(x), mean)

    n = d.size(10000)
    return jax.vmap(solve), d.uniform(n, high=6), d.uniform(n, high=0.7)


@program("grad", "vmap", "f64")
def sinkhorn(d: Data) -> Instance:
    def run(x, y):
        cost = jnp.sum((x[:, None] - y[None]) ** 2, -1)

        def step(g, _):
            f = -jax.nn.logsumexp(g[None] - cost, axis=1)
            return -jax.nn.logsumexp(f[:, None] - cost, axis=0), None

        return lax.scan(step, jnp.zeros(len(y)), length=10)[0]

    n = d.size(150, 2)
    return run, d.normal(n, 2), d.normal(n, 2)


@program("vmap")
def lasso_coordinate_descent(d: Data) -> Instance:
    def run(x, y):
        def update(i, state):
            w, residual = state
            j = i % x.shape[1]
            rho = x[:, j] @ residual / (x[:, j] @ x[:, j]) + w[j]
            new = jnp.sign(rho) * jnp.maximum(jnp.abs(rho) - 0.01, 0)
            return w.at[j].set(new), residual - x[:, j] * (new - w[j])

        return lax.fori_loop(0, 200, update, (jnp.zeros(x.shape[1]), y))[0]

    n = d.size(1000)
    return run, d.normal(n, 50), d.normal(n)


@program("grad", "vmap")
def simplex_projection(d: Data) -> Instance:
    def project(v):
        u = jnp.sort(v)[::-1]
        sums = jnp.cumsum(u) - 1
        k = jnp.count_nonzero(u * jnp.arange(1, len(v) + 1) > sums)
        return jnp.maximum(v - sums[k - 1] / k, 0)

    return jax.vmap(project), d.normal(d.size(400), 20)


@program("vmap")
def rosenbrock_hessian(d: Data) -> Instance:
    def f(x):
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    return jax.hessian(f), d.normal(d.size(400, 2))
