"""Networks that are broken by construction, and healthy ones, all but the pretrained for 14 x 14 images.

Those marked `held_out` had no part in choosing the limits of `ebr_lightning.monitors.findings`.
"""

import itertools
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn import init

Loss = Callable[[nn.Module, Tensor, Tensor], Tensor]


def classification(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x), y)


class Network(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    fault: str | None = None
    inputs: Callable[[Tensor], Any] = torch.clone
    """From standardised images to what the network is fed."""
    trained_at: float | None = None
    """The learning rate at which it is trained before the diagnosis."""
    loss: Loss = classification
    pretrained: bool = False
    held_out: bool = False


def mlp(depth: int, width: int, activation=nn.ReLU, inputs=196, outputs=10, bias=True) -> nn.Sequential:
    pairs = itertools.pairwise([inputs, *[width] * depth])
    hidden = [part for pair in pairs for part in (nn.Linear(*pair, bias), activation())]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def cnn(depth: int, width: int = 16, norm=nn.Identity) -> nn.Sequential:
    net = nn.Sequential(nn.Unflatten(1, (1, 14, 14)))
    for at, pair in enumerate(itertools.pairwise([1, *[width] * depth])):
        net.extend([nn.Conv2d(*pair, 3, 2 if at < 2 else 1, 1), norm(width), nn.ReLU()])
    return net.extend([nn.Flatten(), nn.Linear(16 * width, 10)])


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def residual_mlp(depth: int, norm=nn.Identity) -> nn.Sequential:
    blocks = [Residual(norm(32), *mlp(1, 32, inputs=32, outputs=32)) for _ in range(depth)]
    return nn.Sequential(nn.Linear(196, 32), *blocks, norm(32), nn.Linear(32, 10))


def resnet() -> nn.Sequential:
    """Each block's last BatchNorm starts at zero, as in timm's ResNets."""
    net = cnn(2, 32, nn.BatchNorm2d)
    for _ in range(8):
        convolutions = [(nn.Conv2d(32, 32, 3, 1, 1, bias=False), nn.BatchNorm2d(32)) for _ in range(2)]
        block = Residual(*convolutions[0], nn.ReLU(), *convolutions[1])
        init.zeros_(block[-1].weight)
        net.insert(-2, nn.Sequential(block, nn.ReLU()))
    return net


def transformer() -> nn.Sequential:
    blocks = [nn.TransformerEncoderLayer(32, 4, 128, 0, "gelu", batch_first=True) for _ in range(6)]
    return nn.Sequential(
        nn.Unflatten(1, (14, 14)), nn.Linear(14, 32), *blocks, nn.Flatten(), nn.Linear(448, 10)
    )


class TopK(nn.Module):
    def forward(self, z: Tensor) -> Tensor:
        values, places = z.topk(8)
        return torch.zeros_like(z).scatter(-1, places, values)


def altered(net: nn.Module, weight=None, bias=None, which: slice = slice(None)) -> nn.Module:
    """Applies in-place functions to the weights and biases of some linear and convolutional layers."""
    layers = [each for each in net.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
    for layer, (name, change) in itertools.product(layers[which], {"weight": weight, "bias": bias}.items()):
        if change is not None:
            change(getattr(layer, name).data)
    return net


def he(net: nn.Module, factor: float = 1) -> nn.Module:
    return altered(net, lambda weight: init.kaiming_normal_(weight).mul_(factor), init.zeros_)


def filled(value: float) -> Callable[[Tensor], Tensor]:
    return partial(init.constant_, val=value)


def of_rank(rank: int) -> Callable[[Tensor], Tensor]:
    return lambda weight: weight.copy_(torch.randn(len(weight), rank) @ weight[:rank] / rank**0.5)


def tiled(weight: Tensor) -> None:
    weight.copy_(weight[torch.arange(len(weight)) % 2])


def from_hub(name: str, part: str = "") -> nn.Module:
    from transformers import AutoModel

    return AutoModel.from_pretrained(name, dtype=torch.float32).get_submodule(part)


def language_model(name: str, part: str = "", held_out: bool = False) -> Network:
    def tokens(_: Tensor) -> Tensor:
        from transformers import AutoTokenizer

        text = topics["execmodel"]  # English prose that comes with Python
        tokenizer = AutoTokenizer.from_pretrained(name)
        return tokenizer(text, return_tensors="pt", truncation=True, max_length=512).input_ids.view(8, 64)

    return Network(name, partial(from_hub, name, part), inputs=tokens, pretrained=True, held_out=held_out)


def vision_model(name: str, held_out: bool = False) -> Network:
    def photographs(_: Tensor) -> Tensor:
        from sklearn.datasets import load_sample_images

        photos = torch.stack([torch.tensor(each) for each in load_sample_images().images]).movedim(3, 1)
        crops = torch.cat([photos[..., 100:324, left : left + 224] for left in (0, 208, 416)])
        return (crops / 255 - 0.45) / 0.225

    return Network(name, partial(from_hub, name), inputs=photographs, pretrained=True, held_out=held_out)


def binary(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return classification(model, x, y // 5) + 1e-4 * sum(each.square().sum() for each in model.parameters())


def reconstruction(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.mse_loss(model(x), x)


def sparse_reconstruction(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    code = model[:2](x)
    return F.mse_loss(model[2](code), x) + 0.002 * (code @ model[2].weight.norm(dim=0)).mean()


def one_large_feature(x: Tensor) -> Tensor:
    return x * torch.ones(196).index_fill(0, torch.tensor(100), 1e5)


def missing_values(x: Tensor) -> Tensor:
    return x.masked_fill(torch.rand_like(x) < 1e-3, torch.nan)


held_out = partial(Network, held_out=True)
_HIDDEN, _SECOND = slice(-1), slice(1, 2)

BROKEN = [
    Network("4 x 128 ReLU, N(0, 1) weights", lambda: altered(mlp(4, 128), init.normal_), "exploding"),
    Network("20 x 64 ReLU, twice He's weights", lambda: he(mlp(20, 64), 2), "exploding"),
    Network("30 residual blocks, no norm", lambda: he(residual_mlp(30)), "exploding"),
    held_out("6-layer CNN, N(0, 1) weights", lambda: altered(cnn(6), init.normal_), "exploding"),
    held_out(
        "5 x 64 GELU, U(0, 1) weights", lambda: altered(mlp(5, 64, nn.GELU), init.uniform_), "exploding"
    ),
    Network("24 x 32 ReLU, default weights", lambda: mlp(24, 32), "vanishing"),
    Network(
        "10 x 64 tanh, N(0, 0.01²) weights",
        lambda: altered(mlp(10, 64, nn.Tanh), partial(init.normal_, std=0.01)),
        "vanishing",
    ),
    Network("20-layer CNN, default weights", lambda: cnn(20), "vanishing"),
    Network("3 x 64 ReLU, all zeros", lambda: altered(mlp(3, 64), init.zeros_, init.zeros_), "vanishing"),
    held_out("12 x 64 sigmoid, default weights", lambda: mlp(12, 64, nn.Sigmoid), "vanishing"),
    held_out("24 x 48 SiLU, no biases", lambda: mlp(24, 48, nn.SiLU, bias=False), "vanishing"),
    Network(
        "3 x 64 tanh, pixels to 255", lambda: mlp(3, 64, nn.Tanh), "unscaled_inputs", lambda x: 82 * x + 73
    ),
    Network("3 x 64 ReLU, one feature of 1e5", lambda: mlp(3, 64), "unscaled_inputs", one_large_feature),
    Network("3 x 64 ReLU, inputs of 1e-5", lambda: mlp(3, 64), "unscaled_inputs", lambda x: x / 1e5),
    held_out(
        "2 x 64 GELU, inputs near 300", lambda: mlp(2, 64, nn.GELU), "unscaled_inputs", lambda x: x + 300
    ),
    held_out("3-layer CNN, 16-bit pixels", lambda: cnn(3), "unscaled_inputs", lambda x: 21_000 * x + 18_700),
    Network(
        "3 x 64 ReLU, constant weights", lambda: altered(mlp(3, 64), filled(0.01), filled(0)), "duplicate"
    ),
    Network(
        "3 x 64 tanh, two neurons repeated",
        lambda: altered(mlp(3, 64, nn.Tanh), tiled, which=_HIDDEN),
        "duplicate",
    ),
    held_out(
        "BatchNorm CNN, constant weights",
        lambda: altered(cnn(3, 16, nn.BatchNorm2d), filled(0.1)),
        "duplicate",
    ),
    Network("6 x 64 ReLU, weights of rank 1", lambda: altered(he(mlp(6, 64)), of_rank(1)), "collapsed_rank"),
    held_out(
        "4 x 128 tanh, second layer of rank 2",
        lambda: altered(mlp(4, 128, nn.Tanh), of_rank(2), which=_SECOND),
        "collapsed_rank",
    ),
    Network("3 x 64 ReLU, biases of -5", lambda: altered(mlp(3, 64), bias=filled(-5)), "dead"),
    Network("4 x 64 ReLU, trained at rate 0.2", lambda: mlp(4, 64), "dead", trained_at=0.2),
    Network(
        "2 x 32 ReLU, most biases of -3",
        lambda: altered(mlp(2, 32), bias=lambda bias: bias[2:].fill_(-3), which=_HIDDEN),
        "dead",
    ),
    held_out(
        "4 x 64 GELU, second biases of -8",
        lambda: altered(mlp(4, 64, nn.GELU), bias=filled(-8), which=_SECOND),
        "dead",
    ),
    Network(
        "6 x 128 tanh, N(0, 1) weights", lambda: altered(mlp(6, 128, nn.Tanh), init.normal_), "saturated"
    ),
    held_out(
        "4 x 64 sigmoid, N(0, 5²) weights",
        lambda: altered(mlp(4, 64, nn.Sigmoid), partial(init.normal_, std=5)),
        "saturated",
    ),
    Network("3 x 64 tanh, biases of 6", lambda: altered(mlp(3, 64, nn.Tanh), bias=filled(6)), "one_sided"),
    Network("3 x 64 ReLU, NaN weights", lambda: altered(mlp(3, 64), filled(torch.nan), which=_SECOND), "nan"),
    held_out("3 x 64 ReLU, missing values", lambda: mlp(3, 64), "nan", missing_values),
]

HEALTHY = [
    Network("fresh 4 x 128 ReLU", lambda: mlp(4, 128)),
    Network("fresh 20 x 64 ReLU, He's weights", lambda: he(mlp(20, 64))),
    Network("fresh ResNet, zeroed BatchNorm", resnet),
    Network("fresh 100 residual blocks", lambda: residual_mlp(100, nn.LayerNorm)),
    Network("fresh 4 x 64 tanh of one input", lambda: mlp(4, 64, nn.Tanh, 1), inputs=lambda x: x[:, 100:101]),
    held_out("fresh 10 x 64 tanh, Glorot's", lambda: altered(mlp(10, 64, nn.Tanh), init.xavier_uniform_)),
    held_out("fresh transformer", transformer),
    held_out(
        "fresh BatchNorm CNN, pixels to 255", lambda: cnn(6, 16, nn.BatchNorm2d), None, lambda x: 82 * x + 73
    ),
    Network("trained 4 x 128 ReLU", lambda: mlp(4, 128), trained_at=0.01),
    Network("trained 3 x 64 tanh", lambda: mlp(3, 64, nn.Tanh), trained_at=0.01),
    Network(
        "trained on two classes, with decay", lambda: mlp(4, 64, outputs=2), trained_at=3e-3, loss=binary
    ),
    Network(
        "sparse L1 autoencoder", lambda: mlp(1, 512, outputs=196), trained_at=3e-3, loss=sparse_reconstruction
    ),
    held_out("trained 4-layer CNN", lambda: cnn(4), trained_at=3e-3),
    held_out(
        "trained GELU autoencoder",
        lambda: mlp(3, 64, nn.GELU, 196, 196),
        trained_at=3e-3,
        loss=reconstruction,
    ),
    held_out(
        "sparse TopK autoencoder", lambda: mlp(1, 512, TopK, 196, 196), trained_at=3e-3, loss=reconstruction
    ),
    language_model("openai-community/gpt2"),
    language_model("google-t5/t5-small", "encoder"),
    language_model("distilbert/distilbert-base-uncased"),
    vision_model("microsoft/resnet-50"),
    language_model("google/flan-t5-small", "encoder", held_out=True),
    language_model("HuggingFaceTB/SmolLM2-135M-Instruct", held_out=True),
    vision_model("facebook/dinov2-small", held_out=True),
]
