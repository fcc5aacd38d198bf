"""What the prover makes of pairs of modules that are written to be equal, or to differ where that is easily missed."""

import _thread
import itertools
import signal
import threading

import numpy as np
import pytest
import z3

import hlo_tools
from hlo_tools.debug.proof import questions, time_limit
from hlo_tools.debug.proof.prove import prove
from hlo_tools.debug.proof.verdicts import Outcome
from hlo_tools.errors import HloError
from hlo_tools.passes.rewriting import Licence
from hlo_tools.report.proofs import verdict_data, verdict_lines

CALLEES = """
add_f { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = add(a, b) }
add_h { a = bf16[] parameter(0)  b = bf16[] parameter(1)  ROOT r = add(a, b) }
max_f { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = maximum(a, b) }
add_s { a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT r = add(a, b) }
last { a = s32[] parameter(0)  ROOT b = s32[] parameter(1) }
minus { a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT r = subtract(a, b) }
plus_negative { a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT r = add(a, negate(b)) }
max_c { a = c64[] parameter(0)  b = c64[] parameter(1)  ROOT r = maximum(a, b) }
swapped_max_c { a = c64[] parameter(0)  b = c64[] parameter(1)  ROOT r = maximum(b, a) }
less { a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT r = compare(a, b), direction=LT }
greater { a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT r = compare(b, a), direction=GT }
"""
ZERO, ONE = "f32[] constant(0)", "s32[] constant(1)"
SCATTER = "update_window_dims={}, inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, index_vector_dim=1"


def module(parameters, body, callees=""):
    """Parameters are x, y, z, u and v. The last line of the body is the result."""
    lines = [f"{'xyzuv'[n]} = {shape} parameter({n})" for n, shape in enumerate(parameters.split())]
    *steps, root = body.split(";")
    text = "\n".join([*lines, *steps, f"ROOT r = {root}"])
    return hlo_tools.parse(f"{CALLEES}{callees}\nENTRY main {{\n{text}\n}}")


def loop(steps, *, first=0, test="compare(i, s32[] constant(1000)), direction=LT", stride=1):
    callees = f"""
    more {{ s = (s32[], s32[4]) parameter(0)  i = get-tuple-element(s), index=0  ROOT go = {test} }}
    step {{
      s = (s32[], s32[4]) parameter(0)
      i = get-tuple-element(s), index=0
      a = get-tuple-element(s), index=1
      {steps.replace(";", " ")}
      ROOT t = tuple(add(i, s32[] constant({stride})), b)
    }}"""
    body = f"w = while(tuple(s32[] constant({first}), x)), condition=more, body=step; get-tuple-element(w), index=1"
    return module("s32[4]", body, callees)


def signed_step(**loop_options):
    steps = "p = compare(i, s32[] constant(0)), direction=LT; b = select(p, a, multiply(a, add(a, a)))"
    return loop(steps, **loop_options), loop("b = multiply(a, add(a, a))", **loop_options)


def pair(parameters, first, second):
    return module(parameters, first), module(parameters, second)


def total(x, dimensions, initial=ZERO, reducer="add_f"):
    return f"reduce({x}, {initial}), dimensions={{{dimensions}}}, to_apply={reducer}"


