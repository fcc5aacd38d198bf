"""The operations of CHLO that are short formulas, and those that broadcast their operands."""

from __future__ import annotations

import math
from functools import partial

from hlo_tools.errors import HloError
from hlo_tools.formats.stablehlo.inherent import BROADCASTING
from hlo_tools.formats.stablehlo.rules.plain import stretched
from hlo_tools.formats.stablehlo.site import RULES, Site, reads
from hlo_tools.formats.stablehlo.syntax import Elements
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import (
    complex_of,
    equal,
    is_finite,
    not_equal,
    real_and_imag,
    select,
)
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.instruction import draft
from hlo_tools.ir.types import integer_type


@reads("chlo.square")
def square(site: Site) -> Instruction:
    (x,) = site.arrays(1)
    if not x.array.type.is_complex:
        return site.emit(ops.Multiply(), x, x)  # which folds, if x is a size
    re, im = real_and_imag(x)
    difference = (re - im) * (re + im)  # factored, so that nothing cancels and large parts give no inf - inf
    return site.adopt(complex_of(select(equal(abs(re), abs(im)) & is_finite(re), 0, difference), re * im * 2))


@reads("chlo.conj")
def conj(site: Site) -> Instruction:
    (x,) = site.arrays(1)
    if not x.array.type.is_complex:
        return x
    re, im = real_and_imag(x)
    return site.adopt(complex_of(re, -im))


@reads("chlo.atan")
def atan(site: Site) -> Instruction:
    (x,) = site.arrays(1)
    if not x.array.type.is_complex:
        return site.adopt(draft(ops.Atan2(), x, 1))
    re, im = real_and_imag(x)  # atan z = -i atanh(iz)
    re, im = real_and_imag(draft(ops.Atanh(), complex_of(-im, re)))
    return site.adopt(complex_of(im, -re))


@reads("chlo.is_inf", "chlo.is_pos_inf", "chlo.is_neg_inf")
def is_infinite(site: Site) -> Instruction:
    (x,), name = site.arrays(1), site.operation.name
    return site.adopt(equal(x if "pos" in name else -x if "neg" in name else abs(x), math.inf))


@reads("chlo.constant_like")
def constant_like(site: Site) -> Instruction:
    site.take_sizes(site.arrays(1)[0].shape)
    value = site.attributes.raw("value")
    if not isinstance(value, Elements):
        return site.full(site.array, site.attributes.number("value"))
    try:  # #complex.number<:f32 1.0, 2.0>
        real, imaginary = map(float, value.values.content.replace(",", " ").split()[1:])
    except ValueError:
        raise HloError("value must be a number") from None
    return site.full(site.array, complex(real, imaginary) if site.array.type.is_complex else real)


@reads("chlo.next_after")
def next_after(site: Site) -> Instruction:
    """Floats of one sign are in the order of their bits, so the neighbour is one up or one down."""
    x, y = site.arrays(2)
    type = x.array.type
    if not type.is_float or type.bits not in (4, 8, 16, 32, 64):
        raise HloError(f"the operands must be floats that are as wide as an integer type, not {type}")
    assert type.format is not None
    unsigned, sign = x.array.with_type(integer_type(type.bits, signed=False)), type.format.signed << (type.bits - 1)
    start, goal = (draft(ops.BitcastConvert(), operand, shape=unsigned) for operand in (x, y))
    size, goal_size = (start & (sign - 1), goal & (sign - 1)) if sign else (start, goal)
    bits = start + 1
    bits = select((size > goal_size) | not_equal(start & sign, goal & sign), start - 1, bits)
    bits = select(equal(size, 0), (goal & sign) | 1, bits)
    bits = select(equal(start, goal) | equal(size | goal_size, 0), goal, bits)
    result = draft(ops.BitcastConvert(), bits, shape=x.array.without_layout())
    result = select(not_equal(x, x), x, result)
    return site.adopt(select(not_equal(y, y), y, result))


def _broadcasting(name: str, site: Site) -> Instruction | list[Instruction]:
    """Operands of lower rank go where broadcast_dimensions says, or else to the right as in NumPy."""
    rank, placed = site.array.rank, []
    for x in site.arrays():
        dimensions = tuple(range(rank - x.array.rank, rank))
        if 0 < x.array.rank < rank:
            dimensions = site.attributes.integers("broadcast_dimensions", dimensions)
        placed.append((x, dimensions))
    if not any(x.array.dynamic for x in site.operands):
        sizes = {d: n for x, dimensions in placed for d, n in zip(dimensions, x.array.dims, strict=False) if n != 1}
        site.take_sizes(site.array.with_dims(sizes.get(d, 1) for d in range(rank)))
    site.operands = [stretched(site, x, site.array, dimensions) for x, dimensions in placed]
    return (RULES.get(f"stablehlo.{name}") or RULES[f"chlo.{name}"])(site)


for _name in BROADCASTING:
    reads(f"chlo.broadcast_{_name}")(partial(_broadcasting, _name))
