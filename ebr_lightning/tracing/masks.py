"""Which mask applies to a layer, and what becomes of a layer that it does not fit."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ebr_lightning._core.masks import mask_fits, row_mask
from ebr_lightning.tracing.axes import width
from ebr_lightning.tracing.plan import Verdict
from ebr_lightning.tracing.tape import Call
from ebr_lightning.tracing.taps import Tap

ROUTED = "its rows were picked by index, so the mask cannot be matched to them"
UNMATCHED = "the mask fits neither its rows nor its samples: see the `mask` option"

_KEY = "attention_mask"


def attention_mask_of(batch: Any) -> Tensor | None:
    """The default mask. The batch may hold it by key or attribute, or in a dict among its items."""
    # A list may be a long one of samples, and a named tuple has attributes.
    for item in (batch, *batch[:4]) if isinstance(batch, tuple | list) else (batch,):
        if isinstance(item, Tensor):
            continue
        mask = item.get(_KEY) if isinstance(item, Mapping) else getattr(item, _KEY, None)
        if isinstance(mask, Tensor) and mask.ndim == 2:
            return mask
    return None


def mask_in_call(tap: Tap, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    """The mask for all that runs inside a model of tokens, which may be one of several in a step."""
    assert tap.mask_position is not None
    mask = args[tap.mask_position] if len(args) > tap.mask_position else kwargs.get(_KEY)
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return mask
    # A decoder's tokens are not the encoder's, even where they are as many.
    return tap.tracer.mask if kwargs.get("encoder_hidden_states") is None else None


def mask_for(source: Tap | None, host: Tap) -> Tensor | None:
    """The mask of a layer that is running now."""
    if not host.tracer.masks_differ:
        return host.tracer.mask
    return host.own_mask if source is None or source.own_mask is None else source.own_mask


def mask_of(verdict: Verdict, call: Call) -> Tensor | None:
    """The mask of a layer that has run. Only the plan knows whose it is, where several layers meet."""
    host = verdict.site.host
    return mask_for(verdict.source, host) if host.tracer.masks_differ else call.mask


def rows_of(z: Tensor, axes: tuple[int, ...], mask: Tensor | None) -> tuple[Tensor, int, Tensor | None]:
    """What the kernels take: `z` with one neuron axis, that axis, and the mask if it fits the rows."""
    if len(axes) > 1:
        z, axes = z.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes)), (-1,)
    neuron_dim = z.ndim + axes[0]
    return z, neuron_dim, None if mask is None else row_mask(mask, z, neuron_dim)


def mask_obstacles(calls: Sequence[tuple[Verdict, Call]]) -> list[str | None]:
    """Why each of these calls must be left out. None if it need not be.

    A layer after pooling has one row a sample, and all of them count. So do an image's, under the default
    mask. A mask that the user gave is an error if it does not fit a layer that has positions, or fits none.
    """
    obstacles: list[str | None] = []
    any_fits, error = False, None
    for verdict, call in calls:
        mask, shape, axes = mask_of(verdict, call), call.shape, verdict.site.axes
        if mask is None or verdict.is_routed or isinstance(axes, str):
            obstacles.append(None if mask is None else ROUTED)
            continue
        rows = [size for dim, size in enumerate(shape, -len(shape)) if dim not in axes]
        fits = mask_fits(mask.shape, [*rows, width(shape, axes)], -1)
        any_fits |= fits
        if not (fits or verdict.site.host.tracer.follows_calls):
            error = ValueError(
                f"The mask of shape {tuple(mask.shape)} does not fit {verdict.label}, of shape "
                f"{tuple(shape)} with neurons on axis {len(shape) + axes[-1]}. For masks that differ between "
                "layers, return a dict such as {'encoder.*': mask}."
            )
            if len(rows) > 1:
                raise error
        obstacles.append(None if fits or len(rows) > 2 or rows == list(mask.shape[:1]) else UNMATCHED)
    if error is not None and not any_fits:
        raise error
    return obstacles
