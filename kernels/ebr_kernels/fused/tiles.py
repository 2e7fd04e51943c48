"""Tile addressing for every kernel that walks a tensor. `layout` computes the arguments.

A program owns BLOCK_NEURONS neurons and every `splits`-th block of rows. LAYOUT names the unit stride:

    rows          neurons; a row is `row * outer_stride`      [B, N], [B, T, N], channels-last
    nested_rows   neurons; a row needs both row strides       a slice of [B, T, N]
    planes        the inner axis                              NCHW
    strided       none, or not the same for every tensor      an expanded gradient

The size of the unit-stride axis and all other strides are multiples of ALIGN.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit` that never specializes on an integer's value, so a new shape compiles nothing."""
    parameters = inspect.signature(function).parameters.values()
    integers = [p.name for p in parameters if p.annotation is tl.int32 or p.annotation is tl.int64]
    return triton.jit(function, do_not_specialize=integers)


@triton.jit
def assume_multiple(value: tl.tensor, OF: tl.constexpr) -> tl.tensor:
    # Proves the alignment to the compiler, which then emits wide loads.
    return value // OF * OF


@triton.jit
def program_share(
    neurons: tl.tensor, LAYOUT: tl.constexpr, ALIGN: tl.constexpr, BLOCK_NEURONS: tl.constexpr
) -> tuple:
    """This program's split, the number of splits, its neurons, and which of those exist."""
    if LAYOUT != "planes":
        neurons = assume_multiple(neurons, ALIGN)
    # The grid is one-dimensional: the other axes stop at 65,535 programs.
    tiles = tl.cdiv(neurons, BLOCK_NEURONS)
    neuron = tl.program_id(0) % tiles * BLOCK_NEURONS + tl.arange(0, BLOCK_NEURONS)
    return tl.program_id(0) // tiles, tl.num_programs(0) // tiles, neuron, neuron < neurons


@triton.jit
def row_block(
    start: tl.tensor,
    rows: tl.tensor,
    mask_ptr: tl.tensor,
    LAYOUT: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> tuple:
    """A block's rows, which of them exist, and which of them count as evidence."""
    if LAYOUT == "planes":
        rows = assume_multiple(rows, ALIGN)
    row = start * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    exists = row < rows
    counts = exists
    if mask_ptr is not None:
        counts = tl.load(mask_ptr + row, exists, other=0) != 0
    return row, exists, counts


@triton.jit
def offsets(
    row: tl.tensor,
    neuron: tl.tensor,
    inner: tl.tensor,
    outer_stride: tl.tensor,
    neuron_stride: tl.tensor,
    inner_stride: tl.tensor,
    LAYOUT: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """64-bit element offsets, as [rows, neurons]."""
    outer_stride = assume_multiple(outer_stride.to(tl.int64), ALIGN)
    if LAYOUT == "rows":
        row_offset = row * outer_stride
    elif LAYOUT == "planes":
        inner = assume_multiple(inner, ALIGN)
        row_offset = row // inner * outer_stride + row % inner
    else:
        row_offset = row // inner * outer_stride + row % inner * assume_multiple(
            inner_stride.to(tl.int64), ALIGN
        )
    if LAYOUT == "planes" or LAYOUT == "strided":
        neuron = neuron * assume_multiple(neuron_stride.to(tl.int64), ALIGN)
    return row_offset[:, None] + neuron[None, :]
