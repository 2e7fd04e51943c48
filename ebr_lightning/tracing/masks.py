"""Which mask applies to a layer, and what becomes of a layer that it does not fit."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Size, Tensor, nn

from ebr_lightning._core.masks import mask_fits, row_mask
from ebr_lightning.tracing.plan import Verdict
from ebr_lightning.tracing.tape import Call, Op, Site
from ebr_lightning.tracing.taps import Tap

ROUTED = "its rows were picked by index, so the mask cannot be matched to them"
REORDERED = "its rows were reordered, so the attention_mask cannot be matched to them: give `mask`"
UNMATCHED = "the mask fits neither its rows nor its samples"
UNMASKED = "all rows count, as the mask does not fit them"

Mask = TypeVar("Mask", bound=Any)

_NO_LABEL = -100  # what PyTorch's losses ignore, and so what targets are padded with


class MasksByTap(dict[Tap, Tensor | None]):
    """Takes the place of the one mask for all layers, if the `mask` option has given a dict."""

    shape: Hashable
    """Equal for dicts with the same keys and shapes."""


def attention_mask_of(batch: Any) -> Tensor | None:
    """The default mask."""
    mask = _find(batch, "attention_mask")
    return None if mask is None else _real_positions(mask)


def decoder_mask_of(batch: Any) -> Tensor | None:
    """For a decoder that is not given a mask."""
    if (mask := _find(batch, "decoder_attention_mask")) is not None:
        return _real_positions(mask)
    labels = _find(batch, "labels")
    return None if labels is None else labels != _NO_LABEL


def masked_tensors(batch: Any, mask: Tensor) -> list[Tensor]:
    """Those in the batch that have the mask's rows."""
    holders = [item.values() if isinstance(item, Mapping) else [item] for item in _items(batch)]
    tensors = [each for values in holders for each in values if isinstance(each, Tensor) and each is not mask]
    return [each for each in tensors if not each.is_nested and each.shape[: mask.ndim] == mask.shape]


def mask_in_call(tap: Tap, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    """The mask for all that runs inside a model of tokens or images, or a decoder. There may be several."""
    if not any(tap.mask_inputs or ()):
        return None
    mask, memory = (each and each.given(args, kwargs) for each in tap.mask_inputs or ())
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return _real_positions(mask)
    # A decoder's tokens are not the encoder's, even where they are as many.
    return tap.tracer.decoder_mask if isinstance(memory, Tensor) else tap.tracer.mask


def as_taken(mask: Mask, mask_shape: Sequence[int], tap: Tap, site: Site, shape: Size) -> Mask | None:
    """The mask for all layers, as a layer of this shape takes it. `mask` may be a node of a graph."""
    if not tap.tracer.follows_calls or isinstance(site.axes, str):
        return mask
    if site.axes[-1] < -2:  # The default mask is about tokens, and an image's height matches it by chance.
        return None
    samples, tokens = mask_shape
    if shape[0] != tokens or _rows(shape, site.axes)[:2] != [tokens, samples]:
        return mask
    # The rows may be sequence-first. With as many tokens as samples, only the module or earlier batches tell.
    known = site.host.sequence_first_widths
    if samples != tokens or any(_takes_sequence_first(module) for _, module in site.host.lineages[0][-2:]):
        known.add(site.width)
    return mask.t() if site.width in known else mask


def mask_for(watcher: Any, source: Tap | None, site: Site, shape: Size) -> Tensor | None:
    """The mask of a layer that is running now."""
    return _taken_from(watcher.mask, (source or site.host,), site, shape)


def mask_of(verdict: Verdict, call: Call) -> Tensor | None:
    """The mask of a layer that has run. Only the plan knows whose it is, where several layers meet."""
    return _taken_from(call.mask, verdict.sources, verdict.site, call.shape)


def _taken_from(masks: Any, sources: Sequence[Tap], site: Site, shape: Size) -> Tensor | None:
    if type(masks) is MasksByTap:
        found = map(masks.get, (*reversed(sources), site.host))
        return next((mask for mask in found if mask is not None), None)
    return None if masks is None else as_taken(masks, masks.shape, site.host, site, shape)


def rows_of(z: Tensor, axes: tuple[int, ...], mask: Tensor | None) -> tuple[Tensor, int, Tensor | None]:
    """What the kernels take: `z` with one neuron axis, that axis, and the mask if it fits the rows."""
    if len(axes) > 1:
        z, axes = z.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes)), (-1,)
    neuron_dim = z.ndim + axes[0]
    return z, neuron_dim, None if mask is None else row_mask(mask, z, neuron_dim)


