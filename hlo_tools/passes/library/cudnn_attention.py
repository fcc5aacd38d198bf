"""cuDNN's fused multi-head attention: softmax(scale * Q @ K^T + bias) @ V, and its gradients.

All arrays here are [batch, head, position, feature] in f32, and scores are [batch, head, query, key]. A query that
may see no key, such as one past its sequence's length, gives zeros.

Also covered: fp8, causal and padding masks, a sliding window, grouped queries, packed sequences and paged caches.
"""

from __future__ import annotations

import math
from functools import reduce

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import equal, select
from hlo_tools.ir.attributes import Direction
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import F32, S32, ElementType
from hlo_tools.passes.library.arithmetic import amax, largest, narrowed, reshaped, scaled
from hlo_tools.passes.library.cudnn_sequences import Sequences, from_pages
from hlo_tools.passes.library.forms import Operands, outputs, rounded_results
from hlo_tools.passes.library.gpu_config import Config
from hlo_tools.passes.library.table import library_call
from hlo_tools.passes.shorthands import total

_MASKS = ("NO_MASK", "PADDING", "CAUSAL", "PADDING_CAUSAL", "ALIBI")
_FORMS = [f"__cudnn$fmha{bias}Softmax{dropout}" for bias in ("", "ScaleBias") for dropout in ("", "Dropout")]
_BATCH, _HEAD, _POSITION, _FEATURE = range(4)
_QUERY, _KEY = 2, 3
_ROWS = (_BATCH, _HEAD, _QUERY)

# For each operand: the matrix product whose dimension numbers describe it, its side there, and what that sums over.
_FORWARD = {"Q": ("bmm1", "lhs", _FEATURE), "K": ("bmm1", "rhs", _FEATURE), "V": ("bmm2", "rhs", _POSITION)}
_BACKWARD = {
    "Q": ("bmm1_grad_gemm1", "rhs", _POSITION),
    "K": ("bmm1_grad_gemm2", "rhs", _POSITION),
    "V": ("bmm2_grad_gemm2", "rhs", _FEATURE),
    "O": ("bmm2_grad_gemm1", "rhs", _POSITION),
    "dO": ("bmm2_grad_gemm1", "rhs", _POSITION),
}


