"""cuBLAS and cuDNN: real modules against XLA:CPU's results, and the other forms against NumPy."""

import itertools
import json

import ml_dtypes
import numpy as np
import pytest

import hlo_tools
from hlo_tools import HloError
from hlo_tools.ir import ops
from hlo_tools.ir.types import type_of
from hlo_tools.passes.library.expander import expanded, library_calls
from tests.support import TESTDATA

REAL = sorted(path for path in (TESTDATA / "gpu").iterdir() if path.suffix in (".hlo", ".mlir"))
F8, F32 = ml_dtypes.float8_e4m3fn, np.float32
MATRICES = {"lhs_contracting_dimensions": ["1"], "rhs_contracting_dimensions": ["0"]}
GEMM = {"alpha_real": 1, "dot_dimension_numbers": MATRICES}


@pytest.fixture
def draw():
    rng = np.random.default_rng(0)
    return lambda *dims, dtype=F32: rng.integers(-4, 5, dims).astype(dtype)


def shape_of(x):
    return f"{type_of(x.dtype)}[{','.join(map(str, x.shape))}]"


def calling(target, args, results, config=None, attributes="", constants=()):
    lines = [f"p{n} = {shape_of(x)} parameter({n})" for n, x in enumerate(args)]
    lines += [f"p{n} = {text}" for n, text in enumerate(constants, len(args))]
    operands = ", ".join(f"p{n}" for n in range(len(lines)))
    shape = f"({', '.join(map(shape_of, results))}, u8[4])"
    call = f'custom-call({operands}), custom_call_target="{target}", backend_config={json.dumps(config or {})}'
    return hlo_tools.parse("\n".join(["ENTRY e {", *lines, f"ROOT c = {shape} {call}{attributes}", "}"]))


def run(target, args, results, *rest, **settings):
    *actual, scratch = hlo_tools.compile(calling(target, args, results, *rest, **settings), "interpreter").run(args)
    assert not scratch.any()
    return actual


def check(target, args, results, *rest, tolerance=1e-5, **settings):
    args, results = ([np.asarray(x) for x in arrays] for arrays in (args, results))
    for actual, expected in zip(run(target, args, results, *rest, **settings), results, strict=True):
        np.testing.assert_allclose(actual.astype(complex), expected.astype(complex), tolerance, tolerance)


def real_case(path):
    module, stored = hlo_tools.load(path), np.load(path.with_suffix(".npz"))
    arrays = [stored[f"arr_{n}"] for n in range(len(stored))]
    args = [x.astype(parameter.array.type.dtype) for parameter, x in zip(module.entry.parameters, arrays, strict=False)]
    return module, args, arrays[len(args) :]


def check_real(module, args, expected, platform="interpreter"):
    for x, y in zip(hlo_tools.compile(module, platform).run(args), expected, strict=True):
        tolerance = 1e-2 if x.dtype == np.float16 else 1e-4
        np.testing.assert_allclose(x.astype(F32), y, tolerance, tolerance)


@pytest.mark.parametrize("path", REAL, ids=lambda path: path.stem)
def test_a_real_module_gives_the_results_of_its_program(path):
    module, args, expected = real_case(path)
    assert library_calls(module)
    check_real(module, args, expected)


@pytest.mark.parametrize("name", ["matmul_fp8.hlo", "conv_gradients.hlo", "attention_paged.mlir"])
def test_a_real_module_runs_on_cpu(name):
    check_real(*real_case(TESTDATA / "gpu" / name), "cpu")


