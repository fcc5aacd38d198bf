"""Handlers of XLA's typed FFI, from a shared library."""

import ctypes
import gc
import shutil

import numpy as np
import pytest

import hlo_tools
from hlo_tools import HloError, plugins
from hlo_tools.formats.stablehlo.ffi_attributes import read_ffi_attributes
from hlo_tools.runtime.feeds import Feeds, RunContext
from hlo_tools.runtime.ffi.records import Records
from hlo_tools.runtime.ffi.sites import Site
from tests.commands import invoke
from tests.support import needs_xla

pytestmark = needs_xla
everywhere = pytest.mark.parametrize("platform", ["interpreter", "cpu", "cuda-sim"])
same = np.testing.assert_array_equal

X = np.arange(6, dtype=np.float32).reshape(2, 3)
TYPED = "api_version=API_VERSION_TYPED_FFI"
ATTRIBUTES = '{shifts = array<i32: 0, 10>, scale = 2.0 : f32, name = "abc", inner = {on = true, count = 100 : i64}}'
AFFINE_IN_A_LOOP = f"""
body {{
  state = (s32[], f32[2,3]) parameter(0)
  i = s32[] get-tuple-element(state), index=0
  x = f32[2,3] get-tuple-element(state), index=1
  y = f32[2,3] custom-call(x), custom_call_target="affine", {TYPED}, backend_config={ATTRIBUTES}
  ROOT next = (s32[], f32[2,3]) tuple(s32[] add(i, s32[] constant(1)), y)
}}
condition {{
  state = (s32[], f32[2,3]) parameter(0)
  i = s32[] get-tuple-element(state), index=0
  ROOT more = pred[] compare(i, s32[] constant(3)), direction=LT
}}
ENTRY e {{
  x = f32[2,3] parameter(0)
  start = (s32[], f32[2,3]) tuple(s32[] constant(0), x)
  ROOT loop = (s32[], f32[2,3]) while(start), condition=condition, body=body
}}"""


@pytest.fixture(autouse=True)
def registered(ffi_library, forget_plugins):
    for name in ("affine", "probe", "twice"):
        plugins.register_ffi_handler(name, ffi_library)
    stages = {"instantiate": "new_counter", "initialize": "new_step", "execute": "stride"}
    plugins.register_ffi_handler("stride", ffi_library, symbol=stages)


def compiled(text, platform):
    return hlo_tools.compile(hlo_tools.parse(text), platform)


def probing(attributes="", given="f32[2,3]", result="f32[2,3]", header=""):
    return f"""HloModule m{header}
    ENTRY e {{
      x = {given} parameter(0)
      t = token[] after-all()
      ROOT c = ({result}, token[], s64[5]) custom-call(t, x), custom_call_target="probe", {TYPED}{attributes}
    }}"""


@everywhere
def test_attributes_of_each_kind_and_an_error_in_a_loop(platform):
    executable, expected = compiled(AFFINE_IN_A_LOOP, platform), X
    for _ in range(3):
        expected = 2 * expected + 103 + np.resize([0, 10], X.shape)
    with pytest.raises(HloError, match="'affine' failed: INVALID_ARGUMENT: negative input to abc"):
        executable.run([X - 1])
    same(executable.run([X])[1], expected)


def test_the_cpu_calls_on_its_own_buffers_without_python(monkeypatch):
    monkeypatch.setattr(Site, "run", None)
    copy, facts = compiled(probing(), "cpu").run([X])
    assert facts[:2].tolist() == [X.ctypes.data, copy.ctypes.data]
    by_columns = probing(", operand_layout_constraints={token[], f32[2,3]{0,1}}")
    same(compiled(by_columns, "cpu").run([X])[0], X.T.reshape(2, 3))


@everywhere
def test_layouts_aliases_and_packed_elements(platform):
    constraints = ", operand_layout_constraints={token[], f32[2,3,4]{0,2,1}}"
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    copy, facts = compiled(probing(constraints, "f32[2,3,4]", "f32[2,3,4]{2,0,1}"), platform).run([x])
    same(copy, x.transpose(1, 2, 0).reshape(3, 2, 4).transpose(1, 0, 2))
    assert facts[2] == 2  # the sizes stay logical

    copy, facts = compiled(probing(", output_to_operand_aliasing={{0}: (1, {})}"), platform).run([X])
    assert facts[0] == facts[1] != X.ctypes.data
    same(copy, X)

    nibbles = np.array([1, 2, -3, 4], hlo_tools.parse(probing(given="s4[4]")).entry.parameters[0].shape.dtype)
    assert compiled(probing("", "s4[4]", "u8[4]"), platform).run([nibbles])[0][:2].tolist() == [0x21, 0x4D]


