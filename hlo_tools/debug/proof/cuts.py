"""Choosing which values a question spells out. Each of the others is cut: it stands for any array of its shape.

A cut can only make two values harder to prove equal, so no choice here affects soundness.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Iterable

from hlo_tools.debug.proof.values import Loop, Value
from hlo_tools.ir import ops

_LOOK_AHEAD = 4  # how much further than it spells out that it looks for what the other side shares
_ALWAYS_SPELLED_OUT = (ops.Constant, ops.Iota, ops.Broadcast)


def region(x: Value, y: Value, private: int, shared: int) -> set[Value]:
    """The nearest `private` values that only `x` needs, as many for `y`, and `shared` more behind them."""
    common = _common(x, y, private)
    inside = _nearest([x], private, common) | _nearest([y], private, common)
    inside |= _nearest(_border(inside, x, y), shared, inside)
    border = _border(inside, x, y)
    while border:
        if isinstance((value := border.pop()).op, _ALWAYS_SPELLED_OUT) and value not in inside:
            inside[value] = None
            border += value.operands
    return set(inside)


def are_far_apart(x: Value, y: Value, private: int) -> bool:
    """Whether each needs more values of its own than are spelled out. Then there is little hope of a proof."""
    common = _common(x, y, private)
    return all(len(_nearest([z], private + 1, common)) > len(_nearest([z], private, common)) for z in (x, y))


def _common(x: Value, y: Value, private: int) -> set[Value]:
    return _nearest([x], private * _LOOK_AHEAD).keys() & _nearest([y], private * _LOOK_AHEAD).keys()


def _border(inside: dict[Value, None], *roots: Value) -> list[Value]:
    return [x for x in (*roots, *(operand for value in inside for operand in value.operands)) if x not in inside]


def _nearest(roots: Iterable[Value], count: int, barred: Container[Value] = ()) -> dict[Value, None]:
    """Breadth first. Values without operands are not counted."""
    found: dict[Value, None] = {}
    queue = deque(roots)
    while queue and count:
        if (value := queue.popleft()) not in found and value not in barred:
            found[value] = None
            if value.operands and value.detail is None and type(value.op) is not Loop:
                queue += value.operands
                count -= 1
    return found
