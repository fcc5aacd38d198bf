"""A JAX program for four devices, in any number of processes. It prints what it finds, as JSON."""

import json
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

if "PMI_RANK" in os.environ:
    jax.distributed.initialize()
mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
found = {"ids": [device.id for device in jax.devices()], "own": jax.local_device_count()}


def put(x, *axes):
    return jax.make_array_from_callback(x.shape, NamedSharding(mesh, P(*axes)), x.__getitem__)


@jax.jit
def step(w, x):
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((x @ w) ** 2))(w)
    return loss, w - gradient / 8


rng = np.random.default_rng(0)
w, x = put(rng.random((8, 4), np.float32), None, "model"), put(rng.random((6, 8), np.float32), "data")
found["losses"] = []
for _ in range(2):
    loss, w = step(w, x)
    found["losses"].append(float(loss))
found["shard"] = w.addressable_data(0).shape

if jax.process_count() == 1:
    with jax.set_mesh(jax.make_mesh((2,), ("y",))):
        as_terms = jax.jit(lambda v: jnp.einsum("i,i", v, v, out_sharding=P(unreduced={"y"})))
        found["terms"] = [
            x.data.tolist() for x in as_terms(jax.device_put(np.int32([1, 2]), P("y"))).addressable_shards
        ]
    found["all-reduces"] = step.lower(w, x).compile().as_text().count(" all-reduce(")
    jax.jit(lambda x: None, keep_unused=True)(x)
    jax.jit(lambda x: x @ x.T, donate_argnums=0)(x)
    found["donated"] = x.is_deleted()  # no result could take its place
    found["copy"] = [device.id for device in jax.device_put(loss, jax.devices()[3]).devices()]
if jax.process_index() == 0:
    if jax.process_count() > 1:  # the other process has ended, so only what needs no exchange can run
        found["alone"] = jnp.negative(x).addressable_data(0).shape
        try:
            step(w, x)
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            found["error"] = str(error)
    print(json.dumps(found))
