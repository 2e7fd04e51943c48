import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from ebr_lightning.fisher import forward, onednn
from ebr_lightning.fisher.matrices import add_gram_, gram_norms
from ebr_lightning.geometry import kfac_norm_penalty
from ebr_lightning.metrics import FisherInformation
from ebr_lightning.metrics.functional import fisher_information
from tests.fisher.models import Net, build
from tests.fisher.reference import assert_same, dense_fisher, expected_results, norms
from tests.fisher.test_against_dense import pairs


@pytest.mark.parametrize("case", ["mlp", "cnn"])
@pytest.mark.parametrize("fisher_type", ["exact", "empirical"])
@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli", "gaussian"])
def test_matches_curvlinops(case, fisher_type, likelihood):
    model, x = build(case, samples=7)
    # A squared error with no half in it is a Gaussian of variance 1/2.
    loss, y, scale = {
        "categorical": (nn.CrossEntropyLoss, torch.randint(3, (7,)), 1),
        "bernoulli": (nn.BCEWithLogitsLoss, torch.rand(7, 3).round().double(), 1),
        "gaussian": (nn.MSELoss, torch.randn(7, 3).double(), 2 if fisher_type == "exact" else 4),
    }[likelihood]
    batches = list(zip(x.split(4), y.split(4), strict=True))
    curvlinops = pytest.importorskip("curvlinops", reason="docs/results.md says how to install it")
    operator = curvlinops.KFACLinearOperator(
        model,
        loss(reduction="sum"),
        list(model.parameters()),
        batches,
        fisher_type=fisher_type.replace("exact", "type-2"),
        separate_weight_and_bias=False,
        check_deterministic=False,
    )
    matrix = operator @ torch.eye(operator.shape[0], dtype=torch.float64) / (scale * len(x))
    metric = FisherInformation("kfac", fisher_type, likelihood=likelihood)
    for batch in batches:
        metric.update(model, *batch)
    assert_same(metric.compute(), norms(matrix))


@pytest.mark.parametrize("case", ["mlp", "frozen", "flat batch norm"])
def test_is_exact_for_one_sample(case):
    model, x = build(case, samples=1)
    matrix, layers = dense_fisher(model, x)
    expected = expected_results(matrix, layers, "full")
    if case == "flat batch norm":
        expected |= {
            k: v for k, v in expected_results(matrix, layers, "diagonal").items() if k.endswith("/0")
        }
    results = fisher_information(model, x, fisher_type="exact", per_layer=True)
    assert_same(*({k: v for k, v in values.items() if "/" in k} for values in (results, expected)))


def test_softmax_regression_at_zero():
    classes, x = 5, torch.randn(50, 200, dtype=torch.float64)
    model = nn.Linear(200, classes, bias=False).double()
    nn.init.zeros_(model.weight)
    a = norms(x.T @ x / len(x))
    expected = {
        "trace": (1 - 1 / classes) * a["trace"],
        "frobenius_norm": math.sqrt(classes - 1) * a["frobenius_norm"] / classes,
        "spectral_norm": a["spectral_norm"] / classes,
    }
    for structure in ("kfac", "full"):
        assert_same(fisher_information(model, x, structure=structure, fisher_type="exact"), expected)


def test_embedding_is_a_linear_layer_on_one_hot_rows():
    model, tokens = build("embedding")
    linear = nn.Linear(3, 2, bias=False).double()
    linear.weight.data = model[0].weight.data.T
    one_hot = nn.functional.one_hot(tokens, 3).double()
    model[0].padding_idx = None
    expected = fisher_information(nn.Sequential(linear, *model[1:]), one_hot, fisher_type="exact")
    assert_same(fisher_information(model, tokens, fisher_type="exact"), expected)


def test_groups_are_separate_convolutions():
    model, x = build("grouped, dilated")
    halves = [nn.Conv2d(2, 3, (2, 3), (1, 2), 1, (2, 1)).double() for _ in range(2)]
    for half, weight, bias in zip(
        halves, model[0].weight.data.chunk(2), model[0].bias.data.chunk(2), strict=True
    ):
        half.weight.data, half.bias.data = weight, bias
    split = Net(lambda m, x: torch.cat([m.a(x[:, :2]), m.b(x[:, 2:])], 1), a=halves[0], b=halves[1])
    expected = fisher_information(nn.Sequential(split, *model[1:]), x, fisher_type="exact")
    assert_same(fisher_information(model, x, fisher_type="exact"), expected)


