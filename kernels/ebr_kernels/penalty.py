"""The penalty of a whole step, as one autograd node."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ebr_kernels.backends import all_take_numba
from ebr_kernels.plainness import is_transformed
from ebr_kernels.pool import Pool
from ebr_kernels.side_by_side import SideBySide
from ebr_kernels.spec import Backend

AllReduce = Callable[[Tensor], tuple[Tensor, float]]


class _Request(NamedTuple):
    pool: Pool
    masks: Sequence[Tensor | None]
    scale: float
    all_reduce: AllReduce | None
    backend: Backend


def pooled_penalty(
    pool: Pool,
    tensors: Sequence[Tensor],
    masks: Sequence[Tensor | None] | None = None,
    scale: float | Tensor = 1.0,
    all_reduce: AllReduce | None = None,
    backend: Backend = "auto",
    like: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`scale` times the penalty of all the pool's layers, and their mean shortfall.

    Args:
        pool: The layers, and what each of `tensors` is.
        tensors: One for each part. The results are on the device of the last.
        masks: For each part, None or booleans in its shape less the neuron axis. Parts that are given the
            same mask object can share a launch.
        scale: A number, or a tensor of one that takes no gradient.
        all_reduce: Takes this rank's [3, neurons] sums, and leaves them as they are. Returns the sums to
            form the penalty from, and a factor for the gradient.
        backend: See `backend_name`.
        like: Gives the dtype and device if there are no parts.
    """
    if isinstance(scale, Tensor):
        value, shortfall = pooled_penalty(pool, tensors, masks, 1.0, all_reduce, backend, like)
        return value * scale.to(scale.device if scale.is_cpu else value.device, value.dtype), shortfall
    masks = [None] * len(tensors) if masks is None else masks
    if len(masks) != len(tensors):
        raise ValueError(f"Give a mask or None for each of the {len(tensors)} tensors, not {len(masks)}.")
    if tensors and not is_transformed():
        return _Penalty.apply(_Request(pool, masks, scale, all_reduce, backend), *tensors)
    # There is nothing to differentiate, or torch.func will, and it can only follow plain operations.
    like = tensors[-1] if tensors else torch.empty(0) if like is None else like
    step = SideBySide(pool, tensors, masks, backend, like)
    sums = step.sums(tensors)[0]
    value, shortfall, _ = step.penalty(_following(sums, *_reduced(sums, all_reduce)), scale)
    return value, shortfall.detach()


class _Penalty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: _Request, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        pool, masks, scale, all_reduce, backend = request
        if all_take_numba(backend, tensors):
            step: Any = _in_one_call()(pool, masks)
        else:
            step = SideBySide(pool, tensors, masks, backend, tensors[-1])
        sums, kept = step.sums(tensors)
        total, factor = _reduced(sums, all_reduce)
        value, shortfall, gradient = step.penalty(total, scale)
        ctx.save_for_backward(total, gradient, *tensors, *kept)
        ctx.step, ctx.masks, ctx.scale, ctx.factor = step, masks, scale, factor
        ctx.mark_non_differentiable(shortfall)
        return value, shortfall

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        total, gradient, *saved = ctx.saved_tensors
        step, count = ctx.step, len(ctx.masks)
        tensors, kept = saved[:count], saved[count:]
        # With create_graph=True autograd has to follow this pass too, so it starts again in plain operations.
        if torch.is_grad_enabled() or not step.can_differentiate(tensors, grad):
            step = SideBySide(step.pool, tensors, ctx.masks, "torch", tensors[-1])
            sums, kept = step.sums(tensors)
            gradient = step.penalty(_following(sums, total, ctx.factor), ctx.scale)[2]
        return None, *step.gradients(
            tensors, kept, gradient * (grad if ctx.factor == 1 else grad * ctx.factor)
        )


@functools.cache
def _in_one_call() -> type:
    from ebr_kernels.native.one_call import InOneCall  # imports Numba

    return InOneCall


def _reduced(sums: Tensor, all_reduce: AllReduce | None) -> tuple[Tensor, float]:
    if all_reduce is None:
        return sums, 1
    total, factor = all_reduce(sums.detach())
    if total.shape != sums.shape:
        raise ValueError(f"all_reduce took sums of shape {tuple(sums.shape)}, and gave {tuple(total.shape)}.")
    return total.to(sums), factor


def _following(local: Tensor, total: Tensor, factor: float) -> Tensor:
    """The values of `total`, with `factor` times the gradient of `local`."""
    return total.detach() + (local - local.detach()) * factor
