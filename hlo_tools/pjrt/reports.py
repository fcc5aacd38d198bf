"""What a client may ask about a compiled program: its optimised module, its cost and its memory."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence

from hlo_tools.errors import HloError
from hlo_tools.ir.module import Module
from hlo_tools.pjrt import records
from hlo_tools.pjrt.entries import cancel, entry
from hlo_tools.pjrt.executables import LoadedExecutable, Program, executable_at
from hlo_tools.pjrt.forms import Form
from hlo_tools.pjrt.named_values import named_values
from hlo_tools.pjrt.plans import executor_of
from hlo_tools.pjrt.records import FOREVER, Address, Record, Word
from hlo_tools.pjrt.wire import field

_FORMAT = FOREVER.text("hlo_with_config")
_Sizes = records.record("Sizes", code=Word, arguments=Word, results=Word, aliased=Word, temporaries=Word)


def _with_config(loaded: LoadedExecutable) -> bytes:
    """An HloModuleProtoWithConfig."""
    from hlo_tools.formats.proto.writer import module_message

    message, open_shardings = module_message(loaded.optimized), loaded.request.options.open_shardings
    config = field(1, message.host_program_shape.SerializeToString())
    config += field(4, loaded.replicas) + field(5, loaded.partitions)
    for number, side in (27, "output"), (33, "parameters"):
        config += field(number, bytes(map(bool, open_shardings[side] or [False])))
    return field(1, message.SerializeToString()) + field(2, config)


@entry("Executable_OptimizedProgram", after_interrupt=cancel, executable=Address, program=Address)
def _optimized_program(args: Record) -> None:
    """The client first asks for the size, and then gives the room."""
    data, program = _with_config(executable_at(args.executable)), Program.from_address(args.program)
    if program.code.address:
        if program.code.count < len(data):
            raise HloError(f"the program needs {len(data)} bytes, but there is room for {program.code.count}")
        ctypes.memmove(program.code.address, data, len(data))
    program.code.count, program.format = len(data), _FORMAT


def cost_counts(module: Module) -> dict[str, float]:
    from hlo_tools.analysis.cost import Costs

    cost = Costs().total(module.entry)
    counts = {"flops": cost.flops, "transcendentals": cost.transcendentals, "bytes accessed": cost.bytes}
    return {name: float(count) for name, count in counts.items()}


@entry("Executable_GetCostAnalysis", after_interrupt=cancel, executable=Address, count=Word, values=Address)
def _cost_analysis(args: Record) -> None:
    loaded = executable_at(args.executable)
    values = named_values(loaded.keeper, cost_counts(loaded.optimized))
    args.count, args.values = values.count, values.address


def _code_bytes(loaded: LoadedExecutable) -> int:
    return sum(map(len, loaded.cpu_executor.program.code.objects)) if loaded.cpu_executor else 0


@entry("Executable_SizeOfGeneratedCodeInBytes", executable=Address, nbytes=Word)
def _generated_code_size(args: Record) -> None:
    args.nbytes = _code_bytes(executable_at(args.executable))


@entry("Executable_GetCompiledMemoryStats", executable=Address, device=_Sizes, host=_Sizes, peak=Word)
def _memory_stats(args: Record) -> None:
    """Those of one device. What lies in a memory of another kind than `device` counts for the host."""
    loaded = executable_at(args.executable)
    for sizes, is_device in (args.device, True), (args.host, False):
        parameters = _of_kind(loaded.parameters, loaded.parameter_kinds, is_device)
        sizes.arguments = sum(parameters.values())
        sizes.results = sum(_of_kind(loaded.results, loaded.result_kinds, is_device).values())
        sizes.aliased = sum(parameters.get(n, 0) for n in _overwritten(loaded))
        sizes.code, sizes.temporaries = (_code_bytes(loaded), loaded.compiled.temp_bytes) if is_device else (0, 0)
    args.peak = args.device.arguments + args.device.results - args.device.aliased + args.device.temporaries
    later = (args.struct_size - ctypes.sizeof(args)) // 8  # totals that newer clients have too
    if later > 0:
        records.words_at(ctypes.addressof(args) + ctypes.sizeof(args), later)[:] = [args.peak, *[0] * (later - 1)]


def _of_kind(forms: Sequence[Form], kinds: Sequence[str], is_device: bool) -> dict[int, int]:
    return {n: form.nbytes for n, form in enumerate(forms) if (kinds[n] == "device") == is_device}


def _overwritten(loaded: LoadedExecutable) -> Iterable[int]:
    """The parameters whose memory a result takes, if they are donated."""
    program = getattr(executor_of(loaded.compiled), "program", None)
    arrays = [n for n, form in enumerate(loaded.parameters) if not form.is_token]
    return [arrays[donor] for donor in program.donations if donor is not None] if program else []
