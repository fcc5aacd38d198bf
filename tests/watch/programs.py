"""Small JAX programs, all watched in this one process. It prints what was found in each, as JSON.

The command would stop at the first NaN, so here a finding only ends its program. A line that ends in `# here` is
the one to be blamed.
"""

import copy
import json
import os
import sys
import tempfile
import threading
import traceback
from functools import partial
from pathlib import Path

import numpy as np

from hlo_tools.debug.watch.recompilations import reasons
from hlo_tools.report.watch import coverage_lines, functions_text
from hlo_tools.watch import ledger, watcher
from hlo_tools.watch.witnesses import witnesses


class Found(BaseException):
    pass


def stop(self, finding):
    raise Found(finding)


folder = Path(tempfile.mkdtemp(dir=sys.argv[1]))
ledger.Settings(nan=True, reproducers=str(folder)).write(folder)
watcher.Watcher._stop = stop
os.environ[ledger.VARIABLE] = str(folder)
exec(Path(watcher.__file__).with_name("startup").joinpath("sitecustomize.py").read_text(), hook := {"__name__": ""})
sys.meta_path.insert(0, hook["_Finder"]())

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
from jax.experimental import io_callback  # noqa: E402
from jax.sharding import NamedSharding, PartitionSpec  # noqa: E402

from hlo_tools.watch import arrays, history  # noqa: E402

arrays._LARGE_BYTES = 256  # so that a compiled function searches the results of `large`
history._RUN_TIME_PER_COPY_TIME = 1e9  # so that tiny states are replayed too
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)
PROGRAMS = {}
NAN = np.float32("nan")
ONES = np.ones(4, "f4")


def program(function):
    PROGRAMS[function.__name__] = function


def mesh():
    return jax.sharding.Mesh(np.array(jax.devices()[:2]), "i")


def count_down(step, state, *more):
    """The state falls from 4.5 by 1 in each call, so its logarithm is NaN in the fifth."""
    for _ in range(9):
        state, _ = step(state, *more)


def start():
    return jax.device_put(np.full(64, 4.5, "f4")) + 0


def falling(x, by=1.0):
    return x - by, jnp.log(x - by).sum()  # here


@program
def donated():
    step, state = jax.jit(falling, donate_argnums=0), start()
    by = np.ones((), "f4")
    for _ in range(9):
        before, by[...] = state, 1
        state, _ = step(state, by)
        by[...] = 7  # the program may reuse its arrays
        assert before.is_deleted()


@program
def donated_by_name_after_a_static():
    @partial(jax.jit, static_argnums=0, donate_argnames="x")
    def step(by, unused, x):
        return falling(x, by)

    count_down(lambda x: step(1.0, x=x, unused=ONES), start())


@program
def ahead_of_time():
    count_down(jax.jit(lambda x: falling(x), donate_argnums=0).lower(start()).compile(), start())


@program
def new_jit_each_call():
    def step(x):
        return falling(x)

    count_down(lambda x: jax.jit(step, donate_argnums=0)(x), start())


@program
def keys():
    @partial(jax.jit, donate_argnums=0)
    def keyed(state):
        x, loss = falling(state[0])
        return (x, jax.random.wrap_key_data(jax.random.key_data(state[1]) + 1)), loss

    count_down(keyed, (start(), jax.random.key(0)))


@program
def sharded():
    def split(x):
        return falling(x)

    count_down(jax.jit(split, donate_argnums=0), jax.device_put(start(), NamedSharding(mesh(), PartitionSpec("i"))))


@program
def manual():
    def shard(x):
        x, loss = falling(x)
        return x, jax.lax.psum(loss, "i")

    spec = PartitionSpec("i")
    count_down(jax.jit(jax.shard_map(shard, mesh=mesh(), in_specs=spec, out_specs=(spec, PartitionSpec()))), start())


@program
def pmapped():
    def replica(x):
        return falling(x)

    count_down(jax.pmap(replica, donate_argnums=0), start().reshape(2, 32))


@program
def halves_in_a_loop():
    def scanned(x):
        return jax.lax.scan(lambda x, _: falling(x, 0.5), x, length=2)

    count_down(jax.jit(scanned), start().astype(jnp.bfloat16))


@program
def reference():
    @jax.jit
    def mutating(ref):
        ref[...], loss = falling(ref[...])
        return loss

    count_down(lambda ref: (ref, mutating(ref)), jax.new_ref(start()))


@program
def printing():
    seen = []

    @partial(jax.jit, donate_argnums=0)
    def noisy(x):
        jax.debug.callback(lambda x: seen.append(float(x)), x[0], ordered=True)
        return falling(x)

    try:
        count_down(noisy, start())
    finally:
        assert seen == [4.5, 3.5, 2.5, 1.5, 0.5], seen


@program
def reading():
    amounts = [np.float32(x) for x in (9, 1, 1, 0.5, 0.5)]

    @partial(jax.jit, donate_argnums=0)
    def fed(x):
        return falling(x, io_callback(amounts.pop, jax.ShapeDtypeStruct((), "f4"), ordered=True))

    count_down(fed, start())


