"""Each neuron's health, from the [4, neurons] sums of `neuron_statistics`.

The metrics and the monitors share these formulas. A neuron's value is NaN if it saw no row, or a NaN.
"""

import math

import torch
from torch import Tensor

from ebr_kernels import Squash

IDENTITY = Squash("identity")
SATURATION_THRESHOLD = 0.9
DORMANCY_THRESHOLD = 0.025


def saturation(sums: Tensor) -> Tensor:
    _, _, rows, beyond = sums.unbind()
    return _where_defined(sums, beyond / rows)


def dead(output_sums: Tensor) -> Tensor:
    return _where_defined(output_sums, _magnitude(output_sums) == 0)


def dormant(output_sums: Tensor, threshold: float) -> Tensor:
    magnitude = _magnitude(output_sums)
    average = magnitude.mean(-1, keepdim=True)
    return torch.where(average.isfinite(), (magnitude <= threshold * average).to(average.dtype), math.nan)


def one_sided(sums: Tensor) -> Tensor:
    return _where_defined(sums, sums[:2].amin(0) == 0)


def evidence(sums: Tensor, radial: bool) -> Tensor:
    positive, negative, rows, _ = sums.unbind()
    return (positive if radial else torch.minimum(positive, negative)) / rows


def under(evidence: Tensor, required: Tensor | float) -> Tensor:
    return torch.where(evidence.isnan(), evidence, evidence < required)


def effective_rank(gram: Tensor) -> Tensor:
    """The rank of `y`, from `y.T @ y` or `y @ y.T`, whose eigenvalues are its squared singular values."""
    singular = torch.linalg.eigvalsh(gram.nan_to_num(0, 0, 0)).clamp_min(0).sqrt()
    total = singular.sum()
    rank = torch.where(total > 0, torch.special.entr(singular / total).sum().exp(), 0)
    return torch.where(gram.trace().isfinite(), rank, math.nan)


def _magnitude(sums: Tensor) -> Tensor:
    """The mean absolute value of what was summed."""
    positive, negative, rows, _ = sums.unbind()
    return (positive + negative) / rows


def _where_defined(sums: Tensor, values: Tensor) -> Tensor:
    return values.to(sums.dtype).masked_fill(_magnitude(sums).isnan(), math.nan)
