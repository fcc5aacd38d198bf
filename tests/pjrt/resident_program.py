"""A training loop under the plugin on cuda-sim. It prints what went between host and device, and the results."""

import json
from collections import Counter

import jax
import numpy as np

from hlo_tools.runtime.cuda.simulator import Simulator

moved = Counter()


def count(name):
    method = getattr(Simulator, name)
    setattr(Simulator, name, lambda *arguments: (moved.update([name]), method(*arguments))[1])


def step(weights, x):
    w, b = weights
    error = x * w + b - 1
    return (w - 0.125 * error * x, b - 0.125 * error), (error * error).sum()


for name in ("upload", "download", "copy", "synchronize"):
    count(name)
report = {}
for donated in ((), (0,)):
    train, (weights, x) = (
        jax.jit(step, donate_argnums=donated),
        jax.device_put((tuple(np.zeros((2, 8), "f")), np.ones(8, "f"))),
    )
    weights, loss = train(weights, x)
    first, address = weights[0], weights[0].unsafe_buffer_pointer()
    moved.clear()
    for _ in range(3):
        weights, loss = train(weights, x)
    in_loop, is_in_place = dict(moved), weights[0].unsafe_buffer_pointer() == address
    report[len(donated)] = [in_loop, is_in_place, first.is_deleted(), float(loss), moved["download"]]
print(json.dumps(report))
