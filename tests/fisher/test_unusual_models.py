"""Models that reorder their batch, keep caches, or have had a layer's forward replaced."""

import copy
import types

import pytest
import torch
from torch import nn

from ebr_lightning.geometry import fisher_trace_penalty
from ebr_lightning.metrics import FisherInformation
from ebr_lightning.metrics.functional import fisher_information
from tests.fisher.models import Net
from tests.fisher.reference import assert_same, dense_fisher, expected_results


def layers(*names):
    torch.manual_seed(0)
    return {name: nn.Linear(3, 3, dtype=torch.float64) for name in names}


def reverses(m, x):
    return m.head(m.second(m.first(x).tanh().flip(0)).flip(0))


def sorts_and_shares(m, x):
    order = x[:, 0].argsort()
    return m.head(m.first(m.first(x).tanh()[order])[order.argsort()]) + m.second(x)


@pytest.mark.parametrize("samples", [2, 3, 5, 8])
@pytest.mark.parametrize(("wiring", "structure"), [(reverses, "full"), (sorts_and_shares, "trace")])
def test_a_batch_that_is_reordered_inside(wiring, structure, samples):
    model, x = Net(wiring, **layers("first", "second", "head")), torch.randn(samples, 3).double()
    x[:, 0] = x[:, 0].sort(descending=True).values
    actual = fisher_information(model, x, structure=structure, fisher_type="exact", per_layer=True)
    assert_same(actual, expected_results(*dense_fisher(model, x), structure))


def test_an_adapter_in_a_replaced_forward_is_measured_and_its_host_is_named():
    model, x = (
        Net(lambda m, x: m.head(m.host(x).tanh()), **layers("host", "head")),
        torch.randn(4, 3).double(),
    )
    model.host.adapter = nn.Linear(3, 3).double()
    model.host.forward = types.MethodType(lambda m, x: nn.Linear.forward(m, x) + m.adapter(x), model.host)
    metric = FisherInformation("trace", "exact", per_layer=True)
    with pytest.warns(UserWarning, match="host.weight"):
        metric.update(model, x)
    assert set(metric.left_out) == {"host.weight", "host.bias"}
    assert_same(metric.compute(), expected_results(*dense_fisher(model, x, skip=metric.left_out), "trace"))


class Rotary(nn.Module):
    """Grows its table on demand, and notes the length beside it."""

    def __init__(self):
        super().__init__()
        self.layer, self.length = nn.Linear(3, 3), 0
        self.register_buffer("table", torch.empty(0, 1))

    def forward(self, x):
        if x.shape[1] > self.length:
            self.length = x.shape[1]
            self.register_buffer("table", torch.arange(self.length)[:, None].cos())
        self.features = self.layer(x) * self.table[: x.shape[1]]
        return self.features.mean(1)


@pytest.mark.parametrize("measure", [fisher_information, fisher_trace_penalty])
def test_a_cache_and_its_length_are_put_back_together(measure):
    model, x = Rotary(), torch.randn(4, 5, 3)
    expected = copy.deepcopy(model)(x)
    measure(model, x)
    assert not hasattr(model, "features")
    assert torch.equal(model(x), expected)


def test_a_tensor_cached_in_inference_mode():
    model, x = Net(lambda m, x: m.layer(x) * m.scale, layer=nn.Linear(3, 3)), torch.randn(4, 3)
    model.scale = torch.arange(3.0)
    expected = fisher_information(model, x)
    with torch.inference_mode():
        model.scale = torch.arange(3.0)
        assert_same(fisher_information(model, x), expected)


def test_lazy_layers_are_refused_and_stay_lazy():
    model = nn.LazyLinear(3)
    with pytest.raises(ValueError, match="lazy layers"):
        fisher_information(model, torch.randn(4, 3))
    assert model.has_uninitialized_params()
