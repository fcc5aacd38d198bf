"""Common lines of array code, on shapes and types that are awkward for vectors."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tools.cliff_hunt.programs import Data, Instance, program


@program()
def streaming_sum(d: Data) -> Instance:
    n = d.size(400000)
    return lambda x, y: (x + 2 * y, x.sum()), d.uniform(n), d.normal(n)


@program("f64")
def largest_element(d: Data) -> Instance:
    return lambda x: (jnp.argmax(x), jnp.argmin(x, 0), x.max(0)), d.normal(d.size(2000), 100)


@program("bf16")
def channel_moments(d: Data) -> Instance:
    return lambda x: (x.mean((0, 2)), x.var((0, 1))), d.uniform(d.size(3000), 17, 5)


@program("f64")
def permute_axes(d: Data) -> Instance:
    return lambda x: (x.transpose(3, 1, 0, 2), x.transpose(0, 3, 2, 1)), d.normal(d.size(300), 7, 33, 3)


@program()
def byte_images(d: Data) -> Instance:
    def run(x):
        return x[:, ::-1, ::-1], jnp.rot90(x), x[::2, ::2], x.transpose(2, 0, 1)

    n = d.size(300, 2)
    return run, d.integers(256, n, n, 3).astype(np.uint8)


@program("grad")
def pixel_shuffle(d: Data) -> Instance:
    def run(x):
        return jnp.tanh(x.reshape(-1, 2, 2, 30, 30).transpose(0, 3, 1, 4, 2).reshape(-1, 60, 60))

    return run, d.normal(d.size(50), 4, 30, 30)


@program("grad")
def polynomial_features(d: Data) -> Instance:
    def run(x):
        return jnp.tanh(jnp.stack([x[:, i] * x[:, j] for i in range(5) for j in range(i + 1)], 1))

    return run, d.normal(d.size(12000), 5)


@program()
def tile_and_repeat(d: Data) -> Instance:
    def run(x):
        return jnp.tile(x, (1, 5)) + jnp.repeat(x, 5, 1), jnp.pad(x, 3, "reflect"), jnp.kron(x, x[:2, :3])

    return run, d.normal(d.size(1500), 23)


@program("grad")
def pair_distances(d: Data) -> Instance:
    def run(x):
        i, j = jnp.triu_indices(len(x), 1)
        return jnp.linalg.norm(x[i] - x[j], axis=1)

    return run, d.normal(d.size(200, 2), 3)


@program("grad")
def pick_columns(d: Data) -> Instance:
    return lambda x, i: x[:, i], d.normal(d.size(1000), 200), d.integers(200, 150)


@program()
def random_crops(d: Data) -> Instance:
    def crop(image, corner, flips):
        patch = lax.dynamic_slice(image, (*corner, 0), (24, 24, 3))
        return jnp.where(flips, patch[:, ::-1], patch)

    n = d.size(200)
    return jax.vmap(crop), d.integers(256, n, 32, 32, 3).astype(np.uint8), d.integers(8, n, 2), d.uniform(n) < 0.5


@program("grad")
def overlap_add(d: Data) -> Instance:
    def run(frames):
        positions = 64 * jnp.arange(len(frames))[:, None] + jnp.arange(256)
        return jnp.zeros(64 * len(frames) + 192).at[positions].add(frames * jnp.hanning(256))

    return run, d.normal(d.size(400), 256)


@program(tolerance=0.01)
def weighted_histogram(d: Data) -> Instance:
    def run(x, y):
        bins = jnp.clip((jnp.arctan2(y, x) + 3.2) * 10, 0, 63).astype(int)
        return jnp.zeros(64).at[bins].add(jnp.exp(-jnp.hypot(x, y)) * jnp.cos(x) ** 2)

    n = d.size(40000)
    return run, d.normal(n), d.normal(n)


@program("f64")
def running_totals(d: Data) -> Instance:
    return lambda x: (x.cumsum(0), x.cumsum(1), x.cumprod(2)), d.uniform(d.size(4000), 10, 3)


@program("f64")
def sort_by_two_keys(d: Data) -> Instance:
    n = d.size(3000)
    return lambda x, group: x[jnp.lexsort((x, group))], d.normal(n), d.integers(50, n)


@program()
def largest_tenth(d: Data) -> Instance:
    return lambda x: lax.top_k(x, x.shape[1] // 10), d.normal(8, d.size(5000))


@program()
def best_of_each_row(d: Data) -> Instance:
    return lambda x: lax.top_k(x, 3), d.normal(d.size(2000), 100)


@program("grad")
def morphology(d: Data) -> Instance:
    def run(x):
        return -lax.reduce_window(-x, -jnp.inf, lax.max, (7, 7, 1), (2, 2, 1), "SAME")

    n = d.size(120, 2)
    return run, d.normal(n, n, 3)


@program("f64")
def elementary_functions(d: Data) -> Instance:
    def run(x):
        return jnp.tan(100 * x) * x**x + jnp.arcsinh(x) + jnp.cbrt(x) + jnp.fmod(1e3 * x, 0.7) + jnp.arccos(x)

    return run, d.uniform(d.size(16000), low=0.001, high=0.015)


@program()
def incomplete_functions(d: Data) -> Instance:
    def run(a, x):
        return jax.scipy.special.gammainc(a, 5 * x), jax.scipy.special.betainc(a, a + 1, x)

    n = d.size(2000)
    return run, d.uniform(n, low=0.5, high=5), d.uniform(n)


@program("f64")
def transfer_function(d: Data) -> Instance:
    def run(w, poles):
        z = jnp.exp(1j * w)
        return jnp.log(jnp.prod(1 / (z[:, None] - poles), 1) + 9) + jnp.sqrt(z + 2) + jnp.polyval(poles, z)

    return run, d.uniform(d.size(8000), high=3), d.uniform(6, low=-0.3, high=0.3)


@program("grad", "f64")
def small_matrix_products(d: Data) -> Instance:
    n = d.size(4000)
    return lambda a, b: a @ b @ a.mT, d.normal(n, 5, 6), d.normal(n, 6, 6)


@program()
def confusion_matrix(d: Data) -> Instance:
    def run(truth, guess):
        return jax.nn.one_hot(truth, 20, dtype=int).T @ jax.nn.one_hot(guess, 20, dtype=int), jnp.isin(truth, guess[:9])

    n = d.size(10000)
    return run, d.integers(20, n), d.integers(20, n)


@program("bf16")
def adam_step(d: Data) -> Instance:
    def run(w, g, m, v):
        g = g / jnp.maximum(1, jnp.abs(g).max())
        m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
        return w - 0.01 * m / (jnp.sqrt(v) + 1e-3), m, v

    n = d.size(100000)
    return run, d.normal(n), d.normal(n), d.normal(n), d.uniform(n)


@program()
def several_histograms(d: Data) -> Instance:
    n = d.size(60000)
    return lambda *columns: [jnp.bincount(x, length=1000) for x in columns], *(d.integers(1000, n) for _ in range(4))


@program()
def conjugate_transpose(d: Data) -> Instance:
    n = d.size(300, 2)
    return lambda z: z + z.T.conj(), (d.normal(n, n) + 1j * d.normal(n, n)).astype(np.complex64)


@program()
def power_of_two_transpose(d: Data) -> Instance:
    return lambda x: x.T, d.integers(999, 1024, 256 * d.size(1)).astype(np.int16)


@program("grad")
def embedding_rows(d: Data) -> Instance:
    return lambda table, i: table[i], d.normal(4000, 256), d.integers(4000, d.size(1000))


@program()
def append_rows(d: Data) -> Instance:
    n = d.size(1000)
    return lambda x, y: jnp.concatenate([x[1:], y], 0), d.normal(n, 300), d.normal(n, 300)


@program()
def replace_rows(d: Data) -> Instance:
    n = d.size(1000)
    return (
        lambda x, i, rows: x.at[i].set(rows),
        d.normal(n, 300),
        d.rng.permutation(n)[::2].astype(np.int32),
        d.normal(n // 2, 300),
    )


@program("grad")
def pooling_of_planes(d: Data) -> Instance:
    def run(x):
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3), (1, 2, 2), "SAME")

    return run, d.normal(d.size(32), 56, 56)


@program()
def power_iteration(d: Data) -> Instance:
    def step(v, a):
        w = a.T @ (a @ v)
        return w / jnp.linalg.norm(w)

    n = d.size(250, 2)
    return lambda a: lax.fori_loop(0, 20, lambda _, v: step(v, a), a[0]), d.uniform(n, n)


@program()
def sums_of_a_matrix(d: Data) -> Instance:
    n = d.size(700, 2)
    return lambda x: (x.sum(0), x.sum(1), x.max()), d.uniform(n, n)