DRAW = "f32[4] rng(x, y), distribution=rng_uniform"
SHORT = {"test": "compare(i, s32[] constant(3)), direction=LT"}
EQUAL = {
    "a copy of a tuple": pair("f32[2] f32[2]", "copy(tuple(x, y))", "tuple(x, y)"),
    "a million elements transposed in two ways": pair(
        "f32[1000,1000]",
        "t = transpose(x), dimensions={1,0}; f32[1000000] reshape(t)",
        "s = f32[10,100,1000] reshape(x); t = transpose(s), dimensions={2,0,1}; f32[1000000] reshape(t)",
    ),
    "a gather of a trillion elements that reverses": pair(
        "f32[1000000,1000000]",
        "reverse(x), dimensions={0}",
        "i = s32[1000000] iota(), iota_dimension=0; j = subtract(s32[1000000] broadcast(s32[] constant(999999)), i);"
        "gather(x, j), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=1,"
        "slice_sizes={1,1000000}",
    ),
    "a sum in another order": pair(
        "f32[300,500]",
        total("x", "0,1"),
        f"t = transpose(x), dimensions={{1,0}}; f = reverse(t), dimensions={{0}}; {total('f', '0,1')}",
    ),
    "a sum in two steps": pair("f32[300,500]", total("x", "0,1"), f"s = {total('x', 0)}; {total('s', 0)}"),
    "a sum padded with zeros": pair("f32[1000]", total("x", 0), f"p = pad(x, {ZERO}), padding=0_24; {total('p', 0)}"),
    "a short sum of parts in another order": pair(
        "f32[2] f32[3]", *(f"c = concatenate({parts}), dimensions={{0}}; {total('c', 0)}" for parts in ("x,y", "y,x"))
    ),
    "a maximum of repeats": pair(
        "f32[700] f32[]",
        total("x", 0, "y", "max_f"),
        f"b = f32[90,700] broadcast(x), dimensions={{1}}; {total('b', '0,1', 'y', 'max_f')}",
    ),
    "a dot with its operands swapped": pair(
        "f32[300,400] f32[400,500]",
        "dot(x, y), lhs_contracting_dims={1}, rhs_contracting_dims={0}",
        "d = dot(y, x), lhs_contracting_dims={0}, rhs_contracting_dims={1}; transpose(d), dimensions={1,0}",
    ),
    "two scatters as one": pair(
        "s32[50] s32[70] s32[70] s32[40] s32[40]",
        f"s = scatter(x, y, z), {SCATTER}, to_apply=last; scatter(s, u, v), {SCATTER}, to_apply=last",
        "i = concatenate(y, u), dimensions={0}; w = concatenate(z, v), dimensions={0};"
        f"scatter(x, i, w), {SCATTER}, to_apply=last",
    ),
    "reducers that are equal": pair("s32[99]", total("x", 0, ONE, "minus"), total("x", 0, ONE, "plus_negative")),
    "comparators that are equal": pair(
        "s32[99]", *(f"sort(x), dimensions={{0}}, to_apply={f}" for f in ("less", "greater"))
    ),
    "a bitcast that transposes": pair("f32[30,40]", "f32[40,30]{0,1} bitcast(x)", "transpose(x), dimensions={1,0}"),
    "a bound from far below": pair(
        "s32[9]",
        "a = and(x, s32[9] broadcast(s32[] constant(7))); b = add(a, a); c = multiply(b, b); d = add(c, a); abs(d)",
        "a = and(x, s32[9] broadcast(s32[] constant(7))); b = add(a, a); c = multiply(b, b); add(c, a)",
    ),
    "loops with equal bodies": (loop("b = multiply(a, add(a, a))"), loop("c = multiply(a, a); b = add(c, c)")),
    "a counter that is never negative": signed_step(),
    "a short loop": (
        loop("b = add(a, a)", **SHORT),
        module("s32[4]", "multiply(x, s32[4] broadcast(s32[] constant(8)))"),
    ),
    "an addition moved into a scatter": pair(
        "s32[50] s32[70] s32[70]",
        f"s = scatter(s32[50] broadcast(s32[] constant(0)), y, z), {SCATTER}, to_apply=add_s; add(x, s)",
        f"scatter(x, y, z), {SCATTER}, to_apply=add_s",
    ),
    "two scatters to the same places": pair(
        "s32[50] s32[70] s32[70] s32[70]",
        f"s = scatter(x, y, z), {SCATTER}, to_apply=add_s; scatter(s, y, u), {SCATTER}, to_apply=add_s",
        f"scatter(x, y, add(z, u)), {SCATTER}, to_apply=add_s",
    ),
    "rewrites on both sides of what is opaque": pair(
        "s32[40]",
        "a = add(x, x); s = sort(a), dimensions={0}, to_apply=less; subtract(s, negate(a))",
        "b = multiply(x, s32[40] broadcast(s32[] constant(2))); t = sort(b), dimensions={0}, to_apply=less; add(b, t)",
    ),
    "a change before an outfeed": pair(
        "s32[4]", *(f"o = outfeed({x}, after-all()); copy(x)" for x in ("x", "not(not(x))"))
    ),
}
DIFFERENT = {
    "one element of a million": pair(
        "f32[1000000]",
        "copy(x)",
        "s = slice(x), slice={[5:6]}; dynamic-update-slice(x, s, s32[] constant(777777))",
    ),
    "one value of four billion": pair(
        "s32[]",
        "m = multiply(x, s32[] constant(12345)); p = compare(m, s32[] constant(987654321)), direction=EQ;"
        "select(p, not(x), x)",
        "copy(x)",
    ),
    "a sum that starts from -0": pair("f32[40]", total("x", 0), total("x", 0, "f32[] constant(-0)")),
    "a sum from -0 padded with zeros": pair(
        "f32[40]", *(f"p = pad(x, {ZERO}), padding=0_{n}; {total('p', 0, 'f32[] constant(-0)')}" for n in (0, 2))
    ),
    "an initial value that counts twice": pair(
        "s32[40,50]",
        total("x", "0,1", ONE, "add_s"),
        f"s = {total('x', 0, ONE, 'add_s')}; {total('s', 0, ONE, 'add_s')}",
    ),
    "a sum of repeats": pair(
        "f32[50]", total("x", 0), f"b = f32[2,50] broadcast(x), dimensions={{1}}; {total('b', '0,1')}"
    ),
    "a narrow sum that rounds halfway": pair(
        "bf16[3,3]",
        total("x", "0,1", "bf16[] constant(0)", "add_h"),
        f"z = bf16[] constant(0); s = {total('x', 0, 'z', 'add_h')}; {total('s', 0, 'z', 'add_h')}",
    ),
    "additions regrouped": pair("f32[] f32[] f32[]", "add(add(x, y), z)", "add(x, add(y, z))"),
    "a reducer that does not commute": pair(
        "s32[40]", total("x", 0, ONE, "last"), f"f = reverse(x), dimensions={{0}}; {total('f', 0, ONE, 'last')}"
    ),
    "padding times an infinite weight": pair(
        "f32[1,1,1] f32[2,1,1]",
        "convolution(x, y), window={size=2 pad=0_1}, dim_labels=b0f_0io->b0f",
        "k = slice(y), slice={[0:1], [0:1], [0:1]}; convolution(x, k), window={size=1}, dim_labels=b0f_0io->b0f",
    ),
    "updates to one place in another order": pair(
        "s32[50] s32[40] s32[40]",
        f"scatter(x, y, z), {SCATTER}, to_apply=last",
        "i = reverse(y), dimensions={0}; w = reverse(z), dimensions={0};"
        f"scatter(x, i, w), {SCATTER}, to_apply=last",
    ),
    "two scatters to other places": pair(
        "s32[50] s32[40] s32[40] s32[40]",
        f"s = scatter(x, y, z), {SCATTER}, to_apply=add_s; scatter(s, u, z), {SCATTER}, to_apply=add_s",
        f"scatter(x, y, add(z, z)), {SCATTER}, to_apply=add_s",
    ),
    "the sign of a NaN from arithmetic": pair(
        "f32[8] f32[8]", "s32[8] bitcast-convert(add(x, negate(y)))", "s32[8] bitcast-convert(subtract(x, y))"
    ),
    "the sign of a NaN from arithmetic on swapped operands": pair(
        "f32[8]", *(f"s32[8] bitcast-convert(maximum({xy}))" for xy in ("x, negate(x)", "negate(x), x"))
    ),
    "the sign of a NaN from arithmetic in a reversed reduce": pair(
        "f32[9]",
        *(
            f"c = concatenate(x, negate(x)), dimensions={{0}}; f = reverse(c), dimensions={{0}};"
            f"m = {total(terms, 0, ZERO, 'max_f')}; s32[] bitcast-convert(m)"
            for terms in "cf"
        ),
    ),
    "a size that is set under a static shape": pair(
        "s32[8] s32[]",
        f"d = s32[8] set-dimension-size(x, y), dimensions={{0}}; {total('d', 0, ONE, 'add_s')}",
        total("x", 0, ONE, "add_s"),
    ),
    "a tie in a complex reducer": pair("c64[3] c64[]", *(total("x", 0, "y", f) for f in ("max_c", "swapped_max_c"))),
    "a scatter that would clamp": pair(
        "s32[50] s32[1] s32[1]",
        f"scatter(x, y, z), {SCATTER}, to_apply=last",
        "dynamic-update-slice(x, z, s32[] reshape(y))",
    ),
    "an iota that wraps": pair(
        "f32[300]",
        "copy(x)",
        "i = u8[300] iota(), iota_dimension=0;"
        "gather(x, i), offset_dims={}, collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=1,"
        "slice_sizes={1}",
    ),
    "a layout under a bitcast": pair(
        "f32[3,3]", *(f"c = f32[3,3]{{{n}}} copy(x); f32[9] bitcast(c)" for n in ("0,1", "1,0"))
    ),
    "the sign of a NaN": pair(
        "f32[]",
        *(f"p = compare(x, x), direction=EQ; s32[] bitcast-convert(select(p, x, {y}))" for y in ("x", "abs(x)")),
    ),
    "elements beyond a dynamic size": pair(
        "s32[8] s32[]",
        f"d = set-dimension-size(x, y), dimensions={{0}}; {total('d', 0, ONE, 'add_s')}",
        total("x", 0, ONE, "add_s"),
    ),
    "two draws as one": pair(
        "f32[] f32[]",
        *(f"a = {DRAW}; b = {DRAW}; tuple(a, {y})" for y in "ab"),
    ),
    "a loop that ends sooner": (loop("b = add(a, a)", **SHORT), loop("b = add(a, a)", first=1, **SHORT)),
    "a counter that wraps": signed_step(
        first=2**31 - 3, stride=2, test="compare(i, s32[] constant(-2147483645)), direction=NE"
    ),
}
UNDECIDED = {
    "a sum and a chain of additions": pair(
        "f32[3]",
        total("x", 0),
        "a = slice(x), slice={[0:1]}; b = slice(x), slice={[1:2]}; c = slice(x), slice={[2:3]};"
        f"add(f32[] reshape(add(add(a, b), c)), {ZERO})",
    ),
    "a contraction to FMA": pair("f32[] f32[] f32[]", "fma(x, y, z)", "add(multiply(x, y), z)"),
    "elided constants": pair("", "f32[99] constant({...})", "f32[99] constant({...})"),
    "another outfeed": pair("s32[4]", *(f"o = outfeed({x}, after-all()); copy(x)" for x in ("x", "not(x)"))),
    "outfeeds in another order": pair(
        "s32[4] s32[4]", *(f"o = outfeed({x}, outfeed({y}, after-all())); copy(x)" for x, y in ("xy", "yx"))
    ),
    "an rng and another generator": pair(
        "u64[] u64[]",
        "u64[2] rng(x, y), distribution=rng_uniform",
        "u64[2] rng-get-and-update-state(), delta=2",
    ),
    "a lost outfeed": pair("s32[4]", "o = outfeed(x, after-all()); copy(x)", "copy(x)"),
    "another backend config": pair(
        "f32[4]", *(f'f32[4] custom-call(x), custom_call_target="f", backend_config="{n}"' for n in "12")
    ),
    "another layout for a custom call": pair(
        "f32[4,4]",
        *(f'c = f32[4,4]{{{n}}} copy(x); f32[4] custom-call(c), custom_call_target="f"' for n in ("0,1", "1,0")),
    ),
}


