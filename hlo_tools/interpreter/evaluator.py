"""The interpreter's driver: it finds each instruction's rule once, then runs them in order and checks their values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hlo_tools.errors import HloError, InternalError, UnsupportedError
from hlo_tools.interpreter import dynamic
from hlo_tools.interpreter.rules import Prepare, PreparedRule, Value, flatten, step_for, unflatten
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction, post_order, predecessors
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Op, Trait
from hlo_tools.ir.shapes import UNBOUNDED, ArrayShape, Shape, TupleShape
from hlo_tools.ir.types import Array, type_of
from hlo_tools.runtime.distributed.devices import Device
from hlo_tools.runtime.feeds import Feeds

Watcher = Callable[[Instruction, Value], None]

_INITIAL_RANDOM_STATE = 0x7012395  # XLA's. Every run starts from it, so runs repeat.


class _PreparedInstruction(NamedTuple):
    instr: Instruction
    step: PreparedRule
    last_uses: list[Instruction]  # the values that nothing needs after this step


class _PreparedComputation(NamedTuple):
    parameters: list[Instruction]
    entries: list[_PreparedInstruction]
    is_elementwise: bool  # it is written for scalars, and its rules work on whole arrays just as well


class Evaluator:
    """A computation and all that it calls, ready to run. Making one raises UnsupportedError if a rule is missing."""

    def __init__(self, entry: Computation, steps: Prepare = step_for) -> None:
        self._steps = steps
        computations = post_order([entry], lambda caller: [c for x in _needed(caller) for c in x.op.callees])
        self.entry = entry
        self.is_dynamic = any(dynamic.has_run_time_size(instr) for body in computations for instr in body)
        self.computations: dict[Computation, _PreparedComputation] = {}
        for computation in computations:
            self.computations[computation] = self._prepare(computation)

    def run(
        self,
        args: Sequence[Array],
        feeds: Feeds | None = None,
        watch: Watcher | None = None,
        device: Device | None = None,
    ) -> list[Array]:
        """From the array leaves of the parameters to those of the result, which may be views of the arguments.

        `watch` sees each instruction's value, except inside reducers, comparators and other callees on scalars.
        """
        leaves = iter(args)
        values = [unflatten(parameter.shape, leaves) for parameter in self.entry.parameters]
        try:
            with np.errstate(all="ignore"):
                results = flatten(_Run(self, feeds or Feeds(), watch, device or Device()).call(self.entry, *values))
        except RecursionError:
            raise UnsupportedError(f"the calls under {self.entry} nest too deeply to interpret") from None
        if self.is_dynamic:
            return list(map(dynamic.fill_static, results, self.entry.root.shape.arrays()))
        return results

    def prepared(self, computation: Computation) -> _PreparedComputation:
        """A step may bring a callee of its own, as one of mixed precision does."""
        if computation not in self.computations:
            self.computations[computation] = self._prepare(computation)
        return self.computations[computation]

    def _prepare(self, computation: Computation) -> _PreparedComputation:
        order = _needed(computation)
        entries = {x: _PreparedInstruction(x, self._step(x), []) for x in order if not isinstance(x.op, ops.Parameter)}
        last_user = {value: instr for instr in entries for value in (instr, *instr.operands)}
        for value, user in last_user.items():
            if value is not computation.root:
                entries[user].last_uses.append(value)
        return _PreparedComputation(
            computation.parameters, list(entries.values()), all(map(self._is_elementwise, order))
        )

    def _step(self, instr: Instruction) -> PreparedRule:
        try:
            step = self._steps(instr)
        except HloError as error:
            raise _located(instr, error) from None
        return dynamic.on_common_sizes(instr, step) if self.is_dynamic else step

    def _is_elementwise(self, instr: Instruction) -> bool:
        op = instr.op
        if any(array.rank for array in instr.shape.arrays()):
            return False
        if isinstance(op, ops.Call | ops.Fusion):
            return self.computations[op.callees[0]].is_elementwise
        if isinstance(op, ops.CustomCall):
            return op.custom_call_target == "Sharding"  # JAX leaves these in the reducers of a manual region
        return bool(op.traits & Trait.ELEMENTWISE) or isinstance(op, _PASS_ARRAYS_THROUGH)


_PASS_ARRAYS_THROUGH = (ops.Parameter, ops.Constant, ops.Tuple, ops.GetTupleElement, ops.BitcastConvert, ops.OptBarrier)


class _Run:
    """The state of one execution. Rules see it as `rules.Run`."""

    def __init__(self, evaluator: Evaluator, feeds: Feeds, watch: Watcher | None, device: Device) -> None:
        self.device, self.feeds = device, feeds
        self.random_state = _INITIAL_RANDOM_STATE
        self._evaluator = evaluator
        self._watch = watch
        self._on_arrays = False  # whether arrays stand in for the scalars that the running computation declares

    def call(self, computation: Computation, *args: Value) -> Value:
        prepared = self._evaluator.prepared(computation)
        values = dict(zip(prepared.parameters, args, strict=True))
        if self._watch:
            for parameter, value in values.items():
                self._watch(parameter, value)
        for instr, step, last_uses in prepared.entries:
            try:
                value = step(self, *[values[x] for x in instr.operands])
            except HloError as error:
                raise _located(instr, error) from None
            except MemoryError:
                raise _located(instr, HloError(f"there is not enough memory to compute {instr.shape}")) from None
            values[instr] = value = self._checked(instr, instr.shape, value)
            if self._watch:
                self._watch(instr, value)
            for dead in last_uses:
                del values[dead]
        return values[computation.root]

    def apply(self, computation: Computation, *arrays: Array) -> list[Array]:
        dims = np.broadcast_shapes(*(x.shape for x in arrays))
        on_arrays = self._evaluator.prepared(computation).is_elementwise
        outer, self._watch, self._on_arrays = (self._watch, self._on_arrays), None, on_arrays
        try:
            if on_arrays:
                results = flatten(self.call(computation, *arrays))
                return [x if x.shape == dims else np.broadcast_to(x, dims) for x in results]
            return self._apply_to_each(computation, dims, [np.broadcast_to(x, dims) for x in arrays])
        finally:
            self._watch, self._on_arrays = outer

    def _apply_to_each(self, computation: Computation, dims: tuple[int, ...], arrays: list[Array]) -> list[Array]:
        """The slow way, for a callee with control flow or arrays of its own."""
        results = [np.empty(dims, leaf.type.dtype) for leaf in computation.root.shape.arrays()]
        for index in np.ndindex(dims):
            scalars = flatten(self.call(computation, *(x[(*index, ...)] for x in arrays)))
            for result, scalar in zip(results, scalars, strict=True):
                result[(*index, ...)] = scalar
        return results

    def _checked(self, instr: Instruction, shape: Shape, value: Value) -> Value:
        """The value, which must have the declared shape. NumPy's scalars become arrays."""
        if type(shape) is ArrayShape:
            array = np.asarray(value)
            if array.dtype == shape.type.dtype and (array.shape == shape.dims or self._may_have(shape, array.shape)):
                return array
            found = f"{type_of(array.dtype) or array.dtype}{list(array.shape)}"
            raise InternalError(f"the interpreter computed {found} for {instr!r}")
        if type(shape) is TupleShape and not isinstance(instr.op, _PASS_CHECKED_VALUES):
            return tuple(self._checked(instr, *part) for part in zip(shape.elements, value, strict=True))
        return value

    def _may_have(self, shape: ArrayShape, sizes: tuple[int, ...]) -> bool:
        """As in XLA, a run-time size flows on even through shapes that are not marked as dynamic."""
        if self._on_arrays:
            return True
        if not self._evaluator.is_dynamic or len(sizes) != shape.rank:
            return False
        return all(size <= bound or bound == UNBOUNDED for size, bound in zip(sizes, shape.dims, strict=True))


