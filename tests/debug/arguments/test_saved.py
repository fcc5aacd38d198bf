import ml_dtypes
import numpy as np
import pytest

import hlo_tools
from hlo_tools.debug.arguments.saved import load_arguments, load_results, saved_results

MODULE = hlo_tools.parse("""HloModule pair
ENTRY main {
  w.1 = bf16[2] parameter(0)
  n.1 = s32[] parameter(1)
  ROOT t = (bf16[2], s32[]) tuple(w.1, n.1)
}""")
W, N = np.array([1.5, -2], ml_dtypes.bfloat16), np.array(3, np.int32)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_is_the_pair(arrays):
    assert [(x.dtype, x.tolist()) for x in arrays] == [(W.dtype, [1.5, -2]), (N.dtype, 3)]


@pytest.mark.parametrize(
    "named",
    [
        {"n": N, "w": W},
        {"n.1": N, "w.1": W},
        {"arr_1": N, "arr_0": W},
        {"arg1.int32": N, "arg0.bfloat16": W.view(np.uint16), "out0.int32": N},
    ],
)
def test_each_naming_gives_the_order_of_the_parameters(named):
    np.savez("a.npz", **named)
    assert_is_the_pair(load_arguments(["a.npz"], MODULE))


def test_one_npy_for_each_array():
    np.save("w.npy", W)
    np.save("n.npy", N)
    assert_is_the_pair(load_arguments(["w.npy", "n.npy"], MODULE))
    with pytest.raises(hlo_tools.HloError, match=r"found 1 array\(s\), but the module has 2"):
        load_arguments(["w.npy"], MODULE)


def test_results_read_back(tmp_path):
    (tmp_path / "r.npz").write_bytes(saved_results([W, N]))
    assert_is_the_pair(load_results(["r.npz"], MODULE))


@pytest.mark.parametrize(
    ("name", "message"),
    [("names.npz", "cannot tell the order"), ("objects.npy", "pickled"), ("cut.npz", "cannot read"), ("t", "neither")],
)
def test_bad_files_are_refused(tmp_path, name, message):
    np.savez("names.npz", p=W, q=N)
    np.save("objects.npy", np.array([None]))
    (tmp_path / "cut.npz").write_bytes(saved_results([W, N])[:40])
    (tmp_path / "t").write_text("1, 2")
    with pytest.raises(hlo_tools.HloError, match=message):
        load_arguments([name], MODULE)