@pytest.mark.parametrize("platform", ["interpreter", "cpu"])
def test_devices_know_their_ordinal_and_runs_have_their_own_id(platform):
    executable = compiled(probing(header=", replica_count=2"), platform)
    assert [facts[3] for _, facts in executable.run_devices([[X], [X]])] == [0, 1]
    alone = compiled(probing(), platform)
    assert len({alone.run([X])[1][4] for _ in range(3)}) == 3


@everywhere
def test_devices_know_their_replica_and_partition(platform, ffi_library):
    if not hasattr(ctypes.CDLL(ffi_library), "locate"):
        pytest.skip("needs the headers of version 0.6")
    plugins.register_ffi_handler("locate", ffi_library)
    plugins.register_ffi_handler("early", ffi_library, symbol={"instantiate": "locate_early", "execute": "locate"})
    entry = f'ENTRY e {{ ROOT c = s64[4] custom-call(), custom_call_target="locate", {TYPED} }}'
    assert compiled(entry, platform).run([])[0].tolist() == [0, 0, 1, 1]
    module = hlo_tools.parse(f"HloModule m, replica_count=2, num_partitions=3 {entry}")
    found = hlo_tools.compile(module, platform, partitioned=True).run_devices([[]] * 6)
    assert [x.tolist() for (x,) in found] == [[r, p, 2, 3] for r in range(2) for p in range(3)]
    with pytest.raises(HloError, match="no device assignment"):
        compiled(entry.replace("locate", "early"), platform).run([])


@pytest.mark.parametrize("platform", ["interpreter", "cpu"])
def test_tasks_scratch_memory_and_a_future(platform):
    text = (
        f'ENTRY e {{ x = f32[2,3] parameter(0) ROOT y = f32[2,3] custom-call(x), custom_call_target="twice", {TYPED} }}'
    )
    executable = compiled(text, platform)
    same(executable.run([X]), [2 * X])
    with pytest.raises(HloError, match="OUT_OF_RANGE: a task failed"):
        executable.run([1 - X])


def counting(target):
    call = f's32[] custom-call(), custom_call_target="{target}", custom_call_has_side_effect=true, {TYPED}'
    return f"""ENTRY e {{
      a = {call}, backend_config={{start = 1 : i32}}
      b = {call}, backend_config={{start = 500 : i32}}
      ROOT t = (s32[], s32[]) tuple(a, b)
    }}"""


@everywhere
def test_each_site_keeps_its_state_for_as_long_as_the_executable(platform, ffi_library):
    live = ctypes.c_int.in_dll(ctypes.CDLL(ffi_library), "live_counters")
    before, executable = live.value, compiled(counting("stride"), platform)
    assert [executable.run([]), executable.run([]), live.value - before] == [[11, 510], [21, 520], 2]
    del executable
    gc.collect()
    assert live.value == before


def test_user_data(ffi_library):
    plugins.register_ffi_handler("count_given", ffi_library)
    executable, records, feeds = compiled(counting("count_given"), "cpu"), Records(), Feeds()
    counter_id = ctypes.CDLL(ffi_library).counter_id
    counter_id.restype = ctypes.POINTER(ctypes.c_int64)
    feeds.context = RunContext(user_data=records.linked_list({counter_id()[0]: records.words([7]), -1: 1}))
    assert executable.run([], feeds=feeds) == [7, 8]
    with pytest.raises(HloError, match="no user data of that type"):
        executable.run([])


def test_a_library_that_registers_itself_is_a_plug_in(ffi_library, tmp_path):
    library = shutil.copy(ffi_library, tmp_path)  # one that has not been loaded
    (module := tmp_path / "m.hlo").write_text(counting("own_count"))
    line = ["run-hlo-module", f"--plugin={library}", "--platform=cpu", "--print_literals", str(module)]
    assert "500" in invoke(line).output


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (TYPED, "api_version=API_VERSION_ORIGINAL", "is a handler of the typed FFI, but is called with"),
        ("2.0 : f32", "2.0 : f64", "Failed to decode"),
        ("2.0 : f32", "[1, 2]", "must be a dictionary such as .* is no number, string"),
        ("100 : i64", "300 : i8", "not all of these are values of s8"),
    ],
)
def test_a_wrong_call_is_an_error(old, new, message):
    with pytest.raises(HloError, match=message):
        compiled(AFFINE_IN_A_LOOP.replace(old, new), "cpu").run([X])


def test_the_forms_of_attributes():
    config = '{a = 0x7F800000 : f32, "b c" = dense<3> : tensor<2x2xui8>, d = array<f64>, e = -1, f="\\00\\22", g={}}'
    found = {name: (str(x.shape), x.values().tolist()) if hasattr(x, "shape") else x
             for name, x in read_ffi_attributes(config).items()}  # fmt: skip
    assert found == {
        "a": ("f32[]", np.inf),
        "b c": ("u8[4]", [3] * 4),
        "d": ("f64[0]", []),
        "e": ("s64[]", -1),
        "f": '\0"',
        "g": {},
    }
