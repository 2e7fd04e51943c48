"""Fits a user's mask to the rows of a tensor."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def mask_fits(mask: Sequence[int], rows: list[int]) -> bool:
    """Whether a mask has the shape of the rows, of their leading axes, or of rows that were flattened."""
    return list(mask) == rows[: len(mask)] or rows == [math.prod(mask)]


def row_mask(mask: Tensor, z: Tensor, neuron_dim: int) -> Tensor | None:
    """`mask` as booleans in the shape of the rows of `z`, or None if it does not fit them."""
    rows = [size for dim, size in enumerate(z.shape) if dim != neuron_dim % z.ndim]
    if not mask_fits(mask.shape, rows):
        return None
    # Backward reads the mask again, and by then the user may have filled theirs with the next batch's.
    mask = mask.to(z.device, torch.bool, copy=True)
    if mask.ndim > len(rows):
        return mask.reshape(rows)
    return mask.reshape([*mask.shape, *[1] * (len(rows) - mask.ndim)]).expand(rows)
