"""Both losses train the demo's shortcut away, and a loss on Sparseness makes maps sparser."""

import pytest
from unlearning import run


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.variant) for seed in (1, 2))])
def test_the_shortcut_is_trained_away(seed):
    found = run(seed)
    assert found["no penalty"]["accuracy"] < 0.4
    assert min(found[name]["accuracy"] for name in ("concept penalty", "mass outside the digit")) >= 0.85
    assert found["sparseness"]["sparseness"] > found["no penalty"]["sparseness"] + 0.1