@pytest.mark.parametrize("passes", ["layout-remover", "layout-assignment", "strip-metadata"])
def test_passes_keep_what_decides_a_calls_meaning(passes):
    for name in ("matmul_column_major_bias", "triangular_solve"):
        module, args, expected = real_case(TESTDATA / "gpu" / f"{name}.hlo")
        check_real(hlo_tools.run_passes(module, [passes]), args, expected)


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(
    ("epilogue", "finish"),
    [
        ("BIASRELU", lambda x: [np.maximum(x, 0)]),
        (3, lambda x: [np.maximum(x, 0)]),
        ("BIAS_GELU_AUX", lambda x: [gelu(x), x]),
        ("BIAS_SILU", lambda x: [x / (1 + np.exp(-x))]),
    ],
)
def test_alpha_beta_and_bias_come_before_the_activation(draw, epilogue, finish):
    a, b, c, bias = draw(3, 4), draw(4, 3), draw(3, 3), draw(3)
    config = GEMM | {"alpha_real": 0.125, "beta": -0.5, "epilogue": epilogue}
    check("__cublas$lt$matmul", [a, b, c, bias], [x.astype(F32) for x in finish(a @ b / 8 - c / 2 + bias)], config)


def test_gemm_takes_complex_and_integer_factors(draw):
    a, b, c = draw(2, 3), draw(3, 4), draw(2, 4, dtype=np.int32)
    z = a.astype(np.complex64) * 1j
    check("__cublas$gemm", [z, b.astype(z.dtype)], [(1 + 2j) * (z @ b)], GEMM | {"alpha_imag": 2})
    bytes = [(30 * x).astype(np.int8) for x in (a, b)]
    check("__cublas$gemm", [*bytes, c], [(900 * a @ b).astype(np.int32) + 3 * c], GEMM | {"beta": 3}, tolerance=0)


def test_one_matrix_meets_a_batch(draw):
    a, b = draw(3, 4), draw(2, 4, 5)
    numbers = {"lhsContractingDimensions": [1], "rhsContractingDimensions": [1], "rhsBatchDimensions": [0]}
    check("__cublas$gemm", [a, b], [a @ b], {"alphaReal": 1, "dotDimensionNumbers": numbers})


@pytest.mark.parametrize("order", ["a b bias d", "a b 1 d bias", "unused a b 1 d bias"])
def test_fp8_matmul_takes_its_scales_in_each_order_that_xla_has_had(draw, order):
    x, w, bias = draw(3, 4, dtype=F8), draw(4, 3, dtype=F8), draw(3)
    named = {"a": F32(2), "b": F32(0.25), "1": F32(1), "d": F32(64), "bias": bias, "unused": draw(3, 3)}
    y = x.astype(F32) @ w.astype(F32) / 2 + bias
    assert np.abs(y * 64).max() > 448
    results = [np.clip(y * 64, -448, 448).astype(F8), np.abs(y).max()]
    config = GEMM | {"epilogue": "BIAS", "damax_output": True}
    check("__cublas$lt$matmul$f8", [x, w, *map(named.get, order.split())], results, config)


def test_grouped_matmul(draw):
    a, b = draw(5, 3), draw(2, 3, 4)
    numbers = MATRICES | {"rhs_contracting_dimensions": [1]}
    ragged = {"dot_dimension_numbers": numbers, "lhs_ragged_dimensions": [0], "rhs_group_dimensions": [0]}
    config = {"grouped_gemm_backend_config": {"gemm_backend_config": GEMM, "ragged_dot_dimension_numbers": ragged}}
    check("__cublas$lt$groupedMatmul", [a, b, np.int32([2, 3])], [np.vstack([a[:2] @ b[0], a[2:] @ b[1]])], config)


def test_block_scaled_dots(draw):
    arrays = [draw(128, 256, dtype=F8) for _ in range(2)]
    scales = [(2.0 ** draw(128, 8)).astype(ml_dtypes.float8_e8m0fnu) for _ in range(2)]
    a, b = (x.astype(F32) * s.astype(F32).repeat(32, 1) for x, s in zip(arrays, scales, strict=True))
    config = GEMM | {"dot_dimension_numbers": MATRICES | {"rhs_contracting_dimensions": [1]}}
    check("__cublas$lt$matmul$mx", [*arrays, *scales], [a @ b.T], config)
    check("__op$block_scaled_dot", [*arrays, *scales, F32(2)], [2 * a @ b.T])
    check("__op$dequantize", [arrays[0], scales[0]], [a])
    swizzled = [s.reshape(4, 32, 2, 4).transpose(2, 1, 0, 3).reshape(128, 8) for s in scales]
    check("__cudnn$blockScaledDot", [*arrays, *swizzled], [a @ b.T])


