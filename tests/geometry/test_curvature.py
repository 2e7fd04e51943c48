"""The exact second fundamental form against closed forms, and the damped estimate against the exact one."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from ebr_lightning.fisher.norms import PlainNorms
from ebr_lightning.geometry import curvature, curvature_penalty, second_fundamental_form_norm
from tests.fisher.models import build
from tests.geometry.reference import (
    as_function,
    assert_gradient_matches_differences,
    flat_weights,
    on_the_sphere,
    seeded,
)

CONVERGED = {"iterations": 500, "tolerance": 0}


def sphere(t, radius=2.0):
    return radius * torch.stack([t[0].sin() * t[1].cos(), t[0].sin() * t[1].sin(), t[0].cos()])


KNOWN = {
    "line": (lambda t: (t**3 + t) * torch.tensor([1.0, -2, 3]), [0.7], 0),
    "circle": (lambda t: 4 * torch.cat([t.cos(), t.sin()]), [0.3], 1 / 4),
    "sphere": (sphere, [0.8, 0.3], math.sqrt(2) / 2),
    "parabola": (lambda t: torch.cat([t, t**2]), [1.0], 2 / 5**1.5),
    "saddle": (lambda t: torch.stack([*t, (3 * t[0] ** 2 - 4 * t[1] ** 2) / 2]), [0.0, 0.0], 5),
    "softmax": (lambda t: 2 * t.softmax(0).sqrt(), [0.3, -1.0, 0.5], math.sqrt(2) / 2),
    "plane": (lambda t: torch.cat([t, 2 * t]), [1.0, 2.0], 0),
    "no normal space": (lambda t: t.prod().tanh(), [0.5, 0.2, 0.9], 0),
}


@pytest.mark.parametrize("name", KNOWN)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
def test_closed_forms(name, dtype, tolerance):
    f, theta, expected = KNOWN[name]
    theta = torch.tensor(theta, dtype=dtype, requires_grad=True)
    norm = second_fundamental_form_norm(f, theta)
    assert norm.item() == pytest.approx(expected, abs=tolerance)
    assert torch.autograd.grad(norm, theta, materialize_grads=True)[0].isfinite().all()


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_the_norm_ignores_the_parametrisation_and_rigid_motions(seed):
    mixing, weights, rotation = (
        torch.randn(n, 2 if n < 5 else n, generator=seeded(seed + n)).double() for n in (2, 4, 5)
    )
    rotation = torch.linalg.qr(rotation).Q

    def surface(t):
        return torch.cat([(weights @ t + 0.3).sin(), t.prod()[None]])

    def disguised(t):
        return rotation @ surface(mixing @ (t + t**2)) + 1

    origin = torch.zeros(2, dtype=torch.float64)
    torch.testing.assert_close(*(second_fundamental_form_norm(f, origin) for f in (surface, disguised)))


def test_the_exact_norm_is_differentiable():
    theta = torch.tensor([0.4, -0.2], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda t: second_fundamental_form_norm(KNOWN["saddle"][0], t), theta)


def test_large_maps_and_bad_points_are_refused():
    with pytest.raises(ValueError, match="Use `curvature`"):
        second_fundamental_form_norm(torch.tanh, torch.zeros(100_000))
    with pytest.raises(TypeError, match="floating-point"):
        second_fundamental_form_norm(torch.tanh, torch.tensor([1]))
    with pytest.raises(TypeError, match="f must be"):
        second_fundamental_form_norm(torch.zeros(1), torch.tanh)
    with pytest.raises(ValueError, match="not finite"):
        second_fundamental_form_norm(torch.sqrt, torch.zeros(1))


def tiny():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 3, bias=False)).double()
    return model, 2 * torch.randn(3, 2, dtype=torch.float64)


def test_the_damped_estimate_tends_to_the_exact_norm_of_the_graph():
    (model, x), damping = tiny(), 0.002
    outputs = as_function(model, x)
    exact = second_fundamental_form_norm(
        lambda theta: torch.cat([damping**0.5 * theta, on_the_sphere(outputs(theta))]), flat_weights(model)
    )
    assert curvature(model, x, damping=damping, probes=150).item() == pytest.approx(exact.item(), rel=0.15)
    assert curvature_penalty(model, x, damping=damping, probes=30).sqrt() > 1.5 * exact


@pytest.mark.parametrize("orthonormal", [False, True])
def test_one_probe_matches_a_dense_solve(orthonormal, monkeypatch):
    (model, x), damping = tiny(), 0.1
    theta, outputs = flat_weights(model), as_function(model, x)
    draws = [torch.randn(size, dtype=torch.float64) for size in (12, 12, 9, 9)]
    pending = iter(draws)
    monkeypatch.setattr("ebr_lightning.geometry.damped.random_signs", lambda *_: next(pending))
    actual = curvature_penalty(model, x, damping=damping, orthonormal=orthonormal, **CONVERGED)

    jacobian_at = torch.func.jacrev(lambda theta: on_the_sphere(outputs(theta)))
    jacobian, hessian = jacobian_at(theta), torch.func.jacfwd(jacobian_at)(theta)
    metric = jacobian.T @ jacobian + damping * torch.eye(12, dtype=torch.float64)
    u, v = (
        torch.linalg.solve(metric, jacobian.T @ noise + damping**0.5 * signs)
        if orthonormal
        else signs / damping**0.5
        for signs, noise in zip(draws[:2], draws[2:], strict=True)
    )
    h = hessian @ u @ v
    torch.testing.assert_close(actual, h @ h - h @ jacobian @ torch.linalg.solve(metric, jacobian.T @ h))


@pytest.mark.parametrize(
    ("name", "orthonormal"),
    [
        ("mlp", True),
        *((name, False) for name in ("cnn", "tied", "batch norm", "group, instance norm", "layer, RMS norm")),
    ],
)
def test_gradient_matches_finite_differences(name, orthonormal):
    model, x = build(name, samples=3)
    options = {"orthonormal": orthonormal, **CONVERGED}
    assert_gradient_matches_differences(
        lambda: curvature_penalty(model, x, generator=seeded(), **options), model
    )


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["batch norm", "group, instance norm", "layer, RMS norm"])
def test_plain_norms_compute_what_pytorch_does(name, training):
    model, x = build(name)
    with PlainNorms():
        plain = model.train(training)(x)
    torch.testing.assert_close(plain, model(x))


@pytest.mark.parametrize("orthonormal", [False, True])
def test_linear_regression_is_flat(orthonormal):
    model, x = nn.Linear(3, 2), torch.randn(5, 3)
    assert curvature_penalty(model, x, likelihood="gaussian", orthonormal=orthonormal) == 0


def test_stopping_early_overestimates():
    model, x = build("mlp", samples=16)
    values = [curvature_penalty(model, x, damping=0.01, iterations=n, generator=seeded()) for n in (1, 3, 50)]
    assert values[0] > values[1] > values[2] > 0


def test_one_logit_bends_like_two_classes():
    model, x = nn.Linear(2, 1).double(), torch.randn(4, 2).double()
    padded = nn.Sequential(model, nn.ZeroPad1d((0, 1)))
    torch.testing.assert_close(
        curvature_penalty(model, x, likelihood="bernoulli", generator=seeded()),
        curvature_penalty(padded, x, generator=seeded()),
    )
