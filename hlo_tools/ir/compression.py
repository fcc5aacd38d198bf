"""Block scaling and structured sparsity: how an operand of a dot stands for a larger or more precise array.

An op keeps `block_scaling_config` and `sparsity_config` as they were written. This file gives them their structure.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hlo_tools.errors import ShapeError, UnsupportedError
from hlo_tools.ir.attributes import Verbatim
from hlo_tools.ir.shapes import UNBOUNDED, ArrayShape, braces

SIDES = ("lhs", "rhs")
Config = dict[str, dict[str, Any]]  # by side and then by field, under the names that protos and StableHLO share

_NUMBER = r"-?[0-9]{1,18}"
_SIDE = re.compile(r"(lhs|rhs)\s*=\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}[\s,]*")
_FIELD = re.compile(r"(\w+)\s*=\s*([-\w]+|\{(?:[^{}]|\{[^{}]*\})*\})[\s,]*")
_SPELLINGS = {
    **dict.fromkeys(("scale_idx", "zero_idx", "idx", "dimension", "stride"), _NUMBER),
    **dict.fromkeys(("strides", "steps", "block_sizes"), rf"{_NUMBER}(x{_NUMBER})*"),
    "sparsity": rf"{_NUMBER}x{_NUMBER}",
    "scale_subdimensions": rf"\{{(\{{({_NUMBER}(,{_NUMBER})*)?\}},?)*\}}",
}
MLIR_SCALING_FIELDS = ("scale_idx", "zero_idx", "strides", "steps", "block_sizes")
SCALING_FIELDS = (*MLIR_SCALING_FIELDS, "scale_subdimensions")
SPARSITY_FIELDS = ("num_non_zero", "block_size", "dimension", "stride", "idx")


def read_config(text: str | None, known: Sequence[str]) -> Config:
    """Raises UnsupportedError for all that is not one of the `known` fields, since it may be a newer XLA's."""
    config: Config = {}
    for side, inside in _entries(_SIDE, (text or "").removeprefix("{").removesuffix("}")):
        config[side] = {}
        for name, written in _entries(_FIELD, inside):
            fields = _read_field(name, re.sub(r"\s", "", written))
            if not fields or not fields.keys() <= set(known):
                raise UnsupportedError(f"{name}={written} of a sparse or block-scaled operand is unknown")
            config[side] |= fields
    return config


def _entries(pattern: re.Pattern[str], text: str) -> list[tuple[str, str]]:
    entries: list[tuple[str, str]] = pattern.findall(text)
    if pattern.sub("", text).strip() or len(dict(entries)) < len(entries):
        raise UnsupportedError(f"cannot read {text[:60]!r} as the form of a sparse or block-scaled operand")
    return entries


def _read_field(name: str, written: str) -> dict[str, Any]:
    if name not in _SPELLINGS or not re.fullmatch(_SPELLINGS[name], written):
        return {}
    if name == "scale_subdimensions":
        return {name: [_numbers(group) for group in re.findall(r"\{([^{}]*)\}", written[1:-1])]}
    numbers = _numbers(written)
    if name == "sparsity":
        return dict(zip(SPARSITY_FIELDS, numbers, strict=False))
    return {name: numbers[0] if _SPELLINGS[name] == _NUMBER else numbers}


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(_NUMBER, text)))


def scaling_text(config: Mapping[str, Mapping[str, Any]]) -> Verbatim | None:
    def spelled(name: str, value: Any) -> str:
        if name == "scale_subdimensions":
            return "{" + ",".join(map(braces, value)) + "}"
        return str(value) if isinstance(value, int) else "x".join(map(str, value))

    def side_text(fields: Mapping[str, Any]) -> str:
        given = {"scale_idx": 0, **fields}
        return " ".join(f"{x}={spelled(x, given[x])}" for x in SCALING_FIELDS if given.get(x, []) != [])

    return _joined({side: side_text(fields) for side, fields in config.items()})


def sparsity_text(config: Mapping[str, Mapping[str, Any]]) -> Verbatim | None:
    def side_text(fields: Mapping[str, Any]) -> str:
        kept, size, dimension, stride, idx = (fields.get(name, 0) for name in SPARSITY_FIELDS)
        return f"sparsity={kept}x{size} dimension={dimension} stride={stride}" + f" idx={idx}" * bool(idx)

    return _joined({side: side_text(fields) for side, fields in config.items()})


def _joined(sides: Mapping[str, str]) -> Verbatim | None:
    return Verbatim("{" + " ".join(f"{side}={{{text}}}" for side, text in sides.items()) + "}") if sides else None


class Blocks(NamedTuple):
    """Which elements along one dimension share a scale.

    A block is `runs` runs of `step` adjacent elements. The runs of `interleaved` blocks take turns, and these blocks
    together make a superblock.
    """

    step: int
    runs: int = 1
    interleaved: int = 1

    @property
    def superblock(self) -> int:
        return self.runs * self.interleaved * self.step


