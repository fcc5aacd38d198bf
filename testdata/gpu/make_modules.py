"""Writes the cases of this folder: JAX programs with XLA:GPU's library calls, their arguments and XLA:CPU's results.

python testdata/gpu/make_modules.py TARGET_CONFIG

It needs jax 0.10.2 with its CUDA plug-in and ptxas, and no GPU. TARGET_CONFIG is XLA's description of an H100.
NAME.hlo is the optimised module. NAME.mlir is a program as JAX lowers it, where that already holds the calls.
"""

import os
import re
import sys
from functools import partial
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax.experimental import topologies

HERE = Path(__file__).resolve().parent
FLAGS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False, "xla_gpu_enable_cudnn_layer_norm": True}
F8, F16, F32 = jnp.float8_e4m3fn, np.float16, np.float32
RNG = np.random.default_rng(0)

# JAX asks the installed cuDNN and the GPU before it lowers attention.
cudnn.check_cudnn_version = lambda: 91500
cudnn.check_compute_capability = lambda _: True


def normal(*dims, dtype=F32):
    return RNG.normal(size=dims).astype(dtype)


def compiled(text):
    jax.devices("cpu")  # this registers the plug-in
    config = Path(sys.argv[1]).read_text()
    (device,) = topologies.get_topology_desc("gpu", "cuda", target_config=config, topology="1x1x1").devices
    options = xla_client.CompileOptions()
    options.env_option_overrides = list(FLAGS.items())
    with mlir.make_ir_context():
        executable = device.client.compile(mlir.ir.Module.parse(text), xla_client.DeviceList((device,)), options)
    text = re.sub(r", metadata={[^}]*}", "", executable.hlo_modules()[0].to_string())
    return re.sub(r"FileNames\n.*?StackFrames\n.*?\n\n", "", text, flags=re.DOTALL)


def write(name, function, *args, reference=None):
    """Arrays are stored as f32. A `reference` gives the results where XLA:CPU cannot run the function."""
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    wide = [np.asarray(x, F32) for x in args]
    results = jax.tree.leaves(reference(*wide) if reference else jax.jit(function)(*args))
    (HERE / f"{name}.{'mlir' if reference else 'hlo'}").write_text(text if reference else compiled(text))
    np.savez_compressed(HERE / f"{name}.npz", *wide, *(np.asarray(x, F32) for x in results))


def with_gradients(function):
    def run(*args):
        y, back = jax.vjp(function, *args)
        return y, back(jnp.cos(y))

    return run


def conv(x, w, strides=(1, 1), **settings):
    return lax.conv_general_dilated(x, w, strides, "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"), **settings)


def in_fp8(product):
    def run(x, w, x_scale, w_scale, y_scale):
        y = jax.nn.relu(product(x.astype(F32) * x_scale, w.astype(F32) * w_scale))
        return lax.clamp(F32(-448), y * y_scale, F32(448)).astype(F8), jnp.max(jnp.abs(y))

    return run


def layer_norm(x, scale, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-3) * scale + bias


def write_optimised():
    x, w, bias = normal(8, 12), normal(12, 8), normal(8)
    scales = F32(2), F32(0.25), F32(128)
    write("matmul_gelu_aux", lambda x, w, b: (jax.nn.gelu(y := x @ w + b), y), x, w, bias)
    write("matmul_column_major_bias", lambda x, w, b: (x @ w + b[:, None]).T, x, w, bias)
    write("matmul_short_bias", lambda x, w, b: x @ w + b, *(normal(*dims, dtype=F16) for dims in ((5, 7), (7, 3), [3])))
    write("matmul_fp8", in_fp8(jnp.dot), normal(16, 16, dtype=F8), normal(16, 16, dtype=F8), *scales)
    solve = partial(lax.linalg.triangular_solve, left_side=True, lower=True, transpose_a=True)
    write("triangular_solve", solve, normal(2, 4, 4) + 4 * np.eye(4, dtype=F32), normal(2, 4, 3))
    x, w = normal(1, 4, 4, 4), normal(3, 3, 4, 4)
    write("conv_fused", lambda x, w, b, z: jax.nn.relu(conv(x, w) / 2 + 3 * z + b), x, w, normal(4), normal(*x.shape))
    write("conv_gradients", with_gradients(partial(conv, strides=(2, 3))), normal(2, 7, 8, 2), normal(3, 2, 2, 3))
    write("conv_fp8", in_fp8(conv), normal(1, 3, 3, 16, dtype=F8), normal(2, 2, 16, 16, dtype=F8), *scales)
    write("layer_norm", layer_norm, normal(2, 3, 8), normal(8), normal(8))


def write_attention(name, heads, *bias, **settings):
    def attend(implementation):
        return with_gradients(partial(jax.nn.dot_product_attention, implementation=implementation, **settings))

    arrays = [normal(2, 6, count, 8, dtype=F16) for count in heads]
    write(name, attend("cudnn"), *arrays, *bias, reference=attend("xla"))


def write_rearranged_attention():
    lengths, offsets = np.int32([[3, 2], [4, -1]]), np.int32([[0, 3, -1], [0, -1, -1]])
    owners = np.int32([[0, 0, 0, 1, 1, -1], [0, 0, 0, 0, -1, -1]])
    packing = {"q_seqlen": lengths, "kv_seqlen": lengths, "q_offsets": offsets, "kv_offsets": offsets}

    def masked(*arrays):
        y = jax.nn.dot_product_attention(*arrays, mask=owners[:, None, :, None] == owners[:, None, None, :], scale=1)
        return y * (owners >= 0)[:, :, None, None]

    packed = with_gradients(partial(cudnn.dot_product_attention, **packing))
    q, k, v = (normal(2, 6, 2, 8, dtype=F16) for _ in range(3))
    write("attention_packed", packed, q, k, v, reference=with_gradients(masked))
    table, lengths = np.int32([[3, 0], [1, 2]]), np.int32([5, 4])

    def paged(*arrays):
        tables = [table.reshape(2, 1, 2, 1)] * 2
        return cudnn.paged_attention(*arrays, np.int32([6, 6]), lengths, *tables, mask_type=cudnn.MaskType.PADDING)

    def gathered(q, *pages):
        k, v = (x[table].reshape(q.shape) for x in pages)
        return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths, scale=1)

    write("attention_paged", paged, q, k.reshape(4, 3, 2, 8), v.reshape(4, 3, 2, 8), reference=gathered)


if __name__ == "__main__":
    write_optimised()
    write_attention("attention_bias", (2, 2, 2), normal(1, 2, 6, 6, dtype=F16))
    write_attention("attention_grouped_window", (4, 2, 2), is_causal=True, local_window_size=(2, 0))
    lengths = {"query_seq_lengths": np.int32([4, 6]), "key_value_seq_lengths": np.int32([6, 3])}
    write_attention("attention_lengths", (2, 1, 1), **lengths)
    write_rearranged_attention()
