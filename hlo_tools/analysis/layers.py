"""The layers of a model, read from an `op_name` such as `jit(step)/transpose(jvp(Net))/Dense_0/dot_general`."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from hlo_tools.ir.authorship import Author, author_of
from hlo_tools.ir.sources import SourceLine

PHASES = ("forward", "backward", "recomputed")

_COMPILING = ("jit", "pjit", "pmap", "xla_call", "xla_pmap", "shard_map")  # they hold a function's name, not a scope
_WRAPPERS = re.compile(r"(?:\w+\()+")
_PUNCTUATION = re.compile(r"[/;()\[\]{}]")
# The scopes that JAX opens by itself, the subscripts of an einsum, and Haiku's mark for a constructor.
_NO_LAYER = re.compile(
    r"while|scan|cond|body_pred|branch_\d+_fun|(closed|core)_call|checkpoint|remat2?|rematted_computation|pjit"
    r"|shard_map|shmap_body|custom_(jvp|vjp)_call(_jaxpr)?|.*\.__call__|~|.*->.*|[\w.]+(, ?[\w.]+)+|.*[{\[].*|",
    re.DOTALL,
)
_FORWARD_METHOD = re.compile(r"(?:.*\.)?(\w+)\.(?:__call__|call|forward)")
_KEY = re.compile(r"""\[(?:'([^']*)'|"([^"]*)"|([^\]]*))\]|([^.\[\]]+)""")


class Layer(NamedTuple):
    path: tuple[str, ...] = ()  # outermost first
    phase: str | None = None  # None where no gradient is taken, as in an optimiser

    @property
    def name(self) -> str | None:
        return "/".join(self.path) or None


def layer_of(op_name: str) -> Layer:
    """Without the transformations, so that a layer's forward and backward operations have one path."""
    parts = _split(op_name)
    path: list[str] = []
    transforms: set[str] = set()
    for position, part in enumerate(parts):
        wrappers, inside = _unwrapped(part)
        transforms.update(wrappers)
        is_primitive = not wrappers and position == len(parts) - 1
        is_loop_body = part == "body" and position and parts[position - 1] in ("while", "scan")
        if is_primitive or is_loop_body or (wrappers and wrappers[-1] in _COMPILING):
            continue
        scopes = [x for x in _split(inside) if not _NO_LAYER.fullmatch(x)]
        if wrappers and scopes and scopes[:1] == path[:1]:  # the gradient of a checkpoint names its scopes over again
            path.clear()
        path += scopes
    phase = "backward" if "transpose" in transforms else "forward" if "jvp" in transforms else None
    return Layer(tuple(_without_repeats(path)), "recomputed" if "rematted_computation" in parts else phase)


def called_name(caller: str, inner: str) -> str:
    """The full `op_name` of an instruction in a called function, where JAX names it relative to the call."""
    outermost = inner.partition("/")[0]
    is_full = outermost.endswith(")") and caller.partition("/")[0] == outermost and "/" in inner
    return inner if is_full or not caller else f"{'/'.join(_split(caller))}/{inner}"


def classes_called(stack: Sequence[SourceLine]) -> tuple[str, ...]:
    """For a library that opens no scopes, as Flax NNX: the layers' classes, from the user's outermost one inwards."""
    calls = [(frame, found[1]) for frame in reversed(stack) if (found := _FORWARD_METHOD.fullmatch(frame.function))]
    inside = itertools.dropwhile(lambda call: author_of(call[0].file) is not Author.USER, calls)
    names = [name for _, name in inside]
    # XLA puts the whole stack of a call that it inlines before the callee's own, so the outermost class may recur.
    start = max((position for position, name in enumerate(names) if name == names[0]), default=0)
    return tuple(_without_repeats(names[start:]))


def argument_path(name: str) -> tuple[str, ...]:
    """`state.params['dense'][0]` is `state`, `params`, `dense`, `0`."""
    return tuple("".join(groups) for groups in _KEY.findall(name)) or (name,)


@lru_cache(maxsize=1024)
def _split(op_name: str) -> Sequence[str]:
    """At each slash outside brackets. XLA joins the names of merged instructions by `;`, of which this is the first."""
    parts, start, depth = [], 0, 0
    for found in _PUNCTUATION.finditer(op_name):
        mark = found[0]
        depth = max(depth + (mark in "([{") - (mark in ")]}"), 0)
        if not depth and mark in "/;":
            parts.append(op_name[start : found.start()])
            start = found.end()
            if mark == ";":
                return parts
    return [*parts, op_name[start:]]


def _unwrapped(part: str) -> tuple[list[str], str]:
    """`transpose(jvp(Net))` is `Net` inside `transpose` and `jvp`."""
    opening = _WRAPPERS.match(part)
    wrappers = opening[0].split("(")[:-1] if opening else []
    if opening and part.endswith(")" * len(wrappers)):
        return wrappers, part[opening.end() : -len(wrappers)]
    return [], part


def _without_repeats(path: Sequence[str]) -> Iterator[str]:
    """Flax opens a scope for each method of a module that is entered: `attn/attn/attn._split_heads`."""
    previous = None
    for scope, following in itertools.zip_longest(path, path[1:]):
        module = scope.rpartition(".")[0] or scope
        if previous not in (scope, module) and not (module == following != scope):
            yield (previous := scope)
