"""The method card's numbers are the code's."""

import re
from pathlib import Path

import pytest

from benchmarks.experiments.plasticity.methods import CONTINUAL_STRENGTH
from benchmarks.experiments.plasticity.remedies import ContinualPenalty
from ebr_lightning.options import THRESHOLD_FRACTION, default_strength
from ebr_lightning.regularizer import strength
from examples import demo

CARD = (Path(__file__).parents[2] / "docs" / "method.md").read_text(encoding="utf-8")


def default_of(setting):
    """What the table of defaults says in its second column."""
    [text] = re.findall(rf"^\| {re.escape(setting)}[^|]*\| `?([^|`]+?)`? \|", CARD, re.MULTILINE)
    return text


@pytest.mark.parametrize("kind", ["bounded", "unbounded"])
@pytest.mark.parametrize("neurons", [1, 10, 32, 128, 1024])
@pytest.mark.parametrize("depth", [1, 4, 30])
def test_the_formulas_give_the_default_strengths(kind, neurons, depth):
    stated = eval(default_of(f"`strength`, {kind}"), {"N": neurons, "D": depth})
    assert default_strength(kind == "bounded", neurons, depth) == pytest.approx(stated)


def test_the_table_of_needs_is_the_codes():
    rows = re.findall(r"^\| [^|]+\| (0\.\d \| [^|]+\| [^|]+\| \d+) \|", CARD, re.MULTILINE)
    stated = [[eval(cell.replace("√2", "2**0.5")) for cell in row.split("|")] for row in rows]
    regimes = strength.BOUNDED, strength.UNBOUNDED, strength.DYING, strength.DEEP_UNBOUNDED
    assert stated == [[each.tolerance, each.first_need, each.rise, each.most_need] for each in regimes]


def test_the_threshold_is_the_default():
    assert float(default_of("`threshold_fraction`")) == THRESHOLD_FRACTION


def test_the_setting_for_continual_learning_is_the_one_that_was_measured_and_shown():
    [stated] = set(re.findall(r"EBRCallback\((strength=[^)]+)\)", CARD))
    measured = {"strength": CONTINUAL_STRENGTH, "threshold_fraction": ContinualPenalty.threshold_fraction}
    assert eval(f"dict({stated})") == measured == demo.RUNS[-1][-1]
