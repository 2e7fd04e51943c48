"""The Triton back end's four functions. `ebr_kernels.reference` documents them.

Every buffer is allocated per call, so streams and CUDA graphs share nothing, and nothing waits for the GPU.
All else about a launch is worked out once for each shape, and kept in a `Launch`.
"""

import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ebr_kernels.fused import precise, quick
from ebr_kernels.fused.binding import kernel
from ebr_kernels.fused.dispatch import INTERPRETED, Launch, start
from ebr_kernels.fused.layout import VECTOR_BYTES, Walk, addressable, choose_walk
from ebr_kernels.fused.penalty import penalty_from_sums
from ebr_kernels.fused.sums import sums_backward, sums_forward
from ebr_kernels.spec import Job

FUSE_FROM = 2**23
"""From this many elements, fusing saves an H100 more time than it costs a fast host."""

# Limits on a thread's registers. With them five, four and three programs fit on one multiprocessor, and the
# size of the grid counts on that.
_FEW_REGISTERS, _MANY_REGISTERS, _MOST_REGISTERS = 96, 128, 168
_REGISTERS_PER_SM = 2**16
_WARPS = 4

_Signature = tuple[torch.dtype, tuple[int, ...], bool]
"""A tensor's dtype, strides and whether it is aligned. These and the shape decide which launch serves it."""


def forward(z: Tensor, mask: Tensor | None, job: Job) -> tuple[Tensor | None, Tensor]:
    return _sums(z, mask, job, None)


def statistics(x: Tensor, mask: Tensor | None, job: Job, limit: float | None) -> Tensor:
    return _sums(x, mask, job, math.inf if limit is None else limit)[1]


def backward(
    saved: Tensor, mask: Tensor | None, grad_y: Tensor | None, grad_sums: Tensor, job: Job
) -> Tensor:
    saved = addressable(saved, job.neuron_dim)
    grad_y = None if grad_y is None else addressable(grad_y, job.neuron_dim)
    grad_z = addressable(torch.empty_like(saved), job.neuron_dim)
    mask = None if mask is None else _dense_mask(mask, saved, job)
    tensors = _signature(saved), _signature(grad_y), _signature(grad_z), _signature(mask)
    launch = _backward_launch(job, saved.shape, saved.get_device(), tensors, _signature(grad_sums))
    start(launch, saved, grad_y, grad_z, mask, grad_sums)
    return grad_z


def penalty(sums: Tensor, rules: Tensor, scale: float | Tensor) -> tuple[Tensor, Tensor, Tensor]:
    sums = sums.contiguous()
    value = sums.new_empty(())
    shortfall, gradient = torch.empty_like(value), torch.empty_like(sums)
    held = scale if isinstance(scale, Tensor) and scale.device == sums.device else None
    launch = penalty_launch(sums.get_device(), sums.dtype, rules.dtype, None if held is None else held.dtype)
    number = float(scale) if held is None else 1.0
    start(launch, sums, rules, held, value, shortfall, gradient, sums.shape[1], number)
    return value, shortfall, gradient


@functools.cache
def penalty_launch(device: int, *dtypes: torch.dtype | None) -> Launch:
    """The launch of the penalty kernel. `dtypes` only key the cache, as each set needs its own binary."""
    return Launch(kernel(penalty_from_sums, precise), 1, device, (1024,), 16, _MANY_REGISTERS)


def _sums(z: Tensor, mask: Tensor | None, job: Job, limit: float | None) -> tuple[Tensor | None, Tensor]:
    z = addressable(z, job.neuron_dim)
    y = None if job.activation is None else addressable(torch.empty_like(z), job.neuron_dim)
    mask = None if mask is None else _dense_mask(mask, z, job)
    tensors = _signature(z), _signature(y), _signature(mask)
    launch, partial_shape = _forward_launch(job, z.shape, z.get_device(), tensors, limit)
    partial = z.new_empty(*partial_shape, dtype=torch.float32 if limit is None else torch.float64)
    start(launch, z, y, mask, partial)
    return y, partial.sum((1, 3))


