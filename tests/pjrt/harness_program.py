"""A seeded sample of the harnesses in jax's wheel, on the plugin and on XLA:CPU. Arguments: the seed, and how many."""

import random
import sys
import warnings
from functools import partial

import jax
import numpy as np
from jax._src import test_util
from jax._src.internal_test_util import test_harnesses

from tests.pjrt.children import run_checks

OURS, XLA = (jax.devices(name)[0] for name in ("hlo", "cpu"))
# These have many right results, or XLA leaves some of theirs unspecified.
OPEN_GROUPS = {"approx_top_k", "eig", "eigh", "qr", "rng_bit_generator", "schur", "svd"}


def results(harness, device):
    with jax.default_device(device), warnings.catch_warnings(action="ignore"):
        values = jax.tree.leaves(jax.jit(harness.dyn_fun)(*harness.dyn_args_maker(np.random.RandomState(0))))
    is_key = partial(jax.numpy.issubdtype, arg2=jax.dtypes.prng_key)
    return [np.asarray(jax.random.key_data(x) if is_key(x.dtype) else x) for x in values]


def compare(harness):
    for ours, theirs in zip(results(harness, OURS), results(harness, XLA), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), harness.fullname
        tolerance = 100 * test_util.tolerance(ours.dtype) if ours.itemsize > 2 else 2 * test_util.tolerance(ours.dtype)
        wide = (x.astype(np.complex128) for x in (ours, theirs))
        np.testing.assert_allclose(*wide, tolerance, tolerance, err_msg=harness.fullname)


def sample(seed, count):
    """At most one of a group, since some groups have hundreds."""
    groups = {}
    for harness in sorted(test_harnesses.all_harnesses, key=lambda harness: harness.fullname):
        if harness.filter("cpu") and harness.group_name not in OPEN_GROUPS:
            groups.setdefault(harness.group_name, []).append(harness)
    rng = random.Random(seed)
    return [rng.choice(groups[name]) for name in rng.sample(sorted(groups), min(count, len(groups)))]


assert "hlo_tools" in OURS.client.platform_version and "hlo_tools" not in XLA.client.platform_version
run_checks({f"check_{x.fullname}": partial(compare, x) for x in sample(*map(int, sys.argv[1:]))})
