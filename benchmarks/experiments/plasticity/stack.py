"""Several nets of one shape as one model. To the library, E nets of N neurons are a layer of E x N."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from benchmarks.harness.stacked import StackedLinear


class Stack(nn.Module):
    """Inputs and outputs are [rows, nets, ...]. A single net keeps its own, ordinary modules."""

    def __init__(self, nets: Sequence[nn.Sequential]) -> None:
        super().__init__()
        self.nets = len(nets)
        self.body = nets[0] if len(nets) == 1 else nn.Sequential(*map(_merged, zip(*nets, strict=True)))
        self.layers = [each for each in self.body if isinstance(each, nn.Linear | nn.Conv2d)]

    def forward(self, inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The outputs, and each hidden layer's pre-activations."""
        x, hidden = inputs.flatten(1, 2), []
        *trunk, head = self.body
        for module in trunk:
            if isinstance(module, nn.ReLU):
                hidden.append(x)
            x = module(x)
        self.last_activation = x
        return head(x).view(len(x), self.nets, -1), hidden

    def activity(self, z: Tensor) -> Tensor:
        """Each neuron's mean activation, as [nets, neurons], from its pre-activations."""
        return z.relu().mean([0, *range(2, z.ndim)]).view(self.nets, -1)

    def by_net(self, values: Sequence[float]) -> list[Tensor]:
        """For each parameter, a tensor that broadcasts against it and holds each net's value in its rows."""
        columns = []
        for each in self.parameters():
            column = each.new_tensor(values).repeat_interleave(len(each) // self.nets)
            columns.append(column.view(-1, *[1] * (each.ndim - 1)))
        return columns


class _RowsFirstLinear(StackedLinear):
    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight.view(self.nets, -1, self.in_features), self.bias.view(self.nets, -1, 1)
        return torch.baddbmm(bias, weight, x.T.reshape(self.nets, -1, len(x))).view(-1, len(x)).T


def _merged(modules: Sequence[nn.Module]) -> nn.Module:
    nets, first = len(modules), modules[0]
    match first:
        case nn.Linear():
            return _RowsFirstLinear(modules, bfloat16=False)
        case nn.Conv2d():
            channels = nets * first.in_channels, nets * first.out_channels
            merged = nn.Conv2d(*channels, first.kernel_size, first.stride, groups=nets)
        case nn.LayerNorm() | nn.GroupNorm():
            merged = nn.GroupNorm(nets, nets * len(first.weight))
        case _:
            return first
    merged.weight = nn.Parameter(torch.cat([each.weight.detach() for each in modules]))
    merged.bias = nn.Parameter(torch.cat([each.bias.detach() for each in modules]))
    return merged
