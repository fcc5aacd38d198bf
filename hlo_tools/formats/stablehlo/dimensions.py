"""JAX's dimension expressions, such as `2*b + 1` and `floordiv(n, 2)`, which say what each `?` of an argument is."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Mapping

from hlo_tools.errors import HloError

_LONGEST = 500  # which also limits the depth of an expression
_OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
}
_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": max,
    "min": min,
}
_VARIABLE = re.compile(r"\b[^\W\d][\w.]*+(?!\s*\()")


def variables_of(expression: str) -> list[str]:
    return _VARIABLE.findall(expression)


def size_of(expression: str, values: Mapping[str, int]) -> int:
    """`values` must have each of its variables."""
    source = _VARIABLE.sub(lambda found: str(values[found[0]]), expression).replace("^", "**")
    try:
        size = _evaluate(ast.parse(source if len(source) <= _LONGEST else "", mode="eval").body)
    except (SyntaxError, ValueError, ArithmeticError):
        raise HloError(f"cannot compute the size {expression[:_LONGEST]}") from None
    if size < 0:
        raise HloError(f"with these dimensions, the size {expression} is {size}")
    return size


def _evaluate(node: ast.expr) -> int:
    match node:
        case ast.Constant(int(value)):
            return value
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand)
        case ast.Call(ast.Name(name), [left, right]) if name in _FUNCTIONS:
            return _FUNCTIONS[name](_evaluate(left), _evaluate(right))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            x, y = _evaluate(left), _evaluate(right)
            if (not isinstance(op, ast.Pow) or 0 <= y < 64) and abs(result := _OPERATORS[type(op)](x, y)) < 2**63:
                return result
    raise ValueError


def specified_shapes(message: str) -> list[list[str]]:
    """The symbolic shapes that an assertion's message quotes: `args[0].shape = (b, 4),args[2].shape = (2*b,)`."""
    return [_sizes(rest) for rest in message.split(".shape = (")[1:]]


def _sizes(text: str) -> list[str]:
    """Those before the parenthesis that closes the shape."""
    sizes, depth = [""], 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if depth < 0:
            break
        if character == "," and not depth:
            sizes.append("")
        elif character != " ":
            sizes[-1] += character
    return list(filter(None, sizes))
