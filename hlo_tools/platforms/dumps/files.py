"""Writing a module before, between and after passes, under the file names of XLA's dumps."""

from __future__ import annotations

import gzip
import itertools
import json
import os
import platform
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from hlo_tools.formats.output_files import write_error, writing_to_stdout
from hlo_tools.ir.module import Module
from hlo_tools.options import Options
from hlo_tools.passes.driver import Observer
from hlo_tools.passes.registry import Pass
from hlo_tools.platforms.dumps.styles import styled_text
from hlo_tools.platforms.selection import PlatformPipeline

_LONGEST_NAME = 120  # in bytes; it leaves room for the rest of a file name
_module_numbers = itertools.count()


class Dump:
    """The files of one module in a dump folder. With no folder, text goes to stdout and the rest nowhere."""

    def __init__(self, module: Module, options: Options) -> None:
        number = next(_module_numbers)
        name = re.sub(r"[/\\\[\]\s\0]", "_", module.name)
        name = name if len(name.encode(errors="replace")) <= _LONGEST_NAME else ""
        stamp = f"{time.time_ns() // 1000}." if options.xla_dump_include_timestamp else ""
        self._prefix = f"{stamp}module_{number:04}.{name}".removesuffix(".")
        self._folder = None if options.xla_dump_to in ("", "-") else Path(options.xla_dump_to)
        if self._folder and options.xla_dump_hlo_to_subfolder:
            self._folder = self._folder / (name.strip(".") or "module") / f"{platform.node()}_{os.getpid()}"
        self.options = options
        self.is_wanted = _finds(options.xla_dump_hlo_module_re, module.name) and (
            not 0 <= options.xla_dump_max_hlo_modules <= number
        )
        self.takes_binary = self.is_wanted and self._folder is not None
        snapshots = options.xla_dump_hlo_snapshots or options.xla_dump_hlo_unoptimized_snapshots
        self.takes_snapshots = self.takes_binary and snapshots
        others = options.xla_dump_hlo_as_proto or options.xla_dump_hlo_as_dot or options.xla_dump_hlo_snapshots
        implied = not (self._folder and others)
        self.takes_page = self.takes_binary and options.xla_dump_hlo_as_html
        self.takes_text = self.is_wanted and (options.xla_dump_hlo_as_text or (implied and not self.takes_page))

    def write_module(self, label: str, module: Module, steps: Sequence[tuple[str, str]] = ()) -> None:
        """`steps` are the passes that led to it, each with the text that it left. Only a page shows them."""
        if self.takes_page:
            assert self.options.html_renderer, "options with xla_dump_hlo_as_html come from user_options"
            self.write_text(f"{label}.html", self.options.html_renderer(module, steps))
        if self.takes_text:
            self.write_text(f"{label}.txt", styled_text(module, self.options))
        if self.takes_binary and self.options.xla_dump_hlo_as_dot:
            from hlo_tools.analysis.origins import Origins
            from hlo_tools.formats.dot import Drawing

            module.name_uniquely()
            self.write_text(f"{label}.dot", Drawing(module, Origins(module).of, open_fusions=True).text)
        if self.takes_binary and self.options.xla_dump_hlo_as_proto:
            from hlo_tools.formats.proto import module_bytes

            data = module_bytes(module, wrapped=True)
            if self.options.xla_dump_compress_protos:
                self.write(f"{label}.hlo.pb.gz", gzip.compress(data, mtime=0))
            else:
                self.write(f"{label}.hlo.pb", data)

    def write_text(self, suffix: str, text: str) -> None:
        if self._folder:
            self.write(suffix, text.encode(errors="surrogateescape"))
            return
        name = f"{self._prefix}.{suffix}"
        with writing_to_stdout():
            sys.stdout.write(f"*** Begin {name} ***\n{text}\n*** End {name} ***\n")
            sys.stdout.flush()

    def write(self, suffix: str, data: bytes) -> None:
        assert self._folder is not None
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / f"{self._prefix}.{suffix}").write_bytes(data)
        except OSError as error:
            raise write_error(f"cannot dump to {self._folder}", error) from None


class PassDumper(Observer):
    """Dumps one module on its way through the pipeline of one platform. `buffers` gives its buffer assignment."""

    def __init__(
        self, dump: Dump, module: Module, pipeline: PlatformPipeline, buffers: Callable[[Module, Options], str] | None
    ) -> None:
        self._dump, self._pipeline, self._buffers = dump, pipeline, buffers
        self._steps = itertools.count()
        self._last_pass, self._changed = "pipeline-start", True
        self._texts = [("input", module.to_text(large_constants=False))] if dump.takes_page else []
        # XLA's compilers and its hlo-opt spell these two names differently.
        self._final = f"{pipeline.platform}_after_optimizations" if pipeline.compiles else "after_optimization"
        dump.write_module("before_optimizations" if pipeline.compiles else "before_optimization", module)
        if dump.takes_binary:
            dump.write("debug_options", "".join(_option_lines(dump.options)).encode(errors="surrogateescape"))

    def before_pass(self, pass_: Pass, module: Module) -> bool:
        self._write_step(pass_.name, module)
        return True

    def after_pass(self, pass_: Pass, module: Module, changed: bool) -> None:
        self._last_pass, self._changed = pass_.name, changed
        if changed and self._dump.takes_page:
            self._texts.append((pass_.name, module.to_text(large_constants=False)))

    def finish(self, module: Module) -> None:
        self._write_step("pipeline-end", module)
        self._dump.write_module(self._final, module, self._texts)
        if (buffers := self._buffers) and module.is_scheduled and self._dump.takes_text:
            self._dump.write_text(f"{self._final}-buffer-assignment.txt", buffers(module.clone(), self._dump.options))

    def _write_step(self, next_pass: str, module: Module) -> None:
        options, pipeline = self._dump.options, self._pipeline.name
        pattern = options.xla_dump_hlo_pass_re
        if not pattern or not _finds(options.xla_dump_hlo_pipeline_re, pipeline):
            return
        if self._changed if pattern == ".*" else _finds(pattern, self._last_pass) or _finds(pattern, next_pass):
            label = f"{next(self._steps):04}.{pipeline}.after_{self._last_pass}.before_{next_pass}"
            self._dump.write_module(label, module)
        self._changed = False  # if the next pass is skipped, the module is still this one


def _option_lines(options: Options) -> Iterator[str]:
    """A DebugOptions in protobuf text, whose scalars are spelled as JSON's are."""
    for name, value in options.changed().items():
        for item in value if isinstance(value, tuple) else [value]:
            yield f"{name}: {json.dumps(item, ensure_ascii=False, default=str)}\n"


def _finds(pattern: str, name: str) -> bool:
    return re.search(pattern, name) is not None
