import pytest

import hlo_tools
from hlo_tools.ir.sources import SourceLine, call_stack, metadata_of, source_line, user_frame

MODULE = """HloModule m
FileNames 1 "model.py"
FunctionNames 1 "main" 2 "layer"
FileLocations 1 {file_name_id=1 function_name_id=1 line=9} 2 {file_name_id=1 function_name_id=2 line=3}
StackFrames 1 {file_location_id=1 parent_frame_id=1} 2 {file_location_id=2 parent_frame_id=2}
ENTRY e {
  new = f32[] parameter(0), metadata={op_name="a \\"b\\" source_line=1" stack_frame_id=2}
  old = f32[] negate(new), metadata={source_file="old.py" source_line=7}
  lost = f32[] negate(old), metadata={stack_frame_id=5}
}"""


def test_an_instruction_leads_to_its_source():
    module = hlo_tools.parse(MODULE)
    new, old, lost = module.entry
    assert call_stack(module, new) == [SourceLine("model.py", 3, "layer"), SourceLine("model.py", 9, "main")]
    assert metadata_of(new)["op_name"] == 'a "b" source_line=1'
    assert str(source_line(module, old)) == "old.py:7"
    assert source_line(module, lost) is None


def test_the_public_origin():
    module = hlo_tools.parse(MODULE)
    new, old, lost = map(module.origin, module.entry)
    assert (new.op_name, new.file, new.line) == ('a "b" source_line=1', "model.py", 3)
    assert (old, lost) == ((None, "old.py", 7), (None, None, None))


@pytest.mark.parametrize(
    "library",
    [
        "/usr/local/lib/python3.12/dist-packages/flax/linen/linear.py",
        "/home/a/project/.venv/lib/python3.11/site-packages/anything/layers.py",
        "C:\\Users\\a\\venv\\Lib\\site-packages\\optax\\_src\\update.py",
        "C:\\Python312\\Lib\\functools.py",
        "<site-packages>/absl/app.py",
        "flax/linen/linear.py",
        "numpy/_core/fromnumeric.py",
        "/home/a/checkouts/flax/flax/nnx/nn/linear.py",
        "/opt/optax/optax/losses/_classification.py",
        "/usr/lib/python3.11/contextlib.py",
        "<frozen runpy>",
        "<string>",
    ],
)
def test_the_users_frame_is_the_innermost_outside_libraries(library):
    owns = ["train.py", "/home/a/flax/examples/mnist/train.py", "/a/jax/train.py", "/a/model/_src/x.py", "<stdin>"]
    for own in [*owns, "/tmp/ipykernel_7/123.py", "/home/a/python3.11/train.py", "/a/python/lib/model.py"]:
        stack = [SourceLine(file, line) for line, file in enumerate([library, own, library, "main.py"])]
        assert user_frame(stack) == stack[1]


def test_a_stack_without_the_users_code_gives_its_most_telling_frame():
    files = ["/lib/python3.11/functools.py", "keras/src/backend/jax/numpy.py", "keras/src/layers/dense.py", "<string>"]
    stack = [SourceLine(file, 1) for file in files]
    assert [user_frame(stack[:n]) for n in range(5)] == [None, *stack]
