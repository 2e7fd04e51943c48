"""Every health metric with its definition in float64, and data that has each kind of neuron."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ebr_lightning import metrics
from ebr_lightning.metrics import functional
from ebr_lightning.options import THRESHOLD_FRACTION


def evidence_of(y):
    return torch.minimum(y.clamp_min(0).sum(0), (-y).clamp_min(0).sum(0)) / len(y)


def evidence_under(required, curve=torch.tanh):
    def reference(z):
        each = evidence_of(curve(z))
        return {"evidence": each, "under_threshold": each < required(len(z))}

    return reference


def one_sided(z):
    return ~((z > 0).any(0) & (z < 0).any(0))


def dormant(y, threshold=0.025):
    return y.abs().mean(0) <= threshold * y.abs().mean()


def rank_of(y):
    singular = torch.linalg.svdvals(y.double())
    shares = singular[singular > 0] / singular.sum()
    return (shares**-shares).prod().item() if len(shares) else 0.0


class Case(NamedTuple):
    metric: type
    function: Callable
    options: dict
    activation: Callable
    reference: Callable
    """From [rows, neurons] to each neuron's value."""

    def build(self, **more):
        return self.metric(**self.options, **more)

    def expected(self, rows, per_neuron=False):
        found = self.reference(rows.double().cpu())
        reduce = (lambda each: each.float()) if per_neuron else (lambda each: each.double().mean().float())
        return (
            {key: reduce(each) for key, each in found.items()} if isinstance(found, dict) else reduce(found)
        )


_SATURATION, _EVIDENCE = (metrics.Saturation, functional.saturation), (metrics.Evidence, functional.evidence)
_DORMANT = metrics.DormantNeurons, functional.dormant_neurons

CASES = {
    "saturation": Case(*_SATURATION, {}, torch.tanh, lambda y: (y.abs() > 0.9).double().mean(0)),
    "saturation of a sigmoid": Case(
        *_SATURATION,
        {"threshold": 0.6, "bounds": (0, 1)},
        torch.sigmoid,
        lambda y: ((y < 0.2) | (y > 0.8)).double().mean(0),
    ),
    "dead": Case(metrics.DeadNeurons, functional.dead_neurons, {}, torch.relu, lambda y: (y == 0).all(0)),
    "dormant": Case(*_DORMANT, {}, torch.relu, dormant),
    "dormant at half": Case(*_DORMANT, {"threshold": 0.5}, torch.clone, lambda y: dormant(y, 0.5)),
    "one-sided": Case(metrics.OneSidedNeurons, functional.one_sided_neurons, {}, torch.clone, one_sided),
    "evidence": Case(*_EVIDENCE, {}, torch.clone, evidence_under(lambda rows: THRESHOLD_FRACTION)),
    "evidence in rows": Case(
        *_EVIDENCE, {"threshold": 3}, torch.clone, evidence_under(lambda rows: 3 / rows)
    ),
    "evidence of a sigmoid": Case(
        *_EVIDENCE,
        {"threshold_fraction": 0.1, "evidence": "sigmoid"},
        torch.clone,
        evidence_under(lambda rows: 0.1, lambda z: 2 * z.sigmoid() - 1),
    ),
}


def data(case, *rows):
    """Neurons last, from always negative to always positive."""
    noise = torch.randn(*rows, 11, generator=torch.Generator().manual_seed(0))
    return case.activation(noise + torch.linspace(-5, 5, 11))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-7, check_device=False, equal_nan=True)
