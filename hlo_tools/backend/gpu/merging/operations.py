"""The fusions, copies, loops and conditionals that may share a launch, with the memory and threads that each needs."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from hlo_tools.analysis.fusions import hero_of, runs_on_host, takes_epilogue
from hlo_tools.analysis.trip_counts import trip_count
from hlo_tools.backend.buffers.assignment import Buffer, BufferAssignment
from hlo_tools.backend.emit.kernel import NamedKernel
from hlo_tools.backend.gpu.device import WARP, GpuModel
from hlo_tools.backend.gpu.kernel import BLOCK_SIZE, GridBuilder, GridKernel, Launch
from hlo_tools.backend.loop_ir import nodes
from hlo_tools.backend.loop_ir.nodes import I8, I32, Type, Value
from hlo_tools.backend.tight_loops import most_elements
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.op import Trait
from hlo_tools.ir.sizes import ceil_div, round_up

MAX_STATEMENTS = 16384  # of a merged launch; the time to compile one grows faster than its size
MAX_BUFFERS = 448  # they are its parameters
PARTS_BETWEEN_PAUSES = 2**22  # about a second; then a loop returns, which lets Ctrl-C through

_CONTROL_FLOW_STATEMENTS = 256  # more than it has, which limits how deeply loops nest
_MAX_THREADS = 2**18  # of a part: about as many as a device holds. Beyond that, the cost of a launch is small
_MAX_SHARED_BYTES = 16384  # of a part; every block of the merged launch reserves the most that any part needs
_MAX_SERIAL_ELEMENTS = 16384  # of a kernel whose blocks run one after another
# How many times a block may run to do the work of a larger grid. An iteration of a loop saves more than a launch does.
_PASSES, _PASSES_IN_A_LOOP = 2, 8


class Part(NamedTuple):
    """What would otherwise be one launch."""

    launch: Launch
    arguments: tuple[Buffer | None, ...]
    reads: frozenset[Buffer]
    writes: frozenset[Buffer]
    is_cooperative: bool  # it has barriers or shared memory, so its blocks must keep their size

    @property
    def threads(self) -> int:
        return self.launch.blocks * self.launch.threads


@dataclass
class Footprint:
    """The memory that some parts read and write."""

    reads: set[Buffer] = field(default_factory=set)
    writes: set[Buffer] = field(default_factory=set)

    def add(self, other: Footprint | Part) -> None:
        self.reads |= other.reads
        self.writes |= other.writes

    def conflicts_with(self, other: Footprint | Part) -> bool:
        mine = self.writes
        return not (
            mine.isdisjoint(other.reads) and mine.isdisjoint(other.writes) and self.reads.isdisjoint(other.writes)
        )


@dataclass(eq=False)
class Operation:
    """An instruction. The figures of a loop or a conditional cover all that is inside it."""

    instr: Instruction
    parts: list[Part] = field(default_factory=list)
    footprint: Footprint = field(default_factory=Footprint)
    buffers: dict[Buffer, None] = field(default_factory=dict)
    statements: int = 0
    executed: float = 0  # how many parts run, at most; infinite if a trip count is unknown
    per_iteration: float = 0  # the same for one iteration of a loop
    has_few_elements: bool = True

    @property
    def is_control_flow(self) -> bool:
        return isinstance(self.instr.op, ops.While | ops.Conditional)

    @property
    def may_pause(self) -> bool:
        return self.executed > PARTS_BETWEEN_PAUSES

    @property
    def fits_one_block(self) -> bool:
        """Whether one block does the work sooner than a launch would."""
        is_brief = self.has_few_elements or all(part.launch.blocks == 1 for part in self.parts)
        return is_brief and bool(self.block_sizes(in_one_block=True))

    def block_sizes(self, *, in_one_block: bool) -> set[int]:
        """Those with which it can run, and not slowly."""
        sizes = set(range(WARP, BLOCK_SIZE + 1, WARP))
        passes = _PASSES_IN_A_LOOP if self.is_control_flow else _PASSES
        for part in self.parts:
            least = ceil_div(part.threads, passes) if in_one_block else min(part.launch.threads, BLOCK_SIZE // 2)
            sizes = {n for n in sizes if n >= least and (n == part.launch.threads or not part.is_cooperative)}
        return sizes

    def include(self, other: Operation) -> None:
        self.parts += other.parts
        self.footprint.add(other.footprint)
        self.buffers |= other.buffers
        self.statements += other.statements
        self.has_few_elements &= other.has_few_elements


class Operations:
    """Of a whole module. An instruction that may not be merged has none."""

    def __init__(self, kernels: Mapping[Instruction, NamedKernel], buffers: BufferAssignment, device: GpuModel) -> None:
        self.device, self._kernels, self._assignment = device, kernels, buffers
        self._donors = {buffers.results[result]: buffers.arguments[n] for result, n in buffers.donations.items()}
        self._summaries: dict[int, tuple[int, bool]] = {}
        self._found: dict[Instruction, Operation | None] = {}
        for computation in buffers.liveness:  # callees first
            for instr in self.working(computation):
                found = self._control_flow(instr) if _is_control_flow(instr) else self._plain(instr)
                fits = found and found.statements <= MAX_STATEMENTS and len(found.buffers) <= MAX_BUFFERS
                self._found[instr] = found if fits else None

    def get(self, instr: Instruction) -> Operation | None:
        return self._found[instr]

    def working(self, computation: Computation) -> list[Instruction]:
        """The instructions that do something, in order."""
        order = self._assignment.liveness[computation].order
        return [
            x for x in order if runs_on_host(x) or not (x.op.traits & Trait.NO_WORK or isinstance(x.op, ops.Bitcast))
        ]

    def held(self, instr: Instruction) -> list[Buffer]:
        assert instr.parent is not None
        return self._assignment.of(self._assignment.liveness[instr.parent].held[instr])

    def selector(self, instr: Instruction) -> Buffer:
        """The scalar that a loop or a conditional branches on."""
        return self.held(instr.op.condition.root if isinstance(instr.op, ops.While) else instr.operands[0])[0]

    def memory_of(self, buffers: Iterable[Buffer]) -> frozenset[Buffer]:
        """A result may lie where an argument does, and so counts as that argument."""
        return frozenset(self._donors.get(buffer, buffer) for buffer in buffers)

    def _plain(self, instr: Instruction) -> Operation | None:
        if isinstance(instr.op, ops.Fusion):
            parts = self._fusion_parts(instr)
        else:
            parts = self._copy_parts(instr) if isinstance(instr.op, ops.Copy) else None
        if parts is None or any(x.threads > _MAX_THREADS or x.launch.shared_bytes > _MAX_SHARED_BYTES for x in parts):
            return None
        found = Operation(instr, parts, executed=len(parts))
        found.has_few_elements = most_elements(instr) <= _MAX_SERIAL_ELEMENTS
        for part in parts:
            found.footprint.add(part)
            found.buffers |= dict.fromkeys(filter(None, part.arguments))
            found.statements += self._summary(part.launch)[0]
        return found

    def _fusion_parts(self, fusion: Instruction[ops.Fusion]) -> list[Part] | None:
        """A GEMM is left alone: it needs many registers, which every block of the launch would then hold."""
        if (hero := hero_of(fusion.op.calls)) and takes_epilogue(hero):
            return None
        inputs, outputs = [buffer for x in fusion.operands for buffer in self.held(x)], self.held(fusion)
        arguments = (*inputs, *outputs, self._assignment.workspaces.get(fusion))
        written = list(filter(None, arguments[len(inputs) :]))
        launches = [x for x in self._kernels[fusion].kernel.phases if isinstance(x, Launch)]
        return [self._part(launch, arguments, inputs, written) for launch in launches]

    def _copy_parts(self, copy: Instruction) -> list[Part] | None:
        """The executor skips a copy from a donated argument to its result, which a kernel could not."""
        pairs = [(x, y) for x, y in zip(self.held(copy.operands[0]), self.held(copy), strict=True) if x is not y]
        if any(self._donors.get(to) is source or to.nbytes > 16 * _MAX_THREADS for source, to in pairs):
            return None
        return [self._part(_copy_launch(self.device, y.nbytes), (x, y, None), [x], [y]) for x, y in pairs if y.nbytes]

    def _part(
        self, launch: Launch, arguments: tuple[Buffer | None, ...], reads: Sequence[Buffer], writes: Collection[Buffer]
    ) -> Part:
        return Part(launch, arguments, self.memory_of(reads), self.memory_of(writes), self._summary(launch)[1])

    def _summary(self, launch: Launch) -> tuple[int, bool]:
        """Its number of statements, and whether it is cooperative."""
        if id(launch) not in self._summaries:
            statements = nodes.walk(launch.function.body)
            has_barrier = any(isinstance(x, nodes.Barrier) for x in statements)
            self._summaries[id(launch)] = len(statements), has_barrier or launch.shared_bytes > 0
        return self._summaries[id(launch)]

    def _control_flow(self, instr: Instruction) -> Operation | None:
        selector, executed = self.selector(instr), []
        found = Operation(
            instr, [], Footprint(set(self.memory_of([selector]))), {selector: None}, statements=_CONTROL_FLOW_STATEMENTS
        )
        for callee in instr.op.callees:
            inner = [self._found[x] for x in self.working(callee)]
            executed.append(sum(x.executed if x else math.inf for x in inner))
            for operation in filter(None, inner):
                found.include(operation)
        found.executed = found.per_iteration = 1 + sum(executed)
        if isinstance(instr.op, ops.While):
            trips = trip_count(instr)
            found.executed = math.inf if trips is None else (trips + 1) * found.per_iteration
        # Only the outermost loop can pause.
        is_tiny = found.per_iteration <= PARTS_BETWEEN_PAUSES and found.has_few_elements and found.fits_one_block
        return found if is_tiny else None


def _is_control_flow(instr: Instruction) -> bool:
    return isinstance(instr.op, ops.While | ops.Conditional)


def copy_unit(nbytes: int) -> Type:
    """The widest access that divides a buffer."""
    return I32.vector(4) if nbytes % 16 == 0 else I32 if nbytes % 4 == 0 else I8


def copy_one_unit(b: GridBuilder, to: Value, source: Value, number: Value, unit: Type) -> None:
    x = b.load_aligned(b.offset(source, number * unit.lanes, unit), unit)
    b.store_aligned(b.offset(to, number * unit.lanes, unit), x)


@cache
def _copy_launch(device: GpuModel, nbytes: int) -> Launch:
    kernel, unit = GridKernel(device, 1, 1), copy_unit(nbytes)
    count = nbytes * 8 // (unit.bits * unit.lanes)
    b = GridBuilder(kernel, min(BLOCK_SIZE, round_up(count, WARP)))
    with b.each_thread(count) as number:
        copy_one_unit(b, b.result(0), b.operand(0), number, unit)
    return kernel.launches[0]
