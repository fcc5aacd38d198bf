"""MLIR as producers other than today's JAX write it, and choosing its entry."""

# ruff: noqa: E501  (MLIR keeps an operation on one line)

import numpy as np
import pytest

import hlo_tools
from hlo_tools import HloError
from tests.commands import invoke

T, S, I = "tensor<2x3xf32>", "tensor<f32>", "tensor<i32>"  # noqa: E741
X = np.arange(6, dtype=np.float32).reshape(2, 3)
ZERO = f"%z = mhlo.constant dense<0.0> : {S}\n"
ONE = f"%one = mhlo.constant dense<1> : {I}\n"
SUM = f'( {{\n^bb0(%a: {S}, %b: {S}):  // no predecessors\n%s = mhlo.add %a, %b : {S}\n"mhlo.return"(%s) : ({S}) -> ()\n}})'
NEGATE = f"func.func @main(%x: {T}) -> {T} {{\n%r = stablehlo.negate %x : {T}\nreturn %r : {T}\n}}\n"


def run(text, *arguments, **selection):
    return hlo_tools.compile(hlo_tools.parse(text, **selection), "interpreter").run(list(arguments))


def ints(*values):
    return f"dense<{list(values) if values else ''}> : tensor<{len(values)}xi64>"


def branch(op):
    return f"""{{
    ^bb0(%t: tuple<{T}>):
      %e = "mhlo.get_tuple_element"(%t) {{index = 0 : i32}} : (tuple<{T}>) -> {T}
      %n = "mhlo.{op}"(%e) : ({T}) -> {T}
      "mhlo.return"(%n) : ({T}) -> ()
    }}"""


