"""The method card's numbers are the code's."""

import re
from pathlib import Path

import pytest

from benchmarks.experiments.plasticity.methods import CONTINUAL_STRENGTH
from ebr_lightning.options import THRESHOLD_FRACTION, default_strength
from examples import demo

CARD = (Path(__file__).parents[2] / "docs" / "method.md").read_text(encoding="utf-8")


def default_of(setting):
    """What the table of defaults says in its second column."""
    [text] = re.findall(rf"^\| {re.escape(setting)}[^|]*\| `?([^|`]+?)`? \|", CARD, re.MULTILINE)
    return text


@pytest.mark.parametrize("kind", ["bounded", "unbounded"])
@pytest.mark.parametrize("neurons", [1, 10, 32, 128, 1024])
def test_the_formulas_give_the_default_strengths(kind, neurons):
    stated = eval(default_of(f"`strength`, {kind}"), {"N": neurons})
    assert default_strength(kind == "bounded", neurons) == pytest.approx(stated)


def test_the_threshold_is_the_default():
    assert float(default_of("`threshold_fraction`")) == THRESHOLD_FRACTION


def test_the_setting_for_continual_learning_is_the_one_that_was_measured_and_shown():
    [stated] = set(re.findall(r"EBRCallback\(strength=([\d.]+)\)", CARD))
    assert float(stated) == CONTINUAL_STRENGTH == demo.RUNS[-1][-1]["strength"]
