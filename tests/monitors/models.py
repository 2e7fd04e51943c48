"""Networks with sick neurons, and their health worked out by hand."""

from pathlib import Path

import pytest
import torch
from torch import nn

from ebr_lightning.options import THRESHOLD_FRACTION
from tests.metrics.cases import dormant, evidence_of, one_sided
from tests.trainer.harness import Net

RELEASED = Path(__file__).parents[1] / "data/monitors_0.1.0.ckpt"
"""Four steps of a network with a dead layer, under both monitors of release 0.1.0."""


class SickNet(Net):
    def build(self):
        super().build()
        for block in self.blocks:
            block.first.bias.data += torch.linspace(-4, 4, 6)
            block.second.bias.data += torch.linspace(-3, 3, 6)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.loss(batch)

    @torch.no_grad()
    def expected(self, x):
        found = {}
        for index, block in enumerate(self.blocks):
            first = block.first(x)
            second = block.second(first.relu())
            x = second.tanh()
            found[f"blocks.{index}.first"] = health(first, first.relu())
            found[f"blocks.{index}.second"] = health(second, x, scaled=x)
        return found


def health(z, y, scaled=None):
    """Of [rows, neurons]. `scaled` is a bounded activation's output in [-1, 1]."""
    evidence = evidence_of(z.tanh() if scaled is None else scaled)
    each = {
        "one_sided": one_sided(z),
        "dead": (y == 0).all(0),
        "dormant": dormant(y),
        "evidence": evidence,
        "under_threshold": evidence < THRESHOLD_FRACTION,
    }
    saturated = None if scaled is None else (scaled.abs() > 0.9).double().mean().item()
    means = {name: values.double().mean().item() for name, values in each.items()}
    return {"rows": len(z), "neurons": z.shape[1], "saturated": saturated, **means}


def assert_health(diagnosis, expected):
    assert [layer.name for layer in diagnosis.layers] == list(expected)
    for layer, values in zip(diagnosis.layers, expected.values(), strict=True):
        assert {name: getattr(layer, name) for name in values} == pytest.approx(values, abs=1e-5), layer.name


def mlp(*activations, width=8):
    layers = [each for activation in activations for each in (nn.Linear(width, width), activation)]
    return nn.Sequential(*layers, nn.Linear(width, 3))
