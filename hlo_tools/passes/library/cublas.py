"""cuBLAS and cuBLASLt: D = epilogue(alpha * A @ B + beta * C), and triangular solves. hipBLAS has the same calls.

Alpha, beta, batches and every epilogue are covered: bias, ReLU, GELU with its auxiliary result, and SiLU. So are the
scales and amax of fp8, block scales and ragged groups. cuBLASLt adds a bias along the minor dimension of the result, so
that layout is part of the call's meaning.
"""

from __future__ import annotations

import math
from typing import Any

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import PadDim, Transposition
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import Op
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import S32
from hlo_tools.passes.library.arithmetic import amax, compute_type, plus, relu, scaled
from hlo_tools.passes.library.forms import Operands, outputs, rounded_results
from hlo_tools.passes.library.gpu_config import Config
from hlo_tools.passes.library.table import library_call

_EPILOGUES = "DEFAULT BIAS RELU BIAS_RELU GELU GELU_AUX BIAS_GELU BIAS_GELU_AUX SILU BIAS_SILU".split()  # noqa: SIM905
_TRANSPOSITIONS = ("TRANSPOSE_INVALID", "NO_TRANSPOSE", "TRANSPOSE", "ADJOINT")


class _Gemm:
    """The steps that every form of the call shares. Its operands come in the order in which the steps need them."""

    def __init__(self, instr: Instruction, b: Builder, config: Config) -> None:
        self.b, self.config, self.operands = b, config, Operands(instr)
        self.output = outputs(instr)[0]
        self.alpha = complex(config.number("alpha_real"), config.number("alpha_imag"))
        self.beta = config.number("beta")
        self.epilogue = config.choice("epilogue", _EPILOGUES).split("_")
        self.lhs, self.rhs = self.operands.take("A"), self.operands.take("B")
        if self.alpha.imag and not self.output.type.is_complex:
            raise UnsupportedError(f"alpha is complex, but the result is {self.output}")
        if self.output.type is S32 and not (self.alpha.real.is_integer() and self.beta.is_integer()):
            raise UnsupportedError(f"alpha and beta must be whole numbers for a result of {self.output}")

    def product(self, op: Op, *operands: Instruction, is_last: bool = False) -> Instruction:
        """In the type that the library computes in, or in the result's if no arithmetic follows."""
        is_last &= self.alpha == 1 and not self.beta and self.epilogue == ["DEFAULT"]
        type = self.output.type if is_last or self.output.type is S32 else compute_type(self.output.type)
        (shape,) = op.infer(*(x.shape for x in operands)).arrays()
        if shape.dims != self.output.dims:
            raise UnsupportedError(f"the product is {shape.with_type(self.output.type)}, not {self.output}")
        return self.b.emit(op, *operands, shape=shape.with_type(type))

    def dot(self, is_last: bool = False) -> Instruction:
        """One matrix may meet a whole batch."""
        sides, numbers = {"lhs": self.lhs, "rhs": self.rhs}, dot_dimensions(self.config.part("dot_dimension_numbers"))
        for side, other in (("lhs", "rhs"), ("rhs", "lhs")):
            if not numbers[f"{side}_batch_dims"] and (count := len(numbers[f"{other}_batch_dims"])):
                dims = sides[side].array.dims
                kept = range(count, count + len(dims))
                sides[side] = self.b.broadcast(sides[side], (*self.output.dims[:count], *dims), kept)
                numbers[f"{side}_batch_dims"] = tuple(range(count))
                numbers[f"{side}_contracting_dims"] = tuple(d + count for d in numbers[f"{side}_contracting_dims"])
        return self.product(ops.Dot(**numbers), *sides.values(), is_last=is_last)

    def matrix_bias(self) -> Instruction | None:
        return self.operands.take("C") if self.beta else None

    def finish(self, product: Instruction, c: Instruction | None) -> list[Instruction]:
        """D, and with an AUX epilogue also the input of the activation, which the gradient needs."""
        b = self.b
        x = scaled(b, product, self.alpha if self.alpha.imag else self.alpha.real)
        if c is not None:
            x = plus(b, x, c, self.beta)
        if "BIAS" in self.epilogue:
            x = plus(b, x, _along_minor_dimensions(b, self.operands.take("the bias"), self.output))
        return [_activated(b, x, self.epilogue), *[x] * ("AUX" in self.epilogue)]


def dot_dimensions(numbers: Config) -> dict[str, Any]:
    """The attributes of a `dot`, from a DotDimensionNumbers."""
    names = [f"{side}_{role}" for side in ("lhs", "rhs") for role in ("batch", "contracting")]
    return {f"{name}_dims": numbers.dimensions(f"{name}_dimensions") for name in names}


