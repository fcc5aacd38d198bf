"""Whose code a file of a call stack is. Only the path is read, since a dump may come from another machine."""

from __future__ import annotations

import re
from enum import IntEnum
from functools import lru_cache


class Author(IntEnum):
    """From the most telling to the least."""

    USER = 0
    GENERATED = 1  # `<string>`: the program of `python -c`, or code that a library made with exec
    LIBRARY = 2
    ARRAY_LIBRARY = 3  # one line of it serves every matmul of a program
    PYTHON = 4


_FRAMEWORKS = "flax|optax|haiku|keras|equinox|chex|numpyro|diffrax|lineax|optimistix|jaxtyping|absl|hlo_tools"
_PATTERNS = {
    Author.ARRAY_LIBRARY: (
        r"(^|(site|dist)-packages>?/)(jax|jaxlib|numpy|einops|opt_einsum|keras/src/(backend|ops))/(?!examples/|tests/)",
        r"/(jax/(_src|experimental)|keras/src/(backend|ops))/",
    ),
    Author.LIBRARY: (
        r"(site|dist)-packages>?/|\.egg/|/__pypackages__/",
        # JAX can be told to cut the folder of the installation from each path.
        rf"(^|third_party/py/)({_FRAMEWORKS})/(?!examples/|tests/)",
        # An editable installation is a checkout, which only its inner folders tell from a project of the same name.
        rf"/({_FRAMEWORKS})/(_src|\1)/|/flax/(linen|nnx|core|training)/|/keras/src/",
    ),
    Author.PYTHON: (r"^<frozen |/lib(64)?/(python|pypy)\d\.\d+t?/|/[Pp]ython[\d.\-]*/Lib/|/envs/[^/]+/Lib/",),
    Author.GENERATED: (r"^<(string|decorator-gen-\d+|attrs generated .*)>$",),
}


@lru_cache(maxsize=4096)
def author_of(path: str) -> Author:
    path = path.replace("\\", "/")
    matching = (author for author, patterns in _PATTERNS.items() if any(re.search(x, path) for x in patterns))
    return next(matching, Author.USER)
