"""Kernel shapes. Each target has a table of them, and a fusion's hero picks one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from hlo_tools.analysis.fusions import hero_of
from hlo_tools.backend.schedules import Schedule, require
from hlo_tools.errors import InternalError
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.op import Op

_Machine = TypeVar("_Machine")
_Kernel = TypeVar("_Kernel")


class KernelShape(NamedTuple, Generic[_Machine, _Kernel]):
    """Both functions take the fusion's body and its hero, or its root if it has none."""

    kinds: tuple[type[Schedule], ...]  # of the schedules that `choose` gives and `emit` takes
    choose: Callable[[Computation, Instruction, _Machine], Schedule]
    emit: Callable[[_Kernel, Computation, Instruction, Any], None]

    def apply(self, kernel: _Kernel, body: Computation, hero: Instruction, schedule: Schedule) -> None:
        kinds = " or ".join(kind.kind for kind in self.kinds)
        require(type(schedule) in self.kinds, f"its kind must be {kinds}, not {schedule.kind}")
        self.emit(kernel, body, hero, schedule)


LazyShape = Callable[[], KernelShape[_Machine, _Kernel]]  # it imports the shape's code


class KernelShapeTable(NamedTuple, Generic[_Machine, _Kernel]):
    nest: KernelShape[_Machine, _Kernel]  # for a fusion with no hero
    heroes: Mapping[type[Op], KernelShape[_Machine, _Kernel] | LazyShape[_Machine, _Kernel]]

    @property
    def kinds(self) -> tuple[type[Schedule], ...]:
        shapes = self.nest, *map(self._row, self.heroes)
        return tuple(dict.fromkeys(kind for shape in shapes for kind in shape.kinds))

    def find(self, body: Computation) -> tuple[KernelShape[_Machine, _Kernel], Instruction]:
        """The kernel shape of a fusion, and the instruction that its functions take as the hero."""
        hero = hero_of(body)
        if hero is None:
            return self.nest, body.root
        if type(hero.op) not in self.heroes:
            raise InternalError(f"{hero.op.opcode} is a hero, but this target's HERO_KERNELS has no row for it")
        return self._row(type(hero.op)), hero

    def _row(self, op_class: type[Op]) -> KernelShape[_Machine, _Kernel]:
        row = self.heroes[op_class]
        return row if isinstance(row, KernelShape) else row()
