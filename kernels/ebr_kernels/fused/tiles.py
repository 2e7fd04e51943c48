"""Tile addressing for the kernels that walk a tensor. `layout` computes the arguments.

A program owns a tile's width of columns, and every `splits`-th block of rows. A block lies within one outer
index, so finding it takes one division, and no element needs its own.
"""

import triton
import triton.language as tl


@triton.jit
def assume_multiple(value: tl.tensor, OF: tl.constexpr) -> tl.tensor:
    # `value` is a multiple already. Rounding it proves that to the compiler, which then emits wide loads.
    return value // OF * OF


@triton.jit
def program_share(columns: tl.tensor, TILE: tl.constexpr) -> tuple:
    """This program's split, the number of splits, and its first column."""
    # The grid is one-dimensional: the other axes stop at 65,535 programs.
    tiles = tl.cdiv(columns, TILE.columns)
    return tl.program_id(0) // tiles, tl.num_programs(0) // tiles, tl.program_id(0) % tiles * TILE.columns


@triton.jit
def locate(
    block: tl.tensor, left: tl.tensor, rows: tl.tensor, columns: tl.tensor, last_row: tl.tensor,
    TILE: tl.constexpr,
) -> tuple:  # fmt: skip
    """A block's corner, as its outer index, top row and left column, and which of its elements exist."""
    outer = 0
    if TILE.is_nested:
        blocks = tl.cdiv(rows, TILE.rows)
        outer = (tl.cast(block, tl.uint32) // blocks.to(tl.uint32)).to(tl.int32)
        block -= outer * blocks
    top = block * TILE.rows
    row, column = tl.arange(0, TILE.rows)[:, None], left + tl.arange(0, TILE.columns)[None, :]
    height = assume_multiple(rows, TILE.row_vector) - top
    exists = (row < height) & (column < assume_multiple(columns, TILE.column_vector))
    if TILE.is_ragged:
        exists &= (row < height - 1) | (column < assume_multiple(last_row, TILE.column_vector))
    return (outer, top, left), exists


@triton.jit
def pointers(
    base: tl.tensor, strides: tl.tuple, corner: tl.tuple, RUN: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The addresses of a block, from 64-bit offsets."""
    VECTOR: tl.constexpr = TILE.row_vector if RUN == "rows" else TILE.column_vector if RUN == "columns" else 1
    outer_stride = assume_multiple(strides[0].to(tl.int64), VECTOR)
    row_stride = 1 if RUN == "rows" else assume_multiple(strides[1].to(tl.int64), VECTOR)
    column_stride = 1 if RUN == "columns" else assume_multiple(strides[2].to(tl.int64), VECTOR)
    outer, top, left = corner
    base += left * column_stride + outer * outer_stride + top * row_stride
    down = tl.arange(0, TILE.rows)[:, None] * row_stride
    across = tl.arange(0, TILE.columns)[None, :] * column_stride
    # The axis of adjacent elements is added last, so that its offsets become constants in the instructions.
    return base + across + down if RUN == "rows" else base + down + across


@triton.jit
def counted_rows(mask_ptr: tl.tensor, corner: tl.tuple, rows: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Which of a block's rows the mask keeps, as [rows, 1]."""
    outer, top, _ = corner
    row, rows = tl.arange(0, TILE.rows)[:, None], assume_multiple(rows, TILE.row_vector)
    return tl.load(mask_ptr + (outer * rows + top) + row, row < rows - top, other=0) != 0
