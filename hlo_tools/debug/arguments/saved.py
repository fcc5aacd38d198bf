"""Real arguments and results, in NumPy's files or in XLA's files of literals.

An .npz names its arrays in one of three ways: `arg0.float32`, ... and `out0.float32`, ...; `arr_0`, `arr_1`, ...; or
after the parameters. NumPy cannot save narrow floats, so the first kind stores their bits as unsigned integers.
"""

from __future__ import annotations

import io
import os
import re
import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hlo_tools.errors import HloError
from hlo_tools.formats import read_bytes
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import ELEMENT_TYPES, Array, type_of
from hlo_tools.runtime.memory import require_memory

_DAMAGE = (ValueError, TypeError, EOFError, OSError, RuntimeError, OverflowError, SyntaxError, tokenize.TokenError)


@dataclass(frozen=True)
class SavedSizes:
    """Gives the MLIR reader the sizes of the real arguments, for a program with symbolic sizes."""

    paths: tuple[str, ...]
    literals_path: str | None = None

    def __call__(self, names: list[str]) -> list[tuple[int, ...]] | None:
        paths = [self.literals_path] if self.literals_path else self.paths
        if any(path == "-" or (os.path.exists(path) and not os.path.isfile(path)) for path in paths):
            return None  # a pipe can be read only once, and the run needs it
        if self.literals_path:
            return [x.shape for arguments in load_literals(self.literals_path)[:1] for x in arguments]
        return [x.shape for x in _arrays(paths, "arg", names)]


def load_arguments(paths: Sequence[str], module: Module) -> list[Array]:
    """The entry's arguments as a flat list. `Executable.run` checks their types and sizes."""
    parameters = module.entry.parameters
    names = [parameter.name for parameter in parameters for _ in parameter.shape.arrays()]
    return _load(paths, "arg", names, [leaf for parameter in parameters for leaf in parameter.shape.arrays()])


def load_results(paths: Sequence[str], module: Module) -> list[Array]:
    return _load(paths, "out", [], module.entry.root.shape.arrays())


def load_literals(path: str) -> list[list[Array]]:
    """The arguments of each iteration in a RunHloModuleLiterals."""
    from hlo_tools.formats.proto import read_literals

    return [iteration.arguments for iteration in read_literals(*read_bytes(path))]


def saved_arguments(arguments: Sequence[Array]) -> bytes:
    """The content of an .npz file for `load_arguments`."""
    return _saved("arg", arguments)


def saved_results(results: Sequence[Array]) -> bytes:
    """The content of an .npz file for `load_results`."""
    return _saved("out", results)


def _saved(prefix: str, arrays: Sequence[Array]) -> bytes:
    stored = {
        f"{prefix}{i}.{x.dtype.name}": x if _is_numpys(x) else x.view(f"u{x.itemsize}") for i, x in enumerate(arrays)
    }
    file = io.BytesIO()
    np.savez(file, **stored)  # type: ignore[arg-type]
    return file.getvalue()


def _is_numpys(array: Array) -> bool:
    type = type_of(array.dtype)
    return type is None or type.in_numpy


def _arrays(paths: Sequence[str], prefix: str, names: list[str]) -> list[Array]:
    arrays: list[Array] = []
    for path in paths:
        content = _read(path)
        arrays += _in_order(content, path, prefix, names) if isinstance(content, dict) else [content]
    return arrays


def _load(paths: Sequence[str], prefix: str, names: list[str], leaves: list[ArrayShape]) -> list[Array]:
    arrays = _arrays(paths, prefix, names)
    if len(arrays) != len(leaves):
        raise HloError(f"{', '.join(paths)}: found {len(arrays)} array(s), but the module has {len(leaves)}")
    arrays = [x if x.dtype.isnative else x.astype(x.dtype.newbyteorder()) for x in arrays]
    return [_typed(array, leaf) for array, leaf in zip(arrays, leaves, strict=True)]


def _read(path: str) -> Array | dict[str, Array]:
    data, name = read_bytes(path)
    if not data.startswith((b"\x93NUMPY", b"PK")):
        raise HloError(f"{name} is neither an .npy nor an .npz file")
    try:
        content = np.load(io.BytesIO(data), allow_pickle=False)
        if isinstance(content, np.ndarray):
            return content
        require_memory(sum(member.file_size for member in content.zip.infolist()), f"the arrays in {name}")
        return {key: np.asarray(content[key]) for key in content}
    except (*_DAMAGE, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        why = "it holds pickled objects, which could run any code" if "pickle" in str(error) else error
        raise HloError(f"cannot read {name}: {why}") from None


def _in_order(arrays: Mapping[str, Array], path: str, prefix: str, names: list[str]) -> list[Array]:
    # XLA adds a number to each name, so `x` is the parameter `x.1`.
    for keys in (names, [re.sub(r"\.\d+$", "", name) for name in names]):
        if keys and len(set(keys)) == len(keys) and all(key in arrays for key in keys):
            return [arrays[key] for key in keys]
    for pattern in (rf"{prefix}(\d+)\.(\w+)", r"arr_(\d+)()"):
        found = {int(match[1]): match for key in arrays if (match := re.fullmatch(pattern, key))}
        if found and sorted(found) == list(range(len(found))):
            return [_viewed(arrays[found[i][0]], found[i][2]) for i in range(len(found))]
    if arrays.keys() <= {"rtol", "atol"} or any(re.fullmatch(r"(arg|out)0\.\w+", key) for key in arrays):
        return []  # a case with no arrays on this side
    by_name = f"after the parameters ({', '.join(names[:4])}{', ...' * (len(names) > 4)}), or " if names else ""
    raise HloError(
        f"cannot tell the order of the arrays in {path}: {', '.join(list(arrays)[:8])}",
        hint=f"name them {by_name}arr_0, arr_1, ... as numpy.savez does",
    )


def _viewed(array: Array, numpy_name: str) -> Array:
    """The narrow type whose bits an array of unsigned integers holds."""
    for type in ELEMENT_TYPES.values():
        if type.numpy_name == numpy_name and not type.in_numpy and array.dtype == f"u{type.itemsize}":
            return array.view(type.dtype)
    return array


def _typed(array: Array, leaf: ArrayShape) -> Array:
    """numpy.save writes a narrow float as nameless bytes, so only the module knows its type."""
    nameless = array.dtype.kind == "V" and array.dtype.names is None and type_of(array.dtype) is None
    fits = nameless and not leaf.type.in_numpy and array.itemsize == leaf.type.itemsize
    return array.view(leaf.type.dtype) if fits else array
