"""Reading Shardy's annotations from HLO: MLIR text in frontend attributes or, from newer JAX, named shardings.

The reader of MLIR is slow to import, and most modules have no need of it, so each function imports it when called.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

from hlo_tools.analysis.annotations import SHARDY_ENTER, check_boundary, target
from hlo_tools.analysis.leaves import leaves_of
from hlo_tools.errors import HloError, nearest_hint
from hlo_tools.ir import ops
from hlo_tools.ir.entries import frontend_values
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import Shape, TupleShape
from hlo_tools.ir.sharding_annotations import boundary_tiling
from hlo_tools.sharding.forms import NamedSharding
from hlo_tools.sharding.shardy import AxisNames
from hlo_tools.sharding.tiling import Tiling

_PREFIX = "xla.sdy."


class BoundaryValue(NamedTuple):
    """A value that enters or leaves a manual computation."""

    sharding: NamedSharding
    tiling: Tiling  # cuts the global array outside into the local ones inside
    outside: Shape
    inside: Shape


def shardy_attributes(frontend_attributes: str) -> Mapping[str, str]:
    """The content of each `xla.sdy.*` attribute, by the rest of its key."""
    return _shardy_attributes(frontend_attributes) if _PREFIX in frontend_attributes else {}


@lru_cache(1 << 12)
def _shardy_attributes(frontend_attributes: str) -> Mapping[str, str]:
    values = frontend_values(frontend_attributes)
    return {key.removeprefix(_PREFIX): value for key, value in values.items() if key.startswith(_PREFIX)}


@contextmanager
def errors_at(instr: Instruction) -> Iterator[None]:
    """An attribute's text has no place in the file, so its errors are reported at the instruction."""
    try:
        yield
    except HloError as error:
        message = f"Shardy's annotation of %{instr.name}: {error.message}"
        raise HloError(message, place=instr.place, hint=error.hint) from None


def neighbouring_calls(instr: Instruction) -> list[Instruction]:
    """The calls right after the start of a manual computation, or right before its end."""
    if target(instr) == SHARDY_ENTER:
        near = [y for x in instr.users for y in (x.users if isinstance(x.op, ops.GetTupleElement) else [x])]
    else:
        near = [x.operands[0] if isinstance(x.op, ops.GetTupleElement) else x for x in instr.operands]
    return [x for x in dict.fromkeys(near) if isinstance(x.op, ops.Call)]


def states_manual_axes(call: Instruction) -> bool:
    """Whether the end of a manual computation may need this call's sharding, so that it must not be inlined."""
    return call.sharding is not None and any(x and x.manual for x in named_parts(call))


def named_parts(instr: Instruction) -> list[NamedSharding | None]:
    """One for each leaf of its shape: None where that has no sharding over a mesh with axes."""
    count = len(leaves_of(instr.shape))
    forms = [part.form for part in instr.sharding.parts()] if instr.sharding else [None]
    parts = [x if isinstance(x, NamedSharding) and x.mesh.axes else None for x in forms]
    return parts if len(parts) == count else parts[:1] * count


def with_dimensions(named: NamedSharding, shape: Shape) -> NamedSharding:
    """HLO may leave out the dimensions of an array that is not split. Shardy always lists them."""
    return named.with_rank(shape.rank if shape.is_array else 0)


class ShardyAnnotations:
    """Those of one module, whose header declares the meshes that they name."""

    def __init__(self, module: Module) -> None:
        self.header = shardy_attributes(module.frontend_attributes)
        self._devices = module.num_partitions

    def shardings(self, text: str, count: int) -> list[NamedSharding]:
        from hlo_tools.formats.stablehlo.meshes import parse_attribute, read_shardings

        if len(found := read_shardings(self._mesh, parse_attribute(text))) != count:
            raise HloError(f"it lists {len(found)} shardings for {count} values")
        for mesh in (sharding.mesh for sharding in found):
            if mesh.axes and self._devices not in (1, mesh.devices):
                raise HloError(f"its mesh has {mesh.devices} devices, but num_partitions={self._devices}")
        return found

    def devices_in_meshes(self) -> int:
        """Those of the largest mesh in the header."""
        if "meshes" not in self.header:
            return 1
        from hlo_tools.formats.stablehlo.lexer import Token
        from hlo_tools.formats.stablehlo.meshes import parse_attribute, read_mesh

        meshes = parse_attribute(self.header["meshes"])
        tokens = map(self._mesh, meshes) if isinstance(meshes, dict) else ()
        return max((read_mesh(x).devices for x in tokens if isinstance(x, Token) and x.type == "ANGLED"), default=1)

    def manual_axes(self, boundary: Instruction) -> AxisNames:
        if inside := _named_inside(boundary):
            return frozenset(axis.name for axis in inside.manual)
        from hlo_tools.formats.stablehlo.meshes import manual_axes, parse_attribute

        return manual_axes(parse_attribute(_boundary_attribute(boundary, "manual_axes")))

    def boundary_values(self, boundary: Instruction) -> list[BoundaryValue]:
        """One for each operand of the custom call at the start or the end of a manual computation."""
        with errors_at(boundary):
            values = self._boundary_values(boundary)
        for _, tiling, outside, inside in values:
            check_boundary(boundary, tiling, outside, inside)
        return values

    def _boundary_values(self, boundary: Instruction) -> list[BoundaryValue]:
        before, shape = [x.shape for x in boundary.operands], boundary.shape
        after = list(shape.elements) if isinstance(shape, TupleShape) else [shape]
        if len(before) != len(after):
            raise HloError(f"it has {len(before)} operands, but {len(after)} results")
        if not before:
            return []
        way, outside, inside = ("in", before, after) if target(boundary) == SHARDY_ENTER else ("out", after, before)
        if named := _named_inside(boundary):
            replicated = NamedSharding(named.mesh)
            parts = (part for x in (boundary.operands if way == "in" else [boundary]) for part in named_parts(x))
            shardings = [with_dimensions(part or replicated, x) for part, x in zip(parts, outside, strict=False)]
        else:
            shardings = self.shardings(_boundary_attribute(boundary, f"{way}_shardings"), len(before))
        axes = self.manual_axes(boundary)
        rows = zip(shardings, outside, inside, strict=True)
        return [BoundaryValue(x, boundary_tiling(x, axes, whole), whole, local) for x, whole, local in rows]

    def _mesh(self, name: str) -> Any:
        from hlo_tools.formats.stablehlo.meshes import parse_attribute

        meshes = parse_attribute(self.header.get("meshes", "{}"))
        if not isinstance(meshes, dict) or name not in meshes:
            known = list(meshes) if isinstance(meshes, dict) else []
            raise HloError(f"the module's xla.sdy.meshes has no mesh named @{name}", hint=nearest_hint(name, known))
        return parse_attribute(mesh) if isinstance(mesh := meshes[name], str) else mesh


def _named_inside(boundary: Instruction) -> NamedSharding | None:
    """The sharding of a value just inside the region, if named shardings stand in for the frontend attributes."""
    if "manual_axes" in shardy_attributes(boundary.frontend_attributes):
        return None
    carriers = [boundary] if target(boundary) == SHARDY_ENTER else neighbouring_calls(boundary)
    return next((x for carrier in carriers for x in named_parts(carrier) if x and x.manual), None)


def _boundary_attribute(boundary: Instruction, key: str) -> str:
    """Older versions of JAX put it on the call of the body."""
    for carrier in (boundary, *neighbouring_calls(boundary)):
        if (text := shardy_attributes(carrier.frontend_attributes).get(key)) is not None:
            return text
    raise HloError(f"the frontend attribute xla.sdy.{key} is missing")
