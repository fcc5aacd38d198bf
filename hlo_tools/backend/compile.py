"""A compilation, from top to bottom. It is the same for every compiled platform."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from hlo_tools.analysis.accesses import element_cost
from hlo_tools.analysis.fingerprint import op_key
from hlo_tools.analysis.fusions import is_hero, runs_on_host
from hlo_tools.analysis.liveness import roles
from hlo_tools.backend.buffers.assignment import BufferAssignment
from hlo_tools.backend.emit.kernel import NamedKernel
from hlo_tools.backend.interface import Backend, MergedLaunch, Unit
from hlo_tools.backend.schedules import Schedule, ScheduleError, check_names
from hlo_tools.backend.steps import StepTable
from hlo_tools.backend.tight_loops import emit_tight_loops, find_tight_loops, inner_instructions, tight_loop_workspaces
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.sizes import round_up
from hlo_tools.runtime.program import ALIGNMENT, Code, Program

Kernels = Mapping[Instruction, NamedKernel]
_HERO_SIZE = 200  # in simple operations


def compile_module(
    module: Module,
    backend: Backend[Code],
    run_passes: Callable[[Module], Module],
    schedules: Mapping[str, Schedule] | Callable[[Module], Mapping[str, Schedule]],
    *,
    profiled: bool = False,
) -> Program[Code]:
    """`run_passes` applies the table in `passes/pipelines.py`. `schedules` overrides choices, by the fusion's name."""
    # The assembler compiles on other threads: first the runtime, then each function as soon as it has been emitted.
    with backend.assembler() as assembler:
        # 1. Optimise. What is left is fusions, copies, control flow and host calls, in the order in which they run.
        module = run_passes(module)
        schedules = schedules(module) if callable(schedules) else schedules
        _check_host_calls(module)
        tight = find_tight_loops(module) if backend.has_tight_loops else []
        # 2. Choose a schedule for each distinct fusion, and 3. apply it, which gives loop IR.
        held: list[Unit] = []  # until it is known which are still launched by themselves
        submit = held.append if backend.merges_launches else assembler.add
        kernels = emit_kernels(module, backend, schedules, tight, submit, largest_first=backend.assembles_early)
        # 4. Assign buffers. This comes after the kernels, since each says how much workspace it needs.
        buffers = assign_buffers(module, backend, kernels, tight)
        # 5. Wrap each loop of tiny kernels in one function, or merge launches. Both need to know the buffers.
        loops = emit_tight_loops(tight, kernels, buffers, backend.target, assembler.add)
        merged = merge_launches(module, backend, kernels, buffers, held, assembler.add)
        # 6. Flatten the control flow into a list of steps.
        table = StepTable(module.entry, buffers, kernels, loops, merged, profiled=profiled)
        # 7. Wait for the machine code.
        code = assembler.finish()
    results, split = module.entry.root.shape.arrays(), module.partitioning
    return Program(
        name=module.name,
        code=code,
        steps=table.steps,
        table=table.slots,
        slot_bytes=table.slot_bytes,
        written_slots=table.written_slots,
        host_calls=table.host_calls,
        constants=table.constants,
        argument_bytes=[buffer.nbytes for buffer in buffers.arguments],
        results=results,
        donations=[buffers.donations.get(number) for number in range(len(results))],
        arena_bytes=buffers.arena_bytes,
        scratch_bytes=scratch_bytes(kernels),
        timed=table.timed,
        shardings=[str(x) for x in (*split.parameters, split.result)] if split else [],
        remarks=module.remarks,
    )


