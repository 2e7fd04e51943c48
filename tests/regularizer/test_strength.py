"""The default strength follows the task."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ebr_lightning import EvidenceRegularizer, LoopRegularizer
from ebr_lightning.options import default_strength
from ebr_lightning.regularizer.strength import GAIN
from tests.reference import assert_near, reference_penalty
from tests.tracing.harness import Model, gradients
from tests.trainer.harness import Net, assert_same_weights, loader, trained

DEFAULTS = {"strength": None, "threshold_fraction": 0.2}


def mlp(activation=nn.Tanh, sizes=(3, 12, 12, 1)):
    layers = [each for pair in itertools.pairwise(sizes) for each in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def size_of(loss, hidden):
    (gradient,) = torch.autograd.grad(loss, hidden, retain_graph=True)
    return gradient.abs().sum().item() / math.sqrt(hidden.shape[-1])


def test_the_first_step_measures_and_the_second_follows(size):
    model, x = mlp(), torch.randn(64, 3)
    first = model[0](x)
    second = model[2](first.tanh())
    loss = 7 * model[4](hidden := second.tanh()).square().mean()
    strength = default_strength(True, 12, 2) * GAIN * size_of(loss, hidden)
    penalty = sum(reference_penalty(z, strength=strength, threshold_fraction=0.4) for z in (first, second))
    expected = [gradients(model, 7 * model(x).square().mean()), gradients(model, loss + penalty)]
    with EvidenceRegularizer(model, threshold_fraction=0.4) as regularizer:
        for each in expected:
            assert_near(gradients(model, 7 * model(x).square().mean() + regularizer.penalty()), each)
        assert regularizer.strength == pytest.approx(strength, rel=1e-5)
        assert "x task" in regularizer.summary()


def run(model, change=lambda loss: loss, weight=1.0, forward=None, steps=30, rate=0.05):
    """Returns each step's strength."""
    generator, strengths = torch.Generator().manual_seed(0), []
    optimizer = torch.optim.SGD(model.parameters(), rate)
    with EvidenceRegularizer(model, **DEFAULTS) as regularizer:
        for _ in range(steps):
            x = torch.randn(64, 3, generator=generator).requires_grad_()
            loss = change(F.mse_loss((forward or model)(x), x.detach()[:, :1].sin()))
            optimizer.zero_grad()
            (weight * (loss + regularizer.penalty())).backward()
            optimizer.step()
            strengths.append(regularizer.strength)
    return torch.tensor(strengths, dtype=torch.float64)


@pytest.mark.parametrize(
    ("scale", "constant", "weight"),
    [(1e-6, 0, 1), (1e3, 0, 1), (1, 50, 1), (1, -0.2, 1), (1, 0, 1024), (1, 0, 1 / 8)],
)
def test_training_ignores_the_scale_and_offset_of_the_loss(scale, constant, weight):
    model = mlp()
    twin = copy.deepcopy(model)
    expected = run(model)
    found = run(twin, lambda loss: scale * loss + constant, weight, rate=0.05 / scale / weight)
    torch.testing.assert_close(found / scale, expected, rtol=1e-3, atol=0)
    assert_same_weights(twin, model, 1e-5)
    assert expected[1:].min() > 0


@pytest.mark.parametrize("activation", [nn.Tanh, lambda: nn.ReLU(inplace=True)])
@pytest.mark.parametrize(
    "way", ["compiled", "compiled block", "compiled checkpoint", "checkpoint", "reentrant"]
)
def test_compiling_and_checkpointing_change_nothing(way, activation, size):
    torch.compiler.reset()
    model = mlp(activation)
    twin = copy.deepcopy(model)
    expected, hidden = run(model, steps=4), twin[:4]

    def checkpointed(x):
        return twin[4](checkpoint(hidden, x, use_reentrant=way == "reentrant"))

    forward = {"compiled": twin, "compiled block": hidden}.get(way, checkpointed)
    forward = torch.compile(forward, backend="aot_eager", fullgraph=True) if "compiled" in way else forward
    whole = (lambda x: twin[4](forward(x))) if way == "compiled block" else forward
    torch.testing.assert_close(run(twin, forward=whole, steps=4), expected, rtol=1e-4, atol=0)
    assert_same_weights(twin, model)


@pytest.mark.needs("inductor")
def test_inductor_measures_the_same():
    model = mlp(nn.GELU)
    twin = copy.deepcopy(model)
    found = run(twin, forward=torch.compile(twin, fullgraph=True), steps=3)
    torch.testing.assert_close(found, run(model, steps=3), rtol=1e-4, atol=0)


