"""Compares the regularizer with a penalty on pre-activations that a test names itself."""

import copy

import torch
from torch import nn

from ebr_lightning import EvidenceRegularizer
from tests.reference import DEVICE, assert_near
from tests.trainer.harness import SETTINGS, assert_untouched, by_hand


class Model(nn.Module):
    """`run(self, x, note)` calls `note(z, ...)` on each tensor that should be penalized."""

    def __init__(self, run, **modules):
        super().__init__()
        self.run, self.notes = run, None
        for name, module in modules.items():
            self.add_module(name, module)

    def note(self, z, **options):
        if self.notes is not None:
            self.notes.append(by_hand(z.clone(), **options))
        return z

    def forward(self, x):
        return self.run(self, x, self.note)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat(
        [(0 * each if each.grad is None else each.grad).flatten() for each in model.parameters()]
    )


def check(model, x, backend="auto", **options):
    model, x = model.to(DEVICE), x.to(DEVICE)
    reference = copy.deepcopy(model)
    with EvidenceRegularizer(model, **SETTINGS, backend=backend, **options) as regularizer:
        for _ in range(2):  # the first step takes a more careful path
            regularizer.set_batch(x)
            reference.notes = []
            expected = gradients(reference, reference(x).square().mean() + sum(reference.notes))
            assert_near(gradients(model, model(x).square().mean() + regularizer.penalty()), expected)
    assert_untouched(model)
    return regularizer.summary()


def linears(*names):
    return {name: nn.Linear(5, 5) for name in names}


def model_of(run, *names, **parts):
    """With a trunk that is always a layer. `run` gets its output, and goes on to the weights of `out`."""
    shapes = {name: part for name, part in parts.items() if isinstance(part, tuple)}
    modules = {name: part for name, part in parts.items() if name not in shapes}
    model = Model(
        lambda m, x, note: m.out(run(m, note(m.trunk(x)).tanh(), note)),
        **linears("trunk", "out", *names),
        **modules,
    )
    for name, shape in shapes.items():
        setattr(model, name, nn.Parameter(torch.randn(shape)))
    return model


def overwritten_later(m, x, note):
    z = note(m.a(x))
    y = torch.tanh(z)
    z += y
    return m.b(z)
