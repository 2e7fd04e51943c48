"""Turns a step's recorded calls into one tensor of sums, with a column a neuron."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ebr_kernels import Backend, signed_sums
from ebr_lightning.regularizer.layers import Spec
from ebr_lightning.regularizer.log import Call
from ebr_lightning.regularizer.recorder import is_large


def sum_calls(calls: Sequence[tuple[Spec, Call]], backend: Backend) -> tuple[list[Spec], list[Tensor]]:
    """Blocks of sums, and the layers whose neurons fill their columns, in order.

    Small layers with the same rows are laid side by side and summed as one, however many there are.
    """
    groups: dict[object, list[tuple[Spec, Call]]] = {}
    for spec, call in calls:
        key: object = call
        if call.z is not None and not is_large(call.z):
            site, shape, dim = call.site, call.shape, call.site.neuron_dim
            key = shape[:dim], shape[dim + 1 :], call.z.dtype, call.z.device, site.kind.squash, id(site.mask)
        groups.setdefault(key, []).append((spec, call))

    blocks = []
    for group in groups.values():
        first = group[0][1]
        if first.sums is None:
            site = first.site
            z = concatenate([call.z for _, call in group if call.z is not None], site.neuron_dim)
            blocks.append(signed_sums(z, site.neuron_dim, site.kind.squash, site.row_mask(z), backend))
        else:
            blocks.append(first.sums)
    blocks = [block.to(blocks[-1].device) for block in blocks]  # the model may be spread over devices
    return [spec for group in groups.values() for spec, _ in group], blocks


def arrange(specs: Sequence[Spec], sums: Tensor, order: Sequence[Spec]) -> Tensor:
    """Columns in `order`: repeated calls of a layer add up, and a layer that did not run has no rows."""
    if list(specs) == list(order):
        return sums
    parts: dict[Spec, list[Tensor]] = {spec: [] for spec in order}
    for spec, part in zip(specs, sums.split([spec.width for spec in specs], 1), strict=False):
        parts[spec].append(part)
    zero = sums.new_zeros(())
    return concatenate(
        [
            torch.stack(found).sum(0) if len(found) > 1 else found[0] if found else zero.expand(3, spec.width)
            for spec, found in parts.items()
        ],
        1,
    )


def concatenate(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)