def test_each_tower_follows_its_own_loss_and_an_explicit_strength_none():
    towers, x = nn.ModuleList([mlp(), mlp(), mlp()]), torch.randn(64, 3)
    scales, expected = (1e-4, 1e3, 5.0), []
    for tower, scale, strength in zip(towers, scales, (None, None, 0.3), strict=True):
        with EvidenceRegularizer(tower, strength=strength, threshold_fraction=0.4) as regularizer:
            for _ in range(2):
                alone = gradients(tower, scale * tower(x).square().mean() + regularizer.penalty())
        expected.append(alone)
    with EvidenceRegularizer(
        towers, threshold_fraction=0.4, overrides={"2": {"strength": 0.3}}
    ) as regularizer:
        for _ in range(2):
            loss = sum(scale * tower(x).square().mean() for tower, scale in zip(towers, scales, strict=True))
            together = gradients(towers, loss + regularizer.penalty())
    for found, alone in zip(together.chunk(3), expected, strict=True):
        assert_near(found, alone)


def test_a_wholly_dead_last_layer_is_revived():
    model = mlp(nn.ReLU)
    nn.init.constant_(model[2].bias, -3)
    run(model, steps=3)
    assert model[2].bias.min() > -3


def test_a_penalty_with_no_loss_has_the_plain_default():
    model = mlp()
    with EvidenceRegularizer(model) as regularizer:
        for _ in range(4):
            model(torch.randn(64, 3))
            regularizer.penalty().backward()
    assert regularizer.strength == pytest.approx(default_strength(True, 12, 2))


def test_an_overflow_is_ignored():
    model, x, strengths = mlp(), torch.randn(64, 3), []
    with EvidenceRegularizer(model) as regularizer:
        for scale in (1, 1, 1e39, 1):
            ((model(x).square().mean() + regularizer.penalty()) * scale).backward()
            strengths.append(regularizer.strength)
    assert strengths[3] == strengths[2] > 0


def test_one_outlier_moves_the_strength_little():
    factors = iter([1, 1, 1e9] + [1] * 13)
    strengths = run(mlp(), lambda loss: loss * next(factors), steps=16, rate=0.0)
    assert strengths.max() < 6 * strengths[1]
    assert strengths[-1] > strengths[1] / 50


@pytest.mark.parametrize("stop", [1, 5, 27])
def test_a_resumed_loop_goes_on_exactly(stop):
    def train(stop):
        torch.manual_seed(0)
        model = mlp()
        regularizer, optimizer = EvidenceRegularizer(model), torch.optim.SGD(model.parameters(), 0.05)
        for step in range(30):
            if step == stop:
                regularizer.detach()
                state, regularizer = regularizer.state_dict(), EvidenceRegularizer(model)
                regularizer.load_state_dict(state)
            optimizer.zero_grad()
            (model(torch.randn(64, 3)).square().mean() + regularizer.penalty()).backward()
            optimizer.step()
        return model

    assert_same_weights(train(stop), train(None), tolerance=0)


def test_accumulation_in_a_trainer_is_divided_out():
    batches = [next(iter(loader()))] * 4
    whole = trained(Net, "callback", iter(batches[:2]), {"max_epochs": 1}, strength=None)
    halves = trained(
        Net, "callback", iter(batches), {"max_epochs": 1, "accumulate_grad_batches": 2}, strength=None
    )
    assert_same_weights(halves, whole)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
def test_a_regression_with_small_targets_is_not_hurt(activation):
    def error(is_penalized):
        torch.manual_seed(0)
        x = torch.randn(2560, 4)
        y = 0.03 * (x[:, :1].sin() + x[:, 1:2] * x[:, 2:3])
        model = mlp(activation, (4, 48, 48, 1))
        optimizer = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 600)
        with EvidenceRegularizer(model, strength=None if is_penalized else 0) as regularizer:
            for rows in torch.randint(2048, (600, 128)):
                optimizer.zero_grad()
                (F.mse_loss(model(x[rows]), y[rows]) + regularizer.penalty()).backward()
                optimizer.step()
                schedule.step()
        return F.mse_loss(model(x[2048:]), y[2048:]).item()

    assert error(True) < 1.1 * error(False)


