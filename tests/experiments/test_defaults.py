import pytest

from ebr_lightning.options import default_strength


@pytest.mark.parametrize(
    ("neurons", "bounded", "unbounded"),
    [(1, 0.2, 0.003), (10, 0.2, 0.003), (32, 0.0625, 0.0096), (128, 0.0156, 0.0156), (1024, 0.002, 0.002)],
)
def test_default_strengths_are_those_of_the_method_card(neurons, bounded, unbounded):
    assert default_strength(True, neurons) == pytest.approx(bounded, abs=1e-4)
    assert default_strength(False, neurons) == pytest.approx(unbounded, abs=1e-4)
