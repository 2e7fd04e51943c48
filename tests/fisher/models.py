"""Small float64 models that between them use every rule and every awkward way of calling a layer."""

import torch
from torch import nn


class Net(nn.Module):
    """Named layers and a function that wires them."""

    def __init__(self, wiring, **layers):
        super().__init__()
        self.wiring = wiring
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *args, **kwargs):
        return self.wiring(self, *args, **kwargs)


def mlp():
    return nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 4, bias=False), nn.ReLU(), nn.Linear(4, 3))


def cnn():
    return nn.Sequential(
        nn.Conv2d(2, 3, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(3, 4, 2),
        nn.Flatten(),
        nn.Linear(16, 3),
    )


def _headed(*layers, width):
    return nn.Sequential(*layers, nn.Flatten(), nn.Tanh(), nn.Linear(width, 3))


def _tied_language_model():
    model = nn.Sequential(nn.Embedding(4, 3), nn.Tanh(), nn.Linear(3, 4))
    model[2].weight = model[0].weight
    return model


def _positions(lookup):
    def wiring(m, x):
        return m.head((x + lookup(m.table, x)).tanh().flatten(1))

    return Net(wiring, table=nn.Embedding(4, 2), head=nn.Linear(8, 3))


def _experts(m, x):
    hidden = torch.zeros_like(x)
    for expert, rows in ((m.left, [i for i in range(len(x)) if x[i, 0] > 0]), (m.right, x[:, 0] <= 0)):
        hidden[rows] = expert(x[rows])
    return m.head((m.shared(x) + hidden).tanh())


def _two_layers(wiring):
    return Net(wiring, first=nn.Linear(3, 3), head=nn.Linear(3, 3))


def _with_frozen(*names):
    model = mlp()
    for name in names:
        model.get_parameter(name).requires_grad_(False)
    return model


# Name: the model, and one sample's shape or, for tokens, [vocabulary, length].
# Lengths of 4, the size of a batch, make layouts ambiguous on purpose.
CASES = {
    "mlp": (mlp, (5,)),
    "cnn": (cnn, (2, 6, 6)),
    "frozen": (lambda: _with_frozen("0.weight", "4.bias"), (5,)),
    "3-D input, in-place ReLU": (lambda: _headed(nn.Linear(9, 8), nn.ReLU(inplace=True), width=16), (2, 9)),
    "conv, in-place ReLU": (
        lambda: _headed(nn.Conv1d(2, 3, 2, stride=2), nn.ReLU(inplace=True), width=9),
        (2, 7),
    ),
    "grouped, dilated": (
        lambda: _headed(nn.Conv2d(4, 6, (2, 3), (1, 2), 1, (2, 1), groups=2), width=36),
        (4, 3, 3),
    ),
    "same, reflected": (
        lambda: _headed(nn.Conv1d(2, 2, 4, padding="same", padding_mode="reflect"), width=10),
        (2, 5),
    ),
    "conv3d, one position": (lambda: _headed(nn.Conv3d(2, 4, 2, groups=2), width=4), (2, 2, 2, 2)),
    "many channels": (
        lambda: _headed(nn.Conv2d(16, 2, 2, (2, 1), 1, (1, 2), groups=2, padding_mode="circular"), width=18),
        (16, 4, 3),
    ),
    "conv, view": (lambda: Net(lambda m, x: m.conv(x).view(len(x), -1), conv=nn.Conv2d(2, 2, 2)), (2, 3, 2)),
    "batch norm": (
        lambda: _headed(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.ReLU(inplace=True), width=12),
        (2, 3, 3),
    ),
    "flat batch norm": (lambda: _headed(nn.BatchNorm1d(3), nn.Dropout(), width=3), (3,)),
    "group, instance norm": (
        lambda: _headed(nn.GroupNorm(2, 4), nn.Tanh(), nn.InstanceNorm1d(4, affine=True), width=12),
        (4, 3),
    ),
    "layer, RMS norm": (lambda: _headed(nn.LayerNorm((2, 3)), nn.RMSNorm(3), width=6), (2, 3)),
    "embedding": (lambda: _headed(nn.Embedding(3, 2, padding_idx=0), width=10), [3, 5]),
    "tied": (_tied_language_model, [4, 3]),
    "called twice": (lambda: _two_layers(lambda m, x: m.head(m.first(input=m.first(x).tanh()))), (3,)),
    "unused call": (lambda: _two_layers(lambda m, x: (m.first(2 * x), m.head(m.first(x)))[1]), (3,)),
    "flattened rows": (
        lambda: _two_layers(lambda m, x: m.head(m.first(x.view(-1, 3)).view_as(x).prod(1))),
        (2, 3),
    ),
    "sequence first": (lambda: _two_layers(lambda m, x: m.head(m.first(x.transpose(0, 1)).prod(0))), (4, 3)),
    "broadcast positions": (lambda: _positions(lambda table, x: table(torch.arange(4)[None])), (4, 2)),
    "unbatched positions": (lambda: _positions(lambda table, x: table(torch.arange(4))), (4, 2)),
    "indexed positions": (lambda: _positions(lambda table, x: table(torch.arange(4)[None])[0]), (4, 2)),
    "repeated positions": (
        lambda: _positions(lambda table, x: table(torch.arange(4)[None]).repeat(len(x), 1, 1)),
        (4, 2),
    ),
    "prototypes": (
        lambda: _two_layers(lambda m, x: m.first(x) @ m.head(torch.arange(12.0).double().sin().view(4, 3)).T),
        (3,),
    ),
    "experts": (
        lambda: Net(_experts, **{n: nn.Linear(3, 3) for n in ("left", "right", "shared", "head")}),
        (3,),
    ),
}


def build(name, samples=4):
    """The model, with no parameter or statistic at its initial 0 or 1, and a batch."""
    torch.manual_seed(0)
    make, shape = CASES[name]
    model = make().double()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.3 * torch.rand_like(tensor) - 0.1
    if isinstance(shape, list):
        return model, torch.randint(shape[0], (samples, shape[1]))
    return model, torch.randn(samples, *shape, dtype=torch.float64)