def _dense_mask(mask: Tensor, z: Tensor, job: Job) -> Tensor:
    """The kernels read one flag for each row with no check, and would run past the end of a shorter mask."""
    if mask.numel() * z.shape[job.neuron_dim] != z.numel():
        raise ValueError(
            f"The mask must have one boolean for each row of a tensor of shape {tuple(z.shape)}."
        )
    return mask.contiguous()


def _signature(tensor: Tensor | None) -> Any:
    return None if tensor is None else (tensor.dtype, tensor.stride(), tensor.data_ptr() % VECTOR_BYTES == 0)


@functools.lru_cache(maxsize=4096)
def _forward_launch(
    job: Job, shape: torch.Size, device: int, tensors: Sequence[_Signature], limit: float | None
) -> tuple[Launch, tuple[int, ...]]:
    """The launch, and the shape of its partial sums."""
    walk, arguments = _shared_arguments(job, shape, tensors)
    registers = _MANY_REGISTERS if walk.has_many_addresses else _FEW_REGISTERS
    splits, programs = walk.grid(_resident_programs(device, registers))
    # Statistics count the rows beyond `limit`, and the hardware's rough tanh would miscount those near it.
    primitives = _primitives(tensors[0][0], device) if limit is None else precise
    arguments += (float(limit or 0), limit is not None)
    launch = Launch(kernel(sums_forward, primitives), programs, device, arguments, _WARPS, registers)
    neurons = shape[job.neuron_dim]
    return launch, (3 if limit is None else 4, splits * walk.samples, neurons, walk.plane)


@functools.lru_cache(maxsize=4096)
def _backward_launch(
    job: Job, shape: torch.Size, device: int, tensors: Sequence[_Signature], grad_sums: _Signature
) -> Launch:
    walk, arguments = _shared_arguments(job, shape, tensors)
    registers = (
        _MOST_REGISTERS if walk.has_many_addresses and tensors[0][0].itemsize == 4 else _MANY_REGISTERS
    )
    _, programs = walk.grid(_resident_programs(device, registers))
    primitives = _primitives(tensors[0][0], device)
    arguments += (walk.plane, shape[job.neuron_dim], *grad_sums[1])
    return Launch(kernel(sums_backward, primitives), programs, device, arguments, _WARPS, registers)


def _shared_arguments(
    job: Job, shape: torch.Size, tensors: Sequence[_Signature]
) -> tuple[Walk, tuple[object, ...]]:
    """The walk, and the arguments that both kernels take after their tensors. The last tensor is the mask."""
    *tiled, mask = tensors
    dtypes, strides, aligned = zip(*(each or tiled[0] for each in tiled), strict=True)
    vector = VECTOR_BYTES // dtypes[0].itemsize if all(aligned) else 1
    walk = choose_walk(shape, strides, job.neuron_dim, vector, may_fold=mask is None)
    name, parameter = job.activation or ("none", 0.0)
    curve, gain, center = job.squash
    integers = *walk.sizes, walk.last_row, *(stride for each in walk.strides for stride in each)
    return walk, (*integers, float(gain), float(center), float(parameter), curve, name, walk.tile, *walk.runs)


def _primitives(dtype: torch.dtype, device: int) -> ModuleType:
    """The hardware's approximations are good enough for 16 bits, and exist from compute capability 7.5."""
    has_approximations = not INTERPRETED and not torch.version.hip
    is_quick = (
        dtype.itemsize == 2 and has_approximations and torch.cuda.get_device_capability(device) >= (7, 5)
    )
    return quick if is_quick else precise


def _resident_programs(device: int, registers: int) -> int:
    """How many programs the GPU can run at once, if each thread has so many registers."""
    processors = 1 if INTERPRETED else torch.cuda.get_device_properties(device).multi_processor_count
    return processors * (_REGISTERS_PER_SM // (registers * 32 * _WARPS))
