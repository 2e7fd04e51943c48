"""The PyTorch definition: the backend for CPU, MPS, float64, double backward and `torch.compile`.

`sums` is always a [3, neurons] tensor: positive evidence, negative evidence, rows. The row count has no
derivative, so its slot in the gradient carries revival: a constant that is added to every row's gradient.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ebr_kernels.spec import SOFTMIN_SHARPNESS, Activation, Job, Squash

aten = torch.ops.aten

# Each step of the formula is a pass over memory. On a CPU, pieces of this many elements stay in cache.
_CPU_PIECE = 2**17


def forward(z: Tensor, mask: Tensor | None, job: Job) -> tuple[Tensor | None, Tensor]:
    """The activation's output, if the job has one, and the sums. `mask` has size 1 on the neuron axis."""
    y = None if job.activation is None else _activate(z, job.activation)
    source = y if y is not None and job.saves_output else z
    parts = [_sums(piece, piece_mask, job) for piece, piece_mask in _pieces(job, source, mask)]
    return y, parts[0] if len(parts) == 1 else torch.stack(parts).sum(0)


def backward(
    saved: Tensor, mask: Tensor | None, grad_y: Tensor | None, grad_sums: Tensor, job: Job
) -> Tensor:
    """The gradient of `z`. `saved` is the output if `job.saves_output`, else `z`."""
    shape = [-1 if dim == job.neuron_dim else 1 for dim in range(saved.ndim)]
    positive, negative, push = grad_sums.reshape(3, *shape).unbind()
    # sign * (odd + even * sign) picks a side's coefficient far faster than `where` does on a CPU.
    half_gain = job.squash.gain / 2
    odd, even = (positive + negative) * half_gain, (positive - negative) * half_gain

    def penalty_gradient(piece: Tensor, piece_mask: Tensor | None) -> Tensor:
        signed, evidence = evidence_of(piece, job)
        sign = signed.detach().sign()
        grad = _through_curve(torch.addcmul(odd, even, sign) * sign, evidence, job.squash) + push
        return grad if piece_mask is None else grad.masked_fill(~piece_mask, 0)

    grad_z = None if job.activation is None else _activation_gradient(grad_y, saved, job.activation)
    if not _splits(saved, job):
        grad = penalty_gradient(saved, mask)
        return (grad if grad_z is None else grad + grad_z).to(saved.dtype)
    store = Tensor.copy_ if grad_z is None else Tensor.add_
    grad_z = torch.empty_like(saved) if grad_z is None else grad_z
    for piece, piece_mask, out in _pieces(job, saved, mask, grad_z):
        store(out, penalty_gradient(piece, piece_mask))
    return grad_z


def penalty(sums: Tensor, rules: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """The penalty, the mean shortfall, and the penalty's gradient with respect to `sums`."""
    strength, threshold, fraction, softmin, revive, two_sided = rules.unbind()
    sides, rows = sums[:2], sums[2].detach()
    seen = rows.sign()
    rows = rows.clamp_min(1)
    required = torch.addcmul(threshold, fraction, rows)
    counted = torch.stack([torch.ones_like(two_sided), two_sided])
    # In units of the threshold, slack is at least -1, so the exponential cannot overflow.
    slack = (sides / required - 1) * counted
    shortfall = (-slack.detach()).clamp_min(0)
    worst = shortfall.amax(0)

    soft_weights = torch.exp(-SOFTMIN_SHARPNESS * slack) * counted
    hard_weights = (slack == -worst) * counted
    weights = torch.lerp(hard_weights, soft_weights, softmin)
    weights = weights / (weights.sum(0) + torch.maximum(softmin, 1 - worst.sign()))
    reward = (weights * slack).sum(0)
    slope = weights * (1 - (slack - reward) * (SOFTMIN_SHARPNESS * softmin))

    factor = strength * seen / rows * -scale
    push = (shortfall[0] - shortfall[1]) * revive * required / rows
    gradient = torch.cat([slope, push[None]]) * factor
    return (factor * required * reward).sum(), (worst * seen).sum() / seen.sum().clamp_min(1), gradient


def evidence_of(source: Tensor, job: Job) -> tuple[Tensor, Tensor]:
    """A tensor with the evidence's exact sign, and the evidence, both in float32 or wider."""
    x = source.to(torch.promote_types(source.dtype, torch.float32))
    curve, gain, center = job.squash
    if job.saves_output:
        evidence = x if gain == 1 else 2 * x - 1
        return evidence, evidence
    if center:
        x = x - center
    if curve == "tanh":
        # PyTorch's CPU tanh can be ten times slower than its sigmoid. The absolute error is one rounding.
        return x, (x * (2 * gain)).sigmoid_().sub(0.5).mul_(2)
    if curve == "softsign":
        return x, F.softsign(x * gain)
    return x, (x * gain).clamp(-1, 1) if curve == "clamp" else x * gain


def _sums(source: Tensor, mask: Tensor | None, job: Job) -> Tensor:
    _, evidence = evidence_of(source, job)
    row_dims = [dim for dim in range(source.ndim) if dim != job.neuron_dim]
    if mask is not None:
        evidence = evidence.masked_fill(~mask, 0)
    positive, negative = evidence.clamp_min(0).sum(row_dims), -evidence.clamp_max(0).sum(row_dims)
    if mask is None:
        rows = torch.full_like(positive, source.numel() // max(positive.numel(), 1))
    else:
        rows = mask.sum(dtype=positive.dtype).expand_as(positive)
    return torch.stack([positive, negative, rows])


def _through_curve(grad: Tensor, evidence: Tensor, squash: Squash) -> Tensor:
    if squash.curve == "tanh":
        return aten.tanh_backward(grad, evidence)
    if squash.curve == "softsign":
        return grad * (1 - evidence.abs()).square()
    return aten.hardtanh_backward(grad, evidence, -1, 1) if squash.curve == "clamp" else grad


def _activate(z: Tensor, activation: Activation) -> Tensor:
    if activation.name == "leaky_relu":
        return F.leaky_relu(z, activation.negative_slope)
    if activation.name == "gelu_tanh":
        return F.gelu(z, approximate="tanh")
    return getattr(aten, activation.name)(z)


def _activation_gradient(grad: Tensor | None, saved: Tensor, activation: Activation) -> Tensor:
    assert grad is not None
    match activation.name:
        case "relu":
            return aten.threshold_backward(grad, saved, 0)
        case "leaky_relu":
            return aten.leaky_relu_backward(grad, saved, activation.negative_slope, False)
        case "gelu_tanh":
            return aten.gelu_backward(grad, saved, approximate="tanh")
        case "silu" if torch.is_grad_enabled():  # aten.silu_backward has no derivative
            gate = saved.sigmoid()
            return grad * gate * (1 + saved * (1 - gate))
    return getattr(aten, f"{activation.name}_backward")(grad, saved)


def _splits(source: Tensor, job: Job) -> bool:
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return False
    return source.is_cpu and job.neuron_dim != 0 and source.numel() > _CPU_PIECE


def _pieces(job: Job, source: Tensor, *others: Tensor | None) -> Iterator[tuple]:
    """Matching slices of the batch axis."""
    if not _splits(source, job):
        yield (source, *others)
        return
    step = max(_CPU_PIECE * len(source) // source.numel(), 1)
    for start in range(0, len(source), step):
        yield tuple(None if tensor is None else tensor[start : start + step] for tensor in (source, *others))
