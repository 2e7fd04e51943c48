"""The parts that a Fisher penalty is built from."""

import math

import pytest
import torch

from ebr_lightning.fisher import LIKELIHOODS
from ebr_lightning.geometry import fisher_trace_penalty
from tests.fisher.models import build
from tests.fisher.reference import dense_fisher, output_fisher


def fisher_trace(model, x, likelihood):
    return fisher_trace_penalty(model, x, probes=None, likelihood=likelihood)


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("scale", [1, 10, 1000])
def test_columns_are_a_root_of_the_output_fisher(likelihood, scale):
    outputs = scale * torch.randn(1, 2, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    root = torch.stack([column.flatten() for column in LIKELIHOODS[likelihood](outputs).columns()])
    torch.testing.assert_close(root.T @ root, output_fisher(outputs, likelihood), rtol=1e-9, atol=1e-14)


def test_gradient_goes_through_the_probabilities():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, math.log(3))
    fisher_trace(model, torch.ones(1, 1), "bernoulli").backward()
    assert model.weight.grad.item() == pytest.approx(-0.09375)


@pytest.mark.parametrize(
    "case",
    [
        "cnn",
        "tied",
        "layer, RMS norm",
        "embedding",
        "3-D input, in-place ReLU",
        "lstm",
        "transposed",
        "weight norm",
    ],
)
def test_gradient_of_the_trace_matches_finite_differences(case):
    model, x = build(case, samples=2)
    gradients = torch.autograd.grad(fisher_trace(model, x, "categorical"), list(model.parameters()))
    steps = [1e-6 * torch.randn_like(parameter) for parameter in model.parameters()]
    if case == "embedding":
        steps[0][0] = 0  # The padding row is not trained.
    traces = []
    for sign in (1, -2):
        for parameter, step in zip(model.parameters(), steps, strict=True):
            parameter.data += sign * step
        traces.append(dense_fisher(model, x)[0].trace().item())
    predicted = sum((gradient * step).sum() for gradient, step in zip(gradients, steps, strict=True))
    assert predicted.item() == pytest.approx((traces[0] - traces[1]) / 2, rel=1e-5)


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_gradient_is_finite_on_a_confident_model(likelihood):
    model, x = build("mlp")
    fisher_trace(model.float(), 1e4 * x.float(), likelihood).backward()
    model[-1].weight.data *= 1e4
    fisher_trace(model, x.float(), likelihood).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