def why_misplaced(verdict: Verdict, call: Call) -> str | None:
    """Why the layer's mask would pick the wrong rows even if it has their shape, or None."""
    mask, site, moves = mask_of(verdict, call), verdict.site, verdict.row_moves
    if mask is None or isinstance(site.axes, str):
        return None
    if Op.ROUTE in moves:
        return ROUTED
    rows = _rows(call.shape, site.axes)
    is_reordered = Op.FLIP in moves or Op.SHUFFLE in moves or (Op.SWAP in moves and len(rows) == 1)
    # Whoever gives a `mask` gives it in the order of the rows, so only the default one can be wrong.
    is_applied = site.host.tracer.follows_calls and mask_fits(mask.shape, rows)
    return REORDERED if is_reordered and is_applied else None


def mask_obstacles(calls: Sequence[tuple[Verdict, Call]]) -> list[str | None]:
    """For each of these calls: why it must be left out, `UNMASKED` if users should know that, or None.

    A layer after pooling has one row a sample, and all of them count. So they do in a layer that runs once
    for each token, which therefore counts padding. A mask that the user gave is an error if it does not
    fit a layer that has positions, or fits no layer at all.
    """
    obstacles: list[str | None] = []
    any_fits, error = False, None
    runs = Counter((verdict.label, id(call.mask)) for verdict, call in calls)
    for verdict, call in calls:
        mask, shape, axes = mask_of(verdict, call), call.shape, verdict.site.axes
        if (why := why_misplaced(verdict, call)) or mask is None or isinstance(axes, str):
            obstacles.append(why)
            continue
        rows = _rows(shape, axes)
        fits = mask_fits(mask.shape, rows)
        any_fits |= fits
        is_default = verdict.site.host.tracer.follows_calls
        if not (fits or is_default):
            error = ValueError(
                f"The mask of shape {tuple(mask.shape)} does not fit {verdict.label}, of shape "
                f"{tuple(shape)} with neurons on axis {len(shape) + axes[-1]}. For masks that differ between "
                "layers, return a dict such as {'encoder.*': mask}."
            )
            if len(rows) > 1:
                raise error
        if rows == list(mask.shape[:1]) and not fits:
            runs_for_each_token = runs[verdict.label, id(call.mask)] >= max(mask.shape[-1] - 1, 2)
            obstacles.append(UNMASKED if runs_for_each_token else None)
        else:
            obstacles.append(None if fits else UNMASKED if is_default else UNMATCHED)
    if error is not None and not any_fits:
        raise error
    return obstacles


def _real_positions(attention_mask: Tensor) -> Tensor:
    """A mask of floats may be additive: 0 at real positions, and negative at padding."""
    if not attention_mask.is_floating_point():
        return attention_mask
    is_positive = attention_mask > 0
    return torch.where(is_positive.any(), is_positive, attention_mask == 0)


def _rows(shape: Size, axes: Sequence[int]) -> list[int]:
    return [size for dim, size in enumerate(shape, -len(shape)) if dim not in axes]


def _takes_sequence_first(module: nn.Module) -> bool:
    is_stock = isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer)
    return is_stock and not getattr(module.self_attn, "batch_first", True)


def _find(batch: Any, key: str) -> Tensor | None:
    """A matrix that the batch holds by key or attribute, or in a dict among its items."""
    for item in _items(batch):
        if not isinstance(item, Tensor):
            found = item.get(key) if isinstance(item, Mapping) else getattr(item, key, None)
            if isinstance(found, Tensor) and found.ndim == 2:
                return found
    return None


def _items(batch: Any) -> tuple:
    # A list may be a long one of samples, and a named tuple has attributes.
    return (batch, *batch[:4]) if isinstance(batch, tuple | list) else (batch,)
