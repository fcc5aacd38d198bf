"""Any module as StableHLO. What that has no form for is first rewritten, in a copy, with the same values."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from hlo_tools.analysis.devices import grid_of, is_partitioned
from hlo_tools.formats.stablehlo_writer import write_module
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import ReplicaGroups
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.mixed_precision import make_converts_explicit
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Op
from hlo_tools.ir.types import PRED
from hlo_tools.ir.verifier import verify
from hlo_tools.options import Options
from hlo_tools.passes.driver import Observer, run_pipeline
from hlo_tools.passes.expand.asynchronous import SYNCHRONOUS
from hlo_tools.passes.inlining import drop_unused_computations
from hlo_tools.passes.shorthands import stack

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


class _Expansion(NamedTuple):
    what: str  # that StableHLO lacks
    pass_name: str
    applies: _Test


# In order: a bitcast needs the layouts that inlining loses, and later passes make what only still later ones remove.
_EXPANSIONS = (
    _Expansion("bitcast", "bitcast-decomposer", _is(ops.Bitcast)),
    _Expansion("asynchronous operations", "convert-async-to-sync", _is(ops.AsyncStart, ops.CopyStart, *SYNCHRONOUS)),
    _Expansion("calls to cuBLAS and cuDNN", "library-call-expander", _calls("__cublas", "__cudnn")),
    _Expansion("fusion", "defuser", _is(ops.Fusion)),
    _Expansion("TopK calls", "topk-custom-call-rewriter", _calls("TopK")),
    _Expansion("topk of the smallest", "topk-decomposer", lambda x: isinstance(x.op, ops.TopK) and not x.op.largest),
    _Expansion("scan", "scan_expander", _is(ops.Scan)),
    _Expansion("scaled-dot", "scaled-dot-rewriter", _is(ops.ScaledDot)),
    _Expansion("shuffle", "shuffle-expander", _is(ops.Shuffle)),
    _Expansion("stochastic-convert", "stochastic_convert_decomposer", _is(ops.StochasticConvert)),
    _Expansion("rng-get-and-update-state", "rng-expander", _is(ops.RngGetAndUpdateState)),
    _Expansion("dilated select-and-scatter", "select_and_scatter_expander", _selects_in_dilated_window),
    _Expansion("vectors of start indices", "dynamic-index-splitter", _has_vector_of_starts),
    _Expansion("bitcast-convert of pred", "bitcast_dtypes_expander", _casts_pred),
)


class _Only(Observer):
    """Keeps a pass away from the instructions that StableHLO can express."""

    def __init__(self, applies: _Test) -> None:
        self._applies = applies

    def before_rewrite(self, rule: str, instr: Instruction) -> bool:
        return self._applies(instr)


def stablehlo_text(module: Module, options: Options, warn: Callable[[str], None]) -> str:
    """`warn` hears of each change of form. Raises UnsupportedError, which names an instruction that has no form."""
    verify(module)
    module = module.clone()
    drop_unused_computations(module)
    make_converts_explicit(module)
    losses = _strip(module, options)
    rewritten = [*_expand(module), *_legalize_all_to_alls(module)]
    text, lost = write_module(module)
    if rewritten:
        warn(f"{module.name}: rewritten with the same values, since StableHLO lacks them: {', '.join(rewritten)}")
    if losses := losses + lost:
        warn(f"{module.name}: left out, since StableHLO has no place for them: {', '.join(losses)}")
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


def _expand(module: Module) -> list[str]:
    done = []
    for what, pass_name, applies in _EXPANSIONS:
        if any(map(applies, module.instructions())):
            run_pipeline(module, [pass_name], Options(), [_Only(applies)])
            done.append(f"{what} ({pass_name})")
    return done


def _legalize_all_to_alls(module: Module) -> list[str]:
    """StableHLO's all-to-all cuts one array, and must say into how many pieces."""
    found = [instr for instr in module.instructions() if isinstance(instr.op, ops.AllToAll)]
    of_tuples, grid = [instr for instr in found if not instr.op.dimensions], grid_of(module) if found else None
    for instr in found:
        if not instr.op.replica_groups.groups:
            assert grid and instr.parent
            count = grid.replicas if instr.op.channel_id is None else grid.partitions
            instr.parent.update(instr, op=instr.op.replace(replica_groups=ReplicaGroups((tuple(range(count)),))))
    for instr in of_tuples:
        _exchange_stacked(instr)
    return ["all-to-all of a tuple"] if of_tuples else []


def _exchange_stacked(instr: Instruction[ops.AllToAll]) -> None:
    """all-to-all(x, y) -> the rows of all-to-all(stack(x, y))"""
    assert instr.parent is not None
    b, dims = Builder(instr.parent, instr), instr.operands[0].array.dims
    if any(x.array.dynamic for x in instr.operands):
        return
    rows = b.emit(instr.op.replace(dimensions=(0,)), stack(b, instr.operands, 0))
    rows.frontend_attributes = instr.frontend_attributes
    parts = [b.reshape(b.slice(rows, 0, n, n + 1), dims) for n in range(len(instr.operands))]
    instr.parent.replace(instr, b.tuple_of(parts))
