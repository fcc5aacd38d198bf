"""Writing down all that a compilation depended on, so that two of one function can be told apart."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import jax

from hlo_tools.debug.watch.summary import Argument, Leaf, Variant
from hlo_tools.watch import internals

_LONGEST_TEXT = 40
_serials = itertools.count(1)
_objects: dict[int, int] = {}  # the serial numbers of living functions, by their id


def of_call(parts: internals.JitParts, args: Sequence[Any], kwargs: dict[str, Any], is_transformed: bool) -> Variant:
    names, arguments = internals.parameter_names(parts.function), []
    for i, value in enumerate(args):
        is_static = i in parts.static_numbers or i - len(args) in parts.static_numbers
        arguments.append(_argument(f"{i} ({names[i]})" if i < len(names) else str(i), value, is_static))
    arguments += [_argument(name, kwargs[name], name in parts.static_names) for name in sorted(kwargs)]
    options = repr(parts.options)
    return Variant(arguments, _serial(parts.function), options, internals.tracing_settings(), is_transformed)


def of_executable(executable: internals.Executable, is_transformed: bool) -> Variant:
    """Ahead of time, or in a backward pass, only the flat arguments are known."""
    named = executable.named_arguments()
    arguments = [Argument(name or str(i), "", [_leaf("", aval, None)]) for i, (name, aval) in enumerate(named)]
    return Variant([] if is_transformed else arguments, None, "", internals.tracing_settings(), is_transformed)


def _argument(name: str, value: Any, is_static: bool) -> Argument:
    if is_static:
        by_identity = type(value).__eq__ is object.__eq__ and value is not None  # type: ignore[comparison-overlap]
        key = f"{type(value).__name__} {hash(value)} {_text(value)}"
        return Argument(name, key, [], _shortened(_text(value)), by_identity)
    leaves, tree = jax.tree_util.tree_flatten_with_path(value)
    described = [_leaf(jax.tree_util.keystr(path), internals.abstract_value(x), x) for path, x in leaves]
    return Argument(name, _text(tree), described)


def _leaf(path: str, aval: Any, value: Any) -> Leaf:
    placement = "uncommitted"
    if internals.is_committed(value):
        sharding = value.sharding
        devices = ",".join(map(str, sorted(x.id for x in sharding.device_set)))
        placement = f"{getattr(sharding, 'spec', 'committed')} on device{'s' * (',' in devices)} {devices}"
        placement += f" of {dict(sharding.mesh.shape)}" if hasattr(sharding, "mesh") else ""
        placement += f" in {sharding.memory_kind}" if sharding.memory_kind not in (None, "device") else ""
    shape = f"[{','.join(map(str, getattr(aval, 'shape', ())))}]"
    return Leaf(path, shape, str(getattr(aval, "dtype", "")), bool(getattr(aval, "weak_type", False)), placement)


def _serial(function: Any) -> int:
    """An id may be used again once its object has gone, which is just what happens to a function made in a loop."""
    if id(function) not in _objects:
        try:
            weakref.finalize(function, _objects.pop, id(function), None)
        except TypeError:
            return next(_serials)
        _objects[id(function)] = next(_serials)
    return _objects[id(function)]


def _text(value: object) -> str:
    try:
        return repr(value)
    except Exception:  # the user's own __repr__
        return object.__repr__(value)


def _shortened(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 1]}…"
