"""What every opcode declaration shares: the base class, the traits, and the table of opcodes."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar, dataclass_transform

from hlo_tools.errors import ShapeError
from hlo_tools.ir.shapes import ArrayShape, Shape, compatible
from hlo_tools.ir.types import ElementType

if TYPE_CHECKING:
    from hlo_tools.ir.graph import Computation


class Trait:
    """Facts about an opcode, as bits. They are plain integers because passes test them in their inner loops."""

    ELEMENTWISE = 1  # result[i] depends on element i of each operand alone; some operands may be scalars
    COMMUTATIVE = 2  # on real numbers; `Op.commutes` knows the exceptions
    TRANSCENDENTAL = 4
    MOVES_DATA = 8  # each result element is a copy of some operand's element
    SIDE_EFFECT = 16
    CONTROL_FLOW = 32  # runs its callees on whole values, not element by element
    COLLECTIVE = 64
    OBSERVES_LAYOUT = 128
    NO_WORK = 256  # it names, forwards or orders values, so nothing has to run for it


class Keyword(enum.Enum):
    """An attribute that is one of a few words. A member's value is its spelling in HLO text."""


def _guarded(method: Callable[..., Any], *, results: int) -> Callable[..., Any]:
    """Hold the shapes that a method gets against its parameters, of which the first `results` are not operands."""
    code = method.__code__  # reading it directly is quicker than `inspect.signature`, which would slow down start-up
    named = code.co_argcount - 1
    variadic = bool(code.co_flags & inspect.CO_VARARGS)
    arrays = [method.__annotations__[name] == "ArrayShape" for name in code.co_varnames[1 : 1 + named + variadic]]

    @functools.wraps(method)
    def guarded(op: Op, *shapes: Shape) -> Any:
        if len(shapes) != named and not (variadic and len(shapes) > named):
            count = f"{named - results}{' or more' * variadic} operand{'s' * (variadic or named - results != 1)}"
            raise ShapeError(f"it takes {count}, but has {len(shapes) - results}")
        for position, shape in enumerate(shapes):
            if type(shape) is not ArrayShape and arrays[min(position, named)]:
                what = "the result" if position < results else f"operand {position - results}"
                raise ShapeError(f"{what} must be an array, but is {shape}")
        return method(op, *shapes)

    return guarded


class Op:
    """An opcode with its attributes, as a frozen value.

    Each field is an attribute under its name in HLO text, in the order in which XLA prints them; the field's type
    decides the syntax. A field without a default is required.

    The parameters of `infer` and `check` declare the operands: how many there are, and by the annotation
    `ArrayShape`, which must be arrays. Both methods refuse anything else before their own code runs.
    """

    __slots__ = ("__dict__", "__weakref__", "_hash")  # the dictionary holds the fields and nothing else

    opcode: ClassVar[str]
    traits: ClassVar[int] = 0
    callee_fields: ClassVar[tuple[str, ...]] = ()
    _defaults: ClassVar[dict[str, Any]]  # of every field, in order; MISSING for one that is required
    _required: ClassVar[tuple[str, ...]]

    if not TYPE_CHECKING:
        # `dataclass` would compile these methods anew for each opcode, which takes longer than compiling a module.

        def __init__(self, *args, **keywords):
            _set_hash(self, None)
            values = vars(self)
            values.update(self._defaults)
            if len(args) == len(values) == len(self.__match_args__) and not keywords:
                values.update(zip(self.__match_args__, args, strict=True))
            elif args or keywords or self._required:
                given = dict(zip(self.__match_args__, args, strict=False), **keywords)
                values.update(given)
                is_known = len(given) == len(args) + len(keywords) and len(values) == len(self._defaults)
                if not is_known or not all(map(given.__contains__, self._required)):
                    raise TypeError(f"{type(self).__name__} takes {list(self._defaults)}, not {args} and {keywords}")
            self.__post_init__()

        def __setattr__(self, name, value):
            raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")

        def __hash__(self):
            if self._hash is None:
                _set_hash(self, hash(tuple(self.__dict__.values())))
            return self._hash

        def __getstate__(self):
            return (vars(self),)  # without the hash, which differs from one process to the next

        def __setstate__(self, state):
            _set_hash(self, None)
            vars(self).update(*state)

    def __post_init__(self) -> None:
        """An op may complete its fields here."""

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and self.__dict__ == other.__dict__

    if TYPE_CHECKING:

        def __hash__(self) -> int: ...

    def __init_subclass__(cls) -> None:
        for name in ("infer", "check"):
            if name in vars(cls):
                setattr(cls, name, _guarded(vars(cls)[name], results=int(name == "check")))

    def infer(self, *operands: Any, **_: Any) -> Shape:
        """The result shape, without layouts. Raises ShapeError where operands and attributes do not fit."""
        raise ShapeError("the result shape cannot be inferred, so it must be written")

    def check(self, result: Any, *operands: Any, **_: Any) -> None:
        """Raise ShapeError unless `result` suits the operands. Ops whose result is partly free override this."""
        inferred = self.infer(*operands)
        if not compatible(result, inferred):
            raise ShapeError(f"the result is written as {result}, but the operands give {inferred}")

    def commutes(self, type: ElementType) -> bool:
        """Whether its two operands of that type may be swapped."""
        return bool(self.traits & Trait.COMMUTATIVE)

    @property
    def has_side_effect(self) -> bool:
        """Whether the op itself has one, whatever its callees do."""
        return bool(self.traits & Trait.SIDE_EFFECT)

    @property
    def callees(self) -> tuple[Computation, ...]:
        found: tuple[Computation, ...] = ()
        for name in self.callee_fields:
            value = getattr(self, name)
            found += value if isinstance(value, tuple) else () if value is None else (value,)
        return found

    @property
    def stored_callees(self) -> tuple[Computation, ...]:
        """In the order in which XLA stores them, which shows in protos and in the order of printed computations."""
        return self.callees

    def map_callees(self, change: Callable[[Computation], Computation]) -> Self:
        changes: dict[str, Any] = {}
        for name in self.callee_fields:
            if (value := getattr(self, name)) is not None:
                changes[name] = tuple(map(change, value)) if isinstance(value, tuple) else change(value)
        return self.replace(**changes) if changes else self

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


