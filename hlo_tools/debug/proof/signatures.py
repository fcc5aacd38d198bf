"""Making two modules take and give their arrays in the same tuples, since compilers regroup them freely."""

from __future__ import annotations

from collections.abc import Iterator

from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import Shape, TupleShape, compatible
from hlo_tools.passes.inlining import inline


def with_one_signature(a: Module, b: Module) -> tuple[Module, Module] | None:
    """The two as they are, or else copies with no nested tuples. None if their arrays differ."""
    if _agree(a, b):
        return a, b
    a, b = _flattened(a), _flattened(b)
    return (a, b) if _agree(a, b) else None


def _agree(a: Module, b: Module) -> bool:
    first, second = (TupleShape((*x.parameters, x.result)) for x in (a.entry.signature, b.entry.signature))
    return compatible(first, second)


def _flattened(module: Module) -> Module:
    module = module.clone()
    inner, b = module.entry, Builder(Computation(module.entry.name))
    arguments = [_assembled(b, x.shape) for x in inner.parameters]
    call = b.emit(ops.Call(inner), *arguments)
    module.entry = b.finish(b.tuple_of(list(leaves(b, call))))
    inline(call, inner, arguments)
    module.listed, module.entry_layout, module.aliases, module.donors = [], None, (), ()
    module.name_uniquely()
    return module


def _assembled(b: Builder, shape: Shape) -> Instruction:
    if isinstance(shape, TupleShape):
        return b.tuple_of([_assembled(b, element) for element in shape.elements])
    return b.parameter(shape)


def leaves(b: Builder, value: Instruction) -> Iterator[Instruction]:
    if isinstance(value.shape, TupleShape):
        for index in range(len(value.shape.elements)):
            yield from leaves(b, b.element(value, index))
    else:
        yield value
