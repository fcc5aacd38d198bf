"""The mock driver's graphs. Work is a generator, which yields after each kernel, so that a query can return."""

import ctypes
from ctypes import POINTER, c_int, c_uint, c_uint8, c_uint64, c_void_p
from dataclasses import dataclass, field

CONDITIONAL_NODE, WHILE, SWITCH = 13, 1, 2


class KernelNodeParams(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("sizes", c_uint * 7),
        ("arguments", POINTER(POINTER(c_uint64))),
        ("extra", c_void_p),
    )


class ConditionalNodeParams(ctypes.Structure):
    _fields_ = (
        ("node_type", c_int),
        ("reserved", c_int * 3),
        ("condition", c_uint64),
        ("type", c_int),
        ("size", c_uint),
        ("bodies", POINTER(c_uint64)),
        ("context", c_void_p),
    )


class EdgeData(ctypes.Structure):
    _fields_ = (("from_port", c_uint8), ("to_port", c_uint8), ("type", c_uint8), ("reserved", c_uint8 * 5))


@dataclass(eq=False)
class Condition:
    graph: "Graph"
    value: int | None = None  # undefined until a kernel sets it
    is_used: bool = False


@dataclass(eq=False)
class Node:
    graph: "Graph"
    after: list
    call: tuple | None = None  # of a kernel node: the function and its arguments
    type: int | None = None  # of a conditional node
    condition: Condition | None = None
    bodies: list = field(default_factory=list)


@dataclass(eq=False)
class Graph:
    is_body: bool = False
    nodes: list = field(default_factory=list)
    handles: list = field(default_factory=list)  # of all that it owns

    def all_nodes(self):
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.all_nodes()

    def order(self):
        """As unlike the order in which the nodes were added as their edges allow, to show up a missing edge."""
        done, stack = {}, list(self.nodes)
        while stack:
            if waiting := [x for x in stack[-1].after if x not in done]:
                assert len(stack) <= len(self.nodes) ** 2, "the edges form a cycle"
                stack += sorted(waiting, key=self.nodes.index)
            else:
                done[stack.pop()] = None
        return list(done)


class Executable:
    def __init__(self, graph):
        self.graph = graph
        self.calls = {node: node.call for node in graph.all_nodes() if node.call}
        graphs = [graph, *(body for node in graph.all_nodes() for body in node.bodies)]
        self._orders = {each: each.order() for each in graphs}

    def work(self):
        """Updates affect only later launches."""
        return self._run(self.graph, dict(self.calls))

    def _run(self, graph, calls):
        for node in self._orders[graph]:
            if node.call:
                function, arguments = calls[node]
                function.run(arguments)
                yield
                continue
            while True:
                value, node.condition.value = node.condition.value, None
                assert value is not None, "no kernel has set the condition"
                if node.type == SWITCH:
                    yield from self._run(node.bodies[value], calls) if value < len(node.bodies) else ()
                if node.type == SWITCH or not value:
                    break
                yield from self._run(node.bodies[0], calls)
