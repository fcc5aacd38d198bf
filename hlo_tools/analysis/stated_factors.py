"""The factors that a custom call states in Shardy's `sharding_rule`, such as `([i, k], [k])->([i]) {i=8, k=4}`."""

from __future__ import annotations

import math
import re

from hlo_tools.analysis.shardy import blaming, entries
from hlo_tools.errors import HloError
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import TupleShape
from hlo_tools.sharding.factors import Factor, Factors, Role, Sketch

_NAME = r"[a-z](?:_\d+)?"
_ARRAYS = r"\(([\[\]\w,]*)\)"
_RULE = re.compile(rf"#sdy\.op_sharding_rule<{_ARRAYS}->{_ARRAYS}(?:\{{([\w=,]*)\}})?(.*)>")
_LISTED_ROLES = {
    "reduction": Role.REDUCED,
    "permutation": Role.SHIFTED,
    "need_replication": Role.WHOLE,
    "blocked_propagation": Role.WHOLE,
}
_EXAMPLE = "one looks like #sdy.op_sharding_rule<([i, k], [k])->([i]) {i=8, k=4} reduction={k}>"

_Array = list[list[str]]  # for each dimension, the names of its factors


def stated_factors(instr: Instruction) -> Factors | None:
    """None if it has no rule."""
    text = entries(instr.frontend_attributes).get("sharding_rule")
    if text is None or any(isinstance(x.shape, TupleShape) for x in instr.operands):
        return None
    with blaming(instr):
        if not (found := _RULE.fullmatch("".join(text.split()))):
            raise HloError(f"cannot read the sharding_rule {text!r}", hint=_EXAMPLE)
        operands, results = _arrays(found[1]), _arrays(found[2])
        sizes = {name: int(size) for name, size in re.findall(rf"({_NAME})=(\d{{1,18}})", found[3] or "")}
        roles = {name: _role(name, operands, results) for name in sizes}
        for kind, role in _LISTED_ROLES.items():
            for listed in re.findall(rf"{kind}=\{{([\w,]*)\}}", found[4]):
                roles.update(dict.fromkeys(re.findall(_NAME, listed), role))
        sketch = Sketch(instr)
        if (len(operands), len(results)) != (len(sketch.operands), len(sketch.results)):
            raise HloError(f"its sharding_rule is for {len(operands)} operands and {len(results)} results")
        for array, dims in zip(operands + results, sketch.sizes, strict=True):
            _check(array, dims, sizes, roles)
    numbers = {name: number for number, name in enumerate(sizes)}
    arrays = [tuple(tuple(numbers[name] for name in dim) for dim in array) for array in operands + results]
    factors = tuple(Factor(size, roles[name]) for name, size in sizes.items())
    return Factors(factors, tuple(arrays[: len(operands)]), tuple(arrays[len(operands) :]))


def _arrays(text: str) -> list[_Array]:
    arrays = re.findall(r"\[([\w,]*)\]", text)
    return [[re.findall(_NAME, dim) for dim in array.split(",") if dim] for array in arrays]


def _role(name: str, operands: list[_Array], results: list[_Array]) -> Role:
    """A result that lacks a split factor would be partial, and without an operand no device knows its part."""
    given, made = ([any(name in dim for dim in array) for array in arrays] for arrays in (operands, results))
    return Role.PARALLEL if any(given) and all(made) else Role.WHOLE


def _check(array: _Array, dims: tuple[int, ...], sizes: dict[str, int], roles: dict[str, Role]) -> None:
    names = [name for dim in array for name in dim]
    written = f"[{', '.join(map(''.join, array))}] in its sharding_rule"
    if len(set(names)) < len(names) or not sizes.keys() >= set(names):
        raise HloError(f"{written} names a factor twice, or one that has no size", hint=_EXAMPLE)
    if len(array) != len(dims) or any(
        math.prod(sizes[name] for name in dim) != size and any(roles[name] is Role.PARALLEL for name in dim)
        for dim, size in zip(array, dims, strict=True)
    ):
        raise HloError(f"{written} does not suit the dimensions {list(dims)}")
