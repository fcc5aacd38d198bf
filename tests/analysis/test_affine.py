import itertools
import random

import numpy as np
import pytest

from hlo_tools.analysis.affine import Var, fixed, flattened, fresh_point, index_of, reshaped


def random_expression(rng, variables, depth):
    """An index, and a function that computes the same with plain integers."""
    if depth == 0:
        var = rng.choice(variables)
        return index_of(var), lambda values: values[var]
    (x, f), (y, g) = (random_expression(rng, variables, rng.randrange(depth)) for _ in range(2))
    n = rng.choice([1, 2, 3, 4, 6, 8, 12])
    return rng.choice(
        [
            (x * n + y, lambda values: f(values) * n + g(values)),
            (x - y - n, lambda values: f(values) - g(values) - n),
            ((x * 4 + y) // n, lambda values: (f(values) * 4 + g(values)) // n),
            ((x - y * 6) % n, lambda values: (f(values) - g(values) * 6) % n),
        ]
    )


@pytest.mark.parametrize("seed", range(8))
def test_simplifying_keeps_values_and_bounds(seed):
    rng = random.Random(seed)
    for _ in range(60):
        variables = [Var(rng.randint(1, 9)) for _ in range(2)]
        index, plain = random_expression(rng, variables, 5)
        for numbers in itertools.product(*(range(var.size) for var in variables)):
            values = dict(zip(variables, numbers, strict=True))
            assert index.low <= plain(values) <= index.high
            assert index.evaluate(values) == plain(values)


@pytest.mark.parametrize(("dims", "others"), [((6, 10), (4, 15)), ((24,), (2, 1, 3, 4)), ((3, 1, 35), (7, 5, 3, 1))])
def test_reshaping_there_and_back_cancels(dims, others):
    point, _ = fresh_point(dims)
    there = reshaped(point, dims, others)
    assert flattened(there, others) == flattened(point, dims)
    assert reshaped(there, others, dims) == point


def test_reshaping_follows_row_major_order():
    for position in np.ndindex(6, 10):
        point = reshaped(tuple(map(fixed, position)), (6, 10), (4, 3, 5))
        assert tuple(index.constant for index in point) == np.unravel_index(position[0] * 10 + position[1], (4, 3, 5))


def test_a_vector_that_stays_in_one_row_has_one_row_number():
    (step, lane), (_, lane_var) = fresh_point((32, 8))
    assert ((step * 8 + lane) // 64).stride(lane_var) == 0
    assert ((step * 8 + lane) % 64).stride(lane_var) == 1
    assert ((step * 8 + lane) // 12).stride(lane_var) is None
