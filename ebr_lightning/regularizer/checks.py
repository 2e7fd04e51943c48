"""Refuses batches and masks for which the penalty would mean nothing."""

from collections.abc import Sequence

from ebr_lightning.functional import mask_fits
from ebr_lightning.regularizer.layers import Spec
from ebr_lightning.regularizer.log import Call


def check_batch_size(rows: dict[Spec, int]) -> None:
    for spec, count in rows.items():
        if count == max(rows.values()) == 1:
            raise ValueError(
                f"{spec.label} sees one row per batch, which cannot lie on both sides of a hyperplane. Use "
                "a batch size of 2 or more: gradient accumulation does not pool evidence."
            )
        if 0 < count < spec.rule.threshold * (1 + spec.rule.two_sided):
            raise ValueError(
                f"No batch can meet threshold={spec.rule.threshold:g}: {spec.label} sees {count} rows, and "
                "each gives at most 1 to one side. Lower it, or use threshold_fraction."
            )


def check_masks(chosen: Sequence[tuple[Spec, Call]]) -> None:
    """A mask must fit each layer that has positions. It need not fit a layer after pooling."""
    masked = [(spec, call, call.site.mask.shape) for spec, call in chosen if call.site.mask is not None]
    fits = [mask_fits(shape, call.shape, call.site.neuron_dim) for _, call, shape in masked]
    for (spec, call, shape), fit in zip(masked, fits, strict=True):
        if not fit and (len(call.shape) > 2 or not any(fits)):
            raise ValueError(
                f"The mask of shape {tuple(shape)} does not fit {spec.label}, of shape {tuple(call.shape)} "
                f"with neurons on axis {call.site.neuron_dim}. For masks that differ between layers, return "
                "a dict such as {'encoder.*': mask}."
            )
