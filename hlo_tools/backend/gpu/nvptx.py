"""The loop IR of launches to LLVM text for NVPTX. It adds to the common renderer only what a GPU does differently."""

from __future__ import annotations

import re
from collections.abc import Mapping

from hlo_tools.backend.gpu import inline_ptx
from hlo_tools.backend.gpu.kernel import Launch
from hlo_tools.backend.llvm.render import Renderer
from hlo_tools.backend.loop_ir import nodes
from hlo_tools.backend.loop_ir.legalize import legalized
from hlo_tools.backend.loop_ir.nodes import Effect, Expression, Type, Value
from hlo_tools.errors import InternalError

# The intrinsics that become exact instructions. Most others become calls to a C library, which end the process here.
_INTRINSICS = frozenset(
    {"abs", "smin", "smax", "umin", "umax", "popcount", "clz", "rotl"}
    | {"sqrt", "fma", "floor", "ceil", "trunc", "roundeven", "copysign", "minimum", "maximum"}
)
_SWIZZLED_BLOCK_BYTES = 8 * nodes.SWIZZLE_BYTES  # nothing in shared memory needs a greater alignment
_WHOLE_WARP, _LAST_LANE = "i32 -1", "i32 31"


def nvptx_text(launches: Mapping[str, Launch]) -> str:
    """An LLVM module with a kernel of each name."""
    declarations: dict[str, str] = {}
    definitions = [_KernelRenderer(declarations, name, launch).kernel() for name, launch in launches.items()]
    return "\n".join([*definitions, *declarations.values(), ""])


class _KernelRenderer(Renderer):
    def __init__(self, declarations: dict[str, str], name: str, launch: Launch) -> None:
        super().__init__(declarations)
        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
            raise InternalError(f"{name!r} cannot name a kernel in PTX")
        self._name, self._launch = name, launch
        self._has_warpgroups = any(
            isinstance(x, nodes.Assign) and isinstance(x.op, nodes.WarpgroupMultiply)
            for x in nodes.walk(launch.function.body)
        )

    def kernel(self) -> str:
        """Told the size of a block, `ptxas` uses no more registers than a block of that size can have."""
        function = legalized(self._launch.function)
        attributes = f'convergent nounwind "nvvm.reqntid"="{self._launch.threads}"'
        attributes += ' "nvvm.minctasm"="1"' * self._launch.prefers_registers
        parameters = self._from_table() if self._launch.takes_table else self._parameters(function)
        return self.definition(f"define ptx_kernel void @{self._name}({parameters}) {attributes} {{", function)

    def _parameters(self, function: nodes.Function) -> str:
        """LLVM loads through a pointer that is `noalias readonly` with `ld.global.nc`."""
        return ", ".join(
            f"ptr {'noalias readonly ' * (number in self._launch.read_only)}{self.name(parameter)}"
            for number, parameter in enumerate(function.parameters)
        )

    def _from_table(self) -> str:
        """Load the addresses. As they never change, LLVM may put each load off until it is needed."""
        for number, name in enumerate(map(self.name, self._launch.function.parameters)):
            self.lines += [
                f"{name}.at = getelementptr ptr, ptr %table, i64 {number}",
                f"{name}.global = load ptr addrspace(1), ptr {name}.at, align 8, !invariant.load !{{}}",
                f"{name} = addrspacecast ptr addrspace(1) {name}.global to ptr",
            ]
        return "ptr %table"

    def assign(self, result: Value, op: Expression) -> None:
        super().assign(result, op)
        if isinstance(op, nodes.Stack):  # it is of a fixed size only in the entry block, and no loop is open around it
            self.lines.insert(0, self.lines.pop())

    def expression(self, op: Expression, type: Type, name: str) -> str:
        match op:
            case nodes.BlockId():
                return self._number("ctaid", self._launch.blocks, name)
            case nodes.ThreadId():
                return self._number("tid", self._launch.threads, name)
            case nodes.SharedMemory():
                return f"addrspacecast ptr addrspace(3) @{self._shared_memory()} to ptr"
            case nodes.MatrixLoad() | nodes.MatrixMultiply() | nodes.WarpgroupMultiply() | nodes.WarpgroupWait():
                return inline_ptx.expression(self, op, type)
            case nodes.WarpShuffle():
                arguments = [_WHOLE_WARP, *map(self.typed, op), _LAST_LANE]
                return self.call("i32", "llvm.nvvm.shfl.sync.idx.i32", arguments)
        return super().expression(op, type, name)

    def effect(self, op: Effect) -> None:
        match op:
            case nodes.AsyncCopy() | nodes.AsyncCommit() | nodes.AsyncWait() | nodes.MatrixStore():
                inline_ptx.effect(self, op)
            case nodes.Barrier():
                if self._has_warpgroups:
                    inline_ptx.proxy_fence(self)
                self.lines.append(self.call("void", "llvm.nvvm.barrier.cta.sync.aligned.all", ["i32 0"]))
            case nodes.Prefetch():
                raise InternalError(f"kernel {self._name} has a `prefetch`, which a GPU cannot do")
            case _:
                super().effect(op)

    def call_operation(self, returns: str, op: nodes.Call) -> str:
        raise InternalError(f"kernel {self._name} has a `call`, which a GPU cannot do")

    def intrinsic(self, op: nodes.ArithmeticName, type: Type, operands: tuple[Value, ...]) -> str:
        if op not in _INTRINSICS:
            raise InternalError(f"kernel {self._name} has a `{op}`, which PTX has no exact instruction for")
        return super().intrinsic(op, type, operands)

    def _shared_memory(self) -> str:
        """Declare it and give its name. An external array is dynamic shared memory, whose size the launch gives."""
        name, size = f"{self._name}_shared", max(1, self._launch.shared_bytes)
        static, dynamic = f"internal addrspace(3) global [{size} x i8] undef", "external addrspace(3) global [0 x i8]"
        array = dynamic if self._launch.config.dynamic_shared_bytes else static
        self.declarations[name] = f"@{name} = {array}, align {_SWIZZLED_BLOCK_BYTES}"
        return name

    def _number(self, register: str, count: int, name: str) -> str:
        """Its range lets LLVM do index arithmetic in fewer bits."""
        read = self.call("i32", f"llvm.nvvm.read.ptx.sreg.{register}.x", [])
        self.lines.append(f"{name}.word = {read.replace('call', f'call range(i32 0, {count})', 1)}")
        return f"zext i32 {name}.word to i64"
