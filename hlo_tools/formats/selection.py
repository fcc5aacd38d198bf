"""What a user chooses where a file describes more than one program: the entry function, and symbolic sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from hlo_tools.errors import HloError

# From the name of each array among the entry's parameters to the sizes of the real arguments, if those are at hand.
ArgumentSizes = Callable[[list[str]], Sequence[tuple[int, ...]] | None]


class Selection(NamedTuple):
    entry: str | None = None
    dimensions: tuple[tuple[str, int], ...] = ()  # the value of each dimension variable
    argument_sizes: ArgumentSizes | None = None  # asked only if there are symbolic sizes and no `dimensions`

    @staticmethod
    def of(entry: str | None, dimensions: Mapping[str, int] | None) -> Selection:
        if not isinstance(entry, str | None):
            raise HloError(f"entry must be the name of a function, not {entry!r}")
        if not isinstance(dimensions, Mapping | None):
            raise HloError(f"dimensions must map names to sizes, as {{'b': 8}} does, not {dimensions!r}")
        for name, size in (dimensions or {}).items():
            if not hasattr(size, "__index__") or not 0 <= size < 2**63:
                raise HloError(f"the dimension {name} must be an integer from 0 to 2**63 - 1, not {size!r}")
        sizes = tuple((str(name), int(size)) for name, size in (dimensions or {}).items())
        return Selection(entry.removeprefix("@") if entry else None, sizes)


DEFAULT = Selection()


class SymbolicArray(NamedTuple):
    name: str
    text: str  # with the names of its sizes, where they have any: f32[2*b,4]


class SymbolicSignature(NamedTuple):
    name: str  # of the module
    parameters: list[SymbolicArray]
    results: list[SymbolicArray]
    variables: list[str]

    @property
    def advice(self) -> str:
        return f"give sizes, as in --dimensions={','.join(f'{name}=8' for name in self.variables)}"

    def __str__(self) -> str:
        parameters, results = (", ".join(x.text for x in part) for part in (self.parameters, self.results))
        return f"({parameters}) -> {results if len(self.results) == 1 else f'({results})'}"


class SizesNeeded(HloError):
    """A program has no form in HLO until its symbolic sizes have values. Only its signature is known."""

    def __init__(self, signature: SymbolicSignature) -> None:
        hint = f"{signature.advice}; a command that runs it also takes them from --inputs"
        super().__init__(f"{signature.name} has symbolic sizes: {signature}", hint=hint)
        self.signature = signature

    def __reduce__(self) -> tuple[object, ...]:
        return SizesNeeded, (self.signature,)
