"""A loop of tiny kernels as one function, so that its state stays in registers from one iteration to the next.

The function calls the ordinary kernels, on stack copies of the small buffers. LLVM inlines the calls, and then turns
those copies into values.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hlo_tools.analysis.fusions import outputs_of, runs_on_host, updated_operands
from hlo_tools.analysis.index_maps import dims_of, reduction_sizes
from hlo_tools.analysis.trip_counts import trip_count
from hlo_tools.backend.buffers.assignment import Buffer, BufferAssignment, BufferKind
from hlo_tools.backend.emit.kernel import NamedKernel, Phase
from hlo_tools.backend.interface import Unit
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import BOOL, I8, I32, I64, PTR, Function, Type, Value
from hlo_tools.backend.target import Target
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import PRED
from hlo_tools.runtime.program import ALIGNMENT

_MOST_ELEMENTS = 1024  # in a kernel; a larger one takes far longer than calling it does
_MOST_INSTRUCTIONS, _MOST_LOOPS = 2000, 32
# A kernel on more than a vector gains little from being inlined, and then has code of its own to compile.
_VECTOR_ELEMENTS, _MOST_ARRAY_KERNELS = 8, 64
_LEAST_TRIPS = 16
_REGISTER_BYTES = 256  # the largest buffer that is copied to the stack
_STACK_BYTES = 16384
_LITERAL_BYTES = 32  # the largest constant that is written into the code
_MOST_UNROLLED_TRIPS, _MOST_UNROLLED_INSTRUCTIONS = 8, 1024  # the latter over all the trips of all the loops
_WORK_WORTH_UNROLLING = 1 << 20  # elements; less does not repay the time to compile
_WORK_BETWEEN_PAUSES = 1 << 23  # elements; then the function returns, which lets Ctrl-C through
_HEADER_BYTES = 64  # of a resumable loop's workspace, ahead of its saved buffers


class TightLoop(NamedTuple):
    unit: Unit
    buffers: list[Buffer]  # what its function takes
    is_resumable: bool  # see `_ResumableLoopFunction`


def find_tight_loops(module: Module) -> list[Instruction]:
    """The outermost loops whose kernels are all tiny."""
    found, work = [], [module.entry]
    while work:
        for instr in work.pop():
            if isinstance(instr.op, ops.While) and _is_tight(instr):
                found.append(instr)
            elif isinstance(instr.op, ops.While | ops.Conditional):
                work += instr.op.callees
    return found


def tight_loop_workspaces(found: Iterable[Instruction]) -> dict[Instruction, int]:
    """The bytes that each needs for itself."""
    return {loop: _HEADER_BYTES + _STACK_BYTES for loop in found if _long_loops(loop.op.body)}


def emit_tight_loops(
    found: Sequence[Instruction],
    kernels: Mapping[Instruction, NamedKernel],
    assignment: BufferAssignment,
    target: Target,
    submit: Callable[[Unit], None],
) -> dict[Instruction, TightLoop]:
    loops = {}
    for number, loop in enumerate(found):
        is_resumable = loop in assignment.workspaces
        built = (_ResumableLoopFunction if is_resumable else _LoopFunction)(loop, assignment, kernels, target)
        called = [kernels[instr] for instr in inner_instructions(loop) if instr in kernels]
        inlined = {_inlined_name(name): phase.function for x in called for name, phase in x.phases}
        routines = {name: build for x in called for name, build in x.kernel.routines.items()}
        scratch_bytes = max((x.kernel.scratch_bytes for x in called), default=0)
        unit = Unit(f"loop{number}", Phase(built.emit(), 1), [loop], 0, scratch_bytes, routines, inlined)
        loops[loop] = TightLoop(unit, built.buffers, is_resumable)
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


def _is_tight(loop: Instruction[ops.While]) -> bool:
    trips, code = trip_count(loop), 0
    if trips is not None and trips < _LEAST_TRIPS:
        return False
    handed_on = _branch_copies(loop)
    for instr in inner_instructions(loop):
        code += _code_size(instr)
        if code > _MOST_INSTRUCTIONS or runs_on_host(instr):
            return False
        if most_elements(instr) > _MOST_ELEMENTS and instr not in handed_on:
            return False
    fusions = (x for x in inner_instructions(loop) if isinstance(x.op, ops.Fusion))
    if sum(most_elements(x) > _VECTOR_ELEMENTS for x in fusions) > _MOST_ARRAY_KERNELS:
        return False
    loops = [loop, *(x for x in inner_instructions(loop) if isinstance(x.op, ops.While))]
    return len(loops) <= _MOST_LOOPS and not any(_long_loops(x.op.condition) for x in loops)


def _code_size(instr: Instruction) -> int:
    return len(instr.op.calls) if isinstance(instr.op, ops.Fusion) else 8 * bool(instr.op.callees)


def _unrolled_loops(loop: Instruction) -> dict[Instruction, int]:
    """The short innermost loops on scalars or single vectors, with their trips. Their constant state then folds."""
    found, room = {}, _MOST_UNROLLED_INSTRUCTIONS
    for instr in inner_instructions(loop):
        trips = trip_count(instr) if isinstance(instr.op, ops.While) else None
        if not trips or trips > _MOST_UNROLLED_TRIPS:
            continue
        inner = list(inner_instructions(instr))
        if any(isinstance(x.op, ops.While) or most_elements(x) > _VECTOR_ELEMENTS for x in inner):
            continue
        if (code := trips * sum(map(_code_size, inner))) <= room:
            found[instr], room = trips, room - code
    return found if found and _WORK_WORTH_UNROLLING <= _work(loop) < math.inf else {}


def _branch_copies(loop: Instruction) -> set[Instruction]:
    """The copies that branches make of their arguments. Most get their operand's buffer, and then do nothing."""
    conditionals = (x for x in inner_instructions(loop) if isinstance(x.op, ops.Conditional))
    copies = (x for instr in conditionals for branch in instr.op.callees for x in branch if isinstance(x.op, ops.Copy))
    return {x for x in copies if isinstance(x.operands[0].op, ops.Parameter | ops.GetTupleElement)}


