"""Which back end runs, and what happens where a kernel cannot."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

from ebr_kernels import (
    Activation,
    Squash,
    activate_with_sums,
    backend_name,
    backends,
    neuron_statistics,
    worth_fusing,
)
from ebr_lightning import evidence_penalty
from tests.kernels.test_traps import OPTIONS, run_without_interpreter
from tests.reference import DEVICE, assert_near, reference_penalty, value_and_gradient

pytestmark = pytest.mark.filterwarnings("ignore:The .* kernels cannot run")


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    backends._warn_once.cache_clear()


def penalty(z, **options):
    return evidence_penalty(z, **OPTIONS, **options)


def expected_gradient(z, **options):
    return value_and_gradient(reference_penalty, z, **OPTIONS, **options)[1]


def test_auto_is_silent_where_it_takes_the_usual_path():
    z = torch.ones(4, 2)
    with warnings.catch_warnings(action="error"):
        names = [backend_name("auto", each) for each in (z, z.bfloat16(), z.double(), z.to("meta"))]
    assert names == ["numba", "numba", "torch", "torch"]
    assert (worth_fusing(z), worth_fusing(torch.empty(2**20))) == (False, True)


def test_a_wrapper_subclass_takes_pytorch_and_says_so_once():
    inner = [torch.randn(20, 4, device=DEVICE) for _ in range(2)]
    z = TwoTensor(*inner)
    with pytest.warns(UserWarning, match="TwoTensor is a tensor subclass") as said:
        gradient, statistics = value_and_gradient(penalty, z)[1], neuron_statistics(z, 1, Squash())
    assert len(said) == 1
    assert_near(gradient.b, expected_gradient(inner[1]))
    assert_near(statistics.a[0], inner[0].tanh().relu().sum(0))
    with pytest.raises(RuntimeError, match="TwoTensor is a tensor subclass"):
        penalty(z, backend="triton" if z.is_cuda else "numba")


def test_tensors_with_no_values_leave_nothing_behind():
    z = torch.randn(20, 7, device=DEVICE)
    assert value_and_gradient(penalty, z.to("meta"))[1].shape == z.shape
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        for each in (mode.from_tensor(z), z):
            assert value_and_gradient(penalty, each)[1].shape == z.shape
            assert neuron_statistics(each, 1, Squash()).shape == (4, 7)
    assert_near(value_and_gradient(penalty, z)[1], expected_gradient(z))


def test_make_fx_sees_the_whole_computation():
    example, z = torch.randn(2, 20, 4, device=DEVICE)
    assert_near(make_fx(lambda z: penalty(z))(example)(z), reference_penalty(z, **OPTIONS))


def test_torch_func_gets_the_gradient_with_revival():
    batches = torch.randn(3, 20, 4, device=DEVICE) + 2
    batches[:, 0], mask = torch.nan, torch.arange(20, device=DEVICE) > 0
    with pytest.warns(UserWarning, match="torch.func transform"):
        gradients = torch.func.vmap(torch.func.grad(lambda z: penalty(z, mask=mask)))(batches)
    assert_near(gradients, torch.stack([expected_gradient(z, mask=mask) for z in batches]))
    statistics = torch.func.vmap(lambda z: neuron_statistics(z, 1, Squash(), mask=mask))(batches)
    assert_near(statistics[:, 0], batches[:, 1:].tanh().relu().sum(1))


def test_batched_gradients_and_autograds_own_zeros(backend):
    z = torch.randn(20, 4, device=DEVICE, requires_grad=True)
    factors = torch.tensor([1.0, 3.0], device=DEVICE)
    (batched,) = torch.autograd.grad(penalty(z, backend=backend), z, factors, is_grads_batched=True)
    assert_near(batched, expected_gradient(z) * factors[:, None, None])
    y, _ = activate_with_sums(z, 1, Activation("silu"), backend=backend)
    assert not torch.autograd.grad(y.sgn().sum(), z)[0].any()  # the gradient of sgn has no memory


def test_a_view_that_is_negated_lazily():
    z = torch.randn(20, 4, dtype=torch.complex64, device=DEVICE).add(1j).conj().imag
    assert_near(penalty(z), reference_penalty(z, **OPTIONS))


def test_a_gpu_where_triton_cannot_run(monkeypatch):
    on_gpu = SimpleNamespace(dtype=torch.float32, is_cpu=False, is_cuda=True, get_device=lambda: 0)
    monkeypatch.setattr(backends, "is_plain", lambda _: True)
    monkeypatch.setattr(backends.support, "obstacle", lambda _: "there is no C compiler")
    with pytest.warns(UserWarning, match="Triton kernels cannot run, as there is no C compiler"):
        assert backend_name("auto", on_gpu) == "torch"
    with pytest.raises(RuntimeError, match="no C compiler"):
        backend_name("triton", on_gpu)


def test_numba_is_lazy_and_optional():
    run_without_interpreter(
        "-c",
        """
import sys, pytest, torch
from ebr_kernels import Squash, neuron_statistics, signed_sums, worth_fusing
z = torch.randn(4, 2)
expected = signed_sums(z, 1, Squash(), backend="torch")
assert not worth_fusing(z) and "numba" not in sys.modules
sys.modules["numba"] = None
with pytest.warns(UserWarning, match="Numba could not be loaded") as said:
    assert torch.equal(signed_sums(z, 1, Squash()), expected)
    neuron_statistics(z.half(), 1, Squash())
assert len(said) == 1
with pytest.raises(RuntimeError, match="Numba could not be loaded"):
    signed_sums(z, 1, Squash(), backend="numba")
""",
    )
