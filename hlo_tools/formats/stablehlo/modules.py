"""From the syntax of a file to its modules: functions, regions, and what any operation may carry."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from hlo_tools.errors import HloError, Source, UnsupportedError, nearest_hint
from hlo_tools.formats.stablehlo import bounds, rules
from hlo_tools.formats.stablehlo.annotations import annotate
from hlo_tools.formats.stablehlo.attributes import Attributes, struct
from hlo_tools.formats.stablehlo.grammar import parse_file
from hlo_tools.formats.stablehlo.lexer import File, Token
from hlo_tools.formats.stablehlo.locations import read_location
from hlo_tools.formats.stablehlo.shardings import sharding_of
from hlo_tools.formats.stablehlo.site import RULES, Body, Program, Site, Value, identifier
from hlo_tools.formats.stablehlo.syntax import FunctionType, Operation, value_name
from hlo_tools.formats.stablehlo.types import read_type
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module, ParameterAlias
from hlo_tools.ir.shapes import ArrayShape, Layout, Shape, Signature, TupleShape, compatible


def parse_modules(text: str, name: str, selection: object = None) -> Iterator[Module]:
    """Each module of a text: at least one. What stands between them is passed over."""
    source = Source(name, text)
    start: int | None = bounds.first_start(text)
    while start is not None:
        stream = bounds.FileTokens(File(source), start)
        yield from _modules(parse_file(stream), Token("", stream.file, start, start + 1))
        start = bounds.next_start(text, stream.end)


def _modules(operations: list[Operation], first: Token) -> Iterator[Module]:
    """Functions outside any module make one together."""
    modules = [operation for operation in operations if operation.name == "builtin.module"]
    if not modules:
        yield _module(first, Attributes({}), operations)
    for module in modules:
        contents = [operation for region in module.regions for operation in region.body]
        yield _module(module.token, Attributes(module.attributes), contents)


@contextmanager
def _blaming(token: Token) -> Iterator[None]:
    """Give a place to any error that has none."""
    try:
        yield
    except HloError as error:
        if error.place is None:
            subject = token.text.strip('"')
            error.place, error.message = token.place, f"{subject}: {error.message}" if token.type else error.message
        raise


def _module(token: Token, attributes: Attributes, contents: list[Operation]) -> Module:
    program = Program(_symbols(contents))
    with _blaming(token):
        main = _entry_name(program)
        module = Module(identifier(attributes.string("sym_name", main)), program.function(main))
        module.replica_count = attributes.integer("mhlo.num_replicas", 1)
        module.num_partitions = attributes.integer("mhlo.num_partitions", 1)
    while program.unread or program.bodies:
        _read_body(program, program.bodies.popleft() if program.bodies else _function(program, program.unread.pop()))
    with _blaming(program.symbols[main].token):
        _read_interface(module, program.symbols[main])
    module.stack_frames = program.frames.finish()
    module.name_uniquely()
    return module


def _symbols(contents: list[Operation]) -> dict[str, Operation]:
    symbols: dict[str, Operation] = {}
    for operation in contents:
        with _blaming(operation.token):
            if "sym_name" not in operation.attributes:
                raise HloError("a module holds named functions and meshes", hint="write func.func @main(...) {...}")
            name = Attributes(operation.attributes).string("sym_name")
            if symbols.setdefault(name, operation) is not operation:
                raise HloError(f"@{name} is defined twice")
    return symbols


def _entry_name(program: Program) -> str:
    functions = {name: found.attributes for name, found in program.symbols.items() if found.name == "func.func"}
    public = [name for name, attributes in functions.items() if attributes.get("sym_visibility") != "private"]
    if "main" not in functions and len(public) != 1:
        raise HloError("there is no function @main, nor a single public function to take for it")
    return "main" if "main" in functions else public[0]


def _attributes_of(function: Operation, key: str, count: int) -> list[Attributes]:
    """Those of each argument or of each result."""
    listed = Attributes(function.attributes).items(key) or [{}] * count
    if len(listed) != count:
        raise HloError(f"{key} must have {count} entries, but has {len(listed)}")
    return [struct(key, entry) for entry in listed]


def _function(program: Program, name: str) -> Body:
    function, b = program.symbols[name], Builder(program.functions[name])
    with _blaming(function.token):
        if len(function.regions) != 1:
            raise HloError(f"@{name} has no body")
        arguments = function.regions[0].arguments
        for argument, attributes in zip(arguments, _attributes_of(function, "arg_attrs", len(arguments)), strict=True):
            location = read_location(argument.location)
            parameter = b.parameter(read_type(argument.type).shape, identifier(location.name or argument.name.text[1:]))
            parameter.metadata, parameter.place = program.frames.metadata(location), argument.name.place
            annotate(program, parameter, attributes)
        body = Body(function.regions[0], b.computation, {}, function.token, partial(_returned, program, function))
        body.bind(b.computation.parameters)
    return body


def _returned(program: Program, function: Operation, b: Builder, results: list[Instruction]) -> Instruction:
    type = Attributes(function.attributes).of_kind("function_type", FunctionType, "a function's type")
    expected, found = TupleShape(read_type(t).shape for t in type.results), TupleShape(x.shape for x in results)
    if not compatible(expected, found):
        raise HloError(f"it returns {found}, but the function is declared to give {expected}")
    root = b.one_or_tuple(results)
    sharding = sharding_of(program, _attributes_of(function, "res_attrs", len(results)), root.shape)
    if sharding and len(results) == 1:  # the value may have a sharding of its own
        root = b.emit(ops.Copy(), root)
    root.sharding = sharding or root.sharding
    return root


def _read_interface(module: Module, main: Operation) -> None:
    """Donation and layouts, which only the entry has."""
    parameters, result = module.entry.signature
    count = len(main.attributes["function_type"].results)
    arguments, results = _attributes_of(main, "arg_attrs", len(parameters)), _attributes_of(main, "res_attrs", count)
    aliases = []
    for number, attributes in enumerate(arguments):
        if "tf.aliasing_output" in attributes:
            aliases.append(ParameterAlias((attributes.integer("tf.aliasing_output"),) * (count != 1), number))
        elif attributes.flag("jax.buffer_donor"):
            module.donors += ((number, ()),)
    module.aliases = tuple(sorted(aliases))
    if count != 1 and isinstance(result, TupleShape):
        result = TupleShape(map(_laid_out, result.elements, results))
    else:
        result = _laid_out(result, results[0])
    module.entry_layout = Signature(tuple(map(_laid_out, parameters, arguments)), result)


def _laid_out(shape: Shape, attributes: Attributes) -> Shape:
    found = re.match(r"\{(\d{1,2}(?:,\d{1,2})*)(?::(.*))?\}", attributes.string("mhlo.layout_mode", "default"))
    if not found or not isinstance(shape, ArrayShape):
        return shape.without_layout()
    order = tuple(map(int, found[1].split(",")))
    if sorted(order) != list(range(shape.rank)):
        raise HloError(f"the layout {found[0]} does not suit {shape}")
    return ArrayShape(shape.type, shape.dims, Layout(order, found[2] or ""), shape.dynamic)


def _read_body(program: Program, body: Body) -> None:
    operations = body.region.body
    if not operations or not operations[-1].name.endswith(".return"):
        raise (operations[-1].token if operations else body.owner).error("a region must end with a return")
    for operation in operations[:-1]:
        with _blaming(operation.token):
            _read_operation(Site(program, body, operation))
    with _blaming(operations[-1].token):
        results = [body.value(value_name(use), use).instr for use in operations[-1].operands]
        body.computation.root = body.finish(Builder(body.computation), results)


def _read_operation(site: Site) -> None:
    operation = site.operation
    name = re.sub(r"^mhlo\.", "stablehlo.", operation.name)  # its ancestor, which agrees where both have an operation
    if name not in RULES:
        raise UnsupportedError("this operation is not known", hint=nearest_hint(name, RULES))
    _check_operands(site)
    given = rules.apply(RULES[name], site)
    if isinstance(given, Instruction):
        if given not in site.operands:
            annotate(site.program, given, site.attributes, site.body.manual_axes)
        given = [given] if len(site.types) == 1 else site.elements(given) if site.types else []
    if not compatible(found := TupleShape(x.shape for x in given), written := TupleShape(site.shapes)):
        raise HloError(f"the results are written as {written}, but the operands give {found}")
    if operation.results and len(operation.results) != len(given):
        raise HloError(f"it has {len(given)} results, but {len(operation.results)} are named")
    for result, instr, type in zip(operation.results, given, site.types, strict=False):
        site.body.define(result, Value(instr, type.quantization), operation.token)


def _check_operands(site: Site) -> None:
    if (types := site.operation.type.operands) is None:
        return
    if len(types) != len(site.operands):
        raise HloError(f"it has {len(site.operands)} operands, but types for {len(types)}")
    for use, operand, type in zip(site.operation.operands, site.operands, types, strict=True):
        if not compatible(written := read_type(type).shape, operand.shape):
            raise type.error(f"{use.text} is {operand.shape}, but is used as {written}")
