"""Autograd operations over either backend. See `twin` for the layout of `sums`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ebr_kernels import twin
from ebr_kernels.backends import select
from ebr_kernels.spec import Activation, Backend, Job, Rule, Rules, Squash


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
    return _apply(z, mask, Job(neuron_dim % z.ndim, activation.squash, activation), backend)


def penalty_from_sums(
    sums: Tensor, rules: Rules, scale: float = 1.0, backend: Backend = "auto"
) -> tuple[Tensor, Tensor]:
    """`scale` times the penalty, and the mean shortfall. `rules` comes from `rule_table`."""
    return _Penalty.apply(sums, rules, scale, backend)


def rule_table(
    rules: Sequence[Rule], widths: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Rules:
    """Repeats each layer's rule for each of its neurons."""
    columns = torch.tensor([[float(field) for field in rule] for rule in rules], dtype=dtype, device=device)
    blocks = [column[:, None].expand(-1, width) for column, width in zip(columns, widths, strict=True)]
    return Rules(
        torch.cat(blocks, 1),
        has_hard_min=not all(rule.softmin for rule in rules),
        has_one_sided=not all(rule.two_sided for rule in rules),
    )


def _apply(z: Tensor, mask: Tensor | None, job: Job, backend: Backend) -> tuple[Tensor, Tensor]:
    return _Sums.apply(z, None if mask is None else mask.unsqueeze(job.neuron_dim), job, backend)


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, mask: Tensor | None, job: Job, backend: Backend) -> tuple[Any, Tensor]:
        y, sums = select(backend, z).forward(z, mask, job)
        # One saved tensor, as in PyTorch's own activations: checkpointing counts them.
        ctx.save_for_backward(y if job.saves_output else z)
        ctx.mask, ctx.job, ctx.backend = mask, job, backend
        return y, sums

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None, grad_sums: Tensor) -> tuple[Tensor, None, None, None]:
        (saved,) = ctx.saved_tensors
        implementation = twin if torch.is_grad_enabled() else select(ctx.backend, saved)
        return implementation.backward(saved, ctx.mask, grad_y, grad_sums, ctx.job), None, None, None


class _Penalty(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, sums: Tensor, rules: Rules, scale: float, backend: Backend
    ) -> tuple[Tensor, Tensor]:
        value, shortfall, gradient = select(backend, sums).penalty(sums, rules, scale)
        ctx.save_for_backward(sums, gradient)
        ctx.rules, ctx.scale = rules, scale
        ctx.mark_non_differentiable(shortfall)
        return value, shortfall

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
        sums, gradient = ctx.saved_tensors
        if torch.is_grad_enabled():
            gradient = twin.penalty(sums, ctx.rules, ctx.scale)[2]
        return gradient * grad, None, None, None
