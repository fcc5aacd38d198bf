"""From the clauses of an operation's pretty form to its generic form."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from hlo_tools.formats.stablehlo.lexer import Token
from hlo_tools.formats.stablehlo.syntax import (
    Argument,
    Dictionary,
    Elements,
    Field,
    FunctionType,
    Operation,
    Region,
    Word,
)


class Group(list[Any]):
    """Clauses in parentheses."""


class Reduced(NamedTuple):
    input: Token
    initial: Token


class Carried(NamedTuple):
    name: Token
    initial: Token


# Names without a dialect, older ones, and those of other dialects for the same thing.
_SYNONYMS = {
    "arith.constant": "constant std.constant",
    "builtin.module": "module",
    "func.call": "call std.call util.call",
    "func.func": "func builtin.func util.func ml_program.func",
    "func.return": "return std.return util.return ml_program.return shape.assuming_yield",
    "foreign.terminator": "module_terminator",
}
_CANONICAL = {synonym: name for name, synonyms in _SYNONYMS.items() for synonym in synonyms.split()}
OWN_DIALECTS = ("builtin", "func", "sdy", "stablehlo", "chlo", "mhlo", "vhlo")
_HOST_DIALECTS = ("arith", "tensor", "shape", "util", "ml_program")  # see rules/host_dialects.py
_CONNECTIVES = {"across", "attributes", "cond", "do", "immutable", "inits", "nested", "private", "public", "reducer"}

# The generic names of the attributes that a pretty form writes with no name, in order.
_POSITIONAL = {
    "assert": ["msg"],
    "call": ["callee"],
    "cmpi": ["predicate"],
    "compare": ["comparison_direction", "compare_type"],
    "composite": ["name"],
    "const_shape": ["shape"],
    "constant": ["value"],
    "custom_call": ["call_target_name"],
    "func": ["sym_name"],
    "get_tuple_element": ["index"],
    "global.load": ["global"],
    "global_load": ["global"],
    "global_load_const": ["global"],
    "mesh": ["sym_name", "mesh"],
    "module": ["sym_name"],
    "named_computation": ["name"],
    "reshard": ["sharding"],
    "sharding_constraint": ["sharding"],
    "slice": ["ranges"],
    "trace": ["tag"],
}
# The generic names of those that it writes under a shorter one.
_RENAMED = {
    "broadcast": {"sizes": "broadcast_sizes"},
    "broadcast_in_dim": {"dims": "broadcast_dimensions"},
    "concatenate": {"dim": "dimension"},
    "convolution": {"dim_numbers": "dimension_numbers"},
    "dot": {"precision": "precision_config"},
    "dot_general": {"precision": "precision_config"},
    "dynamic_broadcast_in_dim": {"dims": "broadcast_dimensions"},
    "dynamic_conv": {"dim_numbers": "dimension_numbers"},
    "dynamic_iota": {"dim": "iota_dimension"},
    "dynamic_slice": {"sizes": "slice_sizes"},
    "einsum": {"config": "einsum_config"},
    "fft": {"type": "fft_type", "length": "fft_length"},
    "get_dimension_size": {"dim": "dimension"},
    "iota": {"dim": "iota_dimension"},
    "pad": {"low": "edge_padding_low", "high": "edge_padding_high", "interior": "interior_padding"},
    "reverse": {"dims": "dimensions"},
    "rng": {"distribution": "rng_distribution"},
    "rng_bit_generator": {"algorithm": "rng_algorithm"},
    "set_dimension_size": {"dim": "dimension"},
    "transpose": {"dims": "permutation"},
    "unary_einsum": {"config": "einsum_config"},
}
_WINDOW = {
    "stride": "window_strides",
    "pad": "padding",
    "lhs_dilate": "lhs_dilation",
    "rhs_dilate": "rhs_dilation",
    "reverse": "window_reversal",
}


def canonical_name(name: str) -> str:
    return _CANONICAL.get(name, name)


def has_foreign_syntax(name: str) -> bool:
    return name.partition(".")[0] not in OWN_DIALECTS + _HOST_DIALECTS and name != "cf.assert"


def generic_form(name: Token, clauses: list[Any], type: FunctionType) -> Operation:
    operation = Operation(canonical_name(name.text), name, type=type)
    short = operation.name.partition(".")[2].replace("-", "_")
    positional, renamed = iter(_POSITIONAL.get(short, ())), _RENAMED.get(short, {})
    others = []
    for clause in (part for whole in clauses for part in (whole if isinstance(whole, Group) else [whole])):
        if isinstance(clause, Token) and clause.type == "VALUE":
            operation.operands.append(clause)
        elif isinstance(clause, Field):
            operation.attributes[renamed.get(clause.name, clause.name)] = clause.value
        elif isinstance(clause, Dictionary) and not _is_axis_list(name, clause):
            operation.attributes.update(clause)
            operation.dictionaries.append(clause)
        elif isinstance(clause, Region):
            operation.regions.append(clause)
        elif isinstance(clause, Word) and clause in _CONNECTIVES:
            if clause == "private":
                operation.attributes["sym_visibility"] = "private"
            elif clause == "inits":
                operation.attributes["operandSegmentSizes"] = [len(operation.operands)]
        elif isinstance(clause, list) and short in ("extract", "dot_general"):  # indices, or scales
            operation.operands += [index for index in _only(Token, clause) if index.type == "VALUE"]
        elif not isinstance(clause, tuple) and (key := next(positional, None)):
            operation.attributes[key] = clause
        else:
            others.append(clause)
    _FINISHERS.get(short, _bind_arguments)(operation, others)
    _keep_unexpected(operation, others)
    return operation


def _is_axis_list(name: Token, clause: Dictionary) -> bool:
    return name.text.startswith("sdy.") and clause.text.lstrip("{ ").startswith('"') and "=" not in clause.text


def _keep_unexpected(operation: Operation, others: list[Any]) -> None:
    """A clause that we give no meaning may be a new attribute. Shardy's collectives list axes, which we do not need."""
    for clause in others:
        if operation.name.startswith("sdy.") and isinstance(clause, Word | list | dict):
            operation.attributes.update({"reduction_op": clause} if isinstance(clause, Word) else {})
        elif isinstance(clause, Word):
            operation.attributes[clause] = True
        elif not isinstance(clause, tuple) and not (isinstance(clause, Token) and clause.type == "APPLIES"):
            operation.attributes["unnamed_attribute"] = clause


