"""The pass over the batch, forward and backward, with the activation fused in unless it is "none"."""

import triton.language as tl

from ebr_kernels import maths
from ebr_kernels.fused.precise import at_least
from ebr_kernels.fused.tiles import counted_rows, locate, pointers, program_share


def sums_forward(
    z_ptr: tl.tensor, y_ptr: tl.tensor, mask_ptr: tl.tensor, partial_ptr: tl.tensor,
    outers: tl.int32, rows: tl.int32, columns: tl.int32, last_row: tl.int32,
    z_outer: tl.int64, z_row: tl.int64, z_column: tl.int64,
    y_outer: tl.int64, y_row: tl.int64, y_column: tl.int64,
    gain: tl.float32, center: tl.float32, parameter: tl.float32,
    CURVE: tl.constexpr, ACTIVATION: tl.constexpr,
    TILE: tl.constexpr, Z_RUN: tl.constexpr, Y_RUN: tl.constexpr,
    limit: tl.float32, STATISTICS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes y and the [3, splits, columns] partial sums. No atomics, so the result is deterministic.

    STATISTICS adds a fourth sum, which counts the evidence beyond `limit`.
    """
    split, splits, left = program_share(columns, TILE)
    column = left + tl.arange(0, TILE.columns)
    ROWS: tl.constexpr = TILE.rows
    COLUMNS: tl.constexpr = TILE.columns
    positive = tl.zeros((ROWS, COLUMNS), tl.float32)
    negative = tl.zeros((ROWS, COLUMNS), tl.float32)
    beyond = tl.zeros((ROWS, COLUMNS), tl.int32)
    counted = tl.zeros((ROWS, 1), tl.int32)

    # Loading one tile at a time would leave the program waiting on memory, so two more are prefetched.
    for block in tl.range(split, outers * tl.cdiv(rows, TILE.rows), splits, num_stages=3):
        corner, exists = locate(block, left, rows, columns, last_row, TILE)
        z_at = pointers(z_ptr, (z_outer, z_row, z_column), corner, Z_RUN, TILE)
        source = tl.load(z_at, exists, other=0.0).to(tl.float32)
        if ACTIVATION != "none":
            y = maths.activate(source, parameter, ACTIVATION)
            tl.store(pointers(y_ptr, (y_outer, y_row, y_column), corner, Y_RUN, TILE), y, exists)
            if ACTIVATION == "tanh" or ACTIVATION == "sigmoid":
                source = y
        evidence = maths.evidence_of(source, gain, center, CURVE, ACTIVATION)
        if mask_ptr is not None:
            counts = counted_rows(mask_ptr, corner, rows, TILE)
            evidence = tl.where(counts, evidence, 0.0)
            counted += counts
        elif CURVE == "clamp" or STATISTICS:
            # Elements past the end were loaded as 0, which is no evidence unless the curve is off centre.
            evidence = tl.where(exists, evidence, 0.0)
        positive += at_least(evidence, 0.0)
        negative += at_least(-evidence, 0.0)
        if STATISTICS:
            beyond += tl.abs(evidence) > limit

    if mask_ptr is not None:
        row_count = tl.sum(counted)
    else:
        # The first split reports all the rows. A column beyond the end of a short last row has one fewer.
        row_count = tl.where(split == 0, outers * rows - (column >= last_row).to(tl.int32), 0)
    out_ptr, is_column = partial_ptr + split.to(tl.int64) * columns + column, column < columns
    step = splits.to(tl.int64) * columns
    tl.store(out_ptr, tl.sum(positive, 0), is_column)
    tl.store(out_ptr + step, tl.sum(negative, 0), is_column)
    tl.store(out_ptr + 2 * step, row_count, is_column)
    if STATISTICS:
        tl.store(out_ptr + 3 * step, tl.sum(beyond, 0), is_column)


def sums_backward(
    saved_ptr: tl.tensor, dy_ptr: tl.tensor, dz_ptr: tl.tensor, mask_ptr: tl.tensor, dsums_ptr: tl.tensor,
    outers: tl.int32, rows: tl.int32, columns: tl.int32, last_row: tl.int32,
    saved_outer: tl.int64, saved_row: tl.int64, saved_column: tl.int64,
    dy_outer: tl.int64, dy_row: tl.int64, dy_column: tl.int64,
    dz_outer: tl.int64, dz_row: tl.int64, dz_column: tl.int64,
    gain: tl.float32, center: tl.float32, parameter: tl.float32,
    CURVE: tl.constexpr, ACTIVATION: tl.constexpr,
    TILE: tl.constexpr, SAVED_RUN: tl.constexpr, DY_RUN: tl.constexpr, DZ_RUN: tl.constexpr,
    plane: tl.int32, neurons: tl.int32, dsums_row: tl.int64, dsums_neuron: tl.int64,
) -> None:  # fmt: skip
    """Writes dz: the activation's gradient, plus the penalty's, plus revival."""
    split, splits, left = program_share(columns, TILE)
    column = left + tl.arange(0, TILE.columns)
    # Several columns of a folded tensor belong to one neuron, and read the same gradient of the sums.
    dsums_ptr += column // plane % neurons * dsums_neuron
    if_positive = gain * tl.load(dsums_ptr)[None, :]
    if_negative = -gain * tl.load(dsums_ptr + dsums_row)[None, :]
    push = tl.load(dsums_ptr + 2 * dsums_row)[None, :]

    for block in range(split, outers * tl.cdiv(rows, TILE.rows), splits):
        corner, exists = locate(block, left, rows, columns, last_row, TILE)
        saved_at = pointers(saved_ptr, (saved_outer, saved_row, saved_column), corner, SAVED_RUN, TILE)
        saved = tl.load(saved_at, exists).to(tl.float32)
        evidence = maths.evidence_of(saved, gain, center, CURVE, ACTIVATION)
        dz = maths.row_gradient(evidence, if_positive, if_negative, push, CURVE)
        if mask_ptr is not None:
            dz = tl.where(counted_rows(mask_ptr, corner, rows, TILE), dz, 0.0)
        if ACTIVATION != "none":
            dy_at = pointers(dy_ptr, (dy_outer, dy_row, dy_column), corner, DY_RUN, TILE)
            dy = tl.load(dy_at, exists).to(tl.float32)
            dz += maths.through_activation(dy, saved, parameter, ACTIVATION)
        tl.store(pointers(dz_ptr, (dz_outer, dz_row, dz_column), corner, DZ_RUN, TILE), dz, exists)
