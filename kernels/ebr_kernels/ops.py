"""Autograd operations over any back end. See `reference` for the layout of `sums`."""

from typing import Any

import torch
from torch import Tensor

from ebr_kernels import reference
from ebr_kernels.backends import select
from ebr_kernels.plainness import is_plain, is_transformed
from ebr_kernels.spec import Activation, Backend, Job, Squash, wide


def signed_sums(
    z: Tensor, neuron_dim: int, squash: Squash, mask: Tensor | None = None, backend: Backend = "auto"
) -> Tensor:
    """Each neuron's positive evidence, negative evidence and row count, as [3, neurons].

    `mask` is boolean, with the shape of `z` less the neuron axis.
    """
    return _apply(z, mask, Job(neuron_dim % z.ndim, squash), backend)[1]


def activate_with_sums(
    z: Tensor, neuron_dim: int, activation: Activation, mask: Tensor | None = None, backend: Backend = "auto"
) -> tuple[Tensor, Tensor]:
    """`activation(z)` and `signed_sums(z)`, moving only the bytes that the activation alone would."""
    if activation.name == "softplus" and z.is_cuda and torch.is_autocast_enabled("cuda"):
        z = z.to(wide(z.dtype))  # Autocast runs PyTorch's softplus in float32, so the fused one must too.
    return _apply(z, mask, Job(neuron_dim % z.ndim, activation.squash, activation), backend)


def _apply(z: Tensor, mask: Tensor | None, job: Job, backend: Backend) -> tuple[Tensor, Tensor]:
    if is_transformed():  # torch.func can only follow plain operations
        return select(backend, z).forward(z, job.broadcast(mask), job)
    return _Sums.apply(z, job.broadcast(mask), job, backend)


class _Sums(torch.autograd.Function):
    """One layer's sums, and its activation if the job has one."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, mask: Tensor | None, job: Job, backend: Backend) -> tuple[Any, Tensor]:
        y, sums = select(backend, z).forward(z, mask, job)
        # Checkpointing counts the saved tensors, so this saves exactly one, as PyTorch's activations do.
        ctx.save_for_backward(y if job.saves_output else z)
        ctx.mask, ctx.job, ctx.backend = mask, job, backend
        return y, sums

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None, grad_sums: Tensor) -> tuple[Tensor, None, None, None]:
        (saved,) = ctx.saved_tensors
        # With create_graph=True, autograd has to follow the backward pass too.
        needs_reference = torch.compiler.is_compiling() or torch.is_grad_enabled()
        needs_reference = (
            needs_reference or not is_plain(grad_sums) or not (grad_y is None or is_plain(grad_y))
        )
        implementation = reference if needs_reference else select(ctx.backend, saved)
        return implementation.backward(saved, ctx.mask, grad_y, grad_sums, ctx.job), None, None, None
