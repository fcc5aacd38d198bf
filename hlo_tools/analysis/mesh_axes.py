"""Numbering the meshes and axes in attributes that the IR keeps as text, so that the user's names do not show.

`Sharding.anonymized` does the same for a sharding.
"""

from __future__ import annotations

import re

from hlo_tools.ir.entries import STRING, frontend_entries
from hlo_tools.ir.module import Module

_NOTE = rf'\{{(?:{STRING}|[^{{}}"]|\{{[^{{}}"]*\}})*+\}}'
_METADATA = re.compile(rf",? ?metadata=(?:\{{\s*{_NOTE}(?:,\s*{_NOTE})*\s*\}}|{_NOTE})")
_AXIS = re.compile(r"'(?:[^'\\]|\\.)*+'")
_SHARDY_AXIS = re.compile(r'\\*"([^"\\]*)\\*"')
_SHARDY_MESH = re.compile(r"(?<=@)[\w.$-]+|[\w.$-]+(?= = \\*\"?#sdy\.mesh)")


def anonymized_text(text: str) -> str:
    """For replica groups or a domain. Each declares the axes that it uses, so they are numbered within the text."""
    names: dict[str, str] = {}
    return _AXIS.sub(lambda x: names.setdefault(x[0], f"'axis_{len(names)}'"), _METADATA.sub("", text))


class ShardyNames:
    """For the `xla.sdy.*` frontend attributes, which refer to meshes that the module's header declares."""

    def __init__(self, module: Module) -> None:
        self._axes: dict[str, str] = {}
        self._meshes: dict[str, str] = {}
        for key, value in frontend_entries(module.frontend_attributes):
            if key == "xla.sdy.meshes":
                self.plain(value)

    def plain(self, value: str) -> str:
        """The value as written, which may be in quotes, with axes and meshes numbered."""
        quote = '"' * value.startswith('"')
        content = value[1:-1] if quote else value
        return quote + _SHARDY_MESH.sub(self._mesh, _SHARDY_AXIS.sub(self._axis, content)) + quote

    def _axis(self, found: re.Match[str]) -> str:
        name = self._axes.setdefault(found[1], f"axis_{len(self._axes)}")
        return found.string[found.start() : found.start(1)] + name + found.string[found.end(1) : found.end()]

    def _mesh(self, found: re.Match[str]) -> str:
        return self._meshes.setdefault(found[0], f"mesh_{len(self._meshes)}")
