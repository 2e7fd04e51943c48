"""A pool's step on a CPU: the kernels read all parts where they lie, in one call forward and one backward."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ebr_kernels.native.launch import DTYPES, address
from ebr_kernels.native.layout import Layout, dense_like, flat_mask, layout_of
from ebr_kernels.native.records import Stage
from ebr_kernels.native.tasks import Tasks, task_for, task_for_sums
from ebr_kernels.plainness import has_saved_tensor_hooks, is_plain
from ebr_kernels.pool import Pool
from ebr_kernels.spec import Job

Masks = Sequence[Tensor | None]

_traits = operator.attrgetter("__class__", "is_cpu", "dtype", "shape")


class _Plan:
    """The tasks for parts of one dtype, shape and layout each."""

    def __init__(
        self, pool: Pool, tensors: Sequence[Tensor], layouts: list[Layout], masked: Sequence[bool]
    ) -> None:
        self.layouts = layouts
        self.is_dense = all(z.stride() == own.dense_strides for z, own in zip(tensors, layouts, strict=True))
        kind = torch.float32, tensors[0].device
        self.rules = pool.remember(kind, Pool.rule_table, *kind)
        self._columns = pool.neurons
        self._passes = [
            (
                pool.starts[part.layers[0]],
                layout,
                z.dtype,
                is_masked,
                part.squash and Job(part.neuron_dim % z.ndim, part.squash),
            )
            for part, z, layout, is_masked in zip(pool.parts, tensors, layouts, masked, strict=True)
        ]
        self.forward = self._tasks("forward")

    @functools.cached_property
    def backward(self) -> Tasks:
        return self._tasks("backward")

    def _tasks(self, stage: Stage) -> Tasks:
        tasks = []
        for column, layout, dtype, is_masked, job in self._passes:
            task = task_for(stage, layout, dtype, is_masked, job) if job else task_for_sums(layout.neurons)
            tasks.append(task._replace(column=column))
        return Tasks(tasks, self._columns)


class Forward(NamedTuple):
    """What the backward call needs of the forward one."""

    plan: _Plan
    sources: list[int]
    """The address of each part."""
    masks: Masks
    """Each part's mask in the kernels' layout. The list is empty if no part has one."""
    grad_sums: Tensor

    def gradients(self, tensors: Sequence[Tensor], factor: float) -> list[Tensor] | None:
        """`factor` times each part's gradient, or None if a part's memory has moved since."""
        plan, sources, masks, grad_sums = self
        if [*map(Tensor.data_ptr, tensors)] != sources:
            return None
        grads = [
            *(map(torch.empty_like, tensors) if plan.is_dense else map(dense_like, tensors, plan.layouts))
        ]
        addresses = [*_inputs(sources, masks), *map(Tensor.data_ptr, grads)]
        plan.backward.differentiate(addresses, grad_sums, factor=factor)
        return grads


def penalty(
    pool: Pool, tensors: Sequence[Tensor], masks: Masks, scale: float
) -> tuple[Tensor, Tensor, Tensor, Forward] | None:
    """The penalty, the shortfall and the sums, or None if the kernels cannot read every part as it is."""
    masked = [mask is not None for mask in masks]
    # This runs at every step, so it only builds a key. `_plan` checks the tensors once for each new key.
    key = *masked, *map(_traits, tensors), *map(Tensor.stride, tensors), *map(Tensor.is_neg, tensors)
    plan = pool.remember(key, _plan, tensors, masked)
    # Saved-tensor hooks may give backward another layout. A tensor with no memory has the address 0.
    if plan is None or has_saved_tensor_hooks() or 0 in (sources := [*map(Tensor.data_ptr, tensors)]):
        return None
    flat_masks = [
        flat_mask(mask, layout) if mask is not None and part.squash else None
        for mask, part, layout in zip(masks if True in masked else (), pool.parts, plan.layouts, strict=False)
    ]
    addresses = _inputs(sources, flat_masks) + [0] * len(sources)
    sums = plan.rules.new_empty(3, pool.neurons)
    value, shortfall, grad_sums = plan.forward.penalty(addresses, sums, plan.rules, scale)
    return value, shortfall, sums, Forward(plan, sources, flat_masks, grad_sums)


def _inputs(sources: list[int], masks: Masks) -> list[int]:
    return sources + ([*map(address, masks)] or [0] * len(sources))


def _plan(pool: Pool, tensors: Sequence[Tensor], masked: Sequence[bool]) -> _Plan | None:
    pool.check(tensors)
    layouts = []
    for part, z in zip(pool.parts, tensors, strict=True):
        dim = part.neuron_dim % z.ndim if part.squash else 1
        layout = z.is_cpu and z.dtype in DTYPES and is_plain(z) and layout_of(z.shape, z.stride(), dim)
        # A task writes to one unbroken run of the pool's columns.
        is_in_order = part.layers == tuple(range(part.layers[0], part.layers[-1] + 1))
        if not (layout and is_in_order and (part.squash or z.is_contiguous())):
            return None
        layouts.append(layout)
    return _Plan(pool, tensors, layouts, masked)
