"""A kernel that calls LAPACK on each matrix of a batch. Its operands are in memory, and are column-major."""

from __future__ import annotations

from dataclasses import dataclass

from hlo_tools.analysis.lapack_calls import LibraryCall, library_call
from hlo_tools.backend.cpu.tasks import ParallelLoop, choose_task_size
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.loop_ir.nodes import BOOL, I32, PTR, Type, Value
from hlo_tools.backend.schedules import Schedule, require_range
from hlo_tools.backend.target import Target
from hlo_tools.errors import UnsupportedError
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div
from hlo_tools.runtime.cpu.linker import SCIPY_PREFIX
from hlo_tools.runtime.host.fortran import Leaf, Memory, Temporary, constant_of, with_workspaces
from hlo_tools.runtime.host.lapack_routines import NOT_FINITE

_MOST_TASKS = 32  # OpenBLAS has buffers for a limited number of callers
_CALL_COST = 1000

# For the types s, d, c and z, the greatest order at which OpenBLAS was seen to leave its own threads asleep. Above it,
# tasks would queue for those threads and spin against them, which takes several times as long as a single task does.
_SERIAL_ORDERS = {
    "potrf": (255, 127, 63, 63),
    "getrf": (256, 141, 96, 96),
    "trsm": (31, 31, 22, 22),
    "syevd": (64, 64, 16, 16),
    "gesdd": (40, 40, 40, 40),
    "gesvd": (40, 40, 40, 40),
}
_OTHER_SERIAL_ORDERS = (91, 91, 40, 40)


@dataclass(frozen=True)
class LapackSchedule(Schedule):
    """A work item is one matrix.

    Those on which the library uses its own threads are all in one task.
    """

    kind = "lapack"
    ordering = ()
    task_size: int


def choose_lapack(body: Computation, hero: Instruction, target: Target) -> LapackSchedule:
    call = _call_of(hero)
    elements = max(leaf.shape.size for leaf in call.leaves)
    size = choose_task_size(call.batch, _CALL_COST + elements**1.5, target)
    return LapackSchedule(max(size, _least_task_size(call)))


def _least_task_size(call: LibraryCall) -> int:
    return call.batch if _uses_library_threads(call) else ceil_div(call.batch, _MOST_TASKS)


def _uses_library_threads(call: LibraryCall) -> bool:
    """A rectangle counts as a square of as many elements. A triangular solve is split by its right-hand sides."""
    if call.routine == "gtsv":  # it calls no BLAS
        return False
    order = _SERIAL_ORDERS.get(call.routine, _OTHER_SERIAL_ORDERS)["sdcz".index(call.name[0])]
    return any(leaf.shape.size > order**2 for leaf in (call.leaves[-1:] if call.routine == "trsm" else call.leaves))


def emit_lapack(kernel: Kernel, body: Computation, hero: Instruction, schedule: LapackSchedule) -> None:
    call, b = _call_of(hero), PhaseBuilder(kernel)
    require_range("task_size", schedule.task_size, _least_task_size(call), call.batch)
    items, first = ParallelLoop([call.batch], schedule.task_size), b.task * schedule.task_size
    buffers = [*(b.operand(x.op.number) for x in hero.operands), *map(b.result, range(kernel.result_count))]
    with b.loop(first, b.op("smin", first + items.task_size, items.count)) as item:
        _OneMatrix(b, call, buffers, item, items.tasks > 1).emit(call.leaves[len(hero.operands) :])
    b.add_phase(items.tasks)


def _call_of(hero: Instruction) -> LibraryCall:
    if (call := library_call(hero)) is None:
        raise UnsupportedError(f"custom-call %{hero.name} is marked as column-major, but LAPACK refuses its sizes")
    return call


class _OneMatrix:
    def __init__(self, b: PhaseBuilder, call: LibraryCall, buffers: list[Value], item: Value, parallel: bool) -> None:
        self.b, self._call, self._buffers, self._item, self._is_parallel = b, call, buffers, item, parallel
        self._temporaries: dict[Temporary, Value] = {}
        self._real = Type("f", call.leaves[0].shape.type.real.bits)

    def emit(self, results: list[Leaf]) -> None:
        b, form = self.b, self._call.form
        for result in results:
            if form.needs_finite or all(result != to for _, to in form.copies):
                b.call("memset", self._address(result), b.constant(I32, 0), b.index(result.shape.nbytes), returns=PTR)
        if not form.needs_finite:
            return self._run()
        b.store(self._address(results[-1]), b.constant(I32, NOT_FINITE))
        with b.when(self._is_finite(self._call.leaves[0])):
            self._run()

    def _run(self) -> None:
        b, name, form = self.b, self._call.name, self._call.form
        for source, to in form.copies:
            b.copy(self._address(to), self._address(source), source.shape.nbytes)
        addresses = [
            self._address(x) if isinstance(x, Leaf | Temporary) else b.table(constant_of(x).tobytes())
            for x in with_workspaces(name, form.arguments)
        ]
        b.call(SCIPY_PREFIX + name, *addresses)
        for imaginary, packed, vectors in form.packed_vectors:
            self._unpack(imaginary, packed, vectors)

    def _address(self, x: Memory) -> Value:
        b = self.b
        if isinstance(x, Leaf):
            return b.offset(self._buffers[x.number], self._item * x.shape.nbytes + x.skipped * x.shape.type.itemsize)
        if x not in self._temporaries:
            nbytes = x.size * x.type.itemsize
            new = b.scratch(nbytes) if self._is_parallel else b.workspace(b.kernel.reserve_workspace(nbytes))
            self._temporaries[x] = new
        return self._temporaries[x]

    def _load(self, array: Value, position: Value) -> Value:
        return self.b.load(self.b.offset(array, position, self._real), self._real)

    def _is_finite(self, x: Leaf) -> Value:
        b, array, count = self.b, self._address(x), 8 * x.shape.nbytes // self._real.bits

        def is_finite(position: Value) -> Value:
            return b.compare("olt", b.op("abs", self._load(array, position)), float("inf"))

        return b.for_loop(0, count, 1, [b.constant(BOOL, 1)], lambda i, so_far: [so_far[0] & is_finite(i)])[0]

    def _unpack(self, imaginary: Leaf, packed: Temporary, vectors: Leaf) -> None:
        """For a conjugate pair of eigenvalues, LAPACK stores one vector's real and imaginary parts in two columns."""
        b, n = self.b, imaginary.shape.size
        values, source, result = self._address(imaginary), self._address(packed), self._address(vectors)
        with b.loop(0, n) as column:
            value = self._load(values, column)
            is_first = b.compare("ogt", value, 0.0) & b.compare("slt", column, n - 1)
            is_second = b.compare("olt", value, 0.0) & b.compare("slt", 0, column)
            real_column, other_column = b.select(is_second, column - 1, column), b.select(is_first, column + 1, column)
            with b.loop(0, n) as row:
                other = self._load(source, other_column * n + row)
                parts = (
                    self._load(source, real_column * n + row),
                    b.select(is_first, other, b.select(is_second, -other, 0.0)),
                )
                for number, part in enumerate(parts):
                    b.store(b.offset(result, (column * n + row) * 2 + number, self._real), part)
