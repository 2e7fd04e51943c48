"""Fits a user's mask to the rows of a tensor."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def mask_fits(mask: Sequence[int], z: Sequence[int], neuron_dim: int) -> bool:
    """Whether a mask has the shape of the rows, of their leading axes, or of rows that were flattened."""
    rows = _row_shape(z, neuron_dim)
    return list(mask) == rows[: len(mask)] or rows == [math.prod(mask)]


def row_mask(mask: Tensor, z: Tensor, neuron_dim: int) -> Tensor | None:
    """`mask` as booleans in the shape of the rows of `z`, or None if it does not fit them."""
    if not mask_fits(mask.shape, z.shape, neuron_dim):
        return None
    # Backward reads the mask again, and by then the user may have filled theirs with the next batch's.
    rows, mask = _row_shape(z.shape, neuron_dim), mask.to(z.device, torch.bool, copy=True)
    if mask.ndim > len(rows):
        return mask.reshape(rows)
    return mask.reshape([*mask.shape, *[1] * (len(rows) - mask.ndim)]).expand(rows)


def _row_shape(shape: Sequence[int], neuron_dim: int) -> list[int]:
    return [size for dim, size in enumerate(shape) if dim != neuron_dim % len(shape)]
