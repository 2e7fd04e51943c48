import inspect
import math
import re
from collections import Counter
from typing import get_type_hints

import lightning
import numpy as np
import pytest
import torch
import yaml
from jsonargparse import ArgumentParser
from torch import nn

import ebr_lightning
from ebr_lightning import EBRCallback, EBRMixin, Options, geometry, metrics
from ebr_lightning._core.docs import argument_names
from ebr_lightning.metrics import functional
from ebr_lightning.metrics.base import MetricKeywords
from ebr_lightning.options import OptionKeywords


def test_the_keywords_are_the_fields():
    assert get_type_hints(OptionKeywords) == get_type_hints(Options)


PUBLIC = [
    getattr(module, name)
    for module in (ebr_lightning, geometry, metrics, functional)
    for name in module.__all__
]


@pytest.mark.parametrize(
    "taker", [each for each in (*PUBLIC, EBRMixin.configure_ebr) if each is not geometry.Certificate]
)
def test_help_describes_every_option(taker):
    described = {
        "y",
        "z",
        *MetricKeywords.__annotations__,
        *re.findall(r"\n    (\w+): ", inspect.getdoc(taker)),
    }
    assert [
        name for name in argument_names(taker) if name not in {"self", *described} and name[0] != "*"
    ] == []


def from_yaml(class_path, **init_args):
    """As LightningCLI makes a callback, from the configuration that it saves."""
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--callback", type=lightning.Callback)
    config = parser.parse_string(yaml.dump({"callback": {"class_path": class_path, "init_args": init_args}}))
    return parser.instantiate(parser.parse_string(parser.dump(config))).callback


def test_functions_can_be_set_from_yaml():
    options = from_yaml("ebr_lightning.EBRCallback", mask="torch.isfinite", schedule="math.sqrt").options
    assert (options.mask, options.schedule) == (torch.isfinite, math.sqrt)
    assert from_yaml("ebr_lightning.HealthMonitor", mask="torch.isfinite")._options.mask is torch.isfinite
    assert from_yaml("ebr_lightning.CenteringCallback", forward="torch.add").forward is torch.add


def test_keywords_amend_an_options_object():
    assert EBRCallback(Options(strength=1, mode="min"), strength=2).options == Options(strength=2, mode="min")


def test_values_become_plain():
    options = Options(
        strength=np.float32(0.5), every_n_steps=4.0, class_counts=Counter("aaab"), layers=iter("a")
    )
    assert (options.strength, options.every_n_steps) == (0.5, 4)
    assert (type(options.strength), type(options.every_n_steps)) == (float, int)
    assert (options.class_counts, options.layers) == ([3, 1], ["a"])
    assert Options(revive=np.False_).revive is False
    assert Options(class_counts=torch.tensor([0, 0, 1]).bincount()).class_counts == [2, 1]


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
        ("threshold", np.ones(2)),
        ("class_counts", 10),
        ("class_counts", torch.tensor(10)),
        ("class_counts", np.ones((2, 2))),
        ("strenght", 1),
        ("verbose", "no"),
    ],
)
def test_a_bad_option_is_named_at_construction(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        EBRCallback(**{name: value})


def is_second(name, module):
    return name == "2"


@pytest.mark.parametrize("path", ["torch.nn.Tanh", f"{__name__}.is_second"])
def test_layers_may_be_the_path_of_a_type_or_a_function(path):
    model = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    diagnosis = ebr_lightning.diagnose(model, [torch.randn(8, 2)], layers=path, verbose=False)
    assert [layer.name for layer in diagnosis.layers] == ["2"]
