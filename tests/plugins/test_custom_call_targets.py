import shutil
import subprocess
import sys

import numpy as np
import pytest

import hlo_tools
from hlo_tools import HloError, plugins

everywhere = pytest.mark.parametrize("platform", ["interpreter", "cpu", "cuda-sim"])
X = np.arange(6, dtype=np.float32).reshape(2, 3)
SOURCE = """
#include <stddef.h>
void XlaCustomCallStatusSetFailure(void* status, const char* message, size_t length);
void copy(float* out, const float** in) { for (int i = 0; i < 6; i++) out[i] = in[0][i]; }
void bump(float* out, const float** in) { if (out == in[0]) out[0] += 7; }
void swap(float** out, const float*** in) {
  for (int i = 0; i < 6; i++) out[0][i] = in[0][1][i], out[1][i] = in[0][0][i];
}
void positive(float* out, const float** in, void* status) {
  if (in[0][1] < 0) XlaCustomCallStatusSetFailure(status, "negative!", 8); else copy(out, in);
}
void complain(float* out, const float** in, const char* opaque, size_t length, void* status) {
  XlaCustomCallStatusSetFailure(status, opaque, length);
}
"""


def calling(target, attributes="", shape="f32[2,3]", operand="x"):
    return f"""HloModule m
    ENTRY e {{
      x = f32[2,3] parameter(0)
      n = f32[2,3] negate(x)
      t = (f32[2,3], f32[2,3]) tuple(x, n)
      ROOT c = {shape} custom-call({operand}), custom_call_target="{target}"{attributes and ", "}{attributes}
    }}"""


def run(text, platform):
    return hlo_tools.compile(hlo_tools.parse(text), platform).run([X])


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("cc") or sys.platform != "linux":
        pytest.skip("needs Linux and a C compiler")
    path = tmp_path_factory.mktemp("c") / "libtargets.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=SOURCE, text=True, check=True)
    return path


@everywhere
def test_a_python_function_gets_copies_and_gives_tuples(platform):
    @plugins.register_custom_call("f")
    def f(x, n, *, config, shape):
        x += int(config)
        return x - n, len(shape.elements)

    total, count = run(calling("f", 'backend_config="5"', "(f32[2,3], s32[])", "t"), platform)
    assert (total.tolist(), count, count.dtype, X[0, 0]) == ((2 * X + 5).tolist(), 2, np.int32, 0)


@pytest.mark.parametrize("platform", ["interpreter", "cpu"])
@pytest.mark.parametrize("function", [lambda x: x[0], lambda x: x * 1j, lambda x: (x, x), lambda x: None, lambda: 0])
def test_a_wrong_function_is_blamed(platform, function):
    plugins.register_custom_call("f")(function)
    with pytest.raises(plugins.PluginError, match="the custom-call target 'f' of the plug-in"):
        run(calling("f"), platform)


def test_a_cached_program_calls_the_present_function(tmp_path, monkeypatch):
    monkeypatch.setenv("HLO_TOOLS_CACHE", str(tmp_path))
    for function in (np.negative, np.square):
        plugins.register_custom_call("f")(function)
        np.testing.assert_array_equal(run(calling("f"), "cpu"), [function(X)])
        assert len(list((tmp_path / "programs").iterdir())) == 1  # the second compilation has the key of the first


def test_a_fresh_child_process_knows_the_target(with_plugin):
    source = "plugins.register_custom_call('f')(lambda x: x + 1)"
    assert "close enough" in with_plugin(source, "run-hlo-module --platform=cpu --timeout=60", calling("f")).output


@everywhere
def test_c_functions(library, platform):
    for name in ("copy", "bump", "swap", "positive", "complain"):
        plugins.register_c_custom_call(name, library)
    same = np.testing.assert_array_equal
    same(run(calling("swap", "", "(f32[2,3], f32[2,3])", "t"), platform), [-X, X])
    same(run(calling("bump", "output_to_operand_aliasing={{}: (0, {})}"), platform), [X + 7 * (X == 0)])
    same(run(calling("copy", "operand_layout_constraints={f32[2,3]{0,1}}"), platform), [X.T.reshape(2, 3)])
    by_columns = calling("copy", "operand_layout_constraints={f32[2,3]{1,0}}", "f32[2,3]{0,1}")
    same(run(by_columns, platform), [X.reshape(3, 2).T])
    used = by_columns.replace("ROOT c", "c").rstrip("} ") + "ROOT r = f32[2,3] add(c, x)\n}"
    same(run(used, platform), [X.reshape(3, 2).T + X])
    status = "api_version=API_VERSION_STATUS_RETURNING"
    same(run(calling("positive", status), platform), [X])
    with pytest.raises(HloError, match=r"'positive' failed: negative(?!!)"):
        run(calling("positive", status, operand="n"), platform)
    with pytest.raises(HloError, match="failed: why"):
        run(calling("complain", f'{status}_UNIFIED, backend_config="why"'), platform)
    with pytest.raises(HloError, match="cannot be called with API_VERSION_TYPED_FFI"):
        run(calling("copy", "api_version=API_VERSION_TYPED_FFI"), platform)


def test_a_missing_library_or_symbol_is_named(library):
    with pytest.raises(HloError, match="has no symbol 'absent'"):
        plugins.register_c_custom_call("f", library, symbol="absent")
    with pytest.raises(HloError, match=r"absent\.so"):
        plugins.register_c_custom_call("f", library.with_name("absent.so"))


def test_attributes_that_look_like_the_marks_of_lapack_calls_are_the_targets_own():
    plugins.register_custom_call("twice")(lambda x, **_: 2 * x)
    text = """ENTRY main {
      x = f32[2,2] parameter(0)
      ROOT y = f32[2,2] custom-call(x), custom_call_target="twice", api_version=API_VERSION_TYPED_FFI,
        backend_config={auto_generated = true, column_major = true}
    }"""
    (result,) = hlo_tools.compile(hlo_tools.parse(text)).run([np.float32([[1, 2], [3, 4]])])
    assert result.tolist() == [[2, 4], [6, 8]]
