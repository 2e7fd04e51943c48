import types

import pytest
import torch
from torch import nn

from ebr_lightning import diagnose
from ebr_lightning._core.batches import copied, run_on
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


def test_tensors_inside_a_batch_object_are_copied_with_their_graph():
    weight, layer = torch.ones(2, requires_grad=True), nn.Identity()
    batch = types.SimpleNamespace(x=3 * weight, parts={"y": torch.zeros(2)})
    twin, same_layer = copied((batch, layer))
    twin.parts["y"] += 1
    twin.x.sum().backward()
    assert not batch.parts["y"].any()
    assert weight.grad.tolist() == [3, 3]
    assert same_layer is layer
