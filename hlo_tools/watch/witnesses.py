"""Which results of a module need to be searched for NaNs.

Arithmetic passes a NaN on, so one in Adam's moments shows in the new parameters too. Those are then a witness for the
moments, and two thirds of the state need not be read. This walks JAX's own MLIR, which is quicker than reading it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

# A NaN in the operand, and nothing else, gives a NaN in the result.
_COPIES = {"stablehlo.convert", "stablehlo.reshape", "stablehlo.transpose", "sdy.sharding_constraint"}
# A NaN in any operand gives a NaN in the result.
_ARITHMETIC = {
    f"stablehlo.{name}"
    for name in ("add", "subtract", "multiply", "divide", "negate", "abs", "sqrt", "rsqrt", "broadcast_in_dim")
}
_TYPES = ("f16", "bf16", "f32", "f64")  # others lack a NaN, or make one of an infinity


class _Value(NamedTuple):
    value: Any
    calls: tuple[Any, ...] = ()  # around it, outermost first


def witnesses(hlo: Any) -> list[bool]:
    """For each result, tokens included. If none of those that are marked has a NaN, no other has."""
    functions = {x.sym_name.value: x for x in hlo.body.operations if x.operation.name == "func.func"}
    results = [_source(_Value(x), functions) for x in _returned(functions["main"])]
    work, covered = [x for x in results if _holds_nans(x.value)], set[_Value]()
    while work:
        value, calls = work.pop()
        if _opcode(value) in _ARITHMETIC:
            operands = {_source(_Value(x, calls), functions) for x in value.owner.operands if _holds_nans(x)}
            work += operands - covered
            covered |= operands
    return [x not in covered for x in results]


def _source(found: _Value, functions: dict[str, Any]) -> _Value:
    """The value that this one is a copy of, through calls in both directions."""
    while True:
        value, calls = found
        opcode = _opcode(value)
        if opcode == "func.call":
            call = value.owner.operation
            found = _Value(_returned(functions[call.attributes["callee"].value])[value.result_number], (*calls, call))
        elif opcode is None and calls:
            found = _Value(calls[-1].operands[value.arg_number], calls[:-1])
        elif opcode in _COPIES and _holds_nans(value) and _holds_nans(value.owner.operands[0]):
            found = _Value(value.owner.operands[0], calls)
        else:
            return found


def _opcode(value: Any) -> str | None:
    """None for a parameter."""
    return None if hasattr(value, "arg_number") else str(value.owner.operation.name)


def _returned(function: Any) -> list[Any]:
    operations = function.regions[0].blocks[0].operations
    return list(operations[len(operations) - 1].operands)


def _holds_nans(value: Any) -> bool:
    return str(getattr(value.type, "element_type", "")) in _TYPES and 0 not in value.type.shape
