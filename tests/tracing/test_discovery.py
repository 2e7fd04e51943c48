"""Each model must get the penalty of exactly its hidden activations, along the right axis."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from ebr_lightning import EvidenceRegularizer, register_activation
from tests.reference import assert_near
from tests.tracing.harness import Model, check, gradients, linears, overwritten_later
from tests.trainer.harness import SETTINGS

ACTIVATIONS = [
    *(
        (each, "tanh")
        for each in (torch.tanh, F.tanh, torch.Tensor.tanh_, F.relu, torch.relu_, F.silu, F.mish)
    ),
    *(
        (each, "tanh")
        for each in (nn.Tanh(), nn.ReLU(True), nn.SiLU(True), nn.GELU(), nn.GELU("tanh"), nn.PReLU())
    ),
    *(
        (each, "tanh")
        for each in (nn.LeakyReLU(0.3), nn.LeakyReLU(0.3, True), nn.ELU(inplace=True), nn.ReLU6())
    ),
    *(
        (each, "tanh")
        for each in (nn.SELU(True), nn.CELU(), nn.Softplus(), nn.Hardswish(True), nn.Mish(True))
    ),
    *((each, "sigmoid") for each in (nn.Sigmoid(), torch.sigmoid, torch.sigmoid_)),
    (nn.Softsign(), "softsign"),
    (nn.Hardtanh(), "hardtanh"),
    (nn.Hardtanh(-0.5, 1.0, True), lambda z: (F.hardtanh(z, -0.5, 1.0) - 0.25) / 0.75),
    (nn.Hardsigmoid(), lambda z: 2 * F.hardsigmoid(z) - 1),
]


@pytest.mark.parametrize(
    ("activation", "evidence"), ACTIVATIONS, ids=lambda each: getattr(each, "__name__", str(each))
)
@pytest.mark.parametrize("shape", [(20, 5), (4, 5, 5)], ids=["matrix", "tokens"])
def test_every_activation(activation, evidence, shape, size):
    model = Model(lambda m, x, note: m.b(m.act(note(m.a(x), evidence=evidence))), **linears("a", "b"))
    model.act = activation
    check(model, torch.randn(shape) * 2)


def residual(m, x, note):
    out = m.relu(note(m.bn1(m.conv1(x)), neuron_dim=1))
    out = m.bn2(m.conv2(out))
    out += x
    return m.head(m.relu(note(out, neuron_dim=1)).mean((2, 3)))


def unassigned_in_place(m, x, note):
    z = note(m.a(x))
    alias = z[:, :2]
    z.relu_()
    return m.b(z) * alias.sum(1, keepdim=True)


def gated(m, x, note):
    value, gate = m.wide(x).chunk(2, -1)
    return m.b(torch.tanh(note(value)) * torch.sigmoid(note(gate, evidence="sigmoid")))


def recurrent(m, x, note):
    steps = []
    for _ in range(3):
        steps.append(m.a(x))
        x = torch.tanh(steps[-1])
    note(torch.cat(steps))
    return m.b(x)


def two_heads(m, x, note):
    hidden = F.relu(note(m.a(x)))
    return torch.sigmoid(m.b(hidden)) + m.c(hidden)


def both_first(m, x, note):
    value, gate = note(m.a(x)), m.frozen(x)
    return m.b(F.silu(value) * gate)


def one_embedding(m, x, note):
    embedding = note(m.a(x))
    return m.c(m.b(F.silu(embedding)) + m.c(F.silu(embedding)))


def bare_matrix_loop(m, x, note):
    state, steps = torch.zeros_like(x[:, 0]), []
    for step in m.a(x).unbind(1):
        steps.append(step + state @ m.c.weight.T)
        state = torch.tanh(steps[-1])
    note(torch.cat(steps))
    return m.b(state)


def added_onto(m, x, note):
    z = note(m.a(x))
    z += m.b(F.relu(z))
    return m.c(z)


def film(m, x, note):
    hidden = m.conv(x)
    scale, shift = m.wide(x.mean(2))[..., None].chunk(2, 1)
    return m.out(F.silu(note(hidden * scale + shift, neuron_dim=1)))


def transposed_half(m, x, note):
    half = m.wide(x).transpose(1, 2).chunk(2, 1)[0]
    return m.b(F.silu(note(half, neuron_dim=1)).transpose(1, 2))


def soft_capped_attention(m, x, note):
    values = m.b(F.relu(note(m.a(x))))
    scores = torch.tanh(values @ values.transpose(1, 2))[:, None].mul(2).sigmoid()
    return m.c(scores[:, 0] @ values)


def frozen():
    return nn.Linear(5, 5).requires_grad_(False)


def convolution(dimensions):
    kind = getattr(nn, f"Conv{dimensions}d")
    model = Model(
        lambda m, x, note: m.b(F.relu(note(m.a(x), neuron_dim=1))), a=kind(2, 4, 1), b=kind(4, 2, 1)
    )
    return model, (4, 2, *[4] * dimensions)


MODELS = {
    "residual": lambda: (
        Model(
            residual,
            **{f"conv{i}": nn.Conv2d(4, 4, 3, padding=1) for i in (1, 2)},
            **{f"bn{i}": nn.BatchNorm2d(4) for i in (1, 2)},
            relu=nn.ReLU(inplace=True),
            head=nn.Linear(4, 2),
        ),
        (4, 4, 4, 4),
    ),
    "conv1d": lambda: convolution(1),
    "conv2d": lambda: convolution(2),
    "conv3d": lambda: convolution(3),
    "transposed, all axes alike": lambda: (
        Model(
            lambda m, x, note: m.b(F.gelu(note(m.conv(x).transpose(1, 2)))),
            conv=nn.Conv1d(5, 5, 1),
            **linears("b"),
        ),
        (5, 5, 5),
    ),
    "conditioned convolution": lambda: (
        Model(
            lambda m, x, note: m.b(F.silu(note(m.conv(x) + m.a(x[:, 0, 0])[..., None, None], neuron_dim=1))),
            conv=nn.Conv2d(5, 5, 1),
            **linears("a", "b"),
        ),
        (5, 5, 5, 5),
    ),
    "in place, result unused": lambda: (Model(unassigned_in_place, **linears("a", "b")), (20, 5)),
    "overwritten later": lambda: (Model(overwritten_later, **linears("a", "b")), (20, 5)),
    "in-place ops after a view": lambda: (
        Model(lambda m, x, note: m.b(F.silu(note(m.a(x)), inplace=True).mul_(2)), **linears("a", "b")),
        (4, 5, 5),
    ),
    "another layer runs between": lambda: (Model(both_first, frozen=frozen(), **linears("a", "b")), (20, 5)),
    "adapter on a frozen layer": lambda: (
        Model(
            lambda m, x, note: m.b(F.relu(note(m.a(x) + m.frozen(x)))), frozen=frozen(), **linears("a", "b")
        ),
        (20, 5),
    ),
    "one tensor activated twice": lambda: (Model(one_embedding, **linears("a", "b", "c")), (20, 5)),
    "loop over a bare matrix": lambda: (Model(bare_matrix_loop, **linears("a", "b", "c")), (9, 3, 5)),
    "added onto in place": lambda: (Model(added_onto, **linears("a", "b", "c")), (20, 5)),
    "FiLM": lambda: (
        Model(film, conv=nn.Conv1d(5, 5, 1), wide=nn.Linear(5, 10), out=nn.Conv1d(5, 1, 1)),
        (4, 5, 7),
    ),
    "transposed half": lambda: (Model(transposed_half, wide=nn.Linear(5, 10), **linears("b")), (4, 7, 5)),
    "attention scores": lambda: (Model(soft_capped_attention, **linears("a", "b", "c")), (4, 7, 5)),
    "additive attention": lambda: (
        Model(
            lambda m, x, note: m.c(note(m.a(x)[:, None] + m.b(x)[:, :, None]).tanh()),
            **linears("a", "b", "c"),
        ),
        (4, 5, 5),
    ),
    "gated": lambda: (Model(gated, wide=nn.Linear(5, 10), **linears("b")), (20, 5)),
    "recurrent": lambda: (Model(recurrent, **linears("a", "b")), (20, 5)),
    "two heads": lambda: (Model(two_heads, **linears("a", "b", "c")), (20, 5)),
    "parametrized": lambda: (
        Model(lambda m, x, note: m.b(F.relu(note(m.a(x)))), a=spectral_norm(nn.Linear(5, 5)), **linears("b")),
        (20, 5),
    ),
    "frozen norm": lambda: (
        Model(
            lambda m, x, note: m.b(F.relu(note(m.norm(m.a(x))))),
            norm=nn.LayerNorm(5).requires_grad_(False),
            **linears("a", "b"),
        ),
        (20, 5),
    ),
    "perceptual loss": lambda: (
        Model(
            lambda m, x, note: m.critic(torch.sigmoid(m.b(F.relu(note(m.a(x)))))),
            critic=nn.Sequential(nn.Linear(5, 5), nn.ReLU(), nn.Linear(5, 5)).requires_grad_(False),
            **linears("a", "b"),
        ),
        (20, 5),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_architectures(name, size):
    model, shape = MODELS[name]()
    check(model, torch.randn(shape))


@pytest.mark.parametrize("name", MODELS)
def test_compiling_after_an_eager_step_finds_the_same_layers(name):
    model, shape = MODELS[name]()
    x, results = torch.randn(shape), []
    torch.compiler.reset()
    with EvidenceRegularizer(model.eval(), **SETTINGS) as regularizer:
        model.training = True  # its layers stay in eval mode, so that a pass changes no state
        for run in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
            results.append(
                (gradients(model, run(x).square().mean() + regularizer.penalty()), regularizer.summary())
            )
    (expected, eager_table), (actual, compiled_table) = results
    assert compiled_table == eager_table
    assert_near(actual, expected)


@pytest.mark.needs("triton")
def test_in_place_residual_block_through_triton(size):
    model, shape = MODELS["residual"]()
    check(model, torch.randn(shape), backend="triton")


def test_stock_transformer_with_padding(size):
    def run(m, x, note):
        keep = x[..., 0] > -0.5
        hooks = [
            layer.linear1.register_forward_hook(lambda _, inputs, z: note(z, mask=keep))
            for layer in m.encoder.layers
        ]
        pooled = m.encoder(x).mean(1)
        for hook in hooks:
            hook.remove()
        return m.head(torch.tanh(note(m.pooler(pooled))))

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True), 2)
    model = Model(run, encoder=encoder, pooler=nn.Linear(8, 8), head=nn.Linear(8, 2))
    check(model, torch.randn(6, 7, 8), mask=lambda x: x[..., 0] > -0.5)
    check(model, torch.randn(6, 7, 8), mask=lambda x: {"encoder": x[..., 0] > -0.5})


class Radial(nn.Module):
    def __init__(self):
        super().__init__()
        self.centers = nn.Parameter(torch.randn(7, 5))

    def forward(self, x):
        return (-(x[:, None] - self.centers).square().mean(-1)).exp()


class Swish(nn.Module):
    def forward(self, z):
        return z * torch.sigmoid(z)


def test_registered_activations(size):
    register_activation(Radial, "radial")
    register_activation(Swish)
    model = Model(
        lambda m, x, note: m.b(m.swish(note(m.a(note(m.units(x), evidence="radial"))))),
        units=Radial(),
        a=nn.Linear(7, 5),
        swish=Swish(),
        b=nn.Linear(5, 5),
    )
    check(model, torch.randn(20, 5))
