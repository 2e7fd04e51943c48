"""What a `Probe` keeps of a tensor: sums over all its rows, and a sample for what sums cannot tell."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ebr_lightning.metrics.neurons import effective_rank

SAMPLE_ROWS = 256

# The variance between samples is estimated from at most this many, as each has many positions.
_COMPARED_SAMPLES = 4
# Neurons are copies if they differ by less than this share of their own variation.
_ALIKE = 1e-4


class Seen(NamedTuple):
    """One call's pre-activations, or its outputs."""

    sums: Tensor
    """Their `neuron_statistics`."""
    rows: Tensor | None = None
    """A sample, as [rows, neurons]. None once every layer's sample is full."""
    variance: Tensor | None = None
    """See `variance_between_samples`."""


def sampled_rows(x: Tensor, neuron_dim: int, mask: Tensor | None) -> Tensor:
    """Copies up to `SAMPLE_ROWS` of the rows that count, spread evenly over the batch."""
    x = x.movedim(neuron_dim, -1)
    picks = _spread(SAMPLE_ROWS, x.shape[:-1].numel() if mask is None else int(mask.sum()), x.device)
    if x.ndim == 2 and mask is None:
        return x.index_select(0, picks)
    # Flattening the rows first would copy the whole of a convolution's output.
    return x[torch.unravel_index(picks, x.shape[:-1]) if mask is None else mask.nonzero()[picks].unbind(1)]


def variance_between_samples(x: Tensor) -> Tensor | None:
    """The variance of an element at a fixed position. None if `x` has no positions, or only one sample.

    The rows of a convolution differ by position, through its padding, even if no trace of the input is left.
    """
    if x.ndim <= 2 or len(x) == 1:
        return None
    few = x[_spread(_COMPARED_SAMPLES, len(x), x.device)].to(torch.promote_types(x.dtype, torch.float32))
    return few.diff(dim=0).square().mean() / 2


def describe(calls: list[tuple[Seen, Seen]]) -> dict[str, float]:
    """Some fields of `LayerHealth`, from the samples of a layer's pre-activations and outputs."""
    z, y = (_first_rows([call[side] for call in calls]) for side in (0, 1))
    deviations, variance = z - z.mean(0), calls[0][0].variance
    return {
        "scale": _root_mean_square(deviations) if variance is None else math.sqrt(variance),
        "magnitude": _root_mean_square(z),
        "effective_rank": effective_rank(y @ y.T if len(y) < y.shape[1] else y.T @ y).item(),
        "duplicate": _duplicate_share(deviations),
        "firing": (y > 0).sum().item() / y.numel(),
    }


def _spread(most: int, total: int, device: torch.device) -> Tensor:
    """Indices from the first to the last. A fixed stride would meet only copies in a batch that is tiled."""
    count = min(most, total)
    return torch.arange(count, device=device) * (total - 1) // max(count - 1, 1)


def _first_rows(seen: list[Seen]) -> Tensor:
    return torch.cat([each.rows for each in seen if each.rows is not None])[:SAMPLE_ROWS].cpu().double()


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
