"""The one pass over a batch that every neuron health metric is computed from."""

from torch import Tensor

from ebr_kernels.backends import select
from ebr_kernels.spec import Backend, Job, Squash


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
    job = Job(neuron_dim % x.ndim, squash)
    return select(backend, x).statistics(x.detach(), job.broadcast(mask), job, limit)
