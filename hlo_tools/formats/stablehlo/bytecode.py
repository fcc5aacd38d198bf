"""Turning MLIR bytecode into text, which takes MLIR itself as jaxlib ships it.

That runs in a process of its own, because damaged bytecode can crash it.
"""

from __future__ import annotations

import re
import subprocess
import sys

from hlo_tools.errors import HloError
from hlo_tools.formats.jax_version import require_jax

_SECONDS = 600
_VERSION = re.compile(rb"StableHLO_v(\d{1,9})\.(\d{1,9})\.(\d{1,9})")
_PRINTER = """
import sys
from jax.interpreters import mlir
from jaxlib.mlir.dialects import stablehlo

print("StableHLO_v" + stablehlo.get_current_version(), file=sys.stderr, flush=True)
with mlir.make_ir_context() as context:
    module = stablehlo.deserialize_portable_artifact(context, sys.stdin.buffer.read())
    sys.stdout.buffer.write(module.operation.get_asm(binary=True, enable_debug_info=True))
"""


def bytecode_text(data: bytes, name: str) -> str:
    """Portable artifacts, which are in the versioned dialect, come out as StableHLO too."""
    require_jax(f"{name} is MLIR bytecode, and reading that", alternative="save the program as text")
    try:
        done = subprocess.run([sys.executable, "-P", "-c", _PRINTER], input=data, capture_output=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        raise HloError(f"jaxlib did not finish reading the MLIR bytecode in {name}") from None
    if done.returncode:
        if (written := _version(data[:64])) > (installed := _version(done.stderr)) > ():
            versions = (".".join(map(str, version)) for version in (written, installed))
            problem = "{} is bytecode of StableHLO {}, and the installed jaxlib reads up to {}".format(name, *versions)
            raise HloError(problem, hint="upgrade jax and jaxlib, or save the program as text")
        reason = done.stderr.decode("utf-8", "replace").strip().rpartition("\n")[2] or "it crashed"
        raise HloError(f"jaxlib cannot read the MLIR bytecode in {name}: {reason}")
    return done.stdout.decode("utf-8", "surrogateescape")


def _version(text: bytes) -> tuple[int, ...]:
    found = _VERSION.search(text)
    return tuple(map(int, found.groups())) if found else ()
