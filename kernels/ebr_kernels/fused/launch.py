"""Launchers with the signatures of `ebr_kernels.reference`.

Every buffer is allocated per call, so streams and CUDA graphs share nothing, and nothing waits for the GPU.
"""

import functools
from typing import Any

import torch
import triton
from torch import Tensor

from ebr_kernels.fused.layout import MAX_REGISTERS, Plan, addressable, plan_for
from ebr_kernels.fused.penalty import penalty_from_sums
from ebr_kernels.fused.sums import sums_backward, sums_forward
from ebr_kernels.spec import Job

FUSE_FROM = 2**21
INTERPRETED: bool = triton.knobs.runtime.interpret
COMPILE_OPTIONS = {"enable_fp_fusion": True, **({} if torch.version.hip else {"maxnreg": MAX_REGISTERS})}


def forward(z: Tensor, mask: Tensor | None, job: Job) -> tuple[Tensor | None, Tensor]:
    z = addressable(z, job.neuron_dim)
    y = None if job.activation is None else addressable(torch.empty_like(z), job.neuron_dim)
    plan = plan_for(job.neuron_dim, z, z if y is None else y)
    partial = z.new_empty((plan.splits, 3, z.shape[job.neuron_dim]), dtype=torch.float32)
    _walk(sums_forward, plan, job, z, y, _flat(mask), partial)
    return y, partial.sum(0)


def backward(
    saved: Tensor, mask: Tensor | None, grad_y: Tensor | None, grad_sums: Tensor, job: Job
) -> Tensor:
    saved = addressable(saved, job.neuron_dim)
    grad_y = None if grad_y is None else addressable(grad_y, job.neuron_dim)
    grad_z = addressable(torch.empty_like(saved), job.neuron_dim)
    plan = plan_for(job.neuron_dim, saved, saved if grad_y is None else grad_y, grad_z)
    _walk(sums_backward, plan, job, saved, grad_y, grad_z, _flat(mask), grad_sums, *grad_sums.stride())
    return grad_z


def penalty(sums: Tensor, rules: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    value, shortfall, gradient = sums.new_empty(()), sums.new_empty(()), sums.new_empty(sums.shape)
    arguments = (
        sums.contiguous(),
        rules,
        value,
        shortfall,
        gradient,
        sums.shape[1],
        float(scale),
    )
    start(penalty_from_sums, (1,), *arguments, BLOCK=1024, num_warps=16)
    return value, shortfall, gradient


def statistics(x: Tensor, mask: Tensor | None, job: Job, limit: float | None) -> Tensor:
    from ebr_kernels.fused.statistics import statistics

    return statistics(x, mask, job, limit)


def start(kernel: Any, grid: tuple[int], first: Tensor, *arguments: object, **constants: object) -> None:
    """Launches on the device that holds the data, which need not be the current one."""
    with torch.cuda.device(first.get_device()):
        kernel[grid](first, *arguments, **constants, **COMPILE_OPTIONS)


def _walk(kernel: Any, plan: Plan, job: Job, first: Tensor, *arguments: object) -> None:
    name, negative_slope = job.activation or ("none", 0.0)
    start(
        kernel,
        plan.grid,
        first,
        *arguments,
        *plan.arguments,
        float(job.squash.gain),
        float(job.squash.center),
        float(negative_slope),
        CURVE=job.squash.curve,
        ACTIVATION=name,
        HARDWARE_TANH=first.element_size() == 2 and has_hardware_tanh(first.get_device()),
        **plan.constants,
    )


@functools.cache
def has_hardware_tanh(device: int) -> bool:
    return not INTERPRETED and not torch.version.hip and torch.cuda.get_device_capability(device) >= (7, 5)


def _flat(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask.contiguous().view(torch.uint8)
