"""What the environment chooses. Each client reads it anew."""

import contextlib
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import jax
import jax.extend.backend
import jax.extend.xla
import jax.numpy as jnp
import numpy as np
import pytest

from jax_plugins import hlo_tools_plugin
from tests.pjrt.children import run_checks
from tests.support import ROOT

FOLDER = Path(sys.argv[1])
X = np.arange(4, dtype=np.float32)


@contextlib.contextmanager
def client(**variables):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        jax.extend.backend.clear_backends()
        yield jax.devices()[0].client


def check_it_is_inert_unless_asked_for():
    jax.config.update("jax_platforms", "")
    hlo_tools_plugin.initialize()
    jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
    assert "llvmlite" not in sys.modules and "hlo_tools.pjrt.registration" not in sys.modules


def check_a_pass_that_is_registered_before_the_backend_starts():
    seen = []
    jax.extend.xla.register_hlo_module_transformation(seen.append, name="early", platforms="cpu")
    jnp.floor(X)
    assert jax.extend.xla.clear_hlo_module_transformation("early", platforms="cpu")
    jnp.ceil(X)
    assert len(seen) == 1 and b"floor" in seen[0]


def check_other_platforms():
    platforms = ["interpreter", "cuda-sim", *["example"] * bool(shutil.which("cc"))]
    for platform in platforms:
        with client(HLO_TOOLS_PLATFORM=platform, HLO_TOOLS_FLAGS=f"--plugin='{ROOT}/examples/c_backend.py'") as made:
            assert made.platform_version.endswith(platform)
            step, x = jax.jit(lambda x: (x * 2, x.sum()), donate_argnums=0), jax.device_put(X)
            y, total = step(step(x)[0])
            assert x.is_deleted() and total.block_until_ready() == 12
            np.testing.assert_array_equal(y, 4 * X)


def check_flags_and_dumps():
    dump = FOLDER / "dump"
    with client(XLA_FLAGS=f"--xla_dump_to={dump}", HLO_TOOLS_FLAGS="--xla_dump_hlo_module_re negative"):
        jnp.abs(jnp.negative(X))
    names = [path.name for path in dump.iterdir()]
    assert all("negative" in name for name in names) and any("after_optimizations" in name for name in names)


def check_autotuning():
    path, x = FOLDER / "tuned.json", np.ones(1 << 18, np.float32)
    times = set()
    for _ in range(2):
        with client(HLO_TOOLS_FLAGS=f"--autotune_results={path} --autotune_seconds=0.2"):
            assert jnp.negative(X)[1] == -1 and np.asarray(jnp.sign(x)).all()
        assert [entry["label"] for entry in json.loads(path.read_text())["modules"]] == ["jit_sign"]
        times.add(path.stat().st_mtime_ns)
    assert len(times) == 1
    path.write_text(path.read_text().replace('"checked": "', '"checked": "by an older pipeline'))
    with client(HLO_TOOLS_FLAGS=f"--autotune_results={path} --autotune_seconds=0.01"):
        jnp.sign(x)
    assert "older" not in path.read_text()


def check_bad_settings():
    for name, value, message in [
        ("HLO_TOOLS_PLATFORM", "cdua", "did you mean 'cuda'"),
        ("HLO_TOOLS_PLATFORM", "transforms", "cannot be transforms"),
        ("HLO_TOOLS_FLAGS", "--shedules=x", "did you mean 'schedules'"),
        ("HLO_TOOLS_FLAGS", "--autotune_seconds=5", "needs --autotune_results"),
        ("HLO_TOOLS_FLAGS", f"--autotune_results={__file__}", "are damaged"),
        ("HLO_TOOLS_FLAGS", "arch", "is no flag"),
    ]:
        with pytest.raises(RuntimeError, match=message), client(**{name: value}):
            pass


def check_the_persistent_cache():
    from jax._src import compilation_cache

    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    jax.config.update("jax_compilation_cache_dir", str(FOLDER / "cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()
    for _ in range(2):
        with client():
            np.testing.assert_array_equal(jnp.square(X), X * X)
    assert events.count("/jax/compilation_cache/cache_hits") == 1


def compile_for_ever(*_):
    os.kill(os.getpid(), signal.SIGINT)
    while True:
        time.sleep(0.001)


run_checks(globals())
# The process must end all the same, though the compilation may go on in a thread of jaxlib.
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.modules["hlo_tools.pjrt.executables"].compile_request = compile_for_ever
with pytest.raises(KeyboardInterrupt):
    jnp.exp(X)
