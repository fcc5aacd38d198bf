"""The passes over a launch's loop IR do what they can prove, and no more."""

import pytest

from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.backend.gpu.kernel import GridKernel
from hlo_tools.backend.gpu.nest.loop_nest import NestBuilder
from hlo_tools.backend.loop_ir import nodes
from hlo_tools.backend.loop_ir.nodes import FLOAT, I32, I64, Assign


def statements_of(body, blocks=1):
    kernel = GridKernel(GpuModel(), 1, 1)
    b = NestBuilder(kernel, 32)
    body(b)
    b.launch(blocks)
    return nodes.walk(kernel.launches[0].function.body)


def accesses_of(body):
    """The lanes of each load, and the negated lanes of each store."""
    return [
        x.result.lanes if isinstance(x, Assign) else -x.x.lanes
        for x in statements_of(body)
        if isinstance(x, nodes.Store) or (isinstance(x, Assign) and isinstance(x.op, nodes.Load))
    ]


@pytest.mark.parametrize(
    ("stride", "offsets", "lanes"),
    [
        (8, range(8), [4, 4]),
        (4, [3, 2, 1, 0], [4]),
        (6, range(4), [2, 2]),
        (5, range(4), [1, 1, 1, 1]),
        (4, range(1, 5), [1, 2, 1]),
        (4, [0, 1, 3], [2, 1]),
    ],
)
def test_accesses_merge_as_far_as_they_are_adjacent_and_aligned(stride, offsets, lanes):
    def copy(b):
        values = [b.load(b.offset(b.operand(0), b.thread * stride + n, FLOAT), FLOAT) for n in offsets]
        for n, x in zip(offsets, values, strict=True):
            b.store(b.offset(b.result(0), b.thread * stride + n, FLOAT), x)

    assert accesses_of(copy) == [*lanes, *(-n for n in lanes)]


@pytest.mark.parametrize("between", ["load", "store", "barrier"])
def test_nothing_moves_across_an_access_that_may_alias_it(between):
    def body(b):
        unknown = b.offset(b.result(0), b.thread, I32)
        actions = {"load": lambda: b.load(unknown, I32), "store": lambda: b.store(unknown, b.constant(I32, 7))}
        for n in range(2):
            b.store(b.offset(b.result(0), n, I32), b.load(b.offset(b.operand(0), n, I32), I32))
        for n in range(2):
            b.store(b.offset(b.result(0), n + 2, I32), b.constant(I32, n))
            actions.get(between, b.barrier)()

    assert set(accesses_of(body)) == {1, -1}


def test_loads_start_before_the_arithmetic_on_earlier_ones():
    def body(b):
        roots = [b.op("sqrt", b.load(b.offset(b.operand(0), b.thread + 32 * n, FLOAT), FLOAT)) for n in range(2)]
        b.store(b.result(0), roots[0] + roots[1])

    kinds = [type(x.op) for x in statements_of(body) if isinstance(x, Assign) and x.result.type == FLOAT]
    assert kinds[:4] == [nodes.Load, nodes.Load, nodes.Unary, nodes.Unary]


@pytest.mark.parametrize(("blocks", "types"), [(2**21, [I32, I32]), (2**21 + 1, [I64, I64])])
def test_indices_are_narrowed_only_where_they_fit(blocks, types):
    found = statements_of(lambda b: b.store(b.offset(b.result(0), b.block * 1024 + b.thread), b.thread), blocks)
    assert [x.result.type for x in found if isinstance(x, Assign) and isinstance(x.op, nodes.Binary)] == types