def _long_loops(computation: Computation) -> list[Instruction]:
    """Those, at any depth, that may take longer than the time between two pauses."""
    outermost = [x for x in computation if isinstance(x.op, ops.While | ops.Conditional)]
    instructions = (x for instr in outermost for x in (instr, *inner_instructions(instr)))
    return [x for x in instructions if isinstance(x.op, ops.While) and _work(x) >= _WORK_BETWEEN_PAUSES]


def _work(instr: Instruction) -> float:
    """Infinite if it holds a loop that may never end."""
    if not isinstance(instr.op, ops.While | ops.Conditional):
        return most_elements(instr)
    trips = trip_count(instr) if isinstance(instr.op, ops.While) else 1
    return math.inf if trips is None else max(trips, 1) * (1 + sum(_work(x) for f in instr.op.callees for x in f))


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
    """The function has a phase's signature. It runs some iterations, and leaves the last predicate in its buffer."""

    def __init__(
        self,
        loop: Instruction[ops.While],
        assignment: BufferAssignment,
        kernels: Mapping[Instruction, NamedKernel],
        target: Target,
    ) -> None:
        self._b = b = LoopBuilder(target, (PTR, I64, PTR))
        self._outermost, self._assignment, self._kernels = loop, assignment, kernels
        self.buffers = self._used_buffers(loop)
        homes = [b.load(b.offset(b.parameters[0], n, PTR), PTR, invariant=True) for n in range(len(self.buffers))]
        self._at = dict(zip(self.buffers, homes, strict=True))
        self._written: set[Buffer] = set()
        self._homes = self._move_to_stack()
        self._unrolled = _unrolled_loops(loop)

    def emit(self) -> Function:
        loop = self._outermost
        self._copy_in(self._homes)
        most_iterations, trips = max(1, _WORK_BETWEEN_PAUSES // self._iteration_work(loop)), trip_count(loop)
        if trips is not None and trips <= most_iterations:
            self._store_initial_constants()
            self._loop(loop.op)
        else:
            self._loop(loop.op, most_iterations)
        self._copy_out(self._homes, {*self._held(loop), self._predicate(loop.op)} & self._written)
        return self._b.finish()

    def _iteration_work(self, instr: Instruction) -> int:
        """Of a loop or a conditional. A long loop inside it counts its own, and a copy onto itself is none."""
        total = 1
        for x in (x for callee in instr.op.callees for x in callee):
            if isinstance(x.op, ops.Conditional):
                total += self._iteration_work(x)
            elif isinstance(x.op, ops.While) and _work(x) < _WORK_BETWEEN_PAUSES:
                total += (trip_count(x) or 0) * self._iteration_work(x)
            elif not isinstance(x.op, ops.Copy) or self._held(x) != self._held(x.operands[0]):
                total += most_elements(x)
        return total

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

    def _move_to_stack(self) -> dict[Buffer, Value]:
        """Returns where each buffer that is now on the stack came from."""
        homes, room = {}, _STACK_BYTES
        for buffer in self.buffers:
            if 0 < buffer.nbytes <= _REGISTER_BYTES <= room:
                homes[buffer], self._at[buffer] = self._at[buffer], self._padded_stack(buffer.nbytes)
                room -= max(buffer.nbytes, 64)
        return homes

    def _padded_stack(self, nbytes: int) -> Value:
        """LLVM may widen a load into the padding. Stale bytes there would read as subnormals, which are slow."""
        b, padding = self._b, -nbytes % ALIGNMENT
        place = b.stack(nbytes + padding)
        if padding:
            b.store(b.offset(place, nbytes), b.constant(I8.vector(padding), 0))
        return place

    def _copy_in(self, sources: Mapping[Buffer, Value]) -> None:
        for buffer, source in sources.items():
            if _is_literal(buffer):
                self._store_literal(buffer, buffer)
            else:
                self._b.copy(self._at[buffer], source, buffer.nbytes)

    def _store_initial_constants(self) -> None:
        """A loop that never pauses is entered only at its start, so LLVM can be told the range of its counter."""
        loop = self._outermost
        assert loop.parent is not None
        for value in self._assignment.liveness[loop.parent].held[loop.operands[0]]:
            buffer = self._assignment.buffers[value]
            if buffer in self._homes and isinstance(value.instr.op, ops.Copy) and value.instr.shape.is_array:
                (source,) = self._held(value.instr.operands[0])
                if _is_literal(source):
                    self._store_literal(buffer, source)

    def _store_literal(self, to: Buffer, constant: Buffer) -> None:
        b, width = self._b, constant.constant.itemsize
        for number, bits in enumerate(np.frombuffer(constant.constant.tobytes(), f"i{width}").tolist()):
            b.store(b.offset(self._at[to], number * width), b.constant(Type("i", 8 * width), bits))

    def _copy_out(self, places: Mapping[Buffer, Value], buffers: Container[Buffer]) -> None:
        for buffer, place in places.items():
            if buffer in buffers:
                self._b.copy(place, self._at[buffer], buffer.nbytes)

    def _goes_on(self, op: ops.While) -> Value:
        self._instructions(self._order(op.condition))
        return self._b.compare("ne", self._b.load(self._at[self._predicate(op)], I8), 0)

    def _order(self, computation: Computation) -> Sequence[Instruction]:
        return self._assignment.liveness[computation].order

    def _loop(self, op: ops.While, most_iterations: int | None = None) -> None:
        b = self._b

        def test(count: Sequence[Value]) -> Value:
            goes_on = self._goes_on(op)
            return goes_on if most_iterations is None else goes_on & b.compare("slt", count[0], most_iterations)

        def iterate(count: Sequence[Value]) -> list[Value]:
            self._instructions(self._order(op.body))
            return [count[0] + 1]

        b.while_loop([b.index(0)], test, iterate)

    def _instructions(self, instructions: Iterable[Instruction]) -> None:
        for instr in instructions:
            if instr in self._unrolled:
                for _ in range(self._unrolled[instr]):
                    self._instructions(self._order(instr.op.body))
            elif isinstance(instr.op, ops.While):
                self._loop(instr.op)
            elif isinstance(instr.op, ops.Conditional):
                self._conditional(instr)
            elif isinstance(instr.op, ops.Fusion | ops.Copy):
                self._written.update(self._held(instr))
                (self._kernel if isinstance(instr.op, ops.Fusion) else self._copy)(instr)

    def _conditional(self, instr: Instruction[ops.Conditional]) -> None:
        b, chosen = self._b, self._chosen_branch(instr)
        for number, branch in enumerate(instr.op.branch_computations):
            with b.when(b.compare("eq", chosen, number)):
                self._instructions(self._order(branch))

    def _chosen_branch(self, instr: Instruction[ops.Conditional]) -> Value:
        b, (selector,) = self._b, self._held(instr.operands[0])
        if instr.operands[0].array.type is PRED:
            return b.cast("zext", b.compare("eq", b.load(self._at[selector], I8), 0), I32)
        return b.op("umin", b.load(self._at[selector], I32), len(instr.op.branch_computations) - 1)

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


class _ResumableLoopFunction(_LoopFunction):
    """For a loop that holds long loops. It may pause at the top of any of them, and the next call goes on there.

    Its first buffer is a workspace: a byte that says whether it has paused, the number of the loop, and the saved
    stack. After its buffers it takes a number, which is 1 if it is to resume. `_mode` holds 0 while it runs, a loop's
    number on the way back into that loop, and the negative of that on the way out.
    """

    def emit(self) -> Function:
        b, loop, workspace = self._b, self._outermost, self._at[self.buffers[0]]
        self._numbers = {x: n for n, x in enumerate([loop, *_long_loops(loop.op.body)], 1)}
        self._mode, self._fuel, paused_at = b.stack(8), b.stack(8), b.offset(workspace, 1, I64)
        offsets = itertools.accumulate((max(x.nbytes, 64) for x in self._homes), initial=_HEADER_BYTES)
        saved = {buffer: b.offset(workspace, offset) for buffer, offset in zip(self._homes, offsets, strict=False)}
        resumes = b.compare("ne", b.load(b.offset(b.parameters[0], len(self.buffers), I64), I64), 0)
        self._copy_in({buffer: b.select(resumes, saved[buffer], home) for buffer, home in self._homes.items()})
        b.store(self._mode, b.select(resumes, b.load(paused_at, I64), 0))
        b.store(self._fuel, b.index(_WORK_BETWEEN_PAUSES))
        self._long_loop(loop)
        with b.when(self._is_running()):
            self._copy_out(self._homes, set(self._held(loop)) & self._written)
        with b.when(has_paused := b.compare("slt", b.load(self._mode, I64), 0)):
            b.store(paused_at, b.load(self._mode, I64) * -1)
            self._copy_out(saved, saved)
        b.store(workspace, b.cast("zext", has_paused, I8))
        return b.finish()

    def _used_buffers(self, loop: Instruction[ops.While]) -> list[Buffer]:
        return [self._assignment.workspaces[loop], *super()._used_buffers(loop)]

    def _is_running(self) -> Value:
        return self._b.compare("eq", self._b.load(self._mode, I64), 0)

    def _resumes_in(self, computation: Computation) -> Value:
        b, found = self._b, self._b.constant(BOOL, False)
        for loop in _long_loops(computation):
            found |= b.compare("eq", b.load(self._mode, I64), self._numbers[loop])
        return found

    def _long_loop(self, loop: Instruction[ops.While]) -> None:
        b, number = self._b, self._numbers[loop]
        mode = b.load(self._mode, I64)
        b.store(self._mode, b.select(b.compare("eq", mode, number), b.index(0), mode))

        def test(_: Sequence[Value]) -> Value:
            with b.when(self._is_running() & b.compare("slt", b.load(self._fuel, I64), 0)):
                b.store(self._mode, b.index(-number))
            return b.choose(
                self._is_running(), lambda: [self._goes_on(loop.op)], lambda: [self._resumes_in(loop.op.body)]
            )[0]

        def iterate(_: Sequence[Value]) -> list[Value]:
            with b.when(self._is_running()):  # the way back in is free, so that each call gets somewhere
                b.store(self._fuel, b.load(self._fuel, I64) - self._iteration_work(loop))
            self._resumable(loop.op.body)
            return []

        b.while_loop([], test, iterate)

    def _resumable(self, computation: Computation) -> None:
        """All but the long loops is skipped on the way in and out."""
        for can_pause, instructions in itertools.groupby(self._order(computation), self._can_pause):
            if not can_pause:
                with self._b.when(self._is_running()):
                    self._instructions(instructions)
                continue
            for instr in instructions:
                (self._long_loop if instr in self._numbers else self._resumable_conditional)(instr)

    def _can_pause(self, instr: Instruction) -> bool:
        is_conditional = isinstance(instr.op, ops.Conditional)
        return instr in self._numbers or (is_conditional and any(map(_long_loops, instr.op.callees)))

    def _resumable_conditional(self, instr: Instruction[ops.Conditional]) -> None:
        b = self._b
        chosen = b.select(self._is_running(), self._chosen_branch(instr), -1)
        for number, branch in enumerate(instr.op.branch_computations):
            with b.when(b.compare("eq", chosen, number) | self._resumes_in(branch)):
                self._resumable(branch)


def _is_literal(buffer: Buffer) -> bool:
    """Floats are left out, as LLVM would fold their NaNs by rules of its own."""
    if buffer.kind is not BufferKind.CONSTANT or buffer.nbytes > _LITERAL_BYTES or not buffer.values:
        return False
    return not any(leaf.type.is_inexact for leaf in buffer.values[0].instr.shape.arrays())


def _inlined_name(phase: str) -> str:
    return f"{phase}.inlined"
