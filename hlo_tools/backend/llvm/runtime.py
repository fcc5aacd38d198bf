"""The object code of the CPU's runtime. It needs none of the compiler, so LLVM can start on it at once."""

from __future__ import annotations

from functools import cache

from hlo_tools.backend.llvm.cache import object_code
from hlo_tools.backend.llvm.host import host_target
from hlo_tools.runtime.cpu import native


@cache
def runtime_object() -> bytes:
    target = host_target()
    return object_code(native.source(target.triple), target)
