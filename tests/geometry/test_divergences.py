"""Perturbation KL, distillation and the PAC-Bayes bound."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Bernoulli, Categorical, Normal, kl_divergence

from ebr_lightning.geometry import (
    distillation_kl,
    fisher_trace_penalty,
    pac_bayes_bound,
    pac_bayes_penalty,
    perturbation_kl,
)
from tests.fisher.models import Net, build
from tests.geometry.reference import (
    assert_gradient_matches_differences,
    flat_weights,
    gradient,
    relative_error,
    seeded,
)

DISTRIBUTIONS = {
    "categorical": lambda outputs: Categorical(logits=outputs),
    "bernoulli": lambda outputs: Bernoulli(logits=outputs),
    "gaussian": lambda outputs: Normal(outputs, 1.0),
}


@pytest.mark.parametrize("likelihood", DISTRIBUTIONS)
def test_mean_perturbation_kl_is_half_the_trace_times_the_variance(likelihood, monkeypatch):
    (model, x), spread = build("mlp"), 1e-5
    # These 128 patterns of signs have exactly the covariance of independent ones.
    hadamard = torch.ones(1, 1, dtype=torch.float64)
    for _ in range(7):
        hadamard = hadamard.kron(torch.tensor([[1.0, 1], [1, -1]], dtype=torch.float64))
    sizes = [weight.numel() for weight in model.parameters()]
    pieces = (piece for row in hadamard for piece in row[1 : 1 + sum(sizes)].split(sizes))
    monkeypatch.setattr(
        "ebr_lightning.geometry.divergences.random_signs", lambda shape, *_: next(pieces).view(shape)
    )
    mean = sum(perturbation_kl(model, x, spread=spread, likelihood=likelihood) for _ in hadamard) / len(
        hadamard
    )
    expected = spread**2 / 2 * fisher_trace_penalty(model, x, probes=None, likelihood=likelihood)
    assert relative_error(mean, expected) < 1e-3
    assert relative_error(gradient(mean, model), gradient(expected, model)) < 1e-3


@pytest.mark.parametrize("name", ["cnn", "tied", "batch norm"])
def test_perturbation_gradient_goes_through_both_models(name):
    model, x = build(name)
    assert_gradient_matches_differences(
        lambda: perturbation_kl(model, x, spread=0.1, generator=seeded()), model
    )


def test_both_models_share_their_dropout_masks():
    model, x = build("flat batch norm", samples=32)
    assert 0 < perturbation_kl(model.train(), x, spread=1e-5) < 1e-8


@pytest.mark.parametrize("likelihood", DISTRIBUTIONS)
def test_distillation_matches_torch_distributions(likelihood):
    student, x = build("mlp")
    teacher = nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 3)).double()
    actual = distillation_kl(student, x, teacher=teacher, temperature=3.0, likelihood=likelihood)
    assert teacher.training
    assert teacher[0].num_batches_tracked == 0
    taught, own = (DISTRIBUTIONS[likelihood](model(x) / 3) for model in (teacher.eval(), student))
    expected = 9 * kl_divergence(taught, own).sum() / len(x)
    torch.testing.assert_close(actual, expected)
    actual.backward()
    torch.testing.assert_close(student[0].weight.grad, torch.autograd.grad(expected, student[0].weight)[0])
    assert teacher[2].weight.grad is None


def test_classes_that_are_ruled_out_add_nothing():
    allowed = torch.tensor([0, 0, -math.inf])
    model, x = Net(lambda m, x: m.layer(x) + allowed, layer=nn.Linear(2, 3)), torch.randn(4, 2)
    value = perturbation_kl(model, x, spread=0.1)
    assert 0 < value < 1
    assert gradient(value, model).isfinite().all()


def test_pac_bayes_penalty_is_catonis_gap():
    model, _ = build("mlp")
    prior, start = copy.deepcopy(model.state_dict()), flat_weights(model).detach()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    kl = kl_divergence(Normal(flat_weights(model), 0.05), Normal(start, 0.05)).sum()
    expected = 300 / (8 * 1000) + (kl + math.log(1 / 0.01)) / 300
    actual = pac_bayes_penalty(model, prior, spread=0.05, samples=1000, lam=300, epsilon=0.01)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(gradient(actual, model), gradient(expected, model))


def fitted(x, y, steps):
    model = nn.Linear(x.shape[1], 2, bias=False)
    nn.init.zeros_(model.weight)
    prior = copy.deepcopy(model.state_dict())
    for _ in range(steps):
        model.weight.data -= gradient(F.cross_entropy(model(x), y), model).view(2, -1)
    return model, prior


def test_the_bound_holds_and_says_something():
    x = torch.randn(4000, 2)
    model, prior = fitted(x, (x[:, 0] > 0).long(), steps=30)
    certificate = pac_bayes_bound(model, prior, x, (x[:, 0] > 0).long(), spread=0.3, draws=500)
    # On these data a linear classifier's error rate is its angle to the true normal, over pi.
    noisy = model.weight.detach() + 0.3 * torch.randn(100_000, 2, 2)
    true_error = F.normalize(noisy[:, 1] - noisy[:, 0])[:, 0].clamp(-1, 1).acos().mean().item() / math.pi
    assert certificate.empirical_error == pytest.approx(true_error, abs=0.01)
    assert certificate.kl == pytest.approx(model.weight.square().sum().item() / (2 * 0.3**2))
    # No choice of lambda may beat the best one, and the Monte Carlo error is paid for.
    least = math.sqrt((certificate.kl + math.log(20)) / (2 * 4000)) + math.sqrt(math.log(20) / (2 * 500))
    assert least < certificate.bound - certificate.empirical_error < 1.2 * least
    assert true_error < certificate.bound < 0.3


def test_memorised_noise_gets_no_certificate():
    x, y = torch.randn(100, 300), torch.randint(2, (100,))
    certificate = pac_bayes_bound(*fitted(x, y, steps=30), x, y, spread=0.02, draws=300)
    assert certificate.empirical_error < 0.05
    assert certificate.bound > 0.5


def test_what_would_make_the_bound_invalid_is_refused():
    model, x = build("batch norm")
    prior, y = copy.deepcopy(model.state_dict()), torch.zeros(4, dtype=torch.long)
    with pytest.raises(ValueError, match="model's own tensor"):
        pac_bayes_bound(model, model.state_dict(), x, y, spread=0.1)
    with pytest.raises(ValueError, match=r"no entry '0\.weight'"):
        pac_bayes_bound(model, {}, x, y, spread=0.1)
    with pytest.raises(ValueError, match="one class index"):
        pac_bayes_bound(model, prior, x, y.float(), spread=0.1)
    with pytest.raises(TypeError, match="targets must be"):
        pac_bayes_bound(model, prior, x, None, spread=0.1)
    model(x)
    with pytest.raises(ValueError, match="running_mean' gets no noise"):
        pac_bayes_bound(model, prior, x, y, spread=0.1)
