"""Describes any strided tensor to the kernels as [outer, neuron, inner], and picks the tile and the grid."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_ROWS = 2_000_000_000
"""Row indices are 32-bit, as dividing them is then cheap. Offsets are 64-bit."""

MAX_REGISTERS = 96
"""Per thread. It lets five programs of four warps share a multiprocessor, which the grid counts on."""

_PROGRAMS_PER_SM = 5
_TILE_BYTES = 4096

Strides = tuple[int, int, int]


class Plan(NamedTuple):
    """How to launch a kernel over tensors of one shape."""

    splits: int
    """How many programs share a neuron's rows."""
    grid: tuple[int]
    arguments: tuple[int, ...]
    """Rows, inner size and neurons, then each tensor's outer, neuron and inner stride."""
    constants: dict[str, Any]


def addressable(tensor: Tensor, neuron_dim: int) -> Tensor:
    """The tensor itself, unless its rows need more than two strides, as a spatial crop's do."""
    return tensor if _collapse(tensor.shape, tensor.stride(), neuron_dim) else tensor.contiguous()


def plan_for(neuron_dim: int, *tensors: Tensor) -> Plan:
    """The plan for `addressable` tensors of one shape."""
    strides = tuple(tensor.stride() for tensor in tensors)
    return _plan(tensors[0].shape, strides, neuron_dim, tensors[0].element_size(), tensors[0].get_device())


@functools.lru_cache(maxsize=4096)
def _plan(
    shape: torch.Size, all_strides: tuple[tuple[int, ...], ...], neuron_dim: int, itemsize: int, device: int
) -> Plan:
    outer, inner = (math.prod(shape[dim] for dim in dims) for dims in _row_dims(len(shape), neuron_dim))
    rows, neurons = outer * inner, shape[neuron_dim]
    if rows > MAX_ROWS:
        raise ValueError(
            f"The Triton kernels take up to {MAX_ROWS:,} rows a call, not {rows:,}. Split the batch."
        )
    strides = [found for each in all_strides if (found := _collapse(shape, each, neuron_dim))]

    # Nothing that is compiled in may depend on the batch size or on a sequence length.
    if neurons == 1 or all(neuron == 1 for _, neuron, _ in strides):
        flat = inner == 1 or outer == 1 or all(o == inner * i for o, _, i in strides)
        if flat:
            strides = [(o if inner == 1 else i, n, 0) for o, n, i in strides]
        layout = "rows" if flat else "nested_rows"
        align = math.gcd(8, neurons, *(stride for o, _, i in strides for stride in (o, i)))
        block_neurons = min(1 << (neurons - 1).bit_length(), 64)
    elif all(i == 1 for _, _, i in strides):
        layout = "planes"
        is_sequence = len(shape) == 3
        align = (
            1 if is_sequence else math.gcd(8, inner, *(stride for o, n, _ in strides for stride in (o, n)))
        )
        block_neurons = 8 if align == 1 else 2
    else:
        layout, align, block_neurons = "strided", 1, 32

    # Unaligned elements each need an address of their own, and so more registers.
    block_rows = (_TILE_BYTES // itemsize if align >= 4 else 512) // block_neurons
    neuron_tiles = -(-neurons // block_neurons)
    programs = _resident_programs(device)
    if neuron_tiles > programs // 4:
        programs *= 8  # one wave would fill the GPU unevenly, so run many short ones
    splits = max(min(programs // neuron_tiles, -(-rows // block_rows)), 1)
    arguments = (rows, max(inner, 1), neurons, *(stride for each in strides for stride in each))
    constants = {"LAYOUT": layout, "ALIGN": align, "BLOCK_ROWS": block_rows, "BLOCK_NEURONS": block_neurons}
    return Plan(splits, (splits * neuron_tiles,), arguments, constants)


def _resident_programs(device: int) -> int:
    processors = torch.cuda.get_device_properties(device).multi_processor_count if device >= 0 else 1
    return processors * _PROGRAMS_PER_SM


def _row_dims(ndim: int, neuron_dim: int) -> tuple[range, range]:
    if neuron_dim == ndim - 1:
        return range(1), range(1, neuron_dim)
    return range(neuron_dim), range(neuron_dim + 1, ndim)


@functools.lru_cache(maxsize=4096)
def _collapse(shape: Sequence[int], strides: Sequence[int], neuron_dim: int) -> Strides | None:
    merged = []
    for dims in _row_dims(len(shape), neuron_dim):
        moving = [dim for dim in dims if shape[dim] > 1]
        if 0 not in shape and any(strides[a] != strides[b] * shape[b] for a, b in itertools.pairwise(moving)):
            return None
        merged.append(strides[moving[-1]] if moving else 0)
    return merged[0], strides[neuron_dim], merged[1]
