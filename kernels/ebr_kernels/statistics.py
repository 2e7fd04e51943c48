"""The one pass over a batch that every neuron health metric is computed from, and its PyTorch twin."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ebr_kernels import twin
from ebr_kernels.backends import select
from ebr_kernels.spec import Backend, Job, Squash

# Not the penalty's twin, whose quicker tanh rounds tiny values to zero and so loses their sign.
_CURVES: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "softsign": F.softsign,
    "clamp": F.hardtanh,
    "identity": lambda x: x,
}


def neuron_statistics(
    x: Tensor,
    neuron_dim: int,
    squash: Squash,
    limit: float | None = None,
    mask: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """For `e = squash(x)`: the sums of `max(e, 0)` and `max(-e, 0)`, the rows, and those with `|e| > limit`.

    The result is [4, neurons], in float64 so that counts stay exact however many batches are added. A side's
    sum is zero only if no row lies on it. `mask` is boolean, with the shape of `x` less the neuron axis.
    """
    x, job = x.detach(), Job(neuron_dim % x.ndim, squash)
    mask = None if mask is None else mask.unsqueeze(job.neuron_dim)
    if select(backend, x) is twin:
        return _twin(x, mask, job, limit)
    from ebr_kernels.fused.statistics import statistics

    return statistics(x, mask, job, limit)


def _twin(x: Tensor, mask: Tensor | None, job: Job, limit: float | None) -> Tensor:
    curve, gain, center = job.squash
    scaled = x.to(torch.promote_types(x.dtype, torch.float32))
    evidence = _CURVES[curve](scaled if (gain, center) == (1, 0) else (scaled - center) * gain)
    if mask is not None:
        evidence = evidence.masked_fill(~mask, 0)
    row_dims = [dim for dim in range(x.ndim) if dim != job.neuron_dim]
    neurons = x.shape[job.neuron_dim]
    out = torch.zeros(4, neurons, dtype=torch.float64, device="cpu" if x.is_mps else x.device)
    positive, negative, rows, beyond = out.unbind()
    positive.copy_(evidence.clamp_min(0).sum(row_dims).to(out.device))
    negative.sub_(evidence.clamp_max(0).sum(row_dims).to(out.device))
    rows.add_(x.numel() // neurons if mask is None else mask.sum().to(out.device))
    if limit is not None:
        beyond.copy_((evidence.abs() > limit).sum(row_dims).to(out.device))
    return out
