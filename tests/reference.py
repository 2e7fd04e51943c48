"""The penalty written straight from its definition and left to autograd. Shares no code with the library."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BACKENDS = ["torch", "triton"] if DEVICE == "cuda" else ["torch", "numba", "triton"]

EVIDENCE = {
    "tanh": torch.tanh,
    "sigmoid": lambda z: 2 * torch.sigmoid(z) - 1,
    "softsign": torch.nn.functional.softsign,
    "hardtanh": torch.nn.functional.hardtanh,
    "radial": lambda y: y,
}


def as_rows(z, neuron_dim=-1, mask=None):
    rows = z.movedim(neuron_dim, -1).flatten(0, -2).double()
    return rows if mask is None else rows[mask.flatten().bool()]


def reference_penalty(
    z,
    threshold=None,
    threshold_fraction=0.01,
    strength=1.0,
    mode="softmin",
    revive=True,
    neuron_dim=-1,
    mask=None,
    evidence="tanh",
):
    z = as_rows(z, neuron_dim, mask)
    rows = len(z)
    if rows == 0:
        return z.sum()
    required = threshold or threshold_fraction * rows
    y = EVIDENCE.get(evidence, evidence)(z)
    positive, negative = y.relu().sum(0), (-y).relu().sum(0)
    sides = [positive] if evidence == "radial" else [positive, negative]
    v = torch.stack([side - required for side in sides] + [torch.zeros_like(positive)])
    reward = v.amin(0) if mode == "min" else (v * torch.softmax(-0.95 / required * v, 0)).sum(0)
    penalty = -strength / rows * reward.sum()
    if revive and evidence != "radial":
        push = (1 - negative / required).relu() - (1 - positive / required).relu()
        penalty = penalty + ((z - z.detach()) * push.detach()).sum() * strength * required / rows**2
    return penalty


def value_and_gradient(function, z, **options):
    z = z.detach().requires_grad_()
    value = function(z, **options)
    return value.detach(), torch.autograd.grad(value, z)[0]


def assert_near(actual, expected, dtype=torch.float32):
    """Agreement to the rounding of `dtype`, relative to the largest entry."""
    tolerance = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}[dtype]
    scale = expected.abs().max().item() if expected.numel() else 0
    floor = 1e-7 if dtype != torch.float64 else 1e-14
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance * scale + floor)
