"""Writing StableHLO, in the forms that JAX writes.

`modules` walks the computations and hands each instruction, as a `site`, to its rule in `rules`. A tuple becomes the
list of its leaves. `syntax`, `constants`, `locations` and `annotations` spell what stands inside an operation.

The opcodes in `NO_COUNTERPART` are refused here. `passes/stablehlo` rewrites most of them first.
"""

from hlo_tools.formats.stablehlo_writer.modules import NO_COUNTERPART, Written, write_module
from hlo_tools.formats.stablehlo_writer.site import RULES

__all__ = ["NO_COUNTERPART", "RULES", "Written", "write_module"]