@pytest.fixture
def asked(monkeypatch):
    """The size of each question that reaches the solver, in characters."""
    sizes, solve = [], questions.solve
    monkeypatch.setattr(
        questions, "solve", lambda *terms, **k: sizes.append(len(terms[0].sexpr())) or solve(*terms, **k)
    )
    return sizes


@pytest.fixture
def no_search(monkeypatch):
    monkeypatch.setattr("hlo_tools.debug.proof.counterexamples.Search.run", lambda *_: None)


@pytest.mark.parametrize("name", EQUAL)
def test_equal_modules_are_proved(name):
    texts = [x.to_text() for x in EQUAL[name]]
    assert prove(*EQUAL[name], timeout=60).outcome is Outcome.PROVED
    assert [x.to_text() for x in EQUAL[name]] == texts


@pytest.mark.parametrize("name", DIFFERENT)
def test_different_modules_are_refuted(name):
    verdict = prove(*DIFFERENT[name], timeout=60)
    assert verdict.outcome is Outcome.REFUTED
    found = verdict.counterexample
    for side, expected in zip(DIFFERENT[name], (found.first, found.second), strict=True):
        results = hlo_tools.compile(side, platform="interpreter").run(list(found.arguments))
        assert np.asarray(results[found.result][found.index]).tobytes() == expected.tobytes()
    assert found.first.tobytes() != found.second.tobytes()


