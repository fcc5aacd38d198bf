"""What a newer XLA wrote is kept, is written back in its own format, survives every pass, and stops a run."""

import re

import pytest

import hlo_tools
from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.formats import load_bytes
from hlo_tools.formats.proto import module_bytes
from hlo_tools.formats.proto.schema import message_class
from tests.commands import invoke

# Without what is planted, `a` and `b` merge and fold, `dead` goes, and `same` is removed as an identity.
TEMPLATE = """HloModule m{header}

sum {{
  p = f32[] parameter(0){parameter}
  q = f32[] parameter(1)
  ROOT s = f32[] add(p, q)
}}{computation}

ENTRY main {{
  x = f32[4] parameter(0)
  c = f32[4] constant({{1, 2, 3, 4}}){constant}
  zero = f32[] constant(0)
  a = f32[4] {opcode}(c){attribute}
  b = f32[4] {opcode}(c){attribute}
  dead = f32[4] {opcode}(x){attribute}
  same = f32[4] transpose(x), dimensions={{0}}{transpose}
  total = f32[] reduce(x, zero), dimensions={{0}}, to_apply=sum{reduce}
  called = f32[] call(zero, total), to_apply=sum
  ROOT all = tuple(a, b, same, called)
}}
"""
PLACES = dict.fromkeys(["header", "parameter", "computation", "constant", "attribute", "transpose", "reduce"], "")
PLAIN = TEMPLATE.format(opcode="negate", **PLACES)

# What is planted, the text that must survive and how often, and the words of the error.
PLANTED = {
    "opcode": ({"opcode": "negate2"}, "negate2(", 3, "opcode 'negate2'.*did you mean 'negate'"),
    "opcode with callee": ({"opcode": "fold", "attribute": ", with={%sum}, k=[1,2]"}, "with={%sum", 3, "'fold'"),
    "attribute": ({"attribute": ", rounding={mode=up}"}, "rounding={mode=up}", 3, "attribute 'rounding'"),
    "near miss": ({"transpose": ", dimension={0}"}, "dimensions={0}, dimension={0}", 1, "did you mean 'dimensions'"),
    "beside a callee": ({"reduce": ', order="left"'}, 'order="left"', 1, "reduce %total: the attribute 'order'"),
    "constant": ({"constant": ", scale=2"}, "constant({1, 2, 3, 4}), scale=2", 1, "'scale'"),
    "parameter": ({"parameter": ", scale=2"}, "parameter(0), scale=2", 1, "parameter %p.*'scale'"),
    "computation": ({"computation": ", fast=true"}, "}, fast=true", 1, "computation %sum.*'fast'"),
    "header": ({"header": ", flush=false"}, ", flush=false", 1, "module m.*'flush'"),
}


def run(*words):
    return invoke(list(map(str, words)), status=None)


def planted(kind):
    return TEMPLATE.format(**{"opcode": "negate", **PLACES, **PLANTED[kind][0]})


def assert_stops_a_run(module, words):
    for platform in ("interpreter", "cpu"):
        with pytest.raises(UnsupportedError, match=f"(?s){words}") as raised:
            hlo_tools.compile(module, platform=platform)
        assert "newer than this hlo_tools" in str(raised.value)


def test_the_template_is_simplified_when_nothing_is_planted():
    text = hlo_tools.run_passes(hlo_tools.parse(PLAIN), ["call-inliner", "simplification"]).to_text()
    assert not any(word in text for word in ("negate", "transpose", "call("))


@pytest.mark.parametrize("kind", PLANTED)
def test_text_survives_simplification_and_stops_a_run(kind, tmp_path):
    _, kept, count, words = PLANTED[kind]
    (tmp_path / "m.hlo").write_text(planted(kind))
    done = run("hlo-opt", "--passes=call-inliner,simplification", tmp_path / "m.hlo")
    assert done.exit_code == 0 and "is unknown, and is kept" in done.stderr
    assert done.stdout.count(kept) == count
    module = hlo_tools.parse(done.stdout)
    assert module.to_text().strip() == done.stdout.strip()
    assert_stops_a_run(module, words)


