"""Writing modules in the format that `--output_format` names."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hlo_tools.cli import streams
from hlo_tools.errors import HloError
from hlo_tools.options import Options

if TYPE_CHECKING:
    from hlo_tools.ir.module import Module

FORMATS = ("long_txt", "short_txt", "stablehlo", "pb", "pbtxt", "module.pbtxt", "snapshot", "dot", "html")
_FOR_ONE_MODULE = ("pb", "snapshot", "html")
_MLIR_SEPARATOR = "\n// -----\n\n"  # where MLIR's tools split a file; each module numbers its locations anew


def write_modules(modules: Sequence[Module], format: str, options: Options, path: str) -> None:
    if format == "stablehlo":
        from hlo_tools.passes.stablehlo.export import stablehlo_text

        streams.write(_MLIR_SEPARATOR.join(stablehlo_text(x, options, streams.warn) for x in modules), path)
    elif format not in _FOR_ONE_MODULE:
        streams.write_texts([_text(module, format, options) for module in modules], path)
    elif len(modules) == 1:
        streams.write(_whole_file(modules[0], format), path)
    else:
        raise HloError(f"the format {format} holds one module, but there are {len(modules)}")


def _whole_file(module: Module, format: str) -> str | bytes:
    if format == "html":
        from hlo_tools.report.html.page import html_page

        return html_page(module)
    from hlo_tools.formats import proto

    return proto.module_bytes(module, wrapped=True) if format == "pb" else proto.snapshot_bytes(module)


def _text(module: Module, format: str, options: Options) -> str:
    if format == "dot":
        from hlo_tools.analysis.origins import Origins
        from hlo_tools.formats.dot import Drawing

        return Drawing(module, Origins(module).of, open_fusions=True).text
    if format.endswith("pbtxt"):  # XLA writes an HloProto under both names
        from hlo_tools.formats import proto

        return proto.module_bytes(module, wrapped=True, text=True).decode(errors="surrogateescape")
    from hlo_tools.platforms.dumps.styles import styled_text

    if format == "short_txt":
        options = dataclasses.replace(options, xla_dump_hlo_as_long_text=False)
    return styled_text(module, options)
