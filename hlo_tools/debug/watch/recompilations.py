"""Why a function was compiled more than once: what differs between its variants.

The reasons are shapes, dtypes, weak types, shardings, tree structures, static arguments, a new function object, a
transformation outside `jit`, and JAX's configuration.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from hlo_tools.debug.watch.summary import Argument, Function, Leaf, Variant

_ASPECTS: dict[str, Callable[[Leaf], str]] = {
    "shapes": lambda x: x.shape,
    "dtypes": lambda x: x.dtype,
    "weak types": lambda x: "weak" if x.is_weak else "strong",
    "shardings": lambda x: x.placement,
}
_CONTEXT, _LONGEST_EXCERPT = 20, 60  # in characters


def reasons(function: Function, variants: Sequence[Variant]) -> list[str]:
    """Those of the function itself first, and then those of each argument."""
    if len(variants) < 2:
        return []
    found = list(_of_function(function, variants))
    by_name: dict[str, list[Argument]] = {}
    for argument in (x for variant in variants for x in variant.arguments):
        by_name.setdefault(argument.name, []).append(argument)
    for name, values in by_name.items():
        statics = [x for x in values if x.static_value is not None]
        found += _of_static(name, statics)
        found += _of_arrays(name, [x for x in values if x.static_value is None])
    if found:
        return found
    if any(x.function_object is None for x in variants):
        return ["it was lowered again ahead of time, perhaps with other static arguments"]
    return ["nothing that was recorded differs: a layout may, or JAX's caches were cleared"]


def is_made_anew(function: Function, variants: Sequence[Variant]) -> bool:
    """Whether the program keeps making a new function for the same arguments, which is never needed."""
    if function.is_builtin and not function.is_eager_control_flow:  # such a function stands for its parameters
        return False
    objects: dict[str, set[int]] = {}
    for variant in variants:
        if variant.function_object is not None:
            objects.setdefault(repr([variant.caller, variant.arguments]), set()).add(variant.function_object)
    return any(len(x) > 1 for x in objects.values())


def _of_function(function: Function, variants: Sequence[Variant]) -> Iterator[str]:
    called = [x for x in variants if x.function_object is not None]
    if function.is_eager_control_flow:
        yield from _of_bodies(called)
    elif (count := len({x.function_object for x in called})) > 1:
        if function.is_builtin:
            yield f"it had {count} sets of parameters"
        else:
            yield f"it was {count} function objects: make it once, outside the loop"
    if any(x.is_transformed for x in variants):
        yield "a transformation such as grad or vmap was applied outside jit"
    if (count := len({x.options for x in called})) > 1:
        yield f"jit had {count} sets of options"
    if (count := len({x.settings for x in variants if not x.is_transformed})) > 1:
        yield f"JAX had {count} configurations, such as x64, the precision or the mesh"
    if (count := len({tuple(x.name for x in variant.arguments) for variant in called})) > 1:
        yield f"it had {count} lists of arguments"


def _of_bodies(variants: Sequence[Variant]) -> Iterator[str]:
    """All the eager loops of a program share one name, so they are told apart by their lines."""
    bodies = Counter(caller for caller, _ in dict.fromkeys((x.caller, x.function_object) for x in variants))
    for caller, count in bodies.most_common():
        if count > 1:
            where = f" at {caller}" if caller else ""
            yield f"it had {count} bodies{where}: define the body once, or call it under jit"
    if len(bodies) > 1:
        yield f"it was called from {len(bodies)} lines"


def _of_static(name: str, values: Sequence[Argument]) -> Iterator[str]:
    distinct = {x.structure: x.static_value or "" for x in values}
    if len(distinct) > 1:
        by_identity = any(x.compares_by_identity for x in values)
        detail = "objects that compare by identity" if by_identity else _examples(distinct.values())
        yield f"static argument {name} had {len(distinct)} values: {detail}"


def _of_arrays(name: str, values: Sequence[Argument]) -> Iterator[str]:
    """Leaves are compared only within one tree structure."""
    trees: dict[str, list[Argument]] = {}
    for value in values:
        trees.setdefault(value.structure, []).append(value)
    if len(trees) > 1:
        yield f"argument {name} had {len(trees)} tree structures: {_examples(_excerpts(list(trees)))}"
    for aspect, of in _ASPECTS.items():
        groups = [dict.fromkeys(tuple(map(of, x.leaves)) for x in alike) for alike in trees.values()]
        if len(distinct := max(groups, key=len, default={})) > 1:
            leaves = list(trees.values())[groups.index(distinct)][0].leaves
            columns = zip(leaves, zip(*distinct, strict=True), strict=True)
            leaf, column = next((leaf, column) for leaf, column in columns if len(set(column)) > 1)
            examples = f"{leaf.path} {_examples(column)}".lstrip()
            yield f"argument {name} had {len(distinct)} {aspect}: {examples}"


def _excerpts(trees: Sequence[str]) -> list[str]:
    """Each around the first place where they differ, which may be one static field of a large model."""
    texts = [" ".join(x.removeprefix("PyTreeDef(").removesuffix(")").split()) for x in trees]
    start = max(len(os.path.commonprefix(texts)) - _CONTEXT, 0)  # noqa: RUF071  (these are no paths)
    end = start + _LONGEST_EXCERPT
    return [f"{'…' * (start > 0)}{x[start:end]}{'…' * (len(x) > end)}" for x in texts]


def _examples(values: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(values))
    return ", ".join(distinct if len(distinct) <= 3 else [*distinct[:2], "…", distinct[-1]])
