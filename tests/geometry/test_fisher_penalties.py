"""The trace, K-FAC and dropout penalties against closed forms, dense matrices and the metric."""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ebr_lightning.geometry import dropout_penalty, fisher_trace_penalty, kfac_norm_penalty
from ebr_lightning.metrics.functional import fisher_information
from tests.fisher.models import CASES, Net, build
from tests.geometry.reference import (
    assert_gradient_matches_differences,
    dense_trace,
    gradient,
    relative_error,
    seeded,
)

EXACT_TRACE = functools.partial(fisher_trace_penalty, probes=None)


def test_softmax_regression_at_zero():
    classes, x = 4, torch.randn(20, 3, dtype=torch.float64)
    model = nn.Linear(3, classes, bias=False).double()
    nn.init.zeros_(model.weight)
    a = x.T @ x / len(x)
    torch.testing.assert_close(fisher_trace_penalty(model, x), (1 - 1 / classes) * a.trace())
    torch.testing.assert_close(kfac_norm_penalty(model, x), math.sqrt(classes - 1) * a.norm() / classes)
    top = fisher_information(model, x, fisher_type="exact")["spectral_norm"]
    torch.testing.assert_close(top, torch.linalg.eigvalsh(a)[-1] / classes)


@pytest.mark.parametrize("penalty", [fisher_trace_penalty, kfac_norm_penalty])
def test_gradient_goes_through_the_probabilities(penalty):
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, math.log(3))
    penalty(model, torch.ones(1, 1), likelihood="bernoulli").backward()
    assert model.weight.grad.item() == pytest.approx(-0.09375)


@pytest.mark.parametrize("name", CASES)
def test_exact_penalties_equal_the_metric(name):
    model, x = build(name)
    trace = fisher_information(model, x, structure="trace", fisher_type="exact")["trace"]
    norm = fisher_information(model, x, fisher_type="exact")["frobenius_norm"]
    torch.testing.assert_close(fisher_trace_penalty(model.eval(), x, probes=None), trace)
    torch.testing.assert_close(kfac_norm_penalty(model, x), norm)


# One of these has a padding row, which is not trained, and the other draws new dropout masks.
@pytest.mark.parametrize("name", [name for name in CASES if name not in ("embedding", "flat batch norm")])
@pytest.mark.parametrize("penalty", [fisher_trace_penalty, EXACT_TRACE, kfac_norm_penalty])
def test_gradients_match_finite_differences(penalty, name):
    model, x = build(name)
    assert_gradient_matches_differences(lambda: penalty(model, x, generator=seeded()), model)


def attention():
    layer = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(8, 3)).double(), torch.randn(3, 2, 4).double()


def recurrent():
    model = Net(
        lambda m, x: m.head(m.lstm(x)[0][:, -1]), lstm=nn.GRU(2, 2, batch_first=True), head=nn.Linear(2, 3)
    )
    return model.double(), torch.randn(3, 2, 2).double()


@pytest.mark.parametrize(
    "name", ["mlp", "cnn", "batch norm", "sequence first", "repeated positions", attention, recurrent]
)
def test_one_probe_is_unbiased_in_value_and_gradient(name, monkeypatch):
    """The mean over every pattern of signs, in train mode, and for layers that have no rule too."""
    model, x = build(name, samples=2) if isinstance(name, str) else name()
    x = x[:2]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = dense_trace(model, x)
    # The rows of a Hadamard matrix have exactly the covariance of independent signs.
    hadamard = torch.tensor([[1.0, 1], [1, -1]], dtype=torch.float64)
    rows = iter(hadamard.kron(hadamard).kron(hadamard))
    monkeypatch.setattr(
        "ebr_lightning.geometry.probes.random_signs",
        lambda shape, *_: next(rows)[: math.prod(shape)].view(shape),
    )
    mean = sum(fisher_trace_penalty(model, x) for _ in range(8)) / 8
    torch.testing.assert_close(mean, expected)
    torch.testing.assert_close(gradient(mean, model), gradient(expected, model))


def test_many_probes_approach_the_exact_gradient():
    model, x = build("mlp", samples=16)
    estimate = fisher_trace_penalty(model, x, probes=200)
    assert relative_error(gradient(estimate, model), gradient(dense_trace(model, x), model)) < 0.05


@pytest.mark.parametrize("penalty", [fisher_trace_penalty, kfac_norm_penalty])
@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_dead_layers_and_confident_models_have_finite_gradients(penalty, likelihood):
    model, x = build("mlp")
    model, x = model.float(), x.float()
    model[-1].weight.data *= 1e6
    assert gradient(penalty(model, x, likelihood=likelihood), model).isfinite().all()
    model[2].weight.data *= 0
    assert gradient(penalty(model, x, likelihood=likelihood), model).isfinite().all()


def test_past_the_limit_on_passes_weights_with_no_rule_are_estimated():
    model, x = build("weight norm", samples=200)
    norm = fisher_information(model, x, fisher_type="exact")["frobenius_norm"]
    assert 0 < relative_error(kfac_norm_penalty(model, x), norm) < 0.05


def test_dropout_on_the_inputs_of_linear_regression():
    rate, model = 0.3, nn.Linear(3, 1).double()
    x, y = torch.randn(10, 3).double(), torch.randn(10, 1).double()
    penalty = dropout_penalty(model, x, rate={"": rate}, likelihood="gaussian")
    closed_form = rate / (2 * (1 - rate)) * (x.square().mean(0) * model.weight.square()).sum()
    torch.testing.assert_close(penalty, closed_form)
    extra = (
        mean_over_masks(lambda mask: F.mse_loss(model(x * mask), y) / 2, 3, rate)
        - F.mse_loss(model(x), y) / 2
    )
    torch.testing.assert_close(penalty, extra)
    torch.testing.assert_close(gradient(penalty, model), gradient(extra, model))


def mean_over_masks(loss, width, rate):
    masks = torch.tensor(list(itertools.product([0.0, 1.0], repeat=width)), dtype=torch.float64)
    return sum((1 - rate) ** m.sum() * rate ** (width - m.sum()) * loss(m / (1 - rate)) for m in masks)


def test_dropout_on_hidden_units_agrees_to_second_order():
    """Shrinking what each unit contributes shrinks the higher orders faster."""
    model = nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 3)).double()
    x, y = torch.randn(8, 3).double(), torch.randint(3, (8,))
    errors = []
    for scale in (1, 0.01):
        model[2].weight.data *= scale
        noisy = mean_over_masks(lambda mask: F.cross_entropy(model[2](model[:2](x) * mask), y), 6, 0.2)
        extra = noisy - F.cross_entropy(model(x), y)
        errors.append(relative_error(dropout_penalty(model, x, rate=0.2), extra))
    assert errors[1] < 1e-3 < errors[0] < 0.1


def test_dropout_penalty_is_deterministic_and_adds_over_layers():
    model, x = build("cnn")
    penalty = dropout_penalty(model, x, rate=0.2)
    assert penalty == dropout_penalty(model, x, rate=0.2)
    torch.testing.assert_close(penalty, sum(dropout_penalty(model, x, rate={name: 0.2}) for name in "35"))
    assert_gradient_matches_differences(lambda: dropout_penalty(model, x, rate=0.2), model)


def test_a_named_layer_that_is_never_called_is_refused():
    block = nn.TransformerEncoderLayer(4, 1, 8, dropout=0.0, batch_first=True)
    with pytest.raises(ValueError, match=r"'self_attn.out_proj'.*without calling it"):
        dropout_penalty(block, torch.randn(3, 2, 4), rate={"linear2": 0.1, "self_attn.out_proj": 0.1})
