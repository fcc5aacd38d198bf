"""From a module to its text: functions, regions, and what any instruction may carry."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

from hlo_tools.errors import Place, UnsupportedError
from hlo_tools.formats.stablehlo_writer import interface, rules  # noqa: F401  (importing registers the rules)
from hlo_tools.formats.stablehlo_writer.annotations import leaf_shardings, leaves
from hlo_tools.formats.stablehlo_writer.locations import Locations
from hlo_tools.formats.stablehlo_writer.site import RULES, Block, Site, Value, names, types
from hlo_tools.formats.stablehlo_writer.syntax import Names, dictionary, spaced, symbol, type_text
from hlo_tools.formats.stablehlo_writer.unknowns import came_from_mlir, write_unknown
from hlo_tools.ir import ops
from hlo_tools.ir.general_attributes import COMPUTATION_ATTRIBUTES, HEADER_ATTRIBUTES, INSTRUCTION_ATTRIBUTES
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import OPCODES, Op
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape
from hlo_tools.ir.unknowns import NEWER

_ASYNCHRONOUS = (
    *(ops.AsyncStart, ops.AsyncUpdate, ops.AsyncDone, ops.CopyStart, ops.CopyDone),
    *(ops.AllGatherStart, ops.AllGatherDone, ops.AllReduceStart, ops.AllReduceDone),
    *(ops.CollectivePermuteStart, ops.CollectivePermuteDone),
)
NO_COUNTERPART: dict[type[Op], str] = {
    **dict.fromkeys(_ASYNCHRONOUS, "StableHLO cannot hold an operation that is under way"),
    ops.Bitcast: "StableHLO has no layouts to read memory through",
    ops.Fusion: "StableHLO has no fusions",
    ops.RngGetAndUpdateState: "StableHLO has no global random state",
    ops.ScaledDot: "StableHLO has no dot with scales",
    ops.Scan: "StableHLO has no scan",
    ops.Shuffle: "StableHLO has no shuffle",
    ops.StochasticConvert: "StableHLO has no stochastic rounding",
}

# A region that would be deeper than this, or that would repeat a longer computation, only calls a function.
# That keeps the text linear in the module's size, and the recursion shallow.
_DEEPEST_REGION = 16
_LONGEST_REPEATED = 32


class Written(NamedTuple):
    text: str
    losses: list[str]  # the hints to a compiler that StableHLO has no place for


def write_module(module: Module) -> Written:
    """The module must be verified. Raises UnsupportedError, which names an instruction that has no form."""
    writer = _Writer(module)
    return Written(writer.text(), list(writer.losses))


@contextmanager
def _blaming(kind: str, name: str, place: Place | None = None) -> Iterator[None]:
    """Name the innermost thing that was being written."""
    try:
        yield
    except UnsupportedError as error:
        if not error.message.startswith("cannot write "):
            error.message = f"cannot write {kind} %{name} as StableHLO: {error.message}"
            error.place = place
        raise


class _Writer:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.losses: dict[str, None] = {}
        self._locations = Locations(module.stack_frames)
        self._symbols, self._functions = Names(), dict[Computation, str]()
        self._unwritten: deque[Computation] = deque()
        reached = post_order([module.entry], Computation.callees)
        for computation in reached:
            with _blaming("computation", computation.name):
                _refuse_unknown(dict(computation.extras), COMPUTATION_ATTRIBUTES)
        with _blaming("module", module.name):
            _refuse_unknown(dict(module.extras), HEADER_ATTRIBUTES)
        self._callers = Counter(callee for computation in reached for callee in computation.callees())

    def text(self) -> str:
        module = self.module
        lines = [f"module {symbol(module.name)} attributes {dictionary(interface.module_attributes(module))} {{"]
        self.function(module.entry)
        while self._unwritten:
            lines += self._function_lines(self._unwritten.popleft())
        if any(alias.must for alias in module.aliases):
            self.losses["the difference between must-alias and may-alias"] = None
        return "\n".join([*lines, "}", *self._locations.definitions(), ""])

    def function(self, computation: Computation) -> str:
        """Its symbol. The function itself waits in a queue, so that calls may nest to any depth."""
        if computation not in self._functions:
            name = "main" if computation is self.module.entry else computation.name
            self._functions[computation] = symbol(self._symbols.fresh(name))
            self._unwritten.append(computation)
        return self._functions[computation]

    def region(self, outer: Block, callee: Computation, arguments: list[Value], results: Sequence[Shape]) -> str:
        block = Block(outer.names, outer.depth + 1)
        may_repeat = len(callee) <= _LONGEST_REPEATED and not callee.callees()
        if block.depth > _DEEPEST_REGION or (self._callers[callee] > 1 and not may_repeat):
            callee = _forwarding(callee)
        self._body(block, callee, arguments, results, "stablehlo.return")
        return "\n".join(["{", *block.lines, outer.margin + "}"])

    def channel(self, id: int) -> int:
        """In StableHLO, only a positive number is a channel."""
        return id if id > 0 else self._last_channel + 1 - id

    @cached_property
    def receives(self) -> dict[int | None, Instruction]:
        """A recv for each channel."""
        return {instr.op.channel_id: instr for instr in self.module.instructions() if isinstance(instr.op, ops.Recv)}

    @cached_property
    def _last_channel(self) -> int:
        return max(0, *(getattr(instr.op, "channel_id", None) or 0 for instr in self.module.instructions()))

    def _function_lines(self, computation: Computation) -> list[str]:
        block, arguments, declarations = Block(), list[Value](), list[str]()
        argument_attributes, result_attributes = interface.function_attributes(self.module, computation)
        for parameter in computation.parameters:
            for value in block.arguments(parameter):
                with _blaming("parameter", parameter.name, parameter.place):
                    attributes = dictionary(argument_attributes[len(arguments)])
                    declarations.append(spaced(value.declaration, attributes, self._locations.of(parameter)))
                    arguments.append(value)
        shapes = leaves(computation.root.shape)
        self._body(block, computation, arguments, shapes, "return")
        results = ", ".join(spaced(type_text(x), dictionary(y)) for x, y in zip(shapes, result_attributes, strict=True))
        if results:
            results = f"-> ({results})" if len(shapes) > 1 or result_attributes[0] else f"-> {results}"
        visibility = "public" if computation is self.module.entry else "private"
        signature = f"{self._functions[computation]}({', '.join(declarations)})"
        return [spaced("  func.func", visibility, signature, results, "{"), *block.lines, "  }"]

    def _body(
        self, block: Block, computation: Computation, arguments: list[Value], results: Sequence[Shape], terminator: str
    ) -> None:
        rest = iter(arguments)
        passed = {x: [[next(rest) for _ in leaves(x.shape)]] for x in computation.parameters}
        values: dict[Instruction, list[Value]] = {}
        for instr in computation.post_order():
            inputs = passed.get(instr) or [values[operand] for operand in instr.operands]
            with _blaming(instr.opcode, instr.name, instr.place):
                values[instr] = _write(Site(self, block, instr, inputs, self._locations.of(instr)))
        returned = Site(self, block, computation.root, [], "").cast(values[computation.root], results)
        block.add(terminator, f"{names(returned)} : {types(returned)}" if returned else "")


def _forwarding(callee: Computation) -> Computation:
    """A computation that only calls `callee`."""
    computation = Computation(callee.name)
    operands = tuple(computation.add(Instruction(x.op, (), x.shape, x.name)) for x in callee.parameters)
    computation.root = computation.add(Instruction(ops.Call(callee), operands, callee.root.shape))
    return computation


def _refuse_unknown(attributes: Iterable[str], known: Sequence[str]) -> None:
    """Leaving one out might change the results."""
    for name in attributes:
        if name not in known:
            raise UnsupportedError(f"the attribute {name!r} is unknown", hint=NEWER)


def _write(site: Site) -> list[Value]:
    instr = site.instr
    if isinstance(instr.op, ops.Unknown) and came_from_mlir(instr.op):
        return write_unknown(instr.op, site)
    if isinstance(instr.op, ops.Unknown) and instr.op.name in OPCODES:
        _refuse_unknown((attribute.name for attribute in instr.op.kept), ())
    if (rule := RULES.get(type(instr.op))) is None:
        hint = None if type(instr.op) in NO_COUNTERPART else NEWER
        raise UnsupportedError(NO_COUNTERPART.get(type(instr.op), "the opcode is unknown"), hint=hint)
    if instr.extras:
        _refuse_unknown(dict(instr.extras), INSTRUCTION_ATTRIBUTES)
        site.writer.losses |= dict.fromkeys(dict(instr.extras))
    if instr.control_predecessors:
        site.lose("control dependencies")
    if instr.backend_config and not isinstance(instr.op, ops.CustomCall):
        site.lose("backend configs outside custom calls")
    values = rule(instr.op, site)
    return _with_shardings(site, values) if instr.sharding and not isinstance(instr.op, ops.Send | ops.Recv) else values


def _with_shardings(site: Site, values: list[Value]) -> list[Value]:
    """A copy, a tuple or its element is no operation, so a sharding that it changes needs one to stand on."""
    instr = site.instr
    is_function_root = not site.block.depth and instr.parent is not None and instr is instr.parent.root
    if is_function_root and isinstance(instr.shape, TupleShape):  # the function's results have them
        return values
    return [
        site.identity(x, x.shape, wanted) if x.sharding != wanted and isinstance(x.shape, ArrayShape) else x
        for x, wanted in zip(values, leaf_shardings(instr), strict=True)
    ]
