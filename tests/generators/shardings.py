"""Seeded random programs with random shardings, whose partitioned form must give the unpartitioned results.

`python -m tests.generators.shardings FIRST LAST [OPCODE...]` tries those seeds, on programs or single instructions.
"""

import math
import random
import sys

import numpy as np

import hlo_tools
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.sharded_shapes import leaf_tilings, sharding_from
from hlo_tools.ir.types import BF16, C64, F32, PRED, S32, U8
from hlo_tools.sharding.splits import Split
from hlo_tools.sharding.tiling import Tiling
from tests.generators.instructions import TYPES, random_instruction
from tests.generators.programs import assert_same, random_arguments, random_module

MESHES = [(2,), (3,), (4,), (2, 2), (2, 2), (2, 3), (5,), (2, 2, 2), (4, 2), (12,)]


class RandomMesh:
    def __init__(self, rng, leaves_unreduced=False):
        self.rng, self.sizes, self.leaves_unreduced = rng, rng.choice(MESHES), leaves_unreduced
        self.devices = math.prod(self.sizes)
        self.axes = self.random_axes(shuffled=rng.random() < 0.2)

    def random_axes(self, *, shuffled):
        order = self.rng.sample(range(self.devices), self.devices) if shuffled else range(self.devices)
        return [Split(positions) for positions in np.unravel_index(list(order), self.sizes)]

    def tiling(self, rank):
        """Now and then it is on one device, or on a mesh with the devices in another order."""
        if self.rng.random() < 0.02:
            return Tiling.maximal(rank, self.devices, self.rng.randrange(self.devices))
        axes = self.random_axes(shuffled=True) if self.rng.random() < 0.05 else self.axes
        splits = [Split.whole(self.devices)] * rank
        whole = unreduced = Split.whole(self.devices)
        for axis in self.rng.sample(axes, len(axes)):
            if self.leaves_unreduced and self.rng.random() < 0.6:
                unreduced *= axis
            elif rank and self.rng.random() < 0.8:
                splits[self.rng.randrange(rank)] *= axis
        return Tiling(splits, whole, unreduced)

    def sharding(self, shape):
        token, leaves = Tiling.replicated(0, self.devices), (leaf for _, leaf in shape.leaves())
        return sharding_from([self.tiling(x.rank) if isinstance(x, ArrayShape) else token for x in leaves], shape)


def with_shardings(module, seed, leaves_unreduced=False):
    """The signature always gets shardings, and so does a share of the other instructions."""
    rng = random.Random(f"shardings {seed}")
    mesh, share = RandomMesh(rng, leaves_unreduced), rng.choice([0, 0, 0.2, 1])
    entry = module.entry
    bodies = [body for instr in entry if instr.op.opcode in ("while", "conditional") for body in instr.op.callees]
    for instr in (instr for computation in (entry, *bodies) for instr in computation):
        if instr in (entry.root, *entry.parameters) or (isinstance(instr.shape, ArrayShape) and rng.random() < share):
            instr.sharding = mesh.sharding(instr.shape)
    header, rest = module.to_text().split("\n", 1)
    return hlo_tools.parse(f"{header}, num_partitions={mesh.devices}\n{rest}"), mesh.devices


def shard_with_rubbish(array, tiling, device):
    """Padding may hold anything, so here it holds what does the most harm."""
    part = array[(*tiling.window(array.shape, device), ...)]
    rubbish = np.array(1 if array.dtype.kind == "b" else 101 if array.dtype.kind in "iu" else np.nan)
    with np.errstate(invalid="ignore"):
        shard = np.full(tiling.shard_dims(array.shape), rubbish.astype(array.dtype))
    shard[tuple(map(slice, part.shape))] = part
    return shard


def array_tilings(instr, devices):
    """An array with a dynamic size is whole on each device, whatever its sharding says."""
    pairs = zip(instr.shape.leaves(), leaf_tilings(instr.sharding, instr.shape, devices), strict=True)
    return [x.unsplit() if leaf.dynamic else x for (_, leaf), x in pairs if isinstance(leaf, ArrayShape)]


def parts(array):
    return [array.real, array.imag] if array.dtype.kind == "c" else [array]


def check_partitioned(module, arguments, devices, platform="interpreter"):
    """Each device's results are held against its part of the whole, so copies must agree too."""
    entry = module.entry
    inputs = [tiling for x in entry.parameters for tiling in array_tilings(x, devices)]
    outputs = array_tilings(entry.root, devices)
    expected = hlo_tools.compile(module, platform="interpreter").run(arguments)
    divided = hlo_tools.run_passes(module, ["sharding-propagation", "spmd-partitioning"])
    shards = [[shard_with_rubbish(x, t, d) for x, t in zip(arguments, inputs, strict=True)] for d in range(devices)]
    results = hlo_tools.compile(divided, platform=platform, partitioned=True).run_devices(shards)
    for device, held in enumerate(results):
        for shard, whole, tiling in zip(held, expected, outputs, strict=True):
            if tiling.device in (None, device):
                part = whole[(*tiling.window(whole.shape, device), ...)]
                assert_same(parts(shard[(*map(slice, part.shape), ...)]), parts(part))
    return divided


def sharded_program(seed):
    module, devices = with_shardings(random_module(seed), seed)
    return module, random_arguments(module, seed), devices


def sharded_instruction(opcode, seed):
    rng = random.Random(seed)
    type = rng.choice([F32, F32, F32, S32, S32, BF16, U8, PRED, C64, rng.choice(TYPES)])
    module, arguments = random_instruction(opcode, type, seed) or random_instruction(opcode, F32, seed)
    module, devices = with_shardings(module, f"{opcode} {seed}")
    return module, arguments, devices


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:3])):
        for opcode in sys.argv[3:] or [None]:
            try:
                check_partitioned(*(sharded_instruction(opcode, seed) if opcode else sharded_program(seed)))
            except Exception as error:
                print(f"{opcode or 'program'} {seed}: {type(error).__name__}: {' '.join(str(error).split())[:200]}")
