"""The back end in plain PyTorch: for MPS, float64, double backward and `torch.compile`.

Every back end is a module with these four functions. `sums` is always a [3, neurons] tensor: positive
evidence, negative evidence, rows. The row count has no derivative, so its slot in the gradient carries
revival: a constant that is added to every row's gradient. A `mask` has size 1 on the neuron axis.
"""

import torch
from torch import Tensor

from ebr_kernels import maths
from ebr_kernels.plainness import is_transformed
from ebr_kernels.spec import Job, wide

FUSE_FROM = 2**17
"""From this many elements, a layer repays the Python that an autograd node of its own costs."""


def forward(z: Tensor, mask: Tensor | None, job: Job) -> tuple[Tensor | None, Tensor]:
    """The activation's output, if the job has one, and the sums."""
    x, y = _widened(z), None
    if job.activation is not None:
        y = maths.activate(x, job.activation.parameter, job.activation.name)
    evidence = _evidence(y if y is not None and job.saves_output else x, mask, job)
    rows = _rows(evidence, mask, job, evidence.dtype)
    if is_transformed():
        # torch.func differentiates this function and never calls `backward`. So that revival still reaches
        # each row, the row count gains a term that is zero, but has a slope of 1.
        finite = _masked(x, mask).nan_to_num()
        rows = rows + (finite - finite.detach()).sum(_row_dims(x, job))
    return None if y is None else y.to(z.dtype), torch.stack([*_side_sums(evidence, job), rows])


def backward(
    saved: Tensor, mask: Tensor | None, grad_y: Tensor | None, grad_sums: Tensor, job: Job
) -> Tensor:
    """The gradient of `z`. `saved` is the output if `job.saves_output`, else `z`."""
    x, (curve, gain, _) = _widened(saved), job.squash
    shape = [-1 if dim == job.neuron_dim else 1 for dim in range(saved.ndim)]
    positive, negative, push = grad_sums.reshape(3, *shape).unbind()
    grad = maths.row_gradient(_evidence(x, mask, job), positive * gain, negative * -gain, push, curve)
    grad = _masked(grad, mask)
    if job.activation is not None and grad_y is not None:
        name, parameter = job.activation
        grad = grad + maths.through_activation(_widened(grad_y), x, parameter, name)
    return grad.to(saved.dtype)


def penalty(sums: Tensor, rules: Tensor, scale: float | Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`scale` times the penalty, the mean shortfall, and the gradient with respect to `sums`.

    `rules` is a `Pool.rule_table`. If `scale` is a tensor, it has the dtype of `sums`.
    """
    positive, negative, rows = sums.unbind()
    value, shortfall, seen, *slopes, push = maths.neuron_penalty(
        positive, negative, rows.detach(), *rules.unbind()
    )
    if is_transformed():
        value = value + push.detach() * (rows - rows.detach())
    gradient = torch.stack([*slopes, push.detach()]) * scale
    return value.sum() * scale, shortfall.sum() / seen.sum(dtype=sums.dtype).clamp_min(1), gradient


def statistics(x: Tensor, mask: Tensor | None, job: Job, limit: float | None) -> Tensor:
    """The sums and the number of rows whose evidence is beyond `limit`, as [4, neurons] in float64."""
    evidence = _evidence(_widened(x), mask, job)
    rows = _rows(evidence, mask, job, torch.int64)
    beyond = torch.zeros_like(rows) if limit is None else (evidence.abs() > limit).sum(_row_dims(x, job))
    device = "cpu" if x.is_mps else x.device  # MPS has no float64
    return torch.stack([each.to(device).double() for each in (*_side_sums(evidence, job), rows, beyond)])


def _evidence(saved: Tensor, mask: Tensor | None, job: Job) -> Tensor:
    curve, gain, center = job.squash
    # The input is masked too. Otherwise a NaN in a masked row would give a gradient of NaN times 0.
    return _masked(maths.evidence_of(_masked(saved, mask), gain, center, curve, job.activation_name), mask)


def _masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else torch.where(mask, x, 0.0)


def _side_sums(evidence: Tensor, job: Job) -> list[Tensor]:
    return [side.relu().sum(_row_dims(evidence, job), dtype=side.dtype) for side in (evidence, -evidence)]


def _rows(x: Tensor, mask: Tensor | None, job: Job, dtype: torch.dtype) -> Tensor:
    neurons = x.shape[job.neuron_dim]
    if mask is None:
        return x.new_full((neurons,), x.numel() // max(neurons, 1), dtype=dtype)
    return mask.sum().to(dtype).expand(neurons)


def _row_dims(x: Tensor, job: Job) -> list[int]:
    return [dim for dim in range(x.ndim) if dim != job.neuron_dim]


def _widened(x: Tensor) -> Tensor:
    return x.to(wide(x.dtype))
