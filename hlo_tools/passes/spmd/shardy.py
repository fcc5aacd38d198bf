"""From Shardy's annotations to GSPMD's, which are all that propagation and the partitioner know."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hlo_tools.analysis.annotations import (
    SHARDY_BARRIER,
    SHARDY_ENTER,
    SHARDY_GROUP,
    SHARDY_LEAVE,
    SHARDY_RESULT,
    SHARDY_TARGETS,
    marker,
    target,
)
from hlo_tools.analysis.leaves import leaves_of
from hlo_tools.analysis.shardy import (
    BoundaryValue,
    ShardyAnnotations,
    errors_at,
    named_parts,
    neighbouring_calls,
    shardy_attributes,
    with_dimensions,
)
from hlo_tools.errors import HloError
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.entries import frontend_text, frontend_values
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import TupleShape, compatible
from hlo_tools.ir.sharded_shapes import check_sharding
from hlo_tools.ir.sharding_annotations import (
    CONSTRAINT,
    allowed_direction,
    emit_constraint,
    emit_enter,
    emit_leave,
    set_priorities,
)
from hlo_tools.passes.registry import module_pass
from hlo_tools.sharding.forms import NamedSharding, Uniform
from hlo_tools.sharding.sharding import UNKNOWN, ShardGroup, Sharding
from hlo_tools.sharding.shardy import AxisNames, to_gspmd

_SIGNATURE_KEYS = ("tuple_args_shardings", "tuple_results_shardings")
_IMPORTED = {f"xla.sdy.{key}" for key in ("sharding", "in_shardings", "out_shardings", "manual_axes", *_SIGNATURE_KEYS)}


@module_pass("shardy-import")
def import_shardy(module: Module) -> None:
    """Rewrite Shardy's annotations as HLO shardings, `Sharding` custom calls and GSPMD's manual regions."""
    shardy = ShardyAnnotations(module)
    if module.num_partitions == 1 and "meshes" not in shardy.header and not _has_markers(module):
        return  # a piece cut from a larger module may keep shardings that name a lost mesh; one device needs none
    _import_signature(module, shardy)
    if not any(map(_is_annotated, module.instructions())):
        return
    around = _manual_axes(module, shardy)
    # A boundary may be described by its neighbours, so all are read before any of those is rewritten.
    boundaries = {x: _read_boundary(x, shardy) for x in around if target(x) in (SHARDY_ENTER, SHARDY_LEAVE)}
    for instr, manual in around.items():
        if not instr.parent:
            continue
        if instr in boundaries:
            _import_boundary(instr, *boundaries[instr], manual)
        elif _is_annotated(instr):
            _import(instr, shardy, manual)
        elif instr.sharding and instr.sharding.has_mesh and (manual or not boundaries.keys().isdisjoint(instr.users)):
            _import_named(instr, manual)


def _has_markers(module: Module) -> bool:
    return any(target(instr) in SHARDY_TARGETS for instr in module.instructions())


def _is_annotated(instr: Instruction) -> bool:
    return target(instr) in SHARDY_TARGETS or "sharding" in shardy_attributes(instr.frontend_attributes)


def _manual_axes(module: Module, shardy: ShardyAnnotations) -> dict[Instruction, AxisNames]:
    """For each instruction, those of the regions around it; a boundary lies outside its own region.

    A computation that is called from regions with different axes gets a copy for each.
    """
    found: dict[Instruction, AxisNames] = {}
    versions: dict[Computation, dict[AxisNames, Computation]] = {}
    work: list[tuple[Computation, AxisNames]] = [(module.entry, frozenset())]

    def version(callee: Computation, axes: AxisNames) -> Computation:
        known = versions.setdefault(callee, {})
        if axes not in known:
            known[axes] = callee.clone() if known else callee
            work.append((known[axes], axes))
        return known[axes]

    while work:
        computation, around = work.pop()
        for instr, axes in _manual_axes_within(computation, around, shardy).items():
            found[instr] = axes
            if copies := {x: copy for x in instr.op.callees if (copy := version(x, axes)) is not x}:
                computation.update(instr, op=instr.op.map_callees(lambda callee: copies.get(callee, callee)))
    return found


def _manual_axes_within(
    computation: Computation, around: AxisNames, shardy: ShardyAnnotations
) -> dict[Instruction, AxisNames]:
    own: dict[Instruction, AxisNames] = {}
    for instr in computation:
        if target(instr) in (SHARDY_ENTER, SHARDY_LEAVE) and instr.operands:
            with errors_at(instr):
                own[instr] = shardy.manual_axes(instr)
    # A body that has no operands is known only by its results.
    bodies = {call: axes for x, axes in own.items() if target(x) == SHARDY_LEAVE for call in neighbouring_calls(x)}
    found: dict[Instruction, AxisNames] = {}
    passed_on: dict[Instruction, AxisNames] = {}
    for instr in computation.post_order():
        axes = around.union(bodies.get(instr, ()), *(passed_on[x] for x in instr.operands))
        found[instr] = axes - own[instr] if instr in own else axes
        passed_on[instr] = axes | own[instr] if instr in own and target(instr) == SHARDY_ENTER else found[instr]
    return found


def _import(instr: Instruction, shardy: ShardyAnnotations, manual: AxisNames) -> None:
    assert instr.parent
    b, kind = Builder(instr.parent, instr), target(instr)
    attributes = shardy_attributes(instr.frontend_attributes)
    with errors_at(instr):
        if kind in (SHARDY_RESULT, SHARDY_GROUP, SHARDY_BARRIER) and len(instr.operands) != 1:
            raise HloError(f"{kind} takes one operand, but has {len(instr.operands)}")
        is_identity = len(instr.operands) == 1 and compatible(instr.shape, instr.operands[0].shape)
        if kind in (SHARDY_RESULT, SHARDY_BARRIER) and not is_identity:
            raise HloError(f"{kind} must give the shape of its operand")
        if kind == SHARDY_GROUP:
            _import_group(b, instr, attributes.get("sharding_group_id", ""))
        elif kind == SHARDY_BARRIER:
            if allowed_direction(instr) is None:
                raise HloError("xla.sdy.allowed_direction must be 0 (none), 1 (forward), 2 (backward) or 3 (both)")
            instr.frontend_attributes = _not_imported(instr.frontend_attributes)
            b.computation.update(instr, op=ops.CustomCall(CONSTRAINT))
        elif "sharding" not in attributes:
            b.computation.replace(instr, instr.operands[0])
        elif kind in (SHARDY_RESULT, CONSTRAINT) and is_identity and not isinstance(instr.shape, TupleShape):
            (sharding,) = shardy.shardings(attributes["sharding"], 1)
            _replace(instr, emit_constraint(b, instr.operands[0], sharding, manual))
        else:
            _annotate(instr, shardy.shardings(attributes["sharding"], len(leaves_of(instr.shape))), manual)
            if kind == SHARDY_RESULT:
                b.computation.update(instr, op=ops.CustomCall(CONSTRAINT))


def _import_named(instr: Instruction, manual: AxisNames) -> None:
    """A named sharding in or before a manual computation. It leaves out the manual axes of the regions around it."""
    assert instr.parent
    parts, leaves = named_parts(instr), leaves_of(instr.shape)
    with errors_at(instr):
        shardings = [with_dimensions(part, leaf) for part, leaf in zip(parts, leaves, strict=True) if part]
        if shardings and marker(instr) == CONSTRAINT and instr.shape.is_array:
            _replace(instr, emit_constraint(Builder(instr.parent, instr), instr.operands[0], shardings[0], manual))
        elif manual and len(shardings) == len(leaves):
            _annotate(instr, shardings, manual)
        elif manual:
            instr.sharding = None


def _read_boundary(instr: Instruction, shardy: ShardyAnnotations) -> tuple[list[BoundaryValue], AxisNames]:
    values = shardy.boundary_values(instr)
    return values, shardy.manual_axes(instr) if values else frozenset()


def _import_boundary(instr: Instruction, values: Sequence[BoundaryValue], own: AxisNames, outer: AxisNames) -> None:
    assert instr.parent
    b, parts = Builder(instr.parent, instr), []
    for x, (sharding, _, outside, inside) in zip(instr.operands, values, strict=True):
        emit, shape = (emit_enter, inside) if target(instr) == SHARDY_ENTER else (emit_leave, outside)
        parts.append(emit(b, x, sharding, shape, outer, outer | own))
    if not isinstance(instr.shape, TupleShape):
        return _replace(instr, parts[0])
    for user in [user for user in instr.users if isinstance(user.op, ops.GetTupleElement)]:
        _replace(user, parts[user.op.index])
    if instr.parent:
        _replace(instr, whole := b.tuple_of(parts))
        b.computation.remove_dead(whole)


def _import_group(b: Builder, instr: Instruction, number: str) -> None:
    """Shardy's group only names a value, while GSPMD's stands between the value and its users."""
    if not (found := re.match(r"\d{1,18}\b", number)):
        raise HloError("xla.sdy.sharding_group_id must be a number")
    (x,) = instr.operands
    member = b.emit(ops.CustomCall(CONSTRAINT), x, shape=x.shape)
    member.sharding = Sharding(Uniform("unknown"), ShardGroup("as", int(found[0])))
    _replace(instr, replacement := member if instr.shape.arrays() else b.tuple_of(()))
    if replacement is not member:
        b.computation.remove_dead(replacement)
    if x is not b.computation.root:  # only now: a member that had lost its last user would have been removed
        b.computation.replace_uses(x, member)


def _replace(old: Instruction, new: Instruction) -> None:
    """Replace an instruction. A root's sharding is that of the computation's result, so a copy keeps it."""
    assert old.parent
    computation, is_placeholder = old.parent, target(old) == CONSTRAINT
    is_placeholder |= target(old) == SHARDY_LEAVE and any(named_parts(old))
    if old is computation.root and old.sharding and not is_placeholder and old.sharding != new.sharding:
        new = Builder(computation, old).emit(ops.Copy(), new, shape=old.shape)
        new.sharding = old.sharding
    computation.replace(old, new)


def _annotate(instr: Instruction, shardings: Sequence[NamedSharding], manual: AxisNames) -> None:
    """An HLO sharding is closed, so one that is open and splits nothing is better left unknown."""
    assert instr.parent
    parts = [
        UNKNOWN if x.open_dimensions and not any(x.dimensions) and not x.unreduced else to_gspmd(x, manual)
        for x in shardings
    ]
    if set(parts) <= {UNKNOWN}:
        instr.sharding = None
    else:
        instr.sharding = Sharding.tuple_of(parts) if isinstance(instr.shape, TupleShape) else parts[0]
        check_sharding(instr.sharding, instr.shape, 1)
    instr.frontend_attributes = _not_imported(instr.frontend_attributes)
    set_priorities(instr, [x.priorities for x in shardings])
    instr.parent.update(instr)


def _import_signature(module: Module, shardy: ShardyAnnotations) -> None:
    """Where the parameters are passed as one tuple, the header has their shardings and those of the results."""
    carriers = (next(iter(module.entry.parameters), None), module.entry.root)
    for key, instr in zip(_SIGNATURE_KEYS, carriers, strict=True):
        if instr and key in shardy.header:
            with errors_at(instr):
                _annotate(instr, shardy.shardings(shardy.header[key], len(leaves_of(instr.shape))), frozenset())
            module.extras = tuple(
                (name, f"{{{_not_imported(text[1:-1])}}}" if name == "frontend_attributes" else text)
                for name, text in module.extras
            )


def _not_imported(attributes: str) -> str:
    return frontend_text((key, value) for key, value in frontend_values(attributes).items() if key not in _IMPORTED)
