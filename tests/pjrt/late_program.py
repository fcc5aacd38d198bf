"""JAX is first used when the main thread has ended, and Python exits while a daemon thread compiles."""

import itertools
import threading

import jax
import jax.numpy as jnp
import numpy as np


def keep_compiling(started):
    for size in itertools.count(2):
        jax.jit(lambda x: jnp.sort(jnp.sin(x)).cumsum())(np.ones(size))
        started.set()


def work():
    threading.main_thread().join()
    print((jnp.arange(3) + 1).tolist())
    threading.Thread(target=keep_compiling, args=[started := threading.Event()], daemon=True).start()
    started.wait(100)


threading.Thread(target=work).start()