def convolved(x, w, attributes):
    builder = hlo_tools.Builder("conv")
    operands = [builder.parameter(shape_of(array)) for array in (x, w)]
    return hlo_tools.compile(builder.build(builder.convolution(*operands, **attributes)), "interpreter").run([x, w])[0]


def written(attributes):
    return "".join(f", {name}={value}" for name, value in attributes.items())


@pytest.mark.parametrize(
    "window", ["stride=2x3 pad=1_0x2_2", "rhs_dilate=2x1 rhs_reversal=1x1", "lhs_dilate=2x1 stride=3x1 pad=-1_1x0_0"]
)
@pytest.mark.parametrize(
    ("labels", "x_dims", "w_dims"),
    [("b01f_01io->bf01", (2, 7, 6, 4), (3, 2, 2, 6)), ("f10b_o01i->0b1f", (4, 6, 7, 2), (6, 3, 2, 2))],
)
def test_backward_convolutions_are_the_transposes_of_the_forward_one(draw, window, labels, x_dims, w_dims):
    """<conv(x, w), g> = <x, dx> = <w, dw>"""
    attributes = {"window": f"{{size=3x2 {window}}}", "dim_labels": labels, "feature_group_count": 2}
    x, w = draw(*x_dims), draw(*w_dims)
    y = convolved(x, w, attributes)
    g = draw(*y.shape)
    (dx,) = run("__cudnn$convBackwardInput", [g, w], [x], attributes=written(attributes))
    (dw,) = run("__cudnn$convBackwardFilter", [x, g], [w], attributes=written(attributes))
    assert (y * g).sum() == (x * dx).sum() == (w * dw).sum() != 0


@pytest.mark.parametrize(
    ("mode", "activate"),
    [
        ("kRelu6", lambda x: np.clip(x, 0, 6)),
        ("kElu", lambda x: np.where(x > 0, x, np.expm1(x))),
        ("kLeakyRelu", lambda x: np.where(x > 0, x, x / 4)),
        ("5", np.tanh),
    ],
)
def test_fused_convolution_activations(draw, mode, activate):
    x, w, bias = draw(4, 3), draw(3, 5), draw(5)
    config = {"cudnn_conv_backend_config": {"activation_mode": mode, "leakyrelu_alpha": 0.25}}
    check("__cudnn$convBiasActivationForward", [x, w, bias], [activate(x @ w + bias)], config, ", dim_labels=bf_io->bf")


@pytest.mark.parametrize("is_reordered", [False, True])
def test_int8_convolution_on_vectors_of_features_rounds_and_saturates(draw, is_reordered):
    x, w, bias, side = draw(2, 64, 3, 3), draw(32, 64, 2, 2), draw(32), draw(2, 32, 2, 2)
    y = convolved(x, w, {"window": "{size=2x2}", "dim_labels": "bf01_oi01->bf01"}) * 0.75 + bias[:, None, None] + side
    y = np.clip(np.rint(y), -128, 127)
    assert y.max() == 127
    x, w, side, y = (z.reshape(len(z), -1, 32, *z.shape[2:]).transpose(0, 1, 3, 4, 2) for z in (x, w, side, y))
    x, w, side, y = (z.astype(np.int8) for z in (x, w, side, y))
    if is_reordered:
        plain, (w, bias) = w, run("__cudnn$convReorderFilterAndBias", [w, bias], [w, bias])
        assert (w != plain).any()
    config = {"conv_result_scale": 0.75, "side_input_scale": 1, "reordered_int8_nchw_vect": is_reordered}
    attributes = ", window={size=2x2}, dim_labels=bf01?_oi01?->bf01?"
    check("__cudnn$convBiasActivationForward", [x, w, bias, side], [y], config, attributes)


