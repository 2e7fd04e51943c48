"""The default strength follows the task."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ebr_lightning import EvidenceRegularizer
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
