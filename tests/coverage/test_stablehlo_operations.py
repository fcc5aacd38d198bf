"""The installed jaxlib's MLIR operations and attributes, against the tables of our reader."""

import importlib
import inspect
import re

import pytest

from hlo_tools.formats.stablehlo import inherent
from hlo_tools.formats.stablehlo.attributes import keyword
from hlo_tools.formats.stablehlo.site import RULES, rule_name
from hlo_tools.ir import attributes
from tests.support import ROOT, needs_xla

DIALECTS = ["stablehlo", "chlo", "sdy", "mhlo"]
WITHOUT_A_RULE = {
    "stablehlo.return": "it ends a region, and is read with that",
    "mhlo.return": "it ends a region, and is read with that",
    "sdy.return": "it ends a region, and is read with that",
    "sdy.mesh": "a symbol of the module, read when a sharding names it",
    "chlo._asin_acos_kernel": "it exists only within the lowering of CHLO; if met, it is unknown and stops a run",
    "mhlo.minimum_broadcast_shapes": "it serves unranked tensors, which are refused",
}


def operations(dialect):
    """The attributes of each operation. The generated bindings fetch each by its name."""
    source = inspect.getsource(importlib.import_module(f"jaxlib.mlir.dialects._{dialect}_ops_gen"))
    found = {}
    for text in re.split(r"(?m)^(?:class|def) ", source):
        if name := re.search(r'OPERATION_NAME = "(.*)"', text):
            found.setdefault(name[1], set()).update(re.findall(r'attributes\["(\w+)"\]', text))
    assert len(found) > 15 and any(found.values()), "the bindings have another form now"
    return found


@needs_xla
@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_operation_has_a_rule(dialect):
    assert [name for name in operations(dialect) if rule_name(name) not in RULES and name not in WITHOUT_A_RULE] == []


@needs_xla
@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_attribute_is_read_or_harmless(dialect):
    read = {name: names for name, names in operations(dialect).items() if name not in WITHOUT_A_RULE}
    missing = [(name, sorted(names - inherent.known_attributes(rule_name(name)))) for name, names in read.items()]
    assert [pair for pair in missing if pair[1]] == []


@needs_xla
@pytest.mark.parametrize(
    ("binding", "attribute"),
    [
        ("ChannelHandle", "channel_handle"),
        ("ConvDimensionNumbers", "dimension_numbers"),
        ("DotAlgorithm", "algorithm"),
        ("DotDimensionNumbers", "dot_dimension_numbers"),
        ("GatherDimensionNumbers", "dimension_numbers"),
        ("ResultAccuracyAttr", "result_accuracy"),
        ("ScatterDimensionNumbers", "scatter_dimension_numbers"),
    ],
)
def test_each_field_is_known(binding, attribute):
    from jaxlib.mlir.dialects import stablehlo

    renamed = {"channel_type": "type", "scattered_dims_to_operand_dims": "scatter_dims_to_operand_dims"}
    members = vars(getattr(stablehlo, binding)).items()
    fields = {renamed.get(name, name) for name, member in members if isinstance(member, property)}
    assert fields and fields - inherent.FIELDS[attribute] == set()


@needs_xla
@pytest.mark.parametrize(
    ("mnemonic", "ours"),
    [
        ("comparison_direction", attributes.Direction),
        ("comparison_type", attributes.Ordering),
        ("fft_type", attributes.FftType),
        ("precision", attributes.Precision),
        ("rng_algorithm", attributes.RngAlgorithm),
        ("rng_distribution", attributes.Distribution),
        ("transpose", attributes.Transposition),
    ],
)
def test_each_member_of_an_enumeration_is_known(mnemonic, ours):
    """The bindings do not list them, but MLIR's complaint about a wrong one does."""
    from jax.interpreters import mlir

    with mlir.make_ir_context(), pytest.raises(mlir.ir.MLIRError) as caught:
        mlir.ir.Attribute.parse(f"#stablehlo<{mnemonic} NONESUCH>")
    for member in re.search(r"one of: ([\w, ]+)", str(caught.value))[1].split(", "):
        if member not in ("NOTYPE", "TRANSPOSE_INVALID"):  # both stand for no value
            keyword(member, ours, member)


def test_what_is_listed_as_read_is_named_by_a_rule():
    source = "".join(path.read_text() for path in (ROOT / "hlo_tools/formats/stablehlo/rules").glob("*.py"))
    harmless = {name for _, names in inherent.HARMLESS for name in names.split()}
    listed = {name for rule in RULES for name in inherent.known_attributes(rule)}
    assert sorted(name for name in listed - harmless if f'"{name}"' not in source) == []
