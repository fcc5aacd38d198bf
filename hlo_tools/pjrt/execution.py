"""The runs that execute.ll leaves to Python: on several devices, on other platforms, and those that are in error."""

from __future__ import annotations

import array
from collections.abc import Mapping, Sequence

from hlo_tools.errors import HloError
from hlo_tools.ir.types import Array
from hlo_tools.pjrt import buffers, records
from hlo_tools.pjrt.buffers import Held
from hlo_tools.pjrt.client import Device, device_at, device_of_memory
from hlo_tools.pjrt.entries import Code, StatusError, entry
from hlo_tools.pjrt.executables import LoadedExecutable, executable_at
from hlo_tools.pjrt.ffi import run_context
from hlo_tools.pjrt.forms import form_of
from hlo_tools.pjrt.native import native
from hlo_tools.pjrt.plans import executor_of, share_pool
from hlo_tools.pjrt.records import Record, read_words, words_at
from hlo_tools.platforms.distributed import Distributed
from hlo_tools.runtime.device_buffer import DeviceBuffer
from hlo_tools.runtime.distributed.collectives import reaches_others
from hlo_tools.runtime.feeds import Feeds, RunContext


def _feeds(context: RunContext) -> Feeds:
    """What the host calls of one device may use."""
    feeds = Feeds()
    feeds.context = context
    return feeds


def _devices(call: Record, loaded: LoadedExecutable) -> dict[int, Device]:
    """Those that the call has arguments for, by their places in the grid."""
    devices = loaded.devices
    if call.device and loaded.request.options.is_portable:
        devices = {0: device_at(call.device)}
    elif call.device:
        devices = {n: device for n, device in devices.items() if device.address == call.device}
    if len(devices) != call.device_count:
        problem = f"{loaded.name} runs on {len(devices)} device(s) here, but got arguments for {call.device_count}"
        raise HloError(problem)
    return devices


def _held_arguments(loaded: LoadedExecutable, handles: Sequence[int], device: Device) -> list[Held]:
    if len(handles) != len(loaded.parameters):
        counts = f"{len(handles)} buffers but compiled program expected {len(loaded.parameters)}"
        raise HloError(f"Execution supplied {counts} buffers")
    arguments = list(map(Held, handles))
    for n, held in enumerate(arguments):
        if (home := device_of_memory(held.memory)) is not device:
            raise HloError(f"argument {n} of {loaded.name} is on device {home.id}, but must be on device {device.id}")
    return arguments


def _refuse_clashes(handles: Sequence[int], donated: frozenset[int]) -> None:
    first_uses: dict[int, int] = {}
    for n, handle in enumerate(handles):
        if (first := first_uses.setdefault(handle, n)) != n and (n in donated or first in donated):
            what = "donate the same buffer twice" if {first, n} <= donated else "donate a buffer which is also used"
            raise HloError(f"Attempt to {what} in one call: it is argument {first} and argument {n}")


def _arrays(loaded: LoadedExecutable, arguments: Sequence[Held]) -> list[Array]:
    return [held.array() for held, form in zip(arguments, loaded.parameters, strict=True) if not form.is_token]


def _run_on_host(loaded: LoadedExecutable, arguments: Mapping[int, list[Array]], call: Record) -> list[list[Array]]:
    context = run_context(call)
    compiled, feeds = loaded.compiled, {n: _feeds(context) for n in arguments}
    if not isinstance(compiled, Distributed):
        return [compiled.run(own, feeds=feeds[n]) for n, own in arguments.items()]
    if not _exchanges(compiled):
        return compiled.run_in_turn(arguments, feeds)
    homes = [loaded.client.device(id).process for id in loaded.device_ids]
    if not loaded.client.processes or len(set(homes)) == 1:
        return compiled.run_local(arguments, feeds=feeds)
    with loaded.client.processes.transport(homes) as transport:
        return compiled.run_local(arguments, transport, feeds)


def _exchanges(compiled: Distributed) -> bool:
    """Whether its devices may wait for one another. If not, each process can run it when it likes."""
    if (executor := executor_of(compiled)) is None:
        return True
    return any(reaches_others(call.instr.op) for call in executor.program.host_calls)


def _run_on_device(
    loaded: LoadedExecutable, arguments: Sequence[Held], donated: frozenset[int], call: Record
) -> list[DeviceBuffer] | None:
    """Without waiting for it. None unless the platform has such runs, and all is in its memory and in its order."""
    executor, forms = loaded.compiled.device_executor, [*loaded.parameters, *loaded.results]
    pairs = enumerate(zip(arguments, loaded.parameters, strict=True))
    taken = [(n, held, form) for n, (held, form) in pairs if not form.is_token]
    if executor is None or not all(form.is_row_major for form in forms) or set(loaded.result_kinds) - {"device"}:
        return None
    given = [held.on_device for _, held, form in taken if held.on_device and held.form is form]
    if len(given) != len(taken):
        return None
    claimed = {position for position, (n, held, _) in enumerate(taken) if n in donated and held.claim()}
    return executor.enqueue(given, claimed, _feeds(run_context(call)))


