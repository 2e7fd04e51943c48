"""The CPU back end's four functions. `ebr_kernels.reference` documents them."""

import functools

import numba
import torch
from torch import Tensor

from ebr_kernels import reference
from ebr_kernels.native.layout import Layout, dense_like, flat_mask, walkable
from ebr_kernels.native.records import Stage
from ebr_kernels.native.tasks import Tasks, task_for
from ebr_kernels.native.vectors import HAS_FLOAT16
from ebr_kernels.spec import Job

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set")

FUSE_FROM = reference.FUSE_FROM
DTYPES = (torch.float32, torch.bfloat16, *[torch.float16] * HAS_FLOAT16)


def forward(z: Tensor, mask: Tensor | None, job: Job) -> tuple[Tensor | None, Tensor]:
    z, mask, layout, tasks = _prepare("forward", z, mask, job)
    y = None if job.activation is None else dense_like(z, layout)
    sums = z.new_empty((3, layout.neurons), dtype=torch.float32)
    tasks.add_up([z.data_ptr(), address(mask), address(y)], 3, [sums.data_ptr(), 0, 0, 0, 0])
    return y, sums


def backward(
    saved: Tensor, mask: Tensor | None, grad_y: Tensor | None, grad_sums: Tensor, job: Job
) -> Tensor:
    saved, mask, layout, tasks = _prepare("backward", saved, mask, job)
    grad_z = dense_like(saved, layout)
    if grad_y is not None and (grad_y.stride() != layout.dense_strides or grad_y.dtype != saved.dtype):
        grad_y = grad_z.copy_(grad_y)  # The kernel cannot read it as it is, but can work in place.
    grad_sums = grad_sums.float().contiguous()
    tasks.differentiate([saved.data_ptr(), address(mask), grad_z.data_ptr()], grad_sums, address(grad_y))
    return grad_z


def penalty(sums: Tensor, rules: Tensor, scale: float | Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _no_tasks(sums.shape[1]).penalty([], sums.contiguous(), rules, float(scale))


def statistics(x: Tensor, mask: Tensor | None, job: Job, limit: float | None) -> Tensor:
    x, mask, layout, tasks = _prepare("statistics", x, mask, job, limit)
    totals = torch.frombuffer(tasks.add_up([x.data_ptr(), address(mask), 0], 4), dtype=torch.float64)
    return totals[: 4 * layout.neurons].view(4, layout.neurons).clone()


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _prepare(
    stage: Stage, z: Tensor, mask: Tensor | None, job: Job, limit: float | None = None
) -> tuple[Tensor, Tensor | None, Layout, Tasks]:
    z, layout = walkable(z, job.neuron_dim)
    tasks = _tasks(stage, layout, z.dtype, mask is not None, job, limit)
    return z, None if mask is None else flat_mask(mask.squeeze(job.neuron_dim), layout), layout, tasks


@functools.lru_cache(maxsize=256)
def _no_tasks(neurons: int) -> Tasks:
    return Tasks([], neurons)


@functools.lru_cache(maxsize=4096)
def _tasks(
    stage: Stage, layout: Layout, dtype: torch.dtype, is_masked: bool, job: Job, limit: float | None
) -> Tasks:
    return Tasks([task_for(stage, layout, dtype, is_masked, job, limit)], layout.neurons)
