"""Checking a module: each instruction against its op's rules, then what holds between instructions."""

from __future__ import annotations

import re
from collections.abc import Iterable
from operator import attrgetter

from hlo_tools.errors import HloError, Place, ShapeError
from hlo_tools.ir import ops
from hlo_tools.ir.entries import frontend_values
from hlo_tools.ir.graph import Computation, Instruction, post_order, predecessors
from hlo_tools.ir.mixed_precision import Form, check_allowing_mixed
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Op, Trait
from hlo_tools.ir.ops.checks import check_same, check_shape, part_at
from hlo_tools.ir.shapes import Shape, Signature, TupleShape, braces
from hlo_tools.ir.sharded_shapes import check_sharding

Application = tuple[object, ...]  # an op with its shapes, and whatever else its validity depends on

_ATTRIBUTE_VALUE = r"=(\{([^{}]|\{[^{}]*\})*\}|[^\s,]*)"

# Which ops may come right before each later step of an asynchronous operation.
_FOLLOWS: dict[type[Op], tuple[type[Op], ...]] = {
    ops.AsyncUpdate: (ops.AsyncStart, ops.AsyncUpdate),
    ops.AsyncDone: (ops.AsyncStart, ops.AsyncUpdate),
    ops.CopyDone: (ops.CopyStart,),
    ops.AllReduceDone: (ops.AllReduceStart,),
    ops.AllGatherDone: (ops.AllGatherStart,),
    ops.CollectivePermuteDone: (ops.CollectivePermuteStart,),
}
_UNFINISHED = {start for starts in _FOLLOWS.values() for start in starts}
_NEEDS_CONTEXT = {*_FOLLOWS, *_UNFINISHED, ops.SendDone, ops.RecvDone}


def verify(module: Module) -> None:
    """Raise HloError, with the place in the source, unless the module is valid. It may have mixed precision."""
    _Verifier(module, allow_mixed_precision=True).check_all()


def verified_clone(module: Module) -> Module:
    """`verify`, then a copy in which `verify_edits` will look only at what is edited from now on."""
    verifier = _Verifier(module, allow_mixed_precision=True)
    verifier.check_all()
    copy = module.clone()
    if not verifier.has_mixed_precision:
        for computation in copy.computations():
            _note_verified(computation)
    return copy


def verify_edits(module: Module, valid: set[Application] | None = None) -> None:
    """Like `verify`, but only for what has been edited since the last call, and the callers that it affects.

    It leaves out annotations, which no result depends on. It refuses implicit mixed precision, so that a pass that
    forgets a `convert` is caught. `valid` keeps what was found valid from one call to the next.
    """
    verifier = _Verifier(module, allow_mixed_precision=False, valid=valid)
    resigned: set[Computation] = set()
    for computation in _call_order(module):
        version, signature = computation.verified or (None, None)
        suspects = {instr for instr in computation.edited if instr.parent is computation}
        if resigned:
            suspects.update(x for x in computation if x.op.callee_fields and not resigned.isdisjoint(x.op.callees))
        if suspects or version != computation.version:
            verifier.check(computation, sorted(suspects, key=attrgetter("serial")))
            if signature not in (_note_verified(computation), None):
                resigned.add(computation)
    _check_header(module)


def _note_verified(computation: Computation) -> Signature:
    computation.verified = computation.version, (signature := computation.signature)
    computation.edited.clear()
    return signature


