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


def _bare(wiring, **shapes):
    return Net(wiring, **{name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()})


def _packed(m, x):
    lengths = 1 + (x[:, :-1, 0] > 0).sum(1)
    packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    outputs, hidden = m.rnn(packed)
    return nn.utils.rnn.pad_packed_sequence(outputs, batch_first=True)[0].sum(1)[:, 1:4] + hidden.sum(0)


def _packed_experts(m, x):
    chosen = (x[:, 0] > 0).long()
    hidden = torch.zeros_like(x)
    for expert in chosen.unique():
        hidden[chosen == expert] = nn.functional.linear(x[chosen == expert], m.up[expert])
    return (hidden.tanh()[:, None] @ m.down[chosen])[:, 0]


def _vision_transformer(m, x):
    tokens = torch.cat([m.token.expand(len(x), -1, -1), x], 1) + m.positions
    return (m.gain * tokens * tokens.square().mean(-1, keepdim=True).rsqrt()).tanh().prod(1)


def _attention(m, x):
    x = x.transpose(0, 1)
    return m.attention(x[:1], x, x, need_weights=False)[0][0]


def _shifts_in_place(m, x):
    hidden = m.first(x)
    hidden[:, 0] += m.head.bias
    hidden += m.first.bias
    return m.head(hidden.tanh().sum(1))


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
    "wide cnn": (lambda: _headed(nn.Conv2d(1, 8, 1), nn.Tanh(), nn.Conv2d(8, 1, 2), width=6), (1, 4, 3)),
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
    "lstm": (
        lambda: Net(
            lambda m, x: m.rnn(x)[0][:, -1],
            rnn=nn.LSTM(2, 3, 2, batch_first=True, bidirectional=True, proj_size=2),
        ),
        (4, 2),
    ),
    "packed gru": (lambda: Net(_packed, rnn=nn.GRU(2, 3, bidirectional=True)), (4, 2)),
    "cross-attention": (
        lambda: Net(_attention, attention=nn.MultiheadAttention(4, 2, add_bias_kv=True)),
        (4, 4),
    ),
    "transposed": (
        lambda: _headed(nn.ConvTranspose2d(4, 2, (2, 3), (2, 1), (0, 1), 1, 2, dilation=(1, 2)), width=50),
        (4, 2, 2),
    ),
    "bare matrices": (lambda: _bare(lambda m, x: (x @ m.w + m.b).tanh() @ m.w.T, w=(3, 2), b=2), (3,)),
    "tokens and gains": (
        lambda: _bare(_vision_transformer, token=(1, 1, 3), positions=(4, 3), gain=3),
        (3, 3),
    ),
    "overlapping windows": (lambda: _bare(lambda m, x: x @ m.w[::2].unfold(0, 2, 1), w=8), (3,)),
    "packed experts": (lambda: _bare(_packed_experts, up=(2, 3, 3), down=(2, 3, 3)), (3,)),
    "called as forward": (lambda: _two_layers(lambda m, x: m.head.forward(m.first.forward(x).tanh())), (3,)),
    "weight as input": (lambda: _two_layers(lambda m, x: m.head(x @ m.first(m.first.weight))), (3,)),
    "shifted in place": (lambda: _two_layers(_shifts_in_place), (2, 3)),
    "weight norm": (
        lambda: _headed(nn.utils.parametrizations.weight_norm(nn.Linear(3, 4)), nn.PReLU(), width=4),
        (3,),
    ),
}
# These have weights with no rule, or rows that the samples share.
ONE_BY_ONE = {
    "indexed positions",
    "repeated positions",
    "shifted in place",
    "overlapping windows",
    "packed experts",
    "weight as input",
    "weight norm",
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
