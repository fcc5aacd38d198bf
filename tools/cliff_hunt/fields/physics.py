"""Particles, fields, rigid bodies, rays and qubits."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tools.cliff_hunt.programs import Data, Instance, program


@program("grad", "vmap", "f64")
def gravity(d: Data) -> Instance:
    def run(x, v, mass):
        def step(state, _):
            x, v = state
            offsets = x[None] - x[:, None]
            v += 1e-3 * jnp.sum(mass[:, None] * offsets / (jnp.sum(offsets**2, -1, keepdims=True) + 0.1) ** 1.5, 1)
            return (x + 1e-3 * v, v), None

        return lax.scan(step, (x, v), length=4)[0]

    n = d.size(160, 2)
    return run, d.normal(n, 3), d.normal(n, 3), d.uniform(n)


@program("grad", "vmap")
def neighbour_list_energy(d: Data) -> Instance:
    def run(x, neighbours):
        offsets = (x[:, None] - x[neighbours] + 5) % 10 - 5
        r = jnp.sqrt(jnp.sum(offsets**2, -1) + 1)
        return jnp.sum(jnp.where(r < 5, r**-12 - r**-6, 0), 1)

    n = d.size(1200)
    return run, d.uniform(n, 3, high=10), d.integers(n, n, 30)


@program("grad", "vmap")
def lattice_boltzmann(d: Data) -> Instance:
    directions = np.array([(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1)])
    weights = (4 / 9 / 4.0 ** np.abs(directions).sum(1)).astype(np.float32)

    def step(f, _):
        density = f.sum(-1, keepdims=True)
        u = f @ directions / density
        along = 3 * u @ directions.T
        f += 0.8 * (density * weights * (1 + along + along**2 / 2 - 1.5 * jnp.sum(u**2, -1, keepdims=True)) - f)
        for i, shift in enumerate(directions):
            f = f.at[:, :, i].set(jnp.roll(f[:, :, i], shift, (0, 1)))
        return f, None

    n = d.size(48, 2)
    return lambda f: lax.scan(step, f, length=5)[0], d.uniform(n, n, 9, low=0.9) * weights


@program("grad")
def wave_with_receivers(d: Data) -> Instance:
    def run(speed, source):
        def step(state, pulse):
            u, old = state
            laplacian = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in range(3)) - 6 * u
            new = (2 * u - old + speed * laplacian).at[5, 5, 5].add(pulse)
            return (new.at[0].set(0).at[:, :, -1].set(0), u), new[2, ::4, 3]

        return lax.scan(step, (jnp.zeros_like(speed),) * 2, source)[1]

    n = d.size(24, 3)
    return run, d.uniform(n, n, n, low=0.1, high=0.3), d.normal(20)


@program("grad", "vmap", "f64")
def particle_in_cell(d: Data) -> Instance:
    def run(x, v):
        cell = jnp.floor(x).astype(int)
        part, grid = x - cell, jnp.zeros((32, 32, 2))
        for i, j in np.ndindex(2, 2):
            weight = jnp.abs(1 - i - part[:, 0]) * jnp.abs(1 - j - part[:, 1])
            grid = grid.at[cell[:, 0] + i, cell[:, 1] + j].add(weight[:, None] * v)
        return v + grid[cell[:, 0], cell[:, 1]]

    n = d.size(12000)
    return run, d.uniform(n, 2, high=31), d.normal(n, 2)


@program("grad", "vmap")
def mesh_normals(d: Data) -> Instance:
    def run(vertices, faces):
        a, b, c = vertices[faces].transpose(1, 0, 2)
        normals = jnp.ones_like(vertices).at[faces].add(jnp.cross(b - a, c - a)[:, None])
        return vertices + normals / jnp.linalg.norm(normals, axis=1, keepdims=True)

    n = d.size(6000)
    return run, d.normal(n, 3, deviation=0.3), d.integers(n, 2 * n, 3)


@program("grad", "vmap")
def kinematic_chain(d: Data) -> Instance:
    def link(pose, angle):
        c, s = jnp.cos(angle), jnp.sin(angle)
        pose = pose @ jnp.array([[c, 0, s, c], [s, 0, -c, s], [0, 1, 0, 0.1], [0, 0, 0, 1]])
        return pose, pose[:3, 3]

    return lambda angles: lax.scan(link, jnp.eye(4), angles)[1], d.normal(d.size(4000))


@program("grad")
def finite_elements(d: Data) -> Instance:
    def energy(gradients, displacements):
        f = jnp.eye(3) + displacements.T @ gradients
        return jnp.trace(f.T @ f) - 2 * jnp.log(jnp.linalg.det(f))

    n = d.size(4000)
    arguments = d.normal(n, 3, deviation=0.03), d.normal(n, 4, 3), d.integers(n, n, 4)
    return lambda u, gradients, cells: jax.vmap(energy)(gradients, u[cells]), *arguments


@program("grad", tolerance=0.02)
def ray_spheres(d: Data) -> Instance:
    def shade(ray, centres, colours):
        ray /= jnp.linalg.norm(ray)
        along = centres @ ray
        gap = along**2 - jnp.sum(centres**2, 1) + 1
        t = jnp.where((gap > 0.01) & (along > 0), along - jnp.sqrt(jnp.maximum(gap, 0.01)), 100)
        i = jnp.argmin(t)
        return jnp.where(t[i] < 100, colours[i] * jnp.dot(t[i] * ray - centres[i], -ray), 0)

    return jax.vmap(shade, (0, None, None)), d.normal(d.size(10000), 3), d.normal(12, 3, deviation=3), d.uniform(12, 3)


@program("grad")
def volume_rendering(d: Data) -> Instance:
    def run(density, colour):
        opacity = 1 - jnp.exp(-0.1 * jax.nn.softplus(density))
        visible = jnp.cumprod(jnp.concatenate([jnp.ones((len(density), 1)), 1 - opacity[:, :-1]], 1), 1)
        return jnp.sum((opacity * visible)[..., None] * jax.nn.sigmoid(colour), 1)

    n = d.size(800)
    return run, d.normal(n, 64), d.normal(n, 64, 3)


@program("grad", "vmap")
def quantum_circuit(d: Data) -> Instance:
    def run(angles, states):
        psi = states.astype(jnp.complex64).reshape(-1, *[2] * len(angles))
        for qubit, angle in enumerate(angles, 1):
            c, s = jnp.cos(angle), -1j * jnp.sin(angle)
            psi = jnp.moveaxis(jnp.tensordot(jnp.array([[c, s], [s, c]]), psi, (1, qubit)), 0, qubit)
        return jnp.sum(jnp.abs(psi[:, 0]) ** 2, range(2, len(angles)))

    return run, d.normal(8), d.normal(d.size(64), 256)


@program(tolerance=0.05)
def mandelbrot(d: Data) -> Instance:
    def escape_time(x, y):
        def step(state):
            return state[0] + 1, state[1] ** 2 + x + 1j * y

        return lax.while_loop(lambda state: (state[0] < 30) & (jnp.abs(state[1]) < 2), step, (0, 0j))[0]

    n = d.size(80, 2)
    return jax.vmap(jax.vmap(escape_time, (0, None)), (None, 0)), d.uniform(n, low=-2), d.uniform(n, low=-1)


@program("f64")
def driven_oscillator(d: Data) -> Instance:
    steps = d.size(10000)

    def step(i, state):
        speed = 0.99 * state[1] + 0.01 * (jnp.cos(1e-3 * i) / 2 - jnp.sin(state[0]))
        return state[0] + 0.01 * speed, speed

    return lambda angle: lax.fori_loop(0, steps, step, (angle, angle)), d.uniform()


@program("f64")
def gompertz_growth(d: Data) -> Instance:
    def step(size, capacity):
        size += 0.1 * size * jnp.log(capacity / size)
        return size, size

    return lambda capacity: lax.scan(step, capacity[0], capacity)[1], d.uniform(d.size(10000), low=1, high=2)
