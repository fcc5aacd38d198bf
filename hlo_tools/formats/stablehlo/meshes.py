"""Shardy's meshes and shardings, and the custom calls with which GSPMD says the same."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from hlo_tools.errors import HloError
from hlo_tools.formats.stablehlo.attributes import integers
from hlo_tools.formats.stablehlo.grammar import parse_inside
from hlo_tools.formats.stablehlo.lexer import Token, unquoted
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import TOKEN, ArrayShape, Shape, commas
from hlo_tools.ir.sharding_annotations import set_priorities
from hlo_tools.sharding.mesh import Axis, Mesh
from hlo_tools.sharding.sharding import REPLICATED, Sharding
from hlo_tools.sharding.tiling import Tiling

Names = frozenset[str]  # of the axes that are manual
MeshNamed = Callable[[str], Any]  # gives the attribute that declares a mesh


class MeshSharding(NamedTuple):
    mesh: Mesh
    dimensions: list[list[Axis]]  # the axes that split each, major first
    open_dimensions: list[int]  # those that propagation may split further
    unreduced: list[Axis]
    priorities: list[int]  # of each dimension; the splits with the lowest spread first
    reduction: str = ""  # the one that is left to do over the unreduced axes, if it is written

    def tiled(self, manual: Names) -> Sharding:
        """As seen inside a manual computation, whose axes split no dimension any more."""
        if not self.mesh.sizes:
            ids = self.mesh.device_ids
            return Sharding(f"{{maximal device={ids[0]}}}") if ids else REPLICATED
        # To take a maximum or a minimum early changes nothing: copies of it are partial results too.
        sharding = self if self.reduction in ("", "sum") else self._replace(unreduced=[])
        return Sharding.of(sharding._along(frozenset(self.mesh.sizes) - manual))

    def cut(self, manual: Names, shape: Shape) -> Tiling:
        """How a manual computation over these axes cuts the array."""
        if unknown := manual.difference(self.mesh.sizes):
            raise HloError(f"the mesh has no axis {min(unknown)!r}")
        if isinstance(shape, ArrayShape) and shape.rank != len(self.dimensions):
            raise HloError(f"a sharding has {len(self.dimensions)} dimensions, but the value is {shape}")
        if self.reduction not in ("", "sum") and any(axis.name in manual for axis in self.unreduced):
            raise HloError(f"a manual computation leaves a {self.reduction} unreduced, but only sums are supported")
        return self._along(manual)

    def _along(self, names: Names) -> Tiling:
        """Split by these axes alone, and manual along the others."""
        self.mesh.tiling(self.dimensions, unreduced=self.unreduced)  # checks the others too
        *dimensions, unreduced = ([x for x in axes if x.name in names] for axes in (*self.dimensions, self.unreduced))
        return self.mesh.tiling(dimensions, [Axis(name) for name in self.mesh.sizes if name not in names], unreduced)

    def constrain(self, b: Builder, x: Instruction, manual: Names) -> Instruction:
        instr = self._mark(b, "Sharding", x, x.shape, manual)
        set_priorities(instr, [self.priorities])
        return instr

    def enter(self, b: Builder, x: Instruction, shape: Shape, outer: Names, inner: Names) -> Instruction:
        """From an array to its piece inside a manual computation. `inner` includes `outer`."""
        if shape is TOKEN:
            return x
        return self._mark(b, "SPMDFullToShardShape", self._mark(b, "Sharding", x, x.shape, outer), shape, inner)

    def leave(self, b: Builder, x: Instruction, shape: Shape, outer: Names, inner: Names) -> Instruction:
        if shape is TOKEN:
            return x
        return self._mark(b, "SPMDShardToFullShape", self._mark(b, "Sharding", x, x.shape, inner), shape, outer)

    def _mark(self, b: Builder, target: str, x: Instruction, shape: Shape, manual: Names) -> Instruction:
        instr = b.emit(ops.CustomCall(target), x, shape=shape)
        instr.sharding = self.tiled(manual)
        if self.open_dimensions:
            instr.backend_config = f"unspecified_dims=[{commas(self.open_dimensions)}]"
        return instr


def mesh_shardings(meshes: MeshNamed, value: Any) -> list[MeshSharding]:
    """Those of one value, of a list, or of #sdy.sharding_per_value<[...]>."""
    if isinstance(value, Token) and value.inside and value.head == "#sdy.sharding_per_value":
        value = next(iter(parse_inside("clauses", value)), [])
    return [_mesh_sharding(meshes, _angled(token)) for token in (value if isinstance(value, list) else [value])]


def manual_axes(value: Any) -> Names:
    if isinstance(value, Token) and value.type == "ANGLED" and value.inside:  # #sdy<manual_axes{"x"}>
        value = next(reversed(parse_inside("clauses", value)), None)
    if not isinstance(value, dict):
        raise HloError('manual_axes must look like {"x", "y"}')
    return frozenset(value)


def _angled(value: Any) -> Token:
    if not isinstance(value, Token) or value.type != "ANGLED":
        raise HloError('expected a sharding like <@mesh, [{"x"}, {}]>, on a mesh like <["x"=2]>')
    return value


def _mesh_sharding(meshes: MeshNamed, token: Token) -> MeshSharding:
    mesh, dimensions, *sets = parse_inside("sharding", token)
    if mesh.type == "SYMBOL":
        mesh = meshes(unquoted(mesh.text[1:]))
    reduction, unreduced = dict(sets).get("unreduced", ("", []))
    return MeshSharding(
        read_mesh(_angled(mesh)),
        [_axes(axes) for axes, _ in dimensions],
        [d for d, (axes, _) in enumerate(dimensions) if None in axes],
        _axes(unreduced),
        [_priority(word) for _, word in dimensions],
        reduction,
    )


def _priority(word: Token | None) -> int:
    if word is not None and not re.fullmatch(r"p[0-9]{1,18}", word.text):
        raise word.error("a dimension's priority must look like p1")
    return 0 if word is None else int(word.text[1:])


def _axes(listed: list[Axis | None]) -> list[Axis]:
    """Without the mark of an open dimension."""
    axes = [axis for axis in listed if axis]
    integers("a part of an axis", [n for axis in axes for n in axis[1:] if n is not None])
    return axes


def read_mesh(token: Token) -> Mesh:
    axes, ids = parse_inside("mesh", token)
    mesh = Mesh(dict(axes or []), integers("device_ids", ids.value) if ids else ())
    if not all(isinstance(size, int) and size > 0 for size in mesh.sizes.values()):
        raise token.error("the sizes of a mesh's axes must be positive integers")
    if len(mesh.device_ids) not in (0, mesh.devices):
        raise token.error(f"the mesh has {mesh.devices} devices, but lists {len(mesh.device_ids)}")
    return mesh
