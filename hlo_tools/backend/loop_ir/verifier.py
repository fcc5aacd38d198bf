"""The rules that well-formed loop IR obeys. The tests check every function that they build; a compilation does not.

LLVM finds some of these faults too, but reports them in its own text or ends the process. Others, such as a call with
the wrong arguments or a load of the wrong type from a buffer, it turns into wrong code.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, get_args

from hlo_tools.backend.loop_ir import nodes
from hlo_tools.backend.loop_ir.nodes import (
    BFLOAT,
    BOOL,
    DOUBLE,
    FLOAT,
    HALF,
    I8,
    I32,
    I64,
    PTR,
    Assign,
    Block,
    ControlFlow,
    Effect,
    Expression,
    For,
    Function,
    If,
    Statement,
    Type,
    Value,
    While,
    operands_of,
    walk,
)
from hlo_tools.backend.loop_ir.printer import statement_lines
from hlo_tools.errors import InternalError

_UNARY, _BINARY = frozenset(get_args(nodes.UnaryName)), frozenset(get_args(nodes.BinaryName))
_ON_ANY_NUMBER = frozenset({"add", "sub", "mul", "abs"})
_ON_FLOATS = frozenset(
    {"div", "neg", "sqrt", "fma", "floor", "ceil", "trunc", "roundeven", "copysign", "minimum", "maximum"}
)
_INTEGER_PREDICATES = frozenset({"eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"})
_FLOAT_PREDICATES = frozenset(
    {"oeq", "one", "olt", "ole", "ogt", "oge", "ord", "ueq", "une", "ult", "ule", "ugt", "uge", "uno"}
)
_EXTENSIONS = frozenset({(HALF, FLOAT), (BFLOAT, FLOAT), (FLOAT, DOUBLE)})
_TRUNCATIONS = frozenset({(FLOAT, HALF), (FLOAT, BFLOAT), (DOUBLE, FLOAT)})  # only a GPU's code rounds to bf16 so


class MalformedLoopsError(InternalError):
    """Whatever emitted the function has a bug."""


def verify(function: Function) -> None:
    """Check one function. `verify_calls` checks what it needs of others."""
    verifier = _FunctionVerifier(function)
    verifier.block(function.body, function.parameters)
    _require(len(function.body.yields) <= 1, "a function returns at most one value")


def verify_calls(callers: Iterable[Function], callees: Mapping[str, Function]) -> None:
    """Check each call by name against the callee, or for any other name against the first call of it."""
    signatures = {name: _Signature(_types(x.parameters), _types(x.body.yields)) for name, x in callees.items()}
    for caller in callers:
        for statement in walk(caller.body):
            op, results = (statement.op, [statement.result]) if isinstance(statement, Assign) else (statement, [])
            if isinstance(op, nodes.Call) and isinstance(op.callee, str):
                used = _Signature(_types(op.arguments), _types(results))
                if used != (declared := signatures.setdefault(op.callee, used)):
                    raise MalformedLoopsError(f"{op.callee} is {declared}, but is called as {used}")


class _Signature(NamedTuple):
    parameters: list[Type]
    results: list[Type]

    def __str__(self) -> str:
        return f"({_listed(self.parameters)}) -> ({_listed(self.results)})"


def _types(values: Iterable[Value]) -> list[Type]:
    return [x.type for x in values]


def _listed(types: Iterable[Type]) -> str:
    return ", ".join(map(str, types))


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise MalformedLoopsError(rule)


def _expect(what: str, values: Sequence[Value], *types: Type) -> None:
    if _types(values) != list(types):
        raise MalformedLoopsError(f"{what} must be ({_listed(types)}), not ({_listed(_types(values))})")


class _FunctionVerifier:
    """Control flow is structured, so a definition dominates exactly the rest of its block and what is nested there."""

    def __init__(self, function: Function) -> None:
        self._numbers: set[int] = set()
        self._in_scope: set[Value] = set()
        self._elements = dict(function.buffers)  # also of each pointer that is an offset from a buffer

    def block(self, block: Block, inputs: Sequence[Value] = (), then: Block | None = None) -> None:
        """`then` is a second block, which sees the values of the first."""
        outer, self._in_scope = self._in_scope, set(self._in_scope)
        self._define(inputs)
        for statement in block.statements:
            if isinstance(statement, ControlFlow):
                self._control_flow(statement)
                continue
            try:
                self._operation(statement)
            except MalformedLoopsError as error:
                raise _located(error, statement) from None
        self._use(block.yields)
        if then:
            self.block(then)
        self._in_scope = outer

    def _define(self, values: Iterable[Value]) -> None:
        for x in values:
            if x.constant is not None or x.number in self._numbers:
                raise MalformedLoopsError(f"{x} is defined twice, or is a constant")
            _check_type(x.type)
            self._numbers.add(x.number)
            self._in_scope.add(x)

    def _use(self, values: Iterable[Value]) -> None:
        for x in values:
            if x.constant is not None:
                _check_constant(x)
            elif x not in self._in_scope:
                raise MalformedLoopsError(f"the definition of {x} does not dominate its use")

    def _control_flow(self, statement: ControlFlow) -> None:
        results = _types(statement.results)
        if isinstance(statement, If):
            self._use([statement.condition])
            _expect("the condition of an if", [statement.condition], BOOL)
            for branch in (statement.then, statement.otherwise):
                self.block(branch)
                _expect("what a branch yields", branch.yields, *results)
        else:
            self._use(statement.initial)
            _expect("the initial values of a loop", statement.initial, *results)
            _expect("the carried values of a loop", statement.carried, *results)
            self._loop(statement)
            _expect("what the body of a loop yields", statement.body.yields, *results)
        self._define(statement.results)

    def _loop(self, loop: For | While) -> None:
        if isinstance(loop, While):
            self.block(loop.test, loop.carried, then=loop.body)
            _expect("what the test of a loop yields", loop.test.yields, BOOL)
        else:
            self._use([loop.start, loop.stop])
            _expect("the counter and bounds of a loop", [loop.counter, loop.start, loop.stop], I64, I64, I64)
            _require(isinstance(loop.step, int) and loop.step > 0, "the step of a loop must be a positive integer")
            self.block(loop.body, [loop.counter, *loop.carried])

    def _operation(self, statement: Assign | Effect) -> None:
        if not isinstance(statement, Assign):
            self._use(operands_of(statement))
            _check_effect(statement)
            if isinstance(statement, nodes.Store | nodes.Scatter):
                self._access(statement.pointer, statement.x.type)
            return
        result, op = statement
        self._use(operands_of(op))
        _check_expression(op, result.type)
        self._define([result])
        if isinstance(op, nodes.Load | nodes.Gather | nodes.Atomic):
            self._access(op.pointer, result.type)
        elif isinstance(op, nodes.Offset) and (element := self._elements.get(op.pointer)):
            _require(op.element in (element, I8), "an offset into a buffer must count its elements, or bytes")
            self._elements.setdefault(result, element)

    def _access(self, pointer: Value, type: Type) -> None:
        if (element := self._elements.get(pointer)) not in (None, type.scalar):
            raise MalformedLoopsError(f"a buffer of {element} is accessed as {type}")


def _located(error: MalformedLoopsError, statement: Statement) -> MalformedLoopsError:
    op = statement.op if isinstance(statement, Assign) else statement
    assert not isinstance(op, ControlFlow)
    operands = _listed(_types(operands_of(op)))
    return MalformedLoopsError(f"{error}, in `{next(statement_lines(statement))}` on ({operands})")


def _check_type(type: Type) -> None:
    is_known = type.bits > 0 if type.kind == "i" else type.scalar in (HALF, BFLOAT, FLOAT, DOUBLE) or type == PTR
    if not (is_known and type.lanes > 0):
        raise MalformedLoopsError(f"there is no type {type}")


def _check_constant(x: Value) -> None:
    numbers = x.constant if isinstance(x.constant, tuple) else (x.constant,)
    _require(
        not isinstance(x.constant, tuple) or len(numbers) == x.lanes, "a constant must have a number for each lane"
    )
    _require(isinstance(numbers[0], float) == _is_computable_float(x.type), "a constant must suit its type")


def _is_computable_float(type: Type) -> bool:
    return type.kind == "f" and type.bits > 16


def _check_expression(op: Expression, type: Type) -> None:
    """`type` is that of the result."""
    match op:
        case nodes.Binary():
            _require(op.name in _BINARY, "there is no such binary operation")
            _check_arithmetic(op.name, (op.x, op.y), type)
        case nodes.Offset():
            _require(op.pointer.type == type == PTR, "an offset takes a pointer and gives one")
            _require(op.distance.type == I64, "the distance of an offset must be an i64")
            _require(op.element.lanes == 1 and op.element.bits % 8 == 0, "an offset counts scalars of whole bytes")
        case nodes.Load() | nodes.Gather():
            _check_access(op, type)
        case nodes.Convert():
            _require(_converts(op.name, op.x.type, type), "there is no such conversion between these types")
        case nodes.Unary():
            _require(op.name in _UNARY, "there is no such unary operation")
            _check_arithmetic(op.name, (op.x,), type)
        case nodes.Fma():
            _check_arithmetic("fma", op, type)
        case nodes.Compare(predicate, x, y):
            _require(
                x.type == y.type and type == BOOL.vector(x.lanes), "a comparison gives an i1 for each pair of lanes"
            )
            _require(not x.type.is_16_bit_float, "16-bit floats must be converted to f32 to be compared")
            allowed = _FLOAT_PREDICATES if x.type.is_float else _INTEGER_PREDICATES
            _require(predicate in allowed, "the predicate does not apply to this type")
        case nodes.Select(condition, x, y):
            _require(
                condition.type in (BOOL, BOOL.vector(type.lanes)), "the condition must be an i1, or one for each lane"
            )
            _expect("the choices", (x, y), type, type)
        case nodes.Splat() | nodes.Shuffle() | nodes.Extract() | nodes.Insert():
            _check_lanes(op, type)
        case nodes.Atomic(name, pointer, x):
            _require(name in get_args(nodes.AtomicName), "there is no such atomic operation")
            _require(type in (I32, I64), "an atomic operation works on an i32 or an i64")
            _expect("the operands", (pointer, x), PTR, type)
        case nodes.Call():
            _check_effect(op)
        case nodes.Stack() | nodes.Table() | nodes.SharedMemory():
            _require(type == PTR, "the result must be a pointer")
        case nodes.BlockId() | nodes.ThreadId():
            _require(type == I64, "the result must be an i64")
        case nodes.WarpShuffle():
            _require(type == I32, "the result must be an i32")
            _expect("the operands", op, I32, I32)
        case nodes.MatrixLoad() | nodes.MatrixMultiply() | nodes.WarpgroupMultiply() | nodes.WarpgroupWait():
            _check_matrix_expression(op, type)
        case _:
            raise MalformedLoopsError("this operation gives no value")


def _check_effect(op: Effect) -> None:
    match op:
        case nodes.Store() | nodes.Scatter():
            _check_access(op, op.x.type)
        case nodes.Copy():
            _expect("the operands", op, PTR, PTR, I64)
        case nodes.Prefetch(pointer, level):
            _expect("the operand", [pointer], PTR)
            _require(level in (1, 2, 3), "the cache level must be 1, 2 or 3")
        case nodes.Call(callee):
            _require(isinstance(callee, str) or callee.type == PTR, "a callee must be a name or a pointer")
        case nodes.AsyncCopy():
            _expect("the operands", operands_of(op), PTR, PTR, BOOL)
            _require(op.nbytes in (4, 8, 16), "an asynchronous copy moves 4, 8 or 16 bytes")
        case nodes.AsyncWait(pending):
            _require(pending >= 0, "the number of pending groups must not be negative")
        case nodes.MatrixStore(pointer, c, stride):
            _require(pointer.type == PTR, "the address must be a pointer")
            _require(any(c.type == x.sums for x in nodes.MATRIX_FORMATS.values()), "it stores a fragment of sums")
            _check_stride(stride * c.type.bits // 8)
        case _:
            _require(isinstance(op, nodes.Barrier | nodes.AsyncCommit), "the value of this operation must be assigned")


def _check_matrix_expression(
    op: nodes.MatrixLoad | nodes.MatrixMultiply | nodes.WarpgroupMultiply | nodes.WarpgroupWait, type: Type
) -> None:
    if isinstance(op, nodes.WarpgroupWait):
        _expect("the operand", op, type)
        return
    _require(op.element in nodes.MATRIX_FORMATS, "tensor cores have no such type")
    format = nodes.MATRIX_FORMATS[op.element]
    layouts = {op.layout} if isinstance(op, nodes.MatrixLoad) else {op.a_layout, op.b_layout}
    _require(layouts <= set(get_args(nodes.MatrixLayout)), "there is no such layout")
    if isinstance(op, nodes.MatrixLoad):
        _require(op.pointer.type == PTR and type == format.fragment, "it takes a pointer and gives a fragment")
        _check_stride(op.stride * format.itemsize)
    elif isinstance(op, nodes.MatrixMultiply):
        _expect("the operands", operands_of(op), format.fragment, format.fragment, format.sums)
        _require(type == format.sums, "the result must be a fragment of sums")
    else:
        _expect("the operands", operands_of(op), PTR, PTR, type)
        _require(format.itemsize == 2 and type.scalar == FLOAT, "a warpgroup sums 16-bit floats in f32")
        _require(2 * type.lanes in (64, 128, 256), "the N of a warpgroup must be 64, 128 or 256")
        _require(op.k > 0 and op.k * format.itemsize % nodes.SWIZZLE_BYTES == 0, "K must fill whole swizzled blocks")


def _check_stride(nbytes: int) -> None:
    _require(nbytes > 0 and nbytes % 16 == 0, "the stride of a matrix must be a multiple of 16 bytes")


def _check_arithmetic(name: str, operands: Sequence[Value], type: Type) -> None:
    for x in operands:
        _require(x.type == type, "the operands must have the type of the result")
    is_computable = not type.is_16_bit_float or name in nodes.ON_16_BIT_FLOATS
    _require(is_computable, "16-bit floats must be converted to f32 for this arithmetic")
    applies = name in _ON_ANY_NUMBER or (name in _ON_FLOATS) == type.is_float
    _require(applies and type.kind != "ptr", "the operation does not apply to this type")


def _converts(name: nodes.Conversion, source: Type, target: Type) -> bool:
    if name == "bitcast":
        return source.bits * source.lanes == target.bits * target.lanes and PTR not in (source, target)
    if source.lanes != target.lanes:
        return False
    match name:
        case "zext" | "sext":
            return source.kind == target.kind == "i" and source.bits < target.bits
        case "trunc":
            return source.kind == target.kind == "i" and source.bits > target.bits
        case "fpext":
            return (source.scalar, target.scalar) in _EXTENSIONS
        case "fptrunc":
            return (source.scalar, target.scalar) in _TRUNCATIONS
        case "sitofp" | "uitofp":
            return source.kind == "i" and _is_computable_float(target)
        case "fptosi" | "fptoui":
            return _is_computable_float(source) and target.kind == "i"
    return (name, source, target) in (("ptrtoint", PTR, I64), ("inttoptr", I64, PTR))


def _check_lanes(op: nodes.Splat | nodes.Shuffle | nodes.Extract | nodes.Insert, type: Type) -> None:
    if isinstance(op, nodes.Splat):
        _require(type.lanes > 1 and op.x.type == type.scalar, "a splat makes a vector of a scalar")
    elif isinstance(op, nodes.Shuffle):
        _require(op.x.lanes > 1 and op.x.type == op.y.type, "a shuffle takes two vectors of one type")
        _require(
            type.lanes > 1 and type == op.x.type.vector(len(op.pattern)), "the result must be as long as the pattern"
        )
        _require(
            min(op.pattern) >= 0 and max(op.pattern) < 2 * op.x.lanes, "the pattern names a lane that is not there"
        )
    else:
        vector, lane = op.vector.type, op.lane
        _require(vector.lanes > 1 and lane.type.kind == "i" and lane.lanes == 1, "it takes a vector and a scalar index")
        _require(not isinstance(lane.constant, int) or 0 <= lane.constant < vector.lanes, "the lane is not there")
        found = (op.element.type, type) if isinstance(op, nodes.Insert) else (type, vector)
        _require(found == (vector.scalar, vector), "the element must have the type of a lane")


def _check_access(op: nodes.Load | nodes.Store | nodes.Gather | nodes.Scatter, type: Type) -> None:
    """`type` is that of what is loaded or stored."""
    _require(op.pointer.type == PTR, "the address must be a pointer")
    _require(type.bits % 8 == 0, "memory holds whole bytes")
    if op.mask:
        _require(
            type.lanes > 1 and op.mask.type == BOOL.vector(type.lanes), "a mask is an i1 for each lane of a vector"
        )
    if isinstance(op, nodes.Gather | nodes.Scatter):
        offsets = op.offsets.type
        _require(
            offsets.kind == "i" and offsets.lanes == type.lanes > 1, "it takes an integer for each lane of a vector"
        )
    elif op.alignment is not None:
        _require(op.alignment > 0 and op.alignment.bit_count() == 1, "an alignment must be a power of two")
