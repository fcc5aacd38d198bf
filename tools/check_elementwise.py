"""Run every elementwise operation on every element type, on a GPU, and compare the results bit for bit.

It tests what the simulator cannot: LLVM's NVPTX backend, NVIDIA's compiler and the hardware. Integers are compared with
the interpreter, and floats with cuda-sim, which has the same math functions. A narrow result also feeds further
operations, since a register may hold wrong bits above it that a store would drop. A NaN that arithmetic makes may be
any NaN.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

import hlo_tools
from hlo_tools.ir import ops
from hlo_tools.ir.op import OPCODES
from hlo_tools.ir.types import ELEMENT_TYPES, F32, F64, PRED, S32, S64, U32, ElementType, integer_type

SIZE = 1 << 16  # every 16-bit value, and every pair of 8-bit ones
_STEPS_IN_A_MODULE = 120


class Step(NamedTuple):
    """One instruction. An operand is `x`, `y` or `z` (arguments), `p` (a pred), `r` (the first step) or a number."""

    type: ElementType
    opcode: str
    operands: str
    attributes: str = ""

    def __str__(self) -> str:
        return f"{self.type} {self.opcode}({self.operands}){self.attributes}"


class Case(NamedTuple):
    """Its results are those of its `users`, or with none that of its first step."""

    type: ElementType  # of x, y and z
    first: Step
    users: tuple[Step, ...] = ()

    @property
    def labels(self) -> list[str]:
        return [f"{self.type}: r = {self.first}; {x}" for x in self.users] or [f"{self.type}: {self.first}"]


class Sweep(NamedTuple):
    checked: int  # results, each an array
    failures: list[str]
    left_out: int = 0  # results for which there was no time


# The cases


def cases_of(type: ElementType) -> Iterator[Case]:
    for step in (*_operations(type), *_conversions(type)):
        yield Case(type, step)
        result = step.type
        if result.is_integer and 8 <= result.bits <= 16 and result is type:
            # LLVM and ptxas combine an operation with its only user in ways that they do not with one of several.
            widening, comparison, *others = _users(result)
            yield from (Case(type, step, users) for users in ((widening,), (comparison,), tuple(others)))
        elif result is type is S32:
            yield Case(type, step, (Step(S64, "convert", "r"),))
        elif result.bits < 32 and (result is type or result in _FED_BY_CONVERSIONS) and step.opcode != "compare":
            yield Case(type, step, _users(result, shows_nan_sign=_keeps_nans(type, step)))


def _keeps_nans(type: ElementType, step: Step) -> bool:
    """Whether the bits of a NaN must agree. Those of one that arithmetic makes are open: LLVM turns x * -1 into -x."""
    has_f64 = any(x is F64 or x.is_complex for x in (type, step.type))  # the simulator converts these as the host does
    return step.opcode in ("abs", "negate", "select", "convert", "bitcast-convert") and type.is_float and not has_f64


_FED_BY_CONVERSIONS = [ELEMENT_TYPES[name] for name in ("s8", "u8", "s16", "u16", "f16", "bf16")]


def _operations(type: ElementType) -> Iterator[Step]:
    for name, op in OPCODES.items():
        is_plain = issubclass(op, ops.Unary | ops.Binary) and op not in (ops.Compare, ops.Complex)
        if is_plain and type.kind in op.kinds and not (type.is_complex and op is ops.Remainder):
            yield Step(op().result_type(type), name, "x, y" if issubclass(op, ops.Binary) else "x")
    for direction in ("EQ", "NE", "LT", "LE", "GT", "GE"):
        yield Step(PRED, "compare", "x, y", f", direction={direction}")
    yield Step(type, "select", "p, x, y")
    yield Step(type, "clamp", "x, y, z")
    if type.is_float:
        yield Step(PRED, "compare", "x, y", ", direction=LT, type=TOTALORDER")
        yield Step(type, "fma", "x, y, z")
        yield Step(type, "reduce-precision", "x", ", exponent_bits=3, mantissa_bits=1")
    if type.bits >= 8 and (type.is_float or type.is_integer):  # each of these is compiled apart from the general case
        opcodes = ("divide", "maximum", "minimum", "multiply", "remainder")
        numbers = (0, 7, -1) if type.is_signed or (type.format and type.format.signed) else (2, 7)
        yield from (Step(type, opcode, f"x, {number}") for opcode in opcodes for number in numbers)
    if type.bits >= 8 and type.is_integer:
        yield from (Step(type, f"shift-{x}", "x, 3") for x in ("left", "right-logical", "right-arithmetic"))


def _conversions(type: ElementType) -> Iterator[Step]:
    yield from (Step(other, "convert", "x") for other in ELEMENT_TYPES.values() if other is not type)
    if type.is_float and type.bits >= 8:
        yield Step(integer_type(type.bits, signed=True), "bitcast-convert", "x")


def _users(type: ElementType, *, shows_nan_sign: bool = False) -> tuple[Step, ...]:
    """A widening and a comparison, and then others. `z` is converted to the type of `r`."""
    less = Step(PRED, "compare", "r, z", ", direction=LT")
    if type.is_float:
        total = Step(PRED, "compare", "r, z", ", direction=LT, type=TOTALORDER")
        return Step(F32, "convert", "r"), less, Step(type, "add", "r, z"), *[total] * shows_nan_sign
    users = [Step(S32 if type.is_signed else U32, "convert", "r"), less, Step(F32, "convert", "r")]
    users += [Step(PRED, "compare", "r, z", ", direction=EQ"), Step(type, "maximum", "r, z")]
    if type is not PRED:
        users += [Step(type, "divide", "r, z"), Step(type, "shift-right-logical", "r, z"), Step(type, "popcnt", "r")]
        users += [Step(type, "shift-right-arithmetic", "r, z"), Step(type, "count-leading-zeros", "r")]
    return tuple(users)


# The arguments


@cache
def arguments_of(type: ElementType) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """x and y have every pair of 8-bit values. Wider ones have every pair of edges, and then all 16-bit values."""
    random = np.random.default_rng(0)
    if type.is_complex:
        x, y, z = arguments_of(type.real)
        pairs = (x, y), (random.permutation(x), z), (z, y)
        return tuple(np.stack(parts, axis=1).view(type.dtype).ravel() for parts in pairs)
    edges = _edges(type)
    x, y = (grid.ravel() for grid in np.meshgrid(edges, edges))
    if type.bits > 8:
        rest = _all_patterns(type) if type.bits == 16 else _random_values(type, random)
        x, y = np.concatenate([x, rest]), np.concatenate([y, random.permutation(rest)])
    size = SIZE + (SIZE // 8) * (type.bits > 8) if type.bits > 4 else 1024
    x, y = np.resize(x, size), np.resize(y, size)
    return x, y, random.permutation(y)


def _all_patterns(type: ElementType) -> np.ndarray:
    if type.is_float:
        return np.arange(1 << type.bits).astype(f"u{type.itemsize}").view(type.dtype)
    return np.arange(type.limits[0], type.limits[1] + 1).astype(type.dtype)


def _edges(type: ElementType) -> np.ndarray:
    if type.bits <= 8:
        return _all_patterns(type)
    if type.is_integer:
        near = [2**n + step for n in (1, 3, 4, 5, 7, 8, 15, 16, 24, 31, 32, 53, 63) for step in (-1, 0, 1)]
        bits = np.array([0, *near, *(2**64 - n for n in near)], np.uint64)
        return np.unique(bits.astype(type.dtype))
    assert type.format
    precision, bias = type.format.mantissa_bits, type.format.bias
    least, most = 2.0 ** (1 - bias), 2.0**bias * (2 - 2.0**-precision)
    sizes = [0, least * 2.0**-precision, least / 2, least, least * 3, most / 3, most, np.inf, np.nan, 1e-4, 0.1, 0.5]
    sizes += [1, 1 + 2.0**-precision, 2 - 2.0**-precision, 1.5, 2, 2.5, 3, 88.7, 127.5, 255.5, 448, 464, 465, 32767.5]
    sizes += [57344, 61440, 65520, 2.0**31, 2.0**32, 2.0**63, 2.0**64, 2.0**-63, 2.0**-100, 2.0**100]
    with np.errstate(over="ignore"):
        return np.array([*sizes, *np.negative(sizes)]).astype(type.dtype)


def _random_values(type: ElementType, random: np.random.Generator) -> np.ndarray:
    """Half are any bits, and half are of everyday sizes."""
    patterns = np.frombuffer(random.bytes(SIZE // 2 * type.itemsize), type.dtype)
    if type.is_integer:
        return np.concatenate([patterns, patterns >> random.integers(0, type.bits, SIZE // 2).astype(type.dtype)])
    everyday = random.normal(size=SIZE // 2) * 4.0 ** random.integers(-4, 5, SIZE // 2)
    return np.concatenate([patterns, everyday.astype(type.dtype)])


# Running


class _ModuleText:
    """Each case has parameters of its own, so that no two share an instruction."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self.size = len(arguments_of(cases[0].type)[0])
        self.arguments: list[np.ndarray] = []
        self._lines: list[str] = []
        results = [result for case in cases for result in self._case(case)]
        shapes, names = ", ".join(f"{type}[{self.size}]" for type, _ in results), ", ".join(x for _, x in results)
        self.text = "\n".join(
            ["HloModule sweep\nENTRY main {", *self._lines, f"ROOT all = ({shapes}) tuple({names})}}"]
        )

    def _case(self, case: Case) -> list[tuple[ElementType, str]]:
        first, names = self._step(case.first, case.type, {}), {}
        names["r"] = first[1]
        return [self._step(user, case.first.type, names) for user in case.users] or [first]

    def _step(self, step: Step, type: ElementType, names: dict[str, str]) -> tuple[ElementType, str]:
        for operand in step.operands.split(", "):
            names[operand] = names.get(operand) or self._operand(operand, type)
        operands = ", ".join(names[x] for x in step.operands.split(", "))
        return step.type, self._add(f"{step.type}[{self.size}] {step.opcode}({operands}){step.attributes}")

    def _operand(self, name: str, type: ElementType) -> str:
        if not name.isalpha():
            number = self._add(f"{type}[] constant({name})")
            return self._add(f"{type}[{self.size}] broadcast({number}), dimensions={{}}")
        type, position = (PRED, 2) if name == "p" else (type, "xyz".index(name))
        self.arguments.append(np.resize(arguments_of(type)[position], self.size))
        return self._add(f"{type}[{self.size}] parameter({len(self.arguments) - 1})")

    def _add(self, instruction: str) -> str:
        self._lines.append(f"v{len(self._lines)} = {instruction}")
        return f"v{len(self._lines) - 1}"


