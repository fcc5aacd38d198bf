"""hlo_tools.jax, held against jax.jit."""

import os
import subprocess
import sys

import numpy as np
import pytest

import hlo_tools
from hlo_tools.jax import install_passes, jit, lower
from hlo_tools.passes import registry
from tests.support import needs_xla

jax = pytest.importorskip("jax", reason="needs the xla extra")
pytestmark = needs_xla
jnp, lax = jax.numpy, jax.lax

X = np.random.default_rng(0).normal(size=(6, 6)).astype(np.float32)


def assert_same(found, expected):
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, expected)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            x, y = jax.random.key_data(x), jax.random.key_data(y)
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5)


def test_the_loss_of_100_training_steps_follows_jax():
    def loss(weights, x):
        return jnp.mean((jnp.tanh(x @ weights["in"]) @ weights["out"] - jnp.sin(x[:, :1])) ** 2)

    def step(weights, x):
        value, slopes = jax.value_and_grad(loss)(weights, x)
        return jax.tree.map(lambda w, slope: w - 0.05 * slope, weights, slopes), value

    def train(step):
        rng, losses = np.random.default_rng(1), []
        weights = {"in": rng.normal(size=(4, 16)) / 2, "out": rng.normal(size=(16, 1)) / 4}
        for _ in range(100):
            weights, value = step(weights, rng.normal(size=(32, 4)))
            losses.append(float(value))
        return losses

    ours = train(jit(step, donate_argnums=0))
    np.testing.assert_allclose(ours, train(jax.jit(step)), rtol=1e-4)
    assert ours[-1] < ours[0] / 5


def test_trees_keys_scalars_and_constants():
    def f(tree, unused, *, key):
        return {"weak": tree[0] * 2, "none": None, "product": X @ tree[1]["x"], "key": key}

    args, key = ([1.5, {"x": X.T}], np.arange(3)), jax.random.key(7)
    assert_same(jit(f)(*args, key=key), jax.jit(f)(*args, key=key))


def test_each_signature_gets_its_own_program():
    @jit(static_argnames="n")
    def scale(x, n):
        return x * n

    x = np.arange(3)
    assert [scale(x, 2).dtype, scale(x, 2.0).dtype] == [np.int32, np.float32]
    assert scale(x, n=3).tolist() == scale(x, 3).tolist() == [0, 3, 6]
    scale(jnp.asarray(x), 2)
    assert len(scale._by_signature) == 4
    with jax.enable_x64(True):
        assert scale(x << 40, 2).tolist() == [0, 1 << 41, 1 << 42]


def test_subnormals_show_that_our_backend_runs_even_nested_functions():
    half = jit(lambda x: x / 2)
    assert np.asarray(jit(lambda x: half(x))(np.float32(2.0**-130))).item() == 2.0**-131


def test_a_donated_array_is_deleted_and_views_of_it_keep_their_values():
    x = jnp.array(X)
    view = np.asarray(x)
    assert_same(jit(lambda x: x + 1, donate_argnums=0)(x), X + 1)
    assert x.is_deleted() and (view == X).all()


def test_under_a_transformation_it_says_that_xla_runs():
    with pytest.warns(UserWarning, match="XLA runs it"):
        assert jax.grad(jit(lambda x: x * x))(3.0) == 6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jit(lambda x: jax.debug.print("{}", x), platform="xla")(1.0), "calls back into Python"),
        (lambda: jit(lambda ref: ref[...])(jax.new_ref(jnp.array(X))), "jax.Ref"),
        (lambda: jit(abs)(jax.ShapeDtypeStruct((), np.float32)), "no values"),
        (lambda: jit(abs, platform="cpi"), "did you mean 'cpu'"),
        (lambda: jit(3), "a function is needed"),
        (lambda: install_passes(["algsimpp"]), "did you mean 'algsimp'"),
        (lambda: install_passes("cse"), "a list of names"),
    ],
)
def test_errors(call, message):
    with pytest.raises(hlo_tools.HloError, match=message):
        call()


def test_lower_keeps_source_lines_and_unused_parameters():
    def f(x, unused):
        return jnp.sin(x)

    module = lower(f, jax.ShapeDtypeStruct(X.shape, X.dtype), 1)
    assert module.stack_frames.file_names[-1] == __file__
    assert f" line={f.__code__.co_firstlineno + 1} " in module.to_text()
    assert_same(hlo_tools.compile(module, "interpreter").run([X, np.int32(0)]), [np.sin(X)])


def test_an_installed_pass_changes_what_jax_compiles_until_it_is_undone():
    f = jax.jit(lambda x: jnp.sin(x) * 2)

    def is_fused():
        """A newer XLA wraps each lone instruction in a fusion of its own afterwards."""
        assert_same(f(X), np.sin(X) * 2)
        computations = f.lower(X).compile().as_text().split("\n}")
        return any(" sine(" in text and " multiply(" in text and "ENTRY" not in text for text in computations)

    assert is_fused()
    with install_passes(["defuser"]):
        assert not is_fused()
        assert not jax.config.jax_enable_compilation_cache
    assert is_fused() and jax.config.jax_enable_compilation_cache


@pytest.mark.parametrize("passes", [["algsimp", "cse"], ["despecializer", "simplification"]])
def test_installed_passes_leave_loops_layouts_and_donation_right(passes):
    def f(x):
        _, (y, z) = lax.scan(lambda state, row: ((state[1] + row, state[0].T), state), (x, x), x)
        return x.T, y.at[0].add(z[1]), y

    expected = jax.jit(f)(X)
    with install_passes(passes):
        assert_same(jax.jit(f, donate_argnums=0)(jnp.array(X)), expected)


