"""Which sample each row of a layer belongs to.

Shapes cannot tell: a model may put its sequence first, sort its batch, route tokens to experts or pool nodes
into graphs. So the same direction is backpropagated twice, the second time scaled by a code for each sample.
A row whose gradient is scaled by exactly one code belongs to that sample.
"""

from collections.abc import Callable, Iterable
from typing import Literal

import torch
from torch import Tensor

# "by sample" is all rows of the first sample, then of the second. "by position" is the first row of every
# sample, then the second. Any other order is an (N, K) tensor that lists the indices of each sample's rows.
Layout = Literal["by sample", "by position"] | Tensor

# The owner of a row that gets no gradient.
_NOBODY = -1
# A row's gradient must be scaled by a code to within this relative error.
_TOLERANCE = 1e-4
# Smaller gradients have lost digits to underflow, and add nothing.
_NEGLIGIBLE = 1e-30


def by_sample(rows: Tensor, layout: Layout, samples: int) -> Tensor:
    """Regroups (R, G, P, D) as (N, G, T, D). Samples with fewer rows than others are filled up with zeros."""
    if isinstance(layout, Tensor):
        grouped = torch.cat([rows, torch.zeros_like(rows[:1])])[layout]
    elif layout == "by sample":
        grouped = rows.unflatten(0, (samples, -1))
    else:
        grouped = rows.unflatten(0, (-1, samples)).transpose(0, 1)
    return grouped.transpose(1, 2).flatten(2, 3)


def find_owners(outputs: Tensor, backward: Callable[[Tensor], Iterable[Tensor]]) -> list[Tensor | None]:
    """For each (R, D) gradient that `backward` gives, the sample of each row. None if samples share rows."""
    direction = noise_like(outputs)
    wide = torch.promote_types(outputs.dtype, torch.float32)
    # A row's signs and its absolute sum are enough to read off its scale later, and take far less memory.
    sizes, signs, is_fp16 = [], [], False
    for rows in backward(direction):
        sizes.append(rows.abs().sum(1, dtype=wide))
        signs.append(rows.sign().to(torch.int8))
        is_fp16 |= rows.dtype == torch.float16
    is_live = [size.isfinite() & (size > _NEGLIGIBLE) for size in sizes]
    owners: list[Tensor | None] = [torch.zeros_like(size, dtype=torch.long) for size in sizes]
    # The codes are 1, -1, 2, -2, 4 and so on, which scale without rounding. There are only `base` of them,
    # so each pass finds one digit of the sample's number. Float16 would overflow with any but the first two.
    base, place = 2 if is_fp16 else 128, 1
    while place < len(outputs):
        digits = torch.arange(len(outputs), device=outputs.device) // place % base
        codes = _codes(digits).to(direction).view(-1, *[1] * (outputs.ndim - 1))
        for index, rows in enumerate(backward(direction * codes)):
            ratio = ((rows * signs[index]).sum(1, dtype=wide) / sizes[index]).where(is_live[index], 1)
            found = 2 * ratio.abs().log2().round().clamp(0, base // 2 - 1).long() + (ratio < 0)
            is_exact = ((ratio / _codes(found) - 1).abs() < _TOLERANCE).all()
            so_far = owners[index]
            owners[index] = so_far + place * found if is_exact and so_far is not None else None
        place *= base
    # Rows that are not finite stay with sample 0, so that they show in the result.
    return [
        None
        if found is None or found.max() >= len(outputs)
        else found.masked_fill(size <= _NEGLIGIBLE, _NOBODY)
        for found, size in zip(owners, sizes, strict=True)
    ]


def layout_of(owners: Tensor, samples: int) -> Layout:
    """The simplest layout that fits the rows' samples. A row that gets no gradient fits anywhere."""
    rows, is_live = torch.arange(len(owners), device=owners.device), owners != _NOBODY
    if len(owners) % samples == 0:
        if (owners == rows // (len(owners) // samples))[is_live].all():
            return "by sample"
        if (owners == rows % samples)[is_live].all():
            return "by position"
    owners, order = owners[is_live].sort(stable=True)
    slots = rows[: len(owners)] - torch.searchsorted(owners, owners)
    indices = rows.new_full((samples, int(slots.max()) + 1 if len(slots) else 1), len(rows))
    indices[owners, slots] = rows[is_live][order]
    return indices


def shows_every_sample(owners: Tensor, samples: int) -> bool:
    """Whether every sample owns a row, so that the layout rests on evidence about all of them."""
    return len(owners[owners != _NOBODY].unique()) == samples


def noise_like(tensor: Tensor) -> Tensor:
    """Gaussian noise that is the same every time, and leaves the global generators alone."""
    generator = torch.Generator(tensor.device).manual_seed(0)
    return torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype, device=tensor.device)


def _codes(digits: Tensor) -> Tensor:
    """Maps 0, 1, 2, 3, 4 to 1, -1, 2, -2, 4, and so on."""
    return (1 - 2 * (digits % 2)) * torch.exp2(digits // 2)
