"""Where in the user's program an instruction comes from: its line, its layer, or the argument that it copies.

A frame is judged by its path alone. It is not the user's under `site-packages`, `dist-packages` or Python's own
library, or in a checkout of a framework such as JAX or Flax. If no frame is the user's, the innermost library's is
shown.

- An instruction of an inner `jit` with no frame of the user's is charged to the call.
- A copy, a tuple's element, loop state or the result of a call is charged to what computed the values.
- Any other that XLA made and gave no line is charged to the nearest instruction that it feeds, or else that feeds it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property, reduce
from typing import NamedTuple

from hlo_tools.analysis.cost import Cost, Costs
from hlo_tools.analysis.layers import Layer, called_name, classes_called, layer_of
from hlo_tools.analysis.lineage import Array, Lineage
from hlo_tools.ir import ops
from hlo_tools.ir.authorship import author_of
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.sources import SourceLine, call_stack, metadata_of, user_frame

_MOST_CALLERS = 64  # nested; the outer ones of a deeper chain add nothing to a name
_PLACE_FIELDS = ("stack_frame_id", "source_file", "source_line")
_HOLDERS = (ops.Call, ops.While, ops.Conditional, ops.Tuple, ops.GetTupleElement, ops.OptBarrier)


class Provenance(NamedTuple):
    witness: Instruction  # whose metadata gives the line
    line: SourceLine | None
    layer: Layer
    argument: str | None = None  # the name of the module's parameter that it is, or is a copy of
    is_guess: bool = False  # the line is a neighbour's, since the compiler made it and gave it none

    @property
    def text(self) -> str | None:
        return str(self.line) if self.line else None


class _Metadata(NamedTuple):
    op_name: str
    line: SourceLine | None
    classes: tuple[str, ...]


class _Context(NamedTuple):
    """What an instruction has from those that call its computation."""

    call_name: str = ""
    op_name: str = ""
    witness: Instruction | None = None
    line: SourceLine | None = None


class Origins:
    """It remembers what it finds, so the module must not change while this is in use."""

    def __init__(self, module: Module, costs: Costs | None = None) -> None:
        self._module, self._costs, self._lineage = module, costs or Costs(), Lineage(module)
        self._metadata = {"": _Metadata("", None, ())}
        self._places: dict[object, tuple[SourceLine | None, tuple[str, ...]]] = {}
        self._parts: dict[Instruction, list[Instruction]] = {}
        self._neighbours: dict[Instruction, Instruction | None] = {}
        self._caller_lines: dict[object, set[SourceLine | None]] = {}
        self._contexts: dict[object, _Context] = {}
        self._layer_of = cache(layer_of)

    def of(self, instr: Instruction) -> SourceLine | None:
        """The user's own line, as every report shows it."""
        return self.provenance(instr).line

    def text(self, instr: Instruction) -> str | None:
        return self.provenance(instr).text

    def stack(self, instr: Instruction) -> list[SourceLine]:
        """The call stack which that line is a frame of, innermost first."""
        return call_stack(self._module, self.witness(instr))

    def witness(self, instr: Instruction) -> Instruction:
        """The instruction whose metadata speaks for this one: for a fusion, its part with the most arithmetic."""
        return self.provenance(instr).witness

    def label(self, parameter: Instruction) -> str | None:
        """A parameter has no line. JAX notes which part of the arguments it is, such as `params['dense']`."""
        found = self.provenance(parameter)
        return found.argument or found.text

    def kind(self, instr: Instruction) -> str:
        """The opcode, and what it stands for where that alone says little: `fusion:dot`, `custom-call:TopK`."""
        op = instr.op
        if isinstance(op, ops.Fusion) and (parts := self._heaviest_first(instr)):
            return f"fusion:{parts[0].op.opcode}"
        return f"custom-call:{op.custom_call_target}" if isinstance(op, ops.CustomCall) else op.opcode

    def provenance(self, instr: Instruction, leaf: int | None = None, calls: Sequence[Instruction] = ()) -> Provenance:
        """Of the instruction, or of one array of its result, which a loop or a call has from somewhere inside.

        `calls` lead to the instruction. A function that has several callers is otherwise taken at its first.
        """
        made = Array(instr)
        if leaf is not None or not self._is_known(instr):
            made = self._lineage.maker(Array(instr, leaf or 0), self._is_known_maker)
        argument, calls = self._argument(made.instr), (*calls, *made.calls)
        if argument and made.instr is instr and isinstance(instr.op, ops.Parameter):
            return Provenance(instr, self._read(instr).line, Layer(), argument)
        part = self._telling_part(instr if argument else made.instr)
        own = self._in_context(part, calls)
        if argument:
            own = own._replace(layer=Layer(), argument=argument)
        is_described = self._is_known(part) or (own.line and self._read(part).op_name)
        if is_described or not (neighbour := self._neighbour(instr if argument else made.instr)):
            return own
        near = self._in_context(self._telling_part(neighbour), calls)
        has_layer = self._read(part).op_name and not argument
        return near._replace(layer=own.layer if has_layer else near.layer, argument=argument, is_guess=True)

    def _in_context(self, instr: Instruction, calls: tuple[Instruction, ...]) -> Provenance:
        if (key := (instr.parent, calls)) not in self._contexts:
            self._contexts[key] = reduce(self._entered, reversed(self._callers_of(instr, calls)), _Context())
        _, op_name, witness, line = self._entered(self._contexts[key], instr)
        layer, witness = self._layer_of(op_name), witness or instr
        return Provenance(witness, line, layer if layer.path else Layer(self._read(witness).classes, layer.phase))

    def _entered(self, outer: _Context, instr: Instruction) -> _Context:
        """JAX gives an inner `jit` names relative to its call, and often no frames but those of a library."""
        op_name, line, _ = self._read(instr)
        op_name = called_name(outer.call_name, op_name) if op_name else outer.op_name
        call_name = op_name if isinstance(instr.op, ops.Call) else outer.call_name  # a loop's body has its name already
        if outer.line and (
            not line or author_of(outer.line.file) < author_of(line.file) or self._is_stale(instr, line)
        ):
            return _Context(call_name, op_name, outer.witness, outer.line)
        return _Context(call_name, op_name, instr if line else None, line)

    def _callers_of(self, instr: Instruction, calls: Sequence[Instruction]) -> list[Instruction]:
        """Innermost first. A fusion only groups its parts, so it is passed over."""
        chain: list[Instruction] = []
        while instr.parent is not self._module.entry and len(chain) < _MOST_CALLERS:
            if not (callers := self._lineage.callers.get(instr.parent)):
                break
            instr = next((x for x in reversed(calls) if instr.parent in x.op.callees), callers[0])
            chain += [] if isinstance(instr.op, ops.Fusion) else [instr]
        return chain

    def _is_stale(self, instr: Instruction, line: SourceLine) -> bool:
        """JAX traces a library's function once, so that its frames lead to just one of the lines that call it."""
        if (computation := instr.parent) not in self._caller_lines:
            callers = self._lineage.callers.get(computation, ())
            self._caller_lines[computation] = {self._read(x).line for x in callers if isinstance(x.op, ops.Call)}
        return line in self._caller_lines[computation]

    def _neighbour(self, instr: Instruction) -> Instruction | None:
        if instr not in self._neighbours and (self._has_lines or self._has_names):
            self._neighbours[instr] = self._lineage.nearest(instr, self._is_known)
        return self._neighbours.get(instr)

    def _argument(self, instr: Instruction) -> str | None:
        """XLA gives the copies that it makes of a parameter the parameter's `op_name`."""
        if instr.parent is not self._module.entry:  # in an inner `jit`, an operation's name may be as bare: `max`
            return None
        op_name, line, _ = self._read(self._telling_part(instr))
        if isinstance(instr.op, ops.Parameter):
            return op_name or instr.name
        return op_name if op_name in self._argument_names and not line else None

    def _is_known(self, instr: Instruction) -> bool:
        """Whether it has a line of its own, or in a module with no lines at all, the name of an operation."""
        if isinstance(instr.op, ops.Parameter):
            return False
        op_name, line, _ = self._read(self._telling_part(instr))
        return bool(line or (op_name and not self._has_lines and op_name not in self._argument_names))

    def _is_known_maker(self, instr: Instruction) -> bool:
        return not isinstance(instr.op, _HOLDERS) and self._is_known(instr)

    def _telling_part(self, instr: Instruction) -> Instruction:
        """A fusion stands for many lines. The one to show is that of its part with the most arithmetic."""
        if not isinstance(instr.op, ops.Fusion):
            return instr
        return next(filter(self._is_known, map(self._telling_part, self._heaviest_first(instr))), instr)

    def _read(self, instr: Instruction) -> _Metadata:
        if instr.metadata not in self._metadata:
            fields = metadata_of(instr)
            if (place := tuple(map(fields.get, _PLACE_FIELDS))) not in self._places:
                stack = call_stack(self._module, instr)
                self._places[place] = user_frame(stack), classes_called(stack)
            self._metadata[instr.metadata] = _Metadata(fields.get("op_name", ""), *self._places[place])
        return self._metadata[instr.metadata]

    @cached_property
    def _argument_names(self) -> set[str]:
        return {self._read(x).op_name for x in self._module.entry.parameters} - {""}

    @cached_property
    def _has_lines(self) -> bool:
        return any(self._read(x).line for x in self._module.instructions())

    @cached_property
    def _has_names(self) -> bool:
        return any(self._read(x).op_name for x in self._module.instructions())

    def _heaviest_first(self, fusion: Instruction[ops.Fusion]) -> list[Instruction]:
        """Among equals, the last comes first."""
        if fusion not in self._parts:
            parts = [x for x in fusion.op.calls if not isinstance(x.op, ops.Parameter | ops.Tuple)]
            self._parts[fusion] = sorted(parts, key=lambda x: work(self._costs.of(x)))[::-1]
        return self._parts[fusion]


def work(cost: Cost) -> int:
    return cost.flops + 10 * cost.transcendentals  # roughly the length of a polynomial
