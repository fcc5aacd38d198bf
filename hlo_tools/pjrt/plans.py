"""The plan by which execute.ll runs a program for the CPU without Python, or prepares the run of one for a GPU."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from hlo_tools.pjrt import records
from hlo_tools.pjrt.client import Device
from hlo_tools.pjrt.forms import Form
from hlo_tools.pjrt.native import native
from hlo_tools.pjrt.records import Keeper, Span
from hlo_tools.platforms.distributed import Distributed
from hlo_tools.platforms.executable import Executable
from hlo_tools.runtime.cpu.executor import CpuExecutor
from hlo_tools.runtime.cpu.native import address_of
from hlo_tools.runtime.memory import memory_bytes


def executor_of(compiled: Executable) -> Any:
    """What runs the `Program` of each device, or None if there is none or its signature is not the module's."""
    return getattr(compiled.inner if isinstance(compiled, Distributed) else compiled, "executor", None)


def cpu_executor(compiled: Executable) -> CpuExecutor | None:
    executor = executor_of(compiled)
    return executor if isinstance(executor, CpuExecutor) else None


def native_plan(
    keeper: Keeper,
    executor: CpuExecutor,
    device: Device,
    parameters: Sequence[Form],
    donated: Container[int],
    results: Sequence[Form],
    kinds: Sequence[str],
) -> int:
    """The address of a Plan. It is 0 if Python must rearrange an array, or explain that the program cannot fit."""
    image, forms = executor.image, [*parameters, *results]
    if not all(x.is_row_major for x in forms) or image.block_bytes + sum(x.nbytes for x in results) > memory_bytes():
        return 0
    arrays = [n for n, form in enumerate(forms) if not form.is_token]
    positions = [len(arrays)] * len(forms)  # a token's address goes to the spare word
    for position, n in enumerate(arrays):
        positions[n] = position
    donors = [-1] * len(forms)
    for n, donor in zip(arrays[len(executor.program.argument_bytes) :], executor.program.donations, strict=True):
        donors[n] = arrays[donor] if donor is not None and arrays[donor] in donated else -1

    plan = records.Plan(executor.start_address, device.address, block_bytes=image.block_bytes)
    taken = ((0 if x.is_token else x.address, positions[n], n in donated) for n, x in enumerate(parameters))
    plan.parameters = keeper.array(records.Parameter, taken)
    given = enumerate(zip(results, kinds, strict=True), len(parameters))
    rows = ((form.address, positions[n], device.memories[kind], donors[n]) for n, (form, kind) in given)
    plan.results = keeper.array(records.Result, rows)
    plan.image, plan.relocations = (Span(address_of(x), len(x)) for x in (image.words, image.relocations))
    plan.addresses, plan.pool = 8 * image.addresses, 8 * image.POOL
    plan.user_data = 8 * (executor.user_data_word or image.addresses + len(arrays))  # or else the spare word
    plan.is_parallel = share_pool(executor)
    return keeper.address(plan)


def device_plan(
    keeper: Keeper,
    device: Device,
    parameters: Sequence[Form],
    donated: Container[int],
    results: Sequence[Form],
    kinds: Sequence[str],
) -> int:
    """The address of a Plan, or 0 unless all leaves are arrays in the device's own memory and order."""
    if any(x.is_token or not x.is_row_major for x in (*parameters, *results)) or set(kinds) - {"device"}:
        return 0
    plan = records.Plan(device=device.address, is_on_device=True)
    plan.parameters = keeper.array(records.Parameter, ((x.address, n, n in donated) for n, x in enumerate(parameters)))
    plan.results = keeper.array(records.Result, ((x.address, 0, device.memories["device"], -1) for x in results))
    return keeper.address(plan)


def share_pool(executor: CpuExecutor) -> bool:
    """Tell native code where the thread pool is, if the program needs it."""
    if pool := executor.pool():
        native.globals.pool = pool
    return bool(pool)
