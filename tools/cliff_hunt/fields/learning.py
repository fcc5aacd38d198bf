"""Small networks, losses, and reinforcement learning."""

import jax
import jax.numpy as jnp
from jax import lax

from tools.cliff_hunt.programs import Data, Instance, program


@program("grad", "vmap")
def small_recurrent_network(d: Data) -> Instance:
    def run(w, u, inputs):
        def step(h, x):
            reset, update = jnp.split(jax.nn.sigmoid(w[:32] @ h + u[:32] @ x), 2)
            h = update * h + (1 - update) * jnp.tanh(w[32:] @ (reset * h) + u[32:] @ x)
            return h, h.sum()

        return lax.scan(step, jnp.zeros(16), inputs)[1]

    return run, d.normal(48, 16, deviation=0.2), d.normal(48, 4), d.normal(d.size(800), 4)


@program("grad")
def physics_informed_network(d: Data) -> Instance:
    def run(first, second, last, points):
        def u(x):
            return jnp.tanh(jnp.tanh(x @ first) @ second) @ last

        return jax.vmap(lambda x: jnp.trace(jax.hessian(u)(x)))(points)

    return run, d.normal(2, 20), d.normal(20, 20, deviation=0.2), d.normal(20), d.normal(d.size(1000), 2)


@program("vmap")
def matrix_factorisation(d: Data) -> Instance:
    def run(users, items, pairs, ratings):
        def loss(tables, pairs, ratings):
            return jnp.mean((jnp.sum(tables[0][pairs[:, 0]] * tables[1][pairs[:, 1]], 1) - ratings) ** 2)

        def step(tables, batch):
            return jax.tree.map(lambda x, g: x - 0.1 * g, tables, jax.grad(loss)(tables, *batch)), None

        return lax.scan(step, (users, items), (pairs, ratings))[0]

    n = d.size(800)
    return run, d.normal(n, 16), d.normal(n, 16), d.integers(n, 30, 32, 2), d.normal(30, 32)


@program("grad", "vmap")
def advantages(d: Data) -> Instance:
    def run(rewards, values, done):
        def step(later, x):
            now = x[0] + 0.95 * x[1] * later
            return now, now

        errors = rewards[:-1] + 0.99 * ~done[:-1] * values[1:] - values[:-1]
        result = lax.scan(step, jnp.zeros(rewards.shape[1]), (errors, ~done[:-1]), reverse=True)[1]
        return (result - result.mean()) / result.std() + values[:-1]

    n = d.size(8000)
    return run, d.normal(n, 12), d.normal(n, 12), d.uniform(n, 12) < 0.05


@program("vmap")
def tabular_q_learning(d: Data) -> Instance:
    def run(q, states, actions, rewards):
        def step(q, x):
            state, action, reward, following = x
            return q.at[state, action].add(0.1 * (reward + 0.9 * q[following].max() - q[state, action])), None

        return lax.scan(step, q, (states[:-1], actions, rewards, states[1:]))[0]

    n = d.size(16000)
    return run, d.normal(500, 6), d.integers(500, n + 1), d.integers(6, n), d.normal(n)


@program("vmap")
def grid_world(d: Data) -> Instance:
    def run(grid, actions):
        def step(state, action):
            grid, at = state
            moves = [lambda at, move=move: at + jnp.array(move) for move in ((0, 1), (1, 0), (0, -1), (-1, 0))]
            at = jnp.clip(lax.switch(action, moves, at), 0, 15)
            grid = lax.cond(grid[at[0], at[1]] == 1, lambda: grid.at[at[0], at[1]].set(0), lambda: grid)
            return (grid, at), lax.dynamic_slice(jnp.pad(grid, 1), at, (3, 3))

        return lax.scan(step, (grid, jnp.array([8, 8])), actions)[1]

    return run, d.integers(3, 16, 16), d.integers(4, d.size(3200))


@program("grad", "vmap")
def alignment_loss(d: Data) -> Instance:
    def run(logits, labels):
        def step(alpha, row):
            p = jnp.pad(alpha, (2, 0), constant_values=-1e4)
            return jnp.logaddexp(jnp.logaddexp(p[2:], p[1:-1]), p[:-2]) + row[labels], None

        start = jnp.full(len(labels), -1e4).at[0].set(0)
        return lax.scan(step, start, jax.nn.log_softmax(logits))[0][-1]

    return run, d.normal(d.size(400), 30), d.integers(30, 41)


@program("grad")
def expert_routing(d: Data) -> Instance:
    def run(x, router, gains):
        weights, experts = lax.top_k(jax.nn.softmax(x[:, :8] * router), 2)
        order = jnp.argsort(experts.ravel())
        routed = jnp.tanh(x[order // 2] * gains[experts.ravel()[order]])
        return jnp.sum(routed[jnp.argsort(order)].reshape(len(x), 2, -1) * weights[..., None], 1)

    return run, d.normal(d.size(1000), 64), d.normal(8), d.normal(8, 64)


@program("vmap", tolerance=0.05)
def beam_search(d: Data) -> Instance:
    steps = d.size(80)

    def run(bigrams):
        def step(t, state):
            tokens, scores = state
            scores, best = lax.top_k((scores[:, None] + bigrams[tokens[:, t - 1]]).ravel(), 5)
            return tokens[best // 100].at[:, t].set(best % 100), scores

        return lax.fori_loop(1, steps, step, (jnp.zeros((5, steps), int), -jnp.arange(5.0)))

    return run, d.normal(100, 100)
