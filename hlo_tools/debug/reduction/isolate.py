"""Extracting one instruction from a module, as a module of its own."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

from hlo_tools.analysis.annotations import has_manual_regions, marker
from hlo_tools.analysis.call_graph import control_flow_callees
from hlo_tools.analysis.devices import communicates, is_partitioned
from hlo_tools.analysis.fingerprint import op_key
from hlo_tools.errors import HloError, nearest_hint
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import Array
from hlo_tools.options import Options
from hlo_tools.platforms.registry import find

if TYPE_CHECKING:
    from hlo_tools.debug.execution.case import Case

_DEFAULTS = Options()
# The later steps of an asynchronous operation, which mean nothing without the step before.
_CONTINUATIONS = (
    ops.AsyncUpdate,
    ops.AsyncDone,
    ops.CopyDone,
    ops.AllReduceDone,
    ops.AllGatherDone,
    ops.CollectivePermuteDone,
)


def find_instructions(modules: Sequence[Module], name: str) -> list[tuple[Module, Instruction]]:
    """The instruction of that name in each module that has one. The entry's comes before that of any callee."""
    name = name.removeprefix("%")
    tables = [{instr.name: instr for instr in (*module.instructions(), *module.entry)} for module in modules]
    found = [(module, table[name]) for module, table in zip(modules, tables, strict=True) if name in table]
    if not found:
        subject = f"module {modules[0].name} has no" if len(modules) == 1 else "no module has an"
        raise HloError(f"{subject} instruction {name!r}", hint=nearest_hint(name, set().union(*tables)))
    return found


def isolate(module: Module, instr: Instruction, height: int = 0, options: Options = _DEFAULTS) -> Module:
    """A module that runs `instr` and `height` levels of its operands; with -1, all of them. The rest are parameters."""
    return _isolate(module, instr, height, is_partitioned(module, options))[0]


def isolate_with_values(
    case: Case, instr: Instruction, height: int = 0, execution: int = 1, options: Options = _DEFAULTS
) -> Case:
    """Like `isolate`, with the values that the parameters stand for when `instr` runs for the given time, from 1."""
    from hlo_tools.debug.execution.case import Case
    from hlo_tools.debug.execution.devices import Devices
    from hlo_tools.interpreter.rules import flatten

    alone, sources = _isolate(case.module, instr, height, is_partitioned(case.module, options))
    # An instruction of the entry runs once, so it need not be interpreted to learn whether it runs.
    wanted = sources if instr.parent is case.module.entry and execution == 1 else [*sources, instr]
    devices = Devices.of(case.module, options)
    arguments = devices.stacked([_checked(case.module, own) for own in devices.lists(case.arguments)])
    found = Case.of(case.module, arguments, options).values_by_device(wanted, execution)
    if min(map(len, found)) < len(set(wanted)):
        raise HloError(
            f"%{instr.name} " + ("has no values here" if execution == 1 else f"runs fewer than {execution} times"),
            place=instr.place,
            hint="it is unused, in a branch or loop that is not entered, or in a callee on scalars such as a reducer"
            if execution == 1
            else None,
        )
    takers = Devices.of(alone, options) if devices.running != devices.grid else devices  # it may have left its region
    lists = [flatten(tuple(values[x] for x in sources)) for values in takers.owners(found)]
    return Case(alone, takers.stacked(lists), takers.grid, takers.identities)


def _checked(module: Module, arguments: list[Array]) -> list[Array]:
    """The arguments, if they fit the parameters: a module that only returns them checks them as any run does."""
    b = Builder(Computation("identity"))
    entry = b.finish(b.tuple_of([b.parameter(x.shape, x.name) for x in module.entry.parameters]))
    return find("interpreter").compile(Module(module.name, entry), Options()).run(arguments)


def _isolate(module: Module, instr: Instruction, height: int, is_local: bool) -> tuple[Module, list[Instruction]]:
    """The new module, and the instruction that each of its parameters stands for.

    The name of its entry tells if it is a program for each partition.
    """
    b, sources = Builder(Computation("entry_computation" + "_spmd" * is_local)), []

    def parameter(source: Instruction) -> Instruction:
        sources.append(source)
        new = b.parameter(source.shape, source.name)
        new.sharding = source.sharding if module.num_partitions > 1 and not is_local else None
        return new

    if isinstance(instr.op, ops.Parameter):
        entry = b.finish(parameter(instr))
    elif height == 0 and not isinstance(instr.op, _CONTINUATIONS):
        # As in XLA, each operand slot has its own parameter, even a repeated one.
        entry = b.finish(b.computation.add(instr.copy(map(parameter, instr.operands))))
    else:
        kept, copies = _within(instr, height), dict[Instruction, Instruction]()
        for old in post_order([instr], lambda x: x.operands if x in kept else ()):
            if old in kept or isinstance(old.op, ops.Constant):
                copies[old] = b.computation.add(old.copy([copies[x] for x in old.operands]))
            else:
                copies[old] = parameter(old)
        entry = b.finish(copies[instr])
    alone = Module(
        instr.name,
        entry,
        replica_count=module.replica_count,
        num_partitions=module.num_partitions,
        extras=tuple(pair for pair in module.extras if "xla.sdy.meshes" in pair[1]),
        stack_frames=module.stack_frames,
    ).clone()  # so that it shares no callee with the original
    if not is_local and has_manual_regions(module) and communicates(alone) and not has_manual_regions(alone):
        _make_local(alone)
    alone.name_uniquely()
    return alone, sources


def _make_local(module: Module) -> None:
    """What was extracted from a manual region is a program for each partition, where shardings mean nothing."""
    module.entry.name += "_spmd"
    for computation in module.computations():
        for instr in list(computation):
            instr.sharding = None
            if marker(instr):
                computation.replace(instr, instr.operands[0])


def _within(instr: Instruction, height: int) -> set[Instruction]:
    """What `instr` is computed from in at most `height` steps, less the parameters."""
    kept = _with_starts([instr])
    level = set(kept)
    while level and height:
        level = _with_starts([x for user in level for x in user.operands if not isinstance(x.op, ops.Parameter)]) - kept
        kept |= level
        height -= 1
    return kept


def _with_starts(steps: list[Instruction]) -> set[Instruction]:
    return set(post_order(steps, lambda x: x.operands[:1] if isinstance(x.op, _CONTINUATIONS) else ()))


def isolate_each(module: Module, options: Options = _DEFAULTS) -> Iterator[Module]:
    """A module for each different instruction that computes something, in the entry and under its control flow."""
    seen, is_local = set(), is_partitioned(module, options)
    fingerprints: dict[Computation, Hashable] = {}
    for computation in post_order([module.entry], control_flow_callees):
        for instr in computation.post_order():
            if isinstance(instr.op, ops.Parameter | ops.Constant | ops.Tuple | ops.GetTupleElement):
                continue
            key = (op_key(instr, fingerprints), instr.shape, tuple(operand.shape for operand in instr.operands))
            if key not in seen:
                seen.add(key)
                yield _isolate(module, instr, 0, is_local)[0]
