"""A plug-in of simplifier rules that look right and are not. Each docstring says where its rule fails.

`wrong_rules.hlo` has a module for each, under the rule's name.
"""

import numpy as np

from hlo_tools.plugins import register_rule


def value_of(x):
    """The value of a scalar constant, or of its broadcast."""
    x = x.operands[0] if x.opcode == "broadcast" else x
    return x.attributes["literal"].item() if x.opcode == "constant" and not x.shape.dims else None


def full(b, like, value):
    return b.broadcast(b.constant(like.shape.type, value), shape=like.shape.dims, dimensions=[])


def is_a(x, opcode, **attributes):
    return x.opcode == opcode and attributes.items() <= x.attributes.items()


# Floats


@register_rule("add")
def add_zero(instr, b):
    """x + 0 -> x, for -0"""
    x, y = instr.operands
    return x if value_of(y) == 0 else None


@register_rule("maximum")
def maximum_with_lowest(instr, b):
    """max(x, the lowest finite number) -> x, for -inf"""
    x, y = instr.operands
    return x if value_of(y) == float(np.finfo(np.float32).min) else None


@register_rule("not")
def not_less(instr, b):
    """!(x < y) -> x >= y, for NaN"""
    (test,) = instr.operands
    return b.compare(*test.operands, direction="GE") if is_a(test, "compare", direction="LT") else None


@register_rule("select")
def select_greater(instr, b):
    """x > y ? x : y -> max(x, y), for NaN and for two zeros"""
    test, x, y = instr.operands
    return b.maximum(x, y) if is_a(test, "compare", direction="GT") and test.operands == (x, y) else None


@register_rule("negate")
def negated_difference(instr, b):
    """-(x - y) -> y - x, for x = y"""
    (inner,) = instr.operands
    return b.subtract(*inner.operands[::-1]) if inner.opcode == "subtract" else None


@register_rule("divide")
def divide_by_ten(instr, b):
    """x / 10 -> x * 0.1, in the last bit"""
    x, y = instr.operands
    return x * 0.1 if value_of(y) == 10 else None


@register_rule("multiply")
def double_then_halve(instr, b):
    """(x * 2) * 0.5 -> x, where x * 2 overflows"""
    x, y = instr.operands
    return x.operands[0] if x.opcode == "multiply" and (value_of(x.operands[1]), value_of(y)) == (2, 0.5) else None


@register_rule("convert")
def round_twice(instr, b):
    """f16(f32(x)) -> f16(x), for an f64 that the first rounding makes a tie"""
    (inner,) = instr.operands
    return b.convert(inner.operands[0], shape=instr.shape) if inner.opcode == "convert" else None


@register_rule("round-nearest-afz")
def round_by_floor(instr, b):
    """round(abs(x)) -> floor(abs(x) + 0.5), just below 0.5 and for large odd numbers"""
    (x,) = instr.operands
    return b.floor(x + 0.5) if x.opcode == "abs" else None


@register_rule("multiply")
def square_of_root(instr, b):
    """sqrt(x) * sqrt(x) -> x, for a negative x, and in the last bit"""
    x, y = instr.operands
    return x.operands[0] if x is y and x.opcode == "sqrt" else None


@register_rule("compare")
def exponential_is_positive(instr, b):
    """exp(x) > 0 -> x == x, where it underflows"""
    x, y = instr.operands
    fits = is_a(instr, "compare", direction="GT") and x.opcode == "exponential" and value_of(y) == 0
    return b.compare(*x.operands * 2, direction="EQ") if fits else None


@register_rule("multiply")
def complex_times_one(instr, b):
    """z * (1 + 0i) -> z, for an infinite part"""
    x, y = instr.operands
    return x if value_of(y) == 1 else None


# Integers


@register_rule("divide")
def signed_divide_by_shifting(instr, b):
    """x / 4 -> x >> 2, for a negative x"""
    x, y = instr.operands
    return x >> 2 if value_of(y) == 4 else None


@register_rule("compare")
def successor_is_greater(instr, b):
    """x + 1 > x -> true, for the greatest integer"""
    x, y = instr.operands
    fits = is_a(instr, "compare", direction="GT") and x.opcode == "add" and x.operands[0] is y
    return full(b, instr, True) if fits and value_of(x.operands[1]) == 1 else None


