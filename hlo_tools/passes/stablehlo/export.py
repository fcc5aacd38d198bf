"""Any module as StableHLO. What that has no form for is first rewritten, in a copy, with the same values."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from hlo_tools.analysis.devices import is_partitioned
from hlo_tools.errors import UnsupportedError
from hlo_tools.formats.stablehlo_writer import write_module
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.mixed_precision import make_converts_explicit
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Op
from hlo_tools.ir.shapes import UNBOUNDED
from hlo_tools.ir.types import PRED
from hlo_tools.ir.verifier import verify
from hlo_tools.options import Options
from hlo_tools.passes.driver import RewriteFilter, run_pipeline
from hlo_tools.passes.expand.asynchronous import SYNCHRONOUS
from hlo_tools.passes.inlining import drop_unused_computations
from hlo_tools.passes.patterns import has_static_shapes
from hlo_tools.passes.stablehlo import rewrites
from hlo_tools.passes.stablehlo.padding import pad_inside

_Test = Callable[[Instruction], bool]


def _is(*classes: type[Op]) -> _Test:
    return lambda instr: isinstance(instr.op, classes)


def _calls(*prefixes: str) -> _Test:
    return lambda instr: isinstance(instr.op, ops.CustomCall) and instr.op.custom_call_target.startswith(prefixes)


def _has_vector_of_starts(instr: Instruction) -> bool:
    return isinstance(instr.op, ops.DynamicSlice | ops.DynamicUpdateSlice) and instr.operands[-1].array.rank == 1


def _casts_pred(instr: Instruction) -> bool:
    """A pred has eight bits in HLO, and one in StableHLO."""
    return isinstance(instr.op, ops.BitcastConvert) and PRED in (instr.array.type, instr.operands[0].array.type)


def _selects_in_dilated_window(instr: Instruction) -> bool:
    return isinstance(instr.op, ops.SelectAndScatter) and any(w.lhs_dilate * w.rhs_dilate > 1 for w in instr.op.window)


def _finds_smallest(instr: Instruction) -> bool:
    return isinstance(instr.op, ops.TopK) and not instr.op.largest


def _needs_static_shapes(instr: Instruction) -> bool:
    if isinstance(instr.op, ops.Broadcast | ops.Reshape):
        return sum(instr.array.dynamic) > 1 and UNBOUNDED not in instr.array.dims
    return any(legalization.applies(instr) for legalization in _ON_STATIC_SHAPES) and not has_static_shapes(instr)


class _Legalization(NamedTuple):
    what: str  # that StableHLO lacks
    applies: _Test
    remedy: str | Callable[[Instruction, Builder], Instruction]  # a pass, or what gives an instruction's replacement


# These undo an earlier compilation. A bitcast comes first, since it needs the layouts that inlining loses.
_ON_ANY_SHAPES = (
    _Legalization("bitcast", _is(ops.Bitcast), "bitcast-decomposer"),
    _Legalization("asynchronous operations", _is(ops.AsyncStart, ops.CopyStart, *SYNCHRONOUS), "convert-async-to-sync"),
    _Legalization("calls to cuBLAS and cuDNN", _calls("__cublas", "__cudnn"), "library-call-expander"),
    _Legalization("fusion", _is(ops.Fusion), "defuser"),
    _Legalization("calls to TopK", _calls("TopK"), "topk-custom-call-rewriter"),
    _Legalization("vectors of start indices", _has_vector_of_starts, "dynamic-index-splitter"),
    _Legalization("convolution of two types", rewrites.convolves_two_types, rewrites.convolve_in_one_type),
)
_ON_STATIC_SHAPES = (
    _Legalization("topk of the smallest", _finds_smallest, "topk-decomposer"),
    _Legalization("scan", _is(ops.Scan), "scan_expander"),
    _Legalization("scaled-dot", _is(ops.ScaledDot), "scaled-dot-rewriter"),
    _Legalization("shuffle", _is(ops.Shuffle), "shuffle-expander"),
    _Legalization("stochastic-convert", _is(ops.StochasticConvert), "stochastic_convert_decomposer"),
    _Legalization("rng-get-and-update-state", _is(ops.RngGetAndUpdateState), "rng-expander"),
    _Legalization("dilated select-and-scatter", _selects_in_dilated_window, "select_and_scatter_expander"),
    _Legalization("bitcast-convert of pred", _casts_pred, "bitcast_dtypes_expander"),
    _Legalization("all-to-all of a tuple", rewrites.exchanges_tuple, rewrites.exchange_stacked),
)


def stablehlo_text(module: Module, options: Options, warn: Callable[[str], None]) -> str:
    """`warn` hears of each change of form. Raises UnsupportedError, which names an instruction that has no form."""
    verify(module)
    module = module.clone()
    drop_unused_computations(module)
    make_converts_explicit(module)
    losses = _strip(module, options)
    rewritten = _rewrite(module)
    text, lost = write_module(module)
    for fate, things in (("rewritten with the same values", rewritten), ("left out", losses + lost)):
        if things:
            warn(f"{module.name}: StableHLO lacks these, so they are {fate}: {'; '.join(things)}")
    return text


def _strip(module: Module, options: Options) -> list[str]:
    """Take out what must not be written, and list what describes an earlier compilation and is lost."""
    instructions, losses = list(module.instructions()), ["the schedule"] * module.is_scheduled
    if any(x.shape is not x.shape.without_layout() and not _keeps_layout(module, x) for x in instructions):
        losses.append("the layouts of intermediate values")
    if any(x.sharding for x in instructions) and is_partitioned(module, options):
        losses.append("the shardings of a module that is partitioned already")  # they would have it cut once more
        for instr in instructions:
            instr.sharding = None
    for instr in instructions if options.xla_dump_disable_metadata else ():
        instr.metadata = ""
    return losses


def _keeps_layout(module: Module, instr: Instruction) -> bool:
    if isinstance(instr.op, ops.Parameter) or instr is module.entry.root:
        return instr.parent is module.entry
    return isinstance(instr.op, ops.CustomCall | ops.GetTupleElement)


def _rewrite(module: Module) -> list[str]:
    """Says what it has rewritten."""
    done = [legalization.what for legalization in _ON_ANY_SHAPES if _take(legalization, module)]
    if instr := next(filter(_needs_static_shapes, module.instructions()), None):
        try:
            pad_inside(module)
        except UnsupportedError as error:
            need = f"StableHLO needs static shapes for {instr.opcode} %{instr.name}"
            raise UnsupportedError(f"{need}, but {error.message}", place=error.place or instr.place) from None
        done.append(f"{instr.opcode} with these dynamic sizes")
    rewrites.list_all_to_all_groups(module)
    return done + [legalization.what for legalization in _ON_STATIC_SHAPES if _take(legalization, module)]


def _take(legalization: _Legalization, module: Module) -> bool:
    """Whether it rewrote anything. What a pass leaves as it is, the writer refuses or takes for a custom call."""
    if not (found := list(filter(legalization.applies, module.instructions()))):
        return False
    if isinstance(legalization.remedy, str):
        run_pipeline(module, [legalization.remedy], Options(), [RewriteFilter(legalization.applies)])
    else:
        for instr in found:
            assert instr.parent is not None
            instr.parent.replace(instr, legalization.remedy(instr, Builder(instr.parent, instr)))
    return set(filter(legalization.applies, module.instructions())) != set(found)