def _only(kind: type[Any], clauses: list[Any]) -> list[Any]:
    return [clause for clause in clauses if isinstance(clause, kind)]


def _bind_arguments(operation: Operation, others: list[Any]) -> None:
    for region in operation.regions:
        region.bind(_only(Argument, others))


def _function(operation: Operation, others: list[Any]) -> None:
    _bind_arguments(operation, others)
    arguments = _only(Argument, others)
    operation.attributes["arg_attrs"] = [argument.attributes or {} for argument in arguments]
    operation.attributes["res_attrs"] = [attributes or {} for attributes in operation.type.result_attributes or ()]
    operation.attributes["function_type"] = operation.type._replace(operands=[argument.type for argument in arguments])


def _while(operation: Operation, others: list[Any]) -> None:
    carried, types = _only(Carried, others), operation.type.results
    if operation.operands:  # only the name is unquoted, and all else is generic
        return
    if len(carried) != len(types):
        raise operation.token.error(f"the loop carries {len(carried)} values, but lists {len(types)} types")
    operation.operands = [initial for _, initial in carried]
    _bind_arguments(operation, [Argument(name, type) for (name, _), type in zip(carried, types, strict=True)])


def _reduce(operation: Operation, others: list[Any]) -> None:
    pairs, arguments = _only(Reduced, others), _only(Argument, others)
    operation.operands += [pair.input for pair in pairs] + [pair.initial for pair in pairs]
    _bind_arguments(operation, arguments[::2] + arguments[1::2])  # written as one pair for each input
    types = operation.type.operands
    for applies in _only(Token, others):
        if applies.type == "APPLIES" and types and pairs:
            operation.regions.append(_applying(applies, types[-1]))


