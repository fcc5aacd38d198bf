"""Taking a library call apart: its operands, its settings and its results. No verifier has checked any of them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import ArrayShape, TupleShape
from hlo_tools.ir.types import S8, U8, Array
from hlo_tools.passes.library.arithmetic import narrowed

Call = Instruction[ops.CustomCall]

_ENTRY = re.compile(r'(\w+)"?\s*[=:]\s*"?(\[[^\[\]]*\]|[-+.\w]+)')
_OPAQUE = re.compile(rb'\{\s*opaque\s*=\s*"(.*)"\s*\}', re.DOTALL)
_MLIR_ESCAPE = re.compile(rb"\\(?:([0-9a-fA-F]{2})|(.))", re.DOTALL)


def gpu_targets(*names: str) -> list[str]:
    """JAX starts the name of each GPU kernel with that of its platform."""
    return [platform + name for platform in ("cu", "hip", "oneapi") for name in names]


def operands(instr: Call, *counts: int) -> Sequence[Instruction]:
    """The operands, which must be arrays of static sizes, and as many as one of `counts` if any is given."""
    if counts and len(instr.operands) not in counts:
        expected = " or ".join(map(str, counts))
        raise UnsupportedError(f"the number of operands must be {expected}, not {len(instr.operands)}")
    for x in instr.operands:
        if not isinstance(x.shape, ArrayShape) or x.shape.dynamic:
            raise UnsupportedError(f"each operand must be an array of static sizes, but one is {x.shape}")
    return instr.operands


class Operands:
    """Hands out a call's operands in order. Which ones it has depends on its configuration."""

    def __init__(self, instr: Call) -> None:
        self.rest = list(operands(instr))

    def take(self, role: str, rank: int | None = None) -> Instruction:
        if not self.rest:
            raise UnsupportedError(f"it has no operand for {role}")
        if rank not in (None, self.rest[0].array.rank):
            raise UnsupportedError(f"{role} must have rank {rank}, but is {self.rest[0].shape}")
        return self.rest.pop(0)

    def finish(self) -> None:
        if self.rest:
            raise UnsupportedError(f"it has {len(self.rest)} more operand(s) than its configuration accounts for")


def result_shape(instr: Call, position: int, least_rank: int = 0) -> ArrayShape:
    shapes = instr.shape.arrays()
    if position >= len(shapes) or shapes[position].rank < least_rank or shapes[position].dynamic:
        wanted = f"an array of static sizes and of rank {least_rank} or more"
        raise UnsupportedError(f"result {position} of {instr.shape} must be {wanted}")
    return shapes[position].without_layout()


def results(instr: Call, b: Builder, values: Sequence[Instruction | None]) -> Instruction:
    """The call's value. Zeros stand for each None and each further result, which are scratch memory."""
    shapes = instr.shape.arrays()
    if len(shapes) < len(values):
        raise UnsupportedError(f"it gives {len(values)} results, but is written with {len(shapes)}")
    padded = [*values, *[None] * (len(shapes) - len(values))]
    parts = [b.zeros(shape) if x is None else x for x, shape in zip(padded, shapes, strict=True)]
    return b.tuple_of(parts) if isinstance(instr.shape, TupleShape) else b.one_or_tuple(parts)


def outputs(instr: Call) -> list[ArrayShape]:
    """The arrays of the result, with their layouts, but not the scratch memory of cuBLAS and cuDNN."""
    if not (arrays := instr.shape.arrays()) or any(x.dynamic for x in arrays):
        raise UnsupportedError(f"its result must hold arrays of static sizes, but is {instr.shape}")
    return [x for position, x in enumerate(arrays) if not _is_scratch(position, x)]


def _is_scratch(position: int, array: ArrayShape) -> bool:
    return position > 0 and array.rank == 1 and array.type in (S8, U8)


def rounded_results(instr: Call, b: Builder, *values: Instruction) -> Instruction:
    """The call's value, from as many of the values as it has `outputs`, each rounded to its type."""
    if len(outputs(instr)) > len(values):
        raise UnsupportedError(f"it gives {len(values)} array(s) and scratch memory, not {instr.shape}")
    left, arrays = iter(values), enumerate(instr.shape.arrays())
    return results(instr, b, [None if _is_scratch(*x) else narrowed(b, next(left), x[1].type) for x in arrays])


def descriptor_fields(instr: Call) -> list[int]:
    """The 32-bit fields of the C struct that configures an older kernel: all of `backend_config`, or its `opaque`."""
    data = instr.backend_config.encode("utf-8", "surrogateescape")
    if found := _OPAQUE.fullmatch(data):
        data = _MLIR_ESCAPE.sub(lambda escape: escape[2] or bytes.fromhex(escape[1].decode()), found[1])
    return [int.from_bytes(data[start : start + 4], "little") for start in range(0, len(data) - 3, 4)]


def constant_of(x: Instruction, what: str) -> Array:
    if not isinstance(x.op, ops.Constant) or not x.op.literal.is_known:
        raise UnsupportedError(f"the operand that gives {what} must be a constant")
    return x.op.literal.values()


class Settings:
    """The plain entries of a `backend_config`, at any depth, whether it is JSON or an MLIR dictionary."""

    def __init__(self, instr: Call) -> None:
        self._entries: dict[str, str] = dict(_ENTRY.findall(instr.backend_config))

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def word(self, name: str, *allowed: str, default: str | None = None) -> str:
        if (value := self._entries.get(name, default)) not in allowed:
            raise self._refusal(name, " or ".join(allowed))
        return value

    def flag(self, name: str, default: bool | None = None) -> bool:
        return self.word(name, "true", "false", default=None if default is None else str(default).lower()) == "true"

    def integer(self, name: str) -> int:
        if not re.fullmatch(r"-?[0-9]{1,19}", value := self._entries.get(name, "")):
            raise self._refusal(name, "an integer")
        return int(value)

    def numbers(self, name: str) -> list[float]:
        try:
            return [float(item.partition(":")[0]) for item in self._entries.get(name, "").strip("[]").split(",")]
        except ValueError:
            raise self._refusal(name, "a list of numbers") from None

    def _refusal(self, name: str, wanted: str) -> UnsupportedError:
        found = self._entries.get(name, "nothing")
        return UnsupportedError(f"backend_config must set {name} to {wanted}, but gives {found}")
