"""The survey of `tools/cliff_hunt`, on one small case."""

import numpy as np
import pytest

from tests.support import needs_xla

pytestmark = needs_xla


def test_a_case_is_kept_timed_and_compared(tmp_path):
    from tools.cliff_hunt.cases import Case, Disagreement
    from tools.cliff_hunt.programs import all_programs

    (program,) = (program for program in all_programs() if program.name == "arrays.streaming_sum")
    case = Case(program, "small", tmp_path)
    case.prepare()
    assert min(case.measure(0.001)) > 0
    case.path("hlo").write_text(case.path("hlo").read_text().replace("constant(2)", "constant(3)"))
    with pytest.raises(Disagreement, match="result 0 differs"):
        case.measure(0.001)


def test_integers_must_be_equal_and_nans_never_agree():
    from tools.cliff_hunt.cases import Disagreement, check_agreement

    check_agreement([np.float32([1, np.inf])], [np.float32([1.0001, np.inf])], None)
    for ours, theirs in ((np.int32([100000]), np.int32([100001])), (np.float32([np.nan]), np.float32([np.nan]))):
        with pytest.raises(Disagreement):
            check_agreement([ours], [theirs], None)
