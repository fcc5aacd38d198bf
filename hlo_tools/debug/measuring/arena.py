"""The memory that cpu or cuda allocates for a module, in the terms of `analysis.memory`."""

from __future__ import annotations

import re

from hlo_tools.analysis.dataflow import HloValue
from hlo_tools.analysis.memory import Peak, Span, live_bytes
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.options import Options

PLATFORMS = ("cpu", "cuda", "cuda-sim")  # those whose buffers we assign
_FUSION_NAMES = re.compile(r"(.+)_fusion(?:\.\d+)? fused_\1(?:\.\d+)?")


def looks_compiled_here(module: Module) -> bool:
    """Whether it is scheduled, and has fusions that are all named as our fusion pass names them."""
    fusions = [x for x in module.instructions() if isinstance(x.op, ops.Fusion)] if module.is_scheduled else []
    return bool(fusions) and all(_FUSION_NAMES.fullmatch(f"{x.name} {x.op.calls.name}") for x in fusions)


class ArenaUse:
    """For a module after that platform's pipeline. Arguments and results are live for the whole run."""

    def __init__(self, module: Module, options: Options, platform: str = "cpu") -> None:
        from hlo_tools.backend.buffers.assignment import BufferKind
        from hlo_tools.platforms.compiled import Compiler
        from hlo_tools.platforms.registry import find

        compiler = find(platform).compile
        assert isinstance(compiler, Compiler)
        lowered = compiler.lower(module, options)
        buffers, self.scratch_bytes = lowered.buffers, lowered.scratch_bytes
        self._buffers = buffers
        spans = self._spans = buffers.spans
        self.arena_bytes = buffers.arena_bytes
        entry, end = buffers.liveness[module.entry], max(last for _, last in spans.values())
        constants = [x.values[0] for x in dict.fromkeys(buffers.buffers.values()) if x.kind is BufferKind.CONSTANT]
        results = [value for number, value in enumerate(entry.results) if number not in buffers.donations]
        self._fixed = [
            Span(value.instr, value.shape, kind, value.nbytes, 0, end, value.leaf)
            for kind, values in (("argument", entry.parameters), ("result", results), ("constant", constants))
            for value in values
        ]
        blocks = [Span(module.entry.root, None, "", x.nbytes, *times) for x, times in buffers.lifetimes.items()]
        self._live = live_bytes(self._fixed + blocks, end + 1)
        self.curve = {x: max(self._live[spans[x][0] : spans[x][1] + 1]) for x in entry.order}
        self.peak_bytes = sum(span.nbytes for span in self._fixed) + self.arena_bytes

    def peak(self) -> Peak:
        buffers, time = self._buffers, self._live.index(max(self._live))
        running = [instr for instr, (first, last) in self._spans.items() if first <= time <= last]
        owners = {buffer: instr for instr, buffer in buffers.workspaces.items()}
        live = list(self._fixed)
        for buffer, (first, last) in buffers.lifetimes.items():
            if first <= time <= last and buffer in owners:
                live.append(Span(owners[buffer], None, "workspace", buffer.nbytes, first, last))
            elif first <= time <= last:
                value = self._content(buffer.values, time)
                live.append(Span(value.instr, value.shape, "temporary", buffer.nbytes, first, last, value.leaf))
        return Peak(sorted(running, key=self._start), live)

    def _content(self, values: list[HloValue], time: int) -> HloValue:
        """Of the values that follow one another in a buffer, the last to be written by then."""
        written = [value for value in values if value.is_computed and self._start(value.instr) <= time]
        return max(written or values, key=lambda value: self._start(value.instr))

    def _start(self, instr: Instruction) -> int:
        return self._spans[instr][0]
