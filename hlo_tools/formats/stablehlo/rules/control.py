"""Calls, loops and branches. An HLO computation sees nothing outside it, so captured values become operands."""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.errors import HloError
from hlo_tools.formats.stablehlo.annotations import frontend_attributes_of
from hlo_tools.formats.stablehlo.functions import specialised_callee
from hlo_tools.formats.stablehlo.site import Body, Site, Value, reads
from hlo_tools.formats.stablehlo.size_arithmetic import may_hold_sizes, size_constant
from hlo_tools.formats.stablehlo.syntax import Dictionary, Region, value_name
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.types import PRED


@reads("func.call")
def call(site: Site) -> Instruction | list[Instruction]:
    body, operands = specialised_callee(site, site.attributes.string("callee"))
    instr = site.become(ops.Call(body.computation), operands)
    if not site.context.refines or not any(map(may_hold_sizes, site.shapes)):
        return instr
    constants = list(map(size_constant, site.context.results_of(body)))  # the callee may compute sizes
    if not any(constants):
        return instr
    results = [instr] if len(site.shapes) == 1 else site.elements(instr)
    return [site.literal(constant) if constant else x for x, constant in zip(results, constants, strict=False)]


@reads("composite")
def composite(site: Site) -> Instruction:
    attributes = site.attributes
    body, operands = specialised_callee(site, attributes.string("decomposition"))
    # With fewer operands it is no longer the operation that its name promises.
    instr = site.become(ops.Call(body.computation, is_composite=operands == site.operands), operands)
    if operands != site.operands:
        return instr
    entries = {
        "composite.attributes": attributes.of_kind("composite_attributes", Dictionary, "in braces", Dictionary()).text,
        "composite.name": attributes.string("name"),
        "composite.version": attributes.integer("version", 0),
    }
    instr.frontend_attributes = frontend_attributes_of(entries)
    return instr


def region_body(site: Site, name: str, operands: Sequence[Instruction]) -> tuple[Body, list[Instruction]]:
    """The operation's only region as a computation, and all that is to be passed to it."""
    (region,) = site.regions(1)
    b, captured = Builder(Computation(name)), site.captured(region)
    passed = [*operands, *(value.instr for value in captured.values())]
    return site.open(region, b, [b.parameter(x.shape.without_layout()) for x in passed], captured), passed


def pass_sizes(site: Site, body: Body, operands: Sequence[Instruction]) -> None:
    """Let a region see the constants that it gets whole."""
    for n, (x, parameter) in enumerate(zip(operands, body.computation.parameters, strict=False)):
        if site.context.refines and x.shape is parameter.shape and (constant := size_constant(x)):
            body.fix(n, constant)


def called(site: Site, name: str, operands: Sequence[Instruction]) -> Instruction:
    body, passed = region_body(site, name, operands)
    pass_sizes(site, body, operands)
    return site.become(ops.Call(body.computation), passed)


@reads("async_start")
def async_start(site: Site) -> Instruction:
    """Running it at once is one of the orders that it allows, so a future is just its value."""
    return called(site, "async_body", site.operands if site.regions(1)[0].arguments else [])


def forward(site: Site) -> Instruction:
    if len(site.operands) != 1:
        raise HloError(f"it takes 1 operand, but has {len(site.operands)}")
    return site.operands[0]


reads("async_done")(forward)


def _on_tuple(
    site: Site, name: str, region: Region, state: Instruction, captured: dict[str, Value]
) -> tuple[Body, list[Instruction]]:
    """A computation that takes the region's inputs as one tuple, and those inputs."""
    b = Builder(Computation(name))
    parameter = b.parameter(state.shape)
    inputs = [b.element(parameter, n) for n in range(len(state.operands))]
    return site.open(region, b, inputs, captured), inputs


@reads("while")
def while_loop(site: Site) -> list[Instruction]:
    regions, count = site.regions(2), len(site.operands)
    captured = site.captured(*regions)
    state = site.tuple_of([*site.operands, *(value.instr for value in captured.values())])
    condition, _ = _on_tuple(site, "while_cond", regions[0], state, captured)
    body, inputs = _on_tuple(site, "while_body", regions[1], state, captured)
    invariants = _invariant_sizes(site, regions[1])
    for part in (condition, body):
        for n, literal in invariants.items():
            part.fix(n, literal)
    body.finish = lambda b, results: b.tuple_of([*results, *inputs[count:]])
    loop = site.emit(ops.While(condition.computation, body.computation), state, shape=state.shape)
    loop.frontend_attributes = frontend_attributes_of(site.attributes.struct("mhlo.frontend_attributes").values)
    return [site.operands[n] if n in invariants else site.element(loop, n) for n in range(count)]


def _invariant_sizes(site: Site, body: Region) -> dict[int, Literal]:
    """The constants that a loop carries unchanged, by position. They may be sizes that its regions need."""
    if not site.context.refines or not body.body:
        return {}
    carried = enumerate(zip(site.operands, body.arguments, body.body[-1].operands, strict=False))
    kept = {
        n: size_constant(x) for n, (x, argument, result) in carried if value_name(argument.name) == value_name(result)
    }
    return {n: literal for n, literal in kept.items() if literal}


@reads("if", "case")
def conditional(site: Site) -> Instruction | list[Instruction]:
    regions, (selector, *passed) = site.operation.regions, site.operands or site.arrays(1)
    if not regions or len(passed) not in (0, len(regions)):
        raise HloError("it takes a region for each branch, and one operand that chooses among them")
    inputs = [passed[n : n + 1] for n in range(len(regions))]  # until 2022, MHLO passed each branch a value
    if site.context.refines and (constant := size_constant(selector)) and not selector.array.rank:
        # The other branches may be for other platforms, or make no sense at these sizes.
        index = int(constant.values()) ^ (selector.array.type is PRED)
        index = index if 0 <= index < len(regions) else -1
        return site.inlined(regions[index], inputs[index])
    operands, branches = [selector], []
    for region, own in zip(regions, inputs, strict=True):
        captured = site.captured(region)
        operands.append(site.tuple_of([*own, *(value.instr for value in captured.values())]))
        branches.append(_on_tuple(site, "branch", region, operands[-1], captured)[0].computation)
    return site.become(ops.Conditional(tuple(branches)), operands)
