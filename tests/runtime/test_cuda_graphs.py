"""What decides a CUDA graph and its addresses, apart from any driver: commands, dependencies and the memory pool."""

import itertools
import random

import pytest

from hlo_tools.errors import OutOfMemoryError
from hlo_tools.ir.types import PRED, S32
from hlo_tools.runtime.commands import Case, HostStep, Launch, While, commands_of
from hlo_tools.runtime.cuda.dependencies import Access, predecessors
from hlo_tools.runtime.cuda.graph_plan import Graph, GraphPlanner
from hlo_tools.runtime.cuda.pool import MemoryPool
from hlo_tools.runtime.program import FINISHED, Action, Step

A, B, C = (Launch(name, 0) for name in "abc")
END = Step(Action.RETURN, target=FINISHED)


def call(name):
    return Step(Action.CALL, 0, name)


def jump(target):
    return Step(Action.JUMP, target=target)


def test_a_loop_may_begin_the_condition_of_another():
    steps = [call("a"), Step(Action.BRANCH, 1, 3, 6), jump(0), call("b"), Step(Action.BRANCH, 2, 7)]
    steps += [Step(Action.RETURN, target=1), jump(0), call("c"), END]
    assert commands_of(steps) == [While([While([A], 1, [], 5), B], 2, [HostStep(0)], None), C]


def test_a_switch_of_one_branch_is_that_branch():
    assert commands_of([Step(Action.SWITCH), jump(2), call("a"), jump(4), call("b"), END]) == [A, B]
    steps = [Step(Action.SWITCH, amount=1), jump(3), jump(5), call("a"), jump(6), jump(6), call("b"), END]
    assert commands_of(steps) == [Case(0, S32, [[A], []]), B]


def test_nesting_is_not_limited_by_the_stack():
    depth = 2000
    tests = [Step(Action.BRANCH, 0, 2 * depth + 1 - n, 2) for n in range(depth)]
    commands = commands_of([*tests, call("a"), *map(jump, reversed(range(depth))), END])
    (loop,) = GraphPlanner((), conditional_nodes=True).plan(commands)
    assert loop.trips == 1


def launches_of(commands):
    for command in commands:
        if isinstance(command, Graph):
            yield from launches_of(command.commands)
        elif isinstance(command, While):
            yield from list(launches_of(command.body)) * command.trips
        else:
            yield command


@pytest.mark.parametrize(("outer", "inner"), [*itertools.product([0, 1, 5, 64, 131], [0, 2, 43, 127, 300])])
def test_unrolling_keeps_every_iteration(outer, inner):
    commands = [C, While([C], 0, [A, While([C], 0, [B], inner)], outer), C]
    planned = GraphPlanner((), conditional_nodes=False).plan(commands)
    assert list(launches_of(planned)) == list(launches_of(commands))


def test_the_host_drives_only_what_it_must():
    choice = Case(0, PRED, [[A], []])
    before, loop = GraphPlanner({"c"}, conditional_nodes=True).plan([A, choice, While([A], 0, [A, B, C, choice], None)])
    assert before.commands == [A, choice] and loop.condition == [A]
    assert [getattr(x, "commands", x) for x in loop.body] == [[A, B], C, [choice]]


def test_launches_are_ordered_exactly_where_they_conflict():
    rng = random.Random(0)
    for _ in range(30):
        starts = [[rng.randrange(40) for _ in range(3)] for _ in range(25)]
        launches = [[Access(at, at + rng.randrange(6), rng.random() < 0.3) for at in own] for own in starts]
        ancestors = []
        for accesses, direct in zip(launches, predecessors(launches), strict=True):
            conflicts = {
                number
                for number, earlier in enumerate(launches[: len(ancestors)])
                for x, y in itertools.product(accesses, earlier)
                if max(x.start, y.start) < min(x.end, y.end) and (x.writes or y.writes)
            }
            implied = set().union(*(ancestors[number] for number in conflicts))
            assert set(direct) == conflicts - implied
            ancestors.append(conflicts | implied)


class Device:
    def __init__(self, capacity):
        self.capacity, self.blocks, self._addresses = capacity, {}, itertools.count(1)

    def allocate(self, nbytes):
        if sum(self.blocks.values()) + nbytes > self.capacity:
            raise OutOfMemoryError("out of memory")
        self.blocks[address := next(self._addresses)] = nbytes
        return address

    def pool(self, idle_limit):
        return MemoryPool(self.allocate, self.blocks.pop, idle_limit)


def test_the_pool_repeats_its_addresses_whatever_the_order_of_freeing():
    device, sizes = Device(2**40), [0, 1, 256, 257, 10**6, 10**6 + 1, 2**30, 2**30 + 1]
    pool = device.pool(2**40)
    first = list(map(pool.allocate, sizes))
    assert all(n <= device.blocks[x] <= max(n + 256, n * 1.125) for n, x in zip(sizes, first, strict=True))
    for address in random.Random(0).sample(first, len(first)):
        pool.free(address)
    assert list(map(pool.allocate, sizes)) == first


@pytest.mark.parametrize(("capacity", "idle_limit"), [(7000, 2**40), (2**40, 2000)])
def test_idle_memory_goes_back_when_there_is_too_little_or_too_much(capacity, idle_limit):
    device = Device(capacity)
    pool = device.pool(idle_limit)
    pool.allocate(1024)
    pool.free(pool.allocate(2048))
    pool.allocate(4096)
    assert list(device.blocks.values()) == [1024, 4096]
