"""Modules that hold one LAPACK call, and matrices for them."""

import numpy as np

import hlo_tools
from hlo_tools.analysis.lapack_calls import calls_library
from hlo_tools.analysis.small_linalg import is_generated
from hlo_tools.ir import ops
from hlo_tools.options import Options
from hlo_tools.platforms.cpu import PLATFORM

DTYPES = {"f32": np.float32, "f64": np.float64, "c64": np.complex64, "c128": np.complex128}
_PREFIXES = dict(zip(DTYPES, "sdcz", strict=True))
_COMPLEX_NAMES = {"orgqr": "ungqr", "ormqr": "unmqr", "syevd": "heevd", "sytrd": "hetrd"}


def _signature(routine, m, n, settings, is_complex):
    """The operands, the results, and which of those are used. T is the element type and R its real type."""
    k, info, a = min(m, n), ("s32",), ("T", m, n)
    order = m if settings.get("side") == "L" or settings.get("left") == "true" else n
    vectors = [("T", m, m), ("T", n, n)] if settings.get("mode") == "A" else [("T", m, k), ("T", k, n)]
    spectrum = [("T", n)] * (1 if is_complex else 2)
    return {
        "potrf": ([a], [a, info], None),
        "getrf": ([a], [a, ("s32", k), info], None),
        "trsm": ([("T", order, order), a], [a], None),
        "gtsv": ([*[("T", m)] * 3, a], [*[("T", m)] * 3, a, info], None),
        "geqrf": ([a], [a, ("T", k)], None),
        "orgqr": ([a, ("T", max(n - m % 2, 1))], [a], None),
        "ormqr": ([("T", order, k), ("T", k), a], [a], None),
        "syevd": ([a], [a, ("R", n), info], (1, 2)),
        "gesdd": ([a], [a, ("R", k), *vectors, info], (1, 4)),
        "gesvd": ([a], [a, ("R", k), *vectors, info], (1, 4)),
        "geqp3": ([a, ("s32", n)], [a, ("s32", n), ("T", k)], None),
        "geev": ([a], [*spectrum, ("C", n, n), ("C", n, n), info], None),
        "gees": ([a], [a, a, *spectrum, info, info], None),
        "gehrd": ([a], [a, ("T", n - 1), info], None),
        "sytrd": ([a], [a, ("R", n), ("R", n - 1), ("T", n - 1), info], None),
    }[routine]


def lapack_module(routine, type, batch, m, n, used=None, **settings):
    """It returns the results `used`, or all if that is empty; by default all but the vectors of a decomposition."""
    operands, results, usual = _signature(routine, m, n, settings, type[0] == "c")
    types = {"T": type, "R": {"c64": "f32", "c128": "f64"}.get(type, type), "s32": "s32"}
    types["C"] = "c64" if types["R"] == "f32" else "c128"
    operands, results = ([f"{types[t]}{[*batch, *dims]}" for t, *dims in side] for side in (operands, results))
    target = f"lapack_{_PREFIXES[type]}{_COMPLEX_NAMES.get(routine, routine) if type[0] == 'c' else routine}_ffi"
    config = ", ".join(f"{name} = {f'{ord(x)} : ui8' if len(x) == 1 else x}" for name, x in settings.items())
    lines = [f"x{i} = {shape} parameter({i})" for i, shape in enumerate(operands)]
    lines.append(
        f"call = {results[0] if len(results) == 1 else '(' + ', '.join(results) + ')'} "
        f'custom-call({", ".join(f"x{i}" for i in range(len(operands)))}), custom_call_target="{target}", '
        f"api_version=API_VERSION_TYPED_FFI, backend_config={{{config}}}"
    )
    if used := usual if used is None else used:
        lines += [f"r{i} = {results[i]} get-tuple-element(call), index={i}" for i in used]
        lines.append(f"all = ({', '.join(results[i] for i in used)}) tuple({', '.join(f'r{i}' for i in used)})")
    return "HloModule m\nENTRY main {\n" + "\n".join([*lines[:-1], f"ROOT {lines[-1]}"]) + "\n}"


def normal(rng, type, dims):
    real, imaginary = rng.standard_normal((2, *dims))
    return np.asarray(real + 1j * imaginary if type[0] == "c" else real).astype(DTYPES.get(type, np.int32))


def arguments_for(routine, text, seed):
    """Well-conditioned, with unrelated values in a triangle that is not read."""
    rng, shapes = np.random.default_rng(seed), [x.array for x in hlo_tools.parse(text).entry.parameters]
    a, *others = (normal(rng, str(shape.type), shape.dims) for shape in shapes)
    if routine in ("potrf", "trsm"):
        a = (a / a.shape[-1] + 3 * np.eye(a.shape[-1])).astype(a.dtype)
    if routine in ("orgqr", "ormqr"):
        others[0] /= a.shape[-2]
    return [a, *others]


def library_calls(text):
    """The calls of the optimised module that are not generated code."""
    module = PLATFORM.optimize(hlo_tools.parse(text), Options())
    solvers = (ops.CustomCall, ops.Cholesky, ops.TriangularSolve)
    return [x for x in module.instructions() if isinstance(x.op, solvers) and (calls_library(x) or not is_generated(x))]


def runners(text, options=None):
    """Ours, which must call no library, and the interpreter's, which calls LAPACK."""
    module = hlo_tools.parse(text)
    assert not library_calls(text)
    return hlo_tools.compile(module, options=options).run, hlo_tools.compile(module, platform="interpreter").run


def assert_close(actual, expected, batch_rank=1, roundings=100):
    """Each matrix is held to its own scale. Integers, infinities and NaNs must be equal."""
    for x, y in zip(actual, expected, strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        if y.dtype.kind == "i":
            np.testing.assert_array_equal(x, y)
            continue
        limits, x, y = np.finfo(y.dtype), x.astype(np.complex128), y.astype(np.complex128)
        finite = np.isfinite(y)
        np.testing.assert_array_equal(np.where(finite, 0, x), np.where(finite, 0, y))
        x, y = np.where(finite, x, 0), np.where(finite, y, 0)
        scale = np.abs(y).max(tuple(range(batch_rank, y.ndim)), keepdims=True)
        bound = roundings * (scale * float(limits.eps) + float(limits.smallest_subnormal))
        assert (np.abs(x - y) <= bound).all(), np.argwhere(~(np.abs(x - y) <= bound))[:5]


def random_call(seed):
    """The routine, the module and the rank of its batch. Consecutive seeds take each routine in turn."""
    rng = np.random.default_rng(seed)
    routines = {
        "potrf": {"uplo": "LU"},
        "getrf": {},
        "trsm": {"side": "LR", "uplo": "LU", "trans_x": "NTC", "diag": "NU"},
        "gtsv": {},
        "geqrf": {},
        "orgqr": {},
        "ormqr": {"left": ["true", "false"], "transpose": ["true", "false"]},
        "syevd": {"uplo": "LU", "mode": "VN"},
        "gesdd": {"mode": "SN"},
    }
    routine = list(routines)[seed % len(routines)]
    settings = {name: values[rng.integers(len(values))] for name, values in routines[routine].items()}
    type = list(DTYPES)[seed % (2 if routine == "gtsv" else 4)]
    batch = [[], [1], [3], [19], [5, 7], [2, 1, 8]][rng.integers(6)]
    m, n = rng.integers(1, 7, 2).tolist()
    m, n = (m, m) if routine in ("potrf", "syevd") else (max(m, n), min(m, n)) if routine == "orgqr" else (m, n)
    return routine, lapack_module(routine, type, batch, m, n, **settings), len(batch)
