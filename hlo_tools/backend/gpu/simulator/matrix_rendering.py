"""The operations of tensor cores in a simulated kernel. At each, a thread waits for its warp, as at a shuffle.

The whole warp must arrive, with one aligned address. A warpgroup (`--arch=9.0a`) reads its operands as late as it may,
and its sums are NaN until `warpgroup_wait`.
"""

from __future__ import annotations

import ctypes

from hlo_tools.backend.gpu.device import WARPGROUP
from hlo_tools.backend.gpu.simulator import matrix_routines as routines
from hlo_tools.backend.gpu.simulator.async_copies import AsyncCopyRenderer
from hlo_tools.backend.llvm.render import constant_text, type_text
from hlo_tools.backend.loop_ir import nodes
from hlo_tools.backend.loop_ir.nodes import (
    I32,
    I64,
    MATRIX_FORMATS,
    PTR,
    Effect,
    Expression,
    Function,
    Operation,
    Type,
    Value,
)
from hlo_tools.backend.loop_ir.printer import mnemonic

_SUMS_ALIGNMENT = 32


class MatrixRenderer(AsyncCopyRenderer):
    """It renders every operation that a GPU has."""

    def prepare(self, function: Function) -> None:
        super().prepare(function)
        used = {type(x.op) for x in nodes.walk(function.body) if isinstance(x, nodes.Assign)}
        if nodes.MatrixMultiply in used:
            self.reserve("%exchange", routines.EXCHANGE_BYTES)
        if used & {nodes.WarpgroupMultiply, nodes.WarpgroupWait}:
            self.reserve("%warpgroup", ctypes.sizeof(routines.WarpgroupState))
            self.lines.append("store ptr null, ptr %warpgroup")

    def expression(self, op: Expression, type: Type, name: str) -> str:
        match op:
            case nodes.MatrixLoad():
                return self._load(op, type)
            case nodes.MatrixMultiply(a, b, c, element, a_layout, b_layout):
                offer = self.routine(routines.offer_operands, element, a_layout, b_layout)
                self.lines.append(self._call(None, offer, "ptr %exchange", self.typed(a), self.typed(b)))
                self._wait_for_warp()
                multiply = self.routine(routines.multiply_offered, element)
                return self._call(type, multiply, "ptr %exchange", self.typed(c))
            case nodes.WarpgroupMultiply():
                return self._start_warpgroup(op)
            case nodes.WarpgroupWait(c):
                self._wait_for_warp()
                wait = self.routine(routines.wait_for_warpgroup, c.lanes)
                return self._call(type, wait, "ptr %warpgroup", self.typed(c))
        return super().expression(op, type, name)

    def effect(self, op: Effect) -> None:
        if not isinstance(op, nodes.MatrixStore):
            return super().effect(op)
        self._check_matrix(op, op.pointer, _SUMS_ALIGNMENT)
        first, pair = self._own_address(self.routine(routines.sums_address), op), op.c.type.vector(2)
        for number, (row, column) in enumerate(routines.SUM_PAIRS):
            address = self.emit(PTR, f"getelementptr i32, {self.typed(first)}, i64 {row * op.stride + column}", first)
            self.origins[address] = self.origins[first]
            pattern = constant_text(I32.vector(2), (2 * number, 2 * number + 1))
            sums = self.emit(pair, f"shufflevector {self.typed(op.c, op.c)}, <2 x i32> {pattern}", first)
            self.count(address, 8, 8, writes=True)
            self.lines.append(
                f"store {self.typed(sums, self.check(address, mnemonic(op), 8, 8, writes=True))}, align 8"
            )

    def _load(self, op: nodes.MatrixLoad, type: Type) -> str:
        format, nbytes = MATRIX_FORMATS[op.element], routines.run_bytes(op.element)
        self._check_matrix(op, op.pointer, format.k * format.itemsize)
        rows = routines.stored_rows(op.operand, op.element, op.layout)
        address = self._own_address(self.routine(routines.operand_address, op.element, rows), op)
        self.count(address, nbytes, nbytes, writes=False)
        address, words = self.check(address, mnemonic(op), nbytes, nbytes, writes=False), I32.vector(nbytes // 4)
        run = self.emit(words, f"load {type_text(words)}, {self.typed(address)}, align 4", address)
        pattern = constant_text(type, tuple(range(type.lanes)))  # a fragment of f16 holds its run twice
        return f"shufflevector {self.typed(run, run)}, {type_text(type)} {pattern}"

    def _start_warpgroup(self, op: nodes.WarpgroupMultiply) -> str:
        n, accesses = 2 * op.c.lanes, []
        for pointer, size in ((op.a, nodes.WARPGROUP_M), (op.b, n)):
            self._check_matrix(op, pointer, 8 * nodes.SWIZZLE_BYTES)
            share = size * op.k * MATRIX_FORMATS[op.element].itemsize // WARPGROUP
            accesses.append(self.access(f"{mnemonic(op)} in shared memory", share, 1, writes=False))
        finish = self.routine(routines.finish_warpgroup, op.element, op.a_layout, op.b_layout, n, op.k)
        arguments = ["ptr %warpgroup", self.typed(op.c), f"ptr @{finish}", self.typed(op.a), self.typed(op.b)]
        return self._call(op.c.type, self.routine(routines.start_warpgroup, op.c.lanes), *arguments, *accesses)

    def _own_address(self, routine: str, op: nodes.MatrixLoad | nodes.MatrixStore) -> Value:
        address = self.emit(PTR, self._call(PTR, routine, self.typed(op.pointer), f"i64 {op.stride}"), op.pointer)
        self.trace(address, nodes.SharedMemory())
        return address

    def _check_matrix(self, op: Operation, pointer: Value, alignment: int) -> None:
        self.set_field("offered", self.name(self.emit(I64, f"ptrtoint {self.typed(pointer)} to i64", pointer)))
        self._wait_for_warp()
        access = self.access(f"{mnemonic(op)} in shared memory", 0, alignment, writes=False)
        self.lines.append(self._call(None, self.routine(routines.check_matrix), self.typed(pointer), access))

    def _wait_for_warp(self) -> None:
        self.set_field("source", "0")
        self.wait(-1)

    def _call(self, returns: Type | None, routine: str, *arguments: str) -> str:
        return self.call(type_text(returns) if returns else "void", routine, ["ptr %thread", *arguments])
