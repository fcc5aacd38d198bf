"""Dots and convolutions."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.formats.stablehlo.attributes import MAY_BE_NEWER, Attributes, keyword
from hlo_tools.formats.stablehlo.lexer import Token
from hlo_tools.formats.stablehlo.rules.plain import zipped
from hlo_tools.formats.stablehlo.site import Site, reads
from hlo_tools.ir import compression, ops
from hlo_tools.ir.attributes import DimLabels, Precision, Verbatim, WindowDim
from hlo_tools.ir.builder import scalar_computation
from hlo_tools.ir.graph import Instruction


def _precisions(attributes: Attributes) -> tuple[Precision, ...]:
    listed = tuple(keyword("a precision", Precision, word) for word in attributes.items("precision_config"))
    return listed if any(precision is not Precision.DEFAULT for precision in listed) else ()


def _dot_fields(attributes: Attributes, numbers: Attributes) -> dict[str, Any]:
    fields = dict[str, Any](operand_precision=_precisions(attributes))
    for side in ("lhs", "rhs"):
        fields[f"{side}_batch_dims"] = numbers.integers(f"{side}_batching_dimensions", ())
        fields[f"{side}_contracting_dims"] = numbers.integers(f"{side}_contracting_dimensions", ())
    return fields


def _algorithm(attributes: Attributes) -> Verbatim | None:
    if "algorithm" not in attributes:
        return None
    algorithm = attributes.struct("algorithm")
    names = ("lhs_precision_type", "rhs_precision_type", "accumulation_type")
    types = [algorithm.of_kind(name, Token, "a type").text for name in names]
    name = "_".join(["dot", *("any_f8" if type.startswith("f8") else type for type in types)])
    if (steps := algorithm.integer("num_primitive_operations")) != 1:
        name += f"_x{steps}"
    return Verbatim(name + "_fast_accum" * algorithm.flag("allow_imprecise_accumulation"))


def _compression(config: Attributes, known: Sequence[str]) -> compression.Config:
    sides = {side: config.struct(side) for side in compression.SIDES if side in config}
    unknown = config.values.keys() - sides.keys()
    if unknown := unknown.union(*(fields.values.keys() - set(known) for fields in sides.values())):
        raise UnsupportedError(f"{min(unknown)} of a sparse or block-scaled operand is unknown", hint=MAY_BE_NEWER)

    def value(fields: Attributes, name: str) -> int | list[int]:
        return list(fields.integers(name)) if name in ("strides", "steps", "block_sizes") else fields.integer(name)

    return {side: {name: value(fields, name) for name in fields.values} for side, fields in sides.items()}


@reads("dot_general")
def dot_general(site: Site) -> Instruction:
    attributes = site.attributes
    fields = _dot_fields(attributes, attributes.struct("dot_dimension_numbers"))
    fields["algorithm"] = _algorithm(attributes)
    scaled = _compression(attributes.struct("block_scaling_config"), compression.MLIR_SCALING_FIELDS)
    sparse = _compression(attributes.struct("sparsity_config"), compression.SPARSITY_FIELDS)
    if not scaled and not sparse:
        return site.become(ops.Dot(**fields))
    scaling, sparsity = compression.scaling_text(scaled), compression.sparsity_text(sparse)
    return site.become(ops.DotGeneral(**fields, block_scaling_config=scaling, sparsity_config=sparsity))


@reads("dot")
def dot(site: Site) -> Instruction:
    last, precisions = site.arrays(2)[0].array.rank - 1, _precisions(site.attributes)
    return site.become(ops.Dot(lhs_contracting_dims=(last,), rhs_contracting_dims=(0,), operand_precision=precisions))


@reads("chlo.ragged_dot")
def ragged_dot(site: Site) -> Instruction:
    numbers = site.attributes.struct("ragged_dot_dimension_numbers")
    nested = "dot_dimension_numbers" in numbers  # as MHLO has them
    op = ops.RaggedDot(
        **_dot_fields(site.attributes, numbers.struct("dot_dimension_numbers") if nested else numbers),
        lhs_ragged_dims=numbers.integers("lhs_ragged_dimensions", ()),
        rhs_group_dims=numbers.integers("rhs_group_dimensions", ()),
    )
    return site.become(op)


@reads("einsum", "unary_einsum")
def einsum(site: Site) -> Instruction:
    config = _without_ellipses(site.attributes.string("einsum_config").replace(" ", ""), site.arrays())
    terms = re.split(",|->", config)
    if not re.fullmatch(r"\w*(,\w*)?->\w*", config) or any(len(set(term)) != len(term) for term in terms):
        raise UnsupportedError(f"only equations like ab,bc->ac are read, not {config!r}")
    *inputs, output = terms
    operands = site.arrays(len(inputs))
    if [len(term) for term in inputs] != [x.array.rank for x in operands] or not set(output) <= set("".join(inputs)):
        raise HloError(f"{config!r} does not suit the operands")
    if len(inputs) == 1:
        x, letters = _summed(site, operands[0], inputs[0], output)
    else:
        lhs, left = _summed(site, operands[0], inputs[0], inputs[1] + output)
        rhs, right = _summed(site, operands[1], inputs[1], inputs[0] + output)
        batch, contracted = ([c for c in left if c in right and (c in output) == kept] for kept in (True, False))
        op = ops.Dot(
            lhs_batch_dims=tuple(map(left.index, batch)),
            rhs_batch_dims=tuple(map(right.index, batch)),
            lhs_contracting_dims=tuple(map(left.index, contracted)),
            rhs_contracting_dims=tuple(map(right.index, contracted)),
        )
        x, letters = site.emit(op, lhs, rhs), batch + [c for c in left + right if c not in batch + contracted]
    return site.transpose(x, map(letters.index, output))


def _without_ellipses(config: str, operands: Sequence[Instruction]) -> str:
    """Give letters to the dimensions that `...` stands for, aligned to the right."""
    left, arrow, output = config.partition("->")
    terms = left.split(",")
    if "..." not in config or len(terms) != len(operands):
        return config
    counts = [max(x.array.rank - len(term) + 3, 0) * ("..." in term) for term, x in zip(terms, operands, strict=True)]
    letters = "".join(chr(ord("\N{CYRILLIC SMALL LETTER A}") + n) for n in range(max(counts)))  # no equation has these
    terms = [term.replace("...", letters[len(letters) - n :]) for term, n in zip(terms, counts, strict=True)]
    return ",".join(terms) + arrow + output.replace("...", letters)


def _summed(site: Site, x: Instruction, letters: str, needed: str) -> tuple[Instruction, list[str]]:
    """`x` summed over the dimensions whose letters are not needed, and the letters that remain."""
    if dropped := tuple(d for d, letter in enumerate(letters) if letter not in needed):
        type = x.array.type
        x = site.emit(ops.Reduce(dropped, scalar_computation(ops.Add(), type)), x, site.constant(type, 0))
    return x, [letter for letter in letters if letter in needed]


def window(
    attributes: Attributes,
    sizes: Sequence[int],
    dilations: tuple[str, str],
    padding: Sequence[Sequence[int]] | None = None,
) -> tuple[WindowDim, ...]:
    """`dilations` are the names of the attributes that dilate the operand and the window."""
    ones = (1,) * len(sizes)
    pairs = (attributes.rows("padding") if padding is None else padding) or [(0, 0)] * len(sizes)
    if any(len(pair) != 2 for pair in pairs):
        raise HloError("the padding of each dimension must be a pair")
    columns = zipped(
        window=sizes,
        window_strides=attributes.integers("window_strides", ()) or ones,
        padding=pairs,
        **{name: attributes.integers(name, ()) or ones for name in dilations},
        window_reversal=attributes.integers("window_reversal", ()) or (0,) * len(sizes),
    )
    return tuple(WindowDim(n, step, low, high, x, w, bool(flip)) for n, step, (low, high), x, w, flip in columns)


@reads("convolution")
def convolution(site: Site) -> Instruction:
    x, kernel = site.arrays(2)
    return convolved(site, x, kernel, None)


def convolved(site: Site, x: Instruction, kernel: Instruction, padding: Sequence[Sequence[int]] | None) -> Instruction:
    attributes = site.attributes
    labels = _labels(attributes)
    if not set(labels.kernel_spatial) <= set(range(kernel.array.rank)):
        raise HloError(f"the dimension numbers do not suit the kernel {kernel.shape}")
    sizes = [kernel.array.dims[d] for d in labels.kernel_spatial]
    op = ops.Convolution(
        window=window(attributes, sizes, ("lhs_dilation", "rhs_dilation"), padding),
        dim_labels=labels,
        feature_group_count=attributes.integer("feature_group_count", 1),
        batch_group_count=attributes.integer("batch_group_count", 1),
        operand_precision=_precisions(attributes),
    )
    return site.become(op, [x, kernel])


_RAW_ROLES = {
    "input": ("batch", "feature"),
    "kernel": ("input_feature", "output_feature"),
    "output": ("batch", "feature"),
}


def _labels(attributes: Attributes) -> DimLabels:
    given, fields = attributes.raw("dimension_numbers"), list[Any]()
    if isinstance(given, dict) or (isinstance(given, Token) and "=" in given.text):
        raw = attributes.struct("dimension_numbers")
        for array, roles in _RAW_ROLES.items():
            fields += [raw.integer(f"{array}_{role}_dimension", 0) for role in roles]
            fields.append(raw.integers(f"{array}_spatial_dimensions", ()))
        return DimLabels(*fields)
    token = attributes.of_kind("dimension_numbers", Token, "like [b, 0, f]x[0, i, o]->[b, 0, f]")
    parts = [re.findall(r"[\w?]+", part) for part in re.findall(r"\[([^\[\]]*)\]", token.text)]
    for labels, letters in zip([*parts, [], [], []], ("bf", "io", "bf"), strict=False):
        spatial = [str(d) for d in range(len(labels) - 2)]
        if sorted(labels) != sorted([*letters, *spatial]):
            raise token.error(f"expected each of {', '.join([*letters, *spatial])} once, in [{', '.join(labels)}]")
        fields += [*map(labels.index, letters), tuple(map(labels.index, spatial))]
    return DimLabels(*fields)
