"""A compiled model is penalized exactly as an eager one, at every step."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ebr_lightning import EvidenceRegularizer, register_activation
from tests.reference import assert_near
from tests.tracing.harness import Model, gradients, linears
from tests.trainer.harness import SETTINGS, by_hand

NAMES = "relu relu6 leaky_relu elu selu celu gelu silu mish hardswish softplus"
NAMES += " tanh sigmoid softsign hardtanh hardsigmoid"
MODULES = "ReLU ReLU6 LeakyReLU ELU SELU CELU SiLU Mish Hardswish Hardtanh Hardsigmoid"
SPELLINGS = [
    *(
        getattr(home, name + suffix)
        for name in NAMES.split()
        for home in (F, torch, Tensor)
        for suffix in ("", "_")
        if hasattr(home, name + suffix)
    ),
    *(getattr(nn, name)(inplace=inplace) for name in MODULES.split() for inplace in (False, True)),
    *(nn.GELU(), nn.GELU("tanh"), nn.Softplus(2), nn.Tanh(), nn.Sigmoid(), nn.Softsign(), nn.PReLU()),
    *(nn.RReLU(0.2, 0.2), nn.Hardtanh(0, 3), torch.special.expit, torch.ops.aten.relu.default),
    lambda z: F.relu(input=z, inplace=True),
    lambda z: F.leaky_relu(z, 0.3, True),
    lambda z: F.elu(z, alpha=0.5),
]


def compare(model, inputs, backend="aot_eager", compiler=None, **options):
    """Returns the table."""
    torch.compiler.reset()
    results = []
    for is_compiled in (False, True):
        run = twin = copy.deepcopy(model)
        if is_compiled:
            run = compiler(twin) if compiler else torch.compile(twin, backend=backend, fullgraph=True)
        with EvidenceRegularizer(run, **SETTINGS, **options) as regularizer:
            found = []
            for x in inputs:
                regularizer.set_batch(x)
                loss = run(x).square().mean()
                found.append(gradients(twin, loss + regularizer.penalty(loss)))
        results.append((torch.stack(found), regularizer.summary()))
    (expected, eager_table), (actual, table) = results
    assert table == eager_table
    assert_near(actual, expected)
    return table


class Spelled(nn.Module):
    def __init__(self, activation):
        super().__init__()
        # In torch 2.11, torch.compile cannot call a tensor's method that a module holds as an attribute.
        self.method = activation.__name__ if inspect.ismethoddescriptor(activation) else None
        self.linear, self.activation = nn.Linear(5, 5), activation

    def forward(self, x):
        z = self.linear(x)
        return getattr(z, self.method)() if self.method else self.activation(z)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_every_spelling_of_every_activation(backend):
    model = Model(
        lambda m, x, note: m.head(sum(branch(x) for branch in m.branches)),
        branches=nn.ModuleList(map(Spelled, SPELLINGS)),
        **linears("head"),
    )
    table = compare(model, torch.randn(2, 9, 5), backend)
    assert table.count("strength") == len(SPELLINGS) > 60


@pytest.mark.parametrize(
    ("size", "backend"), [("small", "aot_eager"), ("large", "inductor")], indirect=["size"]
)
def test_masks_checkpoints_and_changing_lengths(size, backend):
    def run(m, x, note):
        return m.c(checkpoint(m.block, m.a(x).tanh(), use_reentrant=False))

    model = Model(run, block=nn.Sequential(nn.Linear(5, 5), nn.GELU(), nn.Linear(5, 5)), **linears("a", "c"))
    inputs = [torch.randn(3, length, 5) for length in (7, 4, 5, 9)]
    assert compare(model, inputs, backend, mask=lambda x: x[..., 0] > -0.5).count("strength") == 2


def test_a_head_that_the_loss_ignores_across_graph_breaks():
    def run(m, x, note):
        used, unused = m.a(x), m.b(x).relu()
        torch._dynamo.graph_break()
        used = used.tanh()
        torch._dynamo.graph_break()
        m.ignored = m.d(unused)
        return m.c(used)

    table = compare(
        Model(run, **linears("a", "b", "c", "d")),
        torch.randn(2, 9, 5),
        compiler=lambda model: torch.compile(model, backend="aot_eager"),
    )
    assert (table.count("strength"), table.count("does not reach the loss")) == (1, 1)


def branches(m, x, note):
    """Six layers that a graph can join, of which the loss reaches five and `layers` may pick some."""
    activations = [F.relu, torch.tanh, F.gelu, torch.tanh, torch.relu_, torch.tanh]
    heads = [head(act(wide(x))) for wide, act, head in zip(m.wide, activations, m.heads, strict=True)]
    m.ignored = heads.pop(2)
    return sum(heads).sigmoid()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"layers": ["wide.0", "wide.4", "wide.5"], "overrides": {"wide.4": {"strength": 7}}},
        {"mask": lambda x: x[..., 0] > -0.5},
        {"mask": lambda x: {"wide.0": x[..., 0] > 0, "wide.3": x[..., 1] > 0}},
    ],
    ids=["all", "some", "one mask", "a mask each"],
)
def test_layers_that_share_an_output_keep_their_own_gradients(options):
    widths = [16, 5, 20, 7, 17, 3]
    wide = nn.ModuleList(nn.Linear(5, width) for width in widths)
    model = Model(branches, wide=wide, heads=nn.ModuleList(nn.Linear(width, 1) for width in widths))
    compare(model, [torch.randn(3, length, 5) for length in (7, 4, 5)], **options)


def test_a_graph_that_ends_with_gradients_off():
    def run(m, x, note):
        y = m.c(m.b(m.a(x).tanh()).tanh())
        torch.set_grad_enabled(False)
        return y

    model, x = Model(run, **linears("a", "b", "c")), torch.randn(9, 5)
    expected = gradients(model, by_hand(model.a(x)) + by_hand(model.b(model.a(x).tanh())))
    torch.compiler.reset()
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        with torch.enable_grad():  # which switches them on again afterwards
            torch.compile(model, backend="aot_eager")(x)
        assert_near(gradients(model, regularizer.penalty()), expected)


def test_layers_that_are_joined_in_other_ways_from_step_to_step():
    def run(m, x, note):
        rows = (8, 9, 8, 9) if len(x) == 9 else (8, 9, 9, 8)
        return sum(m.head(m.towers[at](x[:count]).tanh()).sum() for at, count in enumerate(rows))

    model = Model(run, towers=nn.ModuleList(nn.Linear(5, 5) for _ in range(4)), **linears("head"))
    compare(
        model,
        [torch.randn(rows, 5) for rows in (9, 10, 9)],
        compiler=lambda model: torch.compile(model, backend="aot_eager", dynamic=False),
        overrides={"towers.2": {"strength": 7}},
    )


def test_a_block_that_starts_with_a_bias_keeps_its_input_s_neurons():
    block = Model(lambda m, x, note: m.out((x + m.bias).tanh()), **linears("out"))
    block.bias = nn.Parameter(torch.randn(6, 1))

    def compile_block(model):
        model[1].compile(backend="aot_eager")
        return model

    model = nn.Sequential(nn.Linear(5, 5), block)
    assert "strength" in compare(model, torch.randn(2, 4, 6, 5), compiler=compile_block)


def test_a_saturated_tanh_in_16_bits_keeps_its_gradient():
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 1)).bfloat16()
    nn.init.constant_(model[0].bias, -6)
    x, found = torch.randn(9, 5).bfloat16(), []
    torch.compiler.reset()
    with EvidenceRegularizer(model, **SETTINGS, revive=False) as regularizer:
        for run in (model, torch.compile(model, backend="aot_eager")):
            run(x)
            found.append(torch.autograd.grad(regularizer.penalty(), model[0].bias)[0])
    assert found[0].all()
    torch.testing.assert_close(*found, rtol=0.05, atol=0)


def test_two_regularizers_in_one_graph_keep_their_own_masks():
    nets = [nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5)) for _ in range(2)]
    x, masks = torch.randn(9, 5), [torch.arange(9) < 4, torch.arange(9) > 2]
    expected = [by_hand(net[0](x)[mask]) for net, mask in zip(nets, masks, strict=True)]
    torch.compiler.reset()
    with (
        EvidenceRegularizer(nets[0], **SETTINGS, mask=lambda _: masks[0]) as first,
        EvidenceRegularizer(nets[1], **SETTINGS, mask=lambda _: masks[1]) as second,
    ):
        first.set_batch(x), second.set_batch(x)
        torch.compile(lambda x: nets[0](x) + nets[1](x), backend="aot_eager", fullgraph=True)(x)
        assert_near(torch.stack([first.penalty(), second.penalty()]), torch.stack(expected))


def test_a_graph_has_one_output_for_layers_with_the_same_rows():
    outputs = []

    def count(graph, inputs):
        outputs.append(len(graph.graph.output_node().args[0]))
        return graph

    layers = [each for _ in range(6) for each in (nn.Linear(16, 16), nn.ReLU())]
    compare(nn.Sequential(*layers, nn.Linear(16, 1)), torch.randn(2, 9, 16), count)
    assert outputs == [2]


def test_identical_blocks_share_a_graph_and_keep_their_own_settings():
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    def compile_blocks(model):
        for block in model[1:4]:
            block.compile(backend=count, fullgraph=True)
        return model

    model = nn.Sequential(nn.Linear(5, 5), *(Spelled(nn.ReLU()) for _ in range(3)), nn.Linear(5, 1))
    table = compare(
        model, torch.randn(3, 9, 5), compiler=compile_blocks, overrides={"2.activation": {"strength": 7}}
    )
    assert len(graphs) == 1
    assert [line.split()[0] for line in table.splitlines() if "strength 7" in line] == ["2.linear"]


class Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z * (z > 0.1)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Sine(nn.Module):
    def forward(self, z):
        return torch.sin(30 * z)


class Swish(nn.Module):
    def forward(self, z):
        return z * z.sigmoid()


def test_registered_and_unknown_activations():
    register_activation(Sine)
    register_activation(Swish)
    model = Model(
        lambda m, x, note: m.d(Step.apply(m.c(m.swish(m.b(m.sine(m.a(x))))))),
        sine=Sine(),
        swish=Swish(),
        **linears("a", "b", "c", "d"),
    )
    table = compare(model, torch.randn(2, 9, 5))
    assert [line.split()[:2] for line in table.splitlines()[1:]] == [
        ["a", "Sine"],
        ["b", "Swish"],
        ["c", "skipped:"],
    ]


def test_activations_inside_control_flow_are_named():
    def run(m, x, note):
        hidden = m.a(x).relu()
        return m.c(torch.cond(x.sum() > 0, lambda h: m.b(h).tanh(), lambda h: h.clone(), (hidden,)))

    torch.compiler.reset()
    model = Model(run, **linears("a", "b", "c"))
    with EvidenceRegularizer(model) as regularizer:
        regularizer.penalty(
            torch.compile(model, backend="aot_eager", fullgraph=True)(torch.randn(9, 5)).sum()
        )
    assert "its activations run inside cond" in regularizer.summary()


def test_a_model_of_300_layers_compiles():
    model, x = nn.Sequential(*(Spelled(torch.tanh) for _ in range(300)), nn.Linear(5, 1)), torch.randn(9, 5)
    expected = sum(by_hand(model[at].linear(model[:at](x))) for at in range(300))
    torch.compiler.reset()
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        torch.compile(model, backend="eager", fullgraph=True)(x)
        assert regularizer.penalty().item() == pytest.approx(expected.item(), rel=1e-4)
