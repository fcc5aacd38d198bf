"""Graphs, and dynamic programming on sequences."""

import jax
import jax.numpy as jnp
from jax import lax

from tools.cliff_hunt.programs import Data, Instance, program


@program("grad", "vmap")
def pagerank(d: Data) -> Instance:
    n = d.size(2000)

    def run(weights, sources, targets):
        share = weights / jax.ops.segment_sum(weights, sources, n)[sources]

        def step(_, rank):
            return 0.15 + 0.85 * jax.ops.segment_sum(rank[sources] * share, targets, n)

        return lax.fori_loop(0, 10, step, jnp.ones(n))

    return run, d.uniform(10 * n, low=0.1), d.integers(n, 10 * n), d.integers(n, 10 * n)


@program("vmap")
def connected_components(d: Data) -> Instance:
    n = d.size(8000)

    def run(edges):
        def step(state):
            labels, _ = state
            new = labels.at[edges[:, 0]].min(labels[edges[:, 1]]).at[edges[:, 1]].min(labels[edges[:, 0]])
            return new[new], jnp.any(new != labels)

        return lax.while_loop(lambda state: state[1], step, (jnp.arange(n), True))[0]

    return run, d.integers(n, 2 * n, 2)


@program("grad", "vmap")
def floyd_warshall(d: Data) -> Instance:
    def run(w):
        return lax.fori_loop(0, len(w), lambda k, w: jnp.minimum(w, w[:, k, None] + w[k]), w)

    n = d.size(90, 3)
    return run, d.uniform(n, n)


@program("vmap")
def dijkstra(d: Data) -> Instance:
    def run(w):
        def visit(_, state):
            distance, done = state
            u = jnp.argmin(jnp.where(done, jnp.inf, distance))
            return jnp.minimum(distance, distance[u] + w[u]), done.at[u].set(True)

        return lax.fori_loop(0, len(w), visit, (w[0], jnp.zeros(len(w), bool)))[0]

    n = d.size(400, 2)
    return run, d.uniform(n, n)


@program("grad", "vmap")
def graph_attention(d: Data) -> Instance:
    def run(h, a, sources, targets):
        scores = jax.nn.leaky_relu(jnp.sum(jnp.concatenate([h[sources], h[targets]], -1) * a, -1))
        e = jnp.exp(scores - jax.ops.segment_max(scores, targets, len(h))[targets])
        weights = e / jax.ops.segment_sum(e, targets, len(h))[targets]
        return jax.ops.segment_sum(weights[..., None] * h[sources], targets, len(h))

    n = d.size(800)
    return run, d.normal(n, 4, 8), d.normal(4, 16), d.integers(n, 8 * n), d.integers(n, 8 * n)


@program("vmap")
def union_find(d: Data) -> Instance:
    def run(edges):
        def find(parent, x):
            return lax.while_loop(lambda x: parent[x] != x, lambda x: parent[x], x)

        def unite(parent, edge):
            a, b = find(parent, edge[0]), find(parent, edge[1])
            return parent.at[jnp.maximum(a, b)].set(jnp.minimum(a, b)), a != b

        return lax.scan(unite, jnp.arange(len(edges)), edges)

    n = d.size(4000)
    return run, d.integers(n, n, 2)


@program("vmap")
def viterbi(d: Data) -> Instance:
    def run(transitions, emissions, symbols):
        def forward(score, symbol):
            options = score[:, None] + transitions
            return options.max(0) + emissions[:, symbol], options.argmax(0)

        score, choices = lax.scan(forward, jnp.zeros(len(transitions)), symbols)
        return lax.scan(lambda state, choice: (choice[state], state), score.argmax(), choices, reverse=True)[1]

    return run, d.normal(24, 24), d.normal(24, 50), d.integers(50, d.size(800))


@program("grad", "vmap", "f64")
def hidden_markov_forward(d: Data) -> Instance:
    def run(transitions, likelihoods):
        def step(alpha, likelihood):
            return jax.nn.logsumexp(alpha[:, None] + transitions, 0) + likelihood, None

        return jax.nn.logsumexp(lax.scan(step, likelihoods[0], likelihoods[1:])[0])

    return run, d.normal(6, 6) - 2, d.normal(d.size(1600), 6)


@program("vmap")
def edit_distance(d: Data) -> Instance:
    def run(a, b):
        def row(above, symbol):
            def cell(left, inputs):
                new = jnp.minimum(jnp.minimum(left, inputs[0]) + 1, inputs[1])
                return new, new

            _, rest = lax.scan(cell, above[0] + 1, (above[1:], above[:-1] + (b != symbol)))
            return jnp.concatenate([above[:1] + 1, rest]), None

        return lax.scan(row, jnp.arange(len(b) + 1), a)[0]

    n = d.size(300, 2)
    return run, d.integers(4, n), d.integers(4, n)


@program("grad", "vmap")
def knapsack(d: Data) -> Instance:
    capacity = d.size(4000)

    def run(values, weights):
        def add(best, item):
            taken = jnp.where(jnp.arange(capacity) >= item[1], jnp.roll(best, item[1]) + item[0], 0)
            return jnp.maximum(best, taken), None

        return lax.scan(add, jnp.zeros(capacity), (values, weights))[0]

    return run, d.uniform(100), d.integers(capacity // 10, 100) + 1


@program("grad", "vmap")
def value_iteration(d: Data) -> Instance:
    def run(rewards, chances, successors):
        def step(_, v):
            return jnp.max(rewards + 0.3 * jnp.sum(chances * v[successors], -1), -1)

        return lax.fori_loop(0, 20, step, jnp.zeros(len(rewards)))

    n = d.size(1200)
    return run, d.normal(n, 4), d.uniform(n, 4, 3), d.integers(n, n, 4, 3)
