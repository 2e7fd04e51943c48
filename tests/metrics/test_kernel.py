import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ebr_kernels import Squash
from ebr_kernels.statistics import neuron_statistics
from tests.reference import BACKENDS, DEVICE

CURVES = {
    "tanh": torch.tanh,
    "softsign": torch.nn.functional.softsign,
    "clamp": lambda x: x.clamp(-1, 1),
    "identity": torch.clone,
}


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=40)
@given(
    shape=st.lists(st.sampled_from([1, 3, 8, 13]), min_size=1, max_size=3),
    batch=st.sampled_from([0, 1, 5]),
    dim=st.integers(0, 3),
    layout=st.sampled_from(["plain", "transposed", "sliced", "stepped"]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    curve=st.sampled_from(list(CURVES)),
    masked=st.booleans(),
)
def test_any_shape_and_stride_matches_float64(backend, shape, batch, dim, layout, dtype, curve, masked):
    torch.manual_seed(0)
    x = torch.randn(batch, *shape[:-1], shape[-1] * 2).mul(3).to(DEVICE, dtype)
    x = {"plain": x, "transposed": x.mT, "sliced": x[..., 1:], "stepped": x[..., ::2]}[layout]
    dim %= x.ndim
    if not x.shape[dim]:
        return
    rows = x.movedim(dim, -1).double()
    mask = torch.rand(rows.shape[:-1], device=DEVICE) < (0.6 if masked else 2)
    evidence = CURVES[curve]((rows[mask] - 0.25) * 0.5)
    expected = [evidence.relu(), evidence.neg().relu(), torch.ones_like(evidence), evidence.abs() > 0.6]
    actual = neuron_statistics(x, dim, Squash(curve, 0.5, 0.25), 0.6, mask if masked else None, backend)
    torch.testing.assert_close(actual, torch.stack(expected).sum(1), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_many_rows_keep_tiny_signs_and_nan(backend):
    x = torch.full((5000, 4), 2.0, device=DEVICE)
    x[4321, 1], x[17, 2], x[4999, 3] = -1e-20, math.nan, -math.inf
    positive, negative, rows, beyond = neuron_statistics(x, 1, Squash(), 0.9, None, backend).tolist()
    assert negative == pytest.approx([0, 1e-20, math.nan, 1], abs=0, rel=1e-6, nan_ok=True)
    assert positive[0] == pytest.approx(5000 * math.tanh(2), rel=1e-5)
    assert (rows, beyond) == ([5000] * 4, [5000, 4999, 4999, 5000])