def test_two_calls_and_two_tied_modules_are_two_positions():
    first, twin, x = nn.Linear(3, 4).double(), nn.Linear(3, 4).double(), torch.randn(5, 2, 3).double()
    twin.weight, twin.bias = first.weight, first.bias
    expected = fisher_information(Net(lambda m, x: m.a(x).prod(1), a=first), x, fisher_type="exact")
    for second in (first, twin):
        model = Net(lambda m, x: m.a(x[:, 0]) * m.b(x[:, 1]), a=first, b=second)
        assert_same(fisher_information(model, x, fisher_type="exact"), expected)


def test_wide_factors_keep_their_diagonal():
    model, x = nn.Linear(6, 3).double(), torch.randn(9, 6, dtype=torch.float64)
    p = model(x).softmax(-1).detach()
    g = p.mean(0).diag() - p.T @ p / len(x)
    a = torch.cat([x.square().mean(0), torch.ones(1)]).diag()
    metric = FisherInformation("kfac", "exact", max_factor_size=4)
    assert_same(metric(nn.Sequential(model), x), norms(torch.kron(a, g)))
    assert metric.diagonal_factors == ["0"]


@pytest.mark.parametrize("shape", [(1, 90, 300), (1, 5003, 40), (1, 3, 200), (1, 300, 150), (2, 400, 150)])
@pytest.mark.parametrize("use_onednn", [False, True])
def test_gram_norms(shape, use_onednn, monkeypatch):
    monkeypatch.setattr(onednn, "ENABLED", use_onednn and torch.backends.mkldnn.is_available())
    rows = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    upper = torch.zeros(shape[0], shape[2], shape[2])
    add_gram_(upper, rows)
    last = rows[-1].double()
    assert_same(gram_norms(upper[-1])._asdict(), norms(last.T @ last), rel=1e-5)


@pytest.mark.parametrize("structure", ["kfac", "trace", "diagonal"])
def test_float32_fast_paths_match_float64(structure, monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(400, 300), nn.ReLU(inplace=True), nn.Linear(300, 3)),
    )
    x = torch.randn(50, 1, 20, 20)
    options = {"structure": structure, "fisher_type": "exact", "per_layer": True}
    expected = fisher_information(model.double(), x.double(), **options)
    monkeypatch.setattr(onednn, "ENABLED", torch.backends.mkldnn.is_available())
    monkeypatch.setattr(forward, "_PIXELS_AT_ONCE", 30 * 400)
    assert_same(fisher_information(model.float(), x, **options), expected, rel=1e-4)
    assert not any("forward" in vars(module) or module._forward_hooks for module in model.modules())


@settings(max_examples=25)
@given(pairs(1, 4), st.integers(1, 2), pairs(0, 2), st.integers(1, 2), st.booleans(), st.booleans())
def test_a_convolution_is_a_linear_layer_on_its_patches(kernel, stride, padding, dilation, bias, is_3d):
    torch.manual_seed(0)
    window = {"kernel_size": kernel, "stride": (1, stride), "padding": padding, "dilation": (1, dilation)}
    conv, x = nn.Conv2d(8, 2, **window, bias=bias).double(), torch.randn(3, 8, 6, 7, dtype=torch.float64)
    linear = nn.Linear(conv.weight[0].numel(), 2, bias).double()
    linear.weight.data, linear.bias = conv.weight.data.flatten(1), conv.bias
    on_patches = Net(lambda m, x: m.layer(nn.functional.unfold(x, **window).mT).tanh().sum(1), layer=linear)
    expected = fisher_information(on_patches, x, fisher_type="exact")
    if is_3d:
        sizes = {name: (*pair, int(name != "padding")) for name, pair in window.items()}
        conv, x = nn.Conv3d(8, 2, **sizes, bias=bias), x[..., None]
        conv.weight.data, conv.bias = linear.weight.data.view_as(conv.weight), linear.bias
    model = Net(lambda m, x: m.layer(x).tanh().flatten(2).sum(2), layer=conv)
    assert_same(fisher_information(model, x, fisher_type="exact"), expected)
    torch.testing.assert_close(kfac_norm_penalty(model, x), expected["frobenius_norm"])