def normalised(x, scale, bias, axis):
    mean, factor = x.mean(axis, keepdims=True), (x.var(axis, keepdims=True) + 0.25) ** -0.5
    return (x - mean) * factor * scale + bias, mean, factor


def differences(function, args, gradient):
    """The gradients of <function(args), gradient>, by central differences."""
    found = [np.zeros_like(x) for x in args]
    for x, slopes in zip(args, found, strict=True):
        for index in np.ndindex(x.shape):
            for step in (1e-6, -1e-6):
                x[index] += step
                slopes[index] += (function(*args) * gradient).sum() / (2 * step)
                x[index] -= step
    return found


def test_layer_norm_for_training_and_its_gradient(draw):
    x, scale, bias, dy = (draw(rows, 4, 2, 1, dtype=float) for rows in (3, 1, 1, 3))
    y, mean, factor = normalised(x, scale, bias, (1, 2, 3))
    check("__cudnn$norm", [x, scale, bias], [y, mean, factor], {"epsilon": 0.25, "kind": "LAYER_FWD_TRAIN"})
    gradients = differences(lambda *args: normalised(*args, (1, 2, 3))[0], [x, scale, bias], dy)
    check("__cudnn$norm", [x, scale, dy, mean, factor], gradients, {"kind": "LAYER_BWD"})


def test_batch_norms(draw):
    x, scale, bias, dy = (draw(*dims, dtype=float) for dims in ((5, 3), [3], [3], (5, 3)))
    y, (mean,), (factor,) = normalised(x, scale, bias, 0)
    target, constants = "__cudnn$batchNormalization", ["f32[] constant(0.25)", "s64[] constant(1)"]
    check(f"{target}ForwardTraining", [x, scale, bias], [y, mean, factor], constants=constants)
    check(f"{target}ForwardInference", [x, scale, bias, mean, x.var(0)], [y], constants=constants)
    gradients = differences(lambda *args: normalised(*args, 0)[0], [x, scale, bias], dy)
    check(f"{target}Backward", [x, scale, mean, factor, dy], gradients, constants=constants)


def attention_config(**settings):
    def summing(left, right):
        batches = {"lhs_batch_dimensions": [0, 1], "rhs_batch_dimensions": [0, 1]}
        return batches | {"lhs_contracting_dimensions": [left], "rhs_contracting_dimensions": [right]}

    products = {"bmm1": (3, 3), "bmm2": (3, 2), "bmm1_grad_gemm1": (2, 2), "bmm1_grad_gemm2": (3, 2)}
    products |= {"bmm2_grad_gemm1": (2, 2), "bmm2_grad_gemm2": (3, 3)}
    numbers = {f"{name}_dot_dimension_numbers": summing(*sides) for name, sides in products.items()}
    return {"cudnn_fmha_backend_config": numbers | {"fmha_scale": 0.125} | settings}


def attended(q, k, v):
    powers = np.exp(q @ k.swapaxes(2, 3) / 8)
    return powers / powers.sum(3, keepdims=True) @ v, np.log(powers.sum(3))


def test_attention_does_not_read_past_the_lengths(draw):
    q, k, v = (draw(1, 2, 4, 3) for _ in range(3))
    y = np.pad(attended(q[:, :, :3], k[:, :, :2], v[:, :, :2])[0], [(0, 0), (0, 0), (0, 1), (0, 0)])
    q[:, :, 3:] = k[:, :, 2:] = v[:, :, 2:] = np.nan
    check("__cudnn$fmhaSoftmax", [q, k, v, np.int32([3]), np.int32([2])], [y], attention_config(mask_type="PADDING"))