def settled_strength(model, loss_of, forward=None):
    torch.manual_seed(0)
    x = torch.randn(64, 3)
    with EvidenceRegularizer(model) as regularizer:
        for _ in range(3):
            (loss_of(forward or model, x) + regularizer.penalty()).backward()
    return regularizer.strength


def test_a_compiled_graph_with_no_module_in_it():
    model = Model(lambda m, x, note: m.last(m.gate(m.first(x))), first=nn.Linear(3, 8), last=nn.Linear(8, 1))
    strengths = []
    for model.gate in (lambda z: z * F.silu(z), torch.compile(lambda z: z * F.silu(z), backend="aot_eager")):
        strengths.append(settled_strength(model, lambda net, x: 1e-4 * net(x).square().mean()))
    assert strengths[1] == pytest.approx(strengths[0], rel=1e-4)


def unrolled(m, x, note):
    states = [x]
    for _ in range(6):
        states.append(m.cell(states[-1]).relu())
    return m.head(torch.stack(states))


def input_gradient(net, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(net(x).sum(), x, create_graph=True)[0]


@pytest.mark.parametrize(
    ("build", "prediction"),
    [
        (lambda: Model(unrolled, cell=nn.Linear(3, 3), head=nn.Linear(3, 1)), lambda net, x: net(x)[:-2]),
        (
            lambda: Model(
                lambda m, x, note: (m.main(h := m.trunk(x).relu()), m.unused(h)),
                trunk=nn.Linear(3, 3),
                main=nn.Linear(3, 1),
                unused=mlp(nn.ReLU),
            ),
            lambda net, x: net(x)[0],
        ),
        (lambda: mlp(nn.SiLU), input_gradient),
    ],
    ids=["last steps", "head", "derivative"],
)
def test_the_loss_need_not_read_the_last_activation(build, prediction):
    model = build()
    small, large = (
        settled_strength(model, lambda net, x, k=k: k * (prediction(net, x) - 1).square().mean())
        for k in (1e-4, 10)
    )
    assert small > 0
    assert large == pytest.approx(1e5 * small, rel=1e-3)


@pytest.mark.parametrize("depth", [2, 6])
def test_a_tanh_net_under_a_loss_whose_gradient_never_falls(depth):
    def error(seed, strength):
        torch.manual_seed(seed)
        x = torch.rand(256, 2) * 2 - 1
        y, model = 2 * (3 * x[:, :1]).sin() * x[:, 1:], mlp(sizes=(2, *[32] * depth, 1))
        optimizer = torch.optim.Adam(model.parameters(), 1e-2, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 600)
        with EvidenceRegularizer(model, strength=strength) as regularizer:
            for _ in range(600):
                optimizer.zero_grad()
                ((loss := F.l1_loss(model(x), y)) + regularizer.penalty()).backward()
                optimizer.step()
                schedule.step()
        return loss.item()

    assert sum(error(seed, None) for seed in range(3)) < 1.1 * sum(error(seed, 0) for seed in range(3))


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


@pytest.mark.parametrize("resumes", [False, True])
def test_a_layer_that_joins_late_is_measured_at_once(resumes):
    towers, x = nn.ModuleList([mlp(), mlp()]), torch.ones(64, 3)
    with EvidenceRegularizer(towers[1]) as regularizer:
        for _ in range(2):
            expected = gradients(towers[1], 1e-3 * towers[1](x).sum() + regularizer.penalty())
    with EvidenceRegularizer(towers) as regularizer:
        for _ in range(17):
            (towers[0](x).sum() + regularizer.penalty()).backward()
        for _ in range(2):
            if resumes:
                regularizer.load_state_dict(regularizer.state_dict())
            found = gradients(towers[1], 1e-3 * towers[1](x).sum() + regularizer.penalty())
    assert_near(found, expected)


def test_a_lightly_weighted_hidden_head_leaves_the_trunk_its_strength():
    def forward(m, x, note):
        hidden = m.trunk(x).tanh()
        return m.main(hidden), m.side(hidden)

    model, x = Model(forward, trunk=mlp(sizes=(3, 8, 3)), main=nn.Linear(3, 1), side=mlp()), torch.ones(64, 3)
    found = []
    for weight in (0, 1e-6):
        with EvidenceRegularizer(model) as regularizer:
            for _ in range(2):
                main, side = model(x)
                loss = main.sum() + weight * side.sum() if weight else main.sum()
                last = gradients(model.trunk, loss + regularizer.penalty(loss=loss))
        found.append(last)
    assert_near(*found)
