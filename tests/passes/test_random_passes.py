"""Each value-preserving pass alone, a random series of them, and the cpu pipeline, on seeded random programs.

`python -m tests.passes.test_random_passes FIRST LAST` does the same for a range of seeds, and names what fails.
"""

import random
import sys

import pytest

import hlo_tools
from hlo_tools.ir.graph import post_order, predecessors
from tests.generators.annotated import annotated_module
from tests.generators.programs import assert_same, random_arguments

DROP_CONTROL_EDGES = {"control-dep-remover", "despecializer"}
PLUMBING = {"parameter", "constant", "tuple", "get-tuple-element", "copy"}


def assert_annotations_survive(before, after):
    for instr in after.entry:
        assert instr.metadata or instr.op.opcode in PLUMBING, f"{instr} has no metadata"
    assert [x.sharding for x in after.entry.parameters] == [x.sharding for x in before.entry.parameters]
    assert before.entry.root.sharding in (None, after.entry.root.sharding), f"{before.entry.root} lost its sharding"
    for old, heirs in heirs_of(before, after).items():
        if old.sharding and any((x.name, x.op, x.shape) == (old.name, old.op, old.shape) for x in heirs):
            assert old.sharding in [x.sharding for x in heirs], f"{old} lost its sharding"


def assert_order_survives(before, after):
    heirs = heirs_of(before, after)
    for old in before.entry:
        for first in old.control_predecessors:
            if heirs[first] and heirs[old]:
                awaited = post_order(heirs[old], predecessors)
                assert not set(heirs[first]).isdisjoint(awaited), f"{old} no longer waits for {first}"


def heirs_of(before, after):
    """What each instruction of the entry has become, known by its metadata, which no other had."""
    return {old: [x for x in after.entry if x.metadata == old.metadata] for old in before.entry}


class DifferentialTest:
    def __init__(self, seed):
        self.seed, self.module = seed, annotated_module(seed)
        self.text = self.module.to_text()
        self.arguments = [random_arguments(self.module, 2 * seed + n) for n in range(2)]
        self.expected = self.results(self.module, "interpreter")

    def results(self, module, platform):
        executable = hlo_tools.compile(module, platform=platform)
        return [result for arguments in self.arguments for result in executable.run(arguments)]

    def subjects(self):
        names = hlo_tools.pass_names(value_preserving=True)
        return [*names, ",".join(random.Random(self.seed).sample(names, len(names) // 3)), "cpu"]

    def check(self, subject):
        if subject == "cpu":
            assert_same(self.results(self.module, "cpu"), self.expected)
            return
        after = hlo_tools.run_passes(self.module, [subject])
        if (text := after.to_text()) != self.text:
            assert after.entry_layout == self.module.clone().entry_layout
            assert_same(self.results(hlo_tools.parse(text), "interpreter"), self.expected)
            if "," not in subject:
                assert_annotations_survive(self.module, after)
            if "," not in subject and subject not in DROP_CONTROL_EDGES:
                assert_order_survives(self.module, after)

    def failures(self):
        for subject in self.subjects():
            try:
                self.check(subject)
            except Exception as error:
                yield f"seed {self.seed}, {subject}: {type(error).__name__}: {' '.join(str(error).split())[:200]}"


@pytest.mark.parametrize("seed", [*range(30), 1000035])  # the last folds a copy that was made to keep a layout
def test_no_pass_changes_a_result_or_loses_an_annotation(seed):
    assert list(DifferentialTest(seed).failures()) == []


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:3])):
        for failure in DifferentialTest(seed).failures():
            print(failure, flush=True)
