"""The penalties from their definitions, with dense Jacobians, sharing no code with the library."""

import pytest
import torch
from torch.func import functional_call


def flat_weights(model):
    return torch.cat([weight.flatten() for weight in model.parameters() if weight.requires_grad])


def as_function(model, x):
    """The outputs as a function of the flat trainable weights."""
    named = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}

    def outputs(theta):
        parts = theta.split([weight.numel() for weight in named.values()])
        weights = {name: part.view_as(named[name]) for name, part in zip(named, parts, strict=True)}
        return functional_call(model, weights | {name: b.clone() for name, b in model.named_buffers()}, (x,))

    return outputs


def on_the_sphere(logits):
    """Lengths between these points are those of the mean Fisher matrix."""
    return 2 * logits.softmax(-1).sqrt().flatten() / len(logits) ** 0.5


def dense_trace(model, x):
    outputs = as_function(model, x)
    # Not torch.func.jacrev, whose gradient through a normalisation layer is wrong.
    jacobian = torch.autograd.functional.jacobian(
        lambda theta: on_the_sphere(outputs(theta)), flat_weights(model), create_graph=True
    )
    return jacobian.square().sum()


def gradient(value, model):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(value, weights, materialize_grads=True)])


def assert_gradient_matches_differences(penalty, model, rel=1e-5):
    """Along one random direction. `penalty` must draw the same random numbers at each call."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    steps = [1e-6 * torch.randn_like(weight) for weight in weights]
    predicted = gradient(penalty(), model) @ torch.cat([step.flatten() for step in steps])
    values = []
    for sign in (1, -2):
        for weight, step in zip(weights, steps, strict=True):
            weight.data += sign * step
        values.append(penalty().item())
    assert predicted.item() == pytest.approx((values[0] - values[1]) / 2, rel=rel)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()
