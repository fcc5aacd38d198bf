"""Each row is a valid instruction, and an edit that breaks one constraint."""

import pytest

import hlo_tools
from hlo_tools.errors import HloError
from hlo_tools.formats.text.attributes import READERS
from hlo_tools.ir import ops
from hlo_tools.ir.op import OPCODES, fields_of
from hlo_tools.ir.verifier import verify_edits

PRELUDE = """
sum { a = f32[] parameter(0) b = f32[] parameter(1) c = f32[] add(a, b) }
less { d = f32[] parameter(0) e = f32[] parameter(1) f = pred[] compare(d, e), direction=LT }
more { g = f32[] parameter(0) h = pred[] constant(true) }
same { j = f32[] parameter(0) }
ENTRY main {
  x = f32[2,3] parameter(0)
  y = f32[3,4] parameter(1)
  s = f32[] parameter(2)
  i = s32[] parameter(3)
  v = s32[5,1] parameter(4)
  z = c64[8] parameter(5)
  t = (f32[], s32[]) parameter(6)
  k = token[] after-all()
"""
GATHER = "offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=1, slice_sizes={1,3}"
SCATTER = "update_window_dims={}, inserted_window_dims={0,1}, scatter_dims_to_operand_dims={0}, index_vector_dim=1"


def module_of(line, header=""):
    return hlo_tools.parse(f"HloModule m{header}{PRELUDE}  r = {line}\n}}")


@pytest.mark.parametrize(
    ("valid", "old", "new", "message"),
    [
        ("f32[2,3] add(x, x)", "x)", "y)", "differ in dimensions: f32[2,3] and f32[3,4]"),
        ("f32[] add(s, s)", "s)", "i)", "differ in element type"),
        ("f32[] add(s, s)", ", s", "", "takes 2 operands, but has 1"),
        ("f32[] negate(s)", "(s", "(t", "must be an array"),
        ("f32[2,3] negate(x)", "2,3", "3,2", "written as f32[3,2], but the operands give f32[2,3]"),
        ("f32[2,3]{0,1} copy(x)", "0,1", "1,1", "does not permute"),
        ("s32[] not(i)", "(i", "(s", "must have pred or"),
        ("pred[] compare(s, s), direction=LT, type=TOTALORDER", "TOTALORDER", "SIGNED", "does not suit f32"),
        ("u8[2,3,4] bitcast-convert(x)", ",4", ",2", "to hold the bits"),
        ("f32[6] bitcast(x)", "6", "7", "24 bytes"),
        ("f32[2,5,3] broadcast(x), dimensions={0,2}", "0,2", "0,3", "names dimension 3"),
        ("f32[6] reshape(x)", "6", "5", "has 6 elements"),
        ("f32[4,3] concatenate(x, x), dimensions={0}", "x)", "y)", "differ in size"),
        ("f32[2,2] slice(x), slice={[0:2], [0:3:2]}", "0:3", "0:4", "[0:4] is not a range"),
        ("f32[1,5] pad(x, s), padding=-1_0x0_0_1", "-1", "-3", "the size -1"),
        ("f32[1,3] dynamic-slice(x, i, i), dynamic_slice_sizes={1,3}", "{1,3", "{1,4", "does not fit"),
        ("f32[2,3] dynamic-update-slice(x, x, i, i)", "x, i", "y, i", "does not fit"),
        (f"f32[5,3] gather(x, v), {GATHER}", "{1,3}", "{2,3}", "exceeds 1"),
        (f"f32[5,3] gather(x, v), {GATHER}", "map={0}", "map={0,1}", "does not match the index vectors"),
        (f"f32[2,3] scatter(x, v, f32[5] parameter(7)), {SCATTER}, to_apply=sum", "[5]", "[4]", "differ in size"),
        ("f32[2] reduce(x, s), dimensions={1}, to_apply=sum", "sum", "less", "must have the signature"),
        ("f32[1,3] reduce-window(x, s), window={size=2x1}, to_apply=sum", "2x1", "2x0", "not positive"),
        ("f32[2,3] sort(x), dimensions={1}, to_apply=less", "{1}", "{0,1}", "exactly one dimension"),
        ("(f32[2,2], s32[2,2]) topk(x), k=2", "k=2", "k=4", "k=4 is outside"),
        ("f32[2,4] dot(x, y), lhs_contracting_dims={1}, rhs_contracting_dims={0}", "{0}", "{1}", "differ in size"),
        ("f32[2,4] convolution(x, y), dim_labels=bf_io->bf", "_io", "_oi", "3 features"),
        ("c64[8] fft(z), fft_type=FFT, fft_length={8}", "{8}", "{4}", "fft_length={4}"),
        ("s32[] get-tuple-element(t), index=1", "=1", "=2", "has no element 2"),
        ("f32[] while(s), condition=more, body=same", "=same", "=more", "must have the signature"),
        ("f32[] conditional(i, s, s), branch_computations={same, same}", "s, s)", "s)", "2 branches"),
        ("f32[] all-reduce(s), replica_groups={{0,1}}, to_apply=sum", "0,1", "0,0", "twice"),
        ("f32[4,3] all-gather(x), replica_groups={{0,1}}, dimensions={0}", "4,3", "6,3", "2 shards"),
        ("token[] outfeed(x, k)", "k)", "s)", "must be token[]"),
        ("f32[] parameter(7)", "7", "8", "use each of 0 to 7 once"),
        ("f32[4294967296] parameter(7)", "]", ",4294967296]", "too large"),
    ],
)
def test_a_constraint(valid, old, new, message):
    hlo_tools.verify(module_of(valid))
    module = module_of(valid.replace(old, new, 1))
    with pytest.raises(HloError) as caught:
        hlo_tools.verify(module)
    assert message in str(caught.value)
    assert caught.value.place.line == PRELUDE.count("\n") + 1


