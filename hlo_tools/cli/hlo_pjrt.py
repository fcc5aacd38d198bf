"""The command `hlo-pjrt`."""

from __future__ import annotations

import click

from hlo_tools.cli import streams
from hlo_tools.cli.command import command


@command("hlo-pjrt", example="hlo-pjrt -o libpjrt_hlo.so")
@click.option("--output", "-o", required=True, metavar="FILE", help="The shared library to write. Required.")
def main(output: str) -> None:
    """Write the PJRT plugin as a shared library that exports GetPjrtApi, for clients that are not Python.

    The library starts this Python, with its packages, so write it on the machine that uses it. JAX does not need it.

    Exit status: 0 fine; 2 bad usage, or this Python has no shared library; 3 the bug is ours.
    """
    from hlo_tools.pjrt.library.loader import plugin_library

    streams.write(plugin_library(), output)