def emit_kernels(
    module: Module,
    backend: Backend[Any],
    schedules: Mapping[str, Schedule],
    tight: Iterable[Instruction],
    submit: Callable[[Unit], None],
    *,
    largest_first: bool = False,
) -> Kernels:
    """The kernel of each fusion. Equal fusions share one. Those inside the `tight` loops are submitted with them."""
    inlined = {instr for loop in tight for instr in inner_instructions(loop)}
    kernels: dict[Instruction, NamedKernel] = {}
    groups = _equal_fusions(module, schedules)
    ordered = sorted(enumerate(groups), key=lambda x: -_code_size(x[1][0]) if largest_first else 0)
    for number, fusions in ordered:
        fusion = fusions[0]
        schedule = schedules.get(fusion.name) or backend.choose_schedule(fusion)
        try:
            kernel = backend.emit_kernel(fusion, schedule)
        except ScheduleError as error:
            raise ScheduleError(f"the schedule of %{fusion.name} does not suit it: {error.message}") from None
        named = NamedKernel(f"kernel{number}", kernel, schedule)
        kernels |= dict.fromkeys(fusions, named)
        if users := [x for x in fusions if x not in inlined]:
            for name, phase in named.phases:
                unit = Unit(name, phase, users, kernel.workspace_bytes, kernel.scratch_bytes, kernel.routines)
                is_last = not inlined and number == ordered[-1][0] and phase is kernel.phases[-1]
                submit(unit._replace(is_last=is_last))
    return {fusion: kernels[fusion] for fusions in groups for fusion in fusions}


def _code_size(fusion: Instruction[ops.Fusion]) -> float:
    """A rough guess."""
    return sum(_HERO_SIZE if is_hero(x) else element_cost(x) for x in fusion.op.calls)


def assign_buffers(
    module: Module, backend: Backend[Any], kernels: Kernels, tight: Iterable[Instruction] = ()
) -> BufferAssignment:
    workspaces = {fusion: x.kernel.workspace_bytes for fusion, x in kernels.items()} | tight_loop_workspaces(tight)
    buffers = BufferAssignment(module, workspaces, backend.alignment)
    distinct = {x.name: x.kernel for x in kernels.values()}
    data = {name: kernel.constant_bytes for name, kernel in distinct.items() if kernel.constants}
    buffers.add_kernel_constants({fusion: data[x.name] for fusion, x in kernels.items() if x.name in data})
    return buffers


def merge_launches(
    module: Module,
    backend: Backend[Any],
    kernels: Kernels,
    buffers: BufferAssignment,
    held: Sequence[Unit],
    submit: Callable[[Unit], None],
) -> Sequence[MergedLaunch]:
    """It submits the merged launches, and those of the `held` units that are still needed."""
    if not backend.merges_launches:
        return ()
    merged = backend.merge_launches(module.entry, kernels, buffers)
    groups = [[x for member in launch.members for x in _with_inner_instructions(member)] for launch in merged]
    buffers.run_together(groups)
    inlined = {instr for group in groups for instr in group}
    for unit in held:
        if users := [x for x in unit.users if x not in inlined]:
            submit(unit._replace(users=users))
    for unit in {launch.unit.name: launch.unit for launch in merged}.values():
        submit(unit)
    return merged


def _with_inner_instructions(instr: Instruction) -> list[Instruction]:
    return [instr, *(inner_instructions(instr) if isinstance(instr.op, ops.While | ops.Conditional) else ())]


def scratch_bytes(kernels: Kernels) -> int:
    """For each thread."""
    return round_up(max((x.kernel.scratch_bytes for x in kernels.values()), default=0), ALIGNMENT)


def _check_host_calls(module: Module) -> None:
    """Report an operation that cannot run, before any time is spent on kernels."""
    for computation in roles(module):
        for instr in filter(runs_on_host, computation):
            from hlo_tools.runtime.host.functions import HostFunction

            HostFunction(instr)


def _equal_fusions(module: Module, schedules: Mapping[str, Schedule]) -> list[list[Instruction[ops.Fusion]]]:
    known: dict[Computation, Hashable] = {}
    groups: dict[Hashable, list[Instruction[ops.Fusion]]] = {}
    for computation in roles(module):
        for instr in computation:
            if isinstance(instr.op, ops.Fusion):
                key = op_key(instr, known), instr.backend_config, schedules.get(instr.name)
                groups.setdefault(key, []).append(instr)
    check_names(schedules, [fusion.name for fusions in groups.values() for fusion in fusions])
    return list(groups.values())
