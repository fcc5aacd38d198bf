"""What a JAX program sees of buffers, executables and errors."""

import contextlib
import gc
import os
import signal
import sys
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.extend import xla

import hlo_tools.jax
from hlo_tools.formats.proto import read_binary
from hlo_tools.platforms import compiled as compiled_platforms
from tests.pjrt.children import run_checks

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)
(DEVICE,) = jax.devices()
double = jax.jit(lambda x: x + x)
add_in_place = jax.jit(lambda x, y: x + y, donate_argnums=0)
count_to = jax.jit(lambda n: jax.lax.while_loop(lambda i: i != n, lambda i: i + 2, 0))


def placed(kind=None):
    return jax.sharding.make_single_device_sharding(DEVICE, memory_kind=kind)


def copy_at(offset):
    """VALUES, so many bytes after a multiple of 64."""
    memory = np.zeros(200, np.uint8)
    array = np.ndarray(VALUES.shape, VALUES.dtype, memory, -memory.ctypes.data % 64 + offset)
    array[...] = VALUES
    return array


def new():
    return jax.device_put(copy_at(4))


def check_the_backend():
    assert "hlo_tools" in DEVICE.client.platform_version and jax.devices("cpu") == [DEVICE]


def check_transfers_of_any_strides_and_type():
    for array in VALUES, VALUES.T, VALUES[::-1, ::2], VALUES[:0], np.broadcast_to(VALUES[0], (4, 3)), VALUES[1, 1]:
        for _ in range(2):  # the second may be native
            np.testing.assert_array_equal(jax.device_put(array), array)
    for dtype in bool, jnp.int4, jnp.uint2, jnp.bfloat16, jnp.float8_e8m0fnu, jnp.float4_e2m1fn, np.complex64:
        array = (VALUES % 2 + 1).astype(dtype)
        found = np.asarray(jax.device_put(array))
        assert (found.dtype, found.tobytes()) == (array.dtype, array.tobytes())


def check_a_dot_of_block_scaled_and_sparse_operands():
    if not hasattr(jax.lax, "dot_general_ext"):  # it and the type of these scales came with jax 0.12.2
        return
    scales, indices = np.array([[2], [0.5]], jnp.float8_e5m3fnu), np.int8([[1], [0], [1]])

    def product(x, scales, weights, indices):
        scaling, sparsity = jax.lax.BlockScaling(scales), jax.lax.StructuredSparsity(indices, 1, 2)
        return jax.lax.dot_general_ext(
            x, weights, (([1], [0]), ([], [])), lhs_block_scaling=scaling, rhs_sparsity=sparsity
        )

    x, weights = np.tile(VALUES, 2), np.float32([[1], [10], [100]])
    assert jax.jit(product)(x, scales, weights, indices).tolist() == [[2 * 221], [554 / 2]]
    assert (jnp.asarray(scales) * scales).tolist() == [[4], [0.25]]


def check_an_aligned_array_is_borrowed_and_given_back():
    lent = copy_at(0)
    x, watcher = jax.device_put(lent), weakref.ref(lent)
    assert x.unsafe_buffer_pointer() == lent.ctypes.data == np.asarray(x).ctypes.data
    np.testing.assert_array_equal(add_in_place(x, new()), 2 * VALUES)
    np.testing.assert_array_equal(lent, VALUES)
    del lent, x
    gc.collect()
    assert watcher() is None


def check_donation():
    x, y = new(), new()
    address = x.unsafe_buffer_pointer()
    z = add_in_place(x, y)
    assert z.unsafe_buffer_pointer() == address and x.is_deleted() and not y.is_deleted()
    view = np.asarray(z)
    np.testing.assert_array_equal(add_in_place(z, y), 3 * VALUES)
    z.delete()
    double(y)
    np.testing.assert_array_equal(view, 2 * VALUES)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="donate"):
        add_in_place(y, y)
    np.testing.assert_array_equal(y, VALUES)


def check_dlpack():
    x = new()
    assert np.from_dlpack(x).ctypes.data == x.unsafe_buffer_pointer()
    for offset, copy, is_shared in (0, None, True), (0, False, True), (0, True, False), (4, None, False):
        array = copy_at(offset)
        y = jnp.from_dlpack(array, copy=copy)
        assert (y.unsafe_buffer_pointer() == array.ctypes.data) == is_shared
        np.testing.assert_array_equal(double(y), 2 * VALUES)
    with pytest.raises(ValueError, match="requires a copy"):
        jnp.from_dlpack(copy_at(4), copy=False)


def check_a_dlpack_tensor_outlives_its_array():
    for count in range(20):
        x = new()
        exported = np.from_dlpack(x)
        x.delete()
        others = [double(new()) for _ in range(count % 5)]
        np.testing.assert_array_equal(exported, VALUES)
        del exported, others


def check_layouts_and_memory_kinds():
    wanted = Format(Layout((1, 0)), placed()), placed("pinned_host")
    by_columns, pinned = jax.jit(lambda x: (x, x), out_shardings=wanted)(new())
    assert np.asarray(by_columns).strides == (4, 8) and pinned.sharding.memory_kind == "pinned_host"
    np.testing.assert_array_equal(double(by_columns), 2 * VALUES)
    np.testing.assert_array_equal(jax.device_put(pinned, placed("device")), VALUES)


def check_reports():
    compiled = add_in_place.lower(VALUES, VALUES).compile()
    assert " fusion(" in compiled.as_text() and "single_device_program.py" in compiled.as_text()
    assert compiled.cost_analysis() == {"flops": 6, "transcendentals": 0, "bytes accessed": 72}
    assert jax.jit(lambda x: x @ x).lower(np.ones((8, 8), np.float32)).cost_analysis()["flops"] == 2 * 8**3
    memory = compiled.memory_analysis()
    assert (memory.argument_size_in_bytes, memory.output_size_in_bytes, memory.alias_size_in_bytes) == (48, 24, 24)