def test_the_error_points_at_the_attribute():
    with pytest.raises(HloError) as caught:
        hlo_tools.verify(module_of("f32[3,2] transpose(x), dimensions={1,1}"))
    assert str(caught.value).splitlines() == [
        "<text>:15:30: error: transpose %r: {1,1} does not permute the dimensions of f32[2,3]",
        "  r = f32[3,2] transpose(x), dimensions={1,1}",
        "                             ^~~~~~~~~~~~~~~~",
        "hint: list each of {0,1} exactly once",
    ]


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("input_output_alias={ {}: (1, {}) }", "whose size differs"),
        ("buffer_donor={ (9, {}) }", "names parameter 9"),
        ("entry_computation_layout={()->f32[2,3]}", "lists 0 parameters"),
        ("replica_count=0", "must be positive"),
    ],
)
def test_the_header(header, message):
    with pytest.raises(HloError, match=message):
        hlo_tools.verify(module_of("f32[2,3] negate(x)", ", " + header))


def test_a_start_must_be_finished():
    start = "((f32[]), f32[]) negate-start(s)"
    hlo_tools.verify(module_of(f"{start} done = f32[] negate-done(r)"))
    with pytest.raises(HloError, match="but 0 do"):
        hlo_tools.verify(module_of(f"{start} other = f32[] negate(s)"))


def test_an_edit_is_checked():
    module = module_of("f32[] negate(s)")
    verify_edits(module)
    module.entry.update(module.entry.root, op=ops.Not())
    with pytest.raises(HloError, match="not %r"):
        verify_edits(module)


def test_a_cycle_is_found():
    module = module_of("f32[] negate(s)")
    module.entry.update(module.entry.root, operands=[module.entry.root])
    with pytest.raises(HloError, match="depends on itself"):
        hlo_tools.verify(module)


def test_every_opcode_is_declared_with_readable_attributes():
    assert len(OPCODES) == 139
    types = {field.type for op_class in OPCODES.values() for field in fields_of(op_class).values()}
    assert types - set(READERS) == {"Computation", "tuple[Computation, ...]"}
