"""The NumPy interpreter as a platform. It is the reference, so only library calls are rewritten before it runs."""

from __future__ import annotations

from hlo_tools.analysis.annotations import has_manual_regions
from hlo_tools.interpreter.evaluator import Evaluator, Watcher
from hlo_tools.interpreter.rules import step_for
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import Array
from hlo_tools.options import Options
from hlo_tools.platforms.executable import Executable
from hlo_tools.platforms.manual_regions import ManualRegions
from hlo_tools.platforms.platform import Platform
from hlo_tools.runtime.distributed.devices import Device, Grid
from hlo_tools.runtime.feeds import Feeds
from hlo_tools.runtime.host.blas_threads import limit_blas_threads
from hlo_tools.runtime.memory import require_memory, total_bytes


class Interpreted(Executable):
    def __init__(self, module: Module, options: Options, watch: Watcher | None = None) -> None:
        super().__init__(module)
        limit_blas_threads()
        self._watch = watch
        self._partitions = module.num_partitions if has_manual_regions(module) else 1
        self._evaluator = Evaluator(module.entry, ManualRegions(module).step_for if self._partitions > 1 else step_for)
        # The interpreter fuses nothing, so each value that it computes must fit by itself.
        computed = [entry.instr for body in self._evaluator.computations.values() for entry in body.entries]
        largest = max([module.entry.root, *computed], key=lambda instr: total_bytes([instr.shape]))
        require_memory(total_bytes([largest.shape]), f"%{largest.name} in the interpreter", largest.place)

    def _execute(self, args: list[Array], donate: bool, feeds: Feeds | None) -> list[Array]:
        if (count := self._partitions) == 1:
            return self._execute_on(Device(), args, feeds or Feeds())
        queues = dict(enumerate((feeds or Feeds()).shared(count)))
        return self._execute_devices(Grid(1, count), dict.fromkeys(queues, args), queues, None)[0]

    def _execute_on(self, device: Device, args: list[Array], feeds: Feeds) -> list[Array]:
        # A result may be a view of an argument or a constant, and the caller must own it.
        return [result.copy() for result in self._evaluator.run(args, feeds, self._watch, device)]


PLATFORM = Platform("interpreter", Interpreted, divides=has_manual_regions)
