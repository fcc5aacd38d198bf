"""JAX's `lapack_*_ffi` custom calls: their names, signatures, configuration and batch dimensions."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import numpy as np

from hlo_tools.errors import HloError
from hlo_tools.ir.shapes import ArrayShape, TupleShape
from hlo_tools.ir.types import C64, C128, F32, F64, S32, Array, ElementType
from hlo_tools.runtime.host.lapack_routines import (
    PERTURBED_TRIDIAGONAL_SOLVE,
    ROUTINES,
    LapackCall,
    LapackRoutine,
    wrapper,
)
from hlo_tools.runtime.host.numerical import indices

PREFIXES = {F32: "s", F64: "d", C64: "c", C128: "z"}

# A target's element type is in its name, or else is that of its first operand.
TARGETS: dict[str, tuple[LapackRoutine, ElementType | None]] = {
    f"lapack_{prefix}{routine.name_for(type)}_ffi": (routine, type)
    for routine in ROUTINES
    for type, prefix in PREFIXES.items()
}
TARGETS["tridiagonal_solve_perturbed_ffi"] = PERTURBED_TRIDIAGONAL_SOLVE, None


def prepare(
    target: str, operands: list[ArrayShape], results: list[ArrayShape], config: str
) -> Callable[..., list[Array]]:
    """Check the call, and give a function that runs the routine on each matrix of the batch."""
    routine, type = TARGETS[target]
    type = type or next((x.type for x in operands if x.type in PREFIXES), F32)
    if routine.name == "trsm" and [x.without_layout() for x in operands[2:]] == [ArrayShape(type)]:
        solve = prepare(target, operands[:2], results, config)  # older versions of JAX also pass BLAS's alpha
        return lambda a, b, alpha: solve(a, b if alpha == 1 else alpha * b)
    signature = routine.signature_for(type)
    batch = _batch_of(signature, type, operands, results)
    cores = [result.dims[len(batch) :] for result in results]
    call = LapackCall(PREFIXES[type] + routine.name_for(type), type, _settings(routine, config), cores)
    wrapper(call.name)  # SciPy is imported now, and not in the first run
    layouts = [(result.dims, result.type.dtype) for result in results]

    def run(*arrays: Array) -> list[Array]:
        outputs = [np.zeros(dims, dtype) for dims, dtype in layouts]
        for index in indices(batch) if arrays[0].size else ():
            try:
                values = routine.run(call, *([x[index] for x in arrays] if batch else arrays))
            except Exception as error:  # SciPy's wrappers refuse bad sizes with exception classes of their own
                raise HloError(f"LAPACK's {call.name} refuses its operands: {error}") from None
            for position, value in enumerate(values):
                if value is None:
                    continue
                if (dims := getattr(value, "shape", ())) and dims != cores[position]:
                    sizes = f"{list(dims)}, not {list(cores[position])}"
                    raise HloError(f"result {position} of LAPACK's {call.name} has the sizes {sizes}")
                outputs[position][index] = value
        return outputs

    def run_column_major(*arrays: Array) -> list[Array]:
        given = [x.reshape(*batch, *reversed(x.shape[len(batch) :])) for x in arrays]
        outputs = run(*(_transposed(x, len(batch)) for x in given))
        return [_transposed(x, len(batch)).reshape(x.shape) for x in outputs]

    return run_column_major if call.settings.get("column_major") == "true" else run


def _transposed(x: Array, batch_rank: int) -> Array:
    return x.mT if x.ndim == batch_rank + 2 else x


def checked(
    target: str, operands: list[ArrayShape], results: list[ArrayShape], config: str
) -> tuple[tuple[int, ...], dict[str, str]]:
    """The batch dimensions and the settings of a call whose target names its type. This does not import SciPy."""
    routine, type = TARGETS[target]
    assert type is not None
    return _batch_of(routine.signature_for(type), type, operands, results), _settings(routine, config)


def declare(name: str, operands: list[ArrayShape], cores: Sequence[Sequence[int]]) -> tuple[str, int, list[ArrayShape]]:
    """The target, the rank of the batch and the results of a call, whose results have these sizes in each batch.

    `name` is that of the real routine, such as `syevd`, or else a whole target.
    """
    type = operands[0].type
    if type not in PREFIXES:
        raise HloError(f"LAPACK takes {', '.join(map(str, PREFIXES))}, but not {type}")
    target = (
        name if name in TARGETS else f"lapack_{PREFIXES[type]}{TARGETS[f'lapack_s{name}_ffi'][0].name_for(type)}_ffi"
    )
    signature, rank = TARGETS[target][0].signature_for(type), batch_rank(target, operands[0].rank)
    words, batch = signature.partition("->")[2].split(), operands[0].dims[:rank]
    results = [ArrayShape(_types(type)[word[0]], (*batch, *core)) for word, core in zip(words, cores, strict=True)]
    _batch_of(signature, type, operands, results)
    return target, rank, results


def batch_rank(target: str, rank: int) -> int:
    """How many leading dimensions are batches, where the first operand has this rank. Other targets have none."""
    if target not in TARGETS:
        return 0
    routine, type = TARGETS[target]
    return max(rank - len(routine.signature_for(type or F32).split()[0][1:]), 0)


def _types(type: ElementType) -> dict[str, ElementType]:
    """What the letters of a signature stand for."""
    return {"T": type, "R": type.real, "C": C64 if type.real is F32 else C128, "I": S32}


def _batch_of(
    signature: str, type: ElementType, operands: list[ArrayShape], results: list[ArrayShape]
) -> tuple[int, ...]:
    """The batch dimensions, once the shapes are found to fit the signature."""
    types = _types(type)
    taken, given = (side.split() for side in signature.split("->"))
    problem = HloError(
        f"{TupleShape(operands)} -> {TupleShape(results)} does not fit {signature}, with T={type} and a common batch"
    )
    if (len(operands), len(results)) != (len(taken), len(given)):
        raise problem
    batch = operands[0].dims[: max(operands[0].rank - len(taken[0][1:]), 0)]
    sizes: dict[str, int] = {}
    for shape, word in zip(operands + results, taken + given, strict=True):
        letter, names = word[0], word[1:]
        if shape.type is not types[letter] or shape.rank != len(batch) + len(names) or shape.dynamic:
            raise problem
        core = zip(names, shape.dims[len(batch) :], strict=True)
        if shape.dims[: len(batch)] != batch or any(sizes.setdefault(x, n) != n for x, n in core if x != "_"):
            raise problem
    return batch


def _settings(routine: LapackRoutine, config: str) -> dict[str, str]:
    """Read an MLIR dictionary such as `{uplo = 76 : ui8}`, in which a byte stands for a letter."""
    settings = {}
    for name, value, type in re.findall(r"(\w+)\s*=\s*(\w+)(?:\s*:\s*(\w+))?", config):
        settings[name] = chr(int(value) % 256) if type == "ui8" and value.isdigit() else value
    for name, allowed in routine.settings.items():
        if not re.fullmatch(allowed, settings.get(name, "")):
            raise HloError(f"backend_config must set {name} to {allowed}, but gives {settings.get(name, 'nothing')}")
    return settings
