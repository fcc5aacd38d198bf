"""Telling rounding from bugs.

The module is evaluated in f64, to see which side is nearer to the exact result. Then it is evaluated a few times in
its own precision with random rounding (Monte Carlo arithmetic), which shows how far rounding can move each element.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hlo_tools.debug.differential.compare import Bounds, mismatching
from hlo_tools.debug.differential.widen import wide_type, widened
from hlo_tools.debug.execution.devices import Devices, outfed
from hlo_tools.debug.execution.interpreting import deadline
from hlo_tools.interpreter.evaluator import Evaluator
from hlo_tools.interpreter.numbers import convert, element_type, make_complex, widest
from hlo_tools.interpreter.rules import Prepare, PreparedRule, Run, Value, flatten, unflatten
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.op import Trait
from hlo_tools.ir.types import F32, F64, Array, ElementType
from hlo_tools.runtime.feeds import Feeds

_SAMPLES = 4
_MARGIN = 8  # so few samples may all fall short of the spread, and a math function may be off by some ulps
_ARITHMETIC = (ops.Add, ops.Subtract, ops.Multiply, ops.Divide, ops.Power, ops.Sqrt)
_SUMS = (
    ops.Dot,
    ops.RaggedDot,
    ops.Convolution,
    ops.Fft,
    ops.Cholesky,
    ops.TriangularSolve,
    ops.BatchNormTraining,
    ops.BatchNormGrad,
)
_REDUCTIONS = (ops.Reduce, ops.ReduceWindow, ops.Scatter)


@dataclass(frozen=True)
class Rounding:
    """What wider precision says of the elements that mismatch in one array. Each figure is the largest among them."""

    test_error: float  # the distance from the wide result
    expected_error: float
    spread: float  # how far random rounding deviates from the wide result
    unexplained: int  # the elements at which a side is further off than rounding accounts for
    overflows: bool  # the module's own types give NaN or an infinity where f64 does not
    is_wider: bool  # False for a module that is in f64 already

    @property
    def nearer(self) -> str | None:
        if self.test_error == self.expected_error:
            return None
        return "test" if self.test_error < self.expected_error else "expected"


class RoundingStudy:
    """The wide and the randomly rounded outputs of a module for one set of arguments: its results, then its outfeeds.

    It raises HloError if the interpreter cannot run the module, or if a run takes over `seconds`: in another
    precision, a loop may never end.
    """

    def __init__(
        self, devices: Devices, arguments: Sequence[Array], feeds: Callable[[], Feeds], seconds: float
    ) -> None:
        devices = devices.expanded()  # so that the arithmetic inside library calls is widened and perturbed too
        entry, originals = widened(devices.module)
        wide = [convert(x, wide_type(element_type(x))) for x in arguments]
        self._is_wider = any(new.shape.nbytes != old.shape.nbytes for new, old in originals.items())
        self._wide = _outputs(devices.program(entry), devices, wide, feeds(), seconds)
        self._samples = [
            _outputs(_RandomlyRounded(entry, devices.steps(entry), originals, seed), devices, wide, feeds(), seconds)
            for seed in range(_SAMPLES)
        ]

    def assess(self, of: str, position: int, test: Array, expected: Array, bounds: Bounds) -> Rounding | None:
        """None if the arrays have no common shape. `of` is "results" or "outfeeds"."""
        runs = [run[of][position : position + 1] for run in (self._wide, *self._samples)]
        if any(not run or run[0].shape != test.shape for run in runs):
            return None
        where, type = mismatching(test, expected, bounds), element_type(test)
        with np.errstate(all="ignore"):
            wide, *samples = (run[0].reshape(-1)[where] for run in runs)
            samples = [convert(x, type) for x in samples]
            deviations = np.nan_to_num([_distance(x, wide) for x in samples], posinf=0).max(axis=0)
            # An element may deviate little in every sample by chance, so a float is also allowed the median deviation.
            reach = _MARGIN * np.maximum(deviations, np.median(deviations)) if type.is_inexact else deviations
            errors, explained = [], np.ones(len(where), bool)
            for side in (test.reshape(-1)[where], expected.reshape(-1)[where]):
                errors.append(_distance(side, wide))
                explained &= (errors[-1] <= reach) | np.any([_distance(side, x) == 0 for x in samples], axis=0)
            overflows = any((np.isfinite(widest(wide)) & ~np.isfinite(widest(x))).any() for x in samples)
        test_error, expected_error = (float(x.max()) for x in errors)
        return Rounding(
            test_error, expected_error, float(deviations.max()), int((~explained).sum()), overflows, self._is_wider
        )


def _outputs(
    program: Evaluator, devices: Devices, arguments: list[Array], feeds: Feeds, seconds: float
) -> dict[str, list[Array]]:
    watch = deadline(seconds)
    runs = devices.owners(
        devices.interpret(arguments, feeds, lambda x, own, device: (program.run(x, own, watch, device), own))
    )
    outfeeds = [leaf for _, own in runs for leaf in outfed(own)]
    return {"results": devices.stacked([results for results, _ in runs]), "outfeeds": outfeeds}


def _distance(x: Array, y: Array) -> Array:
    """0 between two NaNs or equal infinities, and infinite between either and anything else."""
    if not element_type(x).is_inexact:
        return np.asarray(np.maximum(np.abs(widest(x) - widest(y)), x != y))  # f64 merges large integers
    x, y = widest(x), widest(y)
    same = (x == y) | (np.isnan(x) & np.isnan(y))
    return np.where(same, 0, np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf))


class _RandomlyRounded(Evaluator):
    """Runs a widened computation as a platform might that rounds to the original types in a way of its own."""

    def __init__(
        self, entry: Computation, steps: Prepare, originals: dict[Instruction, Instruction], seed: int
    ) -> None:
        self._originals = originals
        self._seed = seed
        super().__init__(entry, steps)

    def _step(self, instr: Instruction) -> PreparedRule:
        step, original = super()._step(instr), self._originals.get(instr)
        if original is None or not (_is_arithmetic(original) or _sums(original)):
            return step
        types = [leaf.type for leaf in original.shape.arrays()]
        sum_error = _sum_error(original) if _sums(original) else 0.0

        def rounded(run: Run, *operands: Value) -> Value:
            if sum_error:  # a sum in any order is the exact sum of slightly different terms
                operands = tuple(self._perturbed_operand(x, sum_error) for x in operands)
            results = map(np.asarray, flatten(step(run, *operands)))
            return unflatten(instr.shape, map(self._rounded, results, types))

        return rounded

    def _rounded(self, x: Array, type: ElementType) -> Array:
        if not type.is_inexact:
            return x
        held = F32 if type.real is F64 else type.real  # with nothing wider, only a short value is known to be exact
        return widest(
            convert(self._perturbed(x, _epsilon(type), lambda part: widest(convert(part, held)) == part), type)
        )

    def _perturbed_operand(self, x: Value, error: float) -> Value:
        """Small whole numbers stay, since counts and masks add up exactly."""
        if not isinstance(x, np.ndarray) or not element_type(x).is_inexact:
            return x
        return self._perturbed(x, error, lambda part: (part == np.rint(part)) & (np.abs(part) <= 1024))

    def _perturbed(self, x: Array, error: float, is_exact: Callable[[Array], Array]) -> Array:
        """Each element is off by up to `error` of itself. The noise is a hash of the value, so that ties stay ties."""
        if x.dtype.kind == "c":
            return make_complex(self._perturbed(x.real, error, is_exact), self._perturbed(x.imag, error, is_exact))
        mixed = np.asarray(np.abs(x)).view(np.uint64) + np.uint64(self._seed + 1) * np.uint64(0x9E3779B97F4A7C15)
        for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64
            mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(factor)
        return np.where(is_exact(x), x, x * (1 + error * (mixed * 2.0**-63 - 1)))


def _epsilon(type: ElementType) -> float:
    assert type.real.format is not None
    return 2.0**-type.real.format.mantissa_bits


def _is_arithmetic(instr: Instruction) -> bool:
    may_round = isinstance(instr.op, _ARITHMETIC) or bool(instr.op.traits & Trait.TRANSCENDENTAL)
    return may_round and instr.array.type.is_inexact


def _sums(instr: Instruction) -> bool:
    """Whether it adds up floats in an order that is left to the platform."""
    op = instr.op
    if not any(leaf.type.is_inexact for leaf in instr.shape.arrays()):
        return False
    if isinstance(op, _REDUCTIONS):
        return any(map(_is_arithmetic, op.to_apply))
    return isinstance(op, _SUMS) or (isinstance(op, ops.CustomCall) and op.custom_call_target.startswith("lapack_"))


def _sum_error(instr: Instruction) -> float:
    """The relative error of each term. It grows as the root of their number, and narrow floats add up in f32."""
    results, operands = instr.shape.arrays(), [leaf for x in instr.operands for leaf in x.shape.arrays()]
    terms = max(max((*x.dims, x.size // max(results[0].size, 1))) for x in operands)
    epsilon = min(_epsilon(F32), *(_epsilon(x.type) for x in results if x.type.is_inexact))
    return epsilon * max(1.0, math.sqrt(terms) / 4)
