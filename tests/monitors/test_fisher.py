"""`FisherMonitor`'s options, and the state that release 0.1.0 stored."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

from ebr_lightning import FisherMonitor
from ebr_lightning.fisher.options import FisherKeywords, FisherOptions
from tests.metrics.test_fisher_stored import STORED
from tests.test_options import from_yaml


def test_every_option_can_be_set_from_yaml():
    options = FisherOptions("trace", "exact", "gaussian", 2, 1, False, True, 3, 4, 0.5, 6)
    assert from_yaml("ebr_lightning.FisherMonitor", **dataclasses.asdict(options))._metric.options == options
    assert from_yaml("ebr_lightning.FisherMonitor")._metric.options == FisherOptions(per_layer=True)
    assert set(FisherKeywords.__annotations__) == set(vars(options)) - {"structure", "fisher_type"}


def test_the_functions_of_the_batch_can_be_set_from_yaml():
    monitor = from_yaml("ebr_lightning.FisherMonitor", model="net", inputs="torch.relu", targets="torch.sign")
    assert (monitor.model, monitor.inputs, monitor.targets) == ("net", torch.relu, torch.sign)


@pytest.mark.parametrize(
    ("option", "value"),
    [("model", nn.ReLU()), ("module", "net"), ("inputs", 0), ("max_gigabytes", "2"), ("mc_samples", 1.5)],
)
def test_options_are_checked_at_construction(option, value):
    with pytest.raises((TypeError, ValueError), match=option):
        FisherMonitor(**{option: value})


def test_numpy_scalars_and_whole_floats_become_plain_numbers():
    monitor = FisherMonitor(
        mc_samples=2.0, seed=np.int64(3), class_dim=np.int8(1), max_gigabytes=np.float32(4)
    )
    expected = FisherOptions(mc_samples=2, seed=3, class_dim=1, max_gigabytes=4.0, per_layer=True)
    assert repr(monitor._metric.options) == repr(expected)


def test_a_stored_monitor_loads_whole():
    monitor = FisherMonitor(model="net")
    monitor.load_state_dict(STORED["monitor"][monitor.state_key])
    assert monitor.history.steps == [0, 1]
    stored, history = STORED["monitor"][monitor.state_key]["history"], monitor.state_dict()["history"]
    assert repr(history) == repr(stored)
