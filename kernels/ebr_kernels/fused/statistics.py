"""The kernel behind `ebr_kernels.statistics`, and its launcher."""

import math

import torch
import triton.language as tl
from torch import Tensor

from ebr_kernels.fused import launch
from ebr_kernels.fused.curves import evidence_of, positive_part
from ebr_kernels.fused.layout import addressable, plan_for
from ebr_kernels.fused.tiles import kernel, offsets, program_share, row_block
from ebr_kernels.spec import Job


def statistics(x: Tensor, mask: Tensor | None, job: Job, limit: float | None) -> Tensor:
    x = addressable(x, job.neuron_dim)
    plan = plan_for(job.neuron_dim, x)
    partial = x.new_empty((plan.splits, 4, x.shape[job.neuron_dim]), dtype=torch.float64)
    curve, gain, center = job.squash
    scalars = float(gain), float(center), math.inf if limit is None else float(limit)
    arguments = (launch._flat(mask), partial, *plan.arguments, *scalars)
    launch.start(statistics_forward, plan.grid, x, *arguments, CURVE=curve, **plan.constants)
    return partial.sum(0)


@kernel
def statistics_forward(
    x_ptr: tl.tensor, mask_ptr: tl.tensor, partial_ptr: tl.tensor,
    rows: tl.int32, inner: tl.int32, neurons: tl.int32,
    x_outer: tl.int64, x_neuron: tl.int64, x_inner: tl.int64,
    gain: tl.float32, center: tl.float32, limit: tl.float32,
    CURVE: tl.constexpr,
    LAYOUT: tl.constexpr, ALIGN: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_NEURONS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the [splits, 4, neurons] partial statistics. No atomics, so the result is deterministic."""
    split, splits, neuron, neuron_exists = program_share(neurons, LAYOUT, ALIGN, BLOCK_NEURONS)
    positive = tl.zeros((BLOCK_ROWS, BLOCK_NEURONS), tl.float32)
    negative = tl.zeros((BLOCK_ROWS, BLOCK_NEURONS), tl.float32)
    beyond = tl.zeros((BLOCK_ROWS, BLOCK_NEURONS), tl.int32)
    counted = tl.zeros((BLOCK_ROWS,), tl.int32)

    for block in tl.range(split, tl.cdiv(rows, BLOCK_ROWS), splits, num_stages=3):
        row, row_exists, row_counts = row_block(block, rows, mask_ptr, LAYOUT, ALIGN, BLOCK_ROWS)
        x_at = offsets(row, neuron, inner, x_outer, x_neuron, x_inner, LAYOUT, ALIGN)
        x = tl.load(x_ptr + x_at, row_exists[:, None] & neuron_exists[None, :], other=0.0).to(tl.float32)
        # Never the hardware tanh: its error would move rows across `limit`.
        evidence = tl.where(row_counts[:, None], evidence_of(x, gain, center, CURVE, "none", False), 0.0)
        positive += positive_part(evidence)
        negative += positive_part(-evidence)
        beyond += tl.abs(evidence) > limit
        if mask_ptr is not None:
            counted += row_counts

    row_count = tl.sum(counted) if mask_ptr is not None else tl.where(split == 0, rows, 0)
    stride = neurons.to(tl.int64)
    out_ptr = partial_ptr + split * 4 * stride + neuron
    tl.store(out_ptr, tl.sum(positive, 0).to(tl.float64), neuron_exists)
    tl.store(out_ptr + stride, tl.sum(negative, 0).to(tl.float64), neuron_exists)
    tl.store(out_ptr + 2 * stride, row_count.to(tl.float64), neuron_exists)
    tl.store(out_ptr + 3 * stride, tl.sum(beyond, 0).to(tl.float64), neuron_exists)
