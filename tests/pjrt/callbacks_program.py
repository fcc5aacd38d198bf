"""Callbacks, handlers and partition rules under the plugin, on two devices. Its argument is the tests' FFI library."""

import ctypes
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from hlo_tools.pjrt.records import words_at
from hlo_tools.pjrt.table import api_address
from tests.pjrt.children import run_checks

same = np.testing.assert_array_equal
X = np.arange(8, dtype=np.float32).reshape(2, 4)
LIBRARY = ctypes.CDLL(sys.argv[1])
MESH = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
SPLIT = jax.device_put(X, NamedSharding(MESH, P(None, "d")))


def check_ordered_callbacks_that_call_jax_and_raise():
    seen = []

    def record(x):
        seen.append(1 / float(jnp.negative(x)))

    f = jax.jit(lambda x: io_callback(record, None, x, ordered=True))
    f(np.float32(2))
    with pytest.raises(jax.errors.JaxRuntimeError, match="ZeroDivisionError"):
        f(np.float32(0))
    f(np.float32(4))
    assert seen == [-0.5, -0.25]


def check_a_handler_of_jax_ffi():
    jax.ffi.register_ffi_target("twice", jax.ffi.pycapsule(LIBRARY.twice))
    twice = jax.jit(jax.ffi.ffi_call("twice", X))
    with pytest.raises(jax.errors.JaxRuntimeError, match="a task failed"):
        twice(X - 1)
    same(twice(X), 2 * X)


def check_a_handler_of_the_extension():
    extension = words_at(api_address(), 2)[1]
    while words_at(extension, 2)[1] != 5:
        extension = words_at(extension, 3)[2]
    register = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(words_at(extension, 6)[5])
    given = [ctypes.cast(x, ctypes.c_void_p).value for x in (b"doubled", LIBRARY.twice, b"Host")]
    assert not register((ctypes.c_size_t * 7)(56, given[0], 7, given[1], given[2], 4, 0))
    same(jax.ffi.ffi_call("doubled", X)(X), 2 * X)


def check_callbacks_that_the_partitioner_deals_with():
    shards, shardings = [], []

    @jax.jit
    def f(x):
        jax.debug.callback(lambda shard: shards.append(shard.tolist()), x, partitioned=True)
        jax.debug.inspect_array_sharding(x.T, callback=shardings.append)

    f(SPLIT)
    assert sorted(shards) == [X[:, :2].tolist(), X[:, 2:].tolist()]
    assert [x.shard_shape((4, 2)) for x in shardings] == [(2, 2)]


def check_custom_partitioning():
    def partition(mesh, operands, result):
        return mesh, lambda x: jax.lax.psum(x.sum(1), "d") + 100, result.sharding, (operands[0].sharding,)

    total = custom_partitioning(lambda x: x.sum(1))
    total.def_partition(partition, sharding_rule="i j -> i")
    same(jax.jit(total)(SPLIT), X.sum(1) + 100)


run_checks(globals())
