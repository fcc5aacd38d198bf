"""Bad StableHLO gives an HloError with its place, and nothing else."""

import importlib.util
import random
import re

import pytest

import hlo_tools
from hlo_tools import HloError

T = "tensor<2xf32>"


def main(body):
    return f"func.func @main(%x: {T}) -> {T} {{\n{body}\nreturn %x : {T}\n}}"


@pytest.mark.parametrize(
    ("line", "column", "message"),
    [
        (f"%0 = stablehlo.add %x, %y : {T}", 24, "%y is not defined"),
        (f"%x = stablehlo.abs %x : {T}", 6, "%x is defined twice"),
        (f"%0 = linalg.add %x, %x : {T}", 6, "a dialect that is not read"),
        (f"%0:2 = stablehlo.abs %x : {T}", 1, "1 result types"),
        ("%0 = stablehlo.abs %x : tensor<2xf33>", 25, "no element type like 'f33'"),
        ("%0 = stablehlo.abs %x : tensor<*xf32>", 25, "known rank"),
        ("%0 = stablehlo.abs %x : tensor<3xf32>", 6, "written as f32[3]"),
        (f"%0 = stablehlo.abs %x : (tensor<3xf32>) -> {T}", 26, "%x is f32[2], but is used as f32[3]"),
        (f"%0 = stablehlo.reverse %x : {T}", 6, "dimensions is missing"),
        (f"%0 = stablehlo.reverse %x, dims = [0.5] : {T}", 6, "list of integers"),
        (f"%0 = stablehlo.abs %x ; {T}", 23, "unexpected ';'"),
        (f"%0 = stablehlo.constant dense<[1.0]> : {T}", 25, "has 2 elements, but this gives 1"),
        (f"%0 = stablehlo.constant dense<[[1.0], [2.0]]> : {T}", 25, "brackets"),
        ("%0 = stablehlo.constant dense<256> : tensor<i8>", 25, "values of s8"),
        (f"%0 = call @other(%x) : ({T}) -> {T}", 6, "named @other"),
        (f"%0 = call @main(%x) : ({T}) -> {T}", 6, "calls itself"),
    ],
)
def test_errors_have_a_place(line, column, message):
    with pytest.raises(HloError, match=re.escape(message)) as caught:
        hlo_tools.verify(hlo_tools.parse(main(line)))
    assert (caught.value.place.line, caught.value.place.column) == (2, column)


def nested_branches(depth):
    body = '%0 = "stablehlo.case"(%i) ({\n' * depth + f"stablehlo.return %x : {T} }}) : (tensor<i32>) -> {T}\n" * depth
    return main(f"%i = stablehlo.constant dense<0> : tensor<i32>\n{body}")


def test_nesting_has_a_limit():
    assert len(hlo_tools.parse(nested_branches(120)).computations()) == 121
    tuples = "tuple<" * 5000 + ">" * 5000
    for text in nested_branches(300), main(f"%0 = stablehlo.tuple : {tuples}"), "#a = " + "[" * 5000:
        with pytest.raises(HloError, match="nested more than"):
            hlo_tools.parse(text)


def test_bytecode_says_what_it_needs(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    (tmp_path / "program").write_bytes(b"ML\xefR\x01")
    with pytest.raises(HloError, match="needs the xla extra"):
        hlo_tools.load(tmp_path / "program")


VALID = """
#loc = loc("f"(callsite("a.py":1:2 to :3 at "b.py":4:5)))
module @m attributes {mhlo.num_partitions = 2 : i32} {
  sdy.mesh @mesh = <["a"=2]>
  func.func @main(%x: tensor<2x2xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {}]>}) -> tensor<2xf32> {
    %z = stablehlo.constant dense<0.0> : tensor<f32> loc(#loc)
    %c = stablehlo.constant dense<[[1.0, 0x7F800000], [3.0, 4.0]]> : tensor<2x2xf32>
    %0 = stablehlo.dot_general %x, %c, contracting_dims = [1] x [0] : (tensor<2x2xf32>, tensor<2x2xf32>)
      -> tensor<2x2xf32>
    %1 = stablehlo.slice %0 [0:2, 0:1] : (tensor<2x2xf32>) -> tensor<2x1xf32>
    %2 = stablehlo.broadcast_in_dim %1, dims = [1, 0] : (tensor<2x1xf32>) -> tensor<2x2xf32>
    %3 = "stablehlo.reduce_window"(%2, %z) <{padding = dense<0> : tensor<2x2xi64>,
        window_dimensions = array<i64: 1, 1>}> ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %s = chlo.next_after %a, %z : tensor<f32>, tensor<f32> -> tensor<f32>
      stablehlo.return %s : tensor<f32>
    }) : (tensor<2x2xf32>, tensor<f32>) -> tensor<2x2xf32>
    %4 = stablehlo.reduce(%3 init: %z) applies stablehlo.add across dimensions = [0]
      : (tensor<2x2xf32>, tensor<f32>) -> tensor<2xf32>
    %5 = stablehlo.while(%i = %4) : tensor<2xf32> cond {
      %t = stablehlo.compare LT, %z, %z : (tensor<f32>, tensor<f32>) -> tensor<i1>
      stablehlo.return %t : tensor<i1>
    } do { stablehlo.return %4 : tensor<2xf32> }
    return %5 : tensor<2xf32>
  }
}
"""


def test_damaged_text_gives_only_hlo_errors():
    hlo_tools.verify(hlo_tools.parse(VALID))
    generator, refused = random.Random(0), 0
    pieces = re.findall(r"\s*(?:[\w.%#@]+|\S)", VALID)
    for _ in range(600):
        damaged, at = list(pieces), generator.randrange(len(pieces))
        damaged[at : at + generator.randrange(3)] = generator.choices([*pieces, "-1"], k=generator.randrange(2))
        try:
            hlo_tools.verify(hlo_tools.parse("".join(damaged)))
        except HloError:
            refused += 1
    assert refused > 300


def test_a_repeated_line_has_its_own_operands_and_place():
    text = """func.func @main(%a: tensor<f32>, %b: tensor<f32>) -> tensor<f32> {
      %0 = stablehlo.subtract %a, %b : tensor<f32>
      %1 = stablehlo.subtract %b, %0 : tensor<f32>
      return %1 : tensor<f32>
    }"""
    entry = hlo_tools.parse(text).entry
    assert entry.root.operands[0] is entry.parameters[1] and entry.root.operands[1].operands == tuple(entry.parameters)
    assert (entry.root.place.line, entry.root.place.column) == (3, 12)
    with pytest.raises(hlo_tools.HloError, match=r":3:35: .*%9"):
        hlo_tools.parse(text.replace("%b, %0", "%b, %9"))


def test_a_repeated_line_is_checked_against_its_own_operands():
    text = """func.func @main(%a: tensor<f32>, %b: tensor<f32>, %c: tensor<2xf32>) -> tensor<f32> {
      %0 = stablehlo.subtract %a, %b : tensor<f32>
      %1 = stablehlo.subtract %0, %b : tensor<f32>
      %2 = stablehlo.subtract %1, %a : tensor<f32>
      return %2 : tensor<f32>
    }"""
    entry = hlo_tools.parse(text).entry
    assert entry.root.operands[1] is entry.parameters[0] and entry.root.place.line == 4
    for damaged in (text.replace("%1, %a", "%c, %c"), text.replace("%2 = ", "%1 = ")):
        with pytest.raises(HloError, match=r":4:\d+: "):
            hlo_tools.verify(hlo_tools.parse(damaged))
