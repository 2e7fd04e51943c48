"""Many MLPs of one shape as one model: E nets of N neurons are E x N neurons to the penalty.

Activations are [neurons, rows], since a CPU is slow on a last axis of ten.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness.spec import Method, Task

# Narrower products gain nothing from bfloat16.
_MIN_BFLOAT16_WIDTH = 32


class StackedLinear(nn.Linear):
    """The same layer of several nets. The weight keeps one row a neuron, as `StepLimit` expects."""

    def __init__(self, layers: Sequence[nn.Linear], bfloat16: bool) -> None:
        super().__init__(layers[0].in_features, len(layers) * layers[0].out_features, device="meta")
        self.weight = nn.Parameter(torch.cat([layer.weight.detach() for layer in layers]))
        self.bias = nn.Parameter(torch.cat([layer.bias.detach() for layer in layers]))
        self.nets = len(layers)
        self.in_bfloat16 = bfloat16 and self.in_features >= _MIN_BFLOAT16_WIDTH

    def forward(self, x: Tensor) -> Tensor:
        """`x` is each net's input, or one that all share."""
        weight = self.weight
        if self.in_bfloat16:
            weight, x = weight.bfloat16(), x.bfloat16()
        if len(x) == self.in_features:
            product = weight @ x
        else:
            product = (weight.unflatten(0, (self.nets, -1)) @ x.unflatten(0, (self.nets, -1))).flatten(0, 1)
        return product.to(self.bias.dtype) + self.bias[:, None]


class StackedMLP(nn.Module):
    """Takes its weights from `nets`, and computes what `models.mlp` does for the same task and method."""

    def __init__(self, nets: Sequence[nn.Module], task: Task, method: Method, bfloat16: bool) -> None:
        super().__init__()
        linears = [[each for each in net.modules() if isinstance(each, nn.Linear)] for net in nets]
        self.layers = nn.ModuleList(StackedLinear(same, bfloat16) for same in zip(*linears, strict=True))
        norm = _BatchNorm if method.batch_norm else nn.Identity
        self.norms = nn.ModuleList(norm(len(nets) * width) for width in task.widths)
        self.nets, self.dropout = len(nets), method.dropout
        self.activate = _Tanh.apply if task.activation == "tanh" else getattr(F, task.activation)

    def forward(self, inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Logits as [nets, classes, rows], and each hidden layer's pre-activations."""
        x, pre_activations = inputs.T, []
        for layer, norm in zip(self.layers, self.norms, strict=False):
            pre_activations.append(norm(layer(x)))
            x = self.activate(pre_activations[-1])
            self.last_activation = x
            if self.dropout and self.training:
                x = x * _dropout_mask(x, self.dropout)
        return self.layers[-1](x).unflatten(0, (self.nets, -1)), pre_activations


def _dropout_mask(x: Tensor, rate: float) -> Tensor:
    """`F.dropout`'s mask, from 16 random bits a value: several times faster on a CPU."""
    words = torch.empty(x.numel() // 4 + 1, dtype=torch.int64, device=x.device).random_(-(2**63), None)
    draws = words.view(torch.int16)[: x.numel()].view(x.shape).to(x.dtype)
    return draws.sub_(round(rate * 2**16) - 2**15 - 1).clamp_(0, 1).div_(1 - rate)


class _Tanh(torch.autograd.Function):
    """PyTorch's CPU tanh can be ten times slower than its sigmoid."""

    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        y = (z * 2).sigmoid_().sub_(0.5).mul_(2)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(grad, *ctx.saved_tensors)


class _BatchNorm(nn.BatchNorm1d):
    def forward(self, z: Tensor) -> Tensor:
        return super().forward(z[None]).squeeze(0)


def cross_entropies(logits: Tensor, labels: Tensor) -> Tensor:
    """Each net's mean loss."""
    targets = F.one_hot(labels, logits.shape[1]).T.to(logits.dtype).contiguous()
    return -(logits.log_softmax(1) * targets).sum((1, 2)) / len(labels)
