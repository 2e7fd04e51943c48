"""In-place activations, whose backward needs the input that they overwrite."""

from typing import Any

import torch
from torch import Tensor

from ebr_kernels.ops import activate_with_sums
from ebr_kernels.plainness import owns_its_memory
from ebr_kernels.spec import Activation, Backend


def activate_in_place_with_sums(
    z: Tensor, neuron_dim: int, activation: Activation, mask: Tensor | None = None, backend: Backend = "auto"
) -> tuple[Tensor, Tensor]:
    """Like `activate_with_sums`, but `z` itself becomes the output, as autograd and every alias can see."""
    if activation.saves_output or not owns_its_memory(z):
        y, sums = activate_with_sums(z.clone(), neuron_dim, activation, mask, backend)
        return z.copy_(y), sums
    # No other tensor can see the memory of `z`. So backward keeps that memory, and `z` takes over the
    # output's, which saves both copies.
    y, sums = activate_with_sums(_Release.apply(z), neuron_dim, activation, mask, backend)
    return _Adopt.apply(z, y), sums


class _Release(torch.autograd.Function):
    """An alias of `z` with its own version counter, so that autograd accepts it after `z` is overwritten."""

    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        return z.data

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Adopt(torch.autograd.Function):
    """Has the effect of `z.copy_(y)`, but points `z` at the memory of `y` in place of copying."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, y: Tensor) -> Tensor:
        z.data = y
        ctx.mark_dirty(z)
        return z

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad
