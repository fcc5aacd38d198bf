"""The kernel for thin dots: up to 64 rows times a large matrix of weights, as when a model decodes.

Packing the weights would take as long as the products, so they are read once, from where they lie, and are converted
and scaled on the way. The lanes run in the direction in which they are contiguous (`along_k`, `along_n`).

A core fetches memory up to twice as fast from several distant places as from one, since its prefetcher follows each
page by itself. So the weights that are multiplied together lie far apart, and each begins a long, contiguous *stream*.

`product` has the facts about a dot, `schedule` lists the choices, `choose` makes them, and `kernel` applies them.
"""

from hlo_tools.backend.cpu.thin.choose import choose_thin
from hlo_tools.backend.cpu.thin.kernel import emit_thin
from hlo_tools.backend.cpu.thin.schedule import ThinSchedule

__all__ = ["ThinSchedule", "choose_thin", "emit_thin"]
