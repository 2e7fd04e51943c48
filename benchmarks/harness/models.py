"""The networks, as users would write them."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness.data import CLASSES
from benchmarks.harness.spec import Method, Task

PRETRAINED = "facebook/dinov2-small"

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "gelu": nn.GELU}


def build(task: Task, method: Method, features: int, seed: int) -> nn.Module:
    """One seed gives the same weights under every method."""
    torch.manual_seed(seed)
    match task.model:
        case "mlp":
            return mlp(task, method, features, CLASSES)
        case "regression":
            return mlp(task, method, features, features)
        case "scalar" | "median" | "pinn":
            return mlp(task, method, features, 1)
        case "gaussian":
            return mlp(task, method, features, 2)
        case "cnn":
            return cnn(task, method)
        case "transformer":
            return Transformer(*task.widths)
        case "pretrained":
            return Pretrained()


def mlp(task: Task, method: Method, features: int, outputs: int) -> nn.Sequential:
    net = nn.Sequential(nn.Flatten())
    for inputs, width in itertools.pairwise((features, *task.widths)):
        norm = nn.BatchNorm1d(width) if method.batch_norm else nn.Identity()
        net.extend(
            [_linear(task, inputs, width), norm, _ACTIVATIONS[task.activation](), nn.Dropout(method.dropout)]
        )
    return net.append(_linear(task, task.widths[-1], outputs))


def cnn(task: Task, method: Method) -> nn.Sequential:
    """Convolutions of stride 2 with `task.widths` channels, and a linear head."""
    net, side = nn.Sequential(nn.Unflatten(1, (1, 28))), 28
    for inputs, width in itertools.pairwise((1, *task.widths)):
        norm = nn.BatchNorm2d(width) if method.batch_norm else nn.Identity()
        net.extend([nn.Conv2d(inputs, width, 3, stride=2, padding=1), norm, _ACTIVATIONS[task.activation]()])
        side = (side + 1) // 2
    return net.extend([nn.Flatten(), nn.Linear(task.widths[-1] * side**2, CLASSES)])


class Transformer(nn.Module):
    """Two stock GELU encoder layers over sixteen patches of 7 x 7 pixels."""

    def __init__(self, width: int, feedforward: int) -> None:
        super().__init__()
        self.embed = nn.Conv2d(1, width, 7, stride=7)
        self.positions = nn.Parameter(0.02 * torch.randn(16, width))
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 4, feedforward, **options) for _ in range(2))
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, CLASSES))

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.embed(images[:, None]).flatten(2).mT + self.positions
        return self.head(self.blocks(tokens).mean(1))


class Pretrained(nn.Module):
    """DINOv2-small (22M parameters, 18,432 GELU neurons) on images of 56 x 56 pixels, with a new head."""

    def __init__(self) -> None:
        from transformers import AutoModel

        super().__init__()
        self.backbone = AutoModel.from_pretrained(PRETRAINED).train()
        self.head = nn.Linear(self.backbone.config.hidden_size, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        pixels = F.interpolate(images[:, None], size=56, mode="bilinear").expand(-1, 3, -1, -1)
        return self.head(self.backbone(pixels).pooler_output)


def _linear(task: Task, inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    if task.init != "default":
        (nn.init.xavier_uniform_ if task.init == "glorot" else nn.init.kaiming_uniform_)(layer.weight)
        nn.init.zeros_(layer.bias)
    layer.weight.detach().mul_(task.gain)
    return layer
