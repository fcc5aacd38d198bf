"""The operations that a platform without kernels for them hands to the host: FFT, factorisations and custom calls."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from hlo_tools.errors import HloError, UnsupportedError, nearest_hint
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import Op
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape, compatible
from hlo_tools.ir.types import Array
from hlo_tools.runtime.host import lapack, numerical
from hlo_tools.runtime.host.blas_threads import limit_blas_threads
from hlo_tools.runtime.host.c_buffers import CustomCallSite
from hlo_tools.runtime.host.c_calls import TYPED_FFI, CTarget

if TYPE_CHECKING:
    from hlo_tools.runtime.ffi.sites import Site

ArrayFunction = Callable[[Sequence[Array]], list[Array]]
Routine = Callable[..., Sequence[Array]]

# Each target checks the shapes and the configuration, and gives the routine that runs on the operands.
TARGETS: dict[str, Callable[[list[ArrayShape], list[ArrayShape], str], Routine]] = {
    **{target: partial(lapack.prepare, target) for target in lapack.TARGETS},
    "cpu_csr_sparse_dense_ffi": numerical.csr_matmul,
}
FOREIGN_TARGETS: dict[str, Callable[[CustomCallSite], Routine]] = {}
JAXLIB_PREFIX = "jaxlib."  # among those, it marks jaxlib's handler for a target that is also in TARGETS


def c_target_name(target: str, in_jax: bool) -> str | None:
    """The name of the C function that should run a target, if there is one. jaxlib's LAPACK calls need no Python."""
    names = (JAXLIB_PREFIX + target, target) if in_jax else (target,)
    return next((name for name in names if isinstance(FOREIGN_TARGETS.get(name), CTarget)), None)


def has_target(op: ops.CustomCall) -> bool:
    """Whether the runtime or a plug-in takes this call. A handler of the typed FFI takes only calls in that form."""
    found = FOREIGN_TARGETS.get(op.custom_call_target)
    if isinstance(found, CTarget) and found.is_typed and str(op.api_version) != TYPED_FFI:
        return False
    return found is not None or op.custom_call_target in TARGETS


def handler_site(instr: Instruction) -> Site | None:
    """None unless the instruction calls a handler of the typed FFI."""
    op = instr.op
    if not isinstance(op, ops.CustomCall) or str(op.api_version) != TYPED_FFI:
        return None
    if not isinstance(found := FOREIGN_TARGETS.get(op.custom_call_target), CTarget) or not found.is_typed:
        return None
    try:
        return found.site(CustomCallSite(op, [x.shape for x in instr.operands], instr.shape, instr.backend_config))
    except HloError as error:
        raise UnsupportedError(f"custom-call target {op.custom_call_target!r}: {error.message}") from None


def host_function(op: Op, operand_shapes: Sequence[Shape], result_shape: Shape, config: str = "") -> ArrayFunction:
    """A function from the array leaves of the operands to those of the result. `config` is the `backend_config`.

    It writes to no argument, and gives C-contiguous arrays of the declared types. Making it imports its library, so
    that no run pays for that.
    """
    dtypes = [shape.type.dtype for shape in result_shape.arrays()]
    routine = _routine(op, operand_shapes, result_shape, config)
    limit_blas_threads()

    @np.errstate(all="ignore")
    def call(operands: Sequence[Array]) -> list[Array]:
        return [np.asarray(x, dtype, "C") for x, dtype in zip(routine(*operands), dtypes, strict=True)]

    return call


def _routine(op: Op, operands: Sequence[Shape], result: Shape, config: str) -> Routine:
    match op:
        case ops.Fft():
            return numerical.fft(op)
        case ops.Cholesky():
            return numerical.cholesky(op, result.arrays()[0].type)
        case ops.TriangularSolve():
            return numerical.triangular_solve(op, result.arrays()[0].type)
        case ops.CustomCall(custom_call_target=target) if target in TARGETS or target in FOREIGN_TARGETS:
            try:
                if target in FOREIGN_TARGETS:
                    return FOREIGN_TARGETS[target](CustomCallSite(op, operands, result, config))
                return TARGETS[target](TupleShape(operands).arrays(), result.arrays(), config)
            except HloError as error:
                raise UnsupportedError(f"custom-call target {target!r}: {error.message}", hint=error.hint) from None
        case ops.CustomCall(custom_call_target=target):
            hint = nearest_hint(target, TARGETS if target.startswith("lapack_") else FOREIGN_TARGETS)
            if hint is None and operands and any(compatible(result, x) for x in (operands[0], TupleShape(operands))):
                hint = f"if it only marks its operand, pass {shlex.quote(f'--identity_custom_calls={target}')}"
            raise UnsupportedError(f"custom-call target {target!r} is unknown, so it cannot be run", hint=hint)
    raise UnsupportedError(f"{op.opcode} has no host function")