class _Verifier:
    """One run. Big modules repeat themselves, so it remembers the shapes and applications that it found valid."""

    def __init__(self, module: Module, *, allow_mixed_precision: bool, valid: set[Application] | None = None) -> None:
        self.module = module
        self.allows_mixed_precision, self.has_mixed_precision = allow_mixed_precision, False
        self.shapes: set[Shape] = set()
        self.applications = set[Application]() if valid is None else valid

    def check_all(self) -> None:
        for computation in _call_order(self.module):
            self.check(computation, computation)
            self.check_annotations(computation)
        _check_header(self.module)

    def check(self, computation: Computation, instructions: Iterable[Instruction]) -> None:
        _check_interface(computation)
        seen: set[Instruction] = set()
        in_order = True
        for instr in instructions:
            try:
                if not seen.issuperset(instr.operands) or instr.control_predecessors:
                    _check_neighbours(instr)
                    in_order = False
                self._check_instruction(instr)
            except ShapeError as error:
                raise _located(instr, error) from None
            seen.add(instr)
        if not in_order:
            _check_acyclic(computation)

    def check_annotations(self, computation: Computation) -> None:
        for instr in computation:
            try:
                if instr.sharding and (instr.sharding, instr.shape) not in self.applications:
                    check_sharding(instr.sharding, instr.shape, self.module.num_partitions)
                    self.applications.add((instr.sharding, instr.shape))
                if isinstance(instr.op, ops.Call) and instr.op.is_composite:
                    _check_composite(instr.frontend_attributes)
            except ShapeError as error:
                raise _located(instr, error) from None

    def _check_instruction(self, instr: Instruction) -> None:
        op, operands = instr.op, [operand.shape for operand in instr.operands]
        application: Application = (type(op), op, instr.shape, *operands)
        if op.callee_fields:
            application += tuple([callee.version for callee in op.callees])
        if op.traits & Trait.COLLECTIVE:
            application += (self.module.replica_count, self.module.num_partitions)
        if application not in self.applications:
            for shape in (instr.shape, *operands):
                if shape not in self.shapes:
                    check_shape(shape)
                    self.shapes.add(shape)
            self._check_form(Form(op, operands, instr.shape))
            if op.traits & Trait.COLLECTIVE:
                op.check_devices(self.module.replica_count, self.module.num_partitions)
            self.applications.add(application)
        if type(op) in _NEEDS_CONTEXT:
            _check_chain(instr)

    def _check_form(self, form: Form) -> None:
        try:
            form.check()
        except ShapeError:
            if not self.allows_mixed_precision:
                raise
            self.has_mixed_precision = True
        else:
            return
        check_allowing_mixed(form)


def _located(instr: Instruction, error: ShapeError) -> HloError:
    """The error, with the instruction's name, and pointing at the attribute at fault if that is written."""
    place = instr.place
    if place and error.attribute:
        text = place.source.text
        line_end = text.find("\n", place.end)
        pattern = re.compile(rf"\b{error.attribute}{_ATTRIBUTE_VALUE}")
        if found := pattern.search(text, place.start, len(text) if line_end < 0 else line_end):
            place = Place(place.source, *found.span())
    return HloError(f"{instr.op.opcode} %{instr.name}: {error.message}", place=place, hint=error.hint)


def _call_order(module: Module) -> list[Computation]:
    """The computations, callees first. None may call itself, directly or not."""
    callees: dict[Computation, list[Computation]] = {}
    order = post_order([*module.listed, module.entry], lambda caller: callees.setdefault(caller, caller.callees()))
    done: set[Computation] = set()
    for computation in order:
        for callee in callees[computation]:
            if callee not in done:
                caller = next(instr for instr in computation if callee in instr.op.callees)
                raise _located(caller, ShapeError(f"{callee} calls itself, and HLO has no recursion"))
        done.add(computation)
    return order


def _check_interface(computation: Computation) -> None:
    if not computation.has_root:
        raise HloError(f"the root of {computation} is not one of its instructions")
    parameters = computation.parameters
    for expected, parameter in enumerate(parameters):
        if parameter.op.number != expected:
            numbers = braces(other.op.number for other in parameters)
            problem = f"the parameters of {computation} have the numbers {numbers}"
            raise _located(parameter, ShapeError(problem, hint=f"use each of 0 to {len(parameters) - 1} once"))


def _check_neighbours(instr: Instruction) -> None:
    for before in predecessors(instr):
        if before.parent is not instr.parent:
            raise ShapeError(f"it depends on %{before.name}, which is not in {instr.parent}")


def _check_acyclic(computation: Computation) -> None:
    done: set[Instruction] = set()
    for instr in computation.post_order():  # the next pass will want this order too
        for before in instr.operands + instr.control_predecessors:
            if before not in done:
                raise _located(instr, ShapeError(f"it depends on itself, through %{before.name}"))
        done.add(instr)


