"""A step that repeats an earlier one takes shortcuts. Whatever changes in between must still be noticed."""

import copy
import random

import pytest
import torch
from torch import nn

from ebr_lightning import EvidenceRegularizer
from ebr_lightning.tracing.watcher import Watcher
from tests.reference import assert_near
from tests.tracing.harness import gradients
from tests.trainer.harness import SETTINGS, by_hand


def network():
    shared = nn.LeakyReLU(0.1)
    return nn.Sequential(
        *(nn.Flatten(), nn.Linear(6, 5), shared, nn.Dropout(0.0)),
        *(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.ReLU(inplace=True), nn.Identity()),
        *(nn.Linear(5, 5), shared, nn.Linear(5, 5, bias=False), nn.Hardtanh(), nn.Linear(5, 2), nn.Sigmoid()),
    )


def loss_by_hand(model, x):
    penalty, is_trained = 0, False
    for module in model:
        if isinstance(module, nn.Linear):
            is_trained = False
        is_trained |= any(each.requires_grad for each in module.parameters())
        if is_trained and isinstance(module, nn.Hardtanh):
            penalty = penalty + by_hand(x / module.max_val, evidence="hardtanh")
        elif is_trained and isinstance(module, nn.LeakyReLU | nn.ReLU | nn.GELU):
            penalty = penalty + by_hand(x.clone())
        x = module(x)
    return x.square().mean() + penalty


class Doubling(nn.Identity):
    def forward(self, x):
        return 2 * x


def scale_input(module, args):
    return (args[0] * 2,)


def toggle_hook(model):
    if hooks := model[8]._forward_pre_hooks:
        hooks.clear()
    else:
        model[8].register_forward_pre_hook(scale_input)


def toggle_frozen(model):
    model[8].requires_grad_(not model[8].weight.requires_grad)


def toggle_in_place(model):
    model[2].inplace = not model[2].inplace


def toggle_norm(model):
    model[5].train(not model[5].training)


def swap_activation(model):
    model[6] = nn.GELU() if isinstance(model[6], nn.ReLU) else nn.ReLU(inplace=True)


def change_slope(model):
    model[2].negative_slope += 0.1


def double_the_identity(model):
    model[7].__class__ = Doubling


def normalise_weights(model):
    if not hasattr(model[10], "parametrizations"):
        nn.utils.parametrizations.weight_norm(model[10])


CHANGES = [double_the_identity, normalise_weights]
CHANGES += [toggle_hook, toggle_frozen, toggle_in_place, toggle_norm, swap_activation, change_slope]


@pytest.mark.parametrize("seed", range(len(CHANGES) + 3))
def test_a_sequential_that_changes_between_steps(seed):
    torch.manual_seed(seed)
    draw, model = random.Random(seed), network()
    reference = copy.deepcopy(model)
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        for step in range(24):
            if step % 6 == 5:
                change = CHANGES[seed] if seed < len(CHANGES) else draw.choice(CHANGES)
                change(model), change(reference)
            x = torch.randn(9 if step % 6 < 4 else draw.choice([7, 9]), 2, 3)
            loss = model(x).square().mean()
            expected = gradients(reference, loss_by_hand(reference, x))
            assert_near(gradients(model, loss + regularizer.penalty(loss)), expected)


@pytest.mark.parametrize(
    "wrap", [lambda layers: layers, lambda layers: [nn.Sequential(*layers[:3]), *layers[3:]]]
)
def test_a_repeated_step_writes_the_same_tape_without_deciding_again(wrap, monkeypatch):
    model, x = nn.Sequential(*wrap(list(network()))), torch.randn(9, 2, 3)

    def tape():
        model(x)
        written = regularizer._engine.tracer.watcher.tape
        found = written.entries.copy(), [call[:2] for call in written.calls], list(written.landmarks.values())
        regularizer.penalty()
        return found

    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        first, _ = tape(), tape()
        for name in ("activation", "run_source"):
            monkeypatch.delattr(Watcher, name)
        assert tape() == first


def test_a_loss_on_the_derivative_reaches_a_repeated_sequential():
    model = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 1))
    reference, x = copy.deepcopy(model), torch.randn(9, 2, requires_grad=True)

    def slope(model):
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    expected = gradients(reference, slope(reference) + by_hand(reference[0](x)) + by_hand(reference[:3](x)))
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        for _ in range(4):
            loss = slope(model)
            assert_near(gradients(model, loss + regularizer.penalty(loss)), expected)


def test_a_global_hook_still_sees_every_module():
    model, x, seen = network(), torch.randn(9, 2, 3), []
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        for _ in range(3):
            regularizer.penalty(model(x).sum())
        with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
            model(x)
    assert seen == [*model, model]


def test_a_stride_or_a_width_that_changes_inside_a_sequential():
    model = nn.Sequential(nn.Conv1d(2, 5, 1), nn.ReLU(), nn.Conv1d(5, 1, 1))
    x, reference = torch.randn(3, 2, 8), copy.deepcopy(model)
    with EvidenceRegularizer(model, **SETTINGS, mask=lambda mask: mask) as regularizer:
        for stride in (1, 1, 1, 2, 2, 1):
            model[0].stride = reference[0].stride = (stride,)
            mask = x[:, 0, ::stride] > -0.5
            regularizer.set_batch(mask)
            model(x)
            assert_near(regularizer.penalty(), by_hand(reference[0](x).mT[mask]))
        model[0].weight.data, model[0].bias.data = torch.randn(7, 2, 1), torch.randn(7)
        model[2].weight.data = torch.randn(1, 7, 1)
        regularizer.set_batch(mask)
        model(x)
        with pytest.raises(RuntimeError, match="had 5 neurons and now has 7"):
            regularizer.penalty()


def test_a_sequential_that_picks_its_own_modules_draws_the_same_numbers():
    class LayerDrop(nn.Sequential):
        def __iter__(self):
            return (module for module in super().__iter__() if torch.rand(()) < 0.9)

    def outputs():
        torch.manual_seed(0)
        return torch.stack([model(x) for _ in range(8)])

    model, x = LayerDrop(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)), torch.randn(3, 4)
    expected = outputs()
    with EvidenceRegularizer(model):
        assert torch.equal(outputs(), expected)


def test_lazy_modules_are_penalized_from_the_first_step():
    model, x = (
        nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyLinear(1)),
        torch.randn(9, 3),
    )
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        found = [regularizer.penalty(model(x).sum()) for _ in range(4)]
    assert_near(torch.stack(found), by_hand(model[:2](x)).expand(4))
