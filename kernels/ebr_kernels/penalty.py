"""The penalty of a whole step, as one autograd node."""

import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ebr_kernels.backends import backend_name
from ebr_kernels.plainness import is_plain, is_traced, is_transformed
from ebr_kernels.pool import Pool
from ebr_kernels.side_by_side import SideBySide
from ebr_kernels.spec import Backend, wide

AllReduce = Callable[[Tensor], tuple[Tensor, float]]


class _Request(NamedTuple):
    """The arguments of `pooled_penalty` that take no gradient."""

    pool: Pool
    masks: Sequence[Tensor | None]
    scale: float | Tensor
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
) -> tuple[Tensor, Tensor, Tensor]:
    """`scale` times the penalty of all the pool's layers, their mean shortfall, and their [3, neurons] sums.

    Args:
        pool: The layers, and what each of `tensors` is.
        tensors: One for each part. The results are on the device of the last.
        masks: For each part, None or booleans in its shape less the neuron axis. Parts that are given the
            same mask object can share a launch.
        scale: A number, or a tensor with one element. It takes no gradient.
        all_reduce: Takes this rank's [3, neurons] sums, and leaves them as they are. Returns the sums to
            form the penalty from, and a factor for the gradient.
        backend: See `backend_name`.
        like: Gives the dtype and device if there are no parts.
    """
    masks = [None] * len(tensors) if masks is None else masks
    if len(masks) != len(tensors):
        raise ValueError(f"Give a mask or None for each of the {len(tensors)} tensors, not {len(masks)}.")
    like = tensors[-1] if tensors else torch.empty(0) if like is None else like
    if isinstance(scale, Tensor):
        # A scale on the CPU stays there, because copying it to a GPU would wait for the GPU.
        scale = scale.detach().reshape(()).to(scale.device if scale.is_cpu else like.device, wide(like.dtype))
    request = _Request(pool, masks, scale, all_reduce, backend)
    if tensors and all_reduce is None and like.is_cpu and backend_name(backend, like) == "numba":
        found = _one_call().penalty(pool, tensors, masks, float(scale))
        if found is not None:
            value, shortfall, sums, forward = found
            return _InOneCall.apply((request, value, forward), *tensors), shortfall, sums
    if tensors and not is_transformed():
        return _SideBySide.apply(request, *tensors)
    # There is nothing to differentiate, or torch.func will, and it can only follow plain operations.
    step = SideBySide(pool, tensors, masks, backend, like)
    sums = step.sums(tensors)[0]
    total = _following(sums, *_reduced(sums, all_reduce))
    value, shortfall, _ = step.penalty(total, scale)
    return value, shortfall.detach(), total.detach()


class _InOneCall(torch.autograd.Function):
    """Attaches a backward pass to a penalty that the CPU kernels have already computed."""

    @staticmethod
    def forward(ctx: Any, done: tuple[_Request, Tensor, Any], *tensors: Tensor) -> Tensor:
        ctx.request, value, ctx.forward = done
        ctx.save_for_backward(*tensors)
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors, grads = ctx.saved_tensors, None
        if not (torch.is_grad_enabled() or is_traced()) and is_plain(grad):
            grads = ctx.forward.gradients(tensors, grad.item())
        return None, *(grads or _plain_gradients(ctx.request, tensors, grad))


class _SideBySide(torch.autograd.Function):
    """`pooled_penalty` on any back end, with sums that may be added up over ranks."""

    @staticmethod
    def forward(ctx: Any, request: _Request, *tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pool, masks, scale, all_reduce, backend = request
        step = SideBySide(pool, tensors, masks, backend, tensors[-1])
        sums, joined = step.sums(tensors)
        total, factor = _reduced(sums, all_reduce)
        value, shortfall, gradient = step.penalty(total, scale)
        ctx.save_for_backward(total, gradient, *tensors, *joined)
        ctx.step, ctx.request, ctx.factor = step, request, factor
        shown = total.detach()  # `total` itself may be one of the inputs
        ctx.mark_non_differentiable(shortfall, shown)
        if not step.is_traced:
            # Autograd would otherwise launch kernels to make zero gradients for those two.
            ctx.set_materialize_grads(False)
        return value, shortfall, shown

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
        total, gradient, *saved = ctx.saved_tensors
        step, count = ctx.step, len(ctx.request.masks)
        tensors, joined = saved[:count], saved[count:]
        if grad is None:
            return (None,) * (1 + count)
        if torch.is_grad_enabled() or not (step.is_traced or is_plain(grad)):
            return None, *_plain_gradients(ctx.request, tensors, grad, (total, ctx.factor))
        gradient = gradient * (grad if ctx.factor == 1 else grad * ctx.factor)
        return None, *step.gradients(tensors, joined, gradient)


def _plain_gradients(
    request: _Request, tensors: Sequence[Tensor], grad: Tensor, reduced: tuple[Tensor, float] | None = None
) -> list[Tensor]:
    """Computes the gradients afresh in PyTorch operations.

    Unlike the kernels, these can be differentiated again, and accept a `grad` that is no plain tensor.
    """
    step = SideBySide(request.pool, tensors, request.masks, "torch", tensors[-1])
    sums, joined = step.sums(tensors)
    total, factor = reduced or (sums, 1)
    gradient = step.penalty(_following(sums, total, factor), request.scale)[2]
    return step.gradients(tensors, joined, gradient * (grad * factor))


@functools.cache
def _one_call() -> ModuleType:
    """Imported on first use, because it imports Numba, which is slow to load and may be missing."""
    return importlib.import_module("ebr_kernels.native.one_call")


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
