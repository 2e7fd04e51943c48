"""A pool's step on a CPU: the kernels read all parts where they lie, in one call forward and one backward.

Both calls return None if the kernels cannot read every part as it is.
"""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ebr_kernels.native.launch import DTYPES, address
from ebr_kernels.native.layout import Layout, dense_like, flat_mask, layout_of
from ebr_kernels.native.records import Stage
from ebr_kernels.native.tasks import Tasks, task_for, task_for_sums
from ebr_kernels.plainness import is_plain
from ebr_kernels.pool import Pool
from ebr_kernels.spec import Job

Masks = Sequence[Tensor | None]

_traits = operator.attrgetter("__class__", "is_cpu", "dtype", "shape")


class _Plan(NamedTuple):
    tasks: Tasks
    rules: Tensor
    layouts: list[Layout]
    is_dense: bool


def penalty(
    pool: Pool, tensors: Sequence[Tensor], masks: Masks, scale: float
) -> tuple[Tensor, Tensor, Tensor] | None:
    """Sums the parts, and returns what `reference.penalty` does for those sums."""
    if not (prepared := _prepare("forward", pool, tensors, masks)):
        return None
    plan, inputs, _flat_masks = prepared
    return plan.tasks.penalty(inputs + [0] * len(tensors), plan.rules, scale)


def gradients(
    pool: Pool, tensors: Sequence[Tensor], masks: Masks, grad_sums: Tensor, factor: float
) -> list[Tensor] | None:
    """Each part's gradient, given that the gradient of the pool's sums is `factor * grad_sums`."""
    # The forward pass's plan may not fit, because a saved-tensor hook can change the strides.
    if not (prepared := _prepare("backward", pool, tensors, masks)):
        return None
    plan, inputs, _flat_masks = prepared
    grads = list(map(torch.empty_like, tensors) if plan.is_dense else map(dense_like, tensors, plan.layouts))
    plan.tasks.differentiate([*inputs, *map(Tensor.data_ptr, grads)], grad_sums, factor=factor)
    return grads


def _prepare(
    stage: Stage, pool: Pool, tensors: Sequence[Tensor], masks: Masks
) -> tuple[_Plan, list[int], Masks] | None:
    """The plan, the addresses of all parts and then all masks, and the masks, which must outlive the call."""
    masked = tuple([mask is not None for mask in masks])
    # This runs twice a step, so it only builds a key. `_plan` checks the tensors once for each new key.
    key = stage, masked, *map(_traits, tensors), *map(Tensor.stride, tensors), *map(Tensor.is_neg, tensors)
    plan = pool.remember(key, _plan, stage, tensors, masked)
    if plan is None or 0 in (sources := list(map(Tensor.data_ptr, tensors))):  # a tensor with no memory
        return None
    if True not in masked:
        return plan, sources + [0] * len(masks), masks
    masks = [
        None if mask is None or part.squash is None else flat_mask(mask, layout)
        for mask, part, layout in zip(masks, pool.parts, plan.layouts, strict=True)
    ]
    return plan, [*sources, *map(address, masks)], masks


def _plan(pool: Pool, stage: Stage, tensors: Sequence[Tensor], masked: Sequence[bool]) -> _Plan | None:
    pool.check(tensors)
    tasks, layouts = [], []
    for (layer, neuron_dim, squash), z, is_masked in zip(pool.parts, tensors, masked, strict=True):
        dim = 1 if squash is None else neuron_dim % z.ndim
        layout = z.is_cpu and z.dtype in DTYPES and is_plain(z) and layout_of(z.shape, z.stride(), dim)
        if not layout or (squash is None and not z.is_contiguous()):
            return None
        if squash is None:
            task = task_for_sums(layout.neurons)
        else:
            task = task_for(stage, layout, z.dtype, is_masked, Job(dim, squash))
        tasks.append(task._replace(column=pool.starts[layer]))
        layouts.append(layout)
    is_dense = all(z.stride() == layout.dense_strides for z, layout in zip(tensors, layouts, strict=True))
    kind = torch.float32, tensors[0].device
    return _Plan(Tasks(tasks, pool.neurons), pool.remember(kind, Pool.rule_table, *kind), layouts, is_dense)
