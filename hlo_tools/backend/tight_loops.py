"""A loop of tiny kernels as one function, so that its state stays in registers from one iteration to the next.

The function calls the ordinary kernels, on stack copies of the small buffers. LLVM inlines the calls, and then turns
those copies into values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hlo_tools.analysis.fusions import outputs_of, runs_on_host, updated_operands
from hlo_tools.analysis.index_maps import dims_of, reduction_sizes
from hlo_tools.analysis.trip_counts import trip_count
from hlo_tools.backend.buffers.assignment import Buffer, BufferAssignment
from hlo_tools.backend.emit.kernel import NamedKernel, Phase
from hlo_tools.backend.interface import Unit
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I8, I32, I64, PTR, Value
from hlo_tools.backend.target import Target
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import PRED

_MOST_ELEMENTS = 1024  # in a kernel; a larger one takes far longer than calling it does
_MOST_INSTRUCTIONS = 2000
# A kernel on more than a vector gains little from being inlined, and then has code of its own to compile.
_VECTOR_ELEMENTS, _MOST_ARRAY_KERNELS = 8, 64
_LEAST_TRIPS = 16
_REGISTER_BYTES = 256  # the largest buffer that is copied to the stack
_STACK_BYTES = 16384
_WORK_BETWEEN_PAUSES = 1 << 23  # elements; then the function returns, which lets Ctrl-C through


class TightLoop(NamedTuple):
    unit: Unit
    buffers: list[Buffer]  # what its function takes


def find_tight_loops(module: Module) -> dict[Instruction, int]:
    """The outermost loops whose kernels are all tiny, each with the most work that one iteration can take."""
    found, work = {}, [module.entry]
    while work:
        for instr in work.pop():
            if isinstance(instr.op, ops.While) and (per_iteration := _iteration_work(instr)):
                found[instr] = per_iteration
            elif isinstance(instr.op, ops.While | ops.Conditional):
                work += instr.op.callees
    return found


def emit_tight_loops(
    found: Mapping[Instruction, int],
    kernels: Mapping[Instruction, NamedKernel],
    assignment: BufferAssignment,
    target: Target,
    submit: Callable[[Unit], None],
) -> dict[Instruction, TightLoop]:
    loops = {}
    for number, (loop, work) in enumerate(found.items()):
        built = _LoopFunction(loop, work, assignment, kernels, target)
        called = [kernels[instr] for instr in inner_instructions(loop) if instr in kernels]
        inlined = {_inlined_name(name): phase.function for x in called for name, phase in x.phases}
        routines = {name: build for x in called for name, build in x.kernel.routines.items()}
        scratch_bytes = max((x.kernel.scratch_bytes for x in called), default=0)
        unit = Unit(f"loop{number}", Phase(built.function, 1), [loop], 0, scratch_bytes, routines, inlined)
        loops[loop] = TightLoop(unit, built.buffers)
        submit(unit)
    return loops


def inner_instructions(instr: Instruction) -> Iterator[Instruction]:
    """Those of a loop or a conditional, and of the loops and conditionals inside it."""
    work = list(instr.op.callees)
    while work:
        for inner in work.pop():
            yield inner
            if isinstance(inner.op, ops.While | ops.Conditional):
                work += inner.op.callees


def _iteration_work(loop: Instruction[ops.While]) -> int | None:
    trips, code = trip_count(loop), 0
    if trips is not None and trips < _LEAST_TRIPS:
        return None
    for instr in inner_instructions(loop):
        code += len(instr.op.calls) if isinstance(instr.op, ops.Fusion) else 8 * bool(instr.op.callees)
        if code > _MOST_INSTRUCTIONS or runs_on_host(instr) or most_elements(instr) > _MOST_ELEMENTS:
            return None
    fusions = (x for x in inner_instructions(loop) if isinstance(x.op, ops.Fusion))
    if sum(most_elements(x) > _VECTOR_ELEMENTS for x in fusions) > _MOST_ARRAY_KERNELS:
        return None
    work = sum(map(_work, loop.op.callees)) + 1
    return int(work) if work < _WORK_BETWEEN_PAUSES else None


def _work(computation: Computation) -> float:
    """Infinite if it holds a loop that may never end."""
    total = 0.0
    for instr in computation:
        total += most_elements(instr)
        if isinstance(instr.op, ops.While | ops.Conditional):
            trips = trip_count(instr) if isinstance(instr.op, ops.While) else 1
            total += math.inf if trips is None else trips * (1 + sum(map(_work, instr.op.callees)))
    return total


def most_elements(instr: Instruction) -> int:
    """The most that any part of a kernel visits."""
    if isinstance(instr.op, ops.Copy):
        return sum(leaf.size for leaf in instr.shape.arrays())
    if not isinstance(instr.op, ops.Fusion):
        return 0
    body = instr.op.calls
    reductions = [math.prod(dims_of(x) + dims) for x in body if (dims := reduction_sizes(x))]
    if instr.op.output_to_operand_aliasing:
        visited = body.root.operands[len(updated_operands(body.root)) :]
    else:
        visited = (*outputs_of(body), *(body.root.operands if isinstance(body.root.op, ops.TopK) else ()))
    return max([*reductions, *(math.prod(dims_of(x)) for x in visited)])


class _LoopFunction:
    """`function` has a phase's signature. It runs some iterations, and leaves the last predicate in its buffer."""

    def __init__(
        self,
        loop: Instruction[ops.While],
        iteration_work: int,
        assignment: BufferAssignment,
        kernels: Mapping[Instruction, NamedKernel],
        target: Target,
    ) -> None:
        self._b = b = LoopBuilder(target, (PTR, I64, PTR))
        self._assignment, self._kernels = assignment, kernels
        self.buffers = self._used_buffers(loop)
        homes = [b.load(b.offset(b.parameters[0], n, PTR), PTR, invariant=True) for n in range(len(self.buffers))]
        self._at = dict(zip(self.buffers, homes, strict=True))
        self._written: set[Buffer] = set()
        copied = self._copy_in()
        self._loop(loop.op, _WORK_BETWEEN_PAUSES // iteration_work)
        kept = {*self._held(loop), self._predicate(loop.op)} & self._written
        for buffer, home in copied.items():
            if buffer in kept:
                b.copy(home, self._at[buffer], buffer.nbytes)
        self.function = b.finish()

    def _used_buffers(self, loop: Instruction[ops.While]) -> list[Buffer]:
        found = [self._predicate(loop.op)]
        for instr in inner_instructions(loop):
            if isinstance(instr.op, ops.Fusion | ops.Copy):
                found += self._arguments(instr)
            elif isinstance(instr.op, ops.While):
                found.append(self._predicate(instr.op))
            elif isinstance(instr.op, ops.Conditional):
                found += self._held(instr.operands[0])
        return list(dict.fromkeys(found))

    def _held(self, instr: Instruction) -> list[Buffer]:
        assert instr.parent is not None
        return self._assignment.of(self._assignment.liveness[instr.parent].held[instr])

    def _predicate(self, op: ops.While) -> Buffer:
        return self._held(op.condition.root)[0]

    def _arguments(self, instr: Instruction) -> list[Buffer]:
        """A kernel's constants follow its workspace, and stand in for one that it does not have."""
        constants = self._assignment.kernel_constants.get(instr)
        own = filter(None, (self._assignment.workspaces.get(instr, constants), constants))
        return [*(buffer for x in (*instr.operands, instr) for buffer in self._held(x)), *own]

    def _copy_in(self) -> dict[Buffer, Value]:
        """Returns where each buffer that is now on the stack came from."""
        homes, room = {}, _STACK_BYTES
        for buffer in self.buffers:
            if 0 < buffer.nbytes <= _REGISTER_BYTES <= room:
                homes[buffer], self._at[buffer] = self._at[buffer], self._b.stack(buffer.nbytes)
                self._b.copy(self._at[buffer], homes[buffer], buffer.nbytes)
                room -= max(buffer.nbytes, 64)
        return homes

    def _loop(self, op: ops.While, most_iterations: int | None = None) -> None:
        b = self._b

        def test(count: Sequence[Value]) -> Value:
            self._computation(op.condition)
            goes_on = b.compare("ne", b.load(self._at[self._predicate(op)], I8), 0)
            return goes_on if most_iterations is None else goes_on & b.compare("slt", count[0], most_iterations)

        def iterate(count: Sequence[Value]) -> list[Value]:
            self._computation(op.body)
            return [count[0] + 1]

        b.while_loop([b.index(0)], test, iterate)

    def _computation(self, computation: Computation) -> None:
        for instr in self._assignment.liveness[computation].order:
            if isinstance(instr.op, ops.While):
                self._loop(instr.op)
            elif isinstance(instr.op, ops.Conditional):
                self._conditional(instr)
            elif isinstance(instr.op, ops.Fusion | ops.Copy):
                self._written.update(self._held(instr))
                (self._kernel if isinstance(instr.op, ops.Fusion) else self._copy)(instr)

    def _conditional(self, instr: Instruction[ops.Conditional]) -> None:
        b, branches, (selector,) = self._b, instr.op.branch_computations, self._held(instr.operands[0])
        if instr.operands[0].array.type is PRED:
            chosen = b.cast("zext", b.compare("eq", b.load(self._at[selector], I8), 0), I32)
        else:
            chosen = b.op("umin", b.load(self._at[selector], I32), len(branches) - 1)
        for number, branch in enumerate(branches):
            with b.when(b.compare("eq", chosen, number)):
                self._computation(branch)

    def _copy(self, instr: Instruction) -> None:
        for source, to in zip(self._held(instr.operands[0]), self._held(instr), strict=True):
            if source is not to:
                self._b.copy(self._at[to], self._at[source], to.nbytes)

    def _kernel(self, instr: Instruction) -> None:
        b, arguments = self._b, self._arguments(instr)
        table = b.stack(8 * len(arguments) + 8)
        for number, buffer in enumerate(arguments):
            b.store(b.offset(table, number, PTR), self._at[buffer])
        for name, phase in self._kernels[instr].phases:
            with b.loop(0, phase.tasks) as task:
                b.call(_inlined_name(name), table, task, b.parameters[2])


def _inlined_name(phase: str) -> str:
    return f"{phase}.inlined"