def check_a_serialised_executable_is_not_compiled_again():
    compiled = double.lower(VALUES).compile()
    parts, data = serialize(compiled), DEVICE.client.serialize_executable(compiled.runtime_executable())
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(compiled_platforms.Compiler, "program")
        np.testing.assert_array_equal(deserialize_and_load(*parts)(VALUES), 2 * VALUES)
    with pytest.MonkeyPatch.context() as patch:  # unless the compiler is another
        patch.setattr("hlo_tools._sources.digest", lambda: "another")
        patch.delattr("hlo_tools.platforms.cpu.replaying")
        np.testing.assert_array_equal(deserialize_and_load(*parts)(VALUES), 2 * VALUES)
    with pytest.raises(jax.errors.JaxRuntimeError, match="damaged"):
        DEVICE.client.deserialize_executable(data[:-1] + bytes([data[-1] ^ 1]), [DEVICE], None)


def check_errors():
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        jnp.zeros((1 << 22, 1 << 22))
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_target"):
        jax.ffi.ffi_call("no_such_target", VALUES)(VALUES)
    with pytest.raises(jax.errors.JaxRuntimeError, match="No such compile option: 'shedules'"):
        double.lower(VALUES).compile({"shedules": "x"})
    with pytest.raises(ZeroDivisionError):  # the array is freed while the exception is pending
        [jax.device_put(copy_at(0)), 1 / 0]


def check_the_ordering_hint_is_accepted():
    def ordered(x):
        jax.ffi.ffi_call("control_dep", (), has_side_effect=True)(x + 1, y := x + x)
        return y

    np.testing.assert_array_equal(jax.jit(ordered)(VALUES), 2 * VALUES)


def check_threads():
    def total(start):
        x, y = jax.device_put(VALUES + start), new()
        for _ in range(200):
            x = add_in_place(x, y)
        return x

    with ThreadPoolExecutor(4) as threads:
        for start, x in enumerate(threads.map(total, range(4))):
            np.testing.assert_array_equal(x, 201 * VALUES + start)


def check_an_interrupt_ends_an_endless_loop():
    assert count_to(4) == 4
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit())
    signal.signal(signal.SIGUSR2, lambda *_: 1 // 0)
    raises = {signal.SIGINT: KeyboardInterrupt, signal.SIGUSR1: SystemExit, signal.SIGUSR2: ZeroDivisionError}
    for signal_number, raised in raises.items():
        with pytest.raises(raised):
            threading.Timer(0.05, os.kill, [os.getpid(), signal_number]).start()
            count_to(1)
    assert count_to(6) == 6


@contextlib.contextmanager
def registered(function, stage=xla.PipelineStage.PRE_SCHEDULER, name="mine"):
    xla.register_hlo_module_transformation(function, name=name, stage=stage)
    try:
        yield
    finally:
        assert xla.clear_hlo_module_transformation(name, stage)


def replacing(old, new):
    return lambda proto: hlo_tools.parse(read_binary(proto, "").module.to_text().replace(old, new)).to_proto_bytes()


def check_registered_passes_run_once_by_stage_and_stay_in_the_executable():
    f, x = jax.jit(lambda x: jnp.sqrt(x), out_shardings=placed("pinned_host")), new()
    seen = []
    late = registered(replacing("abs(", "negate("), xla.PipelineStage.POST_SCHEDULER)
    with late, registered(replacing("sqrt(", "abs(")), registered(seen.append, name="counter"):
        compiled = f.lower(x).compile()
    assert len(seen) == 1 and " negate(" in compiled.as_text()
    for result in compiled(x), deserialize_and_load(*serialize(compiled))(x):
        assert result.tolist() == (-VALUES).tolist() and result.sharding.memory_kind == "pinned_host"
    with hlo_tools.jax.install_passes(["algsimp"]), registered(seen.append):
        assert jax.jit(lambda x: jnp.negative(-x))(x).tolist() == VALUES.tolist() and b"negate" not in seen[-1]


def check_bad_registered_passes():
    for function, message in [
        (lambda proto: 1 // 0, "ZeroDivisionError"),
        (lambda proto: "text", "must give the bytes"),
        (lambda proto: proto[: len(proto) // 2], "transformed program"),
        (replacing("f32", "s32"), "changed the signature"),
    ]:
        with registered(function), pytest.raises(jax.errors.JaxRuntimeError, match=message):
            jax.jit(lambda x: x * x).lower(VALUES).compile()


def check_a_sink_keeps_its_operand_alive():
    compiled = jax.jit(lambda x: (jax.lax.dce_sink(jnp.exp(x), prevent_mlir_dce=True), x)[1]).lower(VALUES).compile()
    assert " exponential(" in compiled.as_text() and compiled(VALUES).tolist() == VALUES.tolist()


def check_a_forked_child_runs_in_parallel_and_never_hangs():
    large = np.ones((1024, 1024), np.float32)
    double(large)
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        signal.alarm(100)
        is_right = all(np.all(np.asarray(double(large)) == 2) for _ in range(2))
        try:
            jnp.negative(VALUES)
        except RuntimeError as error:
            is_right &= "after a fork" in str(error)
        os._exit(not is_right)
    assert os.waitpid(child, 0)[1] == 0


def keep_dispatching(started):
    x = new()
    while True:
        double(x)
        started.set()


run_checks(globals())
# The exit status shows whether this survives the end of the process.
threading.Thread(target=keep_dispatching, args=[started := threading.Event()], daemon=True).start()
started.wait()
time.sleep(0.01)