def equal_blocks(dims: Sequence[int], counts: Sequence[int]) -> tuple[Blocks, ...]:
    """Each dimension cut into so many blocks of adjacent elements. With no counts, one scale serves all."""
    return tuple(Blocks(max(size // max(count, 1), 1)) for size, count in zip(dims, counts, strict=False))


class Scaling(NamedTuple):
    """An element x stands for (x - zero point) * scale. `scales` and `zero_points` are the numbers of operands."""

    scales: int
    zero_points: int | None
    blocks: tuple[Blocks, ...]


class Sparsity(NamedTuple):
    """Along `dimension`, one element is stored for each group of `size` that lie `stride` apart. The rest are zero.

    The operand with the number `indices` gives the place of each element in its group.
    """

    indices: int
    dimension: int
    size: int
    stride: int


class Compression(NamedTuple):
    """The form of one operand. Scaling applies to the stored elements, so what sparsity leaves out stays zero."""

    scaling: Scaling | None
    sparsity: Sparsity | None

    @property
    def extra_operands(self) -> list[int]:
        numbers = [*(self.scaling or ())[:2], *(self.sparsity or ())[:1]]
        return [number for number in numbers if isinstance(number, int)]

    def has_blocks(self, dimension: int) -> bool:
        return self.scaling is not None and self.scaling.blocks[dimension] != Blocks(1)

    def dense(self, stored: ArrayShape) -> ArrayShape:
        if not (sparsity := self.sparsity):
            return stored
        return stored.with_dims(
            [n * sparsity.size if d == sparsity.dimension else n for d, n in enumerate(stored.dims)]
        )


def compressions(scaling: str | None, sparsity: str | None, operands: Sequence[ArrayShape]) -> list[Compression]:
    """Of the first two operands.

    Raises ShapeError for what XLA rejects too, and UnsupportedError for what it accepts but does not define.
    """
    scaled, sparse = read_config(scaling, SCALING_FIELDS), read_config(sparsity, SPARSITY_FIELDS)
    if any(UNBOUNDED in x.dims for x in operands):
        raise UnsupportedError("its blocks or groups are not defined for dynamic operands")
    found = [
        Compression(
            _scaling(scaled[side], x, operands) if side in scaled else None,
            _sparsity(sparse[side], x, operands) if side in sparse else None,
        )
        for side, x in zip(SIDES, operands, strict=False)
    ]
    if unused := set(range(2, len(operands))).difference(*(form.extra_operands for form in found)):
        raise ShapeError(f"neither block_scaling_config nor sparsity_config names operand {min(unused)}")
    return found


def _extra_operand(fields: Mapping[str, Any], name: str, operands: Sequence[ArrayShape]) -> ArrayShape:
    if not 2 <= (number := fields.get(name, 0)) < len(operands):
        problem = f"{name}={number} must name an operand after the first two, and there are {len(operands)} in all"
        raise ShapeError(problem, attribute="sparsity_config" if name == "idx" else "block_scaling_config")
    return operands[int(number)]


def _scaling(fields: Mapping[str, Any], x: ArrayShape, operands: Sequence[ArrayShape]) -> Scaling:
    scales = _extra_operand(fields, "scale_idx", operands)
    if "zero_idx" in fields and (zeros := _extra_operand(fields, "zero_idx", operands)).dims != scales.dims:
        raise ShapeError(f"the zero points, {zeros}, must have the dimensions of the scales, {scales}")
    if fields.get("scale_subdimensions"):
        raise UnsupportedError("the order of block scales that have scale_subdimensions is not known")
    if scales.rank != x.rank:
        raise ShapeError(f"the scales, {scales}, must have the rank of {x}")
    sizes = _block_sizes(fields.get("block_sizes"), x, scales)
    strides, steps = (fields.get(name) or [0] * x.rank for name in ("strides", "steps"))
    if not len(strides) == len(steps) == x.rank:
        raise UnsupportedError(f"a block-scaled operand needs a stride and a step for each dimension of {x}, or none")
    return Scaling(fields["scale_idx"], fields.get("zero_idx"), tuple(map(_blocks, x.dims, sizes, strides, steps)))


def _block_sizes(given: Sequence[int] | None, x: ArrayShape, scales: ArrayShape) -> Sequence[int]:
    """Where sizes are given, the last block may be cut short, and scales may be left over."""
    sizes = given or [blocks.step for blocks in equal_blocks(x.dims, scales.dims)]
    if len(sizes) != x.rank or min(sizes, default=1) < 1:
        raise ShapeError(f"block_sizes needs a positive size for each dimension of {x}")
    for length, count, size in zip(x.dims, scales.dims, sizes, strict=True):
        if not given and length and count * size != length:
            raise ShapeError(f"the scales, {scales}, do not cut {x} into equal blocks")
        if count * size < length:
            raise ShapeError(f"the scales, {scales}, are too few for {x} in blocks of {braces(sizes)}")
    return sizes


def _blocks(length: int, size: int, stride: int, step: int) -> Blocks:
    """A stride and a step of 0 mean that a block's elements are adjacent."""
    if not length or stride == step == 0 or (stride == step > 0 and size % step == 0):
        return Blocks(min(size, max(length, 1)))
    if min(stride, step) < 1 or size % step or stride % step or length % (size // step * stride):
        blocks = f"blocks of {size} in runs of {step} that start {stride} apart"
        raise UnsupportedError(f"{blocks} do not tile a block-scaled dimension of size {length}")
    return Blocks(step, size // step, stride // step)


def _sparsity(fields: Mapping[str, Any], x: ArrayShape, operands: Sequence[ArrayShape]) -> Sparsity:
    kept, size, dimension, stride, number = (fields.get(name, 0) for name in SPARSITY_FIELDS)
    if kept != 1 or not number:
        raise UnsupportedError("a sparse operand is defined only with sparsity=1xN, and an idx that names its indices")
    if min(size, stride) < 1 or not 0 <= dimension < x.rank:
        problem = f"sparsity needs a positive size and stride, and a dimension of {x}"
        raise ShapeError(problem, attribute="sparsity_config")
    indices = _extra_operand(fields, "idx", operands)
    if indices.dims != x.dims or not indices.type.is_integer:
        raise UnsupportedError(f"the indices of a sparse operand must be one integer for each element of {x}")
    if x.dims[dimension] % stride:
        raise UnsupportedError(f"stride={stride} does not divide the sparse dimension of {x}")
    return Sparsity(number, dimension, size, stride)
