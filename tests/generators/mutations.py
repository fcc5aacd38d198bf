"""Seeded small edits of a module, of the kinds that a faulty pass makes. Most change what it computes."""

import math

import numpy as np

from hlo_tools.errors import HloError
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Direction
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.shapes import ArrayShape, Layout
from hlo_tools.ir.verifier import verify

ALIKE = [
    (ops.Add, ops.Subtract, ops.Multiply, ops.Maximum, ops.Minimum),
    (ops.And, ops.Or, ops.Xor),
    (ops.Divide, ops.Remainder),
    (ops.ShiftLeft, ops.ShiftRightLogical, ops.ShiftRightArithmetic),
    (ops.Negate, ops.Abs, ops.Copy, ops.Sign),
    (ops.Floor, ops.Ceil, ops.RoundNearestAfz, ops.RoundNearestEven),
]


def mutant(module, rng):
    """A valid copy with one edit, and what that was. None if none was found."""
    for _ in range(60):
        copy = module.clone()
        instr, edit = rng.choice(list(copy.instructions())), rng.choice(EDITS)
        before = repr(instr)
        try:
            if edit(instr, rng):
                verify(copy)
                return copy, f"{edit.__name__} of {before}"
        except HloError:
            continue
    return None


def update(instr, **changes):
    instr.parent.update(instr, **changes)
    return True


def other_opcode(instr, rng):
    others = [cls for family in ALIKE if type(instr.op) in family for cls in family if cls is not type(instr.op)]
    if isinstance(instr.op, ops.Compare):
        return update(instr, op=instr.op.replace(direction=rng.choice(list(Direction))))
    return others and update(instr, op=rng.choice(others)())


def swapped_operands(instr, rng):
    operands = rng.sample(instr.operands, len(instr.operands))
    return tuple(operands) != instr.operands and update(instr, operands=operands)


def other_operand(instr, rng):
    if not instr.operands:
        return False
    order, operands, n = instr.parent.post_order(), list(instr.operands), rng.randrange(len(instr.operands))
    earlier = [x for x in order[: order.index(instr)] if x.shape is operands[n].shape and x is not operands[n]]
    return earlier and update(instr, operands=[*operands[:n], rng.choice(earlier), *operands[n + 1 :]])


def bypassed(instr, rng):
    alike = [x for x in instr.operands if x.shape is instr.shape]
    if alike:
        instr.parent.replace(instr, rng.choice(alike))
    return alike


def other_element(instr, rng):
    if not isinstance(instr.op, ops.Constant) or not instr.shape.is_array or not instr.array.size:
        return False
    values, n = instr.op.literal.values().copy(), rng.randrange(instr.array.size)
    old = values.flat[n].item()
    choices = [-old, -old, old + 1, 0.0, math.inf] if instr.array.type.is_inexact else [old ^ 1, old // 2]
    values.flat[n] = np.asarray(rng.choice(choices)).astype(values.dtype)
    return update(instr, op=ops.Constant(Literal.of(instr.array.type, values)))


def other_attribute(instr, rng):
    names = [name for name, value in vars(instr.op).items() if isinstance(value, int | tuple) and value != ()]
    if not names or isinstance(instr.op, ops.Parameter):
        return False
    name = rng.choice(names)
    return update(instr, op=instr.op.replace(**{name: nudged(getattr(instr.op, name), rng)}))


def nudged(value, rng):
    """Numbers move by one, lists are shuffled, and both ends of a slice or a padding move, which keeps the shape."""
    by = rng.choice([-1, 1])
    if isinstance(value, int):
        return not value if isinstance(value, bool) else abs(value + by)
    if hasattr(value, "low"):
        return value._replace(low=value.low + by, high=value.high - by)
    if hasattr(value, "limit"):
        return value._replace(start=value.start + by, limit=value.limit + by)
    if hasattr(value, "_replace") or not isinstance(value, tuple) or not value:
        return value
    n = rng.randrange(len(value))
    return rng.choice([tuple(rng.sample(value, len(value))), (*value[:n], nudged(value[n], rng), *value[n + 1 :])])


def other_layout(instr, rng):
    if not any(isinstance(user.op, ops.Bitcast) for user in instr.users):
        return False
    order = tuple(rng.sample(range(instr.array.rank), instr.array.rank))
    return update(instr, shape=ArrayShape(instr.array.type, instr.array.dims, Layout(order)))


def inserted(instr, rng):
    """An operation that is often, but not always, idle."""
    if not instr.shape.is_array:
        return False
    b, shape = Builder(instr.parent), instr.array
    if shape.rank and rng.random() < 0.5:
        new = b.emit(ops.Reverse((rng.randrange(shape.rank),)), instr)
    else:
        new = b.emit(rng.choice([ops.Add, ops.Maximum])(), instr, b.zeros(shape))
    instr.parent.replace_uses(instr, new)
    return True


EDITS = [
    *(other_opcode, swapped_operands, other_operand, bypassed, other_element, other_layout),
    *[other_attribute] * 4,
    inserted,
]