def _check_chain(instr: Instruction) -> None:
    """The steps of an asynchronous operation follow one another directly, each once."""
    op = instr.op
    if any(isinstance(x.op, ops.Unknown) for x in (*instr.operands[:1], *instr.users)):
        return  # that one may be a step
    if isinstance(op, ops.Transfer):
        # A pipelined loop carries transfers from one trip to the next, so the start may be out of sight.
        start = instr.operands[0].op
        if isinstance(start, ops.Send | ops.Recv):
            op.check_finishes(start)
        return
    if (starts := _FOLLOWS.get(type(op))) and not isinstance(instr.operands[0].op, starts):
        before, names = instr.operands[0], " or ".join(start.opcode for start in starts)
        raise ShapeError(f"its operand must be {names}, but %{before.name} is {before.op.opcode}")
    if type(op) in _UNFINISHED:
        steps = [user for user in instr.users if type(user.op) in _FOLLOWS]
        if len(steps) != 1 and not (instr.parent and instr is instr.parent.root and not steps):
            raise ShapeError(f"exactly one instruction must continue or finish it, but {len(steps)} do")
    if isinstance(op, ops.AsyncDone):
        first = post_order([instr], lambda step: step.operands[:1] if type(step.op) in _FOLLOWS else ())[0]
        if isinstance(first.op, ops.AsyncStart):
            first.op.check_bound(instr.operands[0].shape)


def _check_composite(frontend_attributes: str) -> None:
    attribute, written = "frontend_attributes", frontend_values(frontend_attributes)
    name, version = written.get("composite.name", ""), written.get("composite.version", "0")
    if not re.fullmatch(r"[^.]+(\.[^.]+)+", name):
        raise ShapeError(f'composite.name must be like "namespace.op", but is "{name}"', attribute=attribute)
    if not version.isdecimal():
        raise ShapeError(f'composite.version must be a number from 0, but is "{version}"', attribute=attribute)


def _check_header(module: Module) -> None:
    try:
        if module.replica_count < 1 or module.num_partitions < 1:
            counts = f"replica_count={module.replica_count} and num_partitions={module.num_partitions}"
            raise ShapeError(f"{counts} must be positive")
        _check_entry_layout(module)
        _check_aliases(module)
    except ShapeError as error:
        raise HloError(f"module {module.name}: {error.message}", place=_header_place(module, error)) from None


def _header_place(module: Module, error: ShapeError) -> Place | None:
    place = module.entry.root.place
    if place and error.attribute and (start := place.source.text.rfind(f"{error.attribute}=", 0, place.start)) >= 0:
        return Place(place.source, start, start + len(error.attribute))
    return None


def _check_entry_layout(module: Module) -> None:
    attribute, written, actual = "entry_computation_layout", module.entry_layout, module.entry.signature
    if written is None or written == actual:
        return
    check_shape(TupleShape((*written.parameters, written.result)))
    if len(written.parameters) != len(actual.parameters):
        counts = f"{len(written.parameters)} parameters, but {module.entry} has {len(actual.parameters)}"
        raise ShapeError(f"{attribute} lists {counts}", attribute=attribute)
    for number, (shape, expected) in enumerate(zip(written.parameters, actual.parameters, strict=True)):
        check_same(f"parameter {number} in {attribute}", shape, expected, attribute)
    check_same(f"the result in {attribute}", written.result, actual.result, attribute)


def _check_aliases(module: Module) -> None:
    parameters, result = module.entry.signature

    def parameter_part(attribute: str, number: int, index: tuple[int, ...]) -> Shape:
        if not 0 <= number < len(parameters):
            raise ShapeError(
                f"{attribute} names parameter {number}, but there are {len(parameters)}", attribute=attribute
            )
        if (number, index) in given:
            raise ShapeError(f"part {braces(index)} of parameter {number} is given away twice", attribute=attribute)
        given.add((number, index))
        return part_at(f"parameter {number}", parameters[number], index, attribute)

    attribute = "input_output_alias"
    given: set[tuple[int, tuple[int, ...]]] = set()
    outputs: set[tuple[int, ...]] = set()
    for output, number, index, _ in module.aliases:
        read, written = parameter_part(attribute, number, index), part_at("the result", result, output, attribute)
        if output in outputs:
            raise ShapeError(f"part {braces(output)} of the result has two aliases", attribute=attribute)
        outputs.add(output)
        if read.nbytes != written.nbytes:
            raise ShapeError(f"{written} cannot reuse the buffer of {read}, whose size differs", attribute=attribute)
    for number, index in module.donors:
        parameter_part("buffer_donor", number, index)
