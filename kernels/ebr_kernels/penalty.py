"""The penalty of a whole step, as one autograd node."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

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
    like: Tensor | None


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
    return _Penalty.apply(_Request(pool, masks, scale, all_reduce, backend, like), *tensors)


class _Penalty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: _Request, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        pool, masks, scale, all_reduce, backend, like = request
        like = tensors[-1] if tensors else torch.empty(0) if like is None else like
        step = SideBySide(pool, tensors, masks, backend, like)
        sums, kept = step.sums(tensors)
        total, factor = (sums, 1) if all_reduce is None else all_reduce(sums.detach())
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
        if torch.is_grad_enabled():  # create_graph=True: do it all again, in operations that autograd follows
            step = SideBySide(step.pool, tensors, ctx.masks, "torch", tensors[-1])
            sums, kept = step.sums(tensors)
            gradient = step.penalty(total.detach() + (sums - sums.detach()) * ctx.factor, ctx.scale)[2]
        return None, *step.gradients(kept, gradient, grad if ctx.factor == 1 else grad * ctx.factor)