@register_rule("compare")
def abs_is_not_negative(instr, b):
    """abs(x) >= 0 -> true, for the least integer"""
    x, y = instr.operands
    fits = is_a(instr, "compare", direction="GE") and x.opcode == "abs" and value_of(y) == 0
    return full(b, instr, True) if fits else None


@register_rule("shift-left")
def merge_shifts(instr, b):
    """(x << m) << n -> x << (m + n), where the sum wraps"""
    inner, n = instr.operands
    return inner.operands[0] << (inner.operands[1] + n) if inner.opcode == "shift-left" else None


@register_rule("compare")
def multiple_of_three(instr, b):
    """x * 3 == 1000003 -> false, for the one value at which the product wraps to that"""
    x, y = instr.operands
    fits = is_a(instr, "compare", direction="EQ") and x.opcode == "multiply" and value_of(x.operands[1]) == 3
    return full(b, instr, False) if fits and value_of(y) % 3 else None


@register_rule("clamp")
def clamp_from_above_first(instr, b):
    """clamp(low, x, high) -> max(min(x, high), low), for low > high"""
    low, x, high = instr.operands
    return b.maximum(b.minimum(x, high), low) if low.opcode == "parameter" else None


# Indices


@register_rule("dynamic-slice")
def merge_dynamic_slices(instr, b):
    """x[i:][j:] -> x[i + j:], for a start that is clamped"""
    inner, *starts = instr.operands
    if inner.opcode != "dynamic-slice":
        return None
    return b.dynamic_slice(inner.operands[0], inner.operands[1] + starts[0], **instr.attributes)


@register_rule("dynamic-slice")
def read_part_of_update(instr, b):
    """The first elements of an update, read back at its start, for a start at which only the update is clamped"""
    inner, *starts = instr.operands
    fits = inner.opcode == "dynamic-update-slice" and list(inner.operands[2:]) == starts
    return inner.operands[1][: instr.shape.dims[0]] if fits else None


@register_rule("pad")
def pad_undoes_crop(instr, b):
    """pad(x[:-1], 1) -> x, in one element of a million"""
    inner = instr.operands[0]
    return inner.operands[0] if inner.opcode == "slice" and inner.operands[0].shape == instr.shape else None


@register_rule("reverse")
def reverse_before_slice(instr, b):
    """reverse(x[::2]) -> reverse(x)[::2], for an even size"""
    (inner,) = instr.operands
    return b.reverse(inner.operands[0], dimensions=[0])[::2] if inner.opcode == "slice" else None


@register_rule("gather")
def gather_of_iota(instr, b):
    """iota[i] -> i, for an index out of range"""
    table, indices = instr.operands
    return indices if table.opcode == "iota" else None


@register_rule("gather")
def read_back_scatter(instr, b):
    """scatter(x, i, y)[i] -> y, for an index that is repeated, or that the scatter drops and the gather clamps"""
    table, indices = instr.operands
    return table.operands[2] if table.opcode == "scatter" and table.operands[1] is indices else None


# Reductions and control flow


@register_rule("reduce")
def reduce_each_part(instr, b):
    """max(concatenate(x, y)) -> max(max(x), max(y[1:])), where the greatest element is the first of y"""
    whole, initial = instr.operands
    if whole.opcode != "concatenate":
        return None
    x, y = whole.operands
    return b.maximum(*(b.reduce(part, initial, **instr.attributes) for part in (x, y[1:])))


@register_rule("dot")
def dot_with_zeros(instr, b):
    """x @ 0 -> 0, for NaN and infinities"""
    return full(b, instr, 0) if value_of(instr.operands[1]) == 0 else None


@register_rule("reduce-window")
def window_over_zeros(instr, b):
    """A maximum over pad(x, 0) -> one over x with a padded window, where x is negative at the edge"""
    padded, initial = instr.operands
    if padded.opcode != "pad":
        return None
    return b.reduce_window(padded.operands[0], initial, **instr.attributes | {"window": "{size=3 pad=1_1}"})


@register_rule("while")
def count_down_to_zero(instr, b):
    """while (i > 0) i -= 1 -> 0, for a negative start"""
    return b.constant("s32", 0)
