"""Both platforms agree on one random instruction of each opcode, or both refuse it by name.

`python -m tests.platforms.test_random_instructions FIRST LAST [PATTERN]` takes a range of seeds through every opcode,
element type and form of operands; the pattern picks among names such as `dot f32 large`.
"""

import itertools
import random
import re
import sys

import numpy as np
import pytest

from hlo_tools.backend.cpu.kernels import HERO_KERNELS
from hlo_tools.errors import HloError
from hlo_tools.ir.op import OPCODES
from hlo_tools.passes.expand.dynamic.padder import HANDLERS
from tests.generators.instructions import TYPES, random_instruction
from tests.platforms.agreement import NEVER_RUN, assert_agree, results

# With the simplifiers off, the backend meets the instruction as it was written, also where its operands are constant.
OPTIONS = [{"xla_disable_hlo_passes": "simplification"}, {"xla_disable_hlo_passes": "constant_folding"}, None]
OPTIONS += [{"xla_cpu_max_isa": "SSE4_2"}]


def check(opcode, type, seed, form, platform="cpu"):
    """Whether results were compared, or None if the opcode does not take the type."""
    if (made := random_instruction(opcode, type, seed, form)) is None:
        return None
    module, arguments = made
    expected = results(module, arguments, "interpreter")
    actual = results(module, arguments, platform, OPTIONS[seed % len(OPTIONS)])
    if refusals := [x for x in (expected, actual) if isinstance(x, HloError)]:
        assert all(opcode.split("-done")[0] in error.message for error in refusals), refusals
        assert len(refusals) == 2 or form == "dynamic", refusals  # the padder has limits of its own
        return False
    with np.errstate(all="ignore"):
        for pair in zip(actual, expected, strict=True):
            assert_agree(OPCODES[opcode], *pair)
    return True


def assert_agreement(opcode, form, count, platform="cpu"):
    types = random.Random(f"{opcode} {form}").sample(TYPES, len(TYPES))
    outcomes = (check(opcode, type, seed, form, platform) for seed, type in enumerate(types * 8))
    taken = (compared for compared in outcomes if compared is not None)
    first = list(itertools.islice(taken, count))
    assert len(first) == count
    assert opcode in NEVER_RUN or any(first) or any(taken), "every module was refused"


@pytest.mark.parametrize("opcode", OPCODES)
def test_small_operands(opcode):
    assert_agreement(opcode, "small", 6 if OPCODES[opcode].callee_fields else 2)


@pytest.mark.parametrize("opcode", [name for name, cls in OPCODES.items() if cls in HANDLERS])
def test_dynamic_operands(opcode):
    assert_agreement(opcode, "dynamic", 3)


@pytest.mark.parametrize("opcode", ["transpose", "reduce", *(cls.opcode for cls in HERO_KERNELS)])
def test_large_operands(opcode):
    assert_agreement(opcode, "large", 2)


@pytest.mark.parametrize("opcode", OPCODES)
def test_on_the_simulated_gpu(opcode):
    assert_agreement(opcode, "small", 1, "cuda-sim")


if __name__ == "__main__":
    seeds, pattern = range(*map(int, sys.argv[1:3])), "".join(sys.argv[3:])
    for seed, form, opcode, type in itertools.product(seeds, ["small", "dynamic", "large"], OPCODES, TYPES):
        if re.search(pattern, name := f"{opcode} {type} {form}"):
            print(f"{name} {seed}".ljust(56), end="\r", file=sys.stderr, flush=True)
            try:
                check(opcode, type, seed, form)
            except Exception as error:
                print(f"{name} {seed}: {error.__class__.__name__}: {' '.join(str(error).split())[:200]}", flush=True)
