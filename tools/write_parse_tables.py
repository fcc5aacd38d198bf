"""Rewrites the parse table beside each grammar of grammars/. Run it after changing a grammar."""

from hlo_tools.formats.parse_tables import build_table, table_path, table_text
from hlo_tools.formats.stablehlo import grammar as stablehlo
from hlo_tools.formats.text import grammar as hlo

GRAMMARS = {"hlo": hlo.STARTS, "stablehlo": stablehlo.STARTS}

if __name__ == "__main__":
    for name, starts in GRAMMARS.items():
        table_path(name).write_text(table_text(build_table(name, starts)))
