import dataclasses
import inspect
from collections import Counter
from typing import get_type_hints

import numpy as np
import pytest
from torch import nn

from ebr_lightning import EBRCallback, EBRMixin, EvidenceRegularizer, Options
from ebr_lightning.options import OptionKeywords


def test_the_keywords_are_the_fields():
    assert get_type_hints(OptionKeywords) == get_type_hints(Options)


@pytest.mark.parametrize("taker", [EBRCallback, EvidenceRegularizer, EBRMixin.configure_ebr])
def test_help_describes_every_option(taker):
    assert all(f"\n    {field.name}: " in inspect.getdoc(taker) for field in dataclasses.fields(Options))


def test_keywords_amend_an_options_object():
    assert EBRCallback(Options(strength=1, mode="min"), strength=2).options == Options(strength=2, mode="min")


def test_values_become_plain():
    options = Options(
        strength=np.float32(0.5), every_n_steps=4.0, class_counts=Counter("aaab"), layers=iter("a")
    )
    assert (options.strength, options.every_n_steps) == (0.5, 4)
    assert (type(options.strength), type(options.every_n_steps)) == (float, int)
    assert (options.class_counts, options.layers) == ([3, 1], ["a"])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("layers", 0),
        ("layers", []),
        ("layers", {"a": 1}),
        ("layers", nn.ReLU()),
        ("overrides", ["a"]),
        ("overrides", {0: {"strength": 1}}),
        ("every_n_steps", 0),
        ("every_n_steps", 1.5),
        ("strength", "1"),
        ("strenght", 1),
        ("verbose", "no"),
    ],
)
def test_a_bad_option_is_named_at_construction(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        EBRCallback(**{name: value})
