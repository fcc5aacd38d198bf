"""Monte Carlo arithmetic for a module that is too slow to interpret: a copy that adds noise to what it computes.

The copy takes one more argument, which chooses the noise, so it is compiled once for all samples.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from hlo_tools.debug.differential.liberties import (
    EXACT,
    Liberties,
    decomposition,
    epsilon,
    is_arithmetic,
    least_normal,
    sums,
    working_type,
)
from hlo_tools.debug.differential.random_rounding import Sample, flushed
from hlo_tools.debug.differential.rounding import Outputs
from hlo_tools.debug.execution.case import Case
from hlo_tools.interpreter.numbers import convert, element_type, is_narrow, widen
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape
from hlo_tools.ir.types import F32, S32, S64, Array

_KNOBS = ArrayShape(F32, (3,))  # the seed, the amplification, and 1 to flush subnormals
_CONTROL_FLOW = (ops.Call, ops.While, ops.Conditional)
_MULTIPLIERS = (0x2C1B3C6D, 0x297A2D39)  # odd, and of well mixed bits

Compile = Callable[[Module], Callable[[Sequence[Array]], list[Array]]]


class CompiledSampler:
    """Its centre is what the module itself gave."""

    is_wider = False

    def __init__(self, case: Case, results: list[Array], liberties: Liberties, compile: Compile) -> None:
        self._arguments, self._results = case.arguments, results
        self._run = compile(with_noise(case.devices.expanded().module, liberties))

    @staticmethod
    def can_run(case: Case) -> bool:
        """The knobs cannot enter a manual region, and noise does not choose among the signs of eigenvectors."""
        module = case.devices.expanded().module
        return not (case.devices.running.size > 1 or any(map(decomposition, module.instructions())))

    def centre(self) -> Outputs:
        return {"results": self._results, "outfeeds": []}

    def draw(self, sample: Sample) -> Outputs:
        knobs = np.array([sample.seed, sample.amplification, sample.flushes], np.float32)
        arguments = [_flushed(x) if sample.flushes else x for x in self._arguments]
        return {"results": self._run([*arguments, knobs]), "outfeeds": []}


def with_noise(module: Module, liberties: Liberties) -> Module:
    """Each computation that control flow enters takes the knobs as its last parameter."""
    module, noisy = module.clone(), dict[Computation, Computation]()

    def entered(computation: Computation) -> list[Computation]:
        return [callee for x in computation if isinstance(x.op, _CONTROL_FLOW) for callee in x.op.callees]

    for computation in post_order([module.entry], entered):
        noisy[computation] = _NoisyCopy(computation, noisy, liberties).finish()
    extras = tuple((name, text) for name, text in module.extras if "sharding_propagation" not in name)
    copy = Module(module.name, noisy[module.entry], num_partitions=module.num_partitions, extras=extras)
    copy.stack_frames = module.stack_frames
    copy.name_uniquely()
    return copy


class _NoisyCopy:
    def __init__(self, original: Computation, noisy: dict[Computation, Computation], liberties: Liberties) -> None:
        self._original, self._noisy, self._liberties = original, noisy, liberties
        self._b = b = Builder(Computation(original.name))
        self._copies = {x: b.computation.add(x.copy([])) for x in original.parameters}
        self._knobs = b.parameter(_KNOBS)
        seed, self._amplification, self._flushes = (b.reshape(b.slice(self._knobs, 0, i, i + 1), ()) for i in range(3))
        self._seed = b.convert(seed, S32) * _MULTIPLIERS[0]

    def finish(self) -> Computation:
        for old in self._original.post_order():
            if old not in self._copies:
                self._copies[old] = self._copy(old, [self._copies[x] for x in old.operands])
        return self._b.finish(self._copies[self._original.root])

    def _copy(self, old: Instruction, operands: list[Instruction]) -> Instruction:
        b, is_approximate = self._b, self._liberties.approximates(old)
        if isinstance(old.op, _CONTROL_FLOW):
            return self._passing_knobs(old, operands)
        if sums(old):
            least = max(self._liberties.term_error(old), self._liberties.operand_error(old))
            operands = [b.adopt(self._perturbed(x, EXACT.term_error(old), least, is_approximate)) for x in operands]
        new = b.computation.add(old.copy(operands))
        if isinstance(old.shape, ArrayShape) and (sums(old) or is_arithmetic(old) or self._may_be_skipped(old)):
            type = old.shape.type
            return b.adopt(self._perturbed(new, epsilon(working_type(type)), epsilon(type), is_approximate))
        return new

    def _may_be_skipped(self, instr: Instruction) -> bool:
        is_narrowing = isinstance(instr.op, ops.Convert) and instr.array.type.is_float and is_narrow(instr.array.type)
        return self._liberties.is_xla and is_narrowing

    def _passing_knobs(self, old: Instruction, operands: list[Instruction]) -> Instruction:
        b, op = self._b, old.op
        if isinstance(op, ops.Call):
            return b.emit(ops.Call(self._noisy[op.to_apply]), *operands, self._knobs)
        if isinstance(op, ops.While):
            loop = ops.While(self._on_pair(op.condition), self._on_pair(op.body, returns_knobs=True))
            return b.element(b.emit(loop, b.tuple_of([operands[0], self._knobs]), shape=_paired(old.shape)), 0)
        pairs = [b.tuple_of([x, self._knobs]) for x in operands[1:]]
        return b.computation.add(old.copy([operands[0], *pairs], op.map_callees(self._on_pair)))

    def _on_pair(self, callee: Computation, returns_knobs: bool = False) -> Computation:
        """Loops and branches take one operand, so it becomes a tuple."""
        b = Builder(Computation(f"{callee.name}_paired"))
        pair = b.parameter(_paired(callee.parameters[0].shape))
        knobs = b.element(pair, 1)
        result = b.emit(ops.Call(self._noisy[callee]), b.element(pair, 0), knobs)
        return b.finish(b.tuple_of([result, knobs]) if returns_knobs else result)

    def _perturbed(self, x: Instruction, error: float, least: float, is_approximate: bool) -> Instruction:
        """Each element is off by up to `error` of itself, amplified, or `least` if that is more."""
        b = self._b
        if not isinstance(x.shape, ArrayShape) or not x.shape.type.is_inexact:
            return x
        if x.shape.type.is_complex:
            parts = (
                self._perturbed(b.emit(part, x), error, least, is_approximate) for part in (ops.Real(), ops.Imag())
            )
            return b.emit(ops.Complex(), *parts)
        type = working_type(x.shape.type)

        def spread(scalar: Instruction) -> Instruction:
            return b.broadcast(b.convert(scalar, type), x.array.dims)

        y = b.convert(x, type)
        size, reach = b.emit(ops.Abs(), y), b.emit(ops.Maximum(), self._amplification * error, b.constant(F32, least))
        moved = y * (self._noise(y) * spread(reach) + 1.0)
        if not is_approximate:  # counts and masks stay exact
            is_count = (b.emit(ops.Floor(), size) >= size) & (size <= 1 / max(epsilon(x.shape.type), 2.0**-10))
            moved = b.emit(ops.Select(), is_count, y, moved)
        if self._liberties.is_xla:
            moved = b.emit(ops.Select(), size < spread(self._flushes) * least_normal(type), y * 0.0, moved)
        return b.convert(moved, x.shape.type)

    def _noise(self, y: Instruction) -> Instruction:
        """From -1 to 1: a hash of the value, the seed and the place in the module."""
        b, shape = self._b, y.array
        bits = b.convert(b.emit(ops.BitcastConvert(), y, shape=shape.with_type(S32 if shape.type is F32 else S64)), S32)
        mixed = (bits ^ b.broadcast(self._seed + len(b.computation), shape.dims)) * _MULTIPLIERS[0]
        mixed = (mixed ^ b.emit(ops.ShiftRightLogical(), mixed, b.full(mixed.array, 15))) * _MULTIPLIERS[1]
        return b.convert(mixed, shape.type) * 2.0**-31


def _flushed(x: Array) -> Array:
    type = element_type(x)
    return convert(np.asarray(flushed(widen(x), least_normal(type))), type) if type.is_inexact else x


def _paired(shape: Shape) -> Shape:
    return TupleShape([shape, _KNOBS])
