"""What every view of `hlo-dump` is given, and what it gives back."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hlo_tools import formats
from hlo_tools.formats.module_choice import choose_dumped, choose_loaded
from hlo_tools.ir.module import Module
from hlo_tools.ir.verifier import verify

if TYPE_CHECKING:
    from rich.console import RenderableType

    from hlo_tools.formats.dump_folder import DumpedModule
    from hlo_tools.ir.graph import Instruction
    from hlo_tools.options import Options
    from hlo_tools.platforms.platform import Platform
    from hlo_tools.report.steps import PrintedStep, Recording
    from hlo_tools.report.views.xla import CompiledByXla

_ROWS = 10


class Report(NamedTuple):
    data: dict[str, Any]  # for JSON
    tables: Iterable[RenderableType]  # lazy, so that JSON does not pay for them


@dataclass
class Request:
    origin: Module | DumpedModule
    output: str
    options: Options
    flags: Mapping[str, Any]  # the command's other flags, by name
    remarks: list[str] = dataclasses.field(default_factory=list)  # warnings that came up while it was served

    @property
    def instruction(self) -> str | None:
        return self.flags.get("instruction")

    @property
    def top(self) -> int:
        return self.flags.get("top") or _ROWS

    @cached_property
    def platform(self) -> Platform | None:
        """Whose pipeline the module is to go through before it is shown."""
        passes, name = self.flags.get("passes"), self.flags.get("platform")
        if not passes and not name:
            return None
        from hlo_tools.platforms import registry

        return registry.transforms([passes]) if passes else registry.find(str(name))

    @cached_property
    def xla(self) -> CompiledByXla | None:
        """If that pipeline is real XLA's."""
        if not (self.platform and self.platform.foreign):
            return None
        from hlo_tools.report.views.xla import CompiledByXla

        return CompiledByXla(self.platform, self._end(0), self.options, self.remarks.append)

    @cached_property
    def module(self) -> Module:
        """The verified module to show: at the step that was asked for, or else at the last."""
        from hlo_tools.report.steps import find_step

        if step := self.flags.get("step"):
            module = formats.parse(find_step(self.steps(), step)[1].text)
        elif self.xla:
            module = self.xla.compilation.module()
        elif self.platform:
            return self.platform.optimize(self._end(0), self.options)
        else:
            module = self._end(-1)
        verify(module)
        return module

    def warnings(self) -> list[str]:
        """Once it has been served."""
        if not self.options.autotune_results or "module" not in vars(self):
            return self.remarks
        from hlo_tools.platforms.autotune.applying import remarks_on_skipping

        return [*self.remarks, *remarks_on_skipping(self.module.remarks)]

    @property
    def module_with_collectives(self) -> Module:
        """A platform's pipeline turns collectives into calls of its runtime, so this stops after the partitioner."""
        if self.platform and self.platform.compiles and not self.xla and not self.flags.get("step"):
            return dataclasses.replace(self.platform, pipeline=()).optimize(self._end(0), self.options)
        return self.module

    @property
    def compiled_for(self) -> str:
        """The platform that has taken `module` through its whole pipeline, if one has."""
        return self.platform.name if self.platform and not self.flags.get("step") else ""

    @cached_property
    def recording(self) -> Recording:
        """Of the pipeline that was asked for, or else of the cpu platform."""
        from hlo_tools.platforms import registry
        from hlo_tools.report.steps import record

        if self.xla:
            return self.xla.recording
        return record(self._end(0), self.platform or registry.find("cpu"), self.options)

    def steps(self) -> Iterator[PrintedStep]:
        """Those of the dump, unless there is none or a pipeline was asked for. No pass runs before they are read."""
        from hlo_tools.report.steps import dumped_steps

        if self.platform or isinstance(self.origin, Module):
            yield from self.recording.steps
        else:
            yield from dumped_steps(self.origin)

    def find(self, name: str) -> Instruction:
        from hlo_tools.debug.reduction.isolate import find_instructions

        return find_instructions([self.module], name)[0][1]

    def report(self, data: dict[str, Any], tables: Iterable[RenderableType], *ranked: str) -> Report:
        """`ranked` are the keys of the lists that --top shortens."""
        return Report(data | {key: data[key][: self.flags.get("top")] for key in ranked}, tables)

    def _end(self, which: int) -> Module:
        """The module before compilation (0) or after it (-1). A file has only one."""
        origin = self.origin
        if isinstance(origin, Module):
            return origin
        return formats.load(origin.steps[which].path if origin.steps else origin.snapshots[0])


def requests(
    path: str,
    selection: formats.Selection,
    output: str,
    options: Options,
    flags: Mapping[str, Any],
    say: Callable[[str], None],
    *,
    whole_folder: bool = False,
) -> list[Request]:
    """One for each module of a file, or for the largest module of a folder, which is also the first of them all."""
    wanted = flags.get("module")
    if path == "-" or not Path(path).is_dir():
        return [
            Request(x.module, output, options, flags) for x in choose_loaded(formats.load_all(path, selection), wanted)
        ]
    from hlo_tools.formats.dump_folder import list_dump

    chosen = choose_dumped(largest_first(list_dump(path)), wanted)
    if len(chosen) > 1:
        say(f"showing {chosen[0].title}, the largest of {len(chosen)} modules; --module chooses another")
    return [Request(x, output, options, flags) for x in (chosen if whole_folder else chosen[:1])]


def largest_first(modules: Iterable[DumpedModule]) -> list[DumpedModule]:
    return sorted(modules, key=lambda module: -input_bytes(module))


def input_bytes(module: DumpedModule) -> int:
    """Of the first file, as it was given to the compiler. No file is read, since a dump may take gigabytes."""
    return module.steps[0].path.stat().st_size if module.steps else module.snapshots[0].stat().st_size