def _applying(applies: Token, scalar: Token) -> Region:
    """The region that `applies stablehlo.add` stands for."""
    x, y, result = (Token("VALUE", applies.file, applies.start, applies.end) for _ in range(3))
    x.text, y.text, result.text = "%lhs", "%rhs", "%reduced"
    step = Operation(applies.text.split()[1], applies, [x, y], type=FunctionType(None, [scalar]), results=[result.text])
    return Region.of([Argument(x, scalar), Argument(y, scalar)], [step, Operation("func.return", applies, [result])])


def _gives(type: str, operation: Operation, others: list[Any]) -> None:
    """For the operations whose pretty form leaves out the type of their result."""
    if operation.type.operands is None and operation.type.result_attributes is None:
        token = Token("TYPE", operation.token.file, operation.token.start, operation.token.end)
        token.text, token.inside = type, token.start + type.index("<") + 1 if type.startswith("tensor<") else 0
        operation.type = FunctionType(None, [token])


def _extract(operation: Operation, others: list[Any]) -> None:
    for tensor in operation.type.results[:1]:
        _gives(re.sub(r"^(?:[\d?]+x)*", "", tensor.content), operation, others)


def _constant(operation: Operation, others: list[Any]) -> None:
    if isinstance(operation.attributes.get("value"), bool) and not operation.type.results:
        _gives("i1", operation, others)
    if isinstance(value := operation.attributes.get("value"), Token) and operation.type.results:
        operation.attributes["value"] = Elements(value, operation.type.results[0])


def _slice(operation: Operation, others: list[Any]) -> None:
    if (ranges := operation.attributes.pop("ranges", None)) is None and "start_indices" in operation.attributes:
        return
    if not isinstance(ranges, list) or any(type(part) is not tuple for part in ranges):
        raise operation.token.error("expected the ranges of the slice", "they look like [0:4, 1:9:2]")
    operation.attributes["start_indices"] = [start for start, _, _ in ranges]
    operation.attributes["limit_indices"] = [limit for _, limit, _ in ranges]
    operation.attributes["strides"] = [1 if stride is None else stride for _, _, stride in ranges]


def _get_tuple_element(operation: Operation, others: list[Any]) -> None:
    match operation.attributes.get("index"):
        case [index]:
            operation.attributes["index"] = index


def _dot_general(operation: Operation, others: list[Any]) -> None:
    if "dot_dimension_numbers" in operation.attributes:
        return
    numbers = operation.attributes["dot_dimension_numbers"] = {}
    for role in ("batching", "contracting"):
        match operation.attributes.pop(f"{role}_dims", [[], []]):
            case [lhs, rhs]:
                numbers[f"lhs_{role}_dimensions"], numbers[f"rhs_{role}_dimensions"] = lhs, rhs
            case _:
                raise operation.token.error(f"{role}_dims must look like [1] x [0]")


def _convolution(operation: Operation, others: list[Any]) -> None:
    window = operation.attributes.pop("window", {})
    if not isinstance(window, dict) or not window.keys() <= _WINDOW.keys():
        raise operation.token.error(f"the window must be a dictionary with some of {', '.join(_WINDOW)}")
    operation.attributes.update((_WINDOW[key], value) for key, value in window.items())


def _reduce_precision(operation: Operation, others: list[Any]) -> None:
    if (format := operation.attributes.pop("format", None)) is None and "exponent_bits" in operation.attributes:
        return
    if not isinstance(format, str) or not (found := re.fullmatch(r"e(\d{1,9})m(\d{1,9})", format)):
        raise operation.token.error("expected a format like e5m10")
    operation.attributes.update(exponent_bits=int(found[1]), mantissa_bits=int(found[2]))


_FINISHERS: dict[str, Callable[[Operation, list[Any]], None]] = {
    "assuming_all": partial(_gives, "!shape.witness"),
    "cmpi": partial(_gives, "i1"),
    "constant": _constant,
    "convolution": _convolution,
    "cstr_broadcastable": partial(_gives, "!shape.witness"),
    "dim": partial(_gives, "index"),
    "dot_general": _dot_general,
    "dynamic_conv": _convolution,
    "extract": _extract,
    "func": _function,
    "get_tuple_element": _get_tuple_element,
    "reduce": _reduce,
    "reduce_precision": _reduce_precision,
    "slice": _slice,
    "while": _while,
    "xla.rng_get_and_update_state": partial(_gives, "tensor<2xui64>"),
}
