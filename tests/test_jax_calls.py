"""Calls that cross hlo_tools.jax: Python callbacks, jax.ffi's handlers, and modules as JAX functions."""

import ctypes

import numpy as np
import pytest

import hlo_tools
from hlo_tools.jax import call, jit
from tests.support import needs_xla

jax = pytest.importorskip("jax", reason="needs the xla extra")
pytestmark = needs_xla
jnp, lax = jax.numpy, jax.lax
same = np.testing.assert_array_equal

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("platform", ["cpu", "interpreter", "cuda-sim"])
def test_callbacks_of_each_kind_run_in_order(platform, capsys):
    from jax.experimental import buffer_callback, io_callback

    seen = []

    def add_in_place(context, out, x):
        np.asarray(out)[...] += 1

    def step(x, i):
        io_callback(seen.append, None, x, ordered=True)
        jax.debug.print("step {}", i, ordered=True)
        y = jax.pure_callback(lambda x: np.asarray(x.T * 2).T, x, x)  # with strides of its own
        return buffer_callback.buffer_callback(add_in_place, y, input_output_aliases={0: 0})(y) + y, None

    result, _ = jit(lambda x: lax.scan(step, x, jnp.arange(2)), platform=platform)(X)
    same([*seen, result], [X, 4 * X + 1, 16 * X + 5])
    assert capsys.readouterr().out == "step 0\nstep 1\n"


def test_a_callback_may_call_the_function_again_and_may_raise():
    def again(n):
        if n < 0:
            raise ValueError("below zero")
        return factorial(n - 1) if n else np.int32(1)

    factorial = jit(lambda n: jnp.maximum(n, 1) * jax.pure_callback(again, n, n))
    with pytest.raises(jax.errors.JaxRuntimeError, match="below zero") as caught:
        factorial(np.int32(-1))
    assert isinstance(caught.value.__cause__, ValueError)
    assert factorial(np.int32(4)) == 24


def test_checkify_and_debug_nans():
    from jax.experimental import checkify

    error, _ = jit(checkify.checkify(lambda x: checkify.check(x > 0, "{} is not positive", x)))(-2)
    assert "-2 is not positive" in error.get()
    f = jit(lambda x: jnp.log(x) + 1)
    assert np.isnan(f(-1.0))
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=r"\(nan\) encountered in log"):
        f(-1.0)
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match=r"\(inf\) encountered in log"):
        f(0.0)


def test_handlers_from_register_ffi_target(ffi_library):
    library, capsule = ctypes.CDLL(ffi_library), jax.ffi.pycapsule
    jax.ffi.register_ffi_target("test_affine", capsule(library.affine))

    def affine(x):
        attributes = {
            "scale": np.float32(3),
            "name": "é",
            "shifts": np.int32([1, 2]),
            "inner": {"on": True, "count": 7},
        }
        return jax.ffi.ffi_call("test_affine", x, input_layouts=[(1, 0)])(x + 1, **attributes)

    same(jit(affine)(X), jax.jit(affine)(X))
    library.counter_id.restype = library.counter_type.restype = ctypes.c_void_p
    state = {"type_id": capsule(library.counter_id()), "type_info": capsule(library.counter_type())}
    jax.ffi.register_ffi_type("test_counter", state)
    jax.ffi.register_ffi_target(
        "test_count", {"instantiate": capsule(library.new_counter), "execute": capsule(library.count)}
    )
    count = jit(lambda: jax.ffi.ffi_call("test_count", np.int32(0), has_side_effect=True)(start=np.int32(5)))
    assert [count(), count()] == [5, 6]


def test_lapack_is_jaxlibs_own():
    x = np.random.default_rng(0).normal(size=(2, 100, 100)).astype(np.float32)  # too large for generated code
    ours = jit(lax.linalg.lu)
    for found, expected in zip(ours(x), jax.jit(lax.linalg.lu)(x), strict=True):
        same(found, expected)
    (compiled,) = ours._by_signature.values()
    assert compiled._executable.executor.user_data_word  # so it has native calls


MODULE = """HloModule m, entry_computation_layout={((f32[2,3]{0,1}, s32[]), token[])->(f32[3,2]{0,1}, (s32[], token[]))}
fused { p = f32[2,3] parameter(0) ROOT t = f32[3,2] transpose(p), dimensions={1,0} }
ENTRY e {
  pair = (f32[2,3], s32[]) parameter(0)
  t = token[] parameter(1)
  x = f32[2,3] get-tuple-element(pair), index=0
  n = s32[] get-tuple-element(pair), index=1
  y = f32[3,2] fusion(x), kind=kLoop, calls=fused
  inner = (s32[], token[]) tuple(s32[] negate(n), t)
  ROOT r = (f32[3,2], (s32[], token[])) tuple(y, inner)
}"""


def test_a_module_is_a_jax_function():
    f = call(hlo_tools.parse(MODULE))
    for wrapped in (lambda g: g, jax.jit, jit):
        y, (n, token) = wrapped(lambda x: f((f(x, 1)[0].T + 1, 4)))(X)
        assert (y.tolist(), n, token) == ((X.T + 1).tolist(), -4, None)
    y, (n, _) = jax.vmap(f, (None, 0))(X, np.int32([1, 2]))
    assert (y.tolist(), n.tolist()) == ([X.T.tolist()] * 2, [-1, -2])
    for wrong, message in [
        (lambda: f(X), "takes 2 array"),
        (lambda: f(X, 1.5), r"argument 1 of m must be s32\[\], but is f32\[\]"),
        (lambda: jax.grad(lambda x: f(x, 1)[0].sum())(X), "cannot differentiate"),
        (lambda: call("m.hlo"), "a Module is needed"),
    ]:
        with pytest.raises(hlo_tools.HloError, match=message):
            wrong()
