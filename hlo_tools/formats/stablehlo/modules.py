"""From the syntax of a file to its modules: their symbols, and each operation of their regions in turn."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from hlo_tools.errors import HloError, Source
from hlo_tools.formats.selection import DEFAULT, Selection
from hlo_tools.formats.stablehlo import bounds, rules
from hlo_tools.formats.stablehlo.annotations import annotate, frontend_attributes_of
from hlo_tools.formats.stablehlo.attributes import Attributes
from hlo_tools.formats.stablehlo.entries import Entry, entry_name
from hlo_tools.formats.stablehlo.exported import Export
from hlo_tools.formats.stablehlo.functions import Function
from hlo_tools.formats.stablehlo.grammar import parse_file
from hlo_tools.formats.stablehlo.inherent import nearest_attribute, unknown_attributes
from hlo_tools.formats.stablehlo.lexer import File, Token
from hlo_tools.formats.stablehlo.refinement import needs_refinement
from hlo_tools.formats.stablehlo.site import RULES, Body, ModuleContext, Site, Value, blaming, identifier, rule_name
from hlo_tools.formats.stablehlo.size_arithmetic import size_constant
from hlo_tools.formats.stablehlo.syntax import Operation, value_name
from hlo_tools.formats.stablehlo.types import read_type
from hlo_tools.formats.stablehlo.unknowns import keep_attributes, unknown_operation
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Trait
from hlo_tools.ir.shapes import TupleShape, compatible
from hlo_tools.ir.unknowns import remarks_on_unknowns
from hlo_tools.ir.verifier import verify


def parse_modules(
    text: str, name: str, selection: Selection = DEFAULT, export: Export | None = None
) -> Iterator[Module]:
    """Each module of a text: at least one. What stands between them is passed over."""
    source, refines = Source(name, text), needs_refinement(text)
    start: int | None = bounds.first_start(text)
    while start is not None:
        stream = bounds.FileTokens(File(source), start)
        whole = Operation("builtin.module", Token("", stream.file, start, start + 1))
        for module, contents in _modules(whole, parse_file(stream)):
            yield _refined_or_as_written(module, _symbols(contents), refines, selection, export)
        start = bounds.next_start(text, stream.end)


def _modules(outer: Operation, contents: list[Operation]) -> Iterator[tuple[Operation, list[Operation]]]:
    """Functions outside any module make one together. A module with no function stands for the modules in it."""
    inner = [operation for operation in contents if operation.name == "builtin.module"]
    if not inner or (outer.regions and any(operation.name == "func.func" for operation in contents)):
        yield outer, contents
        return
    for module in inner:
        yield from _modules(module, [operation for region in module.regions for operation in region.body])


def _refined_or_as_written(
    operation: Operation, symbols: dict[str, Operation], refines: bool, selection: Selection, export: Export | None
) -> Module:
    """Refinement can fail where each `?` may stay, as in a loop whose state grows. Given sizes must hold, though."""
    context = ModuleContext(symbols, _read_body, refines)
    try:
        module = _module(operation, context, selection, export)
        if refines and not context.has_sizes:
            verify(module)
    except HloError:
        if refines and not context.has_sizes:
            with suppress(HloError):
                return _module(operation, ModuleContext(symbols, _read_body), selection, export)
        raise
    return module


def _module(operation: Operation, context: ModuleContext, selection: Selection, export: Export | None) -> Module:
    attributes = Attributes(operation.attributes)
    with blaming(operation.token):
        main = Function(context, entry_name(context, selection.entry))
        name = identifier(attributes.string("sym_name", main.name))
        replicas, partitions = (attributes.integer(f"mhlo.num_{what}", 1) for what in ("replicas", "partitions"))
    with blaming(main.operation.token, f"@{main.name}"):
        entry = Entry(main, selection, export if main.name == "main" else None)
        module = Module(name, entry.open(name), replica_count=replicas, num_partitions=partitions)
        while context.bodies:
            context.results_of(context.bodies.popleft())
        entry.read_interface(module)
        if frontend := frontend_attributes_of(attributes.struct("mhlo.frontend_attributes").values):
            module.extras += (("frontend_attributes", f"{{{frontend}}}"),)  # Shardy's meshes are among them
    if context.sizes_needed:
        module.sizes_needed = context.sizes_needed
        module.remarks += (f"{name} has symbolic sizes: {context.sizes_needed.signature.advice}",)
    module.stack_frames = context.frames.finish()
    module.name_uniquely()
    if context.has_unknowns:
        module.remarks += remarks_on_unknowns(module)
    return module


def _symbols(contents: list[Operation]) -> dict[str, Operation]:
    symbols: dict[str, Operation] = {}
    for operation in (operation for operation in contents if operation.name != "builtin.module"):
        with blaming(operation.token):
            if "sym_name" not in operation.attributes:
                raise HloError("a module holds named functions and meshes", hint="write func.func @main(...) {...}")
            name = Attributes(operation.attributes).string("sym_name")
            if symbols.setdefault(name, operation) is not operation:
                raise HloError(f"@{name} is defined twice")
    return symbols


def _read_body(context: ModuleContext, body: Body) -> list[Instruction]:
    operations = body.region.body
    if not operations or not operations[-1].name.endswith(".return"):
        raise (operations[-1].token if operations else body.owner).error("a region must end with a return")
    for operation in operations[:-1]:
        _read_or_repeat(context, body, operation)
    with blaming(operations[-1].token):
        results = [body.value(value_name(use), use).instr for use in operations[-1].operands]
        if body.finish:
            body.computation.root = body.finish(Builder(body.computation), results)
            if context.refines:  # what is left of the size arithmetic
                body.computation.remove_dead(*filter(size_constant, body.computation))
    return results


def _read_or_repeat(context: ModuleContext, body: Body, operation: Operation) -> None:
    """Where a line became one instruction on its own operands, so do later lines of its form, without the rule."""
    values = [body.value(value_name(use), use) for use in operation.operands]
    operands = tuple([value.instr for value in values])
    is_plain = operation.form and len(operation.results) == 1 and not any(value.quantization for value in values)
    key = (operation.form, *[x.shape for x in operands]) if is_plain and not context.refines else None
    if precedent := context.precedents.get(key):
        instr = body.computation.add(Instruction(precedent.op, operands, precedent.shape))
        instr.metadata, instr.place = context.metadata(operation), operation.token.place
        body.define(operation.results[0], Value(instr), operation.token)
        return
    with blaming(operation.token):
        _read_operation(site := Site(context, body, operation, values))
    if key and _is_precedent(result := body.scope[operation.results[0]].instr, site.emitted, operands):
        context.precedents[key] = result


def _is_precedent(result: Instruction, emitted: list[Instruction], operands: tuple[Instruction, ...]) -> bool:
    """With an operand given twice, it would not show if the rule had reordered them."""
    is_simple = result.op.traits & (Trait.ELEMENTWISE | Trait.MOVES_DATA) or type(result.op) in (ops.Call, ops.Constant)
    is_bare = result.name == result.op.opcode and not (result.sharding or result.frontend_attributes or result.extras)
    is_whole = emitted == [result] and result.operands == operands and len(set(operands)) == len(operands)
    return bool(is_simple) and is_bare and is_whole


def _read_operation(site: Site) -> None:
    operation, name = site.operation, rule_name(site.operation.name)
    _check_operands(site)
    given = rules.apply(RULES[name], site) if name in RULES else unknown_operation(site)
    if name in RULES and (unknown := _meaningful_unknowns(site, name, given)):
        keep_attributes(site, unknown, nearest_attribute(unknown[0][0], name))
    if isinstance(given, Instruction):
        if given not in site.operands:
            annotate(site.context, given, site.attributes, site.body.manual_axes)
        given = [given] if len(site.types) == 1 else site.elements(given) if site.types else []
    if not compatible(found := TupleShape(x.shape for x in given), written := TupleShape(site.shapes)):
        raise HloError(f"the results are written as {written}, but the operands give {found}")
    if operation.results and len(operation.results) != len(given):
        raise HloError(f"it has {len(given)} results, but {len(operation.results)} are named")
    for result, instr, type in zip(operation.results, given, site.types, strict=False):
        site.body.define(result, Value(instr, type.quantization), operation.token)


def _meaningful_unknowns(site: Site, name: str, given: object) -> list[tuple[str, Any]]:
    """Producers hang notes of their own on custom calls. XLA drops them, so the target never sees one."""
    unknown = list(unknown_attributes(site.operation, name))
    if name == "stablehlo.custom_call" and isinstance(given, Instruction) and isinstance(given.op, ops.CustomCall):
        return [(key, value) for key, value in unknown if key in site.operation.properties]
    return unknown


def _check_operands(site: Site) -> None:
    if (types := site.operation.type.operands) is None:
        return
    if len(types) != len(site.operands):
        raise HloError(f"it has {len(site.operands)} operands, but types for {len(types)}")
    for use, operand, type in zip(site.operation.operands, site.operands, types, strict=True):
        if not compatible(written := read_type(type).shape, operand.shape):
            raise type.error(f"{use.text} is {operand.shape}, but is used as {written}")
