import pytest

from tests.generators.programs import check_cpu

# Without the simplifier, the backend meets every instruction as it was written.
OPTIONS = [None, {"xla_disable_hlo_passes": "algsimp"}, {"xla_cpu_max_isa": "SSE4_2"}]


@pytest.mark.parametrize("seed", range(240))
def test_cpu_agrees_with_the_interpreter(seed):
    check_cpu(seed, OPTIONS[seed % len(OPTIONS)])
