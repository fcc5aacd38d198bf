"""Loops that change a few elements of a large array at a time: queues, heaps, tables and buffers."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from tools.cliff_hunt.programs import Data, Instance, program


@program("vmap")
def fisher_yates(d: Data) -> Instance:
    def run(x, picks):
        def swap(i, x):
            j = picks[i] % (i + 1)
            return x.at[i].set(x[j]).at[j].set(x[i])

        return lax.fori_loop(0, len(x), swap, x)

    n = d.size(4000)
    return run, d.normal(n), d.integers(10**9, n)


@program()
def binary_heap(d: Data) -> Instance:
    def push(n, heap):
        def is_smaller(state):
            heap, i = state
            return (i > 0) & (heap[i] < heap[(i - 1) // 2])

        def rise(state):
            heap, i = state
            pair = jnp.array([i, (i - 1) // 2])
            return heap.at[pair].set(heap[pair[::-1]]), pair[1]

        return lax.while_loop(is_smaller, rise, (heap, n))[0]

    return lambda x: lax.fori_loop(1, len(x), push, x), d.normal(d.size(3000))


@program()
def breadth_first_queue(d: Data) -> Instance:
    def run(neighbours):
        def expand(state):
            depth, queue, head, tail = state
            u = queue[head]

            def visit(k, inner):
                depth, queue, tail = inner
                v = neighbours[u, k]

                def enqueue():
                    return depth.at[v].set(depth[u] + 1), queue.at[tail].set(v), tail + 1

                return lax.cond(depth[v] < 0, enqueue, lambda: inner)

            depth, queue, tail = lax.fori_loop(0, 4, visit, (depth, queue, tail))
            return depth, queue, head + 1, tail

        start = jnp.full(len(neighbours), -1).at[0].set(0), jnp.zeros(len(neighbours), int), 0, 1
        return lax.while_loop(lambda state: state[2] < state[3], expand, start)[0]

    n = d.size(1500)
    return run, d.integers(n, n, 4)


@program("vmap")
def time_warping_table(d: Data) -> Instance:
    def run(a, b):
        def cell(i, j, t):
            best = jnp.min(jnp.array([t[i, j], t[i + 1, j], t[i, j + 1]]))
            return t.at[i + 1, j + 1].set(best + jnp.abs(a[i] - b[j]))

        table = jnp.full((len(a) + 1, len(b) + 1), 1e9).at[0, 0].set(0)
        return lax.fori_loop(0, len(a), lambda i, t: lax.fori_loop(0, len(b), lambda j, t: cell(i, j, t), t), table)

    n = d.size(80, 2)
    return run, d.normal(n), d.normal(n)


@program("grad")
def gauss_seidel_rows(d: Data) -> Instance:
    def row(i, u):
        return u.at[i, 1:-1].set(0.25 * (u[i - 1, 1:-1] + u[i + 1, 1:-1] + u[i, :-2] + u[i, 2:]))

    n = d.size(200, 2)
    return lambda u: lax.fori_loop(1, len(u) - 1, row, u), d.normal(n, n)


@program("grad", "vmap")
def delay_line(d: Data) -> Instance:
    def run(line, x):
        def step(state, x):
            line, i = state
            y = x + 0.45 * (line[i] + line[(i + 1) % len(line)])
            return (line.at[i].set(y), (i + 1) % len(line)), line[i]

        return lax.scan(step, (line, 0), x)[1]

    return run, d.normal(2000), d.normal(d.size(4000))


@program()
def sum_tree(d: Data) -> Instance:
    def run(leaves, priorities):
        def update(tree, x):
            def up(_, state):
                tree, i = state
                return tree.at[i // 2].set(tree[i] + tree[i ^ 1]), i // 2

            tree, _ = lax.fori_loop(0, 12, up, (tree.at[4096 + x[0]].set(x[1]), 4096 + x[0]))
            return tree, tree[1]

        return lax.scan(update, jnp.zeros(8192), (leaves, priorities))

    n = d.size(1500)
    return run, d.integers(4096, n), d.uniform(n)


@program()
def single_spin_flips(d: Data) -> Instance:
    def run(spins, sites, draws):
        def flip(s, x):
            (i, j), draw = x
            field = s[i - 1, j] + s[(i + 1) % 64, j] + s[i, j - 1] + s[i, (j + 1) % 64]
            change = 2 * s[i, j] * field
            return lax.cond(change < draw, lambda: s.at[i, j].multiply(-1), lambda: s), change

        return lax.scan(flip, spins, (sites, draws))

    n = d.size(4000)
    return run, 2 * d.integers(2, 64, 64) - 1, d.integers(64, n, 2), d.integers(6, n)


@program()
def sampled_trajectory(d: Data) -> Instance:
    steps = d.size(4000)

    def run(x):
        def step(i, state):
            x, saved = state
            x = 0.99 * x + 0.1 * jnp.sin(x[::-1])
            return x, lax.cond(i % 10 == 0, lambda: saved.at[i // 10].set(x), lambda: saved)

        return lax.fori_loop(0, steps, step, (x, jnp.zeros((steps // 10, len(x)))))[1]

    return run, d.normal(6)


@program()
def stack_machine(d: Data) -> Instance:
    def run(code, operands):
        def execute(state, x):
            stack, top = state
            operations = [
                lambda: (stack.at[top + 1].set(x[1]), top + 1),
                lambda: (stack.at[top - 1].add(stack[top]), top - 1),
                lambda: (stack.at[top].set(stack[top - 1]).at[top - 1].set(stack[top]), top),
            ]
            return lax.switch(x[0], operations), None

        return lax.scan(execute, (jnp.zeros(2048, int), 1024), (code, operands))[0]

    n = d.size(3000)
    return run, d.integers(3, n), d.integers(100, n)


@program()
def replay_buffer(d: Data) -> Instance:
    def run(memory, rows, picks):
        def step(memory, x):
            i, row, picks = x
            batch = memory[picks]
            return memory.at[i % len(memory)].set(row + 0.1 * batch[0]), batch.mean()

        return lax.scan(step, memory, (jnp.arange(len(rows)), rows, picks))

    n = d.size(400)
    return run, d.normal(5000, 24), d.normal(n, 24), d.integers(5000, n, 32)


@program()
def hand_written_cholesky(d: Data) -> Instance:
    def run(a):
        def column(j, low):
            rest = a[:, j] - low @ low[j]
            return low.at[:, j].set(jnp.where(jnp.arange(len(a)) >= j, rest / jnp.sqrt(rest[j]), 0))

        return lax.fori_loop(0, len(a), column, jnp.zeros_like(a))

    n = d.size(140, 3)
    return run, d.uniform(n, n) + n * np.eye(n, dtype=np.float32)


@program()
def two_way_smoothing(d: Data) -> Instance:
    def step(level, x):
        level += 0.1 * (x - level)
        return level, level

    return lambda x: lax.scan(step, 0.0, x)[1] + lax.scan(step, 0.0, x, reverse=True)[1], d.normal(d.size(50000))


@program()
def running_extremes(d: Data) -> Instance:
    def step(state, x):
        high, low = jnp.maximum(0.999 * state[0], x), jnp.minimum(0.999 * state[1], x)
        return (high, low), jnp.clip(x, 0.5 * low, 0.5 * high)

    return lambda x: lax.scan(step, (0.0, 0.0), x)[1], d.normal(d.size(50000))


@program("f64")
def pendulum(d: Data) -> Instance:
    steps = d.size(10000)

    def step(_, state):
        speed = state[1] - 1e-4 * jnp.sin(state[0]) * jnp.exp(-state[0]) * (2 + state[0]) ** 0.3
        return state[0] + 1e-4 * speed, speed

    return lambda angle: lax.fori_loop(0, steps, step, (angle, 0.0)), d.uniform(low=0.5)


@program()
def insertion_sort(d: Data) -> Instance:
    def insert(i, x):
        def shift(state):
            return state[0].at[state[1]].set(state[0][state[1] - 1]), state[1] - 1

        key = x[i]
        x, j = lax.while_loop(lambda state: (state[1] > 0) & (state[0][state[1] - 1] > key), shift, (x, i))
        return x.at[j].set(key)

    return lambda x: lax.fori_loop(1, len(x), insert, x), d.normal(d.size(400, 2))
