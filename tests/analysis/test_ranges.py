"""The value-range analysis, against what the interpreter computes."""

import math

import numpy as np
import pytest

import hlo_tools
from hlo_tools.analysis.ranges import Range, value_range
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.module import Module
from tests.generators.bounded_chains import BoundedChain
from tests.passes.judging import argument

INF = math.inf


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("abs(x)", Range(0.0, INF, True)),
        ("negate(multiply(x, x))", Range(-INF, -0.0, True)),
        ("maximum(f32[] convert(s8[] convert(i)), f32[] constant(-0))", Range(-0.0, 127.0)),
        ("s32[] convert(clamp(f32[] constant(2.5), x, f32[] constant(9.5)))", Range(0, 9)),  # NaN becomes 0
        ("f16[] convert(i)", Range(-INF, INF)),
        ("ceil(f8e3m4[] constant(15.5))", Range(-INF, INF, True)),
        ("abs(i)", Range(-(2**31), 2**31 - 1)),
        ("abs(remainder(i, s32[] constant(-5)))", Range(0, 4)),
        ("shift-right-logical(i, s32[] constant(24))", Range(0, 255)),
        ("shift-right-arithmetic(i, s32[] constant(40))", Range(-1, 0)),
    ],
)
def test_range(expression, expected):
    text = f"HloModule m\nENTRY e {{ x = f32[] parameter(0)  i = s32[] parameter(1)  ROOT r = {expression} }}"
    assert repr(value_range(hlo_tools.parse(text).entry.root)) == repr(expected)


def check(seed):
    chain = BoundedChain(seed)
    entry = chain.module(steps=14).entry
    arrays = [x for x in entry if x.shape.is_array]
    module, rng = Module("all", chain.b.finish(chain.b.tuple_of(arrays))), np.random.default_rng(seed)
    results = hlo_tools.compile(module, "interpreter").run([argument(x.array, rng, True) for x in entry.parameters])
    for x, result in zip(arrays, results, strict=True):
        found = value_range(x)
        for value in Literal.from_array(result).values().ravel().tolist():
            own = Range(value, value)
            lies_within = Range(found.low, found.low).is_at_most(own) and own.is_at_most(Range(found.high, found.high))
            assert found.may_be_nan if value != value else lies_within, (x, found, value)


@pytest.mark.parametrize("seed", range(30))
def test_every_element_lies_in_its_range(seed):
    check(seed)
