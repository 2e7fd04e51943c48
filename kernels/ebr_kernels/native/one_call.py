"""A pool's step on a CPU: the kernels read all parts where they lie, in one call forward and one backward."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ebr_kernels.backends import all_take_numba
from ebr_kernels.native import launch
from ebr_kernels.native.layout import Layout, dense_like, flat_mask, layout_of
from ebr_kernels.native.records import Stage
from ebr_kernels.native.tasks import Tasks, task_for, task_for_sums
from ebr_kernels.pool import Pool
from ebr_kernels.spec import Job

_CPU = torch.device("cpu")


class _Plan(NamedTuple):
    tasks: Tasks
    layouts: list[Layout]
    is_dense: bool


class InOneCall:
    """Has the stages of `SideBySide`. It is for parts that `all_take_numba`."""

    def __init__(self, pool: Pool, masks: Sequence[Tensor | None]) -> None:
        self.pool, self._masks = pool, masks
        self._masked = tuple([mask is not None for mask in masks])

    def sums(self, tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        tensors, plan = self._planned("forward", tensors)
        sums = tensors[0].new_empty((3, self.pool.neurons), dtype=torch.float32)
        masks = self._flat_masks(plan)
        plan.tasks.add_up(
            [*map(Tensor.data_ptr, tensors), *map(launch.address, masks), *[0] * len(masks)], 3, sums
        )
        return sums, []

    def penalty(self, sums: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
        rules = self.pool.remember((torch.float32, _CPU), Pool.rule_table, torch.float32, _CPU)
        return launch.penalty(sums, rules, scale)

    def can_differentiate(self, tensors: Sequence[Tensor], grad: Tensor) -> bool:
        return all_take_numba("auto", [*tensors, grad])

    def gradients(self, tensors: Sequence[Tensor], kept: Sequence[Tensor], grad_sums: Tensor) -> list[Tensor]:
        # Planned again, as a saved-tensor hook may have changed the strides.
        tensors, plan = self._planned("backward", tensors)
        grads = list(
            map(torch.empty_like, tensors) if plan.is_dense else map(dense_like, tensors, plan.layouts)
        )
        masks = self._flat_masks(plan)
        addresses = [
            *map(Tensor.data_ptr, tensors),
            *map(launch.address, masks),
            *map(Tensor.data_ptr, grads),
        ]
        plan.tasks.differentiate(addresses, grad_sums)
        return grads

    def _planned(self, stage: Stage, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], _Plan]:
        key = stage, self._masked, *[(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
        plan = self.pool.remember(key, _plan, stage, tensors, self._masked)
        if isinstance(plan, _Plan):
            return tensors, plan
        return self._planned(
            stage, [z.contiguous() if index in plan else z for index, z in enumerate(tensors)]
        )

    def _flat_masks(self, plan: _Plan) -> Sequence[Tensor | None]:
        if not any(self._masked):
            return self._masks
        return [
            None if mask is None or squash is None else flat_mask(mask.unsqueeze(dim), layout)
            for mask, (_, dim, squash), layout in zip(self._masks, self.pool.parts, plan.layouts, strict=True)
        ]


def _plan(pool: Pool, stage: Stage, tensors: Sequence[Tensor], masked: Sequence[bool]) -> _Plan | set[int]:
    """The plan, or the parts that must be copied first."""
    pool.check(tensors)
    tasks, layouts, awkward = [], [], set()
    for index, ((layer, neuron_dim, squash), z) in enumerate(zip(pool.parts, tensors, strict=True)):
        dim = 1 if squash is None else neuron_dim % z.ndim
        layout = layout_of(z.shape, z.stride(), dim)
        if layout is None or (squash is None and not z.is_contiguous()):
            awkward.add(index)
            continue
        if squash is None:
            task = task_for_sums(layout.neurons)
        else:
            task = task_for(stage, layout, z.dtype, masked[index], Job(dim, squash))
        tasks.append(task._replace(column=pool.starts[layer]))
        layouts.append(layout)
    if awkward:
        return awkward
    is_dense = all(z.stride() == layout.dense_strides for z, layout in zip(tensors, layouts, strict=True))
    return _Plan(Tasks(tasks, pool.neurons), layouts, is_dense)
