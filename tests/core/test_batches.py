import pytest
import torch
from torch import nn

from ebr_lightning import diagnose
from ebr_lightning._core.batches import run_on
from ebr_lightning.metrics.functional import fisher_information


class Joins(nn.Module):
    def forward(self, views):
        return torch.cat(views, 1)


class Subtracts(nn.Module):
    def forward(self, first, second=0):
        return first - second


@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile])
def test_a_list_is_spread_only_if_forward_can_take_that(wrap):
    views = list(torch.randn(2, 4, 3))
    with torch.compiler.set_stance("force_eager"):
        assert torch.equal(run_on(wrap(Joins()), views), torch.cat(views, 1))
        assert torch.equal(run_on(wrap(Subtracts()), views), views[0] - views[1])


def test_a_model_whose_one_argument_is_a_list():
    model = nn.Sequential(Joins(), nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
    views = [torch.randn(32, 2), torch.randn(32, 4)]
    assert diagnose(model, [(views, torch.zeros(32))], verbose=False).layers[0].rows == 32
    expected = fisher_information(model[1:], torch.cat(views, 1), fisher_type="exact")
    assert fisher_information(model, views, fisher_type="exact") == expected