def _differs(case: Case, actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    differs = (actual.view(np.uint8) != expected.view(np.uint8)).reshape(len(actual), -1).any(axis=1)
    if differs.any() and not _keeps_nans(case.type, case.first):
        parts = [x.view(x.real.dtype).reshape(len(x), -1) for x in (actual, expected)]
        same_bits = np.equal(*(x.view(f"u{x.itemsize}") for x in parts))
        differs = ~(same_bits | (parts[0] != parts[0]) & (parts[1] != parts[1])).all(axis=1)
    return differs


def check_cases(cases: Sequence[Case], platform: str, options: dict[str, str]) -> Sweep:
    """The cases are of one type."""
    made, type = _ModuleText(cases), cases[0].type
    module, failures = hlo_tools.parse(made.text), []
    labelled = [(case, label) for case in cases for label in case.labels]
    try:
        actual = hlo_tools.compile(module, platform, options=options).run(made.arguments)
        judge = hlo_tools.compile(module, "cuda-sim" if type.is_inexact else "interpreter", options=options)
    except hlo_tools.HloError as error:
        return Sweep(len(labelled), [f"{labelled[0][1]}, or one of the {len(labelled) - 1} after it: {error}"])
    with np.errstate(all="ignore"):
        for (case, label), got, expected in zip(labelled, actual, judge.run(made.arguments), strict=True):
            if len(wrong := np.flatnonzero(_differs(case, got, expected))):
                x, y, _, got, expected = (_shown(array, wrong[0]) for array in (*arguments_of(type), got, expected))
                failures.append(f"{label}: {len(wrong)} differ; x = {x}, y = {y} gives {got}, not {expected}")
    return Sweep(len(labelled), failures)


def _shown(array: np.ndarray, index: int) -> str:
    return f"{array[index]} (0x{array[index : index + 1].tobytes()[::-1].hex()})"


def _modules(type: ElementType) -> Iterator[list[Case]]:
    cases: list[Case] = []
    for case in cases_of(type):
        if sum(1 + len(x.users) for x in cases) >= _STEPS_IN_A_MODULE:
            yield cases
            cases = []
        cases.append(case)
    yield cases


def sweep(
    platform: str = "cuda", types: Sequence[str] = (), *, jobs: int = 0, arch: str = "", seconds: float | None = None
) -> Sweep:
    """Of all types, unless some are named, in a process for each core. It leaves out what `seconds` has no room for."""
    modules = [cases for name in types or _by_importance() for cases in _modules(ELEMENT_TYPES[name])]
    check = partial(check_cases, platform=platform, options={"arch": arch} if arch else {})
    with multiprocessing.get_context("spawn").Pool(jobs or min(os.cpu_count() or 1, 16)) as pool:
        started = [pool.apply_async(check, [cases]) for cases in modules]
        deadline, done = None if seconds is None else time.monotonic() + seconds, []
        for result in started:
            with contextlib.suppress(multiprocessing.TimeoutError):
                done.append(result.get(deadline and max(0, deadline - time.monotonic())))
    total = sum(len(case.labels) for cases in modules for case in cases)
    checked = sum(x.checked for x in done)
    return Sweep(checked, [failure for x in done for failure in x.failures], total - checked)


def _by_importance() -> list[str]:
    common = ["s16", "bf16", "f32", "s8", "u8", "u16", "f16", "pred", "s32", "f64"]
    return common + [name for name in ELEMENT_TYPES if name not in common]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="such as s16; by default all")
    parser.add_argument("--platform", default="cuda")
    parser.add_argument("--arch", default="", help="by default that of the GPU")
    parser.add_argument("--jobs", type=int, default=0, help="processes; by default one for each core")
    parser.add_argument("--seconds", type=float, help="stop after this long")
    options = parser.parse_args()
    if unknown := [name for name in options.types if name not in ELEMENT_TYPES]:
        parser.error(f"{unknown[0]} is not an element type")
    found = sweep(options.platform, options.types, jobs=options.jobs, arch=options.arch, seconds=options.seconds)
    print(*found.failures, sep="\n", end="\n" * bool(found.failures))
    print(f"{found.checked} results checked, {len(found.failures)} failures, {found.left_out} left out")
    return int(bool(found.failures or found.left_out))


if __name__ == "__main__":
    sys.exit(main())
