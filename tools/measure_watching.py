"""What `hlo-watch --nan` adds to the time of a training step: Adam on a perceptron, with the state donated.

Watched and unwatched processes alternate, and the quickest of each kind counts. The exit status is 1 if watching takes
more than 1.25 times the wall-clock time.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import time
from typing import Any

_LIMIT = 1.25
_ROUNDS, _WARM_UP_STEPS, _STEPS = 2, 5, 300
_MODELS = {  # layers, width, batch and type
    "usual": (4, 512, 320, "float32"),
    "large state": (6, 1024, 4, "float32"),
    "many arrays": (48, 96, 256, "float32"),
    "bfloat16": (4, 512, 128, "bfloat16"),
}
_WATCH = [sys.executable, "-m", "hlo_tools.cli.hlo_watch", "--nan", "--"]


def train(layers: int, width: int, batch: int, dtype: str) -> tuple[float, float]:
    """The mean wall-clock and CPU seconds of a step. Only the last step is waited for."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    def loss(params: Any, x: Any) -> Any:
        y = x
        for weights, bias in params:
            y = jnp.tanh(y @ weights + bias)
        return jnp.mean((y - x) ** 2)

    def step(state: Any, x: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(state[0], x)
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state[1], grads)
        squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, state[2], grads)
        params = jax.tree.map(lambda p, m, v: p - 1e-5 * m / (jnp.sqrt(v) + 1e-8), state[0], means, squares)
        return (params, means, squares), value

    random, jitted = np.random.default_rng(0), jax.jit(step, donate_argnums=0)
    params = [(random.normal(size=(width, width)) / width**0.5, np.zeros(width)) for _ in range(layers)]
    state = tuple(jax.tree.map(lambda x, s=scale: jnp.array(x * s, dtype), params) for scale in (1, 0, 0))
    batches = random.normal(size=(8, batch, width)).astype(jnp.dtype(dtype))
    for steps in (_WARM_UP_STEPS, _STEPS):
        wall, cpu = time.perf_counter(), time.process_time()
        for i in range(steps):
            state, _ = jitted(state, batches[i % len(batches)])
        jax.block_until_ready(state)
    return (time.perf_counter() - wall) / _STEPS, (time.process_time() - cpu) / _STEPS


def _measured(prefix: list[str], model: str) -> list[float]:
    done = subprocess.run([*prefix, sys.executable, __file__, "train", model], capture_output=True, check=True)
    return list(json.loads(done.stdout))


def main() -> int:
    if sys.argv[1:2] == ["train"]:
        print(json.dumps(train(*_MODELS[sys.argv[2]])))
        return 0
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"some of: {', '.join(_MODELS)}")
    worst = 0.0
    for model in parser.parse_args().models or _MODELS:
        rounds = [[*_measured([], model), *_measured(_WATCH, model)] for _ in range(_ROUNDS)]
        wall, cpu, watched_wall, watched_cpu = map(min, zip(*rounds, strict=True))
        worst = max(worst, watched_wall / wall)
        print(
            f"{model:12} {wall * 1000:6.1f} ms a step, {watched_wall / wall:.2f} times that when watched; "
            f"{cpu * 1000:6.1f} ms of CPU time, {watched_cpu / cpu:.2f} times that",
            flush=True,
        )
    return int(worst > _LIMIT)


if __name__ == "__main__":
    sys.exit(main())