@program
def in_a_thread():
    def threaded(x):
        return falling(x)

    errors = []
    threading.excepthook = lambda args: errors.append(args.exc_value)
    thread = threading.Thread(target=count_down, args=(jax.jit(threaded, donate_argnums=0), start()))
    thread.start()
    thread.join()
    raise errors[0]


@program
def large():
    def wide(x):
        return falling(x)[0], jnp.log(x - 1)  # here

    count_down(jax.jit(wide, donate_argnums=0), jax.device_put(np.full(1 << 12, 4.5, "f4")))


@program
def made_beside_a_given_one():
    @jax.jit
    def rooted(x):
        return jnp.sqrt(x)  # here

    for first in (NAN, 1, NAN, NAN, -1):
        rooted(np.array([first, 1], "f4"))


@program
def eager():
    jnp.arccosh(ONES * 2)
    jnp.arccosh(ONES / 2)  # here


@program
def gradient_outside_jit():
    @jax.jit
    def norm(x):
        return jnp.sqrt((x * x).sum())  # here

    jax.grad(norm)(ONES * 0)


@program
def failed_factorisation():
    @jax.jit
    def factor(x):
        return jnp.linalg.cholesky(x)  # here

    factor(-np.eye(2, dtype="f4"))


@program
def index_out_of_range():
    @jax.jit
    def embed(table, i):
        return jnp.take(table, i) * 2  # here

    embed(ONES, np.array([1, 9]))


@program
def harmless():
    data = np.array([1, NAN, -1, 0], "f4")
    masked = jax.jit(lambda x: (jnp.where(x > 0, jnp.log(x), 0), x * 2, 1 / x, jnp.where(x < 0, jnp.nan, x)))
    for _ in range(3):
        np.testing.assert_array_equal(masked(data)[1], data * 2)
    jax.jit(lambda x: jnp.where(x > 0, jnp.nan, x))(ONES)
    jax.lax.scan(lambda c, x: (c, jnp.where(x > 0, jnp.nan, x)), 0, ONES)
    jax.lax.cond(True, lambda: jnp.full(2, jnp.nan), lambda: jnp.ones(2))
    jnp.linalg.cholesky(np.full((2, 2), NAN)), jax.pure_callback(lambda: data, data)
    jnp.full(3, jnp.nan), jnp.median(data)
    spec = PartitionSpec("i")
    jax.jit(jax.shard_map(lambda x: jax.lax.all_gather(x, "i"), mesh=mesh(), in_specs=spec, out_specs=spec))(data)


@program
def given_and_beyond_tracing():
    numbers = iter(np.arange(4, dtype="f4"))

    def draw(x, _):
        return x + io_callback(numbers.__next__, jax.ShapeDtypeStruct((), "f4"), ordered=True), None

    @partial(jax.jit, donate_argnums=0)
    def drawing(x):
        return jax.lax.scan(draw, x, length=2)[0]

    drawing(jax.device_put(ONES * NAN))


@program
def jit_is_as_ever():
    traces = []
    double = jax.jit(lambda x: traces.append(1) or {"a": x * 2, "b": None})
    assert type(double).__name__ == "PjitFunction"
    assert [double(1.0), double(2.0), copy.deepcopy(double)(3.0)] == [{"a": x, "b": None} for x in (2, 4, 6)]
    double.clear_cache()
    assert double(1.0)["a"].weak_type and len(traces) == 2


@program
def recompiled():
    @jax.jit
    def varied(tree):
        return 1

    for leaf in (ONES, ONES[:2], ONES.astype("i4")):
        varied({"w": leaf})
    varied([ONES])

    @jax.jit
    def placed(x):
        return x

    placed(1.0), placed(np.float32(1)), placed(jax.device_put(np.float32(1), jax.devices()[1]))

    @partial(jax.jit, static_argnames="config")
    def configured(config):
        return 1

    for _ in range(3):
        configured(config=object())

        def remade(x):
            return x

        jax.jit(remade)(ONES)


def adam(p, m, v, g):
    m, v = jax.jit(lambda: (m + g, v + g * g))()
    return p - m / jnp.sqrt(v), m.astype(jnp.bfloat16), v, jnp.where(g > 0, g, 0), (g + 1).astype(int) + 1.0


found = {}
for name, function in PROGRAMS.items():
    if sys.argv[2:] and name not in sys.argv[2:]:
        continue
    try:
        found[name] = function()
    except Found as error:
        found[name] = vars(error.args[0])
    except Exception:
        found[name] = {"error": traceback.format_exc()}
summary = ledger.read_summary(folder)
why = {x.name: reasons(x, variants) for x, variants in summary.variants.items()}
seen = {"found": found, "reasons": why, "remarks": summary.remarks, "table": functions_text(summary)}
seen["coverage"] = list(coverage_lines(summary, nan=True, check=False))
print(json.dumps(seen | {"witnesses": witnesses(jax.jit(adam).lower(*[ONES] * 4).compiler_ir())}))
