"""Calls, loops and branches."""

from __future__ import annotations

from dataclasses import KW_ONLY, field
from typing import TYPE_CHECKING

from hlo_tools.errors import ShapeError
from hlo_tools.ir.attributes import DimLabels, FusionKind, OperandAlias, Precision, Verbatim, WindowDim
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.op import Op, Trait, opcode
from hlo_tools.ir.ops.checks import check_callee, check_operand_aliases, check_result, check_same
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape
from hlo_tools.ir.types import PRED, S32

if TYPE_CHECKING:
    from hlo_tools.ir.graph import Computation


@opcode("call", traits=Trait.CONTROL_FLOW)
class Call(Op):
    to_apply: Computation
    is_composite: bool = False

    def infer(self, *operands: Shape) -> Shape:
        check_callee("to_apply", self.to_apply, operands)
        return self.to_apply.root.shape.without_layout()


@opcode("fusion")
class Fusion(Op):
    """A call that a backend turns into one kernel."""

    kind: FusionKind
    calls: Computation
    output_to_operand_aliasing: tuple[OperandAlias, ...] = ()

    def infer(self, *operands: Shape) -> Shape:
        check_callee("calls", self.calls, operands)
        return self.calls.root.shape.without_layout()

    def check(self, result: Shape, *operands: Shape) -> None:
        check_result(result, self.infer(*operands))
        check_operand_aliases(self.output_to_operand_aliasing, result, operands)


@opcode("while", traits=Trait.CONTROL_FLOW)
class While(Op):
    condition: Computation
    body: Computation

    @property
    def stored_callees(self) -> tuple[Computation, ...]:
        return self.body, self.condition

    def infer(self, state: Shape) -> Shape:
        check_callee("condition", self.condition, [state], ArrayShape(PRED))
        check_callee("body", self.body, [state], state)
        return state.without_layout()


@opcode("conditional", traits=Trait.CONTROL_FLOW)
class Conditional(Op):
    """A pred selector takes branch 0 if true and branch 1 if false. An s32 out of range takes the last branch."""

    branch_computations: tuple[Computation, ...]

    def infer(self, selector: ArrayShape, *operands: Shape) -> Shape:
        branches = self.branch_computations
        if selector.rank or selector.type not in (PRED, S32):
            raise ShapeError(f"the selector must be pred[] or s32[], but is {selector}")
        if not branches or (selector.type is PRED and len(branches) != 2):
            raise ShapeError(f"a {selector} selector cannot choose among {len(branches)} branches")
        if len(operands) != len(branches):
            raise ShapeError(f"each of the {len(branches)} branches takes one operand, but there are {len(operands)}")
        result = branches[0].root.shape
        for branch, operand in zip(branches, operands, strict=True):
            check_callee("branch_computations", branch, [operand], result)
        return result.without_layout()


# Custom calls that pass their operands on, and only tell a compiler of a sharding, a layout or a memory space.
# On several devices, those that enter or leave a manual region also change the shape.
MARKER_TARGETS = frozenset(
    {
        "LayoutConstraint",
        "MoveToDevice",
        "MoveToHost",
        "SPMDFullToShardShape",
        "SPMDShardToFullShape",
        "SetBound",
        "Sharding",
        "annotate_device_placement",
        "xla.sdy.FuncResultSharding",
        "xla.sdy.GlobalToLocalShape",
        "xla.sdy.LocalToGlobalShape",
        "xla.sdy.PropagationBarrier",
        "xla.sdy.ShardingGroup",
    }
)


@opcode("custom-call", traits=Trait.OBSERVES_LAYOUT)
class CustomCall(Op):
    """A function outside the module. Only its target knows which shapes it accepts."""

    window: tuple[WindowDim, ...] = field(default=(), kw_only=True)
    dim_labels: DimLabels | None = field(default=None, kw_only=True)
    feature_group_count: int = field(default=1, kw_only=True)
    batch_group_count: int = field(default=1, kw_only=True)
    operand_precision: tuple[Precision, ...] = field(default=(), kw_only=True)
    padding_type: Verbatim | None = field(default=None, kw_only=True)
    custom_call_target: str
    _: KW_ONLY
    operand_layout_constraints: tuple[Shape, ...] | None = None
    custom_call_has_side_effect: bool = False
    literal: Literal | None = None
    output_to_operand_aliasing: tuple[OperandAlias, ...] = ()
    schedule: Verbatim | None = None
    api_version: Verbatim | None = None
    called_computations: tuple[Computation, ...] = ()

    @property
    def has_side_effect(self) -> bool:
        return self.custom_call_has_side_effect

    def check(self, result: Shape, *operands: Shape) -> None:
        if (constraints := self.operand_layout_constraints) is not None:
            attribute = "operand_layout_constraints"
            check_same(attribute, TupleShape(constraints), TupleShape(operands), attribute)
        check_operand_aliases(self.output_to_operand_aliasing, result, operands)
