"""Each value-preserving pass on one random instruction of each opcode, which reaches the expanders and the rare types.

`python -m tests.passes.test_random_opcodes FIRST LAST [PATTERN]` takes a range of seeds through the matching opcodes.
"""

import random
import re
import sys

import numpy as np
import pytest

import hlo_tools
from hlo_tools.errors import HloError
from hlo_tools.ir.op import OPCODES
from tests.generators.instructions import TYPES, random_instruction
from tests.platforms.agreement import NEVER_RUN, assert_agree, results


def some_instruction(opcode, seed):
    form = "dynamic" if seed % 4 == 3 else "small"
    types = random.Random(f"{opcode} {seed}").sample(TYPES, len(TYPES))
    return next(filter(None, (random_instruction(opcode, type, seed, form) for type in types)), None)


def specified(opcode, actual, expected):
    """In a solve, the signs of zeros and what becomes of an infinity depend on the order of the steps."""
    if opcode != "triangular-solve":
        return actual, expected
    wide = expected.astype(np.complex128 if expected.dtype.kind == "c" else np.float64)
    is_open = ~np.isfinite(wide) | (actual == expected)
    return actual[~is_open], expected[~is_open]


def failures(opcode, seed):
    if (made := some_instruction(opcode, seed)) is None:
        return
    module, arguments = made
    text, expected = module.clone().to_text(), results(module, arguments, "interpreter")
    for name in hlo_tools.pass_names(value_preserving=True):
        try:
            after = hlo_tools.run_passes(module, [name])
            if not isinstance(expected, HloError) and after.to_text() != text:
                actual = results(after, arguments, "interpreter")
                assert not isinstance(actual, HloError), actual
                with np.errstate(all="ignore"):
                    for pair in zip(actual, expected, strict=True):
                        assert_agree(OPCODES[opcode], *specified(opcode, *pair))
        except Exception as error:
            yield f"{opcode} {seed}, {name}: {type(error).__name__}: {' '.join(str(error).split())[:200]}"


@pytest.mark.parametrize("opcode", OPCODES)
def test_no_pass_changes_what_an_instruction_gives(opcode):
    made = filter(None, (some_instruction(opcode, seed) for seed in (0, 3)))
    assert opcode in NEVER_RUN or any(not isinstance(results(*x, "interpreter"), HloError) for x in made)
    assert [failure for seed in (0, 3) for failure in failures(opcode, seed)] == []


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:3])):
        for opcode in filter(re.compile("".join(sys.argv[3:])).search, OPCODES):
            for failure in failures(opcode, seed):
                print(failure, flush=True)
