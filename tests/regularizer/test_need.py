"""The default strength backs off in a healthy net, and holds one that loses neurons."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ebr_lightning import EvidenceRegularizer, LoopRegularizer
from ebr_lightning.options import default_strength
from ebr_lightning.regularizer.strength import GAIN
from tests.regularizer.test_strength import mlp
from tests.tracing.harness import Model


def strengths_of(model, inputs, **options):
    """At each step, as a multiple of `GAIN` times the size of the gradient. The weights do not move."""
    found = []
    with EvidenceRegularizer(model, **options) as regularizer:
        for x in inputs:
            (model(x).sum() + regularizer.penalty()).backward()
            # Each row sends the head's weights back as its gradient.
            size = len(x) * model[-1].weight.abs().sum().item() / math.sqrt(model[-1].in_features)
            found.append(regularizer.strength / GAIN / size)
        return found, regularizer.summary()


def test_a_tanh_net_starts_strong_fades_while_it_has_evidence_and_returns_when_it_loses_it():
    model, varied, faint = mlp(sizes=(3, 20, 1)), 9 * torch.randn(64, 3), torch.zeros(64, 3)
    found = strengths_of(model, [varied] * 100 + [faint] * 280)[0]
    assert found[2:17:2] == pytest.approx([0.1 / 2**each for each in range(1, 9)], rel=1e-4)
    assert found[99] == pytest.approx(0.1 / 1024, rel=1e-4)
    assert found[120] == pytest.approx(0.1 / 512, rel=1e-4)  # after the measurements at steps 104 and 117
    assert found[-1] == pytest.approx(0.1, rel=1e-4)


@pytest.mark.parametrize("is_healthy", [False, True])
def test_a_relu_net_starts_weak_and_grows_only_if_it_lacks_evidence(is_healthy):
    model = mlp(nn.ReLU, (3, 20, 1))
    nn.init.zeros_(model[0].bias)
    found = strengths_of(model, [torch.randn(64, 3) * (9 if is_healthy else 1e-3)] * 17)[0]
    growth = 1 if is_healthy else 2
    assert found[2::2] == pytest.approx([0.2 / 1024 * growth**each for each in range(1, 9)], rel=1e-4)


@pytest.mark.parametrize(("depth", "growth"), [(10, 2**8), (11, 1)])
def test_a_deep_relu_net_is_allowed_more_shortfall(depth, growth):
    model = mlp(nn.ReLU, (2, *[2] * depth, 1))
    for layer in model[::2]:  # each layer hands on z and -z
        layer.weight.data = torch.tensor([[1.0, -1], [-1, 1]])[: layer.out_features]
        nn.init.zeros_(layer.bias)
    # Half the rows give each side 0.064 of evidence, which is a fifth short of the threshold.
    x = torch.tensor([[1.0, 0], [0, 1]]).repeat(32, 1) * math.atanh(0.064)
    found = strengths_of(model, [x] * 17)[0]
    assert found[-1] == pytest.approx(default_strength(False, 2, depth) / 1024 * growth, rel=1e-4)


@pytest.mark.parametrize(
    ("dies_at", "is_resumed", "most"), [(0, False, 1), (3, False, 1), (2, False, 64), (2, True, 64)]
)
def test_only_neurons_that_die_in_the_first_updates_take_the_need_above_one(dies_at, is_resumed, most):
    model, x = mlp(nn.ReLU, (3, 20, 1)), 9 * torch.randn(64, 3)
    regularizer = EvidenceRegularizer(model)
    for step in range(200):
        if step == dies_at:
            model[0].bias.data[:6] = -1e3
        if is_resumed and step in (1, 9):
            regularizer.detach()
            state, regularizer = regularizer.state_dict(), EvidenceRegularizer(model)
            regularizer.load_state_dict(state)
        (model(x).sum() + regularizer.penalty()).backward()
    size = len(x) * model[-1].weight.abs().sum().item() / math.sqrt(20)
    assert regularizer.strength == pytest.approx(
        default_strength(False, 20, 1) * GAIN * size * most, rel=1e-4
    )


def test_a_sparse_layer_is_not_taken_for_dying_when_a_batch_is_shorter():
    model, x = mlp(nn.ReLU, (20, 20, 1)), torch.eye(20)  # each row turns one neuron on, faintly
    model[0].weight.data, model[0].bias.data = 1.1 * torch.eye(20), -torch.ones(20)
    found = strengths_of(model, [x, x[:10]] + [x] * 120)[0]
    assert found[-1] == pytest.approx(default_strength(False, 20, 1), rel=1e-3)


@pytest.mark.parametrize(("optimizer", "most"), [(torch.optim.Adam, 64), (torch.optim.SGD, 1)])
def test_the_need_stays_low_where_the_optimizer_is_known_to_be_sgd(optimizer, most):
    model, x = mlp(nn.ReLU, (3, 20, 1)), 9 * torch.randn(64, 3)
    optimizer = optimizer(model.parameters(), 0.0)
    with LoopRegularizer(model, optimizer) as regularizer:
        for _ in range(100):  # the slower need takes 20 measurements to reach 1
            regularizer.logs()  # so that the last step is logged alone
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
            model[0].bias.data[:6] = -1e3
    size = len(x) * model[-1].weight.abs().sum().item() / math.sqrt(20)
    expected = default_strength(False, 20, 1) * GAIN * size * most
    assert regularizer.logs()["ebr/strength"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("activation", "rows", "options", "held"),
    [
        (nn.ReLU, 64, {}, 0.25**4),
        (nn.Tanh, 64, {}, 0.25**4),
        (nn.ReLU, 2, {}, 0),  # a quarter of healthy neurons would be off in both rows too
        (nn.ReLU, 64, {"revive": False}, 0),
    ],
)
def test_a_layer_keeps_the_peak_strength_by_its_share_of_lost_neurons(activation, rows, options, held, size):
    model, half = mlp(activation, (3, 20, 1)), 9 * torch.randn(rows // 2, 3)
    model[0].bias.data = torch.tensor([0.0] * 15 + [-1e3] * 5)
    with EvidenceRegularizer(model, **options) as regularizer:
        for scale in [1] + [1e-6] * 15:
            (scale * model(torch.cat([half, -half])).sum() + regularizer.penalty()).backward()
    peak = rows * model[-1].weight.abs().sum().item() / math.sqrt(20)
    base = default_strength(activation is nn.Tanh, 20, 1)
    assert regularizer.strength / (base * GAIN * peak) == pytest.approx(held, abs=1e-6)


def test_most_of_a_dead_residual_block_is_revived_though_the_net_fits_without_it():
    def forward(m, x, note):
        for block in m.blocks:
            x = x + block(x)
        return m.head(x)

    blocks = nn.ModuleList(mlp(nn.ReLU, (8, 32, 8)) for _ in range(4))
    model, x = Model(forward, blocks=blocks, head=nn.Linear(8, 4)), torch.randn(128, 8)
    blocks[0][0].bias.data -= 4
    assert (blocks[0][0](x) > 0).sum() == 0
    optimizer = torch.optim.Adam(model.parameters(), 5e-3, fused=True)
    with EvidenceRegularizer(model) as regularizer:
        for _ in range(300):
            optimizer.zero_grad()
            ((loss := F.cross_entropy(model(x), x[:, :4].argmax(1))) + regularizer.penalty()).backward()
            optimizer.step()
    assert loss < 0.01
    assert (blocks[0][0](x) > 0).any(0).float().mean() > 0.5


@pytest.mark.parametrize(("depth", "width", "power"), [(10, 16, 1), (20, 16, 1 / 16), (20, 40, 1 / 4)])
def test_a_deep_tanh_net_keeps_some_strength_however_healthy(depth, width, power):
    model = mlp(sizes=(3, *[width] * depth, 1))
    for layer in model[:-1:2]:
        nn.init.orthogonal_(layer.weight, 2)
        nn.init.zeros_(layer.bias)
    found = strengths_of(model, [torch.randn(64, 3)] * 70)[0]
    assert found[-1] == pytest.approx(2 / width / 1024**power, rel=1e-4)


@pytest.mark.parametrize(("depth", "base"), [(2, 0.2), (4, 0.1), (20, 0.004)])
def test_the_table_shows_the_base_that_is_used(depth, base):
    found, table = strengths_of(mlp(nn.ReLU, (3, *[20] * depth, 1)), [torch.ones(64, 3)] * 70)
    assert found[-1] == pytest.approx(base, rel=1e-4)
    assert table.count(f"strength {base} x task") == depth
