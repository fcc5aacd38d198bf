"""Sound, time series and images."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tools.cliff_hunt.programs import Data, Instance, program


@program("grad", "vmap")
def biquad_filter(d: Data) -> Instance:
    def run(x, b, a):
        def step(z, x):
            y = b[0] * x + z[0]
            return jnp.stack([b[1] * x - a[0] * y + z[1], b[2] * x - a[1] * y]), y

        return lax.scan(step, jnp.zeros(2), x)[1]

    return run, d.normal(d.size(24000)), d.uniform(3), d.uniform(2, high=0.4)


@program("grad", "vmap")
def linear_recurrence(d: Data) -> Instance:
    def run(decay, x):
        return lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (decay, x))[1]

    n = d.size(400)
    return run, d.uniform(64, n), d.normal(64, n)


@program("grad", "vmap")
def fir_filter(d: Data) -> Instance:
    return lambda x, taps: jnp.convolve(x, taps, "same"), d.normal(d.size(16000)), d.normal(31)


@program("grad")
def spectrogram(d: Data) -> Instance:
    def run(x):
        frames = x[160 * jnp.arange((len(x) - 400) // 160)[:, None] + jnp.arange(400)]
        return jnp.log1p(jnp.abs(jnp.fft.rfft(frames * jnp.hanning(400))) ** 2)

    return run, d.normal(d.size(32000))


@program("vmap")
def median_filter(d: Data) -> Instance:
    def run(image):
        n, p = len(image), jnp.pad(image, 1, mode="edge")
        return jnp.median(jnp.stack([p[i : i + n, j : j + n] for i in range(3) for j in range(3)]), axis=0)

    n = d.size(64, 2)
    return run, d.normal(n, n)


@program("grad", "vmap")
def rolling_range(d: Data) -> Instance:
    def run(x):
        high = lax.reduce_window(x, -jnp.inf, lax.max, (50,), (1,), "SAME")
        return high - lax.reduce_window(x, 0.0, lax.add, (50,), (1,), "SAME") / 50

    return run, d.normal(d.size(16000))


@program("grad", "vmap")
def bilinear_warp(d: Data) -> Instance:
    def run(image, flow):
        points = list(jnp.indices(image.shape[:2]) + flow)
        return jax.vmap(lambda x: jax.scipy.ndimage.map_coordinates(x, points, 1), 2, 2)(image)

    n = d.size(140, 2)
    return run, d.uniform(n, n, 3), d.normal(2, n, n)


@program("vmap")
def histogram_equalisation(d: Data) -> Instance:
    def run(image):
        sums = jnp.cumsum(jnp.bincount(image.ravel(), length=256))
        return (sums * 255 // sums[-1]).astype(jnp.uint8)[image]

    n = d.size(400, 2)
    return run, d.integers(256, n, n).astype(np.uint8)


@program("grad", "vmap")
def haar_wavelets(d: Data) -> Instance:
    def run(x):
        details = []
        for _ in range(4):
            details.append(x[::2] - x[1::2])
            x = (x[::2] + x[1::2]) / 2
        for detail in reversed(details):
            kept = jnp.where(jnp.abs(detail) > 0.5, detail / 2, 0)
            x = jnp.zeros(2 * len(x)).at[::2].set(x + kept).at[1::2].set(x - kept)
        return x

    return run, d.normal(16 * d.size(10000))


@program("grad", "vmap")
def colour_grading(d: Data) -> Instance:
    def run(image, mixing):
        mixed = jnp.clip(image**2.2 @ mixing, 1e-3, 1)
        return (mixed / mixed.max(-1, keepdims=True)).transpose(2, 0, 1)

    n = d.size(200, 2)
    return run, d.uniform(n, n, 3, low=0.01), d.uniform(3, 3, high=0.33)


@program("grad")
def pyramid(d: Data) -> Instance:
    def run(image):
        n = len(image)
        half = jax.image.resize(image, (n // 2, n // 2, 3), "linear")
        return image - jax.image.resize(half, image.shape, "nearest")

    n = d.size(128, 2)
    return run, d.uniform(n, n, 3)


@program("vmap")
def non_maximum_suppression(d: Data) -> Instance:
    def run(corners, scores):
        low = corners[jnp.argsort(-scores)]
        overlap = jnp.prod(jnp.maximum(jnp.minimum(low[:, None], low) + 0.1 - jnp.maximum(low[:, None], low), 0), -1)

        def step(i, kept):
            return kept & ~(kept[i] & (overlap[i] > 0.005) & (jnp.arange(len(kept)) > i))

        return lax.fori_loop(0, len(low), step, jnp.ones(len(low), bool))

    n = d.size(400, 2)
    return run, d.integers(997, n, 2).astype(np.float32) / 997, d.uniform(n)


@program("grad", "vmap")
def beamformer(d: Data) -> Instance:
    def run(real, imaginary, angles):
        steering = jnp.exp(1j * jnp.pi * jnp.sin(angles)[:, None] * jnp.arange(8))
        beams = steering.conj() @ (real + 1j * imaginary)
        return jnp.mean(jnp.abs(beams) ** 2, 1), jnp.angle(beams[0, 1:] * beams[0, :-1].conj())

    n = d.size(4000)
    return run, d.normal(8, n), d.normal(8, n), d.normal(32)