@pytest.mark.parametrize("name", [name for name in DIFFERENT if "from arithmetic" not in name])
def test_no_effort_proves_different_modules(name, no_search):
    assert prove(*DIFFERENT[name], timeout=0.2).outcome is Outcome.UNKNOWN


@pytest.mark.parametrize("name", UNDECIDED)
def test_what_is_neither_proved_nor_a_fault_is_unknown(name):
    verdict = prove(*UNDECIDED[name], timeout=0.2)
    assert verdict.outcome is Outcome.UNKNOWN
    assert verdict.reason


def test_an_elided_constant_equals_its_copy():
    elided, _ = UNDECIDED["elided constants"]
    assert prove(elided, elided.clone(), timeout=60).outcome is Outcome.PROVED


def test_a_shard_map_depends_on_the_mesh_in_the_header():
    def on_mesh(axes):
        return hlo_tools.parse(f"""
        HloModule m, frontend_attributes={{xla.sdy.meshes={{mesh = #sdy.mesh<[{axes}]>}}}}
        ENTRY main {{
          x = f32[2,2] parameter(0)
          ROOT r = f32[1,1] custom-call(x), custom_call_target="xla.sdy.GlobalToLocalShape"
        }}""")

    rows, columns = '"i"=2, "j"=2', '"j"=2, "i"=2'
    assert prove(on_mesh(rows), on_mesh(rows), timeout=60).outcome is Outcome.PROVED
    verdict = prove(on_mesh(rows), on_mesh(columns), timeout=60)
    assert verdict.outcome is Outcome.UNKNOWN
    assert verdict.reason.startswith("the two versions of %r are not proved equal")


