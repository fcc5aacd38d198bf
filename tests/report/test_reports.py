import numpy as np
import pytest

import hlo_tools
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import type_of
from hlo_tools.report.literals import literal_text
from hlo_tools.report.tables import render, size_text, table
from hlo_tools.report.views.summary import summarize, summary_tables


@pytest.mark.parametrize(
    ("array", "text"),
    [
        (np.array(True), "pred[] true"),
        (np.array([True, False]), "pred[2] {1, 0}"),
        (np.float32([0.1, 1 / 3, -0.0, -np.inf, np.nan]), "f32[5] {0.1, 0.333333343, -0, -inf, nan}"),
        (np.float16([1 / 3]), "f16[1] {0.33325}"),
        (np.complex64([1 + 2j]), "c64[1] {(1, 2)}"),
        (np.int32([[1], [2]]), "s32[2,1] {\n  {1},\n  {2}\n}"),
        (np.int32([[[[1, 2]]]]), "s32[1,1,1,2] {\n{ /*i0=0*/\n{ /*i1=0*/\n  { 1, 2 }\n}\n}\n}"),
    ],
)
def test_literals_print_as_in_xla(array, text):
    assert literal_text(ArrayShape(type_of(array.dtype), array.shape), iter([array])) == text


def test_a_long_signature_is_folded_but_counted():
    lines = "\n".join(f"p{i} = f32[256] parameter({i})" for i in range(20))
    summary = summarize(hlo_tools.parse(f"HloModule m\nENTRY e {{\n{lines}\nROOT y = f32[256] add(p0, p1)\n}}"))
    assert (summary["parameter_bytes"], summary["opcodes"]) == (20 * 1024, {"parameter": 20, "add": 1})
    assert [x["name"] for x in summary["largest"]] == ["y"]
    assert ["8", "more", "8.0", "KiB"] in map(str.split, render(summary_tables(summary)).splitlines())


def test_cells_are_neither_markup_nor_escapes():
    assert render([table(["Name"], [["[red]x\x1b[2J"]])]).endswith("[red]x\\x1b[2J\n")


def test_sizes():
    assert [size_text(n) for n in (0, 1023, 1536, 3 << 30)] == ["0 B", "1023 B", "1.5 KiB", "3.0 GiB"]
