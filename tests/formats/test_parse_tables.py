"""The parse tables that are kept beside the grammars."""

import pytest

from hlo_tools.formats import parse_tables
from tools.write_parse_tables import GRAMMARS


@pytest.mark.parametrize("name", GRAMMARS)
def test_the_table_is_that_of_the_grammar(name, monkeypatch):
    built = parse_tables.build_table(name, GRAMMARS[name])
    monkeypatch.setattr(parse_tables, "build_table", None)
    assert parse_tables.load_table(name, GRAMMARS[name]) == built, "run python -m tools.write_parse_tables"


def test_a_table_that_is_out_of_date_is_built_anew():
    assert list(parse_tables.load_table("hlo", ["integers"]).starts) == ["integers"]
