"""Reading Shardy's annotations from HLO: MLIR text in frontend attributes or, from newer JAX, named shardings."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from hlo_tools.analysis.annotations import SHARDY_ENTER, check_cut, target
from hlo_tools.analysis.leaves import leaves_of
from hlo_tools.errors import HloError, Source, nearest_hint
from hlo_tools.ir import ops
from hlo_tools.ir.entries import frontend_values
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import Shape, TupleShape
from hlo_tools.ir.strings import unquote
from hlo_tools.sharding.forms import NamedSharding, named_sharding
from hlo_tools.sharding.tiling import Tiling

if TYPE_CHECKING:  # the reader of MLIR is slow to import, and most modules have no need of it
    from hlo_tools.formats.stablehlo.meshes import MeshSharding, Names


class Passage(NamedTuple):
    """One value's way into or out of a manual computation."""

    sharding: MeshSharding
    cut: Tiling  # of the array outside, into those inside
    outside: Shape
    inside: Shape


def entries(attributes: str) -> dict[str, str]:
    """The content of each of Shardy's frontend attributes, by the rest of its key."""
    values = frontend_values(attributes) if "xla.sdy." in attributes else {}
    return {key.removeprefix("xla.sdy."): value for key, value in values.items() if key.startswith("xla.sdy.")}


@contextmanager
def blaming(instr: Instruction) -> Iterator[None]:
    """An attribute's text has no place in the file, so its faults are reported at the instruction."""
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
    return call.sharding is not None and any(x and "manual" in x.sets for x in named_parts(call))


def named_parts(instr: Instruction) -> list[NamedSharding | None]:
    """One for each leaf of its shape: None where that has no sharding over a mesh with axes."""
    count = len(leaves_of(instr.shape))
    texts = [part.text for part in instr.sharding.parts()] if instr.sharding else [""]
    parts = [x if x and x.mesh.sizes else None for x in map(named_sharding, texts)]
    return parts if len(parts) == count else parts[:1] * count


def as_mesh_sharding(named: NamedSharding, shape: Shape) -> MeshSharding:
    """Like Shardy's, it does not say which axes are manual."""
    from hlo_tools.formats.stablehlo.meshes import MeshSharding

    dimensions = list(map(list, named.dimensions)) or [[] for _ in range(shape.rank if shape.is_array else 0)]
    unreduced = named.sets.get("unreduced", [])
    return MeshSharding(named.mesh.expanded(), dimensions, named.open_dimensions, unreduced, [], named.reduction)


class Annotations:
    """Those of one module. Each distinct text is parsed once."""

    def __init__(self, module: Module) -> None:
        self.header = entries(module.frontend_attributes)
        self._devices = module.num_partitions
        self._shardings: dict[str, list[MeshSharding]] = {}

    def shardings(self, text: str, count: int) -> list[MeshSharding]:
        from hlo_tools.formats.stablehlo.meshes import mesh_shardings

        if text not in self._shardings:
            self._shardings[text] = mesh_shardings(self._mesh, _attribute(text))
        if len(found := self._shardings[text]) != count:
            raise HloError(f"it lists {len(found)} shardings for {count} values")
        for mesh, *_ in found:
            if mesh.sizes and self._devices not in (1, mesh.devices):
                raise HloError(f"its mesh has {mesh.devices} devices, but num_partitions={self._devices}")
        return found

    def devices_in_meshes(self) -> int:
        """Those of the largest mesh in the header."""
        if "meshes" not in self.header:
            return 1
        from hlo_tools.formats.stablehlo.lexer import Token
        from hlo_tools.formats.stablehlo.meshes import read_mesh

        meshes = _attribute(self.header["meshes"])
        tokens = map(self._mesh, meshes) if isinstance(meshes, dict) else ()
        return max((read_mesh(x).devices for x in tokens if isinstance(x, Token) and x.type == "ANGLED"), default=1)

    def manual_axes(self, boundary: Instruction) -> Names:
        from hlo_tools.formats.stablehlo.meshes import manual_axes

        if inside := _named_inside(boundary):
            return frozenset(axis.name for axis in inside.sets["manual"])
        return manual_axes(_attribute(_boundary_entry(boundary, "manual_axes")))

    def passages(self, boundary: Instruction) -> list[Passage]:
        """One for each operand of the custom call at the start or the end of a manual computation."""
        with blaming(boundary):
            passages = self._passages(boundary)
        for _, cut, outside, inside in passages:
            check_cut(boundary, cut, outside, inside)
        return passages

    def _passages(self, boundary: Instruction) -> list[Passage]:
        before, shape = [x.shape for x in boundary.operands], boundary.shape
        after = list(shape.elements) if isinstance(shape, TupleShape) else [shape]
        if len(before) != len(after):
            raise HloError(f"it has {len(before)} operands, but {len(after)} results")
        if not before:
            return []
        way, outside, inside = ("in", before, after) if target(boundary) == SHARDY_ENTER else ("out", after, before)
        if named := _named_inside(boundary):
            whole = named._replace(dimensions=(), open_dimensions=[], sets={})
            parts = (part for x in (boundary.operands if way == "in" else [boundary]) for part in named_parts(x))
            shardings = [as_mesh_sharding(part or whole, x) for part, x in zip(parts, outside, strict=False)]
        else:
            shardings = self.shardings(_boundary_entry(boundary, f"{way}_shardings"), len(before))
        axes = self.manual_axes(boundary)
        return [Passage(x, x.cut(axes, a), a, b) for x, a, b in zip(shardings, outside, inside, strict=True)]

    def _mesh(self, name: str) -> Any:
        meshes = _attribute(self.header.get("meshes", "{}"))
        if not isinstance(meshes, dict) or name not in meshes:
            known = list(meshes) if isinstance(meshes, dict) else []
            raise HloError(f"the module's xla.sdy.meshes has no mesh named @{name}", hint=nearest_hint(name, known))
        return _attribute(mesh) if isinstance(mesh := meshes[name], str) else mesh


def _named_inside(boundary: Instruction) -> NamedSharding | None:
    """The sharding of a value just inside the region, if named shardings stand in for the frontend attributes."""
    if "manual_axes" in entries(boundary.frontend_attributes):
        return None
    carriers = [boundary] if target(boundary) == SHARDY_ENTER else neighbouring_calls(boundary)
    return next((x for carrier in carriers for x in named_parts(carrier) if x and "manual" in x.sets), None)


def _boundary_entry(boundary: Instruction, key: str) -> str:
    """Older versions of JAX put it on the call of the body."""
    for carrier in (boundary, *neighbouring_calls(boundary)):
        if (text := entries(carrier.frontend_attributes).get(key)) is not None:
            return text
    raise HloError(f"the frontend attribute xla.sdy.{key} is missing")


def _attribute(text: str) -> Any:
    from hlo_tools.formats.stablehlo.grammar import parse_inside
    from hlo_tools.formats.stablehlo.lexer import File, Token

    if '\\"' in text and '"' not in text.replace('\\"', ""):  # older versions escape it twice
        text = unquote(f'"{text}"')
    file = File(Source("attribute", f"<{text}>"))
    values = parse_inside("clauses", Token("ANGLED", file, 0, len(text) + 2, inside=1))
    if len(values) != 1:
        raise HloError(f"cannot read {text!r}")
    return values[0]