@pytest.mark.parametrize("kind", ["opcode with callee", "beside a callee", "constant"])
def test_every_pass_works_around_it(kind):
    _, kept, count, _ = PLANTED[kind]
    module = hlo_tools.parse(planted(kind))
    for name in hlo_tools.pass_names():
        text = hlo_tools.run_passes(module, [name]).to_text()
        assert text.count(kept.replace("%sum", "%")) == count, name
        hlo_tools.verify(hlo_tools.parse(text))


@pytest.mark.parametrize("kind", PLANTED)
def test_views_and_diffs_show_it(kind, tmp_path):
    (tmp_path / "m.hlo").write_text(planted(kind))
    (tmp_path / "plain.hlo").write_text(PLAIN)
    for view in ("summary", "cost", "memory", "collectives", "graph", "html"):
        done = run("hlo-dump", f"--view={view}", tmp_path / "m.hlo", "-o", tmp_path / view)
        assert done.exit_code == 0, done.stderr
    assert run("hlo-diff", tmp_path / "m.hlo", tmp_path / "m.hlo").exit_code == 0
    assert run("hlo-diff", tmp_path / "m.hlo", tmp_path / "plain.hlo").exit_code == 1
    done = run("run-hlo-module", "--platform=cpu", tmp_path / "m.hlo")
    assert done.exit_code == 2 and "newer than this hlo_tools" in done.stderr


def test_a_computation_that_is_named_deep_in_an_unknown_attribute_is_kept():
    attribute = ', plan={step=%sum, sum=3, note="sum", more=[sum]}'
    text = TEMPLATE.format(**{**PLACES, "opcode": "fold", "attribute": attribute})
    module = hlo_tools.run_passes(hlo_tools.parse(text[: text.index("  b = ")] + "}"), ["simplification"])
    (callee,) = set(module.computations()) - {module.entry}
    callee.name = "renamed"
    assert 'plan={step=%renamed, sum=3, note="sum", more=[renamed]}' in module.to_text()


CONTROL_FLOW = """HloModule m
test {
  in_test = (s32[], f32[]) parameter(0)
  i = get-tuple-element(in_test), index=0
  ROOT more = pred[] compare(i, s32[] constant(3)), direction=LT
}
step {
  in_step = (s32[], f32[]) parameter(0)
  j = get-tuple-element(in_step), index=0
  ROOT next = tuple(add(j, s32[] constant(1)), f32[] constant(2))
}
yes {
  ROOT in_yes = s32[] parameter(0)
}
no {
  ROOT in_no = s32[] parameter(0)
}
ENTRY main {
  loop = while(tuple(s32[] constant(0), f32[] constant(1))), condition=test, body=step
  count = get-tuple-element(loop), index=0
  ROOT chosen = s32[] conditional(pred[] constant(true), count, count), true_computation=yes, false_computation=no
}
"""


@pytest.mark.parametrize("name", ["in_test", "in_step", "in_yes", "in_no"])
def test_a_loop_or_branch_keeps_the_parameter_that_holds_it(name):
    passes = ["while_loop_unroller", "simplification"]
    assert "parameter" not in hlo_tools.run_passes(hlo_tools.parse(CONTROL_FLOW), passes).to_text()
    module = hlo_tools.parse(re.sub(rf"{name} = .*", r"\g<0>, scale=2", CONTROL_FLOW))
    assert_stops_a_run(hlo_tools.run_passes(module, passes), "'scale'")


@pytest.mark.parametrize("kind", ["parameter", "computation"])
def test_a_reduction_is_not_folded_when_its_reducer_holds_it(kind):
    text = planted(kind).replace("reduce(x,", "reduce(c,").replace("call(zero, total), to_apply=sum", "negate(total)")
    assert_stops_a_run(hlo_tools.run_passes(hlo_tools.parse(text), ["simplification"]), PLANTED[kind][3])


def test_text_has_no_place_in_a_proto():
    for kind in ("attribute", "parameter", "computation", "header"):
        with pytest.raises(HloError, match="has no place in this format"):
            hlo_tools.parse(planted(kind)).to_proto_bytes()


