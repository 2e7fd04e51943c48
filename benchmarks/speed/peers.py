"""The same penalty as a careful user would write it in PyTorch, with autograd for the backward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

STRENGTH, FRACTION = 0.1, 0.01
OPTIONS = {"strength": STRENGTH, "threshold_fraction": FRACTION}


def penalty(z: Tensor, neuron_dim: int, evidence: Tensor | None = None) -> Tensor:
    """Softmin with revival. A tanh layer passes its output as `evidence`, to save computing it again."""
    y = (tanh(z.float()) if evidence is None else evidence).float()
    dims = [dim for dim in range(z.ndim) if dim != neuron_dim]
    rows = z.numel() // z.shape[neuron_dim]
    required = FRACTION * rows
    positive = y.relu().sum(dims)
    slack = torch.stack([positive, positive - y.sum(dims)]) / required - 1
    weights = torch.exp(-0.95 * slack)
    reward = ((slack * weights).sum(0) / (1 + weights.sum(0))).sum()
    short_positive, short_negative = (-slack.detach()).relu()
    carrier = z.sum(dims, dtype=torch.float32) @ (short_negative - short_positive)
    return STRENGTH * FRACTION * ((carrier - carrier.detach()) / rows - reward)


def tanh(z: Tensor) -> Tensor:
    # PyTorch's CPU tanh can be ten times slower than its sigmoid.
    if z.is_cpu and z.numel() > 2**15 and not torch.compiler.is_compiling():
        return 2 * torch.sigmoid(2 * z) - 1
    return torch.tanh(z)


def one_cat(layers: Sequence[Tensor], neuron_dim: int) -> Tensor:
    """One penalty for all layers whose rows have the same shape."""
    groups: dict[tuple, list[Tensor]] = {}
    for z in layers:
        groups.setdefault((*z.shape[:neuron_dim], *z.shape[neuron_dim + 1 :]), []).append(z)
    first, *rest = (penalty(torch.cat(group, neuron_dim), neuron_dim) for group in groups.values())
    return sum(rest, first)
