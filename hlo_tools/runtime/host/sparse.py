"""The product of a sparse and a dense matrix, as `jax.experimental.sparse` calls it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hlo_tools.errors import HloError
from hlo_tools.ir.shapes import ArrayShape, TupleShape
from hlo_tools.ir.types import Array


def prepare(operands: list[ArrayShape], results: list[ArrayShape], config: str) -> Callable[..., list[Array]]:
    match operands, results:
        case [ArrayShape(type, [count]), ArrayShape(index, [starts]), columns, dense], [result] if (
            index.is_integer
            and type.in_numpy
            and columns.without_layout() is ArrayShape(index, [count])
            and dense.rank in (1, 2)
            and dense.type is type is result.type
            and result.dims == (starts - 1, *dense.dims[1:])
        ):
            return _multiply
    found = f"{TupleShape(operands)} -> {TupleShape(results)}"
    raise HloError(f"it takes data, row starts, columns and a dense matrix, but is written as {found}")


def _multiply(data: Array, starts: Array, columns: Array, dense: Array) -> list[Array]:
    starts = starts.astype(np.int64)
    lengths, stored = np.diff(starts), slice(starts[0], starts[-1])
    if starts[0] < 0 or starts[-1] > len(data) or (lengths < 0).any():
        raise HloError(f"the row starts of a sparse matrix must rise within 0 to {len(data)}")
    columns = columns[stored]
    if ((columns < 0) | (columns >= len(dense))).any():
        raise HloError(f"a column of a sparse matrix is outside 0 to {len(dense) - 1}")
    product = np.zeros((len(lengths), *dense.shape[1:]), dense.dtype)
    np.add.at(product, np.repeat(np.arange(len(lengths)), lengths), (dense[columns].T * data[stored]).T)
    return [product]
