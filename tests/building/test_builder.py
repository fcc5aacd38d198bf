"""The public builder, and the view of the graph that plug-ins have."""

import operator
import re

import numpy as np
import pytest

import hlo_tools
from hlo_tools import Builder, HloError
from hlo_tools.building.builder import front_for
from hlo_tools.ir.attribute_text import attribute_texts
from hlo_tools.ir.op import OPCODES
from hlo_tools.passes.rewriting import Rules
from tools.list_operations import example

X = np.float32([[1, -2, 3], [4, 5, -6]])
N = np.int32([7, 1, 12])


def module_of(function, *arrays):
    b = Builder()
    return b.build(function(b, *(b.parameter(b.op("copy", x).shape) for x in arrays)))


def run(module, *arrays):
    reread = hlo_tools.parse(module.to_text())
    return [x.tolist() for x in hlo_tools.compile(reread, "interpreter").run(list(arrays))]


def results(function, *arrays):
    return run(module_of(function, *arrays), *arrays)


@pytest.mark.parametrize("opcode", OPCODES)
def test_every_operation_is_rebuilt_from_its_public_view(opcode):
    old, b = example(opcode), Builder()
    operands = [b.parameter(str(x.shape)) for x in old.operands]
    new = b.op(old.opcode, *operands, shape=old.shape, **old.attributes)
    assert (type(new.op), attribute_texts(new.op), new.shape) == (type(old.op), attribute_texts(old.op), old.shape)
    try:
        inferred = b.op(old.opcode, *operands, **old.attributes).shape
    except HloError as error:
        assert "cannot be inferred" in error.message and opcode in FREE_RESULTS
    else:
        assert inferred is old.shape.without_layout() or opcode in PARTLY_FREE_RESULTS


PARTLY_FREE_RESULTS = {"dot", "dot-general", "ragged-dot", "scaled-dot", "convolution"}
PARTLY_FREE_RESULTS |= {"async-start", "collective-permute-start"}
FREE_RESULTS = {"parameter", "iota", "broadcast", "reshape", "dynamic-reshape", "rng", "rng-bit-generator", "recv"}
FREE_RESULTS |= {"infeed", "custom-call", "convert", "stochastic-convert", "bitcast", "bitcast-convert"}
FREE_RESULTS |= {"all-gather", "all-gather-start", "reduce-scatter"}  # unless the groups are listed


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "mod", "and_", "or_", "xor", "lshift", "rshift", "lt", "le", "gt", "ge"]
)
def test_operators_take_numbers_and_arrays_on_either_side(name):
    apply, other = getattr(operator, name), np.int32([3, 1, 2])
    pairs = lambda n: (apply(n, 2), apply(2, n), apply(other, n), apply(np.int64(2), n))  # noqa: E731
    assert results(lambda b, n: pairs(n), N) == [x.tolist() for x in pairs(N)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: -x / 4 + abs(x) ** 2,
        lambda x: x @ x[0] + x[:, 0] @ x[:, :2],
        lambda x: X.T @ x,
        lambda x: x[-1, ::2],
        lambda x: x[5:, 2:1],
        lambda x: x[:, :1] * x[:1],
        lambda x: ~(x > 0) | (x > 4),
    ],
)
def test_expressions_agree_with_numpy(function):
    assert results(lambda b, x: function(x), X) == [function(X).tolist()]


def test_the_right_shift_follows_the_sign_of_the_type():
    assert results(lambda b, s, u: (s >> 1, u >> 1), np.int8([-2]), np.uint8([254])) == [[-1], [127]]


def test_broadcasting_agrees_with_numpy_on_aligned_operands():
    rng = np.random.default_rng(0)
    for _ in range(60):
        dims = rng.integers(0, 4, rng.integers(1, 4))
        matched = [d for d in range(len(dims)) if rng.random() < 0.6]
        high = rng.integers(9, size=[n if rng.random() < 0.6 else 1 for n in dims])
        aligned = rng.integers(9, size=[n if d in matched and rng.random() < 0.6 else 1 for d, n in enumerate(dims)])
        low, b = aligned.reshape([aligned.shape[d] for d in matched]), Builder()
        both = tuple(b.op("subtract", *pair, broadcast_dimensions=matched) for pair in ((high, low), (low, high)))
        assert run(b.build(both)) == [(high - aligned).tolist(), (aligned - high).tolist()]


