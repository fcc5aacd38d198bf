"""Shardy's rules: what a sharding means around a manual computation, and the op sharding rule of a custom call.

A manual computation, which JAX calls `shard_map`, is manual over some axes of the mesh. Those axes cut each operand
into the local arrays that the body sees. The other axes, the free ones, still shard those local arrays.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from hlo_tools.errors import HloError
from hlo_tools.sharding.factors import Factor, Factors, Role
from hlo_tools.sharding.forms import Maximal, NamedSharding
from hlo_tools.sharding.sharding import REPLICATED, Sharding
from hlo_tools.sharding.tiling import Tiling

AxisNames = frozenset[str]


@lru_cache(1 << 12)
def to_gspmd(named: NamedSharding, manual: AxisNames) -> Sharding:
    """The sharding inside manual computations over these axes, which no longer split a dimension there."""
    if not named.mesh.axes:
        ids = named.mesh.device_ids
        return Sharding(Maximal(ids[0])) if ids else REPLICATED
    if named.reduction not in ("", "sum"):  # reduce at once: copies of a maximum are valid partial results too
        named = named._replace(unreduced=())
    return Sharding.of(_split_along(named, frozenset(named.mesh.sizes) - manual))


@lru_cache(1 << 12)
def manual_tiling(named: NamedSharding, manual: AxisNames) -> Tiling:
    """How a manual computation over these axes cuts an array into local ones."""
    if unknown := manual.difference(named.mesh.sizes):
        raise HloError(f"the mesh has no axis {min(unknown)!r}")
    if named.reduction not in ("", "sum") and any(axis.name in manual for axis in named.unreduced):
        raise HloError(f"a manual computation leaves a {named.reduction} unreduced, but only sums are supported")
    return _split_along(named, manual)


def _split_along(named: NamedSharding, names: AxisNames) -> Tiling:
    """Split by these axes alone, and manual along the others."""
    mesh = named.mesh
    mesh.tiling(named.dimensions, unreduced=named.unreduced)  # checks the other axes too
    *dimensions, unreduced = ([x for x in axes if x.name in names] for axes in (*named.dimensions, named.unreduced))
    return mesh.tiling(dimensions, [axis for axis in mesh.whole_axes if axis.name not in names], unreduced)


_NAME = r"[a-z](?:_\d+)?"
_ARRAYS = r"\(([\[\]\w,]*)\)"
_RULE = rf"#sdy\.op_sharding_rule<{_ARRAYS}->{_ARRAYS}(?:\{{([\w=,]*)\}})?(.*)>"
_LISTED_ROLES = {
    "reduction": Role.REDUCED,
    "permutation": Role.SHIFTED,
    "need_replication": Role.WHOLE,
    "blocked_propagation": Role.WHOLE,
}
_EXAMPLE = "one looks like #sdy.op_sharding_rule<([i, k], [k])->([i]) {i=8, k=4} reduction={k}>"

_Mapping = list[list[str]]  # for each dimension of an array, the names of its factors


class OpShardingRule(NamedTuple):
    """`([i, k], [k])->([i]) {i=8, k=4} reduction={k}`: the factors that a custom call declares for itself."""

    operands: list[_Mapping]
    results: list[_Mapping]
    factors: dict[str, Factor]

    def applied(self, operands: Sequence[Sequence[int]], results: Sequence[Sequence[int]]) -> Factors:
        """Raise HloError unless the rule fits arrays with these dimensions."""
        if (len(self.operands), len(self.results)) != (len(operands), len(results)):
            raise HloError(f"its sharding_rule is for {len(self.operands)} operands and {len(self.results)} results")
        for mapping, dims in zip(self.operands + self.results, (*operands, *results), strict=True):
            self._check(mapping, dims)
        numbers = {name: number for number, name in enumerate(self.factors)}
        inputs, outputs = (
            tuple(tuple(tuple(numbers[name] for name in dim) for dim in mapping) for mapping in mappings)
            for mappings in (self.operands, self.results)
        )
        return Factors(tuple(self.factors.values()), inputs, outputs)

    def _check(self, mapping: _Mapping, dims: Sequence[int]) -> None:
        names = [name for dim in mapping for name in dim]
        written = f"[{', '.join(map(''.join, mapping))}] in its sharding_rule"
        if len(set(names)) < len(names) or not self.factors.keys() >= set(names):
            raise HloError(f"{written} names a factor twice, or one that has no size", hint=_EXAMPLE)
        factors = [[self.factors[name] for name in dim] for dim in mapping]
        if len(mapping) != len(dims) or any(
            math.prod(x.size for x in dim) != size and any(x.role is Role.PARALLEL for x in dim)
            for dim, size in zip(factors, dims, strict=True)
        ):
            raise HloError(f"{written} does not suit the dimensions {list(dims)}")


@lru_cache(1 << 10)
def read_op_sharding_rule(text: str) -> OpShardingRule:
    if not (found := re.fullmatch(_RULE, "".join(text.split()))):
        raise HloError(f"cannot read the sharding_rule {text!r}", hint=_EXAMPLE)
    operands, results = _mappings(found[1]), _mappings(found[2])
    sizes = {name: int(size) for name, size in re.findall(rf"({_NAME})=(\d{{1,18}})", found[3] or "")}
    roles = {name: _default_role(name, operands, results) for name in sizes}
    for kind, role in _LISTED_ROLES.items():
        for listed in re.findall(rf"{kind}=\{{([\w,]*)\}}", found[4]):
            roles.update(dict.fromkeys(re.findall(_NAME, listed), role))
    return OpShardingRule(operands, results, {name: Factor(size, roles[name]) for name, size in sizes.items()})


def _mappings(text: str) -> list[_Mapping]:
    arrays = re.findall(r"\[([\w,]*)\]", text)
    return [[re.findall(_NAME, dim) for dim in array.split(",") if dim] for array in arrays]


def _default_role(name: str, operands: list[_Mapping], results: list[_Mapping]) -> Role:
    """A factor can be split only if every result has it, and some operand tells each device which part is its own."""
    inputs, outputs = ([any(name in dim for dim in array) for array in arrays] for arrays in (operands, results))
    return Role.PARALLEL if any(inputs) and all(outputs) else Role.WHOLE
