"""The command `ptx-opt`."""

from __future__ import annotations

import re

import click

from hlo_tools.cli import streams
from hlo_tools.cli.command import command
from hlo_tools.cli.flags import output_file, time_limit
from hlo_tools.errors import HloError

_NOTES = """
The compute capability is from 7.0 to 12.1. The PTX is of version 8.7, or later where the architecture needs it.
NVIDIA's libdevice is not linked in: a call to __nv_expf stays external, with a warning. IR that LLVM cannot compile,
such as a call to llvm.exp, gives status 2. --xla_* flags are accepted and have no effect.
"""


@command(
    "ptx-opt",
    example="ptx-opt --arch=9.0 kernel.ll\nhlo-opt --platform=cuda --stage=llvm model.hlo | ptx-opt --arch=8.0",
    notes=_NOTES,
)
@click.argument("file", required=False)
@click.option(
    "--arch", required=True, metavar="X.Y", help="The compute capability, such as 8.0, 9.0a or sm_90. Required."
)
@output_file
@click.option("--opt_level", type=click.IntRange(0, 3), default=3, metavar="N", help="LLVM's -O level. Default: 3.")
@time_limit("LLVM", 600)
def main(file: str | None, arch: str, output: str, opt_level: int, timeout: float | None) -> None:
    """Optimise LLVM IR, as text or bitcode, and compile it to PTX. It needs no GPU.

    Exit status: 0 fine; 2 bad usage or input; 3 LLVM crashed or timed out, or the bug is ours.
    """
    from hlo_tools.backend.gpu.device import device_for
    from hlo_tools.formats import read_bytes
    from hlo_tools.platforms.isolation.foreign_ir import foreign_ptx

    if not arch:
        raise click.UsageError("--arch is empty")
    device = device_for(arch)
    data, name = read_bytes(streams.input_path(file))
    if not data.strip():  # to LLVM that is a module, but it is what a failed command leaves in a pipe
        raise HloError(f"{name} is empty")
    ptx = foreign_ptx(data, name, device, level=opt_level, timeout=timeout)
    if missing := sorted(set(re.findall(r"^\.extern \.func\s+(?:\(.*?\)\s+)?(__nv_\w+)", ptx, re.MULTILINE))):
        streams.warn(f"libdevice is not linked in, so the PTX only declares {', '.join(missing)}")
    streams.write(ptx, output)
