"""Which of a batch's masks applies to a layer, and what becomes of a layer that it does not fit."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ebr_lightning._core.masks import mask_fits, row_mask
from ebr_lightning.tracing.axes import width
from ebr_lightning.tracing.plan import Verdict
from ebr_lightning.tracing.taps import Tap

ROUTED = "its rows were picked by index, so the mask cannot be matched to them"
UNMATCHED = "the mask fits neither its rows nor its samples"


def mask_holder(source: Tap | None, host: Tap) -> Tap:
    """The tap whose `mask` applies to a layer."""
    return host if source is None or source.mask is None else source


def rows_of(z: Tensor, axes: tuple[int, ...], mask: Tensor | None) -> tuple[Tensor, int, Tensor | None]:
    """What the kernels take: `z` with one neuron axis, that axis, and the mask if it fits the rows."""
    if len(axes) > 1:
        z, axes = z.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes)), (-1,)
    neuron_dim = z.ndim + axes[0]
    return z, neuron_dim, None if mask is None else row_mask(mask, z, neuron_dim)


def mask_obstacles(calls: Sequence[tuple[Verdict, torch.Size]]) -> list[str | None]:
    """Why each of these layers, with this shape of input, must be left out. None if it need not be.

    A layer after pooling has one row a sample, and all of them count. It is an error if a mask does not fit a
    layer that has positions, or fits no layer at all.
    """
    obstacles: list[str | None] = []
    any_fits, error = False, None
    for verdict, shape in calls:
        mask, axes = mask_holder(verdict.source, verdict.site.host).mask, verdict.site.axes
        if mask is None or verdict.is_routed or isinstance(axes, str):
            obstacles.append(None if mask is None else ROUTED)
            continue
        rows = [size for dim, size in enumerate(shape, -len(shape)) if dim not in axes]
        fits = mask_fits(mask.shape, [*rows, width(shape, axes)], -1)
        any_fits |= fits
        if not fits:
            error = ValueError(
                f"The mask of shape {tuple(mask.shape)} does not fit {verdict.label}, of shape "
                f"{tuple(shape)} with neurons on axis {len(shape) + axes[-1]}. For masks that differ between "
                "layers, return a dict such as {'encoder.*': mask}."
            )
            if len(rows) > 1:
                raise error
        obstacles.append(None if fits or rows == list(mask.shape[:1]) else UNMATCHED)
    if error is not None and not any_fits:
        raise error
    return obstacles