def solve(x):
    return jnp.linalg.solve(x + 6 * jnp.eye(6), x)


def scatter(x):
    return x.at[:, np.array([1, 3, 3])].add(x[:, :3])


def convolve(x):
    return lax.conv(x.reshape(1, 4, 3, 3), x[:4, :4].reshape(1, 4, 2, 2), (1, 1), "SAME")


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (solve, "layout-remover"),  # LAPACK writes by columns all the same
        (scatter, "defuser"),
        (scatter, "scatter_simplifier"),
        (convolve, "convolution-expander"),
        (jnp.sort, "fusion"),
        (jnp.cumsum, "reduce-window-expander"),
        (lambda x: lax.top_k(x, 2), "topk-custom-call-rewriter"),
    ],
)
def test_what_a_pass_builds_is_made_fit_for_xla(function, name):
    before = jax.jit(function).lower(X).compile()
    with install_passes([name]):
        assert_same(jax.jit(function)(X), before(X))


@pytest.fixture
def replacing(monkeypatch):
    """Installs a user's pass, which replaces each instruction of an opcode by `build(builder, *operands)`."""
    registry.all_passes()  # a pass that is first imported into the copy would be lost with it
    monkeypatch.setattr(registry, "_TABLE", dict(registry._TABLE))

    def install(opcode, build):
        @hlo_tools.plugins.register_pass("replacing")
        def replace(module):
            """Replace them."""
            for instr in [x for x in module.instructions() if x.opcode == opcode]:
                instr.replace_with(build(hlo_tools.Builder(instr), *instr.operands))

        return install_passes(["replacing"])

    return install


def test_a_changed_loop_condition_counts(replacing):
    with replacing("compare", lambda b, x, y: x <= y):  # XLA ignores its own count if the loop is small
        counts = jax.jit(lambda x: lax.fori_loop(0, 3, lambda _, y: y + 1, x))(np.zeros(100_000, np.float32))
    assert set(counts.tolist()) == {4}


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda b, x: b.op("sinh", x), np.sinh(X)),
        (lambda b, x: b.op("real", x) - b.op("imag", x), X),
        (lambda b, x: b.op("exp2", x), np.exp2(X)),
        (lambda b, x: b.op("fma", x, x, x), X * X + X),
        (lambda b, x: b.op("shuffle", x, dimensions=[0], mode="rotate", shifts=[1]), np.roll(X, -1, 0)),
    ],
)
def test_a_new_opcode_that_a_jaxlib_may_lack_is_expanded(replacing, build, expected):
    with replacing("negate", build):
        assert_same(jax.jit(lambda x: -x * 2)(X), expected * 2)


def square_through(type):
    def build(b, x):
        y = b.op("convert", x, shape=type)
        return b.op("dot", y, y, lhs_contracting_dims=[1], rhs_contracting_dims=[0], shape="s32")

    return build


def test_a_new_dot_that_widens_is_right(replacing):
    x = np.arange(36, dtype=np.int32).reshape(6, 6)
    with replacing("negate", square_through("s8")):
        assert_same(jax.jit(lax.neg)(x), x @ x)


def test_a_new_dot_that_narrows_is_refused(replacing):
    with replacing("negate", square_through("s64")), pytest.raises(jax.errors.JaxRuntimeError, match="narrows"):
        jax.jit(lax.neg)(np.ones((6, 6), np.int32))


def test_a_reduce_that_would_crash_xla_is_refused(replacing):
    def build(b, x):
        return b.op("reduce", x, 0, dimensions=[], to_apply=lambda b, p, q: p + q)

    with replacing("negate", build), pytest.raises(jax.errors.JaxRuntimeError, match="over no dimensions"):
        jax.jit(lax.neg)(X)


SHARDED = """
import jax, numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from hlo_tools.jax import install_passes, jit

mesh = Mesh(np.array(jax.devices()), "d")
rows, columns = NamedSharding(mesh, P("d")), NamedSharding(mesh, P(None, "d"))

@jax.shard_map(mesh=mesh, in_specs=P("d"), out_specs=P("d"))
def exchange(x):
    gathered = lax.all_gather(x, "d", axis=1, tiled=True)
    summed = lax.psum_scatter(x, "d", scatter_dimension=1, tiled=True)
    return gathered, summed, lax.all_to_all(x, "d", 1, 0, tiled=True)

def run(jit):
    f = jit(lambda x: (x @ x.T, *exchange(x)), in_shardings=rows, out_shardings=columns)
    return [(y.sharding, y.tolist()) for y in f(np.arange(64, dtype=np.float32).reshape(8, 8))]

expected = run(jax.jit)
assert run(jit) == expected
with install_passes(["defuser"]):
    assert run(jax.jit) == expected
"""


def test_a_sharded_function_on_our_devices_and_with_installed_passes():
    """JAX fixes its number of devices when it starts, so this needs a process of its own."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", SHARDED], capture_output=True, text=True, env=environment, timeout=120)
    assert done.returncode == 0, done.stderr


def test_without_jax_the_error_says_what_to_install():
    code = "import sys; sys.modules['jax'] = None; import hlo_tools; hlo_tools.jax.jit(abs)"
    assert (
        "pip install 'hlo_tools[xla]'"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
