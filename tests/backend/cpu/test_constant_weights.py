"""Large constants: read without a copy, packed when compiling, and placed once."""

import numpy as np
import pytest

import hlo_tools
from hlo_tools.analysis.fusions import hero_of
from hlo_tools.backend.cpu.contraction import choose_contraction
from hlo_tools.backend.llvm.host import host_target
from hlo_tools.formats import load_bytes, proto
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.literal import Literal
from hlo_tools.options import Options
from hlo_tools.platforms.cpu import PLATFORM
from hlo_tools.runtime.cpu.constants import placed_constants

PRODUCT = "dot(x, v), lhs_contracting_dims={1}, rhs_contracting_dims={0}"
WINDOW = "convolution(x, v), window={size=3x3 pad=1_1x1_1}"


def small_integers(shape, seed=0):
    return np.random.default_rng(seed).integers(-4, 5, shape.dims).astype(shape.type.dtype)


def with_weights(x, w, view, result):
    """A module in which `w` is a constant, and its argument."""
    module = hlo_tools.parse(f"""HloModule m
    ENTRY main {{
      x = {x} parameter(0)
      w = {w} constant({{...}})
      v = {view}
      ROOT y = {result}
    }}""")
    entry = module.entry
    (old,) = (x for x in entry if isinstance(x.op, ops.Constant))
    entry.replace(old, Builder(entry).literal(Literal.from_array(small_integers(old.array, 1))))
    return module, small_integers(entry.parameters[0].array)


@pytest.mark.parametrize(
    ("x", "w", "view", "result"),
    [
        ("f32[70,90]", "f32[112,90]", "transpose(w), dimensions={1,0}", PRODUCT),
        ("f64[67,700]", "f64[701,48]", "slice(w), slice={[1:701], [8:48]}", PRODUCT),
        (
            "f32[2,80,70]",
            "f32[2,70,64]",
            "reverse(w), dimensions={1}",
            "dot(x, v), lhs_batch_dims={0}, lhs_contracting_dims={2}, rhs_batch_dims={0}, rhs_contracting_dims={1}",
        ),
        ("f32[1,9,9,16]", "f32[80,144]", "f32[80,16,3,3] reshape(w)", f"{WINDOW}, dim_labels=b01f_oi01->b01f"),
    ],
)
def test_a_gemm_reads_constant_weights_in_place(x, w, view, result):
    module, x = with_weights(x, w, view, result)
    (expected,) = hlo_tools.compile(module, platform="interpreter").run([x])
    np.testing.assert_array_equal(hlo_tools.compile(module, platform="cpu").run([x])[0], expected)
    (body,) = (x.op.calls for x in PLATFORM.optimize(module, Options()).entry if isinstance(x.op, ops.Fusion))
    assert choose_contraction(body, hero_of(body), host_target()).rhs == "prepacked_panels"


def test_a_proto_s_weights_are_not_copied_until_they_are_placed():
    module, x = with_weights("f32[70,256]", "f32[128,256]{0,1}", "transpose(w), dimensions={1,0}", PRODUCT)
    (expected,) = hlo_tools.compile(module, platform="interpreter").run([x])
    for data in (proto.module_bytes(module), proto.snapshot_bytes(module, [x])):
        read = load_bytes(data, "file")[0].module
        optimized = PLATFORM.optimize(read, Options())
        (packed,) = (x.op.literal for x in optimized.entry if isinstance(x.op, ops.Constant))
        assert np.shares_memory(packed.elements(), np.frombuffer(data, np.uint8))
    np.testing.assert_array_equal(hlo_tools.compile(read, platform="cpu").run([x])[0], expected)


def test_a_module_keeps_its_weights_when_the_buffer_that_held_it_changes():
    module, _ = with_weights("f32[70,256]", "f32[128,256]", "transpose(w), dimensions={1,0}", PRODUCT)
    data = proto.module_bytes(module)
    buffer = bytearray(data)
    read = load_bytes(buffer, "file")[0].module
    buffer[:] = bytes(len(buffer))
    assert proto.module_bytes(read) == data


def test_a_proto_whose_large_constant_is_damaged_is_refused():
    module, _ = with_weights("f32[70,256]", "f32[128,256]", "transpose(w), dimensions={1,0}", PRODUCT)
    data = proto.module_bytes(module)
    as_f64 = data.replace(b"\x42\x80\x80\x08", b"\x4a\x80\x80\x08")  # the tag and the length of the elements
    for damaged, message in [(as_f64, "has 0 elements"), (data[:-70_000], "holds no HLO module")]:
        with pytest.raises(hlo_tools.HloError, match=message):
            load_bytes(damaged, "file")


def test_a_view_is_the_same_literal_as_a_copy():
    array = np.arange(3000, dtype=np.float32).reshape(50, 60).T
    other = array.copy()
    other[0, 1] = -1  # the hash does not look here
    view, copy = Literal.viewing(array), Literal.from_array(array)
    assert len({view, copy, Literal.from_array(other)}) == 2
    assert view.tobytes() == array.tobytes()


def test_constants_are_placed_aligned_and_in_row_major_order():
    constants = [np.arange(3, dtype=np.uint8), np.empty(0), np.arange(35.0).reshape(5, 7).T, np.array(2.0)]
    for placed, given in zip(placed_constants(constants), constants, strict=True):
        assert (placed.ctypes.data % 64, placed.flags.c_contiguous, placed.tobytes()) == (0, True, given.tobytes())
