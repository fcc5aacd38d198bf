"""Checking a GPU's tensor cores before code relies on them.

The simulator and the code generator could share one misreading of how these instructions lay out their matrices, and
only a device can show that. So the first time that a process needs one form of them, it multiplies one tile with it and
with the plain kernel. If the results differ, the plain kernel takes its place.

That gives a RuntimeWarning. Schedules that are handed in, and `hlo-opt --stage`, are not checked.
"""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from hlo_tools.analysis.fusions import hero_of
from hlo_tools.backend.compile import compile_module
from hlo_tools.backend.gpu.backend import GpuBackend
from hlo_tools.backend.gpu.contraction.choose import Candidates
from hlo_tools.backend.gpu.contraction.operands import matrix_element, memory_type
from hlo_tools.backend.gpu.contraction.schedule import GemmSchedule, Unit
from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.backend.loop_ir.nodes import MatrixElement
from hlo_tools.backend.schedules import Schedule
from hlo_tools.errors import InternalError
from hlo_tools.formats.text.modules import parse_module
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import Array
from hlo_tools.runtime.cuda.gpu_executor import load_on_gpu

_SIDE, _DEPTH = 128, 256  # of the product that is checked


class _Form(NamedTuple):
    """What decides the instructions, and the layout of their operands."""

    unit: Unit
    element: MatrixElement
    lhs_along_k: bool
    rhs_along_k: bool


class CheckedBackend(GpuBackend):
    """It needs the GPU while it compiles. Schedules that the user hands in are taken as they are."""

    def choose_schedule(self, fusion: Instruction[ops.Fusion]) -> Schedule:
        schedule, hero = super().choose_schedule(fusion), hero_of(fusion.op.calls)
        if not isinstance(schedule, GemmSchedule) or schedule.tiling.unit == "fma":
            return schedule
        element = hero and matrix_element(hero, self.device)
        assert element
        if _works(_Form(schedule.tiling.unit, element, schedule.lhs.along_k, schedule.rhs.along_k), self.device):
            return schedule
        return _plain_backend(self.device).choose_schedule(fusion)


def _plain_backend(device: GpuModel) -> GpuBackend:
    return GpuBackend(replace(device, uses_tensor_cores=False))


@cache
def _works(form: _Form, device: GpuModel) -> bool:
    module = _product(form)
    fusion, rng = module.entry.root, np.random.default_rng(0)
    # Small whole numbers make every sum exact, in any order.
    args = [rng.integers(-100, 100, x.array.dims).astype(x.array.type.dtype) for x in module.entry.parameters]
    expected = _run(module, _plain_backend(device), {}, args)
    schedule = _in_fewest_tiles(Candidates(fusion.op.calls, fusion.op.calls.root, device), form.unit)
    try:
        if np.array_equal(_run(module, GpuBackend(device), {fusion.name: schedule}, args), expected):
            return True
        problem = "gives another result than the plain kernel"
    except InternalError as error:
        problem = f"fails ({error})"
    what = f"{form.unit} on {form.element} for {device.arch}"
    warnings.warn(f"tensor cores are not used, as {what} {problem}; please report this", RuntimeWarning, stacklevel=1)
    return False


def _in_fewest_tiles(candidates: Candidates, unit: Unit) -> GemmSchedule:
    """That is one tile, except before sm_80, where shared memory cannot hold its sums."""

    def rank(schedule: GemmSchedule) -> tuple[int, ...]:
        tiling = schedule.tiling
        return math.prod(tiling.grid(candidates.c)), tiling.m.size * tiling.n.size, tiling.k, -tiling.stages

    return min((x for x in candidates if x.tiling.unit == unit), key=rank)


def _product(form: _Form) -> Module:
    """It is fused already, and so needs no pass."""
    type = memory_type(form.element)
    sides = form.lhs_along_k, form.rhs_along_k
    x, y = (f"{type}[{_SIDE},{_DEPTH}]" if along_k else f"{type}[{_DEPTH},{_SIDE}]" for along_k in sides)
    sums, parameters = (
        f"{'f32' if type.is_float else 's32'}[{_SIDE},{_SIDE}]",
        f"x = {x} parameter(0) y = {y} parameter(1)",
    )
    dims = f"lhs_contracting_dims={{{sides[0]:d}}}, rhs_contracting_dims={{{sides[1]:d}}}"
    return parse_module(f"""
        product {{ {parameters} ROOT dot = {sums} dot(x, y), {dims}, operand_precision={{high,high}} }}
        ENTRY main {{ {parameters} ROOT tile = {sums} fusion(x, y), kind=kOutput, calls=product }}""")


def _run(module: Module, backend: GpuBackend, schedules: dict[str, Schedule], args: list[Array]) -> Array:
    return load_on_gpu(compile_module(module, backend, lambda fused: fused, schedules)).run(args, False, None)[0]
