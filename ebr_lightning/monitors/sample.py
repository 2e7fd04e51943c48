"""What sums over neurons cannot tell of a layer, from a bounded sample of its rows."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ebr_lightning.metrics.neurons import effective_rank

SAMPLE_ROWS = 256
SAMPLED = ("scale", "magnitude", "effective_rank", "duplicate", "firing")

# Neurons are copies if they differ by less than this share of their own variation.
_ALIKE = 1e-4


class Sample(NamedTuple):
    """Some rows of a tensor, as [rows, neurons]."""

    rows: Tensor
    variance: Tensor | None
    """Between samples at the same position, if it has positions."""


def sample_of(x: Tensor, neuron_dim: int, mask: Tensor | None, with_variance: bool) -> Sample:
    """Copies rows that are spread evenly over the batch."""
    x, variance = x.movedim(neuron_dim, -1), None
    # A convolution's padding makes positions differ even where no trace of the input is left.
    if with_variance and x.ndim > 2 and mask is None and len(x) > 1:
        few = x[:: math.ceil(len(x) / 4)].to(torch.promote_types(x.dtype, torch.float32))
        variance = few.diff(dim=0).square().mean() / 2
    rows = x.flatten(0, -2) if mask is None else x[mask]
    picks = torch.linspace(
        0, len(rows) - 1, min(len(rows), SAMPLE_ROWS), dtype=torch.float64, device=x.device
    )
    return Sample(rows.index_select(0, picks.long()), variance)


def describe(samples: list[tuple[Sample, Sample]]) -> list[float]:
    """The `SAMPLED` fields of `LayerHealth`, from samples of a layer's pre-activations and outputs."""
    z, y = (torch.cat([pair[side].rows for pair in samples])[:SAMPLE_ROWS].cpu().double() for side in (0, 1))
    deviations = z - z.mean(0)
    variance = samples[0][0].variance
    return [
        _root_mean_square(deviations) if variance is None else math.sqrt(variance),
        _root_mean_square(z),
        effective_rank(y @ y.T if len(y) < y.shape[1] else y.T @ y).item(),
        _duplicate_share(deviations),
        (y > 0).sum().item() / y.numel(),
    ]


def _root_mean_square(x: Tensor) -> float:
    return torch.linalg.vector_norm(x).item() / math.sqrt(x.numel())


def _duplicate_share(deviations: Tensor) -> float:
    """Copies have the same random projections, so sorting by one of those makes them neighbours."""
    projected = _directions()[:, : len(deviations)] @ deviations
    projected = projected[:, projected[0].argsort()]
    is_copy = projected.diff().abs().sum(0) < _ALIKE * projected[:, 1:].abs().sum(0)
    return is_copy.sum().item() / deviations.shape[1]


@functools.cache
def _directions() -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(8, SAMPLE_ROWS, generator=generator, dtype=torch.float64, device="cpu")
