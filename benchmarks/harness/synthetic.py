"""Data that needs no files: digits, a regression, and a Poisson equation."""

import math

import torch
from sklearn import datasets
from torch import Tensor, nn

from benchmarks.harness.datasets import Splits


def digits() -> Splits:
    """1,797 images of 8 x 8 pixels. Every fifth is a test image."""
    pixels, labels = map(torch.tensor, datasets.load_digits(return_X_y=True))
    images, is_test = pixels.float() / 8 - 1, torch.arange(len(labels)) % 5 == 0
    return Splits(images[~is_test], labels[~is_test], images[is_test], labels[is_test])


def function_values(spread: float) -> Splits:
    """A function of four of ten inputs, with no noise, scaled to this standard deviation."""
    x = torch.randn(6144, 10, generator=torch.Generator().manual_seed(0))
    y = x[:, :1].sin() + x[:, 1:2] * x[:, 2:3] + x[:, 3:4].abs()
    y = (y - y.mean()) / y.std() * spread
    return Splits(x[:5120], y[:5120], x[5120:], y[5120:])


def poisson() -> Splits:
    """Points of [-1, 1], with the solution that `poisson_loss` leads to. Training never sees the solution."""
    x = torch.rand(38_400, 1, generator=torch.Generator().manual_seed(0)) * 2 - 1
    grid = torch.linspace(-1, 1, 500)[:, None]
    return Splits(x, torch.sin(math.pi * x), grid, torch.sin(math.pi * grid))


def poisson_loss(net: nn.Module, x: Tensor) -> Tensor:
    """How far `net` is from solving u'' = -pi² sin(pi x) with u(-1) = u(1) = 0."""
    x = x.detach().requires_grad_()
    [slope] = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    [bend] = torch.autograd.grad(slope.sum(), x, create_graph=True)
    residual = bend + math.pi**2 * torch.sin(math.pi * x)
    return residual.square().mean() + net(x.new_tensor([[-1.0], [1.0]])).square().mean()
