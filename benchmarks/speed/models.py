"""Networks for timing whole steps. Each calls `self.activate`, where a peer takes the pre-activations."""

import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.speed import peers


class Network(nn.Module):
    """`peer` is None for the bare network, "per layer" or "one cat"."""

    neuron_dim = 1

    def __init__(self, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.activation = activation
        self.is_tanh = activation is torch.tanh or isinstance(activation, nn.Tanh)
        self.peer: str | None = None
        self.layer_penalty, self.cat_penalty = peers.penalty, peers.one_cat

    def activate(self, z: Tensor, kept: list[Tensor]) -> Tensor:
        y = self.activation(z)
        if self.peer == "per layer":
            kept.append(self.layer_penalty(z, self.neuron_dim, y if self.is_tanh else None))
        elif self.peer == "one cat":
            kept.append(z)
        return y

    def logits(self, x: Tensor, kept: list[Tensor]) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        kept: list[Tensor] = []
        loss = F.cross_entropy(self.logits(x, kept), labels)
        return loss + self.cat_penalty(kept, self.neuron_dim) if self.peer == "one cat" else sum(kept, loss)


class Mlp(Network):
    def __init__(self, sizes: Sequence[int], activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__(activation)
        self.hidden = nn.ModuleList(itertools.starmap(nn.Linear, itertools.pairwise(sizes)))
        self.head = nn.Linear(sizes[-1], 10)
        # Gradients that vanish into denormal numbers would slow a CPU down for the bare network only.
        for layer in self.hidden:
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear" if self.is_tanh else "relu")

    def logits(self, x: Tensor, kept: list[Tensor]) -> Tensor:
        for layer in self.hidden:
            x = self.activate(layer(x), kept)
        return self.head(x)


class Chain(Mlp):
    """The same network as one `nn.Sequential`. A peer has to loop over its layers."""

    def __init__(self, sizes: Sequence[int], activation: type[nn.Module]) -> None:
        super().__init__(sizes, activation())
        layers = [each for layer in self.hidden for each in (layer, activation())]
        self.layers = nn.Sequential(*layers, self.head)

    def logits(self, x: Tensor, kept: list[Tensor]) -> Tensor:
        return self.layers(x) if self.peer is None else super().logits(x, kept)


class ResNet(Network):
    """ResNet-50 when `depths` is (3, 4, 6, 3)."""

    def __init__(self, depths: Sequence[int]) -> None:
        super().__init__(F.relu)
        self.stem = _convolution(3, 64, 7, 2)
        self.blocks = nn.ModuleList()
        channels = 64
        for stage, depth in enumerate(depths):
            width = 64 * 2**stage
            for index in range(depth):
                stride = 2 if stage and not index else 1
                shortcut = nn.Identity() if index else _convolution(channels, 4 * width, 1, stride)
                path = [(channels, width, 1, 1), (width, width, 3, stride), (width, 4 * width, 1, 1)]
                self.blocks.append(nn.ModuleList([*itertools.starmap(_convolution, path), shortcut]))
                channels = 4 * width
        self.head = nn.Linear(channels, 10)

    def logits(self, x: Tensor, kept: list[Tensor]) -> Tensor:
        x = F.max_pool2d(self.activate(self.stem(x), kept), 3, 2, 1)
        for reduce, mix, expand, shortcut in self.blocks:
            inner = self.activate(mix(self.activate(reduce(x), kept)), kept)
            x = self.activate(expand(inner) + shortcut(x), kept)
        return self.head(x.mean((2, 3)))


class Transformer(Network):
    neuron_dim = 2

    def __init__(self, depth: int, width: int) -> None:
        super().__init__(F.gelu)
        self.blocks = nn.ModuleList(
            nn.ModuleList(
                [
                    nn.LayerNorm(width),
                    nn.MultiheadAttention(width, width // 64, batch_first=True),
                    nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width)),
                    nn.Linear(4 * width, width),
                ]
            )
            for _ in range(depth)
        )
        self.head = nn.Linear(width, 10)

    def logits(self, x: Tensor, kept: list[Tensor]) -> Tensor:
        for norm, attention, up, down in self.blocks:
            normed = norm(x)
            x = x + attention(normed, normed, normed, need_weights=False)[0]
            x = x + down(self.activate(up(x), kept))
        return self.head(x.mean(1))


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )
