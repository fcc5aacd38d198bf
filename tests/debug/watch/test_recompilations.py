from hlo_tools.debug.watch.recompilations import is_made_anew, reasons
from hlo_tools.debug.watch.summary import Argument, Function, Variant

SCAN = Function("scan", None, is_builtin=True)


def loops(*callers):
    return [Variant([], serial, "", "", False, caller) for serial, caller in enumerate(callers)]


def test_eager_loops_are_told_apart_by_their_lines():
    assert not is_made_anew(SCAN, loops("a.py:1", "a.py:2", "a.py:3"))
    assert reasons(SCAN, loops("a.py:1", "a.py:2")) == ["it was called from 2 lines"]
    again = loops("a.py:1", "a.py:2", "a.py:2")
    assert is_made_anew(SCAN, again)
    assert reasons(SCAN, again)[0].startswith("it had 2 bodies at a.py:2:")


def test_large_tree_structures_are_shown_where_they_differ():
    trees = [f"PyTreeDef([{'*, ' * 99}CustomNode(State[(step={i},)], [*]){', *' * 99}])" for i in (7, 8)]
    variants = [Variant([Argument("0", tree, [])], 1, "", "", False) for tree in trees]
    (reason,) = reasons(Function("f", None, is_builtin=False), variants)
    assert "step=7" in reason and "step=8" in reason and len(reason) < 170
