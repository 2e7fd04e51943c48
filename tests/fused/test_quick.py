"""The maths that 16-bit tensors get on a GPU. Without one, a model of each instruction stands in for it."""

import math

import numpy as np
import pytest
import torch

from ebr_kernels import activate_with_sums
from ebr_kernels.fused import launch, quick
from tests.kernels.test_activations import ACTIVATIONS, each_activation
from tests.reference import DEVICE

# Each result is off by the most that NVIDIA's PTX manual allows, but for 1 / 1.
INSTRUCTIONS = {
    "tanh.approx": lambda x: np.tanh(x) * (1 - 2**-11),
    "lg2.approx.ftz": lambda x: np.log2(x) + 2**-22,
    "rcp.approx.ftz": lambda x: np.where(x == 1, 1, 1 / x * (1 - 2**-23)),
}


@pytest.fixture(autouse=True)
def _modelled_instructions(monkeypatch):
    def instruction(x, name):
        result = x + 0
        with np.errstate(all="ignore"):
            result.handle.data = INSTRUCTIONS[name](x.handle.data.astype(np.float64)).astype(np.float32)
        return result

    if launch.INTERPRETED:
        monkeypatch.setattr(quick, "instruction", instruction)
        monkeypatch.setattr(launch, "_primitives", lambda *_: quick)
        for plans in ("_forward_launch", "_backward_launch"):
            monkeypatch.setattr(launch, plans, getattr(launch, plans).__wrapped__)


@each_activation
def test_every_finite_float16_gives_pytorchs_output_and_gradient(activation):
    z = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).view(-1, 128).to(DEVICE)
    z = z.where(z.isfinite() & (z.abs() < 6e4), 1.5).requires_grad_()
    exact = z.detach().double().requires_grad_()
    y, expected = activate_with_sums(z, 1, activation, backend="triton")[0], ACTIVATIONS[activation](exact)
    (y.sum() + expected.sum()).backward()
    epsilon = torch.finfo(z.dtype).eps
    torch.testing.assert_close(y.double(), expected, rtol=epsilon, atol=1e-7)
    torch.testing.assert_close(z.grad.double(), exact.grad, rtol=0, atol=2 * epsilon)


@each_activation
def test_nan_stays_and_huge_values_do_not_become_it(activation):
    z = torch.tensor([[math.nan, -1e30, -200.0, 200.0, 1e30]], dtype=torch.bfloat16, device=DEVICE)
    y, sums = activate_with_sums(z, 1, activation, backend="triton")
    expected = ACTIVATIONS[activation](z.double())
    torch.testing.assert_close(y.double(), expected, rtol=1e-2, atol=1e-30, equal_nan=True)
    assert sums.isnan().any(0).tolist() == [True, False, False, False, False]