def _along_minor_dimensions(b: Builder, bias: Instruction, output: ArrayShape) -> Instruction:
    """cuBLASLt adds the bias to each run of memory, so the result's layout decides between rows and columns.

    Where XLA pads the matrices it leaves the bias short, and slices away the results that lie beyond its end.
    """
    run = next((output.dims[d] for d in output.minor_to_major if output.dims[d] != 1), 1)
    if bias.array.rank == 1 and 1 < bias.array.size < run:
        bias = b.pad(bias, b.constant(bias.array.type, 0), [PadDim(0, run - bias.array.size)])
    own, targets = ([d for d in x.minor_to_major if x.dims[d] != 1] for x in (bias.array, output))
    if [bias.array.dims[d] for d in own] != [output.dims[d] for d in targets[: len(own)]]:
        raise UnsupportedError(f"the bias, {bias.shape}, does not fit the minor dimensions of {output}")
    pairs = sorted(zip(targets, own, strict=False))
    order = [d for _, d in pairs] + [d for d in range(bias.array.rank) if d not in own]
    bias = b.reshape(b.transpose(bias, order), [output.dims[d] for d, _ in pairs])
    return b.broadcast(bias, output.dims, [d for d, _ in pairs])


def _activated(b: Builder, x: Instruction, epilogue: list[str]) -> Instruction:
    if "RELU" in epilogue:
        return relu(b, x)
    if "SILU" in epilogue:
        return x * b.emit(ops.Logistic(), x)
    if "GELU" in epilogue:  # the approximation by tanh
        cube = x * x * x
        inner = scaled(b, plus(b, x, cube, 0.044715), math.sqrt(2 / math.pi))
        return x * scaled(b, b.emit(ops.Tanh(), inner) + 1, 0.5)
    return x


@library_call("__cublas$gemm", "__cublas$lt$matmul")
def matmul(instr: Instruction[ops.CustomCall], b: Builder) -> Instruction:
    """(A, B, [C], [bias]) -> (D, [aux])"""
    gemm = _Gemm(instr, b, Config.of(instr, "gemm_backend_config"))
    values = gemm.finish(gemm.dot(is_last=True), gemm.matrix_bias())
    gemm.operands.finish()
    return rounded_results(instr, b, *values)


@library_call("__cublas$lt$matmul$f8")
def scaled_matmul(instr: Instruction[ops.CustomCall], b: Builder) -> Instruction:
    """(A, B, [C], A's scale, B's scale, [bias], [D's scale]) -> (D, [amax])

    Until 2024 the scales of C and D always followed those of A and B, and at first C was there even with beta 0.
    """
    gemm = _Gemm(instr, b, Config.of(instr, "gemm_backend_config"))
    operands, c = gemm.operands, gemm.matrix_bias()
    if c is None and operands.rest and operands.rest[0].array.size > 1:
        operands.take("C")
    product = scaled(b, gemm.dot(), operands.take("A's scale"), operands.take("B's scale"))
    is_old = len(operands.rest) == 2 + ("BIAS" in gemm.epilogue)
    _, *d_scale = [operands.take("a scale") for _ in range(2)] if is_old else [None]  # C is never fp8, so has none
    d, *aux = gemm.finish(product, c)
    if operands.rest:
        d_scale = [operands.take("D's scale")]
    operands.finish()
    extra = [amax(b, d)] if gemm.config.flag("damax_output") or len(outputs(instr)) > 1 + len(aux) else []
    return rounded_results(instr, b, scaled(b, d, *d_scale) if gemm.output.type.bits <= 8 else d, *aux, *extra)


@library_call("__cublas$lt$matmul$mx")
def block_scaled_matmul(instr: Instruction[ops.CustomCall], b: Builder) -> Instruction:
    """(A, B, A's scales, B's scales) -> D"""
    gemm = _Gemm(instr, b, Config.of(instr, "gemm_backend_config"))
    op = ops.ScaledDot(**dot_dimensions(gemm.config.part("dot_dimension_numbers")))
    scales = gemm.operands.take("A's scales"), gemm.operands.take("B's scales")
    values = gemm.finish(gemm.product(op, gemm.lhs, gemm.rhs, *scales), gemm.matrix_bias())
    gemm.operands.finish()
    return rounded_results(instr, b, *values)


@library_call("__cublas$lt$groupedMatmul")
def grouped_matmul(instr: Instruction[ops.CustomCall], b: Builder) -> Instruction:
    """(A, B, group sizes, [C], [bias]) -> D"""
    config = Config.of(instr, "grouped_gemm_backend_config")
    gemm, numbers = _Gemm(instr, b, config.part("gemm_backend_config")), config.part("ragged_dot_dimension_numbers")
    op = ops.RaggedDot(
        **dot_dimensions(numbers.part("dot_dimension_numbers")),
        lhs_ragged_dims=numbers.dimensions("lhs_ragged_dimensions"),
        rhs_group_dims=numbers.dimensions("rhs_group_dimensions"),
    )
    product = gemm.product(op, gemm.lhs, gemm.rhs, gemm.operands.take("the group sizes"), is_last=True)
    values = gemm.finish(product, gemm.matrix_bias())
    gemm.operands.finish()
    return rounded_results(instr, b, *values)


@library_call("__cublas$triangularSolve")
def triangular_solve(instr: Instruction[ops.CustomCall], b: Builder) -> Instruction:
    config, operands = Config.of(instr), Operands(instr)
    if (transposition := config.choice("transpose_a", _TRANSPOSITIONS)) == _TRANSPOSITIONS[0]:
        raise UnsupportedError("its backend_config does not set transpose_a")
    flags = config.flag("left_side"), config.flag("lower"), config.flag("unit_diagonal")
    x = b.emit(ops.TriangularSolve(*flags, Transposition(transposition)), operands.take("A"), operands.take("B"))
    operands.finish()
    return rounded_results(instr, b, x)
