"""Supplies the platforms' dumps with the one format that is a report: `--xla_dump_hlo_as_html`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from hlo_tools.options import Options


def user_options(flags: Mapping[str, object] | None) -> Options:
    """`Options.of`, with the renderer of HTML pages if the flags ask for those. Commands and the API start here."""
    options = Options.of(flags)
    if not options.xla_dump_hlo_as_html:
        return options
    from hlo_tools.report.html.page import dumped_page

    return dataclasses.replace(options, html_renderer=dumped_page)