def test_fp8_attention_and_its_gradient(draw):
    q, k, v, dy = (draw(1, 1, 4, 4, dtype=float) / 2 for _ in range(4))
    y, statistics = attended(q, k, v)
    gradients = differences(lambda *args: attended(*args)[0], [q, k, v], dy)
    scales = {"q": 2, "k": 4, "v": 8, "o": 16, "do": 32}
    stored = [(x * scale).astype(F8) for x, scale in zip((q, k, v, y, dy), scales.values(), strict=True)]
    descales, one = [1 / scale for scale in scales.values()], np.ones((1, 1, 1, 1), F32)

    def run_fp8(target, arrays, factors, results):
        return run(target, [*arrays, *(one * x for x in factors)], results, attention_config())

    def assert_near(actual, expected):
        np.testing.assert_allclose(actual.astype(F32), expected, atol=np.abs(expected).max() / 8)

    results = [stored[3], one, one, statistics.astype(F32)]
    output, _, largest, sums = run_fp8("__cudnn$fmhaSoftmaxF8", stored[:3], [*descales[:3], 1 / 64, 64, 16], results)
    assert_near(output, y * 16)
    assert_near(largest, np.abs(y).max())
    factors = [*descales, 1 / 64, 1 / 128, 64, 2, 4, 8, 128]
    found = run_fp8("__cudnn$fmhaSoftmaxBackwardF8", [*stored, sums], factors, [*stored[:3], *[one] * 4])
    for gradient, scale, actual, largest in zip(gradients, (2, 4, 8), found, found[3:], strict=False):
        assert_near(actual, gradient * scale)
        assert_near(largest, np.abs(gradient).max())


@pytest.mark.parametrize(
    ("target", "config", "message"),
    [
        ("__cudnn$fmhaSoftmaxDropout", attention_config(dropout_rate=0.1), "drops 0.1 of the weights"),
        ("__cublas$gemm", GEMM | {"epilogue": "SWISH"}, "epilogue in its backend_config is 'SWISH'"),
        ("__cublas$gemm", GEMM | {"beta": 1}, "no operand for C"),
        ("__cublas$gemm", "\x11\x00", "is not JSON"),
        ("__cudnn$convForward", {}, "no dim_labels"),
    ],
)
def test_a_form_with_no_expansion_is_explained(draw, target, config, message):
    with pytest.raises(HloError, match=message) as caught:
        run(target, [draw(2, 2), draw(2, 2)], [draw(2, 2)], config)
    assert target in caught.value.message and caught.value.place.line == 4


def damaged(call):
    """Copies of a call with one operand, result or setting wrong."""
    spare = hlo_tools.parse("ENTRY e { s = f32[] parameter(0) z = s32[0,5] parameter(1) t = () tuple() }").entry
    others, operands = [*spare, *call.operands[:1], call.operands[-1]], call.operands
    for position, other in itertools.product(range(len(operands) + 1), [(), *zip(others)]):
        yield call.copy([*operands[:position], *other, *operands[position + 1 :]])
    for other in others:
        copy = call.copy(operands)
        copy.shape = other.shape
        yield copy
    for old, new in [('"1"', '"7"'), ('"0"', '"1"'), ('["', '["0","'), (":1", ":0"), (":0", ":2"), ("(1", "(")]:
        copy = call.copy(operands)
        copy.backend_config = call.backend_config.replace(old, new)
        yield copy
    yield call.copy(operands, call.op.replace(window=call.op.window[1:], feature_group_count=0))
    yield call.copy(operands, ops.CustomCall(call.op.custom_call_target))


@pytest.mark.parametrize("path", REAL, ids=lambda path: path.stem)
def test_a_damaged_call_gives_an_error_and_no_traceback(path):
    refused = 0
    for call in library_calls(hlo_tools.load(path)):
        for copy in damaged(call):
            try:
                expanded(copy)
            except HloError:
                refused += 1
    assert refused