_PASS_CHECKED_VALUES = (ops.Tuple, ops.GetTupleElement, ops.Call, ops.Fusion, ops.While, ops.Conditional)


def _needed(computation: Computation) -> list[Instruction]:
    """The instructions that the result or a side effect depends on, in the listed order where that is valid."""
    live = set(post_order([computation.root, *(x for x in computation if x.has_side_effect)], predecessors))
    return [instr for instr in computation.post_order() if instr in live]


def _located(instr: Instruction, error: HloError) -> HloError:
    if error.place:
        return error
    kind = UnsupportedError if isinstance(error, UnsupportedError) else HloError
    return kind(f"{instr.op.opcode} %{instr.name}: {error.message}", place=instr.place, hint=error.hint)


def evaluate_module(
    module: Module, args: Sequence[Array], feeds: Feeds | None = None, watch: Watcher | None = None
) -> list[Array]:
    """Run a verified module once: see `Evaluator.run`."""
    return Evaluator(module.entry).run(args, feeds, watch)


def evaluate_op(op: Op, shape: Shape, operands: Sequence[Array]) -> Value:
    """The value of one op, whose result has `shape`, on row-major arrays."""
    arrays, shapes = [np.asarray(x) for x in operands], []
    for x in arrays:
        type = type_of(x.dtype)
        assert type is not None, x.dtype
        shapes.append(ArrayShape(type, x.shape))
    make = _evaluator_of if op.callee_fields else _kept_evaluator_of  # a callee may be edited
    return unflatten(shape, iter(make(op, shape, *shapes).run(arrays)))


def _evaluator_of(op: Op, shape: Shape, *operands: ArrayShape) -> Evaluator:
    computation = Computation(op.opcode)
    parameters = [computation.add(Instruction(ops.Parameter(number), (), x)) for number, x in enumerate(operands)]
    computation.root = computation.add(Instruction(op, tuple(parameters), shape))
    return Evaluator(computation)


_kept_evaluator_of = lru_cache(256)(_evaluator_of)