STATE = f"tuple<{I}, {T}>"
OPERATIONS = {
    "dashed": (
        f"""{ONE}%u = "mhlo.dynamic-slice"(%x, %one, %one) {{slice_sizes = {ints(1, 1)}}} : ({T}, {I}, {I}) -> tensor<1x1xf32>
        %i = mhlo.constant dense<0> : {I}
        %r = "mhlo.dynamic-update-slice"(%x, %u, %i, %i) : ({T}, tensor<1x1xf32>, {I}, {I}) -> {T}""",
        [[4, 1, 2], [3, 4, 5]],
    ),
    "string enums": (
        f"""%c = constant dense<2.0> : {T}
        %p = "mhlo.compare"(%x, %c) {{comparison_direction = "GT", name = "compare.3"}} : ({T}, {T}) -> tensor<2x3xi1>
        %r = mhlo.convert(%p) : (tensor<2x3xi1>) -> {T}""",
        X > 2,
    ),
    "quoted enums": (
        f"""%t = "mhlo.transpose"(%x) {{permutation = {ints(1, 0)}, xla_shape = "f32[3,2]{{0,1}}"}} : ({T}) -> tensor<3x2xf32>
        %r = "mhlo.dot"(%x, %t) {{precision_config = [#mhlo<"precision HIGHEST">, "DEFAULT"]}}
          : ({T}, tensor<3x2xf32>) -> tensor<2x2xf32>""",
        X @ X.T,
    ),
    "struct dot": (
        f"""%r = "mhlo.dot_general"(%x, %x) {{dot_dimension_numbers = {{lhs_batching_dimensions = {ints()},
          lhs_contracting_dimensions = {ints(0)}, rhs_batching_dimensions = {ints()},
          rhs_contracting_dimensions = {ints(0)}}}}} : ({T}, {T}) -> tensor<3x3xf32>""",
        X.T @ X,
    ),
    "struct gather": (
        f"""{ONE}%r = "mhlo.gather"(%x, %one) {{dimension_numbers = {{collapsed_slice_dims = {ints(0)},
          index_vector_dim = 0 : i64, offset_dims = {ints(0)}, start_index_map = {ints(0)}}},
          slice_sizes = {ints(1, 3)}}} : ({T}, {I}) -> tensor<3xf32>""",
        X[1],
    ),
    "unquoted reduce": (
        f"{ZERO}%r = mhlo.reduce %x, %z {SUM} {{dimensions = {ints(1)}}} : ({T}, {S}) -> tensor<2xf32>",
        X.sum(1),
    ),
    "tuple while": (
        f"""{ONE}%s = "mhlo.tuple"(%one, %x) : ({I}, {T}) -> {STATE}
        %w = "mhlo.while"(%s) ( {{
        ^bb0(%t: {STATE}):
          %i = "mhlo.get_tuple_element"(%t) {{index = 0 : i32}} : ({STATE}) -> {I}
          %n = mhlo.constant dense<3> : {I}
          %p = "mhlo.compare"(%i, %n) {{comparison_direction = "LT"}} : ({I}, {I}) -> tensor<i1>
          "mhlo.return"(%p) : (tensor<i1>) -> ()
        }},  {{
        ^bb0(%t: {STATE}):
          %i = mhlo.get_tuple_element %t[0] : ({STATE}) -> {I}
          %v = mhlo.get_tuple_element %t[1] : ({STATE}) -> {T}
          %j = mhlo.add %i, %one : {I}
          %d = mhlo.add %v, %v : {T}
          %u = "mhlo.tuple"(%j, %d) : ({I}, {T}) -> {STATE}
          "mhlo.return"(%u) : ({STATE}) -> ()
        }}) : ({STATE}) -> {STATE}
        %r = "mhlo.get_tuple_element"(%w) {{index = 1 : i32}} : ({STATE}) -> {T}""",
        4 * X,
    ),
    "if with operands": (
        f"""%p = mhlo.constant dense<false> : tensor<i1>
        %s = "mhlo.tuple"(%x) : ({T}) -> tuple<{T}>
        %r = "mhlo.if"(%p, %s, %s) ({branch("abs")}, {branch("negate")}) : (tensor<i1>, tuple<{T}>, tuple<{T}>) -> {T}""",
        -X,
    ),
    "case with operands": (
        f"""{ONE}%s = "mhlo.tuple"(%x) : ({T}) -> tuple<{T}>
        %r = "mhlo.case"(%one, %s, %s) ({branch("abs")}, {branch("sqrt")}) : ({I}, tuple<{T}>, tuple<{T}>) -> {T}""",
        np.sqrt(X),
    ),
    "ellipsis": (
        f'%r = "mhlo.einsum"(%x, %x) {{einsum_config = "...k,...k->..."}} : ({T}, {T}) -> tensor<2xf32>',
        (X * X).sum(1),
    ),
    "mhlo's own": (f"%r = mhlo.sinh %x : {T}", np.sinh(X)),
    "topk": (f"%r, %i = mhlo.topk(%x, k = 1, largest = false) : {T} -> (tensor<2x1xf32>, tensor<2x1xi32>)", X[:, :1]),
    "fusion": (
        f"""%r = "mhlo.fusion"(%x) ({{ ^bb0(%a: {T}):
          %n = mhlo.negate %a : {T}
          mhlo.return %n : {T} }}) {{fusion_kind = #mhlo<fusion_kind kLoop>}} : ({T}) -> {T}""",
        -X,
    ),
    "bitcast": (
        f"""%r = mhlo.bitcast %x {{source_layout = dense<[0, 1]> : tensor<2xindex>}} : ({T}) -> tensor<6xf32>""",
        X.T.ravel(),
    ),
    "extension": (
        f"%r = stablehlo.custom_call @mhlo.asinh(%x) {{mhlo.attributes = {{}}}} : ({T}) -> {T}",
        np.arcsinh(X),
    ),
    "new math": (
        f"%e = stablehlo.exp2 %x : {T}\n%l = stablehlo.log2 %e : {T}\n%r = stablehlo.fma %e, %l, %x : {T}",
        2**X * X + X,
    ),
    "properties": (
        f"""%c = stablehlo.constant() <{{value = dense<[1.0, 2.0,]> : tensor<2xf32>,}}> : () -> tensor<2xf32>
        %s = stablehlo.slice(%x) <{{start_indices = array<i64: 0, 1>, limit_indices = array<i64: 2, 3,>,
          strides = array<i64: 1, 1>}}> : ({T},) -> tensor<2x2xf32>
        %r = stablehlo.dot_general %s, %c {{dot_dimension_numbers = #stablehlo.dot<lhs_contracting_dimensions = [1,],
          rhs_contracting_dimensions = [0],>}} : (tensor<2x2xf32>, tensor<2xf32>) -> tensor<2xf32>""",
        X[:, 1:] @ [1, 2],
    ),
    "sizes in other dialects": (
        f"""%c0 = arith.constant 0 : index
        %three = arith.constant 3 : i64
        %d = tensor.dim %x, %c0 : {T}
        %n = arith.index_cast %d : index to i64
        %m = arith.muli %n, %three : i64
        %ok = arith.cmpi sgt, %m, %n : i64
        cf.assert %ok, "too small"
        %s = tensor.from_elements %m : tensor<1xi64>
        %f = stablehlo.dynamic_reshape %x, %s : ({T}, tensor<1xi64>) -> tensor<?xf32>
        %h = shape.shape_of %f : tensor<?xf32> -> tensor<1xindex>
        %k = shape.const_shape [2, 1] : tensor<2xindex>
        %e = tensor.extract %k[%c0] : tensor<2xindex>
        %w = shape.cstr_broadcastable %h, %k : tensor<1xindex>, tensor<2xindex>
        %g = shape.assuming %w -> (tensor<?x?xf32>) {{
          %b = shape.broadcast %h, %k : tensor<1xindex>, tensor<2xindex> -> tensor<2xindex>
          %y = stablehlo.dynamic_broadcast_in_dim %f, %b, dims = [1] : (tensor<?xf32>, tensor<2xindex>) -> tensor<?x?xf32>
          shape.assuming_yield %y : tensor<?x?xf32>
        }}
        %r = tensor.cast %g : tensor<?x?xf32> to tensor<2x6xf32>""",
        [X.ravel()] * 2,
    ),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations(name):
    body, expected = OPERATIONS[name]
    type = f"tensor<{''.join(f'{n}x' for n in np.shape(expected))}f32>"
    text = f"module @m  {{\n  func @main(%x: {T}) -> {type} {{\n{body}\n  return %r : {type}\n  }}\n}}"
    np.testing.assert_allclose(run(text, X)[0], expected, rtol=1e-6)


FOREIGN = """
llvm.module_flags [#llvm.mlir.module_flag<warning, "Dwarf Version", 4 : i32>]
llvm.func @kernel(%p: !llvm.ptr<1> {llvm.align = 8}) attributes {note = "}"} {
  %0 = llvm.getelementptr inbounds %p[0] : (!llvm.ptr<1>) -> !llvm.ptr<1>, f32
  llvm.cond_br %c, ^bb1, ^bb2
^bb1:
  llvm.return
}
llvm.mlir.global internal constant @text("a\\00")
    : !llvm.array<2 x i8>
"tf_saved_model.session_initializer"() {initializers = []} : () -> ()
"""
BODY = f'{{\n^bb0(%x: {T}):\n%r = "mhlo.negate"(%x) : ({T}) -> {T}\n"std.return"(%r) : ({T}) -> ()\n}}'
WEIGHTS = f"""module {{
  ml_program.global private @w(dense<-1.0> : {T}) : {T}
  util.global private @v {{noinline}} = dense<1.0> : {T}
  util.func public @main(%x: {T}) -> {T} {{
    %w = ml_program.global_load_const @w : {T}
    %v = util.global.load immutable @v : {T}
    %p = stablehlo.multiply %w, %v : {T}
    %r = stablehlo.multiply %x, %p : {T}
    util.return %r : {T}
  }}
}}"""


@pytest.mark.parametrize(
    "text",
    [
        f"module {{{FOREIGN}{NEGATE}{FOREIGN}}}",
        f"util.global private mutable @step : i32\n{NEGATE}llvm.func @f()\nfunc.func private @g({T} {{a.b}}) -> {T}",
        NEGATE + "func.func private @kernel(%p: !llvm.ptr) attributes {a.b = @m::@f} {\n"
        "affine.parallel (%i) = (0) to (64) {\n}\n%0:2 = foo.load %p[%i * 2 + 1] : memref<64xi64, 1>\nreturn\n}",
        f"module @outer {{ module @inner {{ {NEGATE} }} }}",
        f"module {{ module @kernels {{ gpu.module @k {{ }} }}\n{NEGATE} }}",
        NEGATE.replace("func.func", "func"),
        NEGATE.replace("func.func", "builtin.func"),
        "It fails on this:\n" + NEGATE.replace("func.func", "func"),
        f'"module"() ( {{\n"func"() ({BODY}) {{sym_name = "main", type = ({T}) -> {T}}} : () -> ()\n'
        '"module_terminator"() : () -> ()\n}) : () -> ()',
        WEIGHTS,
    ],
    ids=range(10),
)
def test_forms_of_modules(text):
    assert run(text, X)[0].tolist() == (-X).tolist()


def test_a_mutable_global_is_refused():
    with pytest.raises(HloError, match="@v must be immutable"):
        hlo_tools.parse(WEIGHTS.replace("private @v", "private mutable @v"))


@pytest.mark.parametrize(
    ("mesh", "axis", "groups"),
    [
        ("@mesh", 'name = "a"', ((0, 2), (1, 3))),
        (
            '#stablehlo.mesh<axes=[<name = "a", size = 4>], device_ids=dense<[3, 2, 1, 0]> : tensor<4xi64>>',
            'name = "a", sub_axis_info = (2)2',
            ((3, 2), (1, 0)),
        ),
    ],
)
def test_replica_groups_along_mesh_axes(mesh, axis, groups):
    attribute = f"#stablehlo.replica_group_mesh_axes<mesh = {mesh}, axes = [#stablehlo.axis_ref<{axis}>]>"
    line = f'"stablehlo.collective_reduce"(%x) <{{replica_groups = {attribute}}}> {SUM} : ({T}) -> {T}'
    text = 'sdy.mesh @mesh = <["a"=2, "b"=2]>\n' + NEGATE.replace(f"stablehlo.negate %x : {T}", line)
    assert hlo_tools.parse(text).entry.root.op.replica_groups.groups == groups


def test_the_weak_order_puts_nan_last():
    line = f"%p = stablehlo.compare GT, %x, %c, WEAKORDER : ({T}, {T}) -> tensor<2x3xi1>"
    body = f"%c = stablehlo.constant dense<9.0> : {T}\n{line}\n%r = stablehlo.convert %p : (tensor<2x3xi1>) -> {T}"
    assert run(NEGATE.replace(f"%r = stablehlo.negate %x : {T}", body), X * np.nan)[0].all()


SEVERAL = NEGATE.replace("@main", "@flip") + NEGATE.replace("@main", "@root").replace("negate", "sqrt")


def test_the_entry_is_chosen_by_name():
    np.testing.assert_allclose(run(SEVERAL, X, entry="root")[0], np.sqrt(X))
    assert run(SEVERAL.replace("@root", "private @root"), X)[0].tolist() == (-X).tolist()
    with pytest.raises(HloError, match=r"(?s)no function @main; the module has @flip, @root.*--entry=flip"):
        hlo_tools.parse(SEVERAL)
    with pytest.raises(HloError, match="did you mean 'root'"):
        hlo_tools.parse(SEVERAL, entry="rot")
    with pytest.raises(HloError, match="is HLO whose entry is flip, not root"):
        hlo_tools.parse(hlo_tools.parse(SEVERAL, entry="flip").to_text(), entry="root")


@pytest.mark.parametrize(
    "command",
    [
        "hlo-opt",
        "hlo-dump",
        "run-hlo-module --platform=interpreter",
        "isolate-hlo --instruction_name=sqrt",
        "hlo-diff {path}",
        "hlo-bisect --passes=dce --platform=interpreter",
        "multihost-hlo-runner --platform=interpreter",
    ],
)
def test_every_command_takes_the_entry(command, tmp_path):
    (path := tmp_path / "several.mlir").write_text(SEVERAL)
    words = [*command.format(path=path).split(), str(path)]
    assert "@flip, @root" in invoke(words, status=2).stderr
    invoke([*words, "--entry=root"])


@pytest.mark.parametrize(
    ("line", "named", "nearest"),
    [
        (f"stablehlo.addd %x, %x, mode = [1] : {T}", "stablehlo.addd", "stablehlo.add"),
        (f'"chlo.erfcx"(%x) <{{terms = 3 : i32}}> : ({T}) -> {T}', "chlo.erfcx", "chlo.erfc"),
        (f"stablehlo.add %x, %x {{rounding = #stablehlo<mode UP>}} : {T}", "rounding", None),
        (f"stablehlo.add %x, %x, SATURATE : {T}", "SATURATE", None),
        (f"stablehlo.reverse %x, dims = [], dimension = 0 : {T}", "dimension", "dimensions"),
        (f'"stablehlo.map"(%x, %x) <{{dimensions = array<i64: 0, 1>, fast}}> {SUM} : ({T}, {T}) -> {T}', "fast", None),
        (
            f"stablehlo.tanh %x {{result_accuracy = #stablehlo.result_accuracy<ulp = 1>}} : {T}",
            "result_accuracy.ulp",
            "ulps",
        ),
    ],
)
def test_what_is_unknown_is_kept_and_stops_a_run(line, named, nearest):
    module = hlo_tools.parse(NEGATE.replace(f"stablehlo.negate %x : {T}", line))
    assert named in hlo_tools.parse(hlo_tools.run_passes(module, ["simplification"]).to_text()).to_text()
    with pytest.raises(HloError, match=rf"(?s){named}' is unknown.*newer") as caught:
        hlo_tools.compile(module, "interpreter")
    assert nearest is None or f"did you mean {nearest!r}" in caught.value.hint


@pytest.mark.parametrize(
    ("line", "written"),
    [
        (f'"chlo.erfcx"(%x) <{{terms = [3 : i32, "a,}}"]}}> : ({T}) -> {T}', '<{terms = [3 : i32, "a,}"]}>'),
        (f"stablehlo.add %x, %x {{rounding = #stablehlo<mode UP>}} : {T}", "%x, %x {rounding = #stablehlo<mode UP>}"),
    ],
)
def test_what_is_unknown_is_written_back(line, written):
    command, text = ["hlo-opt", "--output_format=stablehlo"], NEGATE.replace(f"stablehlo.negate %x : {T}", line)
    assert written in invoke([*command, "--passes=simplification"], stdin=text).stdout
    edited = hlo_tools.parse(text).to_text().replace("UP>", "UP>}").replace("[3", "3")
    assert "unknown" in invoke(command, stdin=edited, status=2).stderr


def test_an_unknown_operation_with_a_region_is_refused():
    with pytest.raises(HloError, match=r"(?s)stablehlo.mapp: this operation is not known.*newer.*'stablehlo.map'"):
        hlo_tools.parse(NEGATE.replace(f"stablehlo.negate %x : {T}", f'"stablehlo.mapp"(%x) {SUM} : ({T}) -> {T}'))


def call_with(attributes, properties=""):
    call = f'"stablehlo.custom_call"(%x) <{{call_target_name = "Sharding"{properties}}}> {{{attributes}}}'
    return hlo_tools.parse(f"func.func @main(%x: {T}) -> {T} {{\n%r = {call} : ({T}) -> {T}\nreturn %r : {T}\n}}")


def test_notes_on_a_custom_call_do_not_stop_a_run():
    hlo_tools.compile(call_with('kernel_regeneration_metadata = "", _note, xla_shape = "f32[2]"'), "interpreter")
    with pytest.raises(HloError, match="rounding"):
        hlo_tools.compile(call_with("", ", rounding = 1"), "interpreter")


@pytest.mark.parametrize(("values", "printed"), [("[1, 2]", "{1, 2}"), ("7", "{7, 7}")])
def test_the_literal_of_a_custom_call(values, printed):
    assert f"literal=s32[2]{{0}} {printed}" in call_with(f"mhlo.literal = dense<{values}> : tensor<2xi32>").to_text()


def test_a_carried_operation_keeps_the_calls_annotations():
    call = 'stablehlo.custom_call @mhlo.erf(%x) {mhlo.attributes = {}, mhlo.sharding = "{replicated}"}'
    module = hlo_tools.parse(f"func.func @main(%x: {T}) -> {T} {{\n%r = {call} : ({T}) -> {T}\nreturn %r : {T}\n}}")
    assert "erf(%x), sharding={replicated}" in module.to_text()


def test_transfers_keep_their_frontend_attributes():
    token = "!stablehlo.token"
    attributes = """{channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>,
      mhlo.frontend_attributes = {_xla_send_recv_source_target_pairs = "{{0,1}}"}}"""
    module = hlo_tools.parse(f"""module attributes {{mhlo.num_partitions = 2 : i32}} {{
      func.func @main(%x: tensor<f32>) -> tensor<f32> {{
        %t = stablehlo.after_all : {token}
        %s = "stablehlo.send"(%x, %t) {attributes} : (tensor<f32>, {token}) -> {token}
        %r:2 = "stablehlo.recv"(%s) {attributes} : ({token}) -> (tensor<f32>, {token})
        return %r#0 : tensor<f32>
      }}
    }}""")
    marked = [x.op.opcode for x in module.instructions() if x.frontend_attributes.count("{{0,1}}") == 1]
    assert marked == ["send", "send-done", "recv", "recv-done"]
    results = hlo_tools.compile(module, "interpreter").run_devices([[np.float32(3)], [np.float32(4)]])
    assert [float(x) for (x,) in results] == [0, 3]
