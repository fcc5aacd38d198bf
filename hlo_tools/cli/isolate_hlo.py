"""The command `isolate-hlo`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import click

import hlo_tools
from hlo_tools.cli import module_output, streams
from hlo_tools.cli.command import command
from hlo_tools.cli.flags import (
    array_files,
    debug_options,
    input_format,
    one_input,
    output_file,
    output_format,
    selection,
    selection_flags,
    switch,
)
from hlo_tools.errors import HloError
from hlo_tools.options import Options

if TYPE_CHECKING:
    from hlo_tools.debug.execution.case import Case

_NOTES = """
At --height=0 each operand slot becomes a parameter. The -done or -update of an asynchronous operation comes with its
-start. Of a file with several modules, each that has the name gives one.

The interpreter computes the real values, and counts --execution over the whole program. For an instruction of the entry
it runs only what the operands depend on. An instruction that never runs has no values, nor has one in a reducer or
comparator. With --output_format=snapshot the values go into the output, which works in a pipe too.

Operands keep their shardings. What is cut from a per-device module stays per device, and so does a collective from a
manual region. What is cut from a region gets the values of partition 0, or those of all partitions if it holds a
collective.
"""


@command(
    "isolate-hlo",
    example="isolate-hlo --input=model.hlo --instruction_name=dot.7 --output=- | run-hlo-module --platform=cpu -\n"
    "isolate-hlo model.hlo --instruction_name=dot.7 --inputs=batch.npz --output=dot.hlo  # and dot.npz",
    notes=_NOTES,
)
@click.argument("file", required=False)
@click.option("--input", "named_file", metavar="FILE", help="The module, if it is not the argument.")
@click.option(
    "--instruction_name",
    required=True,
    metavar="NAME",
    help="The instruction to cut out, from any computation. Required.",
)
@output_file
@click.option(
    "--height",
    type=click.IntRange(-1),
    default=0,
    metavar="N",
    help="Keep N levels of operands too; -1 keeps all that it is computed from.",
)
@output_format
@switch("--real_values", help="Save the operands' values beside the output, as an .npz for run-hlo-module --inputs.")
@array_files("--inputs", "The module's arguments. Implies --real_values. Default: recorded or fake ones.")
@click.option(
    "--execution",
    type=click.IntRange(1),
    metavar="N",
    help="In a loop or callee, take the values of the instruction's Nth run. Implies --real_values. Default: 1.",
)
@selection_flags
@input_format
@debug_options
def main(file: str | None, named_file: str | None, options: Options, **flags: Any) -> None:
    """Cut an instruction out of a module, as a module whose parameters are its operands.

    Exit status: 0 fine; 2 bad usage or input; 3 the bug is ours.
    """
    from hlo_tools import formats
    from hlo_tools.debug.reduction.isolate import find_instructions, isolate, isolate_with_values

    if options.schedules:
        raise click.UsageError("isolate-hlo compiles nothing, so it cannot use --schedules")
    name, height, output, format = (flags[key] for key in ("instruction_name", "height", "output", "output_format"))
    held = {x.module: x for x in formats.load_all(one_input(file, named_file), selection(flags["inputs"]))}
    for module in held:
        hlo_tools.verify(module)
    found = find_instructions(list(held), name)
    if not (flags["real_values"] or flags["inputs"] or flags["execution"]):
        module_output.write_modules([isolate(*each, height, options) for each in found], format, options, output)
        return
    if len(found) > 1:
        raise HloError(f"values are saved for one module, but {len(found)} have an instruction {name!r}")
    ((module, instr),) = found
    inputs = list(flags["inputs"])
    values_path = None if format == "snapshot" else _values_path(output, inputs)
    from hlo_tools.debug.execution.case import Case
    from hlo_tools.debug.execution.devices import first_arguments

    case = Case(module, first_arguments(held[module], inputs, options, streams.warn))
    alone = isolate_with_values(case, instr, height, flags["execution"] or 1, options)
    _write(alone, format, options, output, values_path)


def _values_path(output: str, inputs: list[str]) -> str:
    if output == streams.STANDARD:
        raise click.UsageError("the values go beside the module, so name an --output, or use --output_format=snapshot")
    path = f"{os.path.splitext(output)[0]}.npz"
    if os.path.realpath(path) in map(os.path.realpath, [output, *inputs]):
        raise click.UsageError(f"the values would overwrite {path}, so name another --output")
    return path


def _write(alone: Case, format: str, options: Options, output: str, values_path: str | None) -> None:
    from hlo_tools.debug.arguments.saved import saved_arguments
    from hlo_tools.debug.execution.devices import Devices
    from hlo_tools.formats.proto import snapshot_bytes

    if values_path is None:
        if Devices.of(alone.module, options).are_several:
            raise click.UsageError("a snapshot holds the values of one device, so name an --output in another format")
        streams.write(snapshot_bytes(alone.module, list(alone.arguments)), output)
        return
    module_output.write_modules([alone.module], format, options, output)
    streams.write(saved_arguments(alone.arguments), values_path)
    streams.say(f"Saved the values in {values_path}.")