def _run(
    loaded: LoadedExecutable, arguments: Mapping[int, list[Held]], donated: frozenset[int], call: Record
) -> Sequence[Sequence[Array | DeviceBuffer]]:
    if len(arguments) == 1:
        (only,) = arguments.values()
        if (results := _run_on_device(loaded, only, donated, call)) is not None:
            return [results]
    return _run_on_host(loaded, {n: _arrays(loaded, own) for n, own in arguments.items()}, call)


def _result_buffers(loaded: LoadedExecutable, values: Sequence[Array | DeviceBuffer], device: Device) -> list[int]:
    remaining, handles = iter(values), []
    for form, kind in zip(loaded.results, loaded.result_kinds, strict=True):
        memory = device.memories[kind]
        if form.is_token:
            handles.append(buffers.allocated(form, memory))
        elif isinstance(value := next(remaining), DeviceBuffer):
            handles.append(buffers.owning(value, form, memory))
        else:  # a dynamic size is known only now
            handles.append(buffers.adopted(value, form_of(form.type, value.shape, form.minor_to_major), memory))
    return handles


def _answer(call: Record, results: Sequence[Sequence[int]]) -> None:
    for address, handles in zip(words_at(call.result_lists, call.device_count), results, strict=True):
        words_at(address, len(handles))[:] = handles
    if call.events:
        words_at(call.events, call.device_count)[:] = [native.ready_event] * call.device_count


def _spoil(loaded: LoadedExecutable, handles: Sequence[int]) -> None:
    """Delete the results of a run that did not finish. Its tokens stay, since JAX passes them to later runs."""
    for form, handle in zip(loaded.results, handles, strict=True):
        if not form.is_token:
            native.buffer_delete(handle)


def _abandon(call: Record) -> None:
    """After Ctrl-C a run gives deleted results. With an error, the client would raise that and not the interrupt."""
    loaded, results = executable_at(call.executable), []
    for device in _devices(call, loaded).values():
        pairs = zip(loaded.results, map(device.memories.__getitem__, loaded.result_kinds), strict=True)
        empty = records.Storage()
        results.append([buffers.allocated(*x) if x[0].is_token else buffers.wrapping(empty, *x) for x in pairs])
        _spoil(loaded, results[-1])
    _answer(call, results)


@entry("LoadedExecutable_Execute", records.Execute, after_interrupt=_abandon)
def _execute(call: Record) -> None:
    loaded = executable_at(call.executable)
    if records.Executable.from_address(call.executable).is_deleted:
        raise StatusError(Code.FAILED_PRECONDITION, f"the executable {loaded.name} has been deleted")
    if loaded.cpu_executor:
        share_pool(loaded.cpu_executor)  # after a fork, this is why the run is here
    kept = read_words(records.ExecuteOptions.from_address(call.options).kept) if call.options else ()
    devices, donated = _devices(call, loaded), loaded.donated.difference(kept)
    arguments = {}
    for (n, device), address in zip(devices.items(), words_at(call.argument_lists, len(devices)), strict=True):
        handles = list(words_at(address, call.argument_count))
        _refuse_clashes(handles, donated)
        arguments[n] = _held_arguments(loaded, handles, device)
    results = zip(_run(loaded, arguments, donated, call), devices.values(), strict=True)
    _answer(call, [_result_buffers(loaded, values, device) for values, device in results])
    for held in arguments.values():
        for n in donated:
            held[n].claim()


@entry("enqueue_run", records.Execute, after_interrupt=_abandon)
def _enqueue_planned(call: Record) -> None:
    """The usual case of `_run_on_device`. Native code does the work for each buffer, of which there may be hundreds."""
    loaded, arguments = executable_at(call.executable), words_at(call.argument_lists, 1)[0]
    executor, handles = loaded.compiled.device_executor, words_at(arguments, call.argument_count)
    assert executor is not None
    claimed = {n for n in loaded.donated if native.buffer_claim(handles[n])}
    feeds = _feeds(run_context(call)) if executor.program.host_calls else None
    results = executor.enqueue(native.owners_of(arguments, call.argument_count), claimed, feeds)
    addresses = array.array("Q", [x.address for x in results])
    native.wrap_results(loaded.plan, results, addresses.buffer_info()[0], words_at(call.result_lists, 1)[0])


def _abandon_native(run: Record) -> None:
    call = records.Execute.from_address(run.call)
    loaded = executable_at(call.executable)
    _spoil(loaded, words_at(words_at(call.result_lists, 1)[0], len(loaded.results)))


@entry("finish_run", records.Unfinished, after_interrupt=_abandon_native)
def _finish_native(run: Record) -> None:
    call = records.Execute.from_address(run.call)
    executor = executable_at(call.executable).cpu_executor
    assert executor is not None
    executor.finish_at(run.block, run.request, _feeds(run_context(call)))
