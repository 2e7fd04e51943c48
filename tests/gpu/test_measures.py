"""The metrics, Fisher information and geometry on the device, against float64 on the CPU."""

import copy

import pytest
import torch
from torch import nn

from ebr_lightning import diagnose, geometry
from ebr_lightning.metrics import FisherInformation
from tests.metrics.cases import CASES, assert_same, data
from tests.reference import DEVICE


def on_both(measure):
    """`measure(model, inputs, labels)` in float32 on the device, and in float64 on the CPU."""
    model = nn.Sequential(
        nn.Conv2d(2, 6, 3), nn.SiLU(), nn.Flatten(), nn.Linear(54, 12), nn.Tanh(), nn.Linear(12, 4)
    )
    inputs, labels = torch.randn(48, 2, 5, 5), torch.randint(4, (48,))
    return [
        measure(copy.deepcopy(model).to(device, dtype), inputs.to(device, dtype), labels.to(device))
        for device, dtype in [(DEVICE, torch.float32), ("cpu", torch.float64)]
    ]


def assert_agree(actual, expected, tolerance=1e-3):
    assert actual.device.type == DEVICE
    assert (actual.cpu() - expected).norm() <= tolerance * expected.norm()
    assert expected.norm() > 0


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_health_metrics_stream_over_batches(case, dtype):
    x = data(case, 3000).to(dtype)
    metric = case.build().to(DEVICE)
    for batch in x.to(DEVICE).split(1001):
        metric.update(batch)
    assert_same(metric.compute(), case.expected(x))


def test_diagnose():
    ours, exact = on_both(lambda model, *batch: diagnose(model, [batch], verbose=False).layers)
    sampled = "scale", "magnitude", "effective_rank", "duplicate", "firing"
    assert [layer.neurons for layer in ours] == [6, 12]
    for layer, expected in zip(ours, exact, strict=True):
        for name in ("rows", "one_sided", "dead", "dormant", "under_threshold", "evidence", *sampled):
            assert getattr(layer, name) == pytest.approx(getattr(expected, name), rel=1e-4), name


@pytest.mark.parametrize("structure", ["kfac", "diagonal", "full", "trace"])
@pytest.mark.parametrize("fisher_type", ["exact", "empirical"])
def test_fisher_information(structure, fisher_type):
    def measure(model, inputs, labels):
        metric = FisherInformation(structure=structure, fisher_type=fisher_type).to(inputs.device)
        for batch in zip(inputs.split(20), labels.split(20), strict=True):
            metric.update(model, *batch)
        return metric.compute()

    ours, exact = on_both(measure)
    for name in exact:
        assert_agree(ours[name], exact[name])


def test_sampled_labels_estimate_the_exact_fisher_trace():
    def trace(model, inputs, _):
        options = (
            {"fisher_type": "mc", "mc_samples": 50} if inputs.itemsize == 4 else {"fisher_type": "exact"}
        )
        return FisherInformation(structure="trace", **options).to(inputs.device)(model, inputs)["trace"]

    assert_agree(*on_both(trace), tolerance=0.05)


def halved(model):
    teacher = copy.deepcopy(model).requires_grad_(False)
    teacher[-1].weight /= 2
    return teacher


PENALTIES = {
    "trace": lambda model, x, seeded: geometry.fisher_trace_penalty(model, x, generator=seeded),
    "kfac": lambda model, x, seeded: geometry.kfac_norm_penalty(model, x, generator=seeded),
    "dropout": lambda model, x, seeded: geometry.dropout_penalty(model, x, rate=0.2, generator=seeded),
    "perturbation": lambda model, x, seeded: geometry.perturbation_kl(model, x, spread=0.2, generator=seeded),
    "distillation": lambda model, x, _: geometry.distillation_kl(model, x, teacher=halved(model)),
    "curvature": lambda model, x, seeded: geometry.curvature_penalty(
        model, x, tolerance=1e-4, generator=seeded
    ),
    "pac-bayes": lambda model, x, _: geometry.pac_bayes_penalty(
        model, halved(model).state_dict(), spread=0.1, samples=1000
    ),
}


@pytest.mark.parametrize("penalty", PENALTIES.values(), ids=PENALTIES)
def test_geometry_penalties_and_their_gradients(penalty):
    def measure(model, inputs, _):
        # A generator on the CPU gives both devices the same probes.
        value = penalty(model, inputs, torch.Generator().manual_seed(0))
        gradients = torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)
        return value.detach(), torch.cat([gradient.flatten() for gradient in gradients])

    for ours, exact in zip(*on_both(measure), strict=True):
        assert_agree(ours, exact, tolerance=5e-3)
