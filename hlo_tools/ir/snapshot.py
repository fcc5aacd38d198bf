"""A module as it was at one moment. A snapshot is much quicker to make than a clone, and it pickles.

Left to itself, `pickle` would follow each chain of operands by recursion. Text would lose the payloads of NaNs.
"""

from __future__ import annotations

import dataclasses
import io
import operator
import pickle
from collections import defaultdict
from typing import Any, NamedTuple

from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module

_ANNOTATIONS = ("sharding", "metadata", "extras", "frontend_attributes", "backend_config")
_fields = operator.attrgetter("op", "operands", "shape", "name", "control_predecessors", *_ANNOTATIONS)


class _Body(NamedTuple):
    """Its computation and instructions serve only as names."""

    computation: Computation
    header: tuple[str, str, tuple[tuple[str, str], ...]]
    instructions: list[Instruction]
    fields: list[tuple[Any, ...]]
    root: Instruction


class Snapshot:
    def __init__(self, module: Module) -> None:
        self._header = dataclasses.replace(module, listed=list(module.listed))
        self._bodies = list(map(_body, module.computations()))

    def to_bytes(self) -> bytes:
        """Only the same version of the package can read them."""
        numbers, stream = dict[object, int](), io.BytesIO()

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: object) -> tuple[bool, int] | None:
                if isinstance(value, Computation | Instruction):
                    return isinstance(value, Computation), numbers.setdefault(value, len(numbers))
                return None

        Pickler(stream, pickle.HIGHEST_PROTOCOL).dump((self._header, self._bodies))
        return stream.getvalue()


def module_from(snapshot: bytes) -> Module:
    computations = defaultdict[int, Computation](lambda: Computation(""))

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, id: tuple[bool, int]) -> Computation | int:
            return computations[id[1]] if id[0] else id[1]

    loaded: tuple[Module, list[_Body]] = Unpickler(io.BytesIO(snapshot)).load()
    module, bodies = loaded
    for body in bodies:
        _fill(body)
    return module


def _body(computation: Computation) -> _Body:
    header, order = (computation.name, computation.execution_thread, computation.extras), list(computation.post_order())
    return _Body(computation, header, order, list(map(_fields, order)), computation.root)


def _fill(body: _Body) -> None:
    computation, made = body.computation, dict[object, Instruction]()
    computation.name, computation.execution_thread, computation.extras = body.header
    for number, (op, operands, shape, name, earlier, *values) in zip(body.instructions, body.fields, strict=True):
        instr = Instruction(op, tuple(made[x] for x in operands), shape, name)
        for field, value in zip(_ANNOTATIONS, values, strict=True):
            setattr(instr, field, value)
        made[number] = computation.add(instr)
        for before in earlier:
            computation.add_control_edge(made[before], instr)
    computation.root = made[body.root]
