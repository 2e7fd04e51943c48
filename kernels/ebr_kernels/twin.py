"""The PyTorch definition: the backend for CPU, MPS, float64, double backward and `torch.compile`.

`sums` is always a [3, neurons] tensor: positive evidence, negative evidence, rows. The row count has no
derivative, so its slot in the gradient carries revival: a constant that is added to every row's gradient.
"""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ebr_kernels.spec import SOFTMIN_SHARPNESS, Activation, Job, Rules

aten = torch.ops.aten

# Each step of the formula is a pass over memory. On a CPU, this many elements a thread stay in its cache.
_CPU_PIECE = 2**16


def forward(z: Tensor, mask: Tensor | None, job: Job) -> tuple[Tensor | None, Tensor]:
    """The activation's output, if the job has one, and the sums. `mask` has size 1 on the neuron axis."""
    y = None if job.activation is None else _activate(z, job.activation)
    row_dims = [dim for dim in range(z.ndim) if dim != job.neuron_dim]
    parts = []
    for piece, piece_mask in _pieces(job, y if y is not None and job.saves_output else z, mask):
        evidence, unit = evidence_of(piece, job)
        if piece_mask is not None:
            evidence = evidence.masked_fill(~piece_mask, 0)
        total = evidence.sum(row_dims)
        positive = (evidence.relu() if evidence is piece else evidence.relu_()).sum(row_dims)
        parts.append((positive, positive - total))
    positive, negative = (
        side[0] if len(side) == 1 else torch.stack(side).sum(0) for side in zip(*parts, strict=True)
    )
    rows = positive.new_full((), z.numel() // max(len(positive), 1)) if mask is None else mask.sum()
    return y, torch.stack([positive, negative, rows.expand_as(positive) / unit]) * unit


def backward(
    saved: Tensor, mask: Tensor | None, grad_y: Tensor | None, grad_sums: Tensor, job: Job
) -> Tensor:
    """The gradient of `z`. `saved` is the output if `job.saves_output`, else `z`."""
    shape = [-1 if dim == job.neuron_dim else 1 for dim in range(saved.ndim)]
    positive, negative, push = grad_sums.reshape(3, *shape).unbind()
    # sign * (odd + even * sign) picks a side's coefficient far faster than `where` does on a CPU.
    gain = job.squash.gain * (2 if _is_logistic(job) else 0.5)
    odd, even = (positive + negative) * gain, (positive - negative) * gain

    def penalty_gradient(piece: Tensor, piece_mask: Tensor | None) -> Tensor:
        sign, signed_slope = _sign_and_slope(piece, job)
        grad = torch.addcmul(push, torch.addcmul(odd, even, sign), signed_slope)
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


def penalty(sums: Tensor, rules: Rules, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """The penalty, the mean shortfall, and the penalty's gradient with respect to `sums`."""
    strength, threshold, fraction, softmin, revive, two_sided = rules.table.unbind()
    rows = sums[2].detach()
    seen = rows.sign()
    rows = rows.clamp_min(1)
    share = torch.addcdiv(fraction, threshold, rows)
    # In units of the threshold, slack is at least -1, so the exponential cannot overflow.
    slack = sums[:2] / (share * rows) - 1
    counted = torch.stack([torch.ones_like(two_sided), two_sided]) if rules.has_one_sided else None
    if counted is not None:
        slack = slack * counted
    short_positive, short_negative = slack.detach().neg().relu_().unbind()
    worst = torch.maximum(short_positive, short_negative)

    # The third term of the minimum is 0, whose softmin weight is 1.
    weights, zero_weight = torch.exp(slack * -SOFTMIN_SHARPNESS), softmin
    if rules.has_hard_min:
        weights = torch.lerp((slack == -worst).to(slack.dtype), weights, softmin)
        zero_weight = torch.maximum(softmin, 1 - worst.sign())
    if counted is not None:
        weights = weights * counted
    weights = weights / (weights.sum(0) + zero_weight)
    reward = (weights * slack).sum(0)
    slope = torch.addcmul(weights, weights * softmin, reward - slack, value=SOFTMIN_SHARPNESS)

    weight = strength * seen * -scale
    push = (short_positive - short_negative) * revive * share
    gradient = torch.cat([slope, push[None]]) * (weight / rows)
    return (weight * share * reward).sum(), (worst * seen).sum() / seen.sum().clamp_min(1), gradient


def evidence_of(source: Tensor, job: Job) -> tuple[Tensor, float]:
    """The evidence in float32 or wider, as a tensor and the unit to multiply it by."""
    x = _centered(source, job)
    if _is_logistic(job):
        return x - 0.5 if job.saves_output else _logistic(x, job).sub_(0.5), 2.0
    if job.saves_output or job.squash.curve == "identity":
        return x, 1.0
    x = x * job.squash.gain
    return F.softsign(x) if job.squash.curve == "softsign" else x.clamp(-1, 1), 1.0


def _sign_and_slope(source: Tensor, job: Job) -> tuple[Tensor, Tensor]:
    """The evidence's sign, and that times the derivative of its curve or, if logistic, of the sigmoid."""
    x = _centered(source, job)
    if _is_logistic(job):
        sign = (x.detach() - 0.5 if job.saves_output else x.detach()).sign()
        return sign, aten.sigmoid_backward(sign, _logistic(x, job))
    evidence, _ = evidence_of(source, job)
    sign = evidence.detach().sign()
    if job.squash.curve == "tanh":
        return sign, aten.tanh_backward(sign, evidence)
    if job.squash.curve == "softsign":
        return sign, sign * (1 - evidence.abs()).square()
    return sign, aten.hardtanh_backward(sign, evidence, -1, 1) if job.squash.curve == "clamp" else sign


def _is_logistic(job: Job) -> bool:
    """tanh(x) is taken as 2 sigmoid(2 x) - 1, as PyTorch's CPU tanh can be ten times slower."""
    return job.squash.curve == "tanh" and (job.activation is None or job.activation.name != "tanh")


def _logistic(x: Tensor, job: Job) -> Tensor:
    return x if job.saves_output else (x * (2 * job.squash.gain)).sigmoid_()


def _centered(source: Tensor, job: Job) -> Tensor:
    x = source if source.element_size() >= 4 else source.float()
    return x - job.squash.center if job.squash.center else x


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
    return source.is_cpu and job.neuron_dim != 0 and source.numel() > 2 * _piece_size()


def _piece_size() -> int:
    return _CPU_PIECE * torch.get_num_threads()


def _pieces(job: Job, source: Tensor, *others: Tensor | None) -> Iterator[tuple]:
    """Matching slices of the batch axis."""
    if not _splits(source, job):
        yield (source, *others)
        return
    step = max(_piece_size() * len(source) // source.numel(), 1)
    slices = [itertools.repeat(None) if tensor is None else tensor.split(step) for tensor in others]
    yield from zip(source.split(step), *slices, strict=False)
