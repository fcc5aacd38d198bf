"""Starting the plugin on two threads: LLVM compiles the native entries while Python loads the compiler."""

from __future__ import annotations

import os

from hlo_tools._tuning import promote_young_objects, tuned_for_compiling
from hlo_tools.backend.threads import CompilerThreads
from hlo_tools.runtime.thread_count import thread_count

_SMALLEST_PROGRAM = """module {
  func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
    %y = stablehlo.negate %x : tensor<2xf32>
    return %y : tensor<2xf32>
  }
}"""


def start() -> int:
    """The address of the PJRT_Api."""
    with tuned_for_compiling(), CompilerThreads(min(thread_count() - 1, 1)) as helper:
        from hlo_tools.backend.llvm.runtime import runtime_object

        if is_cpu := os.environ.get("HLO_TOOLS_PLATFORM", "") in ("", "cpu"):
            helper.submit(runtime_object)
        from hlo_tools.pjrt.table import api_address

        if not is_cpu:
            return api_address()
        address = helper.submit(api_address)
        _load_compiler()
        promote_young_objects()
        return address.result()


def _load_compiler() -> None:
    """A compilation imports just what compilations need: with the program in the disk cache, that is very little."""
    from hlo_tools.formats.stablehlo import parse_modules
    from hlo_tools.options import Options
    from hlo_tools.platforms.cpu import PLATFORM

    PLATFORM.build(next(parse_modules(_SMALLEST_PROGRAM, "<start>")), Options())