_set_hash = vars(Op)["_hash"].__set__
_Handler = TypeVar("_Handler")


class OpTable(dict[type[Op], _Handler]):
    """One concern's function for each op class."""

    def handles(self, *classes: type[Op]) -> Callable[[_Handler], _Handler]:
        def declare(handler: _Handler) -> _Handler:
            assert self.keys().isdisjoint(classes), f"one of {classes} is in the table already"
            self.update(dict.fromkeys(classes, handler))
            return handler

        return declare


OPCODES: dict[str, type[Op]] = {}
_OpClass = TypeVar("_OpClass", bound=type[Op])


def always_printed(*, default: Any, kw_only: bool = False) -> Any:
    """An optional attribute that XLA prints even where it has its default value."""
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"always_printed": True})


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, always_printed))
def attributes(cls: _OpClass) -> _OpClass:
    """Make the fields of a base class that several opcodes share."""
    doc, cls.__doc__ = cls.__doc__, "-"  # or `dataclass` would work one out from the signature
    fields = dataclasses.fields(dataclasses.dataclass(init=False, repr=False, eq=False)(cls))  # type: ignore[arg-type]
    cls.__doc__, cls._defaults = doc, {field.name: field.default for field in fields}
    cls._required = tuple(field.name for field in fields if field.default is dataclasses.MISSING)
    cls.callee_fields = tuple(field.name for field in fields if "Computation" in str(field.type))
    return cls


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, always_printed))
def opcode(name: str, *, traits: int = 0) -> Callable[[_OpClass], _OpClass]:
    """Declare an opcode. It also has the traits of its base class."""

    def declare(cls: _OpClass) -> _OpClass:
        cls.opcode, cls.traits = name, cls.traits | traits
        OPCODES[name] = cls
        return attributes(cls) if cls.__annotations__ else cls  # most opcodes add no field to those of their base

    return declare


attributes(Op)


class Field(NamedTuple):
    """An op's attribute, as readers and printers see it."""

    name: str
    type: str  # the annotation, less `| None`; it decides the syntax
    default: Any
    always_printed: bool

    @property
    def required(self) -> bool:
        return self.default is dataclasses.MISSING


def fields_of(op_class: type) -> dict[str, Field]:
    """By name, in the order of their declaration."""
    return _cached_fields(op_class)


@cache
def _cached_fields(op_class: type) -> dict[str, Field]:
    return {
        field.name: Field(
            field.name, str(field.type).removesuffix(" | None"), field.default, "always_printed" in field.metadata
        )
        for field in dataclasses.fields(op_class)
    }
