"""Dropout as an average of projections (Kimura and Hino, Equations 5 and 6).

python examples/dropout_projections.py

A network of five tanh units has 32 dropout patterns. Each is a submanifold, on which the dropped units'
output weights are zero. This fits every one from the same start, averages the fitted weights, and compares
that with plain training and with dropout. With the hidden layer fixed the model is flat, and averaging
weights is averaging predictions. With it trained the model is curved, and the two part.
"""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from ebr_lightning.geometry import second_fundamental_form_norm

UNITS, RATE = 5, 0.2
POINTS, NOISE, TRIALS, STEPS = 20, 0.5, 16, 500

MASKS = torch.tensor(list(itertools.product([0.0, 1.0], repeat=UNITS)), dtype=torch.float64)
CHANCES = (MASKS * (1 - RATE) + (1 - MASKS) * RATE).prod(1)
TRAIN_X, TEST_X = (torch.linspace(-2, 2, count, dtype=torch.float64) for count in (POINTS, 200))


def predict(theta: Tensor, x: Tensor) -> Tensor:
    """`theta` is [..., 3, units]: each unit's slope, bias and output weight."""
    slope, bias, weight = theta[..., None, :].unbind(-3)
    return (weight * torch.tanh(slope * x[:, None] + bias)).sum(-1)


def with_outputs_scaled(theta: Tensor, factors: Tensor) -> Tensor:
    return theta * torch.stack([torch.ones_like(factors), torch.ones_like(factors), factors], -2)


def average(values: Tensor) -> Tensor:
    """Over the dropout patterns, which lie along dimension 1."""
    return torch.tensordot(values, CHANCES, ([1], [0])).unsqueeze(1)


def squared_error(predictions: Tensor, y: Tensor) -> Tensor:
    return (predictions - y).square().mean(-1)


def minimize(loss: Callable[[Tensor], Tensor], start: Tensor, is_flat: bool) -> Tensor:
    """Trials and patterns share no weight, so the sum of their losses fits them all at once."""
    theta = start.clone().requires_grad_()
    if is_flat:
        theta.register_hook(lambda gradient: gradient * torch.tensor([[0], [0], [1]]))
    optimizer = torch.optim.Adam([theta], lr=0.05)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss(theta).sum().backward()
        optimizer.step()
    return theta.detach()


def curvature_at(theta: Tensor, is_flat: bool) -> Tensor:
    """Of the graph of the training points' predictions over the trained weights."""
    fixed, trained = theta.tensor_split([2 if is_flat else 0])

    def graph(free: Tensor) -> Tensor:
        return torch.cat([free.flatten(), predict(torch.cat([fixed, free]), TRAIN_X)])

    return second_fundamental_form_norm(graph, trained)


def compare(is_flat: bool) -> dict[str, float]:
    """Means over trials, each with its own noise and starting weights."""
    torch.manual_seed(0)
    y = torch.sin(2 * TRAIN_X) + NOISE * torch.randn(TRIALS, 1, POINTS, dtype=torch.float64)
    start = torch.randn(TRIALS, 1, 3, UNITS, dtype=torch.float64)

    def loss(theta: Tensor, factors: Tensor) -> Tensor:
        return squared_error(predict(with_outputs_scaled(theta, factors), TRAIN_X), y)

    plain = minimize(lambda theta: loss(theta, torch.ones(UNITS)), start, is_flat)
    dropout = minimize(lambda theta: average(loss(theta, MASKS / (1 - RATE))), start, is_flat)
    fits = minimize(lambda theta: loss(theta, MASKS), start.repeat(1, len(MASKS), 1, 1), is_flat)
    projections = with_outputs_scaled(fits, MASKS)
    predictions = {
        "plain training": predict(plain, TEST_X),
        "dropout": predict(dropout, TEST_X),
        "projections, weights averaged": predict(average(projections), TEST_X),
        "projections, predictions averaged": average(predict(projections, TEST_X)),
    }
    results = {
        f"test error: {name}": squared_error(each, torch.sin(2 * TEST_X)).mean()
        for name, each in predictions.items()
    }
    results["curvature after plain training"] = torch.stack(
        [curvature_at(each, is_flat) for each in plain[:, 0]]
    ).mean()
    return {name: value.item() for name, value in results.items()}


def main() -> None:
    torch.set_num_threads(1)
    flat, curved = compare(is_flat=True), compare(is_flat=False)
    print(f"{'':46}{'hidden layer fixed':>20}{'trained':>10}")
    for name in flat:
        print(f"{name:46}{flat[name]:>20.3g}{curved[name]:>10.3g}")


if __name__ == "__main__":
    main()