def test_other_dynamic_sizes_are_a_counterexample():
    modules = pair("f32[4]", *(f"set-dimension-size(x, s32[] constant({n})), dimensions={{0}}" for n in (3, 2)))
    data = verdict_data(prove(*modules, timeout=60)) | {"inputs": "found.npz"}
    assert next(verdict_lines(data)) == "refuted: the size of result 0 is {3} in the first, and {2} in the second"


def test_one_rewrite_in_a_deep_module_is_one_small_question(asked):
    def deep(middle):
        steps = (f"v{n + 1} = {middle if n == 2500 else f'tanh(v{n})'}" for n in range(5000))
        return module("f32[64]", ";".join(["v0 = copy(x)", *steps, "copy(v5000)"]))

    assert prove(deep("add(v2500, negate(x))"), deep("subtract(v2500, x)"), timeout=60).outcome is Outcome.PROVED
    assert len(asked) <= 2
    assert sum(asked) < 2000


def test_a_licence_is_granted_only_when_assumed():
    modules = pair("f32[4]", "subtract(x, x)", f"f32[4] broadcast({ZERO})")
    assert prove(*modules, timeout=60).outcome is Outcome.REFUTED
    assert prove(*modules, timeout=60, assume=frozenset([Licence.FINITE])).outcome is Outcome.PROVED


def test_a_licence_excuses_rounding_and_no_more():
    assume = frozenset(Licence)
    assert prove(*DIFFERENT["additions regrouped"], timeout=0.2, assume=assume).outcome is Outcome.UNKNOWN
    assert prove(*DIFFERENT["a sum of repeats"], timeout=60, assume=assume).outcome is Outcome.REFUTED


def test_different_signatures_are_an_error():
    with pytest.raises(HloError, match=r"different signatures: \(f32\[4\]\)"):
        prove(module("f32[4]", "copy(x)"), module("f32[5]", "slice(x), slice={[0:4]}"), timeout=1)


def test_an_endless_loop_ends_with_the_time(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(time_limit, "time", type("Clock", (), {"monotonic": lambda: next(ticks) / 1000}))
    endless = "compare(i, i), direction=EQ"
    verdict = prove(loop("b = add(a, a)", test=endless), loop("b = not(a)", test=endless), timeout=3)
    assert verdict.outcome is Outcome.UNKNOWN
    assert next(ticks) < 3050


def test_ctrl_c_stops_the_solver(monkeypatch, request):
    """The signal comes as a long question begins: whether a product of two large primes has factors."""
    check, previous = z3.Solver.check, signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))  # a background job ignores the signal

    def check_after_signal(solver):
        if threading.current_thread() is not threading.main_thread():
            monkeypatch.undo()
            _thread.interrupt_main()
        return check(solver)

    monkeypatch.setattr(z3.Solver, "check", check_after_signal)
    product = f"m = multiply(u64[] convert(x), u64[] convert(y)); c = u64[] constant({4294967291 * 3000000019})"
    modules = pair("u32[] u32[]", f"{product}; compare(m, c), direction=EQ", "pred[] constant(false)")
    with pytest.raises(KeyboardInterrupt):
        prove(*modules, timeout=60)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert prove(*EQUAL["reducers that are equal"], timeout=60).outcome is Outcome.PROVED
