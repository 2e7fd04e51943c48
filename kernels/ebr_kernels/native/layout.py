"""Describes a strided tensor to the kernels as [outer, neurons, inner], in the order of memory."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ebr_kernels.plainness import is_plain


class Layout(NamedTuple):
    """`outer` counts the rows on the axes with a larger stride than the neurons', and `inner` the others."""

    outer: int
    neurons: int
    inner: int
    outer_stride: int
    neuron_stride: int
    row_order: tuple[int, ...]
    """The permutation that puts a mask's axes in the tensor's order of memory."""
    dense_strides: tuple[int, ...]
    """The strides of a tensor in the same order but without gaps, as PyTorch's activations would return."""


def walkable(tensor: Tensor, neuron_dim: int) -> tuple[Tensor, Layout]:
    """The tensor and its layout, or a dense copy if it has gaps that two strides cannot describe."""
    layout = layout_of(tensor.shape, tensor.stride(), neuron_dim)
    return (tensor, layout) if layout else walkable(tensor.clone(), neuron_dim)


def dense_like(tensor: Tensor, layout: Layout) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, layout.dense_strides)


def flat_mask(mask: Tensor, layout: Layout) -> Tensor:
    """The mask with its rows in the order that the kernels visit them: [outer, inner], without gaps."""
    if (
        not (mask.is_cpu and is_plain(mask))
        or mask.dtype != torch.bool
        or mask.numel() != layout.outer * layout.inner
    ):
        raise ValueError(
            f"The mask must be a plain CPU tensor of {layout.outer * layout.inner} booleans, one a row."
        )
    return mask.permute(layout.row_order).contiguous()


@functools.lru_cache(maxsize=4096)
def layout_of(shape: Sequence[int], strides: Sequence[int], neuron_dim: int) -> Layout | None:
    """None unless the innermost elements are adjacent, and one stride steps through all the outer rows."""
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    dense = [math.prod(shape[each] for each in order[order.index(dim) + 1 :]) for dim in range(len(shape))]
    at, neurons = order.index(neuron_dim), shape[neuron_dim]
    outer_dims, inner_dims = (
        [dim for dim in dims if shape[dim] != 1] for dims in (order[:at], order[at + 1 :])
    )
    outer, inner = (math.prod(shape[dim] for dim in dims) for dims in (outer_dims, inner_dims))
    line = inner_dims or [neuron_dim] * (neurons > 1)
    is_walkable = all(strides[dim] == dense[dim] for dim in line) and all(
        strides[a] == strides[b] * shape[b] for a, b in itertools.pairwise(outer_dims)
    )
    if not is_walkable and 0 not in shape:
        return None
    outer_stride = strides[outer_dims[-1]] if outer_dims else 0
    row_order = tuple(dim - (dim > neuron_dim) for dim in order if dim != neuron_dim)
    return Layout(outer, neurons, inner, outer_stride, strides[neuron_dim], row_order, tuple(dense))