class _Attention:
    """Reads the operands, and builds the steps that the forward and the backward calls share."""

    def __init__(self, instr: Instruction[ops.CustomCall], b: Builder, roles: dict[str, tuple[str, str, int]]) -> None:
        self.b, self._roles, self.operands = b, roles, Operands(instr)
        self._config = config = Config.of(instr, "cudnn_fmha_backend_config")
        self._mask = config.choice("mask_type", _MASKS)
        _refuse_unknown_forms(instr.op, config, self._mask)
        self.scale = config.number("fmha_scale")
        self._has_bias = "ScaleBias" in instr.op.custom_call_target
        self._bias: Instruction | None = None
        self._sequences: dict[int, Sequences] = {}  # of the queries and of the keys
        self.q, self.k, self.v = map(self.take, "QKV")
        self._batch, self._heads = self.q.array.dims[:2]
        self._shared_heads = self.k.array.dims[_HEAD]
        if not self._shared_heads or self._heads % self._shared_heads:
            raise UnsupportedError(f"{self._heads} query heads cannot share {self._shared_heads} key heads")

    def take(self, role: str) -> Instruction:
        product, side, summed = self._roles[role]
        x, numbers = self.operands.take(role, rank=4), self._config.part(f"{product}_dot_dimension_numbers")
        batch, contracting = (numbers.dimensions(f"{side}_{kind}_dimensions") for kind in ("batch", "contracting"))
        free = [d for d in range(4) if d not in batch + contracting]
        if (len(batch), len(contracting), len(free)) != (2, 1, 1):
            raise UnsupportedError(f"{product}_dot_dimension_numbers must give {role} two batch dimensions and one sum")
        order = (*batch, *contracting, *free) if summed == _POSITION else (*batch, *free, *contracting)
        return self.b.convert(self.b.transpose(x, order), F32)

    def take_bias(self) -> None:
        self._bias = self.operands.take("the bias", rank=4) if self._has_bias else None

    def take_sequences(self) -> None:
        """The last operands. Afterwards each row of the batch is one sequence, with zeros past its end."""
        b, take = self.b, self.operands.take
        is_paged, is_packed = self._config.flag("is_paged_attention"), self._config.integer("max_seg_per_batch") > 1
        if is_paged or is_packed or "PADDING" in self._mask:
            lengths = [take(f"the lengths of {role}") for role in "QK"]
            offsets = [take(f"the offsets of {role}") if is_packed else None for role in "QK"]
            self._sequences = dict(zip((_QUERY, _KEY), map(Sequences, lengths, offsets), strict=True))
        if is_paged:
            self.k, self.v = (from_pages(b, x, take("a page table", rank=4)) for x in (self.k, self.v))
        self.operands.finish()
        self.q, self.k, self.v = self.unpacked(self.q, _QUERY), self.unpacked(self.k, _KEY), self.unpacked(self.v, _KEY)

    def unpacked(self, x: Instruction, side: int) -> Instruction:
        return self._sequences[side].unpacked(self.b, x) if self._sequences else x

    def packed(self, x: Instruction, side: int) -> Instruction:
        return self._sequences[side].packed(self.b, x, self._batch) if self._sequences else x

    def product(self, x: Instruction, x_summed: int, y: Instruction, y_summed: int) -> Instruction:
        """A matrix product for each head. In grouped-query attention, neighbouring heads share one of `y`."""
        b, (batch, heads, *matrix) = self.b, y.array.dims
        if heads == self._shared_heads != self._heads:
            y = b.broadcast(y, (batch, heads, self._heads // heads, *matrix), (0, 1, 3, 4))
            y = b.reshape(y, (batch, self._heads, *matrix))
        both = (_BATCH, _HEAD)
        dot = ops.Dot(
            lhs_batch_dims=both, lhs_contracting_dims=(x_summed,), rhs_batch_dims=both, rhs_contracting_dims=(y_summed,)
        )
        return b.emit(dot, x, y)

    def shared_gradient(self, x: Instruction) -> Instruction:
        """The sum over the heads that share a key or a value."""
        if self._heads == self._shared_heads:
            return x
        batch, heads, *matrix = x.array.dims
        return total(self.b, self.b.reshape(x, (batch, self._shared_heads, heads // self._shared_heads, *matrix)), [2])

    def scores(self, *descales: Instruction) -> Instruction:
        """Minus infinity where a query may not see a key."""
        b = self.b
        x = scaled(b, self.product(self.q, _FEATURE, self.k, _FEATURE), self.scale, *descales)
        if self._bias is not None:
            kept = [d for d, size in enumerate(self._bias.array.dims) if size != 1]
            bias = b.reshape(b.convert(self._bias, F32), self._bias.array.permuted(kept).dims)
            x = b.emit(ops.Add(), x, b.broadcast(bias, x.array.dims, kept))
        if conditions := self._visible(x.array.with_type(S32)):
            visible = reduce(lambda first, second: b.emit(ops.And(), first, second), conditions)
            x = b.emit(ops.Select(), visible, x, b.full(x.array, -math.inf))
        return x

    def _visible(self, shape: ArrayShape) -> list[Instruction]:
        b, conditions = self.b, []
        query, key = b.iota(shape, _QUERY), b.iota(shape, _KEY)
        if "CAUSAL" in self._mask or self._config.flag("is_causal_mask"):
            conditions.append(b.compare(Direction.LE, key, query))
        if 0 < (window := self._config.integer("sliding_window_length")) < shape.dims[_QUERY]:
            conditions.append(query - key < window)
        return conditions + [x.is_inside(b, shape.dims, side) for side, x in self._sequences.items()]

    def softmax(self, scores: Instruction) -> tuple[Instruction, Instruction]:
        """The weights, and the log of the sum of each row's exponentials, from which the gradient recomputes them."""
        b = self.b
        peak = largest(b, scores, [_KEY], -math.inf)
        is_empty = equal(peak, -math.inf)
        peak = select(is_empty, 0, peak)
        powers = self.exponentials(scores, peak)
        sums = select(is_empty, 1, total(b, powers, [_KEY]))
        weights = powers / b.broadcast(sums, powers.array.dims, _ROWS)
        return weights, peak + b.emit(ops.Log(), sums)

    def exponentials(self, scores: Instruction, offsets: Instruction) -> Instruction:
        return self.b.emit(ops.Exponential(), self._minus_rows(scores, offsets))

    def score_gradient(self, weights: Instruction, d_weights: Instruction, products: Instruction) -> Instruction:
        """Softmax's gradient. `products` is O * dO, whose rows add up as those of `weights * d_weights` do."""
        return self.b.emit(ops.Multiply(), weights, self._minus_rows(d_weights, total(self.b, products, [_FEATURE])))

    def _minus_rows(self, x: Instruction, rows: Instruction) -> Instruction:
        rows = self.b.convert(reshaped(self.b, rows, x.array.dims[:_KEY]), F32)
        return self.b.emit(ops.Subtract(), x, self.b.broadcast(rows, x.array.dims, _ROWS))

    def bias_gradient(self, d_scores: Instruction) -> list[Instruction]:
        if self._bias is None:
            return []
        dims = self._bias.array.dims
        return [self.b.reshape(total(self.b, d_scores, [d for d, size in enumerate(dims) if size == 1]), dims)]


def _refuse_unknown_forms(op: ops.CustomCall, config: Config, mask: str) -> None:
    if rate := config.number("dropout_rate"):
        message = f"it drops {rate:g} of the weights, and only cuDNN knows which"
        raise UnsupportedError(message, hint="set the dropout rate to 0, and dump the program again")
    if op.called_computations:
        raise UnsupportedError("a computation that modifies the scores is not supported")
    if mask == "ALIBI":
        raise UnsupportedError("the mask type ALIBI is not supported")


@library_call(*_FORMS)
def attention(instr: Instruction[ops.CustomCall], b: Builder) -> Instruction:
    """(Q, K, V, [bias], [lengths], [offsets], [page tables]) -> (O, [statistics])"""
    a = _Attention(instr, b, _FORWARD)
    a.take_bias()
    a.take_sequences()
    weights, statistics = a.softmax(a.scores())
    return rounded_results(instr, b, a.packed(a.product(weights, _KEY, a.v, _POSITION), _QUERY), statistics)


@library_call(*(f"{form}Backward" for form in _FORMS))
def attention_gradient(instr: Instruction[ops.CustomCall], b: Builder) -> Instruction:
    """(Q, K, V, statistics, dO, [bias], O, [lengths], [offsets]) -> (dQ, dK, dV, [dbias])"""
    a = _Attention(instr, b, _BACKWARD)
    statistics, d_output = a.operands.take("the statistics"), a.take("dO")
    a.take_bias()
    products = b.emit(ops.Multiply(), a.take("O"), d_output)
    a.take_sequences()
    d_output, products = a.unpacked(d_output, _QUERY), a.unpacked(products, _QUERY)
    weights = a.exponentials(a.scores(), statistics)
    d_scores = a.score_gradient(weights, a.product(d_output, _FEATURE, a.v, _FEATURE), products)
    dq = scaled(b, a.product(d_scores, _KEY, a.k, _POSITION), a.scale)
    dk = scaled(b, a.shared_gradient(a.product(d_scores, _QUERY, a.q, _POSITION)), a.scale)
    dv = a.shared_gradient(a.product(weights, _QUERY, d_output, _POSITION))
    return rounded_results(
        instr, b, a.packed(dq, _QUERY), a.packed(dk, _KEY), a.packed(dv, _KEY), *a.bias_gradient(d_scores)
    )


def _factors(operands: Operands, names: str) -> dict[str, Instruction]:
    """An fp8 array is multiplied by its scale before it is rounded, and by its descale when it is read."""
    factors = {name: operands.take(name) for name in names.split()}
    operands.finish()
    return factors


def _quantized(b: Builder, x: Instruction, scale: Instruction, type: ElementType) -> Instruction:
    return b.convert(narrowed(b, scaled(b, x, scale), type), F32)


def _maxima(b: Builder, *arrays: Instruction) -> list[Instruction]:
    return [b.reshape(amax(b, x), (1, 1, 1, 1)) for x in arrays]


@library_call("__cudnn$fmhaSoftmaxF8")
def fp8_attention(instr: Instruction[ops.CustomCall], b: Builder) -> Instruction:
    """(Q, K, V, factors...) -> (O, amax of the weights S, amax of O, [statistics])"""
    a = _Attention(instr, b, _FORWARD)
    f = _factors(a.operands, "descale_q descale_k descale_v descale_s scale_s scale_o")
    weights, statistics = a.softmax(a.scores(f["descale_q"], f["descale_k"]))
    rounded = _quantized(b, weights, f["scale_s"], outputs(instr)[0].type)
    output = scaled(b, a.product(rounded, _KEY, a.v, _POSITION), f["descale_s"], f["descale_v"])
    return rounded_results(instr, b, scaled(b, output, f["scale_o"]), *_maxima(b, weights, output), statistics)


@library_call("__cudnn$fmhaSoftmaxBackwardF8")
def fp8_attention_gradient(instr: Instruction[ops.CustomCall], b: Builder) -> Instruction:
    """(Q, K, V, O, dO, statistics, factors...) -> (dQ, dK, dV, amax of each, amax of the scores' gradient dP)"""
    a, type = _Attention(instr, b, _BACKWARD), outputs(instr)[0].type
    output, d_output, statistics = a.take("O"), a.take("dO"), a.operands.take("the statistics")
    descales = "descale_q descale_k descale_v descale_o descale_do descale_s descale_dp"
    f = _factors(a.operands, f"{descales} scale_s scale_dq scale_dk scale_dv scale_dp")
    weights = a.exponentials(a.scores(f["descale_q"], f["descale_k"]), statistics)
    d_weights = scaled(b, a.product(d_output, _FEATURE, a.v, _FEATURE), f["descale_do"], f["descale_v"])
    products = scaled(b, b.emit(ops.Multiply(), output, d_output), f["descale_o"], f["descale_do"])
    d_scores = scaled(b, a.score_gradient(weights, d_weights, products), a.scale)
    dp, s = _quantized(b, d_scores, f["scale_dp"], type), _quantized(b, weights, f["scale_s"], type)
    dq = scaled(b, a.product(dp, _KEY, a.k, _POSITION), f["descale_dp"], f["descale_k"])
    dk = scaled(b, a.shared_gradient(a.product(dp, _QUERY, a.q, _POSITION)), f["descale_dp"], f["descale_q"])
    dv = scaled(b, a.shared_gradient(a.product(s, _QUERY, d_output, _POSITION)), f["descale_s"], f["descale_do"])
    gradients = scaled(b, dq, f["scale_dq"]), scaled(b, dk, f["scale_dk"]), scaled(b, dv, f["scale_dv"])
    return rounded_results(instr, b, *gradients, *_maxima(b, dq, dk, dv, d_scores))
