import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from ebr_lightning.fisher import layer
from ebr_lightning.metrics import FisherInformation
from ebr_lightning.metrics.functional import fisher_information
from tests.fisher.models import CASES, ONE_BY_ONE, Net, build
from tests.fisher.reference import assert_same, dense_fisher, expected_results


def assert_all_structures(model, x, matrix, layers, **options):
    for structure in ("full", "diagonal", "trace"):
        results = fisher_information(model, x, structure=structure, per_layer=True, **options)
        assert_same(results, expected_results(matrix, layers, structure))


@pytest.mark.parametrize("case", CASES)
def test_exact_fisher_of_every_layer_type(case):
    model, x = build(case)
    assert_all_structures(model, x, *dense_fisher(model, x), fisher_type="exact")


@pytest.mark.parametrize("case", ["cnn", "many channels", "tied"])
def test_per_example_gradients_formed_in_parts(case, monkeypatch):
    monkeypatch.setattr(layer, "_ELEMENTS_AT_ONCE", 40)
    model, x = build(case)
    assert_all_structures(model, x, *dense_fisher(model, x), fisher_type="exact")


@pytest.mark.parametrize("case", ["mlp", "tied"])
@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli", "gaussian"])
def test_likelihoods_and_fisher_types(case, likelihood):
    model, x = build(case)
    outputs = model(x).detach()
    targets = {
        "categorical": outputs.argmin(-1),
        "bernoulli": torch.rand_like(outputs).round(),
        "gaussian": torch.randn_like(outputs),
    }[likelihood]
    exact, layers = dense_fisher(model, x, likelihood)
    empirical, _ = dense_fisher(model, x, likelihood, targets)
    assert_all_structures(model, x, exact, layers, fisher_type="exact", likelihood=likelihood)
    assert_all_structures(
        model, x, empirical, layers, fisher_type="empirical", likelihood=likelihood, targets=targets
    )
    many = torch.cat([x] * 1000)
    sampled = fisher_information(
        model, many, structure="full", mc_samples=4, likelihood=likelihood, per_layer=True
    )
    assert_same(sampled, expected_results(exact, layers, "full"), rel=0.06)


@pytest.mark.parametrize("case", CASES)
def test_kfac_does_not_depend_on_the_batch_size(case):
    model, x = build(case)
    metric = FisherInformation("kfac", "exact", per_layer=True)
    for part in x.split([1, 3]):
        metric.update(model, part)
    assert_same(metric.compute(), fisher_information(model, x, fisher_type="exact", per_layer=True))


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=20)
@given(pairs(1, 3), pairs(1, 3), pairs(0, 2), pairs(1, 2), st.sampled_from([1, 8]), st.integers(1, 2))
def test_any_convolution(kernel, stride, padding, dilation, channels, groups):
    torch.manual_seed(0)
    conv = nn.Conv2d(channels * groups, 2, kernel, stride, padding, dilation, groups).double()
    x = torch.randn(3, channels * groups, 5, 6, dtype=torch.float64)
    model = nn.Sequential(conv, nn.Tanh(), nn.Flatten(), nn.Linear(conv(x)[0].numel(), 2).double())
    assert_all_structures(model, x, *dense_fisher(model, x), fisher_type="exact")


@pytest.mark.parametrize("body", ["recurrent", "attention"])
def test_a_sequence_first_body(body):
    inner = nn.GRU(4, 4) if body == "recurrent" else nn.TransformerEncoderLayer(4, 2, 3)

    def wiring(m, x):
        hidden = m.inner(m.first(x).transpose(0, 1))
        return m.head(hidden[0][-1] if body == "recurrent" else hidden[0])

    model = Net(wiring, first=nn.Linear(2, 4), inner=inner, head=nn.Linear(4, 3)).double()
    x, metric = torch.randn(3, 3, 2, dtype=torch.float64), FisherInformation("full", "exact", per_layer=True)
    metric.update(model, x)
    assert not metric.left_out
    assert_same(metric.compute(), expected_results(*dense_fisher(model, x), "full"))
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize("case", CASES)
def test_the_diagonal_of_each_parameter(case):
    model, x = build(case)
    metric = FisherInformation("diagonal", "exact")
    for part in x.split([1, 3]):
        metric.update(model, part)
    diagonal, named = metric.diagonal(), {n: p for n, p in model.named_parameters() if p.requires_grad}
    assert {name: each.shape for name, each in diagonal.items()} == {n: p.shape for n, p in named.items()}
    in_order = torch.cat([diagonal[name].flatten() for name in named])
    torch.testing.assert_close(in_order, dense_fisher(model, x)[0].diag())


@pytest.mark.parametrize("case", CASES)
def test_only_weights_with_no_rule_take_a_pass_for_each_sample(case):
    (model, x), passes = build(case), []
    model.register_forward_hook(lambda *_: passes.append(1))
    fisher_information(model, x)
    assert len(passes) == 1 + len(x) * (case in ONE_BY_ONE)


@pytest.mark.parametrize("case", ["experts", "sequence first"])
def test_more_samples_than_one_digit_of_the_codes_tells_apart(case):
    model, x = build(case, samples=131)
    assert_all_structures(model, x, *dense_fisher(model, x), fisher_type="exact")
