"""The pass over the batch, forward and backward, with the activation fused in unless it is "none"."""

import triton.language as tl

from ebr_kernels.fused.curves import activate, evidence_of, maths, positive_part
from ebr_kernels.fused.tiles import kernel, offsets, program_share, row_block


@kernel
def sums_forward(
    z_ptr: tl.tensor, y_ptr: tl.tensor, mask_ptr: tl.tensor, partial_ptr: tl.tensor,
    rows: tl.int32, inner: tl.int32, neurons: tl.int32,
    z_outer: tl.int64, z_neuron: tl.int64, z_inner: tl.int64,
    y_outer: tl.int64, y_neuron: tl.int64, y_inner: tl.int64,
    gain: tl.float32, center: tl.float32, negative_slope: tl.float32,
    CURVE: tl.constexpr, ACTIVATION: tl.constexpr, HARDWARE_TANH: tl.constexpr,
    LAYOUT: tl.constexpr, ALIGN: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_NEURONS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes y and the [splits, 3, neurons] partial sums. No atomics, so the result is deterministic."""
    split, splits, neuron, neuron_exists = program_share(neurons, LAYOUT, ALIGN, BLOCK_NEURONS)
    positive = tl.zeros((BLOCK_ROWS, BLOCK_NEURONS), tl.float32)
    negative = tl.zeros((BLOCK_ROWS, BLOCK_NEURONS), tl.float32)
    counted = tl.zeros((BLOCK_ROWS,), tl.int32)

    # One tile a program is too few bytes in flight to hide the memory's latency, so two more are prefetched.
    for block in tl.range(split, tl.cdiv(rows, BLOCK_ROWS), splits, num_stages=3):
        row, row_exists, row_counts = row_block(block, rows, mask_ptr, LAYOUT, ALIGN, BLOCK_ROWS)
        exists = row_exists[:, None] & neuron_exists[None, :]
        z_at = offsets(row, neuron, inner, z_outer, z_neuron, z_inner, LAYOUT, ALIGN)
        source = tl.load(z_ptr + z_at, exists, other=0.0).to(tl.float32)
        if ACTIVATION != "none":
            y = activate(source, negative_slope, ACTIVATION, HARDWARE_TANH)
            y_at = offsets(row, neuron, inner, y_outer, y_neuron, y_inner, LAYOUT, ALIGN)
            tl.store(y_ptr + y_at, y, exists)
            if ACTIVATION == "tanh" or ACTIVATION == "sigmoid":
                source = y
        evidence = evidence_of(source, gain, center, CURVE, ACTIVATION, HARDWARE_TANH)
        # Rows past the end were loaded as 0, which is no evidence unless the curve is off centre.
        if mask_ptr is not None or CURVE == "clamp":
            evidence = tl.where(row_counts[:, None], evidence, 0.0)
        positive += positive_part(evidence)
        negative += positive_part(-evidence)
        if mask_ptr is not None:
            counted += row_counts

    row_count = tl.sum(counted) if mask_ptr is not None else tl.where(split == 0, rows, 0)
    out_ptr = partial_ptr + split.to(tl.int64) * 3 * neurons + neuron
    tl.store(out_ptr, tl.sum(positive, 0), neuron_exists)
    tl.store(out_ptr + neurons, tl.sum(negative, 0), neuron_exists)
    tl.store(out_ptr + neurons + neurons, row_count.to(tl.float32), neuron_exists)


@kernel
def sums_backward(
    saved_ptr: tl.tensor, dy_ptr: tl.tensor, dz_ptr: tl.tensor, mask_ptr: tl.tensor, dsums_ptr: tl.tensor,
    dsums_row: tl.int64, dsums_neuron: tl.int64,
    rows: tl.int32, inner: tl.int32, neurons: tl.int32,
    saved_outer: tl.int64, saved_neuron: tl.int64, saved_inner: tl.int64,
    dy_outer: tl.int64, dy_neuron: tl.int64, dy_inner: tl.int64,
    dz_outer: tl.int64, dz_neuron: tl.int64, dz_inner: tl.int64,
    gain: tl.float32, center: tl.float32, negative_slope: tl.float32,
    CURVE: tl.constexpr, ACTIVATION: tl.constexpr, HARDWARE_TANH: tl.constexpr,
    LAYOUT: tl.constexpr, ALIGN: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_NEURONS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dz: the activation's gradient, plus the penalty's, plus revival."""
    split, splits, neuron, neuron_exists = program_share(neurons, LAYOUT, ALIGN, BLOCK_NEURONS)
    dsums_ptr += neuron * dsums_neuron
    if_positive = gain * tl.load(dsums_ptr, neuron_exists, other=0.0)[None, :]
    if_negative = -gain * tl.load(dsums_ptr + dsums_row, neuron_exists, other=0.0)[None, :]
    push = tl.load(dsums_ptr + 2 * dsums_row, neuron_exists, other=0.0)[None, :]

    for block in range(split, tl.cdiv(rows, BLOCK_ROWS), splits):
        row, row_exists, row_counts = row_block(block, rows, mask_ptr, LAYOUT, ALIGN, BLOCK_ROWS)
        exists = row_exists[:, None] & neuron_exists[None, :]
        saved_at = offsets(row, neuron, inner, saved_outer, saved_neuron, saved_inner, LAYOUT, ALIGN)
        saved = tl.load(saved_ptr + saved_at, exists, other=0.0).to(tl.float32)
        evidence = evidence_of(saved, gain, center, CURVE, ACTIVATION, HARDWARE_TANH)
        dz = maths.row_gradient(evidence, if_positive, if_negative, push, CURVE)
        if mask_ptr is not None:
            dz = tl.where(row_counts[:, None], dz, 0.0)
        if ACTIVATION != "none":
            dy_at = offsets(row, neuron, inner, dy_outer, dy_neuron, dy_inner, LAYOUT, ALIGN)
            dy = tl.load(dy_ptr + dy_at, exists, other=0.0).to(tl.float32)
            dz += maths.through_activation(dy, saved, negative_slope, ACTIVATION)
        dz_at = offsets(row, neuron, inner, dz_outer, dz_neuron, dz_inner, LAYOUT, ALIGN)
        tl.store(dz_ptr + dz_at, dz, exists)
