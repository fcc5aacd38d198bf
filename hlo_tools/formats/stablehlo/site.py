"""What a rule works with: one operation, its operands as instructions, and a builder that stands in its place."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from hlo_tools.errors import HloError, ShapeError, UnsupportedError
from hlo_tools.formats.selection import SizesNeeded
from hlo_tools.formats.stablehlo.attributes import Attributes
from hlo_tools.formats.stablehlo.lexer import Token
from hlo_tools.formats.stablehlo.locations import FrameTables, read_location
from hlo_tools.formats.stablehlo.refinement import is_symbolic, refined
from hlo_tools.formats.stablehlo.size_arithmetic import folded, size_constant
from hlo_tools.formats.stablehlo.syntax import Operation, Region, value_name
from hlo_tools.formats.stablehlo.types import Quantization, read_type
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.op import Op
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape, compatible

_MAX_DEPTH = 100  # of bodies that are read while another is, which takes Python's stack


class Value(NamedTuple):
    instr: Instruction
    quantization: Quantization | None = None


Finish = Callable[[Builder, list[Instruction]], Instruction]  # from what a region returns to its computation's root


@dataclass(eq=False)
class Body:
    """A region whose computation has its parameters, and nothing else yet."""

    region: Region
    computation: Computation
    scope: dict[str, Value]
    owner: Token
    finish: Finish | None = Builder.one_or_tuple  # None for a region that is inlined in another
    manual_axes: frozenset[str] = frozenset()
    results: list[Instruction] | None = None  # once it is read

    def value(self, name: str, use: Token) -> Value:
        if name not in self.scope:
            raise use.error(f"{use.text} is not defined here")
        return self.scope[name]

    def define(self, name: str, value: Value, where: Token) -> None:
        if self.scope.setdefault(name, value) is not value:
            raise where.error(f"{name} is defined twice")

    def fix(self, position: int, constant: Literal) -> None:
        """Have an argument read as the constant that it always is."""
        self.scope[value_name(self.region.arguments[position].name)] = Value(
            Builder(self.computation).literal(constant)
        )

    def bind(self, parameters: Sequence[Instruction]) -> None:
        arguments = self.region.arguments
        if len(arguments) != len(parameters):
            raise self.owner.error(f"a region has {len(arguments)} arguments, but must have {len(parameters)}")
        for argument, parameter in zip(arguments, parameters, strict=True):
            type = read_type(argument.type)
            if not compatible(type.shape, parameter.shape):
                raise argument.type.error(f"this is {type.shape}, but the value is {parameter.shape}")
            self.define(value_name(argument.name), Value(parameter, type.quantization), argument.name)


@dataclass
class ModuleContext:
    """One module while it is read.

    Bodies wait in a queue, so that regions and calls may nest to any depth. Only shape refinement cannot wait.
    """

    symbols: dict[str, Operation]
    read: Callable[[ModuleContext, Body], list[Instruction]]
    refines: bool = False
    has_unknowns: bool = False
    has_sizes: bool = False  # whether the user gave values for the entry's symbolic sizes
    sizes_needed: SizesNeeded | None = None  # the error for whatever needs a size, if the entry's have no values
    functions: dict[Hashable, Body] = field(default_factory=dict)
    precedents: dict[Hashable, Instruction] = field(default_factory=dict)  # see `modules._read_or_repeat`
    bodies: deque[Body] = field(default_factory=deque)
    being_read: list[Body] = field(default_factory=list)
    frames: FrameTables = field(default_factory=FrameTables)

    def symbol(self, name: str, kind: str) -> Operation:
        if name not in self.symbols or self.symbols[name].name != kind:
            raise HloError(f"no {kind} is named @{name}")
        return self.symbols[name]

    def metadata(self, operation: Operation) -> str:
        return self.frames.metadata(read_location(operation.location)) if operation.location else ""

    def mesh(self, name: str) -> object:
        return self.symbol(name, "sdy.mesh").attributes.get("mesh")

    def results_of(self, body: Body) -> list[Instruction]:
        """What a body returns. It is read now, unless it has been."""
        if body.results is None:
            if body in self.being_read:
                raise HloError(f"@{body.computation.name} calls itself")
            if len(self.being_read) > _MAX_DEPTH:
                raise HloError(f"calls and regions with symbolic sizes are nested more than {_MAX_DEPTH} deep")
            self.being_read.append(body)
            body.results = self.read(self, body)
            self.being_read.pop()
        return body.results


@contextmanager
def blaming(token: Token, subject: str | None = None) -> Iterator[None]:
    """Give a place to any error that has none."""
    try:
        yield
    except SizesNeeded:  # which is the fault of no line
        raise
    except HloError as error:
        if error.place is None:
            subject = subject or token.text.strip('"')
            error.place, error.message = token.place, f"{subject}: {error.message}" if token.type else error.message
        raise


def identifier(name: str) -> str:
    """The nearest name that HLO text can hold."""
    plain = "".join(c if c.isascii() and (c.isalnum() or c in "._-") else "_" for c in name)
    return plain if plain[:1].isalpha() or plain[:1] == "_" else f"_{plain}"


class Site(Builder):
    def __init__(self, context: ModuleContext, body: Body, operation: Operation, values: list[Value]) -> None:
        super().__init__(body.computation)
        self.context, self.body, self.operation = context, body, operation
        self.attributes = Attributes(operation.attributes)
        self.values = values
        self.operands = [value.instr for value in self.values]
        written, arrow = operation.type.results, operation.type.result_attributes is not None
        self.types = [read_type(type) for type in written[0 if arrow else len(written) - len(operation.results) :]]
        self.shapes = [type.shape for type in self.types]
        self.metadata = context.metadata(operation)
        self.place = operation.token.place
        self.opened: list[Body] = []  # its regions and callees
        self.emitted: list[Instruction] = []

    def emit(self, op: Op, *operands: Instruction, shape: Shape | None = None, name: str | None = None) -> Instruction:
        shape = shape or op.infer(*(x.shape for x in operands))
        if self.context.refines and (literal := folded(op, operands, shape)):
            op, operands = ops.Constant(literal), ()
        instr = super().emit(op, *operands, shape=shape, name=name)
        instr.metadata, instr.place = self.metadata, self.place
        self.emitted.append(instr)
        return instr

    def adopt(self, draft: Instruction) -> Instruction:
        """Drafts join in the order in which they were made, as if each had been emitted then."""
        if draft.parent is None:
            drafts = post_order([draft], lambda instr: [x for x in instr.operands if x.parent is None])
            for instr in sorted(drafts, key=lambda instr: instr.serial):
                instr.metadata, instr.place = self.metadata, self.place
                self.emitted += self.computation.adopt(instr)
        return draft

    @property
    def shape(self) -> Shape:
        """HLO gives several results as a tuple."""
        return self.shapes[0] if len(self.shapes) == 1 else TupleShape(self.shapes)

    @property
    def array(self) -> ArrayShape:
        if not isinstance(self.shape, ArrayShape):
            raise HloError(f"the result must be one tensor, but is {self.shape}")
        return self.shape

    def become(self, op: Op, operands: Sequence[Instruction] | None = None, shape: Shape | None = None) -> Instruction:
        """The usual translation: one instruction with the same operands and results, which the verifier checks."""
        operands, shape = self.operands if operands is None else operands, shape or self.shape
        if self.context.refines and is_symbolic(shape):
            for body in self.opened:
                self.context.results_of(body)
            try:
                shape = refined(shape, op.infer(*(x.shape for x in operands)))
            except ShapeError:
                if not self.context.sizes_needed:
                    raise
        return self.emit(op, *operands, shape=shape)

    def take_sizes(self, *found: Shape) -> None:
        """Refine the result by these shapes, for a rule that needs it before it emits."""
        if self.context.refines and len(self.shapes) == 1:
            for shape in found:
                self.shapes = [refined(self.shape, shape)]

    def arrays(self, count: int | None = None) -> list[Instruction]:
        """The operands, for a rule that looks into their shapes."""
        if count is not None and len(self.operands) != count:
            raise HloError(f"it takes {count} operand{'s' * (count != 1)}, but has {len(self.operands)}")
        if not self.operands or not all(isinstance(x.shape, ArrayShape) for x in self.operands):
            raise HloError("its operands must be tensors")
        return self.operands

    def elements(self, x: Instruction) -> list[Instruction]:
        if not isinstance(x.shape, TupleShape):
            raise HloError(f"expected a tuple, but found {x.shape}")
        return [self.emit(ops.GetTupleElement(n), x, shape=shape) for n, shape in enumerate(x.shape.elements)]

    def regions(self, count: int) -> list[Region]:
        if len(self.operation.regions) != count:
            raise HloError(f"it takes {count} region{'s' * (count != 1)}, but has {len(self.operation.regions)}")
        return self.operation.regions

    def captured(self, *regions: Region) -> dict[str, Value]:
        """The outer values that must be passed to these regions. Scalars and sizes are repeated inside, if constant."""
        used = {name: self.body.value(name, use) for region in regions for name, use in region.free.items()}
        repeats = size_constant if self.context.refines else lambda _: None
        return {name: x for name, x in used.items() if not _is_scalar_constant(x.instr) and not repeats(x.instr)}

    def open(self, region: Region, b: Builder, inputs: Sequence[Instruction], captured: dict[str, Value]) -> Body:
        """Have `region` read into the computation of `b`. `inputs` are its arguments and then the captured values."""
        body = Body(region, b.computation, {}, self.operation.token, manual_axes=self.body.manual_axes)
        count = len(inputs) - len(captured)
        passed, copies = dict(zip(captured, inputs[count:], strict=True)), dict[Instruction, Instruction]()
        for name, use in region.free.items():
            outer = self.body.value(name, use)
            body.scope[name] = outer._replace(instr=passed.get(name) or _repeated(outer.instr, b, copies, use))
        body.bind(inputs[:count])
        self.context.bodies.append(body)
        self.opened.append(body)
        return body

    def inlined(self, region: Region, inputs: Sequence[Instruction]) -> list[Instruction]:
        """Read a region in the place of the operation, and give what it returns."""
        scope = {name: self.body.value(name, use) for name, use in region.free.items()}
        body = Body(region, self.computation, scope, self.operation.token, None, self.body.manual_axes)
        body.bind(inputs)
        return self.context.results_of(body)

    def applied(self, region: Region) -> Computation:
        """A region that takes nothing but its arguments, as reducers and comparators do."""
        b = Builder(Computation("region"))
        self.open(region, b, [b.parameter(read_type(argument.type).shape) for argument in region.arguments], {})
        return b.computation


def _is_scalar_constant(x: Instruction) -> bool:
    source = x.operands[0] if isinstance(x.op, ops.Broadcast) and x.operands else x
    return isinstance(source.op, ops.Constant) and not source.array.rank


def _repeated(x: Instruction, b: Builder, copies: dict[Instruction, Instruction], use: Token) -> Instruction:
    """Compute an outer value again inside a region, which is possible where it depends on constants alone."""
    for instr in post_order([x], lambda instr: () if instr in copies else instr.operands):
        if isinstance(instr.op, ops.Parameter) or instr.op.has_side_effect:
            raise UnsupportedError(f"in HLO this region can capture only constants, not {use.text}", place=use.place)
        if instr not in copies:
            copies[instr] = b.computation.add(instr.copy(copies[operand] for operand in instr.operands))
    return copies[x]


# A rule gives the operation's results, or one instruction that is its result or the tuple of them.
Rule = Callable[[Site], Instruction | list[Instruction]]
RULES: dict[str, Rule] = {}


def rule_name(name: str) -> str:
    """MHLO is the ancestor of StableHLO and CHLO, and agrees with them where it has the same operation."""
    if name in RULES or not name.startswith("mhlo."):
        return name
    short = name.removeprefix("mhlo.")
    spellings = (f"stablehlo.{short}", f"stablehlo.{short.replace('-', '_')}", f"chlo.{short}")
    return next((spelling for spelling in spellings if spelling in RULES), name)


def reads(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule. A name with no dialect is StableHLO's."""

    def register(rule: Rule) -> Rule:
        RULES.update((name if "." in name else f"stablehlo.{name}", rule) for name in names)
        return rule

    return register
