"""The element type, sizes and layout of buffers. Equal forms are one object, so native code compares addresses."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.ir.shapes import TOKEN, ArrayShape, Shape, braces
from hlo_tools.ir.types import ELEMENT_TYPES, PRED, Array
from hlo_tools.pjrt import records
from hlo_tools.pjrt.entries import entry, getter
from hlo_tools.pjrt.native import native
from hlo_tools.pjrt.records import FOREVER, Address, Int, Record, Span, Word, read_words

# In the order of their numbers in the API, from 1.
_TYPE_NAMES = """pred s8 s16 s32 s64 u8 u16 u32 u64 f16 f32 f64 bf16 c64 c128 f8e5m2 f8e4m3fn f8e4m3b11fnuz f8e5m2fnuz
    f8e4m3fnuz s4 u4 token s2 u2 f8e4m3 f8e3m4 f8e8m0fnu f4e2m1fn s1 u1 f6e2m3fn f6e3m2fn f8e5m3fnu""".split()  # noqa: SIM905
_TOKEN = _TYPE_NAMES.index("token") + 1


class Form:
    """A token has no bytes. An element of less than a byte has a byte to itself."""

    def __init__(self, type: int, dims: tuple[int, ...], minor_to_major: tuple[int, ...]) -> None:
        self.type, self.dims, self.minor_to_major, self.is_token = type, dims, minor_to_major, type == _TOKEN
        self.shape = ArrayShape(PRED, [0]) if self.is_token else ArrayShape(ELEMENT_TYPES[_TYPE_NAMES[type - 1]], dims)
        self.dtype: np.dtype[Any] = self.shape.type.dtype
        self.nbytes = self.shape.size * self.dtype.itemsize
        if self.dtype.itemsize * math.prod(filter(None, dims)) >= 1 << 62:
            raise MemoryError(f"no memory can hold {self.shape}")
        self.is_row_major = minor_to_major == _row_major(len(dims))
        self.strides = dense_strides(dims, minor_to_major, self.dtype.itemsize)
        arrays = FOREVER.array(Word, self.strides).address, FOREVER.array(Word, minor_to_major).address
        self.layout = _layout(minor_to_major)
        self.address = FOREVER.address(records.Form(type, FOREVER.array(Word, dims), *arrays, self.nbytes, self.layout))

    def view(self, memory: Any) -> Array:
        """The array that a Python buffer of this form holds."""
        return np.ndarray(self.shape.dims, self.dtype, memory, strides=self.strides if self.nbytes else None)

    def stored(self, array: Array) -> Array:
        """A C-contiguous array with the bytes that a buffer of this form has."""
        return np.require(array if self.is_row_major else array.transpose(self.minor_to_major[::-1]), None, ["C", "A"])

    def __str__(self) -> str:
        return "token[]" if self.is_token else f"{self.shape}{braces(self.minor_to_major)}"


_forms: dict[tuple[int, tuple[int, ...], tuple[int, ...]], Form] = {}
_by_address: dict[int, Form] = {}


def form_of(type: int, dims: tuple[int, ...], minor_to_major: tuple[int, ...] | None = None) -> Form:
    key = type, dims, minor_to_major or _row_major(len(dims))
    if key not in _forms:
        if not 0 < type <= len(_TYPE_NAMES):
            raise UnsupportedError(f"the element type with the number {type} is not known")
        if min(dims, default=0) < 0 or sorted(key[2]) != list(range(len(dims))):
            raise HloError(f"no array has the sizes {list(dims)} and the layout {braces(key[2])}")
        form = Form(*key)
        _by_address[form.address] = form
        _forms.setdefault(key, form)  # another thread may have been quicker
    return _forms[key]


def form_at(address: int) -> Form:
    return _by_address[address]


def form_of_leaf(leaf: Shape) -> Form:
    if leaf is TOKEN:
        return form_of(_TOKEN, ())
    if not isinstance(leaf, ArrayShape):
        raise UnsupportedError(f"a program cannot take or give {leaf}")
    return form_of(
        _TYPE_NAMES.index(leaf.type.name) + 1, tuple(max(size, 0) for size in leaf.dims), leaf.minor_to_major
    )


def given_form(type: int, dims: Record, layout: int) -> Form:
    """From a client's arguments. `layout` is the address of a GivenLayout, or 0."""
    sizes = read_words(dims)
    if not layout:
        return form_of(type, sizes)
    given = records.GivenLayout.from_address(layout)
    if given.is_strides or given.tile_count:
        raise UnsupportedError("a layout must be an order of dimensions, with no tiles or strides")
    return form_of(type, sizes, read_words(given.numbers))


def dense_strides(dims: Sequence[int], minor_to_major: Sequence[int], element_bytes: int) -> tuple[int, ...]:
    strides, step = [0] * len(dims), element_bytes
    for dimension in minor_to_major:
        strides[dimension], step = step, step * dims[dimension]
    return tuple(strides)


def remember(form: Form) -> None:
    """Let native code do the next transfer of this row-major form."""
    dims = records.Form.from_address(form.address).dims
    ctypes.c_size_t.from_address(native.form_slot(form.type, dims.address, dims.count)).value = form.address


@cache
def _row_major(rank: int) -> tuple[int, ...]:
    return tuple(reversed(range(rank)))


@cache
def _layout(minor_to_major: tuple[int, ...]) -> int:
    return FOREVER.address(records.Layout(native.loan(FOREVER.text(braces(minor_to_major)))))


@entry("Layouts_Default", holder=Address, type=Int, dims=Span, layout=Address)
def _default_layout(args: Record) -> None:
    args.layout = _layout(_row_major(args.dims.count))


getter("Layouts_Serialize", "Layout.text")
