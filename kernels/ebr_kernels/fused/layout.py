"""Describes strided tensors to the kernels as [outer, rows, columns], and picks the tile and the grid.

A column is a neuron, unless the tensor is folded. Folding reads a dense tensor as one wide matrix whose rows
hold whole samples, so that odd widths and small planes load as fast as any other. Column `c` then belongs to
neuron `c // plane % neurons`.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from torch import Tensor

MAX_ROWS = 2_000_000_000
"""The kernels count rows and columns in 32 bits, though their offsets into memory have 64."""

VECTOR_BYTES = 16
"""The widest load, and the alignment that it needs."""

_TILE_BYTES = 4096
_SCALAR_TILE = 1024

# Estimates of what a walk costs beyond its idle lanes: loading one element at a time, and writing and
# adding up each column's partial sums.
_SCALAR_COST = 1.15
_COLUMN_COST_IN_ROWS = 8

Triple = tuple[int, int, int]
Run = Literal["rows", "columns", "none"]
"""The axis along which a tensor's elements are adjacent in memory."""


class Tile(NamedTuple):
    """The block that a program handles at a time. Nothing else about a layout is compiled into a kernel."""

    rows: int
    columns: int
    row_vector: int
    """The elements in one load from a tensor that runs along rows. It divides the other strides too."""
    column_vector: int
    is_nested: bool = False
    """Whether there may be more than one outer index."""
    is_ragged: bool = False
    """Whether the last row may be short."""