FIELD_900 = b"\xa0\x38\x07"  # the varint 7


def planted_proto(plant, names=("a", "b", "dead")):
    message = message_class("HloModuleProto").FromString(hlo_tools.parse(PLAIN).to_proto_bytes())
    for instr in message.computations[-1].instructions:
        if instr.name in names:
            plant(instr)
    return message.SerializeToString()


def named(data, name):
    message = message_class("HloModuleProto").FromString(data)
    return next(x for x in message.computations[-1].instructions if x.name == name)


def new_opcode(instr):
    instr.opcode, instr.k = "negate2", 3
    instr.called_computation_ids.append(0)


@pytest.mark.parametrize(
    ("plant", "names", "words"),
    [
        (lambda x: x.MergeFromString(FIELD_900), ["a", "b", "dead"], "negate %\\w+: the proto's field 900"),
        (lambda x: x.MergeFromString(FIELD_900), ["x"], "parameter %x: the proto's field 900"),
        (lambda x: x.MergeFromString(FIELD_900), ["c"], "constant %c: the proto's field 900"),
        (lambda x: x.MergeFromString(FIELD_900), ["total"], "reduce %total: the proto's field 900"),
        (lambda x: x.shape.layout.MergeFromString(FIELD_900), ["same"], "the proto's field 3"),
        (lambda x: setattr(x, "is_stable", True), ["a", "b"], "the proto's field 60"),  # known, but not for this opcode
        (new_opcode, ["a", "b", "dead"], "opcode 'negate2'.*did you mean 'negate'"),
    ],
)
def test_a_binary_proto_survives_simplification_and_stops_a_run(plant, names, words, tmp_path):
    (tmp_path / "m.pb").write_bytes(data := planted_proto(plant, names))
    flags = ["--passes=simplification", "--output_format=pb", "-o", tmp_path / "out.pb"]
    assert run("hlo-opt", tmp_path / "m.pb", *flags).exit_code == 0
    module = hlo_tools.load(tmp_path / "out.pb")
    assert_stops_a_run(module, words)
    by_way_of_text = hlo_tools.parse(module.to_text())
    assert_stops_a_run(by_way_of_text, words)
    for written in (module.to_proto_bytes(), by_way_of_text.to_proto_bytes()):
        for name in names:
            before, after = named(data, name), named(written, name)
            assert len(before.called_computation_ids) == len(after.called_computation_ids)
            for instr in (before, after):
                for field in ("id", "operand_ids", "called_computation_ids"):
                    instr.ClearField(field)
            assert after.SerializeToString() == before.SerializeToString()


def test_harmless_fields_are_skipped():
    def plant(instr):
        instr.metadata.MergeFromString(FIELD_900)
        instr.shape.layout.MergeFromString(b"\x20\x01")  # format: DENSE, which older XLA writes everywhere
        instr.precision_config.operand_precision.append(0)

    (loaded,) = load_bytes(planted_proto(plant), "m.pb")
    assert loaded.module.to_text() == hlo_tools.parse(PLAIN).to_text()


@pytest.mark.parametrize(
    ("field", "words"),
    [
        ('rounding { mode: UP note: "a \\" } b" sizes: [1, 2] }', "field 'rounding'"),
        ("stride: 2", "field 'stride'"),  # a name that other messages have
        ("window { dimensions { size: 1 skew: 2 } }", "field 'window'"),
    ],
)
def test_a_text_proto_survives_simplification_and_stops_a_run(field, words):
    text = module_bytes(hlo_tools.parse(PLAIN), text=True).decode()
    module = hlo_tools.parse(text.replace('opcode: "negate"', f'opcode: "negate" {field} metadata {{ cost: 1 }}'))
    module = hlo_tools.run_passes(module, ["simplification"])
    written = module_bytes(module, text=True).decode()
    assert written.count(field) == 3 and "unknown_text" not in written
    assert_stops_a_run(hlo_tools.parse(written), words)
    with pytest.raises(HloError, match="write a text proto"):
        module.to_proto_bytes()