def test_functions_become_callees_with_inferred_parameters():
    def larger(b, x, i, y, j):
        return b.op("maximum", x, y), b.op("select", x >= y, i, j)

    def build(b, x, n):
        columns = b.op("iota", shape="s32[2,3]", iota_dimension=1)
        branches = [lambda b, v: v[0], lambda b, v: b.op("convert", v[0, 1], shape="s32")]
        return (
            b.op("reduce", x, columns, -np.inf, 0, dimensions=1, to_apply=larger)[1],
            b.op("sort", n, x[0], dimensions=0, to_apply=lambda b, p, q, *_: p < q)[1],
            b.op("while", (0, n), condition=lambda b, s: s[0] < 3, body=lambda b, s: (s[0] + 1, s[1] * 2))[1],
            b.op("conditional", n[0] < 0, n, x, branch_computations=branches),
            b.op("scan", n, 0, dimensions=0, num_carries=1, to_apply=lambda b, v, c: (c + v, c + v))[0],
            b.op("map", n, dimensions=0, to_apply=lambda b, v: v > 2),
            b.op("reduce_window", n, 0, window="{size=2}", to_apply=lambda b, p, q: p + q),
        )

    assert results(build, X, N) == [[2, 1], [-2, 1, 3], [56, 8, 96], -2, [7, 8, 20], [True, False, True], [8, 13]]


def test_the_builder_shows_the_opcodes_and_nothing_internal():
    shown = {name.rstrip("_").replace("_", "-") for name in dir(Builder()) if not name.startswith("_")}
    assert shown == {*OPCODES, "op", "finish", "build"}
    assert "dimensions=" in Builder.reduce.__doc__ and not hasattr(Builder(), "emit")


def test_a_dot_without_dimensions_is_a_matrix_product():
    def build(b, x):
        return b.dot(x, b.transpose(x, dimensions=[1, 0])), b.dot(x[0], x[1], lhs_contracting_dims=[])

    assert results(build, X) == [(X @ X.T).tolist(), np.outer(*X).tolist()]


def test_what_xla_builder_works_out_may_be_left_out():
    def build(b, n):
        image = b.reshape(n, shape=[1, 3, 1])
        return (
            b.reshape(b.convolution(image, np.int32([[[1]], [[-1]]]), dim_labels="b0f_0io->b0f"), shape=2),
            b.reduce(n > 7, np.False_, dimensions=0, to_apply=b.or_),
            b.conditional(n[0] > 0, n, n, true_computation=b.negate, false_computation=b.copy),
        )

    assert results(build, N) == [[6, -11], True, [-7, -1, -12]]


def test_a_module_may_be_edited_while_its_instructions_are_walked():
    module = module_of(lambda b, n: -(-n * 2), N)
    for instr in module.instructions():
        if instr.opcode == "negate":
            instr.replace_with(instr.operands[0] + 1)
    assert run(module, N) == [[17, 5, 27]]


def test_any_shape_says_what_it_is():
    pair = Builder().parameter("(f32[2], token[])").shape
    kinds = [(x.is_array, x.is_tuple, hasattr(x, "dims")) for x in (pair, *pair.elements)]
    assert kinds == [(False, True, False), (True, False, True), (False, False, False)]


def test_a_part_of_the_shape_is_enough():
    b = Builder()
    x = b.parameter("f32[4,2]")
    made = [
        b.op("reshape", x, shape=[8]),
        b.op("bitcast-convert", x, shape=np.uint8),
        b.op("dot", x, x, lhs_contracting_dims=0, rhs_contracting_dims=0, shape="f64"),
        b.op("all-gather", x, dimensions=1, replica_groups=[[0, 1, 2]]),
        b.op("reduce-scatter", x, dimensions=0, replica_groups="{{0,1}}", to_apply=lambda b, p, q: p + q),
    ]
    assert [str(y.shape) for y in made] == ["f32[8]", "u8[4,2,4]", "f64[2,2]", "f32[4,6]", "f32[2,2]"]


def test_constants_are_exact():
    b = Builder()
    root = b.constant("u64", [2**64 - 1, 1]), b.constant("bf16", 1.5), b.constant("s4", -8), X.astype(">f4").T
    assert run(b.build(root)) == [[2**64 - 1, 1], 1.5, -8, X.T.tolist()]


