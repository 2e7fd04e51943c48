"""The metric's state as release 0.1.0 stored it."""

import io
from pathlib import Path

import pytest
import torch
from torch import nn

from ebr_lightning.metrics import FisherInformation
from tests.fisher.reference import assert_same

# The models' weights, a batch, and for each structure the metric's state and results after that batch.
STORED = torch.load(Path(__file__).parents[1] / "data" / "fisher_state_0.1.0.pt", weights_only=True)


def stored_model(with_slope):
    model = nn.Sequential(
        *(nn.Embedding(4, 2), nn.Conv1d(3, 2, 1), nn.LayerNorm(2), nn.Flatten()),
        *(nn.PReLU() if with_slope else nn.Tanh(), nn.Linear(4, 3)),
    )
    model.load_state_dict(STORED["weights"], strict=False)
    return model


def loaded(state, structure):
    holder = nn.ModuleDict({"fisher": FisherInformation(structure, "exact", per_layer=True)})
    holder.load_state_dict(dict(state))
    return holder.fisher


@pytest.mark.parametrize("structure", ["kfac", "diagonal", "full", "trace"])
def test_a_stored_metric_loads_whole_and_goes_on(structure):
    state, results = STORED[structure]
    metric = loaded(state, structure)
    assert_same(metric.compute(), results, rel=1e-5)
    metric.update(stored_model(with_slope=False), STORED["batch"])
    assert {f"fisher.sums.{key}" for key in metric.metric_state} == set(state)
    assert_same(metric.compute(), results, rel=1e-5)


def test_a_stored_metric_still_names_what_it_left_out():
    assert loaded(STORED["with a slope"], "kfac").left_out == {"4.weight": "no rule for its layer"}


def test_a_pickled_metric_loads():
    metric = torch.load(io.BytesIO(STORED["pickled"].numpy().tobytes()), weights_only=False)
    metric.update(stored_model(with_slope=False), STORED["batch"])
    assert_same(metric.compute(), STORED["kfac"][1], rel=1e-5)
