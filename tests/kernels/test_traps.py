"""Mistakes that kernel libraries are known to make. Strides and in-place writes are tested beside this."""

import os
import subprocess
import sys
from importlib.metadata import requires
from pathlib import Path

import pytest
import torch

from ebr_kernels import Activation, activate_with_sums
from ebr_lightning import evidence_penalty, evidence_sums
from tests.reference import DEVICE, assert_near, reference_penalty, value_and_gradient

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
OPTIONS = {"threshold_fraction": 0.3, "strength": 1.0}


def run_without_interpreter(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    root = Path(__file__).parents[2]
    environment["PYTHONPATH"] = os.pathsep.join([str(root), str(root / "kernels")])
    result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("strides", [(2**30 + 8, 1), (1, 2**30 + 8)], ids=["rows", "neurons"])
def test_offsets_past_int32(strides, backend):
    z = torch.empty(2**31 + 32, dtype=torch.float16, device=DEVICE).as_strided((3, 3), strides)
    z.copy_(torch.randn(3, 3))
    actual = value_and_gradient(evidence_penalty, z, backend=backend, **OPTIONS)
    assert_near(actual[1], value_and_gradient(reference_penalty, z.double(), **OPTIONS)[1], z.dtype)


@needs_gpu
def test_more_elements_than_int32():
    z = torch.full((2**19 + 1, 4096), 30.0, dtype=torch.bfloat16, device=DEVICE)
    z[-1] = -30
    y, sums = activate_with_sums(z, 1, Activation("tanh"))
    assert (y[-1] == -1).all()
    assert (torch.tensor([2**19, 1, 2**19 + 1], device=DEVICE) == sums.T).all()


def test_half_precision_sums_pass_65504(backend):
    positive, _ = evidence_sums(
        torch.full((70_000, 1), 30.0, dtype=torch.float16, device=DEVICE), backend=backend
    )
    assert positive.item() == 70_000


@pytest.mark.parametrize("mode", ["softmin", "min"])
@pytest.mark.parametrize("evidence", ["tanh", "hardtanh"])
def test_nan_in_gives_nan_out(mode, evidence, backend):
    z = torch.randn(20, 4, device=DEVICE)
    z[3, 1] = torch.nan
    value, gradient = value_and_gradient(evidence_penalty, z, mode=mode, evidence=evidence, backend=backend)
    assert value.isnan()
    assert gradient[3, 1].isnan()
    assert activate_with_sums(z, 1, Activation("relu"), backend=backend)[0][3, 1].isnan()


def test_infinite_pre_activations_are_full_evidence(backend):
    z = torch.randn(20, 4, device=DEVICE)
    z[3, 1], z[5, 2] = torch.inf, -torch.inf
    actual = value_and_gradient(evidence_penalty, z, backend=backend, **OPTIONS)
    expected = value_and_gradient(reference_penalty, z.clamp(-50, 50), **OPTIONS)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs)


def test_masked_rows_may_hold_anything(backend):
    z = torch.randn(20, 4, device=DEVICE)
    z[3], z[4] = torch.nan, torch.inf
    mask = z.isfinite().all(1)
    actual = value_and_gradient(evidence_penalty, z, mask=mask, backend=backend, **OPTIONS)
    for ours, theirs in zip(
        actual, value_and_gradient(reference_penalty, z, mask=mask, **OPTIONS), strict=True
    ):
        assert_near(ours, theirs)


@pytest.mark.parametrize(("shape", "dim"), [((0, 5), 1), ((2, 0, 5), 2), ((0, 5, 2, 2), 1), ((2, 5, 0), 1)])
def test_no_rows_no_penalty(shape, dim, backend):
    z = torch.empty(shape, device=DEVICE)
    value, gradient = value_and_gradient(evidence_penalty, z, neuron_dim=dim, backend=backend)
    assert value == 0
    assert gradient.shape == shape


def test_deterministic(backend):
    z = torch.randn(100_000 if DEVICE == "cuda" else 900, 40, device=DEVICE)
    first, second = (value_and_gradient(evidence_penalty, z, backend=backend, **OPTIONS) for _ in range(2))
    assert all(map(torch.equal, first, second))


@needs_gpu
def test_more_than_65535_programs():
    z = torch.randn(2, 128 * 70_000, device=DEVICE)
    assert_near(evidence_sums(z)[0], z.tanh().relu().sum(0))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensor_on_another_device():
    z = torch.randn(500, 40, device="cuda:1")
    actual = value_and_gradient(evidence_penalty, z, **OPTIONS)[1]
    assert_near(actual, value_and_gradient(reference_penalty, z, **OPTIONS)[1])


@needs_gpu
def test_concurrent_streams():
    inputs = [torch.randn(50_000, 256, device=DEVICE) + shift for shift in range(4)]
    expected = [evidence_penalty(z) for z in inputs]
    torch.cuda.synchronize()
    results = []
    for z in inputs:
        with torch.cuda.stream(torch.cuda.Stream()):
            results.append([evidence_penalty(z) for _ in range(10)])
    torch.cuda.synchronize()
    assert all(
        torch.equal(value, want) for values, want in zip(results, expected, strict=True) for value in values
    )


@needs_gpu
def test_captures_in_a_cuda_graph():
    z = torch.randn(500, 40, device=DEVICE)
    value_and_gradient(evidence_penalty, z, **OPTIONS)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # capture fails on any host synchronisation
        _, gradient = value_and_gradient(evidence_penalty, z, **OPTIONS)
    z.normal_()
    graph.replay()
    assert_near(gradient, value_and_gradient(reference_penalty, z, **OPTIONS)[1])


def test_triton_is_lazy_optional_and_never_a_silent_fallback():
    (requirement,) = [line for line in requires("ebr-lightning") if line.startswith("triton")]
    assert "linux" in requirement
    run_without_interpreter(
        "-c",
        """
import sys, pytest, torch
from ebr_kernels import Squash, signed_sums
z = torch.randn(4, 2)
signed_sums(z, 1, Squash())
assert "triton" not in sys.modules
sys.modules["triton"] = None
with pytest.raises(ModuleNotFoundError, match="backend='torch'"):
    signed_sums(z, 1, Squash(), backend="triton")
""",
    )


@pytest.mark.parametrize("kernels", ["numba", "triton"])
def test_a_mask_that_is_too_short_is_never_read_past_its_end(kernels):
    pytest.importorskip(kernels)
    z = torch.randn(20, 4, device=DEVICE if kernels == "triton" else "cpu")
    with pytest.raises(ValueError, match="The mask must"):
        activate_with_sums(z, 1, Activation("relu"), z[:10, 0] > 0, kernels)