def test_a_module_does_not_follow_its_builder():
    b = Builder()
    x = b.parameter("s32[3]")
    first, second = b.build(x + 1), b.build(x * 2)
    assert run(first, N) + run(second, N) == [[8, 2, 13], [14, 2, 24]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b, x, n: b.op("exp0nential", x), "did you mean 'exponential'"),
        (lambda b, x, n: b.select(x == 0, 1, x), "Python's False is not an operand"),
        (lambda b, x, n: b.while_(n, condition=lambda b, s: s[0] != 3, body=b.negate), "compare with direction"),
        (lambda b, x, n: b.reshape(x, shape=[-1]), "has a negative size"),
        (lambda b, x, n: b.exp(x), "did you mean 'exponential'"),
        (lambda b, x, n: b.sub(x, x), "did you mean 'subtract'"),
        (lambda b, x, n: b.eq(x, x), "did you mean 'compare'"),
        (lambda b, x, n: b.While(x), "did you mean 'while_'"),
        (lambda b, x, n: b.transpose(x, [1, 0]), "by keyword: dimensions="),
        (lambda b, x, n: b.reshape(x, [6]), "by keyword: shape="),
        (lambda b, x, n: b.concatenate([x, x], dimensions=0), "operands one by one"),
        (lambda b, x, n: b.dot(x, x), "dot(f32[2,3], f32[2,3])"),
        (lambda b, x, n: b.constant(n.shape.type, 2**31), "s32 cannot hold 2147483648"),
        (lambda b, x, n: b.parameter(x.shape, "a b"), "is not a name"),
        (lambda b, x, n: x.shape.elements, "test shape.is_tuple first"),
        (lambda b, x, n: b.op("add", x), "add(f32[2,3]): it takes 2 operands"),
        (lambda b, x, n: b.op("transpose", x, dims=[1, 0]), "did you mean 'dimensions'"),
        (lambda b, x, n: b.op("transpose", x), "it needs dimensions="),
        (lambda b, x, n: b.op("transpose", x, dimensions=[0.5]), "must be a list of integers"),
        (lambda b, x, n: b.op("compare", x, 1, direction="less"), "use one of EQ"),
        (lambda b, x, n: b.op("reshape", x, shape=[5]), "has 6 elements"),
        (lambda b, x, n: b.op("negate", x, name="a = b"), "is not a name"),
        (lambda b, x, n: b.op("tanh", x, result_accuracy="a, b=c"), "one word"),
        (lambda b, x, n: b.op("add", x, n, broadcast_dimensions=[2]), "in increasing order"),
        (lambda b, x, n: b.op("add", x, x[0], broadcast_dimensions=[0]), "does not match dimension 0"),
        (lambda b, x, n: b.op("call", x, to_apply=lambda b, y: x + y), "belongs to %main"),
        (lambda b, x, n: b.op("call", x, to_apply=lambda y: y), "a builder and 1 parameters: f32[2,3]"),
        (lambda b, x, n: b.op("call", x, to_apply=lambda b, y: None), "None is not an operand"),
        (lambda b, x, n: b.op("copy", x, sharding="{"), "in '{'"),
        (lambda b, x, n: b.op("copy", x, sharding=""), "expected a value"),
        (lambda b, x, n: b.parameter("f33[2]"), "in 'f33[2]'"),
        (lambda b, x, n: b.constant("s8", [1, 200]), "s8 cannot hold 200"),
        (lambda b, x, n: b.constant("f32", [[1], [2, 3]]), "differ in length"),
        (lambda b, x, n: b.constant("f32", "1"), "not an array of numbers"),
        (lambda b, x, n: x + x[0], "broadcast_dimensions, such as [1]"),
        (lambda b, x, n: x[0] + n, "add(f32[3], s32[3])"),
        (lambda b, x, n: n * 0.5, "s32 cannot hold 0.5"),
        (lambda b, x, n: max(x, 0), "a comparison has no value"),
        (lambda b, x, n: x[2], "the index 2 is outside f32[2,3]"),
        (lambda b, x, n: x[n], "dynamic-slice"),
        (lambda b, x, n: x.replace_with(n + 1), "cannot be replaced with s32[3]"),
    ],
)
def test_a_mistake_is_explained_and_leaves_nothing_behind(call, message):
    b = Builder()
    x, n = b.parameter("f32[2,3]"), b.parameter("s32[3]")
    with pytest.raises(HloError, match=re.escape(message)):
        call(b, x, n)
    assert x.parent.post_order() == [x, n] and not x.users


def test_a_replacement_may_be_built_on_what_it_replaces():
    module = module_of(lambda b, n: (y := -n, y + y), N)
    (old,) = [x for x in module.instructions() if x.opcode == "negate"]
    old.metadata = 'op_name="kept"'
    old.replace_with(new := Builder(old).op("maximum", old * 2 + 9, old))
    assert run(module, N) == [[-5, 7, -12], [-10, 14, -24]]
    assert new.metadata == new.operands[0].metadata == old.metadata


@pytest.mark.parametrize("allowed", [True, False])
def test_a_rule_may_use_operators_and_leaves_no_trace_if_it_is_refused(allowed):
    rules, module = Rules(), module_of(lambda b, n: -n, N)
    rules.rule(OPCODES["negate"])(lambda instr, b: front_for(b).not_(instr.operands[0]) + 1)
    before = module.to_text()
    rules.apply(module.entry, lambda *_: allowed)
    assert (module.to_text() != before) == allowed
    assert run(module, N) == [(-N).tolist()]
