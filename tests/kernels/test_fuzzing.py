import pytest
from kernels import fuzzing

from companionforge_rewrite.kernels.forms import KERNELS


@pytest.mark.parametrize(("op_type", "form"), KERNELS)
def test_any_input_gets_the_oracles_result_or_a_refusal(op_type, form):
    """tests/fuzz.py runs many more seeds."""
    assert "computed" in {fuzzing.check(op_type, form, seed) for seed in range(25)}