class Walk(NamedTuple):
    """One way through tensors of one shape."""

    sizes: Triple
    strides: Sequence[Triple]
    runs: Sequence[Run]
    tile: Tile
    last_row: int
    """How many columns the last row has."""
    samples: int = 1
    """In a folded tensor: how many samples lie side by side in one row."""
    plane: int = 1
    """In a folded tensor: how many adjacent columns belong to one neuron."""

    @property
    def is_scalar(self) -> bool:
        return self.tile.row_vector == self.tile.column_vector == 1

    @property
    def has_many_addresses(self) -> bool:
        """Whether runs are so short that no two elements of a thread can share an address register."""
        return self.is_scalar and (self.tile.rows if self.runs[0] == "rows" else self.tile.columns) < 256

    def cost(self) -> float:
        """An estimate of the time that this walk takes, where 1 is the best possible."""
        outer, rows, columns = self.sizes
        lanes = _padding(rows, self.tile.rows) * _padding(columns, self.tile.columns)
        return lanes * (_SCALAR_COST if self.is_scalar else 1) * (1 + _COLUMN_COST_IN_ROWS / (outer * rows))

    def grid(self, programs: int) -> tuple[int, int]:
        """How many programs split each column's rows, and how many run in all. `programs` fit on the GPU."""
        outer, rows, columns = self.sizes
        column_tiles, blocks = _blocks(columns, self.tile.columns), outer * _blocks(rows, self.tile.rows)
        splits = min(programs // max(column_tiles, 1), blocks)
        if column_tiles > programs // 4:
            # One wave of programs would leave part of the GPU idle. So run up to eight waves, as long as
            # each program has enough rows to repay writing its partial sums.
            splits = max(splits, min(8 * programs // column_tiles, blocks // 32))
        return max(splits, 1), max(splits, 1) * column_tiles


def addressable(tensor: Tensor, neuron_dim: int) -> Tensor:
    """The tensor itself, unless its rows need more than two strides, as a spatial crop's do."""
    if tensor.is_contiguous() or _collapse(tensor.shape, tensor.stride(), neuron_dim):
        return tensor
    return tensor.contiguous()


def choose_walk(
    shape: Sequence[int], all_strides: Sequence[Sequence[int]], neuron_dim: int, vector: int, may_fold: bool
) -> Walk:
    """The cheapest walk through `addressable` tensors, whose addresses allow `vector` elements to a load."""
    outer, inner = (math.prod(shape[dim] for dim in dims) for dims in _row_dims(len(shape), neuron_dim))
    neurons = shape[neuron_dim]
    if max(outer * inner, neurons) > MAX_ROWS:
        raise ValueError(
            f"The Triton kernels take up to {MAX_ROWS:,} neurons and rows a call, not {tuple(shape)}. "
            "Split the batch."
        )
    strides = [found for each in all_strides if (found := _collapse(shape, each, neuron_dim))]
    if inner == 1:
        outer, inner, strides = 1, outer, [(0, o, n) for o, _, n in strides]
    elif all(o == inner * i for o, i, _ in strides):
        outer, inner, strides = 1, outer * inner, [(0, i, n) for _, i, n in strides]
    sizes = (outer, inner, neurons) if inner else (0, 1, neurons)  # The kernels divide by the rows.
    plain = _plain(sizes, strides, vector)
    if not may_fold or 0 in sizes:
        return plain
    if _all_match(sizes, strides, (inner * neurons, neurons, 1)):
        folded = _folded(outer * inner, neurons, 1, len(strides), vector)
    elif _all_match(sizes, strides, (inner * neurons, 1, inner)):
        folded = _folded(outer, neurons, inner, len(strides), vector)
    else:
        return plain
    return folded if folded.cost() < plain.cost() and folded.sizes[2] <= MAX_ROWS else plain


def _plain(sizes: Triple, strides: Sequence[Triple], vector: int) -> Walk:
    """The walk in which each column is one neuron."""
    outer, rows, columns = sizes
    runs: list[Run] = [
        "columns" if column == 1 and columns > 1 else "rows" if row == 1 else "none"
        for _, row, column in strides
    ]

    def vector_along(run: Run, size: int, other_axis: int) -> int:
        steps = [(each[0], each[other_axis]) for each, its in zip(strides, runs, strict=True) if its == run]
        return vector if steps and math.gcd(size, *itertools.chain(*steps)) % vector == 0 else 1

    row_vector, column_vector = vector_along("rows", rows, 2), vector_along("columns", columns, 1)
    is_scalar = any({"rows": row_vector, "columns": column_vector}.get(run, 1) == 1 for run in runs)
    elements = _SCALAR_TILE if is_scalar else _TILE_BYTES // VECTOR_BYTES * vector
    # Each shape of tile is compiled anew, so there are few, and the batch size never picks among them.
    if "rows" not in runs:
        tile_columns = _side(columns, (512, 128, 64, 32) if is_scalar else (128, 64, 32))
    elif "columns" not in runs:
        tile_columns = elements // _side(rows, (256, 64) if is_scalar else (128, 64))
    else:
        tile_columns = 32
    tile_columns = min(tile_columns, 1 << (columns - 1).bit_length())
    # Planes are nested even in a batch of one, which would otherwise compile another kernel.
    is_nested = outer > 1 or "rows" in runs
    tile = Tile(elements // tile_columns, tile_columns, row_vector, column_vector, is_nested)
    return Walk(sizes, strides, runs, tile, columns)


def _folded(samples: int, neurons: int, plane: int, tensors: int, vector: int) -> Walk:
    """The walk whose rows hold as many whole samples as it takes to fill the tiles and align the loads."""
    total, columns = samples * neurons * plane, neurons * plane
    if vector > 1 and total % vector == 0:
        elements, tile_columns = _TILE_BYTES // VECTOR_BYTES * vector, 128
    else:
        elements, tile_columns, vector = _SCALAR_TILE, 512, 1
    while columns % vector or _padding(columns, tile_columns) > 1.05:
        columns *= 2
    rows = _blocks(total, columns)
    tile = Tile(elements // tile_columns, tile_columns, 1, vector, is_ragged=columns > neurons * plane)
    last_row, samples = total - (rows - 1) * columns, columns // (neurons * plane)
    runs: list[Run] = ["columns"] * tensors
    return Walk((1, rows, columns), [(0, columns, 1)] * tensors, runs, tile, last_row, samples, plane)


def _side(size: int, choices: Sequence[int]) -> int:
    """The longest side of a tile that leaves few lanes idle."""
    return next((side for side in choices if _padding(size, side) <= 1.15), choices[-1])


def _all_match(sizes: Triple, strides: Sequence[Triple], wanted: Triple) -> bool:
    return all(each[axis] == wanted[axis] for each in strides for axis in range(3) if sizes[axis] > 1)


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def _padding(size: int, block: int) -> float:
    """The factor by which `size` grows when it is rounded up to whole blocks."""
    return _blocks(size, block) * block / max(size, 1)


def _row_dims(ndim: int, neuron_dim: int) -> tuple[range, range]:
    """The outer and the inner axes of the rows. If the neurons come last, the batch axis is the outer one."""
    if neuron_dim == ndim - 1:
        return range(1), range(1, neuron_dim)
    return range(neuron_dim), range(neuron_dim + 1, ndim)


@functools.lru_cache(maxsize=4096)
def _collapse(shape: Sequence[int], strides: Sequence[int], neuron_dim: int) -> Triple | None:
    """The outer, inner and neuron strides. None if the outer or the inner axes do not merge into one."""
    merged = []
    for dims in _row_dims(len(shape), neuron_dim):
        moving = [dim for dim in dims if shape[dim] > 1]
        if 0 not in shape and any(strides[a] != strides[b] * shape[b] for a, b in itertools.pairwise(moving)):
            return None
        merged.append(strides[moving[-1]] if moving else 0)
    return merged[0], merged[1], strides[neuron_dim]
